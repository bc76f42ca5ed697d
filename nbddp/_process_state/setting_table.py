"""The table of a process's settings, each with its get and set. Runs in the kernel, on ranks and in scripts.

A setting travels as an *item*, a name and some bytes, so that two processes send each other only what differs. No
library is imported for the sake of its settings. A setting that cannot be carried over gives one notice, or an error.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import logging
import operator
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nbddp import _host
from nbddp._compat.pytorch import printing
from nbddp._compat.seed_hooks import Place, SeedWatch
from nbddp._process_state import environment, log_settings, torch_flags
from nbddp._rules import seeds

_log = logging.getLogger(__name__)

#: By name. Items are set in this order.
TABLE: dict[str, Setting] = {}
_told: set[str] = set()

#: Items without a row. To a new rank: the seed for the streams of libraries that the notebook has not imported.
FIRST_SEED = "seed"
#: From a rank: this and a stream's name, for the mark of a stream that the cell seeded.
SEEDED = "seeded "


@dataclass(frozen=True)
class Setting:
    """One row. Making it enters it in the table, which must happen in the kernel and on the ranks alike."""

    #: Its item's name, and what a notice calls it.
    name: str
    #: `get` and `set` are given this module, and are called only where it has been imported.
    module: str
    #: Returns something that pickles, and to the same bytes for as long as the setting is the same.
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    #: False for a preference, which only goes from the notebook to the ranks. Libraries change those as they are
    #: imported on a rank, which is no reason to change the notebook's.
    comes_back: bool = True
    #: It means nothing on another machine.
    local: bool = False
    #: What `get` raises while the setting has no value.
    unset: tuple[type[Exception], ...] = ()
    #: For a random stream: the functions that seed it.
    seeders: tuple[Place, ...] = ()
    #: It has many items, each named "name:key". `get` returns them all, and `set` is given some.
    keyed: bool = False

    def __post_init__(self) -> None:
        TABLE[self.name] = self

    def read(self) -> Mapping[str, bytes]:
        """Its items, as they are in this process."""
        module = sys.modules.get(self.module)
        if module is None:
            return {}
        try:
            return self.get(module) if self.keyed else {self.name: pickle.dumps(self.get(module))}
        except self.unset:
            _log.debug("%s has no value", self.name, exc_info=True)
        except Exception as error:  # any release of a library, set to anything, which pickle may refuse
            self.tell("read", error)
        return {}

    def write(self, item: str, value: bytes, module: Any) -> None:
        # Some of torch's flags are views of one another, and setting one to what it is already would change another.
        if not self.keyed and self.read().get(item) == value:
            return
        # Without a preference a cell only looks different. Without any other setting it may give other results.
        tolerated = FileNotFoundError if self.comes_back else Exception
        try:
            self.set(module, {item: value} if self.keyed else pickle.loads(value))
        except tolerated as error:
            self.tell("set", error)

    def tell(self, verb: str, error: Exception) -> None:
        text = (
            f"the setting {self.name!r} could not be {verb} ({type(error).__name__}: {error}), so the notebook and the "
            "ranks may differ in it. If it matters, set it in the cell that needs it."
        )
        if text not in _told:
            _told.add(text)
            _log.debug("%s could not be %s: %s", self.name, verb, type(error).__name__)
            _host.current.notice(text)


def row_of(item: str) -> Setting | None:
    """None for the items of others, such as the user's modules, which travel among the settings'."""
    return TABLE.get(item) or TABLE.get(item.partition(":")[0])


def snapshot(preferences: bool = True) -> dict[str, bytes]:
    items: dict[str, bytes] = {}
    for setting in list(TABLE.values()):
        if preferences or setting.comes_back:
            items.update(setting.read())
    return items


def difference(now: Mapping[str, bytes], before: Mapping[str, bytes]) -> dict[str, bytes]:
    """Only an environment variable can be removed. Any other item that is missing just could not be read."""
    changed = {item: value for item, value in now.items() if before.get(item) != value}
    removed = [item for item in before.keys() - now.keys() if before[item] and environment.variable_of(item)]
    return changed | dict.fromkeys(removed, environment.REMOVED)


def _if_imported(module: str, adapt: Callable[[Any], None]) -> None:
    if sys.modules.get(module) is not None:
        adapt(sys.modules[module])


def apply(
    items: Mapping[str, bytes], when_imported: Callable[[str, Callable[[Any], None]], None] = _if_imported
) -> None:
    """Items of modules that this process has not imported are skipped, unless `when_imported` keeps them for later."""
    for item, value in items.items():
        if setting := row_of(item):
            when_imported(setting.module, functools.partial(setting.write, item, value))


def random_states() -> dict[str, bytes]:
    """The items of the CPU's random streams."""
    return {item: state for stream in seeds.STREAMS for item, state in TABLE[stream].read().items()}


def watch_seeding(watch: SeedWatch, streams: Iterable[str], seeded: Callable[[str], None]) -> None:
    for stream in streams:
        watch.watch(TABLE[stream].seeders, functools.partial(seeded, stream))


def rank_seeds(rank: int) -> seeds.RankSeeds:
    """A record that hears whenever this process seeds a stream. NumPy's and torch's modules must be imported."""
    record = seeds.RankSeeds(rank)
    watch_seeding(
        SeedWatch(), seeds.STREAMS, lambda stream: record.seeded(stream, TABLE[stream].read().get(stream, b""))
    )
    return record


# The rows. One about a training framework goes in its file in `_integrations`.


def _set_path(_: Any, path: list[str]) -> None:
    sys.path[:] = path
    importlib.invalidate_caches()


def _directory(_: Any) -> tuple[str, int]:
    """With its inode, since `mv run old; mkdir run` puts another directory under the same path."""
    return os.getcwd(), os.stat(os.curdir).st_ino


def _arguments(_: Any) -> list[str]:
    """Those that a kernel was started with are Jupyter's, and would make argparse fail."""
    given = [str(argument) for argument in sys.argv]
    of_jupyter = "ipykernel" in sys.modules and len(given) > 1 and given[1:] == sys.orig_argv[1 - len(given) :]
    return [""] if of_jupyter else given


def _set_arguments(_: Any, arguments: list[str]) -> None:
    sys.argv[:] = arguments


Setting(environment.ROW, "os", environment.items, environment.set_items, keyed=True)
Setting("working directory", "os", _directory, lambda _, place: os.chdir(place[0]), local=True, unset=(OSError,))
Setting("module search path", "sys", lambda _: [str(entry) for entry in sys.path], _set_path, local=True)
Setting("command line", "sys", _arguments, _set_arguments)


def _numpy_state(numpy_random: Any) -> Any:
    state = numpy_random.get_state(legacy=False)
    inner = {key: value.tobytes() if key == "key" else value for key, value in state["state"].items()}
    return {**state, "state": inner}


def _set_numpy_state(numpy_random: Any, state: Any) -> None:
    if "key" in state["state"]:
        state["state"]["key"] = sys.modules["numpy"].frombuffer(state["state"]["key"], "uint32")
    numpy_random.set_state(state)


def _torch_state(torch: Any) -> bytes:
    state = torch.get_rng_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def _set_torch_state(torch: Any, state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _calls(getter: str, setter: str) -> tuple[Callable[[Any], Any], Callable[[Any, Any], object]]:
    return operator.methodcaller(getter), lambda module, value: getattr(module, setter)(value)


def _flag(name: str, flag: torch_flags.Flag) -> None:
    """One that this release or build of torch lacks is not set either. Another machine may lack a value too."""

    def set_if_readable(torch: Any, value: Any) -> None:
        try:
            if row.read():
                flag.set(torch, value)
        except (RuntimeError, ValueError) as error:
            row.tell("set", error)

    row = Setting(name, "torch", flag.get, set_if_readable, unset=torch_flags.UNREADABLE)


def _set_next_hook_id(hooks: Any, next_id: int) -> None:
    """Hooks are filed under a counter. Two sides that counted alone would overwrite each other's hooks."""
    hooks.RemovableHandle.next_id = max(hooks.RemovableHandle.next_id, next_id)


_TORCH_SEEDERS = (("torch", "manual_seed"), ("torch.random", "manual_seed"), ("torch", "seed"))
Setting(seeds.PYTHON, "random", *_calls("getstate", "setstate"), seeders=(("random", "seed"),))
Setting(seeds.NUMPY, "numpy.random", _numpy_state, _set_numpy_state, seeders=(("numpy.random", "seed"),))
Setting(seeds.TORCH, "torch", _torch_state, _set_torch_state, seeders=_TORCH_SEEDERS)

Setting("counter of hooks", "torch.utils.hooks", operator.attrgetter("RemovableHandle.next_id"), _set_next_hook_id)
Setting(
    "default dtype",
    "torch",
    # By name, since pickle searches every loaded module for a dtype's home, which takes milliseconds.
    lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
    lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
)
for _name, _row in torch_flags.FLAGS.items():
    _flag(_name, _row)
Setting("sharing strategy", "torch.multiprocessing", *_calls("get_sharing_strategy", "set_sharing_strategy"))
Setting("folder of torch.hub", "torch.hub", *_calls("get_dir", "set_dir"), local=True)


def _numpy_printing(numpy: Any) -> dict[str, Any]:
    """A `formatter` holds the user's functions, which plain pickle cannot send."""
    return {key: value for key, value in numpy.get_printoptions().items() if value is not None and key != "formatter"}


def _pandas_display(pandas: Any) -> dict[str, Any]:
    names = ("max_rows", "min_rows", "max_columns", "max_colwidth", "width", "precision")
    return {f"display.{name}": pandas.get_option(f"display.{name}") for name in names}


def _set_pandas_display(pandas: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        pandas.set_option(name, value)


def _rc_params(matplotlib: Any) -> dict[str, Any]:
    """As a plain dict, since reading the backend through `rcParams` would choose one. A rank has its own."""
    return {key: value for key, value in dict.items(matplotlib.rcParams) if key not in ("backend", "interactive")}


_preference = functools.partial(Setting, comes_back=False)
_preference("logging set-up", "logging", log_settings.loggers, log_settings.set_loggers)
_preference("logging.disable", "logging", lambda _: logging.root.manager.disable, lambda _, to: logging.disable(to))
_preference("warning filters", "warnings", log_settings.warning_filters, log_settings.set_warning_filters)
_preference("recursion limit", "sys", *_calls("getrecursionlimit", "setrecursionlimit"))
_preference("print options of torch", "torch", printing.options, printing.set_options)
_preference("print options of NumPy", "numpy", _numpy_printing, lambda numpy, own: numpy.set_printoptions(**own))
_preference("error handling of NumPy", "numpy", lambda numpy: numpy.geterr(), lambda numpy, own: numpy.seterr(**own))
_preference("display options of pandas", "pandas", _pandas_display, _set_pandas_display)
_preference("rcParams of matplotlib", "matplotlib", _rc_params, lambda module, own: dict.update(module.rcParams, own))
_preference("configuration of sklearn", "sklearn", lambda sk: sk.get_config(), lambda sk, own: sk.set_config(**own))
