"""Filtering and resampling of square images of any size.

"Images" are channels-last, [batch, size, size, channels]. "Planes" are channels-first,
[batch, channels, size, size]. Normalized coordinates are (y, x) offsets from the image center, as
fractions of the image size, so they identify the same point at every resolution.

No tensor exceeds rank 4, and index arithmetic can stay in float32. LiteRT's GPU delegate needs
both.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfsgen.layers.ops import shape_of

type Size = int | tf.Tensor  # In pixels. An int32 scalar if it is known only at run time.

_ANTIALIAS_SIGMA = 0.4  # In output pixels.


def to_channels_first(images: tf.Tensor) -> tf.Tensor:
    """Transposes images to planes.

    Args:
        images: [batch, height, width, channels], of any dtype.

    Returns:
        [batch, channels, height, width].
    """
    return tf.transpose(images, [0, 3, 1, 2])


def to_channels_last(planes: tf.Tensor) -> tf.Tensor:
    """Transposes planes to images.

    Args:
        planes: [batch, channels, height, width], of any dtype.

    Returns:
        [batch, height, width, channels].
    """
    return tf.transpose(planes, [0, 2, 3, 1])


def compute_pixel_centers(size: Size) -> tf.Tensor:
    """Computes the normalized coordinate of each pixel center along one axis.

    Args:
        size: The number of pixels.

    Returns:
        float32 [size], within (-0.5, 0.5).
    """
    length = tf.cast(size, tf.float32)
    return (tf.cast(tf.range(size), tf.float32) + 0.5 - length / 2) / length


def make_identity_grid(size: int) -> np.ndarray:
    """Makes the sampling grid that maps each pixel to itself.

    Args:
        size: The height and width in pixels.

    Returns:
        Normalized (y, x) coordinates, float32 [1, 2, size, size].
    """
    return ((np.indices((size, size)) + 0.5) / size - 0.5).astype(np.float32)[None]


def filter_rows_and_transpose(planes: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """Applies a linear filter to each row, then swaps the spatial axes.

    Two calls apply a separable filter and restore the axis order.

    Args:
        planes: float32 [batch, channels, height, width].
        matrix: float32 [width, output_width].

    Returns:
        float32 [batch, channels, output_width, height].
    """
    _, channels, height, width = shape_of(planes)
    filtered = tf.matmul(tf.reshape(planes, [-1, width]), matrix)
    filtered = tf.reshape(filtered, [-1, channels, height, shape_of(matrix)[1]])
    return tf.transpose(filtered, [0, 1, 3, 2])


def apply_gaussian_blur(
    planes: tf.Tensor, sigma: float | tf.Tensor, output_size: Size | None = None
) -> tf.Tensor:
    """Blurs planes with a Gaussian kernel that is renormalized at the borders.

    Args:
        planes: float32 [batch, channels, size, size].
        sigma: The standard deviation, as a fraction of the image size.
        output_size: The resolution at which to evaluate the result. Defaults to the input's.

    Returns:
        float32 [batch, channels, output_size, output_size].
    """
    input_size = shape_of(planes)[2]
    output_centers = compute_pixel_centers(input_size if output_size is None else output_size)
    input_centers = compute_pixel_centers(input_size)
    distances = tf.expand_dims(output_centers, 1) - tf.expand_dims(input_centers, 0)
    matrix = tf.transpose(tf.nn.softmax(-0.5 * tf.square(distances / sigma)))
    return filter_rows_and_transpose(filter_rows_and_transpose(planes, matrix), matrix)


def downsample(planes: tf.Tensor, output_size: int) -> tf.Tensor:
    """Resizes planes with Gaussian antialiasing.

    Args:
        planes: float32 [batch, channels, size, size].
        output_size: The height and width of the result.

    Returns:
        float32 [batch, channels, output_size, output_size].
    """
    return apply_gaussian_blur(planes, _ANTIALIAS_SIGMA / output_size, output_size)


def upsample_bilinear(planes: tf.Tensor, output_size: Size) -> tf.Tensor:
    """Resizes planes with the resize op.

    A matmul would not do: quantization rounds its matrix, and with it coordinates, to 8 bits.

    Args:
        planes: float32 [batch, channels, size, size].
        output_size: The height and width of the result.

    Returns:
        float32 [batch, channels, output_size, output_size].
    """
    return to_channels_first(tf.image.resize(to_channels_last(planes), [output_size, output_size]))


def sum_spatial(planes: tf.Tensor) -> tf.Tensor:
    """Sums each plane over its pixels.

    Args:
        planes: float32 [batch, channels, height, width].

    Returns:
        float32 [batch, channels, 1, 1].
    """
    return tf.reduce_sum(planes, [2, 3], keepdims=True)


def apply_sharpening(images: tf.Tensor, amount: float) -> tf.Tensor:
    """Applies a separable 3x3 unsharp mask, with reflection padding.

    Args:
        images: float32 [batch, size, size, channels].
        amount: The negated weight of each neighbor. 1/12 cancels the mean blur of bilinear
            sampling.

    Returns:
        float32, of the same shape.
    """
    taps = np.array([-amount, 1 + 2 * amount, -amount], np.float32)
    kernel = np.tile(np.outer(taps, taps)[..., None, None], (1, 1, images.shape[-1], 1))
    padded = tf.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "REFLECT")
    return tf.nn.depthwise_conv2d(padded, kernel, [1, 1, 1, 1], "VALID")


def sample_bilinear(images: tf.Tensor, image_indices: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Samples images at fractional pixel positions. Positions outside are clamped to the border.

    Args:
        images: float32 [image, size, size, channels], with a size of at least 2.
        image_indices: [sample, 1, 1, 1], the image that each sample reads. Index arithmetic uses
            its dtype: int32, or float32, which the GPU delegate runs and which addresses at most
            2**24 pixels over all images.
        positions: (row, column) in pixels, float32 [sample, 2, height, width].

    Returns:
        float32 [sample, channels, height, width].
    """
    _, size, _, channels = shape_of(images)
    height, width = shape_of(positions)[2:]
    last_position = tf.cast(size, tf.float32) - 1
    positions = tf.clip_by_value(positions, 0.0, last_position)
    top_left = tf.minimum(tf.floor(positions), last_position - 1)
    row_fraction, column_fraction = tf.split(positions - top_left, 2, 1)

    stride = tf.cast(size, image_indices.dtype)
    row, column = tf.split(tf.cast(top_left, image_indices.dtype), 2, 1)
    index = (image_indices * stride + row) * stride + column
    corner_indices = tf.concat([index, index + 1, index + stride, index + stride + 1], 1)
    corner_indices = tf.cast(tf.reshape(corner_indices, [-1]), tf.int32)
    corners = tf.gather(tf.reshape(images, [-1, channels]), corner_indices)
    corners = tf.transpose(tf.reshape(corners, [-1, height * width, channels]), [0, 2, 1])
    corners = tf.reshape(corners, [-1, 4 * channels, height, width])

    upper_left, upper_right, lower_left, lower_right = tf.split(corners, 4, 1)
    upper = upper_left + (upper_right - upper_left) * column_fraction
    lower = lower_left + (lower_right - lower_left) * column_fraction
    return upper + (lower - upper) * row_fraction


def sample_grid(images: tf.Tensor, image_indices: tf.Tensor, grid: tf.Tensor) -> tf.Tensor:
    """Applies `sample_bilinear` at normalized coordinates.

    Args:
        images: float32 [image, size, size, channels].
        image_indices: float32 or int32 [sample, 1, 1, 1], the image that each sample reads.
        grid: Normalized (y, x) coordinates, float32 [sample, 2, height, width].

    Returns:
        float32 [sample, channels, height, width].
    """
    size = tf.cast(shape_of(images)[1], tf.float32)
    return sample_bilinear(images, image_indices, grid * size + (size - 1) / 2)


def rotate_90(vectors: tf.Tensor) -> tf.Tensor:
    """Rotates vectors by 90 degrees: (y, x) becomes (-x, y).

    Args:
        vectors: float32 [batch, 2, height, width].

    Returns:
        float32, of the same shape.
    """
    y, x = tf.split(vectors, 2, 1)
    return tf.concat([-x, y], 1)


class AffineTransform(NamedTuple):
    """A batch of affine maps of normalized coordinates. Each field is float32 [batch, 2, 1, 1].

    Attributes:
        y_axis: The image of the unit vector along y.
        x_axis: The image of the unit vector along x.
        translation: The image of the origin.
    """

    y_axis: tf.Tensor
    x_axis: tf.Tensor
    translation: tf.Tensor

    def make_grid(self, size: Size) -> tf.Tensor:
        """Returns the transformed pixel centers, float32 [batch, 2, size, size]."""
        centers = compute_pixel_centers(size)
        row_origins = self.y_axis * tf.reshape(centers, [1, 1, -1, 1]) + self.translation
        return row_origins + self.x_axis * tf.reshape(centers, [1, 1, 1, -1])

    def compose(self, inner: AffineTransform) -> AffineTransform:
        """Returns the transform that applies `inner` first, then this one."""

        def apply_linear_part(vectors: tf.Tensor) -> tf.Tensor:
            y, x = tf.split(vectors, 2, 1)
            return self.y_axis * y + self.x_axis * x

        return AffineTransform(
            apply_linear_part(inner.y_axis),
            apply_linear_part(inner.x_axis),
            apply_linear_part(inner.translation) + self.translation,
        )
