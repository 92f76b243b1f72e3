"""A classifier's evaluation: the paper's task sizes, with details for the first of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfsgen.evaluation import statistics
from tfsgen.evaluation.classifier_report import make_accuracy_tables, make_report_sections
from tfsgen.evaluation.comparison import compute_baseline_accuracies, iter_episode_arrays
from tfsgen.evaluation.episodic import EmbeddedSplit, EpisodePredictions
from tfsgen.evaluation.presentation import Results, write_report
from tfsgen.evaluation.target import EvaluationTarget
from tfsgen.utils.errors import InputError, require_at_least
from tfsgen.utils.files import PathLike

_PAPER_TASK_SIZES = ((5, 1), (5, 5), (20, 1), (20, 5))  # (ways, shots)
_DEFAULT_WAYS = 5


def evaluate_classifier(
    embedded: EmbeddedSplit,
    target: EvaluationTarget,
    requested: tuple[int | None, int | None, int, int],
    compare: Mapping[str, Any],
    report: PathLike | None,
) -> dict[str, Any]:
    """Measures accuracy and calibration on episodes of unseen classes.

    Args:
        embedded: The classifier and its features of the target's split.
        target: The model's name and the classes to evaluate on.
        requested: (ways, shots, episodes, seed). If `ways` and `shots` are both None, every task
            size of the paper that the model and the data allow is run.
        compare: Name -> a baseline: an estimator, or a function of (support features, labels,
            query features).
        report: An HTML file to write, or None.

    Returns:
        JSON-serializable results, which print as tables.
    """
    ways, shots, episode_count, seed = requested
    require_at_least("episodes", episode_count, 1)
    require_at_least("seed", seed, 0)
    config, names = embedded.classifier.config, target.split.names
    use_paper_sizes = ways is None and shots is None
    if ways is None:
        ways = config.spec.fixed_ways or max(2, min(_DEFAULT_WAYS, len(names)))
    if shots is None:
        shots = 1 if config.training.vary_shots else config.training.shots
    require_at_least("shots", shots, 1)

    result = target.describe(seed)
    result.update(classes=len(names), episodes=episode_count)
    notes = result["notes"]
    if embedded.enlarger:
        notes.append(f"Each class's support has {embedded.enlarger.count} generated images.")
    if embedded.same_superclass:
        notes.append("The classes of each task share a parent directory.")
    predictions, summary = _evaluate_task_size(
        embedded, (ways, shots), episode_count, seed, compare
    )
    summaries = [summary]
    for size in dict.fromkeys([(ways, 5), *_PAPER_TASK_SIZES] if use_paper_sizes else ()):
        if size == (ways, shots):
            continue
        try:
            summaries.append(_evaluate_task_size(embedded, size, episode_count, seed, compare)[1])
        except InputError as error:
            notes.append(f"No {size[0]}-way {size[1]}-shot figure. {error}")
    result |= summary | {
        "tasks": summaries,
        "per_class": _summarize_classes(predictions, names),
        "confusion": statistics.count_confusions(
            names, predictions.expected_classes, predictions.predicted_classes
        ),
        "calibration": statistics.compute_calibration(
            predictions.probabilities, predictions.labels
        )[1],
    }
    if report:
        write_report(report, result, make_report_sections(embedded, result))
    return Results(result, make_accuracy_tables(result))


def _evaluate_task_size(
    embedded: EmbeddedSplit,
    size: tuple[int, int],
    episode_count: int,
    seed: int,
    baselines: Mapping[str, Any],
) -> tuple[EpisodePredictions, dict[str, Any]]:
    ways, shots = size
    tasks = embedded.sample_tasks(ways, shots, episode_count, seed)
    predictions = embedded.run_tasks(tasks)
    summary: dict[str, Any] = {"ways": ways, "shots": shots} | predictions.summarize()
    for name, baseline in baselines.items():
        episodes = iter_episode_arrays(tasks, embedded.split.names, embedded.features)
        accuracies = compute_baseline_accuracies(name, baseline, episodes)
        accuracy, ci95 = statistics.compute_mean_interval(accuracies)
        differences = predictions.episode_accuracies - accuracies
        difference, difference_ci95 = statistics.compute_mean_interval(differences)
        summary.setdefault("compared", {})[name] = {
            "accuracy": accuracy,
            "ci95": ci95,
            "difference": difference,
            "difference_ci95": difference_ci95,
        }
    return predictions, summary


def _summarize_classes(predictions: EpisodePredictions, names: tuple[str, ...]) -> dict[str, Any]:
    expected, is_correct = predictions.expected_classes, predictions.is_correct
    per_class = {}
    for index in np.unique(expected):
        # Queries of one episode share a support set, so the episode is the unit of the interval.
        _, episodes = np.unique(predictions.episode[expected == index], return_inverse=True)
        scores = 100 * np.bincount(episodes, is_correct[expected == index]) / np.bincount(episodes)
        accuracy, ci95 = statistics.compute_mean_interval(scores)
        per_class[names[index]] = {"accuracy": accuracy, "ci95": ci95, "episodes": len(scores)}
    return per_class
