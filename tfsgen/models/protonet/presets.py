"""ProtoNet's presets."""

from tfsgen.models.classifier.config import get_default_values, get_quick_values
from tfsgen.models.config import Preset
from tfsgen.models.protonet.config import CosineConfig, PaperConfig

PRESETS = {
    "default": Preset(CosineConfig, get_default_values),
    "quick": Preset(CosineConfig, get_quick_values),
    "paper": Preset(PaperConfig),
}
