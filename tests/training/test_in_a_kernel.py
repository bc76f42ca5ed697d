"""The helpers and guards in real `%%ddp` cells: across cells, failures, restarts and the stop button."""

import pytest

SETUP = """
    import copy, random, time, numpy as np, torch, nbddp
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel as DDP
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(23, 4).double(), torch.randn(23, 1).double())
    loader = DataLoader(data, batch_size=7, shuffle=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).double()
    single = copy.deepcopy(model)
    def train(net, batches):
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x, y in batches:
            opt.zero_grad(); (net(x) - y).square().mean().backward(); opt.step()
    def gap():
        pairs = zip(model.state_dict().values(), single.state_dict().values())
        return max((a - b).abs().max().item() for a, b in pairs)
"""


def quietly(nb, code):
    cell = nb.run(code)
    assert not cell.notices, cell.notices


@pytest.mark.parametrize("higher_order", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_prepared_objects_stay_right_through_cells_failures_and_another_number_of_ranks(nb, higher_order):
    nb.run(SETUP)
    nb.run(
        "torch.manual_seed(1)\nfor _ in range(6): train(single, loader)\nafter = torch.rand(1); torch.manual_seed(1);"
    )
    prepare = f"nbddp.prepare(model, loader, sync_batchnorm=True, higher_order={higher_order})"
    quietly(nb, f"%%ddp -n 2\nnet, batches = {prepare}\ntrain(net, batches)\nbest = copy.deepcopy(net)")
    assert nb.value("net is model, type(best).__name__, type(model[1]).__name__") == (True, "Sequential", "BatchNorm1d")
    quietly(nb, "%%ddp\ntrain(net, batches)")
    assert nb.attempt("%%ddp\nassert rank == 0\ntorch.distributed.barrier()").ename == "RankError"
    quietly(nb, "%%ddp\ntrain(net, batches)")
    quietly(nb, "%%ddp -n 3\ntrain(net, batches)")
    quietly(nb, "train(net, batches)")
    quietly(nb, f"%%ddp\nmodel, batches = {prepare}\ntrain(model, batches)")
    assert nb.value("gap()") < 1e-9 and nb.value("torch.equal(after, torch.rand(1))")


def test_a_loop_that_is_stopped_or_fails_leaves_no_weight_or_random_state(nb):
    nb.run(SETUP)
    start = (
        "%%ddp -n 2\nnet, batches = nbddp.prepare(nn.Linear(4, 1).double(), loader)\nfor x, y in batches:\n    net(x)\n"
    )
    for ending, options in (("1 / 0", {}), ("print('in'); time.sleep(600)", {"interrupt_on": "] in"})):
        assert nb.attempt(f"{start}    {ending}", **options).status == "error"
        quietly(nb, "%%ddp\nnet(torch.full((1, 4), rank * 1.0).double()).sum().backward()")
        assert nb.value("net.weight.grad.tolist()") == [[0.5] * 4]
        first, second = nb.on_ranks("(torch.rand(1).item(), np.random.rand(), random.random(), torch.initial_seed())")
        assert first == second and first[-1] == 0


def test_guards_name_the_variable_and_line_and_can_be_switched_off(nb):
    nb.run(SETUP)
    cell = """
        %%ddp -n 2
        net, wide = DDP(model), nn.DataParallel(single)
        sampler = DistributedSampler(range(4), seed=rank)
        held_out = DataLoader(data, 8, sampler=DistributedSampler(data))
        train(net, loader)
        for _ in range(3): list(sampler)
        with torch.no_grad(): [wide(x) for x, _ in held_out]
    """
    notices = nb.run(cell).notices.splitlines()
    for parts in (
        ("`sampler`", "list(sampler)", "without set_epoch"),
        ("`sampler`", "same `seed`"),
        ("`held_out`", "pads 23 samples to 24"),
        ("`wide`", "nn.DataParallel"),
        ("`model`", "net(x)", "same batches"),
    ):
        assert sum(all(part in notice for part in parts) for notice in notices) == 1, (parts, notices)
    nb.run("%config DDPMagics.disabled_guards = ['padding']")
    assert len(nb.run(cell).notices.splitlines()) == len(notices) - 1
    nb.run("%config DDPMagics.guards = False")
    quietly(nb, cell)


@pytest.mark.slow
def test_bad_input_fails_the_cell_alike_on_every_rank(nb):
    nb.run(SETUP)
    for call, said in (("prepare(model if rank else 3)", "of type int"), ("gather([1] if rank else {})", "a dict")):
        cell = nb.attempt(f"%%ddp -n 2\nnbddp.{call}")
        assert cell.ename == "RankError" and said in cell.text
        assert nb.value("__import__('sys').last_value.ranks") == [0, 1]


FRAMEWORKS = {
    "lightning": """
        import lightning
        class Task(lightning.LightningModule):
            def __init__(self): super().__init__(); self.net = nn.Linear(4, 1).double()
            def training_step(self, batch, _): return (self.net(batch[0]) - batch[1]).square().mean()
            def validation_step(self, batch, _): self.net(batch[0])
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        trainer = lightning.Trainer(max_epochs=3, devices=2, strategy="ddp", logger=False, enable_checkpointing=False)
        trainer.fit(Task(), loader, DataLoader(TensorDataset(*data[:8]), 2))
    """,
    "accelerate": """
        import accelerate
        net, batches = accelerate.Accelerator(cpu=True).prepare(nn.Linear(4, 1).double(), loader)
        for _ in range(3): train(net, batches)
    """,
    "transformers": """
        import transformers
        shape = dict(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (15, 6))]
        settings = transformers.TrainingArguments(
            "out", use_cpu=True, per_device_train_batch_size=2, eval_strategy="epoch", save_strategy="no", report_to=[])
        language_model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
        transformers.Trainer(language_model, settings, train_dataset=rows, eval_dataset=rows).train()
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_guards_are_silent_under_frameworks(nb, name):
    pytest.importorskip(name)
    nb.run(SETUP)
    quietly(nb, f"        %%ddp -n 2{FRAMEWORKS[name]}")
