"""The default DAM's head: an attention layer and a dense layer, both computed for each task.

A hypernetwork reads statistics of the task's cross-class pairs and within-class variance, and
generates the attention (Eq. 1 and 4 of the paper). Ridge regression with a generated penalty then
gives the dense layer in closed form. Before training, the head is close to plain ridge regression.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.ops import compute_masked_mean, mask_logits, prevent_constant_folding, shape_of
from tfsgen.layers.solve import solve_conjugate_gradient
from tfsgen.layers.stateful import add_state
from tfsgen.models.classifier.embedding import Embedding, create_multi_block_embedding
from tfsgen.models.classifier.head import Head, TaskState
from tfsgen.models.classifier.memory import BaseClassMemory
from tfsgen.models.dam.pairs import (
    SupportStatistics,
    compute_support_statistics,
    summarize_blocks,
)

# The ridge penalty at one shot and the logit scale, before training.
_BASE_PENALTY, _BASE_LOGIT_SCALE = 0.7, 12.0
_MAX_PENALTY_SHOTS = 8  # More shots do not lower the penalty further.
# With a memory, the backbone is a small one whose within-class variance is mostly noise.
_MEMORY_PENALTY, _MEMORY_MAX_PENALTY_SHOTS = 4 * _BASE_PENALTY, 64

_UNIFORM_ATTENTION = 0.2  # This fraction is spread evenly, so that no block is ever ignored.
_VARIANCE_EPSILON = 1e-3  # Relative to the features' mean square.
_VARIANCE_SHRINKAGE = 0.3  # The multiple of a block's mean variance that each channel gets added.
_MAX_WITHIN_RATIO = 2.0

# The hypernetwork's outputs are a tanh scaled by these bounds, so that a task unlike any in
# training still gets a usable metric.
_MAX_BLOCK_LOGIT = 2
_VARIANCE_EXPONENT_DIVISOR = 3
_MAX_WITHIN_DECAY = 3.0
_MAX_LOG_SCALE = _MAX_BIAS_INTERPOLATION = 1.5

_TYPICAL_TOP_LOGIT = 4
_TOP_LOGIT_EPSILON, _LOGIT_VARIANCE_EPSILON = 0.1, 0.05


class MetricParameters(NamedTuple):
    """What the hypernetwork generates for each task, all float32."""

    block_weights: tf.Tensor  # [task, block]: each block's fraction of the attention.
    variance_exponents: tf.Tensor  # [task, block]: how attention grows with a channel's variance.
    within_decays: tf.Tensor  # [task, block]: how it falls with the within-class fraction of that.
    penalty: tf.Tensor  # [task, 1], from -1 to 1.
    log_scale: tf.Tensor  # [task, 1]: of the logits.
    bias_interpolation: tf.Tensor  # [task, 1]: 0 keeps the ridge biases, 1 gives a nearest mean's.
    temperature_exponents: tf.Tensor  # [task, 2]: see `apply_query_temperature`.


class RidgeHead(Head):
    """Solves a ridge regression for each task, under generated channel attention.

    Args:
        block_sizes: The lengths of the consecutive blocks of a feature vector.
        hidden_size: The width of the hypernetwork.
        memory: If given, all features are first mixed with what it recalls. Such a model is
            calibrated on validation classes of its own domain, and has no per-query temperature.
        **kwargs: Arguments of `Head`.
    """

    def __init__(
        self,
        block_sizes: Sequence[int],
        hidden_size: int,
        memory: BaseClassMemory | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.block_sizes = tuple(block_sizes)
        self.hypernetwork = MetricHypernetwork(hidden_size)
        self.memory = memory
        if memory is not None:  # The recall weight's intercept, and its slope in 1 / shots.
            self.recall_coefficients = self.add_weight((2,), "zeros", name="share_terms")

    @classmethod
    def create_embedding(cls, config: Any, backbone: keras.Model | None) -> Embedding:
        return create_multi_block_embedding(config, backbone)

    @classmethod
    def create(cls, config: Any, embedding: Embedding) -> Head:
        memory = None
        if config.model.memory:
            memory = BaseClassMemory(
                config.model.memory, config.training.seen_classes, embedding.feature_size
            )
        return cls(
            embedding.block_sizes,
            config.model.noise_size,
            memory,
            shot_aware=config.model.shot_aware,
        )

    def adapt(
        self, support: tf.Tensor, mask: tf.Tensor, episode: Episode | None = None
    ) -> TaskState:
        """A mask value of n marks a row that is the mean of n examples."""
        state = self.compute_shot_state(mask)
        if self.memory is not None:
            state["share"] = self._compute_recall_weight(mask)
            if episode:
                state["visible_slots"] = self.memory.compute_visible_slots(episode.classes)
            task_count, way_count, shot_count, feature_size = shape_of(support)
            rows = tf.reshape(support, [task_count, way_count * shot_count, feature_size])
            rows = self.memory.augment(rows, state["share"], state.get("visible_slots"))
            support = tf.reshape(rows, [task_count, way_count, shot_count, feature_size])
        statistics = compute_support_statistics(support, mask)
        parameters = self.hypernetwork(*summarize_blocks(statistics, self.block_sizes))
        if self.memory is None:
            state["doubt"] = parameters.temperature_exponents
        return state | self._solve_dense_layer(statistics, parameters)

    def _compute_recall_weight(self, mask: tf.Tensor) -> tf.Tensor:
        example_counts = tf.reduce_sum(mask, 2)
        class_count = tf.reduce_sum(tf.minimum(example_counts, 1.0), 1, keepdims=True)
        example_count = tf.maximum(tf.reduce_sum(example_counts, 1, keepdims=True), 1.0)
        intercept, slope = self.recall_coefficients[0], self.recall_coefficients[1]
        return intercept + prevent_constant_folding(slope) * (class_count / example_count)

    def _solve_dense_layer(
        self, statistics: SupportStatistics, parameters: MetricParameters
    ) -> TaskState:
        attention = compute_attention(statistics, parameters, self.block_sizes)
        penalty = self._compute_penalty(parameters.penalty, statistics.inverse_shot_count)
        solution = solve_ridge(statistics.rows * attention, statistics.row_weights, penalty)
        logit_scale = _BASE_LOGIT_SCALE * (1 + penalty) * tf.exp(parameters.log_scale)
        kernel = solution * attention * tf.expand_dims(logit_scale, 1)  # [task, way, feature]
        mean_fraction = tf.expand_dims(parameters.bias_interpolation / 2, 1)
        origins = statistics.centre + statistics.means * mean_fraction
        return {
            "kernel": kernel,
            "bias": -tf.reduce_sum(kernel * origins, 2),
            "class_mask": statistics.class_mask,
        }

    def _compute_penalty(self, generated: tf.Tensor, inverse_shot_count: tf.Tensor) -> tf.Tensor:
        """Every class has a total weight of one, so more shots need a smaller penalty."""
        if self.memory is not None:
            shot_factor = tf.maximum(inverse_shot_count, 1 / _MEMORY_MAX_PENALTY_SHOTS)
            return _MEMORY_PENALTY * tf.exp(generated) * shot_factor
        shot_factor = tf.maximum(inverse_shot_count, 1 / _MAX_PENALTY_SHOTS) ** 2
        return _BASE_PENALTY * tf.exp(generated / 2) * shot_factor

    def score(self, state: TaskState, query: tf.Tensor) -> tf.Tensor:
        if self.memory is not None:
            query = self.memory.augment(query, state["share"], state.get("visible_slots"))
        logits = tf.matmul(query, state["kernel"], transpose_b=True)
        logits = self.calibrate_for_shots(logits + tf.expand_dims(state["bias"], 1), state)
        class_mask = tf.expand_dims(state["class_mask"], 1)
        if self.memory is None:
            logits = apply_query_temperature(logits, class_mask, state["doubt"])
        return mask_logits(logits, class_mask)


class MetricHypernetwork(ContainerLayer):
    """Eq. 4: maps the fields of a `BlockSummary` to `MetricParameters`.

    It reads statistics and never features, so what it learns applies in any domain. It is also
    equivariant to the order of the blocks, whose usefulness differs from one domain to another.

    Args:
        hidden_size: The width of its two hidden layers.
    """

    def __init__(self, hidden_size: int) -> None:
        super().__init__(name="generators")
        self.first_block_bias = add_state(self, "head_start", (), "zeros")  # Added to its logit.
        self.first = keras.layers.Dense(hidden_size, name="first")
        self.second = keras.layers.Dense(hidden_size, "tanh", name="second")
        self.block_output = keras.layers.Dense(3, kernel_initializer="zeros", name="for_block")
        self.task_output = keras.layers.Dense(5, kernel_initializer="zeros", name="for_task")

    def call(
        self, statistics: tf.Tensor, log_variance: tf.Tensor, has_repeats: tf.Tensor
    ) -> MetricParameters:
        block_count, hidden_size = statistics.shape[1], self.first.units
        hidden = self.first(tf.reshape(statistics, [-1, statistics.shape[-1]]))
        hidden = tf.reshape(tf.tanh(hidden), [-1, block_count, hidden_size])
        relative = hidden - tf.reduce_mean(hidden, 1, keepdims=True)
        codes = self.second(tf.reshape(tf.concat([hidden, relative], 2), [-1, 2 * hidden_size]))
        block_outputs = tf.reshape(tf.tanh(self.block_output(codes)), [-1, block_count, 3])
        task_code = tf.reduce_mean(tf.reshape(codes, [-1, block_count, hidden_size]), 1)
        task_outputs = tf.tanh(self.task_output(task_code))
        block_logit, variance_exponent, within_decay = tf.unstack(block_outputs, axis=2)
        penalty, log_scale, bias_interpolation, exponents = tf.split(task_outputs, [1, 1, 1, 2], 1)
        first_block = prevent_constant_folding(self.first_block_bias) * tf.one_hot(0, block_count)
        # At one shot, nothing indicates which block is noise.
        logits = log_variance + first_block + _MAX_BLOCK_LOGIT * block_logit * has_repeats
        uniform_weight = _UNIFORM_ATTENTION / block_count
        return MetricParameters(
            block_weights=tf.nn.softmax(logits) * (1 - _UNIFORM_ATTENTION) + uniform_weight,
            variance_exponents=variance_exponent / _VARIANCE_EXPONENT_DIVISOR,
            within_decays=_MAX_WITHIN_DECAY / 2 + _MAX_WITHIN_DECAY / 2 * within_decay,
            penalty=penalty,
            log_scale=_MAX_LOG_SCALE * log_scale,
            bias_interpolation=_MAX_BIAS_INTERPOLATION * bias_interpolation,
            temperature_exponents=exponents,
        )


def compute_attention(
    statistics: SupportStatistics, parameters: MetricParameters, block_sizes: Sequence[int]
) -> tf.Tensor:
    """Computes a factor for each channel, such that the scaled features have a variance of one.

    Args:
        statistics: Of the support set.
        parameters: From the hypernetwork.
        block_sizes: The lengths of the consecutive blocks of a feature vector.

    Returns:
        float32 [task, 1, feature].
    """
    blocks = zip(
        tf.split(parameters.block_weights, len(block_sizes), 1),
        tf.split(parameters.variance_exponents, len(block_sizes), 1),
        tf.split(parameters.within_decays, len(block_sizes), 1),
        tf.split(statistics.total_variance + _VARIANCE_EPSILON, list(block_sizes), 1),
        tf.split(statistics.within_variance, list(block_sizes), 1),
        strict=True,
    )
    squared_factors = []
    for block_weight, exponent, decay, total, within in blocks:
        shrunk_total = total + _VARIANCE_SHRINKAGE * tf.reduce_mean(total, 1, keepdims=True)
        within_ratio = tf.minimum(within / shrunk_total, _MAX_WITHIN_RATIO)
        unnormalized = tf.exp(exponent * tf.math.log(shrunk_total) - decay * within_ratio)
        block_variance = tf.reduce_sum(unnormalized * total, 1, keepdims=True)
        squared_factors.append(unnormalized * (block_weight / block_variance))
    return tf.expand_dims(tf.sqrt(tf.concat(squared_factors, 1)), 1)


def apply_query_temperature(
    logits: tf.Tensor, class_mask: tf.Tensor, exponents: tf.Tensor
) -> tf.Tensor:
    """Scales each query's logits by powers of the top logit and of the others' variance.

    A logit that is far above the others is reliable even if all of them are small.

    Args:
        logits: float32 [task, query, way].
        class_mask: float32 [task, 1, way].
        exponents: float32 [task, 2]: of the top logit, and of the inverse variance.

    Returns:
        The centred and scaled logits, float32 [task, query, way].
    """
    centred = (logits - tf.expand_dims(compute_masked_mean(logits, class_mask, 2), 2)) * class_mask
    top = tf.reduce_max(centred, 2)
    other_count = tf.maximum(tf.reduce_sum(class_mask, 2) - 1, 1.0)
    variance = tf.nn.relu(tf.reduce_sum(centred * centred, 2) - top * top) / other_count
    top_exponent, variance_exponent = tf.split(exponents, 2, 1)
    log_top = tf.math.log(top / _TYPICAL_TOP_LOGIT + _TOP_LOGIT_EPSILON)
    log_variance = tf.math.log(variance + _LOGIT_VARIANCE_EPSILON)
    log_scale = top_exponent * log_top - variance_exponent * log_variance
    return centred * tf.expand_dims(tf.exp(log_scale), 2)


def solve_ridge(rows: tf.Tensor, row_weights: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """Minimizes sum(weight * |W row - one_hot|^2) + penalty * |W|^2, in the dual form.

    Args:
        rows: float32 [task, row, feature].
        row_weights: float32 [task, way, row]: each row's weight in its class, and 0 in the others.
        penalty: float32 [task, 1].

    Returns:
        W, float32 [task, way, feature].
    """
    targets = tf.sqrt(row_weights)  # Masks get no gradient, so the slope at zero is harmless.
    weighted_rows = rows * tf.expand_dims(tf.reduce_sum(targets, 1), 2)
    gram = tf.matmul(weighted_rows, weighted_rows, transpose_b=True)
    return solve_conjugate_gradient(gram, tf.expand_dims(penalty, 1), targets) @ weighted_rows
