"""The global random streams (torch, NumPy, `random`) around a prepared loop, on each rank.

While any such loop runs, each rank draws from private streams, derived from the shared ones and its rank. The shared
streams are set aside, advance only when a sampler uses them, as in one process, and return when the last loop ends.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from nbddp._training import pytrees, world

States = dict[str, Any]

CPU = ("torch", "numpy", "random")
_ACCESS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "torch": (torch.default_generator.get_state, torch.default_generator.set_state),
    "numpy": (lambda: np.random.get_state(legacy=False), lambda state: np.random.set_state(state)),
    "random": (random.getstate, random.setstate),
    "cuda": (lambda: _cuda().get_state(), lambda state: _cuda().set_state(state)),
}

_loops: set[object] = set()
_set_aside: States = {}  # the shared streams, while the private ones are in place
_private_seed: int | None = None


def capture(*names: str) -> States:
    return {name: _ACCESS[name][0]() for name in names}


def capture_all() -> States:
    return capture(*CPU, "cuda") if world.device().type == "cuda" else capture(*CPU)


def frozen(states: States) -> States:
    """As tensors and plain values, for a checkpoint."""
    inner = {name: np.asarray(part).tolist() for name, part in states["numpy"]["state"].items()}
    return states | {"numpy": states["numpy"] | {"state": inner}}


def thawed(states: States) -> States:
    return {name: state.clone() if isinstance(state, torch.Tensor) else state for name, state in states.items()}


def take_up(states: States) -> None:
    """Go on from where an earlier process's loop had got to, in private streams if there are any."""
    global _private_seed
    restore(states)
    _private_seed = torch.initial_seed()


def restore(states: States) -> None:
    for name, state in states.items():
        _ACCESS[name][1](state)


def seeded(seed: int) -> States:
    """States of the CPU streams that are the same on every rank."""
    kind = getattr(np.random, capture("numpy")["numpy"]["bit_generator"])
    generator = torch.Generator().manual_seed(seed)
    return {"torch": generator.get_state(), "numpy": kind(seed).state, "random": random.Random(seed).getstate()}


def enter(loop: object, salt: object) -> None:
    """Go private for as long as `loop` runs. `salt` tells apart loops that start from the same shared state."""
    global _set_aside, _private_seed
    _loops.add(loop)
    if _set_aside and not _reseeded():
        return
    restore(_kept())
    on_gpu = world.device().type == "cuda"
    _set_aside = capture_all()
    _private_seed = diverge(world.rank(), salt)
    if on_gpu:  # every rank's has the same seed after a `torch.manual_seed`
        _cuda().manual_seed(_seed(_private_seed, _set_aside["cuda"]))


def leave(loop: object) -> None:
    if loop in _loops:
        _loops.remove(loop)
        if not _loops:
            reset()


def is_private(loop: object) -> bool:
    return loop in _loops


def reset() -> None:
    """Put the shared streams back, whatever loops think that they are still running."""
    global _set_aside
    _loops.clear()
    kept, _set_aside = _kept(), {}
    restore(kept)


@contextmanager
def shared() -> Iterator[None]:
    """Draw from the shared streams inside the block."""
    global _set_aside
    aside = {name: state for name, state in _kept().items() if name in CPU}
    if not aside:
        yield
        return
    private, running = capture(*aside), set(_loops)
    everything, _set_aside = _set_aside, {}  # so that a nested block does nothing
    restore(aside)
    try:
        yield
    finally:
        if running & _loops:  # the last loop may have been collected meanwhile
            _set_aside = everything | capture(*aside)
            restore(private)


@contextmanager
def borrowing(states: States) -> Iterator[None]:
    """Draw from `states` inside the block, and advance them in place. This process's own streams do not move."""
    own = capture(*states)
    restore(states)
    try:
        yield
    finally:
        states.update(capture(*states))
        restore(own)


def diverge(rank: int, salt: object = None) -> int:
    """Reseed the CPU streams from their present state and `rank`. Returns torch's new seed."""
    states = capture(*CPU)
    seed = _seed(rank, salt, states["torch"])
    torch.default_generator.manual_seed(seed)
    # `set_state`, because a call of `seed` is taken for the user's wish to keep the ranks apart for good.
    kind = getattr(np.random, states["numpy"]["bit_generator"])
    np.random.set_state(kind(_seed(seed, states["numpy"])).state)
    random.setstate(random.Random(_seed(seed, np.array(states["random"][1]))).getstate())
    return seed


def _kept() -> States:
    """The streams to put back. If the user has seeded torch meanwhile, that stands, as it would in one process."""
    return {name: state for name, state in _set_aside.items() if name in ("numpy", "random") or not _reseeded()}


def _reseeded() -> bool:
    return torch.initial_seed() != _private_seed


def _seed(*sources: object) -> int:
    return int(pytrees.fingerprint([(source, "|") for source in sources]), 16) >> 1


def _cuda() -> torch.Generator:
    torch.cuda.init()
    index = world.device().index
    return torch.cuda.default_generators[torch.cuda.current_device() if index is None else index]
