"""Calls Keras callbacks from the training loop, as `Model.fit` would.

An epoch is the steps from one validation to the next. Epochs are numbered through all phases.
"""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tfsgen.utils.errors import InputError

_VALIDATION_PREFIX = "validation_"


def check_callbacks(callbacks: Any) -> list[keras.callbacks.Callback]:
    """Checks the `callbacks` argument of `train`.

    Args:
        callbacks: None, one Keras callback, or a list of them.

    Returns:
        The callbacks as a list.
    """
    items = [] if callbacks is None else keras.tree.flatten(callbacks)
    for item in items:
        if not isinstance(item, keras.callbacks.Callback):
            raise InputError(f"callbacks must be keras.callbacks.Callback instances, got {item!r}.")
    return list(items)


class CallbackDispatcher:
    """Translates the loop's steps and validations into the batches and epochs of Keras callbacks.

    Args:
        callbacks: The user's callbacks.
        model: The Keras model that is being trained.
        validation_steps: The sorted steps of the whole run after which the model is validated.
    """

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        model: keras.Model,
        validation_steps: Sequence[int],
    ) -> None:
        self._callbacks = keras.callbacks.CallbackList(
            list(callbacks), model=model, epochs=len(validation_steps), steps=None, verbose=0
        )
        self._model, self._epoch_starts = model, [0, *validation_steps]
        self._epoch = self._batch = self._batch_count = 0
        self._log_sums: dict[str, float] = {}
        self._epoch_logs: dict[str, float] = {}

    def begin_training(self) -> None:
        self._model.stop_training = False
        self._callbacks.on_train_begin()

    def begin_step(self, step: int) -> None:
        """Starts a batch after `step` completed steps, and its epoch if that has not begun."""
        if not self._batch_count:
            self._epoch = bisect.bisect_right(self._epoch_starts, step) - 1
            self._callbacks.on_epoch_begin(self._epoch)
        self._batch = step - self._epoch_starts[self._epoch]
        self._callbacks.on_train_batch_begin(self._batch)

    def finish_step(self, logs: Mapping[str, float]) -> None:
        """Ends the batch. The callbacks receive the means of `logs` over the epoch so far."""
        self._batch_count += 1
        self._log_sums = {name: self._log_sums.get(name, 0.0) + x for name, x in logs.items()}
        self._callbacks.on_train_batch_end(self._batch, self._compute_mean_logs())

    def finish_epoch(self, scores: Mapping[str, float]) -> None:
        """Ends the epoch. `validation_NAME` in `scores` becomes `val_NAME`."""
        self._epoch_logs = self._compute_mean_logs()
        for name, score in scores.items():
            # A run records accuracies in percent, and Keras reports fractions.
            is_percentage = name.endswith(("_accuracy", "_shot"))
            keras_name = f"val_{name.removeprefix(_VALIDATION_PREFIX)}"
            self._epoch_logs[keras_name] = score / 100 if is_percentage else score
        self._batch_count, self._log_sums = 0, {}
        self._callbacks.on_epoch_end(self._epoch, self._epoch_logs)

    def finish_training(self) -> None:
        self._callbacks.on_train_end(self._epoch_logs)

    def _compute_mean_logs(self) -> dict[str, float]:
        return {name: total / self._batch_count for name, total in self._log_sums.items()}
