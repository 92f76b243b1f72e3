import gc
import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

# Two test processes share two cores; more threads would only contend.
os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", OMP_NUM_THREADS="1")
os.environ.update(OPENBLAS_NUM_THREADS="1", TF_CPP_MIN_LOG_LEVEL="3")
os.environ.pop("TFSGEN_DATA_DIR", None)

import numpy as np
from evaluation_budget import reduce_evaluation_work
from tiny import TINY_CLASSIFIER, TINY_GENERATOR

import tfsgen
from tfsgen.utils.downloads import NetworkError

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

# Tracing makes millions of small objects, which the collector would walk again and again.
gc.set_threshold(200_000, 20, 100)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# These take long to create, or start a browser.
SLOW_FIXTURES = {
    "dist",
    "fitted",
    "directories",
    "drawing_directories",
    "reference_root",
    "browser",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the users of slow fixtures, and starts with the slow files so that no worker idles."""
    is_slow_by_file = {}
    for item in items:
        if SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        is_slow_by_file.setdefault(item.path, []).append(bool(item.get_closest_marker("slow")))
    items.sort(key=lambda item: -np.mean(is_slow_by_file[item.path]))


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A directory for all the test processes, so that what is slow is made once."""
    if reused := os.environ.get("TFSGEN_TEST_REUSE"):  # Keeps the fixtures between test runs.
        Path(reused).mkdir(parents=True, exist_ok=True)
        return Path(reused)
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if os.environ.get("PYTEST_XDIST_WORKER") else base_directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(shared):
    os.environ["TFSGEN_CACHE_DIR"] = str(shared / "cache")


@pytest.fixture(autouse=True)
def reduced_work(request, monkeypatch):
    """Omits the slowest parts of a miniature run, except in shared fixtures and `whole` tests."""
    from tfsgen.training import job, loop

    if not request.node.get_closest_marker("whole"):
        monkeypatch.setattr(job, "add_graphs", lambda *_: None)
        monkeypatch.setattr(loop, "plot_curves", lambda *_: None)
        reduce_evaluation_work(monkeypatch)


@pytest.fixture(scope="session")
def made_once(shared):
    def make(name, write):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / f"{name}.done").exists():
                write(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return make


@pytest.fixture(scope="session")
def real_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the benchmarks' archives in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def glyphs():
    from tfsgen.data.catalog import load_dataset

    return load_dataset("glyphs")


@pytest.fixture(scope="session")
def dam(made_once):
    fields = TINY_CLASSIFIER | {"preset": "quick", "steps": 400, "pretrain_fraction": 0.9}
    return tfsgen.load(made_once("dam", lambda run: tfsgen.train("dam", "glyphs", run, **fields)))


@pytest.fixture(scope="session")
def gan(made_once):
    fields = TINY_GENERATOR | {"preset": "quick", "steps": 60}
    return tfsgen.load(
        made_once("gan", lambda run: tfsgen.train("matchinggan", "glyphs", run, **fields))
    )


@pytest.fixture(scope="session")
def dist(dam, gan, made_once):
    def write(root):
        for name, model in (("dam", dam), ("gan", gan)):
            model.export(root / name, "savedmodel,onnx,tflite,serving")

    return made_once("dist", write)


@pytest.fixture(scope="session")
def unseen(glyphs):
    """uint8 [class, sample, 28, 28, 1]."""
    split = glyphs.split("test")
    return np.stack([split.images[rows] for rows in split.members])


@pytest.fixture(scope="session")
def task_directory(glyphs, tmp_path_factory):
    """labelled/ with 4 unseen classes of unequal size, and unlabelled/ with 3 others of each."""
    from tfsgen.preprocessing.grids import save_png

    root, split = tmp_path_factory.mktemp("task"), glyphs.split("test")
    for index, name in enumerate(["ant", "bee", "cat", "dog"]):
        images = split.images[split.members[index]]
        for shot in range(index + 3):
            save_png(root / "labelled" / name / f"{shot}.png", images[shot])
        for shot in range(3):
            save_png(root / "unlabelled" / f"{name}{shot}.png", images[10 + shot])
    return root


@pytest.fixture(scope="session")
def inception_weights():
    from tfsgen.evaluation.generation.inception import download_weights

    try:
        download_weights()
    except NetworkError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def ready():
    """`tfsgen.load`, which skips a test where Hugging Face cannot be reached."""

    def load(name):
        try:
            return tfsgen.load(name)
        except NetworkError as error:
            pytest.skip(str(error))

    return load
