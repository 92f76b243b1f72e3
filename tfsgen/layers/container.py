"""The base class of layers that only combine other layers."""

from typing import Any

import keras


class ContainerLayer(keras.layers.Layer):
    """A layer whose weights all belong to sublayers, which its first call builds."""

    def build(self, *input_shapes: Any) -> None:
        """Does nothing. Without it, Keras would trace `call` once more to build the sublayers."""
