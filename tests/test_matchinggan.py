"""MatchingGAN's equations against NumPy, the invariants of its updates, and its use in Keras."""

import keras
import numpy as np
import numpy_layers
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from scipy import stats
from tiny import (
    build,
    copy_values,
    find_changed,
    get_first_batch,
    make_patterns,
    make_stored_model,
    make_tiny_config,
    randomize_weights,
)

import tfsgen
from tfsgen.inference.generator import Generator
from tfsgen.models.matchinggan import losses
from tfsgen.models.matchinggan.paper import sample_random_coefficients
from tfsgen.models.matchinggan.unet import INFERENCE

SET_COUNT, INPUT_COUNT = 4, 3
VARIANTS = {
    "paper": ("paper", {"block_layers": 1}),
    "drawings": ("quick", {}),
    "photos": ("quick", {"drawings": False}),
    "random": ("paper", {"block_layers": 0, "coefficients": "random", "skips": 1}),
    "two encoders": ("paper", {"block_layers": 0, "shared_encoder": False, "skips": 0}),
}
DESIGN_VARIANTS = ("paper", "drawings", "photos")
COEFFICIENTS = np.float32(np.random.default_rng(0).dirichlet(np.ones(INPUT_COUNT), SET_COUNT))
FULL_MASK = np.ones((SET_COUNT, INPUT_COUNT), np.float32)


def make_model(variant, **overrides):
    preset, fields = VARIANTS[variant]
    return randomize_weights(build(make_tiny_config("matchinggan", preset, **fields | overrides)))


def make_episode(model, **options):
    """Returns one task for each of 8 classes, with 3 inputs and 1 other image."""
    images = make_patterns()[:, None]
    return model.create_episode(images[:, :, :3], images[:, :, 3:4], **options)


def make_normal_array(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_eq_1_to_3_match_fuse_and_decode():
    model = make_model("paper")
    images, noise = np.tanh(make_normal_array(INPUT_COUNT, 20, 20, 1)), make_normal_array(8)
    levels = [level.numpy() for level in model.generator.encoder(images, mode=INFERENCE).values()]
    assert [level.shape[1] for level in levels] == [3, 5, 10]
    weights = copy_values(model.get_named_weights())
    query = numpy_layers.dense(noise, weights, "generator/matching/noise_encoder")
    cosines = np.array([numpy_layers.cosine(query, key.ravel()) for key in levels[0]])
    coefficients = numpy_layers.softmax(cosines)
    fused_levels = [np.tensordot(coefficients, level, 1)[None] for level in levels]
    expected = model.generator.decoder(fused_levels, mode=INFERENCE)

    episode = model.create_episode(images[None, None], images[None, None, :0])
    episode = episode._replace(noise=tf.constant(noise[None, None]))
    output = model.generator.run_episode(episode, INFERENCE)
    assert_allclose(output.coefficients[0], coefficients, atol=1e-5)
    assert_allclose(output.samples, expected, atol=1e-4)
    assert_allclose(model(episode)[0], expected, atol=1e-4)


def test_eq_4_weighted_reconstruction():
    inputs = make_normal_array(SET_COUNT, INPUT_COUNT, 5, 5, 2)
    samples = make_normal_array(SET_COUNT, 5, 5, 2)
    terms = [
        COEFFICIENTS[s, i] * np.abs(inputs[s, i] - samples[s]).mean()
        for s, i in np.ndindex(SET_COUNT, INPUT_COUNT)
    ]
    actual = losses.compute_reconstruction_loss(COEFFICIENTS, inputs, samples)
    assert_allclose(actual, sum(terms) / SET_COUNT, 1e-5)


def test_eq_5_hinge_losses():
    real, fake = 2 * make_normal_array(SET_COUNT, INPUT_COUNT), 2 * make_normal_array(SET_COUNT)
    expected = np.mean([max(0, 1 + x) for x in fake]) + np.mean([max(0, 1 - x) for x in real.flat])
    assert_allclose(losses.compute_discriminator_hinge_loss(real, FULL_MASK, fake), expected, 1e-5)
    assert_allclose(losses.compute_generator_hinge_loss(fake), -fake.mean(), 1e-5)


def test_eq_6_classification():
    logits, classes = make_normal_array(SET_COUNT, INPUT_COUNT, 6), np.array([[5], [0], [2], [2]])
    terms = [
        -np.log(numpy_layers.softmax(logits[s, i])[classes[s, 0]])
        for s, i in np.ndindex(SET_COUNT, INPUT_COUNT)
    ]
    actual = losses.compute_classification_loss(logits, classes, FULL_MASK)
    assert_allclose(actual, np.mean(terms), 1e-5)


def test_an_unknown_class_adds_no_classification_loss_or_gradient():
    logits = tf.Variable(make_normal_array(SET_COUNT, INPUT_COUNT, 6))
    with tf.GradientTape() as tape:
        loss = losses.compute_classification_loss(logits, np.full((SET_COUNT, 1), -1), FULL_MASK)
    assert float(loss) == 0
    assert not np.any(tape.gradient(loss, logits))


def test_eq_7_feature_matching():
    real, fake = make_normal_array(SET_COUNT, INPUT_COUNT, 9), make_normal_array(SET_COUNT, 9)
    distances = [np.abs(COEFFICIENTS[s] @ real[s] - fake[s]).mean() for s in range(SET_COUNT)]
    actual = losses.compute_feature_matching_loss(COEFFICIENTS, real, fake)
    assert_allclose(actual, np.mean(distances), 1e-5)


def test_eq_8_total_loss():
    model = make_model("paper", reconstruction_weight=0.3, feature_weight=2)
    model.compile()
    logs = model.train_step(get_first_batch(model.config))
    names = ("generator_hinge", "reconstruction", "generator_class", "feature_matching")
    expected = np.dot([1, 0.3, 1, 2], [float(logs[name]) for name in names])
    assert float(logs["loss"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_update_changes_only_its_own_network(variant):
    model = make_model(variant)
    model.compile()
    episode, tape = get_first_batch(model.config), tf.GradientTape()
    output = model.run_generator(episode, tape)
    for network, update in (
        ("discriminator", lambda: model.update_discriminator(episode, output)),
        ("generator", lambda: model.update_generator(episode, output, tape)),
    ):
        before = copy_values(model.get_named_state())
        update()
        updated = find_changed(before, copy_values(model.get_named_state()))
        assert {name.removeprefix("optimizers/").split("/")[0] for name in updated} == {network}
        kernels = {name for name in before if name.startswith(network) and name.endswith("kernel")}
        assert kernels <= updated


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_any_input_count_works_and_padding_has_no_effect(variant):
    model = make_model(variant)
    generator, images = Generator(make_stored_model(model)), make_patterns(20, 1)[:, 0]
    noise = make_normal_array(5, model.config.spec.total_noise_size)
    for count in (1, 2, 19):
        assert generator.generate(images[:count], 3).shape == (3, 20, 20, 1)
        mask = (np.arange(20) < count).astype(np.float32)
        padded = generator.stored.engine("generate", images=images, mask=mask, noise=noise)
        unpadded = generator.stored.engine(
            "generate", images=images[:count], mask=mask[:count], noise=noise
        )
        assert_allclose(padded["samples"].astype(int), unpadded["samples"], atol=1)


def test_a_sample_depends_on_the_seed_and_not_on_the_count(gan, glyphs):
    split = glyphs.split("test")
    inputs = split.images[split.members[0][:3]]
    samples = gan.generate(inputs, count=70, seed=5).astype(int)
    assert_allclose(gan.generate(inputs, count=66, seed=5), samples[:66], atol=1)
    assert np.abs(gan.generate(inputs, count=70, seed=6) - samples).mean() > 3
    assert len(np.unique(samples, axis=0)) == 70


def test_random_coefficients_are_normalized_uniform_draws():
    assert make_model("random").generator.matching is sample_random_coefficients
    noise = make_normal_array(1, 2000, 8)
    coefficients = sample_random_coefficients(tf.zeros([1, 3, 4]), tf.ones([1, 3]), noise)
    uniform = np.random.default_rng(1).random((2000, 3))
    assert stats.ks_2samp(coefficients[0, :, 0], uniform[:, 0] / uniform.sum(1)).pvalue > 0.01


@pytest.mark.slow
def test_the_paper_preset_builds_and_trains_at_full_size():
    model = build(tfsgen.configure("matchinggan", "glyphs", preset="paper"))
    assert model.config.steps == 200 * 81 * 40 // 20
    assert model.discriminator.score_head.kernel.shape == (1024, 1)
    levels = model.generator.encoder(tf.zeros([1, 28, 28, 1]), mode=INFERENCE).values()
    assert [tuple(level.shape[1:]) for level in levels] == [(2, 2, 128), (4, 4, 128), (7, 7, 64)]
    model.compile()
    logs = model.train_step(next(iter(tfsgen.episodes(model.config))))
    assert np.isfinite(list(logs.values())).all()
    assert int(model.optimizer.iterations) == int(model.discriminator_optimizer.iterations) == 1


@pytest.mark.parametrize("variant", DESIGN_VARIANTS)
def test_every_design_is_the_same_class_and_its_summary_has_shapes(variant, monkeypatch):
    monkeypatch.setenv("COLUMNS", "150")  # The summary wraps at the terminal width.
    model = make_model(variant)
    assert type(model) is tfsgen.MatchingGAN
    assert len(model.get_named_weights()) == len(model.weights)
    excluded = model.get_named_weights().keys() - model.get_transferable_weights().keys()
    assert excluded == {"discriminator/class_head/kernel", "discriminator/class_head/bias"}
    lines = []
    model.summary(line_length=150, print_fn=lambda text, **_: lines.append(text))
    summary = "".join(lines)
    assert "(None, None, 20, 20, 1)" in summary and "(None, 8)" in summary
    assert "?" not in summary and "unbuilt" not in summary


@pytest.mark.slow
@pytest.mark.parametrize("variant", DESIGN_VARIANTS)
def test_evaluate_reports_the_mean_over_tasks_and_changes_no_weight(variant):
    model = make_model(variant)
    model.compile(metrics=["mae"])
    episode = make_episode(model, classes=np.arange(8)[:, None])
    before = copy_values(model.get_named_state())
    # Batches of 5 and 3 tasks, so the batch size is unknown while tracing.
    batches = tf.data.Dataset.from_tensor_slices(episode).batch(5)
    logs = model.evaluate(batches, return_dict=True, verbose=0)
    assert not find_changed(before, copy_values(model.get_named_state()))

    output = model.generator.run_episode(episode, INFERENCE)
    top_inputs = output.real_images.numpy()[np.arange(8), np.argmax(output.coefficients, 1)]
    assert logs["mae"] == pytest.approx(np.abs(output.samples - top_inputs).mean(), rel=1e-3)
    assert logs["reconstruction"] == pytest.approx(float(output.reconstruction_loss), rel=1e-3)
    scores = model.discriminator(output.samples).score
    assert logs["generator_hinge"] == pytest.approx(-np.mean(scores), abs=1e-4)


@pytest.mark.slow
def test_predict_takes_an_episode_or_a_dict_of_images_and_noise():
    model = make_model("drawings")
    episode, images = make_episode(model), make_patterns()[:, :3]
    expected = model.predict(episode, verbose=0)
    assert expected.shape == (8, 1, 20, 20, 1)
    noise = np.concatenate([episode.noise, -episode.noise], 1)
    actual = model.predict({"images": images, "noise": noise}, batch_size=5, verbose=0)
    assert actual.shape == (8, 2, 20, 20, 1)
    assert_allclose(actual[:, :1], expected, atol=1e-4)
    assert np.abs(actual[:, 1:] - expected).mean() > 0.01


def test_a_malformed_batch_is_refused_with_the_expected_form():
    model, images = make_model("drawings"), make_patterns()
    model.compile()
    noise = make_normal_array(8, 2, model.config.spec.total_noise_size)
    for inputs, message in (
        (images, "a dict with the keys 'images' and 'noise'"),
        ({"images": images[0], "noise": noise}, r"images must have the shape .*got \[10, 20,"),
        ({"images": images, "noise": noise[..., :8]}, r"noise must have the shape .*51\]"),
    ):
        with pytest.raises(tfsgen.InputError, match=message):
            model(inputs)
    for batch, message in (
        ((images, np.arange(8)), "must be an Episode"),
        (model.create_episode(images[None, :, :3], images[None, :, 3:]), "one-way tasks"),
        (model.create_episode(images[:, None], images[:, None, :0]), "query must have at least 1"),
    ):
        with pytest.raises(tfsgen.InputError, match=message):
            model.train_step(batch)


@pytest.mark.slow
def test_fit_reports_epoch_means_and_the_model_survives_saving(tmp_path):
    model = make_model("drawings")
    model.compile(keras.optimizers.Adam(1e-3))
    batch_losses = []
    recorder = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: batch_losses.append(logs["loss"])
    )
    history = model.fit(make_episode(model), batch_size=4, callbacks=[recorder], verbose=0).history
    assert len(set(batch_losses)) == 2
    assert history["loss"] == pytest.approx([np.mean(batch_losses)], rel=1e-5)
    assert history["reconstruction"][0] > 0 and history["discriminator_hinge"][0] > 0

    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(reloaded) is tfsgen.MatchingGAN
    assert not find_changed(
        copy_values(model.get_named_state()), copy_values(reloaded.get_named_state())
    )
