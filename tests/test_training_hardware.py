"""The choice of XLA and oneDNN, and the message about an unused GPU, on mocked devices."""

import os

import pytest
import tensorflow as tf
from tiny import make_tiny_config

import tfsgen
from tfsgen.cli import main
from tfsgen.training import hardware, job

MISSING_LIBRARY = "Could not load dynamic library 'libcudnn.so.9'"


@pytest.mark.parametrize(
    ("method", "preset", "arguments", "expected"),
    [
        ("dam", "default", {}, True),
        ("dam", "paper", {}, True),
        ("matchinggan", "paper", {}, True),
        ("dam", "default", {"network": "keras"}, False),
        ("dam", "memory", {"network": "keras"}, False),
        ("protonet", "default", {"network": "keras"}, False),
        ("matchinggan", "default", {"drawings": True}, False),
        ("matchinggan", "default", {"drawings": False}, False),
    ],
)
def test_one_gpu_uses_xla_except_for_user_backbones_and_default_generators(
    monkeypatch, method, preset, arguments, expected
):
    config = make_tiny_config(method, preset, precision="float32", **arguments)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: [])
    assert not hardware.choose_hardware(config).xla
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["GPU:0"])
    assert hardware.choose_hardware(config).xla == expected


@pytest.fixture
def unusable_gpu(monkeypatch, tmp_path):
    (tmp_path / "nvidiactl").touch()
    monkeypatch.setattr(hardware, "NVIDIA_DRIVER", tmp_path / "nvidiactl")
    monkeypatch.setattr(hardware, "read_gpu_errors", lambda: [MISSING_LIBRARY])
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [])
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_training_prints_the_native_error_of_an_unusable_gpu(unusable_gpu, tmp_path, capsys):
    tfsgen.train("dam", "glyphs", tmp_path / "run", dry_run=True)
    message = capsys.readouterr().err
    assert MISSING_LIBRARY in message
    assert "tensorflow[and-cuda]" in message


def test_build_without_cuda_is_not_told_to_install_it(unusable_gpu, monkeypatch):
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: False)
    message = hardware.describe_unused_gpu()
    assert "no CUDA support" in message
    assert "pip install" not in message


@pytest.mark.parametrize("reason", ["hidden", "usable", "no driver"])
def test_no_gpu_message_without_a_problem(unusable_gpu, monkeypatch, tmp_path, reason):
    if reason == "hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    elif reason == "usable":
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: ["GPU:0"])
    else:
        hardware.NVIDIA_DRIVER.unlink()
        monkeypatch.setenv("PATH", str(tmp_path))
    assert hardware.describe_unused_gpu() is None


@pytest.mark.parametrize(("user_value", "expected"), [(None, "1"), ("0", "0")])
def test_train_command_enables_onednn_only_while_it_runs(
    monkeypatch, tmp_path, user_value, expected
):
    name, values = "TF_ENABLE_ONEDNN_OPTS", []
    monkeypatch.delenv(name, raising=False)
    if user_value:
        monkeypatch.setenv(name, user_value)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(job, "describe_unused_gpu", lambda: values.append(os.environ[name]))
    flags = ["--method=dam", "--dataset=glyphs", f"--run_dir={tmp_path}", "--dry_run"]
    assert main.run(["train", *flags]) == 0
    assert values == [expected]
    assert os.environ.get(name) == user_value
