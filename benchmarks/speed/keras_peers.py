"""The peers that use stock Keras: plain training steps, stock exports and a large matmul."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfsgen
from benchmarks.speed import plain
from benchmarks.speed.training import count_step_operations, create_step_timer
from benchmarks.speed.worker import Timer, create_timer, open_serving_session, serve_cases
from tfsgen.training.hardware import choose_hardware
from tfsgen.utils.parallel import count_usable_cores

MATRIX_SIZE = 2048


def set_up_step(method: str, dataset: str, fields: dict[str, Any]) -> Timer:
    config = tfsgen.configure(method, dataset, **fields)
    hardware = replace(choose_hardware(config), xla=False)
    with plain.use_stock_layers():
        adam = keras.optimizers.Adam(config.learning_rate)
        return create_step_timer(plain.MODELS[method], config, hardware, adam)


def set_up_peak_step(method: str, dataset: str, fields: dict[str, Any]) -> Timer:
    """The time that the step's arithmetic would take as one matmul, in the step's precision."""
    config = tfsgen.configure(method, dataset, **fields)
    dtype = choose_hardware(config).precision.removeprefix("mixed_")
    matrix = tf.cast(tf.random.normal([MATRIX_SIZE] * 2), dtype)
    operations = count_step_operations(config.model_class, config)
    return create_timer(lambda: (matrix @ matrix)[:1].numpy(), 2 * MATRIX_SIZE**3 / operations)


def set_up_generation(format: str) -> Timer:
    """`keras.Model.export` of the bundled generator, for exactly this call."""
    stored = tfsgen.load("matchinggan-omniglot").stored
    images, rng, path = np.load("glyphs.npy"), np.random.default_rng(0), f"stock.{format}"

    class StockGenerator(keras.Model):
        def __init__(self) -> None:
            super().__init__()
            gan = tfsgen.MatchingGAN(stored.config)
            for name, weight in gan.get_named_weights().items():
                weight.assign(stored.weights[name.replace("moving_", "")])
            self.generator = gan.generator

        def call(self, inputs: list[Any]) -> Any:
            encoded = self.generator.encode(inputs[0])
            return self.generator.decode(encoded, tf.ones([1, 3]), inputs[1])

    def sample_inputs() -> list[np.ndarray]:
        shape = (1, 512, stored.config.spec.total_noise_size)
        return [images[None] / np.float32(127.5) - 1, rng.standard_normal(shape, np.float32)]

    signature = [[tf.TensorSpec(x.shape, name=f"input{i}") for i, x in enumerate(sample_inputs())]]
    kind = {"savedmodel": "tf_saved_model", "tflite": "litert"}.get(format, format)
    with plain.use_stock_layers():
        model = StockGenerator()
        model(sample_inputs())
        model.export(path, kind, verbose=False, input_signature=signature)
    run = _create_runner(format, path)
    return create_timer(lambda: (np.asarray(run(sample_inputs())) * 127.5 + 128).astype(np.uint8))


def _create_runner(format: str, path: str) -> Any:
    if format == "savedmodel":
        session = open_serving_session(path)
        names = sorted(session.signatures["serve"].inputs)
        return lambda inputs: session("serve", **dict(zip(names, inputs, strict=True)))["output_0"]
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(path, num_threads=count_usable_cores()).get_signature_runner()
    names = sorted(runner.get_input_details())
    return lambda inputs: next(iter(runner(**dict(zip(names, inputs, strict=True))).values()))


if __name__ == "__main__":
    serve_cases(
        {"step": set_up_step, "step_at_peak": set_up_peak_step, "generate": set_up_generation}
    )
