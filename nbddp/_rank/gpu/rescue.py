"""Keeps a rank's finished work through an NCCL abort.

The host runs ahead of its GPU, so an optimizer step is usually queued behind a collective that is stuck. An abort lets
all of that run, on garbage. But until then it has not run, and the GPU's memory is the state at the collective:

1. `around`, on a side thread before the abort, reads that memory through a side stream.
2. `mend`, on the main thread before any more of the user's code, finds out what the abort has changed.
3. What had a value before the collective is put back. What was only made behind it never had one: it is *spoilt*, and
   is blanked, so that it cannot pass for a result.

Garbage that is used as an index breaks CUDA for good. The rank then reports from its copy (`salvage`) and is replaced.

Nothing is trusted by default: memory that could not be read in time is spoilt too. A signal handler may call `mend`,
so that logs nothing; the cell's report has its outcome.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from nbddp._compat.pytorch import cuda, fsdp, wrappers
from nbddp._compat.pytorch.distributed import flight_recorder
from nbddp._objects.buffers import blobs, devices
from nbddp._objects.kinds import dtensors, tensors
from nbddp._protocol.messages import Condition
from nbddp._rank.gpu.optimizer_steps import Mark, Steps
from nbddp._resources import free_memory
from nbddp._training import metrics

_log = logging.getLogger(__name__)

#: A driver may not let a side stream through. Reading is given up when no chunk has come for this long.
_PATIENCE = 3.0
_POLL = 0.02
#: The share of the host's time for censuses: while optimizers are making new state, and at other times.
_CENSUS_WHEN_DUE, _CENSUS_OTHERWISE = 0.1, 0.002
_UNREAD = b"", None


@dataclass
class _Image:
    """GPU and pinned memory while a collective is stuck."""

    #: By storage: its digest, and its bytes if they can be put back.
    read: dict[Any, tuple[bytes, list[torch.Tensor] | None]] = field(default_factory=dict)
    steps: dict[Any, Mark] = field(default_factory=dict)
    chunks: int = 0


class Rescue:
    def __init__(self, is_from_before: Callable[[Any], bool]) -> None:
        self._is_from_before = is_from_before
        self.steps = Steps(self._take_census)
        #: For storages made in this cell: an event by which they had their first value.
        self._written_by: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._image: _Image | None = None
        #: Once CUDA is unusable, freeing pinned memory or a tensor that two streams have used would end the process.
        self._never_freed: object = None
        self._last_census, self._census_due = (0.0, 0.0), False
        self.busy = False
        self.spoilt: weakref.WeakSet[Any] = weakref.WeakSet()
        self.condition = Condition.CLEAN

    def begin_cell(self) -> None:
        self.steps.begin_cell()
        self._written_by.clear()
        self._last_census = (0.0, 0.0)
        self.spoilt.clear()
        self._image, self.condition = None, Condition.CLEAN
        metrics.trust_gpu()

    def _take_census(self, state_grew: bool) -> None:
        """After a step: note what exists, since only that can be put back. It is rationed by the time that it takes."""
        began = time.monotonic()
        self._census_due = self._census_due or state_grew
        last, took = self._last_census
        if began - last >= took / (_CENSUS_WHEN_DUE if self._census_due else _CENSUS_OTHERWISE):
            self.note(_live())
            self._last_census, self._census_due = (began, time.monotonic() - began), False

    def note(self, written: Iterable[torch.Tensor]) -> None:
        """These have a value once the GPU has done what is queued by now."""
        if not cuda.is_capturing():
            event = cuda.event_now()
            for tensor in _exposed(t for t in written if t.is_cuda or hasattr(t, "is_paged")):
                self._written_by.setdefault(tensor.untyped_storage(), event)

    def around(self, abort: Callable[[], None], have_mended: Callable[[], None]) -> None:
        """Abort once the GPU is stuck or has no collective left. `have_mended` gets the main thread to `settle`."""
        image = None if flight_recorder.NCCL_RECORD.holds else _Image()  # with no record, nothing can be trusted
        while image is None:
            latest, operations = _latest_call(), flight_recorder.gpu_operations()
            stuck = _first_unfinished(operations)
            if stuck and stuck.reached:
                _log.debug("the GPU is stuck in %s, number %d: reading its memory", stuck.call, stuck.sequence)
                read = self._read_in_time(stuck)
                if _first_unfinished(flight_recorder.gpu_operations()) == stuck:  # or the GPU has moved on meanwhile
                    image = read
            elif stuck or (cuda.has_queued_work() and not any(o.pending for o in operations)):
                time.sleep(_POLL)  # what the GPU is working on counts as finished work, however long it takes
            else:
                _log.debug("no collective is pending on the GPU, so an abort spoils nothing")
                break
        if image:
            self._expect_garbage(image, have_mended)
        abort()
        if image is None and _latest_call() != latest:  # the main thread slipped one in
            self._expect_garbage(_Image(), have_mended)
            _log.debug("a collective was queued during the abort, so the GPU's memory is not trusted")

    def _expect_garbage(self, image: _Image, have_mended: Callable[[], None]) -> None:
        metrics.distrust_gpu()
        self._image = image
        have_mended()

    def _read_in_time(self, stuck: flight_recorder.Operation) -> _Image:
        image, chunks, self.busy = _Image(), -1, True
        reader = threading.Thread(target=self._read, args=(image, stuck), name="nbddp-rescue", daemon=True)
        reader.start()
        while reader.is_alive() and image.chunks > chunks:
            chunks = image.chunks
            reader.join(_PATIENCE)
        self.busy = False
        in_time = _Image(dict(image.read), image.steps)  # whatever it reads from here on may be from after the abort
        kept = sum(parts is not None for _, parts in in_time.read.values())
        _log.debug("copied %d of %d storages (gave up: %s)", kept, len(in_time.read), reader.is_alive())
        return in_time

    def _read(self, image: _Image, stuck: flight_recorder.Operation) -> None:
        """What it has not read by an error stays unread, and so will count as spoilt."""
        room = free_memory() // (2 * int(os.environ["LOCAL_WORLD_SIZE"]))
        with contextlib.suppress(RuntimeError), cuda.on_side_stream():
            image.steps = self.steps.finished()
            exposed = _exposed(_live())
            image.read.update(dict.fromkeys(_storages(exposed), _UNREAD))
            # The collective may have written a part of its own output. Only its shape says which tensor that is.
            skipped = _storages(t for t in exposed if tuple(t.shape) in stuck.shapes) - self._of_training()
            frozen = _storages(t for t in exposed if isinstance(t, torch.nn.Parameter) and not t.requires_grad)
            for storage in sorted(_storages(exposed) - skipped, key=lambda s: (s in frozen, s.nbytes())):
                keep = self._has_a_value(storage) and storage.nbytes() <= room
                if keep:
                    room -= storage.nbytes()
                digest, parts = xxhash.xxh3_128(), []
                for part in _chunks(storage):
                    digest.update(part.numpy().data)
                    if keep:
                        parts.append(part)
                    image.chunks += 1
                image.read[storage] = digest.digest(), parts if keep else None

    def _has_a_value(self, storage: Any) -> bool:
        event = self._written_by.get(storage)
        return self._is_from_before(storage) or (event is not None and event.query())

    def _weights(self) -> list[torch.Tensor]:
        modules = {*wrappers.wrapped_lately, *(wrapper.module for wrapper in wrappers.live_wrappers())}
        return [*self.steps.parameters(), *(t for m in modules for t in (*m.parameters(), *m.buffers()))]

    def _of_training(self) -> set[Any]:
        states = (state for optimizer in self.steps.finished() for state in optimizer.state.values())
        values = (value for state in states if isinstance(state, dict) for value in state.values())
        with_gradients = (t for t in _live() if isinstance(t, torch.nn.Parameter) and t.grad is not None)
        return _storages([*self._weights(), *with_gradients, *filter(torch.is_tensor, values)])

    @property
    def is_due(self) -> bool:
        return self._image is not None

    def settle(self) -> None:
        with contextlib.suppress(RuntimeError):  # CUDA is unusable, which the cell's end will say
            cuda.synchronize()
            self.mend()

    def mend(self) -> None:
        """Call it once the GPU has run dry."""
        image, self._image = self._image, None
        if image is None:
            return
        self.condition = Condition.SPOILT  # until all of this has worked
        undone = self.steps.rewind(image.steps)
        changed = set()
        exposed = _exposed(_live())
        for storage in _storages(exposed):
            digest, parts = image.read.get(storage, _UNREAD)
            if digest and digest == _digest(storage):
                continue
            changed.add(storage)
            if parts is None or sum(map(len, parts)) != storage.nbytes():
                self.spoilt.add(storage)
            else:
                _write(storage, parts)
        for tensor in _live():  # such a gradient is of a step that was never made
            if tensor.is_leaf and tensor.grad is not None and not changed.isdisjoint(_storages([tensor.grad])):
                tensor.grad = None
        if not self.spoilt.isdisjoint(_storages(self._weights())):
            return  # left as it is, for `%ddp pull`
        _blank(filter(self._is_new_garbage, exposed))
        self.condition = Condition.REWOUND if undone or changed.difference(self.spoilt) else Condition.CLEAN

    def salvage(self) -> bool:
        """In place of `mend`, when CUDA has become unusable. False if the copy does not have the whole weights."""
        image, self._image, live = self._image, None, _live()
        self._never_freed = image, live
        if image is None or any(map(dtensors.is_shard, live)):
            return False
        copies: dict[Any, torch.Tensor] = {}
        for storage in _storages(t for t in live if t.is_cuda).union(image.read):
            parts = image.read.get(storage, _UNREAD)[1]
            if parts is None or sum(map(len, parts)) != storage.nbytes():
                self.spoilt.add(storage)
            elif storage.device.type == "cpu":
                _write(storage, parts)
            else:
                copies[storage] = torch.cat(parts)
                parts.clear()
        if not self.spoilt.isdisjoint(_storages(self._weights())):
            return False
        self.steps.rewind(image.steps)
        for tensor in live:
            if tensor.is_leaf and tensor.is_cuda:
                tensor.grad = None
        _blank(t for t in live if t.is_cpu and self._is_new_garbage(t))
        floats = _storages(t for t in live if t.is_floating_point())

        def host_copy(storage: Any) -> torch.Tensor:
            blank = 0xFF if storage in floats else 0  # with every bit set, a float of any width is NaN
            if storage in copies:
                return copies[storage]
            return torch.full([storage.nbytes()], blank, dtype=torch.uint8, device="cpu")

        devices.host_copy, self.condition = host_copy, Condition.REWOUND
        return True

    def _is_new_garbage(self, tensor: torch.Tensor) -> bool:
        return any(storage in self.spoilt and not self._is_from_before(storage) for storage in _storages([tensor]))

    def is_spoilt(self, obj: Any) -> bool:
        """For a storage, or a DTensor, which travels without one."""
        if isinstance(obj, torch.UntypedStorage):
            return obj in self.spoilt
        return dtensors.is_shard(obj) and not self.spoilt.isdisjoint(_storages([obj]))


def _first_unfinished(operations: list[flight_recorder.Operation]) -> flight_recorder.Operation | None:
    """A barrier does not count: it holds the host too, so nothing is queued behind it."""
    unfinished = [o for o in operations if o.pending and o.name != "barrier"]
    return min(unfinished, key=lambda operation: not operation.reached, default=None)


def _latest_call() -> object:
    return [
        (operation.group, operation.sequence, operation.name) for operation in flight_recorder.gpu_operations()[-1:]
    ]


def _live() -> list[torch.Tensor]:
    found = [obj for obj in gc.get_objects() if issubclass(type(obj), torch.Tensor)]
    # A gradient is made in C++, and is no Python object until somebody asks for it.
    return found + [grad for tensor in found if tensor.is_leaf and (grad := tensor.grad) is not None]


def _exposed(candidates: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that queued work can write to."""
    found = []
    for tensor in candidates:
        with contextlib.suppress(RuntimeError):  # one that vmap or a CUDA graph owns has no storage to show
            if tensors.is_ordinary(tensor) and tensor.untyped_storage().data_ptr() and cuda.reaches(tensor):
                found.append(tensor)
    return found


def _storages(found: Iterable[Any]) -> set[Any]:
    local = (fsdp.local_part(t) if dtensors.is_shard(t) else t for t in found)
    return {t.untyped_storage() for t in local if tensors.is_ordinary(t) and tensors.is_readable(t)}


def _blank(spoilt: Iterable[torch.Tensor]) -> None:
    with torch.inference_mode():  # in which any tensor can be written to
        for tensor in spoilt:
            tensor.detach().fill_(math.nan if tensor.is_floating_point() else 0)


def _chunks(storage: Any) -> Iterator[torch.Tensor]:
    """By plain copies. They need neither a kernel, whose first use can wait for the whole GPU, nor GPU memory."""
    return (part.to("cpu", copy=True) for part in devices.as_bytes(storage).split(blobs.CHUNK))


def _write(storage: Any, parts: list[torch.Tensor]) -> None:
    for target, part in zip(devices.as_bytes(storage).split(blobs.CHUNK), parts, strict=True):
        target.copy_(part)


def _digest(storage: Any) -> bytes:
    digest = xxhash.xxh3_128()
    for part in _chunks(storage):
        digest.update(part.numpy().data)
    return digest.digest()
