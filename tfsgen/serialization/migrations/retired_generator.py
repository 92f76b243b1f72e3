"""The generators of 0.1.0 to 0.3.0 that match no current design. Only stored runs use them."""

from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.ops import (
    compute_masked_mean,
    flatten_maps,
    l2_normalize,
    mask_logits,
    merge_leading_axes,
)
from tfsgen.layers.signature import Tensors
from tfsgen.models.matchinggan.deformation import Deformation, make_blurred_thumbnails
from tfsgen.models.matchinggan.generator import GeneratorNetwork, GeneratorOutput, restore_set_axis
from tfsgen.models.matchinggan.losses import compute_reconstruction_loss
from tfsgen.models.matchinggan.model import MatchingGAN
from tfsgen.models.matchinggan.paper import fuse_inputs, sample_random_coefficients
from tfsgen.models.matchinggan.unet import INFERENCE, CallMode, Decoder, Encoder, UNetSpec
from tfsgen.serialization.migrations.appearance import Appearance
from tfsgen.serialization.migrations.configs import RetiredGeneratorConfig, read_config
from tfsgen.serialization.migrations.retired_warps import warp_bicubic, warp_feature_maps
from tfsgen.serialization.migrations.retouching import RetouchingDecoder, compute_residual_loss


class _RetiredMatching(ContainerLayer):
    """Eq. 1 with a temperature, and optionally on keys that are centered on their set's mean."""

    def __init__(self, key_size: int, temperature: float, center_keys: bool) -> None:
        super().__init__(dtype="float32", name="matching")
        self.temperature = temperature
        self.center_keys = center_keys
        # Without a bias, z and -z select opposite inputs, so no input is always selected.
        self.noise_encoder = keras.layers.Dense(
            key_size, use_bias=not center_keys, dtype="float32", name="noise_encoder"
        )

    def call(self, keys: tf.Tensor, input_mask: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        if self.center_keys:
            keys -= compute_masked_mean(keys, input_mask[..., None], 1)[:, None]
        queries = l2_normalize(self.noise_encoder(noise))
        cosines = tf.matmul(queries, l2_normalize(keys), transpose_b=True)
        return tf.nn.softmax(mask_logits(cosines / self.temperature, input_mask[:, None]))


class _Rendering(NamedTuple):
    samples: tf.Tensor
    coefficients: tf.Tensor  # Of the features, [set, sample, input].
    pixel_coefficients: tf.Tensor  # Of the pixels and the thumbnails.
    warped_input: tf.Tensor | None  # With `pixel_skip`.
    field: tf.Tensor | None  # With a `deformation_size`.


class _RetiredOutput(NamedTuple):
    """The fields of `GeneratorOutput`, and the images that Eq. 7 compares a sample with."""

    samples: tf.Tensor
    real_images: tf.Tensor
    coefficients: tf.Tensor
    reconstruction_loss: tf.Tensor
    auxiliary_losses: Tensors
    reference_images: tf.Tensor


class _RetiredGenerator(GeneratorNetwork):
    """The paper's U-Net, with any combination of a warp, a residual decoder and color changes."""

    def __init__(self, config: RetiredGeneratorConfig) -> None:
        super().__init__()
        self.options = options = config.model
        spec = UNetSpec.from_config(config)
        self.encoder = Encoder(spec, name="encoder")
        if not options.shared_encoder:
            self.matching_encoder = Encoder(spec, name="matching_encoder")
        self.matching = (
            sample_random_coefficients
            if options.coefficients == "random"
            else _RetiredMatching(
                spec.key_size, options.temperature, options.coefficients == "centred"
            )
        )
        if options.deformation_size:
            self.deformation = Deformation(options.deformation_size, name="deformation")
            self.auxiliary_loss_names += ("deformation",)
        if options.photos:
            self.appearance = Appearance(config.preprocessing.channels, name="appearance")
            self.auxiliary_loss_names += ("appearance",)
        self.decoder = RetouchingDecoder(spec) if options.pixel_skip else Decoder(spec)

    def encode(self, images: tf.Tensor, mode: CallMode = INFERENCE) -> Tensors:
        flat_images = merge_leading_axes(images, 2)
        encoded = self.encoder(flat_images, mode=mode)
        if not self.options.shared_encoder:
            encoded["matching_level"] = self.matching_encoder(flat_images, mode=mode)["level_0"]
        if self.options.deformation_size:
            encoded["thumbnail"] = make_blurred_thumbnails(flat_images)
        if self.options.pixel_skip:
            encoded["pixels"] = flat_images
        return {name: restore_set_axis(values, images) for name, values in encoded.items()}

    def decode(self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        samples = self._render(encoded, mask, noise, INFERENCE).samples
        if not self.options.photos:
            return samples
        _, _, appearance_noise = self._split_noise(noise)
        return self.appearance(samples, merge_leading_axes(appearance_noise, 2))

    def run_episode(self, episode: Episode, mode: CallMode) -> Any:
        options = self.options
        images, mask = episode.support[:, 0], episode.support_mask[:, 0]
        rendering = self._render(self.encode(images, mode), mask, episode.noise, mode)
        samples, coefficients = rendering.samples, rendering.coefficients[:, 0]

        references = images
        if options.deformation_size and not options.pixel_skip:
            fields = tf.repeat(rendering.field, images.shape[1], 0)
            warped = warp_feature_maps(merge_leading_axes(images, 2), fields, options.reflect_edges)
            references = restore_set_axis(warped, images)
        if options.pixel_skip:
            reconstruction_loss = compute_residual_loss(rendering.warped_input, samples)
        else:
            reconstruction_loss = compute_reconstruction_loss(coefficients, references, samples)

        losses = {}
        blends = tf.stop_gradient(fuse_inputs(rendering.pixel_coefficients, images))
        if options.deformation_size:
            _, codes, _ = self._split_noise(episode.noise[:, 0])
            targets = episode.query[:, 0, 0]
            losses["deformation"] = self.deformation.compute_loss(blends, targets, codes)
        if options.photos:
            losses["appearance"] = self.appearance.compute_loss(blends, episode.query[:, 0, 0])
        return _RetiredOutput(
            samples, images, coefficients, reconstruction_loss, losses, references
        )

    def _split_noise(self, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns z of Eq. 1, the deformation's code, and the appearance's noise."""
        code_start = self.options.noise_size
        code_stop = code_start + self.options.deformation_size
        return noise[..., :code_start], noise[..., code_start:code_stop], noise[..., code_stop:]

    def _render(
        self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor, mode: CallMode
    ) -> _Rendering:
        options = self.options
        z, codes, _ = self._split_noise(noise)
        keys = flatten_maps(encoded.get("matching_level", encoded["level_0"]))
        coefficients = self.matching(keys, mask, z)
        pixel_coefficients = (
            _select_best_match(coefficients) if options.pixel_skip else coefficients
        )
        levels = [fuse_inputs(coefficients, encoded[name]) for name in self.encoder.level_names]
        field = None
        if options.deformation_size:
            thumbnails = fuse_inputs(pixel_coefficients, encoded["thumbnail"])
            field = tf.stop_gradient(self.deformation(merge_leading_axes(codes, 2), thumbnails))
            levels = [warp_feature_maps(level, field, options.reflect_edges) for level in levels]
        if not options.pixel_skip:
            samples = self.decoder(levels, mode=mode)
            return _Rendering(samples, coefficients, pixel_coefficients, None, field)
        pixels = fuse_inputs(pixel_coefficients, encoded["pixels"])
        if field is not None:
            pixels = warp_bicubic(pixels, field, options.reflect_edges)
        samples = self.decoder(levels, pixels, mode=mode)
        return _Rendering(samples, coefficients, pixel_coefficients, pixels, field)


def _select_best_match(coefficients: tf.Tensor) -> tf.Tensor:
    """Puts all weight on the largest coefficient, and divides it equally between ties."""
    is_best = tf.cast(coefficients >= tf.reduce_max(coefficients, -1, keepdims=True), tf.float32)
    return is_best / tf.reduce_sum(is_best, -1, keepdims=True)


@keras.saving.register_keras_serializable("tfsgen.migrations")
class RetiredMatchingGAN(MatchingGAN):
    """MatchingGAN with a generator of 0.1.0 to 0.3.0.

    Args:
        config: From `read_config`.
    """

    config: RetiredGeneratorConfig

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        upgraded: Any = read_config(config)
        return cls(upgraded)

    def create_generator(self) -> GeneratorNetwork:
        return _RetiredGenerator(self.config)

    def update_generator(self, episode: Episode, output: Any, tape: tf.GradientTape) -> Tensors:
        """Matches the features of the reference images, which may be the warped inputs."""
        *fields, reference_images = output
        output = GeneratorOutput(*fields)._replace(real_images=reference_images)
        return super().update_generator(episode, output, tape)
