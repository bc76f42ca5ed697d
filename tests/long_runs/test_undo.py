"""`%ddp undo`, and the notice about NaN that points to it."""

SET_UP = "model = nn.Linear(2, 1); opt = torch.optim.Adam(model.parameters(), 0.1); weight = model.weight"
STEP = "%%ddp\nopt.zero_grad(); (net := DDP(model))(torch.rand(3, 2)).sum().backward(); opt.step()"
STATE = "weight.tolist(), [s['exp_avg'].tolist() for s in opt.state.values()]"


def test_a_cell_that_is_undone_and_run_again_gives_the_same(nb):
    nb.run(SET_UP)
    for _ in range(2):  # with an empty optimizer, and with one that has state
        before = nb.value(STATE)
        nb.run(STEP)
        after = nb.value(STATE)
        nb.run("%ddp undo")
        assert nb.value(STATE) == before != after
        nb.run(STEP)
        assert nb.value(STATE) == after and nb.value("weight is model.weight is opt.param_groups[0]['params'][0]")


def test_what_plain_cells_changed_since_stays_and_is_named(nb):
    nb.run("a, b, c, gone = [0], [0], 0, [7]; alias = [gone]")
    nb.run("%%ddp\na.append(1); b.append(1); c = 1; del gone")
    nb.run("a.append(2); c = 2")
    said = nb.run("%ddp undo").said
    assert "`a`" in said and "`c`" in said and "`b`" not in said
    look, expected = "a, b, c, gone is alias[0]", ([0, 1, 2], [0], 2, True)
    assert nb.value(look) == expected
    assert "nothing to undo" in nb.fail("%ddp undo").text
    assert nb.on_ranks(look) == [expected] * 2


def test_each_rank_has_its_own_again_after_a_failure_and_a_restart(nb):
    nb.run("%%ddp\nmine = torch.full((100_000,), rank + 1.0)")
    nb.fail("%%ddp\nmine.zero_(); raise ValueError")
    nb.run("%ddp restart")
    nb.run("%ddp undo")
    assert nb.on_ranks("mine.mean().item()") == [1, 2]


def test_a_cell_that_replaced_too_much_says_so_and_changes_nothing(nb):
    nb.run("%config DDPMagics.max_undo_bytes = 1000\nbig = torch.zeros(100_000)")
    nb.run("%%ddp\nbig += 1")
    assert "too large to undo" in nb.fail("%ddp undo").text
    assert nb.value("big.mean().item()") == 1


def test_new_nan_in_a_model_is_pointed_out_once(nb):
    nb.run(SET_UP)
    notice = nb.run("%%ddp\nmodel.weight.data[0, 0] = float('nan')").notices
    assert "NaN in `model`" in notice and "%ddp undo" in notice
    assert nb.run("%%ddp\nmodel.weight.data += 1").notices == ""
