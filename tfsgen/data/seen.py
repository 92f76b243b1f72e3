"""How a model recognizes its training classes in other data, without their names or images."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tfsgen.data.dataset import Dataset, Split
from tfsgen.data.reader import parse_split

_MAX_HASH_COUNT = 100_000
_IMAGES_COMPARED = 50  # Of each class.
# A class is known if this fraction of its images match. Two plain images can match by chance.
_MIN_MATCH_FRACTION = 0.1
# Names already identify the classes of a benchmark that the model trained on. There, strokes as
# plain as "|" match by chance.
_MIN_MATCH_FRACTION_IN_OWN_BENCHMARK = 0.75
_DCT_SIZE = 8
_DCT_ZERO = 1e-6
_ID_LENGTH = 10
# Benchmarks whose classes are named as a user's directories of them would be.
_ORIGINS_WITH_PLAIN_NAMES = ("cifar100", "glyphs", "mini_imagenet", "tiered_imagenet", "vggface")


@dataclass(frozen=True, eq=False)
class KnownClasses:
    """A set of classes, held as hashes.

    Attributes:
        ids: Hashes of their names.
        perceptual_hashes: Sorted uint64 [hash], the perceptual hashes of their images.
    """

    ids: frozenset[str] = frozenset()
    perceptual_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @classmethod
    def from_split(cls, dataset: Dataset, split: Split) -> Self:
        """Returns the record of the classes of `split`, which is a split of `dataset`."""
        sample = split.sample(max(1, _MAX_HASH_COUNT // len(split.names)))
        ids = frozenset(x for name in split.names for x in _iter_class_ids(dataset, name))
        hashes = [_compute_perceptual_hashes(split.images[rows]) for rows in sample.members]
        return cls(ids, np.unique(np.concatenate(hashes)))

    def __or__(self, other: Self) -> Self:
        return type(self)(
            self.ids | other.ids, np.union1d(self.perceptual_hashes, other.perceptual_hashes)
        )

    def find_known(self, dataset: Dataset, split: Split) -> set[str]:
        """Returns the names of the known classes of `split`, which is a split of `dataset`."""
        known = {
            name
            for name in split.names
            if not self.ids.isdisjoint(_iter_class_ids(dataset, name, with_aliases=True))
        }
        if not len(self.perceptual_hashes):
            return known
        dataset_ids = iter_name_ids(dataset.origin, dataset.all_classes.names)
        is_own = dataset.is_benchmark and not self.ids.isdisjoint(dataset_ids)
        min_fraction = _MIN_MATCH_FRACTION_IN_OWN_BENCHMARK if is_own else _MIN_MATCH_FRACTION
        for name, rows in zip(split.names, split.sample(_IMAGES_COMPARED).members, strict=True):
            hashes = _compute_perceptual_hashes(split.images[rows])
            nearest = self.perceptual_hashes.take(
                np.searchsorted(self.perceptual_hashes, hashes), mode="clip"
            )
            if np.mean(nearest == hashes) >= min_fraction:
                known.add(name)
        return known


class TrainingClassRecord(NamedTuple):
    """The classes that a model has trained on, and those that it has validated on."""

    trained: KnownClasses = KnownClasses()
    validated: KnownClasses = KnownClasses()

    def merge(self, other: TrainingClassRecord) -> TrainingClassRecord:
        """Returns the union of two records."""
        return TrainingClassRecord(self.trained | other.trained, self.validated | other.validated)


def get_path_origin(path: Path) -> str:
    """Returns the `Dataset.origin` of a user's dataset. pets/train and pets/test are both pets."""
    name = path.name.split(".")[0]
    return path.parent.name if parse_split(name) else name


def iter_name_ids(origin: str, names: Iterable[str]) -> Iterator[str]:
    """Hashes class names, for `KnownClasses.ids`.

    Args:
        origin: The `Dataset.origin` of their dataset.
        names: The classes' labels.

    Returns:
        An iterator of one ID for each name.
    """
    for name in names:
        yield _hash_bytes(f"{origin}/{name}".encode(errors="surrogateescape"))


def _iter_class_ids(dataset: Dataset, name: str, with_aliases: bool = False) -> Iterator[str]:
    yield from iter_name_ids(dataset.origin, [name])
    if dataset.image_hashes is None:
        return
    # This one survives a renaming of the class.
    yield _hash_bytes(dataset.image_hashes[dataset.get_class_rows(name)].min().tobytes())
    if with_aliases:  # For a benchmark's classes that are given as a directory.
        *parents, leaf = name.split("/")
        for origin in _ORIGINS_WITH_PLAIN_NAMES:
            yield from iter_name_ids(origin, [leaf])
        character = "/".join([*parents[-1:], leaf])
        yield from iter_name_ids("omniglot", [f"background/{character}", f"evaluation/{character}"])


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_ID_LENGTH]


def _compute_perceptual_hashes(images: np.ndarray) -> np.ndarray:
    """Hashes the signs of each image's lowest DCT coefficients, which often survive re-encoding."""
    size = images.shape[1]
    basis = np.cos(np.pi * np.arange(_DCT_SIZE)[:, None] * (np.arange(size) + 0.5) / size)
    coefficients = (basis @ images.mean(axis=-1) @ basis.T).reshape(len(images), -1)
    signs = np.packbits(coefficients > _DCT_ZERO, axis=1)
    return np.frombuffer(b"".join(hashlib.sha256(x).digest()[:8] for x in signs), np.uint64)
