"""A linear solver made of matmuls, because TFLite and ONNX have no solver op."""

import tensorflow as tf

type _SolverState = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # Solution, residual and direction.

_MAX_ITERATIONS = 24
# With these, iterations stall without dividing by zero once a residual's norm is below 2e-5.
_TARGET_SCALE, _EPSILON = 64.0, 1e-6


def solve_conjugate_gradient(gram: tf.Tensor, shift: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Solves X (gram + shift * I) = targets by conjugate gradients, for each row independently.

    Args:
        gram: float32 [task, n, n], positive semi-definite.
        shift: float32 [task, 1, 1], positive.
        targets: float32 [task, row, n], with rows of about unit length.

    Returns:
        X, float32 [task, row, n].
    """

    def compute_dot(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(first * second, 2, keepdims=True)

    def iterate(solution: tf.Tensor, residual: tf.Tensor, direction: tf.Tensor) -> _SolverState:
        product = direction @ gram + direction * shift
        squared_norm = compute_dot(residual, residual)
        alpha = squared_norm / (compute_dot(direction, product) + _EPSILON)
        residual -= alpha * product
        beta = compute_dot(residual, residual) / (squared_norm + _EPSILON)
        return solution + alpha * direction, residual, residual + beta * direction

    def should_continue(solution: tf.Tensor, residual: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(compute_dot(residual, residual)) > _EPSILON

    scaled_targets = targets * _TARGET_SCALE
    state = tf.zeros_like(scaled_targets), scaled_targets, scaled_targets
    if scaled_targets.shape.is_fully_defined():
        # A loop's gradient rounds differently from run to run, and the delegates and the calibrator
        # of a static TFLite file do not support loops.
        for _ in range(_MAX_ITERATIONS):
            state = iterate(*state)
    else:  # Unrolled, the iterations would be half of a model's ops and of its conversion time.
        state = tf.while_loop(should_continue, iterate, state, maximum_iterations=_MAX_ITERATIONS)
    return state[0] / _TARGET_SCALE
