"""The base class of few-shot generators: encode the inputs once, then decode many samples."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfsgen.data.dataset import Split
from tfsgen.data.episodes import Episode
from tfsgen.layers.noise import sample_normal_in_graph
from tfsgen.layers.ops import shape_of, to_pixels, to_unit_range
from tfsgen.layers.signature import (
    Shapes,
    Signature,
    Tensors,
    add_task_axis,
    check_range,
    remove_task_axis,
)
from tfsgen.models.generator.config import GeneratorConfig
from tfsgen.models.generator.spec import get_max_inputs
from tfsgen.models.model import (
    STRING_VECTOR,
    Engine,
    FeatureCache,
    FewShotModel,
    ParityCase,
    Prepare,
    ValidationResult,
)
from tfsgen.models.spec import SignatureSizes
from tfsgen.utils.errors import InputError
from tfsgen.utils.noise import sample_normal

_GRID_SAMPLE_COUNT = 13  # In each row of the sample grid that training writes.
_CASE_SEED = 7
_CASE_SAMPLE_COUNT = 4


class Synthesizer(FewShotModel):
    """Base class of a model that generates images of a class from a few input images.

    A subclass implements `encode`, `decode`, `train_step`, `test_step`, `compile` and `optimizers`.

    Args:
        config: From `tfsgen.configure`.
        **kwargs: Arguments of `keras.Model`.
    """

    config: GeneratorConfig

    def encode(self, inputs: tf.Tensor) -> Tensors:
        """Computes all that depends on the input images alone.

        Args:
            inputs: float32 [set, input, height, width, channels], in [-1, 1].

        Returns:
            Tensors of shape [set, input, ...], by their names in the exported signatures.
        """
        raise NotImplementedError

    def decode(self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        """Generates one sample for each noise vector.

        Args:
            encoded: The result of `encode`.
            mask: float32 [set, input], 1 for an image and 0 for padding.
            noise: Standard normal values, float32 [set, sample, config.spec.total_noise_size].

        Returns:
            float32 [set * sample, height, width, channels], in [-1, 1].
        """
        raise NotImplementedError

    def call(self, inputs: Episode | Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Generates samples. This is what `predict` returns.

        Args:
            inputs: Either an `Episode` of one-way tasks, which gives one sample for each task, or
                a dict of `images`, [set, input, height, width, channels], uint8 or floats in
                [-1, 1]; `noise`, [set, sample, config.spec.total_noise_size]; and optionally
                `mask`, [set, input].

        Returns:
            float32 [set, sample, height, width, channels], in [-1, 1].
        """
        images, mask, noise = self._unpack_inputs(inputs)
        samples = self.decode(self.encode(images), mask, noise)
        return tf.reshape(samples, [*shape_of(noise)[:2], *shape_of(samples)[1:]])

    def _unpack_inputs(self, inputs: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Validates the argument of `call`, and returns float32 images, mask and noise."""
        if isinstance(inputs, Episode):
            require_one_way(inputs)
            return inputs.support[:, 0], inputs.support_mask[:, 0], inputs.noise
        if not isinstance(inputs, Mapping) or not {"images", "noise"} <= inputs.keys():
            received = f"keys {list(inputs)}" if isinstance(inputs, Mapping) else "no dict"
            raise InputError(
                "inputs must be an Episode, or a dict with the keys 'images' and 'noise', "
                f"got {received}."
            )
        images, noise = inputs["images"], inputs["noise"]
        size = None if self.config.spec.is_resizable else self.config.image.size
        _require_shape("images", images, [None, None, size, size, self.config.image.channels])
        _require_shape("noise", noise, [None, None, self.config.spec.total_noise_size])
        images = to_unit_range(images) if images.dtype == tf.uint8 else tf.cast(images, tf.float32)
        mask = inputs["mask"] if "mask" in inputs else tf.ones(shape_of(images)[:2])
        return images, tf.cast(mask, tf.float32), tf.cast(noise, tf.float32)

    def create_validator(
        self, train: Split, validation: Split, cache: FeatureCache
    ) -> Callable[[int], ValidationResult]:
        """Creates a function that draws a sample grid, and reports no score.

        No cheap score ranks generators reliably, so a run keeps its latest weights.
        """
        generate = self.create_signatures(SignatureSizes())["generate"]
        input_sets = validation.sample_examples(self.config.training.shots, 1)
        mask = np.ones(input_sets.shape[1], np.float32)

        def generate_row(seed: int, images: np.ndarray) -> np.ndarray:
            noise = sample_normal(seed, _GRID_SAMPLE_COUNT, self.config.spec.total_noise_size)
            samples = generate(images=images, mask=mask, noise=noise)["samples"]
            return np.concatenate([images, samples])

        def validate(step: int) -> ValidationResult:
            rows = [generate_row(seed, images) for seed, images in enumerate(input_sets)]
            return ValidationResult({}, rows, len(mask))

        return validate

    def create_signatures(self, sizes: SignatureSizes) -> dict[str, Signature]:
        def encode(inputs: Tensors) -> Tensors:
            encoded = self.encode(tf.expand_dims(to_unit_range(inputs["images"]), 0))
            return {
                name: tf.cast(values, tf.float32)
                for name, values in remove_task_axis(encoded).items()
            }

        def decode(inputs: Tensors) -> Tensors:
            encoded = add_task_axis(inputs, "images")
            mask, noise = encoded.pop("mask"), encoded.pop("noise")
            return {"samples": to_pixels(self.decode(encoded, mask, noise))}

        def generate(inputs: Tensors) -> Tensors:
            return decode(inputs | encode(inputs))

        has_dynamic_size = self.config.spec.is_resizable and not sizes.shots
        size = None if has_dynamic_size else self.config.image.size
        image_shapes: Shapes = {
            "images": ([sizes.shots, size, size, self.config.image.channels], tf.uint8)
        }
        sampling_shapes: Shapes = {
            "mask": ([sizes.shots], tf.float32),
            "noise": ([sizes.batch, self.config.spec.total_noise_size], tf.float32),
        }
        encoder = Signature(encode, lambda: image_shapes, batch_input="images")
        return {
            "generate": Signature(
                generate, lambda: {**image_shapes, **sampling_shapes}, batch_input="noise"
            ),
            "encode": encoder,
            "decode": Signature(
                decode,
                lambda: {**sampling_shapes, **encoder.get_output_shapes()},
                batch_input="noise",
            ),
        }

    def generate_parity_cases(
        self, engine: Engine, sizes: SignatureSizes, requested: SignatureSizes, images: np.ndarray
    ) -> Iterator[ParityCase]:
        input_count = requested.shots or 1
        sample_count = sizes.batch or requested.batch or 1
        inputs = images[np.arange(sizes.shots or input_count) % len(images)]
        sampling_inputs = {
            # At least one of several inputs is padding, so that the mask is exercised.
            "mask": (np.arange(len(inputs)) < max(1, input_count - 1)).astype(np.float32),
            "noise": sample_normal(input_count, sample_count, self.config.spec.total_noise_size),
        }
        encoded = engine("encode", images=inputs)
        samples = engine("decode", **sampling_inputs, **encoded)
        yield ParityCase("generate", {"images": inputs, **sampling_inputs}, samples)
        yield ParityCase("encode", {"images": inputs}, encoded)
        yield ParityCase("decode", sampling_inputs | encoded, samples)

    def create_encoded_signatures(self, prepare: Prepare) -> dict[str, Signature]:
        generate = self.create_signatures(SignatureSizes())["generate"]
        max_count = get_max_inputs(self.config.preprocessing.image_size)

        def generate_encoded(request: Tensors) -> Tensors:
            sample_count = check_range(request["count"], 1, max_count, "count")
            seed = check_range(request["seed"], 0, 2**32 - 1, "seed")
            files = request["image_bytes"]
            input_count = check_range(tf.size(files), 1, max_count, "the number of images")
            images = prepare(files[:input_count])  # The slice makes decoding wait for the check.
            noise = sample_normal_in_graph(seed, sample_count, self.config.spec.total_noise_size)
            outputs = generate.call_inline(
                images=images, mask=tf.ones(tf.shape(images)[:1]), noise=noise
            )
            return {"sample_bytes": tf.ensure_shape(tf.io.encode_png(outputs["samples"]), [None])}

        shapes: Shapes = {
            "image_bytes": STRING_VECTOR,
            "count": ([], tf.int32),
            "seed": ([], tf.int64),
        }
        return {"generate_encoded": Signature(generate_encoded, lambda: shapes)}

    def generate_encoded_parity_cases(
        self, engine: Engine, images: np.ndarray, files: np.ndarray
    ) -> Iterator[ParityCase]:
        noise = sample_normal(_CASE_SEED, _CASE_SAMPLE_COUNT, self.config.spec.total_noise_size)
        mask = np.ones(len(images), np.float32)
        samples = engine("generate", images=images, mask=mask, noise=noise)["samples"]
        request = {
            "image_bytes": files,
            "count": np.array(_CASE_SAMPLE_COUNT, np.int32),
            "seed": np.array(_CASE_SEED),
        }
        yield ParityCase("generate_encoded", request, {"sample_bytes": samples})


def require_one_way(episode: Episode) -> None:
    """Checks that each task of a generator's batch has a single class.

    Args:
        episode: The batch.

    Raises:
        InputError: If the way axis is not of length 1.
    """
    if episode.support.shape[1] != 1:
        raise InputError(
            "A generator takes one-way tasks: support must have the shape [task, 1, shot, "
            f"height, width, channels], got {list(episode.support.shape)}."
        )


def _require_shape(name: str, values: tf.Tensor, expected: list[int | None]) -> None:
    if not values.shape.is_compatible_with(expected):
        raise InputError(f"{name} must have the shape {expected}, got {list(values.shape)}.")
