"""Models that are changed, copied, compiled or prepared again still train to the weights of one process."""

import copy

import pytest
import torch
from torch import nn
from training.recipes import fit, loader, matches_one_process, mlp, mse, unprepared

import nbddp


def test_training_through_the_model_s_own_methods(three):
    class Model(nn.Sequential):
        def loss(self, x, y):
            return mse(self(x), y)

        def step(self, x, y, optimizer):
            for sign in (1, -1):
                optimizer.zero_grad()
                self.loss(sign * x, y).backward()
                optimizer.step()

        def hidden(self, x):
            return self[0](x)

        def width(self):
            return 4

    def program(prepare):
        net, batches = prepare(Model(*mlp()), loader(22, 7))
        net(torch.zeros(1, 4).double())  # leaves DDP waiting for every parameter's gradient
        fit(net, batches, lambda net, x, y: mse(net.hidden(x), y))
        fit(net, batches, lambda net, x, y: net.loss(x, y) / net.width())
        fit(net, batches, lambda net, x, y: net.loss(x, y) + mse(net(-x), y))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for x, y in batches:
            net.step(x, y, optimizer)
        return fit(net, batches)

    matches_one_process(three, program)


def test_a_container_of_models(three):
    def program(prepare):
        nets, batches = prepare(nn.ModuleDict({"used": mlp(), "spare": mlp()}), loader(22, 7))
        return fit(nets, batches, lambda nets, x, y: mse(nets["used"](x), y))

    matches_one_process(three, program)


@pytest.mark.parametrize("higher_order", [False, True])
def test_freezing_thawing_converting_and_replacing_after_prepare(three, higher_order):
    def program(prepare):
        model, head = mlp().float(), nn.Linear(6, 1).double()
        model[0].requires_grad_(False)
        net, batches = prepare(model, loader(22, 7), higher_order=higher_order)
        fit(net.double(), batches)
        model[0].requires_grad_(True)
        fit(net, batches)
        model[2].requires_grad_(False)
        fit(net, batches)
        setattr(net, "2", head)
        return fit(net, batches)

    matches_one_process(three, program)


@pytest.mark.parametrize("older", [{}, {"higher_order": True}, {"find_unused_parameters": True}])
def test_preparing_again_while_an_older_wrapper_lives(three, older):
    def program(prepare):
        model, batches = mlp(), prepare(loader(25, 7))
        old = fit(prepare(model, **older), batches)
        kept = [old(x) for x, _ in batches]  # forward passes whose backward passes never come
        new = fit(prepare(prepare(model)), prepare(batches))
        del kept
        fit(old, batches)
        return fit(new, batches)

    matches_one_process(three, program)


def test_a_deep_copy_trains_on_its_own(three):
    def program(prepare):
        net, batches = prepare(mlp(), loader(22, 7))
        twin = copy.deepcopy(fit(net, batches))
        return fit(twin, batches), net

    matches_one_process(three, program)


@pytest.mark.parametrize("higher_order", [False, True])
@pytest.mark.parametrize("live", [False, True])
def test_a_wrapper_that_was_rebuilt_as_after_a_failure(three, live, higher_order):
    def program(prepare):
        net, batches = prepare(mlp(), loader(22, 7), higher_order=higher_order)
        fit(net, batches)
        if prepare is not unprepared:
            model, state = net.module, vars(net)["_nbddp"]
            net = net if live else type(net).__new__(type(net))
            nn.parallel.DistributedDataParallel.__init__(net, model.eval(), init_sync=False)
            vars(net)["_nbddp"] = state
            net._nbddp_rewrapped()
            assert not net.training and not model.training
        return fit(net, batches)

    matches_one_process(three, program)


def test_torch_compile_splits_its_graph_at_ddp_s_buckets(two):
    class Model(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)))

    def count_graphs(wrap):
        graphs = []
        torch.compiler.reset()
        net = wrap(Model(*(nn.Linear(600, 600) for _ in range(3))), bucket_cap_mb=1)
        torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph.forward)(torch.ones(1, 600))
        return len(graphs)

    assert two.run(count_graphs, nbddp.prepare) == two.run(count_graphs, nn.parallel.DistributedDataParallel) > [1, 1]


@pytest.mark.parametrize("where", ["before", "after", "step"])
def test_torch_compile(two, where):
    def program(prepare):
        graphs = []

        def compiled(target):
            backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
            return target if prepare is unprepared else torch.compile(target, backend=backend, dynamic=True)

        class Model(nn.Sequential):
            def forward(self, x):
                return self[2](self[0](x).tanh())

        torch.compiler.reset()
        model = Model(*mlp())
        net, batches = prepare(compiled(model) if where == "before" else model, loader(22, 7))
        loss = compiled(lambda net, x, y: mse(net(x), y)) if where == "step" else None
        fit(compiled(net) if where == "after" else net, batches, loss)
        assert prepare is unprepared or 1 <= sum("tanh" in graph.code for graph in graphs) <= 2, graphs
        return model

    matches_one_process(two, program)
