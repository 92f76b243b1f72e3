"""One loader for bundled models, backbones, runs, exports and Keras models."""

import os
import textwrap
import threading
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfsgen.data.seen import TrainingClassRecord
from tfsgen.inference.engines import (
    Engine,
    OnnxEngine,
    TensorFlowEngine,
    open_export,
)
from tfsgen.models.config import Config
from tfsgen.models.generator.config import GeneratorConfig
from tfsgen.models.spec import SignatureSizes
from tfsgen.serialization.backbones import (
    HUB_CHECKPOINTS,
    create_keras_classifier,
    is_backbone,
    prepare_pretrained_classifier,
)
from tfsgen.serialization.manifest import MANIFEST_FILE, read_manifest
from tfsgen.serialization.model_directory import BUNDLED_DIRECTORY, ModelDirectory
from tfsgen.serialization.run_directory import RunDirectory
from tfsgen.utils.arrays import Arrays, compute_weights_id
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import PathLike

_EXPORT_FILE_SUFFIXES = (".tflite", ".onnx", ".pb")
_KERAS_SUFFIX = ".keras"
_MAX_KERAS_MESSAGE_LENGTH = 300
_build_lock = threading.Lock()


@dataclass(eq=False)
class StoredModel:
    """An opened model: its config, its weights and the engine that runs its signatures.

    Attributes:
        path: Its directory as the user gave it. For a Keras model, its file or its name.
        config: Its config.
        engine: Runs its signatures.
        seen: The classes that it trained and validated on, where they were recorded.
        weights: The weights by stored name, as they were when it was opened. An export has none.
        cached_weights_id: The ID of those weights, once it has been read or computed.
        keras_model: Its Keras model, once that has been built.
        uses_keras_engine: Whether `engine` runs `keras_model`, whose weights the user may change.
        classes: The labels of an export that has a task inside.
        model_class: The class of its Keras model, if that is not the config's.
        has_directory: Whether `path` is a directory from which it can be opened again.
    """

    path: Path
    config: Config
    engine: Engine
    seen: TrainingClassRecord = field(default_factory=TrainingClassRecord)
    weights: Arrays = field(default_factory=dict, repr=False)
    cached_weights_id: str | None = None
    keras_model: Any = None
    uses_keras_engine: bool = False
    classes: tuple[Any, ...] = ()
    model_class: Any = None
    has_directory: bool = True

    def __post_init__(self) -> None:
        self.absolute_path = self.path.resolve()  # The working directory may change later.

    @property
    def name(self) -> str:
        """The name that reports and manifests show."""
        if not self.weights:  # An export's directory is named after its format.
            return f"{self.absolute_path.parent.name}-{self.absolute_path.name}"
        return self.absolute_path.name

    @property
    def run(self) -> RunDirectory | None:
        """The training run that it was opened from, if there is one."""
        run = RunDirectory(self.absolute_path)
        return run if self.has_directory and self.weights and run.split_file.exists() else None

    @property
    def weights_id(self) -> str | None:
        """The ID of the current weights. None for an export that does not record it."""
        if self.uses_keras_engine:
            return compute_weights_id(self.get_current_weights())
        if self.weights and not self.cached_weights_id:
            self.cached_weights_id = compute_weights_id(self.weights)
        return self.cached_weights_id

    def resize(self, size: int | None) -> StoredModel:
        """Returns the same generator with `size` pixels as its image size, or itself for None."""
        if size is None:
            return self
        if not isinstance(self.config, GeneratorConfig):
            raise InputError(f"Only a generator takes a size, got size={size} for a classifier.")
        return replace(
            self,
            path=self.absolute_path,
            config=self.config.spec.get_resized_config(size),
            weights=self.get_current_weights(),
            cached_weights_id=None,
            keras_model=None,
            uses_keras_engine=False,
        )

    def get_keras_model(self) -> Any:
        """Returns its float32 Keras model, which is built on first use."""
        with _build_lock:
            if self.keras_model is None:
                if not self.weights:
                    raise InputError(
                        f"{self.path} is an export and has no Keras model. Give its run."
                    )
                self.keras_model = build_model(
                    self.config, self.weights, self.path, self.model_class
                )
        return self.keras_model

    def use_keras_engine(self) -> Any:
        """Returns its Keras model, and runs inference on that from now on."""
        if not self.uses_keras_engine:
            self.engine, self.uses_keras_engine = create_keras_engine(self.get_keras_model()), True
        return self.keras_model

    def get_current_weights(self) -> Arrays:
        """Returns the weights by stored name, including changes made to the Keras model."""
        return _read_weights(self.keras_model) if self.uses_keras_engine else self.weights

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the path if that is enough, to keep the weights out of a worker's input."""
        if not self.has_directory:
            state = self.config, self.get_current_weights(), self.path, self.model_class
            return _restore_keras_model, state
        changed_weights = self.get_current_weights() if self.uses_keras_engine else {}
        return _restore_from_directory, (self.absolute_path, self.weights_id, changed_weights)


def build_model(config: Config, weights: Arrays, source: Path, model_class: Any = None) -> Any:
    """Builds a float32 Keras model.

    Args:
        config: The model's config.
        weights: Every weight, by stored name.
        source: Where the weights are from, for an error message.
        model_class: A subclass to build in place of the config's class.

    Returns:
        A `FewShotModel`.
    """
    from tfsgen.layers.construction import use_dtype_policy
    from tfsgen.layers.weights import assign_weights

    with use_dtype_policy("float32"):
        model = (model_class or config.model_class)(config)
    assign_weights(model.get_named_weights(), weights, source)
    return model


def create_keras_engine(model: Any) -> TensorFlowEngine:
    """Wraps a Keras model's signatures for inference.

    Args:
        model: A `FewShotModel` in float32.

    Returns:
        An engine that follows later changes to the model's weights.
    """
    return TensorFlowEngine(model.create_signatures(SignatureSizes()), model)


def list_bundled_names() -> list[str]:
    """Returns the sorted names of the models in the package."""
    return sorted(file.parent.name for file in BUNDLED_DIRECTORY.glob("*/run.json"))


def iter_earlier_models(stored: StoredModel) -> Iterator[StoredModel]:
    """Opens the models that earlier releases bundled under the name of `stored`.

    Args:
        stored: Any model.

    Yields:
        Those models. There are none unless `stored` is a bundled model with unchanged weights.
    """
    is_bundled = stored.has_directory and stored.absolute_path.parent == BUNDLED_DIRECTORY.resolve()
    if is_bundled and stored.weights_id == open_model(stored.absolute_path).weights_id:
        yield from map(open_model, sorted(BUNDLED_DIRECTORY.glob(f"earlier/*/{stored.name}")))


def find_model(model: Any) -> Any:
    """Resolves the argument of `tfsgen.load` to what `open_model` takes.

    A user's directory takes precedence over a ready model of the same name. A pretrained checkpoint
    is converted to a classifier in the cache on first use.

    Args:
        model: A ready model's name, a path, or a Keras model.

    Returns:
        The `Path` of a stored model's directory, of an export or of a .keras file, or `model`
        itself if it is a Keras model.
    """
    if isinstance(model, str | os.PathLike):
        return _find_path(model)
    import keras

    if not isinstance(model, keras.Model):
        raise InputError(
            f"model must be a name, a path or a Keras model, got {type(model).__name__}."
        )
    return model


def _find_path(model: PathLike) -> Path:
    path = Path(model).expanduser()
    if path.suffix == _KERAS_SUFFIX and path.is_file():
        return path
    if path.suffix in _EXPORT_FILE_SUFFIXES and path.is_file():
        path = path.parent
    if ModelDirectory(path).info_file.exists() or (path / MANIFEST_FILE).exists():
        return path
    if str(model) in list_bundled_names():
        return BUNDLED_DIRECTORY / model
    if is_backbone(model):
        return prepare_pretrained_classifier(model).path
    if descriptions := sorted([*path.glob(f"*/{MANIFEST_FILE}"), *path.glob("*/run.json")]):
        choices = ", ".join(str(file.parent) for file in descriptions)
        raise InputError(f"{path} is a directory of models. Choose one: {choices}.")
    problem = f"has no run.json or {MANIFEST_FILE}" if path.exists() else "does not exist"
    raise InputError(
        f"The model {path} {problem}. Give a run directory from train, a directory from export "
        f"such as dist/tflite, a .keras file, or one of "
        f"{', '.join([*list_bundled_names(), *HUB_CHECKPOINTS])}."
    )


def open_model(source: Any) -> StoredModel:
    """Opens a model. It imports TensorFlow only if the model has no graphs for another runtime.

    Args:
        source: The result of `find_model`.

    Returns:
        The opened model.
    """
    if not isinstance(source, Path):
        return _open_keras_model(source, Path(source.name))
    if source.is_file():
        return _open_keras_file(source)
    if ModelDirectory(source).info_file.exists():
        return _open_model_directory(ModelDirectory(source))
    return _open_export(source)


def _open_export(path: Path) -> StoredModel:
    manifest = read_manifest(path)
    return StoredModel(
        path,
        manifest.config,
        open_export(path, manifest),
        manifest.seen,
        cached_weights_id=manifest.weights_id,
        classes=manifest.classes,
    )


def _open_model_directory(directory: ModelDirectory) -> StoredModel:
    info, weights = directory.read_info(), directory.read_weights()
    if graphs := directory.read_graphs(weights):
        engine = OnnxEngine(graphs, weights, info.config.spec.threads_per_call)
        return StoredModel(directory.path, info.config, engine, info.seen, weights)
    model = build_model(info.config, weights, directory.weights_file)
    return StoredModel(
        directory.path,
        info.config,
        create_keras_engine(model),
        info.seen,
        weights,
        keras_model=model,
    )


def _open_keras_file(path: Path) -> StoredModel:
    from tfsgen.serialization.migrations.keras_files import load_keras_file

    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is damaged, or was not written by a Keras model's save method.")
    try:
        model = load_keras_file(path)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        # Keras appends the whole serialized model to its message.
        reason = textwrap.shorten(str(error), _MAX_KERAS_MESSAGE_LENGTH)
        raise InputError(
            f"Keras cannot load {path}. If it has custom classes, import and register them first. "
            f"Keras reports: {reason}"
        ) from error
    return _open_keras_model(model, path)


def _open_keras_model(model: Any, path: Path) -> StoredModel:
    """Uses the instance itself, so that inference includes the user's own layers and overrides."""
    from tfsgen.models.model import FewShotModel

    if not isinstance(model, FewShotModel):
        model = _build_classifier(model)
    weights = _read_weights(model)
    if model.compute_dtype != "float32":  # The converters do not support mixed precision.
        model = build_model(model.config, weights, path, type(model))
    return StoredModel(
        path,
        model.config,
        create_keras_engine(model),
        weights=weights,
        keras_model=model,
        uses_keras_engine=True,
        model_class=type(model),
        has_directory=False,
    )


def _build_classifier(backbone: Any) -> Any:
    """Builds a DAM from the Keras model `backbone` and the metric that ships with tfsgen."""
    from tfsgen.layers.construction import use_dtype_policy
    from tfsgen.layers.weights import assign_weights

    config, weights = create_keras_classifier(backbone)
    with use_dtype_policy("float32"):
        model = config.model_class(config, backbone=backbone)
    assign_weights(model.get_named_weights(), weights, backbone.name)
    return model


def _read_weights(model: Any) -> Arrays:
    return {name: variable.numpy() for name, variable in model.get_named_weights().items()}


def _restore_keras_model(
    config: Config, weights: Arrays, path: Path, model_class: Any
) -> StoredModel:
    return _open_keras_model(build_model(config, weights, path, model_class), path)


def _restore_from_directory(
    path: Path, weights_id: str | None, changed_weights: Arrays
) -> StoredModel:
    stored = open_model(find_model(path))
    if changed_weights:
        for name, variable in stored.use_keras_engine().get_named_weights().items():
            variable.assign(changed_weights[name])
    if stored.weights_id != weights_id:
        raise InputError(f"The model in {path} has changed since it was pickled. Load it again.")
    return stored
