"""State that belongs to the process rather than to a variable: directory, environment, settings, random streams.

Each item is a name and some bytes, so that the two sides send each other only what differs.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import os
import pickle
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

from nbddp._process_state.preferences import PREFERENCES

#: The value of an item that is gone.
GONE = b""
STREAMS = ("random:python", "random:numpy", "random:torch")
#: Each rank has its own, whatever the notebook says.
RANK_VARIABLES = frozenset(
    "RANK LOCAL_RANK GROUP_RANK ROLE_RANK NODE_RANK ROLE_NAME WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE "  # noqa: SIM905
    "ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS "
    "TORCHELASTIC_USE_AGENT_STORE CUDA_VISIBLE_DEVICES OMP_NUM_THREADS PYTHONHASHSEED".split()
)
_TORCH_FLAGS = (
    *(f"backends.cudnn.{flag}" for flag in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    "backends.cuda.matmul.allow_tf32",
)
_TORCH_SETTINGS = {
    "get_default_dtype": "set_default_dtype",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "get_deterministic_debug_mode": "set_deterministic_debug_mode",
    "is_grad_enabled": "set_grad_enabled",
    "is_anomaly_enabled": "set_anomaly_enabled",
}
_Item = tuple[str, Callable[[Any], Any], Callable[[Any, Any], object]]  # its module, how to read it, how to set it


def _flag(path: str) -> _Item:
    owner, _, name = path.rpartition(".")
    return "torch", operator.attrgetter(path), lambda torch, on: setattr(operator.attrgetter(owner)(torch), name, on)


def _setting(getter: str, setter: str) -> _Item:
    return "torch", operator.methodcaller(getter), lambda torch, value: getattr(torch, setter)(value)


def _set_path(_: Any, path: list[str]) -> None:
    sys.path[:] = path
    importlib.invalidate_caches()


def _numpy_stream(numpy_random: Any) -> Any:
    state = numpy_random.get_state(legacy=False)
    inner = {key: value.tobytes() if key == "key" else value for key, value in state["state"].items()}
    return {**state, "state": inner}


def _set_numpy_stream(numpy_random: Any, state: Any) -> None:
    if "key" in state["state"]:
        state["state"]["key"] = sys.modules["numpy"].frombuffer(state["state"]["key"], "uint32")
    numpy_random.set_state(state)


def _torch_stream(torch: Any) -> bytes:
    from nbddp._objects.buffers.mappings import at

    state = torch.get_rng_state()
    return bytes(at(state.data_ptr(), state.numel()))


def _set_hook_ids(hooks: Any, next_id: int) -> None:
    """Hooks are filed under a counter. Two sides that counted alone would overwrite each other's hooks."""
    hooks.RemovableHandle.next_id = max(hooks.RemovableHandle.next_id, next_id)


_ITEMS: dict[str, _Item] = {
    "cwd": ("os", lambda _: os.getcwd(), lambda _, path: os.chdir(path)),
    "path": ("sys", lambda _: [str(entry) for entry in sys.path], _set_path),
    "hook ids": ("torch.utils.hooks", lambda hooks: hooks.RemovableHandle.next_id, _set_hook_ids),
    "random:python": ("random", lambda _: random.getstate(), lambda _, state: random.setstate(state)),
    "random:numpy": ("numpy.random", _numpy_stream, _set_numpy_stream),
    "random:torch": (
        "torch",
        _torch_stream,
        lambda torch, state: torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    ),
    **{getter: _setting(getter, setter) for getter, setter in _TORCH_SETTINGS.items()},
    **{path: _flag(path) for path in _TORCH_FLAGS},
}
_FAST = frozenset({"get_default_dtype"})


def read(name: str) -> bytes | None:
    module, getter, _ = _ITEMS[name]
    if module not in sys.modules:
        return None
    try:
        value = getter(sys.modules[module])
    except (OSError, RuntimeError, AttributeError):  # a deleted directory; a flag that this torch has retired
        return None
    return _pickled_dtype(value) if name in _FAST else pickle.dumps(value)


@functools.cache
def _pickled_dtype(dtype: Any) -> bytes:
    """Pickle searches every loaded module for a dtype's home, which takes milliseconds."""
    return b"ctorch\n" + str(dtype).removeprefix("torch.").encode() + b"\n."


def _raw_environment() -> dict[bytes, bytes]:
    """Walking `os.environ` decodes every entry, and this is read several times for each cell."""
    return os.environb._data  # type: ignore[attr-defined,no-any-return]


def variable_names() -> tuple[bytes, ...]:
    return tuple(_raw_environment())


def snapshot(preferences: bool = True) -> dict[str, bytes]:
    items = dict(_variables(tuple(_raw_environment().items())))
    for module, (getter, _) in PREFERENCES.items() if preferences else ():
        with contextlib.suppress(Exception):  # half-imported, or set to something that cannot be pickled
            if module in sys.modules:
                items[f"prefer:{module}"] = pickle.dumps(getter(sys.modules[module]))
    items.update((name, value) for name in _ITEMS if (value := read(name)) is not None)
    return items


@functools.lru_cache(maxsize=1)
def _variables(raw: tuple[tuple[bytes, bytes], ...]) -> dict[str, bytes]:
    names = ((os.fsdecode(name), value) for name, value in raw)
    return {f"env:{name!a}": b"=" + value for name, value in names if name not in RANK_VARIABLES}


def variable_of(item: str) -> str | None:
    """The environment variable that an item stands for."""
    return item[5:-1].encode().decode("unicode_escape") if item.startswith("env:") else None


def difference(now: Mapping[str, bytes], before: Mapping[str, bytes]) -> dict[str, bytes]:
    changed = {name: value for name, value in now.items() if before.get(name) != value}
    return changed | {name: GONE for name in before.keys() - now.keys() if name.startswith("env:") and before[name]}


def _if_imported(module: str, adapt: Callable[[Any], None]) -> None:
    if module in sys.modules:
        adapt(sys.modules[module])


def _prefer(name: str, value: bytes, module: Any) -> None:
    with contextlib.suppress(Exception):  # another release of the library, with other settings
        PREFERENCES[name][1](module, pickle.loads(value))


def apply(
    items: Mapping[str, bytes], when_imported: Callable[[str, Callable[[Any], None]], None] = _if_imported
) -> None:
    """Items of modules that this process has not imported are skipped, unless `when_imported` keeps them for later."""
    for name, value in items.items():
        if variable := variable_of(name):
            if value:
                os.environb[os.fsencode(variable)] = value[1:]
            else:
                os.environ.pop(variable, None)
        elif name.startswith("prefer:"):
            when_imported(name[7:], functools.partial(_prefer, name[7:], value))
        elif (name in _ITEMS and read(name) not in (value, None)) or name == "cwd":
            module, _, setter = _ITEMS[name]
            with contextlib.suppress(FileNotFoundError):
                setter(sys.modules[module], pickle.loads(value))
