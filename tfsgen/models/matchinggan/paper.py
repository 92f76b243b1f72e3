"""The generator of Hong et al., "MatchingGAN: Matching-based Few-shot Image Generation".

Noise determines a matching coefficient for each input (Eq. 1). The inputs' features are fused
with those coefficients (Eq. 2) and decoded (Eq. 3).
"""

from typing import Self

import keras
import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.ops import flatten_maps, l2_normalize, mask_logits, merge_leading_axes, shape_of
from tfsgen.layers.signature import Tensors
from tfsgen.models.matchinggan.config import PaperConfig
from tfsgen.models.matchinggan.generator import GeneratorNetwork, GeneratorOutput, restore_set_axis
from tfsgen.models.matchinggan.losses import compute_reconstruction_loss
from tfsgen.models.matchinggan.unet import INFERENCE, CallMode, Decoder, Encoder, UNetSpec


class Matching(ContainerLayer):
    """Eq. 1: a softmax over the cosines between the projected noise and each input's key.

    Args:
        key_size: The length of a key.
    """

    def __init__(self, key_size: int) -> None:
        super().__init__(dtype="float32", name="matching")
        self.noise_encoder = keras.layers.Dense(key_size, dtype="float32", name="noise_encoder")

    def call(self, keys: tf.Tensor, input_mask: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        """Takes and returns the same tensors as `sample_random_coefficients`."""
        queries = l2_normalize(self.noise_encoder(noise))
        cosines = tf.matmul(queries, l2_normalize(keys), transpose_b=True)
        return tf.nn.softmax(mask_logits(cosines, input_mask[:, None]))


def sample_random_coefficients(
    keys: tf.Tensor, input_mask: tf.Tensor, noise: tf.Tensor
) -> tf.Tensor:
    """Replaces Eq. 1 with normalized uniform draws, as in the ablation of Table 5.

    For standard normal a and b, exp(-(a^2 + b^2) / 2) is uniform on (0, 1].

    Args:
        keys: [set, input, key]. Only the input count is used.
        input_mask: float32 [set, input], 1 for an image and 0 for padding.
        noise: Standard normal values, float32 [set, sample, noise].

    Returns:
        float32 [set, sample, input], which sums to 1 over the inputs.
    """
    pair_count = noise.shape[-1] // 2
    squares = noise * noise
    log_uniform = -(squares[..., :pair_count] + squares[..., pair_count : 2 * pair_count]) / 2
    logits = tf.gather(log_uniform, tf.range(shape_of(keys)[1]) % pair_count, axis=2)
    return tf.nn.softmax(mask_logits(logits, input_mask[:, None]))


def fuse_inputs(coefficients: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Computes Eq. 2, the weighted sum over each set's inputs.

    Args:
        coefficients: float32 [set, sample, input].
        values: [set, input, ...], of any float dtype.

    Returns:
        [set * sample, ...], of the dtype of `values`.
    """
    set_count, input_count, *value_shape = shape_of(values)
    flat_values = tf.reshape(values, [set_count, input_count, values.shape[2:].num_elements()])
    return tf.reshape(tf.cast(coefficients, values.dtype) @ flat_values, [-1, *value_shape])


class PaperGenerator(GeneratorNetwork):
    """A U-Net that fuses its inputs' features between the encoder and the decoder.

    Args:
        spec: The U-Net's hyperparameters.
        shared_encoder: Whether Eq. 1 takes its keys from the U-Net's encoder or from a second one.
        random_coefficients: Whether to replace Eq. 1 with random coefficients.
    """

    def __init__(self, spec: UNetSpec, shared_encoder: bool, random_coefficients: bool) -> None:
        super().__init__()
        self.encoder = Encoder(spec, name="encoder")  # E_psi
        # E_phi
        self.matching_encoder = None if shared_encoder else Encoder(spec, name="matching_encoder")
        self.matching = (
            sample_random_coefficients if random_coefficients else Matching(spec.key_size)
        )
        self.decoder = Decoder(spec)

    @classmethod
    def from_model_config(cls, config: PaperConfig) -> Self:
        return cls(
            UNetSpec.from_config(config),
            shared_encoder=config.model.shared_encoder,
            random_coefficients=config.model.coefficients == "random",
        )

    def encode(self, images: tf.Tensor, mode: CallMode = INFERENCE) -> Tensors:
        flat_images = merge_leading_axes(images, 2)
        encoded = self.encoder(flat_images, mode=mode)
        if self.matching_encoder is not None:
            encoded["matching_level"] = self.matching_encoder(flat_images, mode=mode)["level_0"]
        return {name: restore_set_axis(level, images) for name, level in encoded.items()}

    def decode(self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        return self._render(encoded, self._compute_coefficients(encoded, mask, noise), INFERENCE)

    def run_episode(self, episode: Episode, mode: CallMode) -> GeneratorOutput:
        images, mask = episode.support[:, 0], episode.support_mask[:, 0]
        encoded = self.encode(images, mode)
        coefficients = self._compute_coefficients(encoded, mask, episode.noise)
        samples = self._render(encoded, coefficients, mode)
        reconstruction_loss = compute_reconstruction_loss(coefficients[:, 0], images, samples)
        return GeneratorOutput(samples, images, coefficients[:, 0], reconstruction_loss, {})

    def _compute_coefficients(
        self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor
    ) -> tf.Tensor:
        keys = flatten_maps(encoded.get("matching_level", encoded["level_0"]))
        return self.matching(keys, mask, noise)  # Eq. 1

    def _render(self, encoded: Tensors, coefficients: tf.Tensor, mode: CallMode) -> tf.Tensor:
        levels = [fuse_inputs(coefficients, encoded[name]) for name in self.encoder.level_names]
        return self.decoder(levels, mode=mode)  # Eq. 3
