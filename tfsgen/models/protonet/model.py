"""Prototypical networks (Snell, Swersky and Zemel, 2017) as a Keras model."""

import keras

from tfsgen.models.classifier.model import FewShotClassifier
from tfsgen.models.model import KERAS_PACKAGE


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class ProtoNet(FewShotClassifier):
    """Scores a query by its distance to each class's mean. A subclassed Keras model.

    Args:
        config: From `tfsgen.configure("protonet", ...)`. Its preset selects the head.
        backbone: A Functional or Sequential model to use in place of the built-in network.
        **kwargs: Arguments of `keras.Model`.
    """

    method = "protonet"
