"""Rules that assign each class to at most one of train, validation and test."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

from tfsgen.data.benchmark_files import read_class_list
from tfsgen.data.dataset import SPLITS
from tfsgen.utils.errors import InputError

type ClassSplit = dict[str, list[str]]  # A split's name -> the names of its classes.
type SplitRule = Callable[[Sequence[str]], ClassSplit]

_LAKE_VALIDATION_ALPHABETS = ("Armenian", "Bengali", "Early_Aramaic", "Mkhedruli_(Georgian)")
_HELD_OUT_FRACTION = 0.15  # For validation, and again for testing.


def split_in_order(names: Sequence[str], counts: tuple[int, int, int]) -> ClassSplit:
    """Takes `counts` classes for train, validation and test, in the order of `names`."""
    train_end, validation_end, test_end = counts[0], sum(counts[:2]), sum(counts)
    if len(names) < test_end:
        raise InputError(
            f"The benchmark has {test_end} classes, but its files hold {len(names)}. "
            "Add the rest, or pass the directory as --dataset to split what is there."
        )
    parts = names[:train_end], names[train_end:validation_end], names[validation_end:test_end]
    return {split: list(part) for split, part in zip(SPLITS, parts, strict=True)}


def split_in_proportion(names: Sequence[str]) -> ClassSplit:
    """Takes 80%, 10% and 10% of the classes, in the order of `names`."""
    tenth = len(names) // 10
    return split_in_order(names, (len(names) - 2 * tenth, tenth, tenth))


def split_as_published(names: Sequence[str], benchmark: str) -> ClassSplit:
    """Follows the benchmark's class lists."""
    class_split = {split: read_class_list(f"{benchmark}_{split}") for split in SPLITS}
    if missing := sorted({name for part in class_split.values() for name in part} - set(names)):
        raise InputError(
            f"The files of {benchmark} lack {len(missing)} of its classes, such as "
            f"{missing[0]}. Add their images."
        )
    return class_split


def split_by_alphabet(names: Sequence[str]) -> ClassSplit:
    """Follows Lake's split of Omniglot, with four background alphabets for validation."""
    class_split: ClassSplit = {split: [] for split in SPLITS}
    for name in names:
        part, alphabet, _ = name.split("/")
        background_split = "validation" if alphabet in _LAKE_VALIDATION_ALPHABETS else "train"
        class_split["test" if part == "evaluation" else background_split].append(name)
    return class_split


def split_groceries(names: Sequence[str]) -> ClassSplit:
    """Of every four grocery classes, the first is for validation and the last for testing."""
    groceries = sorted(name for name in names if name.startswith("grocery/"))
    validation, test = groceries[::4], groceries[3::4]
    train = [name for name in names if name not in validation + test]
    return {"train": train, "validation": validation, "test": test}


def split_automatically(
    names: Sequence[str], declared: Mapping[str, str] = MappingProxyType({})
) -> ClassSplit:
    """Follows the `declared` split of each class, and takes a missing split from the train one."""
    class_split: ClassSplit = {split: [] for split in SPLITS}
    for name in names:
        class_split.get(declared.get(name, "train"), class_split["train"]).append(name)
    if not class_split["train"]:  # As in a directory that holds only test/.
        class_split = {"train": list(names), "validation": [], "test": []}
    min_count = 5 if len(names) >= 15 else 2 if len(names) >= 6 else 1
    held_out_count = max(round(_HELD_OUT_FRACTION * len(names)), min_count)
    # monday/cat and tuesday/cat may be one class, so they stay together where that is possible.
    for get_group in (lambda name: name.rpartition("/")[2].casefold(), str):
        if (result := _hold_out_classes(class_split, held_out_count, get_group))["train"]:
            return result
    raise InputError(
        f"Found {len(names)} classes, which leaves none to train on once some are held out. "
        "A generator needs at least 3 classes, and a classifier 6."
    )


def _hold_out_classes(
    class_split: ClassSplit, count: int, get_group: Callable[[str], str]
) -> ClassSplit:
    """Moves whole groups of train classes to each empty split, until it has `count` classes."""

    def hash_name(name: str) -> bytes:  # Alphabetical neighbours are often related classes.
        return hashlib.sha256(ascii(name).encode()).digest()

    groups: dict[str, list[str]] = {}
    for name in sorted(class_split["train"], key=hash_name):
        groups.setdefault(get_group(name), []).append(name)
    remaining = list(groups.values())
    result = {split: list(names) for split, names in class_split.items()}
    for split in ("test", "validation"):
        while not class_split[split] and remaining and len(result[split]) < count:
            result[split] += remaining.pop(0)
    return result | {"train": [name for group in remaining for name in group]}
