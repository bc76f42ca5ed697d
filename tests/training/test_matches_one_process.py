"""Any number of ranks trains to the same weights as one process."""

import contextlib
import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import data
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from training.recipes import Buckets, Stream, fit, gap, loader, matches_one_process, mlp, mse, points, seed, unprepared

import nbddp

LOADERS = {
    "sequential": lambda rows, n, b: DataLoader(rows, b),
    "shuffled": lambda rows, n, b: DataLoader(rows, b, shuffle=True),
    "drop_last": lambda rows, n, b: DataLoader(rows, b, shuffle=True, drop_last=True),
    "generator": lambda rows, n, b: DataLoader(rows, b, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "replacement": lambda rows, n, b: DataLoader(
        rows, b, sampler=data.RandomSampler(rows, True, n + 40, torch.Generator().manual_seed(3))
    ),
    "subset": lambda rows, n, b: DataLoader(rows, b, sampler=data.SubsetRandomSampler(range(0, n, 2))),
    "weighted": lambda rows, n, b: DataLoader(rows, b, sampler=data.WeightedRandomSampler(torch.rand(n), n)),
    "list": lambda rows, n, b: DataLoader(rows, b, sampler=list(range(n))[::-1]),
    "buckets": lambda rows, n, b: DataLoader(rows, batch_sampler=Buckets(n, b)),
    "index lists": lambda rows, n, b: DataLoader(
        rows, None, sampler=data.BatchSampler(data.RandomSampler(rows), b, False)
    ),
    "ready-made": lambda rows, n, b: DataLoader(list(DataLoader(rows, b)), None, shuffle=True),
    "stream": lambda rows, n, b: DataLoader(Stream(rows, shuffle=True), b),
    "stream of batches": lambda rows, n, b: DataLoader(Stream(list(DataLoader(rows, b)), shuffle=True), None),
}


def holds_the_match(pools, size, batch_size, kind, ranks):
    def program(prepare):
        return fit(*prepare(mlp(), LOADERS[kind](points(size), size, batch_size)))

    matches_one_process(pools[ranks], program)


ANY_CASE = {
    "size": st.integers(1, 30),
    "batch_size": st.integers(1, 16),
    "kind": st.sampled_from(sorted(LOADERS)),
    "ranks": st.sampled_from([1, 2, 3, 5]),
}


@settings(max_examples=40, deadline=None, database=None)
@given(**ANY_CASE)
@example(size=1, batch_size=16, kind="shuffled", ranks=5)
def test_any_size_batch_sampler_and_ranks(pools, size, batch_size, kind, ranks):
    holds_the_match(pools, size, batch_size, kind, ranks)


@pytest.mark.slow
@settings(max_examples=200, deadline=None, database=None)
@given(**ANY_CASE)
def test_any_size_batch_sampler_and_ranks_at_length(pools, size, batch_size, kind, ranks):
    holds_the_match(pools, size, batch_size, kind, ranks)


@pytest.mark.parametrize("kind", LOADERS)
def test_every_kind_of_loader(pools, kind):
    holds_the_match(pools, 15, 7, kind, 3)


def test_the_comparison_notices_batches_that_are_not_weighed(three):
    def program(prepare):
        model, batches = mlp(), prepare(loader(22, 7))
        fit(model if prepare is unprepared else nn.parallel.DistributedDataParallel(model), batches)
        return model

    assert min(three.run(lambda: gap(program))) > 1e-4
    assert len(three.notices) == 1 and "nbddp.prepare(model)" in three.notices[0]


@pytest.mark.parametrize(
    "settings", [{"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}, {"num_workers": 4, "in_order": 0}]
)
def test_workers(two, settings):
    def program(prepare):
        ordered = {"in_order": True} if prepare is unprepared else {}
        return fit(*prepare(mlp(), loader(**settings | ordered)), epochs=3)

    matches_one_process(two, program)


def test_an_iterable_dataset_with_workers(two):
    def program(prepare):
        return fit(*prepare(mlp(), DataLoader(Stream(points(23), shuffle=True), 5, num_workers=2)))

    matches_one_process(two, program)


@pytest.mark.parametrize("kind", ["shuffled", "drop_last", "stream", "index lists"])
def test_per_rank_is_one_process_with_larger_batches(three, kind):
    def program(prepare):
        batches = LOADERS[kind](points(26), 26, 12 if prepare is unprepared else 4)
        return fit(*prepare(mlp(), batches, per_rank=True))

    matches_one_process(three, program)


@pytest.mark.parametrize("form", ["batch sampler", "ready-made", "stream of batches"])
def test_per_rank_deals_out_whole_batches_and_weighs_them(three, form):
    def program(prepare):
        rows, cuts = points(20), [0, 5, 6, 13, 17, 20]
        cuts = cuts[::3] + cuts[-1:] if prepare is unprepared else cuts
        lists = [list(range(*ends)) for ends in itertools.pairwise(cuts)]
        made = [rows[indices] for indices in lists]
        batches = {
            "batch sampler": DataLoader(rows, batch_sampler=lists),
            "ready-made": DataLoader(made, None),
            "stream of batches": DataLoader(Stream(made), None),
        }[form]
        return fit(*prepare(mlp(), batches, per_rank=True))

    matches_one_process(three, program)


@pytest.mark.parametrize("higher_order", [False, True])
@pytest.mark.parametrize("no_sync", [False, True])
def test_gradient_accumulation(three, no_sync, higher_order):
    def program(prepare):
        net, batches = prepare(mlp(), loader(26, 5), higher_order=higher_order)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for step, (x, y) in enumerate(batches, 1):
            quiet = no_sync and step % 3 and prepare is not unprepared
            with net.no_sync() if quiet else contextlib.nullcontext():
                (mse(net(x), y) / 3).backward()
            if step % 3 == 0:
                nn.utils.clip_grad_norm_(net.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return net

    matches_one_process(three, program)


def test_mixed_precision_with_a_scaler(three):
    def program(prepare):
        net, batches = prepare(mlp().float(), loader())
        optimizer, scaler = torch.optim.SGD(net.parameters(), 0.05), torch.amp.GradScaler("cpu")
        for x, y in batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = mse(net(x.float()), y.float())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return net

    matches_one_process(three, program, tolerance=2e-3)


@pytest.mark.parametrize(
    "options", [{"find_unused_parameters": True}, {"static_graph": True}, {"gradient_as_bucket_view": True}]
)
def test_options_of_ddp(three, options):
    matches_one_process(three, lambda prepare: fit(*prepare(mlp(), loader(22, 7), **options)))


def regularised(net, x, y):
    return mse(net(x), y) + 0.1 * sum(parameter.square().sum() for parameter in net.parameters())


LOSSES = {
    "regulariser": regularised,
    "derived input": lambda net, x, y: mse(net(x * 2 + 1), y),
    "two forwards": lambda net, x, y: mse(net(x), y) + mse(net(-x), y),
    "output changed in place": lambda net, x, y: mse(net(x).mul_(2), y),
    "parameter used outside": lambda net, x, y: mse(net(x) * net[0].bias[0], y),
}


@pytest.mark.parametrize("name", LOSSES)
def test_shapes_of_loss(three, name):
    matches_one_process(three, lambda prepare: fit(*prepare(mlp(), loader(22, 7)), LOSSES[name]))


@pytest.mark.parametrize("higher_order", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(three, reentrant, higher_order):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=reentrant))

    def program(prepare):
        model = Checkpointed(nn.Linear(4, 4), mlp(nn.BatchNorm1d(6), outputs=4), nn.Linear(4, 1)).double()
        return fit(*prepare(model, loader(23, 7), higher_order=higher_order, sync_batchnorm=True))

    matches_one_process(three, program)


def test_chained_models_and_a_shared_layer(three):
    def program(prepare):
        common = nn.Linear(6, 6)
        encoder, head, batches = prepare(mlp(common, outputs=4), mlp(common), loader(22, 7))
        fit(nn.ModuleList([encoder, head]), batches, lambda _, x, y: mse(head(encoder(x)), y))
        return encoder, head

    matches_one_process(three, program)


def test_a_stand_in_whose_loss_is_not_finite(three):
    def program(prepare):
        net, batches = prepare(mlp(), loader(13))
        spare = lambda: prepare is not unprepared and batches.local_samples == 0  # noqa: E731
        return fit(net, batches, lambda net, x, y: mse(net(x), y) * (torch.inf if spare() else 1))

    matches_one_process(three, program)


def test_sparse_gradients(three):
    def program(prepare, **options):
        rows = data.TensorDataset(torch.randint(9, (15,)), torch.randn(15, 2).double())
        return fit(*prepare(nn.Embedding(9, 2, sparse=True).double(), DataLoader(rows, 7), **options))

    matches_one_process(three, program)
    matches_one_process(three, lambda prepare: program(prepare, higher_order=True))


def test_batches_that_were_drawn_ahead(three):
    def program(prepare):
        net, batches = prepare(mlp(), loader(22, 7))
        return fit(net, list(batches), lambda net, x, y: mse(net(x.view(-1, 4)), y))

    matches_one_process(three, program)


def test_batches_that_were_drawn_ahead_give_a_notice_only_if_their_sizes_do_not_tell_them_apart(three):
    def program(prepare, size=14):
        net, batches = prepare(mlp(), loader(size, 7))
        return fit(net, list(batches), LOSSES["derived input"])

    matches_one_process(three, program)
    three.run(lambda: program(nbddp.prepare, 13) and None)
    assert len(three.notices) == 1 and "cannot tell" in three.notices[0]


@pytest.mark.parametrize("derived", [False, True])
def test_a_loop_that_reads_one_batch_ahead(three, derived):
    def program(prepare):
        net, batches = prepare(mlp(), loader(16, 6))
        ahead = (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))
        return fit(net, ahead, LOSSES["derived input"] if derived else None)

    if derived:
        three.run(lambda: gap(program))
        assert len(three.notices) == 1 and "cannot tell" in three.notices[0]
    else:
        matches_one_process(three, program)


def test_an_iterator_that_is_kept_after_a_look_at_the_first_batch(three):
    def program(prepare):
        net, batches = prepare(mlp(), loader(16, 6))
        sample = next(kept := iter(batches))
        fit(net, batches, lambda net, x, y: mse(torch.no_grad()(net)(-x) / 2 + y, net(x + 1)))
        del sample, kept
        return net

    matches_one_process(three, program)


def test_a_validation_batch_drawn_in_the_middle_of_each_step(three):
    def program(prepare):
        net, batches, held_out = prepare(mlp(), loader(16, 6), loader(60, 6))
        held_out = iter(held_out)
        return fit(net, batches, lambda net, x, y: (torch.no_grad()(net)(next(held_out)[0]), mse(net(x), y))[1])

    matches_one_process(three, program)


def test_two_loaders_in_one_loss(three):
    def program(prepare):
        net, left, right = prepare(mlp(), loader(22, 7), loader(17, 5))
        for _ in range(2):
            fit(net, zip(left, right, strict=True), lambda _, a, b: mse(net(a[0]), a[1]) + mse(net(b[0]), b[1]), 1)
        return net

    matches_one_process(three, program)


def test_two_loaders_through_chained_models_give_a_notice(three):
    def program():
        body, head, left, right = nbddp.prepare(mlp(outputs=4), mlp(), loader(7, 7), loader(5, 5))
        for (a, _), (b, _) in zip(left, right, strict=True):
            (head(body(a)).mean() + head(body(b)).mean()).backward()

    three.run(program)
    assert len(three.notices) == 1 and "cannot tell" in three.notices[0]


def test_two_loaders_through_a_model_with_several_outputs_give_a_notice(three):
    class Pair(nn.Sequential):
        def forward(self, x):
            return (out := super().forward(x)), out.mean()

    def program():
        net, left, right = nbddp.prepare(Pair(*mlp()), loader(7, 7), loader(5, 5))
        for (a, _), (b, _) in zip(left, right, strict=True):
            (net(a)[1] + net(b)[1]).backward()

    three.run(program)
    assert len(three.notices) == 1 and "split differently" in three.notices[0]


def test_losses_of_several_batches_in_one_backward_pass(three):
    def program(prepare):
        net, batches = prepare(mlp(), loader(22, 7))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        sum(mse(net(x), y) for x, y in batches).backward()
        optimizer.step()
        return net

    matches_one_process(three, program)


def test_validation_between_and_inside_epochs(three):
    def program(prepare):
        net, batches = prepare(mlp(), loader(22, 7))
        held_out = loader(5, 2) if prepare is unprepared else nbddp.shard(loader(5, 2))

        def validate():
            with torch.no_grad():
                return [net(x) for x, _ in held_out]

        for _ in range(2):
            fit(net, batches, lambda net, x, y: (validate(), mse(net(x + 1), y))[1], epochs=1)
            validate()
        return net

    matches_one_process(three, program)


def test_rank_0_s_order_holds_when_the_ranks_are_seeded_differently(three):
    def program(prepare, kind):
        model, batches = mlp(), LOADERS[kind](points(20), 20, 7)
        seed(0 if prepare is unprepared else nbddp.rank())
        return fit(*prepare(model, batches))

    for kind in ("shuffled", "weighted", "buckets", "stream"):
        matches_one_process(three, lambda prepare, kind=kind: program(prepare, kind))
