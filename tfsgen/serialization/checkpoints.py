"""Reads a pretrained backbone in Hugging Face's format, through its network's converter."""

import pkgutil
from pathlib import Path
from typing import Any

import numpy as np

from tfsgen.backbones import NETWORKS
from tfsgen.backbones.converters import Converter
from tfsgen.utils.arrays import Arrays
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import read_json

# Parts of the names of tensors that no network needs: training state and classification heads.
_UNUSED_TENSORS = ("mask_token", "num_batches_tracked", "fc.", "classifier.", "conv_head.")


def convert_checkpoint(
    config_file: Path, weights_file: Path, image_size: int
) -> tuple[dict[str, Any], Arrays]:
    """Converts a checkpoint to one of the registered networks.

    Args:
        config_file: Its config.json.
        weights_file: Its model.safetensors.
        image_size: The height and width of the network's input.

    Returns:
        The config fields `network`, `widths` and `residual_blocks`, and the float16 weights by
        their names in the network.

    Raises:
        InputError: If a file is damaged, or no network computes the checkpoint's architecture.
    """
    checkpoint_config, tensors = read_json(config_file), _read_tensors(weights_file)
    networks = {x: name for name, entry in NETWORKS.items() for x in entry.architectures}
    try:
        network = networks[checkpoint_config.get("model_type") or checkpoint_config["architecture"]]
        convert: Converter = pkgutil.resolve_name(str(NETWORKS[network].converter_path))
        fields, weights = convert(checkpoint_config, tensors, image_size)
        for name in tensors:
            if not any(part in name for part in _UNUSED_TENSORS):
                raise LookupError(f"unexpected tensor {name}")
    except (LookupError, AttributeError) as error:
        raise InputError(
            f"{weights_file.parent} is not a supported checkpoint ({type(error).__name__}: "
            f"{error}). Expected an unmodified one of: {', '.join(networks)}."
        ) from error
    return {"network": network} | fields, {k: x.astype(np.float16) for k, x in weights.items()}


def _read_tensors(path: Path) -> Arrays:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return {name: tensor.astype(np.float32) for name, tensor in load_file(path).items()}
    except (SafetensorError, TypeError) as error:
        raise InputError(
            f"Could not read the backbone {path} ({error}). Download it again."
        ) from error
