"""The classifier heads of 0.1.0 to 0.3.0 that match no current design. Only stored runs use them.

They reuse live layers and functions through their public interfaces only.
"""

from typing import Any, cast

import keras
import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.ops import compute_masked_mean, l2_normalize, shape_of
from tfsgen.layers.signature import Tensors
from tfsgen.models.classifier.config import ClassifierConfig
from tfsgen.models.classifier.embedding import (
    Embedding,
    create_map_embedding,
    create_pooled_embedding,
)
from tfsgen.models.classifier.head import (
    CosineScale,
    Head,
    TaskState,
    compute_class_mask,
    compute_prototypes,
)
from tfsgen.models.classifier.memory import BaseClassMemory, MemoryReadout
from tfsgen.models.dam import memory, paper
from tfsgen.models.dam.gaussian import Gaussian
from tfsgen.models.dam.model import DAM
from tfsgen.models.protonet.heads import EuclideanHead
from tfsgen.models.protonet.model import ProtoNet
from tfsgen.serialization.migrations.configs import read_config

_KERAS_PACKAGE = "tfsgen.migrations"


@keras.saving.register_keras_serializable(_KERAS_PACKAGE)
class RetiredProtoNet(ProtoNet):
    """A `ProtoNet` that Keras can restore although its design is not among the presets."""

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return cls(cast(ClassifierConfig, read_config(config)))


@keras.saving.register_keras_serializable(_KERAS_PACKAGE)
class RetiredDAM(DAM):
    """A `DAM` that Keras can restore although its design is not among the presets."""

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return cls(cast(ClassifierConfig, read_config(config)))


class RetiredProtoNetHead(EuclideanHead):
    """Euclidean distances between feature maps, with pretraining or shot-count calibration."""

    @classmethod
    def create_embedding(cls, config: Any, backbone: keras.Model | None) -> Embedding:
        return create_map_embedding(config)

    @classmethod
    def create(cls, config: Any, embedding: Embedding) -> Head:
        return cls(shot_aware=config.model.shot_aware)


class _LayerHypernetwork(paper.WeightHypernetwork):
    """The paper's hypernetwork, optionally on the mean class code and with a recall weight."""

    def __init__(self, config: Any, map_shape: paper.MapShape) -> None:
        super().__init__(
            map_shape,
            config.model.metric_filters,
            pairwise=config.model.metric == "attentive",
            attention=config.model.attention,
        )
        self.concatenates_codes = config.model.task_code == "concat"
        self.recall_weight = keras.layers.Dense(1, name="share") if config.model.memory else None

    def call(self, codes: tf.Tensor, class_mask: tf.Tensor) -> Tensors:
        mean_code = compute_masked_mean(codes, tf.expand_dims(class_mask, -1), 1)
        if self.concatenates_codes:
            weights = super().call(codes, class_mask)
        else:
            weights = self.generate_layers(mean_code) | self.generate_attention(codes, class_mask)
        if self.recall_weight is not None:
            weights["share"] = self.recall_weight(mean_code)
        return weights


class _AttentionOnlyHypernetwork(ContainerLayer):
    """Maps class codes [task, way, code] to `attention` [task, way, 2, feature]."""

    def __init__(self, feature_size: int) -> None:
        super().__init__(name="generators")
        self.feature_size = feature_size
        self.attention = keras.layers.Dense(
            2 * feature_size, kernel_initializer="zeros", name="attention"
        )

    def call(self, codes: tf.Tensor, class_mask: tf.Tensor) -> Tensors:
        task_count, way_count, code_size = shape_of(codes)
        attention = tf.sigmoid(self.attention(tf.reshape(codes, [-1, code_size])))
        return {"attention": tf.reshape(attention, [task_count, way_count, 2, self.feature_size])}


class RetiredDAMHead(Head):
    """Any combination of the paper's generated layers, a cosine metric and the memory.

    Args:
        config: A `RetiredDAMConfig`.
        embedding: Gives the shape of the features.
    """

    def __init__(self, config: Any, embedding: Embedding) -> None:
        super().__init__(shot_aware=config.model.shot_aware)
        self.map_shape, self.metric = embedding.feature_shape, config.model.metric
        self.compares_prototypes = config.model.compare == "prototypes"
        self.has_cosine_residual = config.model.cosine_residual
        self.encoder = _create_encoder(config, embedding)
        self.hypernetwork = _create_hypernetwork(config, embedding)
        if config.model.metric == "cosine" or config.model.cosine_residual:
            self.cosine_scale = CosineScale()
        if config.model.cosine_residual:
            self.gate = self.add_weight((), "zeros", name="gate")
        if config.model.memory:
            self.memory = BaseClassMemory(
                config.model.memory, config.training.seen_classes, embedding.feature_size
            )

    @classmethod
    def create_embedding(cls, config: Any, backbone: keras.Model | None) -> Embedding:
        if config.model.embedding == "map":
            return create_map_embedding(config)
        return create_pooled_embedding(config, backbone)

    @classmethod
    def create(cls, config: Any, embedding: Embedding) -> Head:
        return cls(config, embedding)

    def _select_references(
        self, support: tf.Tensor, mask: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns what a query is compared with, [task, way, reference, feature], and its mask."""
        if not self.compares_prototypes:
            return support, mask
        prototypes, class_mask = compute_prototypes(support, mask), compute_class_mask(mask)
        return tf.expand_dims(prototypes, 2), tf.expand_dims(class_mask, 2)

    def _encode(
        self, support: tf.Tensor, mask: tf.Tensor, state: TaskState, training: bool
    ) -> tuple[Gaussian, MemoryReadout | None]:
        if self.memory is None:
            return self.encoder(*self._select_references(support, mask), training=training), None
        readout = self.memory(compute_prototypes(support, mask), state.get("visible_slots"))
        return self.encoder(readout, mask), readout

    def sample_weights(self, support: tf.Tensor, mask: tf.Tensor, noise: tf.Tensor) -> Tensors:
        codes = self._encode(support, mask, {}, training=False)[0].sample(noise)
        return {**self.hypernetwork(codes, tf.ones(codes.shape[:2])), "codes": codes}

    def adapt(
        self, support: tf.Tensor, mask: tf.Tensor, episode: Episode | None = None
    ) -> TaskState:
        state, training = self.compute_shot_state(mask), episode is not None
        if episode and self.memory is not None:
            state["visible_slots"] = self.memory.compute_visible_slots(episode.classes)
        gaussian, readout = self._encode(support, mask, state, training)
        references, state["reference_mask"] = self._select_references(support, mask)
        codes = gaussian.sample(episode.noise if episode else None)
        weights = self.hypernetwork(codes, tf.reduce_max(state["reference_mask"], 2))
        if self.memory is not None and readout is not None:
            references = tf.expand_dims(self.memory.mix(readout, weights["share"], training), 2)
        if self.metric == "cosine" or self.has_cosine_residual:
            attended = paper.apply_attention(references, weights, paper.SUPPORT)
            state["direction"] = l2_normalize(attended)
        if self.metric == "cosine":
            state["gain"] = weights.pop("attention")[:, :, paper.QUERY] + 1
        else:
            state["response"] = paper.compute_response(
                references, weights, paper.SUPPORT, self.map_shape
            )
        return {**state, **weights}

    def score(self, state: TaskState, query: tf.Tensor) -> tf.Tensor:
        if self.memory is not None:
            query = self.memory.augment(query, state["share"], state.get("visible_slots"))
        if self.metric == "cosine":
            direction = tf.squeeze(state["direction"], 2)
            cosines = memory.compute_attended_cosines(query, direction, state["gain"])
            scores = tf.expand_dims(self.cosine_scale(cosines), 2)
        else:
            scores = self._score_with_layers(state, tf.expand_dims(query, 1))
        if self.shot_calibration is not None:
            inverse_shot_counts = tf.expand_dims(tf.expand_dims(state["scarcity"], -1), -1)
            scores = self.shot_calibration(scores, inverse_shot_counts)
        return paper.compute_class_logits(scores, state["reference_mask"])

    def _score_with_layers(self, state: TaskState, query: tf.Tensor) -> tf.Tensor:
        response = paper.compute_response(query, state, paper.QUERY, self.map_shape)
        scores = paper.score_pairs(state, response, self.metric == "attentive")
        if not self.has_cosine_residual:
            return scores
        attended = l2_normalize(paper.apply_attention(query, state, paper.QUERY))
        cosines = tf.matmul(state["direction"], attended, transpose_b=True)
        return self.cosine_scale(cosines) + self.gate * scores


def _create_encoder(config: Any, embedding: Embedding) -> keras.Layer:
    if config.model.memory:
        return memory.RelationEncoder(config.model.noise_size)
    return paper.DiscrepancyEncoder(
        embedding.feature_shape,
        config.model.noise_size,
        cross_class_pairs=config.model.cross_class_pairs,
        data_variance=config.model.data_variance,
        multimodal=config.model.multimodal,
    )


def _create_hypernetwork(config: Any, embedding: Embedding) -> keras.Layer:
    if config.model.metric != "cosine":
        return _LayerHypernetwork(config, embedding.feature_shape)
    if config.model.memory:
        return memory.AttentionHypernetwork(embedding.feature_size)
    return _AttentionOnlyHypernetwork(embedding.feature_size)
