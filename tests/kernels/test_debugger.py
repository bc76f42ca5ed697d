"""pdb on a rank, in the cell's input box."""

import sys

import pytest

pytestmark = pytest.mark.jupyter
MODEL = """
    unread = 12 * 12
    class Net(nn.Module):
        def forward(self, x):
            hidden = x * 111
            breakpoint()
            return torch.nn.functional.relu(hidden)
    model = Net()
"""


def test_pdb_lists_steps_and_sees_the_notebooks_other_variables(nb):
    nb.run(MODEL)
    answers = ["p int(hidden)", "l", "w", "p unread", "s", "p int(input)", "c"]
    answers[:0] = ["n"] * (sys.version_info >= (3, 13))  # which stops on the breakpoint's own line
    cell = nb.run("%%ddp --show 1\nmodel(torch.tensor(7 + rank))\ndist.barrier(); print('past')", answers=answers)
    assert cell.text.count("[rank 0] (Pdb) ") == len(answers) and "[rank 1] (Pdb)" not in cell.text
    assert cell.text.count("] 777") == 2 and "hidden = x * 111" in cell.text and "] 144" in cell.text
    assert "def relu" in cell.text and "nbddp/_" not in cell.text and "[rank 1] past" in cell.text


def test_stepping_off_the_end_of_the_cell_ends_it(nb):
    cell = nb.run("%%ddp\nimport pdb; pdb.set_trace()\nx = 1", answers=["!y = 5", *["n"] * 9])
    assert "nbddp/_" not in cell.text and nb.value("x, y") == (1, 5)


@pytest.mark.parametrize(
    "code", ["if rank: breakpoint()", "if rank: breakpoint()\ndist.barrier()", "dist.breakpoint(1)\ndist.barrier()"]
)
def test_another_rank_gets_its_own_prompt(nb, code):
    cell = nb.run(f"%%ddp\n{code}\npass", answers=["p rank * 555", "c"])
    assert "[rank 1] (Pdb) " in cell.text and "555" in cell.text and "[rank 0] (Pdb)" not in cell.text


def test_a_pause_trips_neither_timeout_nor_diagnosis(nb):
    nb.run("%%ddp --timeout 3\nbreakpoint()\ndist.barrier()", answers=[lambda: __import__("time").sleep(4) or "c"])


@pytest.mark.parametrize("leave", [{"answers": ["q"]}, {"answers": [], "interrupt_on": "(Pdb)"}])
def test_leaving_the_debugger_ends_the_cell_on_all_ranks(nb, leave):
    pids = nb.on_ranks("os.getpid()")
    cell = nb.fail(
        "%%ddp\nkept = 1\ntry: breakpoint()\nexcept Exception: pass\ndist.barrier()\nprint('pa' + 'st')", **leave
    )
    assert cell.ename == "KeyboardInterrupt" and "past" not in cell.said and "Traceback" not in cell.said
    assert nb.on_ranks("dist.barrier() or os.getpid()") == pids and nb.value("kept") == 1


def test_without_stdin_the_cell_goes_on(nb):
    cell = nb.run("%%ddp\nfor _ in range(2): breakpoint()\nprint('past')")
    assert len(cell.notices.splitlines()) == 1 and "[rank 0] past" in cell.said


def test_post_mortems_open_in_the_failed_ranks_frames_until_the_next_cell(nb):
    nb.run(
        "import weakref\ndef check(v):\n    global seen\n    big = torch.ones(1); seen = weakref.ref(big); assert v * 111 != 777"
    )
    code = "check(6 + rank)\ndist.barrier()"
    assert "[rank 1] 7\n" in nb.fail(f"%%ddp --pdb\n{code}", answers=["p v", "q"]).text
    nb.fail(f"%%ddp\n{code}")
    for command in ("%debug", "%ddp debug", "%ddp debug 1"):
        assert "[rank 1] 7\n" in nb.run(command, answers=["p v", "q"]).text
    assert "only 1 can be debugged" in nb.attempt("%ddp debug 0", answers=[]).text
    assert "no failure to debug" in nb.attempt("%%ddp\npass").text + nb.attempt("%ddp debug", answers=[]).text
