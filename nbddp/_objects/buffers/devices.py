"""Placement, and the only code in this package that touches GPU memory. Runs on both sides.

Placement is not shared state. What lives on any GPU in one process lands on the receiver's own device: a rank's GPU,
or the CPU in the kernel, where nbddp never starts CUDA.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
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
    return blobs.from_memory(data.data_ptr(), data.numel(), data) if data.is_cpu else _fingerprinted(data)


def gpu_source(storage: torch.UntypedStorage) -> blobs.Source:
    return _fingerprinted(host_copy(storage) if host_copy else as_bytes(storage))


def _fingerprinted(data: torch.Tensor) -> blobs.Source:
    def chunks() -> Iterator[memoryview]:
        for part in data.split(blobs.CHUNK) if data.numel() else ():
            host = part.cpu()
            yield mappings.at(host.data_ptr(), host.numel(), host)

    return blobs.Source(Blob(fingerprint(data), data.numel()), chunks)


def fingerprint(data: torch.Tensor) -> bytes:
    """A digest worked out on the tensor's own device: each word is mixed with its position, and the results summed.

    Every step of the mix is one-to-one, so a change to any single word always shows.
    """
    import torch

    whole = data.numel() // 8 * 8
    sums: list[int] = []
    for part in data[:whole].split(_WORDS_AT_ONCE * 8) if whole else ():
        try:
            sums += _sums(part)
        except torch.OutOfMemoryError:  # the results of a cell that has filled the GPU must still come back
            sums += _sums(part.cpu())
    summary = [*sums, *data[whole:].tolist()]
    return xxhash.xxh3_128_digest(repr((data.numel(), summary)).encode())


def _sums(part: torch.Tensor) -> list[int]:
    import torch

    words = (part.clone() if part.storage_offset() % 8 or part.data_ptr() % 8 else part).view(torch.int64)
    mixed = torch.arange(1, words.numel() + 1, device=part.device).mul_(_odd(b"position")).bitwise_xor_(words)
    sums = []
    for name in (b"first", b"second", b"third"):
        mixed.bitwise_xor_(mixed.bitwise_right_shift(32).bitwise_and_(0xFFFFFFFF)).mul_(_odd(name))
        sums.append(mixed.sum())
    return torch.stack(sums).tolist()


def _odd(name: bytes) -> int:
    return ctypes.c_int64(xxhash.xxh3_64_intdigest(name) | 1).value


def from_host(data: memoryview) -> torch.Tensor:
    import torch

    return torch.frombuffer(data, dtype=torch.uint8) if len(data) else torch.empty(0, dtype=torch.uint8, device="cpu")


def tensor_over(data: memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    import torch

    return from_host(data).view(dtype).reshape(shape) if len(data) else torch.empty(shape, dtype=dtype)
