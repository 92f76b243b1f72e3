"""Adam on the fused kernel, Muon for convolution kernels, and the learning-rate schedules."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfsgen.layers.private import AdamWithAccessors, MuonWithoutAdam
from tfsgen.layers.replicas import count_replicas

# The DAM paper multiplies the rate by 0.9 every two epochs of 1,000 tasks.
_STAIRCASE_FACTOR, _TASKS_PER_DECAY = 0.9, 2000
_WARMUP_FRACTION = 0.05  # Of the steps.
_PEAK_TO_INITIAL_RATIO = 25
# `rms_rate=None` leaves the update unscaled, as in Jordan et al.
_MUON_DEFAULTS = {"momentum": 0.9, "ns_steps": 3, "rms_rate": None, "weight_decay": None}


@keras.saving.register_keras_serializable("tfsgen")
class FusedAdam(AdamWithAccessors):
    """Keras' Adam, with its arguments, in one pass over each variable.

    That matters for the 24 million weights of the `paper` DAM's generator.
    """

    def adjust_step_size(self, step_size: Any) -> Any:
        """Applies both bias corrections, once for all variables."""
        step = tf.cast(self.iterations + 1, tf.float32)
        return step_size * (tf.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step))

    def update_step(self, gradient: tf.Tensor, variable: Any, step_size: Any) -> None:
        momentum, velocity = self.get_moments(variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.handle,
            v=velocity.handle,
            beta1_power=0.0,  # Turns off the kernel's own bias correction.
            beta2_power=0.0,
            lr=step_size,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=tf.convert_to_tensor(gradient),
        )


@keras.saving.register_keras_serializable("tfsgen")
class Muon(MuonWithoutAdam):
    """Keras' Muon for convolution kernels, each of which it treats as an [input, filter] matrix.

    Args:
        *args: For `keras.optimizers.Muon`.
        product_dtype: The dtype of the Newton-Schulz iteration.
        **kwargs: For `keras.optimizers.Muon`, whose defaults `_MUON_DEFAULTS` replaces.
    """

    def __init__(self, *args: Any, product_dtype: str = "float32", **kwargs: Any) -> None:
        super().__init__(*args, **_MUON_DEFAULTS | kwargs)
        self.product_dtype = product_dtype

    def zeropower_via_newtonschulz5(self, update: tf.Tensor, steps: int) -> tf.Tensor:
        matrix = tf.cast(tf.reshape(update, [-1, update.shape[-1]]), self.product_dtype)
        orthogonalized = super().zeropower_via_newtonschulz5(matrix, steps)
        return tf.reshape(tf.cast(orthogonalized, update.dtype), update.shape)


def create_learning_rate_schedule(schedule: str, peak: float, steps: int, batch_size: int) -> Any:
    """Creates a learning-rate schedule.

    Args:
        schedule: "staircase", "cosine" (with a linear warm-up) or "constant".
        peak: The highest rate.
        steps: The number of updates.
        batch_size: The number of tasks in an update, in which "staircase" counts.

    Returns:
        A Keras schedule, or `peak` for a constant rate.
    """
    schedules = keras.optimizers.schedules
    if schedule == "staircase":
        steps_per_decay = _TASKS_PER_DECAY / batch_size
        return schedules.ExponentialDecay(peak, steps_per_decay, _STAIRCASE_FACTOR, staircase=True)
    if schedule == "cosine":
        warmup_steps = max(1, int(steps * _WARMUP_FRACTION))
        return schedules.CosineDecay(
            initial_learning_rate=peak / _PEAK_TO_INITIAL_RATIO,
            decay_steps=max(1, steps - warmup_steps),
            warmup_target=peak,
            warmup_steps=warmup_steps,
        )
    return peak


def apply_gradients(
    tape: tf.GradientTape, loss: tf.Tensor, *groups: tuple[Any, Sequence[Any]]
) -> None:
    """Computes the gradients of a loss, and applies one update with each optimizer.

    Args:
        tape: The tape that recorded the loss.
        loss: A float32 scalar, the mean over this replica's part of the batch.
        *groups: Pairs of an optimizer and its variables. A variable that does not affect the loss
            gets a gradient of zero.
    """
    loss_weight = tf.constant(1 / count_replicas())  # The optimizers sum the replicas' gradients.
    sources = [[variable.value for variable in variables] for _, variables in groups]
    gradients = tape.gradient(
        loss, sources, loss_weight, unconnected_gradients=tf.UnconnectedGradients.ZERO
    )
    # A weight with a loss of its own could otherwise change in place while the rest of the
    # forward pass still reads it, and a run would then depend on the timing of threads.
    with tf.control_dependencies([loss, *tf.nest.flatten(gradients)]):
        for (optimizer, variables), group_gradients in zip(groups, gradients, strict=True):
            optimizer.apply(group_gradients, variables)
