"""Heads that compare a query with each class's prototype under a fixed metric."""

from typing import Any

import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers.ops import l2_normalize, mask_logits
from tfsgen.models.classifier.embedding import Embedding
from tfsgen.models.classifier.head import (
    CosineScale,
    Head,
    TaskState,
    compute_class_mask,
    compute_prototypes,
)


class EuclideanHead(Head):
    """The paper's head: a logit is the negative squared Euclidean distance to a prototype."""

    def adapt(
        self, support: tf.Tensor, mask: tf.Tensor, episode: Episode | None = None
    ) -> TaskState:
        return _create_prototype_state(support, mask) | self.compute_shot_state(mask)

    def score(self, state: TaskState, query: tf.Tensor) -> tf.Tensor:
        prototypes = state["prototypes"]
        squared_norms = tf.expand_dims(tf.reduce_sum(prototypes * prototypes, -1), 1)
        # -|q - p|^2 without the |q|^2 term, which is the same for every class.
        logits = 2 * tf.matmul(query, prototypes, transpose_b=True) - squared_norms
        logits = self.calibrate_for_shots(logits, state)
        return mask_logits(logits, tf.expand_dims(state["class_mask"], 1))


class CosineHead(Head):
    """A logit is the scaled cosine similarity to a prototype.

    Args:
        **kwargs: Arguments of `Head`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cosine_scale = CosineScale()

    @classmethod
    def create(cls, config: Any, embedding: Embedding) -> Head:
        return cls(shot_aware=config.model.shot_aware)

    def adapt(
        self, support: tf.Tensor, mask: tf.Tensor, episode: Episode | None = None
    ) -> TaskState:
        return _create_prototype_state(support, mask) | self.compute_shot_state(mask)

    def score(self, state: TaskState, query: tf.Tensor) -> tf.Tensor:
        prototypes = l2_normalize(state["prototypes"])
        cosines = tf.matmul(l2_normalize(query), prototypes, transpose_b=True)
        logits = self.calibrate_for_shots(self.cosine_scale(cosines), state)
        return mask_logits(logits, tf.expand_dims(state["class_mask"], 1))


def _create_prototype_state(support: tf.Tensor, mask: tf.Tensor) -> TaskState:
    return {"prototypes": compute_prototypes(support, mask), "class_mask": compute_class_mask(mask)}
