"""FSDP2, DTensor and checkpoints. Each rank has a part of a batch, and one process with all of it must agree."""

import pytest

pytestmark = pytest.mark.slow

SETUP = """
import copy
from torch.distributed.fsdp import fully_shard, FSDPModule
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2)])
        self.head = nn.Linear(5, 1)  # one row, so that rank 1's shard is empty
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)
model, x, y = Net(), torch.randn(12, 5), torch.randn(12, 1)
alone = copy.deepcopy(model)
def train(net, opt, steps, part=slice(None)):
    for _ in range(steps):
        opt.zero_grad()
        nn.functional.mse_loss(net(x[part]), y[part]).backward()
        opt.step()
def gap():
    return max((a - b).abs().max().item() for a, b in zip(model.parameters(), alone.parameters(), strict=True))
"""
SHARD = """
%%ddp
for layer in model.layers:
    fully_shard(layer)
fully_shard(model)
opt = torch.optim.Adam(model.parameters(), 0.05)
train(model, opt, 2, slice(rank, None, world_size))
"""
CONTINUE = "%%ddp\ntrain(model, opt, 2, slice(rank, None, world_size))"


@pytest.fixture
def sharded(nb):
    nb.run(SETUP)
    assert nb.run(SHARD).notices == ""
    nb.run("own = torch.optim.Adam(alone.parameters(), 0.05); train(alone, own, 2)")
    return nb


def test_the_whole_plain_model_comes_back(sharded):
    assert sharded.value("gap()") < 1e-5
    assert sharded.value("type(model) is Net and {type(p) for p in model.parameters()} == {nn.Parameter}")
    assert sharded.value("torch.allclose(copy.deepcopy(model)(x), alone(x), atol=1e-5)")
    sharded.run("torch.save(model, 'whole.pt'); alone.load_state_dict(model.state_dict())")
    assert sharded.value("vars(model).keys() == vars(alone).keys()")


def test_the_same_cell_runs_twice(sharded):
    assert sharded.run(SHARD).notices == ""
    sharded.run("train(alone, torch.optim.Adam(alone.parameters(), 0.05), 2)")
    assert sharded.value("gap()") < 1e-5


def test_other_options_for_a_sharded_model_are_pointed_out(sharded):
    assert "keeps its first" in sharded.run("%%ddp\nfully_shard(model, reshard_after_forward=False);").notices


def test_a_plain_cell_can_change_and_train_a_sharded_model(sharded):
    sharded.run("""
        calls = []
        model.register_forward_hook(lambda *_: calls.append(1))
        train(model, opt, 1); train(alone, own, 3)
    """)
    assert sharded.run(CONTINUE).notices == ""
    assert sharded.value("gap()") < 1e-5
    assert sharded.value("len(calls)") == 3


@pytest.mark.parametrize("replace", ["%ddp restart", "%ddp restart -n 3", "%%ddp\nif rank: os._exit(1)"])
def test_new_ranks_shard_the_model_and_its_optimizer_again(sharded, replace):
    sharded.run("weight = model.head.weight; model.eval()")
    sharded.attempt(replace)
    assert set(sharded.on_ranks("isinstance(model, FSDPModule)")) == {True}
    assert sharded.run(CONTINUE).notices == ""
    sharded.run("train(alone, own, 2)")
    assert sharded.value("gap()") < 1e-5
    assert sharded.value("weight is model.head.weight is opt.param_groups[0]['params'][-2]")
    assert sharded.value("torch.allclose(opt.state[weight]['exp_avg'], own.state[alone.head.weight]['exp_avg'])")


def test_a_rank_that_dies_does_not_leave_a_model_that_is_half_trained(sharded):
    failed = sharded.fail(CONTINUE + "\nif rank: os._exit(1)")
    assert sharded.value("gap()") < 1e-5, failed.said
    assert "`model`" in failed.notices
    sharded.run(CONTINUE)
    sharded.run("train(alone, own, 2)")
    assert sharded.value("gap()") < 1e-5


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_hook"])
@pytest.mark.parametrize("who", ["True", "rank == 1"])
def test_training_goes_on_after_a_stop_in_the_middle_of_a_step(sharded, hook, who):
    sharded.fail(
        f"""
        %%ddp
        def wait(*_):
            if {who}:
                print("wait" + "ing"); time.sleep(600)
        with model.layers[1][0].{hook}(wait):
            train(model, opt, 1, slice(rank, None, world_size))
        """,
        interrupt_on="[rank 1] waiting",
    )
    assert sharded.value("gap()") < 1e-5
    assert sharded.run(CONTINUE).notices == ""
    sharded.run("train(alone, own, 2)")
    assert sharded.value("gap()") < 1e-5


def test_a_distributed_checkpoint_is_saved_and_loaded(sharded):
    sharded.run("""
        %%ddp
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        weights, moments = get_state_dict(model, opt)
        dcp.save({"model": weights, "opt": moments}, checkpoint_id="saved")
    """)
    assert sharded.value("torch.equal(weights['layers.0.0.weight'], model.layers[0][0].weight)")
    sharded.run(CONTINUE)
    assert sharded.value("gap()") > 1e-3
    sharded.run("""
        %%ddp
        weights, moments = get_state_dict(model, opt)
        dcp.load({"model": weights, "opt": moments}, checkpoint_id="saved")
        set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=moments)
    """)
    assert sharded.value("gap()") < 1e-5
    sharded.run(CONTINUE)
    sharded.run("train(alone, own, 2)")
    assert sharded.value("gap()") < 1e-5


def test_dtensors_come_back_whole_however_they_are_split(nb):
    nb.run("whole = torch.arange(15.0).view(5, 3)")
    cell = nb.run("""
        %%ddp
        from torch.distributed.tensor import Partial, Replicate, Shard, DTensor, distribute_tensor, init_device_mesh
        mesh = init_device_mesh("cpu", (world_size,))
        parts = [distribute_tensor(whole, mesh, [how]) for how in (Shard(0), Shard(1), Replicate())]
        parts.append(parts[0].redistribute(mesh, [Replicate()], async_op=True))
        partial = DTensor.from_local(whole, mesh, [Partial()])
    """)
    assert cell.notices == ""
    assert nb.value("[type(part) is torch.Tensor and torch.equal(part, whole) for part in parts]") == [True] * 4
    assert "full_tensor" in nb.fail("partial + 1").text
    nb.run("parts[0] += 1")
    assert nb.on_ranks("parts[0].to_local()[0, 0].item()") == [1.0, 10.0]


def test_a_layer_added_to_a_sharded_model_is_pointed_out_and_a_restart_shards_it(sharded):
    sharded.run("model.head = nn.Linear(5, 1); alone = copy.deepcopy(model)")
    assert "newer than its sharding, such as head.bias" in sharded.run("%%ddp\nmodel(x);").notices
    sharded.run("%ddp restart")
    sharded.run("opt = torch.optim.SGD(model.parameters(), 0.1)")
    assert sharded.run(CONTINUE).notices == ""
    sharded.run("train(alone, torch.optim.SGD(alone.parameters(), 0.1), 2)")
    assert sharded.value("gap()") < 1e-5


def test_tensor_parallelism_runs_twice_and_on_new_ranks(nb):
    nb.run(SETUP + "model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)); alone = copy.deepcopy(model)")
    for then in ("pass", "%ddp restart", "pass"):
        cell = nb.run("""
            %%ddp
            from torch.distributed.tensor import init_device_mesh
            from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
            parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
            train(model, torch.optim.SGD(model.parameters(), 0.1), 2)
        """)
        assert cell.notices == ""
        nb.run("train(alone, torch.optim.SGD(alone.parameters(), 0.1), 2)")
        assert nb.value("gap() < 1e-5 and torch.allclose(model(x), alone(x), atol=1e-5)")
        nb.run(then)


def test_fsdp_over_tensor_parallelism_comes_back_whole(nb):
    nb.run(SETUP)
    nb.run("""
        model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
        alone = copy.deepcopy(model)
        train(alone, torch.optim.SGD(alone.parameters(), 0.1), 2)
    """)
    nb.run("""
        %%ddp -n 4
        from torch.distributed.tensor import init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
        train(model, torch.optim.SGD(model.parameters(), 0.1), 2, slice(mesh["dp"].get_local_rank(), None, 2))
    """)
    assert nb.value("gap()") < 1e-5
    assert nb.value("torch.allclose(model(x), alone(x), atol=1e-5)")
    nb.run("%ddp restart -n 2")
    assert "call fully_shard on it again" in nb.run("%%ddp\nmodel(x);").notices
