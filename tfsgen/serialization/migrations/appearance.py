"""The photometric sampler of the 0.3.0 generator for photos: random color changes and flips."""

from typing import Any

import keras
import tensorflow as tf

_MIN_CONTRAST = 0.02  # Keeps the log contrast of a blank image finite.
_COVARIANCE_JITTER = 1e-4


class Appearance(keras.layers.Layer):
    """A learned Gaussian over each channel's change in mean and in log contrast.

    Args:
        channels: The images' channel count.
    """

    def __init__(self, channels: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.channels = channels
        shape = (2 * channels, 2 * channels)
        self.factor = self.add_weight(shape, keras.initializers.Identity(0.1), name="factor")

    def call(self, images: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        """Applies one random change to each image.

        Args:
            images: float32 [batch, height, width, channels], in [-1, 1].
            noise: Standard normal values, float32 [batch, 2 * channels + 1]. An image is flipped
                horizontally if its last value is negative.

        Returns:
            float32, of the shape of `images`.
        """
        change = tf.reshape(noise[:, :-1] @ self.factor, [-1, 1, 1, 2 * self.channels])
        shift, log_gain = tf.split(change, 2, -1)
        mean = tf.reduce_mean(images, [1, 2], keepdims=True)
        images = tf.clip_by_value((images - mean) * tf.exp(log_gain) + mean + shift, -1, 1)
        is_flipped = tf.reshape(tf.cast(noise[:, -1:] < 0, tf.float32), [-1, 1, 1, 1])
        return images + is_flipped * (tf.reverse(images, [2]) - images)

    def compute_loss(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """Computes the negative log likelihood of pairs of images, as two draws about one mean."""
        change = (_compute_color_statistics(first) - _compute_color_statistics(second)) / 2**0.5
        covariance = tf.matmul(self.factor, self.factor, transpose_a=True)
        cholesky = tf.linalg.cholesky(covariance + _COVARIANCE_JITTER * tf.eye(2 * self.channels))
        whitened = tf.linalg.triangular_solve(cholesky, tf.transpose(change))
        half_log_determinant = tf.reduce_sum(tf.math.log(tf.linalg.diag_part(cholesky)))
        return tf.reduce_mean(tf.reduce_sum(whitened**2, 0)) / 2 + half_log_determinant


def _compute_color_statistics(images: tf.Tensor) -> tf.Tensor:
    mean, variance = tf.nn.moments(images, [1, 2])
    return tf.concat([mean, tf.math.log(tf.sqrt(variance) + _MIN_CONTRAST)], -1)
