"""The network for drawings, whose features keep the position of each stroke."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfsgen.backbones.base import Backbone, FeatureMaps
from tfsgen.backbones.convnet import STAGE_FIELDS, ConvNet
from tfsgen.layers.convolutions import create_conv
from tfsgen.layers.ops import flatten_maps
from tfsgen.layers.stateful import BatchNorm

_CROP_RADIUS = 2.3  # From the ink's centroid to the crop's edge, in standard deviations.
# In squared image sizes. It limits the magnification of a dot or of a straight line.
_MIN_VARIANCE = 7.5e-4
_INK_EPSILON = 1e-4  # Added to every pixel, so that a blank image has a centroid.
# A drawing fills about 7/10 of its image, so a crop of that size keeps all its detail.
_CROP_TENTHS, _MIN_CROP_SIZE = 7, 28


def crop_to_ink(images: tf.Tensor, crop_size: int) -> tf.Tensor:
    """Centers and scales each drawing by the moments of its ink.

    Only half of the difference between width and height is removed, as the aspect ratio also
    distinguishes classes. Resampling is one matmul for each axis, which every delegate supports.

    Args:
        images: float32 [image, size, size, channels] in [-1, 1], black on white.
        crop_size: The height and width of the result.

    Returns:
        float32 [image, crop_size, crop_size, 1], from 0 for background to 2 for ink.
    """
    image_size = images.shape[1]
    ink = 1 - tf.reduce_mean(images, 3)
    image_coordinates = _compute_coordinates(image_size).reshape(1, 1, image_size)
    crop_coordinates = _compute_coordinates(crop_size).reshape(1, crop_size, 1)

    def compute_moments(summed_axis: int) -> tuple[tf.Tensor, tf.Tensor]:
        profile = tf.reshape(tf.reduce_sum(ink + _INK_EPSILON, summed_axis), [-1, 1, image_size])
        weights = profile / tf.reduce_sum(profile, 2, keepdims=True)
        mean = tf.reduce_sum(weights * image_coordinates, 2, keepdims=True)
        variance = tf.reduce_sum(weights * tf.square(image_coordinates - mean), 2, keepdims=True)
        return mean, variance + _MIN_VARIANCE

    row_mean, row_variance = compute_moments(summed_axis=2)
    column_mean, column_variance = compute_moments(summed_axis=1)
    mean_variance = (row_variance + column_variance) / 2

    def compute_bilinear_weights(mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        """Returns [image, crop_size, image_size]."""
        deviation = tf.sqrt(tf.sqrt(variance * mean_variance))
        sample_coordinates = mean + crop_coordinates * (2 * _CROP_RADIUS) * deviation
        return tf.nn.relu(1 - tf.abs(sample_coordinates - image_coordinates) * image_size)

    rows = compute_bilinear_weights(row_mean, row_variance) @ ink
    crop = tf.matmul(rows, compute_bilinear_weights(column_mean, column_variance), transpose_b=True)
    return tf.reshape(crop, [-1, crop_size, crop_size, 1])


def _compute_coordinates(size: int) -> np.ndarray:
    """Returns the pixel centers of an axis that spans [-0.5, 0.5]."""
    return ((np.arange(size) + 0.5) / size - 0.5).astype(np.float32)


class StrokeNetwork(Backbone):
    """A `ConvNet` on the cropped ink. Its features are a projection of the last map, flattened.

    The maps are those of the `ConvNet`, and "projection".

    Args:
        crop_size: The height and width of the `ConvNet`'s input.
        stages: The `ConvNet`.
        projection_width: The number of features for each position of the last map.
    """

    supports_int8 = False  # The crop and the projection stay in floating point.

    def __init__(self, crop_size: int, stages: ConvNet, projection_width: int) -> None:
        map_widths = {**stages.map_widths, "projection": projection_width}
        super().__init__(map_widths, autocast=False, name="strokes")
        self.crop_size, self.stages = crop_size, stages
        self.projection = create_conv(projection_width, "projection", 1)
        self.norm = BatchNorm(name="norm")

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        image_size = fields["image_size"]
        crop_size = min(image_size, max(_MIN_CROP_SIZE, image_size * _CROP_TENTHS // 10))
        stages = ConvNet(**{name: fields[name] for name in STAGE_FIELDS})
        return cls(crop_size, stages, fields["expansion"] or stages.feature_width)

    @property
    def feature_width(self) -> int:
        map_size = self.stages.compute_map_size(self.crop_size)
        return map_size * map_size * self.map_widths["projection"]

    def compute_maps(self, images: tf.Tensor, training: bool) -> FeatureMaps:
        maps = self.stages(crop_to_ink(images, self.crop_size), training=training, output="maps")
        *_, last_stage = self.stages.map_widths
        projected = self.projection(maps[last_stage], training=training)
        return {**maps, "projection": self.norm(projected, training=training)}

    def compute_features(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        return flatten_maps(self.compute_maps(images, training)["projection"])
