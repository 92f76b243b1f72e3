"""Simulated photos that resemble drawings, and drawings that resemble photos.

Each function takes a `PIL.Image` and two random generators, and returns a `PIL.Image`.
`class_rng` has the same state for every image of a class, and `rng` differs between images.
"""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

SIZE = 200


def _to_image(levels):
    return Image.fromarray(np.clip(levels, 0, 255).astype(np.uint8))


def _encode_jpeg(image):
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=85)
    return Image.open(stream)


def _make_noise(rng, rows, columns):
    """Gaussian noise of that resolution, interpolated to float32 [SIZE, SIZE]."""
    coarse = Image.fromarray(rng.normal(size=(rows, columns)).astype(np.float32))
    return np.asarray(coarse.resize((SIZE, SIZE), Image.Resampling.BICUBIC))


def _blur(mask, radius):
    return np.asarray(mask.filter(ImageFilter.GaussianBlur(radius)), np.float32) / 255


def _draw_silhouette(class_rng, rng):
    """An ellipse, box, bottle or irregular outline, from compact to five times as long as wide."""
    shape, aspect = class_rng.integers(4), 5 ** -(class_rng.uniform() ** 2)
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    x, y = np.cos(angles), np.sin(angles)
    if shape in (1, 2):
        x, y = np.sign(x) * np.abs(x) ** 0.2, np.sign(y) * np.abs(y) ** 0.2
    if shape == 2:
        x = x * np.where(y < -0.6, 0.35, 1)
    if shape == 3:
        waves = sum(np.cos(k * angles + class_rng.uniform(0, 7)) for k in (2, 3, 5))
        x, y = x * (0.8 + 0.12 * waves), y * (0.8 + 0.12 * waves)
    radius = SIZE / 2 * class_rng.uniform(0.3, 0.92) * rng.uniform(0.9, 1)
    angle = class_rng.choice([0, np.pi / 2, 0.7]) + rng.normal(0, 0.1)
    points = (aspect * x + 1j * y) * radius * np.exp(1j * angle) + SIZE / 2 * (1 + 1j)
    mask = Image.new("L", (SIZE, SIZE))
    ImageDraw.Draw(mask).polygon([(point.real, point.imag) for point in points], 255)
    return mask


def simulate_product(photo, class_rng, rng):
    """A cut-out on white or light grey. Some are pale or nearly plain, and some cast a shadow."""
    mask = _draw_silhouette(class_rng, rng)
    pixels = np.asarray(photo.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC), float)
    detail = class_rng.choice([1, 1, 0.4])
    pixels = pixels.mean((0, 1)) * (1 - detail) + detail * pixels
    pixels = 255 - (255 - pixels) * class_rng.choice([1, 1, 0.5])
    shadow = class_rng.choice([0, 0.3]) * np.roll(_blur(mask, 5), 6, axis=0)
    background = class_rng.choice([255, 255, 240]) * (1 - shadow)
    alpha = _blur(mask, 0.7)[..., None]
    return _encode_jpeg(_to_image(alpha * pixels + (1 - alpha) * background[..., None]))


def _draw_defects(kind, rng):
    """float32 [SIZE, SIZE] from 0 to 1: scratches, a crack, pits, patches, streaks or nothing."""
    mask = Image.new("L", (SIZE, SIZE))
    draw = ImageDraw.Draw(mask)
    direction = np.exp(1j * (rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)])))

    def draw_path(length, curvature, width):
        steps = direction * np.exp(1j * np.cumsum(rng.normal(0, curvature, 24))) * length / 24
        points = np.cumsum(steps) - steps.sum() / 2 + complex(*rng.uniform(0.25, 0.75, 2) * SIZE)
        draw.line([(x.real, x.imag) for x in points], int(rng.uniform(150, 255)), int(width))

    if kind == "scratches":
        for _ in range(rng.integers(1, 4)):
            draw_path(rng.uniform(0.5, 2) * SIZE, 0.01, rng.uniform(1, 6))
    elif kind == "crack":
        draw_path(rng.uniform(1, 2) * SIZE, 0.25, rng.uniform(2, 7))
    elif kind == "streaks":
        for _ in range(rng.integers(1, 6)):
            draw_path(rng.uniform(0.1, 0.5) * SIZE, 0.05, rng.uniform(3, 12))
    elif kind == "pits":
        for _ in range(rng.integers(2, 60)):
            draw.circle(tuple(rng.uniform(0, SIZE, 2)), rng.uniform(1, 4), 255)
    elif kind == "patches":
        mask = _to_image(400 * (_make_noise(rng, 7, 7) + 0.3 * _make_noise(rng, 40, 40) - 0.9))
    return _blur(mask, rng.uniform(0.5, 1.5))


def _add_defects(texture, class_rng, rng):
    kind = class_rng.choice(["scratches", "scratches", "crack", "streaks", "pits", "patches", ""])
    level = class_rng.uniform(50, 210) + rng.normal(0, 10)
    is_light = kind == "scratches" and class_rng.uniform() < 0.6
    contrast = class_rng.uniform(0.15, 0.7) * ((255 - level) if is_light else -level)
    defects = _draw_defects(kind, rng) * (1 + 0.2 * _make_noise(rng, 20, 20))
    illumination = 1 + class_rng.uniform(0, 0.12) * _make_noise(rng, 2, 3)
    levels = (level + texture + contrast * defects) * illumination
    return _encode_jpeg(_to_image(levels + rng.normal(0, 1.5, levels.shape)))


def simulate_surface(_, class_rng, rng):
    """Grey sheet metal or concrete: isotropic or brushed grain, with defects."""
    rows, columns = class_rng.choice([(100, 100), (50, 50), (8, 120), (120, 8)])
    grain = _make_noise(rng, rows, columns) + 0.5 * _make_noise(rng, 14, 14)
    return _add_defects(1.5 * 8 ** class_rng.uniform() * grain, class_rng, rng)


def simulate_texture(photo, class_rng, rng):
    """A photo as a grey texture of low contrast, with defects."""
    pixels = np.asarray(photo.convert("L").resize((SIZE, SIZE), Image.Resampling.BICUBIC), float)
    standardized = (pixels - pixels.mean()) / (pixels.std() + 1)
    return _add_defects(class_rng.uniform(3, 14) * standardized, class_rng, rng)


def _get_alpha(drawing):
    return 1 - np.asarray(drawing.convert("L"), np.float32)[..., None] / 255


def _choose_pen_color(rng):
    return rng.permutation([rng.uniform(0, 60), rng.uniform(0, 160), rng.uniform(120, 230)])


def simulate_colored_pen(drawing, class_rng, rng):
    """One or two pen colors, on white, cream or yellow paper."""
    alpha = _get_alpha(drawing)
    colors = [_choose_pen_color(rng) for _ in range(class_rng.integers(1, 3))]
    is_left = (np.arange(drawing.width) < drawing.width / 2)[:, None]
    ink = np.where(is_left, colors[0], colors[-1])
    paper = class_rng.choice([(255, 255, 255), (255, 255, 255), (245, 235, 210), (250, 240, 150)])
    return _encode_jpeg(_to_image(paper * (1 - alpha + alpha * ink / 255)))


def simulate_transparent(drawing, class_rng, rng):
    """Black or colored strokes that exist only in the alpha channel."""
    alpha = _get_alpha(drawing)
    color = _choose_pen_color(rng) * class_rng.integers(2)
    return _to_image(np.dstack([color * np.ones_like(alpha), 255 * alpha]))


def simulate_chalk(drawing, class_rng, rng):
    """Grainy light strokes on a dark, smudged board."""
    alpha = _get_alpha(drawing.resize((SIZE, SIZE), Image.Resampling.BICUBIC))
    alpha *= rng.uniform(0.6, 1, alpha.shape)
    board = class_rng.uniform(25, 70) * class_rng.choice([(1, 1, 1), (0.7, 1.2, 0.9)])
    board = board + 4 * _make_noise(rng, 6, 6)[..., None] + rng.normal(0, 3, alpha.shape)
    return _encode_jpeg(_to_image(board + alpha * (235 - board)))


def simulate_tight_crop(drawing, class_rng, rng):
    """Cropped to the bounding box, so that strokes touch all four edges."""
    return drawing.crop(drawing.convert("L").point(lambda level: level < 128).getbbox())


def simulate_doodle(_, class_rng, rng):
    """A dense sketch of curves, loops and scribbles that fills its frame, from 28 to 200 px."""
    canvas = Image.new("L", (2 * SIZE, 2 * SIZE), 255)
    width = int(4 * 4 ** class_rng.uniform())
    for _ in range(class_rng.integers(3, 14)):
        turns = rng.normal(rng.choice([0, 0, 0.2]), rng.choice([0.03, 0.2]), 32)
        steps = np.exp(1j * (np.cumsum(turns) + rng.uniform(0, 7))) * rng.uniform(1, 12)
        if rng.uniform() < 0.1:  # Shading, back and forth.
            steps = steps[0] * (0.3j + 6 * (-1) ** np.arange(32))
        points = np.cumsum(steps)
        points += complex(*rng.normal(SIZE, SIZE / 4, 2)) - points.mean()
        ImageDraw.Draw(canvas).line([(x.real, x.imag) for x in points], 0, width, "curve")
    size = int(class_rng.choice([28, 28, 64, SIZE]))
    cropped = simulate_tight_crop(canvas, class_rng, rng)
    framed = ImageOps.expand(cropped, int(class_rng.choice([0, 30])), 255)
    return ImageOps.pad(framed, (size, size), Image.Resampling.BOX, 255)
