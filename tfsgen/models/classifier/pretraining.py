"""The objectives and optimizers with which a backbone is pretrained on the base classes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfsgen.layers.ops import compute_masked_mean, l2_normalize, mask_logits
from tfsgen.layers.optimizers import FusedAdam, Muon, create_learning_rate_schedule
from tfsgen.layers.replicas import gather_global_batch
from tfsgen.layers.signature import Tensors
from tfsgen.models.classifier.config import TwoPhaseConfig

CONTRASTIVE_LOGIT_SCALE = 16.0  # The logit of a cosine of one.
_CONVOLUTION_KERNEL_RANK = 4


class BatchResult(NamedTuple):
    """The result of a forward pass over one batch.

    Attributes:
        logs: The float32 scalars `loss` and `accuracy`.
        get_predictions: Computes the labels [row] and probabilities [row, class] for Keras metrics.
    """

    logs: Tensors
    get_predictions: Callable[[], tuple[tf.Tensor, tf.Tensor]]


class ClassHead(keras.layers.Dense):
    """A linear classifier over all base classes, trained with cross-entropy.

    Args:
        feature_size: The length of a feature vector.
        class_count: The number of classes.
        label_smoothing: The probability that is spread evenly over all classes in the targets.
    """

    def __init__(self, feature_size: int, class_count: int, label_smoothing: float) -> None:
        super().__init__(class_count, dtype="float32", name="class_head")
        self.label_smoothing = label_smoothing
        self.build((None, feature_size))

    def compute_loss(self, features: tf.Tensor, labels: tf.Tensor) -> BatchResult:
        """Classifies float32 `features` [image, feature] against int64 `labels` [image]."""
        logits = self(features)
        smoothing = self.label_smoothing
        targets = tf.one_hot(labels, self.units) * (1 - smoothing) + smoothing / self.units
        logs = {
            "loss": tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits)),
            "accuracy": tf.reduce_mean(tf.cast(tf.argmax(logits, -1) == labels, tf.float32)),
        }
        return BatchResult(logs, lambda: (labels, tf.nn.softmax(logits)))


def compute_contrastive_loss(features: tf.Tensor, labels: tf.Tensor) -> BatchResult:
    """Treats each pair of one class as a one-shot task against all images of the other classes.

    It has no per-class weights, so it suits thousands of classes with a few images each.

    Args:
        features: float32 [image, feature].
        labels: int [image].

    Returns:
        The mean loss and accuracy over the pairs. Predictions are over the batch's own classes.
    """
    directions, labels = l2_normalize(gather_global_batch(features)), gather_global_batch(labels)
    logits = CONTRASTIVE_LOGIT_SCALE * tf.matmul(directions, directions, transpose_b=True)
    same_class = tf.cast(labels[:, None] == labels, tf.float32)
    identity = tf.eye(tf.size(labels))
    positive_mask = same_class - identity
    negative_logits = mask_logits(logits, 1 - same_class)
    losses = tf.nn.softplus(tf.reduce_logsumexp(negative_logits, 1, keepdims=True) - logits)
    correct = tf.cast(logits > tf.reduce_max(negative_logits, 1, keepdims=True), tf.float32)
    logs = {
        "loss": compute_masked_mean(losses, positive_mask, None),
        "accuracy": compute_masked_mean(correct, positive_mask, None),
    }

    def get_predictions() -> tuple[tf.Tensor, tf.Tensor]:
        batch_labels = tf.argmax(same_class, 1)  # A class is numbered by its first image.
        attention = tf.nn.softmax(mask_logits(logits, 1 - identity))
        return batch_labels, attention @ tf.one_hot(batch_labels, tf.size(labels))

    return BatchResult(logs, get_predictions)


def split_pretraining_variables(
    config: TwoPhaseConfig, variables: Sequence[Any]
) -> dict[str, list[Any]]:
    """Assigns the convolution kernels after the first to Muon, and the other variables to Adam.

    Args:
        config: Without a `muon_learning_rate`, Adam trains every variable.
        variables: The trainable variables of the embedding and the class head, in layer order.

    Returns:
        Adam's variables as `pretrain`, and Muon's as `muon` if it has any.
    """
    kernels = [
        variable
        for variable in variables[1:]
        if config.training.muon_learning_rate and len(variable.shape) == _CONVOLUTION_KERNEL_RANK
    ]
    kernel_ids = {id(kernel) for kernel in kernels}
    others = [variable for variable in variables if id(variable) not in kernel_ids]
    return {"pretrain": others} | ({"muon": kernels} if kernels else {})


def create_pretraining_optimizers(
    config: TwoPhaseConfig, variables: dict[str, list[Any]], compute_dtype: str
) -> dict[str, Any]:
    """Creates and builds the optimizers of the pretraining phase.

    Args:
        config: Has the learning rates and weight decays.
        variables: The result of `split_pretraining_variables`.
        compute_dtype: The dtype of Muon's matrix products.

    Returns:
        An optimizer for each key of `variables`.
    """

    def create_schedule(peak: float) -> Any:
        return create_learning_rate_schedule(
            "cosine", peak, config.spec.pretrain_steps, config.training.pretrain_batch_size
        )

    adam = FusedAdam(
        create_schedule(config.training.pretrain_learning_rate),
        weight_decay=config.training.weight_decay,
    )
    adam.exclude_from_weight_decay(var_names=["gamma", "beta", "bias"])
    optimizers: dict[str, Any] = {"pretrain": adam}
    if "muon" in variables:
        optimizers["muon"] = Muon(
            create_schedule(config.training.muon_learning_rate),
            weight_decay=config.training.muon_weight_decay,
            product_dtype=compute_dtype,
        )
    for name, optimizer in optimizers.items():
        optimizer.build(variables[name])
    return optimizers
