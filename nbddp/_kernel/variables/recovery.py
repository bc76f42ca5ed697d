"""After a cell that ended badly: holds back what cannot be trusted, and names what does not agree with the weights.

Runs in the kernel. Garbage never takes a good value's place unless the user asks for it by name.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from nbddp._kernel.pool.wording import name_ranks
from nbddp._kernel.variables import inbound
from nbddp._kernel.variables.notebook_side import NotebookSide, quoted
from nbddp._protocol import messages as m
from nbddp._protocol.records import ABSENT, Key, Kind, Record, Trait
from nbddp._rules import trust
from nbddp._rules.ledger import Records


class Quarantine:
    """The results that the latest failed collective has spoilt. Only `%ddp pull NAME` takes them."""

    def __init__(self, side: NotebookSide) -> None:
        self._side = side
        self.records: Records = {}
        #: What the notebook had in their place. Once that has changed, they are of no more use.
        self._instead: dict[Key, Record | None] = {}

    def replace(self, records: Records) -> None:
        self._side.ledger.release(self.records.values())
        self.records, self._instead = records, {}
        self._side.ledger.hold(records.values())
        self._side.store.snapshot([blob for record in records.values() for blob in record.blobs], on_disk=True)

    def note_what_stays(self) -> None:
        """Once the rest of the results has been merged."""
        for key in self.records:
            self._instead.setdefault(key, self._side.ledger.notebook.get(key))

    def release(self, name: str) -> None:
        side, ledger = self._side, self._side.ledger
        if any(ledger.notebook.get(key) is not record for key, record in self._instead.items()):
            self.replace({})
        if not self.records:
            return
        value = self.records.get(name) or ledger.notebook.get(name) or ABSENT
        keys = self.records.keys() & {name, *trust.below(ledger, self.records, value.refs)}
        taken = {key: self.records.pop(key) for key in keys}
        for key, record in taken.items():
            ledger.assign(key, record)
            self._instead.pop(key, None)
        ledger.release(taken.values())
        side.fall_behind(taken)
        if taken:
            side.say(f"`{name}` now has values from after an aborted collective. They may be garbage: check them.")


class Recovery:
    """Of one run's results: `withhold` before they are merged, and `explain` after."""

    def __init__(self, side: NotebookSide, quarantine: Quarantine, reported: inbound.Reported) -> None:
        self._side, self._ledger, self._quarantine, self._reported = side, side.ledger, quarantine, reported

    def withhold(self, lead: int, lost: bool) -> bool:
        """`lost`: a rank made no report. Returns whether that, or garbage, has cost a sharded model."""
        reported = self._reported
        spoilt = m.Condition.SPOILT in reported.conditions.values()
        torn = (lost or spoilt) and reported.has_shards
        if torn:
            self._withhold_torn_shards()
        if spoilt or any(reported.spoilt.values()):
            self._withhold_garbage(lead)
        return torn

    def explain(self, steps: Mapping[int, list[int]], gone: Collection[int]) -> None:
        """`steps` are those of each rank's report."""
        conditions = self._reported.conditions
        source = trust.best(conditions)
        spoilt = [rank for rank, condition in conditions.items() if condition is m.Condition.SPOILT]
        unclean = [rank for rank, condition in conditions.items() if condition is not m.Condition.CLEAN]
        self._name_what_is_spoilt()
        self._quarantine.note_what_stays()
        if spoilt and source not in spoilt:
            self._side.say(
                f"the weights are rank {source}'s. Those on {name_ranks(spoilt)} had become garbage, and so is any "
                "file that was written from them after the failure."
            )
        if gone:
            self._name_what_is_behind(gone)
        if unclean and source not in spoilt:
            self._name_what_ran_ahead(source, unclean, steps[source][-1] if steps[source] else 0)
        totals = {rank: sum(own) for rank, own in steps.items()}
        ahead = [rank for rank, total in totals.items() if total > min(totals.values())]
        if ahead and self._reported.has_shards:
            self._side.say(
                f"the shards of {name_ranks(ahead)} have had an optimizer step that the other ranks never made."
            )

    def _withhold_torn_shards(self) -> None:
        """A rank's shards are gone or spoilt. The others' alone would make a model that is partly trained."""
        ledger = self._ledger
        withheld = {}
        for rank, records in self._reported.records.items():
            trained = [key for key, record in {**ledger.notebook, **records}.items() if record.traits & Trait.TRAINABLE]
            withheld[rank] = trust.untrusted(ledger, records, trust.on_gpu(records), trained)
        listed = self._side.listed(set().union(*withheld.values()))
        inbound.withhold(self._side, self._reported, withheld)
        self._side.say(f"a rank's shards were lost, so these are as they were before the cell: {listed}.")

    def _withhold_garbage(self, lead: int) -> None:
        """Hold back what may be garbage. A rank's spoilt replicas do no harm if another's are to replace them."""
        ledger, reported, conditions = self._ledger, self._reported, self._reported.conditions
        trained = {rank: trust.below(ledger, own, reported.replicas[rank]) for rank, own in reported.records.items()}
        for rank, keys in trained.items():
            if not keys.isdisjoint(reported.spoilt[rank]):
                conditions[rank] = m.Condition.SPOILT
        source = trust.best(conditions)
        replaced = trained[source] if conditions[source] is not m.Condition.SPOILT else set()
        withheld = {}
        for rank, records in reported.records.items():
            spoilt = reported.spoilt[rank] & records.keys()
            if conditions[rank] is m.Condition.SPOILT:  # it may have moved its garbage to the CPU too
                withheld[rank] = trust.untrusted(ledger, records, spoilt, reported.replicas[rank], replaced)
            else:
                blanked = {key for key in spoilt if key not in ledger and records[key].kind is Kind.STORAGE}
                withheld[rank] = trust.untrusted(ledger, records, spoilt - blanked, (), replaced)
                withheld[rank] |= trust.overwritten(ledger, records, blanked)
            reported.spoilt[rank] = (spoilt | withheld[rank]) - replaced
        # The lead's garbage is what the user would have got. If it has none, the lowest rank's that has some.
        shown = min(withheld, key=lambda rank: (not withheld[rank], rank != lead, rank))
        self._quarantine.replace({key: reported.records[shown][key] for key in withheld[shown]})
        inbound.withhold(self._side, reported, withheld)

    def _users_names(self, keys: Collection[Key]) -> list[str]:
        names = {*self._ledger.names_reaching(keys), *(key for key in keys if isinstance(key, str))}
        return sorted(name for name in names if not name.startswith("@"))

    def _name_what_is_spoilt(self) -> None:
        spoilt = self._reported.spoilt
        if names := self._users_names(set().union(*spoilt.values())):
            held = " ".join(self._users_names(self._quarantine.records))
            self._side.say(
                f"on {name_ranks(rank for rank in spoilt if spoilt[rank])}, a collective that failed left garbage in "
                f"{quoted(names)}, and in any file that the cell then wrote from them. In its place is the value from "
                "before the cell, or else NaN (0 in integers)."
                + (f" To take what the GPU held instead: %ddp pull {held}" if held else "")
            )

    def _name_what_is_behind(self, gone: Collection[int]) -> None:
        """A survivor's counter or list may be its own, so it cannot stand in for that of a rank that died."""
        ledger, reported = self._ledger, self._reported
        if keys := ledger.per_rank & (reported.keys | reported.renewed):
            with_replicas = ledger.names_reaching(set().union(*reported.replicas.values()))
            but = "" if set(with_replicas).isdisjoint(ledger.names_reaching(keys)) else "apart from the weights, "
            where = name_ranks(gone) + (" and in the notebook" if 0 in gone else "")
            self._side.say(
                f"on {where}, {but}these are as they were before the cell, though other ranks went on: "
                f"{self._side.listed(keys)}. Assign them before resuming; nbddp.per_rank lists each rank's."
            )

    def _name_what_ran_ahead(self, source: int, ranks: Collection[int], steps: int) -> None:
        """The weights are of the last step that a GPU finished, but a host goes on counting while its GPU is stuck."""
        ledger, reported = self._ledger, self._reported
        trained = ledger.reach(reported.replicas[source], source, names=False)
        changed = {key: record for rank in ranks for key, record in reported.records[rank].items()}
        if source not in ranks:  # then its own are in step with the weights
            changed = {key: record for key, record in changed.items() if key in ledger.per_rank}
        keys = [key for key, record in changed.items() if trust.may_count(record, key in trained)]
        if names := [name for name in ledger.names_reaching(keys) if not name.startswith("@")]:
            which = f"step {steps} of this cell" if steps else "the last whole step"
            self._side.say(
                f"the weights are from {which}, but the code on {name_ranks(ranks)} was elsewhere by then, so these "
                f"may not agree with them: {quoted(names)}. Check them before resuming."
            )
