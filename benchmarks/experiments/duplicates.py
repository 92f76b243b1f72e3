"""`evaluate --support` with and without augmented copies, and what the search for copies costs."""

import runpy
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from absl import app, flags
from PIL import Image

import tfsgen
from tfsgen.evaluation.own_classes import duplicates

DATA_DIR = flags.DEFINE_string("data_dir", None, "Where the benchmarks' archives are.")
MODEL = flags.DEFINE_string("model", "mobilenet", "The classifier.")
DATASETS = flags.DEFINE_list("datasets", ["leaves", "aerial", "grocery"], "Archives of photos/.")
CLASS_COUNT = flags.DEFINE_integer("classes", 10, "Classes of each.")
IMAGE_COUNT = flags.DEFINE_integer("images", 8, "Original images a class.")
TESTS = Path(__file__).parents[2] / "tests"
AUGMENTATIONS = runpy.run_path(str(TESTS / "augmented_copies.py"))["AUGMENTATIONS"]


def write_dataset(archive_path: Path, directory: Path, with_copies: bool) -> None:
    """Writes the originals, and with `with_copies` one copy of each by every augmentation."""
    rng, classes = np.random.default_rng(0), dict[str, list[str]]()
    with zipfile.ZipFile(archive_path) as archive:
        for name in sorted(x for x in archive.namelist() if x.endswith(".jpg")):
            classes.setdefault(name.split("/")[-2], []).append(name)
        for label in list(classes)[1::2][: CLASS_COUNT.value]:
            (directory / label).mkdir(parents=True)
            for index, name in enumerate(classes[label][: IMAGE_COUNT.value]):
                image = Image.open(archive.open(name)).convert("RGB")
                image.save(directory / label / f"{index}-0.png", compress_level=1)
                for augment in AUGMENTATIONS if with_copies else ():
                    path = directory / label / f"{index}-{augment.__name__}.png"
                    augment(image, rng).save(path, compress_level=1)


def evaluate(model: Any, directory: Path) -> list[str]:
    start = time.process_time()
    result = model.evaluate(support=directory)
    originals = [{file.rpartition("-")[0] for file in files} for files in result["duplicates"]]
    return [
        f"{result['accuracy']:.1f}",
        f"{result['scored']} of {result['examples']}",
        str(sum(len(names) - 1 for names in originals)),
        f"{time.process_time() - start:.1f}",
    ]


def main(_: list[str]) -> None:
    model = tfsgen.load(MODEL.value)
    print("| Data | Images | Accuracy, % | Scored | Originals merged | CPU seconds |")
    print("| --- " * 6 + "|")
    for name in DATASETS.value:
        with tempfile.TemporaryDirectory() as scratch:
            originals, augmented = Path(scratch, "originals"), Path(scratch, "augmented")
            for directory in (originals, augmented):
                archive = Path(DATA_DIR.value, "photos", f"{name}.zip")
                write_dataset(archive, directory, with_copies=directory == augmented)
            rows = {"originals": evaluate(model, originals), "copies": evaluate(model, augmented)}
            with mock.patch.multiple(
                duplicates, _find_dihedral_copies=lambda _: [], _find_warped_copies=lambda _: []
            ):
                rows["copies, no search for flips or rotations"] = evaluate(model, augmented)
        for title, cells in rows.items():
            print("|", " | ".join([name, title, *cells]), "|", flush=True)


if __name__ == "__main__":
    flags.mark_flag_as_required(DATA_DIR)
    app.run(main)
