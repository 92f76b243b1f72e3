"""The tables and plots of a classifier's evaluation on episodes."""

from typing import Any

import numpy as np

from tfsgen.data.sampler import QUERIES
from tfsgen.evaluation import weight_samples
from tfsgen.evaluation.episodic import EmbeddedSplit
from tfsgen.evaluation.presentation import Figure, Section, Table, format_interval
from tfsgen.preprocessing.grids import draw_grid, encode_png

_MAX_LISTED_CONFUSIONS = 20
_MAX_PLOTTED_CLASSES = 40  # A larger confusion matrix is not legible.
_GRID_ROWS, _GRID_COLUMNS = 5, 12


def make_accuracy_tables(result: dict[str, Any]) -> list[Table]:
    """The model's accuracy for each task size, and any baselines'."""
    model_rows, baseline_rows = [], []
    for task in result["tasks"]:
        size = f"{task['ways']}-way {task['shots']}-shot"
        accuracy = format_interval(task["accuracy"], task["ci95"])
        model_rows.append(
            [size, accuracy, f"{task['calibration_error']:.2f}", f"{task['log_loss']:.3f}"]
        )
        for name, baseline in task.get("compared", {}).items():
            difference = format_interval(baseline["difference"], baseline["difference_ci95"])
            baseline_rows.append(
                [
                    f"{name}, {size}",
                    format_interval(baseline["accuracy"], baseline["ci95"]),
                    difference,
                ]
            )
    tables = [
        Table(
            "Accuracy",
            f"{result['episodes']} episodes a task, with up to {QUERIES} queries a class, each "
            "scored alone.",
            ["Task", "Accuracy, %", "Calibration error, %", "Log loss"],
            model_rows,
        ),
        Table(
            "Other classifiers",
            "On the same episodes and features. The difference is paired.",
            ["Classifier", "Accuracy, %", f"{result['method']} minus baseline"],
            baseline_rows,
        ),
    ]
    return [table for table in tables if table.rows]


def make_report_sections(embedded: EmbeddedSplit, result: dict[str, Any]) -> list[Section]:
    """Every section of the HTML report. A plot that cannot be made adds a note to `result`."""
    from tfsgen.evaluation import plots  # Importing matplotlib is slow.

    split, size = embedded.split, f"{result['ways']}-way {result['shots']}-shot"
    hardest = sorted(result["per_class"], key=lambda name: result["per_class"][name]["accuracy"])
    examples = [
        split.images[split.members[split.names.index(name)][:_GRID_COLUMNS]]
        for name in hardest[:_GRID_ROWS]
    ]
    plotted = split.select(hardest[:_MAX_PLOTTED_CLASSES]).names
    fractions = _normalize_confusion(result["confusion"])
    matrix = np.array([[fractions[row].get(column, 0) for column in plotted] for row in plotted])
    figures = [
        Figure(
            "The hardest classes",
            f"{size}: {', '.join(hardest[:_GRID_ROWS])}.",
            encode_png(draw_grid(examples)),
        ),
        Figure("Calibration", f"{size}.", plots.plot_calibration(result["calibration"])),
        Figure(
            "Confusion",
            f"{size}, for {len(plotted)} classes (the hardest, if there are more).",
            plots.plot_confusion(matrix, plotted),
        ),
    ]
    classifier = embedded.classifier
    if classifier.config.spec.samples_weights and not classifier.stored.run:
        result["notes"].append("Only a run's report plots the spread of generated weights.")
    elif classifier.config.spec.samples_weights:
        samples = weight_samples.sample_weights(
            classifier.stored.get_keras_model(),
            embedded,
            result["ways"],
            result["shots"],
            result["seed"],
        )
        caption = (
            f"{weight_samples.SAMPLE_COUNT} samples for each of {weight_samples.TASK_COUNT} tasks, "
            "and for each class of one task, on their first two principal components (the "
            "paper's Fig. 2)."
        )
        figures.append(Figure("Generated weights", caption, plots.plot_weight_samples(samples)))
    return [*make_accuracy_tables(result), *figures, *_make_class_tables(result, hardest)]


def _normalize_confusion(confusion: dict[str, dict[str, int]]) -> dict[str, dict[str, float]]:
    """Each count as a fraction of its true class's queries."""
    totals = {label: sum(counts.values()) for label, counts in confusion.items()}
    return {
        label: {prediction: count / totals[label] for prediction, count in counts.items()}
        for label, counts in confusion.items()
    }


def _make_class_tables(result: dict[str, Any], hardest: list[str]) -> list[Table]:
    class_rows = []
    for name in hardest:
        scores = result["per_class"][name]
        accuracy = format_interval(scores["accuracy"], scores["ci95"], 1)
        class_rows.append([name, accuracy, str(scores["episodes"])])
    errors = [
        (fraction, label, prediction)
        for label, fractions in _normalize_confusion(result["confusion"]).items()
        for prediction, fraction in fractions.items()
        if prediction != label
    ]
    error_rows = [
        [label, prediction, f"{100 * fraction:.1f}"]
        for fraction, label, prediction in sorted(errors, reverse=True)[:_MAX_LISTED_CONFUSIONS]
    ]
    return [
        Table(
            "Accuracy by class", "Hardest first.", ["Class", "Accuracy, %", "Episodes"], class_rows
        ),
        Table(
            "Most frequent errors",
            "The percentage of a class's queries that got this prediction.",
            ["True class", "Prediction", "%"],
            error_rows,
            text_column_count=2,
        ),
    ]
