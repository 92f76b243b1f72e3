"""The models in the package, and the README's first commands from an installed wheel."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tiny import load_with_keras_engine

import tfsgen
from tfsgen.evaluation.target import open_model_target
from tfsgen.inference.loading import list_bundled_names
from tfsgen.serialization.model_directory import BUNDLED_DIRECTORY
from tfsgen.utils.arrays import load_arrays

ROOT = Path(__file__).parents[1]
NAMES = ["dam-cifar_fs", "dam-fc100", "dam-omniglot", "matchinggan-omniglot", "matchinggan-photos"]
LABELLED, UNLABELLED = ROOT / "examples" / "labelled", ROOT / "examples" / "unlabelled"


def read_card(name):
    return json.loads((BUNDLED_DIRECTORY / name / "card.json").read_text())


def test_five_float16_models_fit_in_25_mb():
    assert list_bundled_names() == NAMES
    assert sum(file.stat().st_size for file in BUNDLED_DIRECTORY.rglob("*")) < 25e6
    for name in NAMES:
        weights = load_arrays(BUNDLED_DIRECTORY / name / "weights.npz").values()
        assert {array.dtype.name for array in weights} == {"float16"}
        assert sum(array.size for array in weights) == read_card(name)["parameters"] < 3e6
        assert (BUNDLED_DIRECTORY / name / "graphs.npz").stat().st_size < 3e5


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_keras_and_onnx_runtime_agree(name):
    model = tfsgen.load(name)
    keras_model = load_with_keras_engine(model)
    if model.config.kind == "generator":
        for count in (1, 3, 20):
            inputs = np.resize(model.prepare(LABELLED), (count, *model.prepare(LABELLED).shape[1:]))
            assert_allclose(*(x.generate(inputs).astype(int) for x in (model, keras_model)), atol=2)
    else:
        probabilities = [x.adapt(LABELLED).predict(UNLABELLED) for x in (model, keras_model)]
        assert_allclose(*probabilities, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES[:3])
def test_model_card_accuracy_is_reproduced(name, real_data):
    result = tfsgen.load(name).evaluate(
        ways=5, shots=1, episodes=100, images_per_class=60, data_dir=real_data
    )
    expected = read_card(name)["test_scores"]["5-way 1-shot"]["accuracy"]
    assert result["accuracy"] == pytest.approx(expected, abs=1.5 * result["ci95"])


@pytest.mark.parametrize(
    ("name", "classes"), [("dam-omniglot", 659), ("matchinggan-omniglot", 211)]
)
def test_no_benchmark_test_class_is_excluded_as_a_training_class(name, classes, real_data):
    assert (
        len(open_model_target(tfsgen.load(name).stored, None, "test", real_data).split.names)
        == classes
    )


@pytest.mark.slow
def test_bundled_model_exports_and_fine_tunes(tmp_path):
    model = tfsgen.load("matchinggan-omniglot")
    export_directory = model.export(tmp_path, "tflite")["tflite"]
    assert (export_directory / "static.tflite").stat().st_size < 1e6
    samples = [
        x.generate(LABELLED / "star").astype(int) for x in (model, tfsgen.load(export_directory))
    ]
    assert_allclose(*samples, atol=2)
    tuned = tfsgen.train(
        init="matchinggan-omniglot", run_dir=tmp_path / "tuned", steps=1, batch_size=2
    )
    assert np.abs(tuned.generate(LABELLED / "star") - samples[0]).mean() < 10


def test_local_directory_takes_precedence_over_a_bundled_name(dam, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dam-omniglot").mkdir()
    assert tfsgen.load("dam-omniglot").path == BUNDLED_DIRECTORY / "dam-omniglot"
    shutil.copytree(dam.path, "dam-omniglot", dirs_exist_ok=True)
    assert tfsgen.load("dam-omniglot").config == dam.config


@pytest.mark.slow
def test_wheel_runs_the_first_readme_commands_without_tensorflow(tmp_path):
    """Uses this environment's libraries. `.ci/install_check` creates new environments."""
    ignored_filenames = shutil.ignore_patterns(".*", "runs", "dist", "build", "tests", "*.egg-info")
    shutil.copytree(ROOT, tmp_path / "source", ignore=ignored_filenames)
    site, pip = tmp_path / "site", [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", site, tmp_path / "source"], check=True)
    (site / "tensorflow.py").write_text("raise ImportError('these commands must not need it')")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    print_location = [sys.executable, "-c", "import tfsgen.export; print(tfsgen.export.__file__)"]
    assert subprocess.check_output(print_location, **options).startswith(str(site))
    first_block = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    outputs = {
        verb: subprocess.check_output(
            [site / "bin" / "tfsgen", verb, *shlex.split(flags, True)], **options
        )
        for verb, flags in re.findall(r"^bin/(generate|classify)(.*)", first_block, re.MULTILINE)
    }
    assert len(list((tmp_path / "more").glob("*.png"))) == 64
    rows = [line.split("\t") for line in outputs["classify"].splitlines()]
    assert [Path(file).stem for file, _, _ in rows] == [label for _, label, _ in rows]
    assert len(rows) == 5
