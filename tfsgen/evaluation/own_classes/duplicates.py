"""Groups the copies of one image: re-encoded, resized, brightened, flipped, rotated or cropped.

A flipped or rotated copy is looked for only within a class. Between classes it is another image:
"b" and "d", or a left and a right arrow.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from tfsgen.data.sampler import normalize_rows
from tfsgen.evaluation.own_classes.registration import ThumbnailAligner

_ROWS_PER_BLOCK = 512
_SKETCH_SIZE = 12
# Similar products share a layout, and the photos of a class share features. Copies share both.
# A rule is the minimum cosine of two sketches, and the maximum cosine distance of their features:
# absolute, and relative to the median distance, which is tiny under a fixed camera.
_UNTRANSFORMED_RULES = ((0.95, 0.025, 0.1), (0.997, 0.2, 0.5), (0.95, 1e-5, np.inf))

# A residual is 1 minus a correlation.
_MAX_DIHEDRAL_RESIDUAL = 0.003
_MAX_ALIGNED_RESIDUAL = 0.025
# A transform must also explain most of the difference. Images from a fixed camera match without it.
_MAX_RESIDUAL_RATIO = 0.1
_MAX_SEARCHED_TARGETS, _MAX_REFINED_TARGETS = 192, 3
_MIN_SEARCH_CORRELATION = 0.6
# Rendered shapes are all similar to each other, in the geometric sense, without being copies.
_TWO_TONE_BIMODALITY, _MAX_TWO_TONE_GROUP_FRACTION = 0.8, 0.6

type Pair = tuple[int, int]


def compute_sketch(pixels: np.ndarray) -> np.ndarray:
    """Reduces an image to its layout and colors.

    Args:
        pixels: uint8 [size, size, channels].

    Returns:
        float32 [12, 12, channels], with zero mean and unit norm. A uniform image gives zeros.
    """
    image = Image.fromarray(pixels.squeeze()).resize((_SKETCH_SIZE,) * 2, Image.Resampling.BILINEAR)
    levels = np.asarray(image, np.float32).ravel()
    return normalize_rows(levels - levels.mean()).reshape(_SKETCH_SIZE, _SKETCH_SIZE, -1)


def group_duplicates(
    features: np.ndarray, sketches: np.ndarray, thumbnails: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Assigns each image a group that it shares only with its copies.

    Args:
        features: float32 [image, feature], from the classifier.
        sketches: float32 [image, 12, 12, channels], from `compute_sketch`.
        thumbnails: uint8 [image, THUMBNAIL_SIZE, THUMBNAIL_SIZE], grey central squares.
        labels: int [image].

    Returns:
        int [image]. Groups are numbered from 0, in the order of their first images.
    """
    groups = DisjointSet(range(len(labels)))
    for first, second in _find_untransformed_copies(features, sketches):
        if labels[first] == labels[second] or not _is_reoriented(sketches[[first, second]]):
            groups.merge(first, second)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        for find_copies in (_find_dihedral_copies, _find_warped_copies):
            # One image stands for each group so far.
            rows = rows[np.sort(np.unique([groups[row] for row in rows], return_index=True)[1])]
            for first, second in find_copies(thumbnails[rows]):
                groups.merge(rows[first], rows[second])
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(groups[row], len(numbers)) for row in range(len(labels))])


def _find_untransformed_copies(features: np.ndarray, sketches: np.ndarray) -> Iterator[Pair]:
    features, sketches = normalize_rows(features), sketches.reshape(len(sketches), -1)
    # With this extra dimension, two uniform images have a cosine of 1.
    sketches = np.column_stack([sketches, ~sketches.any(axis=1)])
    sample = features[:: len(features) // _ROWS_PER_BLOCK + 1]
    median_distance = np.median(1 - sample @ sample.T) + 1e-6
    for start in range(0, len(features), _ROWS_PER_BLOCK):
        block = slice(start, start + _ROWS_PER_BLOCK)
        cosines, distances = sketches[block] @ sketches.T, 1 - features[block] @ features.T
        matches = [
            (cosines > min_cosine) & (distances < min(max_distance, max_ratio * median_distance))
            for min_cosine, max_distance, max_ratio in _UNTRANSFORMED_RULES
        ]
        for row, column in np.argwhere(np.triu(np.any(matches, axis=0), start + 1)).tolist():
            yield start + row, column


def _iter_orientations(images: np.ndarray) -> Iterator[np.ndarray]:
    """The eight flips and quarter turns of [image, y, x, ...], flattened. The first is identity."""
    for mirrored in (images, images[:, :, ::-1]):
        for turns in range(4):
            yield np.rot90(mirrored, turns, axes=(1, 2)).reshape(len(images), -1)


def _is_reoriented(sketch_pair: np.ndarray) -> bool:
    """Whether a flip or a quarter turn at least halves the difference between two sketches."""
    first, second = sketch_pair
    residuals = [np.sum((x - second.ravel()) ** 2) for x in _iter_orientations(first[None])]
    return bool(2 * min(residuals[1:]) < residuals[0])


def _find_dihedral_copies(thumbnails: np.ndarray) -> Iterator[Pair]:
    """Exact flips and quarter turns. Every pair is compared, over the whole thumbnail."""
    count, size = len(thumbnails), thumbnails.shape[1] // 4
    small = thumbnails.reshape(count, size, 4, size, 4).mean(axis=(2, 4), dtype=np.float32)
    flat = normalize_rows((small - small.mean(axis=(1, 2), keepdims=True)).reshape(count, -1))
    for start in range(0, count, _ROWS_PER_BLOCK):
        block = flat[start : start + _ROWS_PER_BLOCK].reshape(-1, size, size)
        residuals = (1 - oriented @ flat[start:].T for oriented in _iter_orientations(block))
        limit = np.minimum(_MAX_DIHEDRAL_RESIDUAL, _MAX_RESIDUAL_RATIO * next(residuals))
        for residual in residuals:
            for row, column in np.argwhere(np.maximum(residual, 1e-6) < limit).tolist():
                yield start + row, start + column


def _find_warped_copies(thumbnails: np.ndarray) -> list[Pair]:
    """Rotations by any angle, with a flip, a zoom or a shift."""
    aligner, groups = ThumbnailAligner(thumbnails), DisjointSet(range(len(thumbnails)))
    pairs = []
    for source in range(len(thumbnails)):
        unaligned = np.quantile(aligner.compute_unaligned_residuals(source), 0.75)
        limit = min(_MAX_ALIGNED_RESIDUAL, _MAX_RESIDUAL_RATIO * unaligned)
        # The generator is lazy, so it skips targets that an earlier candidate has connected.
        candidates = (
            (target, transform)
            for target, correlation, transform in aligner.search(source, _MAX_SEARCHED_TARGETS)
            if correlation > _MIN_SEARCH_CORRELATION and not groups.connected(source, target)
        )
        for target, transform in islice(candidates, _MAX_REFINED_TARGETS):
            if aligner.compute_residual(source, target, transform) < limit:
                groups.merge(source, target)
                pairs.append((source, target))
    largest = list(max(groups.subsets(), key=len))
    is_one_shape = len(largest) > _MAX_TWO_TONE_GROUP_FRACTION * len(thumbnails)
    return [] if is_one_shape and _is_two_tone(thumbnails[largest[0]]) else pairs


def _is_two_tone(thumbnail: np.ndarray) -> bool:
    """By Sarle's bimodality coefficient, which is 1 for exactly two levels."""
    deviations = thumbnail - thumbnail.mean()
    standardized = deviations / (deviations.std() + 1e-6)
    skewness, kurtosis = np.mean(standardized**3), np.mean(standardized**4)
    return bool(skewness**2 + 1 > _TWO_TONE_BIMODALITY * kurtosis)
