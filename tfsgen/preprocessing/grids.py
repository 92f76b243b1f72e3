"""Draws grids of samples, and encodes PNG files."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tfsgen.preprocessing.decoding import read_image_file
from tfsgen.utils.files import write_bytes
from tfsgen.utils.outputs import OutputFile

_GAP_COLOR, _DIVIDER_COLOR = (200, 200, 200), (230, 110, 20)
_GAP_WIDTH, _DIVIDER_WIDTH = 2, 6


def draw_grid(rows: Sequence[np.ndarray], inputs: int = 0, cell: int = 56) -> np.ndarray:
    """Arranges images in a grid.

    Args:
        rows: Each is uint8 [image, size, size, channels].
        inputs: The number of columns before a divider, or 0 for no divider.
        cell: Small images are enlarged by a whole factor to about this size, in pixels.

    Returns:
        uint8 [height, width, 3].
    """
    zoom = max(1, round(cell / rows[0].shape[1]))
    size = rows[0].shape[1] * zoom
    pitch, divider_width = size + _GAP_WIDTH, _DIVIDER_WIDTH if inputs else 0
    width = max(map(len, rows)) * pitch + _GAP_WIDTH + divider_width
    grid = np.full((len(rows) * pitch + _GAP_WIDTH, width, 3), _GAP_COLOR, np.uint8)
    grid[:, inputs * pitch + _GAP_WIDTH : inputs * pitch + divider_width] = _DIVIDER_COLOR
    for row, images in enumerate(rows):
        for column, image in enumerate(images):
            top = row * pitch + _GAP_WIDTH
            left = column * pitch + _GAP_WIDTH + (divider_width if column >= inputs else 0)
            grid[top : top + size, left : left + size] = image.repeat(zoom, 0).repeat(zoom, 1)
    return grid


def _is_grid(image: Image.Image) -> bool:
    top_row = np.asarray(image.convert("RGB"))[0]
    return {tuple(color) for color in top_row} == {_GAP_COLOR, _DIVIDER_COLOR}


GRID_FILE = OutputFile("a grid of samples", lambda path: read_image_file(path, _is_grid))


def encode_png(pixels: np.ndarray) -> bytes:
    """Encodes one image.

    Args:
        pixels: uint8 [height, width] or [height, width, channels].

    Returns:
        The PNG file's content.
    """
    stream = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(stream, "PNG")
    return stream.getvalue()


def save_png(path: Path, pixels: np.ndarray) -> None:
    """Writes a PNG file atomically.

    Args:
        path: The file. Its directory is created.
        pixels: uint8 [height, width] or [height, width, channels].
    """
    write_bytes(path, encode_png(pixels))
