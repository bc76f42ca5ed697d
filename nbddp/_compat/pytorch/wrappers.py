"""The live DDP wrappers of a rank or an exported script: how each was made, and how to make it again.

Making a wrapper here involves no collective, so a rank can do it on its own.
"""

from __future__ import annotations

import inspect
import logging
import warnings
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbddp._compat.features import Feature
from nbddp._compat.probes import uses_attributes
from nbddp._compat.pytorch.compiled import uncompiled

_log = logging.getLogger(__name__)

_DDP = "torch.nn.parallel:DistributedDataParallel"
_ONLY_AT_FIRST = (
    *("self", "module", "init_sync", "output_device", "device_mesh"),
    *("delay_all_reduce_named_params", "param_to_hook_all_reduce"),
)
_IN_A_PICKLE = ("dim", "broadcast_buffers", "find_unused_parameters", "gradient_as_bucket_view", "static_graph")


class _Built(NamedTuple):
    #: The constructor's arguments, but `device_ids` is a flag and `process_group` its ranks, or None for all.
    options: dict[str, Any]
    #: The attributes that torch gave the wrapper.
    stock: frozenset[str]
    #: What the reducer assumes of the parameters.
    signature: list[Any]


_built: weakref.WeakKeyDictionary[Any, _Built] = weakref.WeakKeyDictionary()
#: The modules wrapped since the cell began, though their wrappers may be gone.
wrapped_lately: weakref.WeakSet[Any] = weakref.WeakSet()


def _construct(original: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    given, wrapper = call.arguments, args[0]
    if given.get("process_group") in (None, dist.group.WORLD) and not given.get("device_mesh"):
        given["module"] = _without_wrapper(given["module"])
    original(*call.args, **call.kwargs)
    _note(wrapper, {name: value for name, value in given.items() if name not in _ONLY_AT_FIRST}, vars(wrapper))


def _restore(original: Any, wrapper: Any, state: dict[str, Any]) -> None:
    """For `deepcopy` and `torch.load`."""
    options = {name: state[name] for name in _IN_A_PICKLE if name in state}
    original(wrapper, state)
    _note(wrapper, options, next((built.stock for built in _built.values()), vars(wrapper)))


_WATCHING = Feature(
    "Keeping track of DDP wrappers",
    "torch",
    "a model must be wrapped in each cell that trains it, and only its `.module` comes back",
    patches={f"{_DDP}.__init__": _construct, f"{_DDP}.__setstate__": _restore},
)
_REBUILDING = Feature(
    "Making a DDP wrapper again",
    "torch",
    "a wrapper outlives neither a stop nor a change to its model's parameters",
    needs=[
        "torch.distributed:Reducer._remove_autograd_hooks",
        "torch.distributed.distributed_c10d:_world.pg_group_ranks",
    ],
    probe=uses_attributes(_DDP, "_comm_hooks", "reducer"),
)


def watch_ddp() -> None:
    """Note how each wrapper is made: its attributes do not tell, and differ between releases of torch."""
    _WATCHING.install()


def _note(wrapper: Any, options: dict[str, Any], stock: Iterable[str]) -> None:
    options["device_ids"] = bool(wrapper.device_ids)
    group = vars(wrapper)["process_group"]
    options["process_group"] = None if group is dist.group.WORLD else tuple(dist.get_process_group_ranks(group))
    _built[wrapper] = _Built(options, frozenset(stock), _signature(wrapper.module))
    wrapped_lately.add(wrapper.module)


def _without_wrapper(module: Any) -> Any:
    """`model = DDP(model)` may run again, and the notebook's `model` is the plain one. Nesting would surprise."""
    inner = uncompiled(module)
    is_wrapper = isinstance(inner, DistributedDataParallel) and inner in _built
    return inner.module if is_wrapper and _built[inner].options["process_group"] is None else module


def _signature(module: Any) -> list[Any]:
    return [(id(p), p.dtype, p.device, p.shape, p.requires_grad) for p in module.parameters()]


def live_wrappers() -> list[Any]:
    return list(_built)


def is_outdated(wrapper: Any) -> bool:
    """Whether the module has gained, lost, frozen or converted parameters, which DDP would silently not follow."""
    return wrapper in _built and _built[wrapper].signature != _signature(wrapper.module)


def options_of(wrapper: Any) -> dict[str, Any] | None:
    """None if it was not made under `watch_ddp`."""
    return _built[wrapper].options if wrapper in _built else None


def extras_of(wrapper: Any) -> dict[str, Any]:
    """The attributes that a subclass or the user added to it."""
    stock = _built[wrapper].stock - {"_nbddp"}
    return {name: value for name, value in vars(wrapper).items() if name not in stock and not name.startswith("_join")}


def comm_hooks_of(wrapper: Any) -> tuple[tuple[Any, Any], ...]:
    """The user's, each with its state. `prepare` registers its own again."""
    _REBUILDING.require()
    return tuple((hook, state) for hook, state in vars(wrapper).get("_comm_hooks", ()) if not _is_ours(hook))


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("nbddp.")


def rewrap(wrapper: Any) -> None:
    """Rebuild a live wrapper in place, on today's process group, free of any half-finished step."""
    _log.debug("rebuilding the DDP wrapper of a %s", type(wrapper.module).__name__)
    comm_hooks = comm_hooks_of(wrapper)
    hook_tables = {name: value for name, value in vars(wrapper).items() if "_hooks" in name and isinstance(value, dict)}
    extras = hook_tables | extras_of(wrapper)
    wrapper.reducer._remove_autograd_hooks()
    wrap(wrapper, wrapper.module, _built[wrapper].options, comm_hooks, extras, wrapper.training)


def wrap(
    wrapper: Any, module: Any, options: dict[str, Any], comm_hooks: Any, extras: dict[str, Any], training: bool
) -> None:
    """Run DDP's constructor on `wrapper`, with what `options_of`, `comm_hooks_of` and `extras_of` gave."""
    _REBUILDING.require()
    options = dict(options)
    on_gpu = options.pop("device_ids") and any(p.is_cuda for p in module.parameters())
    members = options.pop("process_group")
    if members is not None:
        options["process_group"] = _group_of(members)
    frozen = [] if any(p.requires_grad for p in module.parameters()) else list(module.parameters())[:1]
    for parameter in frozen:  # DDP refuses a module with nothing to train, but one may be frozen for a while
        parameter.requires_grad_(True)
    vars(wrapper).update(extras)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user has had them once
        device_ids = [next(module.parameters()).device] if on_gpu else None
        DistributedDataParallel.__init__(wrapper, module, device_ids=device_ids, init_sync=False, **options)
    for parameter in frozen:
        parameter.requires_grad_(False)
    # The extras were there when the constructor ended, and so have passed for torch's own.
    stock = _built[wrapper].stock - {name for name in extras if "_hooks" not in name}
    _built[wrapper] = _built[wrapper]._replace(stock=stock, signature=_signature(module))
    vars(wrapper).update(extras, training=training)
    for hook, state in comm_hooks:
        wrapper.register_comm_hook(state, hook)
    if hasattr(type(wrapper), "_nbddp_rewrapped"):
        wrapper._nbddp_rewrapped()


def _group_of(members: tuple[int, ...]) -> Any:
    for group, ranks in dist.distributed_c10d._world.pg_group_ranks.items():
        if tuple(ranks) == members:
            return group
    raise RuntimeError(f"it was wrapped for the group of ranks {list(members)}, which is gone; wrap the model again")
