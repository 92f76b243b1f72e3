"""Reads the configs of every release, and defines those of the retired architectures.

Up to 0.3.0 a config had no `design`: its switches selected the architecture. Most combinations have
the same weights as a current architecture. The others have the design `retired`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tfsgen.models import find_config_class
from tfsgen.models.classifier.config import TwoPhaseConfig, TwoPhaseModelConfig
from tfsgen.models.classifier.spec import TwoPhaseSpec
from tfsgen.models.config import Config, DatasetInfo, NonNegativeInt, PositiveFloat, PositiveInt
from tfsgen.models.matchinggan.config import PaperConfig, PaperModelConfig, PaperSpec

RETIRED_FIELDS = (
    "embedding",
    "task_code",
    "compare",
    "cosine_residual",
    "pixel_skip",
    "photos",
    "reflect_edges",
    "temperature",
    "deformation_size",
)
# The values that reproduce 0.1.0, for the fields that 0.2.0 and 0.3.0 added.
_IMPLIED_VALUES = {
    **dict.fromkeys(
        ("expansion", "muon_learning_rate", "muon_weight_decay", "memory", "cached_images"), 0
    ),
    **dict.fromkeys(("mirror", "shot_aware", "pixel_skip", "photos"), False),
}
_MAX_PAIRS = 50_000


class RetiredProtoNetSpec(TwoPhaseSpec):
    uses_class_means = True


@dataclass(frozen=True, kw_only=True)
class RetiredProtoNetConfig(TwoPhaseConfig):
    """A ProtoNet on feature maps, with pretraining or shot-count calibration."""

    design = "retired"
    model_class_path = "tfsgen.serialization.migrations.retired_classifiers:RetiredProtoNet"
    head_class_path = "tfsgen.serialization.migrations.retired_classifiers:RetiredProtoNetHead"
    spec = cached_property(RetiredProtoNetSpec)


@dataclass(frozen=True, kw_only=True)
class RetiredDAMModelConfig(TwoPhaseModelConfig):
    noise_size: PositiveInt
    embedding: Literal["map", "centred"]
    cross_class_pairs: bool
    data_variance: bool
    multimodal: bool
    attention: bool
    metric: Literal["attentive", "matching", "cosine"]
    metric_filters: PositiveInt
    task_code: Literal["concat", "mean"]
    compare: Literal["shots", "prototypes"]
    cosine_residual: bool
    memory: NonNegativeInt


class RetiredDAMSpec(TwoPhaseSpec):
    config: RetiredDAMConfig

    samples_weights = True
    reference_mask_name = "reference_mask"

    @property
    def fixed_ways(self) -> int | None:
        return self.config.training.ways if self.config.model.task_code == "concat" else None

    @property
    def max_pairs(self) -> float:
        return math.inf if self.uses_class_means else _MAX_PAIRS

    @property
    def uses_class_means(self) -> bool:
        return self.config.model.compare == "prototypes"

    @property
    def task_noise_size(self) -> int:
        return self.config.model.noise_size


@dataclass(frozen=True, kw_only=True)
class RetiredDAMConfig(TwoPhaseConfig):
    """A DAM with any combination of the switches of 0.3.0."""

    design = "retired"
    model_class_path = "tfsgen.serialization.migrations.retired_classifiers:RetiredDAM"
    head_class_path = "tfsgen.serialization.migrations.retired_classifiers:RetiredDAMHead"
    spec = cached_property(RetiredDAMSpec)

    model: RetiredDAMModelConfig


@dataclass(frozen=True, kw_only=True)
class RetiredGeneratorModelConfig(PaperModelConfig):
    coefficients: Literal["matching", "centred", "random"]  # type: ignore[assignment]
    temperature: PositiveFloat
    deformation_size: NonNegativeInt
    pixel_skip: bool
    photos: bool
    reflect_edges: bool


class RetiredGeneratorSpec(PaperSpec):
    config: RetiredGeneratorConfig

    @property
    def total_noise_size(self) -> int:
        model = self.config.model
        photo_noise_size = 2 * self.config.preprocessing.channels + 1 if model.photos else 0
        return model.noise_size + model.deformation_size + photo_noise_size

    @property
    def target_count(self) -> int:
        return int(self.config.model.deformation_size > 0 or self.config.model.photos)

    def get_fine_tuning_values(self, dataset: DatasetInfo) -> dict[str, Any]:
        photos = self.config.model.photos and dataset.is_benchmark
        return super().get_fine_tuning_values(dataset) | {"photos": photos}


@dataclass(frozen=True, kw_only=True)
class RetiredGeneratorConfig(PaperConfig):
    """A U-Net MatchingGAN with any combination of the switches of 0.3.0."""

    design = "retired"
    model_class_path = "tfsgen.serialization.migrations.retired_generator:RetiredMatchingGAN"
    spec = cached_property(RetiredGeneratorSpec)

    model: RetiredGeneratorModelConfig


RETIRED: dict[str, type[Config]] = {
    "dam": RetiredDAMConfig,
    "protonet": RetiredProtoNetConfig,
    "matchinggan": RetiredGeneratorConfig,
}


def read_config(stored: Mapping[str, Any]) -> Config:
    """Creates a config from the flat fields that any release stored.

    Args:
        stored: The `config` of a run.json, of a manifest or of a .keras file.

    Returns:
        The config, of a current or a retired architecture.
    """
    if "design" in stored:
        return _find_config_class(stored["method"], stored["design"]).from_dict(stored)
    values = _IMPLIED_VALUES | dict(stored)
    infer_design = _infer_generator_design if "skips" in values else _infer_classifier_design
    config_class = _find_config_class(stored["method"], infer_design(values))
    values |= {"literal_levels": True, "reflect_edges": values["photos"]}
    names = values.keys() & config_class.get_field_names()
    return config_class.from_dict({name: values[name] for name in names})


def _find_config_class(method: str, design: str) -> type[Config]:
    if design == "retired" and method in RETIRED:
        return RETIRED[method]
    return find_config_class(method, design)


def _infer_classifier_design(values: dict[str, Any]) -> str:
    is_two_phase = any(values[x] for x in ("pretrain_fraction", "shot_aware", "cached_images"))
    is_episodic = values["embedding"] == "map" and not is_two_phase
    if values["method"] == "protonet":
        if is_episodic:
            return "paper"
        return "cosine" if values["embedding"] == "centred" else "retired"
    head_switches = values["task_code"], values["compare"], values["cosine_residual"]
    if is_episodic and head_switches == ("concat", "shots", False):
        return "paper"
    has_memory = values["metric"] == "cosine" and values["memory"]
    return "memory" if has_memory and head_switches == ("mean", "prototypes", False) else "retired"


def _infer_generator_design(values: dict[str, Any]) -> str:
    differs_from_paper = (
        values["deformation_size"]
        or values["coefficients"] == "centred"
        or values["pixel_skip"]
        or values["photos"]
        or values["temperature"] != 1
    )
    return "retired" if differs_from_paper else "paper"
