"""Recognizes the names that datasets give to their splits."""

import re
from typing import NamedTuple

TRAIN, VALIDATION, TEST, UNLABELLED = "train", "validation", "test", "unlabelled"

_SPLIT_WORDS = {
    TRAIN: "train(ing|val)?|support",
    VALIDATION: "val(id(ation)?)?|dev|eval(uation)?",
    TEST: "test(ing)?|hold[ _-]?out|query",
    UNLABELLED: "unlabell?ed|pred(ict(ions?)?)?",
}
_SPLIT_NAME = re.compile(
    r"(?P<prefix>.+[ _-])?(?:{words})(?:[ _-]?(?:set|data|dataset|images?|imgs?|\d+))?"
    r"(?P<suffix>[ _-].+)?".format(
        words="|".join(f"(?P<{split}>{words})" for split, words in _SPLIT_WORDS.items())
    ),
    re.IGNORECASE,
)


class SplitName(NamedTuple):
    """A name that may stand for a split.

    Attributes:
        split: "train", "validation", "test" or "unlabelled".
        affix: The other words of the name: "seg_" in seg_train, but also "bullet_" in
            bullet_train. Only the sibling directories can tell which of the two is a split.
    """

    split: str
    affix: str


def match_split_name(name: str) -> SplitName | None:
    """Returns the parts of a name such as Train, training_set or seg_train, or else None."""
    if not (match := _SPLIT_NAME.fullmatch(name)):
        return None
    split = next(split for split in _SPLIT_WORDS if match[split])
    return SplitName(split, f"{match['prefix'] or ''}{match['suffix'] or ''}".casefold())


def parse_split(name: str) -> str | None:
    """Finds the split that a name stands for.

    Args:
        name: A directory's name, a file's stem or a table's cell.

    Returns:
        "train", "validation", "test" or "unlabelled". None if `name` has no such word.
    """
    parsed = match_split_name(name)
    return parsed.split if parsed else None
