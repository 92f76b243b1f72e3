"""Non-trainable layer state, and the batch norm that is built on it."""

from typing import Any

import keras
import tensorflow as tf

from tfsgen.layers.replicas import average_over_replicas, count_replicas


def add_state(layer: keras.Layer, name: str, shape: tuple[int, ...], initializer: Any) -> Any:
    """Adds a float32 weight that is assigned and not trained. Replicas' assignments are averaged.

    Args:
        layer: The weight's owner.
        name: Its stored name.
        shape: Its shape.
        initializer: A Keras initializer, or the name of one.

    Returns:
        The variable. It stays float32 under a mixed dtype policy.
    """
    return layer.add_weight(
        shape,
        initializer,
        "float32",
        trainable=False,
        autocast=False,
        aggregation="mean",
        name=name,
    )


class BatchNorm(keras.layers.Layer):
    """Batch normalization of [image, height, width, channels], on TensorFlow's fused kernel.

    Keras' layer makes several more passes over memory. With several replicas, the statistics are
    those of the global batch.
    """

    MOMENTUM = 0.95
    EPSILON = 1e-5

    def build(self, input_shape: tuple[int, ...]) -> None:
        shape = (input_shape[-1],)
        self.gamma = self.add_weight(shape, "ones", autocast=False, name="gamma")
        self.beta = self.add_weight(shape, "zeros", autocast=False, name="beta")
        self.mean = add_state(self, "mean", shape, "zeros")
        self.variance = add_state(self, "variance", shape, "ones")

    def call(self, maps: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Normalizes each channel.

        Args:
            maps: Float [image, height, width, channels].
            training: Whether to use the batch's statistics, and update the moving averages.

        Returns:
            A tensor of the same shape and dtype.
        """
        if not training:
            scale = self.gamma * tf.math.rsqrt(self.variance + self.EPSILON)
            scaled = maps * tf.cast(scale, maps.dtype)
            return scaled + tf.cast(self.beta - self.mean * scale, maps.dtype)
        if count_replicas() > 1:
            normalized, mean, variance = self._normalize_across_replicas(maps)
        else:
            normalized, mean, variance = tf.compat.v1.nn.fused_batch_norm(
                maps, self.gamma, self.beta, epsilon=self.EPSILON
            )
        self.mean.assign(self.MOMENTUM * self.mean + (1 - self.MOMENTUM) * mean)
        self.variance.assign(self.MOMENTUM * self.variance + (1 - self.MOMENTUM) * variance)
        return normalized

    def _normalize_across_replicas(self, maps: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Computes what the fused kernel would for the global batch, with its unbiased variance."""
        values = tf.cast(maps, tf.float32)
        mean = average_over_replicas(tf.reduce_mean(values, [0, 1, 2]))
        variance = average_over_replicas(tf.reduce_mean(tf.square(values - mean), [0, 1, 2]))
        scale = self.gamma * tf.math.rsqrt(variance + self.EPSILON)
        normalized = (values - mean) * scale + self.beta
        sample_count = tf.cast(tf.size(maps) // maps.shape[-1], tf.float32) * count_replicas()
        return tf.cast(normalized, maps.dtype), mean, variance * sample_count / (sample_count - 1)
