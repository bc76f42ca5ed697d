"""`--profile` and `--detect-nan` on loops that a framework runs."""

import re

import pytest

pytestmark = pytest.mark.slow

DATA = """
class Data(torch.utils.data.Dataset):
    def __len__(self): return 24
    def __getitem__(self, i): time.sleep(delay); return {"input_ids": torch.arange(8), "labels": torch.arange(8)}
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
model = LlamaForCausalLM(LlamaConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2))
delay = 0.4
"""
LOOPS = {
    "transformers": """
def train():
    arguments = TrainingArguments("out", per_device_train_batch_size=1, num_train_epochs=1, report_to="none", save_strategy="no")
    Trainer(model, arguments, train_dataset=Data()).train()
""",
    "lightning": """
import lightning as L
class Lit(L.LightningModule):
    def training_step(self, batch): return self.model(**batch).loss
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
def train():
    lit = Lit(); lit.model = model
    L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(lit, DataLoader(Data()))
""",
}


@pytest.mark.parametrize("framework", LOOPS)
def test_a_slow_loader_and_a_nan_are_named(nb, framework):
    pytest.importorskip(framework)
    nb.run(DATA + LOOPS[framework])
    assert "Verdict: the loader is too slow" in nb.run("%%ddp --profile\ntrain()").text
    nb.run("delay = 0")
    nb.run("%%ddp --detect-nan\ntrain()")
    nb.run("model.model.layers[0].mlp.up_proj.weight.data[0] = float('nan')")
    text = nb.fail("%%ddp --detect-nan\ntrain()").text
    assert re.search(r"layers.0.mlp.up_proj` \(Linear\).*Its weights held NaN", text, re.DOTALL), text
