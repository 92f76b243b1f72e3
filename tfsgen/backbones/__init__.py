"""The networks that embed images, behind one registry.

Importing this package does not import TensorFlow; `create_backbone` does.
"""

from tfsgen.backbones.registry import (
    NETWORKS,
    HubCheckpoint,
    NetworkEntry,
    create_backbone,
    is_pretrained_network,
    list_hub_checkpoints,
)
from tfsgen.backbones.user_models import describe_keras_model, uses_reduced_precision

__all__ = [
    "NETWORKS",
    "HubCheckpoint",
    "NetworkEntry",
    "create_backbone",
    "describe_keras_model",
    "is_pretrained_network",
    "list_hub_checkpoints",
    "uses_reduced_precision",
]
