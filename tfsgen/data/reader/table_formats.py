"""Parses CSV, JSON Lines and parquet files into rows of text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from tfsgen.data.reader.files import IMAGE_SUFFIXES, normalize_name
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import (
    compute_short_hash,
    get_cache_directory,
    lock_file,
    read_json,
    write_directory_atomically,
    write_json,
)

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".jsonl", ".parquet"})
DEFAULT_CODE_PAGE = "cp1252"
# What spreadsheets write: Unicode, or the code page of their Windows installation.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp932", "cp949", "gb18030", "big5"),
)
_MIN_ENCODING_CONFIDENCE = 0.015  # A few short labels score little. Wrong guesses score less.
_DELIMITERS = "\t;,|"
_PARQUET_CACHE_VERSION = 2
_PARQUET_BATCH_SIZE = 64
_MAX_FILENAME_LENGTH = 100


@dataclass(frozen=True)
class Table:
    """A table's cells.

    Attributes:
        path: Its file.
        rows: By line number, all of one length. The header is among them, if there is one.
        encoding: The codec with which its text was decoded.
        image_directory: Where the images that were stored inside the table have been written.
    """

    path: Path
    rows: dict[int, list[str]]
    encoding: str = "utf-8"
    image_directory: Path | None = None

    def format_location(self, number: int) -> str:
        return (
            f"{'Row' if self.path.suffix.lower() == '.parquet' else 'Line'} {number} of {self.path}"
        )


def parse_table(path: Path) -> Table:
    """Parses a file that has one of `TABLE_SUFFIXES`."""
    if path.suffix.lower() == ".parquet":
        return _parse_parquet(path)
    import chardet

    content = path.read_bytes()
    guess = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    is_confident = guess["confidence"] >= _MIN_ENCODING_CONFIDENCE
    encoding = (guess["encoding"] if is_confident else None) or DEFAULT_CODE_PAGE
    parse_text = _parse_json_lines if path.suffix.lower() == ".jsonl" else _parse_csv
    return Table(path, parse_text(path, content.decode(encoding, "replace")), encoding)


def _parse_csv(path: Path, text: str) -> dict[int, list[str]]:
    suffix_pattern = "|".join(map(re.escape, IMAGE_SUFFIXES))

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        """The delimiter is the character that most often ends a file name, or else a cell."""
        after_files = re.findall(rf"(?i)(?:{suffix_pattern})[\" ]*{re.escape(delimiter)}", text)
        return len(after_files), sum(delimiter in line for line in text.splitlines())

    delimiter = max(_DELIMITERS, key=score_delimiter)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            rows[reader.line_num] = [_format_cell(cell) for cell in row]
    except csv.Error as error:
        raise InputError(f"Cannot read {path} ({error}). Save it again as CSV.") from error
    column_count = max(map(len, rows.values()), default=0)
    return {number: row + [""] * (column_count - len(row)) for number, row in rows.items()}


def _parse_json_lines(path: Path, text: str) -> dict[int, list[str]]:
    objects = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                objects[number] = {**json.loads(line)}
        except (ValueError, TypeError) as error:
            raise InputError(f"Line {number} of {path} is not a JSON object ({error}).") from error
    return _convert_objects(objects)


def _convert_objects(objects: Mapping[int, Mapping[str, Any]]) -> dict[int, list[str]]:
    """Returns a row for each object, below a header of all their keys."""
    header = list(dict.fromkeys(key for entry in objects.values() for key in entry))
    rows = {
        number: [_format_cell(entry.get(key)) for key in header]
        for number, entry in objects.items()
    }
    return {-1: header} | rows


def _format_cell(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    text = "" if value is None else str(value)
    return normalize_name(text.replace("\n", " ").strip("\0").strip())


def _parse_parquet(path: Path) -> Table:
    """Stored images are written to the cache once, so that they are files like any others."""
    status = path.stat()
    identity = str(path.resolve()), status.st_size, status.st_mtime_ns
    key = compute_short_hash(_PARQUET_CACHE_VERSION, *identity)
    directory = get_cache_directory() / "tables" / key
    with lock_file(directory.with_suffix(".lock")):
        if not directory.exists():
            with write_directory_atomically(directory) as new_directory:
                rows = _convert_objects(dict(enumerate(_unpack_parquet(path, new_directory))))
                write_json(new_directory / "rows.json", list(rows.items()))
    return Table(path, dict(read_json(directory / "rows.json")), image_directory=directory)


def _unpack_parquet(path: Path, directory: Path) -> Iterator[dict[str, Any]]:
    """Yields each row, with a file name in place of its image and names in place of class IDs."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            schema = file.schema_arrow
            info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            class_names = {
                column: dict(enumerate(feature["names"]))
                for column, feature in info.get("features", {}).items()
                if "names" in feature
            }
            image_columns = [
                column.name
                for column in schema
                if column.type in (pa.binary(), pa.large_binary())
                or (pa.types.is_struct(column.type) and "bytes" in column.type.names)
            ]
            if len(image_columns) > 1:
                raise InputError(f"{path} has the image columns {image_columns}. Expected one.")
            batches = file.iter_batches(_PARQUET_BATCH_SIZE)
            rows: Iterable[dict[str, Any]] = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows):
                for column in image_columns:
                    row[column] = _write_stored_image(row[column], number, directory)
                # Hugging Face marks an unlabelled image with the ID -1.
                yield row | {name: names.get(row[name]) for name, names in class_names.items()}
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {path} as parquet ({error}). Fetch it again.") from error


def _write_stored_image(cell: Any, number: int, directory: Path) -> str | None:
    """Returns the name of the image's file."""
    image = cell if isinstance(cell, dict) else {"bytes": cell}
    if not image.get("bytes"):
        return image.get("path")
    # Only the last part of a stored name is used, so that none leads out of `directory`.
    stored_name = PureWindowsPath(image.get("path") or "image").name[-_MAX_FILENAME_LENGTH:]
    name = _format_cell(f"{number:07d}-{stored_name}")
    # The suffix marks the column of files. The decoder does not depend on it.
    name += "" if Path(name).suffix.lower() in IMAGE_SUFFIXES else ".png"
    (directory / name).write_bytes(image["bytes"])
    return name
