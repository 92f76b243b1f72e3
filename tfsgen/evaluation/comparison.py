"""Episodes as NumPy arrays, and baseline classifiers run on them."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfsgen.data.sampler import TaskRows
from tfsgen.utils.errors import InputError


class EpisodeArrays(NamedTuple):
    """One episode.

    Attributes:
        support: [example, ...], uint8 images or float32 features.
        support_labels: int [example], indices into `classes`.
        query: [query, ...], shuffled.
        query_labels: int [query].
        classes: The class names.
    """

    support: np.ndarray
    support_labels: np.ndarray
    query: np.ndarray
    query_labels: np.ndarray
    classes: tuple[str, ...]


def iter_episode_arrays(
    tasks: Iterable[TaskRows], names: tuple[str, ...], read: Callable[[np.ndarray], np.ndarray]
) -> Iterator[EpisodeArrays]:
    """Reads sampled tasks without their padding.

    Args:
        tasks: The rows of each task's images.
        names: The split's class names.
        read: Maps int [row] to the [row, ...] images or features.

    Returns:
        An iterator of episodes.
    """
    for index, task in enumerate(tasks):
        is_example, is_query = task.support_mask > 0, task.query_mask > 0
        # Shuffled, so that a query's index does not reveal its label.
        order = np.random.default_rng(index).permutation(int(is_query.sum()))
        yield EpisodeArrays(
            read(task.support[is_example]),
            is_example.nonzero()[0],
            read(task.query[is_query][order]),
            is_query.nonzero()[0][order],
            tuple(names[label] for label in task.classes),
        )


def compute_baseline_accuracies(
    name: str, baseline: Any, episodes: Iterable[EpisodeArrays]
) -> np.ndarray:
    """Returns float [episode] accuracies in percent."""
    accuracies = []
    for support, support_labels, query, query_labels, _ in episodes:
        predicted = predict_with_baseline(name, baseline, support, support_labels, query)
        accuracies.append(100 * np.mean(predicted == query_labels))
    return np.array(accuracies)


def predict_with_baseline(
    name: str, baseline: Any, support: np.ndarray, labels: np.ndarray, query: np.ndarray
) -> np.ndarray:
    """Returns int [query] labels. `baseline` has `fit` and `predict`, or is a function."""
    if hasattr(baseline, "fit"):
        estimator = copy.deepcopy(baseline)
        estimator.fit(support, labels)
        output = np.asarray(estimator.predict(query))
    else:
        output = np.asarray(baseline(support, labels, query))
    label_shape, score_shape = (len(query),), (len(query), int(labels.max()) + 1)
    if output.shape not in (label_shape, score_shape):
        raise InputError(
            f"{name} must give a label for each query, {label_shape}, or a score for each query "
            f"and class, {score_shape}. It gave {output.shape}."
        )
    return output.astype(int) if output.ndim == 1 else output.argmax(1)
