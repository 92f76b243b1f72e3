"""Time and peak private memory of each job, at a tenth of a large size and at that size."""

import math
import os
import re
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np
from absl import app, flags

import tfsgen
from benchmarks import common

JOB = flags.DEFINE_string("job", None, "Run one job, in this process.")
SIZE = flags.DEFINE_integer("size", None, "Its size.")
EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "labelled"
_TIERED_CLASSES, _TIERED_IMAGES = 608, 779_165


def sample_drawings(count: int) -> np.ndarray:
    """Clean drawings, which need no stroke extraction."""
    examples = tfsgen.load("matchinggan-omniglot").prepare(EXAMPLES)
    return examples[np.random.default_rng(0).integers(len(examples), size=count)]


def adapt(classes: int) -> None:
    tfsgen.load("dam-omniglot").adapt(sample_drawings(20 * classes), np.arange(20 * classes) // 20)


def classify(queries: int) -> None:
    images = sample_drawings(100)
    task = tfsgen.load("dam-omniglot").adapt(images[:5], range(5))
    assert sum(1 for _ in task.classify(images[i % 100] for i in range(queries))) == queries


def generate(count: int) -> None:
    batches = tfsgen.load("matchinggan-omniglot").generate_batches(sample_drawings(3), count)
    assert sum(map(len, batches)) == count


def get_synthetic_file(images: int) -> Path:
    """Distinct images of 84 px, in as many classes as tiered-ImageNet has."""
    path = Path(f"{images}.npy")
    if not path.exists():
        shape = (_TIERED_CLASSES, math.ceil(images / _TIERED_CLASSES), 84, 84, 3)
        array = np.lib.format.open_memmap(path, "w+", np.uint8, shape)
        rng = np.random.default_rng(0)
        shared_noise = rng.integers(256, size=shape[1:], dtype=np.uint8)
        for members in array:
            members[:] = shared_noise ^ rng.integers(256, size=shape[2:], dtype=np.uint8)
        array.flush()
    return path


def prepare(images: int) -> None:
    tfsgen.configure("dam", get_synthetic_file(images))


def train(images: int) -> None:
    """The default network, on few features: embedding them all would take most of the time."""
    tfsgen.train("dam", get_synthetic_file(images), f"train{images}", steps=25, cached_images=10)


def train_metric(images: int) -> None:
    """All the features, at their default size, from a narrow network."""
    tfsgen.train(
        "dam", get_synthetic_file(images), f"metric{images}", steps=25, widths=(8, 8, 8, 8)
    )


def time_pipeline(images: int) -> None:
    """Reading and augmenting a batch with nothing in the page cache, beside a whole step."""
    from tfsgen.data.catalog import load_dataset
    from tfsgen.data.episodes import EpisodePipeline
    from tfsgen.layers.construction import use_dtype_policy
    from tfsgen.training.hardware import choose_hardware
    from tfsgen.training.steps import TrainStepRunner

    config = tfsgen.configure("dam", get_synthetic_file(images))
    split = load_dataset(get_synthetic_file(images)).split("train")
    with Path(split.images.filename).open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    hardware, pipeline = choose_hardware(config), EpisodePipeline(split, config.spec.phases[0])
    with use_dtype_policy(hardware.precision):
        model = tfsgen.DAM(config)
        model.compile()
    run_steps, batches = TrainStepRunner(model, pipeline, hardware, 0), iter(pipeline.dataset(1000))
    operations = {
        "A step": lambda: run_steps(1, lambda _: None),
        "Its batch": lambda: next(batches),
    }
    for name, operation in operations.items():
        timeit.timeit(operation, number=6)  # Compiles, and drains the prefetch buffer.
        milliseconds = 1000 * timeit.timeit(operation, number=20) / 20
        print(f"{name}, of {images:,} images: {milliseconds:.1f} ms")


JOBS_BY_NAME = {
    "adapt": (adapt, 1000, "classes of 20 images"),
    "classify": (classify, 100_000, "queries"),
    "generate": (generate, 100_000, "images"),
    **{job.__name__: (job, _TIERED_IMAGES, "images") for job in (prepare, train, train_metric)},
    "pipeline": (time_pipeline, _TIERED_IMAGES, "images"),
}
SELECTED_JOBS = flags.DEFINE_list(
    "jobs", list(JOBS_BY_NAME), "Which to measure. From prepare on, they need 37 GB."
)


def measure_job(job: str, size: int) -> list[str]:
    """Mapped files are left out of the memory: the system can drop their pages at any time."""
    if job not in ("adapt", "classify", "generate"):
        get_synthetic_file(size)
    start, peak_kilobytes = time.perf_counter(), 0
    process = subprocess.Popen(
        [sys.executable, "-m", __spec__.name, f"--job={job}", f"--size={size}"]
    )
    while process.poll() is None:
        match = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak_kilobytes = max(peak_kilobytes, int(match[1]) if match else 0)
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{job} failed.")
    return [f"{time.perf_counter() - start:.1f}", f"{peak_kilobytes / 1024:.0f}"]


def main(_: list[str]) -> None:
    if JOB.value:
        JOBS_BY_NAME[JOB.value][0](SIZE.value)
        return
    with common.use_empty_directory_and_cache():
        rows = [
            [f"{job}: {size:,} {unit}", *measure_job(job, size // 10), *measure_job(job, size)]
            for job, (_, size, unit) in JOBS_BY_NAME.items()
            if job in SELECTED_JOBS.value
        ]
    common.print_table(["", "A tenth, s", "MB", "Whole, s", "MB"], rows)


if __name__ == "__main__":
    app.run(main)
