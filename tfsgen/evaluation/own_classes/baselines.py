"""Standard classifiers on a model's features."""

import numpy as np
from scipy import linalg

from tfsgen.data.sampler import normalize_rows


def score_by_prototypes(support: np.ndarray, labels: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Scores queries by their dot product with each normalized class mean.

    Args:
        support: float [example, feature].
        labels: int [example], from 0.
        query: float [query, feature].

    Returns:
        float [query, class].
    """
    means = np.stack([support[labels == label].mean(0) for label in range(labels.max() + 1)])
    return np.asarray(query @ normalize_rows(means).T)


def score_by_ridge(
    support: np.ndarray, labels: np.ndarray, query: np.ndarray, penalty: float = 0.3
) -> np.ndarray:
    """Scores queries by ridge regression from centered features to one-hot labels.

    Args:
        support: float [example, feature].
        labels: int [example], from 0.
        query: float [query, feature].
        penalty: The L2 penalty, relative to the mean squared norm of the centered features.

    Returns:
        float [query, class].
    """
    mean = support.mean(0)
    centered, targets = support - mean, np.eye(labels.max() + 1, dtype=np.float32)[labels]
    example_count, feature_count = centered.shape
    use_primal = example_count > feature_count  # Whichever Gram matrix is smaller.
    gram = centered.T @ centered if use_primal else centered @ centered.T
    regularizer = penalty * float(np.mean(centered * centered)) * feature_count + 1e-6
    gram[np.diag_indices_from(gram)] += regularizer
    factor = linalg.cho_factor(gram)
    if use_primal:
        weights = linalg.cho_solve(factor, centered.T @ targets)
    else:
        weights = centered.T @ linalg.cho_solve(factor, targets)
    return np.asarray((query - mean) @ weights)
