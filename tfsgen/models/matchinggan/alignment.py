"""Estimates the correspondence between two images of a class.

Each cell of the first image attends to the cells of the second, by feature similarity and by
distance from its current estimate. A smooth transform is fitted to those matches, and the search
is repeated with a smaller radius. Tensors are channels-first, and coordinates are normalized: see
`tfsgen.layers.resampling`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.ops import flatten_maps, l2_normalize
from tfsgen.layers.resampling import (
    AffineTransform,
    apply_gaussian_blur,
    make_identity_grid,
    rotate_90,
    sum_spatial,
    to_channels_first,
    to_channels_last,
)

_FEATURE_SIZE = 13  # With the position terms, the attention's dot product has 16 terms.
_POSITION_TERMS = 3
_FEATURE_NORM = 3.0  # So a logit is 9 times a cosine.
_MIN_CONFIDENCE = 1e-3
_VARIANCE_EPSILON = 1e-3
_MAX_SCALE_CHANGE = 0.35
_MAX_ROTATION = 0.3
_RIDGE_PENALTY = 0.005
_LOCAL_WEIGHT_EPSILON = 0.01
_COARSE_CORRELATION_SIGMA = 0.05


class SmallUNet(ContainerLayer):
    """A plain U-Net from planes to planes.

    Args:
        widths: The filter count of each level. Each level after the first halves the resolution.
        output_channels: The number of output planes.
        stride: The ratio of the input resolution to the output resolution.
        head_initializer: The initializer of the last kernel.
        name: The layer name, which is part of the stored weight names.
    """

    def __init__(
        self,
        widths: Sequence[int],
        output_channels: int,
        *,
        stride: int,
        head_initializer: str,
        name: str,
    ) -> None:
        super().__init__(name=name)

        def make_conv(name: str, width: int, stride: int = 1) -> Any:
            options = {"activation": "relu", "kernel_initializer": "he_normal", "name": name}
            layer = keras.layers.Conv2D(width, 3, stride, "same", **options)
            layer.supports_int8 = True  # Unlike the head, whose outputs become coordinates.
            return layer

        self.down = [
            make_conv(f"block{depth}_down", width, 2 if depth else stride)
            for depth, width in enumerate(widths)
        ]
        self.middle = make_conv(f"block{len(widths)}", widths[-1])
        self.up = [make_conv(f"block{depth}_up", width) for depth, width in enumerate(widths[:-1])]
        self.head = keras.layers.Conv2D(
            output_channels, 1, kernel_initializer=head_initializer, name="head"
        )

    def call(self, planes: tf.Tensor) -> tf.Tensor:
        x = to_channels_last(planes)
        skips = []
        for layer in self.down:
            x = layer(x)
            skips.append(x)
        x = self.middle(x)
        for layer, skip in zip(reversed(self.up), reversed(skips[:-1]), strict=True):
            x = layer(tf.concat([tf.image.resize(x, skip.shape[1:3]), skip], -1))
        return to_channels_first(self.head(x))


class SearchStep(NamedTuple):
    """One iteration of matching. Both values are fractions of the image size."""

    radius: float  # The standard deviation of the prior on a match's distance from the estimate.
    smoothing_sigma: float = 0.0  # That of the blur on an update of a dense flow.


class Alignment(ContainerLayer):
    """Computes dense descriptors, and aligns pairs of images by them.

    Args:
        widths: The filter counts of the descriptor network.
        search_steps: The iterations of matching, from coarse to fine.
    """

    def __init__(self, widths: Sequence[int], search_steps: Sequence[SearchStep]) -> None:
        super().__init__(name="alignment")
        self.search_steps = tuple(search_steps)
        self.network = SmallUNet(
            widths, _FEATURE_SIZE + 1, stride=2, head_initializer="glorot_uniform", name="network"
        )

    def call(self, thumbnails: tf.Tensor) -> tf.Tensor:
        """Computes descriptors that are invariant to brightness and contrast.

        Args:
            thumbnails: float32 [batch, channels, size, size].

        Returns:
            float32 [batch, 14, size / 2, size / 2]: each cell's features, then its confidence.
        """
        centered = thumbnails - tf.reduce_mean(thumbnails, [1, 2, 3], keepdims=True)
        variance = tf.reduce_mean(tf.square(centered), [1, 2, 3], keepdims=True)
        outputs = self.network(centered * tf.math.rsqrt(variance + _VARIANCE_EPSILON))
        features, confidence_logits = _split_descriptors(outputs)
        confidence = tf.sigmoid(confidence_logits) + _MIN_CONFIDENCE
        return tf.concat([_FEATURE_NORM * l2_normalize(features, 1), confidence], 1)

    def estimate_similarity_transform(
        self, first: tf.Tensor, second: tf.Tensor, window: np.ndarray
    ) -> AffineTransform:
        """Estimates the translation, scale and rotation from one image's coordinates to another's.

        Args:
            first: Descriptors, [batch, 14, size, size].
            second: Descriptors of the same shape.
            window: The weight of each cell of `first`, [1, 1, size, size].
        """
        size = first.shape[-1]
        weights = _split_descriptors(first)[1] * window
        estimate = make_identity_grid(size)
        for step in self.search_steps:
            matches = find_matches(first, second, estimate, step.radius)
            transform = fit_similarity_transform(matches, weights)
            estimate = transform.make_grid(size)
        return transform

    def estimate_flow(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """Estimates each cell's displacement from `first` to `second`, [batch, 2, size, size]."""
        size = first.shape[-1]
        weights = _split_descriptors(first)[1]
        identity = make_identity_grid(size)
        global_step, *local_steps = self.search_steps
        matches = find_matches(first, second, identity, global_step.radius)
        estimate = fit_similarity_transform(matches, weights).make_grid(size)
        for step in local_steps:
            residuals = find_matches(first, second, estimate, step.radius) - estimate
            estimate += compute_local_mean(residuals, weights, step.smoothing_sigma)
        return estimate - identity


def _split_descriptors(descriptors: tf.Tensor) -> list[tf.Tensor]:
    """Returns the features and the confidence."""
    return list(tf.split(descriptors, [_FEATURE_SIZE, 1], 1))


def find_matches(
    first: tf.Tensor, second: tf.Tensor, estimate: tf.Tensor, radius: float
) -> tf.Tensor:
    """Computes the expected coordinates of each cell of one image in another.

    A cell with features f and estimate p weights a cell with features g at coordinates y by
    softmax(f.g - |p - y|^2 / 2r^2). The terms of the square that vary with y are appended to the
    features, so the logits are one matmul.

    Args:
        first: Descriptors, float32 [batch, 14, size, size].
        second: Descriptors of the same shape.
        estimate: p, float32 [batch or 1, 2, size, size].
        radius: r.

    Returns:
        Coordinates in `second`, float32 [batch, 2, size, size].
    """
    size = first.shape[-1]
    cell_count = size * size

    def append_position_terms(descriptors: tf.Tensor, terms: tf.Tensor) -> tf.Tensor:
        features = tf.reshape(_split_descriptors(descriptors)[0], [-1, _FEATURE_SIZE, cell_count])
        # Unlike a concatenation, a padded sum broadcasts `terms` over the batch.
        features = tf.pad(features, [(0, 0), (0, _POSITION_TERMS), (0, 0)])
        return features + tf.pad(terms, [(0, 0), (_FEATURE_SIZE, 0), (0, 0)])

    flat_estimate = tf.reshape(estimate, [-1, 2, cell_count])
    query_terms = tf.pad(flat_estimate, [(0, 0), (0, 1), (0, 0)], constant_values=1.0) / radius**2
    coordinates = make_identity_grid(size).reshape(1, 2, cell_count)
    key_terms = np.concatenate([coordinates, -(coordinates**2).sum(1, keepdims=True) / 2], 1)
    queries = append_position_terms(first, query_terms)
    keys = append_position_terms(second, key_terms)
    attention = tf.nn.softmax(tf.transpose(queries, [0, 2, 1]) @ keys)
    matches = tf.reshape(attention, [-1, cell_count]) @ coordinates[0].T
    return to_channels_first(tf.reshape(matches, [-1, size, size, 2]))


def fit_similarity_transform(targets: tf.Tensor, weights: tf.Tensor) -> AffineTransform:
    """Fits a map from cell centers to `targets` by weighted least squares.

    The scale and the rotation are regularized toward the identity, and bounded.

    Args:
        targets: Coordinates, float32 [batch, 2, size, size].
        weights: Positive, float32 [batch, 1, size, size].
    """
    weights /= sum_spatial(weights)
    sources = make_identity_grid(targets.shape[-1])
    source_centroid = sum_spatial(weights * sources)
    target_centroid = sum_spatial(weights * targets)
    offsets = sources - source_centroid

    def compute_inner_product(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(sum_spatial(weights * first * second), 1, keepdims=True)

    variance = compute_inner_product(offsets, offsets) + _RIDGE_PENALTY
    scale_change = compute_inner_product(offsets, targets - offsets) / variance
    scale = 1 + clip_softly(scale_change, _MAX_SCALE_CHANGE)
    rotation = compute_inner_product(rotate_90(offsets), targets) / variance
    rotation = clip_softly(rotation, _MAX_ROTATION)
    y_axis = tf.concat([scale, rotation], 1)
    translation = target_centroid - scale * source_centroid - rotation * rotate_90(source_centroid)
    return AffineTransform(y_axis, rotate_90(y_axis), translation)


def clip_softly(x: tf.Tensor, limit: float) -> tf.Tensor:
    """Bounds `x` to (-limit, limit), with a slope of 1 at zero."""
    return limit * tf.tanh(x / limit)


def compute_local_mean(values: tf.Tensor, weights: tf.Tensor, sigma: float) -> tf.Tensor:
    """Computes a weighted Gaussian mean of planes. It tends to 0 where all nearby weights do."""
    sums = apply_gaussian_blur(tf.concat([values * weights, weights], 1), sigma)
    value_sum, weight_sum = tf.split(sums, [values.shape[1], 1], 1)
    return value_sum / (weight_sum + _LOCAL_WEIGHT_EPSILON)


def compute_correlation_loss(
    first: tf.Tensor, second: tf.Tensor, window: np.ndarray | float = 1.0
) -> tf.Tensor:
    """Computes 1 minus the correlation of two batches of planes, averaged over two scales.

    Unlike a distance, it does not reward a map onto a blank region.
    """

    def normalize(planes: tf.Tensor) -> tf.Tensor:
        centered = planes - tf.reduce_mean(planes, [1, 2, 3], keepdims=True)
        return l2_normalize(flatten_maps(centered * window**0.5))

    def compute_correlation(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.reduce_sum(normalize(a) * normalize(b), 1))

    blurred_pair = [apply_gaussian_blur(x, _COARSE_CORRELATION_SIGMA) for x in (first, second)]
    return ((1 - compute_correlation(first, second)) + (1 - compute_correlation(*blurred_pair))) / 2


def compute_smoothness_loss(flow: tf.Tensor) -> tf.Tensor:
    """Computes the mean squared spatial gradient of a flow [batch, 2, size, size]."""
    differences = flow[:, :, 1:] - flow[:, :, :-1], flow[..., 1:] - flow[..., :-1]
    return flow.shape[-1] ** 2 * sum(tf.reduce_mean(tf.square(x)) for x in differences)
