"""DeepSpeed's ZeRO, on its CPU accelerator."""

import pytest
from libraries.stories import Recipe

IMPORTS = """
import os; os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed
"""
SET_UP = "model, rows = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(4, 2, 3, 4)"
TRAIN = """
def train():
    config = {{"train_micro_batch_size_per_gpu": 3, "zero_optimization": {{"stage": {}}}}}
    own = copy.deepcopy(model)
    engine, *_ = deepspeed.initialize(model=own, optimizer=torch.optim.Adam(own.parameters(), 0.01), config=config)
    for x in rows[:, rank]:
        engine.backward(engine(x).square().mean()); engine.step()
    with deepspeed.zero.GatheredParameters(list(own.parameters())):
        model.load_state_dict(own.state_dict())
train()
"""
RECIPES = {f"stage {stage}": Recipe(SET_UP, TRAIN.format(stage), "numbers(*model.parameters())") for stage in (1, 2, 3)}


@pytest.mark.parametrize("name", RECIPES)
def test_it_trains_as_under_torchrun_and_is_used_in_a_plain_cell(story, torchrun, name):
    first, result = story.follow(RECIPES[name])
    assert result == pytest.approx(torchrun(name), abs=1e-5)
    assert first != pytest.approx(result, abs=1e-4)
