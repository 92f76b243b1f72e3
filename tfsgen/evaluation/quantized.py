"""Scores quantized exports. They cannot match Keras numerically, so the task's metric decides."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tfsgen.evaluation.episodic import EmbeddedSplit
from tfsgen.evaluation.generation import augmenters, quality
from tfsgen.evaluation.generation.config import EvaluationConfig
from tfsgen.evaluation.generation.context import MODEL_ROW, EvaluationContext, choose_classes
from tfsgen.evaluation.target import EvaluationTarget
from tfsgen.inference.classifier import Classifier
from tfsgen.inference.generator import Generator
from tfsgen.inference.loading import StoredModel
from tfsgen.models.spec import SignatureSizes

EPISODES = 200
ALLOWED_LOSS = {"accuracy": 1.0, "identity": 0.02}  # By metric: percentage points, and a ratio.
_MAX_EMBEDDED_PIXELS = 200 * 224 * 224  # For each model.
_MIN_IMAGES_PER_CLASS = 10


class Scores(NamedTuple):
    """A metric's name, and its value for each model. Higher is better."""

    metric: str
    values: dict[str, float]


type ScoreFunction = Callable[[Mapping[str, StoredModel], EvaluationTarget, SignatureSizes], Scores]


def score_classifiers(
    models: Mapping[str, StoredModel], target: EvaluationTarget, sizes: SignatureSizes
) -> Scores:
    """Runs several exports of one classifier on the same episodes.

    Args:
        models: Name -> an export, or the float32 model.
        target: The validation classes.
        sizes: The largest task that every export takes.

    Returns:
        Each model's accuracy in percent.
    """
    classifiers = {name: Classifier(model) for name, model in models.items()}
    config = next(iter(classifiers.values())).config
    training = config.training
    image_count = _MAX_EMBEDDED_PIXELS // config.image.size**2
    shots = 1 if training.vary_shots else training.shots
    split = choose_classes(
        target.split, max(training.ways, image_count // _MIN_IMAGES_PER_CLASS), 0
    )
    split = split.sample(max(shots + 1, image_count // len(split.names)))
    ways = config.spec.fixed_ways or min(sizes.ways or training.ways, len(split.names))
    shots = min(shots, sizes.shots or shots)
    accuracies = {
        name: EmbeddedSplit(classifier, split).run(ways, shots, EPISODES, 0).summarize()["accuracy"]
        for name, classifier in classifiers.items()
    }
    return Scores("accuracy", accuracies)


def score_generators(
    models: Mapping[str, StoredModel], target: EvaluationTarget, sizes: SignatureSizes
) -> Scores:
    """Runs several exports of one generator on the same inputs and noise.

    Args:
        models: Name -> an export, or the float32 model.
        target: The validation classes.
        sizes: The largest number of inputs that every export takes.

    Returns:
        Each model's identity: the judge's accuracy on its samples, relative to real images.
    """
    shots = next(iter(models.values())).config.training.shots
    config = EvaluationConfig(shots=min(shots, sizes.shots or shots))
    split = choose_classes(target.split, config.classes, 0)
    context = EvaluationContext(target.dataset, split, config, augmenters.repeat_inputs)
    quality.require_enough_images(context)
    judge, identities = quality.Judge(context), {}
    for name, model in models.items():
        context.rows[MODEL_ROW] = augmenters.wrap_generator(Generator(model), config.shots)
        repeats = [judge.compute_scores(repeat, [MODEL_ROW]) for repeat in range(config.repeats)]
        identities[name] = float(np.mean([scores[MODEL_ROW]["identity"] for scores in repeats]))
    return Scores("identity", identities)
