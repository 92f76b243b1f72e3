"""`tfsgen.load` on Keras models and on their files."""

import pickle

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from tiny import build, make_patterns, make_tiny_config, make_tiny_fields, randomize_weights

import tfsgen
from tfsgen.layers.construction import use_dtype_policy

IMAGES = make_patterns(5, 2)


def predict(model):
    return model.adapt(IMAGES[:, 0], range(5)).predict(IMAGES[:, 1])


@pytest.mark.slow
def test_fitted_classifier_adapts_pickles_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fields = make_tiny_fields(
        "dam", "quick", steps=3, pretrain_fraction=0, image_size=20, fit="pad"
    )
    config = tfsgen.configure("dam", "glyphs", preset="quick", **fields)
    model = tfsgen.DAM(config)
    model.compile()
    model.fit(tfsgen.episodes(config), shuffle=False, verbose=0)
    episode = model.create_episode(IMAGES[None, :, :1], IMAGES[None, :, 1:])
    expected = np.reshape(model(episode), (5, 5))
    assert np.ptp(expected) > 0.05

    loaded = tfsgen.load(model)
    assert loaded.keras is model
    assert not list(tmp_path.iterdir())
    model.save("dam.keras")
    pickled = pickle.dumps(tfsgen.load("dam.keras"))
    (tmp_path / "dam.keras").unlink()
    export = tfsgen.load(loaded.export("dist", "savedmodel")["savedmodel"])
    for variant in (loaded, pickle.loads(pickled), export):
        assert_allclose(predict(variant), expected, atol=1e-4)
    loaded.adapt(IMAGES[:, 0], range(5)).save("task.npz")
    assert_allclose(export.load_task("task.npz").predict(IMAGES[:, 1]), expected, atol=1e-4)
    assert loaded.evaluate(shots=1, ways=5, episodes=5)["accuracy"] > 20
    description = tfsgen.train(init=model, run_dir="tuned", dry_run=True)
    assert description["config"]["widths"] == config.widths


@pytest.mark.slow
def test_generator_file_generates_at_any_size_pickles_and_exports(tmp_path):
    model = randomize_weights(build(make_tiny_config("matchinggan", "default", drawings=False)))
    model.save(tmp_path / "gan.keras")
    expected = tfsgen.load(model).generate(IMAGES[0], 4, size=24).astype(int)
    assert expected.shape == (4, 24, 24, 1)
    loaded = tfsgen.load(tmp_path / "gan.keras")
    export = tfsgen.load(loaded.export(tmp_path, "savedmodel", size=24)["savedmodel"])
    for variant in (loaded, pickle.loads(pickle.dumps(loaded)), export):
        assert_allclose(variant.generate(IMAGES[0], 4, size=24), expected, atol=1)


def test_mixed_precision_model_is_loaded_in_float32():
    config = make_tiny_config("protonet", "paper")
    with use_dtype_policy("mixed_bfloat16"):
        loaded = tfsgen.load(build(config))
    assert loaded.keras.compute_dtype == "float32"
    assert_allclose(predict(loaded), predict(tfsgen.load(build(config))), atol=1e-6)


def test_keras_backbone_is_loaded_from_an_instance_or_a_file(tmp_path):
    layers = keras.layers.Conv2D(16, 5, 5, name="conv"), keras.layers.Flatten(name="flatten")
    backbone = keras.Sequential([keras.Input((20, 20, 1), name="images"), *layers], name="mine")
    backbone.save(tmp_path / "backbone.keras")
    expected = predict(tfsgen.load(backbone))
    assert expected.argmax(axis=1).tolist() == list(range(5))
    assert_allclose(predict(tfsgen.load(tmp_path / "backbone.keras")), expected, atol=1e-5)


def test_unregistered_layer_works_in_an_instance_and_is_reported_in_a_file(tmp_path):
    class Tanh(keras.layers.Layer):
        def call(self, inputs):
            return keras.ops.tanh(inputs)

    layers = keras.layers.Conv2D(16, 5, 5), Tanh(), keras.layers.Flatten()
    backbone = keras.Sequential([keras.Input((20, 20, 1)), *layers])
    assert predict(tfsgen.load(backbone)).argmax(axis=1).tolist() == list(range(5))
    backbone.save(tmp_path / "custom.keras")
    with pytest.raises(tfsgen.InputError, match=r"cannot load .*custom\.keras.*register"):
        tfsgen.load(tmp_path / "custom.keras")


def test_other_objects_and_damaged_keras_files_are_rejected(tmp_path):
    with pytest.raises(tfsgen.InputError, match="a path or a Keras model, got int"):
        tfsgen.load(3)
    (tmp_path / "empty.keras").touch()
    with pytest.raises(tfsgen.InputError, match=r"empty\.keras is damaged"):
        tfsgen.load(tmp_path / "empty.keras")
    with pytest.raises(tfsgen.InputError, match=r"missing\.keras does not exist"):
        tfsgen.load(tmp_path / "missing.keras")
