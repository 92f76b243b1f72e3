"""The default generators: their parts against NumPy, and the behavior of the bundled models."""

import zipfile

import numpy as np
import numpy_layers
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from PIL import Image, ImageDraw
from scipy import ndimage
from tiny import make_photo

import tfsgen
from tfsgen.cli.main import run
from tfsgen.evaluation.generation import augmenters, pixels
from tfsgen.layers import resampling
from tfsgen.models.matchinggan import alignment, fusion, splicing
from tfsgen.preprocessing.domain_detection import is_drawing_set

RNG = np.random.default_rng(0)


def make_normal_array(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def photo_generator():
    return tfsgen.load("matchinggan-photos")


@pytest.mark.parametrize("index_dtype", [np.float32, np.int32])
def test_sampling_is_bilinear_and_clamps_to_the_border(index_dtype):
    images, grid = make_normal_array(3, 9, 9, 2), 0.4 * make_normal_array(2, 2, 4, 5)
    image_indices = np.array([2, 0], index_dtype).reshape(2, 1, 1, 1)
    actual = resampling.sample_grid(*map(tf.constant, (images, image_indices, grid)))
    for sample, channel in np.ndindex(2, 2):
        plane = images[int(image_indices.flat[sample]), ..., channel]
        expected = ndimage.map_coordinates(plane, grid[sample] * 9 + 4, order=1, mode="nearest")
        assert_allclose(actual[sample, channel], expected, atol=1e-5)


def test_int32_indices_address_more_pixels_than_float32_can():
    images = np.zeros((65, 512, 512, 1), np.float32)  # The last image starts at pixel 2**24.
    images[64, 0, :, 0] = np.arange(512)
    positions = np.float32([np.zeros(512), np.arange(512)]).reshape(1, 2, 1, 512)
    actual = resampling.sample_bilinear(
        tf.constant(images), tf.fill([1, 1, 1, 1], 64), tf.constant(positions)
    )
    assert np.array_equal(np.ravel(actual), np.arange(512))


def test_eq_1_ranks_the_inputs_and_never_selects_padding():
    keys, noise = make_normal_array(1, 5, 6), make_normal_array(1, 40, 6)
    mask = np.float32([[1, 1, 1, 1, 0]])
    selections = fusion.select_top_inputs(*map(tf.constant, (keys, mask, noise)), 3)
    centered_keys = keys[0, :4] - keys[0, :4].mean(0)
    cosines = np.array([[numpy_layers.cosine(z, key) for key in centered_keys] for z in noise[0]])
    actual = np.transpose([np.ravel(selection.index) for selection in selections])
    assert_allclose(actual, np.argsort(-cosines)[:, :3])


def test_matching_is_attention_with_a_prior_on_the_coordinates():
    first = make_normal_array(1, 14, 4, 4)
    second, estimate = first[..., ::-1], 0.2 * make_normal_array(1, 2, 4, 4)
    actual = alignment.find_matches(*map(tf.constant, (first, second, estimate)), 0.3)
    coordinates = resampling.make_identity_grid(4).reshape(2, -1)
    for row, column in np.ndindex(4, 4):
        similarity = first[0, :13, row, column] @ second[0, :13].reshape(13, -1)
        squared_distance = ((estimate[0, :, row, column, None] - coordinates) ** 2).sum(0)
        attention = numpy_layers.softmax(similarity - squared_distance / (2 * 0.3**2))
        assert_allclose(actual[0, :, row, column], coordinates @ attention, atol=1e-4)


def test_a_similarity_transform_is_recovered_from_its_grid():
    y, x = resampling.make_identity_grid(8)[0]
    targets = np.float32([[1.05 * y - 0.06 * x + 0.1, 0.06 * y + 1.05 * x - 0.05]])
    weights = tf.exp(make_normal_array(1, 1, 8, 8) / 3)
    transform = alignment.fit_similarity_transform(tf.constant(targets), weights)
    assert_allclose(transform.make_grid(8), targets, atol=0.004)


def test_eq_4_with_a_coefficient_at_each_position():
    first = make_normal_array(2, 3, 5, 5)
    second, coefficient = first[::-1], RNG.random((2, 1, 5, 5))
    fused = (1 - coefficient) * first + coefficient * second
    distances = (1 - coefficient) * np.abs(fused - first) + coefficient * np.abs(fused - second)
    actual = splicing.compute_seam_loss(np.float32(coefficient), second - first)
    assert_allclose(actual, distances.mean(), 1e-5)


def test_a_crop_stays_inside_its_image():
    parameters = tf.constant(RNG.uniform(-1, 1, (200, 5, 1, 1)), tf.float32)
    assert np.abs(splicing.make_crop_transform(parameters, 2.0).make_grid(64)).max() <= 0.5


def test_samples_keep_the_orientation_and_color_common_to_all_inputs(photo_generator):
    inputs = RNG.integers(0, 40, (3, 64, 64, 3), np.uint8)
    inputs[:, :, :30, 0] += 200  # The left half is red.
    samples = photo_generator.generate(inputs, 64).astype(int)
    assert samples[:, :, :12, 0].mean((1, 2)).min() > 180
    assert samples[:, :, -8:, 0].mean((1, 2)).max() < 60
    assert samples[..., 1:].mean((1, 2)).max() < 40


def test_the_sample_size_defaults_to_the_input_size_up_to_512(photo_generator):
    inputs = [make_photo((300, 200)), make_photo((90, 700)), make_photo((201, 200))]
    assert photo_generator.generate(inputs, 2).shape == (2, 200, 200, 3)
    assert photo_generator.generate([make_photo((900, 700))], 1).shape == (1, 512, 512, 3)
    assert photo_generator.generate([make_photo()] * 20, 1, size=33).shape == (1, 33, 33, 3)
    for size, input_count in ((513, 1), (8, 1), (512, 65)):
        with pytest.raises(tfsgen.InputError, match="size"):
            photo_generator.generate([make_photo()] * input_count, 1, size=size)


def test_a_seed_gives_the_same_sample_at_every_size(photo_generator):
    inputs = [make_photo().rotate(angle) for angle in (0, 90, 180)]
    small, large = (photo_generator.generate(inputs, 8, size=size) for size in (64, 128))
    assert np.abs(large.reshape(8, 64, 2, 64, 2, 3).mean((2, 4)) - small).mean() < 4


def test_second_source_recovers_the_weights_of_a_blend():
    def blend_inputs(name, inputs, count, rng):
        return np.rint(np.tensordot([[0.6, 0.3, 0.1]] * count, inputs, 1)).astype(np.uint8)

    inputs = RNG.integers(30, 220, (3, 32, 32, 3), np.uint8)
    assert_allclose(pixels.compute_second_source(blend_inputs, inputs, 2, 0), 0.3, atol=0.03)
    assert not pixels.compute_second_source(augmenters.repeat_inputs, inputs, 3, 0).any()


def test_pixel_accuracy_tolerates_a_shift_of_three_pixels():
    dots = np.zeros((3, 1, 20, 20, 1), np.uint8)
    dots[0, 0, 5, 5] = dots[1, 0, 14, 14] = dots[2, 0, 5, 14] = 255
    assert pixels.compute_pixel_accuracy(list(np.roll(dots, 3, 2)), list(dots)) == 1
    assert pixels.compute_pixel_accuracy(list(np.roll(dots, 9, 3)), list(dots)) < 0.5


def test_the_bundled_generators_use_a_second_input(photo_generator, unseen):
    augmenter = augmenters.wrap_generator(tfsgen.load("matchinggan-omniglot"), 3)
    fractions = [
        pixels.compute_second_source(augmenter, images[:3], 16, 0) for images in unseen[:8]
    ]
    assert np.median(fractions) > 0.15
    augmenter = augmenters.wrap_generator(photo_generator, 3)
    inputs = photo_generator.prepare([make_photo().rotate(angle) for angle in (0, 90, 180)], 64)
    assert np.median(pixels.compute_second_source(augmenter, inputs, 32, 0)) > 0.2


def test_generate_selects_a_bundled_model_and_renders_sharp_strokes(tmp_path, capsys):
    drawing = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(drawing).line([(100, 90), (300, 110), (110, 300), (310, 310)], "blue", 16)
    texture = Image.fromarray(RNG.integers(0, 255, (30, 30, 3), np.uint8)).resize((300, 300))
    for name, image in (("omniglot", drawing), ("photos", texture)):
        image.save(tmp_path / f"{name}.png")
        flags = [f"--images={tmp_path / name}.png", f"--out={tmp_path / name}", "--size=256"]
        assert run(["generate", *flags, "--count=4"]) == 0
        assert f"Using matchinggan-{name}" in capsys.readouterr().err
    levels = np.array([np.asarray(Image.open(file)) for file in (tmp_path / "omniglot").iterdir()])
    assert levels.shape == (4, 256, 256)
    assert np.mean((levels > 40) & (levels < 215)) < 0.25 * np.mean(levels <= 40)


def test_traffic_signs_are_not_detected_as_drawings(real_data):
    with zipfile.ZipFile(real_data / "photos" / "signs.zip") as archive:
        names = [name for name in archive.namelist() if name.startswith("train/")]
        files = sorted(name for name in names if not name.endswith("/"))
        images = [Image.open(archive.open(file)).copy() for file in files]
    input_sets = [images[start : start + 20 : 7] for start in range(0, len(images), 20)]
    assert sum(map(is_drawing_set, input_sets)) <= 2
