"""Takes each row's label from a table's columns."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from tfsgen.utils.errors import InputError

_LABEL_HEADING = re.compile(
    r"(fine_|class_)?(class|label|category|categorie|species|target|breed|diagnosis)e?s?"
    r"([ _]?(name|id|index|idx))?",
    re.IGNORECASE,
)
# Text about an image that is not its class.
_OTHER_HEADING = re.compile(
    r"text|caption|prompt|description|notes?|comments?|date|time(stamp)?|url|source|author"
    r"|licen[cs]e|format|objects|size|md5|sha\d*|hash",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_ONE_HOT_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# The letters beyond ASCII of each Western European language, and the symbols that all of them use.
_WESTERN_ALPHABETS = (
    *("àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíñóúü¡¿", "áàâãçéêíóôõú", "àèéìòùíóúïç·", "åäæéöø"),
    *("áðéíóúýþæö", "äöõüšž"),
)
_WESTERN_SYMBOLS = "‘’“”«»–—…€£°µ×½®™\N{NO-BREAK SPACE}"


class NoLabelColumnError(InputError):
    """A table lists images, but none of its columns holds labels."""


def extract_labels(
    path: Path, columns: Mapping[str, list[str]], header: list[str], require_heading: bool
) -> list[str]:
    """Finds the labels among the columns of the table at `path`.

    Args:
        path: For messages.
        columns: The cells of each candidate column that is not empty, by heading.
        header: All headings. They are empty if the table has no header.
        require_heading: Accept no column merely because it is the only candidate.

    Returns:
        Each row's label, or "" where it has none.
    """
    named = [heading for heading in columns if _LABEL_HEADING.fullmatch(heading)]
    if any(header) and _is_one_hot(columns):
        return _decode_one_hot(path, columns)
    if not named and (empty := [x for x in header if _LABEL_HEADING.fullmatch(x)]):
        raise NoLabelColumnError(f"{path} has no labels: its column {empty[0]!r} is empty.")
    if len(named) > 1:  # class_id beside class_name: the names are the labels.
        named = [heading for heading in named if not _is_numeric(columns[heading])] or named
    if not named and len(columns) == 1 and not require_heading:
        # A heading in any language will do, but numbers may be measurements, such as widths.
        ((heading, cells),) = columns.items()
        is_other_data = _is_numeric(cells) or _OTHER_HEADING.fullmatch(heading)
        named = [] if any(header) and is_other_data else [heading]
    if len(named) == 1:
        return columns[named[0]]
    found = f"several label columns, {named}" if named else f"no label column among {header}"
    found = found if any(header) else f"no header, and {len(columns)} columns beside the files"
    raise NoLabelColumnError(f"{path} has {found}. Expected one column named 'label'.")


def check_spelling(path: Path, labels: Collection[str]) -> None:
    """A spreadsheet capitalizes as one types. But the letters a and A may be two classes."""
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        if len(label) > 1 and (first := spellings.setdefault(label.casefold(), label)) != label:
            raise InputError(
                f"{path} has the labels {first} and {label}. Spell each class one way."
            )


def is_western_text(labels: Collection[str]) -> bool:
    """Text of another code page, decoded as Windows-1252, fits no Western European language."""
    letters = {x for x in "".join(labels).lower() if not x.isascii()} - set(_WESTERN_SYMBOLS)
    return any(letters <= set(alphabet) for alphabet in _WESTERN_ALPHABETS)


def _is_numeric(cells: list[str]) -> bool:
    return all(_NUMBER.fullmatch(cell) for cell in cells if cell)


def _is_one_hot(columns: Mapping[str, list[str]]) -> bool:
    """A 0/1 column named `label` is a binary label, whatever flags stand beside it."""
    values = {cell.lower() for cells in columns.values() for cell in cells}
    has_label = any(heading.lower() in ("label", "target") for heading in columns)
    return len(columns) > 1 and values <= _ONE_HOT_VALUES.keys() and not has_label


def _decode_one_hot(path: Path, columns: Mapping[str, list[str]]) -> list[str]:
    labels = []
    for row in zip(*columns.values(), strict=True):
        names = [x for x, cell in zip(columns, row, strict=True) if _ONE_HOT_VALUES[cell.lower()]]
        if len(names) > 1:
            raise InputError(f"{path} gives an image the labels {names}. Expected one label.")
        labels.append("".join(names))
    return labels
