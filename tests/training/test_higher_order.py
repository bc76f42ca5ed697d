"""The patterns that plain DDP gets wrong, and the losses that are not a mean over samples, each with its cure."""

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from training.recipes import fit, gap, loader, matches_one_process, mlp, mse, unprepared

import nbddp


def penalty(net, x, y):
    """It misses the last bias."""
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def maml(net, xs, ys, *, first_order=False, through=None):
    """Each sample is a task."""
    total, start = 0, dict(net.named_parameters())
    call = through or (lambda weights, x: functional_call(net, weights, x))
    for x, y in zip(xs, ys, strict=True):
        grads = torch.autograd.grad(mse(call(start, x), y), list(start.values()), create_graph=not first_order)
        adapted = {name: value - 0.1 * grad for (name, value), grad in zip(start.items(), grads, strict=True)}
        total = total + mse(call(adapted, -x), y)
    return total / len(xs)


def vectorised_maml(net, xs, ys):
    def loss(weights, x, y):
        return mse(functional_call(net, weights, x), y)

    def task(x, y):
        start = dict(net.named_parameters())
        grads = torch.func.grad(loss)(start, x, y)
        return loss({name: value - 0.1 * grads[name] for name, value in start.items()}, -x, y)

    return torch.vmap(task)(xs, ys).mean()


def by_hand(weights, x):
    return F.linear(F.linear(x, weights["0.weight"], weights["0.bias"]).tanh(), weights["2.weight"], weights["2.bias"])


LOSSES = {
    "penalty alone": penalty,
    "penalty and loss": lambda net, x, y: mse(net(x), y) + 10 * penalty(net, x, y),
    "MAML": maml,
    "MAML with torch.func": vectorised_maml,
    "first-order MAML": lambda net, x, y: maml(net, x, y, first_order=True),
    "MAML that never calls the model": lambda net, x, y: maml(net, x, y, through=by_hand),
}


@pytest.mark.parametrize("name", LOSSES)
def test_higher_order_losses(three, name):
    matches_one_process(three, lambda prepare: fit(*prepare(mlp(), loader(22, 7), higher_order=True), LOSSES[name]))


def test_functional_call_on_a_model_s_own_parameters(three):
    def program(prepare):
        return fit(*prepare(nn.Linear(4, 1).double(), loader(22, 7), higher_order=True), maml)

    matches_one_process(three, program)


def test_a_penalty_with_static_graph(three):
    def program(prepare):
        return fit(*prepare(mlp(), loader(22, 7), higher_order=True, static_graph=True), LOSSES["penalty and loss"])

    matches_one_process(three, program)


def test_a_penalty_that_plain_ddp_serves_needs_no_option(three):
    matches_one_process(three, lambda prepare: fit(*prepare(mlp(), loader(22, 7)), LOSSES["penalty and loss"]))


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
def test_a_penalty_that_plain_ddp_would_get_wrong_is_refused_at_once(two, options):
    def step():
        net = nbddp.prepare(mlp(), **options)
        penalty(net, torch.randn(3, 4).double() + nbddp.rank(), None).backward()

    assert "higher_order=True" in two.error(step)


def test_a_skipped_layer_is_explained(two):
    class Skipping(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    assert "find_unused_parameters=True" in two.error(lambda: fit(*nbddp.prepare(Skipping(*mlp()), loader())))


def stepping(step, **options):
    def program(prepare):
        net, batches = prepare(mlp(), loader(22, 7), **options)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for x, y in batches:
            optimizer.zero_grad()
            step(net, x, y)
            optimizer.step()
        return net

    return program


def test_gradients_from_autograd_grad_are_averaged_at_the_step(three):
    def step(net, x, y):
        grads = torch.autograd.grad(mse(net(x), y), list(net.parameters()))
        for parameter, grad in zip(net.parameters(), grads, strict=True):
            parameter.grad = grad

    matches_one_process(three, stepping(step, higher_order=True))


def test_a_manual_update_with_the_mean_of_the_gradients(three):
    def program(prepare):
        net, batches = prepare(mlp(), loader(22, 7), higher_order=True)
        for x, y in batches:
            grads = torch.autograd.grad(mse(net(x), y), list(net.parameters()))
            if prepare is not unprepared:
                grads = nbddp.mean(grads, weight=batches.local_samples)
            for parameter, grad in zip(net.parameters(), grads, strict=True):
                parameter.data -= 0.1 * grad
        return net

    matches_one_process(three, program)


@pytest.mark.parametrize("higher_order", [False, True])
def test_two_forwards_then_two_backwards(three, higher_order):
    def step(net, x, y):
        one, other = mse(net(x), y), mse(net(-x), y)
        one.backward(retain_graph=True)
        other.backward()
        one.backward()

    matches_one_process(three, stepping(step, higher_order=higher_order))


def test_backward_with_create_graph(three):
    def step(net, x, y):
        mse(net(x), y).backward(create_graph=True)
        norm = sum(parameter.grad.square().sum() for parameter in net.parameters())
        net.zero_grad()
        norm.backward()

    matches_one_process(three, stepping(step, higher_order=True))


def test_a_layer_that_only_some_samples_reach(three):
    class Routed(nn.ModuleList):
        def forward(self, x):
            return torch.stack([self[int(row[0] > 0.5)](row) for row in x])

    def program(prepare):
        net, batches = prepare(Routed([mlp(), mlp(), mlp()]), loader(22, 7), higher_order=True)
        fit(net, batches)
        assert all(parameter.grad is None for parameter in net[2].parameters())
        return net

    matches_one_process(three, program)


@pytest.mark.parametrize("higher_order", [False, True])
@pytest.mark.parametrize("freeze", [False, True])
def test_a_gan(three, freeze, higher_order):
    def program(prepare):
        maker, batches = prepare(mlp(inputs=1, outputs=4), loader(22, 7))
        critic = prepare(mlp(), higher_order=higher_order)
        make, judge = (torch.optim.SGD(net.parameters(), 0.1) for net in (maker, critic))
        for real, noise in batches:
            with torch.no_grad():
                fake = maker(noise)
            judge.zero_grad()
            (critic(fake).mean() - critic(real).mean() + penalty(critic, (real + fake) / 2, None)).backward()
            judge.step()
            critic.requires_grad_(not freeze)
            make.zero_grad()
            (-critic(maker(noise)).mean()).backward()
            make.step()
            critic.requires_grad_(True)
        return maker, critic

    matches_one_process(three, program)


def needs_its_cure(ranks, program):
    assert min(ranks.run(lambda: gap(lambda prepare: program(prepare, cured=False)))) > 1e-4
    matches_one_process(ranks, lambda prepare: program(prepare, cured=prepare is not unprepared))


def test_a_summed_loss(three):
    def program(prepare, cured):
        net, batches = prepare(mlp(), loader(22, 7))

        def loss(net, x, y):
            loss = F.mse_loss(net(x), y, reduction="sum")
            return loss * batches.global_samples / len(x) if cured else loss

        return fit(net, batches, loss)

    needs_its_cure(three, program)


def test_a_token_weighted_loss(three):
    def program(prepare, cured):
        targets = torch.randint(3, (22, 5)).masked_fill(torch.rand(22, 5) < 0.5, -100)
        targets[1:5] = -100  # leaves a rank with no token at all
        net, batches = prepare(mlp(outputs=3), DataLoader(TensorDataset(torch.randn(22, 5, 4).double(), targets), 7))

        def loss(net, x, y):
            loss = F.cross_entropy(net(x).flatten(0, 1), y.flatten(), ignore_index=-100)
            return nbddp.mean(loss, weight=(y != -100).sum()) if cured else loss

        return fit(net, batches, loss)

    needs_its_cure(three, program)


def test_a_loss_that_compares_samples(three):
    def program(prepare, cured):
        def loss(net, x, y):
            a, b = nbddp.gather((net(x), net(x + y))) if cured else (net(x), net(x + y))
            return F.cross_entropy(a @ b.T, torch.arange(len(a)))

        return fit(*prepare(mlp(outputs=3), loader(22, 7, drop_last=True)), loss)

    needs_its_cure(three, program)


def test_gathering_stand_ins_into_a_loss_gives_a_notice(three):
    three.run(lambda: fit(*nbddp.prepare(mlp(), loader(2)), lambda net, x, y: nbddp.gather(net(x)).mean()) and None)
    assert len(three.notices) == 1 and "drop_last" in three.notices[0]


@pytest.mark.parametrize("settings", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}])
def test_batch_norm(three, settings):
    def program(prepare, cured):
        model = mlp(nn.Unflatten(1, (3, 2, 1)), nn.BatchNorm2d(3, **settings), nn.Flatten())
        fit(*prepare(model, loader(22, 7), sync_batchnorm=cured))
        assert type(model[2]) is nn.BatchNorm2d and "forward" not in vars(model[2])
        return model

    needs_its_cure(three, program)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_part_of_one_sample_does_not_make_batch_norm_raise(three, size):
    matches_one_process(three, lambda prepare: fit(*prepare(mlp(nn.BatchNorm1d(6)), loader(size))))


def test_a_model_with_torch_s_sync_batch_norm_trains_on_the_cpu(three):
    def program(prepare):
        model = mlp(nn.BatchNorm1d(6))
        model = model if prepare is unprepared else nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return fit(*prepare(model, loader(23, 7)))

    matches_one_process(three, program)
