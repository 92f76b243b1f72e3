"""Converts the tasks that 0.1.0 to 0.3.0 saved with a pretrained backbone.

Those releases classified by cosine prototypes on what is now the first block of features. That is
equivalent to a dense layer with zero weights on the other blocks, which is a current task state.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfsgen.data.sampler import normalize_rows
from tfsgen.utils.arrays import Arrays

# By network. The logit of a cosine of 1 was scale * exp(slope / shots).
_SCALE_AND_SLOPE = {"vit": (26.3, -0.33), "resnet": (87.7, -1.19)}


def convert_prototype_task(
    state: Mapping[str, np.ndarray], config: Any, features: np.ndarray, temperature: float
) -> tuple[Arrays, np.ndarray] | None:
    """Converts a cosine-prototype task state to the state of the default DAM.

    Args:
        state: The saved task state.
        config: The config of the model that opens the task.
        features: That model's features of the fingerprint images, float32 [image, feature].
        temperature: That model's temperature.

    Returns:
        The converted state, and the fingerprint that the saved task must have. None if the task is
        not of that kind, or is not for this backbone.
    """
    if "prototypes" not in state or config.design != "ridge":
        return None
    if config.model.network not in _SCALE_AND_SLOPE:
        return None
    first_block = features[:, config.spec.main_features]
    class_count, block_size = state["prototypes"].shape
    if block_size != first_block.shape[1]:
        return None
    scale, slope = _SCALE_AND_SLOPE[config.model.network]
    # The weights log(scale) and slope were stored in float16.
    scale, slope = np.exp(float(np.float16(np.log(scale)))), float(np.float16(slope))
    logit_scale = scale * np.exp(slope * state["scarcity"].mean())
    kernel_scale = logit_scale * temperature / np.linalg.norm(first_block[0])
    padding = [(0, 0), (0, features.shape[1] - block_size)]
    kernel = np.pad(normalize_rows(state["prototypes"]) * kernel_scale, padding)
    converted = {
        "kernel": kernel.astype(np.float32),
        "bias": np.zeros(class_count, np.float32),
        "scarcity": np.zeros(class_count, np.float32),
        "class_mask": state["class_mask"],
        "doubt": np.zeros(2, np.float32),
    }
    return converted, _compute_fingerprint(first_block, scale * np.exp(slope))


def _compute_fingerprint(features: np.ndarray, logit_scale: float) -> np.ndarray:
    """The earlier model's features, and its predictions with each image as a one-shot class."""
    directions = normalize_rows(features)
    probabilities = np.exp(logit_scale * (directions @ directions.T - 1))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return np.concatenate([directions.ravel() * features.shape[1] ** 0.5, probabilities.ravel()])
