"""The notebook's variables, as the ranks share them. Runs in the kernel. `Variables` is the one door.

Whatever was done through it, the notebook has each variable's value, or a stand-in that says why not; never a stale
one. The ledger, the object table and the blobs are private to this package.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Set
from typing import Any

from nbddp._errors import NbddpError
from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.variables import plain_code, rank_values
from nbddp._kernel.variables.blob_store import Transfer
from nbddp._kernel.variables.history import copies
from nbddp._kernel.variables.history.undo import Undo
from nbddp._kernel.variables.map_trip import MapTrip
from nbddp._kernel.variables.notebook_side import NotebookSide
from nbddp._kernel.variables.outbound import Delivery, Inputs, Outbound
from nbddp._kernel.variables.plain_code import Reach
from nbddp._kernel.variables.plain_watch import PlainWatch
from nbddp._kernel.variables.recovery import Quarantine
from nbddp._kernel.variables.round_trip import RoundTrip
from nbddp._objects.names import Names
from nbddp._objects.table import PROVIDED, UNBOUND, Namespace
from nbddp._protocol.records import ABSENT, Key, Kind, Trait
from nbddp._rules.ledger import EVERY

__all__ = ["Delivery", "Inputs", "MapTrip", "Reach", "RoundTrip", "Transfer", "Variables"]
_log = logging.getLogger(__name__)


class Variables:
    def __init__(self, namespace: Namespace, pool: Pool) -> None:
        self.namespace = namespace
        self._side = side = NotebookSide(namespace, pool)
        self._ledger = side.ledger
        self._outbound = Outbound(side)
        self._quarantine = Quarantine(side)
        self.modules, self.notices = self._outbound.modules, side.notices
        self.libraries = self._outbound.libraries
        self.note_plain_cell = self._outbound.unnamed.note_plain_cell
        self.plain_watch = PlainWatch(side)
        self.undo = Undo(side)
        #: The last background run's values of what the notebook kept its own of, by name and rank.
        self.set_aside: dict[str, dict[int, Any]] = {}

    # Around a run.

    def find(self, names: Names) -> Inputs:
        """What code reaches in the notebook. It changes nothing, and raises if something needed cannot be sent."""
        return self._outbound.find(names)

    def publish(self, inputs: Inputs) -> None:
        """Make the notebook's changes to those the ranks' values."""
        self._outbound.publish(inputs)

    def point_out_doubts(self, inputs: Inputs) -> None:
        """Before a cell: what it reads that may not be what the user thinks."""
        names = inputs.needed | inputs.code.reads
        self.notices.point_out_made_alone(names)
        for name in self.modules.overridden():
            self._side.say(
                f"each rank worked out its own `{name}` on import, but the notebook changed it, so all now have the "
                "notebook's. To keep theirs, make the change in a %%ddp cell."
            )
        for name in self._side.observer.doubts.take(names):
            self._side.say(
                f"a plain cell may have written to `{name}`, in a way that did not reach the ranks, so each still has "
                f"its own. If it was meant for all ranks, do it in a %%ddp cell."
            )

    def round_trip(self, inputs: Inputs, ranks: list[int], frozen: Set[Key]) -> RoundTrip:
        return RoundTrip(self._side, self._outbound, self._quarantine, inputs, ranks, frozen)

    def map_trip(self) -> MapTrip:
        return MapTrip(self._side, self._outbound)

    def pull_inputs(self, inputs: Inputs) -> bool:
        """Fetch those that were left on the ranks. Returns whether there were any: then they must be found again."""
        behind = inputs.scan.seen & self._side.behind
        self._side.pull(behind)
        return not behind <= self._side.behind

    def begin_background(self) -> None:
        """A busy rank cannot hand over what only it holds, and plain cells may want it."""
        if self._side.store.holders:
            self._side.store.snapshot(self._ledger.blobs_of(self._ledger, EVERY), on_disk=True)
        self._side.observer.is_held_back = True

    def end_background(self) -> None:
        self._side.observer.is_held_back = False
        self._side.observer.settle()
        self.notice_rebinding()

    def peek_at_rank(self, name: str, rank: int, cell: int) -> Any:
        return copies.from_rank(self._side, name, rank, cell)

    def copy_of(self, name: str, rank: int) -> Any:
        """A rank's value between runs."""
        ledger = self._ledger
        if rank not in (ledger.ranks or [0]):
            raise NbddpError(f"There is no rank {rank!r}: the pool has {ledger.size}.")
        if rank in self.set_aside.get(name, ()):
            value = self.set_aside[name][rank]
        elif self._side.observer.is_held_back and name not in ledger.names:
            value = UNBOUND
        else:
            self._check_known(name)
            if not self._side.observer.is_held_back:
                self.publish(self.find(Names(mentions={name})))
            value = copies.from_records(self._side, name, lambda k: [*ledger.records(k, rank), *ledger.variants(k)])
        if value is UNBOUND:
            raise NbddpError(f"Rank {rank} has no variable `{name}` now. Those inside a function cannot be read.")
        return value

    def on_transfer(self, show: Callable[[Transfer | None], None]) -> None:
        self._side.store.progress = show

    # Around a plain cell.

    @property
    def any_shared(self) -> bool:
        return bool(self._ledger.names)

    def is_shared(self, name: str) -> bool:
        return name in self._ledger.names

    @property
    def any_apart(self) -> bool:
        """Whether the ranks have anything that the notebook has not. If not, plain cells need no watching."""
        return bool(self._side.behind or self._ledger.per_rank or self._ledger.was_resized)

    def reach(self, roots: Set[str], everything: bool) -> Reach:
        """What plain code which reads `roots` can get at."""
        return plain_code.reach(self._side, roots, everything)

    def notice_rebinding(self) -> None:
        """A name that the notebook has assigned or deleted is no longer the ranks' own, and their copy is freed."""
        side, entries = self._side, self._side.table.entries
        side.pool.nodes.catch_up()
        names = [n for n in self._ledger.names if n not in entries or self.namespace.get(n) is not entries[n].obj]
        side.forget(names)
        if any(map(str.isidentifier, names)):
            self.undo.trim()

    def unbind(self, *names: str) -> None:
        for name in names:
            self.namespace.set(name, UNBOUND)
        self._side.forget(self._ledger.names & set(names))

    # At the user's request.

    def pull(self, keys: Iterable[Key]) -> None:
        """Bring the notebook up to date on what these lead to."""
        self._side.pull(keys)

    def pull_by_name(self, names: Collection[str]) -> None:
        """`%ddp pull`, which also takes what is in quarantine. No names mean all that was left on the ranks."""
        for name in names:
            self._quarantine.release(name)
            self._check_known(name)
        self._side.pull(names or list(self._side.behind))

    def per_rank(self, name: str) -> list[Any]:
        if name in PROVIDED:
            raise NbddpError(f"`{name}` is each rank's own and never comes back. Copy it in the cell: mine = {name}")
        self._check_known(name)
        if name not in self._ledger.names:
            return [self.namespace.get(name)] * max(self._ledger.size, 1)
        self.publish(self.find(Names(mentions={name})))  # it may have been changed in place
        self.notices.user_knows_of(name)
        return self.results(name)

    def results(self, name: str) -> list[Any]:
        """Each rank's value of what a run has just bound."""
        return rank_values.of(self._side, name)

    def _check_known(self, name: str) -> None:
        if name not in self._ledger.names and self.namespace.get(name) is UNBOUND:
            raise NbddpError(f"There is no variable `{name}`, in the notebook or on the ranks.")

    # Ranks come and go.

    def resize(self, size: int) -> bool:
        """Returns whether that is another number of ranks."""
        if size == self._ledger.size:
            return False
        _log.debug("the variables go from %d ranks to %d", self._ledger.size, size)
        if self.undo.is_possible:
            self.undo.drop("The last %%ddp cell cannot be undone, since the number of ranks has changed.")
        self._ledger.resize(size)
        return True

    def write_off(self) -> None:
        """Give up, with a notice, the results whose only copy was on a rank that is gone."""
        if lost := self._side.write_off():
            self._side.say(lost)

    def bring_home(self) -> None:
        """Before ranks are ended on purpose: leave nothing with them alone."""
        side = self._side
        self.write_off()
        side.pull(list(side.behind))
        side.store.snapshot(self._ledger.blobs_of(self._ledger.per_rank, EVERY))
        side.store.rescue()

    def unshard(self) -> None:
        """New ranks cannot take up a rank's shards, so they will be sent the notebook's whole tensors."""
        keys = set(filter(self._ledger.is_sharded, self._ledger.notebook))
        self._side.pull(self._ledger.names_reaching(keys))
        self._side.send_again(keys)

    def drop_copies(self) -> None:
        """With no ranks, a copy of what the notebook has anyway is only a waste of memory."""
        ledger = self._ledger

        def is_copy(name: str) -> bool:
            keys = ledger.reach([name], EVERY, names=False)
            if not keys.isdisjoint(ledger.per_rank) or ledger.parked_size(keys):
                return False
            records = (record for key in keys for record in ledger.variants(key))
            of_ranks = Trait.GPU | Trait.SHARDED | Trait.SIZED
            return not any(record.kind is Kind.WRAPPER or record.traits & of_ranks for record in records)

        self.undo.drop("The last %%ddp cell cannot be undone, since the pool was stopped.")
        self._side.forget(list(filter(is_copy, ledger.names)))

    # Questions.

    @property
    def has_shards(self) -> bool:
        return any(r.kind is Kind.SHARD or r.traits & Trait.SHARDED for r in self._ledger.notebook.values())

    def differing(self, among: Set[str] | None = None) -> list[str]:
        """The variables that differ by rank, models and optimizers aside."""
        names = self._ledger.names if among is None else self._ledger.names & among
        return sorted(filter(self._ledger.differs, names))

    def left_on_ranks(self) -> list[str]:
        return self._ledger.names_reaching(self._side.behind)

    def ranks_that_bind(self, name: str) -> list[int]:
        return [rank for rank in self._ledger.ranks if not ABSENT.same(self._ledger.record(name, rank) or ABSENT)]

    def is_wrapped(self, module: object) -> bool:
        """Whether the ranks have DDP or `torch.compile` around a module of the notebook's."""
        key = self._side.table.keys.get(id(module))
        return any(record.kind is Kind.WRAPPER and record.refs[0] == key for record in self._ledger.notebook.values())

    def only_on_ranks_gpus(self) -> list[str]:
        """The models that are on the ranks' GPUs and on the notebook's CPU."""
        names = self._ledger.names_reaching(self._side.placement.only_on_ranks_gpus())
        return [name for name in names if hasattr(type(self.namespace.get(name)), "forward")]
