"""Rank r ends with the values of a plain interpreter that ran every cell with `rank = r`, or the variable was named.

`%%ddp` cells use `rank`; plain cells only read, bind names and write constants. `ORACLE_EXAMPLES` sets how many
notebooks are tried.
"""

import os
import re

from hypothesis import HealthCheck, event, example, given, seed, settings
from hypothesis import strategies as st
from rules.world import World, namespace

from nbddp._errors import NbddpError

SETUP = """
import numpy, torch
class Meter:
    def __init__(self, n): self.a = self.b = n
    def reset(self): self.a = 0
    def read(self): return self.a + self.b
def reset_key(d): d['a'] = 0
def reset_field(s): s.a = 0
def reset_n1():
    global n1
    n1 = 0
def show(v):
    if isinstance(v, torch.Tensor | numpy.ndarray): return v.tolist()
    if isinstance(v, Meter | SimpleNamespace): return sorted(vars(v).items())
    return [show(member) for member in v] if isinstance(v, list) else v
n1, n2, l1, l2, d1, d2 = 0, 0, [0, 0], [0, 0], {'a': 0, 'b': 0}, {'a': 0, 'b': 0}
m1, m2, s1, s2 = Meter(0), Meter(0), SimpleNamespace(a=0, b=0), SimpleNamespace(a=0, b=0)
t1, t2, a1, a2 = torch.zeros(2), torch.zeros(2), numpy.zeros(2), numpy.zeros(2)
box = [m1, t1]
"""
NAMES = [*(sort + digit for sort in "nldmsta" for digit in "12"), "box"]
#: `@` and `#` stand for 1 or 2, and `$` for a constant.
ON_RANKS = [
    *("n@ = rank", "n@ += rank", "l@ = [rank, $]", "l@[:] = [$] * rank", "l@.append(rank)", "l@ = l#"),
    *("d@ = {'a': rank, 'b': rank}", "d@['a'] = rank", "d@['b'] = rank + $", "d@[rank] = $"),
    *("m@ = Meter(rank)", "m@.a += rank", "m@.b = rank", "m@ = m#", "s@.a = rank", "s@.b += rank"),
    *("t@ = torch.full((2,), rank * 1.0)", "t@ += rank", "t@ = t#", "a@ += rank", "a@ = numpy.full(2, rank * 1.0)"),
    *("box = [m@, t#]", "box[0].a = rank", "1 / (rank - $)", "1 / 0"),
]
IN_NOTEBOOK = [
    *("n@", "m@.read(), t#.sum(), a@.max()", "for _ in (l@, d#, m@, t#, box): pass", "if False: n@ = 0"),
    *("n@ = $", "for n@ in [$]: pass", "reset_n1()", "l@ = [$]", "l@ = l#", "d@ = d#", "m@ = m#", "t@ = t#", "a@ = a#"),
    *("l@.clear()", "l@[:] = [$]", "l@.append($)", "d@['a'] = $", "d@.clear()", "d@.update(b=$)", "reset_key(d@)"),
    *("m@.a = $", "m@.reset()", "box[0].reset()", "for _ in (m1, m2): _.reset()", "reset_field(m@)"),
    *("s@.a = $", "reset_field(s@)", "t@.zero_()", "t@[0] = $", "box[1].fill_($)", "a@.fill($)", "a@[1] = $", "1 / 0"),
]


def cells(templates):
    def fill(template, one, other, constant):
        return template.replace("@", one).replace("#", other).replace("$", constant)

    line = st.builds(
        fill, st.sampled_from(templates), st.sampled_from("12"), st.sampled_from("12"), st.sampled_from("01")
    )
    return st.lists(line, min_size=1, max_size=3).map("\n".join)


STEP = st.one_of(
    st.tuples(st.just("ddp"), cells(ON_RANKS)),
    st.tuples(st.just("plain"), cells(IN_NOTEBOOK)),
    st.tuples(st.just("pool"), st.sampled_from(["restart", "there and back", "there, a cell and back"])),
)


def attempt(run, *arguments):
    try:
        run(*arguments)
    except ZeroDivisionError:
        event("a cell failed")


@seed(0)
@example(size=2, first="s2.a = rank", steps=[("plain", "reset_field(s2)"), ("pool", "there, a cell and back")])
@example(size=2, first="1 / rank\nl2 = [rank, 0]", steps=[("plain", "l2.clear()")])
@example(size=2, first="1 / rank\nl2 = [rank, 0]", steps=[("plain", "l1 = l2")])
@example(size=2, first="1 / rank\nl2 = [rank, 0]", steps=[("plain", "l2 = l2")])
@example(size=2, first="1 / rank\nbox = [m1, t2]", steps=[("plain", "box[1].fill_(1)")])
@example(size=2, first="1 / rank\nbox = [m1, t2]", steps=[("plain", "box[1].fill_(1)"), ("ddp", "box[0].a = rank")])
@settings(
    max_examples=int(os.environ.get("ORACLE_EXAMPLES", 300)),
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
)
@given(st.integers(2, 3), cells(ON_RANKS), st.lists(STEP, min_size=2, max_size=7))
def test_each_rank_ends_as_a_plain_interpreter_would(size, first, steps):
    world, interpreters = World(size), [namespace().variables | {"rank": rank} for rank in range(size)]
    for where, code in [("plain", SETUP), ("ddp", first), *steps]:
        if where == "pool":
            if code != "restart":
                world.resize(size + 1)
            if code == "there, a cell and back":
                world.ddp("pass")
            world.resize(size)
            continue
        attempt(getattr(world, where), code + "\n_ = None" * (where == "plain"))
        for variables in interpreters:
            attempt(exec, code, variables)
    try:
        found = world.values(f"[show(v) for v in ({', '.join(NAMES)})]")
    except NbddpError as error:
        raise AssertionError("the pool has its old size again") from error
    named = set(re.findall(r"`(\w+)`", " ".join(world.notices)))
    event(f"{'some' if named else 'no'} variables were named")
    for variables, values in zip(interpreters, found, strict=True):
        excused = {id(variables[name]) for name in named & set(NAMES) if name[0] != "n"}
        for name, value in zip(NAMES, values, strict=True):
            parts = [variables[name], *(variables[name] if name == "box" else ())]
            if name not in named and excused.isdisjoint(map(id, parts)):
                assert value == variables["show"](variables[name]), (name, variables["rank"], world.notices)
