"""Small tensor functions, in forms that TFLite and ONNX also run.

Exported code adds axes with `tf.expand_dims`: on a tensor with two unknown sizes, indexing with
`None` has no TFLite builtin.
"""

from typing import Any

import numpy as np
import tensorflow as tf

MASKED_LOGIT = -1e4  # Zero after a softmax, and still finite in float16.
_HALF_PIXEL_RANGE = 127.5
_NORM_EPSILON = 1e-6  # A float16 export rounds constants too, and a smaller one would become zero.
_FOLDING_OFFSET = 1e-20


def to_unit_range(pixels: tf.Tensor) -> tf.Tensor:
    """Scales pixels to a network's input range.

    Args:
        pixels: uint8, of any shape.

    Returns:
        float32 in [-1, 1], of the same shape.
    """
    return tf.cast(pixels, tf.float32) / _HALF_PIXEL_RANGE - 1


def to_pixels(images: tf.Tensor) -> tf.Tensor:
    """Inverts `to_unit_range`.

    Args:
        images: Float in [-1, 1], of any shape.

    Returns:
        uint8, of the same shape.
    """
    # Adding a half and flooring rounds the same way in every runtime.
    return tf.cast(tf.floor(images * _HALF_PIXEL_RANGE + (_HALF_PIXEL_RANGE + 0.5)), tf.uint8)


def shape_of(x: tf.Tensor) -> list[Any]:
    """Gets a tensor's shape in a form that lets converters fold reshapes.

    Args:
        x: A tensor of known rank.

    Returns:
        For each axis, a Python integer if its size is static, and otherwise an int32 scalar tensor.
    """
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def merge_leading_axes(x: tf.Tensor, axes: int) -> tf.Tensor:
    """Merges a tensor's first axes into one.

    Args:
        x: A tensor of any dtype.
        axes: The number of axes to merge.

    Returns:
        [a * b, ...] for `x` of shape [a, b, ...] and `axes` = 2.
    """
    return tf.reshape(x, [-1, *shape_of(x)[axes:]])


def flatten_maps(x: tf.Tensor) -> tf.Tensor:
    """Flattens the last three axes.

    Args:
        x: [..., height, width, channels], of any dtype.

    Returns:
        [..., height * width * channels].
    """
    *leading, height, width, channels = shape_of(x)
    return tf.reshape(x, [*leading, height * width * channels])


def l2_normalize(x: tf.Tensor, axis: int = -1) -> tf.Tensor:
    """Scales vectors to unit length. A zero vector stays zero.

    Args:
        x: Float, of any shape.
        axis: The axis along which the vectors lie.

    Returns:
        A tensor of the same shape and dtype.
    """
    return x * tf.math.rsqrt(tf.reduce_sum(x * x, axis, keepdims=True) + _NORM_EPSILON)


def prevent_constant_folding(weight: Any) -> tf.Tensor:
    """Keeps a factor from being 0, as TFLite's converter folds 0 * x into a constant of one shape.

    Args:
        weight: A float32 variable or tensor.

    Returns:
        Its value plus a negligible offset.
    """
    return weight + _FOLDING_OFFSET


def compute_masked_mean(x: tf.Tensor, mask: tf.Tensor, axis: int | None) -> tf.Tensor:
    """Averages the unmasked elements.

    Args:
        x: Float, of any shape.
        mask: 1 for an element and 0 for padding, in the dtype of `x`. It broadcasts against `x`.
        axis: The axis to reduce, or None for all.

    Returns:
        The mean, without that axis. It is zero where every element is masked.
    """
    return tf.reduce_sum(x * mask, axis) / tf.maximum(tf.reduce_sum(mask, axis), 1.0)


def mask_logits(logits: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Replaces the logits of padding with `MASKED_LOGIT`.

    Args:
        logits: Float, of any shape.
        mask: 1 for a logit to keep and 0 for padding, in the same dtype. It broadcasts.

    Returns:
        The logits, in the broadcast shape.
    """
    return logits * mask + (1 - mask) * MASKED_LOGIT


def clip_to_unit_range(x: tf.Tensor) -> tf.Tensor:
    """Clips with ReLU6, as ONNX Runtime's minimum and maximum take ten times as long on images.

    Args:
        x: Float, of any shape.

    Returns:
        Values in [-1, 1], of the same shape and dtype.
    """
    return (tf.nn.relu6(3 * x + 3) - 3) * (1 / 3)


def apply_max_pooling(x: tf.Tensor) -> tf.Tensor:
    """Applies 2x2 max pooling with ceiling padding, so that a small map does not vanish.

    Args:
        x: Float [image, size, size, channels].

    Returns:
        [image, ceil(size / 2), ceil(size / 2), channels].
    """
    return x if x.shape[1] == 1 else tf.nn.max_pool2d(x, 2, 2, "SAME")


def compute_halved_size(size: int, times: int) -> int:
    """Computes a map's size after poolings or strides of two.

    Args:
        size: The height and width before.
        times: The number of poolings.

    Returns:
        The height and width after, rounded up.
    """
    return int(-(-size // 2**times))


def upsample(x: tf.Tensor, size: int) -> tf.Tensor:
    """Repeats each pixel 2x2, by concatenation, which is faster than a resize in every runtime.

    Args:
        x: [image, height, height, channels], of any dtype.
        size: The height and width to crop the result to, at most 2 * height.

    Returns:
        [image, size, size, channels].
    """
    _, height, width, channels = x.shape
    rows = tf.reshape(tf.concat([x, x], -1), [-1, height, 2 * width * channels])
    doubled = tf.reshape(tf.concat([rows, rows], -1), [-1, 2 * height, 2 * width, channels])
    return doubled if size == 2 * height else doubled[:, :size, :size]


def extract_patches(x: tf.Tensor, kernel_size: int) -> tf.Tensor:
    """Extracts the zero-padded window around each pixel of a small map.

    A matmul with a selection matrix gathers the pixels. Its gradient is many times faster than
    that of one slice for each offset.

    Args:
        x: Float [image, size, size, channels].
        kernel_size: The window's height and width, which is odd.

    Returns:
        [image, size * size, kernel_size * kernel_size * channels], in the order of a kernel's axes.
    """
    _, size, _, channels = x.shape
    pixels = tf.reshape(x, [-1, size * size, channels])
    if kernel_size == 1:
        return pixels
    offsets = np.arange(kernel_size) - kernel_size // 2
    axis_selection = np.stack([np.eye(size, k=offset) for offset in offsets], 1)
    selection = np.einsum("aim,bjn->abijmn", axis_selection, axis_selection)
    windows = tf.matmul(tf.constant(selection.reshape(1, -1, size * size), x.dtype), pixels)
    return tf.reshape(windows, [-1, size * size, kernel_size * kernel_size * channels])
