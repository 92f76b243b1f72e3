"""DAM as a Keras model."""

import keras

from tfsgen.models.classifier.model import FewShotClassifier
from tfsgen.models.model import KERAS_PACKAGE


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class DAM(FewShotClassifier):
    """Scores queries with a metric generated from the support set. A subclassed Keras model.

    Args:
        config: From `tfsgen.configure("dam", ...)`. Its preset selects the head.
        backbone: A Functional or Sequential model to use in place of the built-in network.
        **kwargs: Arguments of `keras.Model`.
    """

    method = "dam"
