"""`--profile` and `--detect-nan` on GPUs."""

TRAIN = """
model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
def train(late=0.0, bad=1.0):
    net = DDP(model.to(device), device_ids=[device]); opt = torch.optim.SGD(net.parameters(), 0.01)
    for step in range(10):
        loss = net(torch.full((1, 1), bad if (rank, step) == (1, 4) else 1.0, device=device)).sum()
        if rank == 1: time.sleep(late)
        opt.zero_grad(); loss.backward(); opt.step(); loss.item()
"""


def test_a_late_rank_is_named_beside_the_peak_memory(two_gpus):
    two_gpus.run(TRAIN)
    text = two_gpus.run("%%ddp --profile\ntrain(late=0.3)").text
    assert "Verdict: rank 1 is late" in text and "peak GPU memory" in text and ".json.gz" in text


def test_no_weight_gets_the_nan(two_gpus):
    two_gpus.run(TRAIN)
    assert "step 4 (from 0), in the output of `0`" in two_gpus.fail("%%ddp --detect-nan\ntrain(bad=float('nan'))").text
    assert two_gpus.on_ranks("all(bool(p.isfinite().all()) for p in model.parameters())") == [True, True]
