"""Models and datasets of other libraries, prepared and sharded."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from training.recipes import fit, loader, matches_one_process, mlp, mse, unprepared

import nbddp


def test_a_scripted_model(two):
    def program(prepare):
        return fit(*prepare(torch.jit.script(mlp()), loader(22, 7)))

    matches_one_process(two, program)


def test_a_recurrent_model_that_returns_a_distribution(three):
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.LSTM(1, 1, batch_first=True).double()

        def forward(self, x):
            return torch.distributions.Normal(self.cell(x[..., None])[0][:, -1], 1)

    matches_one_process(
        three, lambda prepare: fit(*prepare(Policy(), loader(22, 7)), lambda net, x, y: -net(x).log_prob(y).mean())
    )


def test_a_moving_average_of_a_prepared_model(two):
    def program(prepare):
        net, batches = prepare(mlp(), loader(22, 7))
        average = torch.optim.swa_utils.AveragedModel(net)
        fit(net, batches, lambda net, x, y: (average.update_parameters(net), mse(net(x), y))[1])
        return net, average

    matches_one_process(two, program)


@pytest.mark.slow
def test_transformers_peft_and_datasets(two):
    for name in ("transformers", "peft", "datasets"):
        pytest.importorskip(name)

    def program(prepare):
        import datasets
        import peft
        import transformers

        rows = datasets.Dataset.from_dict({"input_ids": torch.randint(20, (15, 6)).tolist()}).with_format("torch")
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **shape))
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"]))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        net, *loaders = prepare(model, DataLoader(rows, 7, shuffle=True), DataLoader(rows.to_iterable_dataset(), 7))
        optimizer = torch.optim.SGD(net.parameters(), 1.0)
        for batch in (batch for batches in loaders for batch in batches):
            optimizer.zero_grad()
            net.train()(**batch, labels=batch["input_ids"]).loss.backward()
            optimizer.step()
        if prepare is not unprepared:
            assert nbddp.gather(nbddp.shard(rows)[:]["input_ids"]).equal(rows[:]["input_ids"])
            assert len(nbddp.shard(rows.select([0]))) == (nbddp.rank() == 0)
            if nbddp.rank() == 0:
                assert net.eval().generate(input_ids=batch["input_ids"], max_new_tokens=2).size(1) > 6
        return net

    matches_one_process(two, program, tolerance=1e-5)
