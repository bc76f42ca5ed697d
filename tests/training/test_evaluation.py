"""`shard`, `gather`, `mean`, `sync` and `first`."""

import collections
import threading

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader
from training.recipes import SizedStream, Stream, seed

import nbddp

Pair = collections.namedtuple("Pair", "left right")


class Lying(Stream):
    def __len__(self):
        return len(self.rows) // 2


LOADERS = {
    "plain": lambda rows: DataLoader(rows, 2),
    "shuffled and dropping": lambda rows: DataLoader(rows, 4, shuffle=True, drop_last=True),
    "subset sampler": lambda rows: DataLoader(rows, 2, sampler=data.SubsetRandomSampler(rows[::-1])),
    "distributed sampler": lambda rows: DataLoader(rows, 2, sampler=data.DistributedSampler(rows)),
    "batch sampler": lambda rows: DataLoader(rows, batch_sampler=[rows[i : i + 3] for i in rows[::3]]),
    "unbatched": lambda rows: DataLoader(torch.tensor(rows)[:, None], None),
    "workers": lambda rows: DataLoader(rows, 2, num_workers=1),
    "stream": lambda rows: DataLoader(Stream(rows), 2, drop_last=True),
    "sized stream": lambda rows: DataLoader(SizedStream(rows), 2),
    "stream with a wrong length": lambda rows: DataLoader(Lying(rows), 2),
    "prepared": lambda rows: nbddp.prepare(DataLoader(rows, 2, shuffle=True)),
}


@pytest.mark.parametrize("size", [1, 11])
@pytest.mark.parametrize("kind", LOADERS)
def test_shard_and_gather_give_every_sample_once_in_order(three, kind, size):
    def everything():
        batches = nbddp.shard(LOADERS[kind](list(range(size))))
        mine = list(batches)
        assert kind in ("stream", "stream with a wrong length") or len(batches) == len(mine)
        return nbddp.gather(torch.cat(mine) if mine else torch.empty(0)).tolist()

    assert three.quietly(everything) == [list(range(size))] * 3


def test_shard_agrees_on_a_random_order(three):
    def everything():
        seed(nbddp.rank())
        weighted = data.WeightedRandomSampler([1] * 9, 9, replacement=False)
        loaders = DataLoader(range(9), 2, sampler=weighted), DataLoader(Stream(range(9), shuffle=True), 2)
        return [sorted(nbddp.gather([int(i) for batch in nbddp.shard(one) for i in batch])) for one in loaders]

    assert three.quietly(everything) == [[list(range(9))] * 2] * 3


def test_shard_refuses_a_stream_that_can_be_read_only_once(two):
    class Once(data.IterableDataset):
        def __init__(self):
            self.rows = iter(range(5))

        def __iter__(self):
            return self.rows

    assert "__len__" in two.error(lambda: list(nbddp.shard(DataLoader(Once()))))


@pytest.mark.parametrize("size", [0, 2, 7])
def test_sequences_come_back_whole(three, size):
    def check():
        frame = pd.DataFrame({"a": range(size), "b": list("abcdefg")[:size]})
        for whole in (frame, frame.set_index("b"), frame["a"], frame[::-1]):
            assert nbddp.gather(nbddp.shard(whole)).equals(whole)
        for whole in (torch.randn(size, 2), np.arange(size), np.array(list(frame["b"]))):
            assert nbddp.gather(nbddp.shard(whole)).tolist() == whole.tolist()
        assert nbddp.gather(nbddp.shard(list(range(size)))) == list(range(size))
        rows = nbddp.shard(data.TensorDataset(torch.arange(size)))
        assert nbddp.gather([int(i) for (i,) in rows]) == list(range(size))
        return len(rows)

    assert three.quietly(check) == {0: [0, 0, 0], 2: [1, 1, 0], 7: [3, 2, 2]}[size]


@pytest.mark.parametrize("value", [3, "text", {1: 2}, {1}, iter([1]), torch.tensor(1), Stream([1])], ids=type)
def test_shard_refuses_what_has_no_order(value):
    with pytest.raises(TypeError, match=type(value).__name__):
        nbddp.shard(value)


def test_gather_goes_inside_dicts_and_tuples(pools):
    def gathered():
        rank = nbddp.rank()
        items = [("rows", Pair([rank] * rank, (np.full(2, rank), "s"))), ("loss", torch.tensor(rank + 0.5))]
        items += [("maybe", None if rank else 1), ("shape", torch.Size([rank]))]
        found = nbddp.gather(dict(items[:: -1 if rank else 1]))
        return list(found), found["rows"].left, found["rows"].right[0].tolist(), *list(found.values())[1:]

    keys = ["rows", "loss", "maybe", "shape"]
    for found in pools[2].quietly(gathered):
        assert found[:3] == (keys, [1], [0, 0, 1, 1]) and found[3].tolist() == [0.5, 1.5]
        assert found[4:] == ([1, None], [(0,), (1,)])
    assert gathered()[1:] == ([], [0, 0], torch.tensor([0.5]), [1], [(0,)])


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int16, torch.float64, torch.complex64])
def test_gather_keeps_dtypes_and_takes_views_and_large_values(two, dtype):
    def check():
        whole = torch.randint(2, (3, 40_000)).to(dtype).T
        found = nbddp.gather(whole[:5] if nbddp.rank() == 0 else whole[5:])
        return found.dtype, torch.equal(found, whole), nbddp.gather(whole[:1, 0]).shape

    assert two.quietly(check) == [(dtype, True, (2,))] * 2


def test_gather_takes_whatever_an_empty_shard_has_to_hand(three):
    def gathered():
        full = nbddp.rank() == 1
        grouped = collections.defaultdict(list, {"a": [1]} if full else {})
        frame = pd.DataFrame({"n": [1, 2]} if nbddp.rank() else {})
        rows = torch.ones(2, 3, dtype=torch.int8) if full else [torch.tensor([]), []][nbddp.rank() // 2]
        return nbddp.gather((grouped, frame, rows, np.ones((1, 2), int) if full else np.array([]), torch.ones(0, 4)))

    for grouped, frame, rows, array, none in three.quietly(gathered):
        assert grouped == {"a": [1]} and frame.equals(pd.DataFrame({"n": [1, 2, 1, 2]}))
        assert (rows.shape, rows.dtype, array.dtype, none.shape) == ((2, 3), torch.int8, int, (0, 4))


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (({"a": 1}, {"b": 1}), "keys of value differs between ranks (rank 0: ['a']; rank 1: ['b'])"),
        (({"a": [1]}, {"a": 1}), "type of value['a'] differs between ranks (rank 0: a list; rank 1: of type int)"),
        (((1, 2), (1,)), "length of value"),
        ((torch.ones(1, 2), torch.ones(1, 3)), "rank 0: (2,); rank 1: (3,)"),
        ((torch.ones(1), torch.ones(1).long()), "dtype"),
        ((torch.ones(1), np.ones(1)), "rank 0: a tensor; rank 1: an array"),
        ((torch.ones(1), None), "rank 1: None"),
        ((torch.ones(1), torch.tensor(1.0)), "0-dimensional"),
        ((pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})), "columns"),
    ],
)
def test_gather_refuses_different_structures(two, values, said):
    assert said in two.error(lambda: nbddp.gather(values[nbddp.rank()]))


def test_the_helpers_work_in_inference_mode(two):
    def evaluate():
        model = nn.Linear(1, 1)
        with torch.inference_mode():
            nbddp.sync(model, average=True)
            net, batches = nbddp.prepare(model, DataLoader(torch.ones(4, 1), 2, shuffle=True))
            outputs = torch.cat([net(x) for x in batches])
            return len(nbddp.gather(outputs.expand(-1, 5000))), nbddp.mean(outputs).shape

    assert two.quietly(evaluate) == [(4, (2, 1))] * 2


def test_a_value_that_one_rank_cannot_send(two):
    assert "rank 1's value" in two.error(lambda: nbddp.gather(threading.Lock() if nbddp.rank() else 1))


def test_ranks_in_different_helpers(two):
    assert "rank 0: nbddp.mean; rank 1: nbddp.gather" in two.error(lambda: (nbddp.mean, nbddp.gather)[nbddp.rank()](1))


def test_mean(three):
    def means():
        rank = nbddp.rank()
        nest = {"a": (rank, [np.float32(rank)]), "t": torch.full((2,), rank), "n": np.full(2, rank)}
        return (
            nbddp.mean(nest, weight=torch.tensor([2, 1, 1][rank])),
            nbddp.mean([{"x": 1.0}, None, {"x": float("nan")}][rank], weight=rank == 0),
            nbddp.mean(torch.tensor(60000.0).half()),
            nbddp.mean(torch.tensor(3.0) if rank else 0),
        )

    for nest, ignored, half, mixed in three.quietly(means):
        assert nest["a"] == (0.75, [0.75]) and nest["t"].tolist() == nest["n"].tolist() == [0.75, 0.75]
        assert ignored == {"x": 1.0} and (half.dtype, half.item()) == (torch.half, 60000) and mixed.item() == 2
    assert nbddp.mean(3, weight=5) == 3.0


@pytest.mark.parametrize(
    ("values", "weights", "said"),
    [
        ((1, 1), (0, 0), "0 on every rank"),
        ((1, 1), (1, -1), "on rank 1: weight must be"),
        ((1, 1), (torch.ones(2), 1), "on rank 0: weight must be"),
        ((1, "a"), (1, 1), "of type str on rank 1"),
        ((torch.ones(2), torch.ones(1)), (1, 1), "shape"),
        (([1], [1, 2]), (1, 1), "length"),
    ],
)
def test_mean_refuses(two, values, weights, said):
    assert said in two.error(lambda: nbddp.mean(values[nbddp.rank()], weights[nbddp.rank()]))


@pytest.mark.parametrize(("average", "expected"), [(False, 1.0), (True, 2.0)])
def test_sync(three, average, expected):
    def state():
        model = nn.Sequential(nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last).half(), nn.BatchNorm2d(2))
        model.register_buffer("mask", torch.tensor([nbddp.rank() == 0]))
        for value in model[:].state_dict().values():
            value.fill_(nbddp.rank() + 1)
        model.register_buffer("constant", torch.ones(1).expand(3))
        before = model[0].weight
        nbddp.sync(model, average=average)
        assert model[0].weight is before and model.mask.item() and model[1].num_batches_tracked == 1
        return {*model[0].weight.flatten().tolist(), *model[1].running_var.tolist()}

    assert three.quietly(state) == [{expected}] * 3


def test_sync_refuses(two):
    assert "of type Tensor" in two.error(lambda: nbddp.sync(torch.ones(1)))
    assert "differs between ranks" in two.error(lambda: nbddp.sync(nn.Linear(1, 1, bias=nbddp.rank() == 1)))


@pytest.mark.parametrize(("per_node", "ahead"), [(True, {"0", "2"}), (False, {"0"})])
def test_first(three, tmp_path, per_node, ahead):
    def take_turns(path):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOCAL_RANK", str(nbddp.rank() % 2))
            dist.barrier()
            with nbddp.first(per_node), nbddp.first(), path.open("a") as file:
                if str(nbddp.rank()) in ahead:
                    sum(range(2_000_000))  # work, during which a rank that did not wait would overtake
                file.write(str(nbddp.rank()))

    three.quietly(take_turns, tmp_path / "order")
    order = (tmp_path / "order").read_text()
    assert set(order[: len(ahead)]) == ahead and len(order) == 3


def test_a_failure_in_first_stops_every_rank(two):
    def fail(body):
        ran = False
        with pytest.raises(Exception) as raised, nbddp.first():
            ran = True
            body()
        return ran, str(raised.value), nbddp.gather(1)

    first, second = two.run(fail, lambda: 1 / 0)
    assert first == (True, "division by zero", [1, 1]) and not second[0] and "rank 0" in second[1]
    assert all("Move it out of the block" in text for _, text, _ in two.run(fail, lambda: nbddp.gather(1)))
