"""The speed benchmark's stock Keras models compute the same values as the optimized ones."""

import runpy
from contextlib import nullcontext
from pathlib import Path

import keras
import pytest
from numpy.testing import assert_allclose
from tiny import build, copy_values, get_first_batch, make_tiny_config, randomize_weights

PLAIN = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "speed" / "plain.py"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method", "preset", "fields"),
    [
        ("PlainDAM", "dam", "paper", {"shots": 2, "batch_size": 2}),
        ("PlainDAM", "dam", "paper", {"widths": (8, 100, 40)}),  # Wide enough for the matmul form.
        ("PlainMatchingGAN", "matchinggan", "paper", {"block_layers": 1}),
        ("PlainMatchingGAN", "matchinggan", "default", {"discriminator_widths": (4, 8, 40)}),
    ],
)
def test_a_step_has_the_same_loss_and_gradients(name, method, preset, fields):
    optimized = randomize_weights(build(make_tiny_config(method, preset, **fields)))
    with PLAIN["use_stock_layers"]():
        plain = PLAIN[name](optimized.config)
    trainable_names = [
        key for key, weight in optimized.get_named_weights().items() if weight.trainable
    ]
    initial_weights = copy_values(optimized.get_named_weights())
    for key, weight in plain.get_named_weights().items():
        weight.assign(initial_weights[key.replace("moving_", "")])
    losses = []
    for model, layers in ((optimized, nullcontext), (plain, PLAIN["use_stock_layers"])):
        model.compile(keras.optimizers.SGD(0.01))
        with layers():
            losses.append(float(model.train_step(get_first_batch(optimized.config))["loss"]))
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    after = [copy_values(model.get_named_weights()) for model in (optimized, plain)]
    for key in trainable_names:
        assert_allclose(
            *(x[key] - initial_weights[key] for x in after), atol=2e-5, rtol=0.02, err_msg=key
        )


def test_the_generator_gives_the_same_samples():
    optimized = randomize_weights(build(make_tiny_config("matchinggan", "paper", block_layers=1)))
    batch, weights = get_first_batch(optimized.config), copy_values(optimized.get_named_weights())
    inputs = {"images": batch.support[:, 0], "mask": batch.support_mask[:, 0], "noise": batch.noise}
    with PLAIN["use_stock_layers"]():
        plain = PLAIN["PlainMatchingGAN"](optimized.config)
        for key, weight in plain.get_named_weights().items():
            weight.assign(weights[key.replace("moving_", "")])
        expected = plain(inputs)
    assert_allclose(optimized(inputs), expected, atol=1e-4)
