"""The metric of the `memory` preset and the base-class memory, against NumPy references."""

import numpy as np
import numpy_layers
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tiny import CLASSES, build, copy_values, make_split, make_tiny_config, randomize_weights

from tfsgen.data.phases import TaskShape
from tfsgen.data.sampler import TaskSampler
from tfsgen.models.classifier.memory import BaseClassMemory
from tfsgen.utils.errors import InputError

FEATURE_SIZE = 24


@pytest.fixture(scope="module")
def model():
    return randomize_weights(build(make_tiny_config("dam", "memory")))


def sample_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def normalize(x):
    return x / np.linalg.norm(x)


def compute_expected_probabilities(groups, query, weights):
    def read_memory(x):
        x, means = normalize(x - weights["memory/centre"]), weights["memory/means"][:CLASSES]
        return x, numpy_layers.softmax(np.exp(weights["memory/log_sharpness"]) * means @ x) @ means

    def encode_pair(own, other, shots):
        angles = [a @ b for a in own for b in other] + [own[0] @ own[1], 1 / shots]
        hidden = np.maximum(0, numpy_layers.dense(3 * np.array(angles), weights, "encoder/dense0"))
        return np.maximum(0, numpy_layers.dense(hidden, weights, "encoder/dense1"))

    classes = [read_memory(group.mean(axis=0)) for group in groups]
    codes = [
        np.mean(
            [encode_pair(own, other, len(group)) for other in classes if other is not own], axis=0
        )
        for own, group in zip(classes, groups, strict=True)
    ]
    recall_weight = numpy_layers.dense(np.mean(codes, axis=0), weights, "generators/share")
    recall_weight = recall_weight + weights["memory/extra_share"]
    logits, query = [], read_memory(query)
    for own, class_code, group in zip(classes, codes, groups, strict=True):
        attention = 1 / (
            1 + np.exp(-numpy_layers.dense(class_code, weights, "generators/attention"))
        )
        mixes = np.array([x + recall_weight * recalled for x, recalled in (own, query)])
        mixes -= weights["memory/damping"] * mixes @ weights["memory/nuisance"]
        pair = (1 + attention.reshape(2, -1)) * mixes
        scale = weights["cosine_scale/log_scale"] + weights["shot_terms/log_scale"] / len(group)
        logits.append(
            np.exp(scale) * numpy_layers.cosine(*pair) + weights["shot_terms/bias"] / len(group)
        )
    inverse_shot_count = np.mean([1 / len(group) for group in groups])
    temperature = weights["temperature"] * np.exp(weights["temperature_slope"] * inverse_shot_count)
    return numpy_layers.softmax(np.array(logits) / temperature)


def test_probabilities_with_unequal_shots(model):
    support, queries = sample_normal(1, 4, 3, FEATURE_SIZE), sample_normal(1, 5, FEATURE_SIZE)
    shots = [3, 1, 2, 1]
    mask = (np.arange(3) < np.array(shots)[:, None]).astype(np.float32)
    groups = [features[:count] for features, count in zip(support[0], shots, strict=True)]
    weights = copy_values(model.get_named_weights())
    expected = [compute_expected_probabilities(groups, query, weights) for query in queries[0]]
    state = model.adapt(tf.constant(support), tf.constant(mask[None]))
    assert_allclose(
        model.compute_probabilities(state, tf.constant(queries))[0], expected, atol=1e-4
    )


def test_full_damping_is_shrunk_whitening_of_within_class_covariance():
    memory, groups = BaseClassMemory(4, 3, 5), sample_normal(3, 50, 5) * np.float32([1, 1, 2, 4, 8])
    memory.remember(groups)
    within = np.mean([np.cov(group.T) for group in groups], axis=0)
    kept = np.eye(5) - memory.nuisance.numpy()
    assert_allclose(kept @ (np.eye(5) + 5 * within / np.trace(within)) @ kept, np.eye(5), atol=1e-4)


def test_memory_hides_classes_of_training_task(model):
    memory = model.memory
    means = memory.means.numpy()
    features = tf.constant(100 * means[None, [2, 5]])
    recalled = memory(features).recalled[0]
    assert np.sum(recalled * means[[2, 5]], axis=1).min() > 0.99
    hidden = memory(features, memory.compute_visible_slots(tf.constant([[2, 5]]))).recalled[0]
    coefficients = np.linalg.lstsq(means[[0, 1, 3, 4, 6, 7]].T, np.transpose(hidden))[0]
    assert_allclose(coefficients.T @ means[[0, 1, 3, 4, 6, 7]], hidden, atol=1e-4)


def test_memory_leaves_slots_of_classes_without_images_empty():
    memory, groups = BaseClassMemory(4, 3, 5), list(sample_normal(3, 6, 5))
    groups[1] = groups[1][:0]
    memory.remember(groups)
    assert memory.filled.numpy().tolist() == [1, 0, 1, 0]
    assert_allclose(memory.centre, np.mean([groups[0], groups[2]], (0, 1)), atol=1e-6)
    with pytest.raises(InputError, match="each of the 3 training classes, got 2"):
        memory.remember(groups[:2])


def test_training_tasks_include_similar_classes_and_unequal_shots():
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    means, rng = np.stack([np.cos(angles), np.sin(angles)], 1), np.random.default_rng(0)
    features = make_split(list(means[:, None].repeat(8, 1)))
    sampler = TaskSampler(features, TaskShape(3, 5, 2, True, True))
    tasks = [sampler.draw(rng) for _ in range(300)]
    are_similar = [(means[task.classes] @ means[task.classes].T).min() > 0 for task in tasks]
    assert 0.6 < np.mean(are_similar) < 0.85
    assert 0.35 < np.mean([np.ptp(task.support_mask.sum(axis=1)) > 0 for task in tasks]) < 0.6


def test_mirror_embedding_is_invariant_to_horizontal_flips():
    model = randomize_weights(build(make_tiny_config("dam", "memory", mirror=True)))
    images = np.tanh(sample_normal(3, 20, 20, 1))
    features = model.embed(tf.constant(images))
    assert_allclose(model.embed(tf.constant(images[:, :, ::-1])), features, atol=1e-5)
    assert np.ptp(features, axis=0).max() > 0.01
