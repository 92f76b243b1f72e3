"""The `memory` preset: the cosine between a prototype and a query, under generated attention.

Both are first mixed with what the base-class memory recalls for them, by a generated weight.
Equation numbers are those of the paper, whose convolution and dense layer this head omits.
"""

from typing import Any

import keras
import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.ops import compute_masked_mean, l2_normalize, mask_logits, shape_of
from tfsgen.layers.signature import Tensors
from tfsgen.models.classifier.embedding import Embedding
from tfsgen.models.classifier.head import (
    CosineScale,
    Head,
    TaskState,
    compute_class_mask,
    compute_inverse_shot_counts,
    compute_prototypes,
)
from tfsgen.models.classifier.memory import BaseClassMemory, MemoryReadout
from tfsgen.models.dam.gaussian import Gaussian, fit_gaussian

_RELATION_GAIN = 3.0  # Cosines between classes have a standard deviation of about 1 / 3.
_SQUARED_NORM_EPSILON = 1e-6


class MemoryHead(Head):
    """Generates channel attention for each class, and a recall weight for each task.

    Args:
        feature_size: The length of a feature vector.
        code_size: The length of a class code.
        memory: The base-class memory.
        **kwargs: Arguments of `Head`.
    """

    memory: BaseClassMemory

    def __init__(
        self, feature_size: int, code_size: int, memory: BaseClassMemory, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.encoder = RelationEncoder(code_size)
        self.hypernetwork = AttentionHypernetwork(feature_size)
        self.cosine_scale = CosineScale()
        self.memory = memory

    @classmethod
    def create(cls, config: Any, embedding: Embedding) -> Head:
        memory = BaseClassMemory(
            config.model.memory, config.training.seen_classes, embedding.feature_size
        )
        return cls(
            embedding.feature_size,
            config.model.noise_size,
            memory,
            shot_aware=config.model.shot_aware,
        )

    def adapt(
        self, support: tf.Tensor, mask: tf.Tensor, episode: Episode | None = None
    ) -> TaskState:
        state = self.compute_shot_state(mask)
        if episode:
            state["visible_slots"] = self.memory.compute_visible_slots(episode.classes)
        readout = self.memory(compute_prototypes(support, mask), state.get("visible_slots"))
        codes = self.encoder(readout, mask).sample(episode.noise if episode else None)
        class_mask = compute_class_mask(mask)
        weights = self.hypernetwork(codes, class_mask)
        support_gain, query_gain = (
            weights["attention"][:, :, role] + 1 for role in (0, 1)
        )  # Eq. 6
        prototypes = self.memory.mix(readout, weights["share"], training=episode is not None)
        return state | {
            "reference_mask": tf.expand_dims(class_mask, 2),
            "direction": tf.expand_dims(l2_normalize(prototypes * support_gain), 2),
            "gain": query_gain,
            "share": weights["share"],
        }

    def score(self, state: TaskState, query: tf.Tensor) -> tf.Tensor:
        query = self.memory.augment(query, state["share"], state.get("visible_slots"))
        cosines = compute_attended_cosines(query, tf.squeeze(state["direction"], 2), state["gain"])
        logits = self.cosine_scale(tf.transpose(cosines, [0, 2, 1]))
        logits = self.calibrate_for_shots(logits, state)
        return mask_logits(logits, tf.transpose(state["reference_mask"], [0, 2, 1]))

    def sample_weights(self, support: tf.Tensor, mask: tf.Tensor, noise: tf.Tensor) -> Tensors:
        codes = self.encoder(self.memory(compute_prototypes(support, mask)), mask).sample(noise)
        return {**self.hypernetwork(codes, tf.ones(codes.shape[:2])), "codes": codes}


class RelationEncoder(ContainerLayer):
    """Eq. 1-2 on the cosines within each pair of classes: maps a `MemoryReadout` to a `Gaussian`.

    From the features themselves it would learn to recognize the base classes, which does not
    generalize to new ones.

    Args:
        code_size: The length of a class code, and the width of the dense layers.
    """

    def __init__(self, code_size: int) -> None:
        super().__init__(name="encoder")
        self.dense_layers = [
            keras.layers.Dense(code_size, "relu", name=f"dense{index}") for index in range(2)
        ]

    def call(self, readout: MemoryReadout, shot_mask: tf.Tensor) -> Gaussian:
        class_mask = compute_class_mask(shot_mask)
        task_count, way_count = shape_of(class_mask)
        relations = _compute_relations(readout, compute_inverse_shot_counts(shot_mask), class_mask)
        x = tf.reshape(relations * _RELATION_GAIN, [-1, relations.shape[-1]])
        for layer in self.dense_layers:
            x = layer(x)
        indices = tf.range(way_count)
        is_other_class = tf.cast(tf.expand_dims(indices, 1) != indices, tf.float32)
        mask = is_other_class * tf.expand_dims(class_mask, 1) * tf.expand_dims(class_mask, 2)
        return fit_gaussian(tf.reshape(x, [task_count, way_count, way_count, x.shape[-1]]), mask)


def _compute_relations(
    readout: MemoryReadout, inverse_shot_counts: tf.Tensor, class_mask: tf.Tensor
) -> tf.Tensor:
    """Returns [task, way, way, 6]: each pair's four products, and two values of its first class."""
    products = [tf.matmul(own, other, transpose_b=True) for own in readout for other in readout]
    agreement = tf.reduce_sum(readout.normalized * readout.recalled, -1)
    own_values = [
        tf.expand_dims(value, 2) * tf.expand_dims(class_mask, 1)
        for value in (agreement, inverse_shot_counts)
    ]
    return tf.stack(products + own_values, -1)


class AttentionHypernetwork(ContainerLayer):
    """Eq. 4: maps class codes [task, way, code] to attention and a recall weight.

    Its outputs are `attention` [task, way, 2, feature], and `share` [task, 1].

    Args:
        feature_size: The length of a feature vector.
    """

    def __init__(self, feature_size: int) -> None:
        super().__init__(name="generators")
        self.feature_size = feature_size
        # Uniform attention leaves a cosine unchanged, so training starts from cosine prototypes.
        self.attention = keras.layers.Dense(
            2 * feature_size, kernel_initializer="zeros", name="attention"
        )
        self.recall_weight = keras.layers.Dense(1, kernel_initializer="zeros", name="share")

    def call(self, codes: tf.Tensor, class_mask: tf.Tensor) -> Tensors:
        task_count, way_count, code_size = shape_of(codes)
        attention = tf.sigmoid(self.attention(tf.reshape(codes, [-1, code_size])))
        return {
            "share": self.recall_weight(
                compute_masked_mean(codes, tf.expand_dims(class_mask, -1), 1)
            ),
            "attention": tf.reshape(attention, [task_count, way_count, 2, self.feature_size]),
        }


def compute_attended_cosines(query: tf.Tensor, direction: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
    """Computes the cosine between `direction` and `gain * query`, without a copy for each class.

    Args:
        query: float32 [task, query, feature].
        direction: Unit vectors, float32 [task, way, feature].
        gain: float32 [task, way, feature].

    Returns:
        float32 [task, way, query].
    """
    products = tf.matmul(direction * gain, query, transpose_b=True)
    squared_norms = tf.matmul(gain * gain, query * query, transpose_b=True)
    return products * tf.math.rsqrt(squared_norms + _SQUARED_NORM_EPSILON)
