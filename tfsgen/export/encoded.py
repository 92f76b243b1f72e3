"""The preprocessing of PNG and JPEG files as a graph, for a server. It follows `preprocessing`."""

from dataclasses import replace
from functools import partial

import tensorflow as tf

from tfsgen.export import metadata
from tfsgen.layers.ink import find_ink, is_clean
from tfsgen.layers.signature import check_condition, check_range
from tfsgen.models.model import MAX_IMAGES, Prepare
from tfsgen.preprocessing import bit_depth, ink
from tfsgen.preprocessing.preparation import THUMBNAIL_SCALE
from tfsgen.preprocessing.spec import ImageSpec

MAX_PIXELS = 2**26  # Of one image: 64 megapixels.
MAX_PADDED_SIZE = 2**13
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_PNG_SIZE_OFFSET, _PNG_BIT_DEPTH_OFFSET = 16, 24
_MAX_UINT16, _UINT8_TO_UINT16 = 65535.0, 257.0


def build_preprocessing(spec: ImageSpec) -> Prepare:
    """Builds the preprocessing of a batch of files.

    Args:
        spec: The model's or the task's.

    Returns:
        A function from string [image] to uint8 [image, size, size, channels].
    """
    preprocess_file = tf.function(
        partial(_preprocess_file, spec=spec), [tf.TensorSpec([], tf.string)], autograph=False
    )
    return lambda files: tf.map_fn(
        preprocess_file,
        files[: check_range(tf.size(files), 1, MAX_IMAGES, "the number of images")],
        parallel_iterations=1,  # Memory holds one decoded photo at a time.
        fn_output_signature=tf.TensorSpec(spec.shape, tf.uint8),
    )


def _preprocess_file(file: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    # The colours are multiplied by alpha, which is the image on black.
    on_black, alpha = tf.cond(
        tf.io.is_jpeg(file), partial(_decode_jpeg, file), partial(_decode_png, file, spec)
    )
    orientation = metadata.read_orientation(file)
    on_black, alpha = (metadata.apply_orientation(x, orientation) for x in (on_black, alpha))
    if spec.fit == "ink":
        grey = _to_grey(on_black)
        drawing = _extract_drawing(grey + 255 * (1 - alpha), grey, spec)
        return _to_pixels(_fit_to_square(drawing, spec), spec)
    image = on_black + 255 * (1 - alpha)
    if spec.background == "auto":
        image = tf.where(tf.round(tf.reduce_min(image)) > ink.LIGHT_INK_LEVEL, on_black, image)
    square = _fit_to_square(image, spec)
    return _to_pixels(square if spec.literal_levels else metadata.to_srgb(square, file), spec)


def _to_grey(image: tf.Tensor) -> tf.Tensor:
    return tf.tensordot(image, _LUMA_WEIGHTS, 1)[..., None]


def _to_pixels(image: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    image = _to_grey(image) if image.shape[-1] > spec.channels else image
    return tf.ensure_shape(tf.broadcast_to(_round_to_uint8(image), spec.shape), spec.shape)


def _round_to_uint8(image: tf.Tensor) -> tf.Tensor:
    return tf.saturate_cast(tf.round(image), tf.uint8)


def _fit_to_square(image: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    height, width = tf.unstack(tf.shape(image)[:2])
    if spec.fit == "crop":
        size = tf.minimum(height, width)
        image = tf.image.resize_with_crop_or_pad(image, size, size)
    elif spec.fit != "stretch":
        size = check_range(tf.maximum(height, width), 1, MAX_PADDED_SIZE, "an image's side")
        background = tf.round((image[0, 0] + image[0, -1] + image[-1, 0] + image[-1, -1]) / 4)
        image = tf.image.resize_with_crop_or_pad(image - background, size, size) + background
    return tf.image.resize(image, [spec.size, spec.size], spec.filter, antialias=True)


def _extract_drawing(on_white: tf.Tensor, on_black: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    """Both images and the result are float32 [height, width, 1], from 0 to 255."""
    shape = tf.shape(on_white)[:2]

    def redraw() -> tf.Tensor:
        grey = tf.where(tf.reduce_min(on_white) > ink.LIGHT_INK_LEVEL, on_black, on_white)
        canvas = _round_to_uint8(tf.image.resize(grey, [ink.CANVAS_SIZE] * 2, antialias=True))[
            ..., 0
        ]
        result = find_ink(canvas, tf.cast(shape[1] / shape[0], tf.float32), spec.stroke)
        is_photo = result["clutter"] > ink.MAX_PHOTO_SCORE
        is_thumbnail = tf.reduce_max(shape) <= THUMBNAIL_SCALE * spec.size
        # Strokes fill a thumbnail as a photo does.
        is_usable = tf.where(is_photo, is_thumbnail, result["found"] > 0)
        drawing = tf.cast(result["drawing"], tf.float32)[..., None]
        drawing = check_condition(
            is_usable, "an image is blank or a photo, not a line drawing", drawing
        )
        return tf.cond(is_photo, lambda: on_white, lambda: drawing)

    precheck_spec = replace(spec, size=ink.PRECHECK_SIZE, filter="bilinear")
    thumbnail = _round_to_uint8(_fit_to_square(on_white, precheck_spec))[..., 0]
    drawing = tf.cond(is_clean(thumbnail, spec.stroke) > 0, lambda: on_white, redraw)
    return tf.ensure_shape(drawing, [None, None, 1])


def _check_pixel_count(shape: tf.Tensor, file: tf.Tensor) -> tf.Tensor:
    """Returns `file`, but only once the check has passed, so that decoding waits for it."""
    pixel_count = tf.reduce_prod(tf.cast(shape, tf.float64))
    return check_condition(
        pixel_count <= MAX_PIXELS, f"an image may have {MAX_PIXELS} pixels", file
    )


def _decode_jpeg(file: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    file = _check_pixel_count(tf.io.extract_jpeg_shape(file)[:2], file)
    image = tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE")
    return tf.cast(image, tf.float32), tf.ones([1, 1, 1])


def _decode_png(file: tf.Tensor, spec: ImageSpec) -> tuple[tf.Tensor, tf.Tensor]:
    is_png = tf.strings.substr(file, 0, 4) == b"\x89PNG"
    file = check_condition(is_png, "an image must be PNG or JPEG", file)
    size_bytes = tf.strings.substr(file, _PNG_SIZE_OFFSET, 8)
    bits = tf.io.decode_raw(tf.strings.substr(file, _PNG_BIT_DEPTH_OFFSET, 1), tf.uint8)[0]
    file = _check_pixel_count(tf.io.decode_raw(size_bytes, tf.int32, little_endian=False), file)
    rgba = tf.cast(tf.io.decode_png(file, 4, tf.uint16), tf.float32)
    color, alpha = rgba[..., :3], rgba[..., 3:] / _MAX_UINT16
    # Where the decoder adds the alpha to 1, 2 or 4 bits, it does not scale it.
    added_alpha = _UINT8_TO_UINT16 * (2 ** tf.cast(bits, tf.float32) - 1)
    alpha = tf.where(tf.reduce_all(rgba[..., 3] == added_alpha), 1.0, alpha)
    if spec.literal_levels:
        return color / _UINT8_TO_UINT16 * alpha, alpha
    # The decoder has multiplied 8-bit values by 257, so a 0/1 mask peaks at 257.
    white_of_8_bits = tf.where(
        tf.reduce_max(color) <= _UINT8_TO_UINT16, _UINT8_TO_UINT16, _MAX_UINT16
    )
    white = tf.cond(bits < 16, lambda: white_of_8_bits, lambda: _find_white_level(color, spec))
    return tf.minimum(color * (255 / white), 255) * alpha, alpha


def _find_white_level(color: tf.Tensor, spec: ImageSpec) -> tf.Tensor:
    """Follows `bit_depth.scale_to_uint8` for a 16-bit image of float32 [height, width, 3]."""
    brightness = tf.reduce_max(color, -1)
    row_minimum = tf.minimum(brightness[1:], brightness[:-1])
    block_peak = tf.reduce_max(tf.minimum(row_minimum[:, 1:], row_minimum[:, :-1]))

    def compute_clipped_fraction(white: float) -> tf.Tensor:
        return tf.reduce_mean(tf.cast(brightness > white, tf.float32))

    def is_sufficient(white: float) -> tf.Tensor:
        has_few_outliers = compute_clipped_fraction(white) <= bit_depth.MAX_OUTLIER_FRACTION
        return (block_peak <= white) & has_few_outliers

    if stored := next(iter(spec.white_levels), 0):
        is_usable = is_sufficient(bit_depth.MAX_OVEREXPOSURE * stored) & (
            compute_clipped_fraction(stored) <= bit_depth.MAX_CLIPPED_FRACTION
        )
        message = f"a 16-bit image must have the examples' bit depth, in which white is {stored:g}"
        return check_condition(is_usable, message, tf.constant(float(stored)))
    whites = [2.0**bits - 1 for bits in bit_depth.BIT_DEPTHS if bits <= 16]
    white = tf.reduce_min(tf.where([is_sufficient(x) for x in whites], whites, _MAX_UINT16))
    is_spread = (white > 255) & tf.reduce_all(color % _UINT8_TO_UINT16 == 0)
    return tf.where(is_spread, _MAX_UINT16, white)
