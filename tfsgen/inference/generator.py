"""Generates with any engine: it encodes the inputs once, and decodes many samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from tfsgen.data.inputs import Images, list_examples
from tfsgen.inference.engines import choose_batch_size
from tfsgen.inference.loading import StoredModel
from tfsgen.models.generator.config import GeneratorConfig
from tfsgen.models.generator.spec import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE, get_max_inputs
from tfsgen.preprocessing.decoding import ImageLike
from tfsgen.preprocessing.framing import resize_images
from tfsgen.preprocessing.loading import read_min_dimension
from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.preprocessing.white_levels import fit_white_levels
from tfsgen.utils import noise
from tfsgen.utils.errors import InputError, require_at_least
from tfsgen.utils.parallel import iter_batches, parallel_map

_SIZE_PROBE_COUNT = 32
_MAX_INPUTS_PER_SAMPLE = 16  # A call reads all inputs, so it decodes more samples for more inputs.
_CALLS_PER_DRAW = 16  # Noise is drawn for many calls at once.
_TENSORFLOW_CALLS = 3  # At once. Its pool has the threads, and further calls fill their gaps.


class Generator:
    """The inference half of a `GeneratorModel`."""

    def __init__(self, stored: StoredModel) -> None:
        self.stored, self.config = stored, cast(GeneratorConfig, stored.config)

    def generate(
        self, images: Images, count: int = 64, seed: int = 0, size: int | None = None
    ) -> np.ndarray:
        """Makes new images of the class that `images` show.

        Args:
            images: Paths, a directory, PIL images or arrays: 1 to 1,024 of one class.
            count: How many to make.
            seed: Sample i depends on the inputs, the seed and i, not on `count`.
            size: Their height and width, 16 to 512 pixels. By default the inputs' own for photos,
                up to 512, and the model's for drawings.

        Returns:
            uint8 [count, height, width, channels].
        """
        return self.generate_from_pixels(self.prepare(images, size), count, seed)

    def generate_batches(
        self, images: Images, count: int, seed: int = 0, size: int | None = None
    ) -> Iterator[np.ndarray]:
        """`generate`, for more images than memory holds.

        Args:
            images: As for `generate`.
            count: How many to make in all.
            seed: As for `generate`.
            size: As for `generate`.

        Returns:
            An iterator of uint8 [image, height, width, channels].
        """
        return self.generate_batches_from_pixels(self.prepare(images, size), count, seed)

    def generate_from_pixels(self, inputs: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
        """Generates from preprocessed inputs.

        Args:
            inputs: uint8 [input, size, size, channels], at any size.
            count: The number of samples.
            seed: As for `generate`.

        Returns:
            uint8 [count, height, width, channels].
        """
        return np.concatenate(list(self.generate_batches_from_pixels(inputs, count, seed)))

    def generate_batches_from_pixels(
        self, inputs: np.ndarray, count: int, seed: int
    ) -> Iterator[np.ndarray]:
        """Yields the result of `generate_from_pixels` in batches."""
        require_at_least("count", count, 1)
        config, engine = self.config, self.stored.engine
        size = inputs.shape[1] if config.spec.is_resizable else config.preprocessing.image_size
        inputs = resize_images(inputs, replace(config.image, size=size))
        batch_size = max(choose_batch_size(engine, size), len(inputs) // _MAX_INPUTS_PER_SAMPLE)
        map_calls = partial(parallel_map, threads=None if engine.threads else _TENSORFLOW_CALLS)
        parts = list(
            map_calls(lambda x: engine("encode", images=x), iter_batches(inputs, batch_size))
        )
        encoded = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        mask = np.ones(len(inputs), np.float32)

        def iter_noise() -> Iterator[np.ndarray]:
            block_size = _CALLS_PER_DRAW * batch_size
            for start in range(0, count, block_size):
                row_count = min(block_size, count - start)
                block = noise.sample_normal(seed, row_count, config.spec.total_noise_size, start)
                yield from iter_batches(block, batch_size)

        def decode(noise_batch: np.ndarray) -> np.ndarray:
            return engine("decode", mask=mask, noise=noise_batch, **encoded)["samples"]

        yield from map_calls(decode, iter_noise())

    def prepare(self, images: Images, size: int | None = None) -> np.ndarray:
        """Returns one class's inputs as uint8 [input, size, size, channels]."""
        return self.preprocess_classes(
            {"": list_examples(images, self.config.preprocessing.channels)}, size
        )[""]

    def preprocess_classes(
        self, classes: Mapping[str, Any], size: int | None
    ) -> dict[str, np.ndarray]:
        """Preprocesses the inputs of several classes, at one size and on one scale.

        Args:
            classes: Each label's list of paths, PIL images or arrays.
            size: As for `generate`.

        Returns:
            Each label's uint8 [input, size, size, channels].
        """
        sources = [source for members in classes.values() for source in members]
        size = self._choose_size(sources, size)
        for members in classes.values():
            if not 1 <= len(members) <= (limit := get_max_inputs(size)):
                raise InputError(
                    f"Expected 1 to {limit:,} images of one class at a size of {size}, got "
                    f"{len(members)}."
                )
        spec = fit_white_levels(replace(self.config.image, size=size), sources)
        return {label: preprocess_images(members, spec) for label, members in classes.items()}

    def _choose_size(self, sources: Sequence[ImageLike], requested: int | None) -> int:
        size = requested
        if size is None and self.config.spec.keeps_input_size and len(sources):
            probes = sources[:: 1 + len(sources) // _SIZE_PROBE_COUNT]
            median = np.median([read_min_dimension(source) for source in probes])
            size = int(np.clip(median, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE))
        return self.config.spec.get_resized_config(size).image.size

    def generate_beside_inputs(
        self, inputs: np.ndarray, input_count: int, sample_count: int, seed: int
    ) -> np.ndarray:
        """Returns the first `input_count` preprocessed inputs, and then `sample_count` samples."""
        return np.concatenate(
            [inputs[:input_count], self.generate_from_pixels(inputs, sample_count, seed)]
        )


@dataclass(frozen=True)
class SupportAugmenter:
    """Generates `count` more examples of a class, for a classifier's support set."""

    generator: Generator
    count: int

    def __post_init__(self) -> None:
        require_at_least("generated", self.count, 1)

    def __call__(self, examples: Images) -> np.ndarray:
        return self.generator.generate(examples, self.count)
