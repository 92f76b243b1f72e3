"""Runs and tasks of 0.5.0 keep the labels and the preprocessing that they were made with."""

import hashlib
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from tiny import make_patterns, write_classes

import tfsgen
from tfsgen.data.catalog import load_dataset
from tfsgen.serialization import migrations

IMAGES = make_patterns(6, 2)


def compute_format_2_digest(images, names):
    return hashlib.sha256(images.tobytes() + ascii(names).encode()).hexdigest()[:20]


def test_a_run_that_named_classes_with_their_split_finds_its_data(tmp_path):
    split = {"test": ["test/x0", "test/x1"], "train": [f"train/class{i}" for i in range(3)]}
    split["validation"] = ["train/class3"]
    write_classes(tmp_path / "test", IMAGES[:2], "x")
    write_classes(tmp_path / "train", IMAGES[2:])
    names = [name for part in split.values() for name in part for _ in range(2)]
    load, digest = partial(load_dataset, tmp_path), compute_format_2_digest(IMAGES, names)
    dataset = migrations.reload_run_dataset(load, 2, digest, split)
    assert [x.names for x in dataset.splits.values()] == [
        ("class0", "class1", "class2"),
        ("class3",),
        ("x0", "x1"),
    ]
    (tmp_path / "test/x0/0.png").unlink()
    assert migrations.reload_run_dataset(load, 2, digest, split) is None


def test_a_run_that_scaled_each_image_alone_finds_its_data(tmp_path):
    for name, level in (("a", 1023), ("b", 4095), ("c", 4095)):
        (tmp_path / name).mkdir()
        Image.fromarray(np.full((16, 16), level, np.uint16)).save(tmp_path / name / "0.png")
    digest = compute_format_2_digest(np.full((3, 16, 16), 255, np.uint8), list("abc"))
    split, load = (
        {"train": ["a"], "validation": ["b"], "test": ["c"]},
        partial(load_dataset, tmp_path),
    )
    assert migrations.reload_run_dataset(load, 2, digest, split).digest == digest
    assert migrations.reload_run_dataset(load, 3, digest, split) is None


def test_an_earlier_task_keeps_its_white_background():
    stored = Path(__file__).parent / "stored" / "v3"
    task = tfsgen.load(stored / "dam").load_task(stored / "task.npz")
    assert (task.image.background, task.image.white_levels) == ("white", ())
