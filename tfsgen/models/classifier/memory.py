"""A memory of the base classes, which are the classes that the backbone was trained on.

One example locates its class poorly, because much of its feature vector encodes background, pose
and colour. Adding the means of similar base classes strengthens the discriminative part. It also
makes new classes that resemble the same base classes harder to separate, so the head chooses the
mixing weight for each task. The memory can also attenuate the directions of high within-class
variance.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsgen.layers.ops import l2_normalize, mask_logits, prevent_constant_folding, shape_of
from tfsgen.layers.stateful import add_state
from tfsgen.utils.errors import InputError

_INITIAL_LOGIT_SCALE = 13.0
_VARIANCE_EPSILON = 1e-9


class MemoryReadout(NamedTuple):
    """The result of looking features up in a `BaseClassMemory`.

    Attributes:
        normalized: The centred input features at unit length, float32 [task, image, feature].
        recalled: An attention-weighted mean of the base classes, of the same shape.
    """

    normalized: tf.Tensor
    recalled: tf.Tensor


class BaseClassMemory(keras.layers.Layer):
    """Stores base-class means and attends to them. It recalls nothing until `remember` fills it.

    Args:
        slot_count: How many class means it can store. With more base classes, it keeps an evenly
            spaced subset.
        class_count: The number of base classes.
        feature_size: The length of a feature vector.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    def __init__(self, slot_count: int, class_count: int, feature_size: int, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", "name": "memory"} | kwargs)
        self.class_count = class_count
        used_slots = min(slot_count, class_count)
        stored_classes = np.arange(used_slots) * class_count // used_slots
        self.slot_classes = np.pad(stored_classes, (0, slot_count - used_slots))
        self.centre = add_state(self, "centre", (feature_size,), "zeros")
        self.means = add_state(self, "means", (slot_count, feature_size), "zeros")  # Unit rows.
        self.filled = add_state(self, "filled", (slot_count,), "zeros")
        self.nuisance = add_state(self, "nuisance", (feature_size, feature_size), "zeros")
        # These two are tuned on validation classes, and apply only at inference.
        self.recall_offset = add_state(self, "extra_share", (), "zeros")
        self.damping = add_state(self, "damping", (), "zeros")
        initializer = keras.initializers.Constant(math.log(_INITIAL_LOGIT_SCALE))
        self.log_logit_scale = self.add_weight((), initializer, name="log_sharpness")

    def remember(self, groups: Sequence[np.ndarray]) -> None:
        """Replaces the memory's contents.

        Args:
            groups: One float32 [image, feature] array for each base class, in the order of the
                class indices. The slot of a class with no images stays empty.
        """
        if len(groups) != self.class_count:
            raise InputError(
                f"groups must have one array for each of the {self.class_count} training classes, "
                f"got {len(groups)}."
            )
        is_present = np.array([len(group) > 0 for group in groups])
        present_groups = [group for group in groups if len(group)]
        class_means = np.zeros((len(groups), *self.centre.shape), np.float32)
        class_means[is_present] = [group.mean(axis=0) for group in present_groups]
        centre = class_means[is_present].mean(axis=0)
        is_used = np.arange(len(self.slot_classes)) < self.class_count
        filled = (is_used & is_present[self.slot_classes]).astype(np.float32)
        directions = l2_normalize(tf.constant(class_means[self.slot_classes] - centre))
        self.centre.assign(centre)
        self.means.assign(directions * filled[:, None])
        self.filled.assign(filled)
        self.nuisance.assign(_compute_nuisance_matrix(present_groups))

    def compute_visible_slots(self, classes: tf.Tensor) -> tf.Tensor:
        """Hides a training task's own classes, so that they behave like unseen classes.

        Args:
            classes: int [task, way], indices among the base classes.

        Returns:
            float32 [task, 1, slot]: 0 for the slots of those classes, and 1 for the others.
        """
        is_own = tf.equal(tf.cast(classes, tf.int64)[..., None], self.slot_classes)
        return 1 - tf.cast(tf.reduce_any(is_own, 1, keepdims=True), tf.float32)

    def call(self, features: tf.Tensor, visible_slots: tf.Tensor | None = None) -> MemoryReadout:
        """Looks up float32 [task, image, feature] in all slots, or in `visible_slots` only."""
        task_count, _, feature_size = shape_of(features)
        slot_count = len(self.slot_classes)
        rows = l2_normalize(tf.reshape(features, [-1, feature_size]) - self.centre)
        logits = tf.matmul(rows, self.means, transpose_b=True) * tf.exp(self.log_logit_scale)
        logits = tf.reshape(logits, [task_count, -1, slot_count])
        mask = self.filled * (1.0 if visible_slots is None else visible_slots)
        attention = tf.nn.softmax(mask_logits(logits, mask)) * mask
        recalled = tf.reshape(attention, [-1, slot_count]) @ self.means
        shape = [task_count, -1, feature_size]
        return MemoryReadout(tf.reshape(rows, shape), tf.reshape(recalled, shape))

    def mix(self, readout: MemoryReadout, recall_weight: tf.Tensor, training: bool) -> tf.Tensor:
        """Adds the recalled features to the input features.

        Args:
            readout: The result of calling this layer.
            recall_weight: float32 [task, 1], the weight of the recalled features.
            training: If true, `recall_offset` and `damping` do not apply.

        Returns:
            float32 [task, image, feature], with a mean square of one.
        """
        if not training:
            recall_weight = recall_weight + self.recall_offset
        mixed = readout.normalized + tf.expand_dims(recall_weight, 1) * readout.recalled
        feature_size = mixed.shape[-1]
        if not training:
            nuisance = tf.reshape(mixed, [-1, feature_size]) @ self.nuisance
            mixed -= prevent_constant_folding(self.damping) * tf.reshape(nuisance, shape_of(mixed))
        return l2_normalize(mixed) * feature_size**0.5

    def augment(
        self, features: tf.Tensor, recall_weight: tf.Tensor, visible_slots: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Looks features up, and mixes in the result.

        Args:
            features: float32 [task, image, feature].
            recall_weight: As for `mix`.
            visible_slots: In a training step, the result of `compute_visible_slots`.

        Returns:
            The result of `mix`.
        """
        return self.mix(self(features, visible_slots), recall_weight, visible_slots is not None)


def _compute_nuisance_matrix(groups: Sequence[np.ndarray]) -> np.ndarray:
    """Computes N such that x - x @ N whitens the within-class covariance, with shrinkage."""
    offsets = np.concatenate([group - group.mean(axis=0) for group in groups])
    variances, axes = np.linalg.eigh((offsets.T @ offsets).astype(np.float64))
    relative_variances = np.maximum(variances, 0) / (variances.mean() + _VARIANCE_EPSILON)
    gains = (1 + relative_variances) ** -0.5
    return np.asarray(axes * (1 - gains) @ axes.T, np.float32)
