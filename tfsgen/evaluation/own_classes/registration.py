"""Finds the flip, rotation, zoom and shift that map one thumbnail onto another.

An exhaustive search on a polar grid proposes a transform, and Lucas-Kanade iterations refine it to
an affine one. Only a central disc is compared, because a rotation fills or crops the corners.
Images are band-pass filtered and compared by correlation, so brightness and contrast do not count.

A transform is float [2, 3]. It maps (y, x, 1) to (y, x), in pixels from the thumbnail's center.
"""

from itertools import product

import numpy as np
from scipy import ndimage

from tfsgen.data.sampler import normalize_rows

THUMBNAIL_SIZE = 64
_CENTER = (THUMBNAIL_SIZE - 1) / 2

# The standard deviations, in pixels, of the two Gaussians whose difference is each band.
_COARSE_BAND, _DETAIL_BAND = (2.0, 6.0), (1.0, 3.0)
_DISC_RADIUS = 26
_RING_RADII, _ANGLE_COUNT = np.array([5, 9, 13, 16, 19]), 32
_HARMONIC_COUNT = 8
# A rotation by 45 degrees that crops its fill zooms in by 1.41.
_ZOOMS, _SHIFTS = (1.0, 1.15, 1.32), (0, -5, 5)
_ITERATIONS_PER_BAND = 5
_MIN_REFINED_CORRELATION = 0.8  # A pair below it in either band is rejected early.
_UNFILLED_RADIUS = THUMBNAIL_SIZE / 2 - 1.5  # No rotation brings fill into this disc.
_MIN_OVERLAP = 0.25  # The fraction of the target that two aligned discs must cover.
_CONTRAST_FLOOR = 0.2  # Of the mean energy. It limits the gain on noise in flat regions.


def _make_polar_grid() -> np.ndarray:
    angles = np.arange(_ANGLE_COUNT) * 2 * np.pi / _ANGLE_COUNT
    y, x = np.outer(_RING_RADII, np.sin(angles)), np.outer(_RING_RADII, np.cos(angles))
    return np.stack([y.ravel(), x.ravel(), np.ones(y.size)])


def _make_disc_grid() -> np.ndarray:
    steps = np.arange(-_DISC_RADIUS, _DISC_RADIUS, 1.5)
    y, x = (axis.ravel() for axis in np.meshgrid(steps, steps))
    return np.stack([y, x, np.ones(y.size)])[:, np.hypot(y, x) <= _DISC_RADIUS]


def _make_orientations() -> tuple[np.ndarray, np.ndarray]:
    """Each flip and rotation, as [3, 3] matrices and as permutations of the polar grid."""
    matrices, permutations = [], []
    indices = np.arange(len(_RING_RADII) * _ANGLE_COUNT).reshape(-1, _ANGLE_COUNT)
    for sign, step in product((1, -1), range(_ANGLE_COUNT)):
        angle = step * 2 * np.pi / _ANGLE_COUNT
        cos, sin = np.cos(angle), np.sin(angle)
        matrices.append([[sign * cos, sin, 0], [-sign * sin, cos, 0], [0, 0, 1]])
        permutations.append(indices[:, (sign * indices[0] + step) % _ANGLE_COUNT].ravel())
    return np.array(matrices), np.array(permutations)


_POLAR_GRID, _DISC_GRID = _make_polar_grid(), _make_disc_grid()  # [3, point], homogeneous
_PIXEL_GRID = np.stack(  # [3, y, x], homogeneous
    [*np.indices((THUMBNAIL_SIZE,) * 2) - _CENTER, np.ones((THUMBNAIL_SIZE,) * 2)]
)
_ORIENTATIONS, _PERMUTATIONS = _make_orientations()
_FRAMINGS = np.array(  # [framing, 2, 3]. The first is the identity.
    [[[1 / zoom, 0, y], [0, 1 / zoom, x]] for zoom, y, x in product(_ZOOMS, _SHIFTS, _SHIFTS)]
)


class ThumbnailAligner:
    """Aligns pairs among a set of thumbnails.

    Args:
        thumbnails: uint8 [image, THUMBNAIL_SIZE, THUMBNAIL_SIZE].
    """

    def __init__(self, thumbnails: np.ndarray) -> None:
        self._thumbnails = thumbnails
        self._coarse = _filter_band(thumbnails, _COARSE_BAND)
        self._detail = _filter_band(thumbnails, _DETAIL_BAND)
        self._rings = np.stack([_sample_normalized(x, _POLAR_GRID[:2]) for x in self._coarse])
        self._spectra = _compute_ring_spectra(self._rings)
        self._discs = np.stack([_sample_normalized(x, _DISC_GRID[:2]) for x in self._detail])

    def compute_unaligned_residuals(self, source: int) -> np.ndarray:
        """Returns float32 [image]: 1 minus the correlation of each image's detail with `source`."""
        return np.asarray(1 - self._discs @ self._discs[source])

    def search(self, source: int, max_targets: int) -> list[tuple[int, float, np.ndarray]]:
        """Proposes a transform from each image that may be a copy of `source`.

        Args:
            source: An index into the thumbnails.
            max_targets: How many images to search, chosen by a rotation-invariant descriptor.

        Returns:
            (target index, correlation, transform from target to source), the best match first.
        """
        framed = _sample_normalized(self._coarse[source], (_FRAMINGS @ _POLAR_GRID).swapaxes(0, 1))
        similarities = (_compute_ring_spectra(framed) @ self._spectra.T).max(axis=0)
        targets = np.argsort(-similarities)[:max_targets]
        poses = framed[:, _PERMUTATIONS].reshape(-1, framed.shape[1])
        correlations = self._rings[targets] @ poses.T  # [target, framing * orientation]
        framings, orientations = np.divmod(correlations.argmax(axis=1), len(_ORIENTATIONS))
        transforms = _FRAMINGS[framings] @ _ORIENTATIONS[orientations]
        best = correlations.max(axis=1)
        return [(targets[i], best[i], transforms[i]) for i in np.argsort(-best)]

    def compute_residual(self, source: int, target: int, transform: np.ndarray) -> float:
        """Refines a transform from `search`, and measures how the aligned images still differ.

        Returns:
            1 minus the correlation of their detail: 0 for identical images, 1 for unrelated ones.
        """
        for band in (self._coarse, self._detail):
            transform, correlation = _align_affine(band[source], band[target], transform)
            if correlation < _MIN_REFINED_CORRELATION:
                return 1.0
        # Filtering follows the warp, so that both images have the same band at any zoom.
        points = np.tensordot(transform, _PIXEL_GRID, 1)
        warped = ndimage.map_coordinates(
            self._thumbnails[source], points + _CENTER, output="f4", mode="nearest"
        )
        mask = np.maximum(np.hypot(*points), np.hypot(*_PIXEL_GRID[:2])) < _UNFILLED_RADIUS
        if mask.mean() < _MIN_OVERLAP:
            return 1.0
        first, second = _extract_detail(np.stack([warped, self._thumbnails[target]]), mask)
        return float(1 - first @ second)


def _extract_detail(images: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The detail band within a boolean `mask`, as [image, pixel] with unit norm.

    Local contrast is equalized, so that one strong outline, such as a coin's rim, does not
    outweigh the faint detail in which two objects differ.
    """

    def blur(values: np.ndarray, sigma: float) -> np.ndarray:
        masked = np.concatenate([values * mask, mask[None]])
        blurred = ndimage.gaussian_filter(masked, sigma, axes=(1, 2))
        return np.asarray(blurred[:-1] / (blurred[-1] + 1e-6))

    narrow, wide = _DETAIL_BAND
    detail = blur(images, narrow) - blur(images, wide)
    floor = _CONTRAST_FLOOR * np.mean(detail[:, mask] ** 2, axis=1, keepdims=True) + 1e-6
    return normalize_rows(detail[:, mask] / np.sqrt(blur(detail**2, wide)[:, mask] + floor))


def _filter_band(thumbnails: np.ndarray, sigmas: tuple[float, float]) -> np.ndarray:
    narrow, wide = (
        ndimage.gaussian_filter(thumbnails, x, output="f4", axes=(1, 2)) for x in sigmas
    )
    return np.asarray(narrow - wide)


def _sample(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Bilinear values at points [2, ...]."""
    return np.asarray(ndimage.map_coordinates(image, points + _CENTER, order=1, mode="nearest"))


def _sample_normalized(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    values = _sample(image, points)
    return normalize_rows(values - values.mean(axis=-1, keepdims=True))


def _compute_ring_spectra(rings: np.ndarray) -> np.ndarray:
    """The magnitudes of each ring's first harmonics, which no flip or rotation changes."""
    spectra = np.fft.rfft(rings.reshape(len(rings), -1, _ANGLE_COUNT))[..., :_HARMONIC_COUNT]
    return normalize_rows(np.abs(spectra).reshape(len(rings), -1))


def _align_affine(
    source: np.ndarray, target: np.ndarray, transform: np.ndarray
) -> tuple[np.ndarray, float]:
    """Inverse compositional Lucas-Kanade. Returns the new transform and its correlation."""
    template = _sample(target, _DISC_GRID[:2])
    template -= template.mean()
    norm = np.linalg.norm(template) + 1e-6
    gradients = [_sample(gradient, _DISC_GRID[:2]) / norm for gradient in np.gradient(target)]
    jacobian = np.concatenate([gradient * _DISC_GRID for gradient in gradients])  # [6, point]
    solver = np.linalg.solve(jacobian @ jacobian.T + 1e-6 * np.eye(6), jacobian)
    template /= norm
    warped = _sample_normalized(source, transform @ _DISC_GRID)
    for _ in range(_ITERATIONS_PER_BAND):
        update = np.eye(3)
        update[:2] -= (solver @ (warped - (warped @ template) * template)).reshape(2, 3)
        transform = transform @ update
        warped = _sample_normalized(source, transform @ _DISC_GRID)
    return transform, float(warped @ template)
