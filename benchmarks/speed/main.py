"""Times tfsgen beside its peers, in interleaved rounds. A ratio above 1 means that we are faster.

bin/bench --data_dir=DIR [--json] [--only=episodes,query] [--rounds=5] [--quick]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

import tfsgen
from benchmarks.speed import sort_photos
from tfsgen.data.catalog import load_dataset, resolve_data_dir

JSON = flags.DEFINE_boolean("json", False, "Print a list of {name, ours, peer, ratio, target}.")
ONLY = flags.DEFINE_list("only", None, "The rows or cases to run [all].")
ROUNDS = flags.DEFINE_integer("rounds", 5, "Rounds of each measurement, for the median.", 1)
MINUTES = flags.DEFINE_float("minutes", 10, "The training time limit in time_to_accuracy.", 0)
QUICK = flags.DEFINE_boolean("quick", False, "One case of most rows, in two rounds.")
DATA_DIR = flags.DEFINE_string("data_dir", None, "Where cifar100/ and photos/grocery.zip are.")

TORCH_PYTHON = Path(__file__).parents[2] / "runs/peers/bin/python"
# glibc otherwise returns each large tensor to the system, and PyTorch pays for the page faults.
KEEP_FREED_MEMORY = dict.fromkeys(
    ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), "2000000000"
)
TRAINING_ENVIRONMENT = {"TF_ENABLE_ONEDNN_OPTS": "1"}
FORMATS = ("savedmodel", "onnx", "tflite")
# Keras' own ONNX export of the generator does not load.
STOCK_FORMATS = dict.fromkeys(("run", *FORMATS), "tflite") | {"savedmodel": "savedmodel"}
SERVING_TARGETS = {
    "query/savedmodel": 1.5,
    "generate/savedmodel": 1.5,
}  # Targets, through the C API.
PEAK_FRACTION_TARGETS = {"dam_default": 0.75, "matchinggan_default": 0.4}
CONV4 = {"preset": "paper", "batch_size": 1, "augment": ()}
NETWORKS = {"conv4": CONV4, "pool_before_norm": CONV4 | {"pool_before_norm": True}}
STEPS = {
    "dam_step_1shot": (("dam", "fc100", {"preset": "paper"}), 2),
    "dam_step_5shot": (("dam", "fc100", {"preset": "paper", "shots": 5}), 2),
    "gan_step/paper": (("matchinggan", "glyphs", {"preset": "paper"}), 2),
    "gan_step/default": (("matchinggan", "glyphs", {}), 2),
}
Call = tuple[Any, ...]  # The worker's module, its case, and that case's arguments.
# Name -> (our call, the peer's call, target)
ROWS: dict[str, tuple[Call, Call, float]] = {
    **{
        f"{row}/{case}": (
            ("tfsgen_cases", "step", "protonet", "fc100", fields),
            ("torch_peers", "episodes", tuned),
            target,
        )
        for row, tuned, target in (("episodes", False, 3), ("episodes_tuned", True, 1.3))
        for case, fields in NETWORKS.items()
    },
    **{
        name: (("tfsgen_cases", "step", *run), ("keras_peers", "step", *run), target)
        for name, (run, target) in STEPS.items()
    },
    **{
        (name := f"{row}/{x}"): (
            ("tfsgen_cases", row, x),
            ("torch_peers", row),
            SERVING_TARGETS.get(name, 3),
        )
        for row in ("evaluate", "query")
        for x in ("run", *FORMATS)
    },
    **{
        (name := f"generate/{x}"): (
            ("tfsgen_cases", "generate", x),
            ("keras_peers", "generate", stock),
            SERVING_TARGETS.get(name, 2),
        )
        for x, stock in STOCK_FORMATS.items()
    },
    **{
        f"share_of_peak/{method}_{preset}": (
            ("tfsgen_cases", "step", method, dataset, {"preset": preset}),
            ("keras_peers", "step_at_peak", method, dataset, {"preset": preset}),
            PEAK_FRACTION_TARGETS.get(f"{method}_{preset}", 0.6),
        )
        for method, dataset, presets in (
            ("dam", "fc100", ("default", "quick", "paper")),
            ("matchinggan", "glyphs", ("default", "paper")),
        )
        for preset in presets
    },
}
TIME_TO_ACCURACY_CASES = {
    f"time_to_accuracy/{dataset}": dataset for dataset in ("fc100", "cifar_fs")
}
TARGET_ACCURACIES = {
    "fc100": 30.0,
    "cifar_fs": 48.0,
}  # 5-way 1-shot accuracy on validation classes.
SEED_COUNT = 3
QUICK_CASES = [
    "episodes/conv4",
    "episodes_tuned/conv4",
    "dam_step_1shot",
    "query/run",
    "generate/onnx",
]
SORT_CASES = {f"sort_photos/{name}": name for name in ("dinov2-small", "mobilenet", "resnet18")}


@contextmanager
def open_workers(directory: Path) -> Iterator[Callable[..., Any]]:
    """A new process for each call, as a user's would be. Only one works at a time."""
    processes: dict[str, Any] = {}

    def call_worker(module_name: str, *request: Any) -> Any:
        if (call := repr((module_name, request))) not in processes:
            python = TORCH_PYTHON if module_name == "torch_peers" else sys.executable
            data = {"TFSGEN_DATA_DIR": str(resolve_data_dir(DATA_DIR.value) or "")}
            tuning = KEEP_FREED_MEMORY if module_name == "torch_peers" else {}
            if (module_name, request[0]) in (
                ("tfsgen_cases", "step"),
                ("keras_peers", "step_at_peak"),
            ):
                tuning = TRAINING_ENVIRONMENT
            process = subprocess.Popen(
                [python, "-m", f"benchmarks.speed.{module_name}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=directory,
                env=os.environ | data | tuning,
                text=True,
            )
            processes[call] = stack.enter_context(process)
        process = processes[call]
        print(json.dumps(request), file=process.stdin, flush=True)
        return json.loads(
            process.stdout.readline() or sys.exit(f"{module_name} failed on {request}.")
        )

    with ExitStack() as stack:
        yield call_worker


def write_images(directory: Path) -> None:
    """As arrays, which the peers can read without tfsgen."""
    for name in TIME_TO_ACCURACY_CASES.values():
        for title, split in load_dataset(name, DATA_DIR.value).splits.items():
            np.save(directory / f"{name}-{title}.npy", split.images[np.stack(split.members)])
    glyphs = load_dataset("glyphs").split("test")
    np.save(directory / "glyphs.npy", glyphs.images[glyphs.members[0][:3]])


def is_selected(name: str) -> bool:
    return not ONLY.value or bool({name, name.split("/")[0]} & set(ONLY.value))


def iter_measurements(directory: Path) -> Iterator[tuple[str, float | None, float, float]]:
    """Each case's name, our seconds, the peer's, and the target."""
    for _, group in groupby(filter(is_selected, ROWS), lambda name: name.split("/")[0]):
        cases = {name: ROWS[name] for name in group}
        calls = {repr(call): call for case in cases.values() for call in case[:2]}  # Shared peers.
        with open_workers(directory) as call_worker:
            rounds = [
                {key: call_worker(*x) for key, x in calls.items()} for _ in range(ROUNDS.value)
            ]
        for name, (*pair, target) in cases.items():
            yield name, *(statistics.median(x[repr(call)] for x in rounds) for call in pair), target
    for name in filter(is_selected, TIME_TO_ACCURACY_CASES):
        seed_seconds = []
        for seed in range(min(SEED_COUNT, ROUNDS.value)):
            request = (
                "time_to_accuracy",
                TIME_TO_ACCURACY_CASES[name],
                TARGET_ACCURACIES[TIME_TO_ACCURACY_CASES[name]],
                seed,
                60 * MINUTES.value,
            )
            with open_workers(directory) as call_worker:
                seed_seconds.append(
                    [
                        call_worker(worker_name, *request)
                        for worker_name in ("tfsgen_cases", "torch_peers")
                    ]
                )
        ours, peer = np.median(seed_seconds, 0).tolist()
        yield name, ours if np.isfinite(ours) else None, peer, 10
    for name in filter(is_selected, SORT_CASES):
        if not (directory / "support").exists():
            data_dir = resolve_data_dir(DATA_DIR.value) or Path()
            sort_photos.write_photos(data_dir / "photos" / "grocery.zip", directory)
        tfsgen.load(SORT_CASES[name])  # Both commands then find the weights on disk.
        commands = sort_photos.list_commands(SORT_CASES[name], TORCH_PYTHON)
        rounds = [
            [sort_photos.time_command(x, directory) for x in commands] for _ in range(ROUNDS.value)
        ]
        (ours, our_score), (peer, peer_score) = np.median(rounds, 0).tolist()
        print(f"{name}: {our_score:.1f}% correct, peer {peer_score:.1f}%", file=sys.stderr)
        yield name, ours, peer, 2


def main(_: list[str]) -> None:
    if QUICK.value:
        flags.set_default(ONLY, QUICK_CASES)
        flags.set_default(ROUNDS, 2)
    if unknown := set(ONLY.value or ()) - {
        x for n in (*ROWS, *TIME_TO_ACCURACY_CASES, *SORT_CASES) for x in (n, n.split("/")[0])
    }:
        raise app.UsageError(
            f"--only has the unknown row {unknown.pop()!r}. Expected any of: "
            f"{', '.join(ROWS | TIME_TO_ACCURACY_CASES | SORT_CASES)}."
        )
    rows, table = [], sys.stderr if JSON.value else sys.stdout
    with tempfile.TemporaryDirectory() as directory:
        write_images(Path(directory))
        for name, ours, peer, target in iter_measurements(Path(directory)):
            ratio = peer / ours if ours else 0.0  # None: the accuracy was not reached.
            rows.append(
                {"name": name, "ours": ours, "peer": peer, "ratio": ratio, "target": target}
            )
            times = f"{1000 * (ours or np.nan):10.2f} ms, peer {1000 * peer:10.2f} ms"
            print(f"{name:32} {times}: {ratio:5.2f}x, target {target}x", file=table, flush=True)
    if JSON.value:
        print(json.dumps(rows, indent=1))


if __name__ == "__main__":
    app.run(main)
