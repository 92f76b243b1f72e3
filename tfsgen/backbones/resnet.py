"""ResNet-18 and ResNet-34 (He et al.), without the classification layer."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import tensorflow as tf

from tfsgen.backbones.base import Backbone, FeatureBlock, FeatureMaps
from tfsgen.backbones.imagenet import FoldedConv2D, normalize_images, pad_symmetrically
from tfsgen.backbones.pooling import CENTER, QUADRANTS, pool_global_average
from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.convolutions import create_conv
from tfsgen.layers.stateful import BatchNorm


class BasicBlock(ContainerLayer):
    """Two 3x3 convolutions and a shortcut, which is a 1x1 convolution if `stride` is above 1."""

    def __init__(self, width: int, stride: int, from_scratch: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        create_layer = create_conv if from_scratch else FoldedConv2D
        convs = [create_layer(width, "first", 3, stride), create_layer(width, "second")]
        if stride > 1:
            convs.append(create_layer(width, "shortcut", 1, stride))
        self.convs = convs
        self.norms = [BatchNorm(name=f"{x.name}_norm") for x in convs] if from_scratch else []

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        def convolve(index: int, maps: tf.Tensor) -> tf.Tensor:
            maps = self.convs[index](maps)
            return self.norms[index](maps, training=training) if self.norms else maps

        shortcut = convolve(2, x) if len(self.convs) > 2 else x
        return tf.nn.relu(convolve(1, tf.nn.relu(convolve(0, x))) + shortcut)


class ResNet(Backbone):
    """The maps are "stage0" to "stage3". The features are the last map's mean, [image, width].

    Args:
        widths: The channels of each stage. The default is ResNet-18's.
        depths: The number of blocks in each stage. The default is ResNet-18's.
        from_scratch: If True, the network is trainable: it has random kernels, batch norm and
            TensorFlow's padding, and takes any number of channels. If False, it computes what
            PyTorch does for a checkpoint, whose batch norm is folded into the kernels.
        **kwargs: For `keras.layers.Layer`.
    """

    has_sparse_features = True
    feature_blocks = (
        FeatureBlock("stage3", compressed=True),
        FeatureBlock("stage3", CENTER, compressed=True),
        FeatureBlock("stage2", compressed=True),
        FeatureBlock("stage2", CENTER, compressed=True),
        FeatureBlock("stage1", QUADRANTS, compressed=True),
    )

    def __init__(
        self,
        widths: Sequence[int] = (64, 128, 256, 512),
        depths: Sequence[int] = (2, 2, 2, 2),
        from_scratch: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__({f"stage{stage}": width for stage, width in enumerate(widths)}, **kwargs)
        self.from_scratch = from_scratch
        self.stem = (create_conv if from_scratch else FoldedConv2D)(widths[0], "stem", 7, 2)
        if from_scratch:
            self.stem_norm = BatchNorm(name="stem_norm")
        self.blocks: list[BasicBlock] = []
        self.block_stages: list[str] = []  # The map that each of `blocks` contributes to.
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            for index in range(depth):
                stride, name = 2 if stage > 0 and index == 0 else 1, f"stack{stage}_block{index}"
                self.blocks.append(BasicBlock(width, stride, from_scratch, name=name))
                self.block_stages.append(f"stage{stage}")

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(fields["widths"], fields["residual_blocks"])

    def compute_maps(self, images: tf.Tensor, training: bool) -> FeatureMaps:
        x, maps = self._apply_stem(images, training), {}
        for stage, block in zip(self.block_stages, self.blocks, strict=True):
            x = maps[stage] = block(x, training=training)
        return maps

    def compute_features(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        return pool_global_average(super().compute_features(images, training))

    def _apply_stem(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        if self.from_scratch:
            x = tf.nn.relu(self.stem_norm(self.stem(images), training=training))
            return tf.nn.max_pool2d(x, 3, 2, "SAME")
        x = tf.nn.relu(self.stem(normalize_images(images)))
        return tf.nn.max_pool2d(pad_symmetrically(x, 1), 3, 2, "VALID")
