"""Both methods as their equations read, on Keras' own layers and Adam, in float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from tfsgen.backbones import convnet
from tfsgen.layers import convolutions
from tfsgen.layers.ops import apply_max_pooling
from tfsgen.layers.stateful import BatchNorm
from tfsgen.models.classifier.pretraining import BatchResult
from tfsgen.models.dam import paper
from tfsgen.models.dam.model import DAM
from tfsgen.models.matchinggan import unet
from tfsgen.models.matchinggan.model import MatchingGAN


@contextmanager
def use_stock_layers() -> Iterator[None]:
    """Applies to the models that are created, and the steps that are traced, in the block."""

    def create_batch_norm(**options: Any) -> Any:
        return keras.layers.BatchNormalization(-1, BatchNorm.MOMENTUM, BatchNorm.EPSILON, **options)

    def call_block(self: Any, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = tf.nn.relu(self.norm(self.conv(x), training=training))
        return apply_max_pooling(x) if self.pool else x

    def call_conv(
        self: Any, x: tf.Tensor, training: bool = False, size: int | None = None
    ) -> tf.Tensor:
        x = keras.layers.UpSampling2D()(x)[:, :size, :size] if size else x
        return keras.layers.Conv2D.call(self, x)

    def call_spectral_conv(self: Any, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        return (
            tf.nn.conv2d(x, self.kernel * self.estimate_inverse_norm(training), 1, "SAME")
            + self.bias
        )

    patches_to_apply = [
        *((module, "BatchNorm", create_batch_norm) for module in (convnet, paper, unet)),
        (convnet.ConvBlock, "call", call_block),
        (convolutions.Conv2D, "call", call_conv),
        (convolutions.SpectralConv, "call", call_spectral_conv),
    ]
    with ExitStack() as stack:
        for patch in patches_to_apply:
            stack.enter_context(mock.patch.object(*patch))
        yield


class PlainDAM(DAM):
    """The `paper` preset with every pair concatenated and convolved."""

    def compute_episode_loss(self, episode: Any, training: bool) -> BatchResult:
        tasks, ways, shots = episode.support_mask.shape
        features = self.embed(tf.concat([episode.support, episode.query], 2), training)
        maps = tf.reshape(features, [tasks, ways, -1, *self.head.map_shape])
        support = maps[:, :, :shots]
        codes = self._encode_pairs(support, training)
        count = codes.shape[2]
        variance = tf.math.reduce_variance(codes, 2) * count / (count - 1)  # Eq. 2
        sampled_codes = tf.reduce_mean(codes, 2) + episode.noise * tf.sqrt(variance + 1e-6)
        weights = self.head.hypernetwork(sampled_codes, tf.ones([tasks, ways]))
        losses = [
            self._compute_task_loss(
                support[t], maps[t, :, shots:], {k: v[t] for k, v in weights.items()}
            )
            for t in range(tasks)
        ]
        return BatchResult({"loss": tf.reduce_mean(losses), "accuracy": tf.zeros([])}, None)

    def _encode_pairs(self, support: tf.Tensor, training: bool) -> tf.Tensor:
        """Eq. 1, as [task, way, pair, code]."""
        tasks, ways, shots = support.shape[:3]
        support_indices = [(n, k) for n in range(ways) for k in range(shots)]
        pairs = [
            (a, b)
            for a, x in enumerate(support_indices)
            for b, y in enumerate(support_indices)
            if x[0] != y[0]
        ]
        flat, encoder = tf.reshape(support, [tasks, -1, *self.head.map_shape]), self.head.encoder
        x = tf.concat(
            [tf.gather(flat, indices, axis=1) for indices in zip(*pairs, strict=True)], -1
        )
        kernel = tf.concat([encoder.own_conv.kernel, encoder.negative_conv.kernel], 2)
        x = tf.nn.conv2d(tf.reshape(x, [-1, *x.shape[2:]]), kernel, 1, "SAME")
        x = tf.nn.relu(encoder.norms[0](x, training=training))
        for layer, norm in zip(encoder.convs, encoder.norms[1:], strict=True):
            x = tf.nn.relu(norm(layer(apply_max_pooling(x)), training=training))
        return tf.reshape(tf.reduce_mean(x, [1, 2]), [tasks, ways, -1, x.shape[-1]])

    def _compute_task_loss(
        self, support: tf.Tensor, query: tf.Tensor, weights: dict[str, tf.Tensor]
    ) -> tf.Tensor:
        """Eq. 6 to 9."""
        (ways, shots), queries, channels = (
            support.shape[:2],
            query.shape[1],
            self.head.map_shape[-1],
        )
        shape = [ways, shots, ways * queries, *self.head.map_shape]
        halves = support[:, :, None], tf.reshape(query, [-1, *self.head.map_shape])
        pairs = tf.concat([tf.broadcast_to(half, shape) for half in halves], -1)
        attention = tf.reshape(weights["attention"], [ways, 1, 1, 2, *self.head.map_shape])
        pairs *= 1 + tf.concat(tf.unstack(attention, axis=3), -1)
        kernel = tf.concat(tf.unstack(tf.reshape(weights["kernel"], [2, 3, 3, channels, -1])), 2)
        hidden = tf.nn.conv2d(tf.reshape(pairs, [-1, *pairs.shape[3:]]), kernel, 1, "SAME")
        hidden = tf.reshape(tf.nn.relu(hidden), [ways * shots * ways * queries, -1])
        scores = tf.reshape(hidden @ weights["dense"] + weights["bias"], shape[:3])
        logits, labels = (
            tf.transpose(tf.reduce_logsumexp(scores, 1)),
            tf.repeat(range(ways), queries),
        )
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


class PlainMatchingGAN(MatchingGAN):
    """Runs the generator once for each of the two updates."""

    def train_step(self, episode: Any) -> dict[str, tf.Tensor]:
        logs = self.update_discriminator(episode, self.run_generator(episode, tf.GradientTape()))
        tape = tf.GradientTape()
        return logs | self.update_generator(episode, self.run_generator(episode, tape), tape)


MODELS = {"dam": PlainDAM, "matchinggan": PlainMatchingGAN}
