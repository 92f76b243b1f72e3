"""The table of backbone networks and of their pretrained checkpoints.

A new backbone is one module, with a subclass of `base.Backbone`, and one entry in `NETWORKS`.
Entries name their code as "module:attribute", so that reading the table imports none of it.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tfsgen.utils.errors import make_unknown_name_error

if TYPE_CHECKING:
    from tfsgen.backbones.base import Backbone


class HubCheckpoint(NamedTuple):
    """Pretrained weights on Hugging Face.

    Attributes:
        repository: The repository's ID.
        revision: The commit that is downloaded.
        config_sha256: The SHA-256 of config.json at that commit.
        weights_sha256: The SHA-256 of model.safetensors at that commit.
    """

    repository: str
    revision: str
    config_sha256: str
    weights_sha256: str


@dataclass(frozen=True)
class NetworkEntry:
    """One value of the config field `network`.

    Attributes:
        class_path: The `Backbone` subclass, as "module:Class".
        converter_path: For a pretrained network, the function that converts its checkpoints, as
            "module:function". `tfsgen.backbones.converters` describes the signature.
        architectures: The values of `model_type` or `architecture`, in a checkpoint's config.json,
            that the converter accepts.
        hub_checkpoints: The checkpoints that users can request by name.
        metric: The shipped DAM metric for the network's features, by its file's stem in
            bundled/metrics. A metric reads only statistics, so it accepts any number and size of
            feature blocks.
    """

    class_path: str
    converter_path: str | None = None
    architectures: tuple[str, ...] = ()
    hub_checkpoints: Mapping[str, HubCheckpoint] = field(default_factory=dict)
    metric: str = "resnet"


NETWORKS = {
    "conv": NetworkEntry("tfsgen.backbones.convnet:ConvNet"),
    "strokes": NetworkEntry("tfsgen.backbones.strokes:StrokeNetwork"),
    "vit": NetworkEntry(
        "tfsgen.backbones.vision_transformer:VisionTransformer",
        converter_path="tfsgen.backbones.converters:convert_dinov2",
        architectures=("dinov2",),
        hub_checkpoints={
            "dinov2-small": HubCheckpoint(
                "facebook/dinov2-small",
                "ed25f3a31f01632728cabb09d1542f84ab7b0056",
                "1809f83e3bdb1609a501a610ad4a742f4fd8ae44d72ca4aa0df52d1f2ac8628d",
                "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
            )
        },
        metric="vit",
    ),
    "mobilenet": NetworkEntry(
        "tfsgen.backbones.mobilenet:MobileNet",
        converter_path="tfsgen.backbones.converters:convert_mobilenet",
        architectures=("mobilenetv3_large_100",),
        hub_checkpoints={
            "mobilenet": HubCheckpoint(
                "timm/mobilenetv3_large_100.ra_in1k",
                "96f46a1c52932f27492dff66c72378eb99b443a7",
                "0823b9dd769e485a33b12783116b511ed7035961db29372c792577193e44f751",
                "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
            )
        },
        metric="mobilenet",
    ),
    "resnet": NetworkEntry(
        "tfsgen.backbones.resnet:ResNet",
        converter_path="tfsgen.backbones.converters:convert_resnet",
        architectures=("resnet18", "resnet34"),
        hub_checkpoints={
            "resnet18": HubCheckpoint(
                "timm/resnet18.a1_in1k",
                "491b427b45c94c7fb0e78b5474cc919aff584bbf",
                "a15887d36094642dbffa237f2c7b66101d7f8ab704c45981b9fafb107cd99d28",
                "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
            )
        },
    ),
    "keras": NetworkEntry("tfsgen.backbones.keras_model:KerasBackbone"),
}


def list_hub_checkpoints() -> dict[str, HubCheckpoint]:
    """Lists the pretrained backbones that users can request by name.

    Returns:
        The checkpoint for each name, such as "dinov2-small".
    """
    return {
        name: checkpoint
        for entry in NETWORKS.values()
        for name, checkpoint in entry.hub_checkpoints.items()
    }


def is_pretrained_network(network: str | None) -> bool:
    """Checks whether a network takes its weights from a checkpoint.

    Args:
        network: The config field `network`.

    Returns:
        True for such a network. It is frozen, and declares several feature blocks.
    """
    return network in NETWORKS and NETWORKS[network].converter_path is not None


def create_backbone(fields: Mapping[str, Any]) -> Backbone:
    """Creates the backbone of a classifier.

    Args:
        fields: The config's fields, as from `Config.to_dict`. Without `network`, it is "conv".

    Returns:
        The layer, under the name that stored weights use. Its first call builds it.

    Raises:
        InputError: If `network` is not in `NETWORKS`.
    """
    from tfsgen.layers.construction import use_dtype_policy

    network = fields.get("network", "conv")
    if network not in NETWORKS:
        raise make_unknown_name_error("network", network, NETWORKS)
    backbone_class: type[Backbone] = pkgutil.resolve_name(NETWORKS[network].class_path)
    if not is_pretrained_network(network):
        return backbone_class.from_fields(fields)
    with use_dtype_policy("float32"):  # Cached features must not depend on the machine.
        return backbone_class.from_fields(fields)
