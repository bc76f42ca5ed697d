"""A prepared model looks like the model, evaluates alone, and refuses bad input alike on every rank."""

import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset
from training.recipes import fit, loader, mlp, mse, points

import nbddp


class Rich(nn.Module):
    kind = "rich"

    def __init__(self):
        super().__init__()
        self.scale, self.reducer, self.norm = nn.Parameter(torch.ones(1)), nn.Linear(4, 2), nn.BatchNorm1d(2)
        self.dim, self.logger, self.extra = 512, "mine", 1
        self.double()

    def forward(self, x):
        return self.norm(self.reducer(x)).sum(1, keepdim=True) * self.scale

    def gather(self, value):
        """Twice the value."""
        return 2 * value

    def train(self, mode=True):
        super().train(mode)
        self.switched_to = mode
        return self

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_attributes_and_methods_are_the_model_s(two):
    def check():
        model = Rich()
        net = fit(*nbddp.prepare(model, loader(24)))
        assert isinstance(net, DistributedDataParallel) and net.module is model
        assert (net.kind, net.dim, net.logger, net.gather(2)) == ("rich", 512, "mine", 4)
        assert net.reducer is model.reducer and net.scale is model.scale and net.device == torch.device("cpu")
        assert net.gather.__doc__ == "Twice the value." and "switched_to" not in dir(net) and "norm" in dir(net)
        net.dim, net.step = 3, 7
        assert (model.dim, model.step) == (3, 7)
        del net.step
        assert not hasattr(net, "step") and repr(net) == repr(model)
        assert net.eval() is net and model.switched_to is False and not net.training
        assert model.train().training == net.training is True
        net.require_backward_grad_sync = False
        assert "require_backward_grad_sync" not in vars(model)

    two.quietly(check)


def test_names_and_state_dict_keys_are_the_model_s(two):
    def check():
        model, other = Rich(), Rich()
        other.extra = 5
        net = nbddp.prepare(model)
        for listing in ("state_dict", "named_parameters", "named_buffers", "named_modules", "named_children"):
            assert list(dict(getattr(net, listing)())) == list(dict(getattr(model, listing)()))
        net.load_state_dict(other.state_dict())
        assert model.extra == 5 and torch.equal(model.reducer.weight, other.reducer.weight)

        outer, plain = nn.ModuleDict({"net": net}), nn.ModuleDict({"net": Rich()})
        assert list(outer.state_dict()) == list(plain.state_dict())
        outer.load_state_dict(plain.state_dict())
        assert torch.equal(model.reducer.weight, plain["net"].reducer.weight)

        layers = nbddp.prepare(mlp())
        assert len(layers) == 3 and list(layers) == [layers[0], layers[1], layers[-1]] == list(layers.module)

    two.quietly(check)


def test_saving_a_prepared_model_saves_the_plain_one(two):
    def save():
        torch.save(nbddp.prepare(mlp()), file := io.BytesIO())
        return file.getvalue()

    saved = two.run(save)[0]
    assert b"nbddp" not in saved
    assert type(torch.load(io.BytesIO(saved), weights_only=False)) is nn.Sequential


@pytest.mark.parametrize("options", [{}, {"higher_order": True}, {"sync_batchnorm": True}])
def test_nothing_is_left_on_the_model_and_nothing_outlives_the_wrapper(three, options):
    def check():
        model = mlp(nn.BatchNorm1d(6))
        before = [set(vars(part)) for part in (*model.modules(), *model.parameters())]
        gc.disable()
        try:
            net = fit(*nbddp.prepare(model, loader(14, 7), **options))
            assert pickle.loads(pickle.dumps(vars(net)["_nbddp"])).items() >= options.items()
            gone, net = weakref.ref(net), None
            assert gone() is None
        finally:
            gc.enable()
        assert before == [set(vars(part)) for part in (*model.modules(), *model.parameters())]
        assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
        if nbddp.rank() == 1:
            model(torch.randn(2, 4).double()).sum().backward()
        dist.barrier()

    three.quietly(check)


def test_preparing_again_and_unwrapping(two):
    def check():
        model = mlp()
        net = nbddp.prepare(nn.DataParallel(model), higher_order=True, bucket_cap_mb=3)
        assert net.module is model and nbddp.prepare(net) is net and nbddp.prepare(net, higher_order=True) is net
        assert nbddp.prepare(compiled := torch.compile(net, backend="eager")) is compiled
        again = nbddp.prepare(net, sync_batchnorm=True)
        assert again.module is model and again.bucket_bytes_cap == 3 << 20
        assert vars(again)["_nbddp"] == {"higher_order": True, "sync_batchnorm": True}
        rewrapped = nbddp.prepare(DistributedDataParallel(model, find_unused_parameters=True))
        assert rewrapped.module is model and rewrapped.find_unused_parameters
        assert not vars(nbddp.prepare(torch.compile(mlp(), backend="eager")))["_nbddp"]["higher_order"]
        one, other = nbddp.prepare(model, model)
        assert one is other

    two.quietly(check)


def test_replicas_start_equal_even_with_nothing_to_train(two):
    def weights():
        torch.manual_seed(nbddp.rank())
        student, teacher = nbddp.prepare(mlp(), mlp().requires_grad_(False))
        return [net[0].weight.tolist() for net in (student, teacher)]

    first, second = two.quietly(weights)
    assert first == second


def test_a_temporary_wrapper_still_averages(two):
    def gradient():
        model = nn.Linear(1, 1)
        nbddp.prepare(model)(torch.full((1, 1), nbddp.rank() + 1.0)).sum().backward()
        return model.weight.grad.item()

    assert two.quietly(gradient) == [1.5, 1.5]


@pytest.mark.parametrize("options", [{}, {"higher_order": True}, {"sync_batchnorm": True}, {"static_graph": True}])
def test_evaluation_needs_no_other_rank_and_is_the_same_on_all(three, options):
    def outputs():
        net, batches = nbddp.prepare(mlp(nn.BatchNorm1d(6)), loader(24), **options)
        x = torch.randn(5, 4).double()
        fit(net, batches)
        with torch.no_grad():
            result = net.eval()(x).tolist()
        for context in (torch.no_grad, torch.inference_mode):
            for training in (False, True):
                if nbddp.rank() == 1:
                    with context():
                        net.train(training)(x)
        fit(net.train(), batches)
        return result, {name: value.tolist() for name, value in net.state_dict().items()}

    first, *others = three.quietly(outputs)
    assert others == [first, first]


def test_a_forgotten_no_grad_does_not_hang_on_uneven_shards(three):
    def count():
        net, batches = nbddp.prepare(mlp(nn.BatchNorm1d(6)), loader(24))
        fit(net, batches, epochs=1)
        seen = sum(len(net.eval()(x)) for x, _ in nbddp.shard(loader(4, 1)))
        fit(net.train(), batches)
        return sum(nbddp.gather(seen))

    assert three.quietly(count) == [4, 4, 4]


def test_join_still_works(two):
    def weights():
        net = nbddp.prepare(mlp(nn.BatchNorm1d(6)))
        with net.join():
            fit(net, loader(8 + 8 * nbddp.rank(), 4), epochs=1)
        return net[0].weight.tolist()

    first, second = two.run(weights)
    assert first == second


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_plain_process_is_a_world_of_one():
    model, batches = mlp(), loader()
    net, split = nbddp.prepare(nn.DataParallel(model), batches, find_unused_parameters=True)
    assert net is model and b"nbddp" not in pickle.dumps(model) and not hasattr(mlp(), "no_sync")
    x = torch.ones(1, 4).double()
    assert torch.jit.script(model)(x) == torch.compile(model, backend="eager")(x) == model(x)
    with net.no_sync():
        assert sum(mse(net(x), y).ndim + split.global_samples for x, y in split) == 37
    assert (nbddp.rank(), nbddp.local_rank(), nbddp.world_size()) == (0, 0, 1)


class OwnSplit(DistributedSampler):
    pass


BAD = {
    "nothing": (lambda: (), "at least one"),
    "a number": (lambda: (mlp(), 3), "argument 2, of type int"),
    "an optimizer": (lambda: (torch.optim.SGD(mlp().parameters()),), "need no preparing"),
    "a dataset": (lambda: (points(),), "DataLoader first"),
    "a class": (lambda: (nn.Linear,), "Pass an instance"),
    "a list": (lambda: ([mlp(), mlp()],), "one by one"),
    "a shard": (lambda: (nbddp.shard(loader()),), "ready to use"),
    "on one rank only": (lambda: (None if nbddp.rank() else mlp(),), "on rank 1: argument 1"),
    "lazy": (lambda: (nn.LazyLinear(2),), "Run one batch"),
    "meta": (lambda: (nn.Linear(2, 2, device="meta"),), "meta device"),
    "other kinds": (lambda: (loader() if nbddp.rank() else mlp(),), "rank 0: a model; rank 1: a loader"),
    "other counts": (lambda: (mlp(), mlp())[nbddp.rank() :], "arguments differ"),
    "other shapes": (lambda: (nn.Linear(2, 2 + nbddp.rank()),), "rank 1: weight (3, 2)"),
    "frozen on one rank": (lambda: (mlp().requires_grad_(nbddp.rank() == 0),), "trainable"),
    "other lengths": (lambda: (loader(10 + nbddp.rank()),), "rank 0: 10; rank 1: 11"),
    "other batch sizes": (lambda: (loader(10, 2 + nbddp.rank()),), "batch size"),
    "split by hand": (lambda: (DataLoader(Subset(points(), range(nbddp.rank(), 8, 2))),), "splits the data itself"),
    "split by its sampler": (lambda: (DataLoader(range(9), sampler=OwnSplit(range(9))),), "OwnSplit already splits"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_arguments(two, name):
    arguments, said = BAD[name]
    assert said in two.error(lambda: nbddp.prepare(*arguments()))


def test_bad_options(two):
    assert "'higher_ordr' is an option neither" in two.error(lambda: nbddp.prepare(mlp(), higher_ordr=True))
    assert "options differ" in two.error(lambda: nbddp.prepare(mlp(), higher_order=nbddp.rank() == 1))
    assert "TorchScript" in two.error(lambda: nbddp.prepare(torch.jit.script(nn.BatchNorm1d(2)), sync_batchnorm=True))
    with pytest.raises(TypeError, match="higher_ordr"):
        nbddp.prepare(mlp(), higher_ordr=True)


def test_a_sharded_model_is_refused(two):
    def prepare():
        from torch.distributed.fsdp import fully_shard

        nbddp.prepare(fully_shard(mlp(), mesh=dist.init_device_mesh("cpu", (2,))))

    assert "sharded" in two.error(prepare)


def test_different_data_on_each_rank_gives_a_notice(two):
    two.run(lambda: nbddp.prepare(DataLoader(torch.arange(8)[nbddp.rank() :: 2])) and None)
    assert len(two.notices) == 1 and "different data" in two.notices[0]
