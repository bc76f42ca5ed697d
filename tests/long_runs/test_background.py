"""`%%ddp --background`, with `%ddp wait`, `%ddp cancel`, `%ddp last` and `nbddp.peek`."""

import queue

from kernel import text_of, wait_until

GATE = """
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.01)
"""
TRAINING = """
%%ddp --background
opt = torch.optim.SGD(model.parameters(), 1.0, foreach=False)
while not os.path.exists("enough"):
    for p in model.parameters(): p.grad = -torch.ones_like(p)
    opt.step()
"""


def heard_until(nb, text):
    """What the kernel sends while no cell runs, by the request that it belongs to."""
    heard = {}

    def listen():
        try:
            message = nb.client.get_iopub_msg(timeout=0.05)
        except queue.Empty:
            return False
        parent = message["parent_header"].get("msg_id")
        heard[parent] = heard.get(parent, "") + text_of(message["msg_type"], message["content"])
        return text in heard[parent]

    wait_until(listen)
    return heard


def test_output_and_the_error_stay_in_the_runs_cell_and_the_next_cell_has_a_notice(nb):
    nb.run(GATE)
    started = nb.run(
        "%%ddp --background\nwait_for('a'); print('late' * 2); open('b', 'w').close(); wait_for('c'); 1 / rank"
    )
    assert "latelate" not in nb.run("open('a', 'w').close(); wait_for('b')").text
    (nb.cwd / "c").touch()
    assert "ZeroDivisionError" in heard_until(nb, "ZeroDivisionError")[started.request]
    notices = []
    wait_until(lambda: notices.append(nb.run("pass").notices) or notices[-1])
    assert "has failed" in notices[-1] and nb.run("pass").notices == ""
    again = nb.run("%ddp last").text
    assert "latelate" in again and "ZeroDivisionError" in again


def test_peek_never_sees_half_a_step(nb):
    nb.run("model = nn.ParameterList(torch.zeros(2000, dtype=torch.double) for _ in range(60))")
    nb.run(TRAINING)
    nb.run("seen = [{x for p in nbddp.peek('model', rank=n % 2) for x in p.unique().tolist()} for n in range(12)]")
    (nb.cwd / "enough").touch()
    nb.run("%ddp wait")
    seen = nb.value("seen")
    assert all(len(values) == 1 for values in seen) and seen[0] != seen[-2]


def test_peek_reads_a_loop_with_no_steps_and_a_value_that_is_not_inline(nb):
    nb.run(GATE + "class Box: pass")
    nb.run(
        "%%ddp --background\nbox = Box(); box.big = torch.full((2_000_000,), rank + 1.0); open(f'{rank}', 'w').close(); wait_for('x')"
    )
    nb.run("wait_for('1'); got = nbddp.peek('box', rank=1)")
    assert nb.value("type(got) is Box, got.big.mean().item(), 'box' in globals()") == (True, 2, False)
    assert "nothing" in nb.fail("nbddp.peek('nothing')").text
    (nb.cwd / "x").touch()
    nb.run("%ddp wait")
    assert nb.value("nbddp.peek('box', rank=1).big[0].item(), box.big[0].item()") == (2, 1)


def test_what_the_notebook_changed_meanwhile_stays_and_is_named(nb):
    nb.run(GATE + "both, theirs, ours, bound = [], [], [], 0")
    nb.run("%%ddp --background\nboth.append('run'); theirs.append('run'); len(ours); bound = 1; wait_for('x')")
    nb.run("both.append('notebook'); ours.append('notebook'); bound = 2; open('x', 'w').close()")
    notices = nb.run("%ddp wait").notices
    assert "`both`" in notices and "`bound`" in notices and "theirs" not in notices and "ours" not in notices
    expected = (["notebook"], ["run"], ["notebook"], 2)
    assert nb.value("both, theirs, ours, bound") == expected
    assert nb.value("nbddp.peek('both'), nbddp.peek('bound')") == (["run"], 1)
    assert nb.on_ranks("both, theirs, ours, bound") == [expected] * 2


def test_the_stop_button_ends_only_the_waiting(nb):
    nb.run(GATE)
    nb.run("%%ddp --background\nwait_for('x'); finished = True")
    assert "goes on" in nb.fail("%%ddp\npass", interrupt_on="waits for").text
    (nb.cwd / "x").touch()
    nb.run("%ddp wait")
    assert nb.value("finished")


def test_a_breakpoint_waits_says_so_and_opens_on_wait(nb):
    nb.run(GATE)
    nb.run(
        "%%ddp --background\nwait_for('x'); secret = 6006 + rank\nif rank == 0: breakpoint()\ndist.barrier()",
        answers=[],
    )
    (nb.cwd / "x").touch()
    heard_until(nb, "%ddp wait")
    assert "12012" in nb.run("%ddp wait", answers=["p secret * 2", "c"]).text


def test_a_restart_ends_the_run_and_keeps_its_work(nb):
    nb.run(GATE)
    nb.run("%%ddp --background\ndone = 5; open(f'{rank}', 'w').close(); wait_for('never')")
    nb.run("wait_for('0'); wait_for('1')")
    nb.attempt("%ddp cancel")
    nb.run("%ddp restart")
    assert nb.on_ranks("done") == [5, 5]


def test_the_ranks_end_with_the_kernel(open_notebook):
    nb = open_notebook()
    nb.run("%%ddp --background -n 2\nwhile True: time.sleep(0.01)")
    assert nb.processes()
    nb.manager.provisioner.process.kill()
    assert nb.survivors(after=20) == []
