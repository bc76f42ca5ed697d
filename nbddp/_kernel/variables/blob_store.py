"""Where each blob is: in the kernel, in a segment on some node, or still only in a rank's memory.

Runs in the kernel. A blob is stored once however many objects and ranks have it, and a segment crosses to a node once.
A blob that is in none of `inline`, `places` and `holders` is lost.
"""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from nbddp._errors import NbddpError
from nbddp._kernel.pool.nodes import Event, Node
from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.pool.spreading import Spread
from nbddp._objects.buffers import blobs
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File
from nbddp._protocol.records import Blob, Key, Place, Record
from nbddp._resources import most_open_files

_log = logging.getLogger(__name__)

#: What is moving, the bytes done and the bytes in all.
Transfer = tuple[str, int, int]
#: Each writer of segments numbers them from a range of its own, so that none need ask.
_NUMBERS_AT_ONCE = 1 << 24
#: So many segments below this size are merged, however many files may be open.
_MANY, _SMALL = 64, 2 << 20


class Store:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.inline: dict[bytes, bytes] = {}
        self.places: dict[bytes, Place] = {}
        #: For a blob that has not been copied anywhere: the ranks that have it, each with the object's key.
        self.holders: dict[bytes, dict[int, Key]] = {}
        #: Told of a transfer as it goes, and None at its end.
        self.progress: Callable[[Transfer | None], None] = lambda transfer: None
        self.last_error = ""
        #: By number: the segments that the kernel has, and how many blobs of each segment are in use.
        self._files: dict[int, File] = {}
        self._blobs_in: Counter[int] = Counter()
        self._next = 0
        #: The unanswered orders to write segments, by rank; and the segments on their way here, with their node.
        self._fetching: Counter[int] = Counter()
        self._getting: dict[int, Node] = {}
        #: The segments that are crossing the network to a node, and how much of each crossing is done.
        self._sending: set[tuple[Node, int]] = set()
        self._crossed: Counter[tuple[Node, int]] = Counter()
        self._sizes: dict[int, int] = {}
        self._refusal = ""
        #: For a blob in a segment on another machine: the ranks that had it, to turn to if that machine is lost.
        self._spares: dict[bytes, dict[int, Key]] = {}
        self._moved: Callable[[int], None] = lambda count: None
        pool.nodes.listeners.append(self._keep_track)

    def __contains__(self, digest: object) -> bool:
        return digest in self.inline or digest in self.places

    def is_lost(self, digest: bytes) -> bool:
        return digest not in self and digest not in self.holders

    def note_holder(self, rank: int, records: Mapping[Key, Record]) -> list[bytes]:
        """A rank has reported these. Returns the digests of the blobs in them that only ranks have."""
        unstored = {blob.digest: key for key in records for blob in records[key].blobs if blob.digest not in self}
        for digest, key in unstored.items():
            self.holders.setdefault(digest, {})[rank] = key
        return list(unstored)

    def fresh_numbers(self) -> int:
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
                        places, files = blobs.write_segments(rest, self.fresh_numbers(), progress=moved)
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
            self._sizes[place.segment] = max(self._sizes.get(place.segment, 0), place.offset + place.size)
            ranks = self.holders.pop(digest, None)
            if ranks and len(self._pool.nodes.all) > 1:
                self._spares[digest] = ranks
        self._drop({place.segment for place in places.values()})

    def release(self, digests: Iterable[bytes]) -> None:
        emptied = set()
        for digest in digests:
            self.inline.pop(digest, None)
            self.holders.pop(digest, None)
            self._spares.pop(digest, None)
            if place := self.places.pop(digest, None):
                self._blobs_in[place.segment] -= 1
                emptied.add(place.segment)
        self._drop(emptied)

    def _drop(self, segments: set[int]) -> None:
        unused = {number for number in segments if self._blobs_in[number] <= 0}
        for number in unused:
            self._files.pop(number, None)
            self._blobs_in.pop(number, None)
            self._sizes.pop(number, None)
            self._getting.pop(number, None)
        for node in self._pool.nodes.all:
            if there := node.segments & unused:
                node.segments -= there
                node.link.send(m.DropSegments(sorted(there)))

    def compact(self) -> None:
        """Merge the smallest segments into one, as each is an open file here and in a supervisor.

        It goes to disk, because what has been mapped from the old ones keeps their memory. No delivery may be waiting.
        """
        if len(self._files) < _MANY // 4:
            return
        numbers = sorted(self._files, key=self._sizes.__getitem__)
        chosen = {number for number in numbers if self._sizes[number] < _SMALL}
        if len(numbers) > most_open_files() // 4:
            chosen.update(numbers[: len(numbers) // 2])
        elif len(chosen) < _MANY:
            return
        old = {digest: place for digest, place in self.places.items() if place.segment in chosen}
        try:
            places, file = blobs.merge_segments(old, self._files, number := self.fresh_numbers())
        except OSError:  # they are as safe where they are
            _log.debug("%d segments could not be merged", len(chosen), exc_info=True)
            return
        self.release(old)
        self._files[number] = file
        self._place(places)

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
                self._wait(lambda: not +self._fetching and not self._getting)
        if not on_disk:
            self._get(self._worth_a_copy({self.places[digest].segment for digest in missing if digest in self.places}))

    def _worth_a_copy(self, segments: set[int]) -> set[int]:
        """Results are safe from the loss of their node only in the kernel. It takes as much as a result may have."""
        room, chosen = self._pool.settings.max_return_bytes, set()
        for number in sorted(segments - self._files.keys(), key=self._sizes.__getitem__):
            room -= self._sizes[number]
            if room >= 0:
                chosen.add(number)
        return chosen

    def _wait(self, done: Callable[[], object]) -> None:
        """Whatever ends the wait also ends the transfers over the network."""
        nodes = self._pool.nodes
        try:
            if self._pool.busy:
                nodes.wait_aside(done)
            else:
                nodes.wait(done, None, "Moving data")
        finally:
            for node, number in {*self._sending, *((node, n) for n, node in self._getting.items() if not node.local)}:
                node.link.send(m.Cancel([number]))
                self._getting.pop(number, None)
            self._sending.clear()
            self._crossed.clear()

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
                    orders[rank] = m.Fetch([], [], self.fresh_numbers(), on_disk)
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
            self._refusal = ""
            with self._moving("fetching", sum(self._sizes[number] for number in missing)):
                for number in missing - self._getting.keys():
                    self._ask_for(number, next(node for node in self._pool.nodes.all if number in node.segments))
                self._wait(lambda: not self._getting or self._refusal)
            if self._refusal:
                raise NbddpError(f"The kernel's machine has no room for the results: {self._refusal}.")

    def _ask_for(self, number: int, node: Node) -> None:
        self._getting[number] = node
        node.link.send(m.GetSegment(number))

    def provide(self, segments: Collection[int], nodes: Iterable[Node]) -> None:
        """Put segments on the nodes that lack them."""
        lacking = [(node, number) for node in nodes for number in segments if number not in node.segments]
        self._get({number for _, number in lacking})
        remote: dict[Node, list[int]] = {}
        for node, number in (pair for pair in lacking if pair[1] in self._files):
            if node.local:
                node.link.send(m.Segment(number), [self._files[number]])
                node.segments.add(number)
            else:
                remote.setdefault(node, []).append(number)
                self._sending.add((node, number))
        if remote:
            self._spread(remote)

    def _spread(self, nodes: Mapping[Node, list[int]]) -> None:
        spread, listeners = Spread(nodes, self._pool.nodes.all, self._files), self._pool.nodes.listeners

        def is_over() -> object:
            spread.advance()
            return not self._sending or self._refusal or not all(node.alive for node in nodes)

        self._refusal = ""
        listeners.append(spread.hear)
        try:
            with self._moving("sending", sum(self._sizes[number] for _, number in self._sending)):
                self._wait(is_over)
        finally:
            listeners.remove(spread.hear)
        if lost := ", ".join(node.name for node in nodes if not node.alive):
            raise NbddpError(f"{lost} was lost while the cell's data was being sent, so the cell did not run.")
        if self._refusal:
            raise NbddpError(f"The cell's data could not be stored, so the cell did not run: {self._refusal}.")

    def _advance(self, node: Node, number: int, size: int) -> None:
        if (node, number) in self._sending or (self._getting.get(number) is node and not node.local):
            self._moved(size - self._crossed[node, number])
            self._crossed[node, number] = size

    def rescue(self) -> None:
        """Copy to the kernel what only the nodes hold, before they are let go."""
        self._get(set(self._blobs_in))

    def lose(self, rank: int) -> None:
        self._fetching.pop(rank, None)
        for ranks in self._spares.values():
            ranks.pop(rank, None)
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
            case m.Arriving(number, size):
                self._advance(node, number, size)
            case m.Stored(number, error) if error:
                if (node, number) in self._sending or number in self._getting:
                    self._refusal = f"{error}, on {node.name}" if (node, number) in self._sending else error
            case m.Stored(number):
                self._advance(node, number, self._sizes.get(number, 0))
                self._sending.discard((node, number))
                node.segments.add(number)
                self._drop({number})  # it may have arrived after all, and be of no more use
            case m.Segment(number):
                self._advance(node, number, self._sizes.get(number, 0))
                self._getting.pop(number, None)
                if number in self._blobs_in:
                    self._files[number] = event.files[0]
            case None:
                self._getting = {number: asked for number, asked in self._getting.items() if asked is not node}
                there, node.segments = node.segments, set()
                gone = there.difference(self._files, *(other.segments for other in self._pool.nodes.all))
                lost = {d: self._spares.get(d) for d, place in self.places.items() if place.segment in gone}
                self.release(lost)
                self.holders.update((digest, ranks) for digest, ranks in lost.items() if ranks)
