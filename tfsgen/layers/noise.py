"""The portable noise algorithm as a graph, for a server whose clients send only a seed."""

import numpy as np
import tensorflow as tf

from tfsgen.utils import noise


def sample_normal_in_graph(seed: tf.Tensor, count: tf.Tensor, size: int) -> tf.Tensor:
    """Samples the same values as `tfsgen.utils.noise.sample_normal`.

    Args:
        seed: An integer scalar from 0 to 2**32 - 1.
        count: The number of noise vectors, an int32 scalar.
        size: The length of each vector.

    Returns:
        Standard normal values, float32 [count, size].
    """
    keys = _mix_bits(_mix_bits(tf.cast(seed, tf.uint32)) + tf.cast(tf.range(count), tf.uint32))
    counters = np.arange(1, 2 * size + 1, dtype=np.uint32) * noise.GOLDEN
    uniform = (tf.cast(_mix_bits(keys[:, None] + counters), tf.float64) + 0.5) / 2**32
    # The Box-Muller transform.
    radius = tf.sqrt(-2 * tf.math.log(uniform[:, 0::2]))
    angle = 2 * np.pi * uniform[:, 1::2]
    return tf.cast(radius * tf.cos(angle), tf.float32)


def _mix_bits(x: tf.Tensor) -> tf.Tensor:
    """Applies MurmurHash3's 32-bit finalizer to uint32 values."""
    for shift, multiplier in zip((16, 13, 16), (*noise.MULTIPLIERS, np.uint32(1)), strict=True):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift)) * multiplier
    return x
