"""A notebook whose ranks all do the same ends with the same values with or without its `%%ddp` lines."""

import itertools
import textwrap

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from variables.stories import STORIES

RESET = """
import random; torch.manual_seed(0); np.random.seed(0); random.seed(0)
for _name in [n for n in globals() if n not in _kept and not n.startswith("_")]: del globals()[_name]
"""


def ending(nb, cells, result, ranked):
    nb.run(
        "_kept = globals().get('_kept') if globals().get('_for') == os.getcwd() else set(globals()); _for = os.getcwd()"
    )
    nb.run(RESET)
    statuses = []
    for cell in cells:
        if ranked or cell != "%ddp restart":
            outcome = nb.attempt(cell if ranked else cell.removeprefix("%%ddp\n"))
            assert outcome.status == "ok" or "raise " in cell, outcome.text
            assert "lacks" not in outcome.notices and "differs" not in outcome.notices
            statuses += [outcome.status] * (cell != "%ddp restart")
    return statuses, nb.value(f"[float(value) for value in {result}]")


def assert_transparent(nb, cells, result):
    expected_statuses, expected = ending(nb, cells, result, ranked=False)
    statuses, values = ending(nb, cells, result, ranked=True)
    assert statuses == expected_statuses
    assert values == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("restarts", [False, True], ids=["one pool", "restarts"])
@pytest.mark.parametrize("name", STORIES)
def test_story(nb, name, restarts):
    *cells, result = (textwrap.dedent(cell).strip() for cell in STORIES[name].split("---"))
    if restarts:
        cells = list(
            itertools.chain.from_iterable((cell, "%ddp restart") if "%%ddp" in cell else (cell,) for cell in cells)
        )
    assert_transparent(nb, cells, " ".join(result.split()))


SETUP = """
a, b, c = [1], torch.ones(3), {"k": [2]}
model = nn.Linear(3, 1); opt = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
class Box:
    def __init__(self, inner): self.inner = inner
def change(v, n):
    if isinstance(v, list): v.append(n)
    elif isinstance(v, dict): v[n] = n
    elif isinstance(v, Box): v.extra = n
    elif isinstance(v, torch.Tensor): v.data.add_(n)
    elif isinstance(v, np.ndarray): v[:1] += n
def part(v):
    if isinstance(v, list): return v[0]
    if isinstance(v, dict): return next(iter(v.values()))
    if isinstance(v, Box): return v.inner
    if isinstance(v, torch.Tensor): return v.detach().view(-1).numpy()[-2:]
    return v[::-1] if isinstance(v, np.ndarray) else v
def flat(v, seen):
    if isinstance(v, int | float): return [v]
    if id(v) in seen: return [-seen[id(v)]]
    seen[id(v)] = len(seen) + 1
    if hasattr(v, "flatten"): return v.flatten().tolist()[-5:]
    members = v if isinstance(v, list) else v.values() if isinstance(v, dict) else vars(v).values()
    return [len(members), *(x for member in members for x in flat(member, seen))]
"""
NAMES = st.sampled_from("abc")
TEMPLATES = st.sampled_from(
    [
        *("{x} = [{n}]", "{x} = {n}", "{x} = torch.rand(3)", "{x} = np.random.rand(3)", "{x} = torch.zeros(70_000)"),
        *("{x} = {y}", "{x} = [{y}, {z}]", "{x} = {{'k': {y}}}", "{x} = Box({y})", "{x} = part({y})"),
        *("change({x}, {n})", "change(part({x}), {n})", "change({x}, {n}); {x} = 0", "{x}, {y} = {y}, {x}"),
        *("{x} = model.weight", "{x} = model.state_dict()", "del {x}; {x} = {n}", "opt.param_groups[0]['lr'] /= 2"),
        "opt.zero_grad(); model(torch.rand(3)).sum().backward(); opt.step()",
        "spare = {x}" + "\ndel spare",
    ]
)
STATEMENTS = st.builds(
    lambda t, x, y, z, n: t.format(x=x, y=y, z=z, n=n), TEMPLATES, NAMES, NAMES, NAMES, st.integers(1, 9)
)
BODIES = st.lists(STATEMENTS, min_size=1, max_size=4).map(lambda lines: "\n".join([*lines, "pass"]))
CELLS = st.one_of(BODIES, BODIES.map("%%ddp\n{}".format), BODIES.map("%%ddp\n{} ".format), st.just("%ddp restart"))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_random_notebooks(nb):
    @seed(150)
    @settings(max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(CELLS, min_size=4, max_size=12))
    def check(cells):
        assert_transparent(nb, [SETUP, *cells], "flat([a, b, c, model.weight, model.bias], {})")

    check()
