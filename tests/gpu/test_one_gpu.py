"""Placement and CUDA's failures, on one rank."""

import pytest


def test_a_model_is_trained_on_the_gpu_and_the_kernel_starts_no_cuda(fresh):
    one_gpu = fresh(1)
    one_gpu.run("%ddp start --devices 0")
    one_gpu.run("model = nn.Linear(4, 1); before = model.weight.detach().clone()")
    cell = one_gpu.run("""
        %%ddp
        __import__("warnings").simplefilter("ignore")
        opt = torch.optim.AdamW(model.to(device).parameters(), fused=True)
        loss = DDP(model, device_ids=[device])(torch.ones(2, 4, device=device)).sum()
        loss.backward(); opt.step()
        typed, sparse = loss.detach().storage(), torch.eye(2).to_sparse().to(device)
    """)
    assert cell.notices == ""
    tensors = "model.weight, model.weight.grad, opt.state[model.weight]['exp_avg'], loss, sparse"
    assert one_gpu.value(f"{{t.device.type for t in ({tensors})}}") == {"cpu"}
    assert one_gpu.value("torch.equal(before, model.weight), torch.cuda.is_initialized()") == (False, False)
    assert one_gpu.value("typed._untyped_storage.device.type") == "cpu"
    assert one_gpu.on_ranks(f"{{t.device.type for t in ({tensors})}}, dist.get_backend()") == [({"cuda"}, "nccl")]


def test_changes_cross_in_both_directions_and_views_stay_views(one_gpu):
    one_gpu.run("%%ddp\nwhole = torch.zeros(5_000_001, device=device); tail = whole[-2:]")
    one_gpu.run("%%ddp\nwhole.data[-1] = 1")
    one_gpu.run("tail += 1")
    assert one_gpu.on_ranks("whole[-3:].tolist(), tail.is_cuda") == [([0, 1, 2], True)]
    one_gpu.run("%ddp restart")
    assert one_gpu.on_ranks("whole[-3:].tolist(), tail.is_cuda") == [([0, 1, 2], True)]


@pytest.mark.parametrize("length", [0, 7, 8, (16 << 20) + 11])
def test_the_fingerprint_is_the_same_on_both_kinds_of_device(one_gpu, length):
    one_gpu.run(f"""
        from nbddp._objects.buffers.devices import fingerprint
        data = torch.randint(256, ({length},), dtype=torch.uint8)
    """)
    assert one_gpu.on_ranks("fingerprint(data.to(device)) == fingerprint(data)") == [True]


def test_a_kernel_that_has_started_cuda_still_gets_ranks(one_gpu):
    one_gpu.run("weights = torch.ones(3, device='cuda')")
    one_gpu.run("%ddp restart")
    one_gpu.run("%%ddp\nassert weights.device == device\nweights += 1")
    assert one_gpu.value("weights.tolist(), weights.is_cuda") == ([2, 2, 2], True)


def test_running_out_of_memory_keeps_the_rank_and_its_results(one_gpu):
    pids = one_gpu.on_ranks("os.getpid()")
    failed = one_gpu.fail("%%ddp\nkept = torch.ones(2, device=device)\ntorch.empty(1 << 42, device=device)")
    assert "out of memory" in failed.text
    assert one_gpu.value("kept.tolist()") == [1, 1]
    assert one_gpu.on_ranks("os.getpid()") == pids


def test_a_device_side_assertion_costs_only_that_cell(one_gpu):
    one_gpu.run("%%ddp\nkept = torch.ones(2, device=device)")
    one_gpu.fail("%%ddp\nkept[torch.tensor([9], device=device)].item()")
    assert one_gpu.on_ranks("(kept + 1).tolist(), kept.is_cuda") == [([2, 2], True)]


def test_deleting_a_variable_frees_its_gpu_memory(one_gpu):
    one_gpu.run("%%ddp\nlarge = torch.ones(1 << 24, device=device)")
    (held,) = one_gpu.on_ranks("torch.cuda.memory_allocated()")
    one_gpu.run("del large")
    assert one_gpu.on_ranks("torch.cuda.memory_allocated()")[0] <= held - (4 << 24)


def test_the_doctor_passes(one_gpu):
    report = one_gpu.run("%ddp doctor", timeout=280).said
    assert "All checks passed" in report and "rank 0 on cuda:0" in report, report
