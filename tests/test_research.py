"""The extension points that need no change to tfsgen, and the code of the pages about them."""

import re
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tfsgen
from tfsgen.models import METHODS

DOCS = Path(__file__).parents[1] / "docs"
SHORT_RUN = {"steps": 60, "validations": 1, "validation_episodes": 10, "preset": "quick"}


def read_code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def create_backbone():
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((20, 20, 1)),
        keras.layers.Conv2D(12, 5, 3),
        keras.layers.BatchNormalization(momentum=0.8),
        keras.layers.ReLU(),
        keras.layers.Flatten(),
        keras.layers.Dense(20),
    ]
    return keras.Sequential(layers, name="mine")


@pytest.mark.slow
@pytest.mark.parametrize("trainable", [True, False])
def test_keras_backbone_trains_unless_frozen(tmp_path, unseen, trainable):
    backbone = create_backbone()
    backbone.trainable = trainable
    model = tfsgen.train("dam", "glyphs", tmp_path / "run", backbone=backbone, **SHORT_RUN)
    kernel = model.stored.weights[f"embedding/backbone/mine/{backbone.layers[0].name}/kernel"]
    assert np.array_equal(kernel, backbone.layers[0].kernel) != trainable
    assert model.evaluate(shots=5, episodes=20)["accuracy"] > 50
    features = model.embed(unseen[0])
    assert features.shape == (40, 20)
    assert model.keras
    assert_allclose(model.embed(unseen[0]), features, atol=1e-4)
    tfsgen.train("dam", "glyphs", tmp_path / "run", backbone=backbone, **SHORT_RUN)


def predict_nearest(support, labels, query):
    return labels[(query @ support.T).argmax(axis=1)]


class NearestNeighbourEstimator:
    def fit(self, support, labels):
        self.examples = support, labels

    def predict(self, query):
        return predict_nearest(*self.examples, query)


def test_baselines_run_on_the_same_episodes(dam):
    def predict_by_index(support, labels, query):
        return np.eye(5)[np.repeat(range(5), 15)]

    options = {"ways": 5, "shots": 2, "episodes": 30, "seed": 3}
    baselines = {
        "function": predict_nearest,
        "estimator": NearestNeighbourEstimator(),
        "by_index": predict_by_index,
    }
    result = dam.evaluate(compare=baselines, **options)
    compared = result["compared"]
    assert compared["function"] == compared["estimator"]
    assert compared["by_index"]["accuracy"] == pytest.approx(20, abs=4)
    paired = compared["function"]
    assert paired["difference"] == pytest.approx(result["accuracy"] - paired["accuracy"])
    assert paired["difference_ci95"] < paired["ci95"]
    assert "estimator, 5-way 2-shot" in str(result)
    accuracies = [
        np.mean(predict_nearest(*episode[:3]) == episode.query_labels)
        for episode in dam.episodes(features=True, **options)
    ]
    assert 100 * np.mean(accuracies) == pytest.approx(paired["accuracy"])
    first, embedded = next(dam.episodes(**options)), next(dam.episodes(features=True, **options))
    assert_allclose(dam.embed_pixels(first.query), embedded.query, atol=1e-4)
    with pytest.raises(tfsgen.InputError, match="odd must give a label for each query"):
        dam.evaluate(compare={"odd": lambda *_: [0]}, **options)


@pytest.mark.slow
def test_code_of_research_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(read_code_blocks("research.md"))
    for original, shorter in {
        "steps=500": "steps=2, batch_size=2, queries=1",
        "pretrain_fraction=0": "widths=(4, 4), residual_blocks=(0, 0), expansion=2",
        '"runs/mine",': '"runs/mine", validation_episodes=2,',
        "model.compile(": "model.compile(run_eagerly=True, ",
        "episodes=600": "episodes=10",
        "take(20)": "take(1)",
    }.items():
        code = code.replace(original, shorter)
    variables = {}
    exec(code, variables)
    assert variables["result"]["compared"]["1-NN"]["accuracy"] > 50
    assert variables["probabilities"].shape == (2, 10, 10)
    assert variables["trained"].config.backbone == variables["model"].config.backbone == "mine"


@pytest.mark.slow
def test_method_of_guide_trains_evaluates_and_exports(tmp_path, monkeypatch, unseen):
    module, usage = read_code_blocks("add-a-method.md")
    (tmp_path / "matching.py").write_text(module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(METHODS, "matching", {})
    miniature = "steps=60, widths=(16, 16, 16), residual_blocks=(0, 0, 0), queries=3"
    usage = usage.replace("steps=500", miniature).replace("shots=1", "shots=1, episodes=30")
    variables = {}
    exec(usage, variables)
    assert variables["result"]["accuracy"] > 50
    assert variables["model"].keras.head.logit_scale == 20
    expected = variables["model"].adapt(unseen[:7, 0], range(7)).predict(unseen[0])
    assert len(variables["directories"]) == 4
    for directory in variables["directories"].values():
        task = tfsgen.load(directory).adapt(unseen[:7, 0], range(7))
        assert_allclose(task.predict(unseen[0]), expected, atol=1e-3)
    del sys.modules["matching"]
