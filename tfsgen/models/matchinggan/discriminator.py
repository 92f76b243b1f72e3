"""The matching discriminator: residual blocks, a real-or-fake head and a class head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.convolutions import SpectralConv


class DiscriminatorOutput(NamedTuple):
    """The discriminator's float32 outputs."""

    score: tf.Tensor  # [image], higher for a real image
    class_logits: tf.Tensor  # [image, training class]
    features: tf.Tensor  # [image, feature], D-hat of Eq. 7


class ReluFirstBlock(ContainerLayer):
    """A pre-activation residual block of two spectrally normalized convolutions."""

    def __init__(self, input_width: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.first = SpectralConv(width, 3, name="first")
        self.second = SpectralConv(width, 3, name="second")
        self.shortcut = SpectralConv(width, 1, name="shortcut") if input_width != width else None

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        residual = self.first(tf.nn.relu(x), training=training)
        residual = self.second(tf.nn.relu(residual), training=training)
        return residual + (x if self.shortcut is None else self.shortcut(x, training=training))


class Discriminator(ContainerLayer):
    """Scores and classifies images. It has no batch statistics, so a batch may mix real and fake.

    Args:
        widths: The filter count of each stage. Each stage halves the resolution.
        blocks_per_stage: The number of residual blocks in a stage.
        stem_pool: Whether to halve the resolution after the first convolution as well.
        class_count: The number of training classes.
    """

    def __init__(
        self, widths: Sequence[int], blocks_per_stage: int, stem_pool: bool, class_count: int
    ) -> None:
        super().__init__(name="discriminator")
        self.stem_pool = stem_pool
        self.blocks_per_stage = blocks_per_stage
        self.feature_size = widths[-1]
        input_width = widths[0]
        self.stem = SpectralConv(input_width, 3, name="stem")
        blocks = []
        for stage, width in enumerate(widths):
            for index in range(blocks_per_stage):
                blocks.append(ReluFirstBlock(input_width, width, name=f"stage{stage}_block{index}"))
                input_width = width
        self.blocks = blocks
        self.score_head = keras.layers.Dense(1, dtype="float32", name="score_head")
        self.class_head = keras.layers.Dense(class_count, dtype="float32", name="class_head")

    def build(self, images_shape: tuple[int, ...]) -> None:
        """Does nothing: the first call builds the sublayers."""

    def compute_output_shape(self, images_shape: tuple[int, ...]) -> list[tuple[int | None, ...]]:
        return [(None,), (None, self.class_head.units), (None, self.feature_size)]

    def call(self, images: tf.Tensor, training: bool = False) -> DiscriminatorOutput:
        """Takes [image, height, width, channels] in [-1, 1]."""
        x = self.stem(images, training=training)
        if self.stem_pool:
            x = _pool_average(tf.nn.leaky_relu(x))
        for index, block in enumerate(self.blocks, 1):
            x = block(x, training=training)
            if index % self.blocks_per_stage == 0:
                x = _pool_average(x)
        features = tf.reduce_mean(tf.cast(x, tf.float32), [1, 2])
        score = self.score_head(features)[:, 0]
        return DiscriminatorOutput(score, self.class_head(features), features)


def _pool_average(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.avg_pool2d(x, 2, 2, "SAME")
