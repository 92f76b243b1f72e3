"""The default generator for drawings.

It aligns three inputs, interpolates their stroke positions, and warps one input to the result.
Blending pixels would double the strokes, so Eq. 2 is applied to displacements. Noise proposes each
input's coefficients. A network lowers them where that input's strokes have no counterpart
(Eq. 4), and restores the stroke contrast that the warp has reduced.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers.ops import clip_to_unit_range, shape_of
from tfsgen.layers.replicas import average_over_replicas
from tfsgen.layers.resampling import (
    Size,
    apply_gaussian_blur,
    compute_pixel_centers,
    downsample,
    make_identity_grid,
    sum_spatial,
    to_channels_first,
    to_channels_last,
    upsample_bilinear,
)
from tfsgen.layers.signature import Tensors
from tfsgen.layers.warp import make_interpolation_matrix
from tfsgen.models.matchinggan.alignment import (
    SearchStep,
    SmallUNet,
    compute_correlation_loss,
    compute_smoothness_loss,
)
from tfsgen.models.matchinggan.deformation import Deformation, make_blurred_thumbnails
from tfsgen.models.matchinggan.fusion import (
    FusingGenerator,
    SelectedInput,
    compute_input_coefficients,
    downsample_images,
    make_cosine_basis,
    prepare_training_images,
)
from tfsgen.models.matchinggan.generator import GeneratorOutput
from tfsgen.models.matchinggan.unet import CallMode

_THUMBNAIL_SIZE = 24
_FLOW_SIZE = 12
_FUSED_INPUT_COUNT = 3
_CODE_SIZE = 16

_BASIS_ORDER = 3
# A proposal is mostly constant over the drawing, and its higher frequencies are weaker.
_BASIS_WEIGHTS = np.array([1, 0.8, 0.4, 0.8, 0.5, 0.2, 0.4, 0.2, 0.1], np.float32)[:, None]
_PROPOSAL_BASIS = _BASIS_WEIGHTS * make_cosine_basis(_FLOW_SIZE, _BASIS_ORDER)

_FLOW_INPUT_SCALE = 10  # Brings flows to the range of the network's other inputs.
_NETWORK_OUTPUT_SIGMA = 0.1
_MAX_LOGIT_CHANGE = 2
_MAX_CONTRAST_CHANGE = 0.2

_SIGN_SLOPE = 50  # tanh(slope * x) stands in for sign(x).
_SOFT_EDGE_SIZE = 48.0  # Above this image size, stroke edges are steepened in proportion.
_EDGE_LEVEL = 0.15  # The level of a stroke's edge, from 0 at mid-gray to 1 at the background.
_MIN_INPUT_SIGMA = 1e-3
_MAX_INPUT_SIGMA = 0.01

_STROKE_REGION_SIGMA = 0.05
_FLOW_SMOOTHNESS_WEIGHT = 0.5


class _MorphPlan(NamedTuple):
    """A batch of samples before rendering. Maps are [sample, channels, 12, 12]."""

    selections: list[SelectedInput]  # The first is the base input, which is warped.
    encoded: Tensors  # [set * input, ...]
    background: tf.Tensor  # [sample, 1, 1, 1], 1 for white and -1 for black
    ink_maps: list[tf.Tensor]  # Of each selected input.
    input_flows: list[tf.Tensor]  # Each warps the base input onto one of the others.
    coefficients: list[tf.Tensor]  # Of each selected input. They sum to 1 at each position.
    fused_flow: tf.Tensor
    random_flow: tf.Tensor
    contrast_change: tf.Tensor


class MorphingGenerator(FusingGenerator):
    """Generates drawings. It takes the arguments of `FusingGenerator`.

    A noise vector holds z of Eq. 1, 16 values for the deformation, and 27 for the coefficients.
    """

    auxiliary_loss_names = ("second_source", "alignment", "bending", "deformation")
    thumbnail_size = _THUMBNAIL_SIZE
    sharpening = 0.125
    search_steps = (SearchStep(0.2), SearchStep(0.12, 0.15), SearchStep(0.07, 0.08))

    def __init__(self, *, widths: Sequence[int], **kwargs: Any) -> None:
        super().__init__(widths=widths, **kwargs)
        half_widths = [width // 2 for width in widths[:2]]
        self.coefficients = SmallUNet(
            half_widths, 3, stride=1, head_initializer="zeros", name="coefficients"
        )
        self.deformation = Deformation(_CODE_SIZE, name="deformation")

    def encode_images(self, images: tf.Tensor) -> Tensors:
        encoded = super().encode_images(images)
        # An upsampled input has jagged strokes, which steep edges would expose.
        edge_gain = _compute_edge_gain(shape_of(images)[1])
        sigma = _MAX_INPUT_SIGMA * (1 - 1 / edge_gain) + _MIN_INPUT_SIGMA
        pixels = apply_gaussian_blur(to_channels_first(encoded["pixels"]), sigma)
        mean_level = tf.reduce_mean(encoded["thumbnail"], [1, 2, 3], keepdims=True)
        return encoded | {
            "pixels": to_channels_last(pixels),
            "outline": make_blurred_thumbnails(encoded["thumbnail"]),
            "paper": tf.tanh(_SIGN_SLOPE * mean_level),  # The background level.
        }

    def decode(self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        return self._render(self._compute_plan(encoded, mask, noise))

    def run_episode(self, episode: Episode, mode: CallMode) -> GeneratorOutput:
        images = prepare_training_images(episode.support[:, 0])
        plan = self._compute_plan(self.encode(images), episode.support_mask[:, 0], episode.noise)
        fractions = _compute_source_fractions(plan)
        alignment_loss, reconstruction_loss = _compute_flow_losses(plan)
        # Some likely deformation should warp an input onto another image of its class.
        deformation_loss = self.deformation.compute_loss(
            downsample_images(images[:, 0], _THUMBNAIL_SIZE),
            downsample_images(episode.query[:, 0, 0], _THUMBNAIL_SIZE),
            episode.noise[:, 0, self.key_size : self.key_size + _CODE_SIZE],
        )
        mean_fractions = [average_over_replicas(tf.reduce_mean(fraction)) for fraction in fractions]
        return GeneratorOutput(
            samples=self._render(plan),
            real_images=images,
            coefficients=compute_input_coefficients(plan.selections, fractions),
            reconstruction_loss=reconstruction_loss,
            auxiliary_losses={
                "second_source": sum(map(self.compute_hinge_loss, mean_fractions)),
                "alignment": alignment_loss,
                "bending": compute_smoothness_loss(plan.fused_flow),
                "deformation": deformation_loss,
            },
        )

    def _compute_plan(self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor) -> _MorphPlan:
        selections, encoded, noise = self.select_inputs(encoded, mask, noise, _FUSED_INPUT_COUNT)
        code, proposal_noise = tf.split(
            noise, [_CODE_SIZE, _FUSED_INPUT_COUNT * _BASIS_ORDER**2], 1
        )
        base, *others = selections
        base_features = base.gather(encoded["features"])
        background = base.gather(encoded["paper"])
        input_flows = [
            self.alignment.estimate_flow(other.gather(encoded["features"]), base_features)
            for other in others
        ]
        # The alignment and the deformation have losses of their own. The other losses would
        # drive both to zero.
        fixed_flows = [tf.stop_gradient(flow) for flow in input_flows]
        field = tf.stop_gradient(self.deformation(code, base.gather(encoded["outline"])))

        identity = make_identity_grid(_FLOW_SIZE)
        ink_maps = [_sample_ink(x, encoded, background, identity) for x in selections]
        residuals = [
            _sample_ink(base, encoded, background, identity + flow) - target
            for flow, target in zip(fixed_flows, ink_maps[1:], strict=True)
        ]
        scaled_flows = [_FLOW_INPUT_SCALE * flow for flow in fixed_flows]
        coefficients, contrast_change = self._predict_coefficients(
            [*ink_maps, *residuals, *scaled_flows], proposal_noise
        )
        return _MorphPlan(
            selections=selections,
            encoded=encoded,
            background=background,
            ink_maps=ink_maps,
            input_flows=input_flows,
            coefficients=coefficients,
            # Eq. 2. The base input's flow is zero.
            fused_flow=coefficients[1] * fixed_flows[0] + coefficients[2] * fixed_flows[1],
            random_flow=self.variation * _convert_field_to_flow(field),
            contrast_change=contrast_change,
        )

    def _predict_coefficients(
        self, context_maps: list[tf.Tensor], noise: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns each input's coefficient map, and the contrast change in (-1, 1)."""
        proposal = tf.reshape(noise, [-1, _BASIS_ORDER**2]) @ _PROPOSAL_BASIS
        proposal = tf.reshape(proposal, [-1, _FUSED_INPUT_COUNT, _FLOW_SIZE, _FLOW_SIZE])
        outputs = tf.tanh(self.coefficients(tf.concat([*context_maps, proposal], 1)))
        outputs = apply_gaussian_blur(outputs, _NETWORK_OUTPUT_SIGMA)
        logit_change, contrast_change = tf.split(outputs, [2, 1], 1)
        # The base input's logit stays as proposed.
        logit_change = tf.pad(_MAX_LOGIT_CHANGE * logit_change, [(0, 0), (1, 0), (0, 0), (0, 0)])
        coefficients = to_channels_first(tf.nn.softmax(to_channels_last(proposal + logit_change)))
        return tf.split(coefficients, _FUSED_INPUT_COUNT, 1), contrast_change

    def _render(self, plan: _MorphPlan) -> tf.Tensor:
        pixels = plan.encoded["pixels"]
        size = shape_of(pixels)[1]
        maps = tf.concat([plan.fused_flow + plan.random_flow, plan.contrast_change], 1)
        flow, contrast_change = tf.split(upsample_bilinear(maps, size), [2, 1], 1)
        y_flow, x_flow = tf.split(flow, 2, 1)
        centers = compute_pixel_centers(size)
        y = y_flow + tf.reshape(centers, [1, 1, -1, 1])
        x = x_flow + tf.reshape(centers, [1, 1, 1, -1])
        planes = plan.selections[0].sample_grid(pixels, tf.concat([y, x], 1))
        planes += _MAX_CONTRAST_CHANGE * contrast_change * (planes - plan.background)
        edge_level = _EDGE_LEVEL * plan.background
        return to_channels_last(
            clip_to_unit_range((planes - edge_level) * _compute_edge_gain(size) + edge_level)
        )


def _compute_edge_gain(image_size: Size) -> tf.Tensor:
    return tf.maximum(tf.cast(image_size, tf.float32) / _SOFT_EDGE_SIZE, 1.0)


def _sample_ink(
    selection: SelectedInput, encoded: Tensors, background: tf.Tensor, grid: tf.Tensor
) -> tf.Tensor:
    """Samples a thumbnail as one plane, from 0 on the background to 2 on a stroke."""
    planes = selection.sample_grid(encoded["thumbnail"], grid)
    return 1 - background * tf.reduce_mean(planes, 1, keepdims=True)


def _convert_field_to_flow(field: tf.Tensor) -> tf.Tensor:
    """Interpolates [sample, control point, 2] to [sample, 2, 12, 12]."""
    components = tf.reshape(tf.transpose(field, [0, 2, 1]), [-1, field.shape[1]])
    flow = components @ make_interpolation_matrix(_FLOW_SIZE)
    return tf.reshape(flow, [-1, 2, _FLOW_SIZE, _FLOW_SIZE])


def _compute_source_fractions(plan: _MorphPlan) -> list[tf.Tensor]:
    """Averages each input's coefficients over the region of the strokes."""
    weights = apply_gaussian_blur(sum(plan.ink_maps), _STROKE_REGION_SIGMA) + 1e-3
    return [sum_spatial(x * weights) / sum_spatial(weights) for x in plan.coefficients]


def _compute_flow_losses(plan: _MorphPlan) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the alignment loss, and Eq. 4: the alignment error weighted by the coefficients."""
    base, *others = plan.selections
    identity = make_identity_grid(_THUMBNAIL_SIZE)
    correlation_losses, weighted_errors = [], []
    for other, flow, coefficient in zip(
        others, plan.input_flows, plan.coefficients[1:], strict=True
    ):
        grid = identity + upsample_bilinear(flow, _THUMBNAIL_SIZE)
        warped = _sample_ink(base, plan.encoded, plan.background, grid)
        target = _sample_ink(other, plan.encoded, plan.background, identity)
        correlation_losses.append(compute_correlation_loss(warped, target))
        error = tf.stop_gradient(downsample(tf.abs(warped - target), _FLOW_SIZE))
        weighted_errors.append(coefficient * error)
    smoothness_loss = sum(map(compute_smoothness_loss, plan.input_flows))
    alignment_loss = sum(correlation_losses) + _FLOW_SMOOTHNESS_WEIGHT * smoothness_loss
    return alignment_loss, tf.reduce_mean(sum(weighted_errors))
