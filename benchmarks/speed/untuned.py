"""Seconds for what no benchmark row covers, from a cold start, at three image sizes."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import app, flags
from PIL import Image

from benchmarks import common

SIZES = flags.DEFINE_list("sizes", ["28", "84", "128"], "The models' image sizes.")
METHODS = flags.DEFINE_list("methods", ["dam", "matchinggan"], "Which of the two to time.")
REPORTS = flags.DEFINE_boolean("reports", True, "Include a generator's, which takes minutes.")
CLASS_COUNT, IMAGES_PER_CLASS, LARGE_PHOTO_COUNT = 40, 25, 50


def write_photos(directory: Path, count: int, size: tuple[int, int], seed: int) -> None:
    """Blurred blocks that resemble each other, with the noise that makes a JPEG slow to read."""
    rng = np.random.default_rng(seed)
    pattern, noise = rng.integers(160, size=(6, 8, 3)), rng.integers(16, size=(*size[::-1], 3))
    directory.mkdir(parents=True)
    for index in range(count):
        blocks = Image.fromarray((pattern + rng.integers(64, size=pattern.shape)).astype(np.uint8))
        pixels = np.asarray(blocks.resize(size)) + noise.astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=92)


def time_process(*arguments: str, marker_file: Path | None = None) -> float:
    """Returns the seconds until a Python process ends, or until it creates `marker_file`."""
    start, marker_time = time.perf_counter(), None
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)
        while process.poll() is None:
            if marker_file and not marker_time and marker_file.exists():
                marker_time = time.perf_counter()
            time.sleep(0.01)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return (marker_time or time.perf_counter()) - start


def time_command(line: str, marker_file: Path | None = None) -> float:
    return time_process("-m", "tfsgen", *line.split(), marker_file=marker_file)


def iter_timings(size: str) -> Iterator[tuple[str, float]]:
    yield (
        f"Prepare {CLASS_COUNT * IMAGES_PER_CLASS:,} JPEGs of 500x375",
        time_process("-c", f"import tfsgen; tfsgen.configure('dam', 'photos', image_size={size})"),
    )
    for method in METHODS.value:
        run = Path(f"{method}{size}")
        train = f"train --method={method} --dataset=photos --preset=quick --run_dir={run}"
        start = time.perf_counter()
        first_step_seconds = time_command(
            f"{train} --steps=10 --set=image_size={size}", run / "metrics.jsonl"
        )
        yield f"{method}: `train`, to the first step", first_step_seconds
        yield f"{method}: `train --steps=10`, whole", time.perf_counter() - start
        if method == "dam":
            command = f"classify --model={run} --support=few"
            yield "dam: `classify` 3 images", time_command(f"{command} --query=three")
            yield (
                f"dam: `classify` {LARGE_PHOTO_COUNT} 12-MP JPEGs",
                time_command(f"{command} --query=large"),
            )
        else:
            command = f"generate --model={run} --images=few/a --out=more{size}"
            yield "matchinggan: `generate` 64 images", time_command(command)
        yield (
            f"{method}: `export`, three formats",
            time_command(f"export --model={run} --out={run}d"),
        )
        if REPORTS.value or method == "dam":
            yield f"{method}: `evaluate`, with its report", time_command(f"evaluate --model={run}")


def main(_: list[str]) -> None:
    rows: dict[str, list[str]] = {}
    with common.use_empty_directory_and_cache():
        for label in range(CLASS_COUNT):
            write_photos(Path("photos", str(label)), IMAGES_PER_CLASS, (500, 375), label)
        for seed, label in enumerate("ab"):
            write_photos(Path("few", label), 3, (500, 375), seed)
        write_photos(Path("three"), 3, (500, 375), 0)
        write_photos(Path("large"), LARGE_PHOTO_COUNT, (4000, 3000), 0)
        for size in SIZES.value:
            for name, seconds in iter_timings(size):
                rows.setdefault(name, []).append(f"{seconds:.1f}")
    header = ["Seconds", *(f"{size} px" for size in SIZES.value)]
    common.print_table(header, [[name, *cells] for name, cells in rows.items()])


if __name__ == "__main__":
    app.run(main)
