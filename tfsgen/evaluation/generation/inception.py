"""Inception-v3 with torchvision's ImageNet weights, fetched from Hugging Face on first use."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from tfsgen.evaluation.generation.metrics import FeatureStatistics, InceptionScore
from tfsgen.layers.construction import use_dtype_policy
from tfsgen.layers.ops import to_unit_range
from tfsgen.serialization.feature_cache import cache_features
from tfsgen.utils.downloads import download_hub_file, has_hash
from tfsgen.utils.files import get_cache_directory
from tfsgen.utils.parallel import iter_batches

REPOSITORY = "timm/inception_v3.tv_in1k"
_REVISION = "393d84cc85c467d8fbc0dc81a65c04e87a32572c"
_SHA256 = "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb"
FEATURE_SIZE = 2048
_IMAGES_PER_BATCH = 512
_PIXELS_PER_CALL = 8 * 299 * 299
# Keras makes a block's convolutions in this order of the checkpoint's branches.
_BRANCHES = (
    "branch1x1",
    "branch5x5",
    "branch3x3",
    "branch3x3dbl",
    "branch7x7",
    "branch7x7dbl",
    "branch7x7x3",
    "branch_pool",
)


class Inception:
    """Inception-v3 as a feature extractor.

    Args:
        resolution: The size in pixels to which images are resized bilinearly.
    """

    def __init__(self, resolution: int) -> None:
        self.resolution = resolution
        self.name = f"Inception-v3 ({REPOSITORY}) at {resolution} px"
        self._network, self._head = _load_network()
        self._run = tf.function(self._call_network, autograph=False, reduce_retracing=True)

    def _call_network(self, pixels: tf.Tensor) -> tf.Tensor:
        images = tf.image.resize(to_unit_range(pixels), [self.resolution] * 2, antialias=True)
        images = tf.tile(images, [1, 1, 1, 3 // pixels.shape[-1]])
        return tf.reduce_mean(self._network(images, training=False), [1, 2])

    def compute_features(self, images: np.ndarray) -> np.ndarray:
        """Maps uint8 [image, size, size, channels] to float32 [image, 2048]."""
        # Equal images, such as the copies of a control, pass through the network once.
        distinct_indices: dict[bytes, int] = {}
        indices = [
            distinct_indices.setdefault(image.tobytes(), len(distinct_indices)) for image in images
        ]
        distinct = np.frombuffer(b"".join(distinct_indices), np.uint8).reshape(
            -1, *images.shape[1:]
        )
        batch_size = _PIXELS_PER_CALL // self.resolution**2
        batches = [
            self._run(distinct[start : start + batch_size]).numpy()
            for start in range(0, len(distinct), batch_size)
        ]
        return np.asarray(np.concatenate(batches)[indices])

    def compute_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Maps float32 [image, 2048] to ImageNet's class probabilities, [image, 1000]."""
        kernel, bias = self._head
        return np.asarray(special.softmax(features @ kernel.T + bias, axis=1))

    def summarize(
        self, images: Iterable[np.ndarray], keep: bool
    ) -> tuple[FeatureStatistics, float]:
        """Embeds a stream of images.

        Args:
            images: uint8 [size, size, channels] each.
            keep: Whether to cache the features on disk, by the images' content.

        Returns:
            The features' statistics, and the Inception Score over ImageNet's classes.
        """
        statistics, score = FeatureStatistics(FEATURE_SIZE), InceptionScore()
        embed = cache_features(self.name if keep else None, self.compute_features)
        for batch in iter_batches(images, _IMAGES_PER_BATCH):
            features = embed(np.stack(batch))
            statistics.add(features)
            score.add(self.compute_probabilities(features))
        return statistics, score.value


@cache
def _load_network() -> tuple[Any, tuple[np.ndarray, np.ndarray]]:
    weights = download_weights()
    # bfloat16 moves the features by 6%, and a score must not depend on the machine.
    with use_dtype_policy("float32"):
        network = keras.applications.InceptionV3(include_top=False, weights=None)
    convs, norms = (
        _list_layers(network, layer_class)
        for layer_class in (keras.layers.Conv2D, keras.layers.BatchNormalization)
    )
    names = [key.removesuffix(".conv.weight") for key in weights if key.endswith(".conv.weight")]
    for name, conv, norm in zip(sorted(names, key=_get_keras_order), convs, norms, strict=True):
        # Keras' batch norms here have no scale, so the checkpoint's goes into the kernel.
        scale = weights[f"{name}.bn.weight"]
        conv.kernel.assign(weights[f"{name}.conv.weight"].transpose(2, 3, 1, 0) * scale)
        norm.moving_mean.assign(weights[f"{name}.bn.running_mean"] * scale)
        norm.moving_variance.assign(weights[f"{name}.bn.running_var"])
        norm.beta.assign(weights[f"{name}.bn.bias"])
    network = keras.models.clone_model(
        network, clone_function=lambda x: x, call_function=_call_layer
    )
    return network, (weights["fc.weight"], weights["fc.bias"])


def _call_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """These weights were trained with average pooling that counts its padding; Keras' does not."""
    if isinstance(layer, keras.layers.AveragePooling2D):
        padded = keras.layers.ZeroPadding2D(dtype=layer.dtype_policy)(*args)
        return keras.layers.AveragePooling2D(3, 1, dtype=layer.dtype_policy)(padded)
    return layer(*args, **kwargs)


def download_weights() -> Mapping[str, np.ndarray]:
    """Returns the checkpoint's tensors by name, from the cache or from Hugging Face."""
    from safetensors.numpy import load_file

    local_file = get_cache_directory() / "inception" / "model.safetensors"
    if local_file.exists() and has_hash(local_file, _SHA256):
        return dict(load_file(local_file))
    advice = (
        f"Put that file (96 MB) in {local_file.parent}/, or leave `inception` out of --protocols."
    )
    return dict(
        load_file(download_hub_file(REPOSITORY, _REVISION, local_file.name, _SHA256, advice))
    )


def _list_layers(network: Any, layer_class: type) -> list[Any]:
    """The layers of one class, in the order of their creation."""
    layers = [layer for layer in network.layers if isinstance(layer, layer_class)]
    return sorted(layers, key=lambda layer: int(re.sub(r"^.*?(\d*)$", r"\1", layer.name) or 0))


def _get_keras_order(name: str) -> tuple[str, int, str]:
    block, _, branch = name.partition(".")
    return block, _BRANCHES.index(re.sub(r"_\d\w?$", "", branch)) if branch else 0, branch
