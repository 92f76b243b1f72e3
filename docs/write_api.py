"""Writes api.md from the docstrings of the public names."""

import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tfsgen
from tfsgen.api.models import ClassifierModel, GeneratorModel
from tfsgen.inference.classifier import Task

PAGE = Path(__file__).with_name("api.md")
CLASSES = (ClassifierModel, Task, GeneratorModel)
# Steps that the package's own modules call on a model or a task.
INTERNAL_METHODS = {
    *("adapt_features", "adapt_groups", "embed_examples", "embed_pixels", "export_task"),
    *("iter_image_batches", "make_task", "predict_features", "prepare", "preprocess_classes"),
    *("generate_batches_from_pixels", "generate_beside_inputs", "generate_from_pixels"),
}
_INTRODUCTION = """# Python reference

Keyword arguments have the names of the flags and config fields. Wherever images are taken, they
may be paths, a directory, PIL images or arrays, [of any size](data.md#formats).
"""


def list_members(cls: type) -> dict[str, Any]:
    """Returns the public methods and properties."""
    members = inspect.getmembers(cls, lambda x: isinstance(x, property) or inspect.isfunction(x))
    return {name: x for name, x in members if name[0] != "_" and name not in INTERNAL_METHODS}


def list_parameters(function: Any) -> list[inspect.Parameter]:
    signature = inspect.signature(function, annotation_format=Format.STRING)
    return [
        x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"
    ]


def format_entry(title: str, value: Any) -> Iterator[str]:
    summary, *sections = re.split(r"\n\n(\w+):\n", inspect.getdoc(value) or "")
    if inspect.isfunction(value):
        yield f"```python\n{title}{inspect.Signature(list_parameters(value))}\n```"
    yield summary
    for heading, text in zip(sections[::2], sections[1::2], strict=True):
        if heading == "Returns":
            yield f"**Returns.** {' '.join(text.split())}"
            continue
        rows = re.findall(r"^    ([*\w]+): (.*(?:\n     .*)*)", text, re.MULTILINE)
        table = (f"| `{name}` | {' '.join(meaning.split())} |" for name, meaning in rows)
        yield "\n".join([f"| {heading} | |", "| --- | --- |", *table])


def format_page() -> str:
    parts = [_INTRODUCTION.strip(), "## tfsgen"]
    for name in sorted(tfsgen.__all__, key=lambda name: (name[0].isupper(), name)):
        parts += [f"### tfsgen.{name}", *format_entry(f"tfsgen.{name}", getattr(tfsgen, name))]
    for cls in CLASSES:
        parts += [f"## {cls.__name__}", *format_entry("", cls)]
        for name, member in list_members(cls).items():
            parts += [f"### {cls.__name__}.{name}", *format_entry(name, member)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(format_page())
