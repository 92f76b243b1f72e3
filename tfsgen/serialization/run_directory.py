"""A run: a stored model, together with the files that resume its training."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tfsgen.serialization.model_directory import ModelDirectory, ModelInfo
from tfsgen.utils.arrays import load_arrays, save_arrays
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import (
    lock_file,
    read_json,
    remove_abandoned_directories,
    write_bytes,
    write_json,
)

_PROGRESS_KEY = "progress.json"


@dataclass
class Progress:
    """The part of a checkpoint that is not a variable. The step determines the phase.

    Attributes:
        step: The number of completed steps.
        seconds: The training time so far.
        best_step: The step of the weights in weights.npz.
        best_score: Their validation accuracy in percent. None for a generator.
        history: The rows of metrics.jsonl.
        stopped_early: Whether a callback ended the run before its last step.
    """

    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_score: float | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    stopped_early: bool = False


class RunDirectory(ModelDirectory):
    """Reads and writes the files of a training run.

    Args:
        path: The directory. It need not exist yet.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.split_file = path / "split.json"
        self.checkpoint_file = path / "checkpoint.npz"

    def read_resumable_info(self) -> ModelInfo | None:
        """Reads the run that training in this directory would resume.

        Returns:
            Its run.json, or None if a new run can start here.

        Raises:
            InputError: If the directory holds anything else.
        """
        if not self.info_file.exists():
            if self.path.is_file() or any(self.path.glob("[!.]*")):
                raise InputError(f"{self.path} exists and is not a run. Choose a new --run_dir.")
            return None
        try:
            info = self.read_info()
        except InputError as error:
            raise InputError(f"{error} Choose a new --run_dir.") from error
        if self.weights_file.exists() and not self.checkpoint_file.exists():
            raise InputError(
                f"{self.path} holds a model but no checkpoint to resume from. Choose a new "
                f"--run_dir; add --init={self.path} to start from that model."
            )
        return info if self.checkpoint_file.exists() else None

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Excludes other training processes, and removes the partial files of killed ones."""
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_file(self.path / ".lock", timeout=0))
            except TimeoutError as error:
                raise InputError(
                    f"Another process is training in {self.path}. Wait, or use a new --run_dir."
                ) from error
            for directory in (self.path, self.path / "samples"):
                remove_abandoned_directories(directory)
            yield

    def initialize(self, info: ModelInfo, class_names: Mapping[str, list[str]]) -> None:
        """Writes `info`, and the `class_names` of each split, before training starts or resumes."""
        if (
            not self.info_file.exists()
        ):  # Written first, since it identifies the directory as a run.
            self.write_info(ModelInfo(info.config))
        write_json(self.split_file, class_names)
        self.write_info(info)

    def read_split(self) -> dict[str, list[str]]:
        """Returns the class names of each split."""
        return dict(read_json(self.split_file))

    def save_checkpoint(self, state: Mapping[str, np.ndarray], progress: Progress) -> None:
        """Replaces the checkpoint with `state`, the variables by name, and with `progress`."""
        encoded = np.frombuffer(json.dumps(asdict(progress)).encode(), np.uint8)
        save_arrays(self.checkpoint_file, {**state, _PROGRESS_KEY: encoded})

    def read_progress(self) -> Progress:
        """Returns the checkpoint's progress, or that of step 0 if there is no checkpoint."""
        if not self.checkpoint_file.exists():
            return Progress()
        encoded = load_arrays(self.checkpoint_file, only=[_PROGRESS_KEY])[_PROGRESS_KEY]
        return Progress(**json.loads(encoded.tobytes()))

    def write_metrics(self, history: list[dict[str, Any]]) -> None:
        """Replaces metrics.jsonl with one line for each row of `history`."""
        lines = "".join(json.dumps(row) + "\n" for row in history)
        write_bytes(self.path / "metrics.jsonl", lines.encode())
