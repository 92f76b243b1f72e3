"""The configs and declarations of MatchingGAN's three architectures."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from tfsgen.data.phases import Augmentation
from tfsgen.models.config import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Schedule,
)
from tfsgen.models.generator.config import (
    GeneratorConfig,
    GeneratorModelConfig,
    GeneratorTrainingConfig,
)
from tfsgen.models.generator.spec import GeneratorSpec
from tfsgen.utils.errors import InputError

# Batch x pixels x channels of the first feature map, up to which one thread per op is faster.
_MAX_SMALL_MAP_SIZE = 16 * 40 * 40 * 32
# The normal values of one sample that follow Eq. 1's z, by purpose.
_SPLICING_NOISE_SIZES = {"framing": 5, "exposure": 1, "seam": 9}
_MORPHING_NOISE_SIZES = {"deformation": 16, "coefficients": 27}


@dataclass(frozen=True, kw_only=True)
class MatchingTrainingConfig(GeneratorTrainingConfig):
    """Adversarial training with Eq. 8's losses. The defaults are the paper's."""

    steps: PositiveInt = 240_000
    batch_size: PositiveInt = 20
    learning_rate: PositiveFloat = 1e-4
    adam_betas: tuple[Fraction, ...] = (0.0, 0.9)
    reconstruction_weight: NonNegativeFloat = 0.1  # Eq. 8's lambda_r.
    feature_weight: NonNegativeFloat = 1.0  # Eq. 8's lambda_m.
    class_weight: NonNegativeFloat = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.adam_betas) != 2:
            raise InputError(f"adam_betas must have two values, got {self.adam_betas}.")


@dataclass(frozen=True, kw_only=True)
class MatchingModelConfig(GeneratorModelConfig):
    """A U-Net and a discriminator. The defaults are the paper's."""

    noise_size: PositiveInt = 128
    widths: tuple[PositiveInt, ...] = (64, 64, 128, 128)
    discriminator_widths: tuple[PositiveInt, ...] = (64, 128, 256, 512, 1024)
    discriminator_blocks: PositiveInt = 2
    discriminator_stem_pool: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("widths", "discriminator_widths"):
            if not getattr(self, name):
                raise InputError(f"{name} must have at least one value, got none.")


@dataclass(frozen=True, kw_only=True)
class MatchingConfig(GeneratorConfig):
    """Base config of every MatchingGAN."""

    training: MatchingTrainingConfig
    model: MatchingModelConfig


@dataclass(frozen=True, kw_only=True)
class PaperModelConfig(MatchingModelConfig):
    """The published network. The last two fields are the ablations of the paper's Table 5."""

    block_layers: NonNegativeInt = 3  # The composite layers of a block that keep the resolution.
    skips: NonNegativeInt = 2
    dropout: Fraction = 0.2
    shared_encoder: bool = True
    coefficients: Literal["matching", "random"] = "matching"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.skips >= len(self.widths):
            raise InputError(
                f"skips must be below the number of widths, {len(self.widths)}, got {self.skips}."
            )


class PaperSpec(GeneratorSpec):
    config: PaperConfig

    @property
    def has_small_ops(self) -> bool:
        config = self.config
        pixel_count = config.training.batch_size * config.preprocessing.image_size**2
        map_size = pixel_count * config.model.widths[0]
        return config.model.block_layers == 0 and map_size <= _MAX_SMALL_MAP_SIZE


@dataclass(frozen=True, kw_only=True)
class PaperConfig(MatchingConfig):
    """MatchingGAN as published: it decodes pixels from fused features."""

    design = "paper"
    model_class_path = "tfsgen.models.matchinggan.model:MatchingGAN"
    spec = cached_property(PaperSpec)

    model: PaperModelConfig


@dataclass(frozen=True, kw_only=True)
class FusingTrainingConfig(MatchingTrainingConfig):
    """The defaults are those for photos."""

    steps: PositiveInt = 1_500
    batch_size: PositiveInt = 16
    learning_rate: PositiveFloat = 2e-3
    schedule: Schedule = "cosine"
    adam_betas: tuple[Fraction, ...] = (0.5, 0.99)
    reconstruction_weight: NonNegativeFloat = 300.0
    class_weight: NonNegativeFloat = 0.1
    # The minimum fraction of a sample that the loss requires from each fused input.
    second_share: Annotated[float, 0, 0.5] = 0.4


@dataclass(frozen=True, kw_only=True)
class FusingModelConfig(MatchingModelConfig):
    """The defaults are those for photos."""

    noise_size: PositiveInt = 32
    widths: tuple[PositiveInt, ...] = (16, 32, 48)
    discriminator_widths: tuple[PositiveInt, ...] = (16, 32, 64)
    discriminator_blocks: PositiveInt = 1
    discriminator_stem_pool: bool = True
    variation: Annotated[float, 0, 3] = 1.0  # Scales the crops of photos, or the warps of drawings.


class FusingSpec(GeneratorSpec):
    is_resizable = True
    has_small_ops = True
    supports_xla = False  # XLA has no gradient for a resize with half-pixel centres.


@dataclass(frozen=True, kw_only=True)
class FusingConfig(MatchingConfig):
    """Base config of the generators that resample their inputs' pixels."""

    spec = cached_property(FusingSpec)

    training: FusingTrainingConfig
    model: FusingModelConfig


@dataclass(frozen=True, kw_only=True)
class SplicingTrainingConfig(FusingTrainingConfig):
    augment: tuple[Augmentation, ...] = ("crop",)


class SplicingSpec(FusingSpec):
    keeps_input_size = True

    @property
    def total_noise_size(self) -> int:
        return self.config.model.noise_size + sum(_SPLICING_NOISE_SIZES.values())


@dataclass(frozen=True, kw_only=True)
class SplicingConfig(FusingConfig):
    """The default generator of photos."""

    design = "splicing"
    model_class_path = "tfsgen.models.matchinggan.model:MatchingGAN"
    spec = cached_property(SplicingSpec)

    training: SplicingTrainingConfig


@dataclass(frozen=True, kw_only=True)
class MorphingTrainingConfig(FusingTrainingConfig):
    steps: PositiveInt = 3_000
    reconstruction_weight: NonNegativeFloat = 20.0
    second_share: Annotated[float, 0, 0.5] = 0.3


@dataclass(frozen=True, kw_only=True)
class MorphingModelConfig(FusingModelConfig):
    widths: tuple[PositiveInt, ...] = (32, 48, 64)


class MorphingSpec(FusingSpec):
    target_count = 1  # The deformation model learns to warp an input onto one more image.

    @property
    def total_noise_size(self) -> int:
        return self.config.model.noise_size + sum(_MORPHING_NOISE_SIZES.values())


@dataclass(frozen=True, kw_only=True)
class MorphingConfig(FusingConfig):
    """The default generator of drawings."""

    design = "morphing"
    model_class_path = "tfsgen.models.matchinggan.model:MatchingGAN"
    spec = cached_property(MorphingSpec)

    training: MorphingTrainingConfig
    model: MorphingModelConfig
