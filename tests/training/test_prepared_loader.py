"""What a prepared loader loads, in what order and with what randomness, and what it leaves behind."""

import collections
import dataclasses
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info
from training.recipes import SizedStream, Stream, fit, loader, mlp, seed

import nbddp
from nbddp._training import cell_boundary, pytrees, world


def listed(batches):
    return [batch.tolist() for batch in batches]


def joined(parts):
    """The ranks' batches, put together step by step."""
    return [[index for part in step for index in part] for step in zip(*parts, strict=True)]


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def test_batches_are_split_contiguously_and_only_own_samples_are_loaded(three):
    class Counting(Dataset):
        def __init__(self):
            self.loaded = []

        def __len__(self):
            return 11

        def __getitem__(self, index):
            self.loaded.append(index)
            return index

    def load():
        batches = nbddp.prepare(DataLoader(Counting(), 7))
        return listed(batches), batches.dataset.loaded, len(batches), batches.batch_size

    assert three.quietly(load) == [
        ([[0, 1, 2], [7, 8]], [0, 1, 2, 7, 8], 2, 7),
        ([[3, 4], [9]], [3, 4, 9], 2, 7),
        ([[5, 6], [10]], [5, 6, 10], 2, 7),
    ]


@pytest.mark.parametrize("per_rank", [False, True])
def test_len_is_the_number_of_steps(three, per_rank):
    def lengths():
        loaders = [
            DataLoader(range(40), 6),
            DataLoader(range(40), 6, drop_last=True),
            DataLoader(range(40), batch_sampler=[[0, 1, 2]] * 7),
            DataLoader(SizedStream(range(40)), 6),
            DataLoader(SizedStream(torch.zeros(7, 3)), None),
            DataLoader(range(40), 6, sampler=DistributedSampler(range(40))),
            DataLoader([], 6),
        ]
        return [(len(batches), len(list(batches))) for batches in nbddp.prepare(*loaders, per_rank=per_rank)]

    steps = [3, 2, 3, 3, 3, 3, 0] if per_rank else [7, 6, 7, 7, 7, 7, 0]
    assert three.run(lengths) == [[(count, count) for count in steps]] * 3


def test_a_distributed_sampler_is_not_split_twice_and_reshuffles_by_itself(two):
    def epochs():
        sampler = DistributedSampler(range(11), seed=4)
        batches = nbddp.prepare(DataLoader(range(11), 4, sampler=sampler))
        found = [listed(batches), listed(batches)]
        sampler.set_epoch(7)
        return [*found, listed(batches), listed(batches)]

    whole = DistributedSampler(range(11), 1, 0, seed=4)
    for epoch, parts in zip((0, 1, 7, 8), zip(*two.quietly(epochs), strict=True), strict=True):
        whole.set_epoch(epoch)
        assert joined(parts) == listed(DataLoader(range(11), 4, sampler=whole))


def test_set_epoch_is_called_on_any_sampler_or_dataset_that_has_it(two):
    class Rotating(IterableDataset):
        turn = 0

        def set_epoch(self, epoch):
            self.turn = epoch

        def __iter__(self):
            return iter(np.roll(range(4), -self.turn).tolist())

    def starts():
        loaders = nbddp.prepare(DataLoader(Rotating(), 4), DataLoader(range(4), 4, sampler=Rotating()))
        return [[listed(batches)[0][0] for _ in range(3)] for batches in loaders]

    assert two.quietly(starts)[0] == [[0, 1, 2], [0, 1, 2]]


def test_each_sample_comes_once_whatever_a_sampler_depends_on(three):
    class Unseeded:
        def __iter__(self):
            return iter(random.Random().sample(range(30), 30))

    def epochs():
        loaders = nbddp.prepare(DataLoader(range(30), 6, sampler=Unseeded()), DataLoader(range(30), 6, shuffle=True))
        found = []
        for batches in loaders * 2:
            torch.rand(nbddp.rank())
            found.append(listed(batches))
        return found

    for parts in zip(*three.quietly(epochs), strict=True):
        assert sorted(itertools.chain(*joined(parts))) == list(range(30))


def test_endless_samplers_and_datasets(two):
    class Counting(IterableDataset):
        def __iter__(self):
            return itertools.count()

    def first_two():
        loaders = nbddp.prepare(DataLoader(Counting(), 4), DataLoader(range(99), 4, sampler=Counting()))
        return [listed(itertools.islice(batches, 2)) for batches in loaders]

    assert two.quietly(first_two) == [[[[0, 1], [4, 5]]] * 2, [[[2, 3], [6, 7]]] * 2]


def test_a_stream_that_splits_itself_gives_a_notice(two):
    two.run(lambda: listed(nbddp.prepare(DataLoader(Stream(range(nbddp.rank(), 8, 2)), 2))))
    assert len(two.notices) == 1 and "splits itself" in two.notices[0]


def test_settings_and_subclasses_are_kept_and_workers_are_divided(two):
    class Workers(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return get_worker_info().num_workers, get_worker_info().dataset.tag

    class Labelled(DataLoader):
        def __init__(self, label, dataset, **settings):
            super().__init__(dataset, batch_size=4, **settings)
            self.label = label

        def __iter__(self):
            return ({"label": self.label, "rows": batch} for batch in super().__iter__())

    def load():
        tag = lambda worker: setattr(get_worker_info().dataset, "tag", "set")  # noqa: E731
        original = Labelled("a", Workers(), num_workers=4, collate_fn=set, worker_init_fn=tag)
        batches, streamed = nbddp.prepare(original, Labelled("b", Stream(range(4))))
        return list(batches), batches.num_workers, original.num_workers, [b["rows"].tolist() for b in streamed]

    expected = [{"label": "a", "rows": {(2, "set")}}], 2, 4
    assert two.quietly(load) == [(*expected, [[0, 1]]), (*expected, [[2, 3]])]


def test_ready_made_batches(two):
    def cut(batch):
        return list(nbddp.prepare(DataLoader([batch], None, collate_fn=lambda item: item)))

    first, second = two.quietly(cut, {"x": np.arange(3), "names": ["a", "b", "c"], "task": "t"})
    assert (first[0]["x"].tolist(), first[0]["names"], first[0]["task"]) == ([0, 1], ["a", "b"], "t")
    assert (second[0]["x"].tolist(), second[0]["names"]) == ([2], ["c"])
    assert "per_rank=True" in two.error(cut, (torch.zeros(2), torch.zeros(3)))


def test_nested_batches_move_and_keep_their_types():
    @dataclasses.dataclass(frozen=True)
    class Item:
        x: torch.Tensor
        name: str

    Pair, x = collections.namedtuple("Pair", "a b"), torch.zeros(2, 1)
    batch = collections.OrderedDict(
        pair=Pair([x, 3], (x,)), item=Item(x, "n"), more=collections.UserDict(x=x), array=np.zeros(1)
    )
    batch["own"] = type("Movable", (), {"to": lambda self, device: str(device)})()
    moved = pytrees.to_device(batch, torch.device("meta"))
    assert [tensor.is_meta for tensor in pytrees.tensors_in(moved)] == [True] * 4
    assert not any(tensor.is_meta for tensor in pytrees.tensors_in(batch))
    assert type(moved) is collections.OrderedDict and moved["own"] == "meta"
    assert all(type(moved[key]) is type(batch[key]) for key in ("pair", "item", "more", "array"))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "worker_init_fn": seed},
        {"num_workers": 2, "persistent_workers": True},
        {"generator": torch.Generator()},
    ],
    ids=", ".join,
)
def test_randomness_differs_by_rank_and_epoch_and_can_be_repeated(two, settings):
    class Augmented(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.tensor(draws(), dtype=torch.float64)

    def noise():
        seed(1)
        batches = nbddp.prepare(DataLoader(Augmented(), 2, **settings))
        return [[*draws(), *batch[0].tolist()] for _ in range(2) for batch in batches]

    once = two.quietly(noise)
    if "worker_init_fn" in settings:  # it repeats its augmentation in every epoch, as it does in one process
        once, again = ([[first, second[:3]] for first, second in run] for run in (once, two.quietly(noise)))
    else:
        again = two.quietly(noise)
    values = [value for rank in once for epoch in rank for value in epoch]
    assert len(set(values)) == len(values) and once == again


@pytest.mark.parametrize("how", ["to the end", "break", "exception", "kept iterator", "zipped"])
def test_a_loop_leaves_no_random_state_or_weight_behind(three, how):
    def after(prepare):
        seed(1)
        net, batches = prepare(nn.Linear(1, 1), DataLoader(torch.ones(8, 1), 4, shuffle=True))
        kept = iter(batches) if how == "kept iterator" else batches
        try:
            for x in (x for x, _ in zip(kept, kept, strict=True)) if how == "zipped" else kept:
                if prepare is nbddp.prepare:
                    draws()
                net(x)
                if how == "exception":
                    raise KeyboardInterrupt
                if how in ("break", "kept iterator"):
                    break
        except KeyboardInterrupt:
            pass
        if how == "kept iterator":
            cell_boundary.end_cell()
        net(torch.full((1, 1), float(nbddp.rank()))).sum().backward()
        return draws(), torch.initial_seed(), net.weight.grad.item()

    expected = after(lambda *items: items)[:2]
    assert three.quietly(after, nbddp.prepare) == [(*expected, 1.0)] * 3


def test_an_iterator_resumed_in_a_later_cell_is_private_again(two):
    def noise():
        batches = iter(nbddp.prepare(DataLoader(range(4), 2)))
        next(batches)
        cell_boundary.end_cell()
        return torch.rand(1).item(), next(batches).item(), torch.rand(1).item()

    first, second = two.quietly(noise)
    assert first[0] == second[0] and (first[1], second[1]) == (2, 3) and first[2] != second[2]


def test_a_seed_set_while_an_iterator_is_kept_decides_the_next_order(two):
    def order():
        batches = nbddp.prepare(DataLoader(range(8), 4, shuffle=True))
        next(kept := iter(batches))
        torch.manual_seed(5)
        return listed(batches), kept is not None

    torch.manual_seed(5)
    assert joined([found for found, _ in two.quietly(order)]) == listed(DataLoader(range(8), 4, shuffle=True))


def test_ranks_that_were_seeded_differently_keep_their_streams(two):
    def after():
        seed(nbddp.rank())
        for source in (DataLoader(range(4), 2, shuffle=True), DataLoader(Stream(range(4), shuffle=True), 2)):
            listed(nbddp.prepare(source))
        return torch.initial_seed(), *draws()

    first, second = two.quietly(after)
    assert (first[0], second[0]) == (0, 1) and not set(first) & set(second)


@pytest.mark.parametrize("where", ["around", "inside", "no model"])
def test_a_stand_in_that_is_evaluated_points_to_shard(three, where):
    def evaluate(size):
        net, batches = nbddp.prepare(mlp(), loader(size))
        with torch.set_grad_enabled(where != "around"):
            for x, _ in batches:
                with torch.no_grad():
                    x.sum() if where == "no model" else net(x)

    three.quietly(evaluate, 16)
    three.run(evaluate, 13)
    assert len(three.notices) == 1 and "nbddp.shard" in three.notices[0]


def test_a_stand_in_that_a_teacher_sees_during_training_is_fine(three):
    def distil():
        student, teacher, batches = nbddp.prepare(mlp(), mlp(), loader(13))
        fit(student, batches, lambda net, x, y: (net(x) - torch.no_grad()(teacher)(x)).square().mean())

    three.quietly(distil)


def test_its_pickle_is_the_same_on_all_ranks_and_works_in_any_world(two, three):
    def pickled():
        original = DataLoader(range(12), 6, num_workers=1, persistent_workers=True)
        views = nbddp.prepare(original), nbddp.shard(original)
        for view in views:
            next(iter(view))
        return pickle.dumps(views)

    first, second = two.quietly(pickled)
    assert first == second
    load = lambda: [listed(view) for view in pickle.loads(first)]  # noqa: E731
    assert three.quietly(load)[1] == [[[2, 3], [8, 9]], [[4, 5, 6, 7]]]
    assert load() == [[[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]] * 2


def test_a_rank_alone_sees_whole_batches_and_needs_nobody(two):
    def train():
        net, batches = nbddp.prepare(mlp(nn.BatchNorm1d(6)), loader(24), higher_order=True, sync_batchnorm=True)
        if nbddp.rank() == 1:
            with world.alone():
                fit(net, batches)
                return [len(x) for x, _ in batches], nbddp.gather(nbddp.rank())

    assert two.quietly(train) == [None, ([12, 12], [0])]
