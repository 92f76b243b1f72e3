"""The configs and declarations of DAM's three architectures."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tfsgen.backbones import is_pretrained_network
from tfsgen.models.classifier.config import (
    ClassifierConfig,
    ClassifierModelConfig,
    TwoPhaseConfig,
    TwoPhaseModelConfig,
)
from tfsgen.models.classifier.spec import ClassifierSpec, TwoPhaseSpec
from tfsgen.models.config import NonNegativeInt, PositiveInt
from tfsgen.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class PaperModelConfig(ClassifierModelConfig):
    """The published network. The switches are the ablations of the paper's Table 3."""

    noise_size: PositiveInt = 64  # The size of a class code, and the encoder's width.
    cross_class_pairs: bool = True
    data_variance: bool = True
    multimodal: bool = True
    attention: bool = True
    metric: Literal["attentive", "matching"] = "attentive"
    metric_filters: PositiveInt = 64


class PaperSpec(ClassifierSpec):
    config: PaperConfig

    samples_weights = True
    reference_mask_name = "reference_mask"
    max_pairs = 50_000  # Eq. 1 has K^2 N (N - 1) pairs.

    @property
    def fixed_ways(self) -> int:
        # Eq. 3 concatenates the class codes, so the layer sizes depend on their number.
        return self.config.training.ways

    @property
    def task_noise_size(self) -> int:
        return self.config.model.noise_size


@dataclass(frozen=True, kw_only=True)
class PaperConfig(ClassifierConfig):
    """DAM as published."""

    design = "paper"
    model_class_path = "tfsgen.models.dam.model:DAM"
    head_class_path = "tfsgen.models.dam.paper:PaperHead"
    spec = cached_property(PaperSpec)

    model: PaperModelConfig


@dataclass(frozen=True, kw_only=True)
class MemoryModelConfig(TwoPhaseModelConfig):
    noise_size: PositiveInt = 32  # The size of a class code.
    memory: PositiveInt = 128  # The number of base-class means that the head stores.


class MemorySpec(TwoPhaseSpec):
    config: MemoryConfig

    samples_weights = True
    reference_mask_name = "reference_mask"
    uses_class_means = True

    @property
    def task_noise_size(self) -> int:
        return self.config.model.noise_size


@dataclass(frozen=True, kw_only=True)
class MemoryConfig(TwoPhaseConfig):
    """DAM with a generated cosine metric on prototypes, and a base-class memory."""

    design = "memory"
    model_class_path = "tfsgen.models.dam.model:DAM"
    head_class_path = "tfsgen.models.dam.memory:MemoryHead"
    spec = cached_property(MemorySpec)

    model: MemoryModelConfig


@dataclass(frozen=True, kw_only=True)
class RidgeModelConfig(TwoPhaseModelConfig):
    noise_size: PositiveInt = 32  # The width of the network that generates the metric.
    memory: NonNegativeInt = 128  # The number of base-class means that the head stores.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory and is_pretrained_network(self.network):
            raise InputError(
                f"memory must be 0 with a ready backbone, got {self.memory}. Only --preset=memory "
                "has a memory there."
            )


class RidgeSpec(TwoPhaseSpec):
    max_support_rows = 4096  # The solver's cost is quadratic in the rows.

    @property
    def feature_cache_key(self) -> str | None:
        # On a ready backbone, this architecture has features from several layers.
        backbone_key = super().feature_cache_key
        return backbone_key and f"{backbone_key} in blocks"


@dataclass(frozen=True, kw_only=True)
class RidgeConfig(TwoPhaseConfig):
    """The default DAM: ridge regression under a generated metric."""

    design = "ridge"
    model_class_path = "tfsgen.models.dam.model:DAM"
    head_class_path = "tfsgen.models.dam.ridge:RidgeHead"
    spec = cached_property(RidgeSpec)

    model: RidgeModelConfig
