"""The encoder and decoder of the paper's generator, with dense connections inside each block."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.convolutions import create_conv
from tfsgen.layers.ops import compute_halved_size
from tfsgen.layers.replicas import apply_dropout
from tfsgen.layers.signature import Tensors
from tfsgen.layers.stateful import BatchNorm
from tfsgen.models.matchinggan.config import PaperConfig

leaky_relu = partial(tf.nn.leaky_relu, alpha=0.2)


class UNetSpec(NamedTuple):
    """The hyperparameters that an encoder and its decoder have in common.

    Attributes:
        image_size: The height and width of the images.
        channels: Their channel count.
        widths: The filter count of each block. Each block halves the resolution.
        block_layers: The densely connected layers in a block, excluding the one that rescales.
        skips: The number of skip connections, counted from the bottleneck.
        dropout: The dropout rate after each block.
    """

    image_size: int
    channels: int
    widths: tuple[int, ...]
    block_layers: int
    skips: int
    dropout: float

    @classmethod
    def from_config(cls, config: PaperConfig) -> UNetSpec:
        """Collects the hyperparameters from a MatchingGAN config."""
        return cls(
            image_size=config.preprocessing.image_size,
            channels=config.preprocessing.channels,
            widths=config.model.widths,
            block_layers=config.model.block_layers,
            skips=config.model.skips,
            dropout=config.model.dropout,
        )

    @property
    def key_size(self) -> int:
        """The length of the flattened bottleneck."""
        return compute_halved_size(self.image_size, len(self.widths)) ** 2 * self.widths[-1]


@dataclass(frozen=True)
class CallMode:
    """Selects training or inference behavior for one forward pass.

    Attributes:
        training: Whether to use batch statistics and dropout.
        dropout_seed: The stateless seed of the dropout masks, int32 [2].
    """

    training: bool = False
    dropout_seed: tf.Tensor | int = 0

    def shift_seed(self, offset: int) -> CallMode:
        """Returns a mode with another seed, so that each block draws its own mask."""
        return replace(self, dropout_seed=self.dropout_seed + offset)


INFERENCE = CallMode()


class CompositeLayer(ContainerLayer):
    """The paper's composite layer: a 3x3 convolution, leaky ReLU and batch normalization.

    Args:
        filters: The number of output channels.
        stride: The stride of the convolution.
    """

    def __init__(self, filters: int, stride: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.conv = create_conv(filters, "conv", stride=stride, bias=True, activation=leaky_relu)
        self.norm = BatchNorm(name="norm")

    def call(self, x: tf.Tensor, training: bool = False, size: int | None = None) -> tf.Tensor:
        """Transforms [batch, height, width, channels], after upsampling it to `size` if given."""
        return self.norm(self.conv(x, training=training, size=size), training=training)


class Block(ContainerLayer):
    """Densely connected layers, then one layer that changes the resolution.

    Args:
        spec: The network's hyperparameters.
        filters: The number of output channels of each layer.
        output_size: The resolution to upsample to, or None to halve the resolution.
        name: The layer name, which is part of the stored weight names.
    """

    supports_int8 = True

    def __init__(self, spec: UNetSpec, filters: int, output_size: int | None, name: str) -> None:
        super().__init__(name=name)
        self.dropout_rate = spec.dropout
        self.output_size = output_size
        self.inner = [
            CompositeLayer(filters, name=f"layer{index}") for index in range(spec.block_layers)
        ]
        self.rescale = CompositeLayer(filters, stride=1 if output_size else 2, name="rescale")

    def call(self, x: tf.Tensor, mode: CallMode) -> tf.Tensor:
        for layer in self.inner:
            x = tf.concat([x, layer(x, training=mode.training)], -1)
        x = self.rescale(x, training=mode.training, size=self.output_size)
        if mode.training and self.dropout_rate:
            x = apply_dropout(x, self.dropout_rate, mode.dropout_seed)
        return x


class Encoder(ContainerLayer):
    """Computes the feature maps that Eq. 2 fuses.

    Args:
        spec: The network's hyperparameters.
        name: The layer name, which is part of the stored weight names.
    """

    def __init__(self, spec: UNetSpec, name: str) -> None:
        super().__init__(name=name)
        self.level_names = tuple(f"level_{index}" for index in range(spec.skips + 1))
        self.blocks = [
            Block(spec, width, None, f"block{depth}") for depth, width in enumerate(spec.widths)
        ]

    def call(self, x: tf.Tensor, mode: CallMode) -> Tensors:
        """Maps images to the bottleneck, `level_0`, and one finer level for each skip."""
        levels = []
        for depth, block in enumerate(self.blocks):
            x = block(x, mode=mode.shift_seed(depth))
            levels.append(x)
        return dict(zip(self.level_names, reversed(levels), strict=False))


class Decoder(ContainerLayer):
    """Decodes fused feature maps to images (Eq. 3).

    Args:
        spec: The network's hyperparameters.
    """

    def __init__(self, spec: UNetSpec) -> None:
        super().__init__(autocast=False, name="decoder")
        self.blocks = [
            Block(
                spec,
                spec.widths[depth],
                compute_halved_size(spec.image_size, depth),
                f"block{depth}",
            )
            for depth in reversed(range(len(spec.widths)))
        ]
        self.to_image = create_conv(spec.channels, "to_image", bias=True)
        self.to_image.supports_int8 = True

    def call(self, levels: list[tf.Tensor], mode: CallMode) -> tf.Tensor:
        """Maps the levels, bottleneck first, to float32 images in [-1, 1]."""
        x = levels[0]
        for index, block in enumerate(self.blocks, 1):
            x = block(x, mode=mode.shift_seed(-index))
            if index < len(levels):
                x = tf.concat([x, tf.cast(levels[index], x.dtype)], -1)
        return tf.tanh(tf.cast(self.to_image(x), tf.float32))
