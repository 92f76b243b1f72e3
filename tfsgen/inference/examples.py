"""A task's embedded examples, and their conversion to the padded rows that a metric reads."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfsgen.utils.arrays import Arrays

_KINDS = ("real", "generated")


@dataclass(frozen=True)
class Examples:
    """The features of a support set.

    Attributes:
        real: Each label's float32 [example, feature].
        generated: The same for generated images, which only some classes may have.
        calibration_images: A few preprocessed images, for quantization. They are never saved.
    """

    real: Mapping[Any, np.ndarray]
    generated: Mapping[Any, np.ndarray] = field(default_factory=dict)
    calibration_images: Sequence[np.ndarray] = ()

    def merge(self, other: Examples) -> Examples:
        """Returns these examples with the real ones of `other` appended."""
        real = dict(self.real)
        for label, group in other.real.items():
            real[label] = np.concatenate([real[label], group]) if label in real else group
        return Examples(real, self.generated, self.calibration_images or other.calibration_images)

    def drop_classes(self, labels: Collection[Any]) -> Examples:
        """Returns the examples of all other classes."""
        real, generated = (
            {label: group for label, group in groups.items() if label not in labels}
            for groups in (self.real, self.generated)
        )
        return Examples(real, generated, self.calibration_images)

    def to_arrays(self, classes: Sequence[Any]) -> Arrays:
        """Returns the features under the names KIND/INDEX, by each label's index in `classes`."""
        return {
            f"{kind}/{index}": getattr(self, kind)[label]
            for kind in _KINDS
            for index, label in enumerate(classes)
            if label in getattr(self, kind)
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], classes: Sequence[Any]) -> Examples:
        """Inverts `to_arrays`."""
        real, generated = (
            {x: arrays[key] for i, x in enumerate(classes) if (key := f"{kind}/{i}") in arrays}
            for kind in _KINDS
        )
        return cls(real, generated)


def average_into_rows(
    groups: Sequence[np.ndarray], row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pads or averages each class to `row_count` rows. Example i goes into row i % row_count.

    Args:
        groups: For each class, float32 [example, feature].
        row_count: The number of rows a class.

    Returns:
        float32 [way, row, feature], the mean of each row's examples, and float32 [way, row],
        their count.
    """
    features = np.zeros((len(groups), row_count, groups[0].shape[1]), np.float32)
    mask = np.zeros(features.shape[:2], np.float32)
    for sums, counts, group in zip(features, mask, groups, strict=True):
        for start in range(0, len(group), row_count):
            part = group[start : start + row_count]
            sums[: len(part)] += part
            counts[: len(part)] += 1
    features /= np.maximum(mask, 1)[..., None]
    return features, mask
