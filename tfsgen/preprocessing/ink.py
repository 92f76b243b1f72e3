"""Runs the bundled stroke extraction graphs of `tfsgen.layers.ink` on ONNX Runtime."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tfsgen.preprocessing.framing import fit_to_square
from tfsgen.preprocessing.spec import ImageSpec

GRAPH_DIRECTORY = Path(__file__).parents[1] / "bundled" / "ink"
PRECHECK_SIZE = 28  # The input size of `is_clean`.
CANVAS_SIZE = 512  # The input size of `find_ink`.
# A transparent image whose gray levels all exceed this is composited on black.
LIGHT_INK_LEVEL = 160
MAX_PHOTO_SCORE = 0.6  # An image with a higher photo score is a photo.
MAX_MEDIAN_PHOTO_SCORE = 0.42  # So are the images of a set with a higher median score.
MIN_SET_SIZE = 3  # The number of images from which the median applies.

_OUTPUT_NAMES = ("drawing", "found", "clutter")  # In the graph, in the order of `Ink`'s fields.
_LOG_ERRORS_ONLY = 3


class Ink(NamedTuple):
    """The result of stroke extraction.

    Attributes:
        drawing: The strokes, black on white, centered in a square image of mode "L".
        found: False for a blank page.
        photo_score: From 0 for strokes on a uniform background to 1 for a textured photo.
    """

    drawing: Image.Image
    found: bool
    photo_score: float


def is_clean(image: Image.Image, stroke_width: float) -> bool:
    """Checks whether an image can skip stroke extraction.

    Args:
        image: A grayscale image of mode "L", of any size.
        stroke_width: The expected stroke width, as a fraction of the image size.

    Returns:
        Whether the image is black on white and centered, with strokes of about that width.
    """
    inputs = {
        "plain": np.asarray(fit_to_square(image, ImageSpec(PRECHECK_SIZE, 1, "pad"))),
        "stroke": np.array([stroke_width], np.float32),
    }
    return bool(_load_session("is_clean").run(None, inputs)[0].item())


def find_ink(image: Image.Image, stroke_width: float) -> Ink:
    """Extracts the strokes of a drawing, and renders them at a uniform width.

    Args:
        image: A grayscale image of mode "L", of any size.
        stroke_width: The width to render, as a fraction of the output size.

    Returns:
        The drawing, whether there is one, and the image's photo score.
    """
    inputs = {
        "canvas": np.asarray(image.resize((CANVAS_SIZE, CANVAS_SIZE), Image.Resampling.BILINEAR)),
        "aspect": np.array([image.width / image.height], np.float32),
        "stroke": np.array([stroke_width], np.float32),
    }
    drawing, found, photo_score = _load_session("find_ink").run(list(_OUTPUT_NAMES), inputs)
    return Ink(Image.fromarray(drawing), bool(found.item()), photo_score.item())


@cache
def _load_session(graph_name: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Callers process images in parallel.
    options.log_severity_level = _LOG_ERRORS_ONLY
    path = GRAPH_DIRECTORY / f"{graph_name}.onnx"
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
