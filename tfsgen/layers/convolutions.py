"""Convolutions with "same" padding, in the forms that are fastest for their shapes."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsgen.layers.ops import extract_patches, l2_normalize, upsample
from tfsgen.layers.stateful import add_state

# Below this many filters for each pixel of the map, oneDNN's gradient is the faster one.
_MIN_FILTERS_PER_PIXEL = 4
# [output parity, input pixel, tap]: which of three taps read the same pixel after 2x upsampling.
_MERGED_TAPS = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])


def convolve_for_training(maps: tf.Tensor, kernel: tf.Tensor, stride: int = 1) -> tf.Tensor:
    """Convolves in the form with the faster gradient.

    oneDNN computes a kernel's gradient one row at a time. On a small map, a matmul over patches is
    2 to 60 times faster, and extracting them adds only pixels / filters to the arithmetic.

    Args:
        maps: Float [image, size, size, channels].
        kernel: [kernel_size, kernel_size, channels, filters], of the same dtype.
        stride: The stride along both axes.

    Returns:
        [image, ceil(size / stride), ceil(size / stride), filters].
    """
    size, (kernel_size, _, _, filters) = maps.shape[1], kernel.shape
    if filters < _MIN_FILTERS_PER_PIXEL * size * size or tf.config.get_visible_devices("GPU"):
        return tf.nn.conv2d(maps, kernel, stride, "SAME")
    matrix = tf.reshape(kernel, [-1, filters])
    patch_width, output_size = matrix.shape[0], math.ceil(size / stride)
    windows = extract_patches(maps, kernel_size)
    if stride > 1:
        total_padding = max(0, (output_size - 1) * stride + kernel_size - size)
        first_center = kernel_size // 2 - total_padding // 2
        windows = tf.reshape(windows, [-1, size, size, patch_width])
        windows = windows[:, first_center::stride, first_center::stride]
    product = tf.reshape(windows, [-1, patch_width]) @ matrix
    return tf.reshape(product, [-1, output_size, output_size, filters])


def create_conv(
    filters: int,
    name: str,
    size: int = 3,
    stride: int = 1,
    bias: bool = False,
    activation: Any = None,
) -> Conv2D:
    """Creates a convolution with "same" padding, for square maps.

    Args:
        filters: The number of output channels.
        name: The layer's stored name.
        size: The kernel's height and width, which is odd.
        stride: The stride along both axes.
        bias: Whether it has a bias.
        activation: A Keras activation, or None.

    Returns:
        The unbuilt layer.
    """
    return Conv2D(filters, size, stride, "same", activation=activation, use_bias=bias, name=name)


class Conv2D(keras.layers.Conv2D):
    """Keras' layer with faster forms. A .keras file finds the layers of a list by this name."""

    def call(self, maps: tf.Tensor, training: bool = False, size: int | None = None) -> tf.Tensor:
        """Convolves, after optional upsampling.

        Args:
            maps: Float [image, height, height, channels].
            training: Whether to use the form with the faster gradient.
            size: If given, the 3x3 convolution reads `upsample(maps, size)`.

        Returns:
            [image, output height, output height, filters].
        """
        if size == 2 * maps.shape[1] and not training:
            return self._convolve_subpixel(maps)
        if size:
            maps = upsample(maps, size)
        if not training:
            return super().call(maps)
        kernel = tf.convert_to_tensor(self.kernel)
        return self._apply_bias_and_activation(convolve_for_training(maps, kernel, self.strides[0]))

    def _convolve_subpixel(self, maps: tf.Tensor) -> tf.Tensor:
        """Computes the convolution of the 2x upsampled maps as four interleaved 2x2 convolutions.

        That is 4/9 of the arithmetic. In training, the gradients of the interleaving cost as much
        as it saves.
        """
        size, taps = maps.shape[1], tf.reshape(self.kernel, [9, -1])

        def convolve_phase(row: int, column: int) -> tf.Tensor:
            """Computes the output pixels whose coordinates have these parities."""
            merge = tf.constant(np.kron(_MERGED_TAPS[row], _MERGED_TAPS[column]), maps.dtype)
            kernel = tf.reshape(merge @ taps, [2, 2, -1, self.filters])
            padding = [(0, 0), (1 - row, row), (1 - column, column), (0, 0)]
            return self._apply_bias_and_activation(tf.nn.conv2d(maps, kernel, 1, padding))

        rows = [tf.concat([convolve_phase(row, 0), convolve_phase(row, 1)], -1) for row in (0, 1)]
        row_pairs = tf.concat(
            [tf.reshape(x, [-1, size, 2 * size * self.filters]) for x in rows], -1
        )
        return tf.reshape(row_pairs, [-1, 2 * size, 2 * size, self.filters])

    def _apply_bias_and_activation(self, maps: tf.Tensor) -> tf.Tensor:
        return self.activation(tf.nn.bias_add(maps, self.bias) if self.use_bias else maps)


class SpectralConv(keras.layers.Layer):
    """A convolution whose kernel is divided by its largest singular value.

    Keras' wrapper overwrites the kernel, so no gradient passes through the norm. This layer leaves
    the kernel unchanged, and `training` only advances the power iteration.

    Args:
        filters: The number of output channels.
        kernel_size: The kernel's height and width, which is odd.
        **kwargs: For `keras.layers.Layer`.
    """

    def __init__(self, filters: int, kernel_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters, self.kernel_size = filters, kernel_size

    def build(self, input_shape: tuple[int, ...]) -> None:
        shape = (self.kernel_size, self.kernel_size, input_shape[-1], self.filters)
        self.kernel = self.add_weight(shape, "glorot_uniform", autocast=False, name="kernel")
        self.bias = self.add_weight((self.filters,), "zeros", name="bias")
        # The estimate of the first right singular vector.
        self.direction = add_state(self, "direction", (1, self.filters), "random_normal")

    def estimate_inverse_norm(self, training: bool = False) -> tf.Tensor:
        """Estimates 1 / the kernel's spectral norm, a float32 scalar, by one power iteration."""
        matrix = tf.reshape(self.kernel, [-1, self.filters])
        left = tf.stop_gradient(l2_normalize(tf.matmul(self.direction, matrix, transpose_b=True)))
        right = left @ matrix
        scale = tf.math.rsqrt(tf.reduce_sum(right * right))
        if training:
            self.direction.assign(right * scale)
        return scale

    def call(self, maps: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Maps float [image, size, size, channels] to [image, size, size, filters]."""
        kernel, scale = tf.convert_to_tensor(self.kernel), self.estimate_inverse_norm(training)
        # Scaling either factor gives the same result, so the smaller one is scaled.
        element_count = maps.shape.num_elements()
        if element_count is not None and element_count < kernel.shape.num_elements():
            maps = tf.cast(tf.cast(maps, tf.float32) * scale, maps.dtype)
        else:
            kernel *= scale
        return tf.nn.bias_add(convolve_for_training(maps, tf.cast(kernel, maps.dtype)), self.bias)
