"""Transparent images on either side of the rule that selects their background."""

import numpy as np
from PIL import Image

# File name -> the colour of a square on a transparent canvas, and the expected background.
_SQUARES = {
    "white on transparent.png": ((255, 255, 255), 0),
    "light on transparent.png": ((161, 200, 255), 0),
    "one dark channel on transparent.png": ((255, 255, 160), 255),
    "black on transparent.png": ((0, 0, 0), 255),
}


def write_transparent_images(directory):
    """Returns each file's expected background level, by its path."""
    for name, (colour, _) in _SQUARES.items():
        pixels = np.zeros((64, 64, 4), np.uint8)
        pixels[16:48, 16:48] = (*colour, 255)
        Image.fromarray(pixels).save(directory / name)
    return {directory / name: background for name, (_, background) in _SQUARES.items()}
