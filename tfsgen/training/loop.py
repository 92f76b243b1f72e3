"""The one training loop. It calls a model's `train_step`, validates, and saves."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from tfsgen.data.dataset import Dataset
from tfsgen.data.episodes import EpisodePipeline
from tfsgen.data.phases import Phase
from tfsgen.layers.weights import assign_weights, read_weight_values
from tfsgen.models.config import Config
from tfsgen.models.model import ValidationResult
from tfsgen.preprocessing.grids import draw_grid, save_png
from tfsgen.serialization.feature_cache import cache_features
from tfsgen.serialization.run_directory import RunDirectory
from tfsgen.training.callbacks import CallbackDispatcher
from tfsgen.training.hardware import Hardware
from tfsgen.training.interrupts import defer_interrupt
from tfsgen.training.monitor import Monitor, plot_curves
from tfsgen.training.steps import TrainStepRunner
from tfsgen.utils.arrays import compute_weights_id, load_arrays
from tfsgen.utils.errors import InputError
from tfsgen.utils.messages import log

CHECKPOINT_SECONDS = 45
_LOGS_PER_PHASE = 100
_MAX_STEPS_PER_LOG = 100


class Trainer:
    """Trains a compiled model from its run's checkpoint, or from the start, to the last step.

    Args:
        model: A compiled `FewShotModel`.
        run: The directory to resume from and to write to.
        hardware: Where the steps run.
        dataset: Has the `train` and `validation` splits.
        callbacks: Keras callbacks.
    """

    def __init__(
        self,
        model: Any,
        run: RunDirectory,
        hardware: Hardware,
        dataset: Dataset,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self.model, self.run, self.hardware, self.dataset = model, run, hardware, dataset
        self.config: Config = model.config
        self.progress = run.read_progress()
        self._validation_steps = _list_validation_steps(self.config)
        self._callbacks = (
            CallbackDispatcher(callbacks, model, self._validation_steps) if callbacks else None
        )
        # The ID of the weights after each validation of the last phase -> that step and score.
        self._validated_weights: dict[str, tuple[int, float | None]] = {}
        if run.checkpoint_file.exists():
            assign_weights(
                model.get_named_state(), load_arrays(run.checkpoint_file), run.checkpoint_file
            )
        else:
            self._save_checkpoint()
        self._checkpoint_time = self._report_time = time.monotonic()

    def create_pipeline(self, phase: Phase) -> EpisodePipeline:
        """Prepares the model for `phase`, and returns the source of that phase's batches."""
        split = self.model.begin_phase(phase, self.dataset.split("train"), cache_features)
        return EpisodePipeline(split, phase)

    def create_validator(self) -> Callable[[int], ValidationResult]:
        """Returns the function that validates the model at a given step."""
        splits = self.dataset.split("train"), self.dataset.split("validation")
        validate: Callable[[int], ValidationResult] = self.model.create_validator(
            *splits, cache_features
        )
        return validate

    def train(self) -> None:
        """Runs the remaining steps of every phase, or fewer if a callback stops the training."""
        self._validate = self.create_validator()
        log_directory = self.run.path if self.hardware.is_chief else None
        if self._callbacks:
            self._callbacks.begin_training()
        monitor = Monitor(log_directory, self.progress.step, self.config.training.steps)
        with closing(monitor):
            for phase in self.config.spec.phases:
                if self.progress.step < phase.stop and not self._is_stop_requested:
                    self._train_phase(phase, monitor)
        if self._callbacks:
            self._finish_callbacks(self._callbacks)

    @property
    def _is_stop_requested(self) -> bool:
        return bool(self._callbacks and self.model.stop_training)

    def _train_phase(self, phase: Phase, monitor: Monitor) -> None:
        runner = TrainStepRunner(
            self.model, self.create_pipeline(phase), self.hardware, self.progress.step
        )
        phase_length = phase.stop - phase.start
        log_interval = min(max(1, phase_length // _LOGS_PER_PHASE), _MAX_STEPS_PER_LOG)
        report_steps = [
            step
            for step in range(self.progress.step + 1, phase.stop + 1)
            if step % log_interval == 0 or step in self._validation_steps
        ]
        with defer_interrupt(not self.hardware.is_cluster) as interrupted:
            for report_step in report_steps:
                rows = self._run_steps(runner, report_step, monitor, interrupted)
                logs = dict(zip(runner.log_names, rows.mean(axis=0).tolist(), strict=True))
                monitor.record(self._report(phase, self.progress.step + len(rows), logs))
                should_stop = interrupted.is_set() or self._is_stop_requested
                is_due = time.monotonic() - self._checkpoint_time > CHECKPOINT_SECONDS
                if self.progress.step == phase.stop or is_due or should_stop:
                    self._save_checkpoint()
                    if self.hardware.is_chief:
                        plot_curves(self.progress.history, self.run.path / "curves.png")
                if should_stop:
                    return

    def _run_steps(
        self,
        runner: TrainStepRunner,
        last_step: int,
        monitor: Monitor,
        interrupted: threading.Event,
    ) -> np.ndarray:
        """Trains up to `last_step` unless it is stopped, and returns the logs as [step, log]."""
        if not self._callbacks:
            return runner(last_step - self.progress.step, monitor.advance, interrupted)
        rows = []
        for step in range(self.progress.step, last_step):
            self._callbacks.begin_step(step)
            rows.append(runner(1, monitor.advance)[0])
            self._callbacks.finish_step(dict(zip(runner.log_names, rows[-1].tolist(), strict=True)))
            if interrupted.is_set() or self._is_stop_requested:
                break
        return np.stack(rows)

    def _report(self, phase: Phase, step: int, logs: dict[str, float]) -> dict[str, Any]:
        """Advances the progress to `step`, validates if that is due, and returns a history row."""
        self._require_finite(logs, step)
        if step in self._validation_steps or self._is_stop_requested:
            logs = logs | self._finish_epoch(phase, step)
        progress, now = self.progress, time.monotonic()
        progress.step = step
        progress.seconds += now - self._report_time
        self._report_time = now
        row = {"step": step, "phase": phase.name, "seconds": round(progress.seconds, 1)} | logs
        progress.history.append(row)
        if self.hardware.is_chief:
            self.run.write_metrics(progress.history)
        return row

    def _finish_epoch(self, phase: Phase, step: int) -> dict[str, float]:
        """Validates, saves the weights if they are the best so far, and returns the scores."""
        self._require_finite(self._read_weights(), step)
        scores, samples, input_count = self._validate(step)
        if samples and self.hardware.is_chief:
            grid = draw_grid(samples, input_count)
            save_png(self.run.path / "samples" / f"step_{step:07d}.png", grid)
        # Before the last phase, part of the model is untrained.
        if phase == self.config.spec.phases[-1]:
            score, best_score = scores.get("validation_accuracy"), self.progress.best_score
            if score is None or best_score is None or score > best_score:
                self._save_weights(step, score)
            if self._callbacks:
                self._validated_weights[compute_weights_id(self._read_weights())] = step, score
        if self._callbacks:
            self._callbacks.finish_epoch(scores)
        return scores

    def _finish_callbacks(self, callbacks: CallbackDispatcher) -> None:
        """Makes the run's weights those that a callback restored, and completes a stopped run."""
        trained_id = compute_weights_id(self._read_weights())
        callbacks.finish_training()
        final_id = compute_weights_id(self._read_weights())
        step, step_count = self.progress.step, self.config.training.steps
        if final_id != trained_id and final_id in self._validated_weights:
            self._save_weights(*self._validated_weights[final_id])
        elif final_id != trained_id or self.progress.best_step is None:
            # These weights lack what the last phase derives from the data, such as the base-class
            # memory and the calibration.
            self.create_pipeline(self.config.spec.phases[-1])
            scores = self.create_validator()(step_count).scores
            self._save_weights(step, scores.get("validation_accuracy"))
        if step < step_count:
            self.progress.stopped_early = True
            log(f"A callback stopped the training at step {step} of {step_count}.")
        self._save_checkpoint()

    def _read_weights(self) -> dict[str, np.ndarray]:
        return read_weight_values(self.model.get_named_weights())

    def _save_weights(self, step: int, score: float | None) -> None:
        if self.hardware.is_chief:
            self.run.write_weights(self._read_weights())
        self.progress.best_step, self.progress.best_score = step, score

    def _save_checkpoint(self) -> None:
        if self.hardware.is_chief:
            state = read_weight_values(self.model.get_named_state())
            self._require_finite(state, self.progress.step)
            self.run.save_checkpoint(state, self.progress)
        self._checkpoint_time = time.monotonic()

    def _require_finite(self, values: Mapping[str, Any], step: int) -> None:
        for name, value in values.items():
            if not np.isfinite(value).all():
                raise InputError(
                    f"Training diverged: {name} is not finite at step {step}. The last finite "
                    f"checkpoint is kept in {self.run.path}. Start a new run with a lower "
                    "--set=learning_rate."
                )


def _list_validation_steps(config: Config) -> list[int]:
    """Returns `validations` evenly spaced steps of each phase, including the phase's last step."""
    count = config.training.validations
    steps = {
        phase.start + math.ceil((phase.stop - phase.start) * index / count)
        for phase in config.spec.phases
        for index in range(1, count + 1)
    }
    return sorted(steps)
