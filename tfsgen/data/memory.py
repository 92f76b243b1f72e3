"""Writes a dataset from memory to the cache directory, so that a run can name and reopen it."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tfsgen.data.inputs import list_labelled_examples
from tfsgen.data.sources import SIZE_PROBE_COUNT, SourceImages, choose_image_size
from tfsgen.preprocessing.bit_depth import to_channels_last
from tfsgen.preprocessing.decoding import ImageLike, is_path
from tfsgen.preprocessing.loading import load_image, read_raw_values
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import create_temporary_directory, get_cache_directory

# A sequence of .npy records: a label, then its image.
MEMORY_SUFFIX = ".npys"
_DIGEST_LENGTH = 12
_INFINITE = -1  # tf.data.INFINITE_CARDINALITY
_MIN_DECODED_SIZE = 512  # The largest image size of any model.


def save_memory_dataset(dataset: Any) -> Path:
    """Writes `(images, labels)` or a `tf.data.Dataset` of such pairs. Returns the file."""
    pairs = _iter_tf_pairs(dataset) if hasattr(dataset, "element_spec") else _iter_pairs(dataset)
    directory = get_cache_directory() / "arrays"
    with create_temporary_directory(directory) as temporary:
        if not _write_pairs(pairs, temporary / "images"):
            raise InputError("dataset has no images.")
        with (temporary / "images").open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()[:_DIGEST_LENGTH]
        path = directory / f"arrays-{digest}{MEMORY_SUFFIX}"
        if not path.exists():  # A new modification time would invalidate the decoded copy.
            (temporary / "images").replace(path)
    return path


def open_memory_dataset(path: Path) -> SourceImages:
    """Opens what `save_memory_dataset` wrote."""

    def iter_items() -> Iterator[tuple[str, ImageLike]]:
        with path.open("rb") as stream:
            while stream.peek(1):
                yield np.load(stream).item(), np.load(stream)

    size = choose_image_size(image for _, image in islice(iter_items(), SIZE_PROBE_COUNT))
    return SourceImages(iter_items, size, None)


def _write_pairs(pairs: Iterable[tuple[Any, Any]], path: Path) -> int:
    count = 0
    with path.open("wb") as stream:
        for image, label in pairs:
            np.save(stream, np.array(label.decode() if isinstance(label, bytes) else str(label)))
            np.save(stream, np.ascontiguousarray(to_channels_last(np.asarray(image))))
            count += 1
    return count


def _iter_pairs(dataset: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(dataset, tuple | list) or len(dataset) != 2:
        raise InputError(
            "dataset must be a name, a path, (images, labels) or a tf.data.Dataset of such pairs, "
            f"got {type(dataset).__name__}."
        )
    images, labels = list_labelled_examples(dataset[0], map(_decode_label, dataset[1]), channels=1)
    for image, label in zip(images, labels, strict=True):
        is_array = not is_path(image) and not isinstance(image, Image.Image)
        yield (image if is_array else _decode_image(image)), label


def _iter_tf_pairs(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """It may be batched, as from `keras.utils.image_dataset_from_directory`."""
    spec, class_names = dataset.element_spec, getattr(dataset, "class_names", None)
    if isinstance(spec, dict) and {"image", "label"} <= spec.keys():
        spec, dataset = (spec["image"], spec["label"]), dataset.map(itemgetter("image", "label"))
    if not isinstance(spec, tuple) or len(spec) != 2 or dataset.cardinality() == _INFINITE:
        raise InputError(f"dataset must be a finite dataset of (image, label) pairs, got {spec}.")
    image_rank, label_rank = (x.shape.rank for x in spec)
    has_no_channels = image_rank == 3 and spec[0].shape[-1] not in (1, 2, 3, 4, None)
    is_batched = image_rank == 4 or (has_no_channels and label_rank > 0)
    for image, label in (dataset.unbatch() if is_batched else dataset).as_numpy_iterator():
        label = _decode_label(label)
        yield image, class_names[label] if class_names else label


def _decode_label(label: Any) -> Any:
    """Returns a Python value for a scalar, and the index for a one-hot vector."""
    array = np.asarray(label)
    value = array.item() if array.size == 1 else int(array.argmax())
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _decode_image(source: ImageLike) -> np.ndarray:
    def to_array(image: Image.Image) -> np.ndarray:
        return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))

    if (values := read_raw_values(source)) is not None:
        return values
    return load_image(source, ImageSpec(0, 0), _MIN_DECODED_SIZE, to_array)
