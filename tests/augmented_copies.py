"""What dataset augmenters write. Each function maps a `PIL.Image` and an rng to a copy of it."""

import io

import numpy as np
from PIL import Image, ImageEnhance
from scipy import ndimage


def _finish(image, rng):
    """Changes the brightness by up to 25%, and compresses the result."""
    stream = io.BytesIO()
    ImageEnhance.Brightness(image).enhance(rng.uniform(0.75, 1.25)).save(stream, "JPEG", quality=85)
    return Image.open(stream)


def _maybe_mirror(image, rng):
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.integers(2) else image


def flip_or_turn(image, rng):
    """One of the seven flips and quarter turns."""
    return _finish(image.transpose(Image.Transpose(rng.integers(7))), rng)


def rotate_slightly(image, rng):
    """As Roboflow: up to 15 degrees, with black corners."""
    rotated = _maybe_mirror(image, rng).rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
    return _finish(rotated, rng)


def rotate_freely(image, rng):
    """Any angle, with black corners."""
    rotated = _maybe_mirror(image, rng).rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR)
    return _finish(rotated, rng)


def rotate_and_crop(image, rng):
    """As Augmentor: up to 25 degrees, cropped so that no corner is empty."""
    angle = rng.uniform(-25, 25)
    zoom = np.cos(np.radians(angle)) + abs(np.sin(np.radians(angle)))
    left, top = np.multiply(image.size, (1 - 1 / zoom) / 2).tolist()
    box = (left, top, image.width - left, image.height - top)
    rotated = _maybe_mirror(image, rng).rotate(angle, Image.Resampling.BICUBIC)
    return _finish(rotated.resize(image.size, Image.Resampling.BICUBIC, box), rng)


def rotate_shift_and_zoom(image, rng):
    """As Keras: up to 40 degrees, 10% of shift and of zoom on each axis, and a repeated edge."""
    pixels = np.asarray(_maybe_mirror(image, rng).convert("RGB"))
    angle, size = np.radians(rng.uniform(-40, 40)), np.array(pixels.shape[:2])
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix = rotation * rng.uniform(0.9, 1.1, 2)
    offset = size / 2 - matrix @ (size / 2) + size * rng.uniform(-0.1, 0.1, 2)
    mode = rng.choice(["nearest", "reflect"])
    channels = [
        ndimage.affine_transform(channel, matrix, offset, order=1, mode=mode)
        for channel in pixels.transpose(2, 0, 1)
    ]
    return _finish(Image.fromarray(np.dstack(channels)), rng)


AUGMENTATIONS = [
    flip_or_turn,
    rotate_slightly,
    rotate_freely,
    rotate_and_crop,
    rotate_shift_and_zoom,
]
