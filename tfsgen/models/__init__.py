"""The registry of methods. Reading it does not import TensorFlow; building a model does."""

import importlib
import re
from collections.abc import Collection, Mapping
from typing import Any

from tfsgen.models.config import Config, DatasetInfo, Preset
from tfsgen.utils.errors import InputError, make_unknown_name_error

BUILT_IN_METHODS = ("dam", "protonet", "matchinggan")
METHODS: dict[str, Mapping[str, Preset]] = {
    name: importlib.import_module(f"{__name__}.{name}.presets").PRESETS for name in BUILT_IN_METHODS
}


def register_method(name: str, presets: Mapping[str, Preset]) -> None:
    """Adds a method, which `train`, `configure` and `load` then accept in this process.

    Args:
        name: Letters, digits, `_` and `-`. Registering a name again replaces its presets.
        presets: A `tfsgen.models.config.Preset` for each preset name. `train` uses `default` unless
            it is given another.

    Returns:
        None.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII):
        raise InputError(f"name must consist of letters, digits, _ and -, got {name!r}.")
    if name in BUILT_IN_METHODS:
        raise InputError(f"name must not be that of a built-in method, got {name!r}.")
    if not (isinstance(presets, Mapping) and presets and all(map(_is_preset, presets.values()))):
        raise InputError(
            f"presets must be a dict such as {{'default': Preset(MyConfig)}}, where MyConfig is a "
            f"subclass of Config that sets design and model_class_path. Got {presets!r}."
        )
    classes = {x for preset in presets.values() for x in preset.config_classes}
    if len({config_class.design for config_class in classes}) < len(classes):
        designs = sorted(f"{x.__name__}: {x.design}" for x in classes)
        raise InputError(f"Each config class in presets needs its own design, got {designs}.")
    METHODS[name] = dict(presets)


def _is_preset(value: object) -> bool:
    return isinstance(value, Preset) and all(
        isinstance(config_class, type)
        and issubclass(config_class, Config)
        and hasattr(config_class, "design")
        and hasattr(config_class, "model_class_path")
        for config_class in value.config_classes
    )


def get_presets(method: str) -> Mapping[str, Preset]:
    """Looks up a method's presets.

    Args:
        method: A built-in or registered name.

    Returns:
        Its presets, by name.
    """
    if method not in METHODS:
        raise make_unknown_name_error("method", method, METHODS)
    return METHODS[method]


def find_preset(method: str, preset: str) -> Preset:
    """Looks up one preset.

    Args:
        method: A built-in or registered name.
        preset: The name of one of its presets.

    Returns:
        The preset.
    """
    presets = get_presets(method)
    if preset not in presets:
        raise make_unknown_name_error("preset", preset, presets)
    return presets[preset]


def find_config_class(method: str, design: str) -> type[Config]:
    """Finds the class of a stored config.

    Args:
        method: The stored `method`.
        design: The stored `design`.

    Returns:
        The config class that a preset of the method selects under that name.
    """
    if method not in METHODS:
        raise InputError(
            f"The model's method {method!r} is not registered. In Python, call "
            f"tfsgen.register_method({method!r}, presets) before you open the model. The "
            f"registered methods are {', '.join(METHODS)}."
        )
    classes = {x.design: x for preset in METHODS[method].values() for x in preset.config_classes}
    if design not in classes:
        advice = "Upgrade tfsgen" if method in BUILT_IN_METHODS else "Register a preset that has it"
        raise InputError(f"{method} has no design {design!r}, only {', '.join(classes)}. {advice}.")
    return classes[design]


def make_config(method: str, preset: str, dataset: DatasetInfo, /, **overrides: Any) -> Config:
    """Creates the config of a preset for a dataset.

    Args:
        method: The method's name.
        preset: The preset's name.
        dataset: The properties of the training split.
        **overrides: Flat config fields. They take precedence over the preset and the dataset.

    Returns:
        The checked config.
    """
    config_class, get_values, drawing_config_class = find_preset(method, preset)
    if drawing_config_class and dataset.shows_drawings:
        config_class = drawing_config_class
    check_field_names(method, preset, config_class, overrides)
    values = {"method": method, "preset": preset} | dataset.to_config_values()
    return config_class.from_dict(values | get_values(dataset, overrides) | overrides)


def check_field_names(
    method: str, preset: str, config_class: type[Config], names: Collection[str]
) -> None:
    """Raises an `InputError` for a field that a user cannot set, and names a preset that has it.

    Args:
        method: The method's name.
        preset: The preset's name.
        config_class: The config class that the preset selects.
        names: The flat names of the fields that the user set.
    """
    if "seen_classes" in names:
        raise InputError("seen_classes is counted from the dataset and cannot be set.")
    for name in names:
        if name in config_class.get_field_names():
            continue
        presets = get_presets(method).items()
        owners = [key for key, x in presets if name in x.config_class.get_field_names()]
        if not owners:
            raise make_unknown_name_error("config field", name, config_class.get_field_names())
        raise InputError(
            f"The {preset} preset of {method} has no field {name}. It belongs to the "
            f"{' and '.join(owners)} preset: use --preset={owners[0]}, or leave it out."
        )
