"""Each case pins one behaviour of real CUDA or NCCL, in plain torch. Run with: ./run python -m pytest selftest.py

pytest's own process never starts CUDA. Every case runs in forks of it, which is far quicker than importing torch anew.
"""

import contextlib
import copy
import ctypes
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch._dynamo  # optimizers import it, which would take seconds in every fork
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

if "GPUSIM_STATE" not in os.environ:
    pytest.exit("Start pytest through `run`.", 2)

SECOND = 10**9  # in cycles of torch.cuda._sleep
STATE = Path(os.environ["GPUSIM_STATE"])


def in_forks(*functions, env=None, patience=120):
    def child(function, report):
        try:
            os.environ.update(env or {})
            torch.set_num_threads(1)
            function()
            report.send("")
        except BaseException:
            report.send(traceback.format_exc())
        time.sleep(patience)  # peers may still need this one

    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in functions]
    children = [context.Process(target=child, args=(f, pipe[1])) for f, pipe in zip(functions, pipes, strict=True)]
    for process, (_, report) in zip(children, pipes, strict=True):
        process.start()
        report.close()
    try:
        waiting = [pipe[0] for pipe in pipes]
        while waiting:
            ready = multiprocessing.connection.wait(waiting, patience)
            assert ready, "a process hangs"
            waiting.remove(ready[0])
            if failure := ready[0].recv():
                pytest.fail(failure, pytrace=False)
    finally:
        for process in children:
            process.kill()
            process.join()


def alone(**env):
    return lambda body: lambda: in_forks(body, env=env)


def on_two_ranks(gpus=(0, 1), **env):
    def decorate(body):
        def rank_main(rank, meeting):
            torch.cuda.set_device(gpus[rank])
            device = torch.device("cuda", gpus[rank]) if len(set(gpus)) == 2 else None
            dist.init_process_group("nccl", f"file://{meeting}", rank=rank, world_size=2, device_id=device)
            body(rank)

        def case(tmp_path):
            ranks = [lambda rank=rank: rank_main(rank, tmp_path / "store") for rank in range(2)]
            in_forks(*ranks, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", **env})

        return case

    return decorate


def is_stuck():
    time.sleep(1)
    return not torch.cuda.current_stream().query()


def contexts():
    return [gpu for gpu in range(2) if (STATE / f"gpu{gpu}/{os.getpid()}").exists()]


def nvml_used(gpu):
    nvml, handle, memory = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
    assert nvml.nvmlDeviceGetHandleByIndex_v2(gpu, ctypes.byref(handle)) == 0
    assert nvml.nvmlDeviceGetMemoryInfo(handle, memory) == 0
    return memory[2]


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))


def train(net, x, **options):
    optimizer = torch.optim.Adam(net.parameters(), 0.01, **options)
    for _ in range(3):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
    return net.state_dict()


# Devices and contexts


@alone()
def test_counting_gpus_starts_no_cuda_but_asking_for_availability_does():
    started = STATE / f"started/{os.getpid()}"
    assert torch.cuda.device_count() == 2 and not started.exists()
    assert torch.cuda.is_available() and started.exists() and contexts() == []


@alone()
def test_only_the_gpu_in_use_gets_a_context():
    torch.cuda.set_device(1)
    nn.Linear(2, 2).cuda()(torch.ones(2).pin_memory().cuda()).sum().backward()
    assert contexts() == [1] and not torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.parametrize(("visible", "gpus"), [("1", [1]), ("1,0", [1, 0]), ("0,7,1", [0]), ("", []), ("uuid", [1])])
def test_visible_devices_are_renumbered(visible, gpus):
    def body():
        uuids = torch.cuda._raw_device_uuid_nvml()
        os.environ["CUDA_VISIBLE_DEVICES"] = uuids[1] if visible == "uuid" else visible
        assert torch._C._cuda_getDeviceCount() == len(gpus)
        assert [f"GPU-{torch.cuda.get_device_properties(i).uuid}" for i in range(len(gpus))] == [uuids[i] for i in gpus]

    in_forks(body)


@alone()
def test_visible_devices_are_read_once():
    torch.cuda.init()
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    assert torch.ones(1, device="cuda:1").item() == 1


@alone()
def test_cuda_is_unusable_in_a_fork_made_after_it_started():
    ctypes.CDLL("libcuda.so.1").cuInit(0)  # behind torch's back, so that its own guard does not answer first

    def child():
        with pytest.raises(RuntimeError, match="initialization"):
            torch.ones(1, device="cuda")

    in_forks(child)


@alone()
def test_a_new_thread_starts_on_gpu_0():
    torch.cuda.set_device(1)
    thread = threading.Thread(target=lambda: torch.ones(1, device="cuda"))
    thread.start(), thread.join()
    assert contexts() == [0, 1]


# Memory


@alone(GPUSIM_MEMORY_MIB="512")
def test_running_out_of_memory_can_be_recovered_from():
    held = torch.empty(300 << 20, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(held)
    del held
    torch.empty(400 << 20, dtype=torch.uint8, device="cuda")


def test_memory_is_shared_between_processes_and_freed_by_death():
    def second():
        assert nvml_used(1) > 300 << 20

    def first():
        held = torch.empty(300 << 20, dtype=torch.uint8, device="cuda:1")  # noqa: F841
        in_forks(second)

    in_forks(first)
    assert nvml_used(1) == 0


# Kernels


@alone()
def test_devices_do_not_mix_except_for_scalars_and_indices():
    x = torch.ones(2, device="cuda")
    for other in (torch.ones(2), torch.ones(2, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    assert (x + torch.tensor(1))[torch.tensor([0])].to("cuda:1", torch.double).tolist() == [2]


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_training_matches_the_cpu(options, busy):
    def body():
        net, x = small_net().double(), torch.randn(4, 1, 4, 4).double()
        on_gpu, there = copy.deepcopy(net).cuda(), x.cuda()
        torch.cuda._sleep(SECOND * busy)
        assert_close(train(on_gpu, there, **options), train(net, x, **options), check_device=False)

    in_forks(body)


LAYERS = {
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
    "lstm": lambda: nn.LSTM(4, 3),
    "gru": lambda: nn.GRU(4, 3),
    "rms norm": lambda: nn.RMSNorm(4),
    "depthwise": lambda: nn.Conv1d(2, 2, 3, groups=2),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_has_the_cpus_gradients(layer):
    def gradients(module, x):
        output = module(x.requires_grad_())
        output = output[0] if isinstance(output, tuple) else output
        return torch.autograd.grad(output.sin().sum(), [x, *module.parameters()])

    def body():
        module, x = LAYERS[layer](), torch.randn(3, 2, 4)
        assert_close(gradients(copy.deepcopy(module).cuda(), x.cuda()), gradients(module, x), check_device=False)

    in_forks(body)


@alone()
def test_the_gradient_scaler_skips_a_step_that_overflows():
    net, scaler = small_net().cuda(), torch.amp.GradScaler(init_scale=2.0**40, backoff_factor=2.0**-32)
    optimizer, before = torch.optim.SGD(net.parameters(), 0.1), net[0].weight.clone()
    for steps in (False, True):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            output = net(torch.randn(4, 1, 4, 4, device="cuda"))
            scaler.scale(F.cross_entropy(output.softmax(1), torch.arange(4, device="cuda") % 3)).backward()
        scaler.step(optimizer), scaler.update()
        assert output.dtype == torch.half and torch.equal(before, net[0].weight) != steps


@alone()
def test_a_gpu_has_a_generator_of_its_own():
    x, on_cpu, on_gpu = torch.ones(99, device="cuda"), torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = F.dropout(x), F.dropout(x)
    torch.cuda.set_rng_state(on_gpu)
    assert torch.equal(first, F.dropout(x)) and not torch.equal(first, second)
    assert torch.equal(on_cpu, torch.get_rng_state())


@alone()
def test_a_bad_index_is_reported_late_and_for_good():
    x = torch.ones(2, device="cuda")
    picked = x[torch.tensor([9], device="cuda")]
    for later in (picked.item, x.sum, torch.cuda.synchronize):
        with pytest.raises(RuntimeError, match="device-side assert"):
            later()


@alone()
def test_a_fault_can_be_ordered():
    x = torch.ones(2, device="cuda")
    ctypes.CDLL(None).gpusim_fault(700)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x + 1


@alone()
def test_a_bad_shape_is_reported_at_once_and_harms_nothing():
    x = torch.ones(2, 3, device="cuda")
    torch.cuda._sleep(SECOND // 2)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x @ x
    assert x.sum().item() == 6


@alone()
def test_a_kernel_that_is_not_simulated_fails_loudly():
    with pytest.raises(RuntimeError, match="gpusim"):
        torch._masked_scale(torch.ones(2, device="cuda"), torch.ones(2, dtype=torch.uint8, device="cuda"), 2).tolist()


# Streams


@alone()
def test_the_host_runs_ahead_of_the_gpu():
    x = torch.ones(2, device="cuda")
    torch.cuda._sleep(2 * SECOND)
    arriving = (x * 2).add_(1).to("cpu", non_blocking=True)
    assert not torch.cuda.current_stream().query() and arriving.is_pinned() and arriving.tolist() != [3, 3]
    torch.cuda.synchronize()
    assert arriving.tolist() == [3, 3]


@alone()
def test_streams_are_independent_until_one_waits():
    x, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2 * SECOND)
        x += 1
    assert x.item() == 0
    torch.cuda.current_stream().wait_stream(side)
    assert x.item() == 1


@pytest.mark.parametrize("disturbed", [False, True])
def test_another_threads_query_spoils_a_capture(disturbed):
    def body():
        t, event = torch.ones(1, device="cuda"), torch.cuda.Event()
        event.record()
        refused = pytest.raises(RuntimeError, match="captur") if disturbed else contextlib.nullcontext()
        with refused, torch.cuda.graph(torch.cuda.CUDAGraph()), ThreadPoolExecutor(1) as thread:
            t += 1
            assert (thread.submit(event.query if disturbed else int).exception() is not None) == disturbed
        assert t.item() == 1

    in_forks(body)


@alone()
def test_a_signal_does_not_end_a_wait():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    torch.cuda._sleep(0)
    start = time.monotonic()
    torch.cuda._sleep(2 * SECOND)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.7)
        torch.cuda.synchronize()
    assert time.monotonic() - start >= 2


# NCCL


@on_two_ranks()
def test_collectives_give_their_results(rank):
    def own(dtype=torch.float):
        return torch.tensor([1 + rank, 3 + rank], dtype=dtype, device="cuda")

    for dtype in (torch.half, torch.bfloat16, torch.double, torch.long):
        dist.all_reduce(x := own(dtype))
        assert x.tolist() == [3, 7]
    dist.all_reduce(x := own(), dist.ReduceOp.AVG)
    assert x.tolist() == [1.5, 3.5]
    dist.broadcast(x := own(), 1)
    assert x.tolist() == [2, 4]
    dist.reduce(x := own(), 0, dist.ReduceOp.MAX)
    assert x.tolist() == [2, 4]
    dist.reduce_scatter(x := own()[:1], list(own().split(1)))
    assert x.item() == [3, 7][rank]
    dist.all_to_all_single(x := own(), own())
    assert x.tolist() == [[1, 2], [3, 4]][rank]
    dist.all_gather_object(everyone := [None, None], "x" * (rank << 21))
    assert [len(text) for text in everyone] == [0, 1 << 21]
    dist.gather_object(rank, everyone if rank == 0 else None)
    assert rank or everyone == [0, 1]
    dist.barrier()
    assert contexts() == [rank]


@on_two_ranks()
def test_grouped_sends_and_receives_proceed_together(rank):
    own, other = torch.full((1 << 20,), rank, device="cuda"), torch.empty(1 << 20, dtype=torch.long, device="cuda")
    swap = [dist.P2POp(dist.isend, own, 1 - rank), dist.P2POp(dist.irecv, other, 1 - rank)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    assert other.eq(1 - rank).all()


@on_two_ranks()
def test_a_subgroup_is_split_from_its_parent(rank):
    groups = [dist.new_group([0]), dist.new_group([1]), dist.new_group([0, 1])]
    for group, total in ((groups[rank], 1), (groups[2], 2)):
        dist.all_reduce(x := torch.ones(1, device="cuda"), group=group)
        assert x.item() == total


@on_two_ranks()
def test_a_missing_peer_blocks_the_stream_until_an_abort_leaves_garbage(rank):
    if rank == 0:
        dist.all_reduce(x := torch.ones(1, device="cuda"))
        later = x + 1
        assert is_stuck()
        threading.Timer(0.5, dist.distributed_c10d._abort_process_group).start()
        assert later.item() not in (2, 3)


@on_two_ranks()
def test_an_abort_does_not_end_a_long_kernel(rank):
    start = time.monotonic()
    torch.cuda._sleep(2 * SECOND)
    dist.all_reduce(torch.ones(1, device="cuda"))
    dist.distributed_c10d._abort_process_group()
    assert time.monotonic() - start >= 2


@on_two_ranks()
def test_collectives_that_differ_hang(rank):
    dist.all_reduce(torch.ones(1 + rank, device="cuda"))
    assert is_stuck()


@on_two_ranks(GPUSIM_MISMATCH_ENDS="1")
def test_collectives_that_differ_may_end_with_garbage(rank):
    dist.all_reduce(x := torch.ones(1 + rank, device="cuda"))
    assert x[0].item() != 2


@on_two_ranks(gpus=(0, 0))
def test_two_ranks_cannot_share_a_gpu(rank):
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected"):
        dist.all_reduce(torch.ones(1, device="cuda"))


@on_two_ranks(GPUSIM_BROKEN_P2P="1")
def test_a_broken_link_hangs_the_first_collective(rank):
    dist.all_reduce(torch.ones(1, device="cuda"))
    assert is_stuck()


@on_two_ranks(GPUSIM_BROKEN_P2P="1", NCCL_P2P_DISABLE="1")
def test_a_broken_link_is_avoided_without_peer_to_peer(rank):
    dist.all_reduce(x := torch.ones(1, device="cuda"))
    assert x.item() == 2


def ddp_matches_one_cpu_process(rank):
    net, x = small_net().double(), torch.randn(8, 1, 4, 4).double()
    shared = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(net)).cuda(), device_ids=[rank])
    train(shared, x[rank::2].cuda())
    assert_close(shared.module.state_dict(), train(net, x), check_device=False)


def test_ddp_under_torchrun_matches_one_cpu_process():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=2", __file__], check=True, timeout=600)


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    ddp_matches_one_cpu_process(dist.get_rank())
    dist.destroy_process_group()
