"""Writes the example drawings in this directory, and docs/samples.png and docs/ink.png."""

import runpy
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import tfsgen
from tfsgen.preprocessing.grids import draw_grid, save_png

EXAMPLES = Path(__file__).parent
REPOSITORY = EXAMPLES.parent
IMAGE_SIZE = 105
STROKE_WIDTH = 3
SUPERSAMPLING = 4
EXAMPLES_PER_CLASS = 3
_RADII = np.linspace(0, 1, 14)
# Each class's strokes, as (x, y) points from -1 to 1.
STROKES = {
    "arrow": [[(-1, 0), (0, 0), (1, 0)], [(0.3, -0.7), (1, 0), (0.3, 0.7)]],
    "fish": [[(-1, -0.5), (0.1, 0.55), (1, 0), (0.1, -0.55), (-1, 0.5), (-1, -0.5)]],
    "house": [[(-0.8, -0.1), (-0.8, 1), (0.8, 1), (0.8, -0.1), (-0.8, -0.1), (0, -1), (0.8, -0.1)]],
    "spiral": [list(zip(_RADII * np.cos(10 * _RADII), _RADII * np.sin(10 * _RADII), strict=True))],
    "star": [[(np.sin(0.8 * np.pi * k), -np.cos(0.8 * np.pi * k)) for k in range(6)]],
}
# The entries of `KINDS` in tests/degraded.py that docs/ink.png shows.
DEGRADATION_INDICES = (1, 2, 3, 4, 6, 7, 9, 10)


def render_strokes(strokes: list, rng: np.random.Generator) -> np.ndarray:
    """Renders strokes under a random linear map and a sinusoidal warp, as uint8 [size, size]."""
    canvas_size = IMAGE_SIZE * SUPERSAMPLING
    image = Image.new("L", (canvas_size, canvas_size), 255)
    matrix = np.eye(2) + rng.normal(0, 0.1, (2, 2))
    frequencies = rng.normal(0, 2, (2, 2))
    for stroke in map(np.array, strokes):
        points = stroke @ matrix + 0.1 * np.sin(stroke @ frequencies)
        path = [tuple(point) for point in (points * 0.3 + 0.5) * IMAGE_SIZE * SUPERSAMPLING]
        ImageDraw.Draw(image).line(path, 0, STROKE_WIDTH * SUPERSAMPLING, joint="curve")
    return np.array(image.reduce(SUPERSAMPLING))


def write_drawings(rng: np.random.Generator) -> None:
    for name, strokes in STROKES.items():
        for index in range(EXAMPLES_PER_CLASS):
            save_png(EXAMPLES / "labelled" / name / f"{index}.png", render_strokes(strokes, rng))
        save_png(EXAMPLES / "unlabelled" / f"{name}.png", render_strokes(strokes, rng))


def write_sample_grid(generator) -> None:
    """Writes one row for each class: its examples, then generated samples."""
    rows = []
    for seed, name in enumerate(STROKES):
        inputs = generator.prepare(EXAMPLES / "labelled" / name, size=84)
        rows.append(generator.generate_beside_inputs(inputs, EXAMPLES_PER_CLASS, 12, seed))
    save_png(REPOSITORY / "docs" / "samples.png", draw_grid(rows, EXAMPLES_PER_CLASS))


def write_extraction_grid(generator, rng: np.random.Generator) -> None:
    """Writes a row of degraded drawings above a row of their extracted strokes."""
    degradations = runpy.run_path(str(REPOSITORY / "tests" / "degraded.py"))["KINDS"]
    drawings = [np.array(Image.open(file)) for file in sorted(EXAMPLES.glob("unlabelled/*.png"))]
    images = [degradations[i](drawings[i % len(drawings)], rng) for i in DEGRADATION_INDICES]
    thumbnails = [ImageOps.pad(image.convert("RGB"), (112, 112), color="grey") for image in images]
    extracted = generator.prepare(images).repeat(4, 1).repeat(4, 2).repeat(3, 3)  # To 112 px RGB.
    save_png(REPOSITORY / "docs" / "ink.png", draw_grid([np.stack(thumbnails), extracted]))


def main() -> None:
    rng = np.random.default_rng(0)
    generator = tfsgen.load("matchinggan-omniglot")
    write_drawings(rng)
    write_sample_grid(generator)
    write_extraction_grid(generator, rng)


if __name__ == "__main__":
    main()
