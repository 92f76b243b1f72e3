"""The warps of the generators of 0.1.0 to 0.3.0, which could reflect at the border.

Fields are those of `tfsgen.layers.warp`.
"""

from functools import reduce

import numpy as np
import tensorflow as tf

from tfsgen.layers.ops import clip_to_unit_range, shape_of
from tfsgen.layers.resampling import sample_bilinear, to_channels_last
from tfsgen.layers.warp import compute_source_positions

# Keys' cubic kernel with a = -0.75. Each row is the weight of one of four neighbors, as a
# polynomial in the fractional position, highest power first.
_CUBIC_KERNEL = np.array(
    [[-0.75, 1.5, -0.75, 0], [1.25, -2.25, 0, 1], [-1.25, 1.5, 0.75, 0], [0.75, -0.75, 0, 0]],
    np.float32,
)


def warp_feature_maps(maps: tf.Tensor, field: tf.Tensor, reflect: bool) -> tf.Tensor:
    """Warps with bilinear interpolation.

    Args:
        maps: [batch, size, size, channels], of any float dtype and any size.
        field: Displacements, float32 [batch, control point, 2].
        reflect: Whether to reflect positions at the border. Otherwise they are clamped.

    Returns:
        The warped maps, of the same shape and dtype.
    """
    map_count, size = shape_of(maps)[:2]
    if size == 1:
        return maps
    indices = tf.reshape(tf.range(map_count), [-1, 1, 1, 1])
    positions = _compute_positions(field, size, reflect)
    planes = sample_bilinear(tf.cast(maps, tf.float32), indices, positions)
    return tf.cast(to_channels_last(planes), maps.dtype)


def warp_bicubic(images: tf.Tensor, field: tf.Tensor, reflect: bool) -> tf.Tensor:
    """Warps with bicubic interpolation, which blurs less than bilinear.

    A convolution computes each cell's 16 polynomial coefficients, so a pixel needs one gather.

    Args:
        images: float32 [batch, size, size, channels], in [-1, 1].
        field: Displacements, float32 [batch, control point, 2].
        reflect: Whether to reflect positions at the border. Otherwise they are clamped.

    Returns:
        The warped images, of the same shape and range.
    """
    image_count, size, _, channels = shape_of(images)
    positions = tf.reshape(_compute_positions(field, size, reflect), [-1, 2, size * size])
    positions = tf.clip_by_value(positions, 0, size - 1)
    top_left = tf.minimum(tf.floor(positions), size - 2)
    row, column = tf.split(tf.cast(top_left, tf.int32), 2, 1)
    row_fraction, column_fraction = tf.split(positions - top_left, 2, 1)

    # Padding is cheap only along an outer axis, so the planes stay transposed: [column, row].
    planes = tf.transpose(_pad_with_edge(images), [0, 3, 2, 1])
    planes = _pad_with_edge(tf.reshape(planes, [-1, size, size + 2]))
    kernel = np.kron(_CUBIC_KERNEL, _CUBIC_KERNEL).reshape(4, 4, 1, 16)
    table = tf.reshape(tf.nn.conv2d(tf.expand_dims(planes, -1), kernel, 1, "VALID"), [-1, 16])

    plane_offsets = tf.range(image_count * channels) * (size - 1) ** 2
    cell_indices = column * (size - 1) + row + tf.reshape(plane_offsets, [-1, channels, 1])
    coefficients = tf.transpose(tf.gather(table, tf.reshape(cell_indices, [-1])))
    terms = tf.unstack(tf.reshape(coefficients, [16, -1, channels, size * size]))
    column_terms = [_evaluate_polynomial(terms[i : i + 4], row_fraction) for i in range(0, 16, 4)]
    warped = clip_to_unit_range(_evaluate_polynomial(column_terms, column_fraction))
    return tf.reshape(tf.transpose(warped, [0, 2, 1]), [-1, size, size, channels])


def _compute_positions(field: tf.Tensor, size: int, reflect: bool) -> tf.Tensor:
    positions = compute_source_positions(field, size)
    return size - 1 - tf.abs(size - 1 - tf.abs(positions)) if reflect else positions


def _pad_with_edge(x: tf.Tensor) -> tf.Tensor:
    return tf.concat([x[:, :1], x, x[:, -1:]], 1)


def _evaluate_polynomial(coefficients: list[tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients)
