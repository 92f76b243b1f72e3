"""Makes an image square, at a model's size."""

import numpy as np
from PIL import Image

from tfsgen.preprocessing.spec import ImageSpec

_MAX_PADDED_SCALE = 32  # Times the model's size. The square around a long strip would be huge.


def fit_to_square(image: Image.Image, spec: ImageSpec) -> Image.Image:
    """Crops, pads or stretches an image, as `spec.fit` says. With "ink" it pads.

    Args:
        image: An 8-bit image of any size.
        spec: Gives the fit, the size and the filter.

    Returns:
        An image of `spec.size` by `spec.size` pixels, in the same mode.
    """
    if image.width != image.height and spec.fit != "stretch":
        image = _crop_center(image) if spec.fit == "crop" else _pad_to_square(image, spec.size)
    return image.resize((spec.size, spec.size), Image.Resampling[spec.filter.upper()])


def to_pixels(image: Image.Image, spec: ImageSpec) -> np.ndarray:
    """Returns an image of the spec's size as uint8 [size, size, channels]."""
    return np.asarray(image.convert("L" if spec.channels == 1 else "RGB")).reshape(spec.shape)


def resize_images(pixels: np.ndarray, spec: ImageSpec) -> np.ndarray:
    """Converts preprocessed images to another size or number of channels.

    Args:
        pixels: uint8 [image, height, width, 1 or 3].
        spec: The target.

    Returns:
        uint8 [image, *spec.shape].
    """
    if pixels.shape[1:] == spec.shape:
        return pixels
    images = (Image.fromarray(x[..., 0] if x.shape[2] == 1 else x) for x in pixels)
    return np.stack([to_pixels(fit_to_square(image, spec), spec) for image in images])


def _crop_center(image: Image.Image) -> Image.Image:
    size = min(image.size)
    left, top = (image.width - size) // 2, (image.height - size) // 2
    return image.crop((left, top, left + size, top + size))


def _pad_to_square(image: Image.Image, target_size: int) -> Image.Image:
    """Pads with the mean of the four corners, so that either polarity keeps its background."""
    if (scale := target_size * _MAX_PADDED_SCALE / max(image.size)) < 1:
        width, height = (max(1, round(length * scale)) for length in image.size)
        image = image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2.0)
    corners = np.asarray(image)[[0, 0, -1, -1], [0, -1, 0, -1]].reshape(4, -1)
    background = tuple(int(level) for level in np.rint(corners.mean(axis=0)))
    size = max(image.size)
    square = Image.new(image.mode, (size, size), background)
    square.paste(image, ((size - image.width) // 2, (size - image.height) // 2))
    return square
