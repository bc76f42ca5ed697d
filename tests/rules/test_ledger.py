"""The ledger against a model that keeps every rank's every value, and a pretend process for each rank."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from nbddp._protocol.records import ABSENT, Blob, Kind, Record
from nbddp._rules.deliveries import parcels
from nbddp._rules.ledger import NOTEBOOK, Ledger

NAMES, OBJECTS = ["a", "b"], [1, 2, 3, 4]
names, keys = st.sampled_from(NAMES), st.sampled_from([*NAMES, *OBJECTS])


@st.composite
def records(draw):
    digest = draw(st.sampled_from([b"x", b"y", b"z"]))
    refs = draw(st.lists(st.sampled_from(OBJECTS), max_size=2))
    return Record(Kind.LIST, refs=tuple(refs), blobs=(Blob(digest, 1),), digest=digest)


changes = st.dictionaries(keys, records(), max_size=3)


class Pool(RuleBasedStateMachine):
    @initialize(size=st.integers(1, 3))
    def start(self, size):
        self.ledger, self.ranks = Ledger(), range(size)
        self.ledger.resize(size)
        #: What the notebook and each rank should have, and what each rank's process has been given or has made.
        self.values = {rank: {} for rank in (NOTEBOOK, *self.ranks)}
        self.processes = {rank: {} for rank in self.ranks}
        self.stored = set()

    def store(self, record):
        self.stored.add(record.digest)
        self.ledger.offer_blobs([record.digest])

    def rank(self, data):
        return data.draw(st.sampled_from(self.ranks))

    def expected(self, key, rank):
        return self.values[rank].get(key) or self.values[NOTEBOOK].get(key)

    @rule(key=keys, record=records())
    def the_notebook_writes(self, key, record):
        self.store(record)
        # An object that only some ranks have is not the notebook's to write.
        if key in self.values[NOTEBOOK] or key not in self.ledger:
            self.ledger.assign(key, record)
            for values in self.values.values():
                values[key] = record

    @rule(key=keys)
    def the_notebook_writes_what_it_had(self, key):
        self.ledger.level([key])
        if record := self.values[NOTEBOOK].get(key):
            for values in self.values.values():
                values[key] = record

    @rule(data=st.data(), alike=st.booleans())
    def a_cell_runs(self, data, alike):
        running = data.draw(st.sets(st.sampled_from(self.ranks), min_size=1))
        lead, left_out, common = min(running), set(self.ranks) - running, data.draw(changes)
        reports = {rank: common if alike else data.draw(changes) for rank in running}
        written = {key for report in reports.values() for key in report}
        before = {rank: {key: self.expected(key, rank) for key in written} for rank in self.ranks}

        assert self.ledger.merge(reports, lead, left_out) == reports[lead].keys()

        self.values[NOTEBOOK].update(reports[lead])
        for rank in self.ranks:
            for key in written:
                never_bound = ABSENT if key in NAMES and key in self.values[NOTEBOOK] else None
                if record := reports.get(rank, reports[lead]).get(key) or before[rank][key] or never_bound:
                    self.values[rank][key] = record
        for rank, report in reports.items():
            self.processes[rank].update(report)
            for record in report.values():
                self.store(record)

    @precondition(lambda self: self.ledger.per_rank)
    @rule(data=st.data(), everywhere=st.booleans())
    def one_ranks_value_is_taken(self, data, everywhere):
        source, key = self.rank(data), data.draw(st.sampled_from(sorted(self.ledger.per_rank, key=str)))
        before = {rank: self.expected(key, rank) for rank in self.ranks}
        self.ledger.take_from(source, [key], everywhere)
        if record := before[source]:
            self.values[NOTEBOOK][key] = record
            for rank in self.ranks:
                self.values[rank][key] = record if everywhere else before[rank] or record

    @rule(data=st.data())
    def a_rank_dies(self, data):
        rank = self.rank(data)
        self.processes[rank] = {}
        self.ledger.lose(rank)

    @rule(name=names)
    def inputs_are_sent(self, name):
        for parcel in parcels(self.ledger, {name}, self.ranks):
            for rank in parcel.ranks:
                self.processes[rank].update(parcel.records)
                self.ledger.delivered(parcel.records, rank)
                for outdated in parcel.outdated:
                    self.processes[rank].pop(outdated, None)
        for rank, process in self.processes.items():
            for key in self.reachable([name], [rank]) | (process.keys() & NAMES):
                assert self.expected(key, rank).same(process[key])

    @rule(name=names)
    def a_name_is_deleted(self, name):
        self.ledger.forget(name)
        self.drop([name])

    @rule(keep=st.sets(st.sampled_from(OBJECTS), max_size=1))
    def garbage_is_collected(self, keep):
        living = self.reachable([*NAMES, *keep], self.values)
        garbage = self.ledger.collect(keep)
        assert set(self.ledger) == living
        self.drop(garbage)
        self.stored -= self.ledger.collect_blobs()
        assert self.stored == {r.digest for values in self.values.values() for r in values.values() if r is not ABSENT}

    @rule(other=st.integers(4, 5))
    def the_pool_is_resized_and_back(self, other):
        if any(record is ABSENT for values in self.values.values() for record in values.values()):
            return  # what only some ranks bound is carried over to the new size: see test_writes.py
        apart = set(self.ledger.per_rank)
        self.ledger.resize(other)
        assert {key for key in (*NAMES, *OBJECTS) if self.ledger.parked_size([key])} == apart
        self.ledger.resize(len(self.ranks))
        self.processes = {rank: {} for rank in self.ranks}

    def reachable(self, roots, ranks):
        found, pending = set(), list(roots)
        while pending:
            key = pending.pop()
            variants = [record for rank in ranks if (record := self.expected(key, rank))]
            if variants and key not in found:
                found.add(key)
                pending += (ref for record in variants for ref in record.refs)
        return found

    def drop(self, keys):
        for values in (*self.values.values(), *self.processes.values()):
            for key in keys:
                values.pop(key, None)

    @invariant()
    def every_rank_has_its_own_value(self):
        for rank in self.values:
            for key in (*NAMES, *OBJECTS):
                expected, actual = self.expected(key, rank), self.ledger.record(key, rank)
                assert expected.same(actual) if expected else actual is None

    @invariant()
    def a_process_with_another_value_is_known_to_lack_it(self):
        for rank, process in self.processes.items():
            for key in set(self.ledger) - self.ledger.lacking(rank):
                expected = self.expected(key, rank)
                assert expected is None or expected.same(process.get(key, ABSENT))


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=150, stateful_step_count=25, deadline=None, derandomize=True, database=None)
