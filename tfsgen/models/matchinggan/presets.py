"""MatchingGAN's presets."""

from collections.abc import Mapping
from typing import Any

from tfsgen.models.config import DatasetInfo, PositiveInt, Preset
from tfsgen.models.fields import parse_field
from tfsgen.models.matchinggan.config import (
    MatchingTrainingConfig,
    MorphingConfig,
    PaperConfig,
    SplicingConfig,
)

_PAPER_EPOCHS = 200


def _get_paper_values(dataset: DatasetInfo, overrides: Mapping[str, Any]) -> dict[str, Any]:
    requested_size = overrides.get("batch_size", MatchingTrainingConfig.batch_size)
    batch_size = parse_field("batch_size", requested_size, PositiveInt)
    return {"steps": max(1, _PAPER_EPOCHS * dataset.images // batch_size)}


PRESETS = {
    "default": Preset(SplicingConfig, drawing_config_class=MorphingConfig),
    "quick": Preset(SplicingConfig, lambda *_: {"steps": 500}, MorphingConfig),
    "paper": Preset(PaperConfig, _get_paper_values),
}
