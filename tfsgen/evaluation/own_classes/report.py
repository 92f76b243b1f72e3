"""The tables that `evaluate --support` prints, and its HTML report."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tfsgen.evaluation.own_classes.collection import ImageCollection
from tfsgen.evaluation.presentation import (
    REPORT_FILE,
    Gallery,
    GalleryRow,
    Section,
    Table,
    format_interval,
    write_page,
)
from tfsgen.utils.files import PathLike

_MAX_PRINTED_ROWS = 5
_MAX_GALLERY_ROWS = 12
_IMAGES_PER_CLASS = 3  # In one row of a gallery.


def format_title(result: dict[str, Any]) -> str:
    return (
        f"{result['model']} gets {result['accuracy']:.1f}% of {result['scored']} images right, "
        f"among {result['classes']} classes"
    )


def make_tables(result: dict[str, Any], max_rows: int | None = _MAX_PRINTED_ROWS) -> list[Table]:
    """The non-empty tables. `max_rows` limits the lists of classes and files, unless it is None."""
    accuracies = [[result["model"], format_interval(result["accuracy"], result["ci95"], 1), ""]]
    for name, baseline in result["compared"].items():
        difference = format_interval(baseline["difference"], baseline["difference_ci95"], 1)
        accuracies.append([name, f"{baseline['accuracy']:.1f}", difference])
    ranked = sorted(result["per_class"].items(), key=lambda item: item[1]["accuracy"])[:max_rows]
    tables = [
        Table(
            "Accuracy",
            "The baselines get the same features and images. Every ± is a 95% interval.",
            ["Classifier", "Accuracy, %", "Model minus baseline"],
            accuracies,
        ),
        Table(
            "With more examples",
            "The mean of three random support sets. While it still rises, more images will help.",
            ["Examples per class", "Accuracy, %"],
            [[str(point["shots"]), f"{point['accuracy']:.1f}"] for point in result["growth"]],
        ),
        Table(
            "The hardest classes" if max_rows else "Accuracy by class",
            "Hardest first.",
            ["Class", "Accuracy, %", "Images"],
            [[name, f"{x['accuracy']:.0f}", str(x["images"])] for name, x in ranked],
        ),
        Table(
            "Labels to check",
            "The likeliest wrong label first.",
            ["File", "Label", "Suggested label"],
            [list(suspect.values()) for suspect in result["suspects"][:max_rows]],
            text_column_count=3,
        ),
    ]
    return [table for table in tables if table.rows]


def write_report(
    path: PathLike,
    result: dict[str, Any],
    images: ImageCollection,
    rows: np.ndarray,
    predicted: np.ndarray,
) -> None:
    """Writes the page, and records its path in `result["report"]`.

    Args:
        path: The HTML file.
        result: The evaluation's results.
        images: The evaluated images.
        rows: int [query], the scored rows of `images`.
        predicted: int [query], their predicted classes.
    """
    row_of = {str(source): row for row, source in enumerate(images.sources)}
    galleries = [
        Gallery(
            "Classes that get confused",
            "Misclassified images, beside examples of the predicted class.",
            list(_iter_confusion_rows(images, rows, predicted)),
        ),
        Gallery(
            "Probably mislabelled",
            "Each beside examples of the class that it looks like.",
            [
                _make_suspect_row(images, row_of[x["file"]], x)
                for x in result["suspects"][:_MAX_GALLERY_ROWS]
            ],
        ),
        Gallery(
            "Near-duplicates",
            "Each row counts as one image.",
            [
                (
                    "",
                    [(images.sources[row_of[file]], "") for file in files[: 2 * _IMAGES_PER_CLASS]],
                )
                for files in result["duplicates"][:_MAX_GALLERY_ROWS]
            ],
        ),
    ]
    tables = make_tables(result, max_rows=None)
    galleries = [replace(x, white_levels=images.spec.white_levels) for x in galleries if x.rows]
    sections: list[Section] = [*tables[:2], *galleries, *tables[2:]]
    write_page(REPORT_FILE, path, format_title(result), result["notes"], sections)
    result["report"] = str(path)


def _iter_confusion_rows(
    images: ImageCollection, rows: np.ndarray, predicted: np.ndarray
) -> Iterator[GalleryRow]:
    expected = images.labels[rows]
    errors = Counter(pair for pair in zip(expected, predicted, strict=True) if pair[0] != pair[1])
    for (label, prediction), count in errors.most_common(_MAX_GALLERY_ROWS):
        name, total = images.classes[label], np.sum(expected == label)
        misclassified = rows[(expected == label) & (predicted == prediction)][:_IMAGES_PER_CLASS]
        yield (
            f"{name} classified as {images.classes[prediction]}: {count} of {total}",
            [(images.sources[row], name) for row in misclassified]
            + _find_nearest_examples(images, misclassified[0], prediction),
        )


def _make_suspect_row(images: ImageCollection, row: int, suspect: dict[str, Any]) -> GalleryRow:
    nearest = _find_nearest_examples(images, row, images.classes.index(suspect["suggested"]))
    heading = f"Labelled {suspect['label']}, looks like {suspect['suggested']}"
    return heading, [(images.sources[row], suspect["label"]), *nearest]


def _find_nearest_examples(
    images: ImageCollection, row: int, label: int
) -> list[tuple[PathLike, str]]:
    """The examples of class `label` whose features are nearest to those of image `row`."""
    members = np.flatnonzero(images.labels[: images.example_count] == label)
    order = np.argsort(-images.features[members] @ images.features[row])
    return [(images.sources[x], images.classes[label]) for x in members[order[:_IMAGES_PER_CLASS]]]
