"""All that tfsgen knows of older formats. Each function converts its argument to the current one.

format    1                 2                 3                 4
run       0.1.0 to 0.3.0    0.4.0 and 0.5.0   0.6.0
manifest  0.1.0 to 0.3.0    0.4.0 and 0.5.0   0.6.0
task      0.1.0             0.2.0 and 0.3.0   0.4.0 and 0.5.0   0.6.0
"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from tfsgen.data.catalog import get_origin
from tfsgen.data.seen import iter_name_ids
from tfsgen.preprocessing.spec import Fit, ImageSpec
from tfsgen.serialization.migrations.configs import RETIRED_FIELDS, read_config
from tfsgen.serialization.migrations.ready_tasks import convert_prototype_task
from tfsgen.serialization.migrations.run_datasets import (
    reload_run_dataset,
    strip_split_prefix,
    upgrade_split,
)
from tfsgen.utils.arrays import Arrays
from tfsgen.utils.files import read_json

__all__ = [
    "RETIRED_FIELDS",
    "convert_prototype_task",
    "is_untagged_page",
    "read_config",
    "reload_run_dataset",
    "upgrade_run",
    "upgrade_split",
    "upgrade_task",
]

_EARLIER_FITS: dict[Fit, Fit] = {"ink": "pad", "stretch": "crop"}


def upgrade_run(stored: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Upgrades the content of run.json. Format 1 names its classes only in split.json."""
    if stored["format_version"] > 1:
        return stored
    split_file, origin = directory / "split.json", get_origin(stored["config"]["dataset"])
    split = read_json(split_file) if split_file.exists() else {}
    trained, validated = (
        list(iter_name_ids(origin, map(strip_split_prefix, split.get(name, ()))))
        for name in ("train", "validation")
    )
    return {"asked": []} | stored | {"seen": stored["seen"] + trained, "validated": validated}


def upgrade_task(arrays: Arrays, model_image: ImageSpec) -> Arrays:
    """Upgrades the arrays of a saved task, which was made with a model that takes `model_image`."""
    version = arrays["task_format_version"]
    if version > 3:
        return arrays
    if version == 3:
        header = json.loads(arrays["header"].item())
    else:  # These record no preprocessing. The ready models then padded, or cropped.
        fit = _EARLIER_FITS.get(model_image.fit, model_image.fit)
        image = replace(model_image, fit=fit, literal_levels=True)
        header = {"image": asdict(image), "weights_id": None}
        prefixes = dict.fromkeys(("task_format_version", "classes", "fingerprint"), "")
        prefixes |= dict.fromkeys(("centres", "threshold"), "familiarity/")
        arrays = {prefixes.get(name, "state/") + name: array for name, array in arrays.items()}
    header["image"]["background"] = "white"
    return arrays | {"header": np.array(json.dumps(header))}


def is_untagged_page(start: str, purpose: str) -> bool:
    """Recognizes a report or a contact sheet of up to 0.3.0, which did not state its purpose.

    Args:
        start: The beginning of an HTML file.
        purpose: An `OutputFile.purpose`.

    Returns:
        Whether tfsgen wrote the file for that purpose.
    """
    is_ours = ".scroll { overflow: auto; max-height: 32rem; }" in start
    return is_ours and (" classified images</title>" in start) == (purpose == "a contact sheet")
