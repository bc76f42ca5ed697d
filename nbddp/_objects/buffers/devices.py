"""Placement, and the only code in this package that touches GPU memory. Runs on both sides.

Placement is not shared state. What lives on any GPU in one process lands on the receiver's own device: a rank's GPU,
or the CPU in the kernel, where nbddp never starts CUDA.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import xxhash

from nbddp import _host
from nbddp._objects.buffers import blobs, mappings
from nbddp._protocol.records import Blob

if TYPE_CHECKING:
    import torch

_WORDS_AT_ONCE = 1 << 21  # bounds the fingerprint's scratch space to some tens of MiB
#: Set once this process's CUDA is unusable: it gives the bytes of a GPU storage, from a copy on the host.
host_copy: Callable[[Any], torch.Tensor] | None = None


def own() -> str:
    return _host.current.device or "cpu"


def own_device() -> Any:
    import torch

    return torch.device(own())


def own_gpu(index: int | None = None) -> Any:
    """What a CUDA `torch.device` from the other side means here."""
    import torch

    return torch.device(_host.current.device or ("cuda" if index is None else f"cuda:{index}"))


def reduce_device(device: torch.device) -> tuple[Any, ...]:
    if device.type != "cuda":
        return type(device), (str(device),)
    return own_gpu, () if str(device) == _host.current.device else (device.index,)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    import torch

    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def source(data: torch.Tensor) -> blobs.Source:
    """A blob from a flat tensor of bytes. One on a GPU stays there unless somebody asks for its contents."""
    return blobs.from_memory(data.data_ptr(), data.numel(), data) if data.is_cpu else _fingerprinted([data])[0]


def gpu_sources(storages: Sequence[torch.UntypedStorage]) -> list[blobs.Source]:
    return _fingerprinted(list(map(host_copy or as_bytes, storages)))


def _fingerprinted(tensors: Sequence[torch.Tensor]) -> list[blobs.Source]:
    return [
        blobs.Source(Blob(digest, data.numel()), functools.partial(_chunks, data), joinable=(_joined, data))
        for data, digest in zip(tensors, fingerprints(tensors), strict=True)
    ]


def _chunks(data: torch.Tensor) -> Iterator[memoryview]:
    for part in data.split(blobs.CHUNK) if data.numel() else ():
        host = part.cpu()
        yield mappings.at(host.data_ptr(), host.numel(), host)


def _joined(tensors: Sequence[torch.Tensor]) -> memoryview:
    import torch

    try:
        host = torch.cat(list(tensors)).cpu()
    except RuntimeError:  # the GPU is full, or they are on several
        host = torch.cat([data.cpu() for data in tensors])
    return mappings.at(host.data_ptr(), host.numel(), host)


def upload(pairs: Sequence[tuple[Blob, torch.UntypedStorage]], reader: blobs.Reader) -> None:
    """Small blobs cross to a GPU in one copy, and are parted there."""
    import torch

    for batch in blobs.batches(pairs, lambda pair: pair[0].size):
        parts, targets = [reader.private(blob) for blob, _ in batch], [as_bytes(storage) for _, storage in batch]
        with contextlib.suppress(torch.OutOfMemoryError):
            if len(batch) > 1 and len({target.device for target in targets}) == 1:
                staged = from_host(memoryview(bytearray().join(parts))).to(targets[0].device)
                torch.split_with_sizes_copy(staged, [len(part) for part in parts], out=targets)
                continue
        for part, target in zip(parts, targets, strict=True):
            target.copy_(from_host(part))


def fingerprint(data: torch.Tensor) -> bytes:
    return fingerprints([data])[0]


def fingerprints(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Digests worked out on the tensors' own device: each word is mixed with its position, and the results summed.

    Every step of the mix is one-to-one, so a change to any single word always shows. Pieces of one length are mixed
    together, and the host waits once.
    """
    import torch

    #: By device and length, each with its place in a summary: the index of its tensor, and its own among that one's.
    pieces: dict[tuple[Any, int], list[tuple[tuple[int, int], torch.Tensor]]] = {}
    for index, data in enumerate(tensors):
        whole, step = data.numel() // 8 * 8, _WORDS_AT_ONCE * 8
        cuts = [*range(0, whole, step), *{whole} - {data.numel()}, data.numel()]
        for start, end in itertools.pairwise(cuts):
            pieces.setdefault((data.device, end - start), []).append(((index, start), data[start:end]))
    results: dict[Any, list[tuple[Sequence[tuple[int, int]], torch.Tensor]]] = {}
    for (_, length), alike in pieces.items():
        for start in range(0, len(alike), count := max(_WORDS_AT_ONCE * 8 // length, 1)):
            places, rows = zip(*alike[start : start + count], strict=True)
            try:
                sums = _sums(rows)
            except torch.OutOfMemoryError:  # the results of a cell that has filled the GPU must still come back
                sums = _sums([row.cpu() for row in rows])
            results.setdefault(sums.device, []).append((places, sums))
    found: list[tuple[tuple[int, int], list[int]]] = []
    for parts in results.values():
        try:
            numbers = torch.cat([sums for _, sums in parts]).tolist()
        except torch.OutOfMemoryError:
            numbers = [row for _, sums in parts for row in sums.tolist()]
        found += zip((place for places, _ in parts for place in places), numbers, strict=True)
    summaries = [[data.numel()] for data in tensors]
    for (index, _), numbers in sorted(found):
        summaries[index] += numbers
    return [xxhash.xxh3_128_digest(repr(summary).encode()) for summary in summaries]


def _sums(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    """Three for each row, which has whole words or less than one."""
    import torch

    is_aligned = len(rows) == 1 and not (rows[0].storage_offset() % 8 or rows[0].data_ptr() % 8)
    table = rows[0] if is_aligned else torch.cat(list(rows))
    words = (table.long() if len(rows[0]) < 8 else table.view(torch.int64)).view(len(rows), -1)
    mixed = torch.arange(1, words.shape[1] + 1, device=words.device).mul_(_odd(b"position"))
    mixed = mixed.view(1, -1).bitwise_xor_(words) if len(rows) == 1 else mixed ^ words
    sums = []
    for name in (b"first", b"second", b"third"):
        mixed.bitwise_xor_(mixed.bitwise_right_shift(32).bitwise_and_(0xFFFFFFFF)).mul_(_odd(name))
        sums.append(mixed.sum(1))
    return torch.stack(sums, 1)


def _odd(name: bytes) -> int:
    return ctypes.c_int64(xxhash.xxh3_64_intdigest(name) | 1).value


def from_host(data: memoryview) -> torch.Tensor:
    import torch

    return torch.frombuffer(data, dtype=torch.uint8) if len(data) else torch.empty(0, dtype=torch.uint8, device="cpu")


def tensor_over(data: memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    import torch

    return from_host(data).view(dtype).reshape(shape) if len(data) else torch.empty(shape, dtype=dtype)
