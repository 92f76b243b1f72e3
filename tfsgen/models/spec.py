"""What an architecture declares to training, inference and export.

A config holds data. Its `spec` derives from that data how the model is trained, called and
exported. Neither imports TensorFlow, so that a stored model can run without it.
"""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tfsgen.data.dataset import Split
from tfsgen.data.phases import Phase
from tfsgen.data.sampler import TaskSampler
from tfsgen.utils.errors import InputError, make_unknown_name_error

if TYPE_CHECKING:
    from tfsgen.models.config import Config, DatasetInfo

FINE_TUNING_RATE_DIVISOR = 4
_FINE_TUNING_STEP_DIVISOR = 10
_MIN_STEPS_PER_VALIDATION = 50


class SignatureSizes(NamedTuple):
    """The leading dimensions of a signature.

    None accepts any size. A fixed dimension serves smaller inputs through the mask.

    Attributes:
        ways: The number of classes.
        shots: The number of images in a class, or of a generator's inputs.
        batch: The number of queries, or of samples.
    """

    ways: int | None = None
    shots: int | None = None
    batch: int | None = None


class ArchitectureSpec:
    """Base class of the declarations of one architecture.

    Args:
        config: The config that the declarations are derived from.

    Attributes:
        inference_signatures: The signatures that tfsgen calls. A run stores an ONNX graph of each.
        benchmark_signature: The signature whose latency an export reports.
        threads_per_call: The threads of one inference call. None uses every core.
        min_classes: The minimum class count of the training split, and of the validation split.
    """

    inference_signatures: ClassVar[tuple[str, ...]]
    benchmark_signature: ClassVar[str]
    threads_per_call: ClassVar[int | None] = None
    min_classes: ClassVar[int] = 1

    def __init__(self, config: Config) -> None:
        self.config = config

    @property
    def supports_xla(self) -> bool:
        """Whether XLA compiles the training step and computes correct gradients for it."""
        return True

    @property
    def has_small_ops(self) -> bool:
        """Whether a training op takes less time than waking the threads that would run it."""
        return False

    @property
    def dataset_options(self) -> dict[str, Any]:
        """The keyword arguments with which `load_dataset` returns this model's inputs."""
        return dataclasses.asdict(self.config.image)

    @property
    def phases(self) -> tuple[Phase, ...]:
        """The training phases, in order."""
        raise NotImplementedError

    def get_phase(self, name: str) -> Phase:
        """Returns the training phase called `name`."""
        phases = {phase.name: phase for phase in self.phases}
        if name not in phases:
            raise make_unknown_name_error("phase", name, phases)
        return phases[name]

    def get_evaluation_phase(self, phase: Phase, split: Split) -> Phase:
        """Returns `phase` as it is drawn from the held-out `split`: without augmentation."""
        return dataclasses.replace(phase, augment=())

    def check_dataset(self, train: Split, validation: Split) -> None:
        """Raises an `InputError` if the splits cannot supply the tasks of every phase."""
        train_count, validation_count = len(train.names), len(validation.names)
        if min(train_count, validation_count) < self.min_classes:
            raise InputError(
                f"The dataset has {train_count} classes to train on and {validation_count} to "
                f"validate on, but a {self.config.kind} needs {self.min_classes} of each, or "
                f"{3 * self.min_classes} in all. Add classes, or train on other data: a model "
                "needs no training to adapt to new classes."
            )
        for phase in self.phases:
            if phase.task:
                TaskSampler(train, phase.task)

    def get_fine_tuning_values(self, dataset: DatasetInfo) -> dict[str, Any]:
        """Returns the config fields that change in a run on `dataset` from this model's weights."""
        training = self.config.training
        # In a user's data, orientation or colour may distinguish the classes.
        excluded = () if dataset.is_benchmark else ("flip", "colour")
        return {
            "steps": max(1, training.steps // _FINE_TUNING_STEP_DIVISOR),
            "learning_rate": training.learning_rate / FINE_TUNING_RATE_DIVISOR,
            "augment": [name for name in training.augment if name not in excluded],
        }

    @property
    def validation_limits(self) -> dict[str, int]:
        """The maximum default of each field that sets how much a run of this length validates."""
        return {"validations": max(1, self.config.training.steps // _MIN_STEPS_PER_VALIDATION)}

    def get_static_sizes(self, max_ways: int, max_shots: int) -> SignatureSizes:
        """Returns the dimensions of a fixed-shape export for the requested limits."""
        raise NotImplementedError

    def get_manifest_entries(self) -> dict[str, Any]:
        """Returns the JSON values that a caller of the exported signatures needs."""
        raise NotImplementedError
