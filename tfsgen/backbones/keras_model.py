"""A user's Keras model as a backbone."""

import json
from collections.abc import Mapping
from typing import Any, Self

import keras
import tensorflow as tf

from tfsgen.backbones.base import Backbone, FeatureMaps
from tfsgen.layers.construction import use_dtype_policy
from tfsgen.utils.errors import InputError


class KerasBackbone(Backbone):
    """Wraps a model, and shares its weights. Its output is the features and the map "output".

    Args:
        network: A model that `describe_keras_model` accepts.
        frozen: Whether it runs in inference mode during training too.
    """

    def __init__(self, network: keras.Model, frozen: bool) -> None:
        super().__init__({"output": network.output_shape[-1]}, dtype="float32")
        self.network, self.frozen = network, frozen

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        architecture = json.loads(fields["architecture"])
        try:
            with use_dtype_policy("float32"):  # For the layers that store no dtype policy.
                network = keras.saving.deserialize_keras_object(architecture)
                if not network.built:  # Inside `load_model`, Keras defers building a Sequential.
                    network.build_from_config(architecture["build_config"])
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Keras cannot rebuild the backbone {fields['backbone']!r} from its config. Each "
                "custom layer or function needs @keras.saving.register_keras_serializable, and "
                "must be imported first. A Lambda layer cannot hold a Python lambda."
            ) from error
        return cls(network, frozen=bool(fields["backbone_digest"]))

    def compute_maps(self, images: tf.Tensor, training: bool) -> FeatureMaps:
        return {"output": self.network(images, training=training and not self.frozen)}
