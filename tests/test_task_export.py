"""One-file exports, which contain a task's classes and its preprocessing."""

import dataclasses
import json
import shlex
import shutil
import zipfile
from pathlib import Path

import degraded
import mediapipe
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from example_program import run_example
from numpy.testing import assert_allclose
from open_files import assert_renames_are_possible_on_windows
from PIL import Image
from tiny import make_patterns, make_photo, write_classes, write_mobilenet

import tfsgen
from tfsgen.cli.main import run
from tfsgen.export import task as task_export
from tfsgen.export import weight_quantization
from tfsgen.export.flatbuffer import unpack_model
from tfsgen.export.task_input import get_input_spec, preprocess_in_graph
from tfsgen.inference.engines import OnnxEngine, TensorFlowEngine, TfliteEngine
from tfsgen.preprocessing.framing import resize_images
from tfsgen.preprocessing.grids import encode_png
from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.serialization.backbones import prepare_pretrained_classifier
from tfsgen.utils.errors import ParityError

EXAMPLES = Path(__file__).parents[1] / "examples"
IMAGES = np.concatenate([make_patterns(3, 4, 32, seed) for seed in range(3)], -1)
SUPPORT, QUERIES = IMAGES[:, :3], IMAGES[:, 3]
LARGE_QUERIES = QUERIES.repeat(4, 1).repeat(4, 2)  # Of the export's default input size.
LABELS = ("café 0", "café 1", "café 2")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("one_file")
    write_classes(root / "photos", SUPPORT, "café ")
    return root


@pytest.fixture(scope="module")
def task(root):
    model = tfsgen.load(prepare_pretrained_classifier(write_mobilenet(root / "mini"), 32).path)
    task = model.adapt(root / "photos")
    image_spec = dataclasses.replace(task.image, white_levels=(4095, 0, 0))
    return dataclasses.replace(task, image=image_spec)


@pytest.fixture(scope="module")
def directories(task, root):
    with assert_renames_are_possible_on_windows():
        return task.export(root, "savedmodel,onnx,tflite,serving")


@pytest.fixture(scope="module")
def drawing_task():
    return tfsgen.load("dam-omniglot").adapt(EXAMPLES / "labelled")


@pytest.fixture(scope="module")
def drawing_directories(drawing_task, tmp_path_factory):
    return drawing_task.export(tmp_path_factory.mktemp("drawings"), "savedmodel,onnx,tflite")


@pytest.fixture(scope="module")
def drawing_files(tmp_path_factory):
    """Each degradation of an example drawing, and a clean one. A file's name has its label."""
    directory, rng = tmp_path_factory.mktemp("degraded"), np.random.default_rng(0)
    clean_files = sorted(EXAMPLES.glob("unlabelled/*.png"))
    for index, degrade in enumerate(degraded.KINDS):
        file = clean_files[index % len(clean_files)]
        image = degrade(np.asarray(Image.open(file)), rng)
        if not image.has_transparency_data:  # The export's input has no alpha channel.
            image.save(directory / f"{file.stem}_{index}.png")
    return [*sorted(directory.iterdir()), clean_files[0]]


def read_rgb(file):
    return np.asarray(Image.open(file).convert("RGB"))


def classify_in_mediapipe(directory, images, labels):
    """Returns float [image, class]."""
    file, rows = str(directory / "classifier.tflite"), []
    with mediapipe.tasks.vision.ImageClassifier.create_from_model_path(file) as classifier:
        for image in images:
            frame = mediapipe.Image(mediapipe.ImageFormat.SRGB, np.ascontiguousarray(image))
            categories = classifier.classify(frame).classifications[0].categories
            scores = {category.category_name: category.score for category in categories}
            rows.append([scores[label] for label in labels])
    return np.array(rows)


def test_every_format_predicts_as_the_task_does(task, directories):
    expected = task.predict(QUERIES)
    assert np.ptp(expected) > 0.1
    for directory in directories.values():
        loaded = tfsgen.load(directory)
        assert (loaded.classes, loaded.image) == (LABELS, task.image)
        assert_allclose(loaded.predict(QUERIES), expected, atol=1e-3)


def test_manifest_describes_the_input_and_the_white_level_of_the_task(directories):
    manifest = json.loads((directories["tflite"] / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["preprocessed_size"]) == (3, 32)
    assert (manifest["white_levels"], manifest["background"]) == ([4095, 0, 0], "auto")
    steps = "\n".join(manifest["image"]["steps"])
    assert "in a 16-bit integer image, take 4095 as white" in steps
    assert "on black if no channel of any pixel on white is at or below 160" in steps
    # A program may size its input buffer from the manifest, and never resize the tensor.
    (details,) = Interpreter(str(directories["tflite"] / "classifier.tflite")).get_input_details()
    size = manifest["image"]["size"]
    assert details["shape"].tolist() == [1, size, size, 3] == [1, *LARGE_QUERIES.shape[1:]]


def test_onnx_file_is_self_contained(task, directories, tmp_path):
    file = shutil.copy(directories["onnx"] / "classifier.onnx", tmp_path)
    session = onnxruntime.InferenceSession(file)
    assert tuple(json.loads(session.get_modelmeta().custom_metadata_map["labels"])) == LABELS
    assert_allclose(*session.run(None, {"images": QUERIES}), task.predict(QUERIES), atol=1e-3)


def test_serving_client_sends_only_the_queries(task, directories):
    served = tf.saved_model.load(str(directories["serving"]))
    files = tf.constant([encode_png(image) for image in QUERIES])
    labels = served.signatures["serving_default"](query_bytes=files)["label"].numpy()
    assert [label.decode() for label in labels] == [label for label, _ in task.classify(QUERIES)]


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_example_program_labels_images(task, directories, tmp_path, format):
    files = sorted(write_classes(tmp_path, LARGE_QUERIES[:, None]).glob("*/*.png"))
    predictions = json.loads(run_example(directories[format], files, tmp_path)).values()
    for actual, (label, probability) in zip(predictions, task.classify(files), strict=True):
        assert actual == {"label": label, "probability": pytest.approx(probability, abs=0.02)}


def test_mediapipe_runs_the_tflite_file_unchanged(task, directories):
    file = directories["tflite"] / "classifier.tflite"
    assert zipfile.ZipFile(file).read("labels.txt").decode().splitlines() == list(LABELS)
    (graph,) = unpack_model(file.read_bytes()).subgraphs
    assert max(len(tensor.shape) for tensor in graph.tensors if tensor.shape is not None) == 4
    actual = classify_in_mediapipe(directories["tflite"], LARGE_QUERIES, LABELS)
    assert_allclose(actual, task.predict(LARGE_QUERIES), atol=5e-3)


@pytest.mark.parametrize("spec", [ImageSpec(28, 1), ImageSpec(56, 3, filter="bicubic")])
def test_graph_downsamples_as_pillow_does(spec):
    size = get_input_spec(spec).size
    noise = np.random.default_rng(0).normal(0, 30, (size, size, 3))
    images = np.uint8(np.clip(np.asarray(make_photo((size, size))) + noise, 0, 255))[None]
    actual = preprocess_in_graph(tf.constant(images), spec, use_control_flow=False)
    expected = resize_images(images, spec).astype(np.float32)
    aliased = tf.image.resize(images, [spec.size] * 2).numpy()
    aliased = aliased @ [[0.299], [0.587], [0.114]] if spec.channels == 1 else aliased
    # The graph filters after a first halving, which lets a little of the noise through.
    assert np.abs(actual - expected).mean() < 2 < np.abs(aliased - expected).mean() / 2


@pytest.mark.slow
def test_mediapipe_agrees_with_the_task_on_full_size_photos(real_data, ready, tmp_path):
    for name in ("leaves", "leaves_full_size"):
        shutil.unpack_archive(real_data / "photos" / f"{name}.zip", tmp_path / name)
    task = ready("mobilenet").adapt(tmp_path / "leaves" / "train")
    directory = task.export(tmp_path / "dist", "tflite")["tflite"]
    files = sorted((tmp_path / "leaves_full_size").glob("*/*"))
    actual = classify_in_mediapipe(directory, map(read_rgb, files), task.classes)
    assert np.mean(actual.argmax(1) == task.predict(files).argmax(1)) >= 0.9


@pytest.mark.slow
def test_graph_extracts_strokes_as_python_does(drawing_task, drawing_files):
    spec = drawing_task.image
    for file in drawing_files:
        actual = preprocess_in_graph(read_rgb(file)[None], spec, use_control_flow=False)
        # The canvas is not antialiased as Pillow's is, which can move a stroke by a pixel.
        error = np.abs(actual.numpy() - preprocess_images([file], spec)).mean()
        assert error < 1, file.name


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["savedmodel", "onnx", "tflite", "mediapipe"])
def test_drawing_export_labels_unprocessed_images(
    drawing_task, drawing_directories, drawing_files, runtime
):
    directory = drawing_directories["tflite" if runtime == "mediapipe" else runtime]
    images = [read_rgb(file) for file in drawing_files]
    if runtime == "mediapipe":
        probabilities = classify_in_mediapipe(directory, images, drawing_task.classes)
    else:
        engine = {
            "savedmodel": lambda: TensorFlowEngine.open(directory),
            "onnx": lambda: OnnxEngine(directory, {}, 1),
            "tflite": lambda: TfliteEngine(directory / "classifier.tflite", 1),
        }[runtime]()
        probabilities = [engine("classifier", images=x[None])["probabilities"][0] for x in images]
    labels = [drawing_task.classes[index] for index in np.argmax(probabilities, 1)]
    assert labels == [file.stem.split("_")[0] for file in drawing_files]


@pytest.mark.slow
def test_loaded_drawing_export_predicts_as_the_task_does(
    drawing_task, drawing_directories, drawing_files, tmp_path
):
    # Random pixels are no drawing. The graph must not redraw what is already preprocessed.
    pixels = make_patterns(3, 1, drawing_task.image.size)[:, 0]
    expected = drawing_task.predict_features(drawing_task.classifier.embed_pixels(pixels))
    for directory in drawing_directories.values():
        loaded = tfsgen.load(directory)
        assert_allclose(loaded.classifier.embed_pixels(pixels), expected, atol=1e-3)
        assert_allclose(
            loaded.predict(drawing_files), drawing_task.predict(drawing_files), atol=1e-3
        )
    printed = run_example(drawing_directories["tflite"], drawing_files[:2], tmp_path)
    assert [prediction["label"] for prediction in json.loads(printed).values()] == ["arrow"] * 2


@pytest.mark.slow
def test_saved_task_gets_weight_quantization_instead_of_int8(
    task, directories, tmp_path, monkeypatch
):
    monkeypatch.setattr(weight_quantization, "_MIN_KERNEL_ELEMENTS", 2000)
    task.save(tmp_path / "task.npz")
    saved_task = task.classifier.load_task(tmp_path / "task.npz")
    directory = saved_task.export(tmp_path, "tflite", quantize="int8")["tflite"]
    assert json.loads((directory / "manifest.json").read_text())["quantize"] == "weights"
    quantized, original = (x / "classifier.tflite" for x in (directory, directories["tflite"]))
    assert quantized.stat().st_size < 0.8 * original.stat().st_size
    actual = classify_in_mediapipe(directory, LARGE_QUERIES, LABELS)
    assert_allclose(actual, task.predict(LARGE_QUERIES), atol=0.05)


@pytest.mark.slow
def test_quantization_that_changes_too_much_probability_fails(task, tmp_path, monkeypatch):
    monkeypatch.setattr(task_export, "_MAX_PROBABILITY_CHANGE", -1)
    with pytest.raises(ParityError, match="Quantizing failed"):
        task.export(tmp_path, "tflite", quantize="weights")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_commands_export_and_run_an_int8_drawing_model(dam, task_directory, tmp_path, capsys):
    export = f"export --model={dam.path} --support={task_directory}/labelled --out={tmp_path}"
    assert run(shlex.split(f"{export} --format=tflite --quantize=int8")) == 0
    capsys.readouterr()
    classify = f"classify --model={tmp_path}/tflite --query={task_directory}/unlabelled --json"
    assert run(shlex.split(classify)) == 0
    task = dam.adapt(task_directory / "labelled")
    expected = [label for label, _ in task.classify(task_directory / "unlabelled")]
    actual = [prediction["label"] for prediction in json.loads(capsys.readouterr().out)]
    assert np.mean(np.equal(actual, expected)) > 0.9
    assert run(shlex.split(f"{classify} --support={task_directory}/labelled")) != 0
    assert "has its classes inside" in capsys.readouterr().err
