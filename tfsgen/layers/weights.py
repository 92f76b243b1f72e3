"""A model's weights by the path of their layers' names. Stored models depend on these paths."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfsgen.utils.arrays import Arrays
from tfsgen.utils.errors import InputError


def collect_named_weights(layer: keras.Layer) -> dict[str, Any]:
    """Collects the variables of a layer and of its sublayers.

    Keras' own `Variable.path` depends on which call happened to build a layer.

    Args:
        layer: A built layer or model.

    Returns:
        Each variable by its path below `layer`, such as "stage0/conv/kernel".

    Raises:
        InputError: If two sublayers have the same name.
    """
    sublayers = list_sublayers(layer)
    sublayer_weight_ids = {id(weight) for sublayer in sublayers for weight in sublayer.weights}
    own_weights = [weight for weight in layer.weights if id(weight) not in sublayer_weight_ids]
    weights: dict[str, Any] = {}
    for index, weight in enumerate(own_weights):
        weights[f"{weight.name}_{index}" if weight.name in weights else weight.name] = weight
    for sublayer in sublayers:
        weights |= {
            f"{sublayer.name}/{path}": x for path, x in collect_named_weights(sublayer).items()
        }
    if len({id(weight) for weight in weights.values()}) < len(layer.weights):
        raise InputError(f"Two layers in {layer.name} share a name. Give each a unique name.")
    return weights


def list_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Lists a layer's direct sublayers.

    Args:
        layer: A layer or model.

    Returns:
        The layers in its public attributes, alone or in lists, and a model's `layers`, each once.
    """
    attributes = [value for name, value in vars(layer).items() if not name.startswith("_")]
    sublayers: dict[int, keras.Layer] = {}
    for attribute in (*attributes, getattr(layer, "layers", ())):
        items = attribute if isinstance(attribute, list | tuple) else [attribute]
        sublayers |= {id(item): item for item in items if isinstance(item, keras.Layer)}
    return list(sublayers.values())


def read_weight_values(variables: Mapping[str, Any]) -> Arrays:
    """Copies the values of variables.

    Args:
        variables: Keras or TensorFlow variables, by name.

    Returns:
        An array of the same shape and dtype for each name.
    """
    return {name: np.array(variable.numpy()) for name, variable in variables.items()}


def assign_weights(
    variables: Mapping[str, Any], arrays: Mapping[str, np.ndarray], source: object
) -> None:
    """Sets each variable to the array with its name.

    Args:
        variables: Keras or TensorFlow variables, by name.
        arrays: Their values. Other names are ignored.
        source: Where the arrays come from, for the error message.

    Raises:
        InputError: If an array is missing, or has another shape.
    """
    for name, variable in variables.items():
        array = arrays.get(name)
        if array is None or array.shape != tuple(variable.shape):
            found = "nothing" if array is None else f"shape {array.shape}"
            raise InputError(
                f"{source} does not fit this model: {name} needs shape {tuple(variable.shape)}, "
                f"found {found}. Use the config that those weights were trained with."
            )
        variable.assign(array)
