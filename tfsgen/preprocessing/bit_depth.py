"""Scales arrays of any numeric type to 8 bits.

A file does not say how many of its bits a camera used: 12-bit data is usually stored in 16. So the
value of white is inferred from the values. A dataset or task has one white level for each storage
type, which keeps the differences in exposure between its images.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from tfsgen.utils.errors import InputError

BIT_DEPTHS = (1, 8, 10, 12, 14, 16, 31, 32)  # A mask has one bit, and a signed int32 has 31.
MAX_OUTLIER_FRACTION = 0.01  # Of an image's pixels may be hot pixels.
# An image is refused if a stored white level would clip this fraction of it, or if its own
# brightest region is this many times as bright.
MAX_CLIPPED_FRACTION, MAX_OVEREXPOSURE = 0.5, 16
_STORAGE_TYPE_COUNT = 3  # 16-bit integer, wider integer, float
_MIN_PEAK_OF_255 = 16  # Floats that peak between 1 and this could be on either scale.
_FLOAT_TOLERANCE = 1e-3  # Resampling leaves floats this far outside their range.
_MAX_SAMPLED_PIXELS = 2**22
_VALUES_PER_CHUNK = 2**22
_MIN_CHANNEL_CORRELATION = 0.8


def to_channels_last(array: np.ndarray) -> np.ndarray:
    """Returns one image as [height, width, channels].

    Args:
        array: Numbers, as [height, width] or with up to 4 channels first or last.
    """
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise InputError(f"an image array must hold numbers, got {array.dtype} {array.shape}")
    if array.ndim == 2:
        return array[..., None]
    if array.ndim == 3 and array.shape[2] <= 4:
        return array
    if array.ndim == 3 and array.shape[0] in (1, 3, 4):
        return array.transpose(1, 2, 0)
    raise InputError(f"an image array is [height, width, up to 4 channels], got {array.shape}")


def has_channels_first(planes: np.ndarray) -> bool:
    """Tells one colour image from several grey ones, by the correlation of the planes.

    Args:
        planes: Numbers, [plane, height, width].

    Returns:
        Whether the planes are the channels of one image.
    """
    if len(planes) not in (3, 4):
        return False
    flat = planes[:3].reshape(3, -1).astype(float)
    return bool(np.ptp(flat, 1).all() and np.corrcoef(flat).min() > _MIN_CHANNEL_CORRELATION)


def measure_white_levels(image: np.ndarray, literal: bool = False) -> tuple[float, ...]:
    """Infers the white level of one image.

    Args:
        image: Numbers, [height, width, channels].
        literal: Take the range of the storage type, not the fewest bits that hold the values.

    Returns:
        A value for `ImageSpec.white_levels`. Empty for an 8-bit image.
    """
    if (index := _get_storage_index(image)) is None:
        return ()
    level = _infer_white_level(_drop_alpha(image), literal)
    return tuple(level if i == index else 0.0 for i in range(_STORAGE_TYPE_COUNT))


def merge_white_levels(*white_levels: Sequence[float]) -> tuple[float, ...]:
    """Combines the white levels of several images or sets.

    Args:
        *white_levels: Values of `ImageSpec.white_levels`.

    Returns:
        The highest level for each storage type.
    """
    return tuple(max(levels) for levels in zip_longest(*white_levels, fillvalue=0.0))


def scale_to_uint8(
    image: np.ndarray, literal: bool = False, white_levels: Sequence[float] = ()
) -> np.ndarray:
    """Converts an image to 8 bits.

    Args:
        image: Numbers, [height, width, channels]. A second or fourth channel is alpha.
        literal: As for `measure_white_levels`.
        white_levels: Those of the image's dataset or task. Without one for its storage type,
            the image's own values decide.

    Returns:
        uint8 [height, width, channels].
    """
    index = _get_storage_index(image)
    if index is None:
        white = _infer_white_level(image, literal)
        return image if image.dtype == np.uint8 and white == 255 else _scale(image, white)
    color = _drop_alpha(image)
    if white := (white_levels[index] if index < len(white_levels) else 0):
        _check_exposure(color, white)
    else:
        white = _infer_white_level(color, literal)
    if color.shape == image.shape:
        return _scale(image, white)
    alpha = image[..., -1:]
    opaque = max(white, _infer_white_level(alpha, literal))
    return np.concatenate([_scale(color, white), _scale(alpha, opaque)], axis=-1)


def _get_storage_index(array: np.ndarray) -> int | None:
    """Returns the index in `white_levels` for the array's type. None for 8 bits or fewer."""
    if array.dtype.kind == "f":
        return 2
    return None if array.itemsize == 1 else 0 if array.itemsize == 2 else 1


def _drop_alpha(image: np.ndarray) -> np.ndarray:
    return image[..., :-1] if image.shape[-1] in (2, 4) else image


def _subsample(image: np.ndarray) -> np.ndarray:
    stride = math.ceil(math.sqrt(image.shape[0] * image.shape[1] / _MAX_SAMPLED_PIXELS))
    return image[::stride, ::stride]


def _compute_peak(image: np.ndarray) -> float:
    """Returns the brightest value, hot pixels aside: those are few, and fill no 2x2 block."""
    brightness = _subsample(image).max(axis=-1)
    outlier_count = int(MAX_OUTLIER_FRACTION * brightness.size)
    rank = brightness.size - 1 - outlier_count
    percentile = np.partition(brightness, rank, axis=None)[rank]
    row_minimum = np.minimum(brightness[1:], brightness[:-1])
    block_minimum = np.minimum(row_minimum[:, 1:], row_minimum[:, :-1])
    return float(block_minimum.max(initial=percentile))


def _check_range(image: np.ndarray) -> None:
    if image.dtype.kind in "bu":
        return
    low, high = float(image.min()), float(image.max())
    if not low >= -_FLOAT_TOLERANCE or not np.isfinite(high):
        raise InputError(
            f"its values run from {low:g} to {high:g}, so it is unclear which is black; "
            "rescale it to floats in 0 to 1, or to uint8"
        )


def _check_exposure(image: np.ndarray, white: float) -> None:
    _check_range(image)
    peak = _compute_peak(image)
    is_clipped = _subsample(image).max(axis=-1) > white * (1 + _FLOAT_TOLERANCE)
    if peak > MAX_OVEREXPOSURE * white or is_clipped.mean() > MAX_CLIPPED_FRACTION:
        raise InputError(
            f"its values run up to {peak:g}, but white is {white:g} in the examples; give it the "
            "same bit depth, or add an example that is as bright"
        )


def _infer_white_level(image: np.ndarray, literal: bool) -> float:
    """Returns the white of the fewest bits that hold the image, or with `literal` of its type."""
    _check_range(image)
    is_float = image.dtype.kind == "f"
    peak = float(image.max()) if literal or image.itemsize == 1 else _compute_peak(image)
    if image.dtype.kind in "bf" and peak <= 1 + _FLOAT_TOLERANCE:
        return 1.0
    if is_float and _MIN_PEAK_OF_255 <= peak <= 255 * (1 + _FLOAT_TOLERANCE):
        return 255.0
    if is_float and (peak < _MIN_PEAK_OF_255 or (_subsample(image) % 1).any()):
        raise InputError(
            f"its floats run up to {peak:g}, so it is unclear which is white; "
            "rescale it to 0 to 1, or to uint8"
        )
    if literal and peak <= 65535:
        return 65535.0 if image.dtype.name == "uint16" or peak > 255 else 255.0
    if 255 < peak <= 65535 and not (_subsample(image) % 257).any():  # 8 bits, spread over 16.
        return 65535.0
    if image.dtype.name == "int16" and peak >= 2**14:
        return 32767.0
    for bits in BIT_DEPTHS:
        if peak < 2**bits:
            return float(2**bits - 1)
    raise InputError(f"its values run up to {peak:g}; rescale it to floats in 0 to 1, or to uint8")


def _scale(image: np.ndarray, white: float) -> np.ndarray:
    """Works on a few rows at a time: float copies of a whole large image would take gigabytes."""
    result = np.empty(image.shape, np.uint8)
    row_count = max(1, _VALUES_PER_CHUNK // image[0].size)
    for start in range(0, len(image), row_count):
        rows = slice(start, start + row_count)
        result[rows] = np.rint(image[rows].astype(np.float32) * (255 / white)).clip(0, 255)
    return result
