"""Converts Hugging Face checkpoints to the weights of the pretrained networks.

These functions need only NumPy, so that a named backbone is usable without TensorFlow. Each is a
`Converter`, which takes:

    checkpoint_config: The content of config.json.
    tensors: The float32 arrays of model.safetensors. The converter removes each one that it uses.
    image_size: The height and width of the network's input.

It returns the config fields `widths` and `residual_blocks`, and the weights by their names in the
network. It raises `LookupError` for a checkpoint of another architecture.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfsgen.utils.arrays import Arrays
from tfsgen.utils.errors import InputError

type Converted = tuple[dict[str, Any], Arrays]
type Converter = Callable[[Mapping[str, Any], Arrays, int], Converted]

PATCH_SIZE, HEAD_SIZE, MLP_RATIO, LAYER_NORM_EPSILON = 14, 64, 4, 1e-6
IMAGENET_NORMALIZATION = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}

_DINOV2_CONFIG = {
    "patch_size": PATCH_SIZE,
    "mlp_ratio": MLP_RATIO,
    "hidden_act": "gelu",
    "layer_norm_eps": LAYER_NORM_EPSILON,
}
_RESNET_DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}
_MOBILENET_DEPTHS = (1, 2, 3, 4, 2, 3)
_BATCH_NORM_EPSILON = 1e-5
_BICUBIC_TABLE_SIZE = 1024  # TensorFlow rounds the sampling coordinates to this fraction.


def convert_dinov2(
    checkpoint_config: Mapping[str, Any], tensors: Arrays, image_size: int
) -> Converted:
    """Converts a transformers DINOv2 checkpoint for `VisionTransformer`."""
    width, depth = checkpoint_config["hidden_size"], checkpoint_config["num_hidden_layers"]
    _require_values(checkpoint_config, _DINOV2_CONFIG | {"num_attention_heads": width // HEAD_SIZE})
    if image_size % PATCH_SIZE:
        raise InputError(f"image_size must be a multiple of {PATCH_SIZE}, got {image_size}.")
    for name in list(tensors):  # A checkpoint with a classification head has this prefix.
        tensors[name.removeprefix("dinov2.")] = tensors.pop(name)
    positions = tensors.pop("embeddings.position_embeddings")[0]
    class_position = positions[0] + tensors.pop("embeddings.cls_token")[0, 0]
    patch_positions = _resize_position_embedding(positions[1:], image_size // PATCH_SIZE)
    projection = "embeddings.patch_embeddings.projection"
    weights = {
        "patches/kernel": _transpose_kernel(tensors.pop(f"{projection}.weight")),
        "patches/bias": tensors.pop(f"{projection}.bias"),
        "places": np.concatenate([class_position, patch_positions.ravel()]),
        "scale": tensors.pop("layernorm.weight"),
        "shift": tensors.pop("layernorm.bias"),
    }
    for index in range(depth):
        weights |= _convert_transformer_block(tensors, f"encoder.layer.{index}", f"block{index}")
    return {"widths": [width], "residual_blocks": [depth]}, weights


def convert_resnet(
    checkpoint_config: Mapping[str, Any], tensors: Arrays, image_size: int
) -> Converted:
    """Converts a timm ResNet-18 or ResNet-34 checkpoint for `ResNet`."""
    _require_values(checkpoint_config.get("pretrained_cfg", {}), IMAGENET_NORMALIZATION)
    depths = _RESNET_DEPTHS[checkpoint_config["architecture"]]
    weights = _fold_batch_norm(tensors, "conv1", "bn1", "stem")
    for stage, depth in enumerate(depths):
        for index in range(depth):
            source, target = f"layer{stage + 1}.{index}", f"stack{stage}_block{index}"
            layers = {"first": ("conv1", "bn1"), "second": ("conv2", "bn2")}
            if stage > 0 and index == 0:
                layers["shortcut"] = ("downsample.0", "downsample.1")
            for name, (conv, norm) in layers.items():
                weights |= _fold_batch_norm(
                    tensors, f"{source}.{conv}", f"{source}.{norm}", f"{target}/{name}"
                )
    widths = [len(weights[f"stack{stage}_block0/first/bias"]) for stage in range(len(depths))]
    return {"widths": widths, "residual_blocks": depths}, weights


def convert_mobilenet(
    checkpoint_config: Mapping[str, Any], tensors: Arrays, image_size: int
) -> Converted:
    """Converts a timm MobileNetV3-large checkpoint for `MobileNet`."""
    _require_values(checkpoint_config.get("pretrained_cfg", {}), IMAGENET_NORMALIZATION)
    weights = _fold_batch_norm(tensors, "conv_stem", "bn1", "stem")
    weights |= _fold_batch_norm(tensors, "blocks.6.0.conv", "blocks.6.0.bn1", "last")
    widths = []
    for stage, depth in enumerate(_MOBILENET_DEPTHS):
        for index in range(depth):
            source, target = f"blocks.{stage}.{index}", f"stack{stage}_block{index}"
            weights |= _convert_inverted_residual(tensors, source, target, has_expansion=stage > 0)
        widths.append(len(weights[f"stack{stage}_block0/project/bias"]))
    # The last convolution counts as a stage without blocks.
    fields = {
        "widths": [*widths, len(weights["last/bias"])],
        "residual_blocks": (*_MOBILENET_DEPTHS, 0),
    }
    return fields, weights


def _require_values(config: Mapping[str, Any], expected_values: Mapping[str, Any]) -> None:
    """Raises `LookupError` for another value. A missing key has the expected value by default."""
    for name, expected in expected_values.items():
        if config.get(name, expected) != expected:
            raise LookupError(f"{name} is {config[name]}, expected {expected}")


def _transpose_kernel(kernel: np.ndarray) -> np.ndarray:
    """[output, input, height, width] -> [height, width, input, output]."""
    return kernel.transpose(2, 3, 1, 0)


def _convert_transformer_block(tensors: Arrays, source: str, target: str) -> Arrays:
    """Folds each layer norm into the next dense layer, and each layer scale into the previous."""
    attention_norm, mlp_norm = (
        (tensors.pop(f"{source}.{norm}.weight"), tensors.pop(f"{source}.{norm}.bias"))
        for norm in ("norm1", "norm2")
    )
    attention_scale = tensors.pop(f"{source}.layer_scale1.lambda1")
    mlp_scale = tensors.pop(f"{source}.layer_scale2.lambda1")
    weights = {}
    for name, layer, norm, output_scale in (
        ("query", "attention.attention.query", attention_norm, HEAD_SIZE**-0.5),
        ("key", "attention.attention.key", attention_norm, 1),
        ("value", "attention.attention.value", attention_norm, 1),
        ("merge", "attention.output.dense", None, attention_scale),
        ("expand", "mlp.fc1", mlp_norm, 1),
        ("contract", "mlp.fc2", None, mlp_scale),
    ):
        kernel = tensors.pop(f"{source}.{layer}.weight").T
        bias = tensors.pop(f"{source}.{layer}.bias")
        if norm:
            norm_scale, norm_shift = norm
            # In float64, the rounded result is the same on every machine.
            bias = bias + norm_shift.astype(np.float64) @ kernel
            kernel = norm_scale[:, None] * kernel
        weights[f"{target}/{name}/kernel"] = kernel * output_scale
        weights[f"{target}/{name}/bias"] = bias * output_scale
    return weights


def _resize_position_embedding(embedding: np.ndarray, grid_size: int) -> np.ndarray:
    """[position, width] -> [grid_size, grid_size, width], by TensorFlow's bicubic filter."""
    source_size = round(len(embedding) ** 0.5)
    centers = (np.arange(grid_size) + 0.5) * source_size / grid_size - 0.5
    centers = np.rint(centers * _BICUBIC_TABLE_SIZE) / _BICUBIC_TABLE_SIZE
    distance = np.abs(centers[:, None] - np.arange(source_size))
    # Keys' cubic kernel, with a = -0.5.
    inner = (1.5 * distance - 2.5) * distance * distance + 1
    outer = -0.5 * (distance - 1) * (distance - 2) ** 2 * (distance < 2)
    weights = np.where(distance < 1, inner, outer)
    weights /= weights.sum(axis=1, keepdims=True)
    grid = embedding.reshape(source_size, source_size, -1)
    return np.asarray(np.einsum("ia,jb,abc->ijc", weights, weights, grid, optimize=True))


def _fold_batch_norm(tensors: Arrays, conv: str, norm: str, target: str) -> Arrays:
    """Returns the kernel and bias of one convolution that equals `conv` followed by `norm`."""
    deviation = np.sqrt(tensors.pop(f"{norm}.running_var") + _BATCH_NORM_EPSILON)
    scale = tensors.pop(f"{norm}.weight") / deviation
    kernel = _transpose_kernel(tensors.pop(f"{conv}.weight")) * scale
    bias = tensors.pop(f"{norm}.bias") - tensors.pop(f"{norm}.running_mean") * scale
    return {f"{target}/kernel": kernel, f"{target}/bias": bias}


def _convert_inverted_residual(
    tensors: Arrays, source: str, target: str, has_expansion: bool
) -> Arrays:
    if has_expansion:
        convs = {"expand": "conv_pw", "spatial": "conv_dw", "project": "conv_pwl"}
    else:
        convs = {"spatial": "conv_dw", "project": "conv_pw"}
    weights: Arrays = {}
    for number, (name, conv) in enumerate(convs.items(), 1):
        weights |= _fold_batch_norm(
            tensors, f"{source}.{conv}", f"{source}.bn{number}", f"{target}/{name}"
        )
    # A depthwise kernel is [height, width, channels, 1].
    weights[f"{target}/spatial/kernel"] = weights[f"{target}/spatial/kernel"].swapaxes(2, 3)
    for name, conv in (("squeeze", "se.conv_reduce"), ("excite", "se.conv_expand")):
        if f"{source}.{conv}.bias" in tensors:
            kernel = tensors.pop(f"{source}.{conv}.weight")
            weights[f"{target}/{name}/kernel"] = _transpose_kernel(kernel)
            weights[f"{target}/{name}/bias"] = tensors.pop(f"{source}.{conv}.bias")
    return weights
