"""The formats in which `classify` writes its predictions."""

import csv
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tfsgen.data.reader import ImageFile
from tfsgen.evaluation.presentation import Gallery, make_page_output, write_page
from tfsgen.utils.files import read_json
from tfsgen.utils.outputs import OutputFile

_NO_CLASS = "(none of these)"
_SHEET_IMAGES_PER_CLASS = 40
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_MAX_HEADER_LENGTH = 100


class Prediction(NamedTuple):
    """One query's result. The label and the probability are None for "none of these"."""

    file: ImageFile
    label: str | None
    probability: float | None


def _is_prediction_csv(path: Path) -> bool:
    with path.open(encoding="utf-8-sig") as stream:
        return stream.readline(_MAX_HEADER_LENGTH).strip() == ",".join(Prediction._fields)


def _is_prediction_json(path: Path) -> bool:
    rows = read_json(path)
    return bool(rows) and all(tuple(row) == Prediction._fields for row in rows)


PREDICTION_FILES = {
    ".csv": OutputFile("a list of predictions", _is_prediction_csv),
    ".json": OutputFile("a list of predictions", _is_prediction_json),
}
SHEET_FILE = make_page_output("a contact sheet")


def format_line(prediction: Prediction) -> str:
    """Returns a line of tab-separated text."""
    file, label, probability = prediction
    return f"{file}\t{_NO_CLASS}\n" if label is None else f"{file}\t{label}\t{probability:.3f}\n"


def format_json(predictions: Sequence[Prediction]) -> str:
    """Returns a JSON list of {file, label, probability}."""
    return json.dumps([x._asdict() | {"file": str(x.file)} for x in predictions], indent=1)


def write_predictions(path: Path, predictions: Sequence[Prediction]) -> None:
    """Writes JSON or CSV, as the suffix of `path` says."""
    if path.suffix.lower() == ".json":
        PREDICTION_FILES[".json"].write(path, f"{format_json(predictions)}\n".encode())
        return
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(Prediction._fields)
    for file, label, probability in predictions:
        cells = ["", ""] if label is None else [_escape_formula(label), f"{probability:.6f}"]
        writer.writerow([_escape_formula(str(file)), *cells])
    # The byte order mark tells Excel that this is UTF-8.
    PREDICTION_FILES[".csv"].write(path, stream.getvalue().encode("utf-8-sig", "backslashreplace"))


def _escape_formula(cell: str) -> str:
    """A spreadsheet would evaluate such a cell."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_PREFIXES) else cell


def write_sheet(path: Path, predictions: Sequence[Prediction]) -> None:
    """Writes a contact sheet of each class's least confident predictions, where mistakes are."""
    by_label: dict[str, list[Prediction]] = {}
    for prediction in sorted(predictions, key=lambda x: (x.label or "", x.probability or 0)):
        by_label.setdefault(prediction.label or _NO_CLASS, []).append(prediction)
    directories = [Path(str(x.file)).absolute().parent for x in predictions]
    root = Path(os.path.commonpath(directories)) if directories else None
    galleries = []
    for label, members in by_label.items():
        captioned = [
            (file, "" if probability is None else f"{probability:.0%}")
            for file, _, probability in members[:_SHEET_IMAGES_PER_CLASS]
        ]
        galleries.append(Gallery(f"{label}: {len(members)}", "", [("", captioned)], root))
    note = f"Up to {_SHEET_IMAGES_PER_CLASS} images a class, the least confident first."
    write_page(SHEET_FILE, path, f"{len(predictions)} classified images", [note], galleries)
