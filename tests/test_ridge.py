"""The default DAM's metric against a NumPy reference, and on degenerate tasks."""

import numpy as np
import numpy_layers
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from tiny import build, copy_values, make_stored_model, make_tiny_config, randomize_weights

from tfsgen.inference.classifier import Classifier
from tfsgen.inference.examples import average_into_rows
from tfsgen.layers.solve import solve_conjugate_gradient
from tfsgen.models.dam.config import RidgeSpec
from tfsgen.models.dam.pairs import compute_support_statistics, summarize_blocks

SOLVE_WITH_DYNAMIC_SHAPES = tf.function(
    solve_conjugate_gradient, [tf.TensorSpec([None] * 3)] * 3, autograph=False
)
PRETRAINED_FIELDS = {
    "network": "resnet",
    "widths": (4, 4, 8, 8),
    "residual_blocks": (1,) * 4,
    "channels": 3,
}


@pytest.fixture(scope="module")
def model():
    return randomize_weights(
        build(make_tiny_config("dam", "default", **PRETRAINED_FIELDS, backbone_digest="any"))
    )


@pytest.fixture(scope="module")
def classifier(model):
    return Classifier(make_stored_model(model))


def sample_clusters(model, *shots, noise=0.5):
    rng, size = np.random.default_rng(shots), model.feature_size
    centres = rng.normal(0, 0.7, (len(shots), size))
    groups = [x + rng.normal(0, noise, (n, size)) for x, n in zip(centres, shots, strict=True)]
    return [group.astype(np.float32) for group in groups], centres.astype(np.float32)


def summarize_groups(model, groups):
    support, mask = (tf.constant(x[None]) for x in average_into_rows(groups, max(map(len, groups))))
    return summarize_blocks(compute_support_statistics(support, mask), model.head.block_sizes)


def compute_expected_probabilities(groups, query, parameters, sizes, weights):
    means, counts = np.stack([x.mean(0) for x in groups]), np.array([*map(len, groups)])
    inverse_shot_count, centre, ways = np.mean(1 / counts), means.mean(0), len(groups)
    within = np.mean([x.var(0, ddof=1) for x in groups if len(x) > 1], 0)
    pairs = [(means[a] - means[b]) ** 2 for a in range(ways) for b in range(ways) if a != b]
    total = np.mean(pairs, 0) / 2 + within * (1 - inverse_shot_count) + 1e-3
    attention, ends = [], np.cumsum(sizes)
    for index, block_weight in enumerate(parameters.block_weights):
        block = slice(ends[index] - sizes[index], ends[index])
        shrunk_total = total[block] + 0.3 * total[block].mean()
        within_ratio = np.minimum(within[block] / shrunk_total, 2)
        square = shrunk_total ** parameters.variance_exponents[index] * np.exp(
            -parameters.within_decays[index] * within_ratio
        )
        attention += [*np.sqrt(block_weight * square / (square @ total[block]))]
    rows, labels = (np.concatenate(groups) - centre) * attention, np.repeat(range(ways), counts)
    penalty, weighted = (
        0.7 * np.exp(parameters.penalty / 2) * inverse_shot_count**2,
        rows.T / counts[labels],
    )
    dense = np.linalg.solve(
        weighted @ rows + penalty * np.eye(ends[-1]), weighted @ np.eye(ways)[labels]
    )
    origins = centre + parameters.bias_interpolation / 2 * (means - centre)
    logits = (
        np.sum((query - origins) * attention * dense.T, 1)
        * 12
        * (1 + penalty)
        * np.exp(parameters.log_scale)
    )
    logits = (
        logits * np.exp(weights["shot_terms/log_scale"] / counts)
        + weights["shot_terms/bias"] / counts
    )
    *others, top = np.sort(logits - logits.mean())
    logits *= (top / 4 + 0.1) ** parameters.temperature_exponents[0]
    logits /= (np.mean(np.square(others)) + 0.05) ** parameters.temperature_exponents[1]
    return numpy_layers.softmax(logits * np.exp(-inverse_shot_count * weights["temperature_slope"]))


def test_head_is_weighted_ridge_regression_under_generated_attention(model, classifier):
    groups, centres = sample_clusters(model, 3, 1, 6, 2)
    parameters = model.head.hypernetwork(*summarize_groups(model, groups))
    parameters = type(parameters)(*(x.numpy()[0] for x in parameters))
    query, weights = (
        (centres[0] + centres[1] + centres[3]) / 3,
        copy_values(model.get_named_weights()),
    )
    expected = compute_expected_probabilities(
        groups, query, parameters, model.head.block_sizes, weights
    )
    assert np.ptp(parameters.block_weights) > 0.03 < np.sort(expected)[-2]
    assert_allclose(
        classifier.adapt_groups(groups).predict_features(query[None])[0], expected, atol=2e-4
    )


def test_summary_distinguishes_noise_block_from_informative_blocks(model):
    groups, _ = sample_clusters(model, 5, 5, 5, 5)
    first = model.head.block_sizes[0]
    for index, group in enumerate(groups):
        group[:, :first] = np.random.default_rng(index).normal(size=(5, first))
    within_fraction, margin, *_ = summarize_groups(model, groups).statistics[0].numpy().T
    assert (within_fraction.argmax(), margin.argmin()) == (0, 0)


@given(size=st.integers(1, 40), rank=st.integers(1, 12), shift=st.floats(0.05, 10))
def test_solver_agrees_with_numpy(size, rank, shift):
    rng = np.random.default_rng([size, rank])
    factor, targets = rng.normal(0, rank**-0.5, (size, rank)), rng.normal(0, size**-0.5, (3, size))
    targets[0] = 0
    inputs = [tf.constant([x], tf.float32) for x in (factor @ factor.T, [[shift]], targets)]
    expected = targets @ np.linalg.inv(factor @ factor.T + shift * np.eye(size))
    for solve in (solve_conjugate_gradient, SOLVE_WITH_DYNAMIC_SHAPES):
        assert_allclose(solve(*inputs)[0], expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(("shots", "noise"), [((1, 1), 0.5), ((4, 4, 1), 0), ((500, 2, 1), 0.3)])
def test_single_identical_and_very_unequal_examples_are_classified_correctly(
    model, classifier, shots, noise
):
    groups, centres = sample_clusters(model, *shots, noise=noise)
    probabilities = classifier.adapt_groups(groups).predict_features(centres)
    assert np.isfinite(probabilities).all()
    assert probabilities.argmax(1).tolist() == list(range(len(shots)))


def test_identical_classes_get_equal_probabilities(model, classifier):
    (group,), centres = sample_clusters(model, 1)
    assert_allclose(
        classifier.adapt_groups([group, group]).predict_features(centres), 0.5, atol=1e-3
    )


def test_examples_above_row_limit_are_merged_and_keep_their_means(model, classifier, monkeypatch):
    groups, centres = sample_clusters(model, 30, 7, 2)
    features, mask = average_into_rows(groups, 4)
    assert mask.tolist() == [[8, 8, 7, 7], [2, 2, 2, 1], [1, 1, 0, 0]]
    assert_allclose(mask[0] @ features[0] / 30, groups[0].mean(0), atol=1e-5)
    expected = classifier.adapt_features(features, mask).predict_features(centres)
    monkeypatch.setattr(RidgeSpec, "max_support_rows", 12)
    for task in (
        classifier.adapt_groups(groups),
        classifier.adapt_features(*average_into_rows(groups, 30)),
    ):
        assert_allclose(task.predict_features(centres), expected, atol=1e-5)
