"""Spatial pooling of square feature maps, in ops that every export format runs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

_COMPRESSION_EPSILON = 1e-3  # Bounds the slope of the square root at zero.
# The Gaussian windows of `pool_quadrants` along each axis, as fractions of the map's size.
_QUADRANT_CENTERS, _QUADRANT_DEVIATION = (0.36, 0.64), 0.13


@dataclass(frozen=True)
class Pooling:
    """A function from [image, size, size, channels] to [image, region_count * channels]."""

    pool: Callable[[tf.Tensor], tf.Tensor]
    region_count: int = 1


def compress_activations(features: tf.Tensor) -> tf.Tensor:
    """Takes the square root, so that a few large activations do not dominate a cosine.

    Args:
        features: Float, of any shape. Negative values count as zero.

    Returns:
        Positive values of the same shape and dtype.
    """
    return tf.sqrt(tf.nn.relu(features) + _COMPRESSION_EPSILON)


def pool_global_average(maps: tf.Tensor) -> tf.Tensor:
    """Averages [image, size, size, channels] to [image, channels], which it leaves unchanged."""
    return tf.reduce_mean(maps, [1, 2]) if maps.shape.rank == 4 else maps


def pool_center(maps: tf.Tensor) -> tf.Tensor:
    """Averages with weights that fall toward the edges, where an image is mostly background."""
    window = np.sin(np.pi * _compute_pixel_centers(maps)) ** 4
    return _pool_weighted(maps, window, window)


def pool_quadrants(maps: tf.Tensor) -> tf.Tensor:
    """Concatenates four Gaussian-weighted averages around the center, which encode position."""
    coordinates = _compute_pixel_centers(maps)
    windows = [
        np.exp(-(((coordinates - center) / _QUADRANT_DEVIATION) ** 2) / 2)
        for center in _QUADRANT_CENTERS
    ]
    quadrants = [_pool_weighted(maps, rows, columns) for rows in windows for columns in windows]
    return tf.concat(quadrants, 1)


def _compute_pixel_centers(maps: tf.Tensor) -> np.ndarray:
    size = maps.shape[1]
    return np.asarray((np.arange(size) + 0.5) / size)


def _pool_weighted(maps: tf.Tensor, row_window: np.ndarray, column_window: np.ndarray) -> tf.Tensor:
    weights = np.outer(row_window / row_window.mean(), column_window / column_window.mean())
    return pool_global_average(maps * weights[None, ..., None].astype(np.float32))


GLOBAL_AVERAGE = Pooling(pool_global_average)
CENTER = Pooling(pool_center)
QUADRANTS = Pooling(pool_quadrants, region_count=4)
