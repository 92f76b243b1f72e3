"""Shared by the benchmarks: flags, short runs of the `paper` preset, and Markdown tables."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

import tfsgen
from tfsgen.evaluation.presentation import format_interval
from tfsgen.evaluation.statistics import compute_mean_interval

DATA_DIR = flags.DEFINE_string("data_dir", None, "Where the benchmarks' archives are.")
RUNS = flags.DEFINE_string("runs", "runs/reproductions", "Where the runs are kept.")
STEPS = flags.DEFINE_integer("steps", None, "Steps of each short run.", 1)
EPISODES = flags.DEFINE_integer("episodes", 1000, "Test episodes.", 1)
FULL = flags.DEFINE_boolean("full", True, "Include the run of 120,000 episodes.")

SHORT_STEPS = 1500  # Four episodes each.
TASKS_PER_STEP = 4


def get_short_run_fields() -> dict[str, Any]:
    """A short run is the start of the paper's schedule, validated twice."""
    return {"steps": STEPS.value or SHORT_STEPS, "validations": 2, "validation_episodes": 200}


def train_paper(method: str, dataset: str, name: str, **fields: Any) -> Any:
    run_dir = Path(RUNS.value, f"{method}-{dataset}-{name}")
    return tfsgen.train(method, dataset, run_dir, preset="paper", data_dir=DATA_DIR.value, **fields)


def train_short(method: str, dataset: str, shots: int = 1, variant: str = "", **fields: Any) -> Any:
    name = f"{shots}shot-{variant}".rstrip("-")
    return train_paper(method, dataset, name, shots=shots, **get_short_run_fields(), **fields)


def train_full() -> Any:
    return train_paper("dam", "fc100", "1shot-full")


def format_episode_count(model: Any) -> str:
    return f"{model.config.steps * TASKS_PER_STEP:,}"


def measure_clean_accuracy(model: Any) -> str:
    result = model.evaluate(ways=5, episodes=EPISODES.value, data_dir=DATA_DIR.value)
    return format_interval(result["accuracy"], result["ci95"], 1)


@contextmanager
def use_empty_directory_and_cache() -> Iterator[None]:
    """For timings from a cold start. Processes started in the block inherit both."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["TFSGEN_CACHE_DIR"] = str(Path(directory, "cache"))
        yield


def format_mean(values: Sequence[float] | np.ndarray, digits: int = 1) -> str:
    """Formats the mean of `values` with its 95% confidence interval."""
    return format_interval(*compute_mean_interval(values), digits)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |")
    print(flush=True)
