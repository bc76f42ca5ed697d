"""What a cell reads or changes without naming it, and what a plain cell's mere look must leave alone."""

import pytest


def test_gradients_of_a_backward_pass_in_a_cell_of_its_own_come_back(nb):
    nb.run("w = torch.ones(1, requires_grad=True)")
    nb.run("%%ddp\nloss = (3 * w).sum()")
    nb.run("%%ddp\nloss.backward()")
    assert nb.value("w.grad.item()") == 3


def test_a_list_that_a_global_hook_fills_comes_back(nb):
    nb.run("calls = []")
    nb.run("%%ddp\nhandle = nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1))")
    nb.run("%%ddp\nnn.ReLU()(torch.ones(1));")
    assert nb.value("calls") == [1]


@pytest.mark.parametrize(
    "read",
    ["__import__('__main__').hp[0]", "int(table.query(question).a.min()) - 1", "int(pd.eval('hp[0] + 0'))"],
)
def test_a_variable_that_is_looked_up_by_its_name_is_current(nb, read):
    nb.run("import pandas as pd; hp, table, question = [1], pd.DataFrame({'a': [1, 2, 3]}), 'a > @hp[0]'")
    nb.run("%%ddp\nhp")
    nb.run("hp[0] = 2")
    assert nb.on_ranks(read) == [2, 2]


def test_a_large_variable_that_has_changed_is_out_of_reach_until_a_cell_names_it(nb):
    nb.run("big = torch.zeros(400_000)")
    nb.run("%%ddp\nbig")
    nb.run("big += 1")
    assert nb.on_ranks("'b' + 'ig' in (lambda: 0).__globals__") == [False, False]
    assert nb.on_ranks("big[0].item()") == [1, 1]


def test_a_large_variable_that_a_global_hook_reads_is_current(nb):
    nb.run("big = torch.zeros(400_000)")
    nb.run("%%ddp\nnn.modules.module.register_module_forward_hook(lambda *_: big[0]);")
    nb.run("big += 1")
    assert nb.on_ranks("nn.ReLU()(torch.zeros(1)).item()") == [1, 1]


def test_a_module_variable_follows_although_its_line_mentions_cuda(nb):
    (nb.cwd / "cuda_settings.py").write_text("CONFIG = {'lr': 1.0, 'device': 'cuda'}")
    nb.run("import cuda_settings")
    nb.run("%%ddp\ncuda_settings.CONFIG")
    nb.run("cuda_settings.CONFIG['lr'] = 0.1")
    assert nb.on_ranks("cuda_settings.CONFIG['lr']") == [0.1, 0.1]


def test_a_shard_that_a_helper_cut_for_one_rank_is_pointed_out_on_two(nb):
    nb.run("def my_part(data): return data[dist.get_rank()::dist.get_world_size()]")
    nb.run("%%ddp -n 1\npart, whole = my_part([0, 1, 2, 3]), [0, 1]")
    assert nb.run("%%ddp -n 2\nwhole").notices == ""
    assert "`part`" in nb.run("%%ddp\npart").notices


def test_the_ranks_do_not_answer_from_a_cache_that_the_notebook_has_cleared(nb):
    nb.run("import functools; k = 1; f = functools.cache(lambda: k)")
    nb.run("%%ddp\nf()")
    nb.run("k = 2; f.cache_clear()")
    assert nb.on_ranks("f()") == [2, 2]


def test_an_answer_that_the_notebook_caches_is_not_every_ranks(nb):
    nb.run("import functools\nclass Sum:\n    @functools.cached_property\n    def total(self): return sum(self.items)")
    nb.run("%%ddp\ns = Sum(); s.items = [rank, 1]")
    assert nb.value("s.total") == 1
    assert nb.on_ranks("s.total") == [1, 2]


@pytest.mark.parametrize(
    "plain", ["cur = other", "for each in (mine, other): len(each)", "model.zero_grad()", "{'a': mine}.clear()"]
)
def test_a_plain_cell_that_writes_to_no_value_changes_none(nb, plain):
    nb.run("%%ddp\nmine = cur = torch.tensor([rank]); other = torch.tensor([5]); model = nn.Linear(1, 1)")
    nb.run("%%ddp\nmodel.weight.data.fill_(rank); model(torch.ones(1)).backward()")
    nb.run(plain)
    assert nb.on_ranks("mine.item(), model.weight.item()") == [(0, 0), (1, 1)]


def test_a_write_that_cannot_be_seen_is_pointed_out_once(nb):
    nb.run("def reset(counts): counts['n'] = 0")
    nb.run("%%ddp\ncounts = {'n': rank}")
    nb.run("reset(counts)")
    assert "may have written to `counts`" in nb.run("%%ddp\ncounts").notices
    assert nb.run("%%ddp\ncounts").notices == ""
    assert nb.on_ranks("counts['n']") == [0, 1]


def test_a_plain_cell_evaluates_each_target_once(nb):
    nb.run(
        "class Box:\n    calls = 0\n    @property\n    def inner(self):\n        self.calls += 1\n        return self.d"
    )
    nb.run("%%ddp\nbox = Box(); box.d = {'r': rank}; node = {'next': {}, 'r': rank}")
    nb.run("box.inner['k'] = 1; node['next']['v'], node = 1, node['next']")
    assert nb.value("box.calls, node") == (1, {"v": 1})
    assert nb.on_ranks("box.d") == [{"r": 0, "k": 1}, {"r": 1, "k": 1}]
