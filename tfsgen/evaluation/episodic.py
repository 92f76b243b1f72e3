"""N-way K-shot accuracy: inductive, without augmentation, and with each image embedded once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfsgen.data.dataset import Split
from tfsgen.data.phases import TaskShape
from tfsgen.data.sampler import QUERIES, TaskRows, TaskSampler, draw_tasks
from tfsgen.evaluation import statistics
from tfsgen.inference.classifier import Classifier, Task
from tfsgen.inference.generator import SupportAugmenter
from tfsgen.serialization.feature_cache import SplitFeatures
from tfsgen.utils.errors import InputError


@dataclass(frozen=True)
class EpisodePredictions:
    """The predictions for every query of a series of episodes.

    Attributes:
        probabilities: float32 [query, way].
        labels: int [query], indices on the way axis.
        episode: int [query], each query's episode.
        classes: int [episode, way], indices into the split's names.
    """

    probabilities: np.ndarray
    labels: np.ndarray
    episode: np.ndarray
    classes: np.ndarray

    @property
    def is_correct(self) -> np.ndarray:
        """bool [query]."""
        return np.asarray(self.probabilities.argmax(axis=1) == self.labels)

    @property
    def expected_classes(self) -> np.ndarray:
        """int [query], indices into the split's names."""
        return np.asarray(self.classes[self.episode, self.labels])

    @property
    def predicted_classes(self) -> np.ndarray:
        """int [query], indices into the split's names."""
        return np.asarray(self.classes[self.episode, self.probabilities.argmax(axis=1)])

    @property
    def episode_accuracies(self) -> np.ndarray:
        """float [episode], in percent."""
        return 100 * np.bincount(self.episode, self.is_correct) / np.bincount(self.episode)

    def summarize(self) -> dict[str, Any]:
        """Returns `accuracy`, `ci95` and `calibration_error` in percent, and `log_loss`."""
        accuracy, ci95 = statistics.compute_mean_interval(self.episode_accuracies)
        return {
            "accuracy": accuracy,
            "ci95": ci95,
            "calibration_error": statistics.compute_calibration(self.probabilities, self.labels)[0],
            "log_loss": statistics.compute_log_loss(self.probabilities, self.labels),
        }


def sample_same_superclass_tasks(
    split: Split, shape: TaskShape, count: int, seed: int
) -> Iterator[TaskRows]:
    """Samples tasks whose classes share a parent directory, as the characters of an alphabet do.

    Args:
        split: The classes to sample from.
        shape: The ways, shots and queries of each task.
        count: The number of tasks. Superclasses take turns.
        seed: Decides the tasks.

    Returns:
        An iterator of tasks, whose `classes` index the split's names.
    """
    parents = split.superclass_ids
    large_parents = np.flatnonzero(np.bincount(parents) >= shape.ways)
    superclasses = [np.flatnonzero(parents == parent) for parent in large_parents]
    if not superclasses:
        raise InputError(f"No directory of {split.title} has {shape.ways} classes. Lower --ways.")
    samplers = [
        TaskSampler(split.select([split.names[index] for index in classes]), shape)
        for classes in superclasses
    ]
    for index in range(count):
        superclass = index % len(superclasses)
        task = samplers[superclass].draw(np.random.default_rng([seed, index]))
        yield task._replace(classes=superclasses[superclass][task.classes])


class EmbeddedSplit:
    """Runs a classifier on episodes of a split, embedding each image at most once.

    Args:
        classifier: The model to run.
        split: The classes and images of the episodes.
        enlarger: Adds generated images to each class's support set.
        siblings: Whether the classes of an episode share a parent directory.
    """

    def __init__(
        self,
        classifier: Classifier,
        split: Split,
        enlarger: SupportAugmenter | None = None,
        siblings: bool = False,
    ) -> None:
        self.classifier, self.split, self.enlarger = classifier, split, enlarger
        # An export may be quantized, and a Keras model changed, so neither may use the disk cache.
        is_cacheable = classifier.stored.weights and not classifier.stored.uses_keras_engine
        cache_key = classifier.config.spec.feature_cache_key if is_cacheable else None
        self.features = SplitFeatures(split, cache_key, classifier.embed_pixels)
        self.same_superclass = siblings

    def sample_tasks(self, ways: int, shots: int, episodes: int, seed: int) -> list[TaskRows]:
        """Samples `episodes` tasks. Every model gets the same ones from the same `seed`."""
        generated_count = self.enlarger.count if self.enlarger else 0
        self.classifier.config.spec.check_task_size(ways, shots + generated_count)
        sample = sample_same_superclass_tasks if self.same_superclass else draw_tasks
        return list(sample(self.split, TaskShape(ways, shots, QUERIES), episodes, seed))

    def run(self, ways: int, shots: int, episodes: int, seed: int) -> EpisodePredictions:
        """Samples `episodes` tasks, and returns the predictions for their queries."""
        return self.run_tasks(self.sample_tasks(ways, shots, episodes, seed))

    def run_tasks(self, tasks: list[TaskRows]) -> EpisodePredictions:
        """Returns the predictions for the queries of `tasks`, which all have one shape."""
        # One call embeds every image that the tasks need, in full batches.
        self.features(np.array([np.hstack([task.support, task.query]) for task in tasks]))
        episode, labels, _ = np.nonzero([task.query_mask for task in tasks])
        probabilities = [
            self._adapt(task).predict_features(self.features(task.query[task.query_mask > 0]))
            for task in tasks
        ]
        classes = np.stack([task.classes for task in tasks])
        return EpisodePredictions(np.concatenate(probabilities), labels, episode, classes)

    def _adapt(self, task: TaskRows) -> Task:
        if self.enlarger is None:
            return self.classifier.adapt_features(self.features(task.support), task.support_mask)
        class_rows = [
            rows[mask > 0] for rows, mask in zip(task.support, task.support_mask, strict=True)
        ]
        generator, count = self.enlarger.generator, self.enlarger.count
        samples = (
            generator.generate_from_pixels(self.split.images[rows], count) for rows in class_rows
        )
        generated = [self.classifier.embed_pixels(images) for images in samples]
        return self.classifier.adapt_groups([self.features(rows) for rows in class_rows], generated)
