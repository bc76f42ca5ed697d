"""Objects that pickle alone would lose or refuse, and that notebooks hold every day."""


def test_a_hub_model_that_a_cell_loaded_comes_back_and_outlives_the_pool(nb):
    (nb.cwd / "zoo/zoo_models").mkdir(parents=True)
    (nb.cwd / "zoo/zoo_models/nets.py").write_text("import torch\nclass Net(torch.nn.Linear): pass\n")
    (nb.cwd / "zoo/hubconf.py").write_text("from zoo_models.nets import Net\ndef small(): return Net(2, 1)\n")
    assert nb.run("%%ddp\nmodel = torch.hub.load('zoo', 'small', source='local')").notices == ""
    weights = nb.value("model.weight.tolist()")
    nb.run("%ddp restart")
    assert nb.on_ranks("model.weight.tolist()") == [weights] * 2


def test_a_torchscript_module_trains_in_place(nb):
    nb.run(
        "net = torch.jit.script(nn.Sequential(nn.Linear(1, 1, bias=False))); opt = torch.optim.SGD(net.parameters(), 1)"
    )
    nb.run("(weight,) = net.parameters(); weight.data.zero_(); twice = torch.jit.trace(lambda x: 2 * x, weight)")
    for step in (1, 2):
        nb.run("%%ddp\nopt.zero_grad(); twice((ddp := DDP(net))(torch.full((1,), rank + 1.0))).backward(); opt.step()")
        assert nb.value("weight.item(), net(torch.ones(1)).item()") == (-3 * step, -3 * step)


def test_an_npz_archive_travels_both_ways(nb):
    nb.run("np.savez('x.npz', a=np.arange(3)); data = np.load('x.npz')")
    nb.run("%%ddp\ntotal = int(data['a'].sum()); again = np.load('x.npz')")
    assert nb.value("total, again['a'].tolist(), data.files") == (3, [0, 1, 2], ["a"])


def test_a_custom_op_has_its_gradient_on_the_ranks(open_notebook):
    nb = open_notebook()
    nb.run("""
        @torch.library.custom_op("mine::triple", mutates_args=())
        def triple(x: torch.Tensor) -> torch.Tensor: return 3 * x
        triple.register_autograd(lambda ctx, grad: 3 * grad)
        w = torch.ones(1, requires_grad=True)
    """)
    assert nb.on_ranks("torch.ops.mine.triple(w).item()") == [3, 3]
    nb.run("%%ddp\ntriple(w).backward()")
    assert nb.value("w.grad.item()") == 3


def test_a_dataset_that_opens_its_file_lazily_works_on_both_sides_in_turn(nb):
    (nb.cwd / "bytes.bin").write_bytes(b"abc")
    nb.run("""
        class Lazy(torch.utils.data.Dataset):
            def __init__(self): self.file = None
            def __getitem__(self, i):
                if self.file is None:
                    self.file = open("bytes.bin", "rb")
                self.file.seek(i)
                return self.file.read(1)[0]
        data = Lazy()
    """)
    for _ in range(2):
        assert nb.on_ranks("data[rank]") == [97, 98]
        assert nb.value("data[2]") == 99


def test_the_default_group_and_a_zero_optimizer_outlive_the_pool(nb):
    nb.run("""
        %%ddp
        from torch.distributed.optim import ZeroRedundancyOptimizer
        group, net = dist.group.WORLD, DDP(nn.Linear(1, 1))
        for p in net.parameters(): p.data.zero_()
        opt = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=1, momentum=0.5)
        def step(): opt.zero_grad(); net(torch.ones(1)).backward(); opt.step()
        step()
    """)
    nb.run("%ddp restart")
    nb.run("%%ddp\nstep()")
    assert nb.on_ranks("group is dist.group.WORLD, [p.item() for p in net.parameters()]") == [(True, [-2.5] * 2)] * 2
