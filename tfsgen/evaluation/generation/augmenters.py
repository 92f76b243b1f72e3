"""The rows of every table: ways to turn a class's few inputs into many images."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfsgen.data.augment import augment
from tfsgen.data.reader import ClassFiles, read_classes
from tfsgen.inference.generator import Generator
from tfsgen.layers.ops import to_pixels, to_unit_range
from tfsgen.layers.warp import CONTROL_GRID_SIZE, warp_images
from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils.errors import InputError
from tfsgen.utils.paths import make_label_paths

# (class name, uint8 [input, size, size, channels], count, rng) -> uint8 [count, ...]
type Augmenter = Callable[[str, np.ndarray, int, np.random.Generator], np.ndarray]

_ELASTIC_STDDEV = 0.02  # Of a control point at strength 1, as a fraction of the image size.
_SAMPLES_PER_SUBSET = 64


def repeat_inputs(
    name: str, inputs: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """The control that repeats its inputs.

    Args:
        name: The class's name. Unused.
        inputs: uint8 [input, size, size, channels].
        count: The number of images to return.
        rng: Unused.

    Returns:
        uint8 [count, size, size, channels].
    """
    return inputs[np.arange(count) % len(inputs)]


def make_mixup(shots: int) -> Augmenter:
    """Returns the control that blends `shots` inputs, with weights uniform on the simplex."""

    def blend(name: str, inputs: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        blended_count = min(shots, len(inputs))
        weights = np.zeros((count, len(inputs)), np.float32)
        weights[:, :blended_count] = rng.dirichlet(np.ones(blended_count), count)
        blends = np.tensordot(rng.permuted(weights, axis=1), inputs.astype(np.float32), 1)
        return np.asarray(np.rint(blends), np.uint8)

    return blend


class ClassicAugmenter:
    """Affine and elastic warps for grey images; rotated crops, flips and color jitter for RGB."""

    def __init__(self, spec: ImageSpec, strength: float, jitters_color: bool = True) -> None:
        self.strength = strength
        # Grey images are taken for drawings: a mirrored character is another character.
        for_photos = ("crop", "flip", "colour") if jitters_color else ("crop", "flip")
        self._operations = ("affine",) if spec.channels == 1 else for_photos
        self._augment_pixels = tf.function(
            lambda pixels, seed: to_pixels(self.augment(to_unit_range(pixels), seed)),
            input_signature=[
                tf.TensorSpec([None, *spec.shape], tf.uint8),
                tf.TensorSpec([2], tf.int32),
            ],
            autograph=False,
        )

    def augment(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Augments float32 [image, size, size, channels] in [-1, 1], with an int32 [2] seed."""
        images = augment(images, self._operations, seed, strength=self.strength)
        if "affine" in self._operations:
            field = tf.random.stateless_normal(
                [tf.shape(images)[0], CONTROL_GRID_SIZE * CONTROL_GRID_SIZE, 2], ~seed
            )
            images = warp_images(images, field * _ELASTIC_STDDEV * self.strength)
        return images

    def __call__(
        self, name: str, inputs: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        seed = rng.integers(2**30, size=2, dtype=np.int32)
        return np.asarray(self._augment_pixels(repeat_inputs(name, inputs, count, rng), seed))


def wrap_generator(generator: Generator, shots: int) -> Augmenter:
    """Wraps a generator as an augmenter.

    Args:
        generator: The model.
        shots: The inputs that it sees at once. Of more, each batch of samples gets a subset.

    Returns:
        A function of (class name, uint8 inputs, count, rng) that returns uint8 samples.
    """

    def generate(name: str, inputs: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        batch_size = count if len(inputs) <= shots else _SAMPLES_PER_SUBSET
        # Subsets come in turn from a shuffled cycle, so that every input is used equally.
        cycle, offsets = rng.permutation(len(inputs)), np.arange(min(shots, len(inputs)))
        batches = []
        for index, start in enumerate(range(0, count, batch_size)):
            subset = inputs[np.take(cycle, index * shots + offsets, mode="wrap")]
            seed = int(rng.integers(2**32))
            batches.append(
                generator.generate_from_pixels(subset, min(batch_size, count - start), seed)
            )
        return np.concatenate(batches)

    return generate


class SampleDirectory:
    """An augmenter that reads another generator's samples, from one directory a class."""

    def __init__(self, path: Path, names: tuple[str, ...], spec: ImageSpec) -> None:
        classes = read_classes(path)
        found = dict(zip(make_label_paths(classes, nested=False), classes.values(), strict=True))
        self.files: ClassFiles = {}
        for name, directory in zip(names, make_label_paths(names, nested=False), strict=True):
            # An enlarged dataset from `generate` also holds the inputs, which are not samples.
            files = found.pop(directory, [])
            if samples := [file for file in files if not Path(file).name.startswith("real_")]:
                self.files[name] = samples
        if found:
            raise InputError(
                f"{path / next(iter(found))} is not a class of this split, as {names[0]} is. "
                "--save_inputs writes the class directories to generate from."
            )
        self.min_count = min(map(len, self.files.values()), default=0)
        self._spec = spec.plain

    def __call__(
        self, name: str, inputs: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        return preprocess_images(self.files[name][:count], self._spec)
