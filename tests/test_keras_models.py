"""Every method and preset, in miniature, used the way a Keras user would use it."""

import functools
import re
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tiny import SIZE, copy_values, find_changed, make_line_drawings, make_tiny_fields

import tfsgen
from tfsgen.layers.construction import seed_initializers
from tfsgen.models import BUILT_IN_METHODS, METHODS

CLASS_COUNT, IMAGES_PER_CLASS = 12, 5
DRAWINGS = np.concatenate(make_line_drawings(CLASS_COUNT, IMAGES_PER_CLASS))
PHOTOS = np.random.default_rng(0).integers(256, size=(*DRAWINGS.shape[:3], 3), dtype=np.uint8)
LABELS = np.repeat(np.arange(CLASS_COUNT), IMAGES_PER_CLASS)
IMAGES = {"drawings": DRAWINGS, "photos": PHOTOS // 4 + DRAWINGS // 2}
MODEL_CLASSES = {"dam": tfsgen.DAM, "protonet": tfsgen.ProtoNet, "matchinggan": tfsgen.MatchingGAN}
# A preset that has a separate architecture for drawings has two cases.
CASES = [
    (method, name, domain)
    for method in BUILT_IN_METHODS
    for name, preset in METHODS[method].items()
    for domain in ("photos", "drawings")[: len(preset.config_classes)]
]
BACKBONE_CASES = [case for case in CASES if case[0] != "matchinggan" and case[1] != "paper"]
STEP_COUNT = 2


def get_fields(method, preset, **overrides):
    fields = {"steps": 10, "batch_size": 2, "shots": 2, "image_size": SIZE, "fit": "stretch"}
    if method != "matchinggan":
        fields |= {"ways": 2, "queries": 2, "widths": (4, 4, 8), "residual_blocks": (0, 0, 0)}
    return make_tiny_fields(method, preset, **fields | overrides) | {"preset": preset}


def create_config(method, preset, domain="photos", **overrides):
    return tfsgen.configure(
        method, (IMAGES[domain], LABELS), **get_fields(method, preset, **overrides)
    )


def create_batches(config, count=STEP_COUNT, **options):
    """`config` has fewer steps than some tests take."""
    return tfsgen.episodes(config, **options).repeat().take(count)


def create_backbone(trainable=True):
    layers = [keras.layers.Conv2D(6, 5, 5, name="conv"), keras.layers.Flatten(name="flatten")]
    backbone = keras.Sequential([keras.Input((SIZE, SIZE, 3)), *layers], name="mine")
    backbone.trainable = trainable
    return backbone


def run_inference(loaded, domain="photos"):
    images = IMAGES[domain]
    if loaded.config.kind == "generator":
        return loaded.generate(images[:2], count=3, seed=0).astype(int)
    return loaded.adapt(images[[0, 5]], ["a", "b"]).predict(images[:10])


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def fitted(request):
    """A model after `fit` with validation data, a compiled metric and `EarlyStopping`."""
    method, preset, domain = request.param
    config = create_config(method, preset, domain)
    with seed_initializers(0):
        model = MODEL_CLASSES[method](config)
    metric = "mae" if config.kind == "generator" else "sparse_categorical_crossentropy"
    # `default` and `quick` have the same architectures, so one runs eagerly and one as a graph.
    model.compile(metrics=[metric], run_eagerly=preset == "default")
    batch_logs = []
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: batch_logs.append(dict(logs))
        ),
        # No epoch improves by this much, so training stops after the second one.
        keras.callbacks.EarlyStopping("val_loss", min_delta=1e6, patience=1),
    ]
    validation = create_batches(config, split="validation")
    history = model.fit(
        create_batches(config),
        validation_data=validation,
        epochs=5,
        callbacks=callbacks,
        shuffle=False,
        verbose=0,
    ).history
    return SimpleNamespace(
        model=model,
        config=config,
        domain=domain,
        metric=metric,
        history=history,
        batch_logs=batch_logs,
        validation=validation,
        episode=next(iter(validation)),
    )


def test_cases_cover_every_architecture():
    expected = {
        config_class
        for method in BUILT_IN_METHODS
        for preset in METHODS[method].values()
        for config_class in preset.config_classes
    }
    assert {type(create_config(*case)) for case in CASES} == expected


def test_fit_reports_epoch_means_and_stops_early(fitted):
    assert len(fitted.history["loss"]) == 2
    assert all(loss != 0 for loss in fitted.history["loss"] + fitted.history["val_loss"])
    last_epoch = fitted.batch_logs[STEP_COUNT:]
    for name in last_epoch[0].keys() - {fitted.metric}:
        expected = np.mean([logs[name] for logs in last_epoch])
        assert fitted.history[name][-1] == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert fitted.history[fitted.metric][-1] == pytest.approx(last_epoch[-1][fitted.metric])


def test_evaluate_repeats_last_validation_and_changes_no_weight(fitted):
    before = copy_values(fitted.model.get_named_weights())
    logs = fitted.model.evaluate(fitted.validation, return_dict=True, verbose=0)
    assert logs == pytest.approx({name: fitted.history[f"val_{name}"][-1] for name in logs})
    assert logs[fitted.metric] > 0
    assert not find_changed(before, copy_values(fitted.model.get_named_weights()))


def test_predict_agrees_with_evaluate(fitted):
    predictions = fitted.model.predict(fitted.validation, verbose=0)
    task_count = STEP_COUNT * fitted.config.batch_size
    if fitted.config.kind == "generator":
        assert predictions.shape == (task_count, 1, *fitted.config.image.shape)
        assert np.ptp(predictions) > 0 and np.abs(predictions).max() <= 1
        return
    assert predictions.shape == (task_count, 4, 2)
    labels = np.array([0, 0, 1, 1])
    loss = -np.log(predictions[:, np.arange(4), labels]).mean()
    accuracy = np.mean(predictions.argmax(axis=2) == labels)
    expected_loss = pytest.approx(loss, rel=1e-3, abs=1e-6)  # float32 steps by 1e-7 near 1.
    assert fitted.history["val_loss"][-1] == expected_loss
    assert fitted.history[f"val_{fitted.metric}"][-1] == expected_loss
    assert fitted.history["val_accuracy"][-1] == pytest.approx(accuracy)


def test_hand_built_episode_equals_pipeline_episode(fitted):
    expected = fitted.episode
    support, query = (
        np.uint8(np.round((x + 1) * 127.5)) for x in (expected.support, expected.query)
    )
    episode = fitted.model.create_episode(support, query, support_mask=expected.support_mask)
    assert isinstance(episode, tfsgen.Episode)
    for actual_field, expected_field in zip(episode, expected, strict=True):
        assert actual_field.shape == expected_field.shape
    episode = episode._replace(noise=expected.noise)
    assert_allclose(fitted.model(episode), fitted.model(expected), atol=1e-4)


def test_summary_shows_shapes_and_parameter_counts(fitted):
    lines = []
    fitted.model.summary(print_fn=lambda line, **_: lines.append(line), line_length=140)
    text = "\n".join(lines)
    assert "?" not in text and "unbuilt" not in text
    assert len(re.findall(r"\) +│ \[?\(None", text)) == len(fitted.model.layers) >= 2


def test_saved_model_keeps_its_class_and_all_variables(fitted, tmp_path):
    fitted.model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(reloaded) is type(fitted.model) is MODEL_CLASSES[fitted.config.method]
    assert reloaded.config == fitted.config
    expected, actual = (
        copy_values(fitted.model.get_named_state()),
        copy_values(reloaded.get_named_state()),
    )
    assert actual.keys() == expected.keys() and not find_changed(expected, actual)


@pytest.mark.slow
def test_fitted_model_and_its_file_load_infer_and_export(fitted, tmp_path):
    expected = run_inference(tfsgen.load(fitted.model), fitted.domain)
    assert np.ptp(expected) > 0
    fitted.model.save(tmp_path / "model.keras")
    loaded = tfsgen.load(tmp_path / "model.keras")
    if fitted.config.preset != "default":  # `quick` exports the same architectures.
        loaded = tfsgen.load(loaded.export(tmp_path / "dist", "savedmodel")["savedmodel"])
    actual = run_inference(loaded, fitted.domain)
    assert_allclose(actual, expected, atol=1 if fitted.config.kind == "generator" else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_arrays_and_tf_dataset_give_the_same_episodes(case):
    method, preset, domain = case
    pairs = tf.data.Dataset.from_tensor_slices((IMAGES[domain], LABELS))
    configs = create_config(*case), tfsgen.configure(method, pairs, **get_fields(method, preset))
    first, second = (next(iter(tfsgen.episodes(config, "test"))) for config in configs)
    assert_array_equal(first.support, second.support)
    assert first.support.shape[2:] == (2, *IMAGES[domain].shape[1:])


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_tfds_name_is_a_dataset(method, monkeypatch):
    import tensorflow_datasets as tfds

    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(shape=(SIZE, SIZE, 3)),
            "label": tfds.features.ClassLabel(num_classes=CLASS_COUNT),
        }
    )
    examples = tf.data.Dataset.from_tensor_slices({"image": IMAGES["photos"], "label": LABELS})
    splits = {"train": SimpleNamespace(num_examples=len(LABELS))}
    builder = SimpleNamespace(
        info=SimpleNamespace(features=features, supervised_keys=None, splits=splits),
        download_and_prepare=lambda: None,
        as_dataset=lambda split: examples,
    )
    monkeypatch.setattr(tfds, "builder", {"patterns": builder}.__getitem__)
    config = tfsgen.configure(method, "tfds:patterns", **get_fields(method, "quick"))
    episode = next(iter(tfsgen.episodes(config, "test")))
    pixels = np.round((episode.support[0, 0, 0].numpy() + 1) * 127.5)
    assert np.all(IMAGES["photos"] == pixels, axis=(1, 2, 3)).any()


@pytest.mark.slow
@pytest.mark.parametrize("case", BACKBONE_CASES, ids="-".join)
def test_own_backbone_trains_with_callbacks(case, tmp_path):
    config, backbone = create_config(*case), create_backbone()
    initial_kernel = backbone.get_layer("conv").kernel.numpy()
    model = MODEL_CLASSES[case[0]](config, backbone=backbone)
    model.compile(run_eagerly=True)
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    model.fit(create_batches(config, 2), callbacks=[checkpoint], shuffle=False, verbose=0)
    assert not np.array_equal(backbone.get_layer("conv").kernel, initial_kernel)
    restored = keras.saving.load_model(tmp_path / "model.keras")
    assert not find_changed(
        copy_values(model.get_named_state()), copy_values(restored.get_named_state())
    )


def test_frozen_backbone_keeps_its_weights():
    config, backbone = create_config("dam", "quick"), create_backbone(trainable=False)
    model = tfsgen.DAM(config, backbone=backbone)
    model.compile(run_eagerly=True)
    before = copy_values(model.get_named_weights())
    model.fit(create_batches(config, 2), shuffle=False, verbose=0)
    changed_layers = {
        name.split("/")[0] for name in find_changed(before, copy_values(model.get_named_weights()))
    }
    assert changed_layers == {"generators", "memory", "share_terms", "shot_terms"}


def test_backbone_alone_loads_as_classifier():
    backbone = create_backbone()
    before = backbone.get_weights()
    loaded = tfsgen.load(backbone)
    images = IMAGES["photos"].reshape(CLASS_COUNT, IMAGES_PER_CLASS, SIZE, SIZE, 3)
    probabilities = loaded.adapt(images[:4, 0], range(4)).predict(images[:4, 1])
    assert probabilities.argmax(axis=1).tolist() == [0, 1, 2, 3]
    assert loaded.keras.get_named_weights()["generators/for_task/kernel"].numpy().any()
    assert_array_equal(backbone.get_weights()[0], before[0])


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["quick", "memory"])
def test_fit_leaves_memory_filled_with_current_class_means(preset):
    config = create_config("dam", preset, augment=(), learning_rate=0.05)
    model = tfsgen.DAM(config)
    model.compile(run_eagerly=True)
    images = IMAGES["photos"].reshape(CLASS_COUNT, IMAGES_PER_CLASS, SIZE, SIZE, 3)
    tasks = images[:4].reshape(2, 2, *images.shape[1:])
    episode = model.create_episode(tasks[:, :, :2], tasks[:, :, 2:], classes=[[0, 1], [2, 3]])
    model.fit(episode, validation_data=episode, batch_size=1, epochs=2, verbose=0)
    means = model.embed(tf.constant(images[:4] / 127.5 - 1, tf.float32)).numpy().mean(axis=1)
    offsets = means - means.mean(axis=0)
    expected = offsets / np.sqrt((offsets**2).sum(axis=1, keepdims=True) + 1e-6)
    assert model.memory.filled.numpy().nonzero()[0].tolist() == [0, 1, 2, 3]
    assert_allclose(model.memory.means[:4], expected, atol=1e-2)


@pytest.mark.parametrize("network", ["conv", "strokes"])
def test_episodes_leave_pretrained_backbone_frozen(network):
    config = create_config("dam", "quick", "drawings", network=network, memory=4)
    model = tfsgen.DAM(config)
    model.compile(metrics=["accuracy", "sparse_categorical_crossentropy"], run_eagerly=True)
    fit = functools.partial(model.fit, shuffle=False, verbose=0)
    history = fit(create_batches(config, 2, phase="pretrain")).history
    assert history.keys() == {"loss", "accuracy", "sparse_categorical_crossentropy"}
    assert history["loss"][0] > 0 and history["sparse_categorical_crossentropy"][0] > 0
    pretrained = copy_values(model.get_named_weights())
    fit(batch for batch in create_batches(config, 2))
    changed_names = find_changed(pretrained, copy_values(model.get_named_weights()))
    assert "memory/means" in changed_names
    assert not [name for name in changed_names if name.startswith(("embedding/", "class_head/"))]


def test_subclass_adds_a_layer_and_overrides_score():
    class ScaledDAM(tfsgen.DAM):
        def __init__(self, config, **kwargs):
            super().__init__(config, **kwargs)
            self.scale = self.add_weight((), "zeros", name="scale")

        def score(self, state, query):
            return self.scale * super().score(state, query)

    config = create_config("dam", "quick")
    model = ScaledDAM(config)
    assert type(model) is ScaledDAM
    assert_allclose(run_inference(tfsgen.load(model)), 0.5)
    model.compile(run_eagerly=True)
    model.fit(create_batches(config, 1), shuffle=False, verbose=0)
    assert model.scale.numpy() != 0


@pytest.mark.slow
@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_compiled_metrics_work_under_a_strategy(method):
    config = create_config(method, "paper")
    with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
        model = MODEL_CLASSES[method](config)
        metric = "mae" if config.kind == "generator" else "sparse_categorical_crossentropy"
        model.compile(metrics=[metric])
    assert model.evaluate(create_batches(config, 1), return_dict=True, verbose=0)[metric] > 0


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_registered_method_builds_and_reloads(method, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "mine", {})
    tfsgen.register_method("mine", METHODS[method])
    config = tfsgen.configure("mine", (IMAGES["photos"], LABELS), **get_fields(method, "paper"))
    model = MODEL_CLASSES[method](config)
    model.save(tmp_path / "model.keras")
    assert tfsgen.load(tmp_path / "model.keras").config == config


def test_mistakes_name_the_argument_and_the_value():
    config, paper_config = create_config("dam", "quick"), create_config("dam", "paper")
    model = tfsgen.DAM(paper_config)
    model.compile()
    images = np.zeros((1, 2, 1, SIZE, SIZE, 3), np.uint8)
    grey_config = create_config("dam", "quick", "drawings")
    mistakes = {
        "method 'protonet', got one of 'dam'": lambda: tfsgen.ProtoNet(config),
        "tfsgen.configure, got str": lambda: tfsgen.DAM("quick"),
        "preset 'paper'": lambda: tfsgen.DAM(paper_config, backbone=create_backbone()),
        "a Keras model, got 'mobilenet'": lambda: tfsgen.DAM(config, backbone="mobilenet"),
        "channels=3": lambda: tfsgen.DAM(grey_config, backbone=create_backbone()),
        "loss must be None, got 'mse'": lambda: model.compile(loss="mse"),
        "Episode batches, .* got ndarray": lambda: model.fit(PHOTOS, LABELS),
        "no pretraining phase": lambda: model.fit(tfsgen.episodes(config, phase="pretrain")),
        r"support must .* got \[2, 1, 20": lambda: model.create_episode(images[0], images),
        r"classes must .* got \[3\]": lambda: model.create_episode(images, images, classes=[0] * 3),
    }
    for message, make_mistake in mistakes.items():
        with pytest.raises(tfsgen.InputError, match=message):
            make_mistake()
