"""The base class of every method's Keras model, and the interface that training and export use."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from tfsgen.data.dataset import Split
from tfsgen.data.episodes import Episode
from tfsgen.data.phases import Phase
from tfsgen.layers.signature import Signature, Tensors
from tfsgen.layers.weights import collect_named_weights
from tfsgen.models import find_config_class
from tfsgen.models.config import Config
from tfsgen.models.spec import SignatureSizes
from tfsgen.utils.arrays import Arrays
from tfsgen.utils.errors import InputError

# uint8 [image, height, width, channels] -> float32 [image, feature].
type Embed = Callable[[np.ndarray], np.ndarray]
# Wraps an `Embed` so that its results are computed once for each key. None disables caching.
type FeatureCache = Callable[[str | None, Embed], Embed]
# Encoded image files [image] -> uint8 [image, height, width, channels], inside a graph.
type Prepare = Callable[[tf.Tensor], tf.Tensor]
# Runs the signature of the given name on keyword inputs.
type Engine = Callable[..., Arrays]

# Live models register with Keras under this package. "tfsgen" belongs to the migrations.
KERAS_PACKAGE = "tfsgen.models"
MAX_IMAGES = 1024  # In any one input or output of a server request.
STRING_VECTOR: tuple[list[int | None], tf.DType] = ([None], tf.string)
UNKNOWN_CLASS = -1  # In `Episode.classes`, a class that is not one of the training classes.


class ValidationResult(NamedTuple):
    """The result of one validation pass during training.

    Attributes:
        scores: Values by name. A run keeps the weights with the highest `validation_accuracy`,
            or the latest weights if there is no such score.
        samples: The rows of an image grid, each uint8 [image, height, width, channels].
        inputs: How many images at the start of each row are real. The others are generated.
    """

    scores: dict[str, float]
    samples: Sequence[np.ndarray] = ()
    inputs: int = 0


class ParityCase(NamedTuple):
    """One call of a signature, on which an export is compared with Keras.

    Attributes:
        signature: The signature's name.
        inputs: Its input arrays by name.
        outputs: The expected output arrays by name.
    """

    signature: str
    inputs: Arrays
    outputs: Arrays


class FewShotModel(keras.Model):
    """Base class for a model that its config describes fully, and that is built on construction.

    A subclass creates and builds its layers in `__init__`, and calls `declare_logs` before the
    model is first called. Its `train_step` and `test_step` read their batch with `unpack_batch`,
    and return `track_logs(...)`. They need no AutoGraph, which would slow their first call.

    Args:
        config: From `tfsgen.configure`.
        **kwargs: Arguments of `keras.Model`.
    """

    method: ClassVar[str | None] = None  # If set, another method's config must name this class.

    def __init__(self, config: Config, **kwargs: Any) -> None:
        if not isinstance(config, Config):
            raise InputError(
                f"config must be the result of tfsgen.configure, got {type(config).__name__}."
            )
        if self.method not in (None, config.method) and not isinstance(self, config.model_class):
            raise InputError(
                f"{type(self).__name__} expects a config of the method {self.method!r}, "
                f"got one of {config.method!r}."
            )
        super().__init__(**{"name": config.method, "autocast": False} | kwargs)
        self.config = config
        self._log_trackers: list[keras.metrics.Mean] = []
        self._has_compiled_metrics = False

    def build(self, input_shape: Any) -> None:
        """Does nothing: the sublayers are built in `__init__`."""

    def get_config(self) -> dict[str, Any]:
        return self.config.to_dict()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(find_config_class(config["method"], config["design"]).from_dict(config))

    def compile(
        self, optimizer: Any = None, loss: Any = None, *, metrics: Any = None, **kwargs: Any
    ) -> None:
        """Configures the model for `fit` and `evaluate`.

        Args:
            optimizer: A Keras optimizer, or its name.
            loss: Must be None, because the method defines its own loss.
            metrics: A list of Keras metrics to report in addition to the model's own logs.
            **kwargs: Other arguments of `keras.Model.compile`. `jit_compile` defaults to False.
        """
        if loss is not None:
            raise InputError(
                f"{type(self).__name__} defines its own loss, so loss must be None, got {loss!r}."
            )
        if isinstance(metrics, list | tuple):
            log_names = [tracker.name for tracker in self._log_trackers]
            metrics = [metric for metric in metrics if metric not in log_names] or None
        self._has_compiled_metrics = bool(metrics or kwargs.get("weighted_metrics"))
        super().compile(optimizer=optimizer, metrics=metrics, **{"jit_compile": False} | kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Restores the optimizers, which Keras skips for a model that overrides `compile`."""
        arguments = keras.saving.deserialize_keras_object(config)
        self.compile(**arguments | {"loss": None})

    def fit(self, x: Any = None, *args: Any, validation_data: Any = None, **kwargs: Any) -> Any:
        """Trains the model as `keras.Model.fit` does.

        Args:
            x: A dataset or generator of `Episode` batches, or one `Episode` that holds every task.
            *args: Other arguments of `keras.Model.fit`.
            validation_data: In the same forms as `x`.
            **kwargs: Other arguments of `keras.Model.fit`.

        Returns:
            A `keras.callbacks.History`.
        """
        if isinstance(validation_data, Episode):  # Keras would read it as (x, y, sample_weight).
            validation_data = (validation_data,)
        return super().fit(x, *args, validation_data=validation_data, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data: Any) -> Any:
        """Calls the model on one batch, which `call` receives as an `Episode` or a dict."""
        return self(unpack_batch(data), training=False)

    def declare_logs(self, *names: str) -> None:
        """Creates a running mean for each value that the steps report in addition to `loss`.

        Args:
            *names: Keys of the logs that are passed to `track_logs`.
        """
        self._log_trackers.extend(keras.metrics.Mean(name=name) for name in names)

    def build_compiled_metrics(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> None:
        """Builds the metrics of `compile`, which Keras fails to do under a `tf.distribute` scope.

        Args:
            y_true: Blank targets, of the rank and dtype that `track_logs` will receive.
            y_pred: Blank predictions, likewise.
        """
        if self._has_compiled_metrics:
            self.compute_metrics(None, y_true, y_pred)
            self.reset_metrics()

    def track_logs(
        self,
        logs: Tensors,
        batch_size: Any,
        get_predictions: Callable[[], tuple[tf.Tensor, tf.Tensor]],
    ) -> Tensors:
        """Adds one batch to the means that `fit` and `evaluate` report, and to compiled metrics.

        Args:
            logs: float32 scalars for this batch: `loss`, and each name from `declare_logs`.
            batch_size: The weight of this batch in the means.
            get_predictions: Returns (y_true, y_pred). It is called only if `compile` was given
                metrics.

        Returns:
            `logs`, together with the current result of each compiled metric.
        """
        loss_tracker = next(metric for metric in self.metrics if metric.name == "loss")
        for tracker in (loss_tracker, *self._log_trackers):
            tracker.update_state(logs[tracker.name], sample_weight=batch_size)
        if not self._has_compiled_metrics:
            return logs
        return dict(self.compute_metrics(None, *get_predictions())) | logs

    def create_episode(
        self,
        support: Any,
        query: Any,
        *,
        classes: Any = UNKNOWN_CLASS,
        support_mask: Any = 1.0,
        query_mask: Any = 1.0,
        seed: int = 0,
    ) -> Episode:
        """Builds a batch of tasks from arrays, for `fit`, `evaluate` and `predict`.

        Args:
            support: [task, way, shot, height, width, channels], either uint8 or floats in [-1, 1].
            query: [task, way, query, height, width, channels], likewise. The label of a query is
                its index on the way axis.
            classes: int [task, way]: each class's index among the training classes, or -1.
            support_mask: [task, way, shot]: 1 for an image, and 0 for padding.
            query_mask: [task, way, query], likewise.
            seed: Determines the episode's noise and dropout masks.

        Returns:
            An `Episode` of tensors.
        """
        support = _convert_images("support", support, self.config.image.shape)
        query = _convert_images("query", query, self.config.image.shape)
        task_shape = support.shape[:2]
        if query.shape[:2] != task_shape:
            raise InputError(
                f"query must have the [task, way] axes of support, {task_shape}, "
                f"got {query.shape[:2]}."
            )
        rng = np.random.default_rng(seed)
        noise_shape = (*task_shape, self.config.spec.phases[-1].noise_size)
        episode = Episode(
            support=support,
            support_mask=_broadcast("support_mask", support_mask, support.shape[:3], np.float32),
            query=query,
            query_mask=_broadcast("query_mask", query_mask, query.shape[:3], np.float32),
            classes=_broadcast("classes", classes, task_shape, np.int32),
            noise=rng.standard_normal(noise_shape, np.float32),
            seed=rng.integers(2**30, size=(len(support), 2), dtype=np.int32),
        )
        return Episode(*map(tf.constant, episode))

    def get_named_weights(self) -> dict[str, Any]:
        """Returns every weight by the name under which it is stored."""
        return collect_named_weights(self)

    def get_named_state(self) -> dict[str, Any]:
        """Returns the variables of a checkpoint by name: the weights and the optimizer states."""
        return self.get_named_weights() | {
            f"optimizers/{name}/{index}": variable
            for name, optimizer in self.optimizers.items()
            for index, variable in enumerate(optimizer.variables)
        }

    def list_class_specific_weights(self) -> list[Any]:
        """Returns the weights that have one entry for each training class, such as a class head's.

        A run that starts from this model on other classes initializes these weights anew.
        """
        return []

    def get_transferable_weights(self) -> dict[str, Any]:
        """Returns the weights that remain valid on other training classes, by stored name."""
        excluded = {id(weight) for weight in self.list_class_specific_weights()}
        weights = self.get_named_weights()
        return {name: weight for name, weight in weights.items() if id(weight) not in excluded}

    @property
    def optimizers(self) -> dict[str, Any]:
        """The optimizers of a compiled model, by their names in a checkpoint."""
        raise NotImplementedError

    def begin_phase(self, phase: Phase, train: Split, cache: FeatureCache) -> Split:
        """Prepares the model for a training phase. It is called again when a run resumes.

        Args:
            phase: One of `config.spec.phases`.
            train: The training classes.
            cache: Stores features that do not depend on training.

        Returns:
            The split from which the phase's batches are drawn.
        """
        return train

    def create_validator(
        self, train: Split, validation: Split, cache: FeatureCache
    ) -> Callable[[int], ValidationResult]:
        """Creates the function that validates the model during training.

        Args:
            train: The training classes.
            validation: The validation classes.
            cache: Stores features that do not depend on training.

        Returns:
            A function of the step number. It may assign weights that are chosen on `validation`.
        """
        raise NotImplementedError

    def create_signatures(self, sizes: SignatureSizes) -> dict[str, Signature]:
        """Creates the inference functions. Images are uint8, and masks are float32.

        Args:
            sizes: The fixed sizes of the leading axes. None leaves an axis dynamic.

        Returns:
            The signatures by name.
        """
        raise NotImplementedError

    def generate_parity_cases(
        self, engine: Engine, sizes: SignatureSizes, requested: SignatureSizes, images: np.ndarray
    ) -> Iterator[ParityCase]:
        """Generates a parity case for each of `signatures(sizes)`.

        Args:
            engine: Runs this model's signatures with dynamic shapes, for the expected outputs.
            sizes: The fixed sizes to which the inputs are padded.
            requested: The approximate size of the task before padding.
            images: uint8 [image, height, width, channels], from which inputs are drawn.

        Returns:
            An iterator of cases.
        """
        raise NotImplementedError

    def create_encoded_signatures(self, prepare: Prepare) -> dict[str, Signature]:
        """Creates the inference functions of a server whose clients send image files.

        Args:
            prepare: Decodes and preprocesses the files.

        Returns:
            The signatures by name. The first is the server's default.
        """
        raise NotImplementedError

    def generate_encoded_parity_cases(
        self, engine: Engine, images: np.ndarray, files: np.ndarray
    ) -> Iterator[ParityCase]:
        """Generates a parity case for each of the encoded signatures.

        Args:
            engine: Runs this model's signatures with dynamic shapes, for the expected outputs.
            images: uint8 [image, height, width, channels].
            files: The same images as encoded files, bytes [image].

        Returns:
            An iterator of cases.
        """
        raise NotImplementedError


def unpack_batch(data: Any) -> Any:
    """Removes the one-element tuple in which Keras wraps a batch that it slices from arrays.

    Args:
        data: The argument of `train_step`, `test_step` or `predict_step`.

    Returns:
        The batch itself, such as an `Episode`.
    """
    return data[0] if isinstance(data, tuple) and len(data) == 1 else data


def _convert_images(name: str, images: Any, image_shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(images)
    if array.shape[3:] != tuple(image_shape):
        expected = ", ".join(map(str, image_shape))
        raise InputError(
            f"{name} must have the shape [task, way, image, {expected}], got {list(array.shape)}."
        )
    values = array.astype(np.float32)
    return values / 127.5 - 1 if array.dtype == np.uint8 else values


def _broadcast(name: str, values: Any, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    try:
        return np.broadcast_to(np.asarray(values, dtype), shape)
    except ValueError:
        raise InputError(
            f"{name} must have the shape {list(shape)}, got {list(np.shape(values))}."
        ) from None
