"""The stories of both oracles, exported and run on two real ranks: a script must end as its notebook does."""

import ast
import re
import textwrap
import types

import pytest
from export import forking
from export.scripts import export, world
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from variables import test_oracle, test_ranks_values
from variables.stories import STORIES

IMPORTS = """
import os, random, time, nbddp, numpy as np, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset, DistributedSampler
torch.manual_seed(0); np.random.seed(0); random.seed(0)
"""
#: What cannot hold in a script, under the reason. Each reason is a limit in docs/export.md.
REASONS = {
    "a script stops at its first error or crash": (
        "a cell that fails half-way",
        "test_a_crash_names_what_it_set_back",
        "test_a_crash_takes_only_no_return_results_and_names_them",
    ),
    "a script has one set of ranks": (
        "test_another_number_of_ranks_refuses_what_differed_and_keeps_the_model",
        "test_a_refused_value_is_there_again_at_its_own_size",
        "test_growing_the_pool_keeps_a_model_and_points_out_what_one_rank_worked_out",
    ),
    "plain cells run in the ranks' own processes, so what a kernel would lack or refuse is simply there": (
        "test_what_cannot_be_pickled_stays_usable_on_the_ranks",
        "test_a_result_that_the_notebook_cannot_rebuild_costs_no_other",
        "test_an_input_that_the_ranks_cannot_rebuild_changes_nothing",
        "test_results_left_on_the_ranks_are_never_read_stale",
        "test_state_in_the_users_own_modules_follows_both_ways",
        "test_provided_names",
    ),
    "a script gives no advice": (
        "test_the_first_plain_use_of_a_value_that_differs_gets_one_notice",
        "test_a_name_bound_on_rank_0_alone_explains_itself",
        "test_modules_from_outside_the_path_are_found_and_edits_pointed_out",
        "test_a_model_prepared_in_a_plain_cell_is_pointed_out_before_it_trains",
    ),
}
LEFT_OUT = {name for names in REASONS.values() for name in names}


@pytest.fixture(scope="module")
def launch():
    with forking.server() as run:
        yield run


class Script:
    """Stands in for a kernel. To answer a question, it exports all the cells so far and runs them."""

    def __init__(self, launch, folder):
        self._launch, self.cwd, self._cells = launch, folder, [IMPORTS]

    def run(self, code):
        self._cells.append(code)
        return Outcome(self, len(self._cells))

    def value(self, expression):
        return self._ask(f"print('«%r»' % (({expression}),))")[0]

    def on_ranks(self, expression):
        return self._ask(f"%%ddp\nprint('«%r»' % (({expression}),))")

    def fail(self, code):
        codes, outputs = self._attempt([*self._cells, code])
        assert any(codes), outputs
        return types.SimpleNamespace(text="".join(outputs))

    def outputs(self, count, *more):
        """Each rank's, from the first `count` cells and some more."""
        codes, outputs = self._attempt([*self._cells[:count], *more])
        assert not any(codes), "".join(output[-3000:] for output in outputs)
        return outputs

    def _attempt(self, cells):
        export(self.cwd, *cells)
        return self._launch(self.cwd / "train.py", world(2))

    def _ask(self, cell):
        answers = re.findall("«(.*)»", "".join(self.outputs(len(self._cells), cell)))
        self._cells.append(cell.replace("«", ""))  # it may have had effects
        return [ast.literal_eval(answer) for answer in answers]


class Outcome:
    def __init__(self, script, count):
        self._script, self._count = script, count

    @property
    def said(self):
        outputs = enumerate(self._script.outputs(self._count))
        return "".join(f"[rank {rank}] {line}\n" for rank, output in outputs for line in output.splitlines())

    @property
    def notices(self):
        """A plain cell's writes are looked at when the next `%%ddp` cell begins."""
        return "\n".join(re.findall("(?m)^nbddp:.*", "".join(self._script.outputs(self._count, "%%ddp\npass"))))


@pytest.fixture
def nb(launch, tmp_path, monkeypatch):
    # A script's ranks have ended by the time that it answers, and their ids may be other processes' by then.
    monkeypatch.setattr(test_ranks_values, "kill_ranks", lambda nb, pids: None)
    return Script(launch, tmp_path)


def without_nbddp(launch, folder, cells, result):
    plain = [cell.removeprefix("%%ddp\n") for cell in cells if cell != "%ddp restart"]
    (folder / "plain.py").write_text("\n".join([IMPORTS, *plain, f"print({result})"]))
    codes, (output,) = launch(folder / "plain.py", [{}])
    assert codes == [0], output
    return pytest.approx(ast.literal_eval(output.splitlines()[-1]), rel=1e-5, abs=1e-6)


def assert_transparent(launch, folder, cells, result):
    result = f"[float(value) for value in {result}]"
    expected = without_nbddp(launch, folder, cells, result)

    def told(magic):
        script = Script(launch, folder)
        for cell in cells:
            script.run(cell.replace("%%ddp", magic))
        return script

    assert told("%%ddp").value(result) == expected
    assert told("%%ddp").on_ranks(result) == [expected] * 2
    # Rank 0 has run none of the `%%ddp` cells, so all that they did must have been sent.
    assert told("%%ddp --on 1").on_ranks(result) == [expected] * 2


@pytest.mark.parametrize("name", [name for name in STORIES if name not in LEFT_OUT])
def test_a_story_ends_as_it_does_without_nbddp(launch, tmp_path, name):
    *cells, result = (textwrap.dedent(cell).strip() for cell in STORIES[name].split("---"))
    assert_transparent(launch, tmp_path, cells, " ".join(result.split()))


@pytest.mark.slow
def test_random_notebooks(launch, tmp_path):
    @seed(40)
    @settings(max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(test_oracle.CELLS, min_size=4, max_size=12))
    def check(cells):
        result = "flat([a, b, c, model.weight, model.bias], {})"
        assert_transparent(launch, tmp_path, [test_oracle.SETUP, *cells], result)

    check()


def test_all_that_is_left_out_exists():
    assert {*STORIES, *vars(test_ranks_values)} >= LEFT_OUT


# The second oracle: the kernel's own tests, with this module's `nb`.
globals().update(
    (name, test) for name, test in vars(test_ranks_values).items() if name.startswith("test_") and name not in LEFT_OUT
)


# What only a script has to do: its ranks run plain cells too, and must have their own values back afterwards.


@pytest.mark.parametrize(
    ("made", "plain", "read", "expected"),
    [
        pytest.param(
            "data = np.arange(4); mine = data[rank::2]; pair = (mine, 1); kept = [mine]",
            "seen = mine.tolist(), pair[0] is mine",
            "seen, mine.tolist(), pair[0] is mine is kept[0], mine.base is data",
            [(([0, 2], True), [0, 2], True, True), (([0, 2], True), [1, 3], True, True)],
            id="a view",
        ),
        pytest.param(
            "mine = torch.zeros(rank + 1); head = mine[:1]",
            "seen = len(mine)",
            "seen, len(mine), head.add_(1).item(), mine[0].item()",
            [(1, 1, 1, 1), (1, 2, 1, 1)],
            id="memory of another size",
        ),
        pytest.param(
            "w = torch.ones(1, requires_grad=True); loss = w * (rank + 1)",
            "seen = loss.item()",
            "seen, loss.item(), loss.backward(), w.grad.item()",
            [(1, 1, None, 1), (1, 2, None, 2)],
            id="an autograd graph",
        ),
        pytest.param(
            "import threading; box = {'lock': threading.Lock(), 'rest': (n for n in [rank]), 'n': [rank]}",
            "seen = box['n'][0]; box['lock'].acquire()",
            "seen, box['n'], box['lock'].locked(), next(box['rest'])",
            [(0, [0], True, 0), (0, [1], True, 1)],
            id="what cannot be pickled",
        ),
        pytest.param(
            "models = [[0], [1]]; mine = models[rank]",
            "seen = list(mine); models[0].append(5)",
            "seen, mine, models",
            [([0], [0, 5], [[0, 5], [1]]), ([0], [1], [[0, 5], [1]])],
            id="one of many",
        ),
        pytest.param(
            "rows = [{'n': n} for n in range(3000)]; first = rows[0] if rank == 0 else None",
            "first['n'] = -1; seen = rows[0]['n']",
            "seen, rows[0]",
            [(-1, {"n": -1})] * 2,
            id="a member that only rank 0 has an alias of",
        ),
        pytest.param(
            "mine = torch.tensor([rank]); cur = mine; other = torch.tensor([5])",
            "cur = other",
            "mine.item(), cur.item()",
            [(0, 5), (1, 5)],
            id="an alias is bound again",
        ),
        pytest.param(
            "stats, n, m = {'val loss': rank}, rank, rank",
            "for key in [1]:\n    if key: stats['val loss'] = n = 0\n    else: m = 0",
            "stats, n, m",
            [({"val loss": 0}, 0, 0), ({"val loss": 0}, 0, 1)],
            id="writes that may not run",
        ),
        pytest.param(
            "pixels = np.frombuffer(bytes([rank] * 2), np.uint8); tail = pixels[1:]",
            "seen = pixels.tolist(), tail.tolist()",
            "seen, pixels.tolist(), tail.tolist()",
            [(([0, 0], [0]), [0, 0], [0]), (([0, 0], [0]), [1, 1], [1])],
            id="a read-only array",
        ),
        pytest.param(
            "np.save(f'{rank}.npy', [rank]); mapped = torch.from_numpy(np.load(f'{rank}.npy', mmap_mode='r'))",
            "seen = mapped.item()",
            "seen, mapped.item()",
            [(0, 0), (0, 1)],
            id="a tensor over a read-only file",
        ),
        pytest.param(
            "class Reader:\n    def __getstate__(self): return vars(self) | {'file': None}\n"
            "reader = Reader(); reader.n, reader.file = rank, open('train.py')",
            "seen = reader.n",
            "seen, reader.n, reader.file.closed",
            [(0, 0, False), (0, 1, False)],
            id="what its state leaves out",
        ),
        pytest.param(
            "import pandas as pd; table = pd.DataFrame({'n': np.arange(1 - rank)})",
            "seen = len(table)",
            "seen, len(table)",
            [(1, 1), (1, 0)],
            id="no bytes",
        ),
        pytest.param(
            "import pandas as pd; table = pd.DataFrame({'n': [rank], 's': [str(rank)]}); column = table.n.to_numpy()",
            "seen = len(table), column.item()",
            "seen, table.values.tolist(), column.item()",
            [((1, 0), [[0, "0"]], 0), ((1, 0), [[1, "1"]], 1)],
            id="a table and its column",
        ),
        pytest.param(
            "rows = [{'n': rank} for _ in range(6000)]",
            "row = rows[7]",
            "row, rows[7], rows[8]",
            [({"n": 0},) * 3, ({"n": 0}, {"n": 1}, {"n": 1})],
            id="a new alias of a member",
        ),
        pytest.param(
            "import dataclasses; Id = dataclasses.make_dataclass('Id', ['n'], frozen=True); ids = {Id(Id(rank)): 5}",
            "seen = ids[Id(Id(0))]",
            "seen, ids[Id(Id(rank))]",
            [(5, 5), (5, 5)],
            id="a key that is hashed by value",
        ),
    ],
)
def test_ranks_see_rank_0s_values_in_a_shared_cell_and_then_their_own(nb, made, plain, read, expected):
    nb.run(f"%%ddp\n{made}")
    nb.run(plain)
    assert nb.on_ranks(read) == expected


def test_holders_that_a_later_shared_cell_reads_end_with_the_ranks_own(nb):
    nb.run("%%ddp\nrows = [rank] * 3000; box = [rows]; data = np.arange(2 + rank); tail = data[1:]")
    nb.run("first = rows[0], len(data)")
    nb.run("second = box[0][0], len(tail)")
    said = nb.on_ranks("first, second, box[0] is rows, rows[0], tail.base is data, len(tail)")
    assert said == [((0, 2), (0, 1), True, rank, True, 1 + rank) for rank in range(2)]


def test_set_up_that_cannot_be_patched_in_place_is_rank_0s(nb):
    nb.run("""
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class Id: text: bytes
        noise = np.frombuffer(os.urandom(8), np.uint8); pair = (noise, 1); ids = {Id(noise.tobytes())}
    """)
    first, second = nb.on_ranks("noise.tolist(), pair[0] is noise, Id(noise.tobytes()) in ids")
    assert first == second and first[1:] == (True, True)


def test_what_every_rank_builds_alike_is_never_sent(nb):
    nb.run("""
        from nbddp._export.runtime.follower import Follower
        patch = Follower.patch
        Follower.patch = lambda self, records, contents: (
            os.write(1, b"%d bytes\\n" % sum(map(len, contents.values()))), patch(self, records, contents)
        )
        model, array, rows = nn.Linear(500, 500), np.random.rand(200_000), [{"n": n} for n in range(50_000)]
        noise = np.random.default_rng().random(10)
    """)
    nb.run("%%ddp\nmodel = DDP(model); model(torch.ones(500) + rank).sum().backward()")
    nb.run("print(len(rows), array[0], model(torch.ones(500))[0])")
    nb.run("scale = len(rows) + len(array) + model.in_features")
    nb.run("%%ddp --on 1\nnote = len(rows), len(array), len(noise), len(model.state_dict())")
    sizes = [int(size) for size in re.findall(r"(\d+) bytes", nb.run("%%ddp\nscale, note").said)]
    assert sum(sizes) == 80


def test_the_notation_of_released_scripts(launch, tmp_path):
    (tmp_path / "old.py").write_text(
        textwrap.dedent("""
            import torch
            from nbddp import script
            script.start(globals())
            script.ddp_cell()
            n, flat, deep, own = rank, {"n": rank}, [torch.tensor(rank)], rank
            script.shared_cell(uses="flat deep own", sets="n flat. deep.*")
            n = flat["n"] = 0; deep[0].zero_()
            script.ddp_cell()
            print(n, flat, deep[0].item(), own)
            script.ddp_cell(restart=True, last=True)
            print(own)
            script.finish()
        """)
    )
    assert launch(tmp_path / "old.py", world(2)) == ([0, 0], [f"0 {{'n': 0}} 0 {rank}\n0\n" for rank in range(2)])
