"""The parts of the retired generators. test_stored_formats.py runs whole stored models."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tiny import copy_values, find_changed, make_patterns

import tfsgen
from tfsgen.layers.warp import CONTROL_GRID_SIZE
from tfsgen.serialization.migrations.appearance import Appearance
from tfsgen.serialization.migrations.retired_warps import warp_bicubic, warp_feature_maps

SIZE = 12


def make_normal_array(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def make_translation_field(rows, columns):
    return np.tile(np.float32([rows, columns]) / SIZE, (1, CONTROL_GRID_SIZE**2, 1))


def compute_linear_kernel(distance):
    return np.maximum(0, 1 - distance)


def compute_cubic_kernel(distance):
    inner = 1.25 * distance**3 - 2.25 * distance**2 + 1
    outer = -0.75 * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, inner, outer) * (distance < 2)


@pytest.mark.parametrize(
    ("warp_images", "compute_kernel"),
    [(warp_feature_maps, compute_linear_kernel), (warp_bicubic, compute_cubic_kernel)],
)
def test_a_warp_samples_at_the_displaced_positions(warp_images, compute_kernel):
    image = 0.2 * make_normal_array(1, SIZE, SIZE, 2)

    def compute_weights(shift):
        positions = np.clip(np.arange(SIZE) + shift, 0, SIZE - 1)
        return compute_kernel(np.abs(positions[:, None] - np.arange(-2, SIZE + 2)))

    padded = np.pad(image[0], [(2, 2), (2, 2), (0, 0)], "edge")
    expected = np.einsum("ia,jb,abc->ijc", compute_weights(2.3), compute_weights(-1.6), padded)
    actual = warp_images(image, make_translation_field(2.3, -1.6), reflect=False)
    assert_allclose(actual[0], expected, atol=1e-4)
    for reflect, mode in ((False, "edge"), (True, "reflect")):
        padded = np.pad(image[0], [(0, 3), (0, 0), (0, 0)], mode)
        actual = warp_images(image, make_translation_field(3, 0), reflect)
        assert_allclose(actual[0], padded[3:], atol=1e-4)


def test_the_appearance_layer_learns_the_variation_within_a_class():
    """The images differ only in brightness, with a standard deviation of 0.2."""
    appearance, rng = Appearance(3), np.random.default_rng(0)
    images = np.tile(0.1 * make_normal_array(1, 4, 4, 3), (400, 1, 1, 1))
    pair = [images + 0.2 * rng.standard_normal((400, 1, 1, 1), np.float32) for _ in range(2)]
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 300))

    @tf.function(autograph=False)
    def train_step():
        with tf.GradientTape() as tape:
            loss = appearance.compute_loss(*pair)
        optimizer.apply([tape.gradient(loss, appearance.factor)], [appearance.factor])

    for _ in range(300):
        train_step()
    noise = make_normal_array(400, 7)
    flipped = np.where(noise[:, 6:, None, None] < 0, images[:, :, ::-1], images)
    change = appearance(images, noise) - flipped
    assert np.std(change) == pytest.approx(0.2, rel=0.2)
    assert np.std(change, axis=(1, 2, 3)).mean() < 0.02


def test_a_retired_generator_evaluates_and_survives_saving(tmp_path):
    model = tfsgen.load(Path(__file__).parent / "stored" / "designs" / "gan_no_skip").keras
    model.compile()
    images = make_patterns(size=SIZE)[:, None].repeat(model.config.channels, -1)
    episode = model.create_episode(images[:, :, :2], images[:, :, 2:3])
    logs = model.evaluate(episode, return_dict=True, verbose=0)
    assert logs["reconstruction"] > 0 and np.isfinite(logs["deformation"])
    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    assert not find_changed(
        copy_values(model.get_named_state()), copy_values(reloaded.get_named_state())
    )
