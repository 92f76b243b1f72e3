"""Samples the images of tasks and batches. It is NumPy, so that every runtime can use it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfsgen.data.dataset import Split
from tfsgen.data.phases import TaskShape
from tfsgen.utils.errors import InputError

QUERIES = 15  # Of each class, in a task that validates or tests.


class TaskRows(NamedTuple):
    """Rows of a split's images. Padded entries repeat an image of the same class and role."""

    classes: np.ndarray  # [way]
    support: np.ndarray  # [way, shot]
    support_mask: np.ndarray
    query: np.ndarray  # [way, query]
    query_mask: np.ndarray


class BatchRows(NamedTuple):
    """One entry for each image of a batch."""

    classes: np.ndarray
    rows: np.ndarray
    poses: np.ndarray


class TaskSampler:
    """Draws tasks of one shape. An impossible shape is refused here, not at the first draw."""

    def __init__(self, split: Split, shape: TaskShape) -> None:
        sizes = split.sizes
        if len(sizes) < shape.ways:
            raise InputError(
                f"A {shape.ways}-way task needs {shape.ways} classes, but {split.title} has "
                f"{len(sizes)}. Add classes or lower --ways."
            )
        min_shots = 1 if shape.vary_shots else shape.shots
        self._min_queries = min(shape.queries, 1)
        if sizes.min() < min_shots + self._min_queries:
            raise InputError(
                f"A {min_shots}-shot task needs {min_shots + self._min_queries} images of each "
                f"class, but {split.names[sizes.argmin()]} in {split.title} has {sizes.min()}. "
                f"Add images{' or lower --shots' if min_shots > 1 else ' or remove the class'}."
            )
        self._members = split.members
        self._shape = shape
        self._means = None
        if split.holds_features:
            means = np.stack([split.images[rows].mean(axis=0) for rows in split.members])
            self._means = normalize_rows(means - means.mean(axis=0))
        self._queries = min(shape.queries, int(sizes.max()) - min_shots)

    def _choose_candidates(self, rng: np.random.Generator) -> int | np.ndarray:
        """On features, two tasks in three are among one class's nearest neighbours."""
        if self._means is None:
            return len(self._members)
        count = rng.choice([2 * self._shape.ways, 4 * self._shape.ways, len(self._means)])
        return np.argsort(-self._means @ rng.choice(self._means), kind="stable")[:count]

    def draw(self, rng: np.random.Generator) -> TaskRows:
        """Returns one task. No image is both in its support set and among its queries."""
        shape = self._shape
        classes = rng.choice(self._choose_candidates(rng), shape.ways, replace=False)
        shots = int(rng.integers(1, shape.shots + 1)) if shape.vary_shots else shape.shots
        has_unequal_shots = shape.vary_shots and shape.unequal_shots and rng.random() < 0.5
        supports, queries = [], []
        for label in classes:
            if has_unequal_shots:
                shots = int(rng.integers(1, shape.shots + 1))
            members = self._members[label]
            rows = rng.choice(members, min(len(members), shots + self._queries), replace=False)
            shot_count = min(shots, len(rows) - self._min_queries)
            supports.append(rows[:shot_count])
            queries.append(rows[shot_count:])
        return TaskRows(
            classes, *pad_rows(supports, shape.shots), *pad_rows(queries, self._queries)
        )


class BatchSampler:
    """Draws labelled images. Classes are drawn evenly, whatever their sizes."""

    POSES = 4  # Quarter turns.

    def __init__(self, split: Split, size: int) -> None:
        self._batch_size, self._rows, self._sizes = size, split.rows, split.sizes
        self._starts = np.cumsum(self._sizes) - self._sizes

    def draw(self, rng: np.random.Generator) -> BatchRows:
        classes = rng.integers(len(self._sizes), size=self._batch_size)
        rows = self._rows[self._starts[classes] + rng.integers(self._sizes[classes])]
        return BatchRows(classes, rows, rng.integers(self.POSES, size=self._batch_size))


class SuperclassSampler:
    """Draws groups of classes that are hard to tell apart: of one superclass, in one pose."""

    POSES = 8  # Quarter turns, and then their mirror images.
    CLASSES, IMAGES = 16, 4  # Of a group, and of a class in it.

    def __init__(self, split: Split, size: int) -> None:
        self._batch_size, self._members, self._superclass_ids = (
            size,
            split.members,
            split.superclass_ids,
        )

    def draw(self, rng: np.random.Generator) -> BatchRows:
        drawn: list[tuple[int, int, int]] = []
        while len(drawn) < self._batch_size:
            is_other_superclass, pose = (
                self._superclass_ids != rng.choice(self._superclass_ids),
                rng.integers(self.POSES),
            )
            for label in np.argsort(is_other_superclass + rng.random(len(is_other_superclass)))[
                : self.CLASSES
            ]:
                members = self._members[label]
                rows = rng.choice(members, self.IMAGES, replace=len(members) < self.IMAGES)
                drawn += [(label, row, int(pose)) for row in rows]
        return BatchRows(*np.array(drawn[: self._batch_size]).T)


def draw_tasks(split: Split, shape: TaskShape, count: int, seed: int) -> Iterator[TaskRows]:
    """Draws the same tasks for every model, so that differences between models are paired.

    Args:
        split: The classes to draw from.
        shape: The size of each task.
        count: The number of tasks.
        seed: With its index, it determines each task.

    Returns:
        An iterator of the tasks' rows.
    """
    sampler = TaskSampler(split, shape)
    return (sampler.draw(np.random.default_rng([seed, index])) for index in range(count))


def pad_rows(groups: list[np.ndarray], width: int) -> tuple[np.ndarray, np.ndarray]:
    """Pads groups to one length by repeating their own entries.

    Args:
        groups: Arrays of 1 to `width` entries.
        width: The padded length.

    Returns:
        [group, width, ...], and float32 [group, width], which is 0 for padding.
    """
    indices = np.arange(width)
    rows = np.array([group.take(indices, axis=0, mode="wrap") for group in groups])
    return rows, (indices < [[len(group)] for group in groups]).astype(np.float32)


def normalize_rows(x: np.ndarray) -> np.ndarray:
    """Scales vectors to an L2 norm of 1. A zero vector stays zero.

    Args:
        x: Floats, [..., feature].

    Returns:
        An array of the same shape.
    """
    return np.asarray(x / (np.linalg.norm(x, axis=-1, keepdims=True) + 1e-9))
