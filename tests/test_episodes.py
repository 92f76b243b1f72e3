"""Sampling and the tf.data pipeline, on images that encode their class and their index."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from tiny import SIZE, make_split, make_tiny_config

import tfsgen
from tfsgen import InputError
from tfsgen.data import episodes
from tfsgen.data.augment import augment
from tfsgen.data.episodes import EpisodePipeline
from tfsgen.data.phases import TaskShape
from tfsgen.data.sampler import TaskSampler
from tfsgen.layers.ops import to_pixels

SIZES = (2, 3, 9, 30, 7, 12, 4, 20)


def encode_indices(label, number):
    image = np.zeros((SIZE, SIZE, 1), np.uint8)
    image[0, 0], image[0, 1] = label + 1, number
    return image


SPLIT = make_split(
    [np.stack([encode_indices(c, i) for i in range(size)]) for c, size in enumerate(SIZES)]
)


def test_tasks_hold_the_right_classes_and_never_reuse_an_image():
    config = make_tiny_config("dam", "quick", augment=(), pretrain_fraction=0, steps=30)
    shot_counts = set()
    for batch in EpisodePipeline(SPLIT, config.spec.phases[-1]).dataset():
        support, query = (to_pixels(x).numpy()[..., 0, :2, 0] for x in (batch.support, batch.query))
        for task, classes in enumerate(batch.classes.numpy()):
            assert len(set(classes)) == config.ways
            for way, label in enumerate(classes):
                shots, queries = support[task, way], query[task, way]
                assert {*shots[:, 0], *queries[:, 0]} == {label + 1}
                assert not set(shots[:, 1]) & set(queries[:, 1])
                for numbers, mask in ((shots, batch.support_mask), (queries, batch.query_mask)):
                    assert len(set(numbers[:, 1])) == mask[task, way].numpy().sum() > 0
                shot_counts.add(len(set(shots[:, 1])))
    assert shot_counts == {1, 2, 3, 4, 5}


@pytest.mark.parametrize("phase", ["pretrain", "episodes"])
def test_a_batch_depends_on_seed_and_step_alone(monkeypatch, phase):
    config = make_tiny_config("dam", "quick", steps=12, pretrain_fraction=0.5)

    def get_last_batch(config, start=None):
        *_, batch = EpisodePipeline(SPLIT, config.spec.get_phase(phase)).dataset(start)
        return np.concatenate([np.ravel(x) for x in batch])

    expected = get_last_batch(config)
    assert np.array_equal(get_last_batch(config, config.spec.get_phase(phase).stop - 1), expected)
    assert not np.array_equal(get_last_batch(config.replace(seed=1)), expected)
    monkeypatch.setattr(episodes, "RESIDENT_BYTES", 0)
    assert np.array_equal(get_last_batch(config), expected)


def test_a_quarter_turn_is_a_class_of_its_own():
    config = make_tiny_config("dam", "quick", augment=())
    batch = next(iter(EpisodePipeline(SPLIT, config.spec.get_phase("pretrain")).dataset()))
    for image, label in zip(to_pixels(batch.images).numpy(), batch.labels.numpy(), strict=True):
        assert np.rot90(image, -(label % 4))[0, 0, 0] == label // 4 + 1


def test_the_rotation_angle_tells_nothing_of_the_class():
    same = np.zeros((8, SIZE, SIZE, 1), np.uint8)
    same[:, :4] = 255
    config = make_tiny_config("dam", "paper", steps=40)
    batches = list(EpisodePipeline(make_split([same] * 5), config.spec.phases[0]).dataset())
    images = np.concatenate([tf.concat([b.support, b.query], 2) for b in batches])
    _, angles = np.unique(images.reshape(-1, SIZE * SIZE), axis=0, return_inverse=True)
    angles = angles.reshape(images.shape[:3])
    assert stats.chisquare(np.bincount(angles.ravel())).pvalue > 0.001
    assert angles.max() == 3
    assert np.mean(angles[..., :1] == angles[..., 1:]) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("name", ["rotate", "shift", "flip", "colour", "affine", "bend"])
def test_each_augmentation_varies_by_image_and_stays_in_range(name):
    image = np.random.default_rng(0).uniform(-1, 1, (1, SIZE, SIZE, 3)).astype(np.float32)
    results = augment(tf.constant(image.repeat(16, 0)), [name], tf.constant([1, 2])).numpy()
    assert len(np.unique(results, axis=0)) > 1
    assert np.abs(results).max() <= 1 + 1e-6


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (
            TaskShape(9, 1, 15),
            "needs 9 classes, but the synthetic split has 8. Add classes or lower --ways",
        ),
        (
            TaskShape(5, 2, 15),
            "needs 3 images of each class, but class0 in the synthetic split has 2",
        ),
    ],
)
def test_impossible_tasks_are_refused_when_the_sampler_is_built(shape, message):
    with pytest.raises(InputError, match=message):
        TaskSampler(SPLIT, shape)


def test_a_short_run_validates_less_unless_told_otherwise():
    def get_validation_sizes(**fields):
        config = tfsgen.configure("dam", "glyphs", **fields)
        return config.validations, config.validation_episodes

    assert [get_validation_sizes(), get_validation_sizes(steps=10)] == [(3, 400), (1, 50)]
    assert get_validation_sizes(steps=10, validations=2, validation_episodes=99) == (2, 99)


def test_a_phases_dataset_knows_its_length():
    config = tfsgen.configure("dam", "glyphs", preset="quick", steps=100)
    batches = tfsgen.episodes(config)
    assert len(batches) == sum(1 for _ in batches) == 20
