"""Training augmentation in the graph. Every draw is per image, so none can tell a class."""

import math
from collections.abc import Collection

import numpy as np
import tensorflow as tf

from tfsgen.layers import warp

PAPER_ANGLES = tuple(math.radians(degrees) for degrees in (-45, -22.5, 22.5, 45))
# Magnitudes at a strength of 1.
_MAX_COLOR_CHANGE = 0.4  # Of brightness, contrast and saturation.
_MAX_AFFINE_CHANGE, _MAX_AFFINE_SHIFT = 0.2, 0.1  # Of a matrix entry; as a fraction of the size.
_MAX_CROP_ANGLE = 0.175  # In radians: 10 degrees.
_CROP_LOG_SCALE = 0.175  # A crop keeps at least exp(-2 * this) = 0.7 of the size.
_MAX_SHEAR, _JITTER_STDDEV = 0.2, 0.025
# Uniform draws an image: 0 rotation, 1 flip, 2-3 shift, 4-9 affine or crop, 10-12 colour.
_GEOMETRY_DRAWS, _COLOR_DRAWS = 10, 3


def augment(
    images: tf.Tensor,
    names: Collection[str],
    seed: tf.Tensor,
    poses: tf.Tensor | None = None,
    strength: float = 1.0,
) -> tf.Tensor:
    """Augments each image independently.

    Args:
        images: float32 [image, size, size, channels], in [-1, 1].
        names: Any of `phases.Augmentation`.
        seed: int32 [2].
        poses: float32 [image, 2, 2], a further matrix to apply to each image.
        strength: Scales the magnitude of every continuous change.

    Returns:
        Images of the same shape and range.
    """
    count = tf.shape(images)[0]
    draws = tf.random.stateless_uniform([count, _GEOMETRY_DRAWS + _COLOR_DRAWS], seed, -1, 1)
    if set(names) - {"colour", "bend"} or poses is not None:
        images = _transform_geometry(images, names, draws[:, :_GEOMETRY_DRAWS], poses, strength)
    if "bend" in names:
        images = warp.warp_images(images, strength * _sample_elastic_deformation(count, seed))
    if "colour" in names:
        images = _jitter_color(images, _MAX_COLOR_CHANGE * strength * draws[:, _GEOMETRY_DRAWS:])
    return images


def _transform_geometry(
    images: tf.Tensor,
    names: Collection[str],
    draws: tf.Tensor,
    poses: tf.Tensor | None,
    strength: float,
) -> tf.Tensor:
    """Composes all geometric changes, so that an image is resampled once."""
    count, size = tf.shape(images)[0], images.shape[1]
    angle = tf.zeros([count])
    matrix, shift = tf.eye(2, batch_shape=[count]), tf.zeros([count, 2])
    if "rotate" in names:
        angle += tf.gather(PAPER_ANGLES, tf.cast((draws[:, 0] + 1) * 2, tf.int32))
    if "flip" in names:
        mirror = tf.where(draws[:, 1] < 0, -1.0, 1.0)
        matrix *= tf.stack([mirror, tf.ones([count])], 1)[:, None]
    if "shift" in names:  # Up to an eighth of the size, by whole pixels, which do not blur.
        shift += tf.round(draws[:, 2:4] * (strength * size / 8 + 0.49))
    if "affine" in names:
        matrix += _MAX_AFFINE_CHANGE * strength * tf.reshape(draws[:, 4:8], [count, 2, 2])
        shift += _MAX_AFFINE_SHIFT * strength * size * draws[:, 8:10]
    if "crop" in names:  # The rotated crop stays inside the image.
        crop_rotation = make_rotation_matrices(_MAX_CROP_ANGLE * strength * draws[:, 4])
        extent = tf.reduce_sum(tf.abs(crop_rotation), 2, keepdims=True)
        scale = tf.exp(-_CROP_LOG_SCALE * strength * (draws[:, 5:6] + 1))
        matrix = matrix @ (crop_rotation / extent * scale[..., None])
        shift += (1 - scale) * size / 2 * draws[:, 8:10]
    fill = "CONSTANT" if "rotate" in names else "NEAREST" if "affine" in names else "REFLECT"
    whole_pixels = not {"rotate", "affine", "crop"} & set(names)
    matrix = make_rotation_matrices(angle) @ (matrix if poses is None else poses @ matrix)
    return transform(images, matrix, shift, fill, whole_pixels)


def _jitter_color(images: tf.Tensor, changes: tf.Tensor) -> tf.Tensor:
    brightness, contrast, saturation = tf.unstack(changes[:, None, None, None], axis=-1)
    grey = tf.reduce_mean(images, -1, keepdims=True)
    mean = tf.reduce_mean(grey, [1, 2], keepdims=True)
    images += saturation * (images - grey)
    return tf.clip_by_value(images + contrast * (images - mean) + brightness, -1, 1)


def _sample_elastic_deformation(count: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Returns a field for `warp`: a shear plus a jitter of each control point."""
    shear_seed, jitter_seed = tf.unstack(tf.random.split(seed))
    points = np.indices((warp.CONTROL_GRID_SIZE,) * 2, np.float32).reshape(2, -1).T
    shear = tf.random.stateless_uniform([count, 2, 2], shear_seed, -_MAX_SHEAR, _MAX_SHEAR)
    jitter = tf.random.stateless_normal([count, *points.shape], jitter_seed, stddev=_JITTER_STDDEV)
    return tf.matmul(points / (warp.CONTROL_GRID_SIZE - 1) - 0.5, shear) + jitter


def make_pose_matrices(poses: tf.Tensor) -> tf.Tensor:
    """Returns [pose, 2, 2]: poses 0 to 3 are quarter turns, and 4 to 7 their mirror images."""
    mirror = tf.stack([tf.where(poses < 4, 1.0, -1.0), tf.ones_like(poses, tf.float32)], 1)
    return make_rotation_matrices(tf.cast(poses % 4, tf.float32) * (math.pi / 2)) * mirror[:, None]


def make_rotation_matrices(angles: tf.Tensor) -> tf.Tensor:
    """Returns float32 [angle, 2, 2] for angles in radians."""
    cos, sin = tf.cos(angles), tf.sin(angles)
    return tf.reshape(tf.stack([cos, -sin, sin, cos], 1), [-1, 2, 2])


def transform(
    images: tf.Tensor, matrix: tf.Tensor, shift: tf.Tensor, fill: str, whole_pixels: bool = False
) -> tf.Tensor:
    """Output pixel p shows the input at centre + matrix (p - centre) + shift."""
    centre = (images.shape[1] - 1) / 2
    offset = centre * (1 - tf.reduce_sum(matrix, 2)) + shift
    affine = tf.reshape(tf.concat([matrix, offset[..., None]], 2), [-1, 6])
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.pad(affine, [[0, 0], [0, 2]]),
        output_shape=images.shape[1:3].as_list(),
        fill_value=0.0,
        interpolation="NEAREST" if whole_pixels else "BILINEAR",
        fill_mode=fill,
    )
