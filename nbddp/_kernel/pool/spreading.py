"""Who sends segments to which node: the kernel at most twice, and then each node that has them, to one at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from nbddp._kernel.pool.nodes import Event, Node
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File

_FROM_THE_KERNEL = 2


class Spread:
    def __init__(self, lacking: Mapping[Node, list[int]], nodes: list[Node], files: Mapping[int, File]) -> None:
        self._lacking, self._nodes, self._files = lacking, nodes, files
        #: For each node that is being served, the node that does so. None is the kernel.
        self._senders: dict[Node, Node | None] = {}
        self._sent: Counter[int] = Counter()

    def advance(self) -> None:
        for node, numbers in self._lacking.items():
            if node in self._senders:
                continue
            busy = [sender for to, sender in self._senders.items() if not to.segments.issuperset(self._lacking[to])]
            free = (other for other in self._nodes if other.alive and other not in busy)
            sender = next((other for other in free if other.segments.issuperset(numbers)), None)
            if all(self._sent[number] < _FROM_THE_KERNEL for number in numbers) or not (sender or busy):
                self._from_kernel(node)
            elif sender:
                self._senders[node] = sender
                sender.link.send(m.Offer(numbers, sender.address, node.certificate))

    def hear(self, event: Event) -> None:
        offered = event.message if isinstance(event.message, m.Offered) else None
        for node, sender in self._senders.items():
            if sender is not event.node:
                continue
            if offered and offered.certificate == node.certificate and offered.port:
                node.link.send(m.Collect(self._lacking[node], sender.address, offered.port, sender.certificate))
            elif event.message is None or (offered and offered.certificate == node.certificate):
                self._from_kernel(node)

    def _from_kernel(self, node: Node) -> None:
        self._senders[node] = None
        for number in set(self._lacking[node]) - node.segments:
            self._sent[number] += 1
            node.link.send(m.Segment(number), [self._files[number]])
