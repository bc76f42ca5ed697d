"""Lightning and Fabric. One step on the samples 1 and 3 adds their mean to `w`; a rank alone adds their sum."""

import pytest

pytest.importorskip("lightning")
pytestmark = pytest.mark.slow

SETUP = """
import copy, lightning as L
class Lit(L.LightningModule):
    def __init__(self, rate=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.w = nn.Parameter(torch.zeros(()))
    def forward(self, x):
        return self.w * x
    def training_step(self, batch, index):
        if self.current_epoch == 3:
            print("train" + "ing")
        self.log("w", self.w.detach().clone(), sync_dist=True)
        return -self(batch).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)
model, loader = Lit(), DataLoader(torch.tensor([1.0, 3.0]))
plain = dict(logger=False, enable_checkpointing=False, enable_model_summary=False)
"""
FABRIC = """
%%ddp
fabric = L.Fabric()
fabric.launch()
model, opt = fabric.setup(model, opt)
loader = fabric.setup_dataloaders(loader)
for batch in loader:
    opt.zero_grad(); fabric.backward(-model(batch).mean()); opt.step()
"""


@pytest.fixture
def lit(nb):
    nb.run(SETUP)
    return nb


def assert_usable(nb, w):
    assert nb.value("model(torch.tensor(2.0)).item(), copy.deepcopy(model).state_dict()['w'].item()") == (2 * w, w)
    nb.run("torch.save(model, 'model.pt')")


@pytest.mark.parametrize(
    "options",
    [
        "",
        "devices=world_size, strategy='ddp'",
        "devices=2, strategy='ddp_notebook'",
        "strategy=L.pytorch.strategies.DDPStrategy(start_method='spawn')",
    ],
)
def test_a_trainer_joins_the_group_twice_in_a_row(lit, options):
    for w in (2.0, 4.0):
        cell = lit.run(f"%%ddp\ntrainer = L.Trainer(max_epochs=1, **plain, {options})\ntrainer.fit(model, loader)")
        assert cell.notices == ""
        assert_usable(lit, w)


def test_a_trainer_on_one_device_is_pointed_out(lit):
    cell = lit.run("%%ddp\nL.Trainer(devices=1, max_epochs=1, **plain).fit(model, loader)")
    assert "each rank works alone" in cell.notices


def test_a_trainer_from_a_plain_cell_joins_the_group(lit):
    lit.run("trainer = L.Trainer(max_epochs=1, **plain)")
    assert lit.run("%%ddp\ntrainer.fit(model, loader)").notices == ""
    assert lit.value("model.w.item(), trainer.global_step") == (2.0, 1)


def test_what_a_trainer_recorded_can_be_read_and_it_goes_on_in_the_next_cell(lit):
    cell = lit.run("""
        %%ddp
        data = L.LightningDataModule.from_datasets(torch.utils.data.Subset(loader.dataset, [0, 1]))
        trainer = L.Trainer(max_epochs=2)
        trainer.fit(model, data)
    """)
    assert cell.notices == ""
    assert lit.value("trainer.callback_metrics['w'].item(), trainer.model is model, data.trainer") == (2.0, True, None)
    assert lit.value("Lit.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).w.item()") == 4.0
    assert "use it in a %%ddp cell" in lit.fail("trainer.fit(model)").text
    lit.run("model.w.data.fill_(10)")
    assert lit.run("%%ddp\ntrainer.fit_loop.max_epochs = 3\ntrainer.fit(trainer.lightning_module, data)").notices == ""
    assert lit.value("model.w.item(), trainer.current_epoch") == (12.0, 3)
    lit.run("L.Trainer(max_epochs=1, **plain).fit(model, loader)")
    assert lit.value("model.w.item()") == 16.0
    lit.run("%ddp restart")
    assert "Make it again" in lit.fail("%%ddp\ntrainer.fit(model, data)").text


def test_a_stopped_trainer_keeps_its_progress_and_can_be_stopped_again(lit):
    w = 0.0
    for _ in range(2):
        endless = "%%ddp\ntrainer = L.Trainer(max_epochs=-1, **plain)\ntrainer.fit(model, loader)"
        assert lit.fail(endless, interrupt_on="[rank 1] training").ename == "KeyboardInterrupt"
        before, w = w, lit.value("model.w.item()")
        assert w >= before + 6
        assert_usable(lit, w)
        assert lit.on_ranks("model(torch.tensor(1.0)).item()") == [w, w]
    lit.run("%%ddp\nL.Trainer(max_epochs=1, **plain).fit(model, loader)")
    assert_usable(lit, w + 2)


def test_metrics_and_callbacks_from_a_plain_cell_serve_run_after_run(lit):
    lit.run("""
        import torchmetrics
        class Measured(Lit):
            def __init__(self):
                super().__init__()
                self.total = torchmetrics.SumMetric()
            def validation_step(self, batch, index):
                self.total(batch)
                self.log("total", self.total)
        model, best = Measured(), L.pytorch.callbacks.ModelCheckpoint(monitor="total")
        options = dict(max_epochs=1, callbacks=[best], logger=False)
    """)
    for w in (2.0, 4.0):
        assert lit.run("%%ddp\nL.Trainer(**options).fit(model, loader, loader)").notices == ""
        assert lit.run("assert best.best_model_score == 4").notices == ""
        assert lit.value("model.w.item(), model.total(torch.tensor(7.0)).item(), model.total.update_count") == (w, 7, 1)
        lit.run("model.total.reset(); model.total.label = str(model.w.item())")
    lit.run("L.Trainer(max_epochs=1, **plain).fit(model, loader, loader)")


def test_the_separate_package_is_adapted_too(nb):
    nb.run(SETUP.replace("lightning as L", "pytorch_lightning as L"))
    nb.run("%%ddp\nL.Trainer(max_epochs=1, **plain).fit(model, loader)")
    assert_usable(nb, 2.0)


def test_fabric_runs_twice_and_after_a_restart(lit):
    lit.run("opt = torch.optim.SGD(model.parameters(), 1.0); originals = model, opt, loader")
    for w in (2.0, 4.0, 6.0):
        assert lit.run(FABRIC).notices == ""
        assert_usable(lit, w)
        assert lit.value("[a is b for a, b in zip(originals, (model, opt, loader))]") == [True] * 3
        lit.run("%ddp restart" if w == 4 else "pass")


def test_fabric_from_a_plain_cell_joins_the_group(lit):
    lit.run("opt = torch.optim.SGD(model.parameters(), 1.0); fabric = L.Fabric()")
    assert lit.run(FABRIC.replace("fabric = L.Fabric()\n", "")).notices == ""
    assert_usable(lit, 2.0)


def test_fabric_goes_on_after_a_stop(lit):
    lit.run("opt = torch.optim.SGD(model.parameters(), 1.0)")
    lit.run(FABRIC)
    step = "opt.zero_grad(); fabric.backward(model.training_step(next(iter(loader)), 0)); opt.step()"
    lit.fail(f"%%ddp\n{step}\nprint('go' + 'ing')\nwhile True: {step}", interrupt_on="[rank 1] going")
    w = lit.value("model.w.item()")
    assert w >= 4
    assert lit.run(f"%%ddp\n{step}").notices == ""
    assert_usable(lit, w + 2)
