"""Identity, diversity and novelty by a judge; FID, KID and Inception Score by Inception-v3."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from tfsgen.data.dataset import stack_classes
from tfsgen.evaluation.generation import metrics
from tfsgen.evaluation.generation.augmenters import Augmenter
from tfsgen.evaluation.generation.context import MODEL_ROW, EvaluationContext, get_probe_steps
from tfsgen.evaluation.generation.probes import Probe, SmallNet
from tfsgen.utils.errors import InputError

type Scores = dict[str, dict[str, float]]  # Row -> metric -> value, for one repeat.

_RELATIVE_METRICS = ("identity", "diversity", "novelty")
_MIN_HELD_OUT_IMAGES = 2  # A class. Diversity needs a pair.


class ClassImages(NamedTuple):
    """One class in one repeat. Each field is uint8 [image, size, size, channels]."""

    inputs: np.ndarray
    samples: np.ndarray
    others: np.ndarray  # The real images that are not inputs. The last ones train the judge.


def count_judge_images(context: EvaluationContext, class_index: int) -> int:
    """How many of a class's images train the judge. They are never inputs and never held out."""
    total = len(context.split_class(class_index, 0, 0)[1])
    return max(0, min(total // 2, total - context.config.shots - _MIN_HELD_OUT_IMAGES))


def require_enough_images(context: EvaluationContext) -> None:
    """Raises `InputError` unless each class has inputs, held-out images and one for the judge."""
    split, shots = context.split, context.config.shots
    required = shots + _MIN_HELD_OUT_IMAGES + 1
    if split.sizes.min() < required:
        raise InputError(
            f"Judging samples of {shots} inputs needs {required} images a class, but "
            f"{split.names[split.sizes.argmin()]} has {split.sizes.min()}. Add images or lower "
            "--shots."
        )


def sample_class(
    context: EvaluationContext, row: str | Augmenter, class_index: int, repeat: int
) -> ClassImages:
    """Runs an augmenter, or the one that `row` names, on a repeat's inputs of one class."""
    config, reserved_count = context.config, count_judge_images(context, class_index)
    inputs, others = context.split_class(class_index, config.shots, repeat, reserved_count)
    augment = context.rows[row] if isinstance(row, str) else row
    name, rng = context.split.names[class_index], context.make_rng(class_index, repeat)
    return ClassImages(inputs, augment(name, inputs, config.samples, rng), others)


class Judge:
    """A classifier of the unseen classes, trained on real images that nothing else uses.

    Args:
        context: The evaluation's classes and augmenters.
    """

    def __init__(self, context: EvaluationContext) -> None:
        class_count = len(context.split.names)
        self._context, self._classes = context, range(class_count)
        steps, augment = 2 * get_probe_steps(class_count), context.untuned_classic.augment
        self._probe = Probe(SmallNet, context.spec, class_count, steps, augment)
        reserved = [
            context.split_class(index, 0, 0)[1][-count_judge_images(context, index) :]
            for index in self._classes
        ]
        self._probe.fit(*stack_classes(reserved), seed=context.config.seed)

    def compute_scores(self, repeat: int, rows: Sequence[str] = ()) -> Scores:
        """Scores the samples of one repeat.

        Args:
            repeat: Decides the inputs and the noise.
            rows: The augmenters to score. By default all.

        Returns:
            Row -> metric -> value, with an extra row "real". `identity`, `diversity` and `novelty`
            are ratios to their values for held-out real images.
        """
        context, held_out = self._context, []
        for index in self._classes:
            inputs, _, others = sample_class(context, "copies", index, repeat)
            held_out.append((inputs, others[: -count_judge_images(context, index)]))
        real = self._measure(held_out)
        results = {
            "real": {"judge_accuracy": 100 * real["identity"], "class_score": real["class_score"]}
        }
        for row in rows or context.rows:
            classes = [sample_class(context, row, index, repeat) for index in self._classes]
            absolute = self._measure([(images.inputs, images.samples) for images in classes])
            relative = {name: absolute[name] / max(real[name], 1e-9) for name in _RELATIVE_METRICS}
            results[row] = {"judge_accuracy": 100 * absolute["identity"]} | absolute | relative
        return results

    def _measure(self, classes: Sequence[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
        """The mean of each metric over (inputs, images to score) pairs, one a class."""
        values, inception_score = [], metrics.InceptionScore()
        for label, (inputs, images) in enumerate(classes):
            features, logits = self._probe.predict(np.concatenate([inputs, images]))
            input_features, features = np.split(features, [len(inputs)])
            logits = logits[len(inputs) :]
            inception_score.add(special.softmax(logits, axis=1))
            identity = np.mean(logits.argmax(axis=1) == label)
            diversity = metrics.compute_pairwise_distance(features)
            novelty = metrics.compute_nearest_distance(features, input_features)
            values.append([identity, diversity, novelty])
        means = dict(zip(_RELATIVE_METRICS, np.mean(values, 0).tolist(), strict=True))
        return means | {"class_score": inception_score.value}


def compute_inception_scores(
    context: EvaluationContext, repeat: int, rows: Sequence[str] = ()
) -> Scores:
    """Compares samples with every real image of the classes that is not one of their inputs.

    Args:
        context: The evaluation's classes and augmenters.
        repeat: Decides the inputs and the noise.
        rows: The augmenters to score. By default all.

    Returns:
        Row -> `fid`, `kid` and `inception_score`. The extra row "real" compares two halves of the
        real images.
    """

    def iter_classes(row: str | Augmenter) -> Iterator[ClassImages]:
        return (sample_class(context, row, x, repeat) for x in range(len(context.split.names)))

    real = (image for images in iter_classes("copies") for image in images.others)
    reference, real_score = context.inception.summarize(real, keep=True)
    halves = [metrics.FeatureStatistics(reference.rows.shape[1]) for _ in range(2)]
    for start, half in enumerate(halves):
        half.add(reference.rows[start::2])
    results = {"real": {"inception_score": real_score} | compute_distances(*halves)}
    for row in rows or context.rows:
        augmenter = context.classic_for_fid if row == "classic" else row
        samples = (image for images in iter_classes(augmenter) for image in images.samples)
        statistics, score = context.inception.summarize(samples, keep=row != MODEL_ROW)
        results[row] = compute_distances(statistics, reference) | {"inception_score": score}
    return results


def compute_distances(
    first: metrics.FeatureStatistics, second: metrics.FeatureStatistics
) -> dict[str, float]:
    """Compares two sets of images.

    Args:
        first: The statistics of one set's Inception features.
        second: Those of the other set.

    Returns:
        `fid` and `kid`.
    """
    return {
        "fid": metrics.compute_frechet_distance(first, second),
        "kid": metrics.compute_kernel_distance(first.rows, second.rows),
    }
