"""What writes mean, on the records of real objects. Each rank is a table in this process."""

import ast
import itertools
import pickle
from types import SimpleNamespace

import pytest

from nbddp._errors import NbddpError
from nbddp._objects.buffers.blobs import Reader
from nbddp._objects.patch import Patch
from nbddp._objects.scan import Scan
from nbddp._objects.table import UNBOUND, Namespace, Table
from nbddp._protocol.records import ABSENT
from nbddp._rules import assignments, deliveries, provided, writes
from nbddp._rules.ledger import NOTEBOOK, Ledger


class World:
    def __init__(self, size=2):
        self.ledger, self.notices, self.epochs = Ledger(), [], itertools.count(1)
        self.notebook = Table(Namespace({}), in_notebook=True)
        self.resize(size)

    def resize(self, size):
        self.ledger.resize(size)
        self.tables = {rank: Table(Namespace({}), in_notebook=False) for rank in range(size)}

    def changes(self, table, epoch):
        scan = Scan(table, epoch)
        names = {*table.namespace.variables, *(key for key in table.entries if isinstance(key, str))}
        scan.visit(sorted(names - {"__builtins__", "SimpleNamespace", "observer"}))
        scan.commit(changed := scan.changes())
        return changed

    def patch(self, table, records):
        patch = Patch(table, records, Reader({}, {}, {}), self.ledger.notebook.__getitem__)
        patch.prepare()
        patch.finish(next(self.epochs))

    def forget(self, names):
        for name in names:
            self.ledger.forget(name)
        self.notebook.drop(names)

    def plain(self, code):
        variables = self.notebook.namespace.variables
        tree = assignments.Instrumenter("observer", self.ledger.names.__contains__, lambda _: False).visit(
            ast.parse(code)
        )
        variables["observer"] = assignments.Observer(self.notebook, self.ledger, self.forget, self.notices.append)
        variables["SimpleNamespace"] = SimpleNamespace
        exec(compile(ast.fix_missing_locations(tree), "<cell>", "exec"), variables)

    def ddp(self, code, on=None, bound=()):
        changed = self.changes(self.notebook, next(self.epochs))
        writes.by_notebook(self.ledger, changed, self.notebook.entries, self.notices.append)
        ranks, reports = on or list(self.tables), {}
        for parcel in deliveries.parcels(self.ledger, set(self.ledger.names), ranks):
            for rank in parcel.ranks:
                self.patch(self.tables[rank], parcel.records)
                self.ledger.delivered(parcel.records, rank)
        epoch = next(self.epochs)
        for rank in ranks:
            exec(code, {"rank": rank, "SimpleNamespace": SimpleNamespace}, self.tables[rank].namespace.variables)
            reports[rank] = self.changes(self.tables[rank], epoch)
        left_out = self.tables.keys() - ranks
        renewed = writes.by_ranks(self.ledger, reports, ranks[0], left_out, set(bound), failed=False)
        self.patch(self.notebook, {key: self.ledger.record(key, NOTEBOOK) for key in renewed})

    def values(self, expression):
        self.ddp("pass")
        return [eval(expression, dict(table.namespace.variables)) for table in self.tables.values()]


@pytest.mark.parametrize(
    ("on_ranks", "in_notebook", "expression", "expected"),
    [
        ("x = rank", "x", "x", [0, 1]),
        ("x = rank", "x = 0", "x", [0, 0]),
        ("x = rank", "if False: x = 0", "x", [0, 1]),
        ("x = rank", "y, x = 5, 0", "x", [0, 0]),
        ("x = rank", "for x in [0]: pass", "x", [0, 0]),
        ("x = [rank]", "x[0] = 0", "x", [[0], [0]]),
        ("x = [1] * rank", "x.clear()", "x", [[], []]),
        ("x = [rank]; y = x", "x = None", "y", [[0], [1]]),
        ("x = SimpleNamespace(a=rank, b=rank)", "x.a = 7", "x.a, x.b", [(7, 0), (7, 1)]),
        ("x = SimpleNamespace(a=rank, b=rank)", "x.a = 0", "x.a, x.b", [(0, 0), (0, 1)]),
        ("x = SimpleNamespace(a=rank, b=rank)", "del x.a", "vars(x)", [{"b": 0}, {"b": 1}]),
    ],
)
def test_a_write_by_the_notebook_changes_what_it_wrote_and_no_more(on_ranks, in_notebook, expression, expected):
    world = World()
    world.ddp(on_ranks)
    world.plain(in_notebook)
    assert world.values(expression) == expected
    assert world.notices == []


def test_a_key_that_ranks_lose_their_own_value_for_is_named():
    world = World()
    world.ddp("x = {'mine': rank, 'lr': 1}")
    world.plain("x['lr'] = 2")
    assert world.values("x") == [{"mine": 0, "lr": 2}] * 2
    assert ["`x`" in notice and "'mine'" in notice for notice in world.notices] == [True]


def test_ranks_that_are_left_out_take_the_leads_writes_and_keep_the_rest():
    world = World(3)
    world.ddp("x = SimpleNamespace(a=rank, b=rank); n = rank")
    world.ddp("x.a = 9; n = 0", on=[0], bound=["n"])
    assert world.values("x.a, x.b, n") == [(9, 0, 0), (9, 1, 0), (9, 2, 0)]


def test_a_value_made_for_two_ranks_is_refused_to_three_and_good_again_for_two():
    world = World()
    world.ddp("x = rank")
    world.resize(3)
    with pytest.raises(NbddpError, match="`x` was made for each of 2 ranks, and the pool now has 3"):
        deliveries.refused(world.ledger, {"x"}, needed={"x"})
    assert "2 ranks" in pickle.loads(deliveries.refused(world.ledger, {"x"}, needed=set())["x"].data)[2]
    world.resize(2)
    assert world.values("x") == [0, 1]


def test_what_only_the_first_rank_bound_stays_its_own_at_any_size():
    world = World()
    world.ddp("if rank == 0: x = 5")
    world.resize(3)
    assert deliveries.refused(world.ledger, {"x"}, needed={"x"}) == {}
    assert [world.ledger.record("x", rank).same(ABSENT) for rank in range(3)] == [False, True, True]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("rank", UNBOUND, "pool"),
        ("rank", 8, "notebook"),
        ("world_size", 8, "pool"),
        ("device", "cpu", "notebook"),
        ("device", "cuda", "text"),
        ("device", "cuda:1", "text"),
    ],
)
def test_whose_rank_and_device_a_cell_gets(name, value, expected):
    assert provided.whose(name, value) == expected
