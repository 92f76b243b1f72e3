"""Compiles a model's `train_step` for the hardware, and runs it on a phase's batches."""

import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfsgen.data.episodes import Episode, EpisodePipeline
from tfsgen.training.hardware import Hardware

type Logs = dict[str, tf.Tensor]
# The device idles between two graph calls, but the progress bar and Ctrl-C wait for a call to end.
_SECONDS_PER_CALL = 0.5


class TrainStepRunner:
    """Runs training steps, several in each graph call.

    Args:
        model: A compiled `FewShotModel`.
        pipeline: The batches of one phase.
        hardware: The strategy, and whether to use XLA.
        first_step: The step of the first batch, counted from the start of the run.

    Attributes:
        log_names: The names of the values that `train_step` returns, sorted.
    """

    def __init__(
        self, model: Any, pipeline: EpisodePipeline, hardware: Hardware, first_step: int
    ) -> None:
        self._pipeline, self._strategy = pipeline, hardware.strategy
        self._train_step = model.train_step
        if hardware.xla:  # Augmentation stays outside, since XLA has no image transform.
            self._train_step = tf.function(model.train_step, jit_compile=True, autograph=False)
        self._plans = iter(pipeline.create_plans(first_step))
        self._traced_step = tf.function(self._run_step, autograph=False)
        self._traced_loop = tf.function(self._run_loop, autograph=False)
        concrete_step = self._traced_step.get_concrete_function(self._plans.element_spec)
        self.log_names: list[str] = sorted(concrete_step.structured_outputs)
        self._steps_per_call = 1

    def __call__(
        self,
        step_count: int,
        report_steps: Callable[[int], None],
        stop: threading.Event | None = None,
    ) -> np.ndarray:
        """Runs the next steps.

        Args:
            step_count: The number of steps.
            report_steps: Receives the number of steps of each graph call, after that call.
            stop: Once it is set, no further call starts. At least one step runs.

        Returns:
            float32 [step, log], in the order of `log_names`.
        """
        rows: list[np.ndarray] = []
        while len(rows) < step_count:
            call_steps = min(self._steps_per_call, step_count - len(rows))
            start_time = time.perf_counter()
            rows.extend(self._traced_loop(self._plans, tf.constant(call_steps)).numpy())
            seconds_per_step = (time.perf_counter() - start_time) / call_steps
            self._steps_per_call = max(1, int(_SECONDS_PER_CALL / seconds_per_step))
            report_steps(call_steps)
            if stop and stop.is_set():
                break
        return np.stack(rows)

    def _run_loop(self, plans: Any, step_count: tf.Tensor) -> tf.Tensor:
        """Returns [step, log]. The rounding of a sum would depend on the length of each call."""

        def run_iteration(
            index: tf.Tensor, rows: tf.TensorArray
        ) -> tuple[tf.Tensor, tf.TensorArray]:
            logs = self._traced_step(plans.get_next())
            return index + 1, rows.write(index, tf.stack([logs[name] for name in self.log_names]))

        _, rows = tf.while_loop(
            lambda index, _: index < step_count,
            run_iteration,
            (0, tf.TensorArray(tf.float32, step_count)),
            parallel_iterations=1,
        )
        return rows.stack()

    def _run_step(self, plan: dict[str, tf.Tensor]) -> Logs:
        logs = self._strategy.run(self._run_replica_step, (self._pipeline.assemble(plan),))
        return {name: self._strategy.reduce("MEAN", value, None) for name, value in logs.items()}

    def _run_replica_step(self, batch: Any) -> Logs:
        """Trains on this replica's slice of the global `batch`."""
        batch_size = self._pipeline.phase.batch_size
        per_replica_batch_size = batch_size // self._strategy.num_replicas_in_sync
        if per_replica_batch_size < batch_size:
            if isinstance(batch, Episode):  # The first seed draws the global batch's dropout mask.
                batch = batch._replace(seed=tf.tile(batch.seed[:1], [batch_size, 1]))
            replica_index = tf.distribute.get_replica_context().replica_id_in_sync_group
            indices = replica_index * per_replica_batch_size + tf.range(per_replica_batch_size)
            batch = tf.nest.map_structure(lambda x: tf.gather(x, indices), batch)
        return dict(self._train_step(batch))
