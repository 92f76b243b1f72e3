"""Which protocols an evaluation runs, and at what size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tfsgen.utils.errors import InputError, make_unknown_name_error, require_at_least

PROTOCOLS = ("judge", "inception", "low_data", "low_data_resnet", "few_shot", "low_data_mobilenet")
GENERATED_PER_CLASS = 512  # Tables 2 and 3.
FEW_SHOT_TASKS = ((5, 5), (10, 5))  # Table 3: (ways, shots).
FEW_SHOT_EPISODES = 10
_MINIMUMS = {"shots": 1, "classes": 2, "samples": 2, "resolution": 75, "repeats": 1, "seed": 0}


@dataclass(frozen=True)
class EvaluationConfig:
    """The settings of a generator's evaluation. They are written to its JSON results.

    Args:
        protocols: Names from `PROTOCOLS`.
        shots: The inputs that a generator sees at once.
        sizes: Real images a class in the low-data protocols, one column each.
        classes: The maximum number of classes, or None for all.
        samples: Samples a class, for the judge and Inception.
        resolution: Inception's input size. 299 costs ten times as much as 107.
        repeats: Each has other inputs, other noise and other initial weights.
        seed: Decides the classes and every repeat.
        generated: Images added to a class in the low-data and few-shot protocols.
    """

    protocols: tuple[str, ...] = PROTOCOLS[:3]
    shots: int = 3
    sizes: tuple[int, ...] = (5,)
    classes: int | None = 20
    samples: int = 32
    resolution: int = 107
    repeats: int = 3
    seed: int = 0
    generated: int = GENERATED_PER_CLASS


_FULL_CONFIG = EvaluationConfig(
    PROTOCOLS[:5], sizes=(5, 10, 15), classes=None, samples=128, resolution=299
)


def make_config(
    full: bool = False,
    protocols: str | Sequence[str] | None = None,
    sizes: Sequence[int] | None = None,
    **integers: int | None,
) -> EvaluationConfig:
    """Returns the default or the full config, overridden by every argument that is not None."""
    overrides: dict[str, Any] = {}
    for name, value in integers.items():
        if name not in _MINIMUMS:
            known = ["full", "protocols", "sizes", *_MINIMUMS]
            raise make_unknown_name_error("generator option", name, known)
        if value is not None:
            require_at_least(name, value, _MINIMUMS[name])
            overrides[name] = value
    if protocols is not None:
        names = tuple(protocols.split(",") if isinstance(protocols, str) else protocols)
        for name in names:
            if name not in PROTOCOLS:
                raise make_unknown_name_error("protocol", name, PROTOCOLS)
        overrides["protocols"] = names
    if sizes is not None:
        if not sizes or not all(str(size).isdigit() and int(size) > 0 for size in sizes):
            raise InputError(f"sizes must be whole numbers from 1, such as 5,10,15; got {sizes}.")
        overrides["sizes"] = tuple(map(int, sizes))
    return replace(_FULL_CONFIG if full else EvaluationConfig(), **overrides)
