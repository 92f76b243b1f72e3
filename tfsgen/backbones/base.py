"""The interface that every backbone implements."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import tensorflow as tf

from tfsgen.backbones.pooling import GLOBAL_AVERAGE, Pooling, compress_activations
from tfsgen.layers.container import ContainerLayer

type FeatureMaps = dict[str, tf.Tensor]


@dataclass(frozen=True)
class FeatureBlock:
    """One part of the feature vector that DAM's metric weighs separately.

    Attributes:
        map_name: The feature map that is pooled.
        pooling: How it is pooled.
        compressed: Whether `compress_activations` follows the pooling.
    """

    map_name: str
    pooling: Pooling = GLOBAL_AVERAGE
    compressed: bool = False


class Backbone(ContainerLayer):
    """Base class for networks that embed images.

    A subclass implements `from_fields` and `compute_maps`, and passes the width of each named
    feature map to this constructor. It may override the class attributes and `compute_features`.

    Args:
        map_widths: The number of channels of each map of `compute_maps`, from the shallowest to
            the deepest.
        **kwargs: For `keras.layers.Layer`.

    Attributes:
        feature_blocks: The blocks of `output="blocks"`. The first is the usual features.
        has_sparse_features: Whether the features follow a ReLU or a similar activation, so that
            `compress_activations` suits them.
        supports_int8: Whether an int8 export may quantize the ops of `call`.
    """

    feature_blocks: ClassVar[tuple[FeatureBlock, ...]] = ()
    has_sparse_features: ClassVar[bool] = False
    supports_int8: ClassVar[bool] = True

    def __init__(self, map_widths: Mapping[str, int], **kwargs: Any) -> None:
        super().__init__(**{"name": "backbone"} | kwargs)
        self.map_widths = dict(map_widths)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Creates the network that a classifier's config describes.

        Args:
            fields: The config's fields, as from `Config.to_dict`.

        Returns:
            The unbuilt layer.
        """
        raise NotImplementedError

    @property
    def feature_width(self) -> int:
        """The last dimension of `output="features"`."""
        return list(self.map_widths.values())[-1]

    @property
    def block_sizes(self) -> tuple[int, ...]:
        """The size of each block of `output="blocks"`."""
        return tuple(
            block.pooling.region_count * self.map_widths[block.map_name]
            for block in self.feature_blocks
        )

    def compute_maps(self, images: tf.Tensor, training: bool) -> FeatureMaps:
        """Runs the network.

        Args:
            images: Float [image, size, size, channels] in [-1, 1].
            training: Whether batch norm uses and tracks the batch's statistics.

        Returns:
            For each name in `map_widths`, in that order, [image, height, width, channels], or
            [image, channels] for an output without spatial axes.
        """
        raise NotImplementedError

    def compute_features(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        """Computes `output="features"`, by default the deepest map."""
        return list(self.compute_maps(images, training).values())[-1]

    def call(
        self,
        images: tf.Tensor,
        training: bool = False,
        output: Literal["features", "maps", "blocks"] = "features",
    ) -> Any:
        """Embeds images.

        Args:
            images: Float [image, size, size, channels] in [-1, 1].
            training: Whether batch norm uses and tracks the batch's statistics.
            output: What to return.

        Returns:
            For "features", [image, feature_width] or [image, height, width, feature_width].
            For "maps", the dictionary of `compute_maps`.
            For "blocks", one [image, size] for each of `block_sizes`.
        """
        if output == "features":
            return self.compute_features(images, training)
        maps = self.compute_maps(images, training)
        if output == "maps":
            return maps
        blocks = []
        for block in self.feature_blocks:
            pooled = block.pooling.pool(maps[block.map_name])
            blocks.append(compress_activations(pooled) if block.compressed else pooled)
        return blocks
