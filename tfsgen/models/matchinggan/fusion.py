"""The base of the default generators, which plan a sample at low resolution and render it at any.

Noise ranks the inputs (Eq. 1), and the top few are aligned. Each has a matching coefficient at
every position. `splicing.py` fuses their pixels with those coefficients (Eq. 2), and `morphing.py`
their stroke positions. A sample is resampled from the inputs' pixels, so it has their colors.
"""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from tfsgen.layers.construction import use_dtype_policy
from tfsgen.layers.ops import (
    compute_masked_mean,
    flatten_maps,
    l2_normalize,
    mask_logits,
    merge_leading_axes,
    shape_of,
)
from tfsgen.layers.resampling import (
    apply_sharpening,
    downsample,
    sample_grid,
    to_channels_first,
    to_channels_last,
)
from tfsgen.layers.signature import Tensors
from tfsgen.models.matchinggan.alignment import Alignment, SearchStep
from tfsgen.models.matchinggan.config import FusingConfig
from tfsgen.models.matchinggan.generator import GeneratorNetwork, restore_set_axis

_KEY_IMAGE_SIZE = 8
_REUSE_PENALTY = 100.0  # Ranks a selected input below the unselected ones, but above padding.
# The planning resolution is fixed, so larger training images would only slow the discriminator.
_MAX_TRAINING_SIZE = 64
_MIN_FRACTION_WEIGHT = 100


class SelectedInput(NamedTuple):
    """One input for each sample."""

    one_hot: tf.Tensor  # float32 [set, sample, input]
    index: tf.Tensor  # float32 [set * sample, 1, 1, 1], into the inputs of all sets

    def gather(self, values: tf.Tensor) -> tf.Tensor:
        """Maps [set * input, ...] to [set * sample, ...]."""
        return tf.gather(values, tf.cast(tf.reshape(self.index, [-1]), tf.int32))

    def sample_grid(self, images: tf.Tensor, grid: tf.Tensor) -> tf.Tensor:
        """Samples [set * input, size, size, channels] at `grid`, and returns planes."""
        return sample_grid(images, self.index, grid)


def select_top_inputs(
    keys: tf.Tensor, mask: tf.Tensor, noise: tf.Tensor, count: int
) -> list[SelectedInput]:
    """Ranks the inputs by Eq. 1, on keys that are centered on their set's mean.

    Args:
        keys: float32 [set, input, key].
        mask: float32 [set, input], 1 for an image and 0 for padding.
        noise: z of Eq. 1, float32 [set, sample, key].
        count: The number of inputs to select. If a set has fewer, some are repeated.

    Returns:
        The selections, best first.
    """
    set_count, input_count = shape_of(mask)
    mean_keys = tf.expand_dims(compute_masked_mean(keys, tf.expand_dims(mask, -1), 1), 1)
    scores = l2_normalize(noise) @ tf.transpose(l2_normalize(keys - mean_keys), [0, 2, 1])
    scores = mask_logits(scores, tf.expand_dims(mask, 1))
    # Indices are floats, since the GPU delegate has few int32 ops.
    input_indices = tf.reshape(tf.cast(tf.range(input_count), tf.float32), [1, 1, -1])
    set_offsets = tf.reshape(tf.cast(tf.range(set_count) * input_count, tf.float32), [-1, 1, 1])
    selections = []
    for _ in range(count):
        is_best = tf.cast(scores >= tf.reduce_max(scores, 2, keepdims=True), tf.float32)
        index = tf.reduce_max(is_best * input_indices, 2, keepdims=True)  # Identical inputs tie.
        one_hot = tf.nn.relu(1 - tf.abs(input_indices - index))
        selections.append(SelectedInput(one_hot, tf.reshape(index + set_offsets, [-1, 1, 1, 1])))
        scores -= _REUSE_PENALTY * one_hot
    return selections


def compute_input_coefficients(
    selections: Sequence[SelectedInput], fractions: Sequence[tf.Tensor]
) -> tf.Tensor:
    """Computes the coefficients of Eq. 7 for a batch with one sample in each set.

    Args:
        selections: The fused inputs.
        fractions: The fraction of the sample that comes from each, float32 [set, 1, 1, 1].

    Returns:
        float32 [set, input], without a gradient.
    """
    terms = [
        selection.one_hot[:, 0] * tf.reshape(fraction, [-1, 1])
        for selection, fraction in zip(selections, fractions, strict=True)
    ]
    return tf.stop_gradient(sum(terms))


def make_cosine_basis(size: int, order: int) -> np.ndarray:
    """Makes the lowest frequencies of the 2-D cosine transform, float32 [order**2, size**2]."""
    basis = np.cos(np.pi * np.arange(order)[:, None] * (np.arange(size) + 0.5) / size)
    return np.kron(basis, basis).astype(np.float32)


def downsample_images(images: tf.Tensor, size: int) -> tf.Tensor:
    """Applies `downsample` to channels-last images."""
    return to_channels_last(downsample(to_channels_first(images), size))


def prepare_training_images(images: tf.Tensor) -> tf.Tensor:
    """Limits [set, input, size, size, channels] to the training resolution."""
    if images.shape[2] <= _MAX_TRAINING_SIZE:
        return images
    return restore_set_axis(
        downsample_images(merge_leading_axes(images, 2), _MAX_TRAINING_SIZE), images
    )


class FusingGenerator(GeneratorNetwork):
    """Base class of the generators that align their inputs and resample their pixels.

    Args:
        channels: The images' channel count.
        widths: The filter counts of the alignment network.
        key_size: The length of z in Eq. 1, which is the start of each noise vector.
        variation: The scale of the random crops or warps.
        min_source_fraction: The fraction of a sample that training requires from each fused input.
    """

    thumbnail_size: ClassVar[int]
    search_steps: ClassVar[tuple[SearchStep, ...]]
    sharpening: ClassVar[float]

    def __init__(
        self,
        *,
        channels: int,
        widths: Sequence[int],
        key_size: int,
        variation: float,
        min_source_fraction: float,
    ) -> None:
        super().__init__()
        self.key_size = key_size
        self.variation = variation
        self.min_source_fraction = min_source_fraction
        self.alignment = Alignment(widths, self.search_steps)
        # A ranking has no gradient, so the keys are a fixed random projection of the pixels.
        self.projection = self.add_weight(
            (_KEY_IMAGE_SIZE**2 * channels, key_size),
            keras.initializers.RandomNormal(stddev=0.1),
            trainable=False,
            autocast=False,
            name="projection",
        )

    @classmethod
    def from_model_config(cls, config: FusingConfig) -> Self:
        with use_dtype_policy("float32"):  # bfloat16 is too coarse for coordinates.
            return cls(
                channels=config.preprocessing.channels,
                widths=config.model.widths,
                key_size=config.model.noise_size,
                variation=config.model.variation,
                min_source_fraction=config.training.second_share,
            )

    def encode(self, images: tf.Tensor) -> Tensors:
        encoded = self.encode_images(merge_leading_axes(images, 2))
        return {name: restore_set_axis(values, images) for name, values in encoded.items()}

    def encode_images(self, images: tf.Tensor) -> Tensors:
        """Does the work of `encode` on [image, size, size, channels]."""
        thumbnails = downsample(to_channels_first(images), self.thumbnail_size)
        return {
            "keys": flatten_maps(downsample(thumbnails, _KEY_IMAGE_SIZE)) @ self.projection,
            "features": self.alignment(thumbnails),
            "thumbnail": to_channels_last(thumbnails),
            "pixels": apply_sharpening(images, self.sharpening),
        }

    def select_inputs(
        self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor, count: int
    ) -> tuple[list[SelectedInput], Tensors, tf.Tensor]:
        """Selects `count` inputs for each sample. The other arguments are those of `decode`.

        Returns:
            The selections; the tensors that they index, [set * input, ...]; and the noise after
            z, [set * sample, total_noise_size - key_size].
        """
        z, other_noise = tf.split(noise, [self.key_size, noise.shape[-1] - self.key_size], 2)
        selections = select_top_inputs(encoded["keys"], mask, z, count)
        flat_encoded = {name: merge_leading_axes(values, 2) for name, values in encoded.items()}
        return selections, flat_encoded, merge_leading_axes(other_noise, 2)

    def compute_hinge_loss(self, source_fraction: tf.Tensor) -> tf.Tensor:
        """Penalizes a fraction below the minimum. Every other loss favors a copy of one input."""
        deficit = tf.nn.relu(self.min_source_fraction - source_fraction)
        return _MIN_FRACTION_WEIGHT * tf.reduce_mean(tf.square(deficit))
