"""The interface between the MatchingGAN model and the generator network of a design."""

from typing import Any, NamedTuple, Self

import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.ops import shape_of
from tfsgen.layers.signature import Tensors
from tfsgen.models.matchinggan.unet import CallMode


class GeneratorOutput(NamedTuple):
    """One sample for each input set of a batch, and what the losses need. All are float32.

    Attributes:
        samples: [set, height, width, channels], in [-1, 1].
        real_images: The inputs as the discriminator should see them,
            [set, input, height, width, channels].
        coefficients: The weight of each input in the sample, [set, input].
        reconstruction_loss: Eq. 4, a scalar.
        auxiliary_losses: Weighted scalar losses beyond Eq. 8, by log name.
    """

    samples: tf.Tensor
    real_images: tf.Tensor
    coefficients: tf.Tensor
    reconstruction_loss: tf.Tensor
    auxiliary_losses: Tensors


class GeneratorNetwork(ContainerLayer):
    """Base class of MatchingGAN's generator networks.

    A subclass implements `encode`, `decode` and `run_episode`. Inference must build every weight
    that the constructor does not.

    Attributes:
        auxiliary_loss_names: The keys of `GeneratorOutput.auxiliary_losses`.
    """

    auxiliary_loss_names: tuple[str, ...] = ()

    def __init__(self) -> None:
        super().__init__(autocast=False, name="generator")

    @classmethod
    def from_model_config(cls, config: Any) -> Self:
        """Creates the network that a MatchingGAN config describes."""
        raise NotImplementedError

    def build(self, inputs_shape: dict[str, tuple[int, ...]]) -> None:
        """Does nothing: the first call builds the sublayers."""

    def compute_output_shape(self, inputs_shape: dict[str, Any]) -> tuple[int | None, ...]:
        return (None, None, *inputs_shape["images"][2:])

    def call(self, inputs: Tensors) -> tf.Tensor:
        """Generates samples in inference mode.

        Args:
            inputs: `images` as `encode` takes them; `mask` and `noise` as `decode` does.

        Returns:
            float32 [set, sample, height, width, channels], in [-1, 1].
        """
        samples = self.decode(self.encode(inputs["images"]), inputs["mask"], inputs["noise"])
        return restore_set_axis(samples, inputs["noise"])

    def encode(self, images: tf.Tensor) -> Tensors:
        """Computes all that depends on the inputs alone, in inference mode.

        Args:
            images: float32 [set, input, height, width, channels], in [-1, 1].

        Returns:
            Tensors of shape [set, input, ...]. Their names are those of the exported signature.
        """
        raise NotImplementedError

    def decode(self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        """Generates one sample for each noise vector, in inference mode.

        Args:
            encoded: The result of `encode`.
            mask: float32 [set, input], 1 for an image and 0 for padding.
            noise: Standard normal values, float32 [set, sample, total_noise_size].

        Returns:
            float32 [set * sample, height, width, channels], in [-1, 1].
        """
        raise NotImplementedError

    def run_episode(self, episode: Episode, mode: CallMode) -> GeneratorOutput:
        """Runs the forward pass of a training or evaluation step.

        Args:
            episode: A batch of one-way tasks. Each task's support images are one input set.
            mode: Whether to use batch statistics and dropout.

        Returns:
            The samples, with the losses that depend on the network's intermediate values.
        """
        raise NotImplementedError


def restore_set_axis(values: tf.Tensor, reference: tf.Tensor) -> tf.Tensor:
    """Splits the leading axis of `values` into the two leading axes of `reference`.

    Args:
        values: [set * item, ...], of any dtype.
        reference: [set, item, ...].

    Returns:
        [set, item, ...].
    """
    return tf.reshape(values, [*shape_of(reference)[:2], *shape_of(values)[1:]])
