"""The config fields that describe a user's Keras model as a backbone."""

import json
import re
from typing import Any

from tfsgen.utils.arrays import compute_weights_id
from tfsgen.utils.errors import InputError

# In a serialized model, a half-precision dtype or policy, or the key of every quantized policy.
_REDUCED_PRECISION_NAME = re.compile(r'"(mixed_)?b?float16"|"source_name"')


def describe_keras_model(
    model: Any, image_size: int | None = None, *, frozen: bool | None = None
) -> dict[str, Any]:
    """Computes the config fields of a classifier whose backbone is `model`.

    Args:
        model: A Functional or Sequential model from images [image, size, size, channels] in
            [-1, 1] to features [image, width] or maps [image, height, width, channels].
        image_size: The size to use if the model's input has no fixed size.
        frozen: Whether the weights stay fixed. By default, they do if none is trainable.

    Returns:
        `backbone`, `network`, `architecture`, `backbone_digest`, `channels`, `widths`,
        `residual_blocks` and, if it is known, `image_size`.

    Raises:
        InputError: If the model's input or output has another shape.
    """
    import keras

    from tfsgen.layers.weights import collect_named_weights, read_weight_values

    input_shape = getattr(model, "input_shape", None)
    output_shape = getattr(model, "output_shape", None)
    if not (_is_shape(input_shape, (4,)) and _is_shape(output_shape, (2, 4))):
        raise _make_shape_error(input_shape, output_shape)
    _, height, width, channels = model.input_shape
    if height != width:
        raise _make_shape_error(input_shape, output_shape)
    if frozen is None:
        frozen = not model.trainable_weights
    weights = collect_named_weights(model)
    fields = {
        "backbone": model.name,
        "network": "keras",
        "architecture": json.dumps(keras.saving.serialize_keras_object(model)),
        "backbone_digest": compute_weights_id(read_weight_values(weights)) if frozen else "",
        "channels": channels,
        "widths": [model.output_shape[-1]],
        "residual_blocks": [0],
    }
    if size := height or image_size:
        fields["image_size"] = size
    return fields


def uses_reduced_precision(architecture: str) -> bool:
    """Checks whether any layer of a serialized Keras model computes in less than float32.

    Args:
        architecture: The config field `architecture`.

    Returns:
        True if a layer has a half-precision or quantized dtype policy.
    """
    return bool(_REDUCED_PRECISION_NAME.search(architecture))


def _is_shape(shape: object, ranks: tuple[int, ...]) -> bool:
    """Checks that `shape` is that of one tensor, with a known last dimension."""
    return isinstance(shape, tuple) and len(shape) in ranks and isinstance(shape[-1], int)


def _make_shape_error(input_shape: object, output_shape: object) -> InputError:
    return InputError(
        "backbone must be a Functional or Sequential model from an Input of square images to "
        "features [image, width] or maps [image, height, width, channels], got "
        f"input_shape={input_shape} and output_shape={output_shape}."
    )
