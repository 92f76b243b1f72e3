"""DAM's presets."""

from collections.abc import Callable, Mapping
from typing import Any

from tfsgen.backbones import is_pretrained_network
from tfsgen.models.classifier.config import get_default_values, get_quick_values
from tfsgen.models.config import DatasetInfo, Preset
from tfsgen.models.dam.config import MemoryConfig, PaperConfig, RidgeConfig

# The metric that ships with a ready backbone has no memory, and only needs fine-tuning.
_READY_BACKBONE_VALUES = {"memory": 0, "learning_rate": 1e-3}


def _make_ridge_preset(get_base_values: Callable[..., dict[str, Any]]) -> Preset:
    def get_values(dataset: DatasetInfo, overrides: Mapping[str, Any]) -> dict[str, Any]:
        values = get_base_values(dataset, overrides)
        if is_pretrained_network(overrides.get("network")):
            return values | _READY_BACKBONE_VALUES
        return values

    return Preset(RidgeConfig, get_values)


PRESETS = {
    "default": _make_ridge_preset(get_default_values),
    "quick": _make_ridge_preset(get_quick_values),
    "memory": Preset(MemoryConfig, get_default_values),
    "paper": Preset(PaperConfig),
}
