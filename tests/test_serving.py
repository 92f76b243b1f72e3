"""The Serving export through TensorFlow's C API, with the real request types and clients."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import c_api
import image_encodings
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from open_files import assert_renames_are_possible_on_windows
from PIL import Image
from serving_stub import serve_grpc, serve_rest
from tensorflow_serving.apis import prediction_log_pb2
from tiny import (
    SPECS,
    build,
    make_oversized_png,
    make_photo,
    make_stored_model,
    make_tiny_config,
    randomize_weights,
    write_photo_files,
)

import tfsgen
from tfsgen.api.models import ClassifierModel
from tfsgen.data.reader import list_image_files
from tfsgen.export import serving
from tfsgen.export.encoded import build_preprocessing
from tfsgen.layers.noise import sample_normal_in_graph
from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils import noise
from tfsgen.utils.parallel import parallel_map

CLIENTS = Path(__file__).parents[1] / "export" / "serving"
sys.path.insert(0, str(CLIENTS))
import grpc_client  # noqa: E402
import rest_client  # noqa: E402


@pytest.fixture(scope="module")
def served(dist):
    return {"classifier": dist / "dam/serving/1", "generator": dist / "gan/serving/1"}


@pytest.fixture(scope="module")
def sessions(served):
    return {kind: c_api.Session(directory) for kind, directory in served.items()}


def run_request(session, request):
    return session.run(grpc_client.to_proto(json.loads(json.dumps(request))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classifier", "generator"])
def test_warm_up_requests_run_every_signature(served, sessions, kind):
    records = tf.data.TFRecordDataset(str(served[kind] / serving.WARM_UP_FILE))
    logs = [prediction_log_pb2.PredictionLog.FromString(x.numpy()) for x in records]
    requests = {
        x.predict_log.request.model_spec.signature_name: x.predict_log.request for x in logs
    }
    described = json.loads((served[kind] / "manifest.json").read_text())["signatures"]
    assert requests.keys() == sessions[kind].signatures.keys() == described.keys()
    for name, request in requests.items():
        assert sessions[kind].run(request).keys() == described[name]["outputs"].keys()


def test_generate_request_returns_the_samples_of_the_python_api(gan, sessions, task_directory):
    files = list_image_files(task_directory / "labelled" / "bee")
    request = rest_client.generate_request(files, count=5, seed=2**32 - 1)
    # The REST API's rules: columnar inputs, binary values as {"b64": ...}, "_bytes" in outputs.
    assert request.keys() == {"signature_name", "inputs"}
    assert [x.keys() for x in request["inputs"]["image_bytes"]] == [{"b64"}] * 4
    samples = [
        Image.open(io.BytesIO(x))
        for x in run_request(sessions["generator"], request)["sample_bytes"]
    ]
    assert_allclose(np.int64(samples)[..., None], gan.generate(files, 5, seed=2**32 - 1), atol=2)


def test_classify_request_returns_the_predictions_of_the_python_api(dam, sessions, task_directory):
    queries = list_image_files(task_directory / "unlabelled")
    outputs = run_request(
        sessions["classifier"], rest_client.classify_request(task_directory / "labelled", queries)
    )
    task = dam.adapt(task_directory / "labelled")
    expected = task.predict(queries)
    assert [name.decode() for name in outputs["classes"]] == list(task.classes)
    assert_allclose(outputs["probabilities"], expected, atol=1e-3)
    assert [name.decode() for name in outputs["label"]] == [
        task.classes[i] for i in expected.argmax(1)
    ]


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (b"GIF89a, which is not taken", {}, "must be PNG or JPEG"),
        (make_oversized_png(9000), {}, "may have 67108864 pixels"),
        (None, {"count": 10**9}, "count must be 1 to 1024"),
        (None, {"seed": -1}, "seed must be"),
        (None, {"image_bytes": []}, "number of images must be 1 to 1024"),
    ],
    ids=["format", "pixels", "count", "seed", "no images"],
)
def test_invalid_requests_are_rejected_with_a_reason(
    sessions, task_directory, tmp_path, content, changes, message
):
    (tmp_path / "a").write_bytes(
        content or (task_directory / "unlabelled" / "ant0.png").read_bytes()
    )
    request = rest_client.generate_request([tmp_path / "a"])
    request["inputs"] |= changes
    with pytest.raises(RuntimeError, match=message):
        run_request(sessions["generator"], request)


def test_concurrent_requests_are_batched_only_where_that_is_valid(sessions, unseen):
    session = sessions["classifier"]

    def send_requests(index):
        images, mask = unseen[index, : 2 + index % 3], np.ones((2, 1), np.float32)
        features = session("embed", images=images)["features"]
        outputs = session("predict", support=unseen[index : index + 2, :1], mask=mask, query=images)
        return np.concatenate([features, outputs["probabilities"]], 1)

    concurrent_results = list(parallel_map(send_requests, range(16), threads=16))
    for index, result in enumerate(concurrent_results):
        assert_allclose(result, send_requests(index), atol=1e-4)
    with pytest.raises(RuntimeError, match="not compatible with expected shape"):
        session("embed", images=unseen[0, :1, :20])


def test_export_batches_in_the_graph_and_the_server_does_not(served):
    saved_model = (served["classifier"] / "saved_model.pb").read_bytes()
    assert b"BatchFunction" in saved_model
    flags = dict(re.findall(r"^ +- --(\w+)=(.*)", (CLIENTS / "compose.yaml").read_text(), re.M))
    assert flags == {"rest_api_timeout_in_ms": str(1000 * rest_client.TIMEOUT_SECONDS)}


@pytest.mark.parametrize("kind", ["classifier", "generator"])
def test_clients_call_a_server(sessions, task_directory, tmp_path, monkeypatch, capsys, kind):
    session, query = sessions[kind], task_directory / "labelled" / "ant" / "0.png"

    def get_arguments(client):
        if kind == "generator":
            return "generate", tmp_path / client
        return "classify", task_directory / "labelled"

    with serve_rest(lambda request: run_request(session, request)) as url:
        command = [sys.executable, CLIENTS / "rest_client.py", *get_arguments("rest"), query]
        printed = {
            "rest": subprocess.check_output(
                command, env=os.environ | {"TFSGEN_URL": url}, text=True
            )
        }
    with serve_grpc(session.run) as address:
        monkeypatch.setattr(grpc_client, "ADDRESS", address)
        grpc_client.main(*get_arguments("grpc"), [query])
        printed["grpc"] = capsys.readouterr().out
    for client, text in printed.items():
        if kind == "generator":
            assert len(list_image_files(tmp_path / client)) == 16
        else:
            assert text.split()[:2] == [str(query), "ant"]


def test_clients_transfer_a_dozen_large_photos(tmp_path, monkeypatch):
    make_photo((4000, 3000)).save(tmp_path / "large.jpg", quality=100, subsampling=0)
    files, large_sample, requests = [tmp_path / "large.jpg"] * 12, bytes(5 * 2**20), []

    def record_request(request):
        requests.append(request)
        return {"sample_bytes": [large_sample]}

    with serve_rest(record_request) as url:
        environment = os.environ | {"TFSGEN_URL": url}
        subprocess.check_output([CLIENTS / "generate.sh", *files], env=environment)
    assert requests[0]["inputs"] == rest_client.generate_request(files, 4)["inputs"]
    with serve_grpc(record_request) as address:
        monkeypatch.setattr(grpc_client, "ADDRESS", address)
        outputs = grpc_client.send_request(rest_client.generate_request(files))
    assert requests[1].ByteSize() > len(large_sample)
    assert outputs["sample_bytes"].string_val == [large_sample]


def preprocess_files(files, spec):
    return build_preprocessing(spec)(tf.constant([file.read_bytes() for file in files]))


def test_graph_decodes_every_png_and_jpeg_encoding(tmp_path):
    files, spec = image_encodings.write_png_and_jpeg_files(tmp_path), ImageSpec(32, 3)
    for file, actual, expected in zip(
        files, preprocess_files(files, spec), preprocess_images(files, spec), strict=True
    ):
        assert_allclose(np.int64(actual), expected, atol=4, err_msg=file.name)


@pytest.mark.slow
@pytest.mark.parametrize("white_levels", [(), (4095, 0, 0)])
def test_graph_applies_the_background_and_the_white_level(tmp_path, white_levels):
    white_shape = Image.new("RGBA", (40, 40), (255, 255, 255, 0))
    white_shape.paste("white", (10, 10, 30, 30))
    white_shape.save(tmp_path / "white_on_transparent.png")
    levels = np.asarray(make_photo((200, 200)).convert("L"), np.int64)
    image_encodings.write_png(tmp_path / "dark.png", levels * 3, 16)
    with_hot_pixel = levels * 16
    with_hot_pixel[5, 5] = 65535
    image_encodings.write_png(tmp_path / "hot_pixel.png", with_hot_pixel, 16)
    files, spec = sorted(tmp_path.iterdir()), ImageSpec(32, 3, white_levels=white_levels)
    for file, actual in zip(files, preprocess_files(files, spec), strict=True):
        assert np.ptp(actual) > 10, file.name
        expected = preprocess_images([file], spec)[0]
        assert_allclose(np.int64(actual), expected, atol=4, err_msg=file.name)


def test_served_model_extracts_strokes_as_python_does(dam, sessions, task_directory, tmp_path):
    files = image_encodings.write_drawings(tmp_path)
    outputs = run_request(
        sessions["classifier"], rest_client.classify_request(task_directory / "labelled", files)
    )
    assert_allclose(
        outputs["probabilities"], dam.adapt(task_directory / "labelled").predict(files), atol=0.15
    )
    Image.new("L", (300, 200), 240).save(tmp_path / "blank.png")
    with pytest.raises(RuntimeError, match="an image is blank"):
        run_request(sessions["generator"], rest_client.generate_request([tmp_path / "blank.png"]))


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS)
def test_graph_preprocesses_images_as_python_does(tmp_path, spec):
    files = write_photo_files(tmp_path)
    actual = preprocess_files(files, spec)
    assert_allclose(np.int64(actual), preprocess_images(files, spec), atol=3)


def test_graph_samples_the_same_noise_as_python():
    assert_allclose(
        sample_normal_in_graph(tf.constant(2**32 - 5, tf.int64), 9, 6),
        noise.sample_normal(2**32 - 5, 9, 6),
        atol=1e-6,
    )


@pytest.mark.slow
def test_each_export_is_the_next_version_and_opens_as_a_model(tmp_path):
    config = make_tiny_config("dam", "paper")
    (tmp_path / "serving" / "9").mkdir(parents=True)
    model = ClassifierModel(make_stored_model(randomize_weights(build(config))))
    with assert_renames_are_possible_on_windows():
        directory = model.export(tmp_path, "serving")["serving"]
    assert sorted(path.name for path in directory.parent.iterdir()) == ["10", "9"]
    assert tfsgen.load(directory).config == config
