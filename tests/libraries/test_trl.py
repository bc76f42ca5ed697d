"""TRL's SFT and DPO with PEFT."""

import dataclasses

import pytest
from libraries.stories import Recipe

IMPORTS = """
import datasets, os, peft, tokenizers, transformers, trl.kernels.chunked_logprob
from trl import DPOConfig, DPOTrainer, GRPOConfig, SFTConfig, SFTTrainer
def without_triton():
    trl.kernels.chunked_logprob._TRITON_AVAILABLE &= "GPUSIM_STATE" not in os.environ  # the simulator runs no kernels
"""
MODEL = """
words = ["<pad>", "<eos>", *"abcdefgh"]
core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
config = transformers.LlamaConfig(
    vocab_size=10, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
    pad_token_id=0, eos_token_id=1, bos_token_id=None, initializer_range=0.3,
)
transformers.LlamaForCausalLM(config).save_pretrained(folder := "base")
nbddp.barrier()
base = transformers.AutoModelForCausalLM.from_pretrained(folder)
lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
def texts():
    return [" ".join(random.choices(words[2:], k=random.randint(2, 5))) + " " for _ in range(8)]
options = dict(
    output_dir="out", per_device_train_batch_size=2, max_steps=2, learning_rate=0.05, logging_steps=1,
    save_strategy="no", report_to=[], use_cpu=not torch.cuda.is_available(), optim="adamw_torch",
    bf16="GPUSIM_STATE" not in os.environ,  # the simulator has no matrix product that changes dtype
)
def adapter(model):
    return numbers(*(p for name, p in model.named_parameters() if "lora_" in name and ".default." in name))
def generated(model):
    prompt = tokenizer("a b", return_tensors="pt").input_ids.to(model.device)
    return model.generate(input_ids=prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False)[0].tolist()
"""
TEXTS = MODEL + "data = datasets.Dataset.from_dict({'text': texts()})\n"
PAIRS = MODEL + "data = datasets.Dataset.from_dict({'prompt': texts(), 'chosen': texts(), 'rejected': texts()})\n"
GIVEN = "train_dataset=data, processing_class=tokenizer"
SFT = f"trainer = SFTTrainer(model, SFTConfig(**options), {GIVEN})\n"
DPO = f"trainer = DPOTrainer(folder, args=DPOConfig(**options), peft_config=lora, {GIVEN})\n"
WRAP, TRAIN = "model = peft.get_peft_model(base, lora)\n", "without_triton(); trainer.train();"
RESULT = "adapter(trainer.model) + [entry['loss'] for entry in trainer.state.log_history if 'loss' in entry]"

RECIPES = {
    "sft": Recipe(TEXTS + WRAP, SFT + TRAIN, RESULT),
    "sft, made in a plain cell": Recipe(TEXTS + WRAP + SFT, TRAIN, RESULT),
    "dpo": Recipe(PAIRS, DPO + TRAIN, RESULT),
    "dpo, made in a plain cell": Recipe(PAIRS + DPO, TRAIN, RESULT),
}
# There, a plain cell sees several GPUs, which TRL refuses.
RECIPES |= {f"{name}, on GPUs": dataclasses.replace(recipe, gpus=True) for name, recipe in RECIPES.items()}


@pytest.mark.parametrize("name", RECIPES)
def test_it_trains_as_under_torchrun_and_is_saved_and_used_in_a_plain_cell(open_story, torchrun, name):
    story = open_story(RECIPES[name].gpus)
    _, result = story.follow(RECIPES[name])
    assert result == pytest.approx(torchrun(name), abs=1e-4)
    story.run("""
        trainer.save_model("saved")
        loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(folder), "saved")
    """)
    assert story.value("adapter(loaded)") == story.value("adapter(trainer.model)")
    assert story.value("any(p.any().item() for name, p in loaded.named_parameters() if 'lora_B' in name)")
    assert story.value("transformers.AutoTokenizer.from_pretrained('saved')('a b').input_ids") == [2, 3]
    assert story.value("generated(trainer.model)") == story.value("generated(loaded)")


def test_a_model_that_a_plain_cell_spread_over_the_gpus_trains_on_each_ranks_own(open_story, torchrun):
    story = open_story(gpus=True)
    spread = """
device_map = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers": 1, "model.norm": 1, "lm_head": 1}
with torch.random.fork_rng():
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)
"""
    _, result = story.follow(Recipe(TEXTS + spread + WRAP, SFT + TRAIN, RESULT))
    assert result == pytest.approx(torchrun("sft, on GPUs"), abs=1e-4)
    assert story.on_ranks("list({p.device.index for p in model.parameters()})") == [[0], [1]]
    assert story.value("sorted({p.device.index for p in model.parameters()}), base.hf_device_map == device_map") == [
        [0, 1],
        True,
    ]
    assert story.value("generated(model)") == story.on_ranks("generated(model)")[0]


def test_a_generation_batch_from_a_plain_cell_is_sized_for_the_pool(story):
    story.run("def config(**options): return GRPOConfig('out', use_cpu=True, **options)")
    story.run("early, chosen = config(gradient_accumulation_steps=2), config(generation_batch_size=32)")
    sizes = "early.generation_batch_size, config(gradient_accumulation_steps=2).generation_batch_size"
    assert story.on_ranks(sizes) == [[32, 32]] * 2
    assert "generation_batch_size is now 64, and not 32" in story.notebook.run("%%ddp\nchosen;").notices
