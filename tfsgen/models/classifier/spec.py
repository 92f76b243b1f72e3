"""What a classifier's architecture declares to training, inference and export."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, ClassVar

from tfsgen.backbones import is_pretrained_network, uses_reduced_precision
from tfsgen.data.dataset import Split
from tfsgen.data.phases import Phase, TaskShape
from tfsgen.data.sampler import QUERIES, TaskSampler
from tfsgen.models.spec import FINE_TUNING_RATE_DIVISOR, ArchitectureSpec, SignatureSizes
from tfsgen.utils.errors import InputError

if TYPE_CHECKING:
    from tfsgen.models.classifier.config import ClassifierConfig, TwoPhaseConfig
    from tfsgen.models.config import DatasetInfo

MAX_CLASSES = 1024
COMPARISONS_PER_CALL = 2**15  # Of a query with a reference. It bounds the memory of one call.
_MIN_STEPS_PER_VALIDATION = 250
_MIN_VALIDATION_EPISODES = 50


class ClassifierSpec(ArchitectureSpec):
    """The declarations of a classifier that trains on episodes only.

    Attributes:
        samples_weights: Whether training samples the metric's weights from a generated
            distribution. An evaluation report then plots such samples.
        max_support_rows: The maximum of ways x shots in a padded support set. Above it, examples
            are merged: a row is their mean, and its mask is their count.
        reference_mask_name: The task-state tensor that has one element for each reference that a
            query is compared with, if the memory of a call grows with their number.
    """

    config: ClassifierConfig

    inference_signatures = ("embed", "adapt_features", "classify_features")
    benchmark_signature = "classify"
    min_classes = 2
    samples_weights: ClassVar[bool] = False
    max_support_rows: ClassVar[int] = 2**30
    reference_mask_name: ClassVar[str | None] = None

    @property
    def fixed_ways(self) -> int | None:
        """The only class count that the model accepts, or None if it accepts any."""
        return None

    @property
    def max_pairs(self) -> float:
        """The maximum number of ordered pairs of support images from different classes."""
        return math.inf

    @property
    def uses_class_means(self) -> bool:
        """Whether a class's mean, with its count as the mask, is equivalent to its examples."""
        return False

    @property
    def uses_shot_counts(self) -> bool:
        """Whether the logits depend on each class's number of examples."""
        return False

    @property
    def main_features(self) -> slice:
        """The features of the last layer, without any of intermediate layers or of regions."""
        return slice(None)

    @property
    def feature_cache_key(self) -> str | None:
        """Identifies the embedding function, or is None if training changes it."""
        return None

    @property
    def task_noise_size(self) -> int:
        """The number of normal values that training draws for each class of a task."""
        return 0

    @property
    def phases(self) -> tuple[Phase, ...]:
        training = self.config.training
        task = TaskShape(
            training.ways,
            training.shots,
            training.queries,
            training.vary_shots,
            unequal_shots=self.uses_shot_counts,
        )
        episodes = Phase(
            "episodes",
            start=0,
            stop=training.steps,
            batch_size=training.batch_size,
            task=task,
            seed=training.seed,
            augment=training.augment,
            noise_size=self.task_noise_size,
        )
        return (episodes,)

    def get_validation_tasks(self, split: Split) -> list[TaskShape]:
        """Returns the training task's shapes, reduced where possible to what `split` can supply."""
        training = self.config.training
        max_shots = max(1, min(training.shots, int(split.sizes.min()) - 1))
        shot_counts = sorted({1, max_shots}) if training.vary_shots else [training.shots]
        ways = self._clip_ways(len(split.names))
        return [TaskShape(ways, shots, QUERIES) for shots in shot_counts]

    def get_evaluation_phase(self, phase: Phase, split: Split) -> Phase:
        task = phase.task and dataclasses.replace(
            phase.task, ways=self._clip_ways(len(split.names))
        )
        return dataclasses.replace(super().get_evaluation_phase(phase, split), task=task)

    def _clip_ways(self, class_count: int) -> int:
        return self.fixed_ways or max(2, min(self.config.training.ways, class_count))

    def check_dataset(self, train: Split, validation: Split) -> None:
        super().check_dataset(train, validation)
        for shape in self.get_validation_tasks(validation):
            TaskSampler(validation, shape)

    def check_task_size(self, ways: int, shots: int) -> None:
        """Raises an `InputError` unless the model accepts `ways` classes of `shots` examples."""
        if not 2 <= ways <= MAX_CLASSES:
            raise InputError(f"A task needs from 2 to {MAX_CLASSES:,} classes, got {ways}.")
        if self.fixed_ways not in (None, ways):
            raise InputError(
                f"This model takes exactly {self.fixed_ways} classes, got {ways}. Train with "
                f"--ways={ways}, or with the default or quick preset, which take any number."
            )
        pair_count = shots * shots * ways * (ways - 1)
        if pair_count > self.max_pairs:
            raise InputError(
                f"{ways} classes of up to {shots} images make {pair_count:,} pairs, and this model "
                f"takes {self.max_pairs:,}. Use fewer images, or the default or quick preset."
            )

    def get_fine_tuning_values(self, dataset: DatasetInfo) -> dict[str, Any]:
        return super().get_fine_tuning_values(dataset) | {"ways": self._clip_ways(dataset.classes)}

    @property
    def validation_limits(self) -> dict[str, int]:
        steps = self.config.training.steps
        return {
            "validations": max(1, steps // _MIN_STEPS_PER_VALIDATION),
            "validation_episodes": max(_MIN_VALIDATION_EPISODES, steps // 2),
        }

    def get_static_sizes(self, max_ways: int, max_shots: int) -> SignatureSizes:
        return SignatureSizes(self.fixed_ways or max_ways, max_shots, 1)

    def get_manifest_entries(self) -> dict[str, Any]:
        return {"ways": self.fixed_ways}


class TwoPhaseSpec(ClassifierSpec):
    """The declarations of a classifier whose backbone is pretrained before the episodes."""

    config: TwoPhaseConfig

    @property
    def uses_stroke_network(self) -> bool:
        """Whether the backbone is the one for drawings, which has a contrastive loss."""
        return self.config.model.network == "strokes"

    @property
    def pretrain_steps(self) -> int:
        """The length of the first phase."""
        return int(self.config.training.steps * self.config.training.pretrain_fraction)

    @property
    def has_frozen_backbone(self) -> bool:
        """Whether the backbone's weights are constant while the head trains."""
        return bool(self.pretrain_steps or self.config.model.backbone_digest)

    @property
    def supports_xla(self) -> bool:
        # A user's model can contain any op. XLA has no kernel for a random rotation, and its
        # gradient of a bilinear resize is wrong unless the ratio is an integer.
        return self.config.model.network != "keras"

    @property
    def dataset_options(self) -> dict[str, Any]:
        # CIFAR would take 9 GB at a backbone's input size, so it is resized batch by batch.
        resizes_batches = self.config.model.backbone_digest and self.config.training.cached_images
        return super().dataset_options | {"keep_benchmark_size": bool(resizes_batches)}

    @property
    def uses_shot_counts(self) -> bool:
        return self.config.model.shot_aware

    @property
    def main_features(self) -> slice:
        model = self.config.model
        return slice(model.widths[-1] if is_pretrained_network(model.network) else None)

    @property
    def feature_cache_key(self) -> str | None:
        model = self.config.model
        if not model.backbone_digest or uses_reduced_precision(model.architecture):
            return None
        return repr(
            (model.backbone_digest, model.architecture, self.config.image.plain, model.mirror)
        )

    @property
    def phases(self) -> tuple[Phase, ...]:
        training = self.config.training
        episodes = dataclasses.replace(super().phases[0], start=self.pretrain_steps)
        pretrain = Phase(
            "pretrain",
            start=0,
            stop=episodes.start,
            batch_size=training.pretrain_batch_size,
            task=None,
            seed=training.seed,
            augment=training.augment,
            quarter_turns=training.quarter_turn_classes,
            contrasts=self.uses_stroke_network,
        )
        return (pretrain, episodes) if self.pretrain_steps else (episodes,)

    def get_fine_tuning_values(self, dataset: DatasetInfo) -> dict[str, Any]:
        training = self.config.training
        return super().get_fine_tuning_values(dataset) | {
            "pretrain_learning_rate": training.pretrain_learning_rate / FINE_TUNING_RATE_DIVISOR,
            "muon_learning_rate": training.muon_learning_rate / FINE_TUNING_RATE_DIVISOR,
            "mirror": self.config.model.mirror and dataset.is_benchmark,
        }
