"""Decodes a source once into a flat uint8 file that later runs memory-map."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tfsgen.data.dataset import Split
from tfsgen.data.reader import walk_files
from tfsgen.data.sources import SourceImages
from tfsgen.preprocessing.bit_depth import merge_white_levels
from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.preprocessing.white_levels import fit_white_levels
from tfsgen.utils.files import (
    compute_short_hash,
    get_cache_directory,
    lock_file,
    read_json,
    write_directory_atomically,
    write_json,
)
from tfsgen.utils.parallel import iter_batches

_CACHE_VERSION = 5  # Increment it when the reader or preprocessing changes what is stored.
_BATCH_SIZE = 256
_DIGEST_LENGTH = 20
_INFERRED = "own"  # In an entry's name, for a size or a channel count taken from the images.
_PIXELS_PER_READ = 2**20


@dataclass(frozen=True)
class Source:
    """A dataset that has not been opened yet.

    Attributes:
        key: Changes whenever the content may have.
        open: Called only if the cache lacks the dataset.
    """

    key: str
    open: Callable[[], SourceImages]


@dataclass(frozen=True, eq=False)
class DecodedSource:
    """A cache entry.

    Attributes:
        classes: All classes, with memory-mapped images.
        image: How the images were preprocessed.
        digest: Of all pixels and labels.
        image_hashes: uint64 [image].
        class_splits: As in `SourceImages`.
    """

    classes: Split
    image: ImageSpec
    digest: str
    image_hashes: np.ndarray
    class_splits: Mapping[str, str]


def compute_fingerprint(paths: Iterable[Path]) -> str:
    """Hashes the names, sizes and modification times of files.

    Args:
        paths: Files, and directories that stand for all files below them.

    Returns:
        A hexadecimal digest.
    """
    digest = hashlib.sha256()
    for path in paths:
        for file in walk_files(path) if path.is_dir() else [path]:
            status = file.stat() if file.exists() else file.lstat()  # A link may be broken.
            digest.update(repr((str(file.absolute()), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def decode_source(
    source: Source, title: str, requested: ImageSpec, infer_white_levels: bool = True
) -> DecodedSource:
    """Returns the source's cache entry, which it writes first if there is none.

    Args:
        source: The dataset.
        title: Its name in messages.
        requested: A size or a channel count of 0 is taken from the images.
        infer_white_levels: Whether the whole source gets one scale.
    """
    key_spec = replace(requested, size=0, channels=0)
    key = compute_short_hash(_CACHE_VERSION, source.key, key_spec, infer_white_levels)
    parent = get_cache_directory() / "datasets" / key
    if not (entry := _find_entry(parent, requested)):
        with lock_file(parent / ".lock"):
            name = f"{requested.size or _INFERRED}-{requested.channels or _INFERRED}"
            entry = _find_entry(parent, requested) or parent / name
            if not entry.exists():
                with write_directory_atomically(entry) as directory:
                    _write_entry(directory, source.open(), requested, title, infer_white_levels)
    index = read_json(entry / "index.json")
    spec = replace(
        requested, **{name: index[name] for name in ("size", "channels", "white_levels")}
    )
    labels = np.fromfile(entry / "labels.i64", np.int64)
    images = np.memmap(entry / "images.u8", np.uint8, "r", shape=(len(labels), *spec.shape))
    members = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    classes = Split(title, images, tuple(index["names"]), tuple(members))
    image_hashes = np.fromfile(entry / "hashes.u64", np.uint64)
    return DecodedSource(classes, spec, index["digest"], image_hashes, index["class_splits"])


def compute_data_digest(pixel_chunks: Iterable[bytes], labels: list[str]) -> str:
    """Hashes a dataset.

    Args:
        pixel_chunks: The bytes of all images, in order.
        labels: Each image's label.

    Returns:
        The digest by which a run recognizes its data.
    """
    digest = hashlib.sha256()
    for chunk in pixel_chunks:
        digest.update(chunk)
    digest.update(ascii(labels).encode())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _find_entry(parent: Path, requested: ImageSpec) -> Path | None:
    """An entry that took a value from the images also serves a later request for that value."""
    for entry in sorted(parent.glob("[!.]*")):
        index = read_json(entry / "index.json")
        name_parts = dict(zip(("size", "channels"), entry.name.split("-"), strict=True))
        if all(
            index[field] == value if (value := getattr(requested, field)) else part == _INFERRED
            for field, part in name_parts.items()
        ):
            return entry
    return None


def _write_entry(
    directory: Path, source: SourceImages, requested: ImageSpec, title: str, infer_levels: bool
) -> None:
    spec = replace(
        requested,
        size=requested.size or source.natural_size,
        channels=requested.channels or 3,
        white_levels=merge_white_levels(requested.white_levels, source.white_levels),
    )
    if infer_levels and not source.white_levels:
        spec = fit_white_levels(spec, (image for _, image in source.iter_items()))
    images_file, labels, image_hashes = directory / "images.u8", list[str](), bytearray()
    is_grey = not requested.channels  # Judged by content: drawings are often saved as RGB.
    items = tqdm(source.iter_items(), f"Decoding {title}", source.count, leave=False, disable=None)
    with images_file.open("wb") as stream:
        for batch in iter_batches(items, _BATCH_SIZE):
            pixels = preprocess_images([image for _, image in batch], spec)
            is_grey = is_grey and bool((pixels == pixels[..., :1]).all())
            labels += [label for label, _ in batch]
            image_hashes += b"".join(map(_hash_image, pixels))
            stream.write(pixels.tobytes())
    if is_grey:
        rgb_file = images_file.rename(directory / "rgb.u8")
        with images_file.open("wb") as stream:
            stream.writelines(chunk[::3] for chunk in _iter_chunks(rgb_file))
        rgb_file.unlink()
    names, label_indices = np.unique(labels, return_inverse=True)
    (directory / "labels.i64").write_bytes(label_indices.astype(np.int64))
    (directory / "hashes.u64").write_bytes(image_hashes)
    index = {
        "size": spec.size,
        "channels": 1 if is_grey else spec.channels,
        "white_levels": spec.white_levels,
        "names": names.tolist(),
        "class_splits": source.class_splits,
        "digest": compute_data_digest(_iter_chunks(images_file), labels),
    }
    write_json(directory / "index.json", index)


def _hash_image(image: np.ndarray) -> bytes:
    """A grey image has the same hash whether it was decoded to one channel or to three."""
    grey = image[..., :1]
    return hashlib.sha256((grey if (image == grey).all() else image).tobytes()).digest()[:8]


def _iter_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while chunk := stream.read(3 * _PIXELS_PER_READ):
            yield chunk
