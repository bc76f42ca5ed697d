"""The Transformers Trainer. Two ranks with batches of 2 must end where one process with batches of 4 does."""

import pytest

for library in ("transformers", "datasets", "peft"):
    pytest.importorskip(library)
pytestmark = pytest.mark.slow

SETUP = """
import copy, datasets, peft, transformers
from transformers import Trainer, TrainingArguments
config = transformers.GPT2Config(
    vocab_size=32, n_positions=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0,
    resid_pdrop=0, embd_pdrop=0, attn_pdrop=0,
)
model = transformers.GPT2LMHeadModel(config)
tokens = torch.randint(1, 32, (4, 6))
data = datasets.Dataset.from_dict({"input_ids": tokens.tolist(), "labels": tokens.tolist()})
def arguments(batch=2, **options):
    usual = dict(max_steps=2, optim="sgd", learning_rate=0.5, logging_steps=1, save_strategy="no", report_to=[])
    return TrainingArguments("out", per_device_train_batch_size=batch, dataloader_pin_memory=False, **usual | options)
def gap():
    return max((a - b).abs().max().item() for a, b in zip(model.parameters(), alone.parameters(), strict=True))
"""
LORA = "model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type='CAUSAL_LM', fan_in_fan_out=True))"
TRAIN = "%%ddp\ntrainer = Trainer(model, arguments(), train_dataset=data)\nresult = trainer.train()"


@pytest.fixture
def ready(nb):
    nb.run(SETUP + "alone = copy.deepcopy(model)")
    return nb


def assert_as_one_process(nb):
    assert nb.value("gap()") > 1e-4
    nb.run("Trainer(alone, arguments(4), train_dataset=data).train();")
    assert nb.value("gap()") < 1e-5


@pytest.mark.parametrize("adapter", ["pass", LORA], ids=["whole", "lora"])
def test_a_trainer_runs_twice_and_the_model_is_usable(ready, adapter):
    ready.run(f"{adapter}\nalone = copy.deepcopy(model)")
    for _ in range(2):
        assert ready.run(TRAIN).notices == ""
        assert_as_one_process(ready)
    assert ready.value("trainer.state.global_step, result.global_step, trainer.model is model") == (2, 2, True)
    assert ready.value("[entry['step'] for entry in trainer.state.log_history if 'loss' in entry]") == [1, 2]
    ready.run(
        "model.generate(input_ids=tokens, max_new_tokens=2); model.save_pretrained('saved'); copy.deepcopy(model)"
    )


@pytest.mark.parametrize("first", ["", "%%ddp\n"], ids=["plain", "ddp"])
@pytest.mark.parametrize("lines", [1, 2], ids=["arguments", "trainer"])
def test_what_an_earlier_cell_made_joins_the_group(ready, first, lines):
    code = ["args = arguments()", "trainer = Trainer(model, args, train_dataset=data)", "trainer.train();"]
    ready.run(first + "\n".join(code[:lines]))
    assert ready.run("%%ddp\n" + "\n".join(code[lines:])).notices == ""
    assert ready.value("args.world_size") == 1
    assert_as_one_process(ready)
    assert ready.on_ranks("args.process_index, trainer.evaluate(data)['eval_loss'] > 0") == [(0, True), (1, True)]


def test_a_trainer_outlives_the_making_of_another(ready):
    ready.run("%%ddp\nfirst = Trainer(model, arguments(), train_dataset=data)")
    ready.run("%%ddp\nsecond = Trainer(copy.deepcopy(model), arguments(), train_dataset=data)")
    assert ready.run("%%ddp\nfirst.train();").notices == ""
    assert_as_one_process(ready)


def test_a_model_trained_in_mixed_precision_comes_back_plain(ready):
    assert ready.run(TRAIN.replace("arguments()", "arguments(bf16=True, use_cpu=True)")).notices == ""
    assert ready.value("gap()") > 1e-4
    assert ready.value("vars(model).keys() & {'forward', '_original_forward'} or None") is None
    ready.run("torch.save(model, 'model.pt'); alone = copy.deepcopy(model)")
    ready.run(TRAIN)
    assert_as_one_process(ready)


def test_a_stopped_trainer_keeps_its_progress(ready):
    ready.run("""
        class Tell(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == 2:
                    print("train" + "ing")
    """)
    endless = TRAIN.replace("arguments()", "arguments(max_steps=10**6, learning_rate=0.1), callbacks=[Tell()]")
    assert ready.fail(endless, interrupt_on="[rank 1] training").ename == "KeyboardInterrupt"
    assert ready.value("trainer.state.global_step >= 2 and gap() > 1e-4")
    ready.run("alone = copy.deepcopy(model)")
    assert ready.run(TRAIN).notices == ""
    assert_as_one_process(ready)


@pytest.mark.parametrize("adapter", ["pass", LORA], ids=["whole", "lora"])
def test_a_pretrained_model_is_fine_tuned(ready, adapter):
    loaded = ready.attempt("""
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    """)
    if loaded.ename == "OSError":
        pytest.skip("distilbert/distilgpt2 could not be downloaded")
    ready.run(f"""
        {adapter}
        tokenizer.pad_token = tokenizer.eos_token
        data = datasets.Dataset.from_dict({{"text": [f"The rank of a teapot is {{n}}." for n in range(4)]}})
        data = data.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns="text")
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        def loss():
            return model.eval()(**collate([data[0]])).loss.item()
    """)
    before = ready.value("loss()")
    cell = ready.run("""
        %%ddp
        trainer = Trainer(model, arguments(learning_rate=0.02), collate, data, processing_class=tokenizer)
        trainer.train();
    """)
    assert cell.notices == ""
    after = ready.value("loss()")
    assert after < before
    assert ready.on_ranks("loss()") == pytest.approx([after] * 2, abs=1e-3)
