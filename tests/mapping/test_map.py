"""`nbddp.map` in a real kernel. Calls wait for each other through files, so no test depends on timing."""

import re

import pytest

WAITS = """
    def touch(name): open(name, "w").close()
    def wait_for(name):
        while not os.path.exists(name): time.sleep(0.01)
"""


def test_a_free_rank_takes_the_next_item_and_results_come_in_order(nb):
    nb.run(WAITS)
    cell = nb.run("""
        def job(k):
            if k == 0: wait_for("5")
            touch(str(k)); print("job", k, end="")
            return k, os.getpid()
        results = nbddp.map(job, iter(range(6)))
    """)
    places, pids = zip(*nb.value("results"), strict=True)
    assert places == tuple(range(6)) and [pids[0], *set(pids[1:])] == nb.on_ranks("os.getpid()")
    assert re.findall(r"\[rank 1\] job (\d)\n", cell.said) == list("12345") and not cell.notices
    assert nb.value("nbddp.map(print, [])") == []


def test_every_call_starts_from_the_notebooks_values_and_the_ranks_keep_their_own(nb):
    nb.run("""
        model = nn.Sequential(nn.Linear(400, 400), nn.BatchNorm1d(400)); opt = torch.optim.Adam(model.parameters())
        class Counter: made = 0
        table, count, doomed = np.zeros(4), 0, 1
    """)
    nb.run("%%ddp\nmine = [rank]; net = DDP(model); numbers = iter(k for k in range(rank, 9)); next(numbers);")
    nb.run("""
        def state():
            return (list(mine), type(net).__name__, model[0].weight.max().item(), model.training, len(opt.state), count,
                    Counter.made, table.tolist(), doomed, os.environ.get("LEFT"), str(torch.get_default_dtype()),
                    os.getcwd(), model[0].weight.grad, opt.param_groups[0]["params"][0] is model[0].weight)
        def spoil(item):
            global count, doomed
            before = state()
            model(torch.randn(4, 400)).square().sum().backward(); opt.step(); model.eval().half()
            mine.append(item); count += 1; Counter.made += 1; table[0] = 1; item.append(1); del doomed
            os.environ["LEFT"] = "over"; torch.set_default_dtype(torch.float64); os.chdir("/")
            return before, item
        shared = []; before = state()
        results = nbddp.map(spoil, [shared] * 3 + [[] for _ in range(3)])
    """)
    assert nb.value("results") == [(nb.value("before"), [1])] * 6
    assert nb.value("(state() == before, shared)") == (True, [])
    own = nb.on_ranks("(mine, type(net).__name__, next(numbers), state()[2:] == before[2:])")
    assert own == [([rank], "DistributedDataParallel", rank + 1, True) for rank in (0, 1)]
    nb.run("%%ddp\nnet(torch.full((2, 400), rank + 1.0).cumsum(0)).square().sum().backward()")
    assert len(set(nb.on_ranks("model[1].weight.grad.sum().item()"))) == 1


def test_a_call_is_a_world_of_one_and_the_pool_is_whole_afterwards(nb):
    nb.run("%%ddp\npair = dist.new_group([0, 1])")
    cell = nb.run("""
        def job(k):
            one = torch.ones(1); dist.all_reduce(one); dist.barrier(dist.new_group([0]))
            net, batches = nbddp.prepare(nn.Linear(1, 1), DataLoader(torch.arange(6.0)[:, None], 2))
            for x in batches: net(x).sum().backward()
            DDP(nn.Linear(1, 1))(one).backward(); nbddp.save({"k": k}, f"{k}.pt")
            return (rank, local_rank, world_size, nbddp.rank(), nbddp.world_size(), dist.get_rank(),
                    dist.get_world_size(), os.environ["RANK"], one.item(), len(batches), nbddp.mean(k),
                    torch.load(f"{k}.pt")["k"])
        results = nbddp.map(job, range(4))
    """)
    assert nb.value("results") == [(0, 0, 1, 0, 1, 0, 1, "0", 1, 3, k, k) for k in range(4)] and not cell.notices
    nb.run("%%ddp\none = torch.ones(1); dist.all_reduce(one, group=pair)")
    assert nb.on_ranks("(one.item(), rank, nbddp.rank(), os.environ['LOCAL_RANK'])") == [(2, 0, 0, "0"), (2, 1, 1, "1")]


def test_a_module_that_reads_its_rank_as_it_is_imported_is_right_in_both_worlds(nb):
    (nb.cwd / "ranked.py").write_text("import os\nRANK = int(os.environ.get('RANK', 0))\nSEEN = []\n")
    nb.run("import ranked\ndef job(k): ranked.SEEN.append(k); return ranked.RANK, list(ranked.SEEN)")
    for _ in range(2):
        assert nb.value("nbddp.map(job, range(4))") == [(0, [k]) for k in range(4)]
        assert nb.on_ranks("(ranked.RANK, ranked.SEEN)") == [(0, []), (1, [])]


def test_a_calls_seed_depends_on_the_notebooks_and_on_its_place_alone(nb):
    nb.run("""
        import random
        def seed(n): random.seed(n); np.random.seed(n); torch.manual_seed(n)
        def draw(_=None): return random.random(), float(np.random.rand()), torch.rand(1).item()
    """)
    nb.run("%%ddp\nseed(rank + 5)")
    nb.run("nbddp.map(draw, range(4))")
    after_a_map = nb.on_ranks("draw()")
    assert after_a_map == nb.on_ranks("(seed(rank + 5), draw())[1]")
    nb.run("seed(1); two = nbddp.map(draw, range(4)); seed(2); other = nbddp.map(draw, range(4))")
    nb.run("seed(1); one = nbddp.map(draw, 'abcde', nprocs=1)")
    two, other, one = nb.value("two, other, one")
    assert two == one[:4] and len({number for drawn in two + other for number in drawn}) == 24


def test_results_are_copies_of_the_notebooks_own_classes(nb):
    nb.run("""
        class Net(nn.Module):
            def __init__(self): super().__init__(); self.layer = nn.Linear(600, 600)
        model = Net(); torch.save(Net(), "net.pt"); data = torch.arange(400_000.0)
        def job(part):
            model.layer.weight.data.fill_(part[0])
            return DDP(model), part * 2, lambda: len(data)
        results = nbddp.map(job, data.split(100_000))
    """)
    assert nb.value("[(type(m) is Net, m.layer.weight[0, 0].item(), f()) for m, _, f in results]") == [
        (True, k * 100_000, 400_000) for k in range(4)
    ]
    assert nb.value("torch.equal(torch.cat([r[1] for r in results]), data * 2) and model.layer.weight.max().item() < 1")
    assert nb.value("nbddp.map(lambda p: type(torch.load(p, weights_only=False)), ['net.pt'] * 3) == [Net] * 3")
    cell = nb.run("results = nbddp.map(lambda k: {'score': k, 'log': (n for n in [k])}, range(2))")
    assert "`result['log']` (generator) cannot be pickled" in cell.notices
    assert nb.value("[r['score'] for r in results]") == [0, 1]


def test_values_that_were_left_on_the_ranks_reach_the_calls_and_outlive_a_crash(nb):
    nb.run("%%ddp --no-return\nused = torch.arange(1e5) + rank; unused = torch.ones(100_000) * rank")
    nb.fail("nbddp.map(lambda k: used[1].item() if k > 1 else os._exit(1), range(3))")
    assert nb.value("nbddp.map.results") == [None, None, 1]
    assert nb.on_ranks("unused[0].item()") == [0, 1]


def test_a_crash_costs_only_its_item_and_its_rank_comes_back(nb):
    nb.run(WAITS)
    cell = nb.fail("""
        import ctypes, sys
        def job(k):
            if k == 0: wait_for("last")  # so the other rank must do all the rest
            if k == 1: ctypes.string_at(0)
            if k == 2: os._exit(3)
            if k == 3: sys.exit(4)
            if k in (4, 5): raise ValueError(f"bad {k}")
            print("alive", k); touch("last")
            return k
        nbddp.map(job, range(7))
    """)
    assert nb.value("sys.last_value.results, nbddp.map.results") == ([0, None, None, None, None, None, 6],) * 2
    assert nb.value("sys.last_value.rank, sys.last_value.type_name") == (1, "SIGSEGV")
    for text in ("ctypes.string_at(0)", "item 2 failed on rank 1: the process exited with code 3", "SystemExit: 4"):
        assert text in cell.said
    assert "items 4-5 failed with ValueError: bad 4" in cell.said and "2 of 7 calls finished" in cell.said
    assert "[rank 1] alive 6" in cell.said and "item 1 failed" in cell.notices and "_rank/" not in cell.said
    assert nb.on_ranks("nbddp.mean(rank)") == [0.5, 0.5]


@pytest.mark.parametrize("blocked", ["wait_for('never')", "swallow()"])
def test_the_stop_button_keeps_the_finished_results(nb, blocked):
    nb.run(WAITS)
    nb.run("%%ddp\nmine = rank")
    source = f"""
        def swallow():
            try: wait_for("never")
            except KeyboardInterrupt: pass
        def job(k):
            if k in (2, 3):
                touch(str(k)); wait_for("2"); wait_for("3"); print("both", "busy"); {blocked}
            return torch.full((100_000,), k)
        scores = nbddp.map(job, range(6))
    """
    cell = nb.fail(source, interrupt_on="both busy")
    assert cell.ename == "KeyboardInterrupt" and "2 of 6 calls finished" in cell.said and "map.results" in cell.said
    assert nb.value("[r if r is None else r[-1].item() for r in nbddp.map.results]") == [0, 1, None, None, None, None]
    assert nb.on_ranks("(mine, nbddp.mean(rank))") == [(0, 0.5), (1, 0.5)]


def test_the_dashboard_has_the_items_and_a_curve_for_each(nb):
    nb.run(WAITS)
    source = """
        def job(rate):
            for step in range(5): nbddp.log(loss=rate * step)
            if rate > 1: wait_for("seen")
        nbddp.map(job, [1, 2, 3]);
    """
    request = nb.client.execute(re.sub(r"(?m)^ {8}", "", source))
    wanted, sent = ["1 of 3 items done", "item 1: 2", "item 2: 3", "nbddp-curve"], ""
    while not all(text in sent for text in wanted):
        sent += str(nb.client.get_iopub_msg(timeout=60)["content"].get("data", ""))
    (nb.cwd / "seen").touch()
    while (message := nb.client.get_iopub_msg(timeout=60))["content"].get("execution_state") != "idle":
        if message["msg_type"] == "update_display_data" and message["parent_header"]["msg_id"] == request:
            final = message["content"]["data"]
    assert "3 of 3 items done" in final["text/plain"] and final["text/html"].count("nbddp-curve") == 3
    assert nb.value("nbddp.history()") == {f"loss[{k}]": [(k + 1) * step for step in range(5)] for k in range(3)}


def test_a_breakpoint_opens_in_a_call(nb):
    source = "def job(k):\n    if k == 1: breakpoint()\n    return k\nresults = nbddp.map(job, range(3))"
    assert "1001" in nb.run(source, answers=["p k + 1000", "c"]).text and nb.value("results") == [0, 1, 2]


def test_mistakes_are_named(nb):
    assert "not a list" in nb.fail("nbddp.map([1], abs)").said
    assert "not as int" in nb.fail("nbddp.map(abs, 5)").said
    assert "`items[1]` (generator) cannot be pickled" in nb.fail("nbddp.map(abs, [1, (k for k in [])])").said
    assert "plain cell" in nb.fail("%%ddp\nnbddp.map(abs, [1])").said
    assert "plain cell" in nb.fail("nbddp.map(lambda k: nbddp.map(abs, [k]), [1])").said
    assert (
        "3 calls of the map each wrote 'best.pt'"
        in nb.run("nbddp.map(lambda k: torch.save(k, 'best.pt'), 'abc')").notices
    )
