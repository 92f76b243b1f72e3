"""Synthetic domains to train the shipped metric on. Each gives uint8 [class, image, 224, 224, 3].

They differ in what tells classes apart: a symbol, a texture, a colour, one particular object.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from scipy import ndimage

IMAGE_SIZE = 224
_IMAGES_PER_CLASS = 10
type Rng = np.random.Generator
type Sampler = Callable[[], Image.Image]


def _sample_colour(rng: Rng) -> tuple[int, ...]:
    return tuple(rng.integers(256, size=3).tolist())


def _upsample(pixels: np.ndarray, size: int = IMAGE_SIZE) -> Image.Image:
    image = Image.fromarray(pixels.squeeze()).convert("RGB")
    return image.resize((size, size), Image.Resampling.BICUBIC)


def _paste_randomly(
    subject: Image.Image,
    background: Image.Image,
    rng: Rng,
    scale: float,
    max_shift: float,
    angle_stddev: float,
) -> Image.Image:
    dimensions = (IMAGE_SIZE * scale * np.exp(rng.normal(0, 0.08, 2))).astype(int).tolist()
    subject = subject.convert("RGBA").resize(dimensions)
    subject = subject.rotate(rng.normal(0, angle_stddev), Image.Resampling.BILINEAR, True)
    corner = (IMAGE_SIZE - np.array(subject.size)) / 2 + rng.uniform(
        -max_shift, max_shift, 2
    ) * IMAGE_SIZE
    background.paste(subject, corner.astype(int).tolist(), subject)
    return background


def _simulate_camera(image: Image.Image, rng: Rng, severity: float) -> Image.Image:
    image = ImageEnhance.Brightness(image).enhance(np.exp(severity * rng.normal(-0.4, 0.5)))
    image = ImageEnhance.Color(image).enhance(np.exp(severity * rng.normal(-0.2, 0.3)))
    image = image.filter(ImageFilter.GaussianBlur(severity * rng.uniform(0, 3)))
    small = np.asarray(
        image.resize([int(IMAGE_SIZE * np.exp(-severity * rng.uniform(0.7, 2)))] * 2)
    )
    return _upsample(
        np.clip(small + rng.normal(0, 1 + 3 * severity, small.shape), 0, 255).astype("u1")
    )


def _render_classes(classes: list[Sampler], images: int) -> np.ndarray:
    return np.array([[np.asarray(sample()) for _ in range(images)] for sample in classes])


def render_badges(
    symbols: np.ndarray, backgrounds: np.ndarray, rng: Rng, severity: float
) -> np.ndarray:
    """Symbols on plates of a few designs, in front of photos."""
    plates = [
        (int(rng.choice([3, 4, 6, 40])), _sample_colour(rng), _sample_colour(rng)) for _ in range(4)
    ]

    def create_badge_sampler(symbol: np.ndarray) -> Sampler:
        corner_count, rim, fill = plates[rng.integers(len(plates))]
        draw = ImageDraw.Draw(plate := Image.new("RGBA", (IMAGE_SIZE, IMAGE_SIZE)))
        for radius, colour in ((112, rim), (90, fill)):
            draw.regular_polygon((112, 112, radius), corner_count, fill=colour)
        ink = ImageOps.invert(_upsample(symbol, 120).convert("L")).filter(ImageFilter.MaxFilter(5))
        plate.paste("black" if sum(fill) > 330 else "white", (52, 52, 172, 172), ink)
        return lambda: _simulate_camera(
            _paste_randomly(
                plate, _upsample(rng.choice(backgrounds)), rng, rng.uniform(0.65, 0.9), 0.06, 6
            ),
            rng,
            severity,
        )

    return _render_classes([*map(create_badge_sampler, symbols)], _IMAGES_PER_CLASS)


def render_objects(
    photos: np.ndarray, backgrounds: np.ndarray, rng: Rng, max_copies: int
) -> np.ndarray:
    """A class is one image, as on a package: rotated, and up to `max_copies` times in a scene."""

    def create_object_sampler(photo: np.ndarray) -> Sampler:
        def sample() -> Image.Image:
            scene = _upsample(rng.choice(backgrounds))
            for _ in range(rng.integers(max_copies) + 1):
                scene = _paste_randomly(
                    _upsample(photo), scene, rng, rng.uniform(0.35, 0.8), 0.25, 25
                )
            return _simulate_camera(scene, rng, 0.3)

        return sample

    return _render_classes([*map(create_object_sampler, photos)], _IMAGES_PER_CLASS)


def render_off_centre(classes: np.ndarray, rng: Rng) -> np.ndarray:
    """Each image anywhere on a plain background."""

    def paste_on_background(photo: np.ndarray) -> Image.Image:
        background = Image.new(
            "RGB", (IMAGE_SIZE, IMAGE_SIZE), tuple(rng.integers(150, 220, 3).tolist())
        )
        return _paste_randomly(_upsample(photo), background, rng, 0.45, 0.28, 3)

    return np.array(
        [[np.asarray(paste_on_background(photo)) for photo in images] for images in classes]
    )


def render_textures(count: int, rng: Rng, palette_count: int) -> np.ndarray:
    """Filtered noise and waves. With few palettes, only the pattern distinguishes the classes."""
    colours = [(_sample_colour(rng), _sample_colour(rng)) for _ in range(palette_count)]

    def create_texture_sampler() -> Sampler:
        blur_sigma, wave_amplitude = (
            np.exp(rng.uniform(0, 2.3, 2)),
            rng.uniform(0, 2) * rng.integers(2),
        )
        period, contrast, is_folded = (
            rng.uniform(6, 40),
            np.exp(rng.uniform(-1, 2)),
            rng.integers(2),
        )
        palette = np.array(colours[rng.integers(palette_count)])

        def sample() -> Image.Image:
            zoom = np.exp(rng.normal(0, 0.25))
            field = ndimage.gaussian_filter(rng.normal(size=(320, 320)), blur_sigma * zoom)
            field = field / field.std() + wave_amplitude * np.sin(
                np.arange(320) * 2 * np.pi / period / zoom
            )
            level = (
                np.tanh(contrast * (np.abs(field) - 0.7 if is_folded else field))[..., None] / 2
                + 0.5
            )
            dark, light = np.clip(palette + rng.normal(0, 25, (2, 3)), 0, 255)
            image = Image.fromarray((dark + level * (light - dark)).astype("u1"))
            image = image.rotate(rng.uniform(0, 180), Image.Resampling.BILINEAR)
            return _simulate_camera(image.crop((48, 48, 272, 272)), rng, 0.2)

        return sample

    return _render_classes([create_texture_sampler() for _ in range(count)], _IMAGES_PER_CLASS)


def upsample_classes(classes: np.ndarray) -> np.ndarray:
    return np.array([[np.asarray(_upsample(image)) for image in images] for images in classes])
