"""The decoder of the 0.3.0 generator, which added a residual to the warped best-matching input."""

from typing import Any

import keras
import tensorflow as tf

from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.convolutions import create_conv
from tfsgen.layers.ops import clip_to_unit_range, compute_halved_size
from tfsgen.models.matchinggan.unet import Block, CallMode, CompositeLayer, UNetSpec, leaky_relu

_SQUARED_ERROR_WEIGHT = 4


class RetouchingDecoder(ContainerLayer):
    """Eq. 3 as a residual. Its blocks stop at half the image size.

    Args:
        spec: The U-Net's hyperparameters.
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
            for depth in reversed(range(1, len(spec.widths)))
        ]
        self.to_image = ResidualHead(spec.widths[0], spec.channels, name="to_image")

    def call(self, levels: list[tf.Tensor], pixels: tf.Tensor, mode: CallMode) -> tf.Tensor:
        """Maps the levels, bottleneck first, and the warped input to images in [-1, 1]."""
        x = levels[0]
        for index, block in enumerate(self.blocks, 1):
            x = block(x, mode=mode.shift_seed(-index))
            if index < len(levels):
                x = tf.concat([x, tf.cast(levels[index], x.dtype)], -1)
        images = pixels + tf.cast(self.to_image(x, pixels, training=mode.training), tf.float32)
        # `clip_to_unit_range` has no gradient at exactly 1, the level of a white background.
        return tf.clip_by_value(images, -1, 1) if mode.training else clip_to_unit_range(images)


class ResidualHead(ContainerLayer):
    """Computes the residual at half resolution, as 2x2 pixels for each position.

    Args:
        width: The filter count of its hidden layers.
        channels: The images' channel count.
    """

    supports_int8 = True

    def __init__(self, width: int, channels: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.detail = create_conv(width, "detail", 4, stride=2, bias=True)
        self.mix = CompositeLayer(width, name="mix")
        self.change = keras.layers.Conv2D(
            4 * channels, 3, padding="same", kernel_initializer="zeros", name="change"
        )

    def call(self, x: tf.Tensor, pixels: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = tf.concat([x, leaky_relu(self.detail(pixels))], -1)
        residual = tf.nn.depth_to_space(self.change(self.mix(x, training=training)), 2)
        size = pixels.shape[1]
        return residual[:, :size, :size] if size % 2 else residual


def compute_residual_loss(pixels: tf.Tensor, samples: tf.Tensor) -> tf.Tensor:
    """Computes Eq. 4 for one input. The squared term suppresses isolated bright pixels."""
    residual = samples - tf.stop_gradient(pixels)
    return tf.reduce_mean(tf.abs(residual) + _SQUARED_ERROR_WEIGHT * residual * residual)
