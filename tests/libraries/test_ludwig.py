"""Ludwig, which needs Python 3.12. Its own distributed training is Ray's, so each GPU gets one configuration."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ludwig"), reason="Ludwig is not installed")
IMPORTS = "import pandas as pd\nfrom ludwig.api import LudwigModel"


def test_a_configuration_for_each_rank_trains_as_in_a_plain_cell(story):
    story.run("""
        table = pd.DataFrame({"a": np.arange(64.0), "y": np.arange(64.0) / 9})
        def train(lr):
            config = {"input_features": [{"name": "a", "type": "number"}], "output_features": [{"name": "y", "type": "number"}]}
            model = LudwigModel(config | {"trainer": {"epochs": 2, "batch_size": 8, "learning_rate": lr}}, backend="local")
            model.train(table, output_directory=f"results-{lr}")
            model.save(f"model-{lr}")
            return model.predict(table)[0]["y_predictions"].tolist()
    """)
    for _ in range(2):
        story.run("found = nbddp.map(train, [0.1, 0.01])")
    found, loaded = story.value(
        "found, LudwigModel.load('model-0.1', backend='local').predict(table)[0]['y_predictions'].tolist()"
    )
    assert found[0] == pytest.approx(loaded, abs=1e-5) and found[0] != found[1]
    assert found[1] == pytest.approx(story.value("train(0.01)"), abs=1e-4)
