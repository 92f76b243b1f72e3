"""MobileNetV3-large (Howard et al.), without its head, for inference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from tfsgen.backbones.base import Backbone, FeatureBlock, FeatureMaps
from tfsgen.backbones.imagenet import (
    FoldedConv2D,
    choose_padding,
    normalize_images,
    pad_symmetrically,
)
from tfsgen.backbones.pooling import CENTER, QUADRANTS, pool_global_average
from tfsgen.layers.container import ContainerLayer

_SQUEEZE_RATIO = 4


def _apply_hard_sigmoid(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu6(x + 3) * (1 / 6)


def _apply_hard_swish(x: tf.Tensor) -> tf.Tensor:
    return x * tf.nn.relu6(x + 3) * (1 / 6)  # In this order, TFLite's converter makes it one op.


class Stage(NamedTuple):
    """A row of the paper's Table 1. `stride` is that of the first block."""

    kernel_size: int
    stride: int
    has_squeeze_excitation: bool
    activation: Callable[[tf.Tensor], tf.Tensor]
    expansion_ratios: tuple[float, ...]  # One for each block.


STAGES = (
    Stage(3, 1, False, tf.nn.relu, (1,)),
    Stage(3, 2, False, tf.nn.relu, (4, 3)),
    Stage(5, 2, True, tf.nn.relu, (3, 3, 3)),
    Stage(3, 2, False, _apply_hard_swish, (6, 2.5, 2.3, 2.3)),
    Stage(3, 1, True, _apply_hard_swish, (6, 6)),
    Stage(5, 2, True, _apply_hard_swish, (6, 6, 6)),
)


def round_width(width: float) -> int:
    """Rounds to the nearest multiple of 8, or up if that is over 10% less than `width`."""
    nearest = max(8, int(width + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * width else nearest


class InvertedResidual(ContainerLayer):
    """A 1x1 expansion, a depthwise convolution, squeeze-and-excitation and a 1x1 projection."""

    def __init__(
        self, stage: Stage, index: int, input_width: int, output_width: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        stride = stage.stride if index == 0 else 1
        inner_width = round_width(input_width * stage.expansion_ratios[index])
        self.activation = stage.activation
        self.has_squeeze_excitation = stage.has_squeeze_excitation
        self.has_shortcut = stride == 1 and input_width == output_width
        self.margin, padding = choose_padding(stage.kernel_size, stride)
        self.expand = FoldedConv2D(inner_width, "expand", 1) if inner_width != input_width else None
        self.spatial = keras.layers.DepthwiseConv2D(
            stage.kernel_size, stride, padding, name="spatial"
        )
        if self.has_squeeze_excitation:
            self.squeeze = FoldedConv2D(round_width(inner_width / _SQUEEZE_RATIO), "squeeze", 1)
            self.excite = FoldedConv2D(inner_width, "excite", 1)
        self.project = FoldedConv2D(output_width, "project", 1)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        y = x if self.expand is None else self.activation(self.expand(x))
        y = self.activation(self.spatial(pad_symmetrically(y, self.margin)))
        if self.has_squeeze_excitation:
            mean = tf.reduce_mean(y, [1, 2], keepdims=True)
            y *= _apply_hard_sigmoid(self.excite(tf.nn.relu(self.squeeze(mean))))
        return self.project(y) + x if self.has_shortcut else self.project(y)


class MobileNet(Backbone):
    """The maps are "stage0" to "stage5", and "last". The features are the last map's mean.

    Args:
        widths: The channels of each of the six stages, then of the last convolution.
        **kwargs: For `keras.layers.Layer`.
    """

    has_sparse_features = True
    feature_blocks = (
        FeatureBlock("last", compressed=True),
        FeatureBlock("stage5", QUADRANTS),
        FeatureBlock("stage4"),
        FeatureBlock("stage4", CENTER),
        FeatureBlock("stage3", QUADRANTS),
    )

    def __init__(self, widths: Sequence[int], **kwargs: Any) -> None:
        *stage_widths, last_width = widths
        map_widths = {f"stage{index}": width for index, width in enumerate(stage_widths)}
        super().__init__(map_widths | {"last": last_width}, **kwargs)
        input_width = widths[0]
        self.stem = FoldedConv2D(input_width, "stem", 3, 2)
        self.blocks: list[InvertedResidual] = []
        self.block_stages: list[str] = []  # The map that each of `blocks` contributes to.
        for stage_index, (stage, width) in enumerate(zip(STAGES, stage_widths, strict=True)):
            for index in range(len(stage.expansion_ratios)):
                name = f"stack{stage_index}_block{index}"
                self.blocks.append(InvertedResidual(stage, index, input_width, width, name=name))
                self.block_stages.append(f"stage{stage_index}")
                input_width = width
        self.last = FoldedConv2D(last_width, "last", 1)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(fields["widths"])

    def compute_maps(self, images: tf.Tensor, training: bool) -> FeatureMaps:
        x, maps = _apply_hard_swish(self.stem(normalize_images(images))), {}
        for stage, block in zip(self.block_stages, self.blocks, strict=True):
            x = maps[stage] = block(x)
        return maps | {"last": _apply_hard_swish(self.last(x))}

    def compute_features(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        return pool_global_average(super().compute_features(images, training))
