"""Background runs, checkpoints, undo and map on GPUs."""

SET_UP = """
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1)).double()
loader = DataLoader(torch.randn(32, 4).double(), 8, shuffle=True)
def train(folder, cut=None):
    net, batches = nbddp.prepare(model, loader)
    opt = torch.optim.Adam(net.parameters(), 0.01)
    run = nbddp.checkpoint(folder, {"model": net, "opt": opt, "batches": batches}, steps=1)
    for _ in run.epochs(2):
        for x in batches:
            if run.step == cut:
                open(f"cut{rank}", "w").close()
                while not os.path.exists("go"): time.sleep(0.01)
                raise ValueError
            opt.zero_grad(); net(x).square().mean().backward(); opt.step()
"""
WEIGHTS = "model[0].weight.tolist()"


def test_a_background_run_is_read_undone_and_resumed(two_gpus):
    nb = two_gpus
    nb.run(SET_UP)
    first = nb.value(WEIGHTS)
    nb.run("%%ddp\ntrain('whole')")
    whole = nb.value(WEIGHTS)
    nb.run("%ddp undo")
    assert nb.value(WEIGHTS) == first != whole
    nb.run("%%ddp --background\ntrain('cut', 5)")
    nb.run("while not os.path.exists('cut1'): time.sleep(0.01)\nseen = nbddp.peek('model', rank=1)[0].weight")
    assert nb.value("seen.device.type") == "cpu" and nb.value("seen.tolist()") not in (first, whole)
    (nb.cwd / "go").touch()
    nb.fail("%ddp wait")
    nb.run("%ddp restart")
    nb.run("%%ddp\ntrain('cut')")
    assert nb.value(WEIGHTS) == whole


def test_each_call_of_a_map_has_a_gpu(two_gpus):
    two_gpus.run("""
        def fold(k):
            open(f"began{k}", "w").close()
            while not os.path.exists(f"began{1 - k}"): time.sleep(0.01)
            net = nbddp.prepare(nn.Linear(1, 1))
            net(torch.ones(1, 1, device="cuda")).sum().backward()
            return torch.cuda.current_device(), next(net.parameters()).grad.item(), nbddp.world_size()
    """)
    assert sorted(two_gpus.value("nbddp.map(fold, range(2))")) == [(0, 1, 1), (1, 1, 1)]
