"""Training steps, set up as `train` sets them up, and the arithmetic in them."""

import math
import timeit
from typing import Any
from unittest import mock

import tensorflow as tf

from benchmarks.speed.worker import Timer, create_timer
from tfsgen.data.catalog import load_dataset
from tfsgen.data.episodes import EpisodePipeline
from tfsgen.layers import convolutions
from tfsgen.layers.construction import use_dtype_policy
from tfsgen.training.hardware import Hardware
from tfsgen.training.steps import TrainStepRunner

_SECONDS_PER_CALL = 0.4


def create_pipeline(config: Any) -> EpisodePipeline:
    """Uses the first phase, which has nearly all of a run's arithmetic."""
    split = load_dataset(config.dataset, **config.spec.dataset_options).split("train")
    return EpisodePipeline(split, config.spec.phases[0])


def create_step_timer(
    model_class: Any, config: Any, hardware: Hardware, optimizer: Any = None
) -> Timer:
    with use_dtype_policy(hardware.precision):
        model = model_class(config)
        model.compile(optimizer)
    run_steps = TrainStepRunner(model, create_pipeline(config), hardware, 0)
    run_steps(1, lambda _: None)  # Compiles.
    steps = math.ceil(
        _SECONDS_PER_CALL / timeit.timeit(lambda: run_steps(1, lambda _: None), number=1)
    )
    return create_timer(lambda: run_steps(steps, lambda _: None), steps)


def count_step_operations(model_class: Any, config: Any) -> int:
    """Counts the FLOPs of convolutions and matmuls. Extracting patches does not count."""
    model = model_class(config)
    model.compile()
    with mock.patch.object(
        convolutions,
        convolutions.convolve_for_training.__name__,
        lambda x, kernel, stride=1: tf.nn.conv2d(x, kernel, stride, "SAME"),
    ):
        step = tf.function(model.train_step, autograph=False)
        graph = step.get_concrete_function(next(iter(create_pipeline(config).dataset()))).graph
    pending_ops, live_ops = [*graph.control_outputs, *(x.op for x in graph.outputs)], set()
    while pending_ops:  # The graph also has gradients that nothing reads.
        if (op := pending_ops.pop()) not in live_ops:
            live_ops.add(op)
            pending_ops += [*op.control_inputs, *(x.op for x in op.inputs)]
    return 2 * sum(map(_count_multiplications, live_ops))


def _count_multiplications(op: tf.Operation) -> int:
    if op.type.startswith("Conv2D"):
        kernel = op.outputs[0] if op.type.endswith("Filter") else op.inputs[1]
        maps = op.outputs[0] if op.type == "Conv2D" else op.inputs[2]
        return math.prod(maps.shape) * math.prod(kernel.shape[:3])
    if "MatMul" in op.type:
        is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return math.prod(op.outputs[0].shape) * op.inputs[0].shape[-2 if is_transposed else -1]
    return 0
