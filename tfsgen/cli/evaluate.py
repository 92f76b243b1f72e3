"""Measure a model on your own classes, or on a dataset's unseen ones.

tfsgen evaluate --support=photos/ --report=report.html
tfsgen evaluate --model=runs/mine
tfsgen evaluate --samples=other_generator/ --dataset=omniglot
"""

import json
from pathlib import Path
from typing import Any, TextIO

from absl import flags

import tfsgen
from tfsgen.cli import common
from tfsgen.utils.errors import InputError

_SHARED_FLAGS = ("split", "data_dir", "shots", "seed")
_FLAGS_BY_KIND = {
    "classifier": ("ways", "episodes", "siblings", "images_per_class", "generator", "generated"),
    "generator": ("full", "protocols", "sizes", "classes", "repeats"),
}


def define(values: flags.FlagValues) -> None:
    common.define_own_classes(values, "Each is scored against the rest.")
    flags.DEFINE_multi_string("query", [], "Labelled test images for --support.", values)
    flags.DEFINE_string("dataset", None, "A benchmark or a path [the model's own].", values)
    flags.DEFINE_string("split", "test", "test or validation.", values)
    common.define_data_dir(values)
    for name, text in (
        ("shots", "Labelled images a class, or a generator's inputs."),
        ("seed", "Decides the episodes, inputs and noise [0]."),
        ("ways", "Classifier: classes in a task [5, and 20 as well]."),
        ("episodes", "Classifier: tasks to average over [1000]."),
        ("images_per_class", "Classifier: use only this many, to save a slow backbone's time."),
        ("classes", "Generator: how many classes to use [20, or all with --full]."),
        ("repeats", "Generator: seeds to average over [3]."),
    ):
        flags.DEFINE_integer(name, None, text, flag_values=values)
    flags.DEFINE_boolean(
        "siblings", False, "Classifier: a task's classes have one parent, like an alphabet.", values
    )
    common.define_generator(values)
    flags.DEFINE_boolean("full", False, "Generator: every protocol at the paper's size.", values)
    flags.DEFINE_list(
        "protocols", None, "Generator: judge,inception,low_data,low_data_resnet,few_shot.", values
    )
    flags.DEFINE_list("sizes", None, "Generator: real images a class in low_data [5].", values)
    flags.DEFINE_string(
        "samples", None, "Score these class directories instead of a model.", values
    )
    flags.DEFINE_string("save_inputs", None, "Write the inputs for --samples here.", values)
    flags.DEFINE_string(
        "report", None, "The HTML file [one in the run, if the model is a run].", values
    )
    flags.DEFINE_boolean("json", False, "Print the results as JSON.", values)


def run(values: flags.FlagValues, output: TextIO) -> None:
    from tfsgen.evaluation.presentation import REPORT_FILE

    has_model = bool(values.model or values.backbone or values.support)
    if has_model + bool(values.samples) + bool(values.save_inputs) != 1:
        raise InputError("Give one of --model, --support, --samples and --save_inputs. See --help.")
    report = common.get_output_file(values, "report", {".html": REPORT_FILE})
    if not has_model:
        common.require_flags(values, "dataset")
    if values.save_inputs:
        _save_inputs(values)
        return
    if values.samples:
        result, next_command = _evaluate_samples(values, report)
    elif values.support or values.query:
        result, next_command = _evaluate_support(values, report)
    else:
        result, next_command = _evaluate_dataset(values, report)
    print(json.dumps(result, indent=1) if values.json else result, file=output)
    common.print_summary([result["report"]] if "report" in result else [], next_command)


def _evaluate_samples(values: flags.FlagValues, report: Path | None) -> tuple[Any, str]:
    options = _get_options(values, "generator")
    result = tfsgen.evaluate_samples(values.samples, values.dataset, report=report, **options)
    return result, common.format_command("train", method="matchinggan", dataset=values.dataset)


def _evaluate_support(values: flags.FlagValues, report: Path | None) -> tuple[Any, str]:
    name = common.get_model_name(values)
    support, query = common.parse_paths(values.support), common.parse_paths(values.query)
    options = _get_options(values, "classifier") | {"support": support, "query": query}
    result = common.load_model(name, "classifier").evaluate(
        values.dataset, report=report, **options
    )
    if report:
        return result, common.format_command("export", model=name, support=support)
    repeated = {"model": name, "support": support, "query": query}
    return result, common.format_command("evaluate", **repeated, report="report.html")


def _evaluate_dataset(values: flags.FlagValues, report: Path | None) -> tuple[Any, str]:
    name = common.get_model_name(values)
    model = common.load_model(name, None)
    kind, is_run = model.config.kind, bool(model.stored.run)
    if is_run and not report:
        dataset_name = Path(values.dataset or model.config.training.dataset).name.replace(":", "-")
        report = model.path / f"report-{dataset_name}-{values.split}.html"
    result = model.evaluate(values.dataset, report=report, **_get_options(values, kind))
    return result, common.format_command(
        "export", model=name
    ) if is_run else common.format_usage_command(name, kind)


def _get_options(values: flags.FlagValues, kind: str) -> dict[str, Any]:
    """Returns the flags for a model of that `kind`, and refuses those for the other kind."""
    for other_kind, names in _FLAGS_BY_KIND.items():
        if other_kind != kind and (invalid := common.get_given_flags(values, *names)):
            raise InputError(
                f"--{next(iter(invalid))} is for a {other_kind}, not a {kind}. Omit it."
            )
    return common.get_given_flags(values, *_SHARED_FLAGS, *_FLAGS_BY_KIND[kind])


def _save_inputs(values: flags.FlagValues) -> None:
    from tfsgen.evaluation.generation.evaluate import save_inputs
    from tfsgen.evaluation.target import open_samples_target

    options = _get_options(values, "generator")
    split, data_dir = options.pop("split", "test"), options.pop("data_dir", None)
    subject = open_samples_target("", values.dataset, split, data_dir)
    class_count = save_inputs(subject, Path(values.save_inputs), **options)
    repeated = common.get_given_flags(values, "dataset", *_SHARED_FLAGS)
    common.print_summary(
        [f"the inputs of {class_count} classes in {values.save_inputs}"],
        common.format_command("evaluate", samples="generated/", **repeated),
    )
