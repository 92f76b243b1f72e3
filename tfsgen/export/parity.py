"""Compares every signature of an export with Keras, since converters can change results."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfsgen.inference.engines import Engine
from tfsgen.models.model import ParityCase
from tfsgen.models.spec import SignatureSizes
from tfsgen.preprocessing.framing import resize_images
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils.errors import ParityError

# uint8 outputs are compared in grey levels. Float outputs are compared relative to the largest
# absolute value of the expected tensor, or to 1 if that is larger.
TOLERANCES = {"grey_levels": 2.0, "relative": 1e-3}
# The first size is repeated last, which detects state that a runtime keeps between calls.
_TASK_SIZES = (
    SignatureSizes(5, 1, 4),
    SignatureSizes(3, 4, 1),
    SignatureSizes(2, 2, 7),
    SignatureSizes(5, 1, 4),
)
# Limits the number of padded tasks on which a static file is checked. The minimum is one task.
_MAX_PADDED_PIXELS = 150 * 112 * 112
_MAX_MESSAGE_LENGTH = 200
_DRAWING_SIZE, _DRAWING_COUNT = 64, 5


def iter_synthetic_cases(
    model: Any, reference: Engine, sizes: SignatureSizes
) -> Iterator[ParityCase]:
    """Generates calls of every signature, on tasks of several sizes with padding and a blank image.

    Args:
        model: The Keras model.
        reference: The engine that computes the expected outputs.
        sizes: The static dimensions of the signatures, to which the tasks are padded.

    Returns:
        An iterator of cases.
    """
    spec, task_count = model.config.image, len(_TASK_SIZES)
    if sizes.shots:
        pixels_per_task = (sizes.ways or 1) * sizes.shots * spec.size**2
        task_count = max(1, _MAX_PADDED_PIXELS // pixels_per_task)
    for task_sizes in _TASK_SIZES[:task_count]:
        yield from model.generate_parity_cases(
            reference, sizes, task_sizes, make_synthetic_images(spec)
        )


def make_synthetic_images(spec: ImageSpec) -> np.ndarray:
    """Creates smooth random images. They are the same in every call, and the second is blank.

    Args:
        spec: Their size and channels.

    Returns:
        uint8 [6, size, size, channels].
    """
    is_white = np.random.default_rng(0).random((6, 7, 7, spec.channels)) > 0.3
    is_white[1] = True
    return resize_images(is_white * np.uint8(255), spec)


def make_synthetic_drawings() -> np.ndarray:
    """Returns uint8 [5, 64, 64, 1]: one black diagonal line on white, or two that cross."""
    strokes = [
        np.eye(_DRAWING_SIZE, k=offset) + np.eye(_DRAWING_SIZE, k=-offset)[::-1] * (offset % 2)
        for offset in range(_DRAWING_COUNT)
    ]
    return np.asarray((np.stack(strokes)[..., None] == 0) * np.uint8(255))


def check_parity(export: Engine, cases: Iterable[ParityCase], format_name: str) -> dict[str, float]:
    """Runs the cases on an export.

    Args:
        export: The export's engine.
        cases: Inputs, and the outputs that Keras computes for them.
        format_name: How an error message refers to the export.

    Returns:
        The largest difference for each kind in `TOLERANCES` that the outputs have.

    Raises:
        ParityError: If a signature fails, or a difference exceeds its tolerance.
    """
    max_differences: dict[str, float] = {}
    for signature, inputs, expected_outputs in cases:
        try:
            actual_outputs = export(signature, **inputs)
        except Exception as error:  # Each runtime has its own exception types.
            cause = f"{signature} does not run ({str(error).strip()[:_MAX_MESSAGE_LENGTH]})"
            raise make_parity_error(format_name, cause) from error
        for name, expected in expected_outputs.items():
            kind, difference = _measure_difference(expected, actual_outputs[name])
            if not difference <= TOLERANCES[kind]:  # Also true for NaN.
                raise make_parity_error(
                    format_name,
                    f"output {name} of {signature} differs by {difference:.3g} "
                    f"({kind}; the tolerance is {TOLERANCES[kind]:g})",
                )
            max_differences[kind] = max(max_differences.get(kind, 0.0), difference)
    return max_differences


def _measure_difference(expected: np.ndarray, actual: np.ndarray) -> tuple[str, float]:
    """Returns the key in `TOLERANCES`, and the largest difference in that unit."""
    if expected.dtype == np.uint8:
        kind, unit = "grey_levels", 1.0
    else:
        kind, unit = "relative", max(1.0, np.abs(expected).max())
    if expected.shape != actual.shape:
        return kind, np.inf
    return kind, float(np.abs(expected.astype(float) - actual).max() / unit)


def make_parity_error(format_name: str, cause: str) -> ParityError:
    """Returns the error for an export of `format_name` that differs from Keras as `cause` says."""
    return ParityError(
        f"The {format_name} export differs from Keras: {cause}. It was not written. Check the "
        "package versions against constraints.txt."
    )
