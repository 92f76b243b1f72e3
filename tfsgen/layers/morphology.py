"""Grayscale morphology and filters on one map, float32 [height, width], of a static shape.

A mask is a map of zeros and ones. Maps have no channel axis, because broadcasting along an axis of
length 1 is many times slower.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import tensorflow as tf


def dilate(x: tf.Tensor, radius: int) -> tf.Tensor:
    """Computes the maximum over a square window of 2 * radius + 1 pixels."""
    for _ in range(radius):  # Runtimes have fast kernels only for 3x3.
        x = _apply_image_op(lambda image: tf.nn.max_pool2d(image, 3, 1, "SAME"), x)
    return x


def erode(x: tf.Tensor, radius: int) -> tf.Tensor:
    """Computes the minimum over a square window of 2 * radius + 1 pixels."""
    return -dilate(-x, radius)


def compute_local_range(x: tf.Tensor, radius: int) -> tf.Tensor:
    """Computes the morphological gradient: the dilation minus the erosion."""
    return dilate(x, radius) - erode(x, radius)


def pool_max(x: tf.Tensor, factor: int) -> tf.Tensor:
    """Downsamples by taking the maximum of each block of factor x factor pixels."""
    return _apply_image_op(lambda image: tf.nn.max_pool2d(image, factor, factor, "VALID"), x)


def pool_mean(x: tf.Tensor, factor: int) -> tf.Tensor:
    """Downsamples by taking the mean of each block of factor x factor pixels."""
    return _apply_image_op(lambda image: tf.nn.avg_pool2d(image, factor, factor, "VALID"), x)


def upsample_map(x: tf.Tensor, factor: int) -> tf.Tensor:
    """Upsamples a square map bilinearly."""
    size = [x.shape[0] * factor] * 2
    return x if factor == 1 else _apply_image_op(lambda image: tf.image.resize(image, size), x)


def apply_box_filter(x: tf.Tensor, radius: int) -> tf.Tensor:
    """Computes the sum over a square window of 2 * radius + 1 pixels."""
    taps = [1] * (2 * radius + 1)
    return apply_separable_filter(x, taps, taps)


def apply_binomial_blur(x: tf.Tensor) -> tf.Tensor:
    """Blurs with the 3x3 binomial kernel, with reflection padding."""
    padded = tf.pad(x * (1 / 16), [[1, 1], [1, 1]], "REFLECT")
    return apply_separable_filter(padded, (1, 2, 1), (1, 2, 1))[1:-1, 1:-1]


def apply_separable_filter(
    x: tf.Tensor, vertical_taps: Sequence[int], horizontal_taps: Sequence[int]
) -> tf.Tensor:
    """Correlates a map with an odd number of taps along each axis, with zero padding."""
    for axis, taps in enumerate((vertical_taps, horizontal_taps)):
        pairs = zip(list_shifted_maps(x, axis, len(taps) // 2), taps, strict=True)
        x = reduce(tf.add, (shifted if tap == 1 else shifted * tap for shifted, tap in pairs))
    return x


def list_shifted_maps(x: tf.Tensor, axis: int, radius: int) -> list[tf.Tensor]:
    """Returns the map read at each offset from -radius to radius on `axis`, with zero padding."""
    direction = [int(index == axis) for index in (0, 1)]
    padded = tf.pad(x, [[radius * step] * 2 for step in direction])
    return [
        tf.slice(padded, [start * step for step in direction], x.shape)
        for start in range(2 * radius + 1)
    ]


def compute_skeleton(mask: tf.Tensor, iterations: int) -> tf.Tensor:
    """Thins a mask by Guo and Hall's algorithm, which preserves connectivity.

    Each iteration removes one layer of pixels.
    """
    for table in _make_thinning_tables() * iterations:
        neighborhood_codes = apply_separable_filter(mask, (1, 8, 64), (1, 2, 4))
        mask = tf.gather(table, tf.cast(neighborhood_codes, tf.int32))
    return mask


def _make_thinning_tables() -> list[np.ndarray]:
    """Returns, for each of the two subiterations, a pixel's new value by its neighborhood code."""
    # Each pixel of a 3x3 window, in row-major order, is one bit of the code.
    nw, n, ne, w, center, e, sw, s, se = (np.arange(512) >> np.arange(9)[:, None] & 1).astype(bool)
    component_count = np.sum([~n & (ne | e), ~e & (se | s), ~s & (sw | w), ~w & (nw | n)], 0)
    neighbor_count = np.minimum(
        np.sum([nw | n, ne | e, se | s, sw | w], 0), np.sum([n | ne, e | se, s | sw, w | nw], 0)
    )
    is_removable = (component_count == 1) & (neighbor_count >= 2) & (neighbor_count <= 3)
    protected_masks = (s | sw | ~nw) & w, (n | ne | ~se) & e
    return [np.asarray(center & (~is_removable | mask), np.float32) for mask in protected_masks]


def _apply_image_op(operation: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    result = operation(tf.reshape(x, [1, *x.shape, 1]))
    return tf.reshape(result, result.shape[1:3])
