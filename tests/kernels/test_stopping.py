"""A stop goes by progress, and ranks that are ended on purpose end as Python would."""

import gzip
import signal

import psutil
import pytest

#: A long call into C: no Python handler runs until it is over.
NATIVE = """
import ctypes, hashlib, signal
def compute(rounds):
    began = time.thread_time(); hashlib.pbkdf2_hmac("sha256", b"", b"", int(rounds)); return time.thread_time() - began
def native(seconds, working, library=ctypes.CDLL):
    rounds = 3e5 / compute(3e5) * seconds
    signal.pthread_sigmask(signal.SIG_BLOCK, [] if working else signal.valid_signals())
    print("in the " + "call", flush=True)
    compute(rounds) if working else library(None).sleep(seconds)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
done = []
"""
LOOP = "%%ddp\nnet = DDP(nn.Linear(1, 1))\nwhile True:\n    net(torch.ones(1) * rank).backward(); done.append(1); time.sleep(0.1)\n    if len(done) == 3: print('under ' + 'way')"


@pytest.mark.parametrize(("seconds", "working"), [(5, False), pytest.param(16, True, marks=pytest.mark.slow)])
def test_a_long_call_is_waited_for(nb, seconds, working):
    nb.run(NATIVE)
    code = f"%%ddp\ndone.append(1)\nif rank == 0: native({seconds}, {working})\ndist.barrier()"
    cell = nb.fail(code, interrupt_on="in the call")
    assert nb.value("done") == [1] and "killed" not in cell.said
    assert ("the cell waits for rank 0" in cell.notices) == working


def test_a_failure_waits_for_a_rank_in_a_long_call(nb):
    nb.run(NATIVE)
    assert "planned" in nb.fail("%%ddp\ndone.append(1)\nassert rank == 0, 'planned'\nnative(6, True)").said
    assert nb.value("done") == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stuck", "kept"),
    [
        ("native(600, False)", [1]),
        ("try: print('in the ' + 'call'); time.sleep(600)\nfinally: time.sleep(600)", [1]),
        ("native(600, False, ctypes.PyDLL)", []),
    ],
    ids=["in a call", "in its clean-up", "in a call that holds the GIL"],
)
def test_a_rank_with_no_progress_is_ended_without_a_second_press(nb, stuck, kept):
    nb.run(NATIVE)
    cell = nb.fail(f"%%ddp\ndone.append(1); dist.barrier()\n{stuck}", interrupt_on="[rank 1] in the call")
    assert nb.on_ranks("done") == [kept] * 2 and ("had to be killed" in cell.said) == (not kept)


def test_a_handler_may_take_its_time(nb):
    code = """%%ddp
try: dist.barrier(); print("under " + "way"); time.sleep(600)
except KeyboardInterrupt:
    status = subprocess.call([sys.executable, "-c", "import time\\nend = time.time() + 4\\nwhile time.time() < end: pass"])
    saved = nbddp.gather(status)"""
    nb.run("import subprocess, sys")
    nb.fail(code, interrupt_on="[rank 1] under way")
    assert nb.value("saved") == [0, 0]


def test_code_that_swallows_every_stop_is_ended_with_its_state(nb):
    nb.run("done = []")
    pids = nb.on_ranks("os.getpid()")
    code = """%%ddp
done.append(rank); dist.barrier(); print("under " + "way")
with torch.no_grad():
    while rank == 0:
        try: time.sleep(600)
        except: pass"""
    assert "would not stop" in nb.fail(code, interrupt_on="[rank 0] under way").said
    assert nb.on_ranks("done, torch.is_grad_enabled()") == [([0], True), ([1], True)]
    assert [old == new for old, new in zip(pids, nb.on_ranks("os.getpid()"), strict=True)] == [False, True]


def test_a_stop_never_lands_in_an_optimizers_update(nb):
    nb.run("""
        class Slow(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]: p += 1; print("upda" + "ting"); time.sleep(1.5)
        weights = [nn.Parameter(torch.zeros(())) for _ in range(2)]
    """)
    nb.fail("%%ddp\nSlow(weights, {}).step(); time.sleep(600)", interrupt_on="updating")
    assert nb.value("[w.item() for w in weights]") == [1, 1]


def test_the_ranks_do_not_pause_in_a_collective_of_an_optimizers_own(nb):
    nb.run("""
        class Sharing(torch.optim.Optimizer):
            def step(self):
                for p in self.param_groups[0]["params"]: p.data += 1; time.sleep(0.05); dist.barrier()
        weights = [nn.Parameter(torch.zeros(())) for _ in range(10)]
    """)
    nb.fail(
        "%%ddp\nopt = Sharing(weights, {}); print('upda' + 'ting'); opt.step(); dist.barrier(); time.sleep(600)",
        interrupt_on="[rank 1] updating",
    )
    assert nb.value("{w.item() for w in weights}") in ({0}, {1})


@pytest.mark.jupyter
def test_the_first_press_is_answered_and_the_second_ends_a_call_that_never_would(nb):
    nb.run("n = 0")
    press = nb.manager.interrupt_kernel
    code = "%%ddp --quiet\nn += 1; print('under ' + 'way'); sum(range(10**15))"
    cell = nb.fail(code, when={"[rank 1] under way": press, "the cell waits for": press})
    assert 0 <= cell.text.find("Pressing stop again") < cell.text.find("nbddp:")
    assert "had to be killed" in cell.said and nb.on_ranks("n") == [0, 0]


@pytest.mark.jupyter
def test_a_double_click_is_one_press(nb):
    nb.run("done = []")
    press = nb.manager.interrupt_kernel
    cell = nb.fail(LOOP.replace("0.1)", "0.4)"), when={"[rank 0] under way": press, "Stopping": press})
    assert "killed" not in cell.said and nb.value("len(done)") >= 3


@pytest.mark.jupyter
def test_sigint_to_every_descendant_is_an_ordinary_stop(nb):
    nb.run("%%ddp\ndone = []; loader = DataLoader(range(4), num_workers=1, persistent_workers=True); list(loader);")
    family = [*nb.processes(), psutil.Process(nb.pid)]
    cell = nb.fail(LOOP, when={"[rank 0] under way": lambda: [p.send_signal(signal.SIGINT) for p in family]})
    assert (cell.ename, cell.notices) == ("KeyboardInterrupt", "")
    first, second = nb.on_ranks("len(done), len(list(loader))")
    assert first == second and first[0] >= 3 and all(process.is_running() for process in family)


def test_a_sigint_of_a_ranks_own_is_raised_there(nb):
    nb.run("%%ddp\ntry: os.kill(os.getpid(), 2); time.sleep(600)\nexcept KeyboardInterrupt: caught = True")
    assert nb.value("caught")


@pytest.mark.parametrize("how", ["%ddp restart", "%ddp stop", "%%ddp -n 1\npass"])
def test_ranks_that_are_ended_on_purpose_flush_and_run_atexit(nb, how):
    nb.run("""
        %%ddp
        import atexit, gzip, pathlib
        log, packed = open(f"log{rank}", "w"), gzip.open(f"packed{rank}", "wt"); log.write("kept"); packed.write("kept")
        atexit.register(pathlib.Path(f"exit{rank}").write_text, "ran");
    """)
    assert nb.run(how).notices == ""
    assert [(nb.cwd / name).read_text() for name in ("log1", "exit1")] == ["kept", "ran"]
    assert gzip.decompress((nb.cwd / "packed1").read_bytes()) == b"kept"


def test_an_atexit_that_hangs_has_a_deadline(nb):
    nb.run("%%ddp\nimport atexit; log = open(f'log{rank}', 'w'); log.write('kept'); atexit.register(time.sleep, 600);")
    assert "was killed" in nb.run("%ddp restart").notices
    assert (nb.cwd / "log0").read_text() == "kept"


def test_a_default_socket_timeout_survives_an_abort(nb):
    pids = nb.on_ranks("__import__('socket').setdefaulttimeout(0.01) or os.getpid()")
    assert "Deadlock" in nb.fail("%%ddp\nif rank: dist.barrier()").said
    assert nb.on_ranks("time.sleep(0.1) or dist.barrier() or os.getpid()") == pids


@pytest.mark.jupyter
def test_launches_from_two_threads_take_turns(nb):
    nb.run("""
        from concurrent.futures import ThreadPoolExecutor
        def job(n): return nbddp.launch(lambda: time.sleep(0.3) or 10 * n + nbddp.rank())
        with ThreadPoolExecutor(3) as threads: results = list(threads.map(job, range(3)))
    """)
    assert nb.value("results") == [[0, 1], [10, 11], [20, 21]]
