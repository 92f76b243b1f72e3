"""Stroke extraction: finds the drawing in an image, and renders it as the drawing models expect.

This is the only implementation. Python runs it as ONNX, the web app and phones as TFLite, and
Serving as a TensorFlow graph. Every shape is therefore static, every loop is unrolled, and
conditions are float masks. Maps are [y, x]. A "cell" is a block of pixels on a 128 x 128 grid.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfsgen.layers.morphology import (
    apply_binomial_blur,
    apply_box_filter,
    compute_local_range,
    compute_skeleton,
    dilate,
    erode,
    list_shifted_maps,
    pool_max,
    pool_mean,
    upsample_map,
)
from tfsgen.layers.signature import Shapes, Signature, Tensors
from tfsgen.preprocessing.ink import CANVAS_SIZE, PRECHECK_SIZE

DRAWING_SIZE = 112  # The height and width of the rendered drawing.
_GRID_SIZE = 128
# The resolutions of the background estimates. Each removes strokes under three of its cells wide.
_BACKGROUND_GRID_SIZES = (128, 32, 8)
_EPSILON = 1e-6


@cache
def get_ink_signatures() -> dict[str, Signature]:
    """Returns the signatures that the bundled graphs are converted from.

    Returns:
        `is_clean` and `find_ink`, with the inputs and outputs of those functions. Each scalar is
        float32 [1], which every runtime accepts.
    """

    def run_precheck(inputs: Tensors) -> Tensors:
        return {"clean": is_clean(inputs["plain"], inputs["stroke"][0])[None]}

    def run_extraction(inputs: Tensors) -> Tensors:
        outputs = find_ink(inputs["canvas"], inputs["aspect"][0], inputs["stroke"][0])
        return outputs | {name: outputs[name][None] for name in ("found", "clutter")}

    def make_signature(
        body: Callable[[Tensors], Tensors], image_name: str, size: int, *scalar_names: str
    ) -> Signature:
        shapes: Shapes = {
            image_name: ([size, size], tf.uint8),
            **{name: ([1], tf.float32) for name in scalar_names},
        }
        return Signature(body, lambda: shapes)

    return {
        "is_clean": make_signature(run_precheck, "plain", PRECHECK_SIZE, "stroke"),
        "find_ink": make_signature(run_extraction, "canvas", CANVAS_SIZE, "aspect", "stroke"),
    }


# The limits of a clean drawing. Darkness runs from 0 for white to 1 for black.
_CLEAN_STROKE_THRESHOLD = 0.25
_CLEAN_MIN_PEAK_DARKNESS = 0.55
_CLEAN_MAX_BACKGROUND_PEAK = 0.04
_CLEAN_MAX_BACKGROUND_MEAN = 0.004
_CLEAN_WIDTH_RANGE = (0.55, 1.6)  # Relative to the expected stroke width.
_CLEAN_EXTENT_RANGE = (0.2, 0.99)  # Of the bounding box, as fractions of the image size.
_CLEAN_MAX_OFFSET = 0.1  # Of its center, plus the next constant times its extent.
_CLEAN_MAX_OFFSET_PER_EXTENT = 0.3
# After resampling, a stroke that is w pixels wide has a mean darkness of about 1 - 0.44 / w.
_EDGE_DARKNESS_LOSS = 0.44


def is_clean(plain: tf.Tensor, stroke: tf.Tensor) -> tf.Tensor:
    """Checks whether an image can skip stroke extraction.

    Args:
        plain: The grayscale image padded to a square, uint8 [size, size]. The size is small
            enough that a stroke is one or two pixels wide.
        stroke: The expected stroke width as a fraction of the size, a float32 scalar.

    Returns:
        A float32 scalar: 1 if the image is black on white and centered, with strokes of about that
        width, and otherwise 0.
    """
    darkness = 1 - _to_gray_levels(plain)
    stroke_mask = _is_greater(darkness, _CLEAN_STROKE_THRESHOLD)
    background = darkness * (1 - dilate(stroke_mask, 2))
    stroke_darkness = tf.reduce_sum(darkness * darkness) / (tf.reduce_sum(darkness) + _EPSILON)
    width_in_pixels = _EDGE_DARKNESS_LOSS / (1 - stroke_darkness + _EPSILON)
    relative_width = width_in_pixels / plain.shape[0] / stroke
    center, box_size = _compute_bounding_box(stroke_mask)
    extent = tf.reduce_max(box_size)
    max_offset = _CLEAN_MAX_OFFSET + _CLEAN_MAX_OFFSET_PER_EXTENT * extent
    conditions = [
        _is_less(tf.reduce_max(background), _CLEAN_MAX_BACKGROUND_PEAK),
        _is_less(tf.reduce_mean(background), _CLEAN_MAX_BACKGROUND_MEAN),
        _is_between(relative_width, *_CLEAN_WIDTH_RANGE),
        _is_greater(tf.reduce_max(darkness), _CLEAN_MIN_PEAK_DARKNESS),
        _is_between(extent, *_CLEAN_EXTENT_RANGE),
        _is_less(tf.reduce_max(tf.abs(center - 0.5)), max_offset),
    ]
    return reduce(tf.multiply, conditions)


# Fractions of the typical stroke darkness.
_MAX_RULED_LINE_DARKNESS = 0.7  # A darker line in the margins is a stroke of a tight crop.
_MIN_STROKE_DARKNESS = 0.3
_MIN_STRONG_STROKE_DARKNESS = 0.45
# The factors by which a stroke must be darker than ruled lines, and than noise.
_RULED_LINE_MARGIN = 1.15
_NOISE_MARGIN = 1.5
# A drawing needs this stroke darkness above twice the noise, and more if it reaches the margins.
_MIN_DRAWING_DARKNESS = 0.025
_TIGHT_CROP_EXTRA_DARKNESS = 0.22
_MIN_DRAWING_CELLS = 12.0
_MIN_BACKGROUND_RATIO = 0.8  # A background below this fraction of a neighbor's is another surface.
_THINNING_ITERATIONS = 10


def find_ink(canvas: tf.Tensor, aspect: tf.Tensor, stroke: tf.Tensor) -> dict[str, tf.Tensor]:
    """Extracts the strokes of a drawing, and renders them at a uniform width.

    Args:
        canvas: The grayscale image stretched to a square, uint8 [size, size]. The size is a
            multiple of 128.
        aspect: The original image's width divided by its height, a float32 scalar.
        stroke: The stroke width to render as a fraction of the output size, a float32 scalar.

    Returns:
        `drawing`, uint8 [112, 112], black on white and centered; `found`, a float32 scalar that is
        0 for a blank page and otherwise 1; and `clutter`, the photo score, a float32 scalar from 0
        for strokes on a uniform background to 1 for a textured photo.
    """
    cell_size = canvas.shape[0] // _GRID_SIZE
    gray = apply_binomial_blur(_to_gray_levels(canvas))
    darkness, background, finest_background = _normalize_illumination(gray, cell_size)
    is_blank = _is_less(darkness, tf.reduce_mean(darkness) * 2 + _EPSILON)
    noise_level = _compute_masked_mean(darkness, is_blank)
    darkness = tf.nn.relu(darkness - noise_level)

    # Locate the strokes on the grid.
    cell_darkness = pool_max(darkness, cell_size)
    is_uniform = _is_greater(erode(background, 2), _MIN_BACKGROUND_RATIO * dilate(background, 2))
    lines = _suppress_isolated_cells(cell_darkness, 3) * is_uniform
    lines_on_sheet = lines * _compute_sheet_mask(background)
    stroke_darkness = _estimate_stroke_darkness(lines_on_sheet)
    margin_darkness = _measure_margin_darkness(lines_on_sheet)
    has_clear_margins = _is_less(margin_darkness, _MAX_RULED_LINE_DARKNESS * stroke_darkness)
    min_darkness = tf.maximum(
        _RULED_LINE_MARGIN * margin_darkness * has_clear_margins,
        tf.maximum(_MIN_STROKE_DARKNESS * stroke_darkness, _NOISE_MARGIN * noise_level),
    )
    strong_threshold = tf.maximum(min_darkness, _MIN_STRONG_STROKE_DARKNESS * stroke_darkness)
    is_strong = _is_greater(lines, strong_threshold)
    drawing_cells = _select_main_cluster(lines_on_sheet * is_strong, is_strong)

    # Segment them at full resolution. A stroke's edge is at half of its local darkness, so the
    # light and the heavy parts of a pencil line both count.
    local_darkness = upsample_map(dilate(cell_darkness, 1), cell_size)
    edge_darkness = tf.maximum(0.5 * local_darkness, min_darkness) + _EPSILON
    region = dilate(pool_max(drawing_cells, 4), 1)
    region = upsample_map(tf.maximum(region, _fill_bounding_box(region)), 4 * cell_size)
    coverage = tf.clip_by_value(darkness / edge_darkness - 0.5, 0, 1) * region

    mask = _crop_to_box(coverage, *_compute_bounding_box(drawing_cells), aspect)
    skeleton = compute_skeleton(_remove_small_components(mask), _THINNING_ITERATIONS)
    drawing = _render_strokes(skeleton, stroke * (DRAWING_SIZE / 2))

    required_darkness = _MIN_DRAWING_DARKNESS + 2 * noise_level
    required_darkness += _TIGHT_CROP_EXTRA_DARKNESS * (1 - has_clear_margins)
    is_dark_enough = _is_greater(stroke_darkness, required_darkness)
    is_large_enough = _is_greater(tf.reduce_sum(drawing_cells), _MIN_DRAWING_CELLS)
    return {
        "drawing": tf.cast(tf.cast(255.5 - 255 * drawing, tf.int32), tf.uint8),
        "found": is_dark_enough * is_large_enough,
        "clutter": _compute_photo_score(finest_background, drawing_cells),
    }


class _NormalizedImage(NamedTuple):
    darkness: tf.Tensor  # Of each pixel, as a fraction of its background's brightness.
    background: tf.Tensor  # The brightness of each cell without the strokes.
    finest_background: tf.Tensor  # The same, from the finest grid.


_MIN_CONTRAST_FRACTION = 0.7  # A measurement explains an edge if it has this much of its contrast.
_BROAD_EDGE_WEIGHT = 0.1
_LIGHT_STROKE_MARGIN = 1.1  # The factor by which light strokes must score higher than dark ones.
_MIN_FINE_GRID_SCORE = 0.8  # Relative to the coarsest grid's score.
_MIN_BACKGROUND_BRIGHTNESS = 0.1


def _normalize_illumination(gray: tf.Tensor, cell_size: int) -> _NormalizedImage:
    """Estimates the background, and divides the image by it.

    Strokes are the narrow features. They are light on dark if that polarity explains more of the
    image's edges. The finest grid that explains the edges is used, because a coarser one mistakes
    the shadow of a hand for a stroke.
    """
    polarities = [gray, 1 - gray]
    brightest = [pool_max(levels, cell_size) for levels in polarities]
    local_maxima = [dilate(levels, 1) for levels in brightest]
    contrast = local_maxima[0] + local_maxima[1] - 1
    # The edge of a sheet or a shadow remains at a low resolution, and a stroke does not.
    coarse_contrast = upsample_map(compute_local_range(pool_mean(gray, 4 * cell_size), 1), 4)
    is_narrow = _is_less(coarse_contrast, _MIN_CONTRAST_FRACTION * contrast)
    weights = tf.square(_suppress_isolated_cells(contrast, 5)) * _make_center_window(_GRID_SIZE)
    weights *= is_narrow + _BROAD_EDGE_WEIGHT

    def score_explained_edges(polarity: int, grid_size: int) -> tf.Tensor:
        background = _estimate_background(brightest[polarity], grid_size, extend_borders=True)
        depth = background + local_maxima[1 - polarity] - 1
        return tf.reduce_sum(weights * _is_greater(depth, _MIN_CONTRAST_FRACTION * contrast))

    dark_scores, light_scores = (
        [score_explained_edges(polarity, size) for size in _BACKGROUND_GRID_SIZES]
        for polarity in (0, 1)
    )
    is_light = _is_greater(sum(light_scores), _LIGHT_STROKE_MARGIN * sum(dark_scores))
    *finer_scores, coarsest_score = (
        _interpolate(dark, light, is_light)
        for dark, light in zip(dark_scores, light_scores, strict=True)
    )
    cell_brightness = _interpolate(brightest[0], brightest[1], is_light)
    *finer_backgrounds, background = (
        _estimate_background(cell_brightness, size) for size in _BACKGROUND_GRID_SIZES
    )
    for finer, score in zip(finer_backgrounds[::-1], finer_scores[::-1], strict=True):
        is_too_fine = _is_less(score, _MIN_FINE_GRID_SCORE * coarsest_score)
        background = _interpolate(finer, background, is_too_fine)
    pixel_background = upsample_map(background, cell_size)
    difference = tf.nn.relu(pixel_background - _interpolate(gray, polarities[1], is_light))
    darkness = difference / (pixel_background + _MIN_BACKGROUND_BRIGHTNESS)
    return _NormalizedImage(darkness, background, finer_backgrounds[0])


def _estimate_background(
    brightness: tf.Tensor, grid_size: int, extend_borders: bool = False
) -> tf.Tensor:
    """Applies a morphological closing at `grid_size` to the brightness of the cells.

    It erodes by one more cell than it dilates, so that a shadow's edge does not become a stroke.
    With `extend_borders`, a dark region at the border continues beyond it, as a table does.
    """
    factor = _GRID_SIZE // grid_size
    margin = 2 if extend_borders else 0
    if extend_borders:
        indices = np.arange(-margin * factor, _GRID_SIZE + margin * factor).clip(0, _GRID_SIZE - 1)
        for axis in (0, 1):
            brightness = tf.gather(brightness, indices.astype(np.int32), axis=axis)
    closed = erode(dilate(pool_max(brightness, factor), 1), 2)
    return upsample_map(closed[margin : margin + grid_size, margin : margin + grid_size], factor)


_CENTER_THRESHOLD = 0.7  # Where the center window exceeds this, a cell is always on the sheet.


def _compute_sheet_mask(background: tf.Tensor) -> tf.Tensor:
    """Computes a mask of cells that excludes the surface around the sheet.

    A cell is excluded if it is far from the center and darker than the background nearby.
    """
    brightest_nearby = upsample_map(dilate(pool_max(background, 8), 3), 8)
    is_bright = _is_greater(erode(background, 3), _MIN_BACKGROUND_RATIO * brightest_nearby)
    is_central = _is_greater(_make_center_window(_GRID_SIZE), _CENTER_THRESHOLD)
    return tf.maximum(is_bright, is_central)


def _suppress_isolated_cells(cells: tf.Tensor, radius: int) -> tf.Tensor:
    """Limits each cell to the maximum on the square ring around it, which a stroke crosses."""
    ring_edges = []
    for axis in (0, 1):
        line_maxima = reduce(tf.maximum, list_shifted_maps(cells, axis, radius))
        shifted = list_shifted_maps(line_maxima, 1 - axis, radius)
        ring_edges += [shifted[0], shifted[-1]]
    return tf.minimum(cells, reduce(tf.maximum, ring_edges))


def _estimate_stroke_darkness(lines: tf.Tensor) -> tf.Tensor:
    """Starts at the darkest cell, and twice averages the cells above half of the estimate."""
    darkness = tf.reduce_max(lines)
    for _ in range(2):
        darkness = _compute_masked_mean(lines, _is_greater(lines, 0.5 * darkness))
    return darkness


def _measure_margin_darkness(lines: tf.Tensor) -> tf.Tensor:
    """Returns the darkness that two opposite margins both reach, as they do on ruled paper."""
    profiles = [tf.reduce_max(lines, axis) for axis in (0, 1)]
    horizontal, vertical = (
        tf.minimum(tf.reduce_max(profile[2:8]), tf.reduce_max(profile[-8:-2]))
        for profile in profiles
    )
    return tf.maximum(horizontal, vertical)


_MIN_SEED_NEIGHBORS = 8.5  # Stroke cells in a 7 x 7 window.
_CLUSTER_ITERATIONS = 4
_CLUSTER_SQUARED_RADIUS = 6.5  # Relative to the cluster's mean squared radius.
_GROWTH_ITERATIONS = 16


def _select_main_cluster(darkness: tf.Tensor, stroke_mask: tf.Tensor) -> tf.Tensor:
    """Returns the cells of `stroke_mask` that are connected to the main cluster of `darkness`."""
    coordinates = _compute_pixel_centers(_GRID_SIZE)
    weights = darkness * _make_center_window(_GRID_SIZE)
    is_dense = _is_greater(apply_box_filter(_is_greater(darkness, 0), 3), _MIN_SEED_NEIGHBORS)
    cluster = weights * dilate(is_dense, 3)
    for _ in range(_CLUSTER_ITERATIONS):
        cluster += _EPSILON * weights  # An empty cluster restarts from all cells.
        mass = tf.reduce_sum(cluster) + _EPSILON * _EPSILON
        squared_y, squared_x = (
            tf.square(axis - tf.reduce_sum(cluster * axis) / mass)
            for axis in (coordinates[:, None], coordinates[None])
        )
        squared_distance = squared_y + squared_x  # From the centroid.
        limit = _CLUSTER_SQUARED_RADIUS * tf.reduce_sum(cluster * squared_distance) / mass
        cluster = weights * _is_less(squared_distance, limit)
    mask = _is_greater(cluster, 0)
    for _ in range(_GROWTH_ITERATIONS):  # A long stroke may leave that circle, or enter a shadow.
        mask = dilate(mask, 2) * stroke_mask
    return mask


_BOX_HALF_SIZE = 0.6  # Relative to the bounding box's size, so each edge has a margin of 10%.


def _fill_bounding_box(mask: tf.Tensor) -> tf.Tensor:
    center, box_size = _compute_bounding_box(mask)
    distances = tf.abs(center[:, None] - _compute_pixel_centers(mask.shape[1]))
    is_inside = _is_less(distances, _BOX_HALF_SIZE * box_size[:, None])
    return is_inside[0][:, None] * is_inside[1]


_DRAWING_EXTENT = 0.67  # A drawing's longer edge as a fraction of its image: Omniglot's median.


def _crop_to_box(
    coverage: tf.Tensor, center: tf.Tensor, box_size: tf.Tensor, aspect: tf.Tensor
) -> tf.Tensor:
    """Resamples the square around a box to a mask of the output size that keeps thin lines."""
    size = coverage.shape[1]
    axis_scales = tf.stack([1.0, aspect])
    # The height and width of the crop, and of the triangle filter, as fractions of the canvas.
    crop_size = tf.reduce_max(box_size * axis_scales) / _DRAWING_EXTENT / axis_scales + _EPSILON
    filter_radius = tf.maximum(crop_size / DRAWING_SIZE, 1 / size)

    def make_resampling_matrix(axis: int) -> tf.Tensor:
        offsets = (_compute_pixel_centers(DRAWING_SIZE)[:, None] - 0.5) * crop_size[axis]
        distances = tf.abs(center[axis] + offsets - _compute_pixel_centers(size))
        return tf.nn.relu(1 - distances / filter_radius[axis]) / (filter_radius[axis] * size)

    row_matrix, column_matrix = make_resampling_matrix(0), make_resampling_matrix(1)
    cropped = tf.matmul(row_matrix @ coverage, column_matrix, transpose_b=True)
    # Half of the value to which a line of one pixel is reduced.
    return _is_greater(cropped, 0.5 / (tf.reduce_max(filter_radius) * size))


_MIN_DOT_AREA = 0.6  # Relative to the squared stroke width.
_MIN_DOT_AREA_RANGE = (3.5, 20)  # In pixels.


def _remove_small_components(mask: tf.Tensor) -> tf.Tensor:
    """Removes specks that are much smaller than a dot of the drawing's stroke width."""
    perimeter = tf.reduce_sum(mask - erode(mask, 1))
    stroke_width = 2 * tf.reduce_sum(mask) / (perimeter + _EPSILON)
    min_area = tf.clip_by_value(_MIN_DOT_AREA * stroke_width * stroke_width, *_MIN_DOT_AREA_RANGE)
    return mask * _is_greater(apply_box_filter(mask, 4), min_area)


_MAX_STROKE_RADIUS = 8  # In output pixels.


def _render_strokes(skeleton: tf.Tensor, radius: tf.Tensor) -> tf.Tensor:
    """Renders antialiased strokes of `radius` pixels, by a truncated distance transform."""
    offsets = range(-_MAX_STROKE_RADIUS, _MAX_STROKE_RADIUS + 1)
    # This becomes the squared maximum radius minus the squared distance, and is never negative.
    proximity = skeleton * _MAX_STROKE_RADIUS**2
    for axis in (0, 1):
        pairs = zip(list_shifted_maps(proximity, axis, _MAX_STROKE_RADIUS), offsets, strict=True)
        proximity = reduce(tf.maximum, (shifted - offset**2 for shifted, offset in pairs))
    distance = tf.sqrt(_MAX_STROKE_RADIUS**2 - proximity)
    return tf.clip_by_value(radius + 0.5 - distance, 0, 1)


# Limits on the background's local range, relative to its brightness plus an offset.
_TEXTURE_THRESHOLD = 0.1
_SHADING_THRESHOLD = 0.06
_BRIGHTNESS_OFFSET = 0.3


def _compute_photo_score(background: tf.Tensor, drawing_cells: tf.Tensor) -> tf.Tensor:
    """Averages two area fractions that are both high only in a photo.

    One is texture away from the strokes, which a table also causes. The other is shading near the
    center, which thick strokes also cause.
    """
    background = pool_mean(background, 2)
    window = _make_center_window(_GRID_SIZE // 2)

    def is_uneven(radius: int, threshold: float) -> tf.Tensor:
        brightness = dilate(background, radius) + _BRIGHTNESS_OFFSET
        return _is_greater(compute_local_range(background, radius) / brightness, threshold)

    outer_weights = (1 - dilate(pool_max(drawing_cells, 2), 3)) * window
    textured_area = tf.reduce_sum(is_uneven(2, _TEXTURE_THRESHOLD) * outer_weights)
    texture_fraction = (textured_area + 1) / (tf.reduce_sum(outer_weights) + 1)
    shading_fraction = _compute_masked_mean(is_uneven(1, _SHADING_THRESHOLD), window * window)
    return (texture_fraction + shading_fraction) / 2


def _compute_bounding_box(mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the box's center and size, each as (y, x) fractions of the mask's size."""
    size = mask.shape[1]
    is_occupied = tf.stack([tf.reduce_max(mask, axis) for axis in (1, 0)])
    last = tf.reduce_max(is_occupied * _compute_pixel_centers(size), 1)
    first = 1 - tf.reduce_max(is_occupied * (1 - _compute_pixel_centers(size)), 1)
    return (first + last) / 2, tf.nn.relu(last - first) + 1 / size


def _to_gray_levels(pixels: tf.Tensor) -> tf.Tensor:
    return tf.cast(pixels, tf.float32) / 255


def _compute_pixel_centers(size: int) -> np.ndarray:
    return ((np.arange(size) + 0.5) / size).astype(np.float32)


def _make_center_window(size: int) -> tf.Tensor:
    """Makes a sine window, from 0 at the borders to 1 at the center."""
    window = tf.constant(np.sin(np.pi * _compute_pixel_centers(size)))
    return window[:, None] * window


def _is_greater(x: tf.Tensor, limit: tf.Tensor | float) -> tf.Tensor:
    return tf.cast(tf.greater(x, limit), tf.float32)


def _is_less(x: tf.Tensor, limit: tf.Tensor | float) -> tf.Tensor:
    return tf.cast(tf.greater(limit, x), tf.float32)


def _is_between(x: tf.Tensor, low: float, high: float) -> tf.Tensor:
    return _is_greater(x, low) * _is_less(x, high)


def _interpolate(first: tf.Tensor, second: tf.Tensor, fraction: tf.Tensor) -> tf.Tensor:
    return first + fraction * (second - first)


def _compute_masked_mean(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x * mask) / (tf.reduce_sum(mask) + _EPSILON)
