"""Measures how well an image is explained as thin strokes of one ink on smooth paper.

The paper is estimated by a morphological closing, which erases whatever is narrower than its
window, and the ink is the difference. That is done for dark and for light ink, with a narrow and
a wide window: four hypotheses. Each is described by the same statistics.
"""

from typing import NamedTuple

import numpy as np

IMAGE_SIZE = 176
# The wide window spans the strokes of a 28 px character. The narrow one ignores a hand's shadow.
_CLOSING_RADII = (5, 24)
_CELL_SIZE = 4  # The paper is smooth, so it is examined on a coarser grid.
_BLACK_OFFSET = 25  # Added to the paper's level, so that a ratio to black stays finite.
_MIN_CONTRAST = 0.01  # Below it a hypothesis has found no ink.
_MIN_STROKE_PIXELS = 15  # Fewer dark pixels than this do not set the ink's level.
_INK = 128  # The level of typical ink in a normalized ink map.

_BUMP = np.sin(np.pi * (np.arange(IMAGE_SIZE) + 0.5) / IMAGE_SIZE)
_CENTER_WEIGHTS = np.outer(_BUMP, _BUMP).astype(np.float32)
_CELLS = (slice(_CELL_SIZE // 2, None, _CELL_SIZE),) * 2


class StrokeStatistics(NamedTuple):
    """One hypothesis. Most values are ratios or their logarithms, and are low for a drawing."""

    # The paper.
    paper_texture: float  # Residual away from the strokes, relative to the ink.
    paper_darkness: float
    paper_gradient: float  # Variation of the paper, relative to that of the ink.
    paper_edges: float  # Sharp edges that the ink does not explain.
    paper_shade: float  # How much darker the paper is under the ink than elsewhere.
    table_fraction: float  # What is excluded as the surface around a sheet.
    dark_body: float  # A wide region that is darker than an even background: an object.
    light_body: float  # The same for a lighter one, under light ink. Otherwise it may be a sheet.
    light_ink_on_light: float  # Light ink is drawn on dark paper. A scratch is light on grey.
    # The ink.
    faintness: float
    tone_variation: float  # Of the strokes' peak darkness.
    interior_variation: float  # Lighter spots within strokes.
    midtone_area: float  # Plateaus between ink and paper.
    faint_area: float  # At a quarter of the ink's level, relative to the area at half of it.
    faint_perimeter: float  # The same for the perimeter. It is 0 for two tones.
    thick_color: float  # Colored pens are thin, and colored objects are not.
    # The strokes' geometry.
    coverage: float
    stroke_width: float
    width_to_length: float
    width_to_extent: float
    compactness: float
    fragmentation: float  # Connected components for each stroke width of length.
    straightness: float
    border_contact: float  # Scratches and cracks leave the frame.
    border_contact_on_grey: float  # So do the strokes of a tight crop, but on white.


def compute_stroke_statistics(pixels: np.ndarray) -> np.ndarray:
    """Describes an image under each hypothesis.

    Args:
        pixels: uint8 [IMAGE_SIZE, IMAGE_SIZE, 3].

    Returns:
        float32 [hypothesis, statistic], in the order of `StrokeStatistics`' fields. The row of a
        hypothesis that finds no ink is NaN.
    """
    channels = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    darkest, lightest = channels.min(axis=0), channels.max(axis=0)
    bodies = _measure_body(darkest), _measure_body(~lightest)
    # A colored pen is dark in at least one channel. Light ink is inverted, to be dark too.
    rows = [
        _measure_hypothesis(grey, radius, is_light, lightest - darkest, bodies)
        for is_light, grey in ((False, darkest), (True, ~lightest))
        for radius in _CLOSING_RADII
    ]
    return np.array([row or [np.nan] * len(StrokeStatistics._fields) for row in rows], np.float32)


def _measure_hypothesis(
    grey: np.ndarray, radius: int, is_light: bool, chroma: np.ndarray, bodies: tuple[float, float]
) -> StrokeStatistics | None:
    paper = _close(grey, radius)
    is_sheet = _find_sheet(paper)
    darkness = (paper - grey) * is_sheet / (paper + np.float32(_BLACK_OFFSET))
    if (contrast := _estimate_ink_level(darkness)) < _MIN_CONTRAST:
        return None
    ink = np.minimum(darkness * (_INK / contrast), 255).astype(np.uint8)
    strokes, faint, trace = ink > _INK // 2, ink > _INK // 4, ink > _INK // 6
    area, perimeter = np.count_nonzero(strokes), _measure_perimeter(strokes)
    width = 2 * area / perimeter
    reach = int(width / 2) + 1
    is_near = _dilate(strokes, reach + 1)
    residual = ink[~is_near & is_sheet & (_CENTER_WEIGHTS > 0.3)] / _INK
    paper_level = paper[strokes].mean() / 255
    paper_gradient, paper_edges = _measure_paper_variation(paper)
    peaks = _dilate(ink, reach)[strokes]
    is_midtone = _erode((ink > _INK // 8) & (ink < _INK * 3 // 4), 1) & is_near
    extent = np.sqrt(sum(axis.var() for axis in np.nonzero(strokes))) + 1
    border_contact = _measure_border_contact(ink)
    # The constants added under a logarithm are the values below which differences do not matter.
    return StrokeStatistics(
        paper_texture=np.log((np.sqrt(np.mean(residual**2)) if residual.size else 1) + 0.02),
        paper_darkness=1 - paper_level,
        paper_gradient=np.log(paper_gradient / (contrast * perimeter) + 0.02),
        paper_edges=np.sqrt(paper_edges / IMAGE_SIZE),
        paper_shade=np.quantile(paper[_CELLS], 0.8) / 255 - paper_level,
        table_fraction=1 - is_sheet.mean(),
        dark_body=bodies[0],
        light_body=bodies[1] * is_light,
        light_ink_on_light=(1 - paper_level) * is_light,
        faintness=-np.log(contrast),
        tone_variation=peaks.std() / peaks.mean(),
        interior_variation=np.log((_close(ink, reach + 1) - ink)[strokes].mean() / _INK + 0.01),
        midtone_area=np.log(np.count_nonzero(is_midtone) / area + 0.02),
        faint_area=np.log(np.count_nonzero(faint) / area),
        faint_perimeter=np.log(_measure_perimeter(faint) / perimeter),
        thick_color=np.sqrt(chroma[strokes].mean() / 255 * width / IMAGE_SIZE),
        coverage=np.sqrt(area) / IMAGE_SIZE,
        stroke_width=np.log(width / IMAGE_SIZE),
        width_to_length=np.log(2 * width / perimeter),
        width_to_extent=np.log(2 * np.count_nonzero(trace) / _measure_perimeter(trace) / extent),
        compactness=np.log(area / extent**2),
        fragmentation=np.log(max(_compute_euler_number(strokes), 1) * 2 * width / perimeter),
        straightness=_measure_straightness(ink, strokes),
        border_contact=border_contact,
        border_contact_on_grey=border_contact * np.sqrt(1 - paper_level),
    )


def _find_sheet(paper: np.ndarray) -> np.ndarray:
    """A mask that excludes a table: what is far from the center, and darker than paper nearby."""
    cells = paper[_CELLS]
    is_sheet = (_erode(cells, 1) > 0.8 * _dilate(cells, 8)) | (_CENTER_WEIGHTS[_CELLS] > 0.55)
    return np.asarray(is_sheet.repeat(_CELL_SIZE, 0).repeat(_CELL_SIZE, 1))


def _estimate_ink_level(darkness: np.ndarray) -> float:
    """The darkness of a typical stroke, by two steps of mean shift from the darkest pixels."""
    weighted = (darkness * _CENTER_WEIGHTS)[::2].ravel()
    level = float(np.partition(weighted, -_MIN_STROKE_PIXELS)[-_MIN_STROKE_PIXELS])
    if level < _MIN_CONTRAST:
        return 0.0
    for _ in range(2):
        level = float(darkness[darkness > level / 2].mean())
    return level


def _measure_paper_variation(paper: np.ndarray) -> tuple[float, float]:
    """The center-weighted total variation of the paper, and its part too steep for light."""
    cells = paper[_CELLS].astype(np.float32)
    steps = np.abs(np.diff(cells, axis=0))[:, 1:] + np.abs(np.diff(cells, axis=1))[1:]
    steps /= cells[1:, 1:] + _BLACK_OFFSET
    weights = _CELL_SIZE * _CENTER_WEIGHTS[_CELLS][1:, 1:] ** 2
    return float(np.sum(steps * weights)), float(np.sum(np.maximum(steps - 0.04, 0) * weights))


def _measure_body(grey: np.ndarray) -> float:
    """The size of what is wider than a pen and darker than the border, if the border is even."""
    border = np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]]).astype(np.float32)
    background = np.median(border)
    evenness = np.mean(np.abs(border - background) < 10)
    body = _erode(grey < background - 20, IMAGE_SIZE // 16)
    return float(np.sqrt(body.mean()) * evenness**2)


def _measure_border_contact(ink: np.ndarray) -> float:
    """From 0 to 1: the ink's strength at the two edges where it is strongest."""
    strengths = sorted(edge.max() for edge in (ink[:3], ink[-3:], ink[:, :3], ink[:, -3:]))
    return float(np.minimum(strengths[-2:], _INK).mean() / _INK)


def _measure_straightness(ink: np.ndarray, strokes: np.ndarray) -> float:
    """The coherence of the structure tensor: 1 if all strokes are parallel lines."""
    levels, inner = ink.ravel(), np.flatnonzero(strokes[1:-1]) + IMAGE_SIZE
    dy, dx = (levels[inner + x] - levels[inner - x].astype(np.float32) for x in (IMAGE_SIZE, 1))
    return float(np.hypot(dx @ dx - dy @ dy, 2 * dx @ dy) / (dx @ dx + dy @ dy + 1))


def _measure_perimeter(mask: np.ndarray) -> int:
    """The number of edges between the mask's pixels and others, plus 1."""
    vertical, horizontal = mask[1:] != mask[:-1], mask[:, 1:] != mask[:, :-1]
    return int(np.count_nonzero(vertical) + np.count_nonzero(horizontal) + 1)


def _compute_euler_number(mask: np.ndarray) -> int:
    """Connected components minus holes, as vertices - edges + faces."""
    vertical, horizontal = mask[1:] & mask[:-1], mask[:, 1:] & mask[:, :-1]
    faces = vertical[:, 1:] & vertical[:, :-1]
    edge_count = np.count_nonzero(vertical) + np.count_nonzero(horizontal)
    return int(np.count_nonzero(mask) - edge_count + np.count_nonzero(faces))


def _dilate(image: np.ndarray, radius: int) -> np.ndarray:
    """The maximum over a square window, of a uint8 or boolean image. Each pass doubles its span."""
    image, size = np.pad(image, radius, "edge"), 2 * radius + 1
    for _ in range(2):
        span = 1
        while span < size:
            step = min(span, size - span)
            image, span = np.maximum(image[:-step], image[step:]), span + step
        image = np.ascontiguousarray(image.T)
    return image


def _erode(image: np.ndarray, radius: int) -> np.ndarray:
    return ~_dilate(~image, radius)


def _close(image: np.ndarray, radius: int) -> np.ndarray:
    """What is dark along an edge is taken to continue beyond it, as a table does."""
    padded = np.pad(image, radius, "edge")
    return _erode(_dilate(padded, radius), radius)[radius:-radius, radius:-radius]
