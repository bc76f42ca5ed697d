"""DDP and `torch.compile` wrappers. The notebook sees what they wrap; ranks keep them, and can make them again.

Making a DDP wrapper here involves no collective, so a rank can do it on its own.
"""

from __future__ import annotations

import contextlib
import inspect
import pickle
import sys
import warnings
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbddp._integrations import prepared
from nbddp._objects.kinds import attachments
from nbddp._objects.kinds.base import Handler, Parts, as_dict, items_of
from nbddp._protocol.records import Kind, Record, Trait

if TYPE_CHECKING:
    from nbddp._objects.patch import Patch
    from nbddp._objects.scan import Scan

_construct = DistributedDataParallel.__init__
_restore: Any = DistributedDataParallel.__setstate__
_SIGNATURE = inspect.signature(_construct)
_ONLY_AT_FIRST = (
    *("self", "module", "init_sync", "output_device", "device_mesh"),
    *("delay_all_reduce_named_params", "param_to_hook_all_reduce"),
)
_IN_A_PICKLE = ("dim", "broadcast_buffers", "find_unused_parameters", "gradient_as_bucket_view", "static_graph")
#: For each live DDP wrapper: its options, the attributes that torch gave it, and its parameters' signature.
_built: weakref.WeakKeyDictionary[Any, tuple[dict[str, Any], frozenset[str], list[Any]]] = weakref.WeakKeyDictionary()
_compile_options: weakref.WeakKeyDictionary[Any, bytes | None] = weakref.WeakKeyDictionary()
#: The modules wrapped since the cell began, though their wrappers may be gone.
wrapped_lately: weakref.WeakSet[Any] = weakref.WeakSet()


def watch_ddp() -> None:
    """Note how each wrapper is made: its attributes do not tell, and differ between releases of torch."""

    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        given = _SIGNATURE.bind(self, *args, **kwargs).arguments
        if given.get("process_group") in (None, dist.group.WORLD) and not given.get("device_mesh"):
            given["module"] = _without_wrapper(given["module"])
        _construct(**given)
        _note(self, {name: value for name, value in given.items() if name not in _ONLY_AT_FIRST}, vars(self))

    def restore(self: Any, state: dict[str, Any]) -> None:
        """For `deepcopy` and `torch.load`."""
        options = {name: state[name] for name in _IN_A_PICKLE if name in state}
        _restore(self, state)
        _note(self, options, next((stock for _, stock, _ in _built.values()), vars(self)))

    construct.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
    construct.__doc__ = _construct.__doc__
    DistributedDataParallel.__init__ = construct  # type: ignore[method-assign]
    DistributedDataParallel.__setstate__ = restore  # type: ignore[method-assign]


def _note(wrapper: Any, options: dict[str, Any], stock: Iterable[str]) -> None:
    options["device_ids"] = bool(wrapper.device_ids)
    group = vars(wrapper)["process_group"]
    options["process_group"] = None if group is dist.group.WORLD else tuple(dist.get_process_group_ranks(group))
    _built[wrapper] = (options, frozenset(stock), _signature(wrapper.module))
    wrapped_lately.add(wrapper.module)


def _without_wrapper(module: Any) -> Any:
    """`model = DDP(model)` may run again, and the notebook's `model` is the plain one. Nesting would surprise."""
    inner = compiled[0] if (compiled := compiled_from(module)) else module
    wrapped = isinstance(inner, DistributedDataParallel) and inner in _built
    return inner.module if wrapped and _built[inner][0]["process_group"] is None else module


def live_wrappers() -> list[Any]:
    return list(_built)


def _signature(module: Any) -> list[Any]:
    return [(id(p), p.dtype, p.device, p.shape, p.requires_grad) for p in module.parameters()]


def is_outdated(wrapper: Any) -> bool:
    """Whether the module has gained, lost, frozen or converted parameters, which DDP would silently not follow."""
    return wrapper in _built and _built[wrapper][2] != _signature(wrapper.module)


def _extras(wrapper: Any) -> dict[str, Any]:
    """What a subclass or the user added to it."""
    stock = _built[wrapper][1] - {"_nbddp"}
    return {name: value for name, value in vars(wrapper).items() if name not in stock and not name.startswith("_join")}


def rewrap(wrapper: Any) -> None:
    """Rebuild a live wrapper in place, on today's process group, free of any half-finished step."""
    hooks, training = list(vars(wrapper).get("_comm_hooks", ())), wrapper.training
    options, module = _built[wrapper][0], wrapper.module
    extras = {name: value for name, value in vars(wrapper).items() if "_hooks" in name and isinstance(value, dict)}
    wrapper.reducer._remove_autograd_hooks()
    _wrap(wrapper, module, options, hooks, extras | _extras(wrapper), training)


def _wrap(
    wrapper: Any, module: Any, options: dict[str, Any], hooks: Any, extras: dict[str, Any], training: bool
) -> None:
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
    stock = _built[wrapper][1] - {name for name in extras if "_hooks" not in name}
    _built[wrapper] = (_built[wrapper][0], stock, _signature(module))
    vars(wrapper).update(extras, training=training)
    for hook, state in hooks:
        if not _is_ours(hook):
            wrapper.register_comm_hook(state, hook)
    if hasattr(type(wrapper), "_nbddp_rewrapped"):
        wrapper._nbddp_rewrapped()


def _group_of(members: tuple[int, ...]) -> Any:
    for group, ranks in dist.distributed_c10d._world.pg_group_ranks.items():
        if tuple(ranks) == members:
            return group
    raise RuntimeError(f"it was wrapped for the group of ranks {list(members)}, which is gone; wrap the model again")


def compiled_from(obj: Any) -> tuple[Any, Any] | None:
    """What a compiled module or function wraps, and dynamo's context for it."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if dynamo is None:
        return None
    if isinstance(obj, dynamo.OptimizedModule):
        return obj._orig_mod, obj.dynamo_ctx
    if inspect.isfunction(obj) and obj.__globals__ is vars(dynamo) and "_torchdynamo_orig_callable" in vars(obj):
        context = obj.__closure__[obj.__code__.co_freevars.index("self")].cell_contents  # type: ignore[index]
        return vars(obj)["_torchdynamo_orig_callable"], context
    return None


class _Wrappers(Handler):
    def describe(self, obj: Any, scan: Scan) -> Parts:
        if compiled := compiled_from(obj):
            inner, context = compiled
            if context not in _compile_options:
                _compile_options[context] = None
                with contextlib.suppress(Exception):  # then the default options will do
                    _compile_options[context] = cloudpickle.dumps(context)
            return Parts(Kind.WRAPPER, (inner, None, _compile_options[context]), traits=Trait.TRAINABLE)
        if obj not in _built:
            raise TypeError("it was wrapped in DDP outside the pool; pass its .module, and wrap that in the cell")
        hooks = tuple(item for item in vars(obj).get("_comm_hooks", ()) if not _is_ours(item[0]))
        shell = (obj.module, type(obj), items_of(_built[obj][0]), hooks)
        tables = {name: value for name, value in vars(obj).items() if name in attachments.HOOK_TABLES and value}
        return Parts(Kind.WRAPPER, shell, (items_of(_extras(obj) | tables), obj.training), Trait.TRAINABLE)

    def create(self, shell: Any, record: Record, patch: Patch) -> Any:
        inner, cls, options, *hooks = shell
        if cls is prepared.Vacancy:
            return prepared.vacancy(inner, patch)
        if cls is None:
            with contextlib.suppress(Exception):
                return pickle.loads(options)(inner)
            return torch.compile(inner)
        wrapper = cls.__new__(cls)
        torch.nn.Module.__init__(wrapper)  # enough of a module to be compiled before it is made in full
        wrapper.module = inner
        vars(wrapper)["_recipe"] = (inner, as_dict(options), hooks[0])
        return wrapper

    def fill(self, obj: Any, state: Any, record: Record, patch: Patch, old: Any) -> None:
        if not state:
            return
        extras, training = as_dict(state[0]), state[1]
        if recipe := vars(obj).pop("_recipe", None):
            module, options, hooks = recipe
            # Last, once the weights are in place.
            patch.at_end(lambda: _wrap(obj, module, options, hooks, extras, training), last=True)
        else:
            vars(obj).update(extras, training=training)

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        compiled = compiled_from(obj)
        return [("._orig_mod", compiled[0])] if compiled else [(".module", obj.module)]


def _is_ours(hook: Any) -> bool:
    """`prepare` registers its own hooks again."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("nbddp.")


WRAPPER = _Wrappers()
