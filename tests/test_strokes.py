"""The network for drawings, its batches and its loss, against plain NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage, special
from tiny import SIZE, make_patterns, make_split, make_tiny_config

import tfsgen
from tfsgen.backbones.strokes import crop_to_ink
from tfsgen.data.episodes import EpisodePipeline
from tfsgen.data.sampler import SuperclassSampler
from tfsgen.layers.ops import to_pixels
from tfsgen.models.classifier.pretraining import CONTRASTIVE_LOGIT_SCALE, compute_contrastive_loss


def crop(ink, crop_size=28):
    images = tf.constant(1 - ink[None, ..., None], tf.float32)
    return crop_to_ink(images, crop_size).numpy()[0, ..., 0]


def draw_letter(top=8, left=10, scale=1, size=64):
    ink, glyph = np.zeros((size, size)), np.zeros((16, 12))
    glyph[:, :3] = glyph[:3] = glyph[7:10, :8] = 2
    glyph = np.kron(glyph, np.ones((scale, scale)))
    ink[top : top + len(glyph), left : left + glyph.shape[1]] = glyph
    return ink


def test_crop_is_bilinear_and_follows_the_ink_moments():
    ink, coordinates = draw_letter(), np.arange(64)
    profiles = [(ink + 1e-4).sum(axis) for axis in (1, 0)]
    means = [np.average(coordinates, weights=x) for x in profiles]
    variances = (
        np.array([np.cov(coordinates, aweights=x, ddof=0) for x in profiles]) + 7.5e-4 * 64**2
    )
    extents = 4.6 * (variances * variances.mean()) ** 0.25
    steps = (np.arange(28) + 0.5) / 28 - 0.5
    grid = np.meshgrid(*(x + steps * y for x, y in zip(means, extents, strict=True)), indexing="ij")
    expected = ndimage.map_coordinates(ink, grid, order=1, mode="grid-constant")
    assert_allclose(crop(ink), expected, atol=1e-3)


@given(top=st.integers(0, 32), left=st.integers(0, 40), scale=st.integers(1, 2))
def test_crop_is_nearly_invariant_to_translation_and_scale(top, left, scale):
    moved, mirrored = crop(draw_letter(top, left, scale)), crop(draw_letter()[:, ::-1])
    assert np.corrcoef(moved.ravel(), crop(draw_letter()).ravel())[0, 1] > 0.8
    assert np.corrcoef(moved.ravel(), mirrored.ravel())[0, 1] < 0.7


def test_crop_of_blank_image_or_dot_is_finite():
    ink = np.zeros((28, 28))
    assert not crop(ink).any()
    ink[3, 20] = 2
    assert 0 < (crop(ink) > 0.5).mean() < 0.2


def test_contrastive_loss_is_the_mean_over_one_shot_tasks():
    features, labels = (
        np.random.default_rng(0).normal(size=(9, 5)),
        np.array([0, 0, 0, 7, 7, 2, 2, 0, 5]),
    )
    directions = features / np.linalg.norm(features, axis=1, keepdims=True)
    tasks = [
        CONTRASTIVE_LOGIT_SCALE
        * directions[[example, *np.flatnonzero(labels != label)]]
        @ directions[query]
        for query, label in enumerate(labels)
        for example in np.flatnonzero(labels == label)
        if example != query
    ]
    logs = compute_contrastive_loss(tf.constant(features, tf.float32), tf.constant(labels)).logs
    assert logs["loss"].numpy() == pytest.approx(
        -np.mean([special.log_softmax(x)[0] for x in tasks]), 1e-4
    )
    assert logs["accuracy"].numpy() == pytest.approx(np.mean([x.argmax() == 0 for x in tasks]))


def test_group_has_one_superclass_one_pose_and_four_images_per_class():
    split = make_split(list(make_patterns(60, 5)))
    split = replace(split, names=tuple(f"alphabet{index % 3}/{index}" for index in range(60)))
    for seed in range(5):
        drawn = SuperclassSampler(split, 128).draw(np.random.default_rng(seed))
        assert np.array_equal(drawn.rows // 5, drawn.classes)
        for classes, rows, poses in zip(*(x.reshape(2, 64) for x in drawn), strict=True):
            assert [len(set(x)) for x in (classes % 3, poses, classes, rows)] == [1, 1, 16, 64]


def test_few_small_classes_fill_a_batch():
    drawn = SuperclassSampler(make_split(list(make_patterns(2, 2))), 30).draw(
        np.random.default_rng(0)
    )
    assert len(drawn.rows) == 30
    assert np.array_equal(drawn.rows // 2, drawn.classes)


def test_each_of_eight_poses_is_a_separate_class():
    originals = np.random.default_rng(0).integers(256, size=(6, 1, SIZE, SIZE, 1), dtype=np.uint8)
    config, poses = make_tiny_config("dam", "quick", network="strokes", augment=(), steps=40), set()
    for batch in EpisodePipeline(
        make_split(list(originals)), config.spec.get_phase("pretrain")
    ).dataset():
        for image, label in zip(to_pixels(batch.images).numpy(), batch.labels.numpy(), strict=True):
            unmirrored = image[:, ::-1] if label % 8 >= 4 else image
            assert np.array_equal(np.rot90(unmirrored, -(label % 4)), originals[label // 8, 0])
            poses.add(label % 8)
    assert len(poses) == 8


@pytest.mark.parametrize("method", ["dam", "protonet"])
@pytest.mark.parametrize("preset", ["default", "quick"])
def test_stroke_network_is_the_default_with_ink_extraction(method, preset):
    def get_network(**fields):
        return tfsgen.configure(method, "glyphs", preset=preset, **fields).network

    networks = [get_network(), get_network(fit="pad"), get_network(network="conv")]
    assert networks == ["strokes", "conv", "conv"]
    with pytest.raises(tfsgen.InputError, match="network=conv"):
        get_network(mirror=True)
