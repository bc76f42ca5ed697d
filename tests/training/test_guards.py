"""Each guard speaks once about its mistake, can be switched off, and is silent on correct programs."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler
from training.recipes import fit, loader, mlp, mse, points

import nbddp
from nbddp._training import guards


def split(size=16, workers=0, **options):
    rows = points(size)
    return DataLoader(rows, 2, sampler=DistributedSampler(rows, **options), num_workers=workers)


def epochs(batches, between=lambda net: None, count=3):
    net = DDP(mlp())
    for epoch in range(count):
        batches.sampler.set_epoch(epoch)
        fit(net, batches, epochs=1)
        between(net)


def evaluate_around(net, batches):
    with torch.no_grad():
        return [net(x) for x, _ in batches]


def evaluate_inside(net, batches):
    return [torch.inference_mode()(net)(x) for x, _ in batches]


def short_epochs():
    net, batches = DDP(mlp()), split()
    for _ in range(2):
        fit(net, (batch for batch, _ in zip(batches, range(2), strict=False)), epochs=1)


def with_validation(evaluate, **options):
    held_out = split(**options)
    epochs(split(), lambda net: evaluate(net, held_out))


def with_dropout():
    net, batches = DDP(mlp(nn.Dropout())), loader(shuffle=False)
    torch.manual_seed(nbddp.rank())
    fit(net, batches)


MISTAKES = {
    "no set_epoch": ("set_epoch", "set_epoch", lambda: fit(DDP(mlp()), split(), epochs=4)),
    "no set_epoch, workers": ("set_epoch", "set_epoch", lambda: fit(DDP(mlp()), split(4, workers=1), epochs=3)),
    "no set_epoch, no model": ("set_epoch", "set_epoch", lambda: [list(s) for s in [split().sampler] * 2]),
    "no set_epoch, short epochs": ("set_epoch", "set_epoch", short_epochs),
    "seeded by rank": ("sampler_seed", "same `seed`", lambda: epochs(split(seed=nbddp.rank()))),
    "padding": ("padding", "pads 5 samples to 6", lambda: with_validation(evaluate_around, size=5)),
    "padding, no_grad inside": ("padding", "nbddp.shard", lambda: with_validation(evaluate_inside, size=5)),
    "DataParallel": ("data_parallel", "nbddp.prepare", lambda: evaluate_around(nn.DataParallel(mlp()), loader())),
    "DataParallel, never called": ("data_parallel", "nbddp.prepare", lambda: nn.DataParallel(mlp())),
    "same batches": ("same_batches", "same batches", lambda: fit(DDP(mlp()), loader())),
    "same batches, two steps": ("same_batches", "same batches", lambda: fit(DDP(mlp()), loader(4))),
    "same batches, dropout": ("same_batches", "same batches", with_dropout),
    "same batches, prepared": ("same_batches", "same batches", lambda: fit(nbddp.prepare(mlp()), loader())),
    "same batches, higher order": (
        "same_batches",
        "same batches",
        lambda: fit(nbddp.prepare(mlp(), higher_order=True), loader()),
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gives_one_notice_unless_its_guard_is_off(two, name):
    guard, said, program = MISTAKES[name]
    two.run(lambda: program() and None)
    assert len(two.notices) == 1 and said in two.notices[0], two.notices
    two.run(lambda: program() and None, active=set(guards.NAMES) - {guard})
    assert two.notices == []


def peek_then_train():
    batches = split()
    net = DDP(mlp())
    net(next(iter(batches))[0])
    fit(net, batches, epochs=1)


def peek_before_each_set_epoch():
    batches, net = split(), DDP(mlp())
    for epoch in range(3):
        next(iter(batches))
        batches.sampler.set_epoch(epoch)
        fit(net, batches, epochs=1)


def evaluate_on_the_training_set(evaluate):
    batches = split()
    epochs(batches, lambda net: evaluate(net, batches))


def same_inputs_other_targets():
    fit(DDP(mlp()), loader(), lambda net, x, y: mse(net(x), y + nbddp.rank()))


def warm_up_then_train():
    net = DDP(mlp())
    net(torch.zeros(2, 4).double()).sum().backward()
    fit(net, split(), epochs=1)


def epoch_set_by_attribute():
    sampler = split().sampler
    for sampler.epoch in range(3):
        list(sampler)


CORRECT = {
    "set_epoch": lambda: epochs(split()),
    "set_epoch with workers": lambda: epochs(split(workers=1), count=2),
    "padding in training": lambda: epochs(split(15)),
    "no shuffling": lambda: fit(DDP(mlp()), split(shuffle=False, seed=nbddp.rank())),
    "a look at the first batch": peek_then_train,
    "a look before each set_epoch": peek_before_each_set_epoch,
    "validation that does not pad": lambda: with_validation(evaluate_around),
    "validation with no_grad inside": lambda: with_validation(evaluate_inside),
    "validation on the training set": lambda: evaluate_on_the_training_set(evaluate_around),
    "the same with no_grad inside": lambda: evaluate_on_the_training_set(evaluate_inside),
    "the same validation on every rank": lambda: epochs(split(), lambda net: evaluate_around(net, loader())),
    "same inputs, other targets": same_inputs_other_targets,
    "a shared warm-up": warm_up_then_train,
    "epoch set by attribute": epoch_set_by_attribute,
    "DataParallel handed to prepare": lambda: fit(*nbddp.prepare(nn.DataParallel(mlp()), loader())),
    "a sampler handed to prepare": lambda: fit(*nbddp.prepare(mlp(), split(15))),
    "a sampler handed to shard": lambda: evaluate_around(mlp(), nbddp.shard(split(5))),
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_gives_none(two, name):
    two.quietly(lambda: CORRECT[name]() and None)


def test_one_rank_cannot_make_the_mistakes_of_several(pools):
    pools[1].quietly(lambda: fit(DDP(nn.DataParallel(mlp())), loader()) and None)


def test_guarded_objects_pickle_and_yield_as_before(two):
    def check():
        sampler = DistributedSampler(range(9), shuffle=False)
        state, indices = pickle.dumps(sampler), iter(sampler)
        next(indices)
        assert pickle.dumps(sampler) == state
        net = fit(DDP(mlp()), split(), epochs=1)
        assert list(vars(copy.deepcopy(net).module)) == list(vars(mlp()))
        pickle.dumps(net)
        return list(pickle.loads(pickle.dumps(indices))), list(indices)

    assert two.quietly(check) == [([2, 4, 6, 8],) * 2, ([3, 5, 7, 0],) * 2]


def test_guards_add_no_graph_under_torch_compile_and_still_speak(two):
    class Model(nn.Sequential):
        def forward(self, x):
            return self[2](self[0](x).tanh())

    def count_graphs():
        graphs = []
        torch.compiler.reset()
        net = torch.compile(DDP(Model(*mlp())), backend=lambda graph, _: graphs.append(graph) or graph.forward)
        fit(net, loader(24))
        return len(graphs)

    assert two.run(count_graphs) == [1, 1]
    assert len(two.notices) == 1 and "same batches" in two.notices[0]


def test_the_guard_names_and_a_rank_need_no_torch():
    code = "import sys, nbddp, nbddp._training.guards; nbddp.rank(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
