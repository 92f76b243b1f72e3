"""The objects that `load` and `train` return."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tfsgen.data.catalog import resolve_dataset
from tfsgen.data.dataset import stack_classes
from tfsgen.data.inputs import Images, list_labelled_examples
from tfsgen.data.reader import read_support
from tfsgen.inference.classifier import Classifier, Task
from tfsgen.inference.generator import Generator, SupportAugmenter
from tfsgen.inference.loading import StoredModel, find_model, open_model
from tfsgen.preprocessing.white_levels import fit_white_levels
from tfsgen.serialization.model_directory import ModelDirectory
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import PathLike, get_cache_directory

if TYPE_CHECKING:
    import tensorflow as tf

    from tfsgen.evaluation.comparison import EpisodeArrays

DEFAULT_GENERATED_COUNT = 16  # Images that a generator adds to each class of a support set.


class _Model:
    stored: StoredModel
    _quality_function: ClassVar[
        str
    ]  # The function of `evaluation.quantized` that scores its exports.

    @property
    def path(self) -> Path:
        """Its directory."""
        return self.stored.path

    @property
    def keras(self) -> Any:
        """Its Keras model, in float32. Later changes to that affect its results."""
        return self.stored.use_keras_engine()

    def export(
        self,
        out: PathLike = "dist",
        format: str | Sequence[str] | None = None,
        *,
        quantize: str | None = None,
        max_ways: int = 10,
        max_shots: int = 10,
        size: int | None = None,
        dataset: Any = None,
        data_dir: PathLike | None = None,
    ) -> dict[str, Path]:
        """Writes the model in other formats, each checked against Keras.

        Args:
            out: Each format gets a directory in here.
            format: Any of `savedmodel`, `onnx`, `tflite` and `serving`. By default the first
                three, or `tflite` alone with `quantize`.
            quantize: For TFLite: `float16`, `dynamic` or `int8`.
            max_ways: The most classes that TFLite's static file takes.
            max_shots: The most images of a class, or inputs, that it takes.
            size: A generator's image size in the static file and under Serving. By default the
                model's.
            dataset: On which a quantized file is calibrated and checked. By default the model's.
            data_dir: Where the benchmarks' files are.

        Returns:
            Each format's directory.
        """
        from tfsgen.evaluation import quantized
        from tfsgen.export.exporter import export_model
        from tfsgen.export.tflite import TfliteOptions

        dataset = _resolve_optional_dataset(dataset)
        names = choose_formats(format, quantize)
        judge = getattr(quantized, self._quality_function)
        options = TfliteOptions(judge, quantize, max_ways, max_shots, dataset, data_dir)
        return export_model(self.stored.resize(size), Path(out).expanduser(), names, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stored,)

    def __repr__(self) -> str:
        return f"<tfsgen {self.stored.config.method} from {self.path}>"


class ClassifierModel(_Model, Classifier):
    """A few-shot classifier. Several threads may use one, and it can be pickled."""

    _quality_function = "score_classifiers"

    def adapt(
        self,
        images: Images,
        labels: Iterable[Any] | None = None,
        *,
        generator: GeneratorModel | PathLike | None = None,
        generated: int = DEFAULT_GENERATED_COUNT,
    ) -> Task:
        """Builds a classifier for new classes from a few examples of each. Nothing is trained.

        Args:
            images: Paths, PIL images or arrays. Without `labels`: a directory of class
                directories, an archive, a table, or a list of those.
            labels: One for each image.
            generator: A generator that adds images to each class first.
            generated: How many it adds.

        Returns:
            A `Task`.
        """
        enlarger = SupportAugmenter(_open_generator(generator), generated) if generator else None
        sources, labels = list_labelled_examples(images, labels, self.config.preprocessing.channels)
        class_sizes = Counter(labels).values()
        max_shots = max(class_sizes, default=0) + (generated if enlarger else 0)
        self.config.spec.check_task_size(len(class_sizes), max_shots)
        image = fit_white_levels(self.config.image, sources)
        return self.make_task(self.embed_examples(sources, labels, image, enlarger), image)

    def export_task(
        self, task: Task, out: PathLike, format: str | Sequence[str], quantize: str | None
    ) -> dict[str, Path]:
        from tfsgen.export.task import export_task

        return export_task(task, Path(out).expanduser(), _parse_formats(format), quantize)

    def evaluate(
        self,
        dataset: Any = None,
        *,
        support: PathLike | Sequence[PathLike] | None = None,
        query: PathLike | Sequence[PathLike] | None = None,
        split: str = "test",
        ways: int | None = None,
        shots: int | None = None,
        episodes: int = 1000,
        seed: int = 0,
        siblings: bool = False,
        images_per_class: int | None = None,
        generator: GeneratorModel | PathLike | None = None,
        generated: int = DEFAULT_GENERATED_COUNT,
        compare: Mapping[str, Any] | None = None,
        data_dir: PathLike | None = None,
        report: PathLike | None = None,
    ) -> dict[str, Any]:
        """Measures accuracy on your own classes, or on episodes of a dataset's unseen ones.

        Args:
            dataset: As for `train`. By default the model's own.
            support: In place of `dataset`: a labelled dataset, all of whose classes are used at
                once. Each example is scored against the rest. Only `query`, `seed`, `compare`
                and `report` go with it.
            query: Labelled test images, to score in place of the examples.
            split: `test` or `validation`.
            ways: Classes in an episode. Without this and `shots`: 5 and 20, at 1 and 5 shots.
            shots: Examples of each class.
            episodes: How many to average over.
            seed: Determines the episodes. Every model gets the same ones.
            siblings: An episode's classes share a parent directory, such as an alphabet.
            images_per_class: Draw on only this many, to save a slow backbone's time.
            generator: A generator that enlarges each support set.
            generated: How many images it adds to a class.
            compare: Name -> a classifier to run on the same episodes and features. Each is a
                scikit-learn estimator, or a function of (support features, their labels, query
                features) that gives labels or [query, class] scores.
            data_dir: Where the benchmarks' files are.
            report: An HTML file to write.

        Returns:
            The figures, as a dict that prints as tables.
        """
        from tfsgen.evaluation.classifier import evaluate_classifier
        from tfsgen.evaluation.episodic import EmbeddedSplit
        from tfsgen.evaluation.presentation import check_report
        from tfsgen.evaluation.target import open_model_target

        check_report(report)
        dataset = _resolve_optional_dataset(dataset)
        if support or query:
            from tfsgen.evaluation.own_classes.evaluate import evaluate_own_classes

            if not support or any([dataset, ways, shots, siblings, images_per_class, generator]):
                raise InputError(
                    "Give either support, with or without query, or a dataset and its episodes' "
                    "settings. With support, every class and example is used."
                )
            return evaluate_own_classes(self, support, query, seed, compare or {}, report)
        generator_model = _open_generator(generator) if generator else None
        also_seen = generator_model.stored.seen.trained if generator_model else None
        subject = open_model_target(
            self.stored, dataset, split, data_dir, also_seen, images_per_class
        )
        enlarger = SupportAugmenter(generator_model, generated) if generator_model else None
        embedded = EmbeddedSplit(self, subject.split, enlarger, siblings)
        return evaluate_classifier(
            embedded, subject, (ways, shots, episodes, seed), compare or {}, report
        )

    def episodes(
        self,
        dataset: Any = None,
        *,
        split: str = "test",
        ways: int = 5,
        shots: int = 1,
        episodes: int = 1000,
        seed: int = 0,
        siblings: bool = False,
        images_per_class: int | None = None,
        features: bool = False,
        data_dir: PathLike | None = None,
    ) -> Iterator[EpisodeArrays]:
        """Returns the episodes that `evaluate` runs, as NumPy arrays.

        Args:
            dataset: As for `evaluate`.
            split: As for `evaluate`.
            ways: As for `evaluate`.
            shots: As for `evaluate`.
            episodes: As for `evaluate`.
            seed: As for `evaluate`.
            siblings: As for `evaluate`.
            images_per_class: As for `evaluate`.
            features: Give the model's float32 features in place of uint8 images.
            data_dir: As for `evaluate`.

        Returns:
            An iterator of named tuples: `support`, `support_labels`, `query`, `query_labels`,
            and the `classes` that the labels index.
        """
        from tfsgen.evaluation.comparison import iter_episode_arrays
        from tfsgen.evaluation.episodic import EmbeddedSplit
        from tfsgen.evaluation.target import open_model_target

        dataset = _resolve_optional_dataset(dataset)
        classes = open_model_target(
            self.stored, dataset, split, data_dir, None, images_per_class
        ).split
        embedded = EmbeddedSplit(self, classes, siblings=siblings)
        read = embedded.features if features else classes.images.__getitem__
        return iter_episode_arrays(
            embedded.sample_tasks(ways, shots, episodes, seed), classes.names, read
        )


class GeneratorModel(_Model, Generator):
    """A few-shot generator. Several threads may use one, and it can be pickled."""

    _quality_function = "score_generators"

    def enlarge(
        self, folder: PathLike, count: int = 64, seed: int = 0, size: int | None = None
    ) -> tf.data.Dataset:
        """Returns a training set of each class's images and new ones.

        Args:
            folder: A directory of class directories, an archive or a table.
            count: New images for each class.
            seed: Determines them, and the order.
            size: As for `generate`. Every class gets the same.

        Returns:
            A shuffled `tf.data.Dataset` of (uint8 image, label), with `class_names`.
        """
        import tensorflow as tf

        classes = self.preprocess_classes(read_support([folder]), size)
        groups = [
            self.generate_beside_inputs(real, len(real), count, seed) for real in classes.values()
        ]
        images, labels = stack_classes(groups)
        dataset = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(len(labels), seed)
        dataset.class_names = list(classes)
        return dataset

    def evaluate(
        self,
        dataset: Any = None,
        *,
        split: str = "test",
        data_dir: PathLike | None = None,
        report: PathLike | None = None,
        **selection: Any,
    ) -> dict[str, Any]:
        """Scores samples of unseen classes, beside copies, blends and classic augmentation.

        Args:
            dataset: As for `train`. By default the model's own.
            split: `test` or `validation`.
            data_dir: Where the benchmarks' files are.
            report: An HTML file to write.
            **selection: `full`, `protocols`, `shots`, `sizes`, `classes`, `repeats` and `seed`.

        Returns:
            The figures, as a dict that prints as tables.
        """
        from tfsgen.evaluation.generation.evaluate import evaluate_generator
        from tfsgen.evaluation.presentation import check_report
        from tfsgen.evaluation.target import open_model_target

        check_report(report)
        dataset = _resolve_optional_dataset(dataset)
        subject = open_model_target(self.stored, dataset, split, data_dir)
        return evaluate_generator(self, subject, report, **selection)


_MODEL_CLASSES = {"classifier": ClassifierModel, "generator": GeneratorModel}


def load(model: Any) -> Any:
    """Opens a model.

    Args:
        model: A ready model's name; the directory of a run, an export or a backbone; a .keras
            file; a `DAM`, `ProtoNet` or `MatchingGAN`, whose later changes the result follows; or
            any other Keras model, which is used as a pretrained backbone.

    Returns:
        A `ClassifierModel` or a `GeneratorModel`. An export with its classes inside gives a `Task`.
    """
    opened = _open_model(model)
    if not (classes := opened.stored.classes):
        return opened
    return Task(classes, {}, opened, opened.config.image)


def _open_model(model: Any) -> Any:
    source = find_model(model)
    is_cached = isinstance(source, Path) and source.is_relative_to(
        get_cache_directory() / "backbones"
    )
    if is_cached and not ModelDirectory(source).graphs_file.exists():
        from tfsgen.export.onnx_graphs import add_graphs

        add_graphs(ModelDirectory(source))
    stored = open_model(source)
    return _MODEL_CLASSES[stored.config.kind](stored)


def choose_formats(format: str | Sequence[str] | None, quantize: str | None) -> list[str]:
    """Selects the formats to write.

    Args:
        format: As for `export`.
        quantize: As for `export`.

    Returns:
        The formats' names.
    """
    return _parse_formats(format or ("tflite" if quantize else "savedmodel,onnx,tflite"))


def _parse_formats(formats: str | Sequence[str]) -> list[str]:
    return [x.strip() for x in (formats.split(",") if isinstance(formats, str) else formats)]


def _open_generator(generator: Any) -> GeneratorModel:
    model = generator if isinstance(generator, _Model) else _open_model(generator)
    if not isinstance(model, GeneratorModel):
        raise InputError(f"generator must be a generator, but {model.path} is a classifier.")
    return model


def _resolve_optional_dataset(dataset: Any) -> str | None:
    return None if dataset is None else resolve_dataset(dataset)
