"""The generator's metrics, as pure functions of features and probabilities."""

import numpy as np
from scipy import special
from scipy.spatial import distance

MAX_KID_ROWS = 4096


class FeatureStatistics:
    """Takes features a batch at a time, in memory that does not grow with their number.

    Keeps FID's sums, and for KID a uniform sample of at most `MAX_KID_ROWS` rows.
    """

    def __init__(self, size: int) -> None:
        self.count = 0
        self.total, self.products = np.zeros(size), np.zeros((size, size))
        self.rows = np.empty((0, size), np.float32)
        self._priorities = np.empty(0)
        self._rng = np.random.default_rng(0)

    def add(self, features: np.ndarray) -> None:
        """Accumulates float32 [image, feature]."""
        precise = features.astype(np.float64)
        self.count += len(features)
        self.total += precise.sum(axis=0)
        self.products += precise.T @ precise
        priorities = np.concatenate([self._priorities, self._rng.random(len(features))])
        kept = np.argsort(priorities)[:MAX_KID_ROWS]
        self.rows, self._priorities = np.concatenate([self.rows, features])[kept], priorities[kept]

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.count

    def compute_covariance_factor(self) -> np.ndarray:
        """F such that F.T @ F is the covariance. With few rows it is small, and exact."""
        if self.count == len(self.rows) <= len(self.total):
            return np.asarray((self.rows - self.mean) / np.sqrt(self.count - 1))
        covariance = (self.products - np.outer(self.total, self.mean)) / (self.count - 1)
        variances, directions = np.linalg.eigh(covariance)
        return np.asarray((directions * np.sqrt(np.maximum(variances, 0))).T)


def compute_frechet_distance(first: FeatureStatistics, second: FeatureStatistics) -> float:
    """Computes FID: |m1 - m2|^2 + tr(C1 + C2 - 2 sqrt(C1 C2)).

    Args:
        first: The statistics of one set of features.
        second: Those of another, with the same feature size.

    Returns:
        The squared Frechet distance between Gaussians fitted to the two sets.
    """
    # The trace of the square root is the nuclear norm of F1 F2^T.
    a, b = first.compute_covariance_factor(), second.compute_covariance_factor()
    cross = a @ b.T
    gram = cross @ cross.T if len(a) <= len(b) else cross.T @ cross
    root_trace = np.sqrt(np.maximum(np.linalg.eigvalsh(gram), 0)).sum()
    mean_term = ((first.mean - second.mean) ** 2).sum()
    return float(mean_term + (a**2).sum() + (b**2).sum() - 2 * root_trace)


def compute_kernel_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Computes KID.

    Args:
        first: float [image, feature].
        second: float [image, feature]. The number of images may differ.

    Returns:
        The unbiased squared MMD under the kernel (x . y / d + 1)^3.
    """

    def compute_kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        linear = x.astype(np.float64) @ y.T.astype(np.float64) / x.shape[1] + 1
        return np.asarray(linear * linear * linear)

    def average_within(x: np.ndarray) -> float:
        values = compute_kernel(x, x)
        return float((values.sum() - np.trace(values)) / (len(x) * (len(x) - 1)))

    return (
        average_within(first)
        + average_within(second)
        - 2 * float(compute_kernel(first, second).mean())
    )


class InceptionScore:
    """exp(E[KL(p(y|x) || p(y))]) = exp(H(y) - H(y|x)), a batch of probabilities at a time."""

    def __init__(self) -> None:
        self._count, self._entropy = 0, 0.0
        self._total: np.ndarray | float = 0.0

    def add(self, probabilities: np.ndarray) -> None:
        self._count += len(probabilities)
        self._total = self._total + probabilities.sum(axis=0, dtype=np.float64)
        self._entropy += float(special.entr(probabilities).sum(dtype=np.float64))

    @property
    def value(self) -> float:
        marginal = special.entr(self._total / self._count).sum()
        return float(np.exp(marginal - self._entropy / self._count))


def compute_pairwise_distance(features: np.ndarray) -> float:
    """The mean distance between two different rows."""
    return float(distance.pdist(features).mean())


def compute_nearest_distance(features: np.ndarray, inputs: np.ndarray) -> float:
    """The mean distance from a row of `features` to its nearest row of `inputs`."""
    return float(distance.cdist(features, inputs).min(axis=1).mean())
