"""The backbone registry, the interface of its networks, and users' Keras models."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from tiny import make_patterns

import tfsgen
from tfsgen import InputError
from tfsgen.api.models import ClassifierModel
from tfsgen.backbones import (
    NETWORKS,
    NetworkEntry,
    create_backbone,
    describe_keras_model,
    is_pretrained_network,
    uses_reduced_precision,
)
from tfsgen.backbones.base import Backbone, FeatureBlock
from tfsgen.backbones.pooling import QUADRANTS, pool_global_average
from tfsgen.backbones.resnet import ResNet
from tfsgen.inference.loading import open_model
from tfsgen.layers.construction import seed_initializers
from tfsgen.serialization.backbones import create_keras_classifier, prepare_pretrained_classifier

IMAGE_SIZE = 28
IMAGES = np.random.default_rng(0).uniform(-1, 1, (2, IMAGE_SIZE, IMAGE_SIZE, 3)).astype(np.float32)
CONV_FIELDS = {
    "widths": (4, 8),
    "residual_blocks": (0, 1),
    "pool_before_norm": True,
    "last_pool": False,
    "expansion": 6,
}
NETWORK_FIELDS = {
    "conv": CONV_FIELDS,
    "strokes": CONV_FIELDS,
    "vit": {"widths": (64,), "residual_blocks": (3,)},
    "resnet": {"widths": (4, 8, 12, 16), "residual_blocks": (1, 1, 1, 1)},
    "mobilenet": {"widths": (8, 8, 16, 16, 24, 32, 40)},
}


def create_keras_model(*layers, shape=(IMAGE_SIZE, IMAGE_SIZE, 3), **conv_options):
    with seed_initializers(0):
        conv = keras.layers.Conv2D(64, 7, 7, name="conv", **conv_options)
    return keras.Sequential([keras.Input(shape), conv, *layers], name="mine")


def measure_accuracy(model):
    """Returns the one-shot accuracy on four classes of noisy images that are partly white."""
    # Average pooling discards the layout, so the classes differ in their white area.
    images = np.random.default_rng(0).integers(
        60, size=(4, 6, IMAGE_SIZE, IMAGE_SIZE, 1), dtype="u1"
    )
    for label, class_images in enumerate(images):
        class_images[:, : label * IMAGE_SIZE // 4] += 195
    task = model.adapt(images[:, 0], range(4))
    predictions = task.predict(np.concatenate(images[:, 1:])).argmax(axis=1)
    return np.mean(predictions == np.repeat(range(4), 5))


def test_listing_backbones_does_not_import_tensorflow():
    code = (
        "import sys; sys.modules.update(tensorflow=None, keras=None)\n"
        "from tfsgen import backbones; print(*backbones.list_hub_checkpoints())"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["dinov2-small", "mobilenet", "resnet18"]


@pytest.mark.parametrize("network", NETWORKS)
def test_outputs_have_the_declared_names_and_sizes(network):
    if network == "keras":
        fields = describe_keras_model(create_keras_model())
    else:
        fields = NETWORK_FIELDS[network] | {"network": network, "image_size": IMAGE_SIZE}
    backbone = create_backbone(fields)
    assert backbone(IMAGES).shape[-1] == backbone.feature_width
    maps = backbone(IMAGES, output="maps")
    assert [(name, x.shape[-1]) for name, x in maps.items()] == list(backbone.map_widths.items())
    blocks = backbone(IMAGES, output="blocks")
    assert [tuple(x.shape) for x in blocks] == [(len(IMAGES), x) for x in backbone.block_sizes]
    assert bool(blocks) == is_pretrained_network(network)


def test_transformer_features_equal_the_class_token_map():
    backbone = create_backbone(NETWORK_FIELDS["vit"] | {"network": "vit", "image_size": IMAGE_SIZE})
    backbone(IMAGES)
    rng = np.random.default_rng(0)
    backbone.set_weights([rng.normal(0, 0.1, weight.shape) for weight in backbone.weights])
    assert_allclose(backbone(IMAGES), backbone(IMAGES, output="maps")["class_token"], atol=1e-5)


def test_resnet_from_scratch_has_the_published_parameter_count():
    backbone = ResNet(from_scratch=True)
    assert backbone(IMAGES).shape == (len(IMAGES), 512)
    # torchvision's ResNet-18 has 11,689,512, of which 513,000 are in its classification layer.
    assert sum(np.prod(weight.shape) for weight in backbone.trainable_weights) == 11_176_512


class PatchNetwork(Backbone):
    """With `convert_patch_network`, all that the module of a new backbone needs."""

    feature_blocks = FeatureBlock("patches"), FeatureBlock("patches", QUADRANTS)

    def __init__(self, width):
        super().__init__({"patches": width})
        self.projection = keras.layers.Conv2D(width, 7, 7, name="projection")

    @classmethod
    def from_fields(cls, fields):
        return cls(fields["widths"][0])

    def compute_maps(self, images, training):
        return {"patches": self.projection(images)}

    def compute_features(self, images, training):
        return pool_global_average(super().compute_features(images, training))


def convert_patch_network(checkpoint_config, tensors, image_size):
    weights = {f"projection/{name}": tensors.pop(name) for name in ("kernel", "bias")}
    return {"widths": [checkpoint_config["width"]], "residual_blocks": [0]}, weights


def test_new_backbone_needs_one_module_and_one_entry(tmp_path, monkeypatch):
    paths = f"{__name__}:PatchNetwork", f"{__name__}:convert_patch_network"
    monkeypatch.setitem(NETWORKS, "patches", NetworkEntry(*paths, architectures=("patchnet",)))
    rng = np.random.default_rng(0)
    kernel = rng.standard_normal((7, 7, 3, 16), np.float32) / np.float32(np.sqrt(7 * 7 * 3))
    # Features are normalized, so without a bias they would lose a patch's brightness.
    bias = rng.standard_normal(16, np.float32)
    save_file({"kernel": kernel, "bias": bias}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "patchnet", "width": 16}))
    model = ClassifierModel(open_model(prepare_pretrained_classifier(tmp_path, IMAGE_SIZE).path))
    assert model.embed(make_patterns(1, 1)[0]).shape == (1, 5 * 16)
    assert measure_accuracy(model) > 0.9


def test_unknown_network_is_reported():
    with pytest.raises(InputError, match="Did you mean resnet"):
        tfsgen.configure("dam", network="resnett")


@pytest.mark.parametrize("last_layer", [keras.layers.Flatten, keras.layers.Identity])
def test_keras_model_classifies_without_training(last_layer):
    model = create_keras_model(keras.layers.Dropout(0.9), last_layer(), activation="relu")
    config, weights = create_keras_classifier(model)
    assert config.backbone_digest
    assert model.trainable
    assert np.array_equal(weights["embedding/backbone/mine/conv/kernel"], model.layers[0].kernel)
    assert measure_accuracy(tfsgen.load(model)) > 0.9


def test_keras_model_without_a_fixed_input_size_gets_224_pixels():
    config, _ = create_keras_classifier(create_keras_model(shape=(None, None, 1)))
    assert config.image.shape == (224, 224, 1)


def create_two_output_model():
    images = keras.Input((8, 8, 3))
    return keras.Model(images, {"a": images * 2, "b": images * 3})


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: create_keras_model(shape=(28, 14, 3)),
        lambda: create_keras_model(keras.layers.Reshape((16, 64))),
        lambda: keras.Sequential([keras.layers.Dense(4)]),
        create_two_output_model,
    ],
)
def test_keras_model_with_unsupported_shapes_is_reported(create_model):
    with pytest.raises(InputError, match=r"square images.*got input_shape="):
        describe_keras_model(create_model())


def test_keras_model_that_cannot_be_deserialized_is_reported():
    class Unregistered(keras.layers.Layer):
        def call(self, maps):
            return tf.abs(maps)

    with pytest.raises(InputError, match="register_keras_serializable"):
        create_backbone(describe_keras_model(create_keras_model(Unregistered())))


def test_feature_cache_key_depends_on_architecture_and_precision():
    def get_key(**conv_options):
        config, _ = create_keras_classifier(create_keras_model(**conv_options))
        return config.spec.feature_cache_key

    assert get_key()
    assert get_key(activation="relu") not in (get_key(), None)
    assert get_key(dtype="mixed_bfloat16") is get_key(dtype="float16") is None


def test_quantized_keras_model_counts_as_reduced_precision():
    model = create_keras_model(keras.layers.Flatten(), keras.layers.Dense(8))
    assert not uses_reduced_precision(describe_keras_model(model)["architecture"])
    model.layers[-1].quantize("int8")
    assert uses_reduced_precision(describe_keras_model(model)["architecture"])
