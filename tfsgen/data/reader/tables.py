"""Reads a table of files and labels as records."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from tfsgen.data.reader.file_lookup import FileLookup
from tfsgen.data.reader.files import IMAGE_SUFFIXES
from tfsgen.data.reader.label_columns import check_spelling, extract_labels, is_western_text
from tfsgen.data.reader.records import Record
from tfsgen.data.reader.split_names import parse_split
from tfsgen.data.reader.table_formats import DEFAULT_CODE_PAGE, parse_table
from tfsgen.utils.errors import InputError

_SPLIT_HEADING = re.compile(r"split|(sub|data[ _]?)?set|partition", re.IGNORECASE)


class NoFileColumnError(InputError):
    """A table lists no images."""


class ImageTable:
    """A table with a column of image files.

    That column is found by its cells, so a title, a header and totals may surround the rows.
    """

    def __init__(self, path: Path) -> None:
        self._table = parse_table(path)
        self._lookup = FileLookup(self._table)
        self._column, is_file = self._find_file_column()
        all_rows = self._table.rows
        self._rows = {n: row for n, row in all_rows.items() if is_file(row[self._column])}
        first_number = min(self._rows)
        above = [row for n, row in all_rows.items() if n < first_number and row[self._column]]
        self._header = above[-1] if above else [""] * len(self._rows[first_number])
        split_columns = [i for i, x in enumerate(self._header) if _SPLIT_HEADING.fullmatch(x)]
        self._split_column = next(iter(split_columns), None)

    def list_files(self) -> list[Path]:
        """Returns the images that it lists, with or without labels."""
        self._check_other_rows(label_column=None)
        return list(dict.fromkeys(self._find_file(number) for number in self._rows))

    def read_records(
        self, default_split: str | None = None, require_heading: bool = False
    ) -> list[Record]:
        """Returns a record for each image.

        Args:
            default_split: For rows that name no split.
            require_heading: Take labels only from a column whose heading says that it has them.
        """
        labels = dict(zip(self._rows, self._extract_labels(require_heading), strict=True))
        splits = {number: self._get_split(number) or default_split for number in self._rows}
        labelled_splits = {splits[number] for number, label in labels.items() if label}
        records: dict[Path, Record] = {}
        for number, label in labels.items():
            location, cell = self._table.format_location(number), self._rows[number][self._column]
            if not label and splits[number] in labelled_splits:
                raise InputError(f"{location}: {cell} has no label. Add one, or remove the row.")
            file = self._find_file(number, label)
            first = records.setdefault(file, Record(file, label or None, splits[number]))
            for old, new in ((first.label, label or None), (first.split, splits[number])):
                if old != new:
                    raise InputError(f"{location}: {cell} is both {old} and {new}. Keep one row.")
        return sorted(records.values(), key=lambda record: record.split or "")

    def _find_file_column(self) -> tuple[int, Callable[[str], bool]]:
        """Returns the column with most image names, or else IDs, and the test for its cells."""
        for is_file in (_has_image_suffix, self._lookup.is_known_id):
            cells = {(i, x) for row in self._table.rows.values() for i, x in enumerate(row)}
            counts = Counter(column for column, cell in cells if is_file(cell))
            if counts:
                # A column of paths says more than a column of names; then the first one wins.
                has_paths = {column for column, cell in cells if "/" in cell}
                return max(counts, key=lambda i: (counts[i], i in has_paths, -i)), is_file
        raise NoFileColumnError(
            f"{self._table.path} names no image files. Expected rows such as: cat/1.jpg,cat"
        )

    def _extract_labels(self, require_heading: bool) -> list[str]:
        path, rows = self._table.path, self._rows.values()
        indices = {
            heading or f"column {index + 1}": index
            for index, heading in enumerate(self._header)
            if index not in (self._column, self._split_column)
            and (heading or not any(self._header) or index > self._column)  # Not pandas' index.
            and any(row[index] for row in rows)
        }
        columns = {heading: [row[index] for row in rows] for heading, index in indices.items()}
        labels = extract_labels(path, columns, self._header, require_heading)
        self._check_other_rows(next((indices[x] for x in columns if columns[x] is labels), None))
        distinct = set(labels)
        if self._table.encoding == DEFAULT_CODE_PAGE and not is_western_text(distinct):
            raise InputError(
                f"Cannot tell the text encoding of {path}: it is neither UTF-8 nor Windows-1252. "
                "Save it as UTF-8."
            )
        check_spelling(path, distinct)
        return labels

    def _check_other_rows(self, label_column: int | None) -> None:
        """Refuses a row that looks like an entry, but names no image. A total's row is none."""
        first_number = min(self._rows)
        for number, row in self._table.rows.items():
            if number < first_number or number in self._rows or row == self._header:
                continue
            is_entry = row[0] if label_column is None and not self._column else False
            if row[self._column] and (is_entry or (label_column is not None and row[label_column])):
                raise InputError(
                    f"{self._table.format_location(number)}: {row[self._column]} is not the name "
                    "of an image file."
                )

    def _get_split(self, number: int) -> str | None:
        cell = "" if self._split_column is None else self._rows[number][self._split_column]
        return parse_split(cell) or cell or None

    def _find_file(self, number: int, label: str = "") -> Path:
        cell, location = self._rows[number][self._column], self._table.format_location(number)
        files = self._lookup.find_files(cell, self._get_split(number), label)
        if not files:
            raise InputError(
                f"{location}: {cell} does not exist. Expected a path from "
                f"{self._table.path.parent}."
            )
        if len(files) > 1:
            raise InputError(f"{location}: {cell} may be {files[0]} or {files[1]}. Give its path.")
        return files[0]


def _has_image_suffix(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in IMAGE_SUFFIXES
