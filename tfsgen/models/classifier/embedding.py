"""The embedding f_phi: a backbone, and the pooling that turns its output into features."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfsgen.backbones import create_backbone, describe_keras_model
from tfsgen.backbones.base import Backbone
from tfsgen.backbones.keras_model import KerasBackbone
from tfsgen.backbones.pooling import compress_activations
from tfsgen.layers.ops import l2_normalize
from tfsgen.layers.stateful import add_state
from tfsgen.models.classifier.config import ClassifierConfig, TwoPhaseConfig
from tfsgen.utils.errors import InputError

_CENTRE_MOMENTUM = 0.95


class Embedding(keras.layers.Layer):
    """Maps images [image, height, width, channels] in [-1, 1] to float32 [image, *feature_shape].

    This base class returns the backbone's last feature map, as the papers do.

    Args:
        backbone: The network.
        feature_shape: The height, width and channels of the output.
        block_sizes: The lengths of the separately normalized blocks of the flattened output. By
            default it is one block.
    """

    def __init__(
        self,
        backbone: Backbone,
        feature_shape: tuple[int, int, int],
        block_sizes: Sequence[int] = (),
    ) -> None:
        super().__init__(autocast=False, name="embedding")
        self.backbone, self.feature_shape = backbone, feature_shape
        self.feature_size = math.prod(feature_shape)
        self.block_sizes = tuple(block_sizes) or (self.feature_size,)

    def build(self, images_shape: Any) -> None:
        """Does nothing: the first call builds the backbone."""

    def compute_output_shape(self, images_shape: Any) -> tuple[Any, ...]:
        return None, *self.feature_shape

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        return tf.cast(self.backbone(images, training=training), tf.float32)

    def pool(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Returns the backbone's output averaged over positions, float32 [image, channels]."""
        features = tf.cast(self.backbone(images, training=training), tf.float32)
        return features if features.shape.rank == 2 else tf.reduce_mean(features, [1, 2])

    @property
    def needs_training(self) -> bool:
        """Whether the embedding is known to have never run a training step that it depends on."""
        return False


class PooledEmbedding(Embedding):
    """The mean of the last feature map, scaled to a mean square of one.

    Args:
        backbone: The network. If its features are sparse, their square root is taken, so that a few
            large channels do not dominate a cosine.
        centred: Subtract the base classes' mean, which training tracks as a moving average.
        mirror: Average with the features of the horizontally flipped image.
    """

    def __init__(self, backbone: Backbone, *, centred: bool, mirror: bool) -> None:
        super().__init__(backbone, (1, 1, backbone.feature_width))
        self.mirror = mirror
        self.centre = add_state(self, "centre", (self.feature_size,), "zeros") if centred else None

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        if self.mirror:
            both = tf.concat([images, tf.reverse(images, [2])], 0)
            directions = self._compute_directions(both, training)
            directions = tf.reshape(directions, [2, -1, self.feature_size])
            directions = l2_normalize(tf.reduce_sum(directions, 0))
        else:
            directions = self._compute_directions(images, training)
        return tf.reshape(directions * self.feature_size**0.5, [-1, *self.feature_shape])

    def pool(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        features = super().pool(images, training)
        if training and self.centre is not None:
            batch_mean = tf.reduce_mean(self._compress(features), 0)
            self.centre.assign(self.centre + (1 - _CENTRE_MOMENTUM) * (batch_mean - self.centre))
        return features

    @property
    def needs_training(self) -> bool:
        return self.centre is not None and not self.centre.numpy().any()

    def _compute_directions(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        features = self._compress(self.pool(images, training))
        return l2_normalize(features if self.centre is None else features - self.centre)

    def _compress(self, features: tf.Tensor) -> tf.Tensor:
        return compress_activations(features) if self.backbone.has_sparse_features else features


class MultiBlockEmbedding(Embedding):
    """Blocks of equal norm from several layers and regions. The first is the final layer's.

    Args:
        backbone: A pretrained network that has `feature_blocks`.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone, (1, 1, sum(backbone.block_sizes)), backbone.block_sizes)

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        blocks = [l2_normalize(block) for block in self.backbone(images, output="blocks")]
        block_norm = (self.feature_size / len(blocks)) ** 0.5
        return tf.reshape(tf.concat(blocks, 1) * block_norm, [-1, *self.feature_shape])


def create_map_embedding(config: ClassifierConfig) -> Embedding:
    """Creates the convolutional backbone of `config`, with its last feature map as the features.

    Args:
        config: Describes the backbone.

    Returns:
        The embedding, not yet built.
    """
    backbone: Any = create_backbone(config.to_dict())
    map_size = backbone.compute_map_size(config.preprocessing.image_size)
    return Embedding(backbone, (map_size, map_size, backbone.feature_width))


def create_pooled_embedding(config: TwoPhaseConfig, model: keras.Model | None) -> Embedding:
    """Creates the backbone of `config`, with pooled and normalized features.

    Args:
        config: Describes the backbone.
        model: The user's Keras model that `config` describes, or None to create the backbone.

    Returns:
        The embedding, not yet built.
    """
    return _pool_backbone(config, _create_backbone(config, model))


def create_multi_block_embedding(config: TwoPhaseConfig, model: keras.Model | None) -> Embedding:
    """Creates an embedding with several blocks for a pretrained network, and else a pooled one.

    Args:
        config: Describes the backbone.
        model: As for `create_pooled_embedding`.

    Returns:
        The embedding, not yet built.
    """
    backbone = _create_backbone(config, model)
    if backbone.feature_blocks:
        return MultiBlockEmbedding(backbone)
    return _pool_backbone(config, backbone)


def create_default_embedding(config: ClassifierConfig, model: keras.Model | None) -> Embedding:
    """Creates a pooled embedding for a `TwoPhaseConfig`, and otherwise a map embedding.

    Args:
        config: Describes the backbone.
        model: As for `create_pooled_embedding`.

    Returns:
        The embedding, not yet built.
    """
    if isinstance(config, TwoPhaseConfig):
        return create_pooled_embedding(config, model)
    return create_map_embedding(config)


def _create_backbone(config: TwoPhaseConfig, model: keras.Model | None) -> Backbone:
    if model is None:
        return create_backbone(config.to_dict())
    return KerasBackbone(model, frozen=bool(config.model.backbone_digest))


def _pool_backbone(config: TwoPhaseConfig, backbone: Backbone) -> PooledEmbedding:
    # A frozen backbone's features are cached, so they must not depend on a trained centre.
    centred = not config.model.backbone_digest
    return PooledEmbedding(backbone, centred=centred, mirror=config.model.mirror)


def configure_backbone(config: ClassifierConfig, model: keras.Model) -> ClassifierConfig:
    """Updates a config to describe a user's Keras model as its backbone.

    Args:
        config: Its image size and channels must be those of the model's input.
        model: A Functional or Sequential model.

    Returns:
        The new config. With a frozen model, it has no pretraining phase.
    """
    if not isinstance(config, TwoPhaseConfig):
        raise InputError(
            f"backbone needs a preset with pooled features, such as 'default' or 'quick', got a "
            f"config of the preset {config.preset!r}."
        )
    if not isinstance(model, keras.Model):
        raise InputError(
            f"backbone must be a Keras model, got {model!r}. Give the name of a pretrained "
            "backbone to tfsgen.load or tfsgen.train."
        )
    is_declared_frozen = config.model.network == "keras" and config.model.backbone_digest
    fields = describe_keras_model(
        model, config.preprocessing.image_size, frozen=True if is_declared_frozen else None
    )
    size, channels = fields.get("image_size", config.preprocessing.image_size), fields["channels"]
    if (size, size, channels) != config.image.shape:
        raise InputError(
            f"backbone takes images of shape {(size, size, channels)}, but config has "
            f"{config.image.shape}. Give image_size={size} and channels={channels} to "
            "tfsgen.configure."
        )
    if fields["backbone_digest"]:
        fields |= {
            "pretrain_fraction": 0,
            "steps": config.training.steps - config.spec.pretrain_steps,
        }
    return config.replace(**fields)
