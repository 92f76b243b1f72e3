"""The SavedModel writer."""

from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from tfsgen.layers.signature import Signature
from tfsgen.utils.files import make_write_error


def write_savedmodel(signatures: Mapping[str, Signature], directory: Path) -> None:
    """Saves the signatures with only the variables that they read.

    Args:
        signatures: The functions to save, by name.
        directory: An empty directory.
    """
    functions = {name: signature.traced for name, signature in signatures.items()}
    variables = {
        id(variable): variable for function in functions.values() for variable in function.variables
    }
    root = tf.Module()
    root.weights = sorted(variables.values(), key=lambda variable: variable.name)
    try:
        tf.saved_model.save(root, str(directory), functions)
    except tf.errors.ResourceExhaustedError as error:
        raise make_write_error(directory, "No space left on device") from error
