"""Checks that a command repeats the one that began a run, and restores that run's config."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfsgen.data.catalog import load_dataset
from tfsgen.data.dataset import Dataset
from tfsgen.models import check_field_names
from tfsgen.models.config import Config
from tfsgen.serialization import backbones, migrations
from tfsgen.serialization.model_directory import ModelInfo
from tfsgen.serialization.run_directory import RunDirectory
from tfsgen.training.initialization import InitialState
from tfsgen.utils.arrays import Arrays, load_arrays
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import PathLike

# A backbone's weights may have been rounded to float16, depending on how they were read.
_FLOAT16_RTOL, _FLOAT16_ATOL = 2e-3, 1e-4


def restore_config(
    run: RunDirectory,
    stored: ModelInfo,
    initial: InitialState,
    dataset_name: PathLike,
    data_dir: PathLike | None,
    overrides: Mapping[str, Any],
) -> tuple[Config, Dataset]:
    """Restores the config and the split of a run, even if a later release has changed its preset.

    Args:
        run: The run to resume.
        stored: Its run.json.
        initial: What the current command would start a new run from.
        dataset_name: The current command's dataset. It may have moved, but not changed.
        data_dir: The directory of the benchmarks' files.
        overrides: The config fields that the current command sets.

    Returns:
        The run's config, and the dataset with the run's split.

    Raises:
        InputError: If the command or the images differ from those that began the run.
    """
    config = stored.config
    differences = _list_differences(run, stored, initial, overrides)
    if not differences:
        load = partial(load_dataset, dataset_name, data_dir, **config.spec.dataset_options)
        dataset = migrations.reload_run_dataset(
            load, stored.initial_format_version, stored.data_digest, run.read_split()
        )
        if dataset is not None:
            return config.replace(dataset=dataset.name), dataset
        differences = [f"the images differ from those that {config.training.dataset} had"]
    raise InputError(
        f"{run.path} holds a different run: {'; '.join(differences)}. Repeat the first command to "
        f"resume it, or choose a new --run_dir (--init={run.path} starts from its weights)."
    )


def _list_differences(
    run: RunDirectory, stored: ModelInfo, initial: InitialState, overrides: Mapping[str, Any]
) -> list[str]:
    config = stored.config
    if initial.method != config.method:
        return [f"method was {config.method}, now {initial.method}"]
    requested: dict[str, Any] = {"preset": initial.preset, "init": initial.init_name}
    if initial.preset == config.preset:
        requested |= _parse_overrides(stored, overrides)
        if not initial.init_info:
            requested["backbone"] = initial.backbone_fields.get("backbone", "")
        digest = initial.backbone_fields.get("backbone_digest")
        if digest and not _contains_backbone(run.checkpoint_file, initial.weights):
            requested["backbone_digest"] = digest
    original = config.to_dict() | {"init": stored.init}
    return [
        f"{name} was {value}, now {requested[name]}"
        for name, value in original.items()
        if requested.get(name, value) != value
    ]


def _parse_overrides(stored: ModelInfo, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the requested value of each field that the first or the current command sets."""
    config, first_names = stored.config, stored.overridden_fields
    # The first command may have set a field that its design has since lost. A run that does not
    # record its overrides may have set any.
    values = {
        name: value
        for name, value in overrides.items()
        if name in config.get_field_names() or (first_names and name not in first_names)
    }
    check_field_names(config.method, config.preset, type(config), values)
    parsed = config.replace(**values)
    omitted = dict.fromkeys(set(first_names) - overrides.keys(), "not set")
    return {name: getattr(parsed, name) for name in values} | omitted


def _contains_backbone(checkpoint_file: Path, weights: Arrays) -> bool:
    checkpoint = load_arrays(checkpoint_file)
    return all(
        name in checkpoint
        and array.shape == checkpoint[name].shape
        and np.allclose(array, checkpoint[name], _FLOAT16_RTOL, _FLOAT16_ATOL)
        for name, array in weights.items()
        if name.startswith(backbones.WEIGHT_PREFIX)
    )
