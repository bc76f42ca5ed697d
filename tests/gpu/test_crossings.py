"""How often nbddp waits for the GPU, copies to or from it, and how many bytes that moves."""

COUNTER = """
import builtins, torch
seen = builtins.crossings = []
def counted(name, original):
    def call(tensor, *args, **kwargs):
        result = original(tensor, *args, **kwargs)
        other = args[0] if name == "copy_" else result
        if tensor.is_cuda != getattr(other, "is_cuda", False):
            seen.append(tensor.nbytes)
        return result
    return call
for name in ("cpu", "to", "copy_", "item", "tolist"):
    setattr(torch.Tensor, name, counted(name, getattr(torch.Tensor, name)))
"""
STEP = "%%ddp\nopt.zero_grad(); model(torch.ones(1, 16, device=device)).sum().backward(); opt.step()"
TAKE = "[__import__('builtins').crossings.copy(), __import__('builtins').crossings.clear()][0]"


def test_they_do_not_grow_with_the_tensors_and_frozen_weights_stay(fresh):
    nb = fresh()
    nb.run(f"%%ddp -n 1\nexec(compile({COUNTER!r}, 'counter', 'exec'), {{}})")
    counts = []
    for layers in (5, 50):
        nb.run(f"""
            model = nn.Sequential(*(nn.Linear(16, 16) for _ in range({layers})))
            model.register_buffer("frozen", torch.randn(1 << 20))
        """)
        nb.run("%%ddp\nopt = torch.optim.SGD(model.to(device).parameters(), 0.1, momentum=0.9)")
        nb.run(STEP)
        nb.on_ranks(TAKE)
        nb.run("for p in model.parameters(): p.data += 1")
        nb.run(STEP)
        (sizes,) = nb.on_ranks(TAKE)
        assert 2 * layers * 1024 < sum(sizes) < 1 << 20
        counts.append(len(sizes))
    assert counts[0] == counts[1]
