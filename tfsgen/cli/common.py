"""Flags and messages that several verbs share."""

import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

import tfsgen
from tfsgen.utils.errors import InputError

if TYPE_CHECKING:
    from tfsgen.data.reader import ClassFiles, ImageFile
    from tfsgen.utils.outputs import OutputFile

_DEFAULT_BACKBONE = "dinov2-small"  # The most accurate one.
_MODEL_FILE_NAMES = {
    *("run.json", "split.json", "manifest.json", "site.json"),
    *("weights.npz", "checkpoint.npz", "graphs.npz", "seen.npz"),
}


def define_model(values: flags.FlagValues) -> None:
    """Defines --model."""
    flags.DEFINE_string("model", None, "A bundled model's name, a run, or an export.", values)


def define_own_classes(values: flags.FlagValues, support_help: str) -> None:
    """Defines --model, --backbone and --support, whose help text ends with `support_help`."""
    define_model(values)
    flags.DEFINE_string(
        "backbone",
        None,
        "For photos: dinov2-small (the default), mobilenet, resnet18 or a directory.",
        values,
    )
    flags.DEFINE_multi_string(
        "support",
        [],
        f"A directory of classes, an archive or a table; repeatable. {support_help}",
        values,
    )


def define_generator(values: flags.FlagValues) -> None:
    """Defines --generator and --generated."""
    flags.DEFINE_string("generator", None, "A generator that enlarges the support set.", values)
    flags.DEFINE_integer("generated", None, "Its images a class [16].", 1, flag_values=values)


def define_data_dir(values: flags.FlagValues) -> None:
    """Defines --data_dir."""
    flags.DEFINE_string(
        "data_dir", None, "Where benchmarks' archives are (or TFSGEN_DATA_DIR).", values
    )


def require_flags(values: flags.FlagValues, *names: str) -> None:
    """Raises an `InputError` for the first of the flags `names` that has no value."""
    for name in names:
        if not values[name].value:
            raise InputError(f"--{name} is needed: {get_help_text(values[name])}")


def get_help_text(flag: flags.Flag[Any]) -> str:
    """Returns a flag's help text, without what absl appends for a repeatable flag."""
    return str(flag.help).partition(";\n")[0]


def get_given_flags(values: flags.FlagValues, *names: str) -> dict[str, Any]:
    """Returns those of the flags `names` that are on the command line, as keyword arguments."""
    return {name: values[name].value for name in names if values[name].present}


def parse_paths(arguments: Sequence[str]) -> list[Path]:
    """Parses a repeatable flag. A comma separates paths, unless it is part of an existing one."""
    paths = []
    for argument in arguments:
        parts = [argument] if Path(argument).expanduser().exists() else argument.split(",")
        paths += [Path(part).expanduser() for part in parts if part]
    return paths


def get_output_file(
    values: flags.FlagValues, name: str, formats: Mapping[str, OutputFile]
) -> Path | None:
    """Returns the path in the flag `name`, if it is set and safe to write.

    `formats` has the purpose of the file for each allowed suffix.
    """
    if not values[name].value:
        return None
    path = Path(str(values[name].value)).expanduser()
    if path.suffix.lower() not in formats:
        raise InputError(f"--{name} must end in {' or '.join(formats)}, got {path}.")
    formats[path.suffix.lower()].check(path)
    if path.name in _MODEL_FILE_NAMES:
        raise InputError(f"--{name}={path} has the name of a model's own file. Choose another.")
    return path


def get_model_name(values: flags.FlagValues) -> str:
    """Returns --model or --backbone. With --support alone, it is the default backbone."""
    if values.model and values.backbone:
        raise InputError("Pass only one of --model and --backbone.")
    if not (values.backbone or values.support):
        require_flags(values, "model")
    return str(values.model or values.backbone or _DEFAULT_BACKBONE)


def load_model(name: str, kind: str | None) -> Any:
    """Loads a model, which must be a `kind`: "classifier", "generator", or None for either."""
    from tfsgen.inference.classifier import Task

    model = tfsgen.load(name)
    if isinstance(model, Task):
        raise InputError(f"{name} has its classes inside. It only classifies, with no --support.")
    if kind not in (None, model.config.kind):
        verb = "classify" if model.config.kind == "classifier" else "generate"
        raise InputError(f"{name} is a {model.config.kind}, not a {kind}. Use it with {verb}.")
    return model


def open_task(
    model: Any,
    support: list[Path],
    generation: Mapping[str, Any],
    queries: Sequence[ImageFile] = (),
) -> Any:
    """Returns the task for --support.

    Args:
        model: A classifier.
        support: Datasets to adapt to, or one saved task.
        generation: The arguments `generator` and `generated` of `adapt`.
        queries: The images that the task is for.
    """
    from tfsgen.data.reader import flatten_classes, read_support

    if any(path.suffix.lower() == ".npz" for path in support):
        if generation or len(support) > 1:
            raise InputError(
                "A saved task holds no images. Pass it as the only --support, without --generator."
            )
        return model.load_task(support[0])
    classes = read_support(support)
    _check_queries_are_no_class(classes, queries)
    return model.adapt(*flatten_classes(classes), **generation)


def _check_queries_are_no_class(classes: ClassFiles, queries: Sequence[ImageFile]) -> None:
    query_paths = {Path(file).resolve() for file in queries}
    query_classes = [
        label
        for label, files in classes.items()
        if all(Path(file).resolve() in query_paths for file in files)
    ]
    if 0 < len(query_classes) < len(classes):
        raise InputError(
            f"The queries are inside --support, where {query_classes[0]} would be a class of its "
            "own. Move them out of it."
        )


def format_command(verb: str, **arguments: object) -> str:
    """Formats a command line that is safe to paste. A list becomes a repeated flag."""
    launcher = os.environ.get("TFSGEN_LAUNCHER")
    words = [shlex.quote(f"{launcher}/{verb}") if launcher else f"tfsgen {verb}"]
    for name, value in arguments.items():
        items = value if isinstance(value, list) else [value]
        words += [f"--{name}={shlex.quote(str(item))}" for item in items]
    return " ".join(words)


def format_usage_command(model: Path | str, kind: str) -> str:
    """Formats the command line that classifies or generates with a model of that `kind`."""
    if kind == "classifier":
        return format_command("classify", model=model, support="labelled/", query="unlabelled/")
    return format_command("generate", model=model, images="examples/", out="more/")


def print_summary(written: Iterable[object], next_command: str) -> None:
    """Prints what a command wrote, and a likely next command, to standard error."""
    for item in written:
        print(f"Wrote {item}", file=sys.stderr)
    print(f"Next: {next_command}", file=sys.stderr)
