"""Turns the arguments of `train` into a plan: a config, a dataset and a run directory."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfsgen.data.catalog import BENCHMARKS, resolve_data_dir, resolve_dataset
from tfsgen.data.dataset import Dataset
from tfsgen.data.seen import KnownClasses, TrainingClassRecord
from tfsgen.data.tfds import TFDS_PREFIX
from tfsgen.serialization.model_directory import ModelInfo
from tfsgen.serialization.run_directory import RunDirectory
from tfsgen.training.configuration import create_config, create_fine_tuning_config
from tfsgen.training.initialization import InitialState, resolve_initial_state
from tfsgen.training.resumption import restore_config
from tfsgen.utils.arrays import Arrays
from tfsgen.utils.files import PathLike


@dataclass(frozen=True)
class TrainingRequest:
    """The arguments of `tfsgen.train`, which documents them. `fields` has the config fields."""

    method: str | None
    dataset: Any
    run_dir: PathLike | None = None
    preset: str | None = None
    data_dir: PathLike | None = None
    init: Any = None
    backbone: Any = None
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainingPlan:
    """A checked run that has not written anything yet.

    Attributes:
        info: The content of its run.json, including the config.
        dataset: The images, with the run's split.
        run: Its directory.
        initial_weights: By stored name: a backbone's, or all of the `init` model's.
    """

    info: ModelInfo
    dataset: Dataset
    run: RunDirectory
    initial_weights: Arrays

    @property
    def class_names(self) -> dict[str, list[str]]:
        """The class names of each split."""
        return {name: list(split.names) for name, split in self.dataset.splits.items()}


def plan_training(request: TrainingRequest) -> TrainingPlan:
    """Checks a request and loads its dataset, without writing to the run directory.

    Args:
        request: The user's arguments.

    Returns:
        The plan of a new run, or of the remainder of the run that the directory holds.
    """
    if os.environ.get("TF_CONFIG"):  # Opening `init` or `backbone` may run TensorFlow ops.
        from tfsgen.training.hardware import join_cluster

        join_cluster()
    overrides = request.fields
    initial = resolve_initial_state(
        request.method, request.preset, request.init, request.backbone, overrides
    )
    dataset_name = resolve_dataset(request.dataset)
    run_path = request.run_dir or _get_default_run_path(dataset_name, initial)
    run = RunDirectory(Path(run_path).expanduser())
    source = dataset_name, request.data_dir
    if resumed := run.read_resumable_info():
        config, dataset = restore_config(run, resumed, initial, *source, overrides)
    elif initial.init_info:
        config, dataset = create_fine_tuning_config(initial.init_info.config, *source, overrides)
    else:
        fields = {**overrides, **initial.backbone_fields}
        config, dataset = create_config(initial.method, initial.preset, *source, fields)
    train, validation = dataset.split("train"), dataset.split("validation")
    config.spec.check_dataset(train, validation)

    seen = TrainingClassRecord(
        KnownClasses.from_split(dataset, train), KnownClasses.from_split(dataset, validation)
    )
    for earlier in filter(None, (initial.init_info, resumed)):
        seen = seen.merge(earlier.seen)
    data_directory = resolve_data_dir(request.data_dir)
    info = ModelInfo(
        config,
        seen,
        data_digest=dataset.digest,
        data_dir=str(data_directory) if data_directory else None,
        init=initial.init_name,
        overridden_fields=tuple(sorted(overrides)),
    )
    if resumed:
        info = replace(info, initial_format_version=resumed.initial_format_version)
    return TrainingPlan(info, dataset, run, {} if resumed else initial.weights)


def _get_default_run_path(dataset: str, initial: InitialState) -> Path:
    if dataset.startswith(TFDS_PREFIX):  # As in tfds:emnist/balanced:3.0.0.
        dataset = re.sub("[:/]", "_", dataset.removeprefix(TFDS_PREFIX))
    elif dataset not in BENCHMARKS:
        dataset = Path(dataset).expanduser().resolve().name
    return Path("runs", f"{initial.method}-{dataset}-{initial.variant}")
