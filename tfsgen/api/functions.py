"""The public functions."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfsgen.api.models import load
from tfsgen.data.catalog import load_dataset, resolve_dataset
from tfsgen.models.config import Config
from tfsgen.training.configuration import create_config
from tfsgen.training.request import TrainingRequest, plan_training
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import PathLike

if TYPE_CHECKING:
    import keras
    import tensorflow as tf


def train(
    method: str | None = None,
    dataset: Any = "glyphs",
    run_dir: PathLike | None = None,
    *,
    preset: str | None = None,
    data_dir: PathLike | None = None,
    init: Any = None,
    backbone: Any = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    dry_run: bool = False,
    **fields: Any,
) -> Any:
    """Trains a model, or resumes its training.

    Args:
        method: `dam`, `protonet`, `matchinggan`, or a name given to `register_method`. With `init`
            it is that model's.
        dataset: A benchmark's name, `tfds:NAME`, or the path of class directories, an archive, a
            table or a .npy file. Or `(images, labels)`, or a `tf.data.Dataset` of such pairs.
        run_dir: The run directory. By default `runs/METHOD-DATASET-PRESET`.
        preset: `default`, `quick` or `paper`.
        data_dir: The directory of the benchmarks' files.
        init: A run, a ready model, or a Keras model from tfsgen, whose weights and config the run
            starts from.
        backbone: A pretrained backbone's name or directory, on which only the head trains. Or
            your own Keras model, which trains too unless its `trainable` is False.
        callbacks: Keras callbacks. An epoch is the steps between two validations, so each phase
            has `validations` epochs. A classifier's logs include `val_loss` and `val_accuracy`.
            `stop_training` finishes the run, and weights that a callback restores are kept.
        dry_run: Only describe the run, and write nothing.
        **fields: Config fields, which take precedence over the preset.

    Returns:
        The trained model, as `load` returns it. With `dry_run`, a dict of the `config`, the
        `phases`, the `split` and the `device`.
    """
    request = TrainingRequest(method, dataset, run_dir, preset, data_dir, init, backbone, fields)
    plan = plan_training(request)

    from tfsgen.training.job import describe_plan, run_training

    if dry_run:
        return describe_plan(plan)
    run_training(plan, callbacks=callbacks)
    return load(plan.run.path)


def configure(
    method: str,
    dataset: Any = "glyphs",
    *,
    preset: str = "default",
    data_dir: PathLike | None = None,
    **fields: Any,
) -> Config:
    """Creates the config that `train` would use, for building a Keras model yourself.

    Args:
        method: As for `train`.
        dataset: As for `train`. It determines the image size and the number of training classes.
        preset: As for `train`.
        data_dir: As for `train`.
        **fields: As for `train`.

    Returns:
        A frozen config, for `DAM`, `ProtoNet` or `MatchingGAN`, and for `episodes`. Its fields are
        grouped as `preprocessing`, `training` and `model`, and are also its own attributes.
    """
    if "backbone" in fields:
        raise InputError(
            "configure takes no backbone, since a config has no weights. Give it to the model, as "
            "in DAM(config, backbone=...), or to train or load."
        )
    config, _ = create_config(method, preset, resolve_dataset(dataset), data_dir, fields)
    return config


def episodes(
    config: Config,
    split: str = "train",
    *,
    dataset: Any = None,
    phase: str | None = None,
    data_dir: PathLike | None = None,
) -> tf.data.Dataset:
    """Creates one phase's batches, for `Model.fit` and `Model.evaluate`.

    Args:
        config: From `configure`.
        split: `train`, `validation` or `test`. Only `train` is augmented. The tasks of the
            others have fewer classes if the split is too small.
        dataset: As for `train`. By default the one that `config` was created for.
        phase: `pretrain`, or by default the last phase.
        data_dir: As for `train`.

    Returns:
        A `tf.data.Dataset` with one batch for each step of the phase: an `Episode`, or for
        `pretrain` images and labels. Images are float32 in [-1, 1].
    """
    import tensorflow as tf

    from tfsgen.data.episodes import EpisodePipeline
    from tfsgen.models.model import UNKNOWN_CLASS

    if not isinstance(config, Config):
        raise InputError(
            f"config must be the result of tfsgen.configure, got {type(config).__name__}."
        )
    selected_phase = config.spec.get_phase(phase) if phase else config.spec.phases[-1]
    dataset_name = config.training.dataset if dataset is None else resolve_dataset(dataset)
    options = config.spec.dataset_options | {"keep_benchmark_size": False}
    classes = load_dataset(dataset_name, data_dir, **options).split(split)
    if split != "train":
        selected_phase = config.spec.get_evaluation_phase(selected_phase, classes)
    batches = EpisodePipeline(classes, selected_phase).dataset()
    if split == "train" or selected_phase.task is None:
        return batches
    # `classes` indexes the training classes, and these are others.
    return batches.map(lambda x: x._replace(classes=tf.fill(x.classes.shape, UNKNOWN_CLASS)))


def evaluate_samples(
    samples: PathLike,
    dataset: Any,
    *,
    split: str = "test",
    data_dir: PathLike | None = None,
    report: PathLike | None = None,
    **selection: Any,
) -> dict[str, Any]:
    """Scores another generator's images, as `GeneratorModel.evaluate` would.

    Args:
        samples: A directory with one subdirectory of generated images for each class.
        dataset: The data whose classes they show, as for `train`.
        split: `test` or `validation`.
        data_dir: As for `train`.
        report: An HTML file to write.
        **selection: As for `GeneratorModel.evaluate`.

    Returns:
        The results, as a dict that prints as tables.
    """
    from tfsgen.evaluation.generation.evaluate import evaluate_sample_directory
    from tfsgen.evaluation.presentation import check_report
    from tfsgen.evaluation.target import open_samples_target

    check_report(report)
    subject = open_samples_target(
        Path(samples).resolve().name, resolve_dataset(dataset), split, data_dir
    )
    return evaluate_sample_directory(Path(samples), subject, report, **selection)
