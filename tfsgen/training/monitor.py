"""A run's progress bar, TensorBoard log and learning curves."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import tensorflow as tf
from matplotlib.figure import Figure
from tqdm import tqdm

from tfsgen.utils.files import write_file_atomically

_INDEX_COLUMNS = ("step", "phase", "seconds")  # Every other column of a history row is a metric.
_PROGRESS_BAR_METRICS = ("loss", "accuracy", "reconstruction", "validation_accuracy")
_LOG_FILE_INTERVAL_SECONDS = 30
# TensorBoard raises this on a full disk. The run's next own write reports that more clearly.
_SUMMARY_WRITE_ERROR = tf.errors.OpError
_PLOT_COLUMNS, _FIGURE_WIDTH_INCHES, _ROW_HEIGHT_INCHES = 3, 11, 2.6
_MAX_MARKED_POINTS = 29


class Monitor:
    """Shows a run's progress, and writes its metrics for TensorBoard.

    Args:
        run_directory: Gets a `tensorboard` subdirectory. With None there is only the progress bar.
        first_step: The number of steps that were completed earlier.
        step_count: The number of steps of the whole run.
    """

    def __init__(self, run_directory: Path | None, first_step: int, step_count: int) -> None:
        self._writer = tf.summary.create_noop_writer()
        if run_directory:
            with suppress(_SUMMARY_WRITE_ERROR):
                self._writer = tf.summary.create_file_writer(str(run_directory / "tensorboard"))
        self._bar = tqdm(initial=first_step, total=step_count, unit="step", smoothing=0.05)
        if not self._bar.fp.isatty():
            self._bar.mininterval = self._bar.maxinterval = _LOG_FILE_INTERVAL_SECONDS
        self._displayed_metrics: dict[str, str] = {}

    def advance(self, step_count: int) -> None:
        """Moves the progress bar by `step_count` steps."""
        self._bar.update(step_count)

    def record(self, row: dict[str, Any]) -> None:
        """Writes and displays the metrics of one history row."""
        with suppress(_SUMMARY_WRITE_ERROR), self._writer.as_default(step=row["step"]):
            for name in row.keys() - set(_INDEX_COLUMNS):
                tf.summary.scalar(f"{row['phase']}/{name}", row[name])
        for name in _PROGRESS_BAR_METRICS:
            if name in row:
                self._displayed_metrics[name] = f"{row[name]:.3g}"
        self._bar.set_description(row["phase"], refresh=False)
        self._bar.set_postfix(self._displayed_metrics, refresh=False)

    def close(self) -> None:
        self._bar.close()
        with suppress(_SUMMARY_WRITE_ERROR):
            self._writer.close()


def plot_curves(history: list[dict[str, Any]], path: Path) -> None:
    """Writes a PNG file with one plot for each metric, and one line for each phase.

    Args:
        history: Rows with `step`, `phase`, `seconds` and metrics.
        path: The file to write.
    """
    columns = dict.fromkeys(name for row in history for name in row)
    metric_names = [name for name in columns if name not in _INDEX_COLUMNS]
    row_count = math.ceil(len(metric_names) / _PLOT_COLUMNS)
    figure = Figure((_FIGURE_WIDTH_INCHES, _ROW_HEIGHT_INCHES * row_count), layout="constrained")
    for plot_index, name in enumerate(metric_names, 1):
        axes = figure.add_subplot(row_count, _PLOT_COLUMNS, plot_index, title=name, xlabel="step")
        for phase in dict.fromkeys(row["phase"] for row in history):
            rows = [row for row in history if row["phase"] == phase and name in row]
            style = ".-" if len(rows) <= _MAX_MARKED_POINTS else "-"
            axes.plot(
                [row["step"] for row in rows], [row[name] for row in rows], style, label=phase
            )
    figure.axes[0].legend()
    with write_file_atomically(path) as stream:
        figure.savefig(stream, format="png", dpi=90)
