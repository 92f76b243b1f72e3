"""Decides whether images are line drawings or photos.

Drawings are one narrow kind of image, and photos are all the rest. So the classifier only looks
for reasons against a drawing: each of a few linear units adds a penalty, and none subtracts one.
That makes the accepted region convex for each hypothesis of `stroke_statistics`.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfsgen.preprocessing.decoding import ImageLike
from tfsgen.preprocessing.preparation import try_preprocess_images
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.preprocessing.stroke_statistics import (
    IMAGE_SIZE,
    StrokeStatistics,
    compute_stroke_statistics,
)
from tfsgen.preprocessing.white_levels import fit_white_levels
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import read_json

# benchmarks/experiments/domain_detection.py fits and writes it.
WEIGHTS_FILE = Path(__file__).parents[1] / "bundled" / "domain_detection" / "weights.json"
IMAGE_SPEC = ImageSpec(IMAGE_SIZE, 3)
_MAX_SAMPLED_IMAGES = 16
_MAX_LOG_ODDS = 6.0  # So that no one image outweighs a set.


class DomainClassifier(NamedTuple):
    """Log odds of a drawing = `intercept` - sum(relu(statistics @ `kernel` + `bias`))."""

    kernel: np.ndarray  # [statistic, unit]
    bias: np.ndarray  # [unit]
    intercept: float

    def compute_log_odds(self, statistics: np.ndarray) -> np.ndarray:
        """Maps [..., hypothesis, statistic] to [...], under each image's best hypothesis."""
        penalties = np.maximum(statistics @ self.kernel + self.bias, 0).sum(axis=-1)
        log_odds = self.intercept - np.nan_to_num(penalties, nan=np.inf).min(axis=-1)
        return np.asarray(log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS))


@cache
def load_domain_classifier() -> DomainClassifier:
    """Returns the bundled classifier."""
    weights = read_json(WEIGHTS_FILE)
    kernel = np.array([weights["kernel"][name] for name in StrokeStatistics._fields])
    return DomainClassifier(kernel, np.array(weights["bias"]), weights["intercept"])


def is_drawing_set(sources: Sequence[ImageLike] | np.ndarray) -> bool:
    """Decides whether a set of images shows line drawings, in any ink and perhaps on real paper.

    Args:
        sources: Paths, PIL images or arrays, or one uint8 [image, height, width, channels] array.
            At most 16 are read, spread evenly. Unreadable ones are ignored.

    Returns:
        True for drawings. False for photos, blank images, or no readable image.
    """
    count = min(len(sources), _MAX_SAMPLED_IMAGES)
    sample = [sources[index * len(sources) // count] for index in range(count)]
    statistics = [
        compute_stroke_statistics(result.pixels)
        for result in try_preprocess_images(sample, fit_white_levels(IMAGE_SPEC, sample))
        if not isinstance(result, InputError)
    ]
    if not statistics:
        return False
    return bool(load_domain_classifier().compute_log_odds(np.stack(statistics)).mean() > 0)
