"""The dtype policy and the random seed under which layers are created."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import keras
import tensorflow as tf

_MIN_BFLOAT16_COMPUTE_CAPABILITY = (8, 0)
_BFLOAT16_CPU_FLAGS = frozenset({"avx512_bf16", "amx_bf16"})


@contextmanager
def use_dtype_policy(policy: str) -> Iterator[None]:
    """Sets Keras' global dtype policy for the layers that the block creates, then restores it.

    Args:
        policy: A policy's name, such as "float32" or "mixed_bfloat16".
    """
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous_policy)


@contextmanager
def seed_initializers(seed: int) -> Iterator[None]:
    """Makes the initializers that the block creates deterministic.

    Keras draws their seeds from the `random` module, whose state is restored afterwards.

    Args:
        seed: The seed for `random`.
    """
    previous_state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(previous_state)


def select_fastest_dtype_policy() -> str:
    """Selects the dtype policy that trains fastest on the visible GPUs, or else on the CPU.

    Returns:
        "mixed_bfloat16" if the hardware has bfloat16 instructions, and "float32" otherwise.
    """
    gpus = tf.config.get_visible_devices("GPU")
    has_bfloat16 = all(map(_has_gpu_bfloat16, gpus)) if gpus else _has_cpu_bfloat16()
    return "mixed_bfloat16" if has_bfloat16 else "float32"


def _has_gpu_bfloat16(gpu: tf.config.PhysicalDevice) -> bool:
    details = tf.config.experimental.get_device_details(gpu)
    return bool(details.get("compute_capability", (0, 0)) >= _MIN_BFLOAT16_COMPUTE_CAPABILITY)


def _has_cpu_bfloat16() -> bool:
    """Without the instructions, or without oneDNN, bfloat16 is many times slower than float32."""
    cpuinfo = Path("/proc/cpuinfo")
    is_onednn_off = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1").lower() in ("0", "false")
    if is_onednn_off or not cpuinfo.exists():
        return False
    return not _BFLOAT16_CPU_FLAGS.isdisjoint(cpuinfo.read_text().split())
