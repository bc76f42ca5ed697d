"""torch.compile, subgroups and device meshes."""

import pytest

pytestmark = pytest.mark.slow

SETUP = """
model = nn.Linear(1, 1, bias=False); nn.init.zeros_(model.weight)
opt = torch.optim.SGD(model.parameters(), 1.0)
def step(net):
    opt.zero_grad(); (-net(torch.full((1, 1), 1.0 + 2 * rank))).sum().backward(); opt.step()
"""
STUCK = "%%ddp\nif rank: print('wait' + 'ing'); time.sleep(600)\n"


@pytest.mark.parametrize(
    "wrap",
    [
        "net = torch.compile(DDP(model), backend='aot_eager')",
        "net = DDP(torch.compile(model, backend='eager'))",
        "model.compile(backend='eager'); net = DDP(model)",
    ],
)
def test_a_compiled_model_runs_twice_after_a_stop_and_on_new_ranks(nb, wrap):
    nb.run(SETUP)
    for weight in (2.0, 4.0):
        assert nb.run(f"%%ddp\n{wrap}\nstep(net)").notices == ""
        assert nb.value("net is model, model(torch.ones(1)).item()") == (True, weight)
    nb.fail(STUCK + "step(net)", interrupt_on="[rank 1] waiting")
    nb.run("%%ddp\nstep(net)")
    nb.run("%ddp restart")
    assert nb.run("%%ddp\nstep(net)").notices == ""
    assert nb.value("model.weight.item()") == 8.0


def test_inductor_compiles_on_the_ranks(nb):
    nb.run(SETUP)
    assert nb.run("%%ddp\nmodel = torch.compile(model)\nstep(DDP(model))", timeout=280).notices == ""
    assert nb.value("type(model) is nn.Linear, model.weight.item()") == (True, 2.0)


def test_what_a_plain_cell_compiled_is_compiled_on_the_ranks(nb):
    nb.run(SETUP)
    nb.run("""
        net = torch.compile(model, backend="eager")
        @torch.compile(backend="eager")
        def compiling(x):
            return x + torch.compiler.is_compiling()
    """)
    assert nb.run("%%ddp\nstep(DDP(net))").notices == ""
    assert nb.value("net(torch.ones(1)).item()") == 2.0
    assert nb.on_ranks("compiling(torch.zeros(())).item()") == [1.0, 1.0]


def test_subgroups_and_meshes_outlive_a_stop_inside_a_collective(nb):
    nb.run("""
        def total(group):
            value = torch.tensor(dist.get_rank() + 1)
            dist.all_reduce(value, group=group)
            return value.item()
    """)
    make = """
        %%ddp -n 4
        from torch.distributed.device_mesh import init_device_mesh
        pair = dist.new_group([1, 2])
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    """
    totals = "total(pair) if rank in (1, 2) else 0, total(mesh.get_group('tp')), total(mesh['dp'].get_group())"
    expected = [(0, 3, 4), (5, 3, 6), (5, 7, 4), (0, 7, 6)]
    for _ in range(2):
        assert nb.run(make).notices == ""
        nb.fail(STUCK + "total(mesh.get_group('tp'))", interrupt_on="[rank 3] waiting")
        assert nb.on_ranks(totals) == expected
    nb.run("%ddp restart")
    assert "Make it again" in nb.fail("%%ddp\nmesh.get_group('tp')").text


def test_the_compilers_variables_reach_ranks_that_have_read_them(nb):
    setting = "__import__('torch._inductor.config')._inductor.config.max_autotune"
    assert nb.on_ranks(setting) == [False, False]
    assert "TORCHINDUCTOR_MAX_AUTOTUNE changed" in nb.run("%env TORCHINDUCTOR_MAX_AUTOTUNE=1\n%ddp start").notices
    assert nb.on_ranks(setting) == [True, True]
