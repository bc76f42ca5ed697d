"""What code for GPUs does, and nbddp must not get in the way of."""

import re

import pytest

#: Made as quantized weights are: it has no storage of its own.
WRAPPER = """
class Packed(torch.Tensor):
    def __new__(cls, inner): return torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
    def __init__(self, inner): self.inner = inner
    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None): return Packed(operator(args[0].inner, *args[1:]))
"""


def test_a_rank_has_its_gpu_and_its_group_before_it_unpickles(with_gpus):
    nb = with_gpus(2, "1,0")
    nb.run("""
        class Witness:
            def __setstate__(self, state):
                if "RANK" in os.environ: print("saw", torch.cuda.current_device(), dist.get_backend())
        witness = Witness(); witness.state = 1
    """)
    assert sorted(nb.run("%%ddp\nwitness;").said.splitlines()) == ["[rank 0] saw 1 nccl", "[rank 1] saw 0 nccl"]


def test_set_device_ends_with_its_cell(two_gpus):
    two_gpus.run("%%ddp\ntorch.cuda.set_device(0)")
    assert two_gpus.on_ranks("torch.cuda.current_device()") == [0, 1]


def test_a_graph_is_captured_while_values_are_logged_and_collectives_watched(two_gpus):
    cell = two_gpus.run("""
        %%ddp
        t = torch.ones(1, device=device); dist.all_reduce(t)
        for _ in range(3):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                t += 1; time.sleep(0.5)
            nbddp.log(value=t)
        del graph
    """)
    assert cell.said == "" and two_gpus.value("nbddp.history()") == {"value": [2, 2, 2]}


def test_a_gradient_that_a_replay_has_taken_away_does_not_keep_the_weights_back(one_gpu):
    one_gpu.run("model = nn.Linear(1, 1)")
    code = """%%ddp
model.to(device)(torch.ones(1, device=device)).backward(); model.weight.data += 1
torch._C._set_storage_access_error_msg(model.weight.grad, "overwritten by a later run")"""
    start = one_gpu.value("model.weight.item()")
    assert one_gpu.run(code).said == "" and one_gpu.run("%%ddp\nmodel.zero_grad(); model.weight.data += 1").said == ""
    assert one_gpu.value("model.weight.item()") == pytest.approx(start + 2)


def test_sparse_gradients_come_back_with_their_weights(one_gpu):
    one_gpu.run("table = nn.Embedding(3, 1, sparse=True)")
    cell = one_gpu.run(
        "%%ddp\ntable.to(device)(torch.tensor([1], device=device)).sum().backward(); table.weight.data.fill_(7);"
    )
    assert cell.notices == ""
    assert one_gpu.value("table.weight.tolist(), table.weight.grad.to_dense().tolist()") == ([[7]] * 3, [[0], [1], [0]])


def test_a_wrapper_tensor_comes_back_on_the_cpu_and_returns_to_the_gpu(fresh):
    nb = fresh(1)
    nb.run(WRAPPER)
    assert nb.run("%%ddp --devices 0\npacked = Packed(torch.ones(2, device=device))").said == ""
    nb.run("%%ddp\npacked.inner += 1")
    assert nb.value("packed.device.type, packed.inner.tolist(), torch.cuda.is_initialized()") == ("cpu", [2, 2], False)
    nb.run("%ddp restart")
    assert nb.on_ranks("packed.device == packed.inner.device == device") == [True]


def test_paged_optimizer_state_stays_where_it_is_and_its_copy_is_ordinary(one_gpu):
    one_gpu.run("""
        %%ddp
        weight = nn.Parameter(torch.ones(2, device=device)); opt = torch.optim.SGD([weight], 0.1)
        opt.state[weight]["paged"] = torch.ones(2); opt.state[weight]["paged"].is_paged = True
    """)
    look = "opt.step() or (opt.state[weight]['paged'].device.type, hasattr(opt.state[weight]['paged'], 'is_paged'))"
    one_gpu.run("opt.state[weight]['paged'].mul_(2); opt.param_groups[0]['lr'] = 0.2")
    assert one_gpu.on_ranks(look) == [("cpu", True)]
    one_gpu.run("%ddp restart")
    assert one_gpu.on_ranks(look) == [("cuda", False)]


@pytest.mark.parametrize(
    ("before", "code", "mib"),
    [
        ("", "m.half()", 8),
        ("", "opt.state.clear()", 32),
        ("", "m.weight.data += 1; m.half()", 8),
        ("def shrink():\n    m.half(); return torch.cuda.memory_allocated()", "inside = shrink()", 8),
        ("m.half();", "m", 8),
    ],
)
def test_memory_is_freed_within_the_cell(one_gpu, before, code, mib):
    one_gpu.run("""
        %%ddp
        m = nn.Linear(2048, 2048, bias=False).to(device); opt = torch.optim.Adam(m.parameters())
        m.weight.grad = torch.ones_like(m.weight); opt.step(); opt.zero_grad()
    """)
    (held,) = one_gpu.on_ranks("torch.cuda.memory_allocated()")
    one_gpu.run(before or "pass")
    one_gpu.run(f"%%ddp\ninside = 0\n{code}\nafter = max(inside, torch.cuda.memory_allocated())")
    assert held - one_gpu.value("after") == mib << 20


def test_gather_and_mean_neither_copy_to_the_host_nor_wait_for_the_gpu(two_gpus):
    two_gpus.run("""
        %%ddp
        own = {"rows": torch.full((rank + 1, 2), rank + 1, device=device).t().half().t(), "flag": torch.ones(1, device=device) > rank}
        number = torch.tensor(rank + 1.0, device=device); nbddp.gather(own); nbddp.mean(number)
        torch.cuda._sleep(3 * 10**9)
        both, average = nbddp.gather(own), nbddp.mean(number)
        busy = not torch.cuda.current_stream().query()
    """)
    look = "busy, both['rows'].tolist(), both['flag'].tolist(), average.item(), both['rows'].device == device"
    assert two_gpus.on_ranks(look) == [(True, [[1, 1], [2, 2], [2, 2]], [True, False], 1.5, True)] * 2


def test_the_late_rank_is_the_one_whose_gpu_is_late(two_gpus):
    cell = two_gpus.run("""
        %%ddp
        t = torch.ones(1, device=device)
        for _ in range(20):
            torch.cuda._sleep(rank * 3 * 10**8); dist.all_reduce(t); t.item()
    """)
    assert re.findall(r"Rank (\d) was the slowest", cell.text) == ["1"], cell.text


def test_device_map_auto_uses_only_the_ranks_own_gpu(two_gpus):
    pytest.importorskip("transformers")
    two_gpus.run("""
        from transformers import GPT2Config, GPT2Model
        GPT2Model(GPT2Config(vocab_size=8, n_embd=8, n_layer=4, n_head=1, bos_token_id=0, eos_token_id=0)).save_pretrained("tiny")
    """)
    two_gpus.run("%%ddp\nloaded = GPT2Model.from_pretrained('tiny', device_map='auto')")
    look = "{p.device.index for p in loaded.parameters()}, torch._C._cuda_hasPrimaryContext(1 - rank)"
    assert two_gpus.on_ranks(look) == [({0}, False), ({1}, False)]
