"""Infers one scale for all the images of a dataset or a task."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tfsgen.preprocessing.bit_depth import measure_white_levels, merge_white_levels
from tfsgen.preprocessing.decoding import ImageLike
from tfsgen.preprocessing.loading import read_raw_values
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils.errors import InputError


def fit_white_levels(spec: ImageSpec, sources: Iterable[ImageLike] | np.ndarray) -> ImageSpec:
    """Raises a spec's white levels until they hold a set of images.

    Args:
        spec: With `literal_levels` it is returned as it is.
        sources: Paths, PIL images or arrays. Of an 8-bit file only the header is read.

    Returns:
        `spec`, with the highest white level of each storage type in `spec` and `sources`.
    """
    if spec.literal_levels or (isinstance(sources, np.ndarray) and sources.dtype == np.uint8):
        return spec
    levels = spec.white_levels
    for source in sources:
        try:
            if (values := read_raw_values(source)) is not None:
                levels = merge_white_levels(levels, measure_white_levels(values))
        except InputError:
            continue  # A brighter image may settle this one's scale. If not, loading reports it.
    return replace(spec, white_levels=levels)


def extend_white_levels(spec: ImageSpec, sources: Iterable[ImageLike] | np.ndarray) -> ImageSpec:
    """Adds white levels for new storage types. Images that `spec` has scaled stay comparable.

    Args:
        spec: That of an existing task.
        sources: As for `fit_white_levels`.

    Returns:
        `spec`, with the level of `sources` for each storage type for which it had none.
    """
    fitted = fit_white_levels(spec, sources).white_levels
    existing = spec.white_levels or (0.0,) * len(fitted)
    return replace(spec, white_levels=tuple(x or y for x, y in zip(existing, fitted, strict=True)))
