"""The default generator for photos. It aligns two inputs and joins them along a seam.

The second input's coefficient is 0 or 1 except in a narrow band, since a wide blend causes
ghosting. Noise proposes the seam. A network moves it, and warps the second input to meet the
first. Eq. 4 then penalizes only the difference along the seam, and the discriminator penalizes
the remaining artifacts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers.ops import clip_to_unit_range, shape_of
from tfsgen.layers.resampling import (
    AffineTransform,
    apply_gaussian_blur,
    filter_rows_and_transpose,
    make_identity_grid,
    rotate_90,
    sample_grid,
    sum_spatial,
    to_channels_first,
    to_channels_last,
    upsample_bilinear,
)
from tfsgen.layers.signature import Tensors
from tfsgen.models.matchinggan.alignment import (
    SearchStep,
    SmallUNet,
    clip_softly,
    compute_correlation_loss,
    compute_local_mean,
    compute_smoothness_loss,
)
from tfsgen.models.matchinggan.fusion import (
    FusingGenerator,
    SelectedInput,
    compute_input_coefficients,
    make_cosine_basis,
    prepare_training_images,
)
from tfsgen.models.matchinggan.generator import GeneratorOutput, restore_set_axis
from tfsgen.models.matchinggan.unet import CallMode

# Lengths and blur sigmas are fractions of the image size.
_THUMBNAIL_SIZE = 32
_CENTER_RADIUS = 0.25
_NOISE_SIZES = (5, 1, 9)  # For the crop, the exposure and the seam.

# The limits of the random crop, at a variation of 1.
_MAX_ROTATION = 0.2  # In radians.
_MAX_LOG_ASPECT_RATIO = 0.1
_MAX_LOG_ZOOM = 0.25
_CROP_NOISE_SCALE = 0.8

_EXPOSURE_BIAS = -0.5  # The logit of a median sample's position between the inputs' exposures.
_EXPOSURE_STRENGTH = 0.7  # The fraction of the difference in log brightness that is removed.
_BRIGHTNESS_OFFSET = 1.05  # Makes levels in [-1, 1] positive.
_MAX_COLOR_DISTANCE = 0.3  # A larger difference is content, and is not corrected.
_COLOR_SIGMA = 0.15

_SEAM_WIDTH = 0.035
_SEAM_BASIS_WEIGHTS = np.array([1, 0.4, 1, 0.6, 0.3, 0.4, 0.3, 0.2, 1.5], np.float32)[:, None]
_MAX_PROPOSAL_LEVEL = 2
_MAX_LEVEL_CHANGE = 2.5  # Above the proposal's limit, so that the network can override it.
_LEVEL_CHANGE_SIGMA = 0.025
_GRADIENT_SIGMA = 0.03
_MIN_SQUARED_GRADIENT = 0.1
_MAX_SEAM_DISTANCE = 0.2
_OCCLUSION_SHIFT = 0.05  # Moves the seam in favor of the brighter input, so it follows edges.
_MAX_FLOW = 0.05
_FLOW_SIGMA = 0.06
# These bring two inputs of the seam network to the range of the others.
_DIFFERENCE_INPUT_SCALE = 3
_MARGIN_INPUT_SCALE = 10

_SMOOTHNESS_WEIGHT = 10
_CROP_RECOVERY_WEIGHT = 50
_COARSE_SEAM_WEIGHT = 0.25


def _make_center_window(size: int) -> np.ndarray:
    """Makes Gaussian weights [1, 1, size, size] that sum to 1 and favor a centered subject."""
    squared_radii = (make_identity_grid(size) ** 2).sum(1, keepdims=True)
    weights = np.exp(-squared_radii / (2 * _CENTER_RADIUS**2))
    return np.asarray(weights / weights.sum())


_PIXEL_WINDOW = _make_center_window(_THUMBNAIL_SIZE)
_DESCRIPTOR_WINDOW = _make_center_window(_THUMBNAIL_SIZE // 2)
_IS_CENTER = np.abs(make_identity_grid(_THUMBNAIL_SIZE)).max(1, keepdims=True) < _CENTER_RADIUS
_CENTER_WEIGHTS = _IS_CENTER / np.float32(_IS_CENTER.sum())  # They average the central square.


def _make_seam_basis() -> np.ndarray:
    """Makes [9, pixel]: eight cosines and a cone, each with zero mean over the central square."""
    cone = np.hypot(*make_identity_grid(_THUMBNAIL_SIZE)[0]).reshape(1, -1)
    basis = np.concatenate([make_cosine_basis(_THUMBNAIL_SIZE, 3)[1:], cone])
    is_center = _IS_CENTER.ravel()
    basis -= basis[:, is_center].mean(1, keepdims=True)
    return np.asarray(_SEAM_BASIS_WEIGHTS * basis / basis[:, is_center].std(1, keepdims=True))


def make_crop_transform(parameters: tf.Tensor, variation: float) -> AffineTransform:
    """Makes a rotated crop that lies inside its image.

    Args:
        parameters: float32 [sample, 5, 1, 1], in (-1, 1): rotation, aspect ratio, zoom, and the
            y and x translation.
        variation: The scale of the limits on rotation, aspect ratio and zoom.
    """
    rotation, aspect_ratio, zoom, translation = tf.split(parameters, [1, 1, 1, 2], 1)
    angle = variation * _MAX_ROTATION * rotation
    y_axis = tf.concat([tf.cos(angle), tf.sin(angle)], 1)
    x_axis = rotate_90(y_axis) * tf.exp(variation * _MAX_LOG_ASPECT_RATIO * aspect_ratio)
    bounding_box = tf.abs(y_axis) + tf.abs(x_axis)
    crop_size = tf.exp(-variation * _MAX_LOG_ZOOM * (zoom + 1) / 2)
    scale = crop_size / tf.reduce_max(bounding_box, 1, keepdims=True)
    translation = translation * (1 - bounding_box * scale) / 2
    return AffineTransform(y_axis * scale, x_axis * scale, translation)


def compute_seam_loss(coefficient: tf.Tensor, difference: tf.Tensor) -> tf.Tensor:
    """Computes Eq. 4 for two inputs. With coefficient a, each adds a (1 - a) |difference|."""
    return tf.reduce_mean(2 * coefficient * (1 - coefficient) * tf.abs(difference))


def _compute_signed_distance(levels: tf.Tensor) -> tf.Tensor:
    """Estimates the distance to the zero level set, so that every seam has the same width."""
    derivative = np.gradient(np.eye(_THUMBNAIL_SIZE, dtype=np.float32), 1 / _THUMBNAIL_SIZE, axis=1)
    x_gradient = tf.transpose(filter_rows_and_transpose(levels, derivative), [0, 1, 3, 2])
    y_gradient = filter_rows_and_transpose(tf.transpose(levels, [0, 1, 3, 2]), derivative)
    squared_gradient = y_gradient * y_gradient + x_gradient * x_gradient
    squared_gradient = apply_gaussian_blur(squared_gradient, _GRADIENT_SIGMA)
    return levels * tf.math.rsqrt(squared_gradient + _MIN_SQUARED_GRADIENT)


def _compute_gains(thumbnails: Sequence[tf.Tensor], fraction: tf.Tensor) -> list[tf.Tensor]:
    """Computes the gains that move two images to one brightness, `fraction` toward the second's."""
    first, second = (
        sum_spatial(tf.reduce_mean(planes, 1, keepdims=True) * _PIXEL_WINDOW) + _BRIGHTNESS_OFFSET
        for planes in thumbnails
    )
    log_ratio = _EXPOSURE_STRENGTH * (tf.math.log(second) - tf.math.log(first))
    return [tf.exp(fraction * log_ratio), tf.exp((fraction - 1) * log_ratio)]


def _apply_gain(planes: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
    """Scales levels about black, which is -1."""
    return planes * gain + (gain - 1)


class _Seam(NamedTuple):
    """How two crops are joined. Each field is [sample, channels, size, size]."""

    distance: tf.Tensor  # The signed distance from the seam, positive on the second input's side.
    flow: tf.Tensor  # Added to the second input's sampling grid.
    color_offset: tf.Tensor  # Added to the second input's colors.


class _SplicePlan(NamedTuple):
    """A batch of samples before rendering. Each list has one entry for each of the two inputs."""

    selections: list[SelectedInput]
    encoded: Tensors  # [set * input, ...]
    first_to_second: AffineTransform
    crops: list[AffineTransform]
    cropped_thumbnails: list[tf.Tensor]
    gains: list[tf.Tensor]
    seam: _Seam  # At the thumbnail size.


class SplicingGenerator(FusingGenerator):
    """Generates photos. It takes the arguments of `FusingGenerator`.

    A noise vector holds z of Eq. 1, 5 values for the crop, 1 for the exposure and 9 for the seam.
    """

    auxiliary_loss_names = ("second_source", "alignment", "bending")
    thumbnail_size = _THUMBNAIL_SIZE
    sharpening = 0.1
    search_steps = (SearchStep(0.25), SearchStep(0.15), SearchStep(0.08))

    def __init__(self, *, widths: Sequence[int], **kwargs: Any) -> None:
        super().__init__(widths=widths, **kwargs)
        half_widths = [width // 2 for width in widths]
        self.seam = SmallUNet(half_widths, 3, stride=1, head_initializer="zeros", name="seam")

    def decode(self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        samples, _, _ = _render(self._compute_plan(encoded, mask, noise))
        return samples

    def run_episode(self, episode: Episode, mode: CallMode) -> GeneratorOutput:
        images = prepare_training_images(episode.support[:, 0])
        plan = self._compute_plan(self.encode(images), episode.support_mask[:, 0], episode.noise)
        samples, coefficient, difference = _render(plan)
        seam_loss = compute_seam_loss(coefficient, difference)
        # A sigmoid with the slope of the rendered coefficient, and a gradient everywhere.
        smooth_coefficient = tf.sigmoid(4 * plan.seam.distance / _SEAM_WIDTH)
        second_fraction = sum_spatial(smooth_coefficient * _CENTER_WEIGHTS)
        fractions = [1 - second_fraction, second_fraction]
        return GeneratorOutput(
            samples=samples,
            real_images=restore_set_axis(_crop_inputs(plan, shape_of(images)[1]), images),
            coefficients=compute_input_coefficients(plan.selections, fractions),
            reconstruction_loss=seam_loss + _COARSE_SEAM_WEIGHT * _compute_coarse_seam_loss(plan),
            auxiliary_losses={
                "second_source": self.compute_hinge_loss(tf.minimum(fractions[1], fractions[0])),
                "bending": _SMOOTHNESS_WEIGHT * compute_smoothness_loss(plan.seam.flow),
                "alignment": self._compute_alignment_loss(plan),
            },
        )

    def _compute_plan(self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor) -> _SplicePlan:
        selections, encoded, noise = self.select_inputs(encoded, mask, noise, 2)
        crop_noise, exposure_noise, seam_noise = tf.split(noise, _NOISE_SIZES, 1)
        crop_parameters = tf.reshape(tf.tanh(_CROP_NOISE_SCALE * crop_noise), [-1, 5, 1, 1])
        first_crop = make_crop_transform(crop_parameters, self.variation)
        descriptors = [selection.gather(encoded["features"]) for selection in selections]
        first_to_second = self.alignment.estimate_similarity_transform(
            descriptors[0], descriptors[1], _DESCRIPTOR_WINDOW
        )
        # Only the alignment loss trains the alignment.
        second_crop = AffineTransform(*map(tf.stop_gradient, first_to_second)).compose(first_crop)
        crops = [first_crop, second_crop]

        grids = [crop.make_grid(_THUMBNAIL_SIZE) for crop in crops]
        thumbnails = [
            selection.sample_grid(encoded["thumbnail"], grid)
            for selection, grid in zip(selections, grids, strict=True)
        ]
        exposure = tf.reshape(tf.sigmoid(exposure_noise + _EXPOSURE_BIAS), [-1, 1, 1, 1])
        gains = _compute_gains(thumbnails, exposure)
        first, second = map(_apply_gain, thumbnails, gains, strict=True)
        seam = self._predict_seam(first, second, grids[1], seam_noise)
        return _SplicePlan(selections, encoded, first_to_second, crops, thumbnails, gains, seam)

    def _predict_seam(
        self, first: tf.Tensor, second: tf.Tensor, second_grid: tf.Tensor, noise: tf.Tensor
    ) -> _Seam:
        """Takes two aligned thumbnails, the grid at which the second was sampled, and noise."""
        squared_distance = tf.reduce_mean(tf.square(first - second), 1, keepdims=True)
        similarity = tf.exp(-squared_distance / _MAX_COLOR_DISTANCE**2)
        color_offset = compute_local_mean(first - second, similarity, _COLOR_SIGMA)
        second += color_offset

        proposal = tf.reshape(noise @ _make_seam_basis(), [-1, 1, *first.shape[2:]])
        proposal *= tf.math.rsqrt(sum_spatial(proposal * proposal * _CENTER_WEIGHTS) + 1e-3)
        proposal = tf.tanh(proposal / _MAX_PROPOSAL_LEVEL)
        # Positive where the grid is more than a seam's width inside the second input.
        margin = 0.5 - _SEAM_WIDTH - tf.reduce_max(tf.abs(second_grid), 1, keepdims=True)
        network_inputs = [
            first,
            second,
            _DIFFERENCE_INPUT_SCALE * tf.reduce_mean(tf.abs(second - first), 1, keepdims=True),
            proposal,
            tf.tanh(_MARGIN_INPUT_SCALE * margin),
        ]
        level_change, flow = tf.split(tf.tanh(self.seam(tf.concat(network_inputs, 1))), [1, 2], 1)

        level_change = _MAX_LEVEL_CHANGE * apply_gaussian_blur(level_change, _LEVEL_CHANGE_SIGMA)
        distance = _compute_signed_distance(_MAX_PROPOSAL_LEVEL * proposal + level_change)
        distance = tf.minimum(distance, margin + _SEAM_WIDTH)  # The second input ends there.
        return _Seam(
            distance=clip_softly(distance, _MAX_SEAM_DISTANCE),
            flow=_MAX_FLOW * apply_gaussian_blur(flow, _FLOW_SIGMA),
            color_offset=color_offset,
        )

    def _compute_alignment_loss(self, plan: _SplicePlan) -> tf.Tensor:
        """Adds an unsupervised loss on the two inputs to a supervised one on the known crop."""
        first, second = plan.selections
        thumbnails = plan.encoded["thumbnail"]
        aligned = second.sample_grid(thumbnails, plan.first_to_second.make_grid(_THUMBNAIL_SIZE))
        correlation_loss = compute_correlation_loss(
            to_channels_first(first.gather(thumbnails)), aligned, _PIXEL_WINDOW
        )
        estimated_crop = self.alignment.estimate_similarity_transform(
            self.alignment(plan.cropped_thumbnails[0]),
            first.gather(plan.encoded["features"]),
            _DESCRIPTOR_WINDOW,
        )
        error = estimated_crop.make_grid(_THUMBNAIL_SIZE) - plan.crops[0].make_grid(_THUMBNAIL_SIZE)
        return correlation_loss + _CROP_RECOVERY_WEIGHT * tf.reduce_mean(tf.square(error))


def _render(plan: _SplicePlan) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the samples; then, as planes, the second input's coefficient and its difference."""
    pixels = plan.encoded["pixels"]
    size = shape_of(pixels)[1]
    channel_counts = [planes.shape[1] for planes in plan.seam]
    seam = _Seam(*tf.split(upsample_bilinear(tf.concat(plan.seam, 1), size), channel_counts, 1))
    first = plan.selections[0].sample_grid(pixels, plan.crops[0].make_grid(size))
    first = _apply_gain(first, plan.gains[0])
    difference = _sample_second_input(plan, pixels, seam) - first
    distance = seam.distance + _OCCLUSION_SHIFT * tf.reduce_mean(difference, 1, keepdims=True)
    # A linear ramp from 0 to 1 across the seam.
    coefficient = tf.nn.relu6(distance * (6 / _SEAM_WIDTH) + 3) * (1 / 6)
    samples = to_channels_last(clip_to_unit_range(first + coefficient * difference))  # Eq. 2
    return samples, coefficient, difference


def _sample_second_input(plan: _SplicePlan, images: tf.Tensor, seam: _Seam) -> tf.Tensor:
    """Crops, warps and color-corrects the second input. `seam` has the size of `images`."""
    grid = plan.crops[1].make_grid(shape_of(images)[1]) + seam.flow
    planes = plan.selections[1].sample_grid(images, grid)
    return _apply_gain(planes, plan.gains[1]) + seam.color_offset


def _compute_coarse_seam_loss(plan: _SplicePlan) -> tf.Tensor:
    """Computes Eq. 4 on the thumbnails with a wider seam, whose gradient has a longer range."""
    first = _apply_gain(plan.cropped_thumbnails[0], plan.gains[0])
    second = _sample_second_input(plan, plan.encoded["thumbnail"], plan.seam)
    return compute_seam_loss(tf.sigmoid(plan.seam.distance / _SEAM_WIDTH), second - first)


def _crop_inputs(plan: _SplicePlan, inputs_per_set: int) -> tf.Tensor:
    """Crops every input as its set's sample. The discriminator would otherwise detect the crop."""
    pixels = plan.encoded["pixels"]
    image_count, size = shape_of(pixels)[:2]
    image_indices = tf.reshape(tf.range(image_count), [-1, 1, 1, 1])
    grids = tf.repeat(plan.crops[0].make_grid(size), inputs_per_set, 0)
    return to_channels_last(clip_to_unit_range(sample_grid(pixels, image_indices, grids)))
