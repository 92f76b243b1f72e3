"""Elastic warps, parameterized by displacements on a coarse grid of control points.

A displacement field is float32 [batch, control point, 2]: a (y, x) offset for each control point
in row-major order, as a fraction of the image size.
"""

import numpy as np
import tensorflow as tf

from tfsgen.layers.ops import shape_of
from tfsgen.layers.resampling import sample_bilinear, to_channels_last

CONTROL_GRID_SIZE = 5  # Control points along each axis.


def make_interpolation_matrix(size: int) -> np.ndarray:
    """Makes the bilinear weights that expand control-point values to pixels.

    Args:
        size: The image height and width.

    Returns:
        float32 [control point, size * size].
    """
    pixel_centers = (np.arange(size) + 0.5) / size * (CONTROL_GRID_SIZE - 1)
    weights = np.maximum(0, 1 - np.abs(pixel_centers - np.arange(CONTROL_GRID_SIZE)[:, None]))
    return np.kron(weights, weights).astype(np.float32)


def compute_source_positions(field: tf.Tensor, size: int) -> tf.Tensor:
    """Computes the position that each output pixel of a warp reads.

    Args:
        field: Displacements, float32 [batch, control point, 2].
        size: The image height and width.

    Returns:
        (row, column) in pixels, float32 [batch, 2, size, size]. They may lie outside the image.
    """
    components = tf.reshape(tf.transpose(field, [0, 2, 1]), [-1, CONTROL_GRID_SIZE**2])
    displacements = tf.matmul(components, make_interpolation_matrix(size) * size)
    return tf.reshape(displacements, [-1, 2, size, size]) + np.indices((size, size), np.float32)


def warp_images(images: tf.Tensor, field: tf.Tensor) -> tf.Tensor:
    """Samples each image bilinearly at every pixel plus its displacement.

    Positions outside the image are clamped to the border, which suits a plain background.

    Args:
        images: float32 [batch, size, size, channels], with a static size of at least 2.
        field: Displacements, float32 [batch, control point, 2].

    Returns:
        float32, of the shape of `images`.
    """
    image_count, size = shape_of(images)[:2]
    image_indices = tf.reshape(tf.range(image_count), [-1, 1, 1, 1])
    positions = compute_source_positions(field, size)
    return to_channels_last(sample_bilinear(images, image_indices, positions))
