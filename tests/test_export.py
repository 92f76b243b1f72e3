"""Every export against Keras, on trained models and real images."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import degraded
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from example_program import run_example
from numpy.testing import assert_allclose
from open_files import assert_renames_are_possible_on_windows
from PIL import Image
from tensorflow.lite.tools import flatbuffer_utils
from tiny import (
    PAPER_ABLATIONS,
    build,
    load_with_keras_engine,
    make_stored_model,
    make_tiny_config,
    randomize_weights,
)

import tfsgen
from tfsgen import InputError
from tfsgen.api.models import ClassifierModel, GeneratorModel
from tfsgen.evaluation import quantized
from tfsgen.export import exporter
from tfsgen.export.flatbuffer import unpack_model
from tfsgen.export.int8 import mark_int8_layers
from tfsgen.export.tflite import convert_to_tflite
from tfsgen.layers.signature import Signature
from tfsgen.layers.stateful import BatchNorm
from tfsgen.models.spec import SignatureSizes
from tfsgen.utils.arrays import compute_weights_id
from tfsgen.utils.errors import ParityError

EXAMPLES = Path(__file__).parents[1] / "examples"
FORMATS = ("savedmodel", "onnx", "tflite")
MOBILE_RUNTIME_VERSION = (2, 17)  # Of TensorFlowLiteSwift 2.17.0, and of LiteRT 1.4 for Android.


@pytest.fixture(scope="module")
def keras_dam(dam):
    return load_with_keras_engine(dam)


@pytest.fixture(scope="module")
def keras_gan(gan):
    return load_with_keras_engine(gan)


@pytest.mark.parametrize("format", FORMATS)
def test_classifier_predictions_match_keras(keras_dam, dist, unseen, format):
    export = tfsgen.load(dist / "dam" / format)
    queries = np.concatenate([unseen[:, -1], np.zeros_like(unseen[0, :1])])
    for ways, shots in ((5, 1), (2, 1), (18, 7), (5, 1)):
        images = np.concatenate([unseen[way, : 1 + way % shots] for way in range(ways)])
        labels = [way for way in range(ways) for _ in range(1 + way % shots)]
        expected = keras_dam.adapt(images, labels).predict(queries)
        assert_allclose(export.adapt(images, labels).predict(queries), expected, atol=1e-3)
    scores = [model.evaluate(shots=1, episodes=30)["accuracy"] for model in (keras_dam, export)]
    assert scores[1] == pytest.approx(scores[0], abs=0.2)


@pytest.mark.parametrize("format", FORMATS)
def test_generator_samples_match_keras(keras_gan, dist, unseen, format):
    export = tfsgen.load(dist / "gan" / format)
    for images, count in (
        (unseen[0, :3], 70),
        (unseen[1, :1], 1),
        (unseen[2, :20], 9),
        (unseen[0, :2] * 0, 4),
    ):
        expected = keras_gan.generate(images, count, seed=3).astype(int)
        assert_allclose(export.generate(images, count, seed=3), expected, atol=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "preset", "fields"),
    [
        ("dam", "paper", {"shots": 2}),
        ("dam", "paper", PAPER_ABLATIONS[0] | PAPER_ABLATIONS[3]),
        ("dam", "memory", {}),
        ("protonet", "paper", {}),
        ("matchinggan", "paper", {"block_layers": 1, "shared_encoder": False, "channels": 3}),
        ("matchinggan", "paper", {"block_layers": 0, "coefficients": "random"}),
    ],
)
def test_paper_variants_export(tmp_path, method, preset, fields):
    config = make_tiny_config(method, preset, **fields)
    model_class = GeneratorModel if method == "matchinggan" else ClassifierModel
    model = model_class(make_stored_model(randomize_weights(build(config))))
    with assert_renames_are_possible_on_windows():
        directories = model.export(tmp_path, "onnx,tflite", max_ways=5, max_shots=2)
    for directory in directories.values():
        assert tfsgen.load(directory).config == config


@pytest.mark.parametrize("name", ["dam", "gan"])
@pytest.mark.parametrize("file", ["model.tflite", "static.tflite"])
def test_tflite_has_only_builtin_ops_of_the_mobile_runtimes(dist, name, file):
    model = schema.ModelT.InitFromPackedBuf((dist / name / "tflite" / file).read_bytes())
    assert len(model.operatorCodes) > 5
    assert [code.customCode for code in model.operatorCodes if code.customCode] == []
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    has_dynamic_axes = any(x.shapeSignature is not None and -1 in x.shapeSignature for x in tensors)
    assert has_dynamic_axes == (file == "model.tflite")
    assert read_min_runtime_version(model) <= MOBILE_RUNTIME_VERSION


def read_min_runtime_version(model):
    (entry,) = (x for x in model.metadata if x.name == b"min_runtime_version")
    major, minor, _ = bytes(model.buffers[entry.buffer].data).split(b".")
    return int(major), int(minor)


@pytest.mark.parametrize("name", ["dam", "gan"])
@pytest.mark.parametrize("file", ["model.tflite", "static.tflite"])
def test_xnnpack_runs_every_convolution_and_matmul(dist, name, file):
    # A generator with dynamic shapes computes its downsampling matrices once a call.
    allowed = {"FULLY_CONNECTED"} if (name, file) == ("gan", "model.tflite") else set()
    matmul_ops = {"CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"}
    assert list_undelegated_ops(dist / name / "tflite" / file) & matmul_ops <= allowed


def list_undelegated_ops(path):
    """Returns the ops that XNNPACK does not run, in the signature with the entire model."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    (signature,) = [s for s in model.signatureDefs if s.signatureKey in (b"predict", b"generate")]
    # The interpreter describes only the first subgraph. Later ones may hold the solver's loop.
    model.subgraphs[0], model.signatureDefs = model.subgraphs[signature.subgraphIndex], []
    interpreter = Interpreter(
        model_content=bytes(flatbuffer_utils.convert_object_to_bytearray(model))
    )
    interpreter.allocate_tensors()
    ops = interpreter._get_ops_details()
    delegates = [op for op in ops if op["op_name"] == "DELEGATE"]
    assert delegates
    producers = {int(x): op for op in ops if op["op_name"] != "DELEGATE" for x in op["outputs"]}
    producers |= {int(x): op for op in delegates for x in op["outputs"]}
    executed, pending = {}, [detail["index"] for detail in interpreter.get_output_details()]
    while pending:
        if (op := producers.get(int(pending.pop()))) and op["index"] not in executed:
            executed[op["index"]] = op["op_name"]
            pending += list(op["inputs"])
    return set(executed.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("dam", "float16"),
        ("dam", "dynamic"),
        ("dam", "int8"),
        ("gan", "float16"),
        ("gan", "int8"),
    ],
)
def test_quantized_files_keep_the_score(request, unseen, tmp_path, monkeypatch, name, quantize):
    # The score is coarser than in a real export: 30 episodes, and a probe that trains for a few
    # steps. The limit is therefore 3 points of accuracy and not 1, or 0.1 of identity and not 0.02.
    tolerances = {"accuracy": 3.0, "identity": 0.1}
    monkeypatch.setattr(quantized, "EPISODES", 30)
    monkeypatch.setattr(quantized, "ALLOWED_LOSS", tolerances)
    model = request.getfixturevalue(name)
    monkeypatch.setattr(BatchNorm, "MOMENTUM", 0.5)  # The probe's statistics must converge.
    directory = model.export(tmp_path, quantize=quantize, max_ways=7, max_shots=3)["tflite"]
    quality = json.loads((directory / "manifest.json").read_text())["quality"]
    expected_type = schema.TensorType.FLOAT16 if quantize == "float16" else schema.TensorType.INT8
    for file in ("model.tflite", "static.tflite"):
        assert quality[file] == pytest.approx(quality["keras"], abs=tolerances[quality["metric"]])
        graphs = unpack_model((directory / file).read_bytes()).subgraphs
        assert any(tensor.type == expected_type for graph in graphs for tensor in graph.tensors)
    models = model, tfsgen.load(directory)
    if name == "dam":
        expected, actual = (x.adapt(unseen[:, 0], range(18)).predict(unseen[:, 1]) for x in models)
        assert np.abs(actual - expected).sum(axis=1).mean() < 0.15  # The maximum is 2.
    else:
        expected, actual = (x.generate(unseen[0, :1], 16).astype(int) for x in models)
        assert np.abs(actual - expected).mean() < 4


def test_int8_selects_layers_by_attribute_and_not_by_name(tmp_path):
    layers = [keras.layers.Conv2D(4, 3, name=name) for name in ("backbone", "other")]
    model = keras.Sequential([keras.Input((8, 8, 4)), *layers, keras.layers.Softmax()])
    signatures = {
        "run": Signature(lambda x: {"y": model(x["x"])}, lambda: {"x": ([1, 8, 8, 4], tf.float32)})
    }
    with pytest.raises(InputError, match="supports_int8"):
        mark_int8_layers(signatures, model)
    layers[1].supports_int8 = True
    inputs = {"x": np.random.default_rng(0).random((1, 8, 8, 4), np.float32)}
    content = convert_to_tflite(
        mark_int8_layers(signatures, model), tmp_path, "int8", lambda: [("run", inputs)]
    )
    converted = unpack_model(content)
    (graph,) = converted.subgraphs
    convolution_types = [
        graph.tensors[op.outputs[0]].type
        for op in graph.operators
        if converted.operatorCodes[op.opcodeIndex].builtinCode == schema.BuiltinOperator.CONV_2D
    ]
    assert convolution_types == [schema.TensorType.FLOAT32, schema.TensorType.INT8]


@pytest.mark.slow
def test_quantization_that_loses_too_much_accuracy_fails(dam, tmp_path, monkeypatch):
    monkeypatch.setattr(quantized, "EPISODES", 5)
    monkeypatch.setattr(quantized, "ALLOWED_LOSS", {"accuracy": -50.0})
    with pytest.raises(ParityError, match=r"Quantizing failed: model\.tflite has accuracy"):
        dam.export(tmp_path, quantize="dynamic")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_example_program_needs_only_the_manifest(dam, dist, tmp_path, format):
    clean_files = sorted(EXAMPLES.glob("unlabelled/*.png"))
    degradations = degraded.simulate_shadow, *degraded.KINDS[2:5], degraded.simulate_marker
    files = []
    for degrade, clean_file in zip(degradations, clean_files, strict=True):
        files.append(str(tmp_path / clean_file.name))
        degrade(np.asarray(Image.open(clean_file)), np.random.default_rng(0)).save(files[-1])
    files.append(str(EXAMPLES / "unlabelled" / "fish.png"))

    expected = dam.adapt(files[1:], range(5)).predict(files[0])[0]
    assert_allclose(
        list(json.loads(run_example(dist / "dam" / format, files, tmp_path)).values()),
        expected,
        atol=0.02,
    )
    run_example(dist / "gan" / format, files, tmp_path)
    assert Image.open(tmp_path / "samples.png").size == (8 * 28, 28)


def test_manifest_describes_the_export_and_contains_no_path(dam, dist):
    text = (dist / "dam" / "onnx" / "manifest.json").read_text()
    manifest = json.loads(text)
    assert manifest["signatures"]["predict"]["inputs"]["query"] == {
        "shape": [None, 28, 28, 1],
        "dtype": "uint8",
    }
    batch_inputs = {name: x["batch_input"] for name, x in manifest["signatures"].items()}
    assert batch_inputs == {
        "adapt": None,
        "adapt_features": None,
        "classify": "query",
        "classify_features": "features",
        "embed": "images",
        "predict": "query",
    }
    assert manifest["image"].keys() == {"size", "channels", "fit", "steps"}
    assert manifest["parity"]["relative"] < 1e-3
    assert str(dam.path.parent) not in text


@pytest.mark.parametrize("name", ["dam", "gan"])
def test_parity_failure_keeps_the_previous_export(request, dist, tmp_path, monkeypatch, name):
    model = request.getfixturevalue(name)
    other = randomize_weights(build(model.config)).create_signatures(SignatureSizes())
    write = exporter.write_savedmodel
    monkeypatch.setattr(exporter, "write_savedmodel", lambda _, directory: write(other, directory))
    shutil.copytree(dist / name / "savedmodel", tmp_path / "savedmodel")
    with pytest.raises(ParityError, match="differs from Keras"):
        model.export(tmp_path, "savedmodel")
    assert [path.name for path in tmp_path.iterdir()] == ["savedmodel"]
    kept = (tmp_path / "savedmodel" / "saved_model.pb").read_bytes()
    assert kept == (dist / name / "savedmodel" / "saved_model.pb").read_bytes()


def test_export_never_deletes_a_users_file(dam, dist, tmp_path):
    shutil.copytree(dist / "dam" / "tflite", tmp_path / "tflite")
    (tmp_path / "tflite" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"would delete notes\.txt"):
        dam.export(tmp_path, "tflite")
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx" / "theirs.bin").write_text("theirs")
    (tmp_path / "onnx" / "manifest.json").write_text(
        '{"files": ["theirs.bin"], "format_version": 1}'
    )
    with pytest.raises(InputError, match=r"would delete manifest\.json"):
        dam.export(tmp_path, "onnx")


@pytest.mark.slow
def test_onnx_export_stores_each_weight_once(tmp_path):
    directory = tfsgen.load("dam-omniglot").export(tmp_path, "onnx")["onnx"]
    weights = tfsgen.load("dam-omniglot").stored.weights
    used = sum(4 * x.size for name, x in weights.items() if "class_head" not in name)
    assert used < sum(file.stat().st_size for file in directory.iterdir()) < used + 1.2e6
    graph = onnx.load(directory / "predict.onnx")
    assert (
        graph.metadata_props[0].value
        == tfsgen.load(directory).stored.weights_id
        == compute_weights_id(weights)
    )


def test_errors_identify_partial_copies_and_wrong_directories(dist, tmp_path):
    shutil.copytree(dist / "gan" / "tflite", tmp_path / "copy")
    (tmp_path / "copy" / "model.tflite").write_bytes(b"TFL3")
    with pytest.raises(InputError, match=r"model\.tflite is missing or incomplete"):
        tfsgen.load(tmp_path / "copy")
    (tmp_path / "copy" / "manifest.json").write_text('{"format_version": 1, "format": "TFLite"}')
    with pytest.raises(InputError, match="has been altered"):
        tfsgen.load(tmp_path / "copy")
    (tmp_path / "copy" / "manifest.json").write_text('{"format_version": 4}')
    with pytest.raises(InputError, match=r"version 4.* up to 3\. Upgrade"):
        tfsgen.load(tmp_path / "copy")
    with pytest.raises(InputError, match=r"Choose one: .*onnx"):
        tfsgen.load(dist / "gan")
    with pytest.raises(InputError, match="already an export"):
        tfsgen.load(dist / "gan" / "tflite").export(tmp_path)


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_commands_run_an_export_without_tensorflow(dist, task_directory, tmp_path, format):
    commands = [
        [
            "generate",
            f"--model={dist}/gan/{format}",
            f"--images={task_directory}/labelled/ant",
            f"--out={tmp_path}",
        ],
        [
            "classify",
            f"--model={dist}/dam/{format}",
            f"--support={task_directory}/labelled",
            f"--query={task_directory}/unlabelled",
        ],
    ]
    code = (
        "import sys; from tfsgen.cli.main import run\n"
        f"assert [run(command) for command in {commands!r}] == [0, 0]\n"
        "assert not {'tensorflow', 'keras', 'scipy', 'matplotlib'} & sys.modules.keys()"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert len(list(tmp_path.glob("*.png"))) == 64
