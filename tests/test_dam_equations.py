"""DAM's `paper` preset against the paper's equations, written out pair by pair in NumPy."""

import itertools

import numpy as np
import numpy_layers
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tiny import build, copy_values, get_first_batch, make_tiny_config, randomize_weights

from tfsgen.models.dam.gaussian import fit_gaussian

WAYS, SHOTS, MAP_SHAPE = 3, 2, (3, 3, 32)


@pytest.fixture(scope="module")
def model():
    return randomize_weights(
        build(make_tiny_config("dam", "paper", ways=WAYS, shots=SHOTS, residual_blocks=(0, 0, 0)))
    )


@pytest.fixture(scope="module")
def weights(model):
    return copy_values(model.get_named_weights())


@pytest.fixture(scope="module")
def support():
    return np.random.default_rng(0).random((WAYS, SHOTS, *MAP_SHAPE), np.float32)


def to_task(support):
    return support.reshape(1, *support.shape[:2], -1), np.ones((1, *support.shape[:2]), np.float32)


def compute_expected_gaussians(support, weights):
    def encode(pair):
        halves = [weights["encoder/own_conv/kernel"], weights["encoder/rival_conv/kernel"]]
        kernels = [np.concatenate(halves, 2), *(weights[f"encoder/conv{i}/kernel"] for i in (1, 2))]
        for block, kernel in enumerate(kernels):
            pair = numpy_layers.relu(
                numpy_layers.batch_norm(
                    numpy_layers.conv(pair, kernel), weights, f"encoder/norm{block}"
                )
            )
            pair = numpy_layers.max_pool(pair) if block < 2 else pair.mean((0, 1))
        return pair

    codes = [
        [
            encode(np.concatenate([support[n, k], support[d, m]], -1))  # Eq. 1
            for k, d, m in itertools.product(range(SHOTS), range(WAYS), range(SHOTS))
            if d != n
        ]
        for n in range(WAYS)
    ]
    assert np.shape(codes)[1] == SHOTS**2 * (WAYS - 1)
    return np.mean(codes, 1), np.sqrt(np.var(codes, 1, ddof=1) + 1e-6)  # Eq. 2, with its floor


def generate_expected_weights(codes, weights):
    task_code = np.concatenate(codes)  # Eq. 3
    halves = numpy_layers.dense(task_code, weights, "generators/kernel").reshape(
        2, 3, 3, MAP_SHAPE[2], -1
    )  # Eq. 4
    kernel = np.concatenate(halves, 2)
    kernel /= np.sqrt((kernel**2).sum((0, 1, 2)))  # Eq. 5
    *hyperplane, bias = numpy_layers.dense(task_code, weights, "generators/dense")
    logits = numpy_layers.dense(codes, weights, "generators/attention").reshape(WAYS, 2, *MAP_SHAPE)
    attention = 1 / (1 + np.exp(-np.concatenate([logits[:, 0], logits[:, 1]], -1)))
    return attention, kernel, hyperplane / np.linalg.norm(hyperplane), bias


def compute_expected_probabilities(support, query, generated):
    attention, kernel, hyperplane, bias = generated
    scores = np.zeros((WAYS, SHOTS))
    for n, k in np.ndindex(WAYS, SHOTS):
        attended = np.concatenate([support[n, k], query], -1) * (attention[n] + 1)  # Eq. 6
        scores[n, k] = (
            hyperplane @ numpy_layers.relu(numpy_layers.conv(attended, kernel)).ravel() + bias
        )  # Eq. 7
    return numpy_layers.softmax(scores).sum(1)  # Eq. 8


def test_embedding_is_conv_norm_relu_pool(model, weights):
    x = image = np.random.default_rng(1).uniform(-1, 1, model.config.image.shape)
    for stage in (f"embedding/backbone/stage{index}" for index in range(3)):
        x = numpy_layers.batch_norm(
            numpy_layers.conv(x, weights[f"{stage}/conv/kernel"]), weights, f"{stage}/norm"
        )
        x = numpy_layers.max_pool(numpy_layers.relu(x))
    assert_allclose(model.embed(tf.constant(image[None], tf.float32))[0], x.ravel(), atol=1e-4)


def test_eq_1_and_2_class_gaussians(model, weights, support):
    mean, deviation = model.head.encoder(*to_task(support))
    expected_mean, expected_deviation = compute_expected_gaussians(support, weights)
    assert expected_deviation.max() > 0.05
    assert_allclose(mean[0], expected_mean, atol=1e-4)
    assert_allclose(deviation[0], expected_deviation, atol=1e-4)


def test_eq_3_to_5_generated_weights(model, weights, support):
    noise = np.random.default_rng(2).standard_normal((WAYS, 8), np.float32)
    mean, deviation = compute_expected_gaussians(support, weights)
    attention, kernel, hyperplane, bias = generate_expected_weights(
        noise * deviation + mean, weights
    )
    state = {
        name: x.numpy()[0]
        for name, x in model.sample_weights(*to_task(support), noise[None]).items()
    }
    halves = state["attention"].reshape(WAYS, 2, *MAP_SHAPE).swapaxes(0, 1)
    assert_allclose(np.concatenate(halves, -1), attention, atol=1e-4)
    assert_allclose(
        np.concatenate(state["kernel"].reshape(2, 3, 3, MAP_SHAPE[2], -1), 2), kernel, atol=1e-4
    )
    assert_allclose(state["dense"][:, 0], hyperplane, atol=1e-4)
    assert_allclose(state["bias"][0], bias, atol=1e-4)


def test_eq_6_to_8_prediction(model, weights, support):
    queries = np.random.default_rng(3).random((4, *MAP_SHAPE), np.float32)
    generated = generate_expected_weights(compute_expected_gaussians(support, weights)[0], weights)
    expected = [compute_expected_probabilities(support, query, generated) for query in queries]
    assert np.ptp(expected) > 0.05
    actual = model.compute_probabilities(
        model.adapt(*to_task(support)), tf.constant(queries.reshape(1, 4, -1))
    )
    assert_allclose(actual[0], expected, atol=1e-4)


def test_eq_9_loss_is_cross_entropy_over_tasks(model):
    batch = get_first_batch(model.config)
    tasks, ways, queries = batch.query_mask.shape
    flat = tf.reshape(batch.query, [tasks, ways * queries, *model.config.image.shape])
    probabilities = model(
        {"support": batch.support, "support_mask": batch.support_mask, "query": flat}
    )
    likelihoods = np.einsum("twqw->twq", probabilities.numpy().reshape(tasks, ways, queries, ways))
    assert_allclose(
        model.compute_episode_loss(batch, training=False).logs["loss"],
        -np.log(likelihoods).mean(),
        1e-4,
    )


def test_single_pair_has_zero_variance_and_finite_gradient():
    codes = tf.ones([1, 2, 1, 4])
    with tf.GradientTape() as tape:
        tape.watch(codes)
        _, deviation = fit_gaussian(codes, tf.ones([1, 2, 1]))
    assert deviation.numpy().max() < 2e-3
    assert np.isfinite(tape.gradient(deviation, codes)).all()


def test_protonet_is_a_softmax_over_squared_distances(support):
    model = build(make_tiny_config("protonet", "paper"))
    queries = np.random.default_rng(4).random((4, np.prod(MAP_SHAPE)), np.float32) / 8
    means = support.mean(1).reshape(WAYS, -1) / 8
    expected = [numpy_layers.softmax(-((means - query) ** 2).sum(1)) for query in queries]
    actual = model.compute_probabilities(model.adapt(*to_task(support / 8)), queries[None])
    assert_allclose(actual[0], expected, atol=1e-4)


def test_paper_preset_has_published_sizes_and_schedule():
    import tfsgen

    model = build(tfsgen.configure("dam", "glyphs", preset="paper"))
    assert model.head.hypernetwork.kernel.kernel.shape == (5 * 64, 3 * 3 * 128 * 64)
    assert model.config.steps * model.config.batch_size == 120 * 1000
    protonet = build(tfsgen.configure("protonet", "glyphs", preset="paper"))
    protonet.compile()
    for tasks, rate in ((0, 1e-3), (1996, 1e-3), (2000, 9e-4), (4000, 8.1e-4)):
        protonet.optimizer.iterations.assign(tasks // 4)
        assert float(protonet.optimizer.learning_rate) == pytest.approx(rate)
