"""The file of a saved task. It holds the features of the examples, not their images."""

import io
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.serialization import migrations
from tfsgen.utils.arrays import load_arrays
from tfsgen.utils.errors import InputError
from tfsgen.utils.outputs import OutputFile

TASK_VERSION = 4
_VERSION_KEY = "task_format_version"
_PREFIXES = {"state": "state/", "open_set": "familiarity/", "examples": "examples/"}
TASK_FILE = OutputFile("a saved task", lambda path: bool(load_arrays(path, [_VERSION_KEY])))


class SavedTask(NamedTuple):
    """The content of a saved task.

    Attributes:
        classes: The labels, sorted.
        image: How its examples were preprocessed, and so how its queries must be.
        weights_id: That of the model. None in formats that record none.
        fingerprint: The model's features and probabilities on a synthetic task, flattened.
        state: The outputs of the model's `adapt_features` signature.
        open_set: The fields of its `OpenSetDetector`, if it has one.
        examples: As from `Examples.to_arrays`, so that examples can be added.
    """

    classes: tuple[Any, ...]
    image: ImageSpec
    weights_id: str | None
    fingerprint: np.ndarray
    state: Mapping[str, np.ndarray]
    open_set: Mapping[str, np.ndarray]
    examples: Mapping[str, np.ndarray]


def write_task(path: Path, task: SavedTask) -> None:
    """Writes a task atomically.

    Args:
        path: An .npz file. Only a saved task is replaced.
        task: Its content.
    """
    header = {"image": asdict(task.image), "weights_id": task.weights_id}
    arrays: dict[str, Any] = {_VERSION_KEY: TASK_VERSION, "header": json.dumps(header)}
    arrays |= {"classes": task.classes, "fingerprint": task.fingerprint}
    for field, prefix in _PREFIXES.items():
        arrays |= {prefix + name: array for name, array in getattr(task, field).items()}
    stream = io.BytesIO()
    np.savez(stream, allow_pickle=False, **arrays)
    TASK_FILE.write(path, stream.getvalue())


def read_task(path: Path, model_image: ImageSpec) -> SavedTask:
    """Reads a task of any released format.

    Args:
        path: An .npz file.
        model_image: The model's preprocessing, for formats that record none.

    Returns:
        Its content, in the current format.
    """
    if not path.is_file():
        raise InputError(f"The saved task {path} does not exist. Check the path.")
    arrays = load_arrays(path)
    if arrays.get(_VERSION_KEY) not in range(1, TASK_VERSION + 1):
        raise InputError(f"{path} is not a task that this release of tfsgen can read.")
    arrays = migrations.upgrade_task(arrays, model_image)
    header = json.loads(arrays["header"].item())
    groups = {
        field: {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
        for field, prefix in _PREFIXES.items()
    }
    classes, image = tuple(arrays["classes"].tolist()), ImageSpec(**header["image"])
    return SavedTask(classes, image, header["weights_id"], arrays["fingerprint"], **groups)
