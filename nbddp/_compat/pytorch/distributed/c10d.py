"""The insides of torch.distributed that a rank needs to keep its process groups alive from cell to cell.

What reads the groups may be called on any thread, and returns copies, since the main thread may make a group meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from nbddp._compat.features import Feature

#: A timeout breaks a group for good, and a rank may sit at a breakpoint for days. nbddp keeps its own deadlines.
FOREVER = timedelta(days=365)
SOURCE_FILE = distributed_c10d.__file__
GROUP = "torch.distributed:ProcessGroup"
_C10D = "torch.distributed.distributed_c10d"
_DDP_FORWARD = "torch.nn.parallel:DistributedDataParallel._pre_forward"

# Which groups there are.

REGISTRY = Feature(
    "Following subgroups",
    "torch",
    "a hang in a subgroup takes a second press, and subgroups must be made again after a stop or a failure",
    needs=[f"{_C10D}:_world.{name}" for name in ("pg_names", "group_count")],
)
SEQUENCE_NUMBERS = Feature(
    "Counting collectives",
    "torch",
    "mismatched collectives are not found when a cell ends, and every stop or failure makes the groups again",
    needs=[f"{GROUP}._get_sequence_number_for_group"],
)
GROUP_NAMES = Feature(
    "Restoring subgroups",
    "torch",
    "subgroups and device meshes must be made again after a stop or a failure",
    needs=[f"{_C10D}:_process_group_name"],
)


def groups() -> dict[Any, str]:
    """The name of each group that this rank is in."""
    if REGISTRY.holds:
        return dict(distributed_c10d._world.pg_names)
    world: Any = dist.group.WORLD
    return {world: world.group_name} if dist.is_initialized() else {}


def members(group: Any) -> tuple[int, ...]:
    """Their global ranks, in the group's order; none if the group has been destroyed."""
    try:
        return tuple(dist.get_process_group_ranks(group))
    except KeyError:
        return ()


def groups_made() -> int | None:
    """The count that torch names the next group by."""
    return distributed_c10d._world.group_count if REGISTRY.holds else None


def set_groups_made(count: int) -> None:
    if REGISTRY.holds:
        distributed_c10d._world.group_count = count


def collectives_issued(group: Any) -> int | None:
    """None if the backend keeps no count."""
    try:
        return int(group._get_sequence_number_for_group()) if SEQUENCE_NUMBERS.holds else None
    except RuntimeError:
        return None


def new_group_named(name: str, ranks: Sequence[int], backend: str) -> None:
    """Under any other name, the group would pass for another one, so then it is not made."""
    if GROUP_NAMES.holds:
        with GROUP_NAMES.patched({f"{_C10D}:_process_group_name": lambda *_, **__: name}):
            dist.new_group(list(ranks), backend=backend)


# Making groups.


def _meet_members(store: Any, name: str, members: list[int]) -> None:
    keys = {member: f"meeting/{name}/{member}" for member in members}
    store.set(keys[dist.get_rank()], b"")
    store.wait(list(keys.values()))


def _meet_and_connect(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Nothing could free a rank that waits while NCCL connects a group. So the members meet at the store first."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    ranks = given["global_ranks_in_group"]
    if ranks and "nccl" in str(given["backend"]) and dist.get_rank() in ranks:
        _meet_members(given["store"], given["group_name"], ranks)
    return original(*args, **kwargs)


def _helper_has_parameters() -> bool:
    parameters = inspect.signature(distributed_c10d._new_process_group_helper).parameters
    return parameters.keys() >= {"global_ranks_in_group", "backend", "store", "group_name"}


def _destroy_subgroup(original: Any, group: Any = None) -> None:
    if group is not None and group is not dist.group.WORLD:
        original(group)


DEFAULT_GROUP = Feature(
    "Keeping the pool's group",
    "torch",
    "a cell must not call init_process_group or destroy_process_group",
    needs=[f"{_C10D}:init_process_group", f"{_C10D}:destroy_process_group"],
)
NO_TIMEOUT = Feature(
    "Subgroups without a timeout",
    "torch",
    "a long wait, as at a breakpoint, breaks a subgroup",
    patches={f"{_C10D}:_get_default_timeout": lambda *_, **__: FOREVER},
)
# The default group is bound to its GPU, so `new_group` would split it, and hang unless every rank took part in that.
# Under torchrun, code need not: only a group's members may call it, or its backend may be gloo.
NO_SPLITTING = Feature(
    "Making subgroups as under torchrun",
    "torch",
    "on GPUs, every rank must call new_group, even for a group that it is not in",
    patches={f"{_C10D}:_get_split_source": lambda *_, **__: None},
)
MEETING = Feature(
    "Stopping in new_group",
    "torch",
    "a rank that waits in new_group for one that never comes has to be killed",
    patches={f"{_C10D}:_new_process_group_helper": _meet_and_connect},
    probe=_helper_has_parameters,
)


def adapt_group_making(instead_of_init: Callable[[Mapping[str, Any]], None]) -> None:
    """The default group becomes the pool's alone. `instead_of_init` gets the arguments of a cell's own attempt."""

    def init(original: Any, *args: Any, **kwargs: Any) -> None:
        instead_of_init(inspect.signature(original).bind(*args, **kwargs).arguments)

    DEFAULT_GROUP.install(dict(zip(DEFAULT_GROUP.needs, (init, _destroy_subgroup), strict=True)))
    for name in ("init_process_group", "destroy_process_group") if DEFAULT_GROUP.holds else ():
        setattr(dist, name, getattr(distributed_c10d, name))  # one object in both places, or it cannot be pickled
    for feature in (NO_TIMEOUT, NO_SPLITTING, MEETING):
        feature.install()


def group_being_made(frames: Sequence[FrameType]) -> tuple[int, ...]:
    """If this stack, innermost frame first, waits for other ranks to make a group: that group's members."""
    if frames[0].f_code is _meet_members.__code__:
        return tuple(frames[0].f_locals["members"])
    if frames[0].f_code.co_filename == SOURCE_FILE:
        for frame in frames[:3]:  # from torch 2.14, the backend is made one call further in
            if frame.f_code.co_name in ("_new_process_group_helper", "_store_based_barrier"):
                return tuple(frame.f_locals.get("global_ranks_in_group") or range(dist.get_world_size()))
    return ()


# Seeing calls. The patches are on `ProcessGroup`'s methods, so they see a call however the user imported the function.

#: The operation, the group's name and the peer's global rank of the latest send or receive. gloo keeps no record of it.
last_exchange: list[tuple[str, str, int | None]] = []


def _note_exchange(operation: str, has_peer: bool, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    ranks = members(group)
    peer = ranks[args[1]] if has_peer and len(args) > 1 and 0 <= args[1] < len(ranks) else None
    last_exchange[:] = [(operation, group.group_name, peer)]
    return original(group, *args, **kwargs)


EXCHANGES = Feature(
    "Following sends and receives",
    "torch",
    "a hang in a send or a receive over gloo is not diagnosed",
    patches={
        f"{GROUP}.send": functools.partial(_note_exchange, "send", True),
        f"{GROUP}.recv": functools.partial(_note_exchange, "recv", True),
        f"{GROUP}.recv_anysource": functools.partial(_note_exchange, "recv", False),
    },
)

_PREFIXES = ("allreduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all", "reduce", "_reduce")
_UNPREFIXED = ("barrier", "broadcast", "gather", "scatter")
_PUBLIC_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}

COLLECTIVE_HOOK = Feature(
    "Pausing before a collective",
    "torch",
    "ranks are not stopped at the same step, and `--strict` cannot be used",
    needs=[_DDP_FORWARD, *(f"{GROUP}.{name}" for name in ("allreduce", *_UNPREFIXED))],
)


def before_collectives(hook: Callable[[str, Any, tuple[Any, ...]], None]) -> contextlib.ExitStack:
    """Call `hook(operation, group, arguments)` on the main thread. A DDP forward counts, with no group."""

    def call(operation: str, original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            hook(operation, None if operation == "forward" else owner, args)
        return original(owner, *args, **kwargs)

    operations = {f"{GROUP}.{name}": _PUBLIC_NAMES.get(name, name.lstrip("_")) for name in _collectives()}
    operations[_DDP_FORWARD] = "forward"
    return COLLECTIVE_HOOK.patched({target: functools.partial(call, name) for target, name in operations.items()})


def _collectives() -> list[str]:
    return [name for name in vars(dist.ProcessGroup) if name.startswith(_PREFIXES) or name in _UNPREFIXED]


WAITS = Feature(
    "Timing collectives",
    "torch",
    "`--profile` sees only the communication at the end of a backward pass",
    needs=["torch.distributed:Work.wait", "torch.distributed:_broadcast_coalesced"],
)


def around_waits(replacement: Callable[..., Any]) -> contextlib.ExitStack:
    """Around each call in which a rank may wait for others."""
    return WAITS.patched(dict.fromkeys([*WAITS.needs, *(f"{GROUP}.{name}" for name in _collectives())], replacement))


def tensors_in(arguments: Any) -> Iterator[torch.Tensor]:
    """A collective takes tensors, lists of them, and lists of such lists."""
    if isinstance(arguments, torch.Tensor):
        yield arguments
    elif isinstance(arguments, list | tuple):
        for member in arguments:
            yield from tensors_in(member)


def replace_breakpoint(replacement: Callable[..., None]) -> None:
    """torch's own reads /dev/stdin, and ends in a barrier. This one is pickled by the same name."""
    replacement.__module__, replacement.__qualname__ = "torch.distributed", "breakpoint"
    dist.breakpoint = replacement


# Breaking groups.

_UNUSED_TAG = 0x6E62
BACKEND_OF_GROUP = Feature(
    "Stopping a backend that is built on gloo",
    "torch",
    "a rank that is blocked in such a backend has to be killed",
    needs=[f"{GROUP}._get_backend"],
)


def uses_gloo(group: Any) -> bool:
    if "gloo" in str(dist.get_backend(group)):
        return True
    try:
        return BACKEND_OF_GROUP.holds and isinstance(group._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
    except (RuntimeError, AttributeError):  # it has no backend for the CPU, or torch was built without gloo
        return False


def close_gloo(group: Any) -> None:
    """gloo's `abort` frees nothing, but a receive that times out closes the group's connections."""
    receive = inspect.unwrap(dist.ProcessGroup.recv)  # this is no exchange of the user's
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                receive(group, [torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
