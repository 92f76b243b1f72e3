"""The metrics of `evaluate --support`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tfsgen.data.inputs import to_path_list
from tfsgen.data.reader import flatten_classes, read_support_and_test
from tfsgen.evaluation import statistics
from tfsgen.evaluation.own_classes import report
from tfsgen.evaluation.own_classes.baselines import score_by_prototypes, score_by_ridge
from tfsgen.evaluation.own_classes.collection import (
    FOLD_COUNT,
    MAX_LEAVE_ONE_OUT,
    ImageCollection,
    Partition,
)
from tfsgen.evaluation.presentation import Results
from tfsgen.inference.classifier import Classifier
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import PathLike

# A label is suspect if another class has this many times its probability, and this probability.
_SUSPECT_ODDS, _SUSPECT_PROBABILITY = 4, 0.5
_MAX_CLASSES_IN_NOTE = 10


class Predictions(NamedTuple):
    rows: np.ndarray  # int [query], rows of the collection
    probabilities: np.ndarray  # float32 [query, class]


def evaluate_own_classes(
    classifier: Classifier,
    support: Any,
    query: Any,
    seed: int,
    compare: Mapping[str, Any],
    report_file: PathLike | None,
) -> dict[str, Any]:
    """Measures accuracy on all of a user's classes at once.

    Args:
        classifier: The model to measure.
        support: One or more paths of labelled examples.
        query: Paths of labelled test images, or None. Without test images, the examples are
            cross-validated.
        seed: Decides the support sets of the learning curve.
        compare: Name -> a further baseline: an estimator, or a function of (support features,
            labels, query features).
        report_file: An HTML file to write, or None.

    Returns:
        JSON-serializable results, which print as tables.
    """
    examples, tests = read_support_and_test(to_path_list(support), to_path_list(query or []))
    files, labels = flatten_classes(examples)
    test_files, test_labels = flatten_classes(tests)
    images = ImageCollection.from_sources(
        classifier, files + test_files, labels + test_labels, len(files)
    )
    folds = list(images.iter_folds())
    partitions = [images.get_test_partition()] if images.has_tests else folds
    if not any(len(partition.query) for partition in partitions):
        raise InputError(
            "Every test image is a copy of an example. Give other images, or omit --query."
            if images.has_tests
            else "To be scored, a class needs two different images. Add some, or give --query."
        )
    predictions = _predict(classifier, images, partitions)
    is_scored = np.isin(predictions.rows, images.distinct_rows)
    rows, probabilities = predictions.rows[is_scored], predictions.probabilities[is_scored]
    expected, predicted = images.labels[rows], probabilities.argmax(1)
    is_correct = predicted == expected
    baselines = {"ridge": score_by_ridge, "prototypes": score_by_prototypes, **compare}
    baseline_predictions = np.concatenate(
        [images.predict_with_baselines(baselines, partition) for partition in partitions]
    )[is_scored]
    if images.has_tests:  # The examples' labels are checked too.
        predictions = _predict(classifier, images, folds + partitions)
    result = {
        "model": classifier.stored.name,
        "method": classifier.config.method,
        "classes": len(images.classes),
        "examples": images.example_count,
        "scored": len(rows),
        "seed": seed,
        "accuracy": 100 * float(is_correct.mean()),
        "ci95": statistics.compute_proportion_interval(is_correct),
        "calibration_error": statistics.compute_calibration(probabilities, expected)[0],
        "per_class": _summarize_classes(images, expected, is_correct),
        "confusion": statistics.count_confusions(images.classes, expected, predicted),
        "suspects": _find_suspect_labels(images, predictions),
        "duplicates": _list_duplicates(images),
        "growth": [
            {"shots": shots, "accuracy": _compute_accuracy(classifier, images, draws)}
            for shots, draws in images.sample_learning_curve(seed)
        ],
        "compared": {
            name: _compare_with_baseline(is_correct, column == expected)
            for name, column in zip(baselines, baseline_predictions.T, strict=True)
        },
    }
    result["notes"] = _make_notes(images, result)
    if report_file:
        report.write_report(report_file, result, images, rows, predicted)
    return Results(result, report.make_tables(result), report.format_title(result))


def _predict(
    classifier: Classifier, images: ImageCollection, partitions: list[Partition]
) -> Predictions:
    return Predictions(
        np.concatenate([partition.query for partition in partitions]),
        np.concatenate([images.predict(classifier, partition) for partition in partitions]),
    )


def _compute_accuracy(
    classifier: Classifier, images: ImageCollection, partitions: list[Partition]
) -> float:
    rows, probabilities = _predict(classifier, images, partitions)
    return 100 * float(np.mean(probabilities.argmax(1) == images.labels[rows]))


def _summarize_classes(
    images: ImageCollection, expected: np.ndarray, is_correct: np.ndarray
) -> dict[str, Any]:
    return {
        images.classes[label]: {
            "accuracy": 100 * float(is_correct[expected == label].mean()),
            "images": int(np.sum(expected == label)),
        }
        for label in np.unique(expected)
    }


def _find_suspect_labels(images: ImageCollection, predictions: Predictions) -> list[dict[str, Any]]:
    """The images that are probably mislabelled, the most probable first."""
    rows, probabilities = predictions
    labels = images.labels[rows]
    log_probabilities = statistics.compute_log_probabilities(probabilities)
    log_odds = log_probabilities.max(1) - log_probabilities[np.arange(len(rows)), labels]
    is_suspect = (log_odds > np.log(_SUSPECT_ODDS)) & (probabilities.max(1) > _SUSPECT_PROBABILITY)
    return [
        {
            "file": str(images.sources[rows[index]]),
            "label": images.classes[labels[index]],
            "suggested": images.classes[probabilities[index].argmax()],
        }
        for index in np.argsort(-log_odds, kind="stable")
        if is_suspect[index]
    ]


def _list_duplicates(images: ImageCollection) -> list[list[str]]:
    return [
        [str(images.sources[row]) for row in np.flatnonzero(images.groups == group)]
        for group in np.flatnonzero(np.bincount(images.groups) > 1)
    ]


def _compare_with_baseline(
    is_correct: np.ndarray, is_baseline_correct: np.ndarray
) -> dict[str, Any]:
    difference, ci95 = statistics.compute_mean_interval(
        100.0 * is_correct - 100.0 * is_baseline_correct
    )
    accuracy = 100 * float(is_baseline_correct.mean())
    return {"accuracy": accuracy, "difference": difference, "difference_ci95": ci95}


def _make_notes(images: ImageCollection, result: dict[str, Any]) -> list[str]:
    notes = []
    if not images.has_tests:
        folds = f", in {FOLD_COUNT} folds" if len(set(images.groups)) > MAX_LEAVE_ONE_OUT else ""
        notes.append(
            f"Each example was scored against the rest{folds}. Images taken elsewhere or on "
            "another day often score lower: give some as --query."
        )
    if copy_count := sum(len(group) - 1 for group in result["duplicates"]):
        notes.append(
            "Near-duplicates, flipped and rotated ones included, which are not scored twice or "
            f"against a copy: {copy_count}."
        )
    if unscored := [str(name) for name in images.classes if name not in result["per_class"]]:
        names = ", ".join(unscored[:_MAX_CLASSES_IN_NOTE])
        suffix = " and others" if len(unscored) > _MAX_CLASSES_IN_NOTE else ""
        notes.append(f"No image of {names}{suffix} could be scored.")
    return notes
