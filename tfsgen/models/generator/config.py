"""The base config of generators."""

from dataclasses import dataclass
from functools import cached_property

from tfsgen.models.config import Config, ModelConfig, PositiveInt, TrainingConfig
from tfsgen.models.generator.spec import GeneratorSpec


@dataclass(frozen=True, kw_only=True)
class GeneratorTrainingConfig(TrainingConfig):
    """Training on sets of `shots` input images of one class."""

    shots: PositiveInt = 3


@dataclass(frozen=True, kw_only=True)
class GeneratorModelConfig(ModelConfig):
    """A network that maps input images and `noise_size` normal values to a sample."""

    noise_size: PositiveInt


@dataclass(frozen=True, kw_only=True)
class GeneratorConfig(Config):
    """Base config of a generator."""

    kind = "generator"
    spec = cached_property(GeneratorSpec)

    training: GeneratorTrainingConfig
    model: GeneratorModelConfig
