"""Decides whether a query belongs to any class of a task, from the task's own examples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfsgen.data.sampler import normalize_rows
from tfsgen.utils.errors import InputError


@dataclass(frozen=True)
class OpenSetDetector:
    """Thresholds a query's similarity to a class: its mean cosine with that class's examples.

    An example's similarity to the rest of its class estimates what a member scores. Its highest
    similarity to another class estimates what an unknown image scores. The threshold is half-way.

    Attributes:
        centres: float32 [class, feature], the means of the L2-normalized features.
        threshold: NaN if no class has two examples.
    """

    centres: np.ndarray
    threshold: float

    @classmethod
    def fit(cls, groups: Sequence[np.ndarray]) -> OpenSetDetector:
        """Fits it to one float32 [example, feature] array for each class."""
        centres = np.stack([normalize_rows(group).mean(axis=0) for group in groups])
        positive_scores, negative_scores = [], []
        for label, group in enumerate(groups):
            similarity = normalize_rows(group) @ centres.T
            if (count := len(group)) > 1:  # Less each example's cosine with itself, which is 1.
                positive_scores.append((similarity[:, label].mean() * count - 1) / (count - 1))
            negative_scores.append(np.delete(similarity, label, axis=1).max(axis=1).mean())
        if not positive_scores:
            return cls(centres, np.nan)
        return cls(centres, float(np.mean(positive_scores) + np.mean(negative_scores)) / 2)

    def is_known(self, features: np.ndarray) -> np.ndarray:
        """Returns bool [query] for float32 [query, feature]."""
        if np.isnan(self.threshold):
            raise InputError(
                "none_of_these needs two or more examples of at least one class, to measure the "
                "similarity within a class. Add examples."
            )
        return np.asarray((normalize_rows(features) @ self.centres.T).max(axis=1) >= self.threshold)
