"""The form in which every source of training data is handed to the cache."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tfsgen.data.reader import ClassFiles
from tfsgen.preprocessing.decoding import ImageLike
from tfsgen.preprocessing.loading import read_min_dimension

_MIN_IMAGE_SIZE, _MAX_IMAGE_SIZE = 16, 84
SIZE_PROBE_COUNT = 64


@dataclass(frozen=True)
class SourceImages:
    """An opened source.

    Attributes:
        iter_items: Gives its (label, image) pairs, in the same order at each call.
        natural_size: The image size to train at, unless the user chooses one.
        count: The number of pairs, if it is known.
        class_splits: The split of each class, if the source declares splits by class.
        white_levels: Those of its images, if the source determines them itself.
    """

    iter_items: Callable[[], Iterable[tuple[str, ImageLike]]]
    natural_size: int
    count: int | None
    class_splits: Mapping[str, str] = field(default_factory=dict)
    white_levels: tuple[float, ...] = ()


def open_class_files(
    classes: ClassFiles, class_splits: Mapping[str, str] | None = None
) -> SourceImages:
    """Returns the source that reads each class's files."""
    items = [(label, file) for label, files in classes.items() for file in files]
    probes = items[:: max(1, len(items) // SIZE_PROBE_COUNT)]
    size = choose_image_size(file for _, file in probes)
    return SourceImages(lambda: items, size, len(items), class_splits or {})


def choose_image_size(probes: Iterable[ImageLike]) -> int:
    """Returns the images' median shorter side, within what a network from scratch can train at."""
    median = int(np.median([read_min_dimension(image) for image in probes]))
    return min(max(median, _MIN_IMAGE_SIZE), _MAX_IMAGE_SIZE)
