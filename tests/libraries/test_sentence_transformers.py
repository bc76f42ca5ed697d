"""sentence-transformers, whose loss holds the model, and whose arguments depend on the world that they are made in."""

import pytest
from libraries.stories import Recipe

IMPORTS = """
import datasets, tokenizers, transformers
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import evaluation, losses
"""
TINY = """
words = ["[PAD]", *"abcdefgh"]
core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[PAD]"))
core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]").save_pretrained("tiny")
config = transformers.BertConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0  # a GPU's seed depends on its rank here
transformers.BertModel(config).save_pretrained("tiny")
nbddp.barrier()
model = SentenceTransformer("tiny")
"""
DATA = """
def texts():  # the last batch is incomplete
    return [" ".join(random.choices("abcdefgh", k=random.randint(2, 5))) for _ in range(10)]
data = datasets.Dataset.from_dict({"anchor": texts(), "positive": texts()})
loss = losses.MultipleNegativesRankingLoss(model)
evaluator = evaluation.TripletEvaluator(texts(), texts(), texts(), write_csv=False)
"""
ARGUMENTS = """
args = SentenceTransformerTrainingArguments(
    "out", per_device_train_batch_size=2, num_train_epochs=1, learning_rate=0.01, eval_strategy="epoch",
    save_strategy="no", report_to=[], optim="sgd",
)
"""
TRAINER = "trainer = SentenceTransformerTrainer(model, args, train_dataset=data, loss=loss, evaluator=evaluator)\n"
TRAIN = "trainer.train();"
RESULT = "numbers(model.encode(['a b', 'c d e'])) + [trainer.state.global_step]"
RECIPES = {
    "made in the cell": Recipe(TINY + DATA, ARGUMENTS + TRAINER + TRAIN, RESULT),
    "arguments from a plain cell": Recipe(TINY + DATA + ARGUMENTS, TRAINER + TRAIN, RESULT),
    "trainer from a plain cell": Recipe(TINY + DATA + ARGUMENTS + TRAINER, TRAIN, RESULT),
    "trainer from a plain cell, on GPUs": Recipe(TINY + DATA + ARGUMENTS + TRAINER, TRAIN, RESULT, gpus=True),
}


@pytest.mark.parametrize("name", RECIPES)
def test_it_trains_as_under_torchrun_and_is_saved_and_used_in_a_plain_cell(open_story, torchrun, name):
    story = open_story(RECIPES[name].gpus)
    first, result = story.follow(RECIPES[name])
    assert result == pytest.approx(torchrun(name), abs=1e-5)
    assert first != pytest.approx(result, abs=1e-3)
    story.run("trainer.save_model('saved'); model = SentenceTransformer('saved')")
    assert story.value(RESULT) == pytest.approx(result, abs=1e-5)


def test_a_pretrained_model_is_fine_tuned(story):
    story.run("model = SentenceTransformer('sentence-transformers/all-MiniLM-L6-v2')" + DATA)
    before = story.value("numbers(model.encode('a b'))")
    story.ddp(ARGUMENTS + TRAINER + TRAIN)
    after = story.value("numbers(model.encode('a b'))")
    assert after != pytest.approx(before, abs=1e-3)
    assert story.on_ranks("numbers(model.encode('a b'))") == [pytest.approx(after, abs=1e-5)] * 2
