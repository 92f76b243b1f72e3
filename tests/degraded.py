"""Simulated scans, photos and exports of a clean drawing.

Each public function takes the drawing, uint8 [size, size] in black on white, and a NumPy random
generator. It returns a Pillow image.
"""

import io

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage


def _compute_darkness(clean, zoom=1):
    size = [zoom * length for length in clean.shape]
    image = Image.fromarray(clean).resize(size, Image.Resampling.BICUBIC)
    return 1 - np.asarray(image, np.float32) / 255


def _to_image(levels):
    return Image.fromarray(np.clip(levels, 0, 255).astype(np.uint8))


def _to_jpeg_image(levels):
    stream = io.BytesIO()
    _to_image(levels).save(stream, "JPEG", quality=80)
    return Image.open(stream)


def _render_centerlines(clean, zoom, radius):
    """Returns the darkness of the strokes' centerlines, drawn with `radius` pixels."""
    mask = ndimage.gaussian_filter(_compute_darkness(clean, zoom), zoom) > 0.5
    depth = ndimage.distance_transform_edt(mask)
    is_centerline = (np.hypot(*np.gradient(depth)) < 0.75) & (depth > 0.6 * zoom)
    return np.clip(radius + 0.5 - ndimage.distance_transform_edt(~is_centerline), 0, 1)


def _sample_illumination(shape, rng):
    """Returns a horizontal brightness gradient, times a shadow with a straight edge."""
    y, x = np.indices(shape) / max(shape)
    angle = rng.uniform(0, 2 * np.pi)
    edge_distance = (x - 0.5) * np.cos(angle) + (y - 0.4) * np.sin(angle) + rng.uniform(-0.2, 0.2)
    shadow_depth, edge_width = rng.uniform(0.2, 0.5), rng.uniform(0.01, 0.15)
    transmission = 1 - shadow_depth * (1 + np.tanh(edge_distance / edge_width)) / 2
    return transmission * (1 - rng.uniform(0, 0.3) * x) * rng.uniform(0.7, 1)


def _pad_to_page(darkness, shape, rng, centered):
    """Pads to `shape`, with the drawing near the center or in a random corner."""
    page = np.zeros(shape, np.float32)
    fractions = rng.uniform(0.3, 0.7, 2) if centered else rng.integers(2, size=2)
    top, left = (np.subtract(shape, darkness.shape) * fractions).astype(int)
    page[top : top + len(darkness), left : left + len(darkness)] = darkness
    return page


def simulate_gray_background(clean, rng):
    return _to_image(rng.uniform(170, 245) * (1 - _compute_darkness(clean)))


def simulate_shadow(clean, rng):
    darkness = _compute_darkness(clean, 3)
    return _to_jpeg_image(250 * _sample_illumination(darkness.shape, rng) * (1 - 0.85 * darkness))


def simulate_pencil(clean, rng):
    darkness = _render_centerlines(clean, 4, 2.5)
    pressure = ndimage.zoom(rng.uniform(0.6, 1, (7, 7)), len(darkness) / 7, order=1)
    grain = rng.uniform(0.5, 1, darkness.shape)
    levels = 235 * (1 - 0.4 * darkness * pressure * grain)
    return _to_image(levels + rng.normal(0, 3, darkness.shape))


def simulate_ballpoint(clean, rng):
    darkness = _pad_to_page(_render_centerlines(clean, 5, 0.8), (600, 800), rng, centered=True)
    return _to_jpeg_image(250 - darkness[..., None] * [220, 200, 90])


def simulate_white_on_black(clean, rng):
    return _to_image(255 * _compute_darkness(clean))


def simulate_white_on_transparent(clean, rng):
    return _to_image(np.dstack([np.full((*clean.shape, 3), 255), 255 * _compute_darkness(clean)]))


def simulate_small_in_corner(clean, rng):
    darkness = _pad_to_page(_compute_darkness(clean), (480, 640), rng, centered=False)
    return _to_image(255 - 255 * darkness)


def simulate_marker(clean, rng):
    return _to_image(255 - 255 * _render_centerlines(clean, 3, 13))


def simulate_specks(clean, rng):
    darkness = _pad_to_page(_compute_darkness(clean, 3), (480, 640), rng, centered=True)
    for y, x in rng.integers((478, 638), size=(25, 2)):
        darkness[y : y + rng.integers(1, 4), x : x + rng.integers(1, 4)] = 1
    return _to_image(245 * (1 - darkness))


def simulate_ruled_page(clean, rng):
    darkness = _pad_to_page(_render_centerlines(clean, 4, 1.5), (600, 800), rng, centered=True)
    lines = Image.new("L", (800, 600))
    for y in range(-40, 640, 45):
        ImageDraw.Draw(lines).line([(0, y), (800, y + 25)], 255, 2)
    page = (1 - 0.75 * darkness) * (1 - np.asarray(lines) / 255 * 0.22)
    levels = 240 * page * _sample_illumination(page.shape, rng)
    return _to_jpeg_image(levels + rng.normal(0, 3, page.shape))


def simulate_sheet_on_table(clean, rng):
    darkness = _pad_to_page(_render_centerlines(clean, 3, 1.2), (600, 800), rng, centered=True)
    sheet_mask = Image.new("L", (800, 600))
    corners = np.array([(90, 40), (710, 40), (710, 560), (90, 560)]) + rng.normal(0, 25, (4, 2))
    ImageDraw.Draw(sheet_mask).polygon(corners.ravel().tolist(), 1)
    table_level = rng.uniform(40, 170)
    table = table_level * (1 + ndimage.gaussian_filter(rng.normal(0, 2, darkness.shape), (1, 30)))
    scene = np.where(np.asarray(sheet_mask), 240 * (1 - 0.7 * darkness), table)
    levels = ndimage.gaussian_filter(scene * _sample_illumination(scene.shape, rng), 0.8)
    return _to_jpeg_image(levels + rng.normal(0, 3, scene.shape))


KINDS = [
    simulate_gray_background,
    simulate_shadow,
    simulate_pencil,
    simulate_ballpoint,
    simulate_white_on_black,
    simulate_white_on_transparent,
    simulate_small_in_corner,
    simulate_marker,
    simulate_specks,
    simulate_ruled_page,
    simulate_sheet_on_table,
]
