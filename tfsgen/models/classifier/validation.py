"""Measures a classifier on a fixed set of validation tasks, and fits what only they can decide."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize, special

from tfsgen.data.dataset import Split
from tfsgen.data.sampler import TaskRows, draw_tasks
from tfsgen.models.classifier.memory import BaseClassMemory
from tfsgen.models.classifier.spec import COMPARISONS_PER_CALL
from tfsgen.models.model import Embed, ValidationResult
from tfsgen.utils.parallel import iter_batches

if TYPE_CHECKING:
    from tfsgen.models.classifier.model import FewShotClassifier

_TASK_SEED = 1
_DAMPING_CANDIDATES = (0.0, 0.5, 1.0)
_RECALL_OFFSET_CANDIDATES = (0.0, -0.2, 0.2, 0.4)
_TEMPERATURE_RANGE = (0.1, 10.0)
_TEMPERATURE_SLOPE_RANGE = (-2.0, 2.0)
_LOG_TEMPERATURE_SEARCH_RANGE = (-2.0, 2.0)
_MIN_PROBABILITY = 1e-30


class Trials(NamedTuple):
    """The predictions for the unpadded queries of all tasks with one number of shots."""

    shots: int
    probabilities: np.ndarray  # [query, way]
    labels: np.ndarray  # [query]
    task_indices: np.ndarray  # [query]

    @property
    def accuracy(self) -> float:
        """The mean over tasks, in percent."""
        correct = self.probabilities.argmax(axis=1) == self.labels
        task_accuracies = np.bincount(self.task_indices, correct) / np.bincount(self.task_indices)
        return 100 * float(np.mean(task_accuracies))

    @property
    def loss(self) -> float:
        """The mean cross-entropy of the queries."""
        likelihoods = self.probabilities[np.arange(len(self.labels)), self.labels]
        return float(-np.log(np.maximum(likelihoods, _MIN_PROBABILITY)).mean())


class Validator:
    """Runs a fixed set of tasks in large batches, because a call costs more than a task.

    Args:
        model: The classifier.
        split: The validation classes.
        embed: Computes features with the model's current weights.
    """

    def __init__(self, model: FewShotClassifier, split: Split, embed: Embed) -> None:
        self._model, self._split, self._embed = model, split, embed
        config = model.config
        self._task_sets = []
        for shape in config.spec.get_validation_tasks(split):
            tasks = draw_tasks(split, shape, config.training.validation_episodes, _TASK_SEED)
            self._task_sets.append(TaskRows(*map(np.stack, zip(*tasks, strict=True))))
        used_rows = [x.ravel() for tasks in self._task_sets for x in (tasks.support, tasks.query)]
        self._rows = np.unique(np.concatenate(used_rows))
        self._features, self._are_features_final = np.empty(0), False
        self._predict = tf.function(
            lambda support, mask, query: model.compute_probabilities(
                model.adapt(support, mask), query
            ),
            input_signature=[
                tf.TensorSpec([None, config.spec.fixed_ways, None, model.feature_size]),
                tf.TensorSpec([None, config.spec.fixed_ways, None]),
                tf.TensorSpec([None, None, model.feature_size]),
            ],
            autograph=False,
        )

    def embed(self, final: bool = False) -> None:
        """Embeds the tasks' images with the current weights.

        Args:
            final: Whether the backbone will no longer change, so that later calls can do nothing.
        """
        if not self._are_features_final:
            self._features = np.concatenate([*map(self._embed, self._split.read(self._rows))])
        self._are_features_final = final

    def run_trials(self) -> list[Trials]:
        """Returns the current predictions, for each number of shots."""
        return [self._run_tasks(tasks) for tasks in self._task_sets]

    def _run_tasks(self, tasks: TaskRows) -> Trials:
        task_count, _, shot_count = tasks.support.shape
        support = np.searchsorted(self._rows, tasks.support)
        query = np.searchsorted(self._rows, tasks.query).reshape(task_count, -1)
        tasks_per_call = max(1, COMPARISONS_PER_CALL // (support[0].size * query[0].size))
        batches = (iter_batches(x, tasks_per_call) for x in (support, tasks.support_mask, query))
        predictions = [
            self._predict(self._features[support_rows], mask, self._features[query_rows])
            for support_rows, mask, query_rows in zip(*batches, strict=True)
        ]
        is_query = tasks.query_mask.reshape(task_count, -1) > 0
        task_indices, labels, _ = np.nonzero(tasks.query_mask)
        return Trials(shot_count, np.concatenate(predictions)[is_query], labels, task_indices)

    def tune_memory(self, memory: BaseClassMemory) -> None:
        """Chooses how much of the base classes applies to new ones, by coordinate search.

        Args:
            memory: The model's memory, whose `damping` and `recall_offset` are assigned.
        """
        for weight, candidates in (
            (memory.damping, _DAMPING_CANDIDATES),
            (memory.recall_offset, _RECALL_OFFSET_CANDIDATES),
        ):
            accuracies = []
            for value in candidates:
                weight.assign(value)
                accuracies.append(sum(trials.accuracy for trials in self.run_trials()))
            weight.assign(candidates[np.argmax(accuracies)])

    def validate(self) -> ValidationResult:
        """Measures the accuracy, and fits the temperature if the config has `calibrate`.

        Returns:
            The accuracy for each number of shots, and their mean as `validation_accuracy`. Also
            `validation_loss`, at the temperature before this call.
        """
        trial_sets = self.run_trials()
        if self._model.config.training.calibrate:
            self._calibrate(trial_sets)
        scores = {f"validation_{trials.shots}_shot": trials.accuracy for trials in trial_sets}
        means = {
            "validation_accuracy": float(np.mean(list(scores.values()))),
            "validation_loss": float(np.mean([trials.loss for trials in trial_sets])),
        }
        return ValidationResult(scores | means)

    def _calibrate(self, trial_sets: list[Trials]) -> None:
        temperature, slope = self._model.temperature, self._model.temperature_slope
        if slope is None or len(trial_sets) == 1:
            factor = fit_temperature(
                np.concatenate([trials.probabilities for trials in trial_sets]),
                np.concatenate([trials.labels for trials in trial_sets]),
            )
        else:  # A line through log(factor) as a function of 1 / shots.
            factors = [fit_temperature(x.probabilities, x.labels) for x in trial_sets]
            inverse_shot_counts = [1 / trials.shots for trials in trial_sets]
            slope_change, log_factor = np.polyfit(inverse_shot_counts, np.log(factors), 1)
            slope.assign(np.clip(slope.numpy() + slope_change, *_TEMPERATURE_SLOPE_RANGE))
            factor = np.exp(log_factor)
        temperature.assign(np.clip(temperature.numpy() * factor, *_TEMPERATURE_RANGE))


def fit_temperature(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Finds the divisor of the logits that maximizes the likelihood of the labels.

    Args:
        probabilities: float [query, class].
        labels: int [query].

    Returns:
        The temperature, from exp(-2) to exp(2).
    """
    logits = np.log(np.maximum(probabilities.astype(np.float64), _MIN_PROBABILITY))

    def compute_loss(log_temperature: float) -> float:
        log_probabilities = special.log_softmax(logits / np.exp(log_temperature), 1)
        return float(-log_probabilities[np.arange(len(labels)), labels].mean())

    result = optimize.minimize_scalar(compute_loss, bounds=_LOG_TEMPERATURE_SEARCH_RANGE)
    return float(np.exp(result.x))
