"""Copy-on-write mappings of segments. Every process maps the one copy, and its writes stay its own.

Mappings are made through libc rather than `mmap.mmap`, which keeps a descriptor per mapping and cannot map new
contents at an old address.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import tempfile
import weakref
from dataclasses import dataclass
from typing import Any

from nbddp._protocol.channel import File

PAGE = mmap.PAGESIZE
#: Smaller buffers are copied: a mapping costs a system call and cannot be resized.
MAP_FROM = 256 * 1024
_MOST_MAPPINGS = 40_000  # Linux allows a process 65,530
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_Anywhere: Any = ctypes.c_ubyte * (1 << 46)
#: All of this process's addresses but for the first page, at which no buffer can begin.
_MEMORY = memoryview((ctypes.c_ubyte * (1 << 60)).from_address(PAGE)).cast("B")
# The top byte of a pagemap entry: present, swapped, file-backed. A page that was written is no longer file-backed.
_UNWRITTEN = bytes(top for top in range(256) if not top & 0x40 and (not top & 0x80 or top & 0x20))


@dataclass
class Mapping:
    size: int
    digest: bytes
    #: The segment itself, where `share` made it and nothing else keeps it.
    file: File | None = None


_mappings: dict[int, Mapping] = {}


def at(address: int, size: int, owner: object = None) -> memoryview:
    """The bytes at an address. They keep `owner` alive."""
    array = _Anywhere.from_address(address)
    array.owner = owner
    return memoryview(array).cast("B")[:size]


def glimpse(address: int, size: int) -> memoryview:
    """A tenth of the cost of `at`, for bytes whose owner the caller holds."""
    return _MEMORY[address - PAGE : address - PAGE + size]


def new_file(on_disk: bool = False) -> File:
    """A file with no name, so that nothing is left behind whatever happens to this process."""
    if hasattr(os, "memfd_create") and not on_disk:
        return File(os.memfd_create("nbddp"))
    with tempfile.TemporaryFile(prefix="nbddp-") as file:
        return File(os.dup(file.fileno()))


def can_map(offset: int, size: int) -> bool:
    return size >= MAP_FROM and offset % PAGE == 0 and len(_mappings) < _MOST_MAPPINGS


def map_private(file: File, offset: int, mapping: Mapping) -> memoryview:
    address = _mmap(file, offset, mapping.size)
    view = at(address, mapping.size)
    _mappings[address] = mapping
    weakref.finalize(view.obj, _unmap, address, mapping.size).atexit = False
    return view


def remap(address: int, file: File, offset: int, mapping: Mapping) -> None:
    """Put new contents under an existing mapping, so that every view of it follows and nothing is copied."""
    _mmap(file, offset, mapping.size, address)
    _mappings[address] = mapping


def mapping_at(address: int, size: int) -> Mapping | None:
    mapping = _mappings.get(address)
    return mapping if mapping and mapping.size == size else None


def unwritten(address: int, size: int) -> Mapping | None:
    """The mapping at this address, if the page tables show that nothing wrote to it: far cheaper than hashing it."""
    mapping = mapping_at(address, size)
    return mapping if mapping and _pagemap_works() and _pages_unwritten(address, size) else None


def _pages_unwritten(address: int, size: int) -> bool:
    wanted = -(-size // PAGE) * 8
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        entries = os.pread(pagemap.fileno(), wanted, address // PAGE * 8)
    return len(entries) == wanted and not entries[7::8].translate(None, _UNWRITTEN)


@functools.cache
def _pagemap_works() -> bool:
    """Sandboxed kernels lack the page map or fill it with zeros, so try it on a page whose state is known."""
    file = new_file()
    os.pwrite(file.fd, bytes(PAGE), 0)
    address = _mmap(file, 0, PAGE)
    try:
        page = at(address, PAGE)
        before = page[0] == 0 and _pages_unwritten(address, PAGE)
        page[0] = 1
        return sys.byteorder == "little" and before and not _pages_unwritten(address, PAGE)
    except OSError:
        return False
    finally:
        _unmap(address, PAGE)


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


def _mmap(file: File, offset: int, size: int, address: int | None = None) -> int:
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE | (_MAP_FIXED if address else 0)
    result: int = _libc().mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fd, offset)
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _unmap(address: int, size: int) -> None:
    _mappings.pop(address, None)
    _libc().munmap(address, size)
