"""Few-shot learning that ships: MatchingGAN generates new images, DAM classifies them."""

import pkgutil
from typing import TYPE_CHECKING, Any

from tfsgen.utils.errors import InputError

if TYPE_CHECKING:
    from tfsgen.api.functions import configure, episodes, evaluate_samples, train
    from tfsgen.api.keras_models import DAM, MatchingGAN, ProtoNet
    from tfsgen.api.models import load
    from tfsgen.data.episodes import Episode
    from tfsgen.models import register_method

__version__ = "0.6.0"
__all__ = [
    "DAM",
    "Episode",
    "InputError",
    "MatchingGAN",
    "ProtoNet",
    "configure",
    "episodes",
    "evaluate_samples",
    "load",
    "register_method",
    "train",
]

_DEFINING_MODULES = {
    **dict.fromkeys(("DAM", "MatchingGAN", "ProtoNet"), "api.keras_models"),
    **dict.fromkeys(("configure", "episodes", "evaluate_samples", "train"), "api.functions"),
    "Episode": "data.episodes",
    "load": "api.models",
    "register_method": "models",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import tfsgen` is instant and TensorFlow stays optional."""
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'tfsgen' has no attribute {name!r}")
    return pkgutil.resolve_name(f"tfsgen.{_DEFINING_MODULES[name]}:{name}")
