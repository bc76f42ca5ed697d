"""Where each blob is: in the kernel, in a segment on some node, or still only in a rank's memory.

A blob is stored once however many objects and ranks have it, and a segment crosses to a node once.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator

from nbddp._errors import NbddpError
from nbddp._notebook.nodes import Event, Node
from nbddp._notebook.pool import Pool
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File
from nbddp._protocol.records import Blob, Key, Place
from nbddp._state import blobs

_NUMBERS_AT_ONCE = 1 << 24


class Store:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.inline: dict[bytes, bytes] = {}
        self.places: dict[bytes, Place] = {}
        #: For a blob that has not been copied anywhere: the ranks that have it, each with the object's key.
        self.holders: dict[bytes, dict[int, Key]] = {}
        #: Told what is moving, the bytes done and the bytes in all; and None at the end.
        self.progress: Callable[[tuple[str, int, int] | None], None] = lambda transfer: None
        self.last_error = ""
        self._files: dict[int, File] = {}
        self._blobs_in: Counter[int] = Counter()
        self._next = 0
        self._fetching: Counter[int] = Counter()
        self._getting: dict[int, Node] = {}
        self._moved: Callable[[int], None] = lambda count: None
        pool.nodes.listeners.append(self._keep_track)

    def __contains__(self, digest: object) -> bool:
        return digest in self.inline or digest in self.places

    def is_lost(self, digest: bytes) -> bool:
        return digest not in self and digest not in self.holders

    def _numbers(self) -> int:
        self._next += _NUMBERS_AT_ONCE
        return self._next

    @contextlib.contextmanager
    def _moving(self, what: str, total: int) -> Iterator[Callable[[int], None]]:
        done = 0

        def moved(count: int) -> None:
            nonlocal done
            done = min(done + count, total)
            self.progress((what, done, total))

        self._moved = moved
        try:
            moved(0)
            yield moved
        finally:
            self._moved = lambda count: None
            self.progress(None)

    def add(self, sources: Iterable[blobs.Source]) -> None:
        """Copy the notebook's blobs. The stop button may end it, and nothing is kept then."""
        inline, rest = blobs.take_inline(source for source in sources if source.blob.digest not in self)
        if rest:
            with self._moving("sending", sum(source.blob.size for source in rest)) as moved:
                try:
                    with self._pool.nodes.button.armed():
                        places, files = blobs.write_segments(rest, self._numbers(), progress=moved)
                except (OSError, MemoryError) as error:
                    raise NbddpError(f"The cell's data could not be copied for the ranks: {error}.") from None
            self._files.update(files)
            self._place(places)
        self.inline.update(inline)

    def _place(self, places: dict[bytes, Place]) -> None:
        for digest, place in places.items():
            if digest not in self.places:
                self.places[digest] = place
                self._blobs_in[place.segment] += 1
            self.holders.pop(digest, None)
        self._drop({place.segment for place in places.values()})

    def release(self, digests: Iterable[bytes]) -> None:
        emptied = set()
        for digest in digests:
            self.inline.pop(digest, None)
            self.holders.pop(digest, None)
            if place := self.places.pop(digest, None):
                self._blobs_in[place.segment] -= 1
                emptied.add(place.segment)
        self._drop(emptied)

    def _drop(self, segments: set[int]) -> None:
        unused = {number for number in segments if self._blobs_in[number] <= 0}
        for number in unused:
            self._files.pop(number, None)
            self._blobs_in.pop(number, None)
        for node in self._pool.nodes.all:
            if there := node.segments & unused:
                node.segments -= there
                node.link.send(m.DropSegments(sorted(there)))

    def snapshot(self, wanted: Iterable[Blob], on_disk: bool = False) -> None:
        """Have blobs that are only in a rank's memory written to segments on its node, each by one rank."""
        missing = {blob.digest: blob.size for blob in wanted if blob.digest in self.holders}
        if not missing:
            return
        self.last_error = ""
        with self._moving("saving" if on_disk else "fetching", sum(missing.values())):
            tried: set[tuple[bytes, int]] = set()
            while orders := self._orders(missing, tried, on_disk):
                for rank, order in orders.items():
                    self._fetching[rank] += 1
                    self._pool.tell([rank], order)
                self._pool.nodes.wait(lambda: not +self._fetching and not self._getting, None, "Fetching results")

    def _orders(self, sizes: dict[bytes, int], tried: set[tuple[bytes, int]], on_disk: bool) -> dict[int, m.Fetch]:
        orders: dict[int, m.Fetch] = {}
        loads: Counter[int] = Counter()
        for digest, size in sizes.items():
            if ranks := [rank for rank in self.holders.get(digest, ()) if (digest, rank) not in tried]:
                # The first node's ranks share the work of writing what they all have.
                rank = min(ranks, key=lambda rank: (self._pool.node_of(rank).index, loads[rank] >> 24, rank))
                tried.add((digest, rank))
                loads[rank] += size
                if rank not in orders:
                    orders[rank] = m.Fetch([], [], self._numbers(), on_disk)
                orders[rank].keys.append(self.holders[digest][rank])
                orders[rank].digests.append(digest)
        return orders

    def reader(self, wanted: Collection[Blob]) -> blobs.Reader:
        """Bring blobs to the kernel, as far as they can still be had."""
        self.snapshot(wanted)
        self._get({self.places[blob.digest].segment for blob in wanted if blob.digest in self.places})
        return blobs.Reader(self.inline, self.places, self._files)

    def _get(self, segments: set[int]) -> None:
        if missing := segments - self._files.keys():
            total = sum(place.size for place in self.places.values() if place.segment in missing)
            with self._moving("fetching", total):
                for number in missing - self._getting.keys():
                    self._ask_for(number, next(node for node in self._pool.nodes.all if number in node.segments))
                self._pool.nodes.wait(lambda: not self._getting, None, "Fetching results")

    def _ask_for(self, number: int, node: Node) -> None:
        self._getting[number] = node
        node.link.send(m.GetSegment(number))

    def provide(self, segments: Collection[int], nodes: Iterable[Node]) -> None:
        """Put segments on the nodes that lack them."""
        lacking = [(node, number) for node in nodes for number in segments if number not in node.segments]
        self._get({number for _, number in lacking})
        for node, number in lacking:
            if number in self._files:
                node.segments.add(number)
                node.link.send(m.Segment(number), [self._files[number]])

    def rescue(self) -> None:
        """Copy to the kernel what only the nodes hold, before they are let go."""
        self._get(set(self._blobs_in))

    def lose(self, rank: int) -> None:
        self._fetching.pop(rank, None)
        for digest, ranks in list(self.holders.items()):
            if ranks.pop(rank, None) is not None and not ranks:
                del self.holders[digest]

    def _keep_track(self, event: Event) -> None:
        node = event.node
        match event.message:
            case m.Fetched(places, error):
                self._fetching.subtract(event.ranks)
                self.last_error = error or self.last_error
                numbers = {place.segment for place in places.values()}
                node.segments |= numbers
                self._place(places)
                self._moved(sum(place.size for place in places.values()))
                for number in numbers & node.segments if node.local else ():  # costs nothing, and outlives the node
                    self._ask_for(number, node)
            case m.Segment(number):
                self._getting.pop(number, None)
                if number in self._blobs_in:
                    self._files[number] = event.files[0]
            case None:
                self._getting = {number: asked for number, asked in self._getting.items() if asked is not node}
                there, node.segments = node.segments, set()
                gone = there.difference(self._files, *(other.segments for other in self._pool.nodes.all))
                self.release([digest for digest, place in self.places.items() if place.segment in gone])
