"""After a cell that ended badly: holds back what cannot be trusted, and names what does not agree with the weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from nbddp._kernel.pool.wording import name_ranks
from nbddp._kernel.variables import trust
from nbddp._kernel.variables.inbound import Inbound, Reported
from nbddp._kernel.variables.notebook_side import Shared
from nbddp._kernel.variables.reports import Records
from nbddp._protocol import messages as m
from nbddp._protocol.records import ABSENT, Key, Kind, Record, Trait


class Aftermath:
    def __init__(self, shared: Shared, inbound: Inbound) -> None:
        self._shared, self._inbound = shared, inbound
        #: Results that a failed collective has spoilt. Only `%ddp pull` takes them.
        self._quarantine: Records = {}
        #: What the notebook had in their place. Once that has changed, they are of no more use.
        self._instead: dict[Key, Record | None] = {}

    def withhold(self, reported: Reported, lead: int, lost: bool) -> bool:
        """Before the results are merged. `lost`: a rank made no report. True if that has cost a sharded model."""
        spoilt = m.Condition.SPOILT in reported.conditions.values()
        if torn := reported.has_shards and (lost or spoilt):
            self._withhold_torn_shards(reported)
        if spoilt or any(reported.spoilt.values()):
            self._withhold_garbage(reported, lead)
        return torn

    def explain(self, reported: Reported, steps: Mapping[int, list[int]], gone: Collection[int]) -> None:
        """Once they are merged. `steps` are those of each rank's report."""
        conditions = reported.conditions
        source = trust.best(conditions)
        self._name_what_is_spoilt(reported)
        self._instead = {key: self._shared.ledger.base.get(key) for key in self._quarantine} | self._instead
        if (spoilt := [r for r in conditions if conditions[r] is m.Condition.SPOILT]) and source not in spoilt:
            self._shared.say(
                f"the weights are rank {source}'s. Those on {name_ranks(spoilt)} had become garbage, and so is any "
                "file that was written from them after the failure."
            )
        if gone:
            self._name_what_is_behind(reported, gone)
        apart = [rank for rank, condition in conditions.items() if condition is not m.Condition.CLEAN]
        if apart and conditions[source] is not m.Condition.SPOILT:
            self._name_what_ran_ahead(reported, apart, steps[source][-1] if steps[source] else 0)
        totals = {rank: sum(own) for rank, own in steps.items()}
        if reported.has_shards and len(set(totals.values())) > 1:
            ahead = name_ranks(rank for rank, total in totals.items() if total > min(totals.values()))
            self._shared.say(f"the shards of {ahead} have had an optimizer step that the other ranks never made.")

    def _withhold_torn_shards(self, reported: Reported) -> None:
        """A rank's shards are gone or spoilt. The others' alone would make a model that is partly trained."""
        ledger = self._shared.ledger
        withheld = {}
        for rank, records in reported.records.items():
            trained = [key for key, record in (ledger.base | records).items() if record.traits & Trait.TRAINABLE]
            withheld[rank] = trust.untrusted(ledger, records, trust.on_gpu(records), trained)
        listed = self._shared.listed(set().union(*withheld.values()))
        self._inbound.withhold(reported, withheld)
        self._shared.say(f"a rank's shards were lost, so these are as they were before the cell: {listed}.")

    def _withhold_garbage(self, reported: Reported, lead: int) -> None:
        """Hold back what may be garbage. A rank's spoilt replicas do no harm if another's are to replace them."""
        shared, ledger, conditions = self._shared, self._shared.ledger, reported.conditions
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
        shown = min(withheld, key=lambda rank: (not withheld[rank], rank != lead, rank))
        ledger.release(self._quarantine.values())
        self._quarantine = {key: reported.records[shown][key] for key in withheld[shown]}
        self._instead = {}
        ledger.hold(self._quarantine.values())
        shared.store.snapshot([blob for record in self._quarantine.values() for blob in record.blobs], on_disk=True)
        self._inbound.withhold(reported, withheld)

    def _name_what_is_spoilt(self, reported: Reported) -> None:
        def names_of(keys: Collection[Key]) -> list[str]:
            names = {*self._shared.ledger.names_reaching(keys), *(key for key in keys if isinstance(key, str))}
            return sorted(name for name in names if not name.startswith("@"))

        if names := names_of(set().union(*reported.spoilt.values())):
            where = name_ranks(rank for rank, keys in reported.spoilt.items() if keys)
            held = " ".join(names_of(self._quarantine))
            self._shared.say(
                f"on {where}, a collective that failed left garbage in {', '.join(f'`{name}`' for name in names)}, and "
                "in any file that the cell then wrote from them. In its place is the value from before the cell, or "
                "else NaN (0 in integers)." + (f" To take what the GPU held instead: %ddp pull {held}" if held else "")
            )

    def release_quarantine(self, name: str) -> None:
        shared, ledger = self._shared, self._shared.ledger
        if any(ledger.base.get(key) is not record for key, record in self._instead.items()):
            ledger.release(self._quarantine.values())
            self._quarantine, self._instead = {}, {}
        taken: Records = {}
        seen: set[Key] = set()
        pending: list[Key] = [name]
        while pending and self._quarantine:
            if (key := pending.pop()) not in seen:
                seen.add(key)
                if key in self._quarantine:
                    taken[key] = self._quarantine.pop(key)
                pending += (
                    ref for ref in (taken.get(key) or ledger.base.get(key) or ABSENT).refs if isinstance(ref, int)
                )
        for key, record in taken.items():
            ledger.assign(key, record)
            self._instead.pop(key, None)
        ledger.release(taken.values())
        shared.fall_behind(taken)
        if taken:
            shared.say(f"`{name}` now has values from after an aborted collective. They may be garbage: check them.")

    def _name_what_is_behind(self, reported: Reported, gone: Collection[int]) -> None:
        """A survivor's counter or list may be its own, so it cannot stand in for that of a rank that died."""
        ledger = self._shared.ledger
        if keys := ledger.own.keys() & (reported.keys | reported.renewed):
            with_replicas = ledger.names_reaching(set().union(*reported.replicas.values()))
            but = "" if set(with_replicas).isdisjoint(ledger.names_reaching(keys)) else "apart from the weights, "
            where = name_ranks(gone) + " and in the notebook" * (0 in gone)
            self._shared.say(
                f"on {where}, {but}these are as they were before the cell, though other ranks went on: "
                f"{self._shared.listed(keys)}. Assign them before resuming; nbddp.per_rank lists each rank's."
            )

    def _name_what_ran_ahead(self, reported: Reported, ranks: Collection[int], steps: int) -> None:
        """The weights are of the last step that a GPU finished, but a host goes on counting while its GPU is stuck."""
        ledger, source = self._shared.ledger, trust.best(reported.conditions)
        trained = ledger.reach(reported.replicas[source], source, names=False)
        changed = {key: record for rank in ranks for key, record in reported.records[rank].items()}
        if source not in ranks:  # then its own are in step with the weights
            changed = {key: record for key, record in changed.items() if key in ledger.own}
        keys = [key for key, record in changed.items() if trust.may_count(record, key in trained)]
        if names := [f"`{name}`" for name in ledger.names_reaching(keys) if name[0] != "@"]:
            which = f"step {steps} of this cell" if steps else "the last whole step"
            self._shared.say(
                f"the weights are from {which}, but the code on {name_ranks(ranks)} was elsewhere by then, so these "
                f"may not agree with them: {', '.join(names)}. Check them before resuming."
            )
