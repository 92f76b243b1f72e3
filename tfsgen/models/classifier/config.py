"""The base configs of classifiers, and the preset values that DAM and ProtoNet have in common."""

import dataclasses
import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from tfsgen.backbones import NETWORKS
from tfsgen.data.phases import Augmentation
from tfsgen.models.classifier.spec import ClassifierSpec, TwoPhaseSpec
from tfsgen.models.config import (
    Config,
    DatasetInfo,
    Fraction,
    ModelConfig,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Schedule,
    TrainingConfig,
)
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils.errors import InputError, make_unknown_name_error


@dataclass(frozen=True, kw_only=True)
class ClassifierTrainingConfig(TrainingConfig):
    """Episodic training. The defaults are those of the DAM paper."""

    steps: PositiveInt = 30_000  # 120 epochs of 1,000 tasks, at four tasks a step.
    batch_size: PositiveInt = 4
    ways: Annotated[int, 2, math.inf] = 5
    shots: PositiveInt = 1
    queries: PositiveInt = 15
    augment: tuple[Augmentation, ...] = ("rotate",)
    learning_rate: PositiveFloat = 1e-3
    schedule: Schedule = "staircase"
    validations: PositiveInt = 20
    validation_episodes: PositiveInt = 400
    calibrate: bool = False


@dataclass(frozen=True, kw_only=True)
class ClassifierModelConfig(ModelConfig):
    """A convolutional backbone. The defaults are those of the DAM paper."""

    widths: tuple[PositiveInt, ...] = (64, 64, 64, 64)
    residual_blocks: tuple[NonNegativeInt, ...] = (0, 0, 0, 0)
    pool_before_norm: bool = False
    last_pool: bool = True
    expansion: NonNegativeInt = 0  # The width of a final 1x1 convolution, or 0 for none.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.widths or len(self.widths) != len(self.residual_blocks):
            raise InputError(
                f"widths {self.widths} and residual_blocks {self.residual_blocks} "
                "need one entry for each stage of the backbone."
            )


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig(Config):
    """Base config of a classifier that trains on episodes only.

    Attributes:
        head_class_path: The head's class as "module:Class". It is imported on first use.
    """

    kind = "classifier"
    model_class_path = "tfsgen.models.classifier.model:FewShotClassifier"
    head_class_path: ClassVar[str]
    spec = cached_property(ClassifierSpec)

    training: ClassifierTrainingConfig
    model: ClassifierModelConfig

    @property
    def head_class(self) -> Any:
        """The class of the head. Reading it imports TensorFlow."""
        return pkgutil.resolve_name(self.head_class_path)


@dataclass(frozen=True, kw_only=True)
class TwoPhaseTrainingConfig(ClassifierTrainingConfig):
    """Backbone pretraining on the training classes, then episodic training of the head."""

    steps: PositiveInt = 20_000
    batch_size: PositiveInt = 8
    shots: PositiveInt = 5
    vary_shots: bool = True
    queries: PositiveInt = 6
    learning_rate: PositiveFloat = 3e-3
    schedule: Schedule = "cosine"
    validations: PositiveInt = 3
    calibrate: bool = True

    pretrain_fraction: Fraction = 0.8
    pretrain_batch_size: PositiveInt = 128
    pretrain_learning_rate: PositiveFloat = 4e-3
    weight_decay: NonNegativeFloat = 0.05
    muon_learning_rate: NonNegativeFloat = 0.02  # Above 0, Muon pretrains the inner kernels.
    muon_weight_decay: NonNegativeFloat = 0.1
    label_smoothing: Fraction = 0.0
    quarter_turn_classes: bool = True
    # Above 0, the head trains on the precomputed features of this many images of each class.
    cached_images: NonNegativeInt = 200


@dataclass(frozen=True, kw_only=True)
class TwoPhaseModelConfig(ClassifierModelConfig):
    """A built-in, pretrained or user-defined backbone with pooled features."""

    widths: tuple[PositiveInt, ...] = (64, 128, 192, 256)
    residual_blocks: tuple[NonNegativeInt, ...] = (0, 1, 1, 0)
    pool_before_norm: bool = True
    last_pool: bool = False
    expansion: NonNegativeInt = 640
    mirror: bool = False  # Average the features of an image and of its horizontal flip.

    # `train`'s `backbone` argument determines these four, `widths` and `residual_blocks`.
    backbone: str = ""
    network: str = "conv"  # A key of `tfsgen.backbones.NETWORKS`.
    architecture: str = ""  # A user's Keras model, as JSON.
    backbone_digest: str = ""  # The ID of the backbone's weights, if they are frozen.

    shot_aware: bool = True  # A class's logit has a scale and a bias for its number of shots.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.network not in NETWORKS:
            raise make_unknown_name_error("network", self.network, NETWORKS)


@dataclass(frozen=True, kw_only=True)
class TwoPhaseConfig(ClassifierConfig):
    """Base config of a classifier whose backbone is pretrained before the episodes."""

    spec = cached_property(TwoPhaseSpec)

    training: TwoPhaseTrainingConfig
    model: TwoPhaseModelConfig

    def __post_init__(self) -> None:
        model, training = self.model, self.training
        if model.backbone_digest and training.pretrain_fraction:
            raise InputError(
                "pretrain_fraction must be 0 with a frozen backbone, "
                f"got {training.pretrain_fraction}."
            )
        if model.network == "strokes" and (model.mirror or training.label_smoothing):
            raise InputError(
                "network=strokes takes neither mirror nor label_smoothing, got "
                f"mirror={model.mirror} and label_smoothing={training.label_smoothing}. Leave them "
                "out, or add --set=network=conv."
            )

    @property
    def image(self) -> ImageSpec:
        # The pretrained backbones were trained with bicubic resizing. DINOv2 loses 6 points on
        # CIFAR with bilinear upsampling.
        resize_filter: Literal["bicubic", "bilinear"]
        resize_filter = "bicubic" if self.model.backbone else "bilinear"
        return dataclasses.replace(super().image, filter=resize_filter)


_FROZEN_BACKBONE_VALUES = {
    "steps": 1_500,
    "pretrain_fraction": 0,
    "augment": (),
    "cached_images": 50,
}
_STROKE_VALUES = {
    "network": "strokes",
    "augment": ("bend",),
    "steps": 18_000,
    "pretrain_fraction": 0.95,
    "widths": (32, 64, 128, 160),
    "residual_blocks": (0, 1, 1, 1),
    "expansion": 32,
}
_QUICK_VALUES = {
    "steps": 6_000,
    "widths": (32, 64, 128, 128),
    "expansion": 384,
    "muon_weight_decay": 0.15,
}
_QUICK_STROKE_VALUES = {
    "steps": 2_000,
    "pretrain_fraction": 0.8,
    "widths": (24, 48, 96, 96),
    "residual_blocks": (0, 1, 1, 0),
}


def get_default_values(dataset: DatasetInfo, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Computes the `default` preset of a `TwoPhaseConfig`.

    Args:
        dataset: The properties of the training split.
        overrides: The fields that the user or the backbone set.

    Returns:
        The fields that differ from the config's defaults.
    """
    # In a user's photos, orientation may distinguish the classes. Colour jitter lowers validation
    # accuracy.
    photo_augmentations = ("shift", "flip") if dataset.is_benchmark else ("shift",)
    augment = ("affine",) if dataset.image.channels == 1 else photo_augmentations
    values = {"augment": augment, "ways": max(2, min(5, dataset.classes))}
    if overrides.get("backbone_digest"):
        return values | _FROZEN_BACKBONE_VALUES
    default_network = "strokes" if dataset.image.fit == "ink" else "conv"
    if overrides.get("network", default_network) == "strokes":
        return _STROKE_VALUES | {"ways": max(2, min(10, dataset.classes))}
    # Averaging with the flipped image helps only a backbone that was trained with flips.
    return values | {"mirror": "flip" in str(overrides.get("augment", augment))}


def get_quick_values(dataset: DatasetInfo, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Computes the `quick` preset of a `TwoPhaseConfig`, as `get_default_values` does `default`."""
    values = get_default_values(dataset, overrides)
    if values.get("network") == "strokes":
        return values | _QUICK_STROKE_VALUES
    return _QUICK_VALUES | values
