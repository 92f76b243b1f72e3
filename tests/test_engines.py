"""The engines: a run's ONNX graphs, static TFLite files, and calls from several threads."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
from itertools import count, islice
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from open_files import list_held_files
from tiny import make_patterns, make_tiny_fields

import tfsgen
from tfsgen.inference.engines import OnnxEngine, TensorFlowEngine, TfliteEngine
from tfsgen.serialization.backbones import HUB_CHECKPOINTS, get_shipped_graphs_file
from tfsgen.serialization.manifest import read_manifest
from tfsgen.training import job
from tfsgen.utils.arrays import load_arrays, save_arrays
from tfsgen.utils.errors import ParityError
from tfsgen.utils.parallel import parallel_map

STORED = Path(__file__).parent / "stored"
IMAGES = make_patterns(40, 1, size=28)[:, 0]


def predict_probabilities(model):
    return model.adapt(IMAGES[:5], range(5)).predict(IMAGES[5:])


def test_run_predicts_without_tensorflow(dam, gan, task_directory):
    code = f"""
import sys, tfsgen
directory = {str(task_directory / "labelled")!r}
print(tfsgen.load({str(dam.path)!r}).adapt(directory).predict(directory).shape)
print(tfsgen.load({str(gan.path)!r}).generate(directory, 3).shape, "tensorflow" in sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout.splitlines() == ["(18, 4)", "(3, 28, 28, 1) False"], process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "dam-fc100"])
def test_model_matches_keras_and_follows_changes_to_its_keras_model(dam, name):
    model = tfsgen.load(name or dam.path)
    onnx_probabilities = predict_probabilities(model)
    temperature = model.keras.temperature
    assert_allclose(predict_probabilities(model), onnx_probabilities, atol=1e-4)
    temperature.assign(1e6)
    assert_allclose(predict_probabilities(model), 0.2, atol=1e-3)
    assert_allclose(predict_probabilities(pickle.loads(pickle.dumps(model))), 0.2, atol=1e-3)


@pytest.mark.parametrize("name", HUB_CHECKPOINTS)
def test_ready_backbone_uses_its_bundled_graphs(name, ready):
    stored = ready(name).stored
    assert isinstance(stored.engine, OnnxEngine)
    assert (stored.path / "graphs.npz").read_bytes() == get_shipped_graphs_file(name).read_bytes()


def test_models_and_tasks_can_be_pickled_to_other_processes(dam, gan, task_directory):
    task, queries = dam.adapt(task_directory / "labelled"), task_directory / "unlabelled"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert np.array_equal(pool.apply(task.predict, [queries]), task.predict(queries))
        assert np.array_equal(pool.apply(gan.generate, [queries]), gan.generate(queries))


def test_threads_adapt_predict_and_save_to_one_file(dam, unseen, tmp_path):
    def adapt_and_predict(first):
        task = dam.adapt(unseen[first : first + 3, 0], range(3))
        task.save(tmp_path / "task.npz")
        return task.predict(unseen[0])

    concurrent_results = list(parallel_map(adapt_and_predict, range(12), threads=6))
    last = dam.load_task(tmp_path / "task.npz").predict(unseen[0])
    assert any(np.array_equal(last, x) for x in concurrent_results)
    assert np.array_equal(concurrent_results, [*map(adapt_and_predict, range(12))])
    assert [path.name for path in tmp_path.iterdir()] == ["task.npz"]


def test_graphs_are_ignored_after_the_config_changes(dam, tmp_path):
    run = shutil.copytree(dam.path, tmp_path / "run")
    assert isinstance(tfsgen.load(run).stored.engine, OnnxEngine)
    info = run / "run.json"
    info.write_text(info.read_text().replace('"calibrate": true', '"calibrate": false'))
    assert isinstance(tfsgen.load(run).stored.engine, TensorFlowEngine)
    shutil.copy(dam.path / "run.json", info)
    save_arrays(run / "weights.npz", load_arrays(run / "weights.npz") | {"temperature": np.ones(2)})
    with pytest.raises(tfsgen.InputError, match="temperature needs shape"):
        tfsgen.load(run)


@pytest.mark.slow
@pytest.mark.whole
def test_run_without_graphs_works_and_a_repeated_train_adds_them(tmp_path, monkeypatch):
    def train():
        return tfsgen.train(
            "protonet", "glyphs", tmp_path, steps=2, **make_tiny_fields("protonet", "default")
        )

    def raise_parity_error(*_):
        raise ParityError("the outputs differ")

    with monkeypatch.context() as patch:
        patch.setattr(job, "add_graphs", raise_parity_error)
        before = train()
    after = train()
    assert (type(before.stored.engine), type(after.stored.engine)) == (TensorFlowEngine, OnnxEngine)
    assert_allclose(predict_probabilities(before), predict_probabilities(after), atol=1e-4)


def test_parallel_map_keeps_the_order_and_bounds_its_prefetch():
    numbers = count()
    assert list(islice(parallel_map(str, numbers, threads=3), 50)) == list(map(str, range(50)))
    assert next(numbers) <= 50 + 2 * 3


@pytest.mark.slow
@pytest.mark.parametrize("format", ["savedmodel", "onnx", "tflite"])
def test_concurrent_calls_of_one_model_do_not_interfere(format):
    model = tfsgen.load(STORED / "v3" / "gan_dist" / format)

    def generate_samples(seed):
        return model.generate_from_pixels(IMAGES[seed : 2 * seed], 100 * seed, seed)

    concurrent_results = list(parallel_map(generate_samples, range(1, 7), threads=4))
    for seed, images in enumerate(concurrent_results, 1):
        assert np.array_equal(images, generate_samples(seed))


@pytest.mark.parametrize("format", ["savedmodel", "onnx", "tflite"])
def test_loaded_export_holds_none_of_its_files(format):
    """Windows could otherwise not replace the directory with a new export."""
    directory = STORED / "v3" / "dam_dist" / format
    model = tfsgen.load(directory)
    assert len(model.embed_pixels(IMAGES)) == len(IMAGES)
    assert list_held_files(directory) == []


def test_onnx_runtime_maps_the_weights_of_a_graph_that_it_opens_by_path():
    """Shows that `list_held_files` detects the fault that the engine avoids."""
    directory = STORED / "v3" / "dam_dist" / "onnx"
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(directory / "embed.onnx", options)
    assert list_held_files(directory) == [str(directory.resolve() / "weights.bin")]
    del session


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_static_file_of_an_earlier_release_splits_its_batch_inputs(version):
    directory = STORED / version / "dam_dist" / "tflite"
    batch_inputs = read_manifest(directory).batch_inputs
    static, dynamic = (
        TfliteEngine(directory / name, 1, batch_inputs)
        for name in ("static.tflite", "model.tflite")
    )
    size = tfsgen.load(directory).config.image_size
    images = make_patterns(5, 1, size)
    inputs = {"support": images[:2], "mask": np.ones((2, 1), np.float32), "query": images[:, 0]}
    actual, expected = (x("predict", **inputs)["probabilities"] for x in (static, dynamic))
    assert_allclose(actual[:, :2], expected, atol=1e-4)
