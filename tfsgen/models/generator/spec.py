"""What a generator's architecture declares to training, inference and export."""

from typing import TYPE_CHECKING, Any, ClassVar

from tfsgen.data.phases import Phase, TaskShape
from tfsgen.models.spec import ArchitectureSpec, SignatureSizes
from tfsgen.utils import noise
from tfsgen.utils.errors import InputError

if TYPE_CHECKING:
    from tfsgen.models.generator.config import GeneratorConfig

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 16, 512
_MAX_INPUTS = 1024
_MAX_EXACT_FLOAT32_INTEGER = 2**24
# A fixed-shape export decodes a batch of samples up to this image size, and one sample above it.
_STATIC_BATCH_SIZE, _MAX_BATCHED_IMAGE_SIZE = 8, 128


def get_max_inputs(image_size: int) -> int:
    """Limits a generator's inputs, so that a float32 can index each of their pixels exactly.

    Args:
        image_size: The inputs' height and width, in pixels.

    Returns:
        The maximum number of inputs.
    """
    return min(_MAX_INPUTS, _MAX_EXACT_FLOAT32_INTEGER // image_size**2)


class GeneratorSpec(ArchitectureSpec):
    """The declarations of a generator. It trains on one-way episodes, whose support is its input.

    Attributes:
        is_resizable: Whether it accepts inputs of any size, and generates samples of that size.
        keeps_input_size: Whether the size of the input files is the default size of its samples.
    """

    config: GeneratorConfig

    inference_signatures = ("encode", "decode")
    benchmark_signature = "decode"
    threads_per_call = 1  # Its ops are too small to parallelize, so each core decodes a batch.
    is_resizable: ClassVar[bool] = False
    keeps_input_size: ClassVar[bool] = False

    @property
    def total_noise_size(self) -> int:
        """The number of normal values that determine one sample."""
        return self.config.model.noise_size

    @property
    def target_count(self) -> int:
        """The number of images of the class that training needs in addition to the inputs."""
        return 0

    @property
    def dataset_options(self) -> dict[str, Any]:
        return super().dataset_options | {"for_generation": True}

    @property
    def phases(self) -> tuple[Phase, ...]:
        training = self.config.training
        adversarial = Phase(
            "adversarial",
            start=0,
            stop=training.steps,
            batch_size=training.batch_size,
            task=TaskShape(1, training.shots, self.target_count, training.vary_shots),
            seed=training.seed,
            augment=training.augment,
            noise_size=self.total_noise_size,
        )
        return (adversarial,)

    def get_resized_config(self, size: int | None) -> GeneratorConfig:
        """Returns the config of the same weights for images of `size` pixels, or unchanged."""
        image_size = self.config.preprocessing.image_size
        if size is None or size == image_size:
            return self.config
        if not self.is_resizable:
            raise InputError(
                f"size must be {image_size} for this model, got {size}. Omit the size, or use a "
                "ready model or the default preset."
            )
        if not MIN_IMAGE_SIZE <= size <= MAX_IMAGE_SIZE:
            raise InputError(f"size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}, got {size}.")
        return self.config.replace(image_size=size)

    def get_static_sizes(self, max_ways: int, max_shots: int) -> SignatureSizes:
        image_size = self.config.preprocessing.image_size
        batch_size = _STATIC_BATCH_SIZE if image_size <= _MAX_BATCHED_IMAGE_SIZE else 1
        return SignatureSizes(None, min(max_shots, get_max_inputs(image_size)), batch_size)

    def get_manifest_entries(self) -> dict[str, Any]:
        # A port of the noise algorithm can check itself against these values.
        seed, image_index = 7, 2
        values = noise.sample_normal(seed, 1, 4, image_index)[0].tolist()
        return {
            "noise": {
                "algorithm": noise.ALGORITHM,
                "size": self.total_noise_size,
                "test_vector": {"seed": seed, "image": image_index, "values": values},
            }
        }
