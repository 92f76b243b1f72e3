"""A function from named tensors to named tensors. Keras runs these, and exports contain them."""

import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import tensorflow as tf

from tfsgen.layers.ops import shape_of

type Tensors = dict[str, tf.Tensor]
# Tensor name -> (shape, with None for an axis of any length; dtype).
type Shapes = Mapping[str, tuple[list[int | None], tf.DType]]

_tracing_lock = threading.RLock()


class Signature:
    """An inference function with declared inputs. It is traced on first use.

    Args:
        body: Computes the output tensors from the input tensors, both by name.
        inputs: Returns the shape and dtype of each input. It is called on first use, so the inputs
            may be the outputs of another signature.
        batch_input: The input whose first axis is the batch axis: row i of every output depends
            only on row i of this input, and on the other inputs as a whole. A runtime may split
            or pad it. None if the signature has no batch axis.
    """

    def __init__(
        self,
        body: Callable[[Tensors], Tensors],
        inputs: Callable[[], Shapes],
        batch_input: str | None = None,
    ) -> None:
        self._body, self._get_input_shapes = body, inputs
        self.batch_input = batch_input

    @cached_property
    def specs(self) -> list[tf.TensorSpec]:
        """One named `tf.TensorSpec` for each input."""
        input_shapes = self._get_input_shapes()
        return [tf.TensorSpec(shape, dtype, name) for name, (shape, dtype) in input_shapes.items()]

    @cached_property
    def traced(self) -> Any:
        """The concrete function, which takes the inputs in the order of `specs`."""
        with _tracing_lock:
            names = [spec.name for spec in self.specs]
            return tf.function(
                lambda *values: self._body(dict(zip(names, values, strict=True))),
                input_signature=self.specs,
                autograph=False,
            ).get_concrete_function()

    def __call__(self, **inputs: Any) -> Tensors:
        values = (tf.convert_to_tensor(inputs[spec.name], spec.dtype) for spec in self.specs)
        return dict(self.traced(*values))

    def call_inline(self, **inputs: tf.Tensor) -> Tensors:
        """Adds the function's operations to the graph that is being traced.

        Args:
            **inputs: The input tensors, by name.

        Returns:
            The output tensors, by name.
        """
        return self._body(inputs)

    def get_input_shapes(self) -> Shapes:
        """Returns the shape and dtype of each input."""
        return self._get_input_shapes()

    def get_output_shapes(self) -> Shapes:
        """Returns the shape and dtype of each output, sorted by name. This traces the function."""
        outputs = sorted(self.traced.structured_outputs.items())
        return {name: (tensor.shape.as_list(), tensor.dtype) for name, tensor in outputs}

    def describe(self) -> dict[str, Any]:
        """Returns the manifest's entry for this signature: `inputs`, `outputs`, `batch_input`."""
        return {
            "inputs": _describe_tensors(self.get_input_shapes()),
            "outputs": _describe_tensors(self.get_output_shapes()),
            "batch_input": self.batch_input,
        }


def _describe_tensors(shapes: Shapes) -> dict[str, Any]:
    return {name: {"shape": shape, "dtype": dtype.name} for name, (shape, dtype) in shapes.items()}


def add_task_axis(tensors: Tensors, *skipped: str) -> Tensors:
    """Adds a leading task axis of length 1.

    Args:
        tensors: Tensors of any shape, by name.
        *skipped: Names to leave out of the result.

    Returns:
        The other tensors, each of shape [1, ...].
    """
    return {
        name: tf.expand_dims(tensor, 0) for name, tensor in tensors.items() if name not in skipped
    }


def remove_task_axis(tensors: Tensors) -> Tensors:
    """Removes a leading task axis of length 1.

    Args:
        tensors: Tensors of shape [1, ...], by name.

    Returns:
        The same tensors, each of shape [...].
    """
    return {name: tf.reshape(tensor, shape_of(tensor)[1:]) for name, tensor in tensors.items()}


def check_condition(condition: tf.Tensor, message: str, value: tf.Tensor) -> tf.Tensor:
    """Makes `value` depend on an assertion. A bare assertion would run in parallel with its users.

    Args:
        condition: A bool scalar.
        message: The error message if `condition` is false.
        value: Any tensor.

    Returns:
        `value`, available only after the assertion has passed.
    """
    with tf.control_dependencies([tf.debugging.Assert(condition, [message])]):
        return tf.identity(value)


def check_range(value: tf.Tensor, low: int, high: int, name: str) -> tf.Tensor:
    """Asserts in the graph that `low <= value <= high`.

    Args:
        value: An integer scalar.
        low: The minimum, inclusive.
        high: The maximum, inclusive.
        name: How the error message refers to `value`.

    Returns:
        `value`, available only after the assertion has passed.
    """
    return check_condition(
        (value >= low) & (value <= high), f"{name} must be {low} to {high}", value
    )
