"""Confidence intervals, calibration and confusion counts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

_CALIBRATION_BIN_COUNT = 15
_NORMAL_QUANTILE = 1.96  # Of a two-sided 95% interval.
_MIN_PROBABILITY = 1e-30


def compute_mean_interval(values: Sequence[float] | np.ndarray) -> tuple[float, float | None]:
    """Computes a mean and its 95% Student interval.

    Args:
        values: Independent measurements, [count].

    Returns:
        The mean, and the interval's half-width or None for a single value.
    """
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return mean, None
    return mean, float(special.stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / count**0.5)


def compute_proportion_interval(is_correct: np.ndarray) -> float:
    """The Agresti-Coull 95% half-width in percent, which is not 0 when all are correct."""
    count = len(is_correct) + 4
    proportion = (is_correct.sum() + 2) / count
    return float(100 * _NORMAL_QUANTILE * np.sqrt(proportion * (1 - proportion) / count))


def compute_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Finite float64 logarithms, of the same shape."""
    return np.asarray(np.log(np.maximum(probabilities.astype(np.float64), _MIN_PROBABILITY)))


def compute_log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """The mean negative log-likelihood of int [query] labels under [query, class] probabilities."""
    normalized = special.log_softmax(compute_log_probabilities(probabilities), axis=1)
    return float(-normalized[np.arange(len(labels)), labels].mean())


def compute_calibration(
    probabilities: np.ndarray, labels: np.ndarray
) -> tuple[float, list[dict[str, float]]]:
    """Computes the expected calibration error over bins of equal width.

    Args:
        probabilities: float [query, class].
        labels: int [query].

    Returns:
        The error in percent, and each non-empty bin's `confidence` and `accuracy` in percent and
        its `share`, the fraction of the queries that it holds.
    """
    confidence, is_correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    indices = (confidence * _CALIBRATION_BIN_COUNT).astype(int).clip(max=_CALIBRATION_BIN_COUNT - 1)
    bins = [
        {
            "confidence": 100 * float(confidence[indices == index].mean()),
            "accuracy": 100 * float(is_correct[indices == index].mean()),
            "share": float(np.mean(indices == index)),
        }
        for index in np.unique(indices)
    ]
    return sum(row["share"] * abs(row["confidence"] - row["accuracy"]) for row in bins), bins


def count_confusions(
    names: Sequence[Any], expected: np.ndarray, predicted: np.ndarray
) -> dict[Any, dict[Any, int]]:
    """True class -> predicted class -> count, from int [query] indices into `names`."""
    confusion: dict[Any, dict[Any, int]] = {}
    pairs = Counter(zip(expected.tolist(), predicted.tolist(), strict=True))
    for (label, prediction), count in sorted(pairs.items()):
        confusion.setdefault(names[label], {})[names[prediction]] = count
    return confusion
