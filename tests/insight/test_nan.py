"""`--detect-nan`."""

import re

import pytest

TRAIN = """
class Root(nn.Module):
    def forward(self, x):
        doubled = 2 * x
        return doubled.sqrt()
model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Sequential(nn.Identity(), Root()), nn.Linear(1, 1))
nn.init.ones_(model[0].weight)
def train(bad, wrap=DDP, loss=torch.sum):
    net = wrap(model); opt = torch.optim.SGD(net.parameters(), 0.001)
    for step in range(9):
        x = torch.full((1, 1), bad if (rank, step) == (1, 4) else 1.0)
        opt.zero_grad(); loss(net(x)).backward(); opt.step()
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-1.0", r"step 4.* output of `1.1` \(Root\). `sqrt` made it, at In\[\d+\]:4 .*were finite"),
        ("-1.0, nbddp.prepare", r"step 4.* output of `1.1` \(Root\)"),
        ("float('nan')", r"step 4.* output of `0` \(Linear\).*held NaN already"),
        ("0.0", r"step 4.* backward pass, at `0` \(Linear\).*were finite"),
        ("1.0, loss=lambda y: (y - 99 * rank).sub(-50).log().sum()", r"step 0.* in the loss.*`log` made it"),
    ],
)
def test_the_first_nan_is_placed_and_no_weight_has_it(nb, arguments, expected):
    nb.run(TRAIN)
    text = nb.fail(f"%%ddp --detect-nan\ntrain({arguments})").text
    assert "on rank 1" in text and re.search(expected, text, re.DOTALL), text
    assert nb.value("all(bool(p.isfinite().all()) for p in model.parameters())")


def test_the_post_mortem_has_the_inputs_and_the_next_cell_is_not_watched(nb):
    nb.run(TRAIN)
    nb.fail("%%ddp --detect-nan\ntrain(-1.0)")
    assert "True Root" in nb.run("%ddp debug", answers=["print(bool(inputs[0] < 0), type(module).__name__)", "q"]).text
    nb.run("%%ddp\nRoot()(-torch.ones(1))")


def test_an_operation_that_only_passes_a_nan_on_is_not_blamed(nb):
    nb.run(TRAIN)
    assert "`log` made it" in nb.fail("%%ddp --detect-nan\nmodel(torch.full((1, 1), -1.0).log())").text
    nb.run("model[0].weight.data.fill_(float('nan'))")
    text = nb.fail("%%ddp --detect-nan\ntrain(1.0)").text
    assert "weights held NaN already" in text and "made it" not in text


def test_masks_and_skipped_steps_are_no_alarm(nb):
    cell = nb.run("""
        %%ddp --detect-nan
        net = DDP(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)); opt = torch.optim.Adam(net.parameters())
        torch.manual_seed(rank)
        mask, scaler = nn.Transformer.generate_square_subsequent_mask(5), torch.amp.GradScaler("cpu", 2.0**30)
        net(torch.randn(2, 5, 8), src_mask=mask).sum().backward(); opt.step()
        for _ in range(3):
            with torch.autocast("cpu", torch.float16):
                loss = net(torch.randn(2, 5, 8), src_mask=mask).float().square().mean()
            opt.zero_grad(); scaler.scale(loss).backward(); scaler.step(opt); scaler.update()
        scale = scaler.get_scale()
    """)
    assert nb.value("scale") < 2**30 and cell.notices == ""
