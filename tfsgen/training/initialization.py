"""Resolves `method`, `preset`, `init` and `backbone` to the initial state of a new run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tfsgen.inference.loading import find_model, open_model
from tfsgen.models import METHODS, find_preset, get_presets
from tfsgen.models.config import PreprocessingConfig
from tfsgen.serialization import backbones
from tfsgen.serialization.model_directory import ModelInfo
from tfsgen.utils.arrays import Arrays
from tfsgen.utils.errors import InputError

# The fields that change the shapes of the metric that ships with a backbone.
_METRIC_FIELDS = frozenset({"noise_size", "shot_aware"})


@dataclass(frozen=True)
class InitialState:
    """What a new run starts from.

    Attributes:
        method: The method's name.
        preset: The preset's name.
        variant: The last part of the default run directory's name.
        backbone_fields: The config fields that the backbone determines.
        weights: The initial weights by stored name: a backbone's, or all of the `init` model's.
        init_info: The config and the training classes of the `init` model.
        init_name: The name or the absolute path of the `init` model.
    """

    method: str
    preset: str
    variant: str
    backbone_fields: Mapping[str, Any] = field(default_factory=dict)
    weights: Arrays = field(default_factory=dict)
    init_info: ModelInfo | None = None
    init_name: str | None = None


def resolve_initial_state(
    method: str | None, preset: str | None, init: Any, backbone: Any, overrides: Mapping[str, Any]
) -> InitialState:
    """Opens the model or the backbone that a run starts from, if there is one.

    Args:
        method: As for `tfsgen.train`.
        preset: As for `tfsgen.train`.
        init: As for `tfsgen.train`.
        backbone: As for `tfsgen.train`.
        overrides: The config fields that the user set.

    Returns:
        The initial state.
    """
    if init and backbone is not None:
        raise InputError("The init model has its own backbone. Give --init or --backbone.")
    if init:
        return _open_init_model(init, method, preset)
    if not method:
        raise InputError(f"Choose a method: --method must be one of {', '.join(METHODS)}.")
    preset = preset or "default"
    find_preset(method, preset)
    if backbone is None:
        return InitialState(method, preset, variant=preset)
    return _open_backbone(backbone, method, preset, overrides)


def _open_init_model(init: Any, method: str | None, preset: str | None) -> InitialState:
    source = open_model(find_model(init))
    if not source.weights:
        raise InputError(f"{source.path} is an export, and cannot be trained. Give its run.")
    config = source.config
    get_presets(method or config.method)  # Reports an unknown method as such.
    for name, requested in (("method", method), ("preset", preset)):
        if requested not in (None, stored := getattr(config, name)):
            raise InputError(
                f"The init model's {name} is {stored}, not {requested}. Omit --{name}."
            )
    return InitialState(
        config.method,
        config.preset,
        variant="tuned",
        weights=source.weights,
        init_info=ModelInfo(config, source.seen),
        init_name=str(source.absolute_path) if source.run else source.name,
    )


def _open_backbone(
    backbone: Any, method: str, preset: str, overrides: Mapping[str, Any]
) -> InitialState:
    config_class = find_preset(method, preset).config_class
    if "backbone" not in config_class.get_field_names():
        raise InputError(
            f"The {preset} preset of {method} takes no backbone. --backbone is for dam and "
            "protonet, but not for their paper preset."
        )
    for name in overrides.keys() & backbones.BACKBONE_FIELDS:
        raise InputError(f"{name} comes from the backbone and cannot be set.")
    image_size = None
    if "image_size" in overrides:
        image_size = PreprocessingConfig(image_size=overrides["image_size"]).image_size
    fields, weights, metric_weights = backbones.open_backbone(backbone, image_size)
    is_default_dam = config_class is find_preset("dam", "default").config_class
    if is_default_dam and _METRIC_FIELDS.isdisjoint(overrides):
        weights = weights | metric_weights
    return InitialState(method, preset, fields["backbone"], fields, weights)
