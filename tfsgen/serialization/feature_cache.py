"""The cache of frozen networks' features, which all runs and datasets share.

Each network has one SQLite file. A row holds the float32 features of one image, under the hash of
the image's shape and pixels.
"""

import hashlib
import os
import sqlite3
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tfsgen.data.dataset import Split
from tfsgen.utils.files import compute_short_hash, get_cache_directory, make_write_error
from tfsgen.utils.messages import log
from tfsgen.utils.parallel import iter_batches

type Embed = Callable[[np.ndarray], np.ndarray]

# Part of each file's name. Files of another version are never read.
_CACHE_VERSION = 2
_CREATE_TABLE = "create table if not exists features (key primary key, value, checksum)"
_IMAGES_PER_COMMIT = 32
_LOCK_TIMEOUT_SECONDS = 60
_DAMAGE_ERROR_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_MIN_TF32_COMPUTE_CAPABILITY = (8, 0)
# These let oneDNN compute float32 ops in bfloat16, float16 or TF32.
_ONEDNN_MATH_MODE_VARIABLES = (
    "TF_SET_ONEDNN_FPMATH_MODE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_DEFAULT_FPMATH_MODE",
)


def cache_features(key: str | None, embed: Embed) -> Embed:
    """Wraps an embedding function, so that each image's features are computed once.

    A damaged file or row is recomputed. While TensorFlow computes float32 ops at a lower precision,
    as with TF32 on a GPU, the cache is neither read nor written.

    Args:
        key: Identifies the function: its weights, architecture and preprocessing. None disables
            the cache.
        embed: From uint8 [image, height, width, channels] to float32 [image, feature].

    Returns:
        A function with the same arguments and results as `embed`.
    """
    if key is None:
        return embed
    path = get_cache_directory() / "features" / f"{compute_short_hash(_CACHE_VERSION, key)}.sqlite"

    def embed_with_cache(images: np.ndarray) -> np.ndarray:
        if _is_float32_approximated():
            return embed(images)
        batches = list(iter_batches(images, _IMAGES_PER_COMMIT))
        progress = tqdm(batches, "Features", leave=False, disable=None, delay=2)
        return np.concatenate([_embed_batch(path, batch, embed) for batch in progress])

    return embed_with_cache


class SplitFeatures:
    """The features of a split's images by index. It keeps in memory those that it has returned.

    Args:
        split: The images.
        key: As for `cache_features`.
        embed: As for `cache_features`.
    """

    def __init__(self, split: Split, key: str | None, embed: Embed) -> None:
        self._split, self._embed = split, cache_features(key, embed)
        self._table = np.empty((0, 0), np.float32)
        self._table_rows = np.full(len(split.images), -1)  # For each image, or -1 if it has none.

    def __call__(self, image_indices: np.ndarray) -> np.ndarray:
        """Maps integer indices of any shape to float32 [*shape, feature]."""
        missing = np.unique(image_indices[self._table_rows[image_indices] < 0])
        if len(missing):
            known = [self._table] if len(self._table) else []
            table = np.concatenate([*known, *map(self._embed, self._split.read(missing))])
            self._table_rows[missing] = np.arange(len(self._table), len(table))
            self._table = table
        return np.asarray(self._table[self._table_rows[image_indices]])


def _embed_batch(path: Path, images: np.ndarray, embed: Embed) -> np.ndarray:
    keys = [hashlib.sha256(repr(x.shape).encode() + x.tobytes()).digest() for x in images]
    features = _read_features(path, keys)
    missing = {key: index for index, key in enumerate(keys) if key not in features}
    if missing:
        computed = dict(zip(missing, embed(images[list(missing.values())]), strict=True))
        _write_features(path, {key: x for key, x in computed.items() if x.dtype == np.float32})
        features |= computed
    return np.stack([features[key] for key in keys])


def _read_features(path: Path, keys: list[bytes]) -> dict[bytes, np.ndarray]:
    """Returns the rows of `keys` that exist and have a correct checksum."""
    placeholders = ",".join("?" * len(keys))
    query = (
        "select cast(key as blob), cast(value as blob), cast(checksum as integer) "
        f"from features where key in ({placeholders})"
    )
    rows = []
    with _connect(path) as database:
        database.execute(_CREATE_TABLE)
        rows = database.execute(query, keys).fetchall()
    return {
        key: np.frombuffer(value, np.float32)
        for key, value, checksum in rows
        if key and value and zlib.crc32(key + value) == checksum
    }


def _write_features(path: Path, features: Mapping[bytes, np.ndarray]) -> None:
    values = {key: row.tobytes() for key, row in features.items()}
    rows = [(key, value, zlib.crc32(key + value)) for key, value in values.items()]
    with _connect(path) as database, database:
        database.execute(_CREATE_TABLE)
        database.executemany("insert or replace into features values (?, ?, ?)", rows)


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens the database. If the block finds it damaged, the block ends and the file is deleted."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as database:
                yield database
        except sqlite3.DatabaseError as error:
            # The low byte of an extended error code is the primary one.
            if error.sqlite_errorcode & 0xFF not in _DAMAGE_ERROR_CODES:
                raise
            log(f"Rebuilding the damaged feature cache {path} ({error}).")
            path.unlink(missing_ok=True)
    except (sqlite3.Error, OSError) as error:
        raise make_write_error(path.parent, error) from error


def _is_float32_approximated() -> bool:
    """Checks whether TensorFlow, if this process uses it, may round float32 ops' inputs."""
    tf = sys.modules.get("tensorflow")
    if tf is None:
        return False
    math_modes = {os.environ.get(name, "").lower() for name in _ONEDNN_MATH_MODE_VARIABLES}
    if math_modes - {"", "strict"}:
        return True
    rewrites = tf.config.optimizer.get_experimental_options()
    if any(is_on for name, is_on in rewrites.items() if name.startswith("auto_mixed_precision")):
        return True
    gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return bool(tf.config.experimental.tensor_float_32_execution_enabled()) and any(
        gpu.get("compute_capability", (0, 0)) >= _MIN_TF32_COMPUTE_CAPABILITY for gpu in gpus
    )
