"""The state that a generator's protocols share: classes, inputs, controls and trained networks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np

from tfsgen.backbones.resnet import ResNet
from tfsgen.data.dataset import Dataset, Split, stack_classes
from tfsgen.evaluation.generation import augmenters
from tfsgen.evaluation.generation.augmenters import Augmenter, ClassicAugmenter
from tfsgen.evaluation.generation.config import EvaluationConfig
from tfsgen.evaluation.generation.inception import Inception
from tfsgen.evaluation.generation.metrics import compute_frechet_distance
from tfsgen.evaluation.generation.probes import SMALL_NET_SIZE, Probe, SmallNet
from tfsgen.inference.classifier import Classifier
from tfsgen.inference.loading import find_model, open_model
from tfsgen.preprocessing.framing import resize_images
from tfsgen.utils.arrays import load_arrays, save_arrays
from tfsgen.utils.files import compute_short_hash, get_cache_directory, read_json, write_json
from tfsgen.utils.messages import log

type Network = Literal["scratch", "resnet", "mobilenet"]  # A low-data classifier's features.
type Encoder = Callable[[np.ndarray], np.ndarray]

MODEL_ROW = "generated"
RESNET_STEPS = 3000
_MIN_PROBE_STEPS, _MAX_PROBE_STEPS, _PROBE_STEPS_PER_CLASS = 300, 3000, 10
_CLASSIC_STRENGTHS = (0.5, 0.75, 1.0, 1.5)
_STRENGTH_FACTORS_ON_SAMPLES = (0.25, 0.5, 1.0)
_FID_STRENGTHS, _FID_TUNING_CLASSES = (0.25, 0.5, 1.0, 2.0), 8
_TUNING_CLASSES, _TUNING_SHOTS, _TUNING_SAMPLES, _TUNING_REPEATS = 20, 5, 192, 3
_CACHE_VERSION = 4  # Raise it when the classic control or a probe's training changes.
_MAX_IMAGES_PER_CLASS = 200  # More would cost time and barely change any metric.


def get_probe_steps(class_count: int) -> int:
    """Training steps that fit that many classes. Every row of a table gets the same number."""
    return min(max(_MIN_PROBE_STEPS, _PROBE_STEPS_PER_CLASS * class_count), _MAX_PROBE_STEPS)


def choose_classes(split: Split, count: int | None, seed: int) -> Split:
    """Samples classes without replacement.

    Args:
        split: The classes to choose from.
        count: The maximum number of classes, or None for all.
        seed: Decides the choice.

    Returns:
        The split with only those classes.
    """
    order = np.random.default_rng(seed).permutation(len(split.names))[:count]
    return split.select([split.names[index] for index in order])


def shuffle_class_rows(split: Split, class_index: int, seed: int) -> np.ndarray:
    """Shuffles a class's images, in an order that does not depend on the split's other classes.

    Args:
        split: The class's split.
        class_index: An index into its names.
        seed: Decides the order.

    Returns:
        int [image], at most 200 rows of `split.images`.
    """
    rng = np.random.default_rng([seed, int(compute_short_hash(split.names[class_index]), 16)])
    return rng.permutation(split.members[class_index])[:_MAX_IMAGES_PER_CLASS]


def _read_shuffled_classes(split: Split, seed: int) -> list[np.ndarray]:
    return [
        split.images[shuffle_class_rows(split, index, seed)] for index in range(len(split.names))
    ]


class EvaluationContext:
    """One evaluation of one generator. Controls and networks are built on first use.

    Args:
        dataset: The whole dataset. Controls are tuned on its validation classes.
        split: The classes to evaluate on.
        config: The protocols and their sizes.
        model: The generator, as an augmenter.
        is_resizable: Whether the generator's samples have the size of its inputs.
    """

    def __init__(
        self,
        dataset: Dataset,
        split: Split,
        config: EvaluationConfig,
        model: Augmenter,
        is_resizable: bool = False,
    ) -> None:
        self.dataset, self.split, self.config, self.model = dataset, split, config, model
        self.spec = dataset.image
        self._is_resizable = is_resizable
        self._probes: dict[tuple[int, int], Probe] = {}

    def split_class(
        self, class_index: int, input_count: int, repeat: int, reserved_count: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns a class's inputs and its other images, each uint8 [image, size, size, channels].

        The last `reserved_count` images are the same in every repeat.
        """
        rows = shuffle_class_rows(self.split, class_index, self.config.seed)
        if repeat:
            self.make_rng(class_index, repeat).shuffle(rows[: len(rows) - reserved_count])
        return self.split.images[rows[:input_count]], self.split.images[rows[input_count:]]

    def make_rng(self, *key: int) -> np.random.Generator:
        """Returns the random stream of the evaluation's seed and `key`."""
        return np.random.default_rng([self.config.seed, *key])

    @cached_property
    def rows(self) -> dict[str, Augmenter]:
        """Each table row's augmenter: the three controls, and the generator."""
        return {
            "copies": augmenters.repeat_inputs,
            "mixup": augmenters.make_mixup(self.config.shots),
            "classic": lambda *arguments: self.classic(*arguments),  # Tuned on its first call.
            MODEL_ROW: self.model,
        }

    @cached_property
    def inception(self) -> Inception:
        """Inception-v3 at the configured resolution."""
        return Inception(self.config.resolution)

    @cached_property
    def downsampled(self) -> EvaluationContext:
        """This evaluation at about 32 px, the input size of the classifier trained from scratch."""
        factor = round(self.spec.size / SMALL_NET_SIZE)
        if not self._is_resizable or factor == 1:
            return self
        spec = replace(self.spec, size=self.spec.size // max(factor, 1))

        def downsample(split: Split) -> Split:
            split = split.limit(_MAX_IMAGES_PER_CLASS)
            return split.compact(lambda rows: resize_images(split.images[rows], spec))

        validation = choose_classes(self.dataset.split("validation"), _TUNING_CLASSES, 0)
        splits = {**self.dataset.splits, "validation": downsample(validation)}
        dataset = replace(self.dataset, image=spec, splits=splits)
        return EvaluationContext(dataset, downsample(self.split), self.config, self.model)

    def get_probe(self, class_count: int, feature_size: int = 0) -> Probe:
        """Returns a linear classifier on features, or a small CNN if `feature_size` is 0."""
        key = feature_size, class_count
        if key not in self._probes:
            network, inputs = (None, feature_size) if feature_size else (SmallNet, self.spec)
            self._probes[key] = Probe(network, inputs, class_count, get_probe_steps(class_count))
        return self._probes[key]

    def get_encoder(self, network: Network) -> Encoder:
        """Returns the function from uint8 images to a low-data classifier's inputs."""
        match network:
            case "scratch":
                return np.asarray
            case "resnet":
                return self._resnet_encoder
            case "mobilenet":
                return self._mobilenet_encoder

    @cached_property
    def untuned_classic(self) -> ClassicAugmenter:
        """The augmentation that the judge and the ResNet-18 train with, whatever the control's."""
        return ClassicAugmenter(self.spec, 1.0)

    @cached_property
    def classic(self) -> ClassicAugmenter:
        """The control, at the strength that most helps a classifier of the validation classes."""
        if self.downsampled is not self:
            return ClassicAugmenter(self.spec, self.downsampled.classic.strength)
        path = self._get_cache_path(f"classic-{self.config.generated}.json")
        if not path.exists():
            log("Tuning classic augmentation on validation classes (once a dataset).")
            write_json(
                path,
                {"strength": self._tune_strength(augmenters.repeat_inputs, _CLASSIC_STRENGTHS)},
            )
        return ClassicAugmenter(self.spec, read_json(path)["strength"])

    @cached_property
    def classic_on_samples(self) -> ClassicAugmenter:
        """The control tuned for generated images, which vary already and so need it no stronger."""
        if isinstance(self.model, augmenters.SampleDirectory):  # It lacks the validation classes.
            return self.classic
        if self.downsampled is not self:
            return ClassicAugmenter(self.spec, self.downsampled.classic_on_samples.strength)
        strengths = [self.classic.strength * factor for factor in _STRENGTH_FACTORS_ON_SAMPLES]
        return ClassicAugmenter(self.spec, self._tune_strength(self.model, strengths))

    @cached_property
    def classic_for_fid(self) -> ClassicAugmenter:
        """The control with the lowest FID on validation classes, at the configured sizes."""
        config = self.config
        split = choose_classes(self.dataset.split("validation"), _FID_TUNING_CLASSES, 0)
        if not split.names or split.sizes.min() < config.shots + 2:
            return self.classic
        path = self._get_cache_path(f"fid-{config.shots}-{config.samples}-{config.resolution}.json")
        if not path.exists():
            strength, jitters_color = self._tune_for_fid(split)
            write_json(path, {"strength": strength, "recolours": jitters_color})
        tuned = read_json(path)
        return ClassicAugmenter(self.spec, tuned["strength"], tuned["recolours"])

    def _tune_for_fid(self, split: Split) -> tuple[float, bool]:
        """Returns the best strength, and whether color jitter then lowers FID further."""
        shots, count = self.config.shots, self.config.samples
        classes = _read_shuffled_classes(split, 0)
        real = [image for images in classes for image in images[shots:]]
        reference, _ = self.inception.summarize(real, keep=True)

        @cache
        def compute_fid(strength: float, jitters_color: bool) -> float:
            augment = ClassicAugmenter(self.spec, strength, jitters_color)
            rng = np.random.default_rng(0)
            samples = (x for images in classes for x in augment("", images[:shots], count, rng))
            return compute_frechet_distance(
                self.inception.summarize(samples, keep=False)[0], reference
            )

        best = min(_FID_STRENGTHS, key=lambda strength: compute_fid(strength, False))
        return best, self.spec.channels == 3 and compute_fid(best, True) < compute_fid(best, False)

    def _tune_strength(self, source: Augmenter, strengths: Sequence[float]) -> float:
        """The strength, applied to the images of `source`, with the best 5-shot accuracy."""
        split = choose_classes(self.dataset.split("validation"), _TUNING_CLASSES, 0)
        shots = min(_TUNING_SHOTS, int(split.sizes.min()) - 1)
        if shots < 1 or len(split.names) < 2:
            return 1.0
        probe, totals = self.get_probe(len(split.names)), dict.fromkeys(strengths, 0.0)
        candidates = [ClassicAugmenter(self.spec, strength) for strength in strengths]
        for seed in range(_TUNING_REPEATS):
            classes, rng = _read_shuffled_classes(split, seed), np.random.default_rng(seed)
            test_set = stack_classes([images[shots:] for images in classes])
            sources = [source("", images[:shots], _TUNING_SAMPLES, rng) for images in classes]
            for augment in candidates:
                augmented = [augment("", x, self.config.generated, rng) for x in sources]
                probe.fit(*stack_classes(augmented), seed=seed)
                totals[augment.strength] += probe.compute_accuracy(*test_set)
        return max(totals, key=totals.__getitem__)

    @cached_property
    def _mobilenet_encoder(self) -> Encoder:
        model = Classifier(open_model(find_model("mobilenet")))

        def encode(images: np.ndarray) -> np.ndarray:
            features = model.embed_pixels(images)
            return np.asarray(features / features.std(1, keepdims=True))

        return encode

    @cached_property
    def _resnet_encoder(self) -> Encoder:
        """ResNet-18, pretrained on the seen classes."""
        seen, path = self.dataset.split("train"), self._get_cache_path("resnet18.npz")
        augment = self.untuned_classic.augment
        network = partial(ResNet, from_scratch=True)
        probe = Probe(network, self.spec, len(seen.names), RESNET_STEPS, augment)
        if not path.exists():
            log("Pretraining ResNet-18 on the seen classes (once a dataset).")
            seen = seen.limit(_MAX_IMAGES_PER_CLASS).compact()
            probe.fit(seen.images, np.repeat(np.arange(len(seen.names)), seen.sizes), seed=0)
            save_arrays(path, {str(i): weight.numpy() for i, weight in enumerate(probe.weights)})
        for index, array in load_arrays(path).items():
            probe.weights[int(index)].assign(array)
        return lambda images: probe.predict(images)[0]

    def _get_cache_path(self, filename: str) -> Path:
        splits = [split.names for split in self.dataset.splits.values()]
        sizes = self.dataset.all_classes.sizes.tolist()
        key = compute_short_hash(_CACHE_VERSION, self.dataset.digest, splits, sizes)
        return get_cache_directory() / "evaluation" / key / filename
