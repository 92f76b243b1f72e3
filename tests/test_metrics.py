"""The metrics against independent formulas, and on cases with a known result."""

import numpy as np
import pytest
from scipy import linalg, special, stats

from tfsgen.evaluation import statistics
from tfsgen.evaluation.generation import augmenters, metrics, quality
from tfsgen.evaluation.generation.config import EvaluationConfig
from tfsgen.evaluation.generation.context import EvaluationContext, choose_classes
from tfsgen.models.classifier.validation import fit_temperature


def make_features(count, seed, size=12):
    rng = np.random.default_rng(seed)
    return (rng.normal(seed / 4, 1, (count, size)) @ rng.random((size, size))).astype(np.float32)


def accumulate(rows):
    result = metrics.FeatureStatistics(rows.shape[1])
    for part in np.array_split(rows, 3):
        result.add(part)
    return result


@pytest.mark.parametrize("counts", [(300, 200), (8, 200), (8, 6), (5000, 300)])
def test_fid_matches_the_textbook_formula(counts):
    a, b = make_features(counts[0], 0), make_features(counts[1], 1)
    first, second = np.cov(a.T), np.cov(b.T)
    root = (
        linalg.sqrtm(first @ second).real
        if min(counts) > 12
        else np.diag(np.sqrt(np.abs(linalg.eigvals(first @ second))))
    )
    expected = ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(first + second - 2 * root)
    assert metrics.compute_frechet_distance(accumulate(a), accumulate(b)) == pytest.approx(
        expected, rel=1e-4
    )
    assert metrics.compute_frechet_distance(accumulate(a), accumulate(a)) == pytest.approx(
        0, abs=1e-4
    )


def test_kid_matches_the_sum_over_pairs():
    a, b = make_features(20, 0).astype(float), make_features(15, 1).astype(float)

    def average_kernel(xs, ys):
        pairs = [
            (x, y) for i, x in enumerate(xs) for j, y in enumerate(ys) if xs is not ys or i != j
        ]
        return np.mean([(x @ y / 12 + 1) ** 3 for x, y in pairs])

    assert metrics.compute_kernel_distance(a, b) == pytest.approx(
        average_kernel(a, a) + average_kernel(b, b) - 2 * average_kernel(a, b)
    )


def test_the_kid_sample_is_bounded_and_uniform():
    kept = accumulate(np.arange(30_000, dtype=np.float32)[:, None]).rows[:, 0]
    assert len(set(kept)) == metrics.MAX_KID_ROWS
    assert stats.kstest(kept / 30_000, "uniform").pvalue > 0.01


def test_inception_score_matches_eq_9():
    probabilities = special.softmax(make_features(50, 0), axis=1).astype(float)
    divergences = [stats.entropy(row, probabilities.mean(0)) for row in probabilities]
    for rows, expected in (
        (probabilities, np.exp(np.mean(divergences))),
        (np.eye(7), 7),
        (np.eye(7)[[0] * 4], 1),
    ):
        score = metrics.InceptionScore()
        for part in np.array_split(rows, 2):
            score.add(part)
        assert score.value == pytest.approx(expected)


def test_intervals_match_the_student_distribution():
    values = make_features(5, 0)[:, 0].astype(float)
    mean, half = statistics.compute_mean_interval(values)
    assert (mean - half, mean + half) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert statistics.compute_mean_interval([3.0]) == (3.0, None)


def test_calibration_detects_overconfidence_and_temperature_removes_it():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (20_000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    calibrated, overconfident = special.softmax(logits, axis=1), special.softmax(3 * logits, axis=1)
    assert statistics.compute_calibration(calibrated, labels)[0] < 1.5
    assert statistics.compute_calibration(overconfident, labels)[0] > 15
    assert fit_temperature(overconfident, labels) == pytest.approx(3, rel=0.05)


@pytest.fixture(scope="module")
def context(glyphs):
    """The generator's row is noise, and one more row is real images that no one else uses."""

    def sample_noise(name, inputs, count, rng):
        return rng.integers(256, size=(count, *inputs.shape[1:]), dtype=np.uint8)

    split = choose_classes(glyphs.split("test"), 10, 0)
    context = EvaluationContext(
        glyphs, split, EvaluationConfig(samples=16, resolution=75), sample_noise
    )
    context.rows["held out"] = lambda name, _, count, rng: context.split_class(
        split.names.index(name), 3, 0
    )[1][:count]
    return context


@pytest.mark.slow
@pytest.mark.whole
def test_the_judge_separates_copies_noise_and_real_images(context):
    scores = quality.Judge(context).compute_scores(0, ["copies", "generated", "held out"])
    assert scores["real"]["judge_accuracy"] > 90
    assert scores["copies"]["novelty"] < 0.01
    assert scores["copies"]["identity"] > 0.9
    assert scores["generated"]["identity"] < 0.2
    assert scores["generated"]["class_score"] < 2 < 8 < scores["real"]["class_score"]
    for name in ("identity", "diversity", "novelty"):
        assert scores["held out"][name] == pytest.approx(1, abs=0.1)


def test_inputs_judge_and_reference_never_overlap(context):
    def to_byte_set(images):
        return {image.tobytes() for image in images}

    judged = to_byte_set(context.split_class(0, 0, 0)[1][-quality.count_judge_images(context, 0) :])
    input_sets = set()
    for repeat in range(5):
        inputs, _, others = quality.sample_class(context, "copies", 0, repeat)
        assert not to_byte_set(inputs) & (to_byte_set(others) | judged)
        assert to_byte_set(others[-len(judged) :]) == judged
        assert np.array_equal(quality.sample_class(context, "mixup", 0, repeat)[0], inputs)
        input_sets.add(inputs.tobytes())
    assert len(input_sets) == 5


def test_mixup_blends_only_as_many_inputs_as_a_generator_sees():
    inputs = (np.eye(6, dtype=np.uint8) * 255).reshape(6, 2, 3, 1)
    blends = augmenters.make_mixup(3)("", inputs, 50, np.random.default_rng(0)).reshape(50, 6)
    assert (blends > 0).sum(1).max() == 3
    assert blends.any(0).all()
    np.testing.assert_allclose(blends.sum(1), 255, atol=2)


@pytest.mark.slow
@pytest.mark.usefixtures("inception_weights")
def test_two_halves_of_real_data_have_kid_near_zero(context, monkeypatch):
    split, inception = context.split, context.inception
    real = split.images[np.random.default_rng(0).permutation(split.rows)]
    (first, _), (second, _) = (inception.summarize(half, keep=True) for half in np.split(real, 2))
    noise, _ = inception.summarize(
        context.model("", real, 100, np.random.default_rng(0)), keep=False
    )
    noise_distance = metrics.compute_kernel_distance(first.rows, noise.rows)
    assert abs(metrics.compute_kernel_distance(first.rows, second.rows)) < noise_distance / 100
    assert (
        metrics.compute_frechet_distance(first, second)
        < metrics.compute_frechet_distance(first, noise) / 3
    )
    monkeypatch.setattr(inception, "_run", None)
    assert np.array_equal(inception.summarize(real[:200], keep=True)[0].rows, first.rows)


@pytest.mark.usefixtures("inception_weights")
def test_inception_recognises_a_photograph():
    from matplotlib import cbook

    from tfsgen.evaluation.generation.inception import Inception
    from tfsgen.preprocessing.preparation import preprocess_images
    from tfsgen.preprocessing.spec import ImageSpec

    photo = preprocess_images(
        [cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)], ImageSpec(299, 3, "crop")
    )
    inception = Inception(299)
    military_uniform = 652
    assert (
        inception.compute_probabilities(inception.compute_features(photo)).argmax()
        == military_uniform
    )
