"""Decoded images, grouped by class, with the classes in train, validation and test splits."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

import numpy as np

from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils.errors import make_unknown_name_error
from tfsgen.utils.parallel import iter_batches

SPLITS = ("train", "validation", "test")
_BYTES_PER_READ = 2**26


@dataclass(frozen=True, eq=False)
class Split:
    """Some classes of a dataset.

    Attributes:
        title: Its name in messages.
        images: uint8 [image, height, width, channels], often memory-mapped. It may hold the
            images of other splits too.
        names: The classes' labels.
        members: For each class, the int64 rows of `images` that show it.
    """

    title: str
    images: np.ndarray
    names: tuple[str, ...]
    members: tuple[np.ndarray, ...]

    @property
    def rows(self) -> np.ndarray:
        """int64 [image], the rows of all its classes."""
        return np.concatenate(self.members)

    @property
    def sizes(self) -> np.ndarray:
        """int64 [class], the number of images of each class."""
        return np.array([len(rows) for rows in self.members], int)

    @property
    def superclass_ids(self) -> np.ndarray:
        """int64 [class], equal for classes in one parent directory, such as an alphabet."""
        ids: dict[str, int] = {}
        return np.array([ids.setdefault(x.rpartition("/")[0], len(ids)) for x in self.names])

    @property
    def holds_features(self) -> bool:
        """Whether `images` is [image, feature], as when a metric trains on a fixed backbone."""
        return self.images.ndim == 2

    def select(self, names: Collection[str]) -> Split:
        """Returns the split of those of its classes that are in `names`."""
        selected = set(names)
        kept = [index for index, name in enumerate(self.names) if name in selected]
        return replace(
            self,
            names=tuple(self.names[index] for index in kept),
            members=tuple(self.members[index] for index in kept),
        )

    def limit(self, images_per_class: int) -> Split:
        """Keeps a fixed random subset of each class. Benchmarks are defined by that subset."""
        rng = np.random.default_rng(0)
        kept = (np.sort(rng.permutation(rows)[:images_per_class]) for rows in self.members)
        return replace(self, members=tuple(kept))

    def sample(self, images_per_class: int) -> Split:
        """Like `limit`, but a class's subset is the same in any split, and grows by addition."""
        kept = (np.random.default_rng(0).permutation(x)[:images_per_class] for x in self.members)
        return replace(self, members=tuple(map(np.sort, kept)))

    def sample_examples(self, shots: int, seed: int, classes: int = 10) -> np.ndarray:
        """Returns uint8 [class, up to `shots`, height, width, channels] of random classes."""
        rng, shots = np.random.default_rng(seed), min(shots, int(self.sizes.min()))
        labels = rng.permutation(len(self.names))[:classes]
        return np.stack([self.images[rng.choice(self.members[x], shots, False)] for x in labels])

    def read(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the images of those `rows`, in batches that fit in memory."""
        return (
            self.images[part]
            for part in iter_batches(rows, _BYTES_PER_READ // self.images[0].nbytes)
        )

    def compact(self, read: Callable[[np.ndarray], np.ndarray] | None = None) -> Split:
        """Copies only its own rows into memory: their images, or what `read` returns for them."""
        members = np.split(np.arange(self.sizes.sum()), np.cumsum(self.sizes)[:-1])
        images = read(self.rows) if read else self.images[self.rows]
        return replace(self, images=images, members=tuple(members))


@dataclass(frozen=True, eq=False)
class Dataset:
    """A decoded dataset.

    Attributes:
        name: A benchmark's name, "tfds:NAME" or an absolute path.
        origin: Common to datasets that split the same classes, like FC100 and CIFAR-FS.
        image: The preprocessing of a model that trains on it.
        digest: Of the decoded pixels and their labels.
        all_classes: All its classes.
        image_hashes: uint64 [image], so that no image is in two splits. None for a benchmark.
        splits: "train", "validation" and "test".
        notes: Messages about images that were left out.
    """

    name: str
    origin: str
    image: ImageSpec
    digest: str
    all_classes: Split
    image_hashes: np.ndarray | None
    splits: Mapping[str, Split] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def apply_split(self, class_names: Mapping[str, Collection[str]]) -> Dataset:
        """Returns the dataset with `class_names[split]` in each split.

        An image that is in an earlier split too is left out of the later one.
        """
        splits: dict[str, Split] = {}
        notes, earlier_hashes = [], np.empty(0, np.uint64)
        for name in SPLITS:
            title = f"the {name} split of {self.all_classes.title}"
            split = replace(self.all_classes.select(class_names[name]), title=title)
            if (hashes := self.image_hashes) is not None and split.names:
                is_repeated = np.isin(hashes, earlier_hashes)
                earlier_hashes = np.concatenate([earlier_hashes, hashes[split.rows]])
                kept = replace(split, members=tuple(x[~is_repeated[x]] for x in split.members))
                if (dropped := split.sizes - kept.sizes).any():
                    notes.append(
                        f"Left out {dropped.sum()} images of {title}, most from the class "
                        f"{split.names[dropped.argmax()]}: the same images are in another split."
                    )
                split = kept.select(list(compress(kept.names, kept.sizes)))
            splits[name] = split
        return replace(self, splits=splits, notes=tuple(notes))

    @property
    def is_benchmark(self) -> bool:
        return self.image_hashes is None

    def split(self, name: str) -> Split:
        """Returns the split "train", "validation" or "test"."""
        if name not in self.splits:
            raise make_unknown_name_error("split", name, SPLITS)
        return self.splits[name]

    def get_class_rows(self, name: str) -> np.ndarray:
        """Returns the int64 rows of the class `name`."""
        return self.all_classes.members[self._class_indices[name]]

    @cached_property
    def _class_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.all_classes.names)}


def stack_classes(groups: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates classes.

    Args:
        groups: For each class, an array of [example, ...].

    Returns:
        All examples, and int64 [example], the index of each one's class.
    """
    labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return np.concatenate(groups), labels
