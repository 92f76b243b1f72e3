"""The base class of classifier heads, and the layers that several heads use."""

import math
from typing import Any

import keras
import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers.ops import compute_masked_mean, prevent_constant_folding
from tfsgen.layers.signature import Tensors
from tfsgen.models.classifier.embedding import Embedding, create_default_embedding
from tfsgen.models.classifier.memory import BaseClassMemory

# Everything that scoring needs from a support set, by name. The first axis is the task axis.
type TaskState = Tensors

MAX_COUNTED_SHOTS = 64.0  # More shots count as this many. A power of two keeps 1 / shots exact.
_INITIAL_COSINE_SCALE = 10.0


class Head(keras.layers.Layer):
    """Base class for the part of a classifier that works on features, in float32.

    A subclass implements `adapt` and `score`. It overrides `create` if its constructor has
    arguments, and `create_embedding` if it needs other features than the default ones.

    Args:
        shot_aware: Whether to create `shot_calibration`.
        **kwargs: Arguments of `keras.layers.Layer`.

    Attributes:
        memory: The optional memory of the training classes. If a subclass sets it, the classifier
            fills it during training.
        shot_calibration: The optional layer behind `calibrate_for_shots`.
    """

    memory: BaseClassMemory | None = None
    shot_calibration: ShotCountCalibration | None = None

    def __init__(self, *, shot_aware: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"name": "head", "dtype": "float32", "autocast": False} | kwargs)
        if shot_aware:
            self.shot_calibration = ShotCountCalibration(name="shot_terms")

    @classmethod
    def create_embedding(cls, config: Any, backbone: keras.Model | None) -> Embedding:
        """Creates the embedding whose features this head reads.

        Args:
            config: The classifier's config.
            backbone: A user's Keras model, or None for the network that `config` describes.

        Returns:
            Pooled features for a `TwoPhaseConfig`, and otherwise the last feature map.
        """
        return create_default_embedding(config, backbone)

    @classmethod
    def create(cls, config: Any, embedding: Embedding) -> Head:
        """Creates the head that a config describes.

        Args:
            config: The classifier's config.
            embedding: Gives the `feature_size` and the `feature_shape` of the head's input.

        Returns:
            The head, not yet built.
        """
        return cls()

    def adapt(
        self, support: tf.Tensor, mask: tf.Tensor, episode: Episode | None = None
    ) -> TaskState:
        """Builds a classifier for each task from its support features.

        Args:
            support: float32 [task, way, shot, feature].
            mask: float32 [task, way, shot]: 1 for an example, and 0 for padding, which must not
                affect the result.
            episode: In a training step, the batch, with its `noise` and `classes`. Otherwise None.

        Returns:
            Named tensors for `score`, each with a leading task axis.
        """
        raise NotImplementedError

    def score(self, state: TaskState, query: tf.Tensor) -> tf.Tensor:
        """Scores each query independently of the other queries.

        Args:
            state: The result of `adapt`.
            query: float32 [task, query, feature].

        Returns:
            Logits, float32 [task, query, way]. A class that is all padding gets `MASKED_LOGIT`.
        """
        raise NotImplementedError

    def sample_weights(self, support: tf.Tensor, mask: tf.Tensor, noise: tf.Tensor) -> Tensors:
        """Samples the generated weights of one task, for a head that draws them from a Gaussian.

        Args:
            support: float32 [1, way, shot, feature].
            mask: float32 [1, way, shot].
            noise: Standard normal values, float32 [draw, way, code].

        Returns:
            The generated weights and the class `codes` by name, each with a leading draw axis.
        """
        raise NotImplementedError

    def compute_shot_state(self, mask: tf.Tensor) -> TaskState:
        """Computes the part of the task state that `calibrate_for_shots` reads.

        Args:
            mask: float32 [task, way, shot].

        Returns:
            Each class's 1 / shots as `scarcity` [task, way], or nothing unless `shot_aware`.
        """
        if self.shot_calibration is None:
            return {}
        return {"scarcity": compute_inverse_shot_counts(mask)}

    def calibrate_for_shots(self, logits: tf.Tensor, state: TaskState) -> tf.Tensor:
        """Makes the logits of classes with different numbers of shots comparable.

        Args:
            logits: float32 [task, query, way].
            state: A task state that includes the result of `compute_shot_state`.

        Returns:
            Logits of the same shape. They are unchanged unless `shot_aware`.
        """
        if self.shot_calibration is None:
            return logits
        return self.shot_calibration(logits, tf.expand_dims(state["scarcity"], 1))

    def build(self, support_shape: Any, query_shape: Any) -> None:
        """Does nothing: the first call builds the sublayers."""

    def call(self, support: tf.Tensor, support_mask: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        return self.score(self.adapt(support, support_mask), query)

    def compute_output_shape(self, support_shape: Any, query_shape: Any) -> tuple[Any, ...]:
        return None, None, support_shape[1]


class CosineScale(keras.layers.Layer):
    """Multiplies cosine similarities by a learned positive factor, which makes them logits."""

    def __init__(self) -> None:
        super().__init__(dtype="float32", name="cosine_scale")
        initializer = keras.initializers.Constant(math.log(_INITIAL_COSINE_SCALE))
        self.log_scale = self.add_weight((), initializer, name="log_scale")

    def call(self, cosines: tf.Tensor) -> tf.Tensor:
        return cosines * tf.exp(self.log_scale)


class ShotCountCalibration(keras.layers.Layer):
    """Applies a scale and a bias that depend on a class's 1 / shots.

    The mean of many shots is more similar to the queries of its class than a single shot is.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.log_scale = self.add_weight((), "zeros", name="log_scale")
        self.bias = self.add_weight((), "zeros", name="bias")

    def call(self, scores: tf.Tensor, inverse_shot_counts: tf.Tensor) -> tf.Tensor:
        """`inverse_shot_counts` must broadcast against `scores`."""
        scale = tf.exp(inverse_shot_counts * prevent_constant_folding(self.log_scale))
        return scores * scale + inverse_shot_counts * prevent_constant_folding(self.bias)


def compute_class_mask(mask: tf.Tensor) -> tf.Tensor:
    """Marks the classes that have at least one example.

    Args:
        mask: float32 [task, way, shot].

    Returns:
        float32 [task, way]: 1 for a class with an example, and 0 for padding.
    """
    return tf.minimum(tf.reduce_sum(mask, 2), 1.0)


def compute_prototypes(support: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Averages each class's examples.

    Args:
        support: float32 [task, way, shot, feature].
        mask: float32 [task, way, shot].

    Returns:
        float32 [task, way, feature], which is zero for a class that is all padding.
    """
    return compute_masked_mean(support, tf.expand_dims(mask, -1), 2)


def compute_inverse_shot_counts(mask: tf.Tensor) -> tf.Tensor:
    """Computes 1 / shots for each class.

    Args:
        mask: float32 [task, way, shot]. A value of n counts as n examples.

    Returns:
        float32 [task, way], which is zero for a class that is all padding.
    """
    shot_counts = tf.reduce_sum(mask, 2)
    return tf.minimum(shot_counts, 1.0) / tf.clip_by_value(shot_counts, 1.0, MAX_COUNTED_SHOTS)
