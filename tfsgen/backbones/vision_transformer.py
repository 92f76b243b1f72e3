"""DINOv2 (Oquab et al.), for inference.

Tokens are [image * token, width] throughout, so that each dense layer is one rank-2 matmul.
"""

from collections.abc import Mapping
from typing import Any, Self

import keras
import tensorflow as tf

from tfsgen.backbones.base import Backbone, FeatureBlock, FeatureMaps
from tfsgen.backbones.converters import HEAD_SIZE, LAYER_NORM_EPSILON, MLP_RATIO, PATCH_SIZE
from tfsgen.backbones.imagenet import normalize_images
from tfsgen.backbones.pooling import CENTER, QUADRANTS
from tfsgen.layers.container import ContainerLayer


def _create_dense(units: int, name: str) -> Any:
    return keras.layers.Dense(units, kernel_initializer="zeros", name=name)


def _normalize_tokens(tokens: tf.Tensor) -> tf.Tensor:
    """Applies layer norm without its scale and shift, which are folded into the next kernel."""
    tokens -= tf.reduce_mean(tokens, -1, keepdims=True)
    variance = tf.reduce_mean(tokens * tokens, -1, keepdims=True)
    return tokens * tf.math.rsqrt(variance + LAYER_NORM_EPSILON)


def _select_class_tokens(tokens: tf.Tensor, token_count: int) -> tf.Tensor:
    """[image * token, width] -> [image, width]."""
    width = tokens.shape[-1]
    return tf.reshape(tokens, [-1, token_count * width])[:, :width]


class TransformerBlock(ContainerLayer):
    """Self-attention and an MLP, each after layer norm and with a shortcut."""

    def __init__(self, width: int, token_count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.token_count = width, token_count
        self.query, self.key, self.value, self.merge = (
            _create_dense(width, name) for name in ("query", "key", "value", "merge")
        )
        self.expand = _create_dense(MLP_RATIO * width, "expand")
        self.contract = _create_dense(width, "contract")

    def call(self, tokens: tf.Tensor, class_token_only: bool = False) -> tf.Tensor:
        """[image * token, width] -> the same shape, or [image, width] if `class_token_only`."""
        normalized, query_count = _normalize_tokens(tokens), self.token_count
        keys = self._split_heads(self.key(normalized), self.token_count)
        values = self._split_heads(self.value(normalized), self.token_count)
        if class_token_only:
            tokens = _select_class_tokens(tokens, self.token_count)
            normalized, query_count = _normalize_tokens(tokens), 1
        queries = self._split_heads(self.query(normalized), query_count)
        attention = tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True))
        attended = tf.transpose(attention @ values, [0, 2, 1, 3])
        tokens += self.merge(tf.reshape(attended, [-1, self.width]))
        # The exact GELU has no ONNX mapping.
        hidden = tf.nn.gelu(self.expand(_normalize_tokens(tokens)), approximate=True)
        return tokens + self.contract(hidden)

    def _split_heads(self, tokens: tf.Tensor, token_count: int) -> tf.Tensor:
        """[image * token, width] -> [image, head, token, HEAD_SIZE]."""
        heads = tf.reshape(tokens, [-1, token_count, self.width // HEAD_SIZE, HEAD_SIZE])
        return tf.transpose(heads, [0, 2, 1, 3])


class VisionTransformer(Backbone):
    """The features are the class token, [image, width].

    The maps are the normalized patch tokens after half of the blocks ("middle"), two thirds
    ("late") and all of them ("last"), and "class_token".

    Args:
        width: The size of a token.
        depth: The number of blocks.
        image_size: The input's height and width, a multiple of `PATCH_SIZE`.
        **kwargs: For `keras.layers.Layer`.
    """

    feature_blocks = (
        FeatureBlock("class_token"),
        FeatureBlock("last", CENTER),
        FeatureBlock("late"),
        FeatureBlock("late", CENTER),
        FeatureBlock("middle", QUADRANTS),
    )

    def __init__(self, width: int, depth: int, image_size: int, **kwargs: Any) -> None:
        super().__init__(dict.fromkeys(("middle", "late", "last", "class_token"), width), **kwargs)
        self.width, self.grid_size = width, image_size // PATCH_SIZE
        self.token_count = self.grid_size**2 + 1
        self.patches = keras.layers.Conv2D(
            width, PATCH_SIZE, PATCH_SIZE, kernel_initializer="zeros", name="patches"
        )
        # The first position's embedding includes the class token.
        self.position_embedding = self.add_weight(
            (self.token_count * width,), "zeros", name="places"
        )
        self.blocks = [
            TransformerBlock(width, self.token_count, name=f"block{index}")
            for index in range(depth)
        ]
        self.scale = self.add_weight((width,), "ones", name="scale")
        self.shift = self.add_weight((width,), "zeros", name="shift")

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(fields["widths"][0], fields["residual_blocks"][0], fields["image_size"])

    def compute_maps(self, images: tf.Tensor, training: bool) -> FeatureMaps:
        hidden_states, depth = [self._embed_patches(images)], len(self.blocks)
        for block in self.blocks:
            hidden_states.append(block(hidden_states[-1]))
        last = self._apply_final_norm(hidden_states[-1])
        return {
            "middle": self._to_map(_normalize_tokens(hidden_states[depth // 2])),
            "late": self._to_map(_normalize_tokens(hidden_states[2 * depth // 3])),
            "last": self._to_map(last),
            "class_token": _select_class_tokens(last, self.token_count),
        }

    def compute_features(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        """Skips the patch tokens of the last block, which nothing reads."""
        tokens = self._embed_patches(images)
        for block in self.blocks:
            tokens = block(tokens, class_token_only=block is self.blocks[-1])
        return self._apply_final_norm(tokens)

    def _embed_patches(self, images: tf.Tensor) -> tf.Tensor:
        patches = self.patches(normalize_images(images))
        patch_tokens = tf.reshape(patches, [-1, (self.token_count - 1) * self.width])
        tokens = tf.pad(patch_tokens, [[0, 0], [self.width, 0]]) + self.position_embedding
        return tf.reshape(tokens, [-1, self.width])

    def _apply_final_norm(self, tokens: tf.Tensor) -> tf.Tensor:
        return _normalize_tokens(tokens) * self.scale + self.shift

    def _to_map(self, tokens: tf.Tensor) -> tf.Tensor:
        patch_tokens = tf.reshape(tokens, [-1, self.token_count * self.width])[:, self.width :]
        return tf.reshape(patch_tokens, [-1, self.grid_size, self.grid_size, self.width])
