"""Pretrained backbones: miniature checkpoints in local directories, and the real ones."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tiny import make_patterns, write_classes, write_dinov2, write_mobilenet, write_resnet

import tfsgen
from tfsgen import InputError
from tfsgen.api.models import ClassifierModel
from tfsgen.cli.main import run
from tfsgen.data.catalog import load_dataset
from tfsgen.inference.loading import open_model
from tfsgen.models.classifier import model as classifier_model
from tfsgen.serialization import backbones
from tfsgen.serialization.backbones import (
    find_backbone_name,
    open_backbone,
    prepare_pretrained_classifier,
)

TRAINING_FIELDS = {"image_size": 28, "steps": 20, "validations": 1, "validation_episodes": 10}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with the checkpoint mini/ and the dataset shapes/."""
    root = tmp_path_factory.mktemp("pretrained")
    write_dinov2(root / "mini")
    write_classes(root / "shapes", make_patterns(15, 6))
    return root


@pytest.fixture(scope="module")
def trained(root):
    return train_on_shapes(root, root / "run", root / "mini")


def train_on_shapes(root, run_directory, backbone):
    return tfsgen.train("dam", root / "shapes", run_directory, backbone=backbone, **TRAINING_FIELDS)


def test_training_changes_only_the_metric(root, trained):
    weights, initial = trained.keras.get_named_weights(), open_backbone(root / "mini", 28)
    for name, array in initial.weights.items():
        assert np.array_equal(weights[name].numpy(), array)
    metric_kernel = "generators/for_block/kernel"
    assert np.abs(weights[metric_kernel].numpy() - initial.metric[metric_kernel]).max() > 0
    assert trained.config.backbone == "mini"
    assert trained.evaluate(shots=1, episodes=20)["accuracy"] > 80


@pytest.mark.slow
def test_second_run_reads_cached_features(root, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(classifier_model, "resize_images", None)
    second_run = train_on_shapes(root, tmp_path, root / "mini")
    assert second_run.stored.weights_id == trained.stored.weights_id


@pytest.mark.slow
def test_fine_tuning_keeps_the_features(root, trained, tmp_path):
    images = make_patterns(4, 2, seed=3)
    tuned = tfsgen.train(dataset=root / "shapes", run_dir=tmp_path / "tuned", init=trained.path)
    assert_allclose(tuned.embed(images[0]), trained.embed(images[0]), atol=1e-5)


@pytest.mark.slow
def test_classify_needs_no_training_and_tensorflow_only_once(root, capsys):
    inputs = [f"--support={root}/shapes", f"--query={root}/shapes/class3/0.png"]
    command = ["classify", f"--backbone={root}/mini", *inputs, "--json"]
    assert run(command) == 0
    predictions = json.loads(capsys.readouterr().out)
    assert [prediction["label"] for prediction in predictions] == ["class3"]
    code = (
        "import sys; sys.modules.update(tensorflow=None)\n"
        f"from tfsgen.cli.main import run; sys.exit(run({command!r}))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == predictions


def test_run_rejects_another_checkpoint_with_the_same_name(root, trained, tmp_path):
    other_checkpoint = write_dinov2(tmp_path / "mini", seed=1)
    with pytest.raises(InputError, match="backbone_digest"):
        train_on_shapes(root, trained.path, other_checkpoint)


@pytest.mark.parametrize("spelling", ["ResNet-18", "resnet_18", "hf://timm/resnet18.a1_in1k"])
def test_name_has_several_spellings(spelling):
    assert find_backbone_name(spelling) == "resnet18"


def test_invalid_backbones_are_reported(root, tmp_path):
    with pytest.raises(InputError, match="Did you mean dinov2-small"):
        open_backbone("dinov2-smal", None)
    with pytest.raises(InputError, match="dam and protonet"):
        tfsgen.train("matchinggan", backbone="resnet18")
    with pytest.raises(InputError, match="multiple of 14"):
        open_backbone(root / "mini", 30)
    checkpoint = write_dinov2(tmp_path / "truncated")
    (checkpoint / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(InputError, match="Could not read the backbone"):
        open_backbone(checkpoint, None)
    checkpoint = write_dinov2(tmp_path / "deeper")
    (checkpoint / "config.json").write_text(
        '{"model_type": "dinov2", "hidden_size": 64, "num_hidden_layers": 1}'
    )
    with pytest.raises(InputError, match=r"unexpected tensor encoder\.layer\.1.*dinov2, mobilenet"):
        open_backbone(checkpoint, None)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_one_bit(path):
    content = bytearray(path.read_bytes())
    # In run.json, a changed digit keeps the JSON valid.
    is_json = path.suffix == ".json"
    content[content.index(b"224") if is_json else len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture
def cached_mobilenet(ready, tmp_path, monkeypatch):
    """The cache entry of the real MobileNet, in a cache of its own."""
    monkeypatch.setenv("TFSGEN_CACHE_DIR", str(tmp_path))
    return ready("mobilenet").path


@pytest.mark.parametrize(
    "damage",
    [truncate_file, flip_one_bit, lambda path: path.write_bytes(b""), lambda path: path.unlink()],
    ids=["truncated", "bit_flipped", "empty", "deleted"],
)
def test_each_damaged_file_of_the_cache_is_rebuilt(cached_mobilenet, damage):
    original = prepare_pretrained_classifier("mobilenet")
    expected_config, expected_weights = original.read_info().config, original.read_weights()
    files = sorted(cached_mobilenet.iterdir())
    assert {"graphs.npz", "run.json", "weights.npz"} <= {file.name for file in files}
    for file in files:
        damage(file)
        entry = prepare_pretrained_classifier("mobilenet")
        weights = entry.read_weights()
        assert entry.read_info().config == expected_config
        assert all(np.array_equal(weights[name], x) for name, x in expected_weights.items())
        assert entry.read_graphs(weights)


def test_truncated_cache_of_a_local_checkpoint_is_rebuilt(tmp_path):
    checkpoint = write_resnet(tmp_path / "mini")
    expected_fields = open_backbone(checkpoint, 28).fields
    truncate_file(prepare_pretrained_classifier(checkpoint, 28).weights_file)
    assert open_backbone(checkpoint, 28).fields == expected_fields


def test_cache_of_release_0_5_0_is_used_without_a_download(cached_mobilenet, monkeypatch):
    directory_in_0_5_0 = cached_mobilenet.parents[1] / "706abc1911a6e290ca14" / "mobilenet"
    shutil.move(cached_mobilenet.parent, directory_in_0_5_0.parent)
    monkeypatch.setattr(backbones, "download_hub_file", None)
    assert tfsgen.load("mobilenet").path == directory_in_0_5_0


@pytest.mark.slow
@pytest.mark.parametrize("write_checkpoint", [write_resnet, write_dinov2, write_mobilenet])
def test_backbone_exports_to_every_format_without_training(tmp_path, write_checkpoint):
    entry = prepare_pretrained_classifier(write_checkpoint(tmp_path / "mini"), 28)
    model, images = ClassifierModel(open_model(entry.path)), make_patterns(4, 2)
    expected = model.adapt(images[:, 0], range(4)).predict(images[:, 1])
    exports = model.export(tmp_path, "savedmodel,onnx,tflite,serving", max_ways=3, max_shots=2)
    for directory in exports.values():
        task = tfsgen.load(directory).adapt(images[:, 0], range(4))
        assert_allclose(task.predict(images[:, 1]), expected, atol=1e-3)
    if write_checkpoint is write_dinov2:
        assert model.export(tmp_path / "small", quantize="float16", max_ways=3, max_shots=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "min_accuracy"), [("dinov2-small", 0.95), ("resnet18", 0.7), ("mobilenet", 0.7)]
)
def test_real_backbones_classify_flowers(real_data, ready, name, min_accuracy):
    model = ready(name)
    split = load_dataset("flowers102", real_data).split("validation")
    images = np.stack([split.images[indices[:7]] for indices in split.members[:4]])
    task = model.adapt(np.concatenate(images[:, :2]), np.repeat(range(4), 2))
    predictions = task.predict(np.concatenate(images[:, 2:])).argmax(axis=1)
    assert np.mean(predictions == np.repeat(range(4), 5)) >= min_accuracy
