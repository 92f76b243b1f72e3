"""Classify images, given a few labelled ones of each class.

tfsgen classify --model=dam-omniglot --support=labelled/ --query=unlabelled/
tfsgen classify --support=photos/ --query=new_photos/ --sort_into=sorted/
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from absl import flags

import tfsgen
from tfsgen.cli import common
from tfsgen.utils.errors import InputError

if TYPE_CHECKING:
    from tfsgen.data.reader import ImageFile


def define(values: flags.FlagValues) -> None:
    common.define_own_classes(values, "Or a saved task.")
    flags.DEFINE_multi_string(
        "query", [], "Image files, a directory, an archive or a table; repeatable.", values
    )
    flags.DEFINE_boolean("none_of_these", False, "No label for an image unlike any class.", values)
    common.define_generator(values)
    flags.DEFINE_boolean("json", False, "Print a list of {file, label, probability}.", values)
    flags.DEFINE_string("out", None, "Write the predictions to this .csv or .json file.", values)
    flags.DEFINE_string("sort_into", None, "Copy each image to its class's directory here.", values)
    flags.DEFINE_string("sheet", None, "Write a contact sheet to this .html file.", values)
    flags.DEFINE_string("save_task", None, "Write the adapted task to this .npz file.", values)


def run(values: flags.FlagValues, output: TextIO) -> None:
    from tfsgen.cli import predictions as formats
    from tfsgen.cli.sorting import SortedDirectory, check_sort_directory
    from tfsgen.data.reader import list_image_files
    from tfsgen.serialization.task_file import TASK_FILE

    common.require_flags(values, *([] if values.model else ["support"]), "query")
    model_name, support = common.get_model_name(values), common.parse_paths(values.support)
    out = common.get_output_file(values, "out", formats.PREDICTION_FILES)
    sheet = common.get_output_file(values, "sheet", {".html": formats.SHEET_FILE})
    task_file = common.get_output_file(values, "save_task", {".npz": TASK_FILE})
    if sort_path := values.sort_into and Path(values.sort_into).expanduser():
        check_sort_directory(sort_path, support)
    queries = [(path, list_image_files(path)) for path in common.parse_paths(values.query)]
    files = [file for _, listed in queries for file in listed]
    task = _open_task(values, model_name, support, files)
    if sorted_directory := sort_path and SortedDirectory(sort_path, task.classes):
        files = [file for query in queries for file in sorted_directory.exclude_copies(*query)]

    errors: dict[int, InputError] = {}
    results = task.classify(files, values.none_of_these, errors.__setitem__)
    predictions = [
        formats.Prediction(files[index], None if label is None else str(label), probability)
        for index, (label, probability) in enumerate(results)
        if index not in errors
    ]
    if errors and not predictions:
        raise InputError("\n".join(map(str, errors.values())))

    if task_file:
        task.save(task_file)
    if out:
        formats.write_predictions(out, predictions)
    if sheet:
        formats.write_sheet(sheet, predictions)
    written: list[object] = [path for path in (out, sheet, task_file) if path]
    if sorted_directory:
        written.append(f"{sorted_directory.copy_images(predictions)} copies in {sort_path}")
    if values.json:
        print(formats.format_json(predictions), file=output)
    elif not out and not sort_path:
        output.writelines(map(formats.format_line, predictions))
    common.print_summary(written, _format_next_command(task, model_name, support))
    if errors:
        summary = f"{len(errors)} of {len(files)} queries have no prediction."
        raise InputError("\n".join([summary, *map(str, errors.values())]))


def _open_task(
    values: flags.FlagValues, model_name: str, support: list[Path], queries: list[ImageFile]
) -> Any:
    from tfsgen.inference.classifier import Task

    if support:
        model = common.load_model(model_name, "classifier")
        generation = common.get_given_flags(values, "generator", "generated")
        return common.open_task(model, support, generation, queries)
    if not isinstance(task := tfsgen.load(model_name), Task):
        common.require_flags(values, "support")
    return task


def _format_next_command(task: Any, model_name: str, support: list[Path]) -> str:
    if not support:
        return common.format_command("classify", model=model_name, query="more/")
    if task.classifier.stored.weights:
        return common.format_command("export", model=model_name, support=support)
    return common.format_command("evaluate", model=model_name)
