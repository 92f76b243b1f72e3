"""Loads a file, a PIL image or an array as an upright PIL image with 8 bits a channel."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from tfsgen.preprocessing.bit_depth import scale_to_uint8, to_channels_last
from tfsgen.preprocessing.decoding import (
    DECODING_ERRORS,
    LARGE_IMAGE_PIXELS,
    ImageLike,
    check_single_frame,
    is_path,
    read_image_file,
)
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils.errors import InputError

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_COLOR_16_BIT_RAWMODE = re.compile(r"\b(RGB[AX]?|[RGBA]);16[BLN]")
_REDUCED_PIXELS = 2**22  # A large image is reduced to about this, before anything copies it.
_TIFF_SIGNED_FORMAT = (2,)


def load_image[Result](
    source: ImageLike, spec: ImageSpec, min_size: int, use: Callable[[Image.Image], Result]
) -> Result:
    """Loads an image.

    Args:
        source: A path, a PIL image or an array.
        spec: Its `literal_levels` and `white_levels` apply.
        min_size: A JPEG is decoded only as large as needed for both sides to have this many pixels.
        use: Called with the upright 8-bit image, while its file is open.

    Returns:
        What `use` returns.
    """

    def use_file(image: Image.Image) -> Result:
        if not spec.literal_levels and is_path(source):
            check_single_frame(image, source)
        image.draft(None, (min_size, min_size))
        return use(_normalize_image(image, spec))

    if is_path(source):
        return read_image_file(source, use_file)
    try:
        if isinstance(source, Image.Image):
            return use(_normalize_image(source, spec))
        return use(_reduce_large_image(_convert_array(np.asarray(source), spec)))
    except DECODING_ERRORS as error:
        raise InputError(f"Cannot use an image: {error}.") from error


def read_min_dimension(source: ImageLike) -> int:
    """Measures an image. A file is not decoded for this.

    Args:
        source: A path, a PIL image or an array.

    Returns:
        The smaller of its height and width, in pixels.
    """
    if is_path(source):
        return read_image_file(source, lambda image: min(image.size))
    if isinstance(source, Image.Image):
        return min(source.size)
    return int(min(to_channels_last(np.asarray(source)).shape[:2]))


def read_raw_values(source: ImageLike) -> np.ndarray | None:
    """Reads an image's values without scaling them.

    Args:
        source: A path, a PIL image or an array.

    Returns:
        [height, width, channels] in the stored dtype. None for an 8-bit file or PIL image.
    """
    if is_path(source):
        return read_image_file(source, read_raw_values)
    is_image = isinstance(source, Image.Image)
    values = _read_high_depth_values(source, literal=False) if is_image else np.asarray(source)
    return None if values is None else to_channels_last(values)


def _normalize_image(image: Image.Image, spec: ImageSpec) -> Image.Image:
    result = _reduce_large_image(_convert_to_8_bits(image, spec))
    with suppress(*DECODING_ERRORS):  # Viewers show an image with a broken EXIF block as stored.
        result = result.transpose(_EXIF_TRANSPOSES[image.getexif()[ExifTags.Base.Orientation]])
    return result


def _convert_to_8_bits(image: Image.Image, spec: ImageSpec) -> Image.Image:
    values = _read_high_depth_values(image, spec.literal_levels)
    if values is None:
        image.load()
        if spec.literal_levels or image.mode not in ("L", "RGB", "RGBA"):
            return image
        is_signed = image.mode == "L" and _is_signed_tiff(image)
        if not is_signed and not _is_binary_mask(image):
            return image
        values = np.asarray(image).view(np.int8 if is_signed else np.uint8)
    result = _convert_array(values, spec)
    result.info["icc_profile"] = image.info.get("icc_profile")
    return result


def _convert_array(array: np.ndarray, spec: ImageSpec) -> Image.Image:
    pixels = scale_to_uint8(to_channels_last(array), spec.literal_levels, spec.white_levels)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _read_high_depth_values(image: Any, literal: bool) -> np.ndarray | None:
    """Returns the values of an image of more than 8 bits, which Pillow's conversion would clip."""
    if not image.mode.startswith(("I", "F")):
        is_16_bit_color = _COLOR_16_BIT_RAWMODE.search(str(getattr(image, "tile", "")))
        has_file = is_16_bit_color and image.filename
        return _read_16_bit_color(image.filename) if has_file and not literal else None
    values = np.asarray(image)
    if image.mode == "I" and literal:
        return values.astype(np.uint16)
    if image.mode == "I" and image.format == "TIFF":  # Pillow gives every integer type as int32.
        is_16_bit = image.tag_v2[ExifTags.Base.BitsPerSample] == (16,)
        signed_type = np.int16 if is_16_bit else np.int32
        return values.astype(signed_type if _is_signed_tiff(image) else np.uint32)
    return values


def _read_16_bit_color(path: str) -> np.ndarray:
    """Pillow keeps only the high bytes. Told the opposite byte order, it keeps the low ones."""

    def swap_byte_order(args: Any) -> Any:
        if isinstance(args, tuple):
            return (swap_byte_order(args[0]), *args[1:])
        return args[:-1] + ("L" if args.endswith("B") else "B")

    def read_low_bytes(image: Any) -> np.ndarray:
        image.tile = [tile._replace(args=swap_byte_order(tile.args)) for tile in image.tile]
        return np.asarray(image)

    values = read_image_file(path, lambda image: np.asarray(image).astype(np.uint16))
    values <<= 8
    values |= read_image_file(path, read_low_bytes)
    return values


def _is_signed_tiff(image: Any) -> bool:
    is_tiff = image.format == "TIFF"
    return bool(is_tiff and image.tag_v2.get(ExifTags.Base.SampleFormat) == _TIFF_SIGNED_FORMAT)


def _is_binary_mask(image: Image.Image) -> bool:
    """Returns whether all values are 0 or 1. A few pixels nearly always rule that out."""
    bounds = image.width - 1, image.height - 1
    probes = [(bounds[0] * i // 4, bounds[1] * i // 4) for i in range(5)]
    if np.max([image.getpixel(probe) for probe in probes]) > 1:
        return False
    return bool(np.max(image.getextrema()) <= 1)


def _reduce_large_image(image: Image.Image) -> Image.Image:
    """Reduces strip by strip, since converting or reducing an RGBA image copies all of it."""
    width, height = image.size
    if width * height <= LARGE_IMAGE_PIXELS:
        return image
    factor = math.isqrt(width * height // _REDUCED_PIXELS)
    mode = image.mode if image.mode in ("L", "LA", "CMYK") else "RGB"
    mode = "RGBA" if image.has_transparency_data and mode != "LA" else mode
    result = Image.new(mode, (math.ceil(width / factor), math.ceil(height / factor)))
    strip_height = factor * max(1, _REDUCED_PIXELS // (width * factor))
    for top in range(0, height, strip_height):
        strip = image.crop((0, top, width, min(top + strip_height, height))).convert(mode)
        result.paste(strip.reduce(factor), (0, top // factor))
    result.info["icc_profile"] = image.info.get("icc_profile")
    return result
