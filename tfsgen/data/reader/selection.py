"""Selects the classes, the support set and the test set among a dataset's records."""

from collections.abc import Iterable, Sequence

from tfsgen.data.reader.dataset import read_dataset
from tfsgen.data.reader.records import ClassFiles, Listing, Record, group_by_label
from tfsgen.data.reader.split_names import TEST, TRAIN, VALIDATION
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import PathLike
from tfsgen.utils.messages import log


def read_classes(path: PathLike) -> ClassFiles:
    """Reads every labelled image of a dataset, whatever its split.

    Args:
        path: As for `read_dataset`.

    Returns:
        Each label's files, sorted by label.
    """
    return group_by_label(select_labelled(read_dataset(path)))


def read_support(paths: Sequence[PathLike]) -> ClassFiles:
    """Reads a support set: the train split of each dataset, or all of one without splits.

    Args:
        paths: Each as for `read_dataset`. Classes of one name are joined.

    Returns:
        Each label's files, sorted by label.
    """
    return read_support_and_test(paths, [])[0]


def read_support_and_test(
    support_paths: Sequence[PathLike], test_paths: Sequence[PathLike]
) -> tuple[ClassFiles, ClassFiles]:
    """Reads a support set and the labelled images on which to score it.

    Args:
        support_paths: As for `read_support`.
        test_paths: Datasets whose held-out split, or else whose whole content, is the test set.
            Without any, the held-out splits of `support_paths` are.

    Returns:
        The support set and the test set, which may be empty.
    """
    parts = [partition_records(select_labelled(read_dataset(path))) for path in support_paths]
    support = [record for train, _ in parts for record in train]
    if test_paths:
        parts = [partition_records(select_labelled(read_dataset(path))) for path in test_paths]
        test = [record for train, held_out in parts for record in held_out or train]
    else:
        test = [record for _, held_out in parts for record in held_out]
    return group_by_label(support), group_by_label(test)


def select_labelled(listing: Listing) -> list[Record]:
    """Logs a listing's notes, and selects its labelled records.

    Args:
        listing: From `read_dataset`. Without any label it raises an `InputError`.

    Returns:
        The records, with one spelling for each class.
    """
    records = [record for record in listing.records if record.label is not None]
    if not records:
        raise InputError(
            listing.no_label_cause
            or f"{listing.records[0].file} is not in a class directory. Expected one directory a "
            "class, as in photos/cat/1.jpg and photos/dog/1.jpg, or a table of files and labels."
        )
    for note in listing.notes:
        log(note)
    return _unify_case(records)


def partition_records(records: list[Record]) -> tuple[list[Record], list[Record]]:
    """Divides one dataset for adapting and testing.

    Args:
        records: Its labelled records.

    Returns:
        The support records, and those of the one held-out split to test on.
    """
    splits = {record.split for record in records}
    if TRAIN not in splits or (is_split_by_class(records) and _has_test_classes(records)):
        return records, []
    held_out = (x for x in (TEST, VALIDATION, *sorted(filter(None, splits))) if x != TRAIN)
    test_split = next((split for split in held_out if split in splits), None)
    train = [record for record in records if record.split in (TRAIN, None)]
    return train, [record for record in records if test_split and record.split == test_split]


def is_split_by_class(records: Iterable[Record]) -> bool:
    """Returns whether each class is in one split only, as in a few-shot benchmark."""
    pairs = {(record.label, record.split) for record in records}
    return len(pairs) == len({label for label, _ in pairs})


def _has_test_classes(records: list[Record]) -> bool:
    """One directory for all held-out images, as in test/0/, only suits a loader that needs one."""
    return len({record.label for record in records if record.split not in (TRAIN, None)}) > 1


def _unify_case(records: list[Record]) -> list[Record]:
    """train/cat and test/Cat are one class, unless one split has both spellings."""
    pairs = {(record.split, str(record.label)) for record in records}
    if len({(split, label.casefold()) for split, label in pairs}) < len(pairs):
        return records
    # The train split's spelling comes last, and wins.
    ordered = sorted(pairs, key=lambda pair: (pair[0] == TRAIN, pair[1]))
    spellings = {label.casefold(): label for _, label in ordered}
    return [x._replace(label=spellings[str(x.label).casefold()]) for x in records]
