"""What the reader returns: (file, label, split) records, and their grouping by class."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# A `Path` or an `ArchiveMember`. `os.fspath` gives the path to open, and `str` the name to show.
type ImageFile = os.PathLike[str]
type ClassFiles = dict[str, list[ImageFile]]


class Record(NamedTuple):
    """One image of a dataset.

    Attributes:
        file: The image.
        label: Its class, in Unicode NFC. None for an unlabelled image.
        split: "train", "validation" or "test", or the dataset's own name for another split.
            None if the dataset declares no split for this image.
    """

    file: ImageFile
    label: str | None
    split: str | None = None


@dataclass(frozen=True)
class Listing:
    """The content of one dataset.

    Attributes:
        records: Its images, in a fixed order.
        notes: Messages that name the directories from which no class was taken.
        no_label_cause: Why a table in the dataset gave no labels, if one did not.
    """

    records: list[Record]
    notes: tuple[str, ...] = ()
    no_label_cause: str | None = None


def group_by_label(records: Iterable[Record]) -> ClassFiles:
    """Groups the labelled records. A file that is listed twice in a class counts once.

    Args:
        records: From one or more datasets.

    Returns:
        Each label's files in the order of `records`, sorted by label.
    """
    classes: dict[str, dict[Path, ImageFile]] = {}
    for file, label, _ in records:
        if label is not None:
            classes.setdefault(label, {})[Path(file).absolute()] = file
    return {label: list(files.values()) for label, files in sorted(classes.items())}


def flatten_classes(classes: ClassFiles) -> tuple[list[ImageFile], list[str]]:
    """Converts classes to parallel lists.

    Args:
        classes: Each label's files.

    Returns:
        All files, and the label of each.
    """
    files = [file for members in classes.values() for file in members]
    labels = [label for label, members in classes.items() for _ in members]
    return files, labels
