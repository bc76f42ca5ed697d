"""pdb across ranks."""

import re
import sys

STEP = """
def step(n=0):
    secret, same, big = 1111 * (rank + 7) + n, 31 * 31, torch.zeros(5000); big[2500] = rank
    breakpoint()
    dist.barrier()
    after = secret
    return after
"""


def test_ranks_shows_each_value_and_equal_ones_once(nb):
    nb.run(STEP)
    asked = ["ranks secret", "ranks same", "ranks big", "ranks nothing", "rank + 500", "up", "ranks outer", "c"]
    text = nb.run("%%ddp\nouter = rank + 40\nstep()", answers=asked).text
    for line in (
        "[rank 0] 7777",
        "[rank 1] 8888",
        "[ranks 0-1] 961",
        "[rank 1] tensor(",
        "[rank 0] 500",
        "[rank 1] 41",
    ):
        assert line in text
    assert "[ranks 0-1] *** NameError" in text
    assert re.search(r"> In\[\d+\]\(\d\)step", text) and "ipykernel_" not in text


def test_the_prompt_moves_steps_over_a_collective_and_all_stop_again(nb):
    nb.run(STEP)
    steps = ["n"] * (3 if sys.version_info >= (3, 13) else 2)  # its pdb stops on the breakpoint's own line
    asked = ["rank 1", "rank 7", *steps, "p after", "c", "ranks secret", "c"]
    text = nb.run("%%ddp\nfor n in range(2): step(n)", answers=asked).text
    for line in ("[rank 1] 8888", "only ranks 0-1", "[rank 0] 7778", "[rank 1] 8889"):
        assert line in text


def test_it_says_where_the_others_are(nb):
    text = nb.run("%%ddp\nif rank == 0: breakpoint()\ndist.barrier()", answers=["ranks rank", "rank 1", "c"]).text
    assert len(re.findall(r"\[rank 1\] not stopped here: waiting in barrier at In\[\d+\]:3", text)) == 2


def test_both_work_in_a_post_mortem(nb):
    nb.fail("%%ddp\ndef f(x): dist.barrier(); raise ValueError\nf(rank + 70)")
    text = nb.run("%ddp debug 1", answers=["p x * 10", "ranks x", "rank 0", "p x * 100", "q"]).text
    for line in ("[rank 1] 710", "[rank 0] 70\n", "[rank 1] 71\n", "[rank 0] 7000"):
        assert line in text
    assert nb.on_ranks("rank") == [0, 1]
