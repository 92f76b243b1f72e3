"""The Gaussian over each class's code, from which DAM generates weights (Eq. 2 and 3)."""

from typing import NamedTuple

import tensorflow as tf

from tfsgen.layers.ops import compute_masked_mean

_VARIANCE_EPSILON = 1e-6  # The square root has no gradient at zero.


class Gaussian(NamedTuple):
    """A diagonal Gaussian for each class. Both fields are float32 [task, way, code]."""

    mean: tf.Tensor
    deviation: tf.Tensor

    def sample(self, noise: tf.Tensor | None) -> tf.Tensor:
        """Eq. 3. Without `noise` it returns the mean, which makes inference deterministic."""
        return self.mean if noise is None else self.mean + noise * self.deviation


def fit_gaussian(codes: tf.Tensor, mask: tf.Tensor) -> Gaussian:
    """Eq. 2. A class with a single pair (2-way 1-shot) gets a variance of zero.

    Args:
        codes: float32 [task, way, pair, code].
        mask: float32 [task, way, pair]: 1 for a pair, and 0 for padding.

    Returns:
        The mean and the unbiased standard deviation over the pairs.
    """
    mask = tf.expand_dims(mask, -1)
    mean = compute_masked_mean(codes, mask, 2)
    offsets = (codes - tf.expand_dims(mean, 2)) * mask
    degrees_of_freedom = tf.maximum(tf.reduce_sum(mask, 2) - 1, 1.0)
    variance = tf.reduce_sum(offsets * offsets, 2) / degrees_of_freedom
    return Gaussian(mean, tf.sqrt(variance + _VARIANCE_EPSILON))
