"""Classifies with any engine: it adapts to a support set once, and predicts many queries."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from types import MappingProxyType
from typing import Any, cast

import numpy as np

from tfsgen.data.inputs import Images, iter_images, list_labelled_examples
from tfsgen.inference.engines import choose_batch_size
from tfsgen.inference.examples import Examples, average_into_rows
from tfsgen.inference.generator import SupportAugmenter
from tfsgen.inference.loading import StoredModel, iter_earlier_models
from tfsgen.inference.open_set import OpenSetDetector
from tfsgen.models.classifier.config import ClassifierConfig
from tfsgen.models.classifier.spec import COMPARISONS_PER_CALL
from tfsgen.preprocessing.framing import resize_images
from tfsgen.preprocessing.preparation import preprocess_images, try_preprocess_images
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.preprocessing.white_levels import extend_white_levels
from tfsgen.serialization.migrations import convert_prototype_task
from tfsgen.serialization.task_file import SavedTask, read_task, write_task
from tfsgen.utils.errors import InputError, make_unknown_name_error
from tfsgen.utils.files import PathLike
from tfsgen.utils.parallel import iter_batches

type OnError = Callable[[int, InputError], None]

_PIXELS_PER_BATCH = 256 * 32 * 32
_MIN_REFERENCE_COUNT = 2  # It bounds the queries in a call of a model that declares none.
_MIN_PROBABILITY = 1e-20
_CALIBRATION_IMAGE_COUNT = 64
# Two float32 runtimes agree on a fingerprint to within these; a quantized one does not.
_FEATURE_TOLERANCE, _LOG_RELATIVE_TOLERANCE, _LOG_ABSOLUTE_TOLERANCE = 2e-3, 1e-3, 2e-4
_FINGERPRINT_MODULUS = 251  # A prime below 256, so that its pixels have no short period.


class Classifier:
    """The inference half of a `ClassifierModel`."""

    def __init__(self, stored: StoredModel) -> None:
        self.stored, self.config = stored, cast(ClassifierConfig, stored.config)

    def embed_examples(
        self,
        sources: Any,
        labels: list[Any],
        image: ImageSpec,
        enlarger: SupportAugmenter | None = None,
    ) -> Examples:
        """Embeds a support set.

        Args:
            sources: A list of paths, PIL images or arrays, or a batch array.
            labels: One for each image.
            image: How to preprocess them.
            enlarger: Generates further examples of each class.

        Returns:
            Each class's features.
        """
        indices_by_label: dict[Any, list[int]] = {}
        for index, label in enumerate(labels):
            indices_by_label.setdefault(label, []).append(index)
        features_by_label: dict[Any, list[np.ndarray]] = {label: [] for label in indices_by_label}
        calibration_images, indices = [], count()
        calibration_stride = math.ceil(len(labels) / _CALIBRATION_IMAGE_COUNT)
        for batch in self.iter_image_batches(sources):
            images = preprocess_images(batch, image)
            for features, pixels, index in zip(
                self.embed_pixels(images), images, indices, strict=False
            ):
                features_by_label[labels[index]].append(features)
                if index % calibration_stride == 0:
                    calibration_images.append(pixels.copy())
        generated = {
            label: self.embed_pixels(enlarger([sources[index] for index in class_indices]))
            for label, class_indices in indices_by_label.items()
            if enlarger
        }
        real = {label: np.stack(features_by_label.pop(label)) for label in indices_by_label}
        return Examples(real, generated, calibration_images)

    def make_task(self, examples: Examples, image: ImageSpec) -> Task:
        """Adapts to embedded examples, whose queries are to be preprocessed as `image` says."""
        classes = tuple(sorted(examples.real))
        groups = [examples.real[label] for label in classes]
        generated = [examples.generated.get(x, examples.real[x][:0]) for x in classes]
        state = self.adapt_groups(groups, generated if examples.generated else None).state
        detector = OpenSetDetector.fit([x[:, self.config.spec.main_features] for x in groups])
        return Task(classes, state, self, image, detector, examples)

    def adapt_groups(
        self, groups: Sequence[np.ndarray], generated: Sequence[np.ndarray] | None = None
    ) -> Task:
        """Adapts to classes of any sizes.

        Args:
            groups: For each class, float32 [example, feature].
            generated: For each class, the features of its generated images.

        Returns:
            A task whose labels are the indices of `groups`.
        """
        spec = self.config.spec
        shot_counts = np.array([[len(group)] for group in groups], np.float32)
        if generated:
            groups = [np.concatenate(pair) for pair in zip(groups, generated, strict=True)]
        max_shots = max(map(len, groups), default=0)
        spec.check_task_size(len(groups), max_shots)
        if spec.uses_class_means:
            means = np.stack([group.mean(axis=0, keepdims=True) for group in groups])
            mask = shot_counts if spec.uses_shot_counts else np.ones_like(shot_counts)
            return self.adapt_features(means, mask)
        features, mask = average_into_rows(
            groups, min(max_shots, spec.max_support_rows // len(groups))
        )
        if generated and spec.uses_shot_counts:  # Generated images are no new evidence.
            mask *= shot_counts / mask.sum(axis=1, keepdims=True)
        return self.adapt_features(features, mask)

    def adapt_features(self, features: np.ndarray, mask: np.ndarray) -> Task:
        """Adapts to a padded support set.

        Args:
            features: float32 [way, shot, feature].
            mask: float32 [way, shot]: how many examples each row stands for, or 0 for padding.

        Returns:
            A task whose labels are the indices on `way`.
        """
        if mask.size > (max_rows := self.config.spec.max_support_rows):
            groups = [x if m.all() else x[m > 0] for x, m in zip(features, mask, strict=True)]
            features, mask = average_into_rows(groups, max_rows // len(mask))
        state = self.stored.engine("adapt_features", features=features, mask=mask)
        return Task(tuple(range(len(mask))), state, self, self.config.image)

    def export_task(
        self, task: Task, out: PathLike, format: str | Sequence[str], quantize: str | None
    ) -> dict[str, Path]:
        """Implements `Task.export`. It needs TensorFlow, so `ClassifierModel` overrides it."""
        raise NotImplementedError

    def embed(self, images: Images) -> np.ndarray:
        """Returns the features that the metric reads.

        Args:
            images: Paths, a directory, PIL images or arrays.

        Returns:
            float32 [image, feature].
        """
        batches = (preprocess_images(x, self.config.image) for x in self.iter_image_batches(images))
        return np.concatenate([self.embed_pixels(pixels) for pixels in batches])

    def iter_image_batches(self, images: Images) -> Iterator[Any]:
        """Yields lists or arrays of as many of `images` as are decoded together."""
        size = self.config.image.size
        call_size = choose_batch_size(self.stored.engine, size)
        batch_size = call_size * max(2, _PIXELS_PER_BATCH // size**2 // call_size)
        return iter_batches(iter_images(images, self.config.image.channels), batch_size)

    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Embeds preprocessed images.

        Args:
            pixels: uint8 [image, size, size, channels], at any size.

        Returns:
            float32 [image, feature].
        """
        engine, spec = self.stored.engine, self.config.image
        batches = iter_batches(pixels, choose_batch_size(engine, spec.size))
        outputs = (engine("embed", images=resize_images(batch, spec)) for batch in batches)
        return np.concatenate([output["features"] for output in outputs])

    def load_task(self, path: PathLike) -> Task:
        """Opens a saved task.

        Args:
            path: What `Task.save` wrote with this model, or with any float32 export of it.

        Returns:
            The task. It prepares its queries as its examples were prepared. One that was saved
            with an earlier release of a ready model goes on using that release's weights.
        """
        for model in chain([self], map(type(self), iter_earlier_models(self.stored))):
            if task := model._restore_task(read_task(Path(path).expanduser(), model.config.image)):
                return task
        raise InputError(f"{path} was made with another model. Adapt this one to the images.")

    def _restore_task(self, saved: SavedTask) -> Task | None:
        """Returns None if the task was made with another model."""
        if len({saved.weights_id, self.stored.weights_id} - {None}) > 1:
            return None
        features, probabilities, state_names = self._run_synthetic_task()
        state, fingerprint = saved.state, _make_fingerprint(features, probabilities)
        if not saved.weights_id:
            temperature = float(self.stored.weights.get("temperature", 1))
            if upgraded := convert_prototype_task(state, self.config, features, temperature):
                state, fingerprint = upgraded
        if state_names != set(state):
            return None
        if not _are_fingerprints_equal(saved.fingerprint, fingerprint, probabilities.size):
            return None
        detector = None
        if saved.open_set:
            detector = OpenSetDetector(
                saved.open_set["centres"], float(saved.open_set["threshold"])
            )
        examples = Examples.from_arrays(saved.examples, saved.classes) if saved.examples else None
        return Task(saved.classes, state, self, saved.image, detector, examples)

    def _run_synthetic_task(self) -> tuple[np.ndarray, np.ndarray, set[str]]:
        """Returns the features, the probabilities and the state's names for a fixed task.

        They tell apart what the weights' ID cannot: a quantized export, or another config.
        """
        ways, shape = self.config.spec.fixed_ways or 2, self.config.image.shape
        ramps = np.arange(ways * math.prod(shape)).reshape(ways, *shape)
        features = self.embed_pixels((ramps**2 % _FINGERPRINT_MODULUS).astype(np.uint8))
        task = self.adapt_features(features[:, None], np.ones((ways, 1), np.float32))
        return features, task.predict_features(features), set(task.state)


def _make_fingerprint(features: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.concatenate([features.ravel(), probabilities.ravel()])


def _are_fingerprints_equal(saved: np.ndarray, own: np.ndarray, probability_count: int) -> bool:
    """Two metrics on one backbone differ only in probabilities, which may be near 0 and 1."""
    if saved.shape != own.shape:
        return False
    if np.abs(saved - own).max() > _FEATURE_TOLERANCE * np.abs(own).max():
        return False
    logs = [np.log(np.maximum(x[-probability_count:], _MIN_PROBABILITY)) for x in (saved, own)]
    return np.allclose(logs[0], logs[1], _LOG_RELATIVE_TOLERANCE, _LOG_ABSOLUTE_TOLERANCE)


@dataclass(frozen=True, eq=False)
class Task:
    """A classifier for one set of classes. It never changes, and scores each query alone.

    Attributes:
        classes: The labels, sorted.
    """

    classes: tuple[Any, ...]
    state: Mapping[str, np.ndarray] = field(repr=False)
    classifier: Classifier = field(repr=False)
    image: ImageSpec = field(repr=False)
    open_set_detector: OpenSetDetector | None = field(default=None, repr=False)
    examples: Examples | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for array in self.state.values():
            array.setflags(write=False)
        object.__setattr__(self, "state", MappingProxyType(self.state))

    def __reduce__(self) -> tuple[Any, ...]:
        other_fields = self.image, self.open_set_detector, self.examples
        return Task, (self.classes, dict(self.state), self.classifier, *other_fields)

    def add(self, images: Images, labels: Iterable[Any] | None = None) -> Task:
        """Returns a task that also has these examples. Only they are embedded.

        Args:
            images: As for `adapt`.
            labels: One for each image: a class of this task, or a new one.

        Returns:
            A new `Task`. This one is unchanged.
        """
        examples, model = self._get_examples(), self.classifier
        sources, labels = list_labelled_examples(images, labels, self.image.channels)
        if len({isinstance(label, str) for label in (*labels, *self.classes)}) > 1:
            raise InputError(f"Give labels of the task's own type, such as {self.classes[0]!r}.")
        image = extend_white_levels(self.image, sources)
        return model.make_task(examples.merge(model.embed_examples(sources, labels, image)), image)

    def without(self, *labels: Any) -> Task:
        """Returns a task that lacks these classes. Nothing is embedded.

        Args:
            *labels: Some of `classes`.

        Returns:
            A new `Task`. This one is unchanged.
        """
        for label in labels:
            if label not in self.classes:
                raise make_unknown_name_error("class", label, map(str, self.classes))
        return self.classifier.make_task(self._get_examples().drop_classes(labels), self.image)

    def _get_examples(self) -> Examples:
        if self.examples is None:
            raise InputError("This task does not hold its examples. Adapt to its images again.")
        return self.examples

    def export(
        self,
        out: PathLike = "dist",
        format: str | Sequence[str] = "tflite,onnx",
        *,
        quantize: str | None = None,
    ) -> dict[str, Path]:
        """Writes a classifier with these classes inside: images in, probabilities out.

        Args:
            out: Each format gets a directory in here.
            format: Any of `tflite`, `onnx`, `serving` and `savedmodel`.
            quantize: For TFLite: `none`, `weights`, `float16`, `dynamic` or `int8`. By default
                `weights` if the model's weights exceed 6 MB, and otherwise `none`.

        Returns:
            Each format's directory.
        """
        return self.classifier.export_task(self, out, format, quantize)

    def predict(self, queries: Images) -> np.ndarray:
        """Returns each query's probabilities.

        Args:
            queries: Paths, a directory, PIL images or arrays.

        Returns:
            float32 [query, class], in the order of `classes`.
        """
        no_rows = np.empty((0, len(self.classes)), np.float32)
        return np.concatenate([no_rows, *self.predict_batches(queries)])

    def predict_batches(self, queries: Images) -> Iterator[np.ndarray]:
        """`predict`, for more queries than memory holds.

        Args:
            queries: As for `predict`. An iterable is read only as far as needed.

        Returns:
            An iterator of float32 [query, class].
        """
        return (
            self.predict_features(features) for _, features in self._embed_queries(queries, None)
        )

    def classify(
        self, queries: Images, none_of_these: bool = False, on_error: OnError | None = None
    ) -> Iterator[tuple[Any, float | None]]:
        """Predicts each query's most probable class.

        Args:
            queries: As for `predict_batches`.
            none_of_these: Give no label to a query that is unlike every class.
            on_error: Called with the index and the error of a query that cannot be used, which
                then gets no label. Without it the error is raised.

        Returns:
            An iterator of (label, probability) for each query. No label is (None, None).
        """
        detector = self.open_set_detector if none_of_these else None
        if none_of_these and detector is None:
            raise InputError("This task does not support none_of_these. Adapt to its images again.")
        for is_usable, features in self._embed_queries(queries, on_error):
            predictions = iter(self._classify_features(features, detector) if len(features) else ())
            for usable in is_usable:
                yield next(predictions) if usable else (None, None)

    def _classify_features(
        self, features: np.ndarray, detector: OpenSetDetector | None
    ) -> Iterator[tuple[Any, float | None]]:
        main_features = features[:, self.classifier.config.spec.main_features]
        is_known = detector.is_known(main_features) if detector else [True] * len(features)
        for row, known in zip(self.predict_features(features), is_known, strict=True):
            yield (self.classes[row.argmax()], float(row.max())) if known else (None, None)

    def _embed_queries(
        self, queries: Images, on_error: OnError | None
    ) -> Iterator[tuple[list[bool], np.ndarray]]:
        """Yields, for each batch, which queries can be used and the features of those."""
        indices = count()
        for batch in self.classifier.iter_image_batches(queries):
            is_usable, pixels = [], []
            results = try_preprocess_images(batch, self.image)
            for result, index in zip(results, indices, strict=False):
                is_usable.append(not isinstance(result, InputError))
                if not isinstance(result, InputError):
                    pixels.append(result.pixels)
                elif on_error:
                    on_error(index, result)
                else:
                    raise result
            features = self.classifier.embed_pixels(np.array(pixels)) if pixels else np.empty(0)
            yield is_usable, features

    def predict_features(self, features: np.ndarray) -> np.ndarray:
        """Predicts from embedded queries.

        Args:
            features: float32 [query, feature].

        Returns:
            float32 [query, class].
        """
        engine, mask_name = (
            self.classifier.stored.engine,
            self.classifier.config.spec.reference_mask_name or "",
        )
        reference_count = (
            self.state[mask_name].size if mask_name in self.state else _MIN_REFERENCE_COUNT
        )
        batches = iter_batches(features, max(1, COMPARISONS_PER_CALL // reference_count))
        outputs = (engine("classify_features", features=batch, **self.state) for batch in batches)
        probabilities = np.concatenate([output["probabilities"] for output in outputs])
        return probabilities[:, : len(self.classes)]  # A static file pads the classes.

    def save(self, path: PathLike) -> None:
        """Writes the task for `load_task`. The file holds features, not the images.

        Args:
            path: An .npz file. Only an earlier saved task is replaced.
        """
        model = self.classifier
        if model.stored.classes:
            raise InputError(f"{model.stored.path} holds this task already. Copy that directory.")
        features, probabilities, _ = model._run_synthetic_task()
        saved = SavedTask(
            self.classes,
            self.image,
            model.stored.weights_id,
            _make_fingerprint(features, probabilities),
            self.state,
            open_set=vars(self.open_set_detector) if self.open_set_detector else {},
            examples=self.examples.to_arrays(self.classes) if self.examples else {},
        )
        write_task(Path(path).expanduser(), saved)
