"""Bulk bytes, named by their digest: where they come from, how they are stored in segments, how they are read.

Runs on both sides. A finished segment is never written again, because private mappings would show the write.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import xxhash

from nbddp._objects.buffers import mappings
from nbddp._protocol.channel import File
from nbddp._protocol.records import Blob, Place
from nbddp._resources import permitted_cores

CHUNK = 64 << 20  # the stop button is heard between chunks
_MOST_THREADS = 8  # more would only wait for memory
_SEGMENT = 32 << 20  # small blobs share a file of about this size, and it is freed when the last of them goes
_INLINE_EACH = 64 << 10
_INLINE_IN_ALL = 512 << 10

_BATCH = 16 << 20

_T = TypeVar("_T")
Buffer = bytes | bytearray | memoryview


class Source(msgspec.Struct, gc=False):
    """A blob that has not been copied yet. It is good only until user code runs again."""

    blob: Blob
    chunks: Callable[[], Iterable[Buffer]]
    #: A finished segment that holds just this blob already.
    file: File | None = None
    #: For one on a GPU: a function that brings several over in one copy, and what to give it for this one.
    joinable: tuple[Callable[[list[Any]], memoryview], Any] | None = None

    def read(self) -> bytes:
        return b"".join(self.chunks())


class _Span(msgspec.Struct, gc=False):
    """A closure in its place would give the garbage collector five objects to visit for each small tensor."""

    address: int
    size: int
    owner: object

    def __call__(self) -> tuple[Buffer]:
        return (bytes(mappings.glimpse(self.address, self.size)),)


def from_buffer(data: Buffer) -> Source:
    view = memoryview(data)
    if len(view) <= CHUNK:
        return Source(Blob(xxhash.xxh3_128_digest(view), len(view)), lambda: (view,))
    with ThreadPoolExecutor(min(permitted_cores(), _MOST_THREADS), "nbddp-hash") as threads:
        digests = b"".join(threads.map(_digest_of_chunk, _split(view)))
    return Source(Blob(xxhash.xxh3_128_digest(digests), len(view)), lambda: _split(view))


def _digest_of_chunk(chunk: memoryview) -> bytes:
    digest = xxhash.xxh3_128()
    digest.update(chunk)  # this form lets go of the GIL
    return digest.digest()


def from_memory(address: int, size: int, owner: object) -> Source:
    if size <= _INLINE_EACH:
        return Source(Blob(xxhash.xxh3_128_digest(mappings.glimpse(address, size)), size), _Span(address, size, owner))
    view = mappings.at(address, size, owner)
    if size >= mappings.MAP_FROM and (mapping := mappings.unwritten(address, size)):
        return Source(Blob(mapping.digest, size), lambda: _split(view), mapping.file)
    return from_buffer(view)


def _split(view: memoryview) -> Iterator[memoryview]:
    return (view[start : start + CHUNK] for start in range(0, len(view), CHUNK))


def batches(items: Iterable[_T], size_of: Callable[[_T], int]) -> Iterator[list[_T]]:
    """Runs of items that are small enough to be copied as one."""
    batch: list[_T] = []
    total = 0
    for item in items:
        if batch and total + size_of(item) > _BATCH:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size_of(item)
    yield from [batch] if batch else ()


def _brought_over(sources: Iterable[Source]) -> Iterator[Source]:
    for batch in batches(sources, lambda source: source.blob.size):
        on_gpu = [source.joinable for source in batch if source.joinable and source.blob.size]
        rest = on_gpu[0][0]([part for _, part in on_gpu]) if len(on_gpu) > 1 else None
        for source in batch:
            if rest and source.joinable:
                part, rest = rest[: source.blob.size], rest[source.blob.size :]
                source = Source(source.blob, functools.partial(_split, part))
            yield source


def take_inline(sources: Iterable[Source]) -> tuple[dict[bytes, bytes], list[Source]]:
    """The blobs that are worth putting in a message, and the rest."""
    inline, rest, room = [], [], _INLINE_IN_ALL
    for source in sources:
        if source.blob.size <= min(_INLINE_EACH, room):
            inline.append(source)
            room -= source.blob.size
        else:
            rest.append(source)
    return {source.blob.digest: source.read() for source in _brought_over(inline)}, rest


def write_segments(
    sources: Iterable[Source], first: int, on_disk: bool = False, progress: Callable[[int], None] | None = None
) -> tuple[dict[bytes, Place], dict[int, File]]:
    """Copy blobs into new segments, numbered from `first`."""
    places: dict[bytes, Place] = {}
    files: dict[int, File] = {}
    numbers = itertools.count(first)
    segment, end = -1, _SEGMENT
    for source in _brought_over(sorted(sources, key=lambda source: source.blob.size)):
        if source.file:
            places[source.blob.digest] = place = Place(next(numbers), 0, source.blob.size)
            files[place.segment] = source.file
            continue
        if end + source.blob.size > _SEGMENT or segment < 0:
            segment, end = next(numbers), 0
            files[segment] = mappings.new_file(on_disk)
        start = end = _start_of(source.blob.size, end)
        for chunk in source.chunks():
            end = _write(files[segment], chunk, end)
            if progress:
                progress(len(chunk))
        places[source.blob.digest] = Place(segment, start, end - start)
    return places, files


def merge_segments(
    places: Mapping[bytes, Place], files: Mapping[int, File], number: int
) -> tuple[dict[bytes, Place], File]:
    """Copy blobs from their segments into one new segment, on disk."""
    merged, file, end = {}, mappings.new_file(on_disk=True), 0
    for digest, old in places.items():
        merged[digest] = Place(number, _start_of(old.size, end), old.size)
        end = merged[digest].offset
        for done in range(0, old.size, CHUNK):
            end = _write(file, os.pread(files[old.segment].fd, min(CHUNK, old.size - done), old.offset + done), end)
    return merged, file


def _start_of(size: int, end: int) -> int:
    """A blob that is to be mapped begins on a page."""
    return end + (-end % mappings.PAGE if size >= mappings.MAP_FROM else 0)


def _write(file: File, data: Buffer, offset: int) -> int:
    """Returns where it ends."""
    rest = memoryview(data)
    while rest:
        count = os.pwrite(file.fd, rest, offset)
        rest, offset = rest[count:], offset + count
    return offset


@dataclass
class Reader:
    """The blobs that a patch may use. All are on this machine before it starts."""

    inline: Mapping[bytes, bytes]
    places: Mapping[bytes, Place]
    files: Mapping[int, File]

    def mapped(self, blob: Blob) -> memoryview | None:
        place = self.places.get(blob.digest)
        if place is None or not mappings.can_map(place.offset, place.size):
            return None
        return mappings.map_private(self.files[place.segment], place.offset, mappings.Mapping(place.size, blob.digest))

    def private(self, blob: Blob) -> memoryview:
        """The blob as memory that the caller may keep and write to."""
        if blob.digest in self.inline:
            return memoryview(bytearray(self.inline[blob.digest]))
        if view := self.mapped(blob):
            return view
        view = memoryview(bytearray(self.places[blob.digest].size))
        self._read(blob, view)
        return view

    def overwrite(self, blob: Blob, address: int) -> None:
        """Make the memory at `address`, which has the blob's size, hold the blob."""
        if not blob.size:
            return
        place = self.places.get(blob.digest)
        if place and place.offset % mappings.PAGE == 0 and mappings.mapping_at(address, blob.size):
            mappings.remap(address, self.files[place.segment], place.offset, mappings.Mapping(blob.size, blob.digest))
        elif place:
            self._read(blob, mappings.glimpse(address, blob.size))
        else:
            mappings.glimpse(address, blob.size)[:] = self.inline[blob.digest]

    def _read(self, blob: Blob, target: memoryview) -> None:
        place, done = self.places[blob.digest], 0
        while done < place.size:
            count = os.preadv(self.files[place.segment].fd, [target[done : done + CHUNK]], place.offset + done)
            if not count:
                raise EOFError("a segment is shorter than its blob")
            done += count
