"""Properties that every classifier head must have."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from tiny import (
    PAPER_ABLATIONS,
    build,
    copy_values,
    find_changed,
    get_first_batch,
    make_patterns,
    make_split,
    make_stored_model,
    make_tiny_config,
    randomize_weights,
)

import tfsgen
from tfsgen.api.models import ClassifierModel
from tfsgen.evaluation.episodic import EmbeddedSplit
from tfsgen.inference.loading import StoredModel

MAIN_CASES = [
    (method, preset, {}) for method in ("dam", "protonet") for preset in ("paper", "quick")
]
STROKE_CASE = ("dam", "quick", {"network": "strokes"})
ALL_CASES = [
    *MAIN_CASES,
    STROKE_CASE,
    ("dam", "memory", {}),
    *(("dam", "paper", fields) for fields in PAPER_ABLATIONS),
]


def format_case(case):
    return "-".join([*case[:2], *case[2]])


def create_classifier(method, preset, fields):
    config = make_tiny_config(method, preset, **fields)
    return ClassifierModel(make_stored_model(randomize_weights(build(config))))


@pytest.fixture(scope="module", params=ALL_CASES, ids=format_case)
def classifier(request):
    return create_classifier(*request.param)


@pytest.mark.slow
def test_query_scores_do_not_depend_on_batch(classifier):
    images = make_patterns(5, 6)
    task = classifier.adapt(np.concatenate(images[:, :2]), np.repeat(range(5), 2))
    queries = np.concatenate(images[:, 2:])
    together = task.predict(queries)
    assert np.ptp(together, axis=0).max() > 1e-4
    assert_allclose(together.sum(axis=1), 1, atol=1e-5)
    assert_allclose(task.predict(queries[3]), together[3:4], atol=1e-4)
    order = np.random.default_rng(0).permutation(len(queries))[:7]
    assert_allclose(task.predict(queries[order]), together[order], atol=1e-4)


def test_padding_does_not_affect_probabilities(classifier):
    features = classifier.embed(np.concatenate(make_patterns(5, 4))).reshape(5, 4, -1)
    expected = classifier.adapt_features(features[:, :2], np.ones((5, 2), np.float32))
    padded = classifier.adapt_features(features, np.tile(np.float32([1, 1, 0, 0]), (5, 1)))
    queries = features[:, 3]
    assert_allclose(padded.predict_features(queries), expected.predict_features(queries), atol=1e-4)


def test_classes_with_identical_content_score_at_chance(dam, glyphs):
    """Every class is drawn from one pool of glyphs, so only a leak could beat chance."""
    test = glyphs.split("test")
    pool = test.images[np.random.default_rng(0).permutation(test.rows)]
    summary = EmbeddedSplit(dam, make_split(np.split(pool, 6))).run(5, 1, 200, 0).summarize()
    assert summary["accuracy"] == pytest.approx(20, abs=1.5)
    assert EmbeddedSplit(dam, test).run(5, 1, 200, 0).summarize()["accuracy"] > 60


@pytest.fixture(
    scope="module", params=[("dam", "quick"), ("dam", "memory"), ("protonet", "quick")], ids=str
)
def variable_way_classifier(request):
    classifier = create_classifier(*request.param, {})
    return classifier, classifier.embed(np.concatenate(make_patterns(9, 4))).reshape(9, 4, -1)


@pytest.mark.slow
@given(shots=st.lists(st.integers(1, 3), min_size=2, max_size=8), data=st.data())
def test_any_number_and_order_of_classes_and_shots(variable_way_classifier, shots, data):
    (classifier, features), ways = variable_way_classifier, len(shots)

    def predict(support, mask):
        return classifier.adapt_features(support, mask).predict_features(features[:, 3])

    mask = (np.arange(3) < np.array(shots)[:, None]).astype(np.float32)
    expected, order = predict(features[:ways, :3], mask), data.draw(st.permutations(range(ways)))
    assert_allclose(expected.sum(axis=1), 1, atol=1e-5)
    assert_allclose(predict(features[order, :3], mask[order]), expected[:, order], atol=1e-4)
    assert_allclose(predict(features[:ways, 2::-1], mask[:, ::-1]), expected, atol=1e-4)
    with_empty_class = predict(features[: ways + 1, :3], np.pad(mask, [(0, 1), (0, 0)]))
    assert_allclose(with_empty_class, np.pad(expected, [(0, 0), (0, 1)]), atol=1e-4)


def test_repeating_a_shot_does_not_favour_its_class():
    classifier, images = (
        create_classifier("dam", "memory", {"shot_aware": False}),
        make_patterns(2, 4),
    )
    once = classifier.adapt(images[:, 0], ["a", "b"])
    repeated = classifier.adapt(images[[0, 0, 0, 1], 0], ["a", "a", "a", "b"])
    assert_allclose(repeated.predict(images[:, 1]), once.predict(images[:, 1]), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", ALL_CASES, ids=format_case)
def test_training_overfits_a_batch(case):
    method, preset, fields = case
    fields = fields | {"batch_size": 1, "learning_rate": 0.003}
    if preset != "paper":
        fields["pretrain_fraction"] = 0
    elif method == "dam":
        fields["metric_filters"] = 16
    model = build(make_tiny_config(method, preset, **fields))
    model.compile()
    noise = np.random.default_rng(0).uniform(-1, 1, get_first_batch(model.config).query.shape)
    batch = get_first_batch(model.config)._replace(query=tf.constant(noise, tf.float32))
    step = tf.function(model.train_step, autograph=False)
    accuracies = [float(step(batch)["accuracy"]) for _ in range(150)]
    assert accuracies[0] < 0.5
    assert accuracies[-1] > 0.9


def test_each_phase_trains_its_own_weights():
    model = randomize_weights(build(make_tiny_config("dam", "quick")))
    model.compile()
    for phase, expected_layers in zip(
        model.config.spec.phases,
        (
            {"embedding", "class_head"},
            {"generators", "memory", "share_terms", "shot_terms"},
        ),
        strict=True,
    ):
        before = copy_values(model.get_named_weights())
        model.train_step(get_first_batch(model.config, phase))
        assert {
            name.split("/")[0]
            for name in find_changed(before, copy_values(model.get_named_weights()))
        } == expected_layers


def test_only_class_head_is_not_transferable():
    model = build(make_tiny_config("dam", "quick"))
    excluded = model.get_named_weights().keys() - model.get_transferable_weights().keys()
    assert excluded == {"class_head/kernel", "class_head/bias"}


def test_tasks_are_immutable_and_independent(dam, task_directory):
    first = dam.adapt(task_directory / "labelled")
    before = first.predict(task_directory / "unlabelled")
    other = dam.adapt(make_patterns(3, 1)[:, 0], np.array([10, 2, 7]))
    assert (first.classes, other.classes) == (("ant", "bee", "cat", "dog"), (2, 7, 10))
    assert np.array_equal(first.predict(task_directory / "unlabelled"), before)
    assert first.predict([]).shape == (0, 4)
    with pytest.raises(AttributeError):
        first.classes = ()
    with pytest.raises(ValueError, match="read-only"):
        first.state["kernel"][0] = 0


@pytest.mark.parametrize(
    ("preset", "labels", "message"),
    [
        ("quick", [0] * 6, "from 2 to 1,024 classes, got 1"),
        ("quick", list(range(1025)), "from 2 to 1,024 classes, got 1025"),
        ("paper", [0, 1, 2], "exactly 5 classes, got 3"),
        ("paper", list(range(5)) * 51, "52,020 pairs"),
    ],
)
def test_impossible_tasks_are_rejected_before_images_are_read(preset, labels, message):
    classifier = ClassifierModel(StoredModel(Path(), make_tiny_config("dam", preset), None))
    with pytest.raises(tfsgen.InputError, match=message):
        classifier.adapt(["never-read.png"] * len(labels), labels)
