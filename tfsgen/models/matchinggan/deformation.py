"""A learned distribution of elastic warps, fitted to the variation within a class.

Fusion alone only interpolates between the inputs. This conditional variational autoencoder maps a
latent code and a thumbnail to a displacement field. Its loss requires that some likely code warps
one image onto another image of the same class.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.ops import flatten_maps
from tfsgen.layers.replicas import average_over_replicas
from tfsgen.layers.warp import CONTROL_GRID_SIZE, warp_images

_THUMBNAIL_SIZE = 14
_HIDDEN_UNITS = 128
_MAX_DISPLACEMENT = 0.3  # As a fraction of the image size.
# The thumbnail's pixels are correlated, so the likelihood counts this many independent values.
_EFFECTIVE_PIXEL_COUNT = 100.0
_BENDING_WEIGHT = 100.0


class Deformation(ContainerLayer):
    """A conditional variational autoencoder of displacement fields.

    Args:
        code_size: The length of the latent code.
    """

    def __init__(self, code_size: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)

        def make_dense(units: int, name: str, activation: str | None, **options: Any) -> Any:
            return keras.layers.Dense(units, activation, dtype="float32", name=name, **options)

        self.context = make_dense(_HIDDEN_UNITS // 4, "context", "relu")
        self.hidden = make_dense(_HIDDEN_UNITS, "hidden", "relu")
        self.field = make_dense(
            2 * CONTROL_GRID_SIZE**2, "field", "tanh", kernel_initializer="zeros"
        )
        self.posterior = [
            keras.layers.Conv2D(width, 3, 2, "same", activation="relu", dtype="float32", name=name)
            for name, width in (("posterior0", 32), ("posterior1", 64))
        ]
        self.posterior_hidden = make_dense(_HIDDEN_UNITS, "posterior_hidden", "relu")
        self.posterior_code = make_dense(2 * code_size, "posterior_code", None)
        # Only the loss calls the posterior network, so inference alone would not build it.
        blank = tf.zeros([1, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE, 1])
        self.compute_loss(blank, blank, tf.zeros([1, code_size]))

    def call(self, codes: tf.Tensor, thumbnails: tf.Tensor) -> tf.Tensor:
        """Decodes latent codes.

        Args:
            codes: float32 [batch, code_size], standard normal under the prior.
            thumbnails: From `make_blurred_thumbnails`.

        Returns:
            Displacement fields for `tfsgen.layers.warp`, float32 [batch, control point, 2].
        """
        hidden = self.hidden(tf.concat([codes, self.context(flatten_maps(thumbnails))], -1))
        return _MAX_DISPLACEMENT * tf.reshape(self.field(hidden), [-1, CONTROL_GRID_SIZE**2, 2])

    def compute_loss(self, sources: tf.Tensor, targets: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        """Computes the negative evidence lower bound of `targets`, plus the bending energy.

        Args:
            sources: The images to warp, float32 [batch, size, size, channels].
            targets: Another image of each source's class, of the same shape.
            noise: Standard normal values for sampling the posterior, float32 [batch, code_size].

        Returns:
            A float32 scalar.
        """
        source_thumbnails = make_blurred_thumbnails(sources)
        target_thumbnails = make_blurred_thumbnails(targets)
        mean, log_variance = self._infer_posterior(source_thumbnails, target_thumbnails)
        field = self(mean + noise * tf.exp(log_variance / 2), source_thumbnails)
        residuals = make_blurred_thumbnails(warp_images(sources, field)) - target_thumbnails
        squared_error = average_over_replicas(tf.reduce_mean(residuals**2))
        # A Gaussian likelihood at its optimal variance, which is invariant to image contrast.
        likelihood_loss = _EFFECTIVE_PIXEL_COUNT / 2 * tf.math.log(squared_error + 1e-6)
        kl_divergence = tf.reduce_sum(mean**2 + tf.exp(log_variance) - 1 - log_variance, -1) / 2
        bending_loss = _BENDING_WEIGHT * _compute_bending_energy(field)
        return likelihood_loss + tf.reduce_mean(kl_divergence) + bending_loss

    def _infer_posterior(self, sources: tf.Tensor, targets: tf.Tensor) -> list[tf.Tensor]:
        """Returns the mean and the log variance of the code, from two batches of thumbnails."""
        x = tf.concat([sources, targets, targets - sources], -1)
        variance = average_over_replicas(
            tf.reduce_mean((targets - average_over_replicas(tf.reduce_mean(targets))) ** 2)
        )
        x = (x - tf.reduce_mean(x, [1, 2], keepdims=True)) / (tf.sqrt(variance) + 1e-3)
        for layer in self.posterior:
            x = layer(x)
        return list(tf.split(self.posterior_code(self.posterior_hidden(flatten_maps(x))), 2, -1))


def _compute_bending_energy(field: tf.Tensor) -> tf.Tensor:
    """Sums squared second differences, which are zero for an affine field."""
    grid = tf.reshape(field, [-1, CONTROL_GRID_SIZE, CONTROL_GRID_SIZE, 2])
    vertical = grid[:, 2:] - 2 * grid[:, 1:-1] + grid[:, :-2]
    horizontal = grid[:, :, 2:] - 2 * grid[:, :, 1:-1] + grid[:, :, :-2]
    energy = tf.reduce_sum(vertical**2, [1, 2, 3]) + tf.reduce_sum(horizontal**2, [1, 2, 3])
    return tf.reduce_mean(energy)


def make_blurred_thumbnails(images: tf.Tensor) -> tf.Tensor:
    """Reduces images to blurred grayscale, so that nearby strokes overlap and give a gradient.

    Args:
        images: float32 [batch, size, size, channels], with a static size.

    Returns:
        float32 [batch, 14, 14, 1].
    """
    size = images.shape[1]
    input_centers, output_centers = ((np.arange(n) + 0.5) / n for n in (size, _THUMBNAIL_SIZE))
    kernel = np.exp(-0.5 * ((input_centers[:, None] - output_centers) * _THUMBNAIL_SIZE) ** 2)
    kernel = (kernel / kernel.sum(axis=0)).astype(np.float32)
    x = tf.reduce_mean(images, -1)
    for row_count in (size, _THUMBNAIL_SIZE):
        x = tf.reshape(tf.reshape(x, [-1, size]) @ kernel, [-1, row_count, _THUMBNAIL_SIZE])
        x = tf.transpose(x, [0, 2, 1])
    return x[..., None]
