"""The papers' Conv-4 network, with optional residual blocks and a final 1x1 convolution."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import tensorflow as tf

from tfsgen.backbones.base import Backbone, FeatureMaps
from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.convolutions import create_conv
from tfsgen.layers.ops import apply_max_pooling, compute_halved_size
from tfsgen.layers.stateful import BatchNorm

STAGE_FIELDS = ("widths", "residual_blocks", "pool_before_norm", "last_pool")


class ConvBlock(ContainerLayer):
    """Convolution, batch norm, ReLU and optional 2x2 max pooling."""

    def __init__(
        self,
        filters: int,
        pool: bool = False,
        pool_before_norm: bool = False,
        kernel_size: int = 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.conv = create_conv(filters, "conv", kernel_size)
        self.norm = BatchNorm(name="norm")
        self.pool, self.pool_before_norm = pool, pool_before_norm

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = self.conv(x, training=training)
        if self.pool and self.pool_before_norm:
            return tf.nn.relu(self.norm(apply_max_pooling(x), training=training))
        x = self.norm(x, training=training)
        # ReLU and max pooling commute, and the pooled map is a quarter of the size.
        return tf.nn.relu(apply_max_pooling(x) if self.pool else x)


class ResidualBlock(ContainerLayer):
    """Two `ConvBlock`s with an identity shortcut."""

    def __init__(self, filters: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.first = ConvBlock(filters, name="first")
        self.second = ConvBlock(filters, name="second")

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        return x + self.second(self.first(x, training=training), training=training)


class ConvNet(Backbone):
    """A network that trains from scratch. Its features are its last map.

    The maps are "stage0", "stage1" and so on, and "expansion" if there is one.

    Args:
        widths: The channels of each stage. A stage halves the map's size.
        residual_blocks: The number of residual blocks in each stage.
        pool_before_norm: Whether max pooling precedes batch norm.
        last_pool: Whether the last stage halves the map's size too.
        expansion: The channels of a final 1x1 convolution, or 0 for none.
        **kwargs: For `keras.layers.Layer`.
    """

    has_sparse_features = True

    def __init__(
        self,
        widths: Sequence[int],
        residual_blocks: Sequence[int],
        pool_before_norm: bool,
        last_pool: bool,
        expansion: int = 0,
        **kwargs: Any,
    ) -> None:
        stage_widths = {f"stage{stage}": width for stage, width in enumerate(widths)}
        super().__init__(stage_widths | ({"expansion": expansion} if expansion else {}), **kwargs)
        self.pooling_count = len(widths) if last_pool else len(widths) - 1
        self.blocks: list[ContainerLayer] = []
        self.block_stages: list[str] = []  # The map that each of `blocks` contributes to.
        for index, (stage, width) in enumerate(stage_widths.items()):
            pool, depth = index < self.pooling_count, residual_blocks[index]
            self.blocks.append(ConvBlock(width, pool, pool_before_norm, name=stage))
            self.blocks.extend(
                [ResidualBlock(width, name=f"{stage}_residual{i}") for i in range(depth)]
            )
            self.block_stages.extend([stage] * (1 + depth))
        if expansion:
            self.blocks.append(ConvBlock(expansion, kernel_size=1, name="expansion"))
            self.block_stages.append("expansion")

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{name: fields[name] for name in (*STAGE_FIELDS, "expansion")})

    def compute_map_size(self, image_size: int) -> int:
        """Computes the height and width of the last map, for square images of `image_size`."""
        return compute_halved_size(image_size, self.pooling_count)

    def compute_maps(self, images: tf.Tensor, training: bool) -> FeatureMaps:
        x, maps = images, {}
        for stage, block in zip(self.block_stages, self.blocks, strict=True):
            x = maps[stage] = block(x, training=training)
        return maps
