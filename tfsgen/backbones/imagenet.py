"""The input normalization and the convolution of networks that PyTorch trained on ImageNet.

These networks are for inference only. `converters` folds their constant factors (batch norm, layer
scale, the attention's temperature) into the kernels.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsgen.backbones.converters import IMAGENET_NORMALIZATION

_MEAN = np.array(IMAGENET_NORMALIZATION["mean"], np.float32)
_DEVIATION = np.array(IMAGENET_NORMALIZATION["std"], np.float32)


def normalize_images(images: tf.Tensor) -> tf.Tensor:
    """Converts RGB images in [-1, 1] to ImageNet's zero mean and unit variance."""
    return images * (0.5 / _DEVIATION) + (0.5 - _MEAN) / _DEVIATION


def pad_symmetrically(maps: tf.Tensor, margin: int) -> tf.Tensor:
    """Zero-pads [image, height, width, channels] by `margin` pixels on all four edges."""
    return tf.pad(maps, [[0, 0], [margin, margin], [margin, margin], [0, 0]]) if margin else maps


def choose_padding(kernel_size: int, stride: int) -> tuple[int, str]:
    """Chooses the explicit margin and the Keras padding that together pad as PyTorch does.

    With a stride, TensorFlow's "same" pads the bottom and right edges more than the others.
    """
    if stride == 1 and kernel_size > 1:
        return 0, "same"
    return kernel_size // 2, "valid"


class FoldedConv2D(keras.layers.Conv2D):
    """A convolution with a bias and PyTorch's padding, whose weights come from a checkpoint."""

    def __init__(self, filters: int, name: str, size: int = 3, stride: int = 1) -> None:
        margin, padding = choose_padding(size, stride)
        super().__init__(filters, size, stride, padding, kernel_initializer="zeros", name=name)
        self.margin = margin

    def compute_output_shape(self, input_shape: Any) -> Any:
        """Keras' `build` calls this, and would reject an unpadded map smaller than the kernel."""
        batch, *sizes, channels = input_shape
        padded_sizes = [size and size + 2 * self.margin for size in sizes]
        return super().compute_output_shape((batch, *padded_sizes, channels))

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        return super().call(pad_symmetrically(maps, self.margin))
