"""Errors, crashes, deadlocks and the stop button: what is said, and what is kept."""

import contextlib
import os
import signal

import psutil
import pytest
from kernel import wait_until

TRAIN = """
    model = nn.Linear(1, 1, bias=False); nn.init.zeros_(model.weight)
    def step(net, opt):
        opt.zero_grad(); (net(torch.full((1, 1), rank + 1.0)) - 5).square().sum().backward(); opt.step()
"""
STATE = "model.weight.item(), opt.state[model.weight]['exp_avg'].item(), opt.state[model.weight]['step'].item()"


def assert_training_goes_on(nb):
    first, second = nb.on_ranks(STATE)
    assert first == second == nb.value(STATE) and first[0] > 0
    nb.run("%%ddp\nfor _ in range(3): step(net, opt)")
    after = nb.on_ranks(STATE)
    assert after[0] == after[1] and after[0][2] == first[2] + 3


@pytest.mark.jupyter
def test_the_traceback_has_the_users_lines_and_one_root_cause(nb):
    nb.run("def forward(x):\n    return nn.Linear(2, 1)(x)")
    pids = nb.on_ranks("os.getpid()")
    cell = nb.fail("# above\n%%ddp\nforward(torch.ones(2 + rank))\ndist.barrier()")
    assert (
        cell.ename == "RankError"
        and "RuntimeError on rank 1" in cell.said
        and cell.said.count("cannot be multiplied") == 1
    )
    assert "line 3\n" in cell.said and "----> 3 forward(torch" in cell.said and "line 2, in forward" in cell.said
    assert "site-packages" not in cell.said and "nbddp/_" not in cell.said and nb.on_ranks("os.getpid()") == pids


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise ValueError('bad')", "ValueError on rank"),
        ("__import__('ctypes').string_at(0)", "was killed by SIGSEGV"),
        ("os._exit(3)", "exited with code 3"),
    ],
)
@pytest.mark.parametrize("culprit", [0, 1])
def test_replicas_agree_after_a_rank_fails_in_the_middle_of_training(nb, fault, words, culprit):
    nb.run(TRAIN)
    cell = nb.fail(f"""
        %%ddp
        net = DDP(model); opt = torch.optim.Adam(net.parameters(), 0.01)
        for n in range(9):
            step(net, opt)
            if rank == {culprit} and n == 3: model.weight.data += 1; {fault}
    """)
    assert words in cell.said and f" on rank {culprit}" in cell.said and "by peer" not in cell.said
    assert_training_goes_on(nb)


@pytest.mark.jupyter
def test_stop_ends_training_at_a_step_that_all_ranks_agree_on(nb):
    nb.run(TRAIN)
    cell = nb.fail(
        """
        %%ddp
        net = DDP(model); opt = torch.optim.Adam(net.parameters(), 0.01); steps = 0
        while True:
            step(net, opt); steps += 1
            if steps == 5: print("under way")
        """,
        interrupt_on="[rank 0] under way",
    )
    assert cell.ename == "KeyboardInterrupt" and "stopped at" in cell.said and "in step" in cell.said
    assert len(set(nb.on_ranks("steps"))) == 1
    assert_training_goes_on(nb)


@pytest.mark.parametrize(
    ("stuck", "replaced"),
    [
        ("dist.barrier() if rank else time.sleep(600)", False),
        ("dist.new_group([0, 1]) if rank else time.sleep(600)", False),
        ("import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)", False),
        ("os.system('sleep 600'); time.sleep(600)", False),
        ("while True:\n    try: time.sleep(600)\n    except KeyboardInterrupt: pass", True),
    ],
)
def test_stop_always_works(nb, stuck, replaced):
    nb.run("%%ddp\nearlier = rank + 10")
    pids = nb.on_ranks("os.getpid()")
    cell = nb.fail(f"%%ddp\ndist.barrier(); print('under way')\n{stuck}", interrupt_on="[rank 1] under way", timeout=30)
    assert cell.ename == "KeyboardInterrupt" and ("would not stop" in cell.said) == replaced and ", line " in cell.said
    assert nb.on_ranks("dist.barrier() or earlier") == [10, 11]
    assert (nb.on_ranks("os.getpid()") != pids) == replaced


@pytest.mark.parametrize("blocked", ["dist.all_reduce(t)", "work = dist.all_reduce(t, async_op=True); work.wait()"])
def test_a_stop_in_a_blocked_collective_leaves_no_mode_switched_on(nb, blocked):
    code = f"%%ddp\nt = torch.ones(1)\nwith torch.autocast('cpu'), torch.no_grad():\n    if rank == 0: {blocked}"
    assert "Deadlock" in nb.fail(code, timeout=30).said
    modes = "torch.is_grad_enabled(), torch.is_autocast_enabled('cpu')"
    assert [nb.value(modes), *nb.on_ranks(modes)] == [(True, False)] * 3


def test_a_stop_that_is_retried_inside_its_own_handler_leaves_no_mode_switched_on(nb):
    """As on a busy machine, the timer of the retry fires before the handler that started it has returned."""
    code = """%%ddp
import signal, threading
def start_late(timer):
    del threading.Timer.start
    timer.start()
    timer.join()
class Stopped(torch.no_grad):
    def __exit__(self, *error):
        threading.Timer.start = start_late
        signal.raise_signal(signal.SIGINT)
        super().__exit__(*error)
if rank == 0:
    with Stopped():
        pass
    time.sleep(600)
"""
    assert "KeyboardInterrupt" in nb.fail(code, timeout=30).said
    assert [nb.value("torch.is_grad_enabled()"), *nb.on_ranks("torch.is_grad_enabled()")] == [True] * 3


@pytest.mark.jupyter
def test_stop_works_during_start_up(open_notebook, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "while 'nbddp._rank.fork_server' in sys.orig_argv and not os.path.exists(os.environ['GO']): time.sleep(0.05)"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    nb = open_notebook(imports=False, env={"PYTHONPATH": path, "GO": str(tmp_path / "go")})
    code = "%%ddp\nimport torch\nt = torch.ones(2)"
    assert nb.fail(code, interrupt_on="Running…", timeout=30).ename == "KeyboardInterrupt"
    (tmp_path / "go").touch()
    nb.run(code)
    assert nb.value("t.tolist()") == [1, 1]


@pytest.mark.jupyter
def test_a_cells_own_handler_sees_the_stop(nb):
    code = "%%ddp\ntry:\n    dist.barrier(); print('under way'); time.sleep(600)\nexcept KeyboardInterrupt:\n    saved = True"
    nb.fail(code, interrupt_on="[rank 1] under way")
    assert nb.on_ranks("saved") == [True, True]


@pytest.mark.parametrize("where", ["kernel", "receiving", "returning"])
@pytest.mark.jupyter
def test_stop_works_in_a_transfer(nb, where):
    nb.run(f"""
        def stall(here):
            if here == {where!r} and not os.path.exists("stalled"):
                print("stalling", flush=True); time.sleep(600)
        class Slow:
            def __getstate__(self): stall("returning" if "RANK" in os.environ else "kernel"); return 1
            def __setstate__(self, state): stall("receiving" if "RANK" in os.environ else "")
        slow, items = Slow(), [1]
    """)
    code = "items.append(2); made = Slow()" if where == "returning" else "items.append(2); slow"
    assert nb.fail(f"%%ddp\n{code}", interrupt_on="stalling", timeout=30).ename == "KeyboardInterrupt"
    (nb.cwd / "stalled").touch()
    expected = [1, 2] if where == "returning" else [1]
    assert nb.on_ranks("items") == [expected] * 2 and nb.value("items") == expected


@pytest.mark.jupyter
def test_timeout(nb):
    cell = nb.fail("%%ddp --timeout 0.5\nkept = 1\ntime.sleep(600)")
    assert "TimeoutError" in cell.said and "time.sleep(600)" in cell.said and nb.value("kept") == 1


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("if rank: dist.all_reduce(t)", ["rank 1 waits in all_reduce for rank 0", "rank 0 finished", "line 3"]),
        ("dist.broadcast(t, 0) if rank else dist.all_reduce(t)", ["mismatch", "rank 1 waits in broadcast"]),
        ("net = DDP(model)\nfor _ in range(3 + rank): net(t).sum().backward()", ["rank 1 waits", "uneven"]),
        ("net = DDP(nn.BatchNorm1d(1)).eval()\nif rank == 0: net(t[None])", ["rank 0 waits", ".module"]),
        ("dist.recv(t, 1 - rank)", ["rank 0 waits in recv from rank 1", "needs a send"]),
        ("work = dist.irecv(t, 1 - rank)\nwork.wait()", ["rank 1 waits in recv from rank 0"]),
        (
            "a, b = dist.new_group(), dist.new_group()\ndist.barrier(a if rank else b)",
            ["rank 0 waits in barrier for rank 1"],
        ),
        ("if rank: work = dist.all_reduce(t, async_op=True)", ["rank 1 waits in all_reduce for rank 0"]),
        ("if rank: dist.monitored_barrier()", ["rank 1 waits in monitored_barrier"]),
        ("try: 1 / rank; dist.all_reduce(t)\nfinally: dist.barrier()", ["rank 0 got there", "ZeroDivisionError"]),
        ("if rank: dist.new_group()", ["rank 1 waits in new_group", "Every rank must call new_group"]),
    ],
)
def test_deadlocks_are_diagnosed_and_cost_no_process(nb, code, words):
    nb.run("model = nn.Linear(1, 1)")
    pids = nb.on_ranks("os.getpid()")
    said = nb.fail(f"%%ddp\nt = torch.ones(1)\n{code}", timeout=30).said
    assert all(word in said for word in ["Deadlock", *words]), said
    assert nb.on_ranks("dist.barrier(dist.new_group()) or os.getpid()") == pids


def test_a_collective_under_on_is_diagnosed(nb):
    assert "--on" in nb.fail("%%ddp --on 0\ndist.barrier()", timeout=30).said
    nb.run("%%ddp\ndist.barrier()")


def test_slow_ranks_and_asynchronous_work_are_not_deadlocks(nb):
    nb.run("""
        %%ddp
        t, other = torch.ones(1), dist.new_group()
        if rank: dist.barrier(other); dist.all_reduce(t)
        else: work = dist.all_reduce(t, async_op=True); time.sleep(4); dist.barrier(other); work.wait()
    """)


@pytest.mark.slow
def test_a_long_wait_is_pointed_out(nb):
    code = "%%ddp\nwhile rank and not os.path.exists('go'): time.sleep(0.1)\ndist.barrier()"
    assert "rank 0 waits in barrier for rank 1" in nb.run(code, when={"nbddp:": (nb.cwd / "go").touch}).notices


def test_subgroups_survive_a_recovery(nb):
    nb.run("%%ddp -n 3\npair = dist.new_group([1, 2])")
    nb.fail("%%ddp\nassert rank != 2\ndist.barrier()")
    nb.run("%%ddp\nt = torch.ones(1)\nif rank: dist.all_reduce(t, group=pair)")
    assert nb.on_ranks("t.item()") == [1, 2, 2]


def test_strict_names_a_mismatch_at_the_call(nb):
    nb.run("%%ddp --strict\nDDP(nn.Linear(1, 1))(torch.ones(1)).backward(); nbddp.gather([1] * rank); dist.barrier()")
    said = nb.fail("%%ddp --strict\ndist.all_reduce(torch.ones(2 + rank))").said
    assert "rank 0 called all_reduce((2,) float32, SUM)" in said and "rank 1 called all_reduce((3,)" in said
    assert "--strict" in nb.fail("%%ddp\ndist.all_reduce(torch.ones(2 + 90 * rank))").said


@pytest.mark.jupyter
def test_well_known_errors_get_their_cure(nb):
    nb.run(
        "class Net(nn.Module):\n    def __init__(self): super().__init__(); self.a, self.spare = nn.Linear(1, 1), nn.Linear(1, 1)\n    def forward(self, x): return self.a(x)"
    )
    said = nb.fail("%%ddp\nnet = DDP(Net())\nfor _ in range(2): net(torch.ones(1)).backward()").said
    assert "no gradient in the step before: spare.weight, spare.bias" in said
    assert "Lower the batch size" in nb.fail("%%ddp\nraise torch.OutOfMemoryError('CUDA out of memory.')").said


def test_diverged_replicas_are_pointed_out_unless_that_is_switched_off(nb):
    nb.run(TRAIN + "    norm = nn.BatchNorm1d(1)")
    code = (
        "%%ddp\nnet = DDP(model); step(net{}, torch.optim.SGD(net.parameters(), 0.1)); norm(torch.rand(2, 1) + rank);"
    )
    assert nb.run(code.format("")).notices == ""
    assert "replicas of `model` have diverged" in nb.run(code.format(".module")).notices
    nb.run("%config DDPMagics.disabled_guards = ['diverged']")
    assert nb.run(code.format(".module")).notices == ""


@pytest.mark.jupyter
def test_a_rank_killed_a_moment_before_a_cell_does_not_fail_it(nb):
    for _ in range(5):
        nb.run("%%ddp\npid = os.getpid()")
        cell = nb.run("os.kill(nbddp.per_rank('pid')[1], 9); get_ipython().run_cell_magic('ddp', '', 'dist.barrier()')")
        assert "rank 1 was killed by SIGKILL between cells" in cell.notices


def running(nb, module, but):
    found = []
    for process in nb.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if f"nbddp.{module}" in process.cmdline() and process.pid not in but:
                found.append(process.pid)
    return found


def has_ended(pid):
    """A process shows as a zombie once its main thread has ended, but its last thread closes its sockets."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("victim", "word"), [("rank", "rank 1"), ("_rank.fork_server", "fork server"), ("_node.supervisor", "supervisor")]
)
def test_a_process_that_dies_between_cells_is_replaced(nb, victim, word):
    nb.run("%%ddp\nmine = torch.full((100_000,), rank)")
    ranks = nb.on_ranks("os.getpid()")
    pid = ranks[1] if victim == "rank" else running(nb, victim, but=ranks)[0]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: has_ended(pid))
    if victim == "_rank.fork_server":  # a warm cell does not need one, so it does not wait to hear of this
        wait_until(lambda: running(nb, victim, but=ranks))
    cell = nb.run("%%ddp\ndist.barrier(); print(int(mine[-1]))")
    assert word in cell.notices and "[rank 1] 1" in cell.said
    assert victim == "_node.supervisor" or nb.on_ranks("os.getpid()")[0] == ranks[0]


def test_a_rank_that_is_late_to_begin_gets_to_fail_alike(nb):
    nb.run(
        "import os, time\nclass Slow:\n    def __init__(self): self.n = 1\n"
        "    def __setstate__(self, state): time.sleep(0.7 * (os.environ['RANK'] == '0')); vars(self).update(state)\n"
        "slow = Slow()"
    )
    nb.fail("%%ddp\nbefore_the_error = slow.n\nraise ValueError")
    assert nb.value("before_the_error") == 1
