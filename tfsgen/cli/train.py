"""Train a model, or resume one.

tfsgen train --method=dam --dataset=fc100 --preset=quick
tfsgen train --method=matchinggan --dataset=photos/ --run_dir=runs/mine
"""

import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from absl import flags

from tfsgen.cli import common
from tfsgen.utils.errors import InputError
from tfsgen.utils.processes import run_in_subprocess

if TYPE_CHECKING:
    from tfsgen.models.config import Config
    from tfsgen.serialization.model_directory import Graphs
    from tfsgen.training.request import TrainingPlan

_REQUEST_FLAGS = ("dataset", "run_dir", "preset", "data_dir", "init", "backbone")
_FIELD_FLAGS = {
    "steps": "Steps of the whole run, every phase included.",
    "seed": "Determines every random draw.",
    "ways": "Classes in a training task.",
    "shots": "Labelled images in a class, or a generator's inputs.",
}
_ONEDNN_VARIABLE = "TF_ENABLE_ONEDNN_OPTS"


def define(values: flags.FlagValues) -> None:
    """Adds the command's flags to `values`."""
    flags.DEFINE_string("method", None, "dam, protonet or matchinggan.", values)
    flags.DEFINE_string(
        "dataset",
        None,
        "A benchmark's name, tfds:NAME, class directories, an archive, a table or a .npy file.",
        values,
    )
    flags.DEFINE_string("preset", "default", "default, quick or paper.", values)
    flags.DEFINE_string("run_dir", None, "The run directory [runs/METHOD-DATASET-PRESET].", values)
    flags.DEFINE_string("init", None, "A run or a bundled model to start from.", values)
    flags.DEFINE_string(
        "backbone", None, "Pretrained: dinov2-small, mobilenet, resnet18 or a directory.", values
    )
    common.define_data_dir(values)
    for name, help_text in _FIELD_FLAGS.items():
        flags.DEFINE_integer(name, None, help_text, flag_values=values)
    flags.DEFINE_multi_string("set", [], "field=value for any config field, repeatable.", values)
    flags.DEFINE_boolean("dry_run", False, "Only print the config, split and device.", values)
    flags.DEFINE_boolean("json", False, "Print the result as JSON.", values)


def run(values: flags.FlagValues, output: TextIO) -> None:
    """Runs the command with the parsed flags `values`, and prints its result to `output`."""
    common.require_flags(values, "dataset")
    fields = _parse_settings(values.set) | common.get_given_flags(values, *_FIELD_FLAGS)
    # Without AVX-512, TensorFlow leaves oneDNN off. There it trains faster, but convolves a single
    # image a hundred times slower, so it stays off where most of the work is inference.
    with _enable_onednn(platform.machine() == "x86_64" and not values.backbone):
        from tfsgen.training.request import TrainingRequest, plan_training

        arguments = common.get_given_flags(values, *_REQUEST_FLAGS)
        plan = plan_training(TrainingRequest(values.method, fields=fields, **arguments))
        if values.dry_run:
            _print_plan(plan, values.json, output)
        else:
            _train(plan)
            _print_summary(plan, values.json, output)


def _parse_settings(settings: list[str]) -> dict[str, Any]:
    fields = {}
    for setting in settings:
        name, separator, value = setting.partition("=")
        if not separator or name in ("method", *_REQUEST_FLAGS):
            raise InputError(f"--set takes a config field=value, got {setting!r}. See --help.")
        fields[name] = value
    return fields


@contextmanager
def _enable_onednn(is_enabled: bool) -> Iterator[None]:
    """Sets the environment variable within the block, unless the user has set it."""
    if not is_enabled or _ONEDNN_VARIABLE in os.environ:
        yield
        return
    os.environ[_ONEDNN_VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[_ONEDNN_VARIABLE]


def _train(plan: TrainingPlan) -> None:
    with run_in_subprocess(partial(_convert_graphs, plan.info.config)) as get_graphs:
        from tfsgen.training.hardware import choose_threads
        from tfsgen.training.job import run_training

        choose_threads(plan.info.config)
        run_training(plan, get_graphs=get_graphs)


def _convert_graphs(config: Config) -> Graphs:
    """Defers the import, so that the subprocess starts before this process loads TensorFlow."""
    from tfsgen.export.onnx_graphs import convert_inference_graphs

    return convert_inference_graphs(config)


def _print_summary(plan: TrainingPlan, as_json: bool, output: TextIO) -> None:
    directory, progress = plan.run.path, plan.run.read_progress()
    if as_json:
        names = ("step", "seconds", "best_step", "best_score")
        summary = json.dumps({"run_dir": str(directory)} | {x: getattr(progress, x) for x in names})
    else:
        summary = f"{directory}: {progress.step} steps in {progress.seconds / 60:.1f} minutes"
        if progress.best_score is not None:
            summary += (
                f"; validation accuracy {progress.best_score:.1f}% at step {progress.best_step}"
            )
    print(summary, file=output)
    latest_samples = sorted(directory.glob("samples/*.png"))[-1:]
    written_paths = [directory, directory / "curves.png", *latest_samples]
    common.print_summary(written_paths, common.format_command("evaluate", model=directory))


def _print_plan(plan: TrainingPlan, as_json: bool, output: TextIO) -> None:
    from tfsgen.training.job import describe_plan  # Imports TensorFlow, so it follows the checks.

    description = describe_plan(plan)
    print(json.dumps(description, indent=1) if as_json else _format_plan(description), file=output)
    common.print_summary([], "the same command without --dry_run")


def _format_plan(description: dict[str, Any]) -> str:
    split_sizes = {
        name: f"{split['classes']} classes, {split['images']} images"
        for name, split in description["split"].items()
    }
    lines = []
    for title, section in (description | {"split": split_sizes}).items():
        if isinstance(section, dict):
            lines += [f"{title}:", *(f"  {name}: {value}" for name, value in section.items())]
        else:
            lines.append(f"{title}: {section}")
    return "\n".join(lines)
