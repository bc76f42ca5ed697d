"""Accelerate. One step on the samples 1 and 3 adds their mean to the weight; a rank alone adds their sum."""

import pytest

pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow

SETUP = """
import copy
from accelerate import Accelerator, PartialState
model, loader = nn.Linear(1, 1, bias=False), DataLoader(torch.tensor([[1.0], [3.0]]))
nn.init.zeros_(model.weight)
opt = torch.optim.SGD(model.parameters(), 1.0)
schedule = torch.optim.lr_scheduler.StepLR(opt, 10**9)
originals, variables = (model, opt, loader, schedule), dict(os.environ)
def epoch():
    for batch in loader:
        opt.zero_grad(); accelerator.backward(-model(batch).mean()); opt.step(); schedule.step()
"""
PREPARE = "model, opt, loader, schedule = accelerator.prepare(model, opt, loader, schedule)"


@pytest.fixture
def ready(nb):
    nb.run(SETUP)
    return nb


def train(nb, options=""):
    return nb.run(f"%%ddp\naccelerator = Accelerator({options})\n{PREPARE}\nepoch()\naccelerator.end_training()")


def test_each_cell_may_choose_its_own_precision_and_the_notebook_has_the_plain_objects(ready):
    for options, weight in (("", 2.0), ("mixed_precision='bf16'", 4.0), ("", 6.0)):
        assert train(ready, options).notices == ""
        assert ready.value("copy.deepcopy(model).weight.item(), 'forward' in vars(model)") == (weight, False)
        assert ready.value("[a is b for a, b in zip(originals, (model, opt, loader, schedule))]") == [True] * 4
        rounded = ready.on_ranks("model(torch.tensor([1.001])).item() % 1 == 0")
        assert rounded == [bool(options)] * 2
    assert ready.value("accelerator.unwrap_model(model) is model")
    assert ready.value("[name for name in os.environ if name not in variables and 'ACCELERATE' in name]") == []


def test_an_accelerator_goes_on_in_later_cells(ready):
    ready.run("%%ddp\naccelerator = Accelerator()")
    ready.run(f"%%ddp\n{PREPARE}")
    ready.run("%%ddp\nother = Accelerator(mixed_precision='bf16')")
    ready.run("opt.param_groups[0]['lr'] = 0.5")
    assert ready.run("%%ddp\nepoch()").notices == ""
    assert ready.value("model.weight.item()") == 1.0
    assert ready.on_ranks("accelerator.mixed_precision, accelerator.num_processes") == [("no", 2)] * 2


def test_an_accelerator_from_a_plain_cell_joins_the_group(ready):
    ready.run("accelerator = Accelerator(gradient_accumulation_steps=2); state = PartialState()")
    assert ready.run(f"%%ddp\n{PREPARE}\nepoch()").notices == ""
    assert ready.value("model.weight.item(), accelerator.num_processes") == (1.0, 1)
    assert ready.on_ranks("state.process_index") == [0, 1]


def test_what_a_plain_cell_prepared_is_refused(ready):
    ready.run(f"accelerator = Accelerator()\n{PREPARE}")
    assert "prepared in a plain cell" in ready.fail("%%ddp\nepoch()").text


def test_a_partial_state_joins_the_group(ready):
    assert ready.on_ranks("PartialState().process_index") == [0, 1]


def test_a_model_that_was_evaluated_first_is_still_trained_together(ready):
    ready.run("%%ddp\naccelerator = Accelerator()\naccelerator.prepare_model(model, evaluation_mode=True);")
    ready.run(f"%%ddp\n{PREPARE}\nepoch()")
    assert ready.value("model.weight.item()") == 2.0


def test_training_goes_on_after_a_stop_while_accumulating(ready):
    train(ready)
    ready.fail(
        """
        %%ddp
        accelerator = Accelerator(gradient_accumulation_steps=4)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(-model(batch).mean())
                print("wait" + "ing"); time.sleep(600)
        """.replace("for batch in loader", "for batch in torch.ones(2, 1)"),
        interrupt_on="[rank 1] waiting",
    )
    assert train(ready).notices == ""
    assert ready.value("model.weight.item()") == 4.0


def test_new_ranks_say_what_is_no_longer_prepared(ready):
    train(ready)
    ready.run("%ddp restart")
    assert "`loader`" in ready.run("%%ddp\nbatches = list(loader)").notices
    assert train(ready).notices == ""
    assert ready.value("model.weight.item()") == 4.0
