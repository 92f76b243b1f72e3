"""The cache of frozen networks' features: reuse, repair and precision."""

import sqlite3
from contextlib import closing
from hashlib import sha256

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal
from tiny import make_split

from tfsgen.serialization.feature_cache import SplitFeatures, cache_features
from tfsgen.utils.errors import WriteError
from tfsgen.utils.files import compute_short_hash

IMAGES = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
FEATURES = IMAGES.reshape(len(IMAGES), -1).astype(np.float32)


class CountingEmbed:
    def __init__(self, dtype=np.float32):
        self.dtype, self.image_count = dtype, 0

    def __call__(self, images):
        self.image_count += len(images)
        return images.reshape(len(images), -1).astype(self.dtype)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFSGEN_CACHE_DIR", str(tmp_path))
    return tmp_path / "features"


def count_embedded_images(key="network"):
    """Checks the features of `IMAGES`, and returns how many were not read from the cache."""
    embed = CountingEmbed()
    assert_array_equal(cache_features(key, embed)(IMAGES), FEATURES)
    return embed.image_count


def test_each_image_is_embedded_once_for_each_key():
    assert [count_embedded_images(key) for key in ("a", "a", "b", None, None)] == [
        40,
        0,
        40,
        40,
        40,
    ]


def test_key_includes_the_image_shape_and_duplicates_are_embedded_once():
    embed = CountingEmbed()
    cache_features("network", embed)(IMAGES[[0, 0, 0]])
    cache_features("network", embed)(IMAGES[:1].reshape(1, 4, 16, 3))
    assert embed.image_count == 2


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: content[: len(content) // 2], id="truncated"),
        pytest.param(lambda content: content[:-100], id="last_page_truncated"),
        pytest.param(lambda content: bytes(100) + content[100:], id="header"),
        pytest.param(lambda content: content.replace(b"checksum", b"checkxxx"), id="schema"),
        pytest.param(lambda content: content.replace(b"CREATE", b"\xff" * 6), id="schema_encoding"),
        pytest.param(lambda content: content[:4096] + bytes(len(content) - 4096), id="pages"),
        pytest.param(
            lambda content: content.replace(FEATURES[3, :8].tobytes(), bytes(32)), id="value"
        ),
    ],
)
def test_damaged_file_is_repaired(cache_directory, damage):
    count_embedded_images()
    (path,) = cache_directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert count_embedded_images() > 0
    count_embedded_images()  # Deleting the file also drops the batches before the damage.
    assert count_embedded_images() == 0


def test_unwritable_cache_is_reported(cache_directory):
    cache_directory.touch()
    with pytest.raises(WriteError, match="TFSGEN_CACHE_DIR"):
        count_embedded_images()


def test_entries_of_release_0_5_0_are_ignored(cache_directory):
    """They may hold TF32 features."""
    cache_directory.mkdir()
    path = cache_directory / f"{compute_short_hash('network')}.sqlite"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("create table features (key primary key, value)")
        row = sha256(IMAGES[0].tobytes()).digest(), (FEATURES[0] + 1).tobytes()
        database.execute("insert into features values (?, ?)", row)
    assert count_embedded_images() == len(IMAGES)


@pytest.mark.parametrize(
    ("compute_capability", "is_tf32_enabled", "is_stored"),
    [((8, 0), True, False), ((9, 0), False, True), ((7, 5), True, True)],
)
def test_tf32_features_are_not_stored(monkeypatch, compute_capability, is_tf32_enabled, is_stored):
    details, experimental = {"compute_capability": compute_capability}, tf.config.experimental
    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "get_visible_devices", lambda _: ["gpu"])
        patch.setattr(experimental, "get_device_details", lambda _: details)
        patch.setattr(experimental, "tensor_float_32_execution_enabled", lambda: is_tf32_enabled)
        count_embedded_images()
    assert count_embedded_images() == (0 if is_stored else len(IMAGES))


def test_reduced_precision_features_are_not_stored(monkeypatch):
    assert cache_features("network", CountingEmbed(np.float16))(IMAGES).dtype == np.float16
    with monkeypatch.context() as patch:
        patch.setenv("TF_SET_ONEDNN_FPMATH_MODE", "BF16")
        count_embedded_images()
    with monkeypatch.context() as patch:
        options = {"auto_mixed_precision": True}
        patch.setattr(tf.config.optimizer, "get_experimental_options", lambda: options)
        count_embedded_images()
    assert count_embedded_images() == len(IMAGES)


def test_split_features_are_indexed_in_any_shape_and_computed_once():
    embed = CountingEmbed()
    features = SplitFeatures(make_split([IMAGES[:20], IMAGES[20:]]), None, embed)
    for indices in ([[30, 2], [2, 7]], [7, 39, 0], [2]):
        assert_array_equal(features(np.array(indices)), FEATURES[indices])
    assert embed.image_count == 5
