"""Chooses the classes that a model is evaluated on.

A class that the model trained on is never used, and one that it validated on is never tested.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tfsgen.data.catalog import BENCHMARKS, load_dataset, resolve_data_dir
from tfsgen.data.dataset import Dataset, Split
from tfsgen.data.seen import KnownClasses
from tfsgen.inference.loading import StoredModel
from tfsgen.serialization.migrations import upgrade_split
from tfsgen.utils.errors import InputError, make_unknown_name_error, require_at_least
from tfsgen.utils.files import PathLike

_HELD_OUT_SPLITS = ("test", "validation")


@dataclass(frozen=True)
class EvaluationTarget:
    """What is evaluated, and on which classes.

    Attributes:
        name: The model's name, or that of a directory of samples.
        method: The model's method.
        dataset: The whole dataset.
        split_name: "test" or "validation".
        split: The classes of that split that are new to the model.
        notes: Sentences for the report, such as which classes were excluded.
    """

    name: str
    method: str
    dataset: Dataset
    split_name: str
    split: Split
    notes: tuple[str, ...] = ()

    def describe(self, seed: int) -> dict[str, Any]:
        """Returns the entries that every evaluation's results start with."""
        return {
            "model": self.name,
            "method": self.method,
            "dataset": Path(self.dataset.name).name,
            "split": self.split_name,
            "image": asdict(self.dataset.image),
            "seed": seed,
            "notes": list(self.notes),
        }


def open_model_target(
    model: StoredModel,
    dataset: PathLike | None,
    split: str,
    data_dir: PathLike | None,
    also_seen: KnownClasses | None = None,
    images_per_class: int | None = None,
) -> EvaluationTarget:
    """Loads a dataset, and excludes the classes that the model has seen.

    Args:
        model: The model to evaluate.
        dataset: A benchmark or a path, or None for the model's own.
        split: "test" or "validation".
        data_dir: Where the benchmarks' files are. By default, where a run found them.
        also_seen: The training classes of a second model that takes part.
        images_per_class: The maximum number of images of a class, or None for all.

    Returns:
        The evaluation target.

    Raises:
        InputError: The dataset is unknown, or none of its classes is new to the model.
    """
    _require_held_out(split)
    data = _load_model_dataset(model, dataset, data_dir)
    classes, notes = data.split(split), list(data.notes)
    is_foreign = not data.is_benchmark and data.name != model.config.training.dataset
    if model.config.kind == "generator" and is_foreign and split == "test":
        classes, notes = data.all_classes, ["The controls were tuned on some of these classes."]
    excluded = {"trained": model.seen.trained | also_seen if also_seen else model.seen.trained}
    if split == "test":
        excluded["validated"] = model.seen.validated
    unseen = classes
    for verb, seen in excluded.items():
        if names := seen.find_known(data, unseen):
            unseen = unseen.select(set(unseen.names) - names)
            notes.append(
                f"Left out {len(names)} classes of {classes.title}: a model {verb} on them."
            )
    if not unseen.names:
        raise InputError(f"No class in {classes.title} is new to the model. Use other data.")
    if images_per_class is not None:
        require_at_least("images_per_class", images_per_class, 2)
        unseen = unseen.sample(images_per_class)
        notes.append(f"Episodes draw on at most {images_per_class} images of each class.")
    return EvaluationTarget(model.name, model.config.method, data, split, unseen, tuple(notes))


def open_samples_target(
    name: str, dataset: PathLike, split: str, data_dir: PathLike | None
) -> EvaluationTarget:
    """Loads the classes on which a directory of another generator's samples is evaluated.

    Args:
        name: What the report calls the samples.
        dataset: A benchmark or a path.
        split: "test" or "validation".
        data_dir: Where the benchmarks' files are.

    Returns:
        The evaluation target, with every class of the split.
    """
    _require_held_out(split)
    data = load_dataset(dataset, data_dir, for_generation=True)
    return EvaluationTarget(name, "folder of images", data, split, data.split(split), data.notes)


def _load_model_dataset(
    model: StoredModel, dataset: PathLike | None, data_dir: PathLike | None
) -> Dataset:
    own_dataset = model.config.training.dataset
    if dataset is None and not own_dataset:
        raise InputError(f"{model.name} has no dataset of its own. Give --dataset.")
    if dataset is None and not model.weights and own_dataset not in BENCHMARKS:
        raise InputError(f"An export does not record where {own_dataset} is. Give --dataset.")
    if model.run and resolve_data_dir(data_dir) is None:
        recorded = model.run.read_info().data_dir
        data_dir = recorded if recorded and Path(recorded).is_dir() else None
    data = load_dataset(dataset or own_dataset, data_dir, **model.config.spec.dataset_options)
    if model.run and data.name == own_dataset:
        # Classes added to a directory since training would shift the automatic split.
        return data.apply_split(upgrade_split(model.run.read_split(), data.all_classes.names))
    return data


def _require_held_out(split: str) -> None:
    if split not in _HELD_OUT_SPLITS:
        raise make_unknown_name_error("split", split, _HELD_OUT_SPLITS)
