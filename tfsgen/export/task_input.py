"""The preprocessing inside a one-file export: RGB images of any size to the model's input.

MediaPipe resizes an image to the file's input size without antialiasing, and runs nothing before
the file. So that size is larger than the model's, and the graph downsamples it or extracts the
strokes. An image of exactly the model's size is regarded as preprocessed, and passes unchanged.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf
from PIL import Image

from tfsgen.layers.ink import find_ink, is_clean
from tfsgen.preprocessing import ink
from tfsgen.preprocessing.spec import ImageSpec

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# Of the input size to the model's size. Each model pixel then averages 16 of MediaPipe's samples.
_INPUT_SCALE = 4
# The first halving averages pixel pairs, which adds a variance of 1/16 of a squared output pixel.
# This kernel has the opposite variance.
_SHARPENING_KERNEL = np.array([-1, 34, -1]) / 32
# A filter's taps are read from the middle of a signal of this length, away from its borders.
_IMPULSE_COUNT = 18


def get_input_spec(spec: ImageSpec) -> ImageSpec:
    """Returns the images that a one-file export takes by default.

    Args:
        spec: The model's input.

    Returns:
        The preprocessing that remains for the caller.
    """
    if spec.fit == "ink":
        return replace(spec, size=ink.CANVAS_SIZE, channels=3, fit="stretch")
    return replace(spec, size=_INPUT_SCALE * spec.size, channels=3)


def preprocess_in_graph(images: tf.Tensor, spec: ImageSpec, use_control_flow: bool) -> tf.Tensor:
    """Converts images to the model's input.

    Args:
        images: uint8 [image, height, width, 3], in RGB.
        spec: The model's input.
        use_control_flow: Whether the graph may branch and loop. MediaPipe accepts neither. Without
            them both branches are computed, and a drawing model takes one image a call.

    Returns:
        float32 [image, size, size, channels], from 0 to 255.
    """
    pixels = tf.cast(images, tf.float32)
    height, width = tf.shape(images)[1], tf.shape(images)[2]
    is_preprocessed = tf.equal(height, spec.size) & tf.equal(width, spec.size)

    def copy_pixels() -> tf.Tensor:
        # The resize changes no value. It gives both branches the same static shape.
        return _convert_channels(tf.image.resize(pixels, [spec.size] * 2), spec.channels)

    def transform_pixels() -> tf.Tensor:
        if spec.fit != "ink":
            return _convert_channels(_downsample(pixels, spec), spec.channels)
        aspect_ratio = tf.cast(width, tf.float32) / tf.cast(height, tf.float32)
        canvases = _convert_channels(tf.image.resize(pixels, [ink.CANVAS_SIZE] * 2), 1)
        drawings = _map_images(
            lambda canvas: _extract_strokes(canvas, aspect_ratio, spec), canvases, use_control_flow
        )
        return tf.tile(
            tf.reshape(drawings, [-1, spec.size, spec.size, 1]), [1, 1, 1, spec.channels]
        )

    if use_control_flow:
        return tf.cond(is_preprocessed, copy_pixels, transform_pixels)
    return tf.where(is_preprocessed, copy_pixels(), transform_pixels())


def _convert_channels(pixels: tf.Tensor, channels: int) -> tf.Tensor:
    """[image, height, width, 3] -> [image, height, width, channels]."""
    if channels == 3:
        return pixels
    return tf.nn.conv2d(pixels, _LUMA_WEIGHTS.reshape(1, 1, 3, 1), 1, "VALID")


def _downsample(pixels: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    """Approximates Pillow's antialiased resize. It filters after a first halving, for speed."""
    halving = _compute_resize_matrix(_IMPULSE_COUNT, _IMPULSE_COUNT // 2, spec)
    taps = np.trim_zeros(halving[len(halving) // 2])
    taps = np.convolve(taps, _SHARPENING_KERNEL).astype(np.float32)
    # At the borders some taps fall on padding, so each output is divided by the sum of the others.
    padded_ones = np.pad(np.ones(2 * spec.size, np.float32), len(taps) // 2 - 1)
    tap_sums = np.convolve(padded_ones, taps, "valid")[::2]
    kernel = taps[:, None, None] * np.eye(3, dtype=np.float32)  # [tap, input, output]
    pixels = tf.image.resize(pixels, [2 * spec.size] * 2)
    pixels = tf.nn.conv2d(pixels, kernel[:, None], [2, 1], "SAME") / tap_sums.reshape(1, -1, 1, 1)
    pixels = tf.nn.conv2d(pixels, kernel[None], [1, 2], "SAME") / tap_sums.reshape(1, 1, -1, 1)
    return tf.clip_by_value(pixels, 0, 255)


def _compute_resize_matrix(input_size: int, output_size: int, spec: ImageSpec) -> np.ndarray:
    """Returns float32 [output_size, input_size]: Pillow's resize along one axis."""
    impulses = Image.fromarray(np.eye(input_size, dtype=np.float32))
    resampling = Image.Resampling[spec.filter.upper()]
    return np.asarray(impulses.resize((input_size, output_size), resampling))


def _map_images(
    function: Callable[[tf.Tensor], tf.Tensor], canvases: tf.Tensor, use_control_flow: bool
) -> tf.Tensor:
    """Applies a function of one [canvas, canvas] image to [image, canvas, canvas, 1]."""
    if use_control_flow:
        return tf.map_fn(function, tf.reshape(canvases, [-1, ink.CANVAS_SIZE, ink.CANVAS_SIZE]))
    return function(tf.reshape(canvases, [ink.CANVAS_SIZE, ink.CANVAS_SIZE]))


def _extract_strokes(canvas: tf.Tensor, aspect_ratio: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    """Redraws the strokes of an image, unless it is a clean drawing.

    An image in which no drawing is found is only padded, since a graph cannot reject it.

    Args:
        canvas: float32 [canvas, canvas] from 0 to 255: the grey image, stretched to a square.
        aspect_ratio: A float32 scalar: the width of the original image over its height.
        spec: The model's input.

    Returns:
        float32 [size, size], from 0 to 255.
    """
    stroke_width = tf.constant(spec.stroke, tf.float32)
    thumbnail = _round_to_uint8(_pad_and_resize(canvas, aspect_ratio, ink.PRECHECK_SIZE))
    result = find_ink(_round_to_uint8(canvas), aspect_ratio, stroke_width)
    needs_redrawing = is_clean(thumbnail, stroke_width) < 1
    is_drawing = (result["found"] > 0) & (result["clutter"] <= ink.MAX_PHOTO_SCORE)
    drawing = tf.cast(result["drawing"], tf.float32)
    matrix = _compute_resize_matrix(drawing.shape[0], spec.size, spec)
    redrawn = tf.matmul(tf.matmul(matrix, drawing), matrix, transpose_b=True)
    padded = _pad_and_resize(canvas, aspect_ratio, spec.size)
    return tf.round(tf.where(needs_redrawing & is_drawing, redrawn, padded))


def _pad_and_resize(canvas: tf.Tensor, aspect_ratio: tf.Tensor, size: int) -> tf.Tensor:
    """Restores the aspect ratio, pads to a square and resizes with a triangle filter.

    Returns:
        float32 [size, size]. The padding has the mean of the four corner pixels.
    """
    last = ink.CANVAS_SIZE - 1
    background = tf.reduce_mean(canvas[::last, ::last])
    # Coordinates run from -0.5 to 0.5 over the canvas.
    inputs, outputs = (
        ((np.arange(count) + 0.5) / count - 0.5).astype(np.float32)
        for count in (ink.CANVAS_SIZE, size)
    )

    def compute_weights(extent: tf.Tensor) -> tf.Tensor:
        """Returns [size, canvas] for an axis on which the square spans `extent` canvases."""
        radius = extent / size
        distances = tf.abs(outputs[:, None] * extent - inputs[None])
        return tf.nn.relu(1 - distances / radius) / (radius * ink.CANVAS_SIZE)

    row_weights = compute_weights(tf.maximum(aspect_ratio, 1))
    column_weights = compute_weights(tf.maximum(1 / aspect_ratio, 1))
    resized = tf.matmul(row_weights @ (canvas - background), column_weights, transpose_b=True)
    return tf.clip_by_value(resized + background, 0, 255)


def _round_to_uint8(pixels: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.cast(pixels + 0.5, tf.int32), tf.uint8)
