"""Runs the configured protocols on a generator, or on a directory of another one's samples."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tfsgen.evaluation.generation import augmented, augmenters, pixels, quality
from tfsgen.evaluation.generation.config import FEW_SHOT_EPISODES, FEW_SHOT_TASKS, make_config
from tfsgen.evaluation.generation.context import (
    MODEL_ROW,
    EvaluationContext,
    Network,
    choose_classes,
    get_probe_steps,
    shuffle_class_rows,
)
from tfsgen.evaluation.generation.tables import make_tables
from tfsgen.evaluation.presentation import Figure, Results, write_report
from tfsgen.evaluation.statistics import compute_mean_interval
from tfsgen.evaluation.target import EvaluationTarget
from tfsgen.inference.generator import Generator
from tfsgen.preprocessing.grids import draw_grid, encode_png, save_png
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import PathLike
from tfsgen.utils.paths import make_label_paths

type Measurements = dict[str, quality.Scores]  # Protocol -> row -> metric -> one repeat's value.

_LOW_DATA_PROTOCOLS: dict[Network, str] = {
    "scratch": "low_data",
    "resnet": "low_data_resnet",
    "mobilenet": "low_data_mobilenet",
}
_SAMPLES_PER_GRID_ROW = 13


def evaluate_generator(
    generator: Generator, target: EvaluationTarget, report: PathLike | None, **options: Any
) -> dict[str, Any]:
    """Scores a generator's samples beside the controls.

    Args:
        generator: The model.
        target: Its name, and the classes to evaluate on.
        report: An HTML file to write, or None.
        **options: `full`, and overrides of the evaluation's config such as `protocols` or `shots`.

    Returns:
        JSON-serializable results, which print as tables.
    """
    config = make_config(**options)
    split = choose_classes(target.split, config.classes, config.seed)
    augmenter = augmenters.wrap_generator(generator, config.shots)
    context = EvaluationContext(
        target.dataset, split, config, augmenter, generator.config.spec.is_resizable
    )
    return _evaluate(context, target, report, same_inputs=False)


def evaluate_sample_directory(
    path: Path, target: EvaluationTarget, report: PathLike | None, **options: Any
) -> dict[str, Any]:
    """Scores another generator's samples. They come from one set of inputs, which limits repeats.

    Args:
        path: A directory with one directory of samples a class.
        target: The classes to evaluate on.
        report: An HTML file to write, or None.
        **options: As for `evaluate_generator`, with the values that `save_inputs` was given.

    Returns:
        JSON-serializable results, which print as tables.
    """
    config = make_config(**options)
    samples = augmenters.SampleDirectory(path, target.split.names, target.dataset.image)
    if samples.min_count < 2:
        raise InputError(
            f"Each class directory in {path} needs at least 2 generated images, but one has "
            f"{samples.min_count}."
        )
    config = replace(
        config,
        protocols=tuple(name for name in config.protocols if name != "few_shot"),
        sizes=(config.shots,),
        samples=min(config.samples, samples.min_count),
        generated=min(config.generated, samples.min_count),
    )
    note = (
        f"The images are taken to come from the {config.shots} inputs a class that "
        "--save_inputs writes at this seed. One set of images gives the judge's and Inception's "
        "figures no interval, and cannot serve few-shot episodes."
    )
    context = EvaluationContext(target.dataset, target.split.select(samples.files), config, samples)
    target = replace(target, notes=(*target.notes, note))
    return _evaluate(context, target, report, same_inputs=True)


def save_inputs(target: EvaluationTarget, output_directory: Path, **options: Any) -> int:
    """Writes the real images that another generator's samples are assumed to come from.

    Args:
        target: The classes to evaluate on.
        output_directory: A new or empty directory. It gets one directory a class.
        **options: As for `evaluate_generator`.

    Returns:
        The number of classes written.
    """
    if any(output_directory.glob("*")):
        raise InputError(f"{output_directory} is not empty. Give --save_inputs a new directory.")
    config = make_config(**options)
    names = target.split.names
    directories = dict(zip(names, make_label_paths(names, nested=False), strict=True))
    split = choose_classes(target.split, config.classes, config.seed)
    for class_index, name in enumerate(split.names):
        for index, row in enumerate(
            shuffle_class_rows(split, class_index, config.seed)[: config.shots]
        ):
            save_png(output_directory / directories[name] / f"real_{index}.png", split.images[row])
    return len(split.names)


def _evaluate(
    context: EvaluationContext, target: EvaluationTarget, report: PathLike | None, same_inputs: bool
) -> dict[str, Any]:
    config, class_count = context.config, len(context.split.names)
    if class_count < 2:
        raise InputError(
            f"Evaluating needs 2 classes, but {context.split.title} has {class_count}."
        )
    quality.require_enough_images(context)
    result = target.describe(config.seed)
    result.update(classes=class_count, selection=asdict(config))
    jobs = list(_iter_jobs(context, same_inputs, result["notes"]))
    values: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for job in tqdm(jobs, "Evaluating", unit="part", leave=False, disable=None):
        for protocol, rows in job().items():
            for row, scores in rows.items():
                for metric, value in scores.items():
                    values[protocol, row, metric].append(value)
    for (protocol, row, metric), repeats in values.items():
        mean, ci95 = compute_mean_interval(repeats)
        cell = {"mean": mean, "ci95": ci95, "values": repeats}
        result.setdefault(protocol, {}).setdefault(row, {})[metric] = cell
    result["classic_strength"] = context.classic.strength
    result["probe_steps"] = get_probe_steps(class_count)
    if result.keys() & {*_LOW_DATA_PROTOCOLS.values(), "few_shot"}:
        result["classic_strength_on_samples"] = context.classic_on_samples.strength
    if "inception" in result:
        result["inception_network"] = context.inception.name
        result["classic_strength_for_fid"] = context.classic_for_fid.strength
    tables = make_tables(result)
    if report:
        samples, *controls = _make_figures(context)
        write_report(report, result, [samples, *tables, *controls])
    return Results(result, tables)


def _iter_jobs(
    context: EvaluationContext, same_inputs: bool, notes: list[str]
) -> Iterator[Callable[[], Measurements]]:
    """One job for each repeat of each protocol. What the data is too small for goes to `notes`."""
    config, class_count = context.config, len(context.split.names)
    min_class_size = int(context.split.sizes.min())
    get_judge = cache(partial(quality.Judge, context))
    networks = [x for x, protocol in _LOW_DATA_PROTOCOLS.items() if protocol in config.protocols]

    def run_judge(repeat: int) -> Measurements:
        scores = get_judge().compute_scores(repeat)
        if repeat == 0:
            for row, pixel_scores in pixels.compute_pixel_scores(context).items():
                scores[row] |= pixel_scores
        return {"judge": scores}

    def run_inception(repeat: int) -> Measurements:
        return {"inception": quality.compute_inception_scores(context, repeat)}

    def run_low_data(size: int, repeat: int) -> Measurements:
        classes = range(class_count)
        by_network = augmented.compute_accuracies(
            context, classes, size, repeat, networks, same_inputs
        )
        return {
            _LOW_DATA_PROTOCOLS[network]: _make_column(accuracies, f"{size} images")
            for network, accuracies in by_network.items()
        }

    def run_few_shot(ways: int, shots: int, episode: int) -> Measurements:
        classes = context.make_rng(ways, episode).permutation(class_count)[:ways].tolist()
        accuracies = augmented.compute_accuracies(context, classes, shots, episode, ["resnet"])[
            "resnet"
        ]
        return {"few_shot": _make_column(accuracies, f"{ways}-way {shots}-shot")}

    for protocol, run in (("inception", run_inception), ("judge", run_judge)):
        if protocol in config.protocols:
            yield from (partial(run, x) for x in range(1 if same_inputs else config.repeats))
    for size in config.sizes if networks else ():
        if size >= min_class_size:
            notes.append(
                f"No low-data figure for {size} images: a class has only {min_class_size}."
            )
        else:
            yield from (partial(run_low_data, size, repeat) for repeat in range(config.repeats))
    for ways, shots in FEW_SHOT_TASKS if "few_shot" in config.protocols else ():
        if ways > class_count or shots >= min_class_size:
            notes.append(f"No {ways}-way {shots}-shot figure: too few classes or images.")
        else:
            yield from (partial(run_few_shot, ways, shots, x) for x in range(FEW_SHOT_EPISODES))


def _make_column(values: dict[str, float], heading: str) -> quality.Scores:
    return {row: {heading: value} for row, value in values.items()}


def _make_figures(context: EvaluationContext) -> list[Figure]:
    def make_figure(row: str, max_classes: int, caption: str) -> Figure:
        grid_rows = []
        for class_index in range(min(max_classes, len(context.split.names))):
            inputs, samples, _ = quality.sample_class(context, row, class_index, 0)
            grid_rows.append(np.concatenate([inputs, samples[:_SAMPLES_PER_GRID_ROW]]))
        grid = draw_grid(grid_rows, context.config.shots)
        return Figure(row.capitalize(), caption, encode_png(grid))

    return [
        make_figure(MODEL_ROW, 10, "Left of the bar, the inputs; right of it, the first samples."),
        make_figure("classic", 5, f"The control, at strength {context.classic.strength:g}."),
        make_figure("mixup", 5, "The control that blends pixels."),
    ]
