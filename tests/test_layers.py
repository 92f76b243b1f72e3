"""The faster layers and optimizers, against their standard forms."""

import keras
import numpy as np
import numpy_layers
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from scipy import ndimage

from tfsgen.layers.convolutions import SpectralConv, create_conv
from tfsgen.layers.ops import extract_patches
from tfsgen.layers.optimizers import FusedAdam, Muon
from tfsgen.layers.stateful import BatchNorm
from tfsgen.layers.warp import CONTROL_GRID_SIZE, warp_images

MAPS = np.random.default_rng(0).standard_normal((6, 5, 5, 3), np.float32)


def test_batch_norm_uses_batch_statistics_only_in_training():
    layer, maps = BatchNorm(), MAPS * 3 + 2
    expected = (maps - maps.mean((0, 1, 2))) / maps.std((0, 1, 2))
    for _ in range(150):
        training_output = layer(maps, training=True)
    assert_allclose(training_output, expected, atol=1e-4)
    assert_allclose(layer(maps[:1]), expected[:1], atol=0.02)


def test_spectral_norm_converges_and_leaves_the_kernel_unchanged():
    layer = SpectralConv(4, 3)
    layer(MAPS)
    layer.kernel.assign(np.random.default_rng(1).standard_normal((3, 3, 3, 4), np.float32))
    kernel = layer.kernel.numpy().copy()
    for _ in range(100):
        layer(MAPS, training=True)
    normalized = kernel / np.linalg.norm(kernel.reshape(-1, 4), 2)
    for maps in (MAPS, MAPS[:1]):  # More elements than the kernel has, and fewer.
        assert_allclose(layer(maps)[0], numpy_layers.conv(maps[0], normalized), atol=1e-3)
    assert np.array_equal(layer.kernel, kernel)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("map_size", "upsampled_size"), [(5, None), (2, None), (1, None), (5, 9), (5, 10), (1, 2)]
)
def test_every_form_of_convolution_matches_numpy(map_size, upsampled_size, training):
    layer, maps = create_conv(16, "conv", bias=True), tf.constant(MAPS[:, :map_size, :map_size])
    layer.build(maps.shape)
    layer.bias.assign(np.arange(16.0))
    image = maps[1].numpy()
    if upsampled_size:
        image = image.repeat(2, 0).repeat(2, 1)[:upsampled_size, :upsampled_size]
    expected = numpy_layers.conv(image, layer.kernel.numpy()) + np.arange(16)
    assert_allclose(layer(maps, training=training, size=upsampled_size)[1], expected, atol=1e-5)


@pytest.mark.parametrize("kernel_size", [1, 3])
@pytest.mark.parametrize("map_size", [1, 2, 3, 4])
def test_strided_convolution_is_the_same_in_training_and_inference(map_size, kernel_size):
    layer, shape = create_conv(64, "strided", kernel_size, 2), (3, map_size, map_size, 5)
    maps = tf.constant(np.random.default_rng(map_size).normal(size=shape), tf.float32)
    assert_allclose(layer(maps, training=True), layer(maps, training=False), atol=1e-5)


def test_patches_match_tensorflow():
    expected = tf.image.extract_patches(MAPS, [1, 3, 3, 1], [1] * 4, [1] * 4, "SAME")
    assert_allclose(extract_patches(tf.constant(MAPS), 3), np.reshape(expected, (6, 25, 27)))


def test_fused_adam_matches_keras():
    variables = [keras.Variable(MAPS), keras.Variable(MAPS)]
    optimizers = [
        optimizer_class(0.1, 0.5, 0.9, weight_decay=0.1)
        for optimizer_class in (FusedAdam, keras.optimizers.Adam)
    ]
    for step in range(5):
        for optimizer, variable in zip(optimizers, variables, strict=True):
            optimizer.apply([tf.sin(variable + step)], [variable])
    assert np.abs(variables[0].numpy() - MAPS).max() > 0.1
    assert_allclose(variables[0].numpy(), variables[1].numpy(), atol=1e-5)


def orthogonalize(kernel):
    """Applies three Newton-Schulz steps to the singular values."""
    matrix = kernel.reshape(-1, kernel.shape[-1])
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).reshape(kernel.shape)


# bfloat16 has 8 significant bits, and the three steps multiply a rounding error.
@pytest.mark.parametrize(("product_dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("shape", [(3, 3, 4, 5), (1, 1, 4, 9)])
def test_muon_applies_orthogonalized_nesterov_momentum(shape, product_dtype, tolerance):
    rng = np.random.default_rng(0)
    expected, momentum = rng.standard_normal(shape, np.float32), np.zeros(shape)
    variable = keras.Variable(expected)
    optimizer = Muon(0.1, weight_decay=0.5, product_dtype=product_dtype)
    for gradient in rng.standard_normal((3, *shape), np.float32):
        optimizer.apply([tf.constant(gradient)], [variable])
        momentum = 0.9 * momentum + gradient
        expected = expected * (1 - 0.1 * 0.5) - 0.1 * orthogonalize(gradient + 0.9 * momentum)
    assert_allclose(variable.numpy(), expected, atol=tolerance)
    # Checkpoints store these by index: the step, the rate and the momentum.
    assert [tuple(x.shape) for x in optimizer.variables] == [(), (), shape]
    assert_allclose(optimizer.variables[-1].numpy(), momentum, atol=1e-5)


def test_warp_is_bilinear_sampling_under_an_interpolated_field():
    field = (
        np.random.default_rng(2)
        .normal(0, 0.2, (6, CONTROL_GRID_SIZE * CONTROL_GRID_SIZE, 2))
        .astype(np.float32)
    )
    warped = warp_images(tf.constant(MAPS), tf.constant(field)).numpy()
    pixels = np.indices((5, 5))
    for image, controls, actual in zip(MAPS, field, warped, strict=True):
        displacements = [
            ndimage.map_coordinates(
                axis.reshape(CONTROL_GRID_SIZE, CONTROL_GRID_SIZE),
                (pixels + 0.5) / 5 * (CONTROL_GRID_SIZE - 1),
                order=1,
            )
            for axis in controls.T
        ]
        expected = ndimage.map_coordinates(
            image[..., 1], pixels + 5 * np.array(displacements), order=1, mode="nearest"
        )
        assert_allclose(actual[..., 1], expected, atol=1e-4)
