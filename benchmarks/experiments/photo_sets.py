"""The three sets of photos that stand for a user's own classes, and the protocol on them."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks import common
from tfsgen.data.catalog import resolve_data_dir
from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.serialization.feature_cache import cache_features

NAMES, SHOTS, DRAW_COUNT = ("flowers", "grocery", "signs"), (1, 5), 3
POOL_SIZE = max(SHOTS) * DRAW_COUNT
_POOL_QUERY_OFFSET, _POOL_QUERY_COUNT = 7, 5  # They do not overlap the draw's support.
_FIRST_FLOWER_QUERY = 30  # Flowers has numbered files in place of a test split.


class PhotoSetFeatures(NamedTuple):
    pool: np.ndarray  # [class, POOL_SIZE, feature]
    queries: np.ndarray  # [class, query, feature]

    def iter_tasks(self, shots: int, is_final: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Support and queries by class. Unless `is_final`, the queries come from the pool."""
        for draw in range(DRAW_COUNT):
            start, query_start = draw * shots, (draw * shots + _POOL_QUERY_OFFSET) % POOL_SIZE
            pool_queries = self.pool[:, (query_start + np.arange(_POOL_QUERY_COUNT)) % POOL_SIZE]
            yield self.pool[:, start : start + shots], self.queries if is_final else pool_queries


def embed_photo_set(model: Any, name: str) -> PhotoSetFeatures:
    data_dir = resolve_data_dir(common.DATA_DIR.value) or Path()
    embed, files_by_class = (
        cache_features(model.config.spec.feature_cache_key, model.embed_pixels),
        {},
    )
    with zipfile.ZipFile(data_dir / "photos" / f"{name}.zip") as archive:
        for file in sorted(Path(x) for x in archive.namelist() if x.endswith(".jpg")):
            is_query = (
                int(file.stem) >= _FIRST_FLOWER_QUERY if name == "flowers" else "test" in file.parts
            )
            files_by_class.setdefault(file.parent.name, ([], []))[is_query].append(file.as_posix())

        def embed_files(files: list[str]) -> np.ndarray:
            images = [Image.open(io.BytesIO(archive.read(file))) for file in files]
            return embed(preprocess_images(images, model.config.image))

        parts = [
            (embed_files(pool[:POOL_SIZE]), embed_files(queries))
            for pool, queries in files_by_class.values()
        ]
    return PhotoSetFeatures(*map(np.stack, zip(*parts, strict=True)))
