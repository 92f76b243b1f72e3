"""Derives the config of a new run from a preset or a trained model, and from the dataset."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tfsgen.data.catalog import BENCHMARKS, load_dataset
from tfsgen.data.dataset import Dataset
from tfsgen.models import check_field_names, make_config
from tfsgen.models.config import IMAGE_FIELDS, Config, DatasetInfo
from tfsgen.preprocessing.domain_detection import is_drawing_set
from tfsgen.serialization.migrations import RETIRED_FIELDS
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import PathLike

# A fine-tuned model takes these from its new dataset.
_DATASET_FIELDS = ("dataset", "seen_classes", "white_levels")


def create_config(
    method: str,
    preset: str,
    dataset_name: PathLike,
    data_dir: PathLike | None,
    overrides: Mapping[str, Any],
) -> tuple[Config, Dataset]:
    """Loads a dataset, and creates a preset's config for it.

    Args:
        method: The method's name.
        preset: The preset's name.
        dataset_name: What `load_dataset` opens.
        data_dir: The directory of the benchmarks' files.
        overrides: The config fields that the user or the backbone set.

    Returns:
        The config, and the dataset in the format that the model takes.
    """
    for name in overrides.keys() & RETIRED_FIELDS:
        raise InputError(
            f"No preset has the field {name} any more. The default preset and the paper preset "
            "are each one design: leave it out. Runs that have it still open and resume."
        )
    # This also rejects an invalid field before the dataset is decoded.
    options = make_config(method, preset, DatasetInfo(), **overrides).spec.dataset_options
    fixed_fields = set(overrides)
    if has_backbone := bool(overrides.get("backbone")):
        fixed_fields.add("fit")  # A backbone sees the whole image, even on a cropped benchmark.
    inferred = {IMAGE_FIELDS[name] for name in IMAGE_FIELDS.keys() - fixed_fields}
    fixed_options = {name: value for name, value in options.items() if name not in inferred}
    dataset = load_dataset(dataset_name, data_dir, **fixed_options)
    info = _describe_dataset(dataset)
    if has_backbone:
        info = info._replace(image=replace(info.image, fit=options["fit"]))
    return _reduce_validation(make_config(method, preset, info, **overrides), overrides), dataset


def create_fine_tuning_config(
    source: Config, dataset_name: PathLike, data_dir: PathLike | None, overrides: Mapping[str, Any]
) -> tuple[Config, Dataset]:
    """Loads a dataset, and creates the config that fine-tunes a trained model on it.

    Args:
        source: The config of the trained model.
        dataset_name: What `load_dataset` opens.
        data_dir: The directory of the benchmarks' files.
        overrides: The config fields that the user set.

    Returns:
        The config, and the dataset in the format that the model takes.
    """
    check_field_names(source.method, source.preset, type(source), overrides)
    preprocessing: dict[str, Any] = {"literal_levels": False, "white_levels": ()}
    crops_images = source.kind == "classifier" and source.preprocessing.fit == "crop"
    if crops_images and dataset_name not in BENCHMARKS:
        preprocessing["fit"] = "stretch"  # In a user's photos, the subject may be off-centre.
    config = source.replace(**preprocessing | dict(overrides))
    dataset = load_dataset(dataset_name, data_dir, **config.spec.dataset_options)
    info = _describe_dataset(dataset)
    dataset_values = {name: info.to_config_values()[name] for name in _DATASET_FIELDS}
    values = config.spec.get_fine_tuning_values(info) | dataset_values | dict(overrides)
    return _reduce_validation(config.replace(**values), overrides), dataset


def _reduce_validation(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Reduces the validation of a short run, except for the fields in `overrides`."""
    limited_values = {
        name: min(limit, getattr(config, name))
        for name, limit in config.spec.validation_limits.items()
        if name not in overrides
    }
    return config.replace(**limited_values)


def _describe_dataset(dataset: Dataset) -> DatasetInfo:
    train = dataset.split("train")
    return DatasetInfo(
        dataset.name,
        dataset.image,
        classes=len(train.names),
        images=int(train.sizes.sum()),
        is_benchmark=dataset.is_benchmark,
        shows_drawings=dataset.image.fit == "ink"
        or is_drawing_set(np.concatenate(train.sample_examples(3, 0, 20))),
    )
