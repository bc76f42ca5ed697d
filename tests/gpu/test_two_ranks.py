"""Two ranks, on one GPU over gloo or on two over NCCL."""

import pytest

MODEL = """
import copy
model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double(), torch.randn(8, 4).double()
alone = copy.deepcopy(model)
def step(net, rows):
    opt = torch.optim.SGD(net.parameters(), 0.1)
    opt.zero_grad(); net(rows).square().mean().backward(); opt.step()
def gap():
    return max((a - b).abs().max().item() for a, b in zip(model.parameters(), alone.parameters(), strict=True))
"""
STEP = "step(net, x[rank::2].to(device))"


@pytest.mark.parametrize("wrap", ["DDP(model.to(device), device_ids=[device])", "nbddp.prepare(model)"])
def test_two_ranks_end_where_one_process_does(two_ranks, wrap):
    two_ranks.run(MODEL)
    assert two_ranks.run(f"%%ddp\nnet = {wrap}\n{STEP}").notices == ""
    two_ranks.run("%ddp restart")
    two_ranks.run(f"%%ddp\n{STEP}")
    two_ranks.run("step(alone, x); step(alone, x)")
    assert two_ranks.value("gap()") < 1e-12


def test_the_notebooks_gpu_means_each_ranks_own(two_ranks):
    two_ranks.run("there = torch.device('cuda:0'); tensor = torch.ones(1, device=there)")
    assert two_ranks.on_ranks("there == tensor.device == device == torch.ones(1).cuda().device") == [True, True]


def test_gpu_noise_differs_by_rank_and_follows_the_notebooks_seed(two_ranks):
    draws = []
    for _ in range(2):
        two_ranks.run("torch.manual_seed(5);")
        draws.append(two_ranks.on_ranks("torch.rand(1, device=device).item()"))
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]


def test_a_stopped_training_loop_keeps_its_progress(two_ranks):
    two_ranks.run(MODEL)
    loop = f"%%ddp\nnet = nbddp.prepare(model)\n{STEP}\nprint('train' + 'ing')\nwhile True: {STEP}"
    assert two_ranks.fail(loop, interrupt_on="[rank 1] training").notices == ""
    assert two_ranks.value("gap()") > 0
    two_ranks.run("alone = copy.deepcopy(model); step(alone, x)")
    two_ranks.run(f"%%ddp\n{STEP}")
    assert two_ranks.value("gap()") < 1e-12


def test_a_collective_that_a_rank_never_enters_is_diagnosed(two_ranks):
    failed = two_ranks.fail(
        "%%ddp\nvalue = torch.ones(1, device=device)\nif rank == 0: dist.all_reduce(value); value.item()"
    )
    assert "all_reduce" in failed.said
    assert two_ranks.on_ranks("nbddp.mean(rank)") == [0.5, 0.5]


def test_lightning_and_accelerate_use_each_ranks_gpu(two_ranks):
    for library in ("lightning", "accelerate"):
        pytest.importorskip(library)
    two_ranks.run(MODEL + "import lightning as L\nfrom accelerate import Accelerator")
    two_ranks.run(f"%%ddp\nfabric = L.Fabric(); fabric.launch()\nnet = fabric.setup(model)\n{STEP}")
    two_ranks.run(f"%%ddp\naccelerator = Accelerator()\nnet = accelerator.prepare(model)\n{STEP}")
    assert two_ranks.on_ranks("fabric.device == accelerator.device == device") == [True, True]
    two_ranks.run("step(alone, x); step(alone, x)")
    assert two_ranks.value("gap()") < 1e-12


def test_rank_1_takes_no_memory_on_gpu_0(two_gpus):
    two_gpus.run(
        "%%ddp\nfor _ in range(20): nbddp.log(loss=torch.ones((), device=device)); dist.barrier(); time.sleep(0.1)"
    )
    assert two_gpus.on_ranks("torch._C._cuda_hasPrimaryContext(1 - rank)") == [False, False]


def test_fsdp_comes_back_whole_and_is_sharded_again_on_new_ranks(two_gpus):
    two_gpus.run(MODEL + "from torch.distributed.fsdp import fully_shard")
    two_gpus.run(f"%%ddp\nfully_shard(model[0]); net = fully_shard(model)\n{STEP}")
    two_gpus.run("%ddp restart")
    two_gpus.run(f"%%ddp\n{STEP}")
    two_gpus.run("step(alone, x); step(alone, x)")
    assert two_gpus.value("gap()") < 1e-12


def test_changing_the_visible_gpus_changes_the_pool(fresh):
    two_gpus = fresh()
    uuid = "str(torch.cuda.get_device_properties(device).uuid)"
    second = two_gpus.on_ranks(uuid)[1]
    two_gpus.run(f"os.environ['CUDA_VISIBLE_DEVICES'] = 'GPU-{second}'")
    assert two_gpus.on_ranks(uuid) == [second]


def test_batch_statistics_are_those_of_one_process(two_gpus):
    two_gpus.run(MODEL.replace("nn.Tanh()", "nn.BatchNorm1d(8)"))
    assert two_gpus.run(f"%%ddp\nnet = nbddp.prepare(model, sync_batchnorm=True)\n{STEP}").notices == ""
    two_gpus.run("step(alone, x)")
    assert two_gpus.value("gap()") < 1e-6
