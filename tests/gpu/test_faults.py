"""NCCL's and CUDA's faults are named, and what is no fault is left alone."""

import pytest

T = "%%ddp\nt = torch.ones(2, device=device)\n"
CONNECT = "for op in [dist.send, dist.recv][:: 1 - 2 * rank]: op(t, 1 - rank)\n"
SWAP = "for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, t, 1 - rank), dist.P2POp(dist.irecv, t.clone(), 1 - rank)]): work.wait()\n"
UNEVEN = "dist.all_gather([torch.empty(n + 1, device=device) for n in range(2)], torch.ones(rank + 1, device=device))\n"
MISMATCHES = {
    "kinds": ("dist.all_reduce(t) if rank else dist.broadcast(t, 0)", ["all_reduce of 2", "broadcast of 2"]),
    "sizes": ("dist.all_reduce(t.repeat(1 + rank))", ["all_reduce of 2", "all_reduce of 4"]),
    "dtypes": ("dist.all_reduce(t.half() if rank else t)", ["2 Half", "2 Float"]),
    "roots": ("dist.broadcast(t, rank)", ["with root 0", "with root 1"]),
}


def works(nb):
    return nb.on_ranks("nbddp.mean(torch.tensor(rank + 1.0, device=device)).item()") == [1.5, 1.5]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        *MISMATCHES.values(),
        (CONNECT + "for _ in range(9): dist.barrier()\ndist.recv(t, 1 - rank)", ["rank 0 waits in recv from rank 1"]),
        (SWAP + UNEVEN + "if rank: dist.all_reduce(t)", ["rank 1 waits in all_reduce of 2 Float for rank 0"]),
        ("if rank:\n    " + SWAP, ["rank 1 waits in send"]),
        ("if rank == 0: dist.new_group()", ["rank 0 waits in new_group"]),
    ],
    ids=[*MISMATCHES, "recv", "after coalesced calls", "lone batch", "new_group"],
)
def test_a_hang_is_diagnosed_and_costs_no_process(two_gpus, code, words):
    pids = two_gpus.on_ranks("os.getpid()")
    said = two_gpus.fail(f"{T}{code}\nt.sum().item()", timeout=60).said
    assert all(word in said for word in words) and "frame #" not in said, said
    assert works(two_gpus) and two_gpus.on_ranks("os.getpid()") == pids


@pytest.mark.simulated
def test_a_mismatch_that_ends_with_garbage_fails_the_cell_and_changes_nothing(fresh):
    nb = fresh(GPUSIM_MISMATCH_ENDS="1")
    nb.run("%%ddp\nkept = torch.ones(2, device=device)")
    for code, words in MISMATCHES.values():
        failed = nb.fail(f"{T}{code}\nkept += t")
        assert all(word in failed.said for word in ["CollectiveMismatch", *words]), failed.said
        assert nb.on_ranks("kept.tolist()") == [[1, 1]] * 2


@pytest.mark.parametrize(
    "code",
    [
        SWAP + UNEVEN + CONNECT + "time.sleep(2.5 + rank); dist.all_reduce(t)",
        SWAP + "if rank: torch.cuda._sleep(7 * 10**9)\ndist.all_reduce(t)",
        "cpu = dist.new_group(backend='gloo')\nif rank: dist.barrier(cpu); dist.all_reduce(t)\n"
        "else: work = dist.all_reduce(t, async_op=True); time.sleep(3); dist.barrier(cpu); work.wait()",
    ],
    ids=["after coalesced calls", "a long kernel", "asynchronous"],
)
def test_waiting_is_no_deadlock(two_gpus, code):
    assert two_gpus.run(f"{T}{code}\nt.sum().item();").said == ""


def test_a_group_needs_only_the_ranks_that_torchrun_would_need(two_gpus):
    two_gpus.run(
        T
        + "alone = dist.new_group([0], backend='gloo')\nif rank: own = dist.new_group([1], use_local_synchronization=True); dist.all_reduce(t, group=own)"
    )
    assert works(two_gpus)


def test_ddp_on_a_hard_coded_gpu_gets_its_cure(two_gpus):
    assert "Use `device`" in two_gpus.fail("%%ddp\nDDP(nn.Linear(1, 1).to('cuda:0'))").said


@pytest.mark.simulated
def test_a_full_gpu_is_named_and_peer_to_peer_is_left_on(fresh):
    said = fresh(GPUSIM_MEMORY_MIB="32").fail("%%ddp\npass").said
    assert "out of memory" in said and "no room" in said and "P2P" not in said and "File " not in said


@pytest.mark.simulated
def test_a_variable_that_does_not_fit_is_named(fresh, tmp_path):
    nb = fresh(GPUSIM_MEMORY_MIB="230", GPUSIM_STATE=str(tmp_path))
    nb.run("table = torch.ones(40 << 20, dtype=torch.uint8, device='cuda')")
    assert "`table` could not be rebuilt" in nb.fail("%%ddp\nlen(table); dist.barrier()").said
    nb.run("table = table.cpu(); torch.cuda.empty_cache()")
    nb.run("%ddp restart")
    assert nb.run("%%ddp\nfull = torch.ones(94 << 20, dtype=torch.uint8, device=device); len(table);").said == ""


@pytest.mark.simulated
def test_peer_to_peer_is_switched_off_only_for_the_gpus_that_hang(fresh):
    nb = fresh(GPUSIM_BROKEN_P2P="1")
    nb.run("%ddp start -n 1\n%config DDPMagics.start_timeout = 8")
    assert "NCCL_P2P_DISABLE=1" in nb.run("%%ddp -n 2\npass").notices
    assert nb.run("%ddp restart").notices == "" and works(nb)
    nb.run("%ddp restart -n 1")
    assert [nb.value("os.environ.get('NCCL_P2P_DISABLE')"), *nb.on_ranks("os.environ.get('NCCL_P2P_DISABLE')")] == [
        None
    ] * 2


@pytest.mark.simulated
def test_the_doctor_gives_a_cure_when_nccl_cannot_start(fresh):
    nb = fresh(GPUSIM_BROKEN_P2P="1", NCCL_P2P_DISABLE="0")
    nb.run("%config DDPMagics.start_timeout = 30\n%ddp start -n 1")
    report = nb.run("%ddp doctor").said
    assert "FAIL  start" in report and "NCCL_DEBUG=INFO" in report and "1 of these checks failed" in report
