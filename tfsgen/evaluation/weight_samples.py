"""Samples from a DAM's weight distribution, for the plots of the paper's Fig. 2."""

from collections import defaultdict
from typing import Any

import numpy as np

from tfsgen.data.phases import TaskShape
from tfsgen.data.sampler import draw_tasks
from tfsgen.evaluation.episodic import EmbeddedSplit

TASK_COUNT, SAMPLE_COUNT = 10, 100
_MAX_VALUES = 2048  # A random subset of a layer's weights preserves the distances between samples.


def sample_weights(
    model: Any, embedded: EmbeddedSplit, ways: int, shots: int, seed: int
) -> dict[str, np.ndarray]:
    """Returns plot title -> float32 [task or class, sample, value]. Classes are the last task's."""
    rng = np.random.default_rng(seed)
    by_task: dict[str, list[np.ndarray]] = defaultdict(list)
    by_class = {}
    noise_shape = (SAMPLE_COUNT, ways, model.config.spec.task_noise_size)
    for task in draw_tasks(embedded.split, TaskShape(ways, shots, 0), TASK_COUNT, seed):
        support, mask = embedded.features(task.support)[None], task.support_mask[None]
        tensors = model.sample_weights(support, mask, rng.standard_normal(noise_shape, np.float32))
        weights = {name: np.asarray(tensor) for name, tensor in tensors.items()}
        if "attention" in weights:
            by_task["Attention, by task"].append(_select_values(weights["attention"]))
            per_class = weights["attention"].swapaxes(0, 1)
            by_class["Attention, by class"] = np.stack([_select_values(x) for x in per_class])
        if "kernel" in weights:
            by_task["Convolution, by task"].append(_select_values(weights["kernel"]))
            dense = np.concatenate([weights["dense"], weights["bias"][:, None]], 1)
            by_task["Dense layer, by task"].append(_select_values(dense))
        by_class["Gaussians, by class"] = weights["codes"].swapaxes(0, 1)
    return {title: np.stack(samples) for title, samples in by_task.items()} | by_class


def _select_values(samples: np.ndarray) -> np.ndarray:
    flat = samples.reshape(SAMPLE_COUNT, -1)
    return flat[:, np.random.default_rng(0).permutation(flat.shape[1])[:_MAX_VALUES]]
