"""Selects the devices, the precision, XLA and the thread count of a run."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfsgen.layers.construction import select_fastest_dtype_policy
from tfsgen.models.config import Config
from tfsgen.utils.errors import InputError
from tfsgen.utils.native_log import read_gpu_errors
from tfsgen.utils.parallel import count_usable_cores

NVIDIA_DRIVER = Path("/dev/nvidiactl")
# Up to this many cores, the independent ops of a small step keep every core busy.
_MAX_CORES_FOR_SINGLE_THREADED_OPS = 4


@dataclass(frozen=True)
class Hardware:
    """Where and how a training step runs.

    Attributes:
        strategy: Distributes each batch over the replicas.
        precision: The Keras dtype policy.
        xla: Whether the step is compiled with XLA.
    """

    strategy: tf.distribute.Strategy
    precision: str
    xla: bool

    @property
    def is_cluster(self) -> bool:
        """Whether several worker processes train together."""
        return isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy)

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the run directory."""
        return not self.is_cluster or bool(self.strategy.extended.should_checkpoint)

    def wait_for_workers(self) -> None:
        """Blocks until every worker of a cluster has called it."""
        if self.is_cluster:
            self.strategy.reduce("SUM", self.strategy.run(lambda: tf.constant(1.0)), None)

    def to_text(self) -> str:
        """Returns the devices and the precision, for a progress message."""
        if gpus := tf.config.get_visible_devices("GPU"):
            name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")
            return f"{self.strategy.num_replicas_in_sync} x {name}, {self.precision}"
        return f"the CPU, {self.precision}"

    def to_dict(self) -> dict[str, Any]:
        """Returns the `device` section of a dry run."""
        return {
            "type": "GPU" if tf.config.get_visible_devices("GPU") else "CPU",
            "replicas": self.strategy.num_replicas_in_sync,
            "cores": count_usable_cores(),
            "precision": self.precision,
            "xla": self.xla,
        }


def describe_unused_gpu() -> str | None:
    """Explains why TensorFlow finds no GPU on a machine that has an NVIDIA driver.

    Returns:
        A message of several lines. None if there is no driver, if TensorFlow finds a GPU, or if
        the user has hidden the GPUs.
    """
    has_driver = NVIDIA_DRIVER.exists() or shutil.which("nvidia-smi")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not has_driver or is_hidden or tf.config.list_physical_devices("GPU"):
        return None
    problem = "TensorFlow cannot use the NVIDIA GPU"
    if not tf.test.is_built_with_cuda():
        return f"{problem}: this build has no CUDA support, which needs x86-64 Linux or WSL 2."
    reasons = read_gpu_errors() or ["Its log on standard error has the cause."]
    advice = 'If a CUDA library is missing, run: pip install "tensorflow[and-cuda]"'
    return "\n  ".join([f"{problem}.", *reasons, advice])


@cache
def join_cluster() -> tf.distribute.Strategy | None:
    """Connects to the workers that TF_CONFIG lists. TensorFlow must not have run any op yet.

    Returns:
        The cluster's strategy. None without a cluster, or if the caller's strategy is in scope.
    """
    try:
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster")
        if cluster and not tf.distribute.has_strategy():
            return tf.distribute.MultiWorkerMirroredStrategy()
    except (ValueError, AttributeError) as error:
        raise InputError(f"Cannot use TF_CONFIG ({error}). Correct it, or unset it.") from error
    return None


def choose_hardware(config: Config) -> Hardware:
    """Selects the caller's strategy if one is in scope, else the cluster, every GPU or the CPU.

    Args:
        config: The config to train.

    Returns:
        The strategy, the precision and whether to use XLA.
    """
    # Otherwise TensorFlow allocates nearly all of a GPU's memory, whatever the run needs.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    gpu_count = len(tf.config.get_visible_devices("GPU"))
    batch_sizes = [phase.batch_size for phase in config.spec.phases]
    strategy = _choose_strategy(gpu_count, batch_sizes)
    replica_count = strategy.num_replicas_in_sync
    for batch_size in batch_sizes:
        if batch_size % replica_count:
            raise InputError(
                f"The batch size must be a multiple of the {replica_count} devices, "
                f"got {batch_size}."
            )
    precision: str = config.training.precision
    if precision == "auto":
        precision = select_fastest_dtype_policy()
    # XLA's CPU convolutions are slower than oneDNN's, and it cannot compile a cross-device update.
    use_xla = gpu_count > 0 and replica_count == 1 and config.spec.supports_xla
    return Hardware(strategy, precision, use_xla)


def _choose_strategy(gpu_count: int, batch_sizes: list[int]) -> tf.distribute.Strategy:
    if tf.distribute.has_strategy():
        return tf.distribute.get_strategy()
    if cluster_strategy := join_cluster():
        return cluster_strategy
    if gpu_count > 1 and all(batch_size % gpu_count == 0 for batch_size in batch_sizes):
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def choose_threads(config: Config) -> None:
    """Gives each op one thread where that is faster, unless the user has set the thread count.

    The setting applies to the whole process, so only a command may call this.

    Args:
        config: The config to train.
    """
    if "TF_NUM_INTRAOP_THREADS" in os.environ:
        return
    if config.spec.has_small_ops and count_usable_cores() <= _MAX_CORES_FOR_SINGLE_THREADED_OPS:
        with suppress(RuntimeError):  # TensorFlow has created its thread pool already.
            tf.config.threading.set_intra_op_parallelism_threads(1)
