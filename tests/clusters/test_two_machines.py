"""The same kernel tests over each launcher."""

import os
import re
import time

import pytest
from kernel import wait_until

pytestmark = pytest.mark.slow
MIB = 1 << 20
SPIN = "%%ddp\nprint('spinning')\nwhile True:\n    dist.all_reduce(torch.ones(1))\n    time.sleep(0.05)"


def test_one_group_spans_the_machines(nb):
    places = nb.on_ranks("(local_rank, os.environ['GROUP_RANK'], world_size)")
    assert places == [(0, "0", 4), (1, "0", 4), (0, "1", 4), (1, "1", 4)]
    assert sorted(nb.on_ranks("socket.gethostname()")) == ["alpha", "alpha", "beta", "beta"]
    nb.run("model = nn.Linear(1, 1, bias=False)")
    cell = nb.run("%%ddp\nnet = DDP(model)\nnet(torch.full((1, 1), rank + 1.0)).sum().backward()\nprint('hello')")
    assert nb.value("model.weight.grad.item()") == 2.5
    assert all(f"[rank {rank}] hello" in cell.said for rank in range(4)) and not cell.notices


def test_the_debug_log_has_the_other_machines_processes(nb, site, on_beta):
    nb.run("%config DDPMagics.log_file = 'debug.log'")
    nb.run("%%ddp\nimport logging\nlogging.getLogger('nbddp.test').debug('from %d', rank)")
    log = site.work / "debug.log"
    assert re.search(rf" beta rank {on_beta[0]} pid \d+ nbddp.test: from {on_beta[0]}\n", log.read_text())
    wait_until(lambda: all(f" beta {role} pid " in log.read_text() for role in ("supervisor", "fork server")))
    nb.run("%config DDPMagics.log_file = None")


def test_data_crosses_once_for_a_node_and_equal_results_once(nb, site):
    nb.run("data = torch.arange(16 << 20, dtype=torch.int32)")
    before = site.traffic()
    assert nb.on_ranks("int(data.sum())") == [nb.value("int(data.sum())")] * 4
    nb.run("%%ddp\ndoubled = data * 2")
    assert nb.value("torch.equal(doubled, data * 2)")
    there, back = (now - then for now, then in zip(site.traffic(), before, strict=True))
    assert 64 * MIB < there < 80 * MIB and back < 80 * MIB
    nb.run("del data, doubled")


def test_the_debugger_opens_on_the_other_machine(nb, on_beta):
    nb.run("unread = torch.full((1 << 20,), 7)")
    code = f"%%ddp\nif rank == {on_beta[1]}:\n    breakpoint()\nprint('past')\ndist.barrier()"
    cell = nb.run(code, answers=["p socket.gethostname() * 2", "p int(unread.sum())", "c"])
    assert "betabeta" in cell.text and str(7 << 20) in cell.text and cell.said.count("past") >= 4
    failed = nb.fail(f"%%ddp\nwhere = socket.gethostname()\n1 / (rank - {on_beta[0]})\ndist.barrier()")
    assert f"ZeroDivisionError on rank {on_beta[0]}" in failed.text
    assert "BETA" in nb.run("%ddp debug", answers=["p where.upper()", "q"]).text


def test_a_deadlock_a_stop_and_a_crash_are_recovered_from(nb, on_beta):
    assert "Deadlock" in nb.fail(f"%%ddp\nif rank != {on_beta[1]}:\n    dist.barrier()").text
    assert nb.fail(SPIN, interrupt_on="spinning").ename == "KeyboardInterrupt"
    nb.run("%%ddp\nmine = torch.full((1 << 18,), rank)")
    assert "SIGKILL" in nb.fail(f"%%ddp\nif rank == {on_beta[1]}:\n    os.kill(os.getpid(), 9)\ndist.barrier()").text
    assert nb.on_ranks("nbddp.gather(int(mine[-1]))") == [[0, 1, 2, 3]] * 4


def test_a_transfer_shows_its_progress_and_can_be_stopped(nb, site):
    nb.run("heavy = torch.arange(64 << 20, dtype=torch.int32)")
    before = site.traffic()[0]

    def stop_in_the_middle():
        wait_until(lambda: site.traffic()[0] - before > 6 * MIB)
        nb.manager.interrupt_kernel()

    with site.limited_to("20mbit"):  # the whole would take 100 s
        cell = nb.fail("%%ddp\nheavy.sum()", when={"Running": stop_in_the_middle})
        assert cell.ename == "KeyboardInterrupt" and re.search("[Ss]ending.*512 MiB", str(cell.messages))
        nb.run("light = torch.ones(1 << 18)")
        assert nb.on_ranks("int(light.sum())") == [1 << 18] * 4
        assert site.traffic()[0] - before < 128 * MIB
    assert nb.on_ranks("int(heavy[-1])") == [(64 << 20) - 1] * 4
    nb.run("del heavy")


def test_local_modules_are_shipped_and_follow_reloads(nb, site, on_beta):
    (site.work / "parts").mkdir()
    (site.work / "parts" / "__init__.py").write_text("from .shapes import Box\n")
    (site.work / "parts" / "shapes.py").write_text(
        "class Box:\n    def size(self):\n        import units\n        return units.CM\n"
    )
    (site.work / "parts" / "sizes.json").write_text("[3]")
    (site.work / "units.py").write_text("CM = 1\n")
    (site.work / "in_cell.py").write_text("def fail():\n    raise ValueError('of ' + 'mine')\n")
    path = nb.value("sys.path")
    nb.run("import importlib, parts\nbox = parts.Box()")
    assert nb.on_ranks(f"os.path.exists('{site.work}')").count(False) == 2
    assert nb.on_ranks("box.size()") == [1] * 4
    assert nb.on_ranks("open(os.path.dirname(parts.__file__) + '/sizes.json').read()") == ["[3]"] * 4
    assert "raise ValueError('of '" in nb.fail(f"%%ddp --on {on_beta[0]}\nimport in_cell\nin_cell.fail()").text
    nb.run("import units")
    (site.work / "units.py").write_text("CM = 20\n")
    assert nb.on_ranks("box.size()") == [1] * 4
    nb.run("importlib.reload(units)")
    assert nb.on_ranks("box.size()") == [20] * 4
    nb.run("%%ddp\nsys.path.append('/nowhere')")
    assert nb.value("sys.path") == path and nb.value("os.getcwd()") == str(site.work)


def test_what_is_not_shipped_is_explained(nb, site):
    (site.work / "native").mkdir()
    (site.work / "native" / "__init__.py").touch()
    (site.work / "native" / "fast.so").touch()
    (site.work / "table.csv").touch()
    assert re.search("beta has no module `native`.*compiled code", nb.fail("%%ddp\nimport native").notices)
    assert "not on beta" in nb.fail("%%ddp\nopen('table.csv').close()").notices


def test_only_variables_for_training_or_named_ones_cross(nb, on_beta):
    nb.run("os.environ.update(API_TOKEN='hush', TOKENIZERS_PARALLELISM='false', COLOUR='red')")
    nb.run("%config DDPMagics.env = ['COLOUR']")
    nb.run("os.environ['OMP_NUM_THREADS'] = '7'")
    assert not nb.run("%%ddp\npass").notices  # it is the kernel's alone, so the ranks are not restarted for it
    read = "[os.environ.get(name) for name in ('API_TOKEN', 'TOKENIZERS_PARALLELISM', 'COLOUR')]"
    assert nb.on_ranks(read) == [[None, "false", "red"]] * 4
    assert "DDPMagics.env" in nb.fail("%%ddp\nos.environ['API_TOKEN']").notices
    path = nb.value("os.environ['PATH']")
    nb.run("%%ddp\nos.environ['STAGE'] = 'two'\nos.environ['PATH'] += ':/nowhere'")
    assert nb.value("os.environ['STAGE'], os.environ['PATH']") == ("two", path)
    assert nb.on_ranks("os.environ['STAGE'], os.environ['PATH'][-8:]") == [("two", "/nowhere")] * 4


def test_a_kernel_that_holds_the_gil_keeps_its_nodes(running, nb):
    if running.kind == "ray":
        pytest.skip("the channel is the same over either launcher, and this takes long")
    pids = nb.on_ranks("os.getpid()")
    nb.run("import ctypes\nctypes.PyDLL(None).sleep(22)")
    assert nb.on_ranks("os.getpid()") == pids


def test_a_killed_node_is_named_and_can_come_back(nb, site, cluster, on_beta):
    on_alpha = min({0, 2} - set(on_beta))
    nb.run("%%ddp\nown = torch.full((1 << 18,), rank)\ntrained = torch.arange(1 << 18)")
    nb.run("%config DDPMagics.max_return_bytes = 1000")
    nb.run("%%ddp\nlarge = torch.arange(1 << 20) * 3")
    nb.run("%config DDPMagics.max_return_bytes = 1 << 30")
    nb.run(f"%%ddp --on {on_alpha} --no-return\nleft = torch.arange(1 << 20) * 5")
    cell = nb.fail(SPIN, when={"spinning": site.beta.crash}, timeout=30)
    assert cell.ename == "RankError" and "beta" in cell.said.replace(cell.notices, "")
    assert nb.value("int(trained[-1]), [int(t[0]) for t in nbddp.per_rank('own')]") == ((1 << 18) - 1, [0, 1, 2, 3])
    away = nb.fail("%%ddp\npass", interrupt_on="waiting for")
    assert "beta" in away.notices
    cluster.bring_beta_back()
    nb.run("%ddp restart", timeout=200)
    assert nb.on_ranks("int(own[0]), int(large[1]), int(left[1])") == [(rank, 3, 5) for rank in range(4)]


def test_a_cut_link_fails_the_cell_and_ends_the_ranks_beyond_it(nb, site, cluster):
    nb.run("%%ddp\nearlier = rank * 2")
    cut = []
    cell = nb.fail(SPIN, when={"spinning": lambda: cut.append(site.link("down") or time.monotonic())}, timeout=30)
    assert cell.ename == "RankError" and "beta" in cell.said.replace(cell.notices, "")
    wait_until(lambda: not site.beta.of_the_pool(), 60 - (time.monotonic() - cut[0]))
    site.beta.crash()
    site.link("up")
    cluster.bring_beta_back()
    nb.run("%ddp restart", timeout=200)
    assert nb.on_ranks("nbddp.gather(earlier)") == [[0, 2, 4, 6]] * 4


def test_a_stop_does_not_wait_for_a_node_that_is_cut_off(nb, site, on_beta):
    on_alpha = min({0, 2} - set(on_beta))
    pids = nb.on_ranks("os.getpid()")
    nb.run(f"%%ddp --on {on_alpha} --no-return\nonly_there = torch.arange(1 << 20) * 7")
    try:
        cell = nb.fail(SPIN, when={"spinning": lambda: site.link("down") or nb.manager.interrupt_kernel()})
    finally:
        site.link("up")
    assert cell.ename == "KeyboardInterrupt" and "node beta was lost" in cell.notices
    assert [rank for rank, pid in enumerate(nb.on_ranks("os.getpid()")) if pid != pids[rank]] == on_beta
    assert nb.value("int(only_there[1])") == 7


def test_a_lost_supervisor_is_replaced_alone(nb, site, on_beta):
    pids = nb.on_ranks("os.getpid()")
    site.beta.processes("nbddp._node.agent")[0].kill()
    wait_until(lambda: "to be replaced" in nb.run("%ddp").text)
    assert [rank for rank, pid in enumerate(nb.on_ranks("os.getpid()")) if pid != pids[rank]] == on_beta


def test_long_runs(nb, on_beta, tmp_path):
    nb.run("count = torch.zeros(1_000_000)")
    nb.run(f"""
        %%ddp --background
        batches = nbddp.prepare(torch.utils.data.DataLoader(range(8), 4))
        run = nbddp.checkpoint({str(tmp_path)!r}, {{"count": count, "batches": batches}})
        for _ in run.epochs(1):
            for _ in batches: count += 1
        while True: time.sleep(0.01)
    """)
    nb.run(f"while nbddp.peek('count', rank={on_beta[0]}).min() < 2: time.sleep(0.05)")
    nb.attempt("%ddp cancel")
    nb.run("%ddp undo")
    assert nb.on_ranks("count.max().item()") == [0] * 4
    nb.run(
        f"%%ddp\nnbddp.checkpoint({str(tmp_path)!r}, dict(count=count, batches=nbddp.prepare(torch.utils.data.DataLoader(range(8), 4))))"
    )
    assert nb.on_ranks("count.min().item()") == [2] * 4
    assert nb.value("nbddp.map(lambda k: k * count[0].item() * nbddp.world_size(), range(6))") == [0, 2, 4, 6, 8, 10]


def test_stop_leaves_nothing_behind(running, nb, site):
    nb.run("%%ddp --no-return\nlast = torch.arange(1 << 20) + rank")
    nb.run("%ddp stop")
    assert nb.value("[int(t[0]) for t in nbddp.per_rank('last')]") == [0, 1, 2, 3]
    wait_until(lambda: not site.alpha.of_the_pool() and not site.beta.of_the_pool(), 5)
    assert not [name for name in os.listdir(site.own) if name.startswith("nbddp-")]
    if running.kind == "ray":
        wait_until(lambda: nb.value("{g['state'] for g in ray.util.placement_group_table().values()}") == {"REMOVED"})


def test_a_chosen_interface_reaches_both_backends(running, cluster):
    running.nb.run(f"%ddp start {cluster.options} -n 1 --interface wire", timeout=200)
    chosen = running.nb.on_ranks("[os.environ[f'{name}_SOCKET_IFNAME'] for name in ('GLOO', 'NCCL')]")
    assert chosen == [["wire", "=wire"]] * 2


def test_a_refused_request_leaves_the_running_pool_alone(running, site, cluster):
    nb = running.nb
    nb.run("%ddp stop\n%ddp start -n 1")
    pid = nb.on_ranks("os.getpid()")
    assert re.search("alpha|beta", nb.fail(f"%ddp start {cluster.options} --interface ib7").text)
    assert re.search("(alpha|beta).* cannot be reached", nb.fail(f"%ddp start {cluster.options} --interface lo").text)
    if running.kind == "ray":
        cell = nb.fail("%ddp start --ray --nodes 3 --devices 0,1", interrupt_on="waiting for Ray")
        assert cell.ename == "KeyboardInterrupt" and re.search(
            "3 separate nodes with 2 CPU and 2 GPU.*beta", cell.notices
        )
        wait_until(lambda: nb.value("{g['state'] for g in ray.util.placement_group_table().values()}") == {"REMOVED"})
    else:
        assert "no GPU can be seen on alpha" in nb.fail(f"%ddp start {cluster.options} --devices 0,1").text
        assert "9 nodes" in nb.fail(f"%ddp start {cluster.options} --nodes 9").text
        nb.run("_last = client[client.ids[-1]]\n_last.execute('import sys; sys.modules[\"nbddp\"] = None', block=True)")
        assert re.search("beta.* does not have nbddp", nb.fail("%ddp start --ipyparallel _last").text)
        nb.run("_last.execute('del sys.modules[\"nbddp\"]', block=True)")
    assert nb.on_ranks("os.getpid()") == pid
    wait_until(lambda: not site.beta.of_the_pool(), 10)


def test_nodes_end_their_ranks_when_the_kernel_dies(nb, site):
    assert site.beta.of_the_pool()
    os.kill(nb.pid, 9)
    wait_until(lambda: not site.alpha.of_the_pool() and not site.beta.of_the_pool(), 60)
