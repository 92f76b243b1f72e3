"""Lets `keras.saving.load_model` open the .keras files of releases up to 0.5.0.

Keras locates a layer's weights by the attribute and class names of the Python objects, which have
changed since. It also records each layer's name, which has not, so these files are read by name.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfsgen.layers.weights import assign_weights, list_sublayers
from tfsgen.serialization.migrations import retired_classifiers, retired_generator
from tfsgen.serialization.migrations.configs import read_config

# Importing these registers the model classes of this release with Keras, live and retired.
_RETIRED_MODULES = (retired_classifiers, retired_generator)
_LEGACY_CLASS_NAMES = (
    # 0.1.0 to 0.3.0 had one class for each method.
    "tfsgen>DAM",
    "tfsgen>ProtoNet",
    "tfsgen>MatchingGAN",
    # 0.4.0 and 0.5.0 had one class for each design.
    "PaperDAM",
    "MemoryDAM",
    "RidgeDAM",
    "RecallingRidgeDAM",
    "RetiredDAM",
    "PaperProtoNet",
    "CosineProtoNet",
    "RetiredProtoNet",
    "PaperMatchingGAN",
    "WarpingMatchingGAN",
    "MorphingMatchingGAN",
    "SplicingMatchingGAN",
    "RetiredMatchingGAN",
)


class LegacyModel:
    """Stands for a model class of an earlier release when Keras deserializes a file."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Creates the current model for a stored config, set up to read the earlier layout once."""
        upgraded = read_config(config)
        model = upgraded.model_class(upgraded)
        _override_next_load(model, partial(_load_by_name, model))
        return model


def register_legacy_classes() -> None:
    """Makes Keras resolve the model class names of earlier releases to `LegacyModel`."""
    keras.saving.get_custom_objects().update(dict.fromkeys(_LEGACY_CLASS_NAMES, LegacyModel))


def load_keras_file(path: Path) -> Any:
    """Opens a .keras file of any release, without its optimizers.

    Args:
        path: What `model.save` wrote.

    Returns:
        The Keras model.
    """
    register_legacy_classes()
    return keras.saving.load_model(path, compile=False)


def _override_next_load(saveable: Any, load: Any) -> None:
    """Replaces one call of the object's `load_own_variables(store)` with `load(store)`."""

    def load_once(store: Any) -> None:
        del vars(saveable)["load_own_variables"]
        load(store)

    vars(saveable)["load_own_variables"] = load_once


def _load_by_name(model: Any, store: Any) -> None:
    """Keras calls this first. It loads everything, and disables Keras' loading of the parts."""
    root = store.h5_file
    stored = dict(_iter_layer_variables(root))
    names_by_layer = defaultdict(list)
    weights = model.get_named_weights()
    for name in weights:
        names_by_layer[name.rpartition("/")[0]].append(name)
    # A layer that two others hold has two paths, and is stored under only one of them.
    arrays_by_id = {
        id(weights[name]): array
        for path, names in names_by_layer.items()
        for name, array in zip(names, stored.get(path, ()), strict=False)
    }
    arrays = {name: arrays_by_id[id(x)] for name, x in weights.items() if id(x) in arrays_by_id}
    assign_weights(weights, arrays, "The .keras file")
    optimizers = model.optimizers if model.compiled else {}
    for name, optimizer in optimizers.items():
        group = root["optimizer"] if optimizer is model.optimizer else _find_optimizer(root, name)
        optimizer.load_own_variables({key: x[()] for key, x in group["vars"].items()})
    for part in {id(x): x for x in (*_iter_descendants(model), *optimizers.values())}.values():
        _override_next_load(part, lambda store: None)


def _iter_layer_variables(group: Any, path: str = "") -> Iterator[tuple[str, list[np.ndarray]]]:
    """Yields the path of layer names and the variables of `group` and of each layer below it."""
    if "vars" in group:
        variables = group["vars"]
        yield path, [variables[str(index)][()] for index in range(len(variables))]
    for key, child in group.items():
        if key == "vars":
            continue
        name = child["vars"].attrs.get("name", key) if "vars" in child else ""  # "" for a list.
        yield from _iter_layer_variables(child, "/".join(filter(None, (path, name))))


def _find_optimizer(root: Any, name: str) -> Any:
    """It is under its attribute if that sorts before `optimizers`, and else under `optimizers`."""
    return root.get(f"{name}_optimizer") or next(iter(root["optimizers"].values()))


def _iter_descendants(layer: keras.Layer) -> Iterator[keras.Layer]:
    for child in list_sublayers(layer):
        yield child
        yield from _iter_descendants(child)
