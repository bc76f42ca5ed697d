"""What writes mean, on the records of real objects. Each rank is a table in this process."""

import pickle

import pytest
from rules.world import World

from nbddp._errors import NbddpError
from nbddp._objects.table import UNBOUND
from nbddp._protocol.records import ABSENT
from nbddp._rules import deliveries, provided

METER = """
class Meter:
    def __init__(self, n): self.n = self.own = n
    def reset(self):
        if self.n >= 0: self.n = 0
"""
SLOTS = "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass S:\n    a: int\n    b: int\n"
TENSOR = "import torch; x = torch.full((2,), rank)"
ARRAY = "import numpy; x = numpy.full(2, rank)"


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
        (f"{SLOTS}x = S(rank, rank)", "x.a = 0", "x.a, x.b", [(0, 0), (0, 1)]),
        ("class C: a = b = rank", "C.a = 0", "C.a, C.b", [(0, 0), (0, 1)]),
        ("x = rank", "import contextlib\nwith contextlib.nullcontext(0) as x: pass", "x", [0, 0]),
        ("x = [rank, rank]", "x[1] = 5", "x", [[0, 5], [1, 5]]),
        ("x = [rank]", "x[:] = [0]", "x", [[0], [0]]),
        ("x = {'own': rank, 'lr': 1}", "x['lr'] = 2", "x", [{"own": 0, "lr": 2}, {"own": 1, "lr": 2}]),
        ("x = {'a': rank, 'b': rank}", "for k in 'a': x[k] = 0", "x", [{"a": 0, "b": 0}, {"a": 0, "b": 1}]),
        ("x = {'a': rank, 'b': rank}", "x.update(a=0)", "x", [{"a": 0, "b": 0}, {"a": 0, "b": 1}]),
        (
            "import collections; x = collections.Counter(a=rank, b=rank)",
            "x['a'] = 0",
            "x['a'], x['b']",
            [(0, 0), (0, 1)],
        ),
        ("y = [rank]; x = [y]", "x.clear()", "x, y", [([], [0]), ([], [1])]),
        ("y = [rank]; z = [5]; x = y", "x = z", "x, y", [([5], [0]), ([5], [1])]),
        ("x = [rank]; y = [rank]", "for z in (x, y): pass", "x, y, z", [([0], [0], [0]), ([1], [1], [1])]),
        (f"{METER}x = {{'a': Meter(rank)}}", "x['a'].reset()", "x['a'].n, x['a'].own", [(0, 0), (0, 1)]),
        (f"{METER}x = [Meter(rank)]", "[m.reset() for m in x]", "x[0].n, x[0].own", [(0, 0), (0, 1)]),
        (TENSOR, "x.sum()", "x.tolist()", [[0, 0], [1, 1]]),
        (TENSOR, "torch.nn.init.zeros_(x)", "x.tolist()", [[0, 0], [0, 0]]),
        (TENSOR, "x.data.mul_(0)", "x.tolist()", [[0, 0], [0, 0]]),
        (TENSOR, "x.unsqueeze_(0)", "x.tolist()", [[[0, 0]], [[1, 1]]]),
        (
            "import torch; x = torch.ones(1 + rank)",
            "x.requires_grad_()",
            "len(x), x.requires_grad",
            [(1, True), (2, True)],
        ),
        (ARRAY, "x.fill(0)", "x.tolist()", [[0, 0], [0, 0]]),
        (ARRAY, "x[:] = 0", "x.tolist()", [[0, 0], [0, 0]]),
        (ARRAY, "x *= 0", "x.tolist()", [[0, 0], [0, 0]]),
    ],
)
def test_a_write_by_the_notebook_changes_what_it_wrote_and_no_more(on_ranks, in_notebook, expression, expected):
    world = World()
    world.ddp(on_ranks)
    world.plain(in_notebook)
    assert world.values(expression) == expected
    assert world.notices == []


@pytest.mark.parametrize(
    ("on_ranks", "in_notebook"),
    [("x = [rank]", "x.append(1)"), ("x = {rank}", "x.add(5)"), (TENSOR, "x[0] = 0"), (ARRAY, "x[1] = 7")],
)
def test_a_change_that_costs_the_ranks_their_other_parts_is_named(on_ranks, in_notebook):
    world = World()
    world.ddp(on_ranks)
    world.plain(in_notebook)
    first, second = world.values("repr(x)")
    assert first == second
    assert ["`x`" in notice and "rank 0's" in notice for notice in world.notices] == [True]


@pytest.mark.parametrize(
    ("on_ranks", "in_notebook"),
    [
        ("x = {'n': rank}\ndef reset(): x['n'] = 0", "reset()"),
        ("x = [1] * rank\ndef reset(todo): todo.clear()", "reset(x)"),
        ("x = SimpleNamespace(n=rank)\ndef reset(): x.n = 0", "reset()"),
        ("x = rank\ndef reset(really):\n    global x\n    if really: x = 0", "reset(True)"),
        ("x = {0, rank}", "x.discard(1)"),
        ("x = rank", "for i in range(3): x *= i"),
    ],
)
def test_a_write_that_cannot_be_seen_changes_nothing_and_is_named_once(on_ranks, in_notebook):
    world = World()
    world.ddp(on_ranks)
    before = world.values("repr(x)")
    world.plain(in_notebook)
    assert world.values("repr(x)") == world.values("repr(x)") == before
    assert world.notices == ["a plain cell may have written to `x`"]


def test_a_function_that_only_writes_to_its_own_objects_raises_no_doubt():
    world = World()
    world.ddp(
        "x = {'n': rank}\ndef table():\n    out = {}\n    for k in x: out[k] = x[k]\n    out['n'] = 0\n    return out"
    )
    world.plain("table()")
    assert world.values("x['n']") == [0, 1] and world.notices == []


def test_watching_leaves_no_trace_and_evaluates_nothing_twice():
    world = World()
    world.ddp(f"{METER}m = Meter(rank); d = {{'n': rank}}; total = rank")
    world.plain(
        "import cloudpickle; calls = []\n"
        "def get(value): calls.append(1); return value\n"
        "copied = cloudpickle.dumps(Meter)\n"
        "for total in range(2000): get(d)[get('n')] = get(m).n = total\n"
        "try: get(d)[[]] = 1\nexcept TypeError: pass"
    )
    variables = world.table.namespace.variables
    assert len(variables["calls"]) == 6001 and b"nbddp" not in variables["copied"]
    assert "__setattr__" not in vars(variables["Meter"]) and not [name for name in variables if "nbddp" in name]


def test_an_answer_cached_in_the_notebook_stays_there():
    world = World()
    world.ddp(
        "import functools\nclass Data:\n    _mean = None\n    @functools.cached_property\n"
        "    def total(self): return sum(self.rows)\nx, y = Data(), Data(); x.rows, y.rows = [rank], [rank]"
    )
    world.plain("x.total")
    assert world.values("x.total") == [0, 1] and world.notices == []
    world.plain("y._mean = sum(y.rows)")
    world.values("y")
    assert ["`_mean` in `y`" in notice for notice in world.notices] == [True]


def test_setting_an_attribute_does_not_make_a_parked_value_good_at_another_size():
    world = World()
    world.ddp("x = SimpleNamespace(a=rank, b=rank)")
    world.resize(3)
    world.plain("x.a = 0")
    with pytest.raises(NbddpError, match="`x` was made for each of 2 ranks"):
        world.values("x")
    world.resize(2)
    assert world.values("x.a, x.b") == [(0, 0), (0, 1)]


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


AGAIN = """
class Again:
    n = 0
    def __iter__(self): return self
    def __next__(self):
        self.n = (self.n + 1) % 700
        if not self.n: raise StopIteration
        return self.n
"""


@pytest.mark.parametrize(
    "loop",
    [
        "for i in range(1200): x = 0; seen.append(i)\nelse: seen.append('else')",
        "for i in range(1200):\n    x = 0; seen.append(i)\n    if i == 900: break\nelse: seen.append('else')",
        "for i in range(1200):\n    x = 0; seen.append(i)\n    if i == 9: break\nelse: seen.append('else')",
        "for i in range(1200):\n    seen.append(i)\n    if i == 1100: x = 0",
        "for i in range(600):\n    for j in range(2): x = 0; seen.append(j)\n    else: continue\n    seen.clear()",
        "for i in range(3):\n    for j in range(600): x = 0; seen.append(j)\n    else: break",
        f"{AGAIN}for i in Again(): x = 0; seen.append(i)\ndel Again",
    ],
)
def test_a_long_loop_runs_as_it_would_unmarked_and_its_write_is_seen(loop):
    world, bare = World(), {}
    world.ddp("x = rank")
    world.plain(f"seen = []\n{loop}")
    exec(f"seen = []\n{loop}", bare)
    assert world.table.namespace.variables["seen"] == bare["seen"]
    assert world.values("x") == [0, 0]
