"""Each rank's own values: what keeps them, what replaces them, and what is said about them."""

import os
import signal

import psutil
import pytest
from kernel import wait_until


def kill_ranks(nb, pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))


@pytest.mark.parametrize(
    ("made", "assignment", "read", "expected"),
    [
        ("mine = rank", "mine = 0", "mine", [0, 0]),
        ("mine = [rank]", "box = {'a': mine}; del mine", "box['a']", [[0], [1]]),
        (
            "class M:\n    def reset(self): self.n = 0\nm = M(); m.n = m.own = rank",
            "m.reset()",
            "m.n, m.own",
            [(0, 0), (0, 1)],
        ),
        ("def reset():\n    global n\n    n = 0\nn = rank", "reset()", "n", [0, 0]),
        ("mine = DistributedSampler(range(2))", "mine.set_epoch(3)", "mine.rank, mine.epoch", [(0, 3), (1, 3)]),
        ("mine = rank", "if False: mine = 0", "mine", [0, 1]),
        ("mine = rank", "for mine in [0]: pass", "mine", [0, 0]),
        ("mine = {'n': rank}", "mine['n'] = 0", "mine['n']", [0, 0]),
        ("mine = [rank] * rank", "mine.clear()", "mine", [[], []]),
        ("mine = torch.full((1,), rank)", "mine.zero_()", "mine.item()", [0, 0]),
        ("mine = torch.ones(1 + 5 * rank)", "mine += 1", "mine.tolist()", [[2], [2]]),
        (
            "mine = {'own': [rank], 'common': []}",
            "mine['common'].append(1)",
            "list(mine.values())",
            [[[0], [1]], [[1], [1]]],
        ),
        ("mine = [[n] for n in range(rank, 3000)]", "first = mine[0]", "len(mine)", [3000, 2999]),
    ],
)
def test_a_ranks_value_lasts_until_the_notebook_assigns_or_changes_it(nb, made, assignment, read, expected):
    nb.run(f"%%ddp\n{made}")
    nb.run(assignment)
    assert nb.on_ranks(read) == expected


def test_a_name_that_only_some_ranks_bind(nb):
    nb.run("best = 1")
    nb.run("%%ddp\nif rank == 0: best = 2; only_first = 3\nelse: only_second = 4")
    assert nb.value("best, only_first, 'only_second' in globals()") == (2, 3, False)
    assert nb.on_ranks("best, (only_second if rank else only_first)") == [(2, 3), (1, 4)]


def test_an_alias_on_one_rank_does_not_part_the_ranks_objects(nb):
    nb.run("%%ddp\nmodel = nn.Linear(1, 1)\nbest = model.state_dict() if rank == 0 else None")
    nb.run("model.weight.data.fill_(7)")
    assert nb.on_ranks("model.weight.item()") == [7, 7]


def test_the_first_plain_use_of_a_value_that_differs_gets_one_notice(nb):
    nb.run("model = nn.BatchNorm1d(1)\ndef accuracy(): return correct / 2")
    nb.run("%%ddp\ncorrect, same = rank + 1, 5; model(torch.tensor([[0.0], [rank + 1.0]]))")
    assert nb.run("same, model.running_mean, nbddp.per_rank('same')").notices == ""
    notice = nb.run("accuracy()").notices
    assert "`correct`" in notice and "per_rank" in notice and "gather" in notice
    assert nb.run("correct").notices == ""


def test_per_rank_lists_values_of_the_notebooks_own_classes(nb):
    nb.run("class Score:\n    def __init__(self, n): self.t = torch.full((100_000,), n)")
    nb.run("%%ddp\nscore = Score(rank)")
    assert nb.value("[(type(s) is Score, s.t[-1].item()) for s in nbddp.per_rank('score')]") == [(True, 0), (True, 1)]
    assert "no variable `nothing`" in nb.fail("nbddp.per_rank('nothing')").text


@pytest.mark.parametrize("how", ["restart", "stop", "kill"])
def test_values_and_wrappers_outlive_the_pool(nb, how):
    nb.run("nets = {'g': nn.Linear(1, 1, bias=False)}")
    nb.run("%%ddp\nmine = torch.full((100_000,), rank); nets['g'] = DDP(nets['g'], find_unused_parameters=True)")
    nb.run("nets['note'] = 1")
    pids = nb.on_ranks("os.getpid()")
    kill_ranks(nb, pids) if how == "kill" else nb.run(f"%ddp {how}")
    nb.run("%%ddp\nnets['g'](torch.full((1, 1), rank + 1.0)).sum().backward()")
    assert nb.on_ranks("mine[-1].item(), nets['g'].module.weight.grad.item(), nets['g'].find_unused_parameters") == [
        (0, 1.5, True),
        (1, 1.5, True),
    ]
    assert not set(pids) & set(nb.on_ranks("os.getpid()"))


@pytest.mark.parametrize("wrap", ["DDP(model)", "torch.compile(DDP(model), backend='eager')"])
def test_wrapping_again_does_not_nest(nb, wrap):
    nb.run("model = nn.Linear(1, 1, bias=False)")
    for _ in range(3):
        nb.run(f"%%ddp\nmodel = {wrap}; model.zero_grad(); model(torch.full((1,), rank + 1.0)).backward()")
        assert (
            nb.on_ranks("list(model.module.state_dict()), model.module.weight.grad.item()") == [(["weight"], 1.5)] * 2
        )


def test_a_copy_of_a_wrapper_comes_back_and_outlives_the_pool(nb):
    nb.run("import copy; model = nn.Linear(1, 1, bias=False)")
    nb.run("""
        %%ddp
        net = DDP(model, find_unused_parameters=True)
        best, average = copy.deepcopy(net), torch.optim.swa_utils.AveragedModel(net)
        best.module.weight.data.fill_(3); average.update_parameters(best)
    """)
    assert nb.value("best.weight.item(), average(torch.ones(1)).item(), best is model") == (3, 3, False)
    nb.run("%ddp restart")
    nb.run("%%ddp\nbest(torch.full((1,), rank + 1.0)).backward()")
    assert nb.on_ranks("best.module.weight.grad.item(), best.find_unused_parameters") == [(1.5, True)] * 2


def test_a_hook_on_a_wrapper_outlives_the_pool(nb):
    nb.run("%%ddp\nnet = DDP(nn.Linear(1, 1)); handle = net.register_forward_hook(lambda *_: torch.tensor(7))")
    nb.run("%ddp restart")
    assert nb.on_ranks("net(torch.ones(1)).item()") == [7, 7]
    nb.run("%%ddp\nhandle.remove()")
    assert nb.on_ranks("net(torch.ones(1)).item() == 7") == [False, False]


def test_a_wrapper_follows_a_layer_that_the_notebook_replaces(nb):
    nb.run("model = nn.Sequential(nn.Linear(1, 1))")
    step = "net(torch.full((1, 1), rank + 1.0)).sum().backward()"
    nb.run(f"%%ddp\nnet = DDP(model); {step}; {step}")
    nb.run("model[0] = nn.Linear(1, 1)")
    nb.run(f"%%ddp\n{step}")
    assert nb.on_ranks("model[0].weight.grad.item()") == [1.5, 1.5]


def test_another_number_of_ranks_refuses_what_differed_and_keeps_the_model(nb):
    nb.run("model, data = nn.BatchNorm1d(1), list(range(12))")
    nb.run("""
        %%ddp
        net, part, loader = DDP(model), data[rank::world_size], DataLoader(data, sampler=DistributedSampler(data))
        net(torch.tensor([[0.0], [rank + 1.0]])).sum().backward()
    """)
    for name in ("part", "loader"):
        assert f"`{name}` was made for each of 2 ranks" in nb.fail(f"%%ddp -n 3\nlist({name})").text
    assert nb.on_ranks("type(net).__name__") == ["DistributedDataParallel"] * 3
    nb.run("%%ddp\npart = data[rank::world_size]")
    assert nb.on_ranks("len(part)") == [4, 4, 4]
    nb.run("%ddp start -n 2")
    assert nb.on_ranks("loader.sampler.rank") == [0, 1]


def test_on_runs_some_ranks_and_the_others_take_the_result(nb):
    nb.run("%%ddp\nmine = [rank]; count = rank")
    cell = nb.run("%%ddp --on 1\nprint('here'); copy = list(mine); count = 1")
    assert "[rank 1] here" in cell.said and "[rank 0]" not in cell.said
    assert nb.value("copy, count") == ([1], 1)
    assert nb.on_ranks("copy, mine, count") == [([1], [0], 1), ([1], [1], 1)]
    nb.run("%%ddp --on 0\ncount = 7")
    nb.run("%%ddp\ncount = 1")
    assert nb.on_ranks("count") == [1, 1]


def test_what_cannot_be_pickled_stays_usable_on_the_ranks(nb):
    nb.run("seen, step = [], 1")
    nb.run("""
        %%ddp
        def numbers():
            while True:
                seen.append(step); yield len(seen)
        stream, both = numbers(), {"n": 5, "file": open(os.devnull)}
    """)
    assert nb.value("both['n']") == 5
    for use in ("next(stream)", "both['file'].read()"):
        assert "cannot be pickled" in nb.fail(use).text
    nb.run("step = 2; both['n'] = 6")
    assert nb.on_ranks("next(stream), both['file'].read(), both['n']") == [(1, "", 6)] * 2
    assert nb.value("seen") == [2]
    nb.run("%ddp restart")
    text = nb.fail("%%ddp\nnext(stream)").text
    assert "`stream`" in text and "restarted" in text


def test_a_result_that_the_notebook_cannot_rebuild_costs_no_other(nb):
    nb.run("class Odd(Exception):\n    def __reduce__(self): return int, ('one',)")
    nb.run("%%ddp\nodd, fine = Odd(1), 3")
    assert nb.value("fine") == 3
    assert "`odd`" in nb.fail("odd.args").text
    assert nb.on_ranks("odd.args") == [(1,), (1,)]


def test_an_input_that_the_ranks_cannot_rebuild_changes_nothing(nb):
    nb.run("""
        class Picky:
            def __setstate__(self, state): raise ValueError("no")
        items, t = [1], torch.zeros(1)
    """)
    nb.run("%%ddp\nlen(items), t")
    nb.run("items.append(2); t += 1; picky = Picky(); picky.a = 1")
    assert "`picky` could not be rebuilt" in nb.fail("%%ddp\nitems.append(3); t.add_(1); picky").text
    assert nb.on_ranks("items, t.item()") == [([1, 2], 1)] * 2


@pytest.mark.parametrize("how", ["%%ddp --no-return", "%config DDPMagics.max_return_bytes = 100_000"])
def test_results_left_on_the_ranks_are_never_read_stale(nb, how):
    nb.run("model = nn.Linear(300, 300); alias = model.weight.detach().numpy()\ndef peek(): return made[0].item()")
    nb.run(how if "config" in how else "pass")
    first = how if "ddp" in how else "%%ddp"
    nb.run(f"{first}\nmodel.weight.data.fill_(1); made = torch.full((200_000,), 2 + rank)")
    assert "Left on the ranks: made, model" in nb.run("%ddp").text
    assert nb.on_ranks("model.weight[0, 0].item(), made[0].item()") == [(1, 2), (1, 3)]
    assert nb.value("float(alias[0, 0])") == 1
    assert "Left on the ranks: made\n" in nb.run("%ddp").text
    assert nb.value("peek()") == 2
    nb.run(f"{first}\nmade += 10")
    nb.run("%ddp restart")
    assert nb.on_ranks("made[0].item()") == [12, 13]


@pytest.mark.parametrize("odd", ["nn.LazyLinear(1)", "type('Proxy', (), {'__class__': property(lambda _: 1 / 0)})()"])
def test_an_object_that_cannot_be_looked_into_does_not_end_the_watch_over_plain_cells(nb, odd):
    nb.run(f"odd, t = [{odd}], torch.zeros(200_000)")
    for count in (1, 2):
        nb.run("%%ddp --no-return\nt += 1")
        assert nb.value("len(odd), t[0].item()") == (1, count)


def test_a_crash_takes_only_no_return_results_and_names_them(nb):
    nb.run("%config DDPMagics.max_return_bytes = 100_000\nold = torch.zeros(200_000)")
    nb.run("%%ddp\nlarge = torch.full((200_000,), rank)")
    nb.run("%%ddp --no-return\nleft = torch.rand(200_000); old += 1")
    kill_ranks(nb, nb.on_ranks("os.getpid()"))
    text = nb.fail("left.sum()").text
    assert "`left`" in text and "`old`" in text and "lost" in text
    assert "lost" in nb.fail("left.sum()").text
    assert nb.on_ranks("large[0].item(), old[0].item()") == [(0, 0), (1, 0)]
    assert nb.value("large[0].item()") == 0


def test_provided_names(nb):
    nb.run("world_size, device = 99, 'cuda:0'; place = {'d': torch.device('cuda', 1)}")
    assert nb.on_ranks("rank, local_rank, world_size, device, str(place['d'])") == [
        (r, r, 2, "cpu", "cpu") for r in (0, 1)
    ]
    nb.run("%%ddp\nrank = device = 5")
    assert nb.value("'rank' in globals(), device") == (False, "cuda:0")
    assert "only in %%ddp cells" in nb.fail("print(rank)").notices
    nb.run("rank = 8")
    for _ in range(2):
        cell = nb.run("%%ddp\nprint('is', rank)")
        assert "[rank 1] is 8" in cell.said and "own `rank`" in cell.notices
    assert nb.run("%%ddp\nrank = dist.get_rank(); print(rank)").notices == ""


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        ("torch.manual_seed", "torch.rand(1).item()"),
        ("np.random.seed", "np.random.rand()"),
        ("random.seed", "random.random()"),
    ],
)
def test_random_streams_agree_unless_seeded_apart(nb, seed, draw):
    def agree():
        return len(set(nb.on_ranks(draw))) == 1

    nb.run("import random")
    nb.run(f"seeder, drawer = {seed}, {draw.partition('(')[0]}")  # as after `from random import seed`
    seed, draw = "seeder", "drawer(" + draw.partition("(")[2]
    nb.run(f"%%ddp\nif rank: {draw}")
    assert agree()
    nb.run(f"%%ddp\n{seed}(rank)")
    nb.run(draw)
    nb.run("%ddp restart")
    assert not agree() and not agree()
    nb.run(f"{seed}(0)")
    assert agree()


def test_local_modules_follow_assignments_and_autoreload(open_notebook, tmp_path):
    nb, module = open_notebook(), tmp_path / "local_module.py"
    module.write_text("RATE = 1\nclass Thing:\n    def get(self): return RATE\n")
    nb.run("%load_ext autoreload\n%autoreload 2\nimport local_module\nthing = local_module.Thing()")
    nb.run("local_module.RATE = 2")
    assert nb.on_ranks("thing.get()") == [2, 2]
    module.write_text("RATE = 1\nclass Thing:\n    def get(self): return 'edited'\n")
    os.utime(module, (2e9, 2e9))
    assert nb.on_ranks("thing.get(), isinstance(thing, local_module.Thing)") == [("edited", True)] * 2


def test_state_in_the_users_own_modules_follows_both_ways(nb):
    (nb.cwd / "own_settings.py").write_text(
        "import os, threading\nRANK = int(os.environ.get('RANK', -1)); FIRST = RANK == 0; LOCK = threading.Lock()\n"
        "class CFG:\n    lr = 1\noptions, SCALE = {'a': 1}, 1\n"
        "def set_scale(value):\n    global SCALE\n    SCALE = value\n"
        "def look():\n    with LOCK: return CFG.lr, options['a'], SCALE, FIRST\n"
    )
    nb.run("from own_settings import *; CFG.lr = 5; options['a'] = 7; set_scale(3)")
    assert nb.on_ranks("look()") == [(5, 7, 3, True), (5, 7, 3, False)]
    nb.run("%%ddp\nCFG.epochs = 2; set_scale(4)")
    assert nb.value("CFG.epochs, look()") == (2, (5, 7, 4, False))


def test_members_of_an_imported_enum_travel_whatever_their_values(nb):
    (nb.cwd / "own_kinds.py").write_text(
        "import enum\nKind = enum.Enum('Kind', {'A': object()}); Bits = enum.Flag('Bits', 'X Y')"
    )
    nb.run("from own_kinds import Bits, Kind; chosen = Kind.A, Bits.X | Bits.Y")
    assert nb.on_ranks("chosen == (Kind.A, Bits(3))") == [True, True]


def test_setting_one_attribute_leaves_each_rank_its_others(nb):
    nb.run("import argparse; args = argparse.Namespace(lr=1, tags=[]); table = {'lr': 1}")
    nb.run("%%ddp\nargs.rank = args.seed = table['rank'] = rank")
    nb.run("args.lr = 2; args.seed = 0; table['lr'] = 2")
    nb.run("%ddp restart")
    assert nb.on_ranks("args.lr, args.rank, args.seed, table") == [(2, r, 0, {"lr": 2, "rank": r}) for r in (0, 1)]


def test_helpers_under_on_one_rank_see_a_world_of_one(nb):
    nb.run("%%ddp\nbatches = nbddp.prepare(DataLoader(range(8), batch_size=2, shuffle=True))")
    nb.run("%%ddp --on 1\nseen = sum(map(len, batches)), nbddp.mean(3.0), nbddp.rank(), nbddp.world_size()")
    assert nb.value("seen") == (8, 3, 1, 2)


def test_a_name_bound_on_rank_0_alone_explains_itself(nb):
    nb.run("%%ddp\nif rank == 0: best = 1")
    assert "`best` was bound only on rank 0" in nb.fail("%%ddp\nbest").said


def test_a_refused_value_is_there_again_at_its_own_size(nb):
    nb.run("%%ddp\ntotal = rank")
    assert "2 ranks" in nb.fail("%%ddp -n 3\ntotal += 1").said
    nb.run("%ddp start -n 2")
    assert nb.on_ranks("total") == [0, 1]


def test_a_crash_names_what_it_set_back(nb):
    nb.run("step = 0")
    cell = nb.fail("%%ddp\nstep += 1; dist.barrier()\nif rank == 0: os._exit(1)")
    assert "rank 0 and in the notebook" in cell.notices and "`step`" in cell.notices


def test_modules_from_outside_the_path_are_found_and_edits_pointed_out(nb):
    (nb.cwd / "hub").mkdir()
    (file := nb.cwd / "hub" / "from_a_hub.py").write_text("def f(): return 1")
    nb.run("import sys; sys.path.append(os.path.abspath('hub')); from from_a_hub import f; sys.path.pop();")
    assert nb.on_ranks("f()") == [1, 1]
    os.utime(file, (2e9, 2e9))
    assert "`from_a_hub` has been edited" in nb.run("%%ddp\nf();").notices


def test_a_model_prepared_in_a_plain_cell_is_pointed_out_before_it_trains(nb):
    nb.run("net = nbddp.prepare(nn.Linear(1, 1))")
    assert "prepared in a plain cell" in nb.run("%%ddp\nnet(torch.ones(1)).backward()").notices


def test_on_one_rank_setting_an_attribute_leaves_the_others_theirs(nb):
    nb.run("%%ddp\nsampler = DistributedSampler(range(4))")
    nb.run("%%ddp --on 0\nsampler.set_epoch(2)")
    assert nb.on_ranks("sampler.rank, sampler.epoch") == [(0, 2), (1, 2)]


def test_growing_the_pool_keeps_a_model_and_points_out_what_one_rank_worked_out(nb):
    nb.run("model = nn.Linear(1, 1)")
    nb.run("%%ddp\nnet = DDP(model); model.cached = torch.tensor(rank)")
    nb.run("%%ddp -n 1\nnet(torch.ones(1)); part = nbddp.shard(range(4))")
    assert "`part` was worked out for one rank" in nb.run("%%ddp -n 2\nlen(part)").notices
