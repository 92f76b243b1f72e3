"""Files that users stored with a release still open, and give the same outputs.

A directory under stored/ is never rewritten. For a new format version, add one with
`python tests/test_stored_formats.py tests/stored/vN`.
"""

import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tiny import (
    load_with_keras_engine,
    make_patterns,
    make_tiny_fields,
    write_classes,
    write_dinov2,
)

import tfsgen
from tfsgen.inference.engines import OnnxEngine
from tfsgen.layers.weights import assign_weights
from tfsgen.serialization.run_directory import RunDirectory
from tfsgen.utils.arrays import load_arrays, save_arrays

FIXTURES = Path(__file__).parent / "stored"
VERSIONS = sorted(FIXTURES.glob("v*"))
# Runs of 0.3.0 that were stopped at step 5 of 8, and the arguments that started each.
DESIGNS = json.loads((FIXTURES / "designs" / "calls.json").read_text())
FORMATS = ("savedmodel", "onnx", "tflite")
SMALL_RUN = {"steps": 40, "image_size": 12, "precision": "float32"}
RUNS = {
    "dam": ("dam", "quick", {"widths": (4, 4, 8), "pretrain_fraction": 0.5, "memory": 8}),
    "dam_paper": ("dam", "paper", {"widths": (4, 4, 2), "noise_size": 2}),
    "protonet": ("protonet", "quick", {"widths": (4, 4, 8)}),
    "gan": ("matchinggan", "quick", {"widths": (4, 4)}),
}
EXPORTED = ("dam", "gan")


def compute_outputs(model, images):
    if model.config.kind == "generator":
        return model.generate(images[:3], count=6, seed=1).astype(int)
    return model.adapt(images[:5], range(5)).predict(images[5:])


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
@pytest.mark.parametrize("name", RUNS)
def test_stored_model_reproduces_its_outputs(version, name):
    expected = load_arrays(version / "expected.npz")
    paths = [version / name, *(version / f"{name}_dist").glob("*")]
    assert len(paths) == (4 if name in EXPORTED else 1)
    for path in paths:
        actual = compute_outputs(tfsgen.load(path), expected["images"])
        assert_allclose(actual, expected[name], atol=2 if name == "gan" else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
@pytest.mark.parametrize("name", RUNS)
def test_stored_checkpoint_restores_every_variable(version, name):
    model, arrays = (
        tfsgen.load(version / name).keras,
        load_arrays(version / name / "checkpoint.npz"),
    )
    model.compile()
    assign_weights(model.get_named_state(), arrays, name)
    assert model.get_named_state().keys() == arrays.keys() - {"progress.json"}
    assert RunDirectory(version / name).read_progress().step == model.config.steps


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_stored_task_opens_only_with_its_model_in_any_format(version):
    expected = load_arrays(version / "expected.npz")
    for path in (version / "dam", version / "dam_dist" / "tflite"):
        task = tfsgen.load(path).load_task(version / "task.npz")
        assert task.classes == (0, 1, 2, 3, 4)
        assert_allclose(task.predict(expected["images"][5:]), expected["dam"], atol=1e-3)
    with pytest.raises(tfsgen.InputError, match="made with another model"):
        tfsgen.load(version / "protonet").load_task(version / "task.npz")


@pytest.mark.parametrize("name", EXPORTED)
def test_stored_graphs_and_keras_reproduce_the_outputs(name):
    directory = Path(__file__).parent / "stored" / "graphs"
    expected, model = load_arrays(directory / "expected.npz"), tfsgen.load(directory / name)
    assert isinstance(model.stored.engine, OnnxEngine)
    for variant in (model, load_with_keras_engine(model)):
        assert_allclose(
            compute_outputs(variant, expected["images"]),
            expected[name],
            atol=2 if name == "gan" else 1e-3,
        )


@pytest.mark.parametrize("name", RUNS)
def test_stored_graphs_stay_valid_after_run_json_is_upgraded_or_reordered(name, tmp_path):
    run = RunDirectory(shutil.copytree(FIXTURES / "v3" / name, tmp_path / "run"))
    weights = run.read_weights()
    run.write_info(run.read_info())
    description = json.loads(run.info_file.read_text())
    assert (description["format_version"], description["initial_format_version"]) == (3, 2)
    graphs = run.read_graphs(weights)
    assert graphs

    def write_config(config):
        run.info_file.write_text(json.dumps(description | {"config": config}))

    run.write_graphs(graphs, weights)
    reordered = dict(reversed(description["config"].items()))
    del reordered["white_levels"]
    write_config(reordered)
    assert run.read_graphs(weights) == graphs
    assert run.read_graphs(weights | {"extra": np.zeros(1)}) is None
    write_config(reordered | {"image_size": 16})
    assert run.read_graphs(weights) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", DESIGNS)
def test_run_of_every_design_of_0_3_0_opens_and_resumes(name, tmp_path):
    expected, arguments = load_arrays(FIXTURES / "designs" / "expected.npz"), dict(DESIGNS[name])
    images, run = expected["images"], shutil.copytree(FIXTURES / "designs" / name, tmp_path / "run")

    def assert_outputs(model, key):
        if model.config.kind == "generator":
            assert_allclose(model.generate(images[:3], 4, 1).astype(int), expected[key], atol=2)
        else:
            assert_allclose(
                model.adapt(images[:2], range(2)).predict(images[2:]), expected[key], atol=2e-3
            )

    assert_outputs(tfsgen.load(run), name)
    if "backbone" in arguments:
        arguments["backbone"] = write_dinov2(tmp_path / "mini")
    resumed = tfsgen.train(
        dataset=write_classes(tmp_path / "shapes", expected["shapes"]), run_dir=run, **arguments
    )
    assert resumed.stored.run.read_info().initial_format_version == 1
    losses = [row["loss"] for row in resumed.stored.run.read_progress().history]
    assert_allclose(losses, expected[f"{name}_losses"], rtol=2e-3, atol=2e-3)
    assert_outputs(resumed, f"{name}_resumed")


@pytest.mark.slow
def test_retired_design_exports_and_opens_its_task(tmp_path):
    directory = FIXTURES / "designs"
    expected, model = (
        load_arrays(directory / "expected.npz"),
        tfsgen.load(directory / "dam_layered"),
    )
    export = tfsgen.load(model.export(tmp_path, "onnx")["onnx"])
    task = export.load_task(directory / "dam_layered_task.npz")
    assert_allclose(task.predict(expected["images"][2:]), expected["dam_layered"], atol=1e-3)


def test_older_task_is_rejected_by_another_metric_on_the_same_backbone():
    model, file = tfsgen.load("dam-fc100"), FIXTURES / "ready" / "dam-fc100.npz"
    assert model.load_task(file).classes == ("a", "b", "c")
    variable = model.keras.get_named_weights()["memory/extra_share"]
    variable.assign(variable + 0.2)
    with pytest.raises(tfsgen.InputError, match="made with another model"):
        model.load_task(file)


def test_keras_file_of_0_3_0_opens():
    import keras

    assert tfsgen.DAM
    weights = keras.saving.load_model(FIXTURES / "designs" / "dam_quick.keras").get_named_weights()
    for name, array in load_arrays(FIXTURES / "designs" / "dam_quick" / "weights.npz").items():
        assert np.array_equal(weights[name].numpy(), array)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["dam-omniglot", "dam-fc100", "dam-cifar_fs", "dinov2-small", "resnet18"]
)
def test_ready_model_task_of_0_3_0_reproduces_its_outputs(name, ready):
    expected = load_arrays(FIXTURES / "ready" / "expected.npz")
    task = ready(name).load_task(FIXTURES / "ready" / f"{name}.npz")
    assert_allclose(task.predict(expected["images"][3:]), expected[name], atol=2e-3)


@pytest.mark.parametrize("name", ["dam-omniglot", "dam-fc100", "dam-cifar_fs"])
def test_ready_model_task_of_0_4_0_can_be_edited_saved_and_pickled(name, tmp_path):
    directory, queries = FIXTURES / "ready_0.4.0", FIXTURES.parents[1] / "examples" / "unlabelled"
    expected, model = load_arrays(directory / "expected.npz"), tfsgen.load(name)
    task = model.load_task(directory / f"{name}.npz")
    assert_allclose(task.predict(queries), expected[name], rtol=0.02)
    task.without("star").save(tmp_path / "again.npz")
    reloaded = pickle.loads(pickle.dumps(model.load_task(tmp_path / "again.npz")))
    assert_allclose(reloaded.predict(queries), expected[f"{name}_without"], rtol=0.02)


def test_earlier_weights_are_used_only_for_the_unmodified_bundled_model():
    file, altered = FIXTURES / "ready_0.4.0" / "dam-omniglot.npz", tfsgen.load("dam-omniglot")
    assert altered.load_task(file).classifier.stored.weights_id != altered.stored.weights_id
    altered.keras.temperature.assign(2.0)
    for model in (tfsgen.load("dam-fc100"), altered):
        with pytest.raises(tfsgen.InputError, match="made with another model"):
            model.load_task(file)


def write_fixtures(directory):
    directory.mkdir(parents=True)
    expected = {"images": make_patterns(9, 1, size=12)[:, 0]}
    for name, (method, preset, fields) in RUNS.items():
        model = tfsgen.train(
            method,
            "glyphs",
            directory / name,
            preset=preset,
            **make_tiny_fields(method, preset, **fields | SMALL_RUN),
        )
        expected[name] = compute_outputs(model, expected["images"])
        assert np.ptp(expected[name]) > 0.005  # Well above the tolerance.
        if name in EXPORTED:
            model.export(directory / f"{name}_dist", FORMATS, max_ways=2, max_shots=2)
        if name == "dam":
            model.adapt(expected["images"][:5], range(5)).save(directory / "task.npz")
        for extra in ("tensorboard", "samples"):
            shutil.rmtree(model.path / extra, ignore_errors=True)
        for extra in ("curves.png", "metrics.jsonl", ".lock"):
            (model.path / extra).unlink(missing_ok=True)
    save_arrays(directory / "expected.npz", expected)


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
