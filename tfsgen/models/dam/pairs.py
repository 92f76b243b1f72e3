"""Statistics of a task's cross-class pairs and within-class variance, for each block of features.

A mean over all pairs of classes equals a variance of the class means, so the pairs of images in the
paper's Eq. 1 are never enumerated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfsgen.layers.ops import compute_masked_mean, shape_of

_MASKED_DISTANCE = 64.0  # Larger than any normalized distance between classes.
_VARIANCE_EPSILON = 1e-3  # For each feature.
# These centre and scale the hypernetwork's inputs to about [-1, 1].
_INPUT_GAIN = 4
_TYPICAL_WITHIN_FRACTION = 0.6
_TYPICAL_NEAREST_DISTANCE = 0.5
_MARGIN_EPSILON = 0.05


class SupportStatistics(NamedTuple):
    """The moments of a support set, all float32. A row is one (way, shot) position."""

    rows: tf.Tensor  # [task, row, feature], minus `centre`.
    means: tf.Tensor  # [task, way, feature], minus `centre`.
    row_weights: tf.Tensor  # [task, way, row]: each row's weight in each class's mean.
    centre: tf.Tensor  # [task, 1, feature]: the mean of the class means.
    class_mask: tf.Tensor  # [task, way]
    class_count: tf.Tensor  # [task, 1]
    inverse_shot_count: tf.Tensor  # [task, 1]: the mean over classes of 1 / shots.
    has_repeats: tf.Tensor  # [task, 1]: 1 if any class has two examples, and otherwise 0.
    between_variance: tf.Tensor  # [task, feature]: the variance of the class means.
    within_variance: tf.Tensor  # [task, feature]: the variance within a class, or 0 at one shot.
    total_variance: tf.Tensor  # [task, feature]: half the mean squared cross-class difference.


class BlockSummary(NamedTuple):
    """The domain-independent inputs of the metric's hypernetwork, all float32."""

    statistics: tf.Tensor  # [task, block, 8]: four of the block, then four of the task.
    log_variance: tf.Tensor  # [task, block]: the logarithm of the block's total variance.
    has_repeats: tf.Tensor  # [task, 1]


def compute_support_statistics(support: tf.Tensor, mask: tf.Tensor) -> SupportStatistics:
    """Computes class means and variances, in which every class has the same weight.

    Args:
        support: float32 [task, way, shot, feature], with a mean square of one.
        mask: float32 [task, way, shot]. A value of n marks a row that is the mean of n examples.

    Returns:
        The statistics of each task.
    """
    task_count, way_count, shot_count, feature_size = shape_of(support)
    row_count = way_count * shot_count
    example_counts = tf.reduce_sum(mask, 2)
    class_mask = tf.minimum(example_counts, 1.0)
    class_count = tf.maximum(tf.reduce_sum(class_mask, 1, keepdims=True), 2.0)
    inverse_counts = class_mask / tf.maximum(example_counts, 1.0)
    inverse_shot_count = tf.reduce_sum(inverse_counts, 1, keepdims=True) / class_count
    examples_per_row = tf.reshape(mask, [task_count, 1, row_count])
    row_classes = tf.range(row_count) // shot_count
    membership = tf.cast(tf.expand_dims(tf.range(way_count), 1) == row_classes, tf.float32)
    row_weights = membership * examples_per_row * tf.expand_dims(inverse_counts, 2)

    rows = tf.reshape(support, [task_count, row_count, feature_size])
    means = row_weights @ rows
    centre = tf.expand_dims(compute_masked_mean(means, tf.expand_dims(class_mask, 2), 1), 1)
    rows, means = rows - centre, (means - centre) * tf.expand_dims(class_mask, 2)
    between_variance = tf.reduce_sum(means * means, 1) / (class_count - 1)

    # The within-class variance is the mean over the classes that have at least two rows.
    rows_per_class = tf.reduce_sum(tf.minimum(mask, 1.0), 2)
    is_repeated = tf.minimum(tf.nn.relu(rows_per_class - 1), 1.0)
    repeated_count = tf.reduce_sum(is_repeated, 1, keepdims=True)
    class_weights = tf.expand_dims(is_repeated / tf.maximum(rows_per_class - 1, 1.0), 2)
    offsets = tf.reshape(rows, [task_count, way_count, shot_count, feature_size])
    offsets -= tf.expand_dims(means, 2)
    squared_offsets = tf.reshape(offsets * offsets, [task_count, row_count, feature_size])
    offset_weights = tf.reduce_sum(membership * class_weights, 1, keepdims=True) * examples_per_row
    variance_sum = tf.reshape(offset_weights @ squared_offsets, [task_count, feature_size])
    within_variance = variance_sum / tf.maximum(repeated_count, 1.0)
    return SupportStatistics(
        rows=rows,
        means=means,
        row_weights=row_weights,
        centre=centre,
        class_mask=class_mask,
        class_count=class_count,
        inverse_shot_count=inverse_shot_count,
        has_repeats=tf.minimum(repeated_count, 1.0),
        between_variance=between_variance,
        within_variance=within_variance,
        total_variance=between_variance + within_variance * (1 - inverse_shot_count),
    )


def summarize_blocks(support: SupportStatistics, block_sizes: Sequence[int]) -> BlockSummary:
    """Measures how well each block of features separates the classes.

    Args:
        support: The result of `compute_support_statistics`.
        block_sizes: The lengths of the consecutive blocks of a feature vector.

    Returns:
        The summary. A block's statistics are its within-class fraction of the variance, the margin
        to the nearest class, the spread of the distances between classes, and the nearest distance.
    """
    epsilon = _VARIANCE_EPSILON * sum(block_sizes)
    total = _sum_blocks(support.total_variance, block_sizes) + epsilon  # [task, block]
    between = _sum_blocks(support.between_variance, block_sizes)
    within_fraction = _sum_blocks(support.within_variance, block_sizes) / total

    # [task, block, way, way], scaled to a mean of about one.
    distances = _compute_squared_distances(support.means, block_sizes)
    task_count, way_count = shape_of(support.class_mask)
    distances /= tf.reshape(2 * between + epsilon, [task_count, len(block_sizes), 1, 1])
    indices, is_class = tf.range(way_count), tf.expand_dims(support.class_mask, 1)
    pair_mask = tf.cast(tf.expand_dims(indices, 1) != indices, tf.float32) * is_class
    pair_mask = tf.expand_dims(pair_mask * tf.expand_dims(support.class_mask, 2), 1)
    distance_spread = compute_masked_mean(
        compute_masked_mean(tf.abs(distances - 1), pair_mask, 3), is_class, 2
    )
    nearest = tf.reduce_min(distances * pair_mask + _MASKED_DISTANCE * (1 - pair_mask), 3)
    nearest = compute_masked_mean(nearest * is_class, is_class, 2)
    # The distance to the nearest class, minus what noise alone would put between two means.
    margin = nearest * between / total - within_fraction * support.inverse_shot_count

    has_repeats = support.has_repeats
    block_statistics = [
        _INPUT_GAIN * (within_fraction - _TYPICAL_WITHIN_FRACTION * has_repeats),
        tf.math.log(tf.nn.relu(margin) + _MARGIN_EPSILON) * has_repeats,
        _INPUT_GAIN * distance_spread,
        _INPUT_GAIN * nearest - _INPUT_GAIN * _TYPICAL_NEAREST_DISTANCE,
    ]
    task_statistics = [
        has_repeats,
        2 * support.inverse_shot_count,
        _INPUT_GAIN / support.class_count,
        tf.math.rsqrt(support.class_count),
    ]
    tiled = [tf.tile(statistic, [1, len(block_sizes)]) for statistic in task_statistics]
    return BlockSummary(tf.stack(block_statistics + tiled, 2), tf.math.log(total), has_repeats)


def _sum_blocks(values: tf.Tensor, block_sizes: Sequence[int]) -> tf.Tensor:
    """Reduces [task, feature] to [task, block]."""
    return tf.stack([tf.reduce_sum(x, 1) for x in tf.split(values, list(block_sizes), 1)], 1)


def _compute_squared_distances(means: tf.Tensor, block_sizes: Sequence[int]) -> tf.Tensor:
    """Maps class means [task, way, feature] to [task, block, way, way]."""
    blocks = tf.split(means, list(block_sizes), 2)
    products = tf.stack([tf.matmul(block, block, transpose_b=True) for block in blocks], 1)
    squared_norms = tf.stack([tf.reduce_sum(block * block, 2) for block in blocks], 1)
    return tf.expand_dims(squared_norms, 3) + tf.expand_dims(squared_norms, 2) - 2 * products
