"""The ordinary classifiers that judge and use generated images."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsgen.backbones.convnet import ConvNet
from tfsgen.layers.construction import (
    seed_initializers,
    select_fastest_dtype_policy,
    use_dtype_policy,
)
from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.ops import flatten_maps, to_unit_range
from tfsgen.layers.optimizers import FusedAdam, apply_gradients, create_learning_rate_schedule
from tfsgen.layers.stateful import BatchNorm
from tfsgen.preprocessing.spec import ImageSpec

SMALL_NET_SIZE = 32
_BATCH_SIZE = 64
type TensorAugmenter = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # (images, seed) -> images
_LEARNING_RATE = 3e-3
_INFERENCE_BATCH_SIZE = 256


class SmallNet(ContainerLayer):
    """Three convolutions and a dense layer. Images are first averaged down to about 32 px."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backbone = ConvNet((16, 32, 64), (0, 0, 0), True, True, name="backbone")
        self.dense = keras.layers.Dense(128, use_bias=False, name="dense")
        self.norm = BatchNorm(name="norm")

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        if (factor := round(x.shape[1] / SMALL_NET_SIZE)) > 1:
            x = tf.nn.avg_pool2d(x, factor, factor, "SAME")
        x = self.dense(flatten_maps(self.backbone(x, training=training)))
        return tf.nn.relu(self.norm(x[:, None, None], training=training))[:, 0, 0]


class Probe:
    """A network and a linear head, compiled once and trained afresh any number of times.

    With no `network` the head alone trains, on float features of size `inputs`.
    """

    def __init__(
        self,
        network: Callable[[], ContainerLayer] | None,
        inputs: ImageSpec | int,
        class_count: int,
        steps: int,
        augment: TensorAugmenter | None = None,
    ) -> None:
        self.steps, self._augment = steps, augment
        if isinstance(inputs, ImageSpec):
            spec = tf.TensorSpec([None, *inputs.shape], tf.uint8)
        else:
            spec = tf.TensorSpec([None, inputs], tf.float32)
        with use_dtype_policy(select_fastest_dtype_policy()), seed_initializers(0):
            self.network = network() if network else None
            self._head = keras.layers.Dense(class_count, dtype="float32")
            self._call_network(tf.zeros([1, *spec.shape[1:]], spec.dtype))
        self.weights = [*(self.network.weights if self.network else ()), *self._head.weights]
        self._trainable = [weight for weight in self.weights if weight.trainable]
        self._optimizer = FusedAdam(
            create_learning_rate_schedule("cosine", _LEARNING_RATE, steps, _BATCH_SIZE)
        )
        self._optimizer.build(self._trainable)
        self._initial_values = [(x, x.numpy()) for x in (*self.weights, *self._optimizer.variables)]
        self._train = tf.function(self._train_step, autograph=False)
        self._infer = tf.function(self._call_network, input_signature=[spec], autograph=False)

    def _call_network(
        self, x: tf.Tensor, seed: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if self.network is not None:
            x = to_unit_range(x)
            if seed is not None and self._augment:
                x = self._augment(x, seed)
            x = tf.cast(self.network(x, training=seed is not None), tf.float32)
        return x, self._head(x)

    def _train_step(self, x: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            logits = self._call_network(x, seed)[1]
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        apply_gradients(tape, loss, (self._optimizer, self._trainable))

    def fit(self, x: np.ndarray, labels: np.ndarray, seed: int) -> None:
        """Trains from new initial weights, on uint8 images or float32 features and int labels."""
        rng = np.random.default_rng(seed)
        for variable, initial in self._initial_values:
            # Initial weights are independent draws, so a shuffle is another valid start.
            variable.assign(rng.permutation(initial.ravel()).reshape(initial.shape))
        for step in range(self.steps):
            rows = rng.integers(len(x), size=_BATCH_SIZE)
            self._train(x[rows], labels[rows], np.array([seed, step], np.int32))

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns float32 features [image, feature] and logits [image, class]."""
        starts = range(0, len(x), _INFERENCE_BATCH_SIZE)
        features, logits = zip(
            *(self._infer(x[start : start + _INFERENCE_BATCH_SIZE]) for start in starts),
            strict=True,
        )
        return np.concatenate(features), np.concatenate(logits)

    def compute_accuracy(self, x: np.ndarray, labels: np.ndarray) -> float:
        """In percent."""
        return 100 * float(np.mean(self.predict(x)[1].argmax(axis=1) == labels))
