"""The GPU path through a real kernel and real ranks, with a pretend CUDA that records what is asked of it."""

import os
from pathlib import Path

import pytest
from kernel import Notebook


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretend")
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent / "pretend"), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "PRETEND_LOG": str(folder / "log"), "CUDA_VISIBLE_DEVICES": None}
    # Importing Lightning sets this, and a CUDA build of torch would then try to use the pretend GPUs.
    notebook = Notebook(folder, env | {"PYTORCH_NVML_BASED_CUDA_CHECK": None})
    notebook.run("%load_ext nbddp\nimport nbddp, os, time, torch, torch.distributed as dist")
    yield notebook
    assert notebook.close() == []


@pytest.fixture
def gpus(kernel):
    (kernel.cwd / "log").write_text("")
    return kernel


def calls(nb, rank):
    lines = (line.partition(" ") for line in (nb.cwd / "log").read_text().splitlines())
    return [call for who, _, call in lines if who == str(rank)]


def test_a_rank_takes_its_gpu_then_joins_and_only_then_unpickles(gpus):
    gpus.run("""
        class Witness:
            def __setstate__(self, state):
                __import__("sitecustomize").note("unpickle")
        witness = Witness(); witness.state = 1
        first, text = torch.device("cuda:0"), "cuda:0"
    """)
    assert gpus.run("%%ddp --devices 3,1\nwitness;").notices == ""
    for rank, own in enumerate(["cuda:3", "cuda:1"]):
        expected = [f"set_device {own}", f"init nccl {own} p2p_disable=None", "unpickle", f"synchronize {own}"]
        assert calls(gpus, rank)[:4] == expected
    assert calls(gpus, "server") == []
    assert gpus.on_ranks("str(device), str(first), text") == [(own, own, "cuda:0") for own in ("cuda:3", "cuda:1")]
    seeds = gpus.on_ranks("torch.cuda.default_generators[device.index].initial_seed()")
    assert seeds[0] != seeds[1]


def test_ranks_that_share_a_gpu_use_gloo(gpus):
    gpus.run("%ddp restart --devices 0,0")
    assert calls(gpus, 1)[-2:] == ["set_device cuda:0", "init gloo None p2p_disable=None"]


def test_what_an_aborted_collective_may_have_spoilt_is_held_back(gpus):
    gpus.run("""
        model = torch.nn.Linear(1, 1, bias=False); torch.nn.init.zeros_(model.weight)
        opt, steps = torch.optim.Adam(model.parameters(), 1.0), []
    """)
    stopped = gpus.fail(
        """
        %%ddp --devices 0,1
        net = torch.nn.parallel.DistributedDataParallel(model)
        (-net(torch.ones(1))).sum().backward(); opt.step(); steps.append(1)
        if rank:
            time.sleep(1); print("wait" + "ing"); time.sleep(600)
        dist.all_reduce(torch.ones(1))
        """,
        interrupt_on="waiting",
    )
    assert stopped.ename == "KeyboardInterrupt", stopped.text
    assert "abort" in calls(gpus, 0) and "abort" in calls(gpus, 1)
    assert "%ddp pull" in stopped.notices
    assert gpus.value("model.weight.item(), len(opt.state), steps") == (0.0, 0, [1])
    assert gpus.on_ranks("model.weight.item(), nbddp.gather(rank)") == [(0.0, [0, 1])] * 2
    assert "may be garbage" in gpus.run("%ddp pull model").notices
    assert gpus.value("model.weight.item()") == pytest.approx(1.0)


def test_broken_peer_to_peer_is_tried_once_more_without_it(gpus):
    gpus.run("%ddp stop")
    gpus.run("os.environ.update(NCCL_PRETEND='broken p2p', CUDA_VISIBLE_DEVICES='GPU-aa,GPU-bb')")
    assert "NCCL_P2P_DISABLE=1" in gpus.run("%%ddp\npass").notices
    tries = [call for call in calls(gpus, 0) + calls(gpus, 1) if call.startswith("init")]
    assert tries.count("init nccl cuda:0 p2p_disable=1") == 1
    assert any(call.endswith("None") for call in tries)
    assert gpus.on_ranks("str(device)") == ["cuda:0", "cuda:1"]
    assert gpus.value("os.environ.get('NCCL_P2P_DISABLE')") is None


def test_the_doctor_gives_a_cure_when_nccl_cannot_start(gpus):
    gpus.run("os.environ['NCCL_PRETEND'] = 'broken'")
    report = gpus.run("%ddp doctor").said
    assert "FAIL  start" in report and "unhandled system error" in report and "NCCL_DEBUG=INFO" in report
    assert "1 of these checks failed" in report
