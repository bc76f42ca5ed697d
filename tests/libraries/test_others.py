"""fastai, Keras 3, torchmetrics, timm with torchvision, Hydra and bitsandbytes."""

import pytest
from libraries.stories import Recipe

IMPORTS = """
import bitsandbytes, keras, timm.optim, timm.utils, torchmetrics, torchvision
from fastai.distributed import *
from fastai.tabular.all import *
"""
FASTAI = Recipe(
    """
    table = pd.DataFrame({"a": np.arange(32.0), "y": np.arange(32.0) / 9})
    data = TabularDataLoaders.from_df(table, y_names="y", cont_names=["a"], bs=4, valid_idx=range(8))
    learn = tabular_learner(data, layers=[3], config={"use_bn": False, "bn_cont": False})
    """,
    """
    with learn.distrib_ctx(sync_bn=False):
        learn.fit_one_cycle(2, 0.01)
    """,
    "numbers(*learn.model.parameters(), *map(list, learn.recorder.values))",
    gpus=True,  # its distributed training knows no CPU
)
KERAS = """
keras.utils.set_random_seed(0)
x = keras.Input((4,)); hidden = keras.layers.Dense(3)(x)
model, encoder = keras.Model(x, keras.layers.Dense(1)(hidden)), keras.Model(x, hidden)
model.compile("adam", "mse")
loader = DataLoader(TensorDataset(torch.randn(14, 4), torch.randn(14, 1)), 6)
"""
RECIPES = {
    "fastai": FASTAI,
    "keras": Recipe(
        KERAS,
        "net, batches = nbddp.prepare(model, loader)\nnet.fit(batches, epochs=2, shuffle=False, verbose=0);",
        "numbers(*model.get_weights(), *encoder.get_weights())",
    ),
    "timm": Recipe(
        """
        from torchvision.transforms import v2
        model = timm.create_model("test_resnet", num_classes=3)
        opt, ema = timm.optim.create_optimizer_v2(model, "sgd", 0.01), timm.utils.ModelEmaV3(model, 0.5)
        steps = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)])
        loader = DataLoader(torchvision.datasets.FakeData(8, (3, 32, 32), 3, steps), 4)
        accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        """,
        """
        net, batches = nbddp.prepare(model, loader)
        for x, y in batches:
            opt.zero_grad(); nn.functional.cross_entropy(out := net(x), y).backward(); opt.step()
            ema.update(model); accuracy.update(out, y)
        score = accuracy.compute()
        """,
        "numbers(model.fc.weight, ema.module.fc.weight, score)",
    ),
    "bitsandbytes": Recipe(
        """
        frozen = bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float32, quant_type="nf4").to("cpu")
        model = nn.Sequential(frozen.requires_grad_(False), nn.Linear(64, 64))
        opt = bitsandbytes.optim.AdamW8bit(model[1].parameters(), 0.01)
        loader = DataLoader(torch.randn(8, 64), 4)
        """,
        """
        net, batches = nbddp.prepare(model, loader)
        for x in batches:
            opt.zero_grad(); net(x).square().mean().backward(); opt.step()
        """,
        "numbers(model[1].weight, model(torch.ones(2, 64)))",
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_it_trains_as_under_torchrun_and_is_used_in_a_plain_cell(open_story, torchrun, name):
    first, result = open_story(RECIPES[name].gpus).follow(RECIPES[name])
    assert result == pytest.approx(torchrun(name), abs=1e-5)
    assert first != pytest.approx(result, abs=1e-4)


def test_a_learner_predicts_in_a_plain_cell(open_story):
    story = open_story(gpus=True)
    story.follow(FASTAI)
    assert story.value("len(learn.recorder.values), len(learn.get_preds()[0])") == [2, 8]


def test_keras_fits_a_prepared_loader_as_one_process_does_under_the_notebooks_policy(story):
    recipe = RECIPES["keras"]
    story.run(KERAS + recipe.train)
    alone = story.value(recipe.result)
    assert story.follow(recipe)[0] == pytest.approx(alone, abs=1e-5)
    story.ddp("made = keras.Model(x, keras.layers.Dense(2)(hidden))")
    story.run("made.save('made.keras'); loaded = keras.saving.load_model('made.keras')")
    assert story.value("numbers(*loaded.get_weights()[:2]) == numbers(*model.get_weights()[:2])")
    story.run("keras.mixed_precision.set_global_policy('mixed_bfloat16')")
    assert story.on_ranks("keras.layers.Dense(1).compute_dtype") == ["bfloat16"] * 2
    story.run("keras.mixed_precision.set_global_policy('float32')")


def test_a_hydra_script_runs_twice_and_a_composed_config_travels(story, tmp_path):
    (tmp_path / "config.yaml").write_text("lr: 0.1\ntwice: ${lr}")
    (tmp_path / "app.py").write_text(
        "import hydra\nseen = []\n@hydra.main('.', 'config', version_base=None)\n"
        "def main(cfg): seen.append(cfg.twice)\nmain()"
    )
    for lr in (0.5, 0.25):
        story.ddp(f"%run app.py lr={lr}")
        assert story.on_ranks("seen") == [[lr]] * 2
    story.run("""
        import hydra, omegaconf
        omegaconf.OmegaConf.register_new_resolver("double", lambda x: 2 * x, replace=True)
        with hydra.initialize_config_dir(os.getcwd(), version_base=None):
            cfg = hydra.compose("config", ["twice='${double:${lr}}'"])
    """)
    assert story.on_ranks("cfg.twice") == [0.2, 0.2]
