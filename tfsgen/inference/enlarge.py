"""Writes generated images to disk, one directory a class."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from tfsgen.data.reader import ClassFiles, read_dataset
from tfsgen.data.reader.records import group_by_label
from tfsgen.data.reader.selection import partition_records, select_labelled
from tfsgen.inference.generator import Generator
from tfsgen.preprocessing.grids import encode_png
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import compute_short_hash, create_temporary_directory
from tfsgen.utils.messages import log
from tfsgen.utils.paths import make_label_paths

_DIGEST_LENGTH = 10
_MIN_INDEX_DIGITS = 4


def read_generator_inputs(paths: Sequence[Path]) -> ClassFiles:
    """Reads the images from which to generate.

    Args:
        paths: Datasets, or one class's images as files or in one directory.

    Returns:
        The inputs for each output subdirectory. One class without a label has the key "". Of a
        dataset with splits only the train split is read, so that no test image leaks into training.
    """
    listings = {path: read_dataset(path) for path in paths}
    unlabelled = {
        path: listing.records
        for path, listing in listings.items()
        if all(record.label is None for record in listing.records)
    }
    if not unlabelled:
        parts = (partition_records(select_labelled(x))[0] for x in listings.values())
        classes = group_by_label(chain.from_iterable(parts))
        return dict(zip(make_label_paths(classes, nested=False), classes.values(), strict=True))
    directory_names = {path.resolve().name for path in unlabelled if path.is_dir()}
    if len(unlabelled) < len(listings) or len(directory_names) > 1:
        raise InputError(
            f"It is unclear whether {', '.join(map(str, paths))} show one class or several. Pass "
            "one class's images as files or in one directory, or only directories of classes."
        )
    for cause in filter(None, (listing.no_label_cause for listing in listings.values())):
        log(f"Taking the images for one class. {cause}")
    records = [record._replace(label="") for x in unlabelled.values() for record in x]
    return group_by_label(partition_records(records)[0])


def write_samples(
    generator: Generator,
    inputs: np.ndarray,
    directory: Path,
    count: int,
    seed: int,
    include_inputs: bool,
) -> list[Path]:
    """Writes one class's samples as generated_*.png.

    A file's name holds a digest of its pixels, so no file is replaced by a different one.

    Args:
        generator: The model.
        inputs: uint8 [image, size, size, channels], preprocessed.
        directory: It is created.
        count: The number of samples.
        seed: Determines them.
        include_inputs: Also write the inputs, as real_*.png.

    Returns:
        The samples' files.
    """
    batches = generator.generate_batches_from_pixels(inputs, count, seed)
    first_batch = next(batches)  # Bad arguments are refused here, before anything is created.
    index_digits = max(_MIN_INDEX_DIGITS, len(str(count)))

    def write_image(prefix: str, index: int, pixels: np.ndarray) -> Path:
        digest = compute_short_hash(pixels.tobytes())[:_DIGEST_LENGTH]
        name = f"{prefix}_{index:0{index_digits}d}_{digest}.png"
        (temporary / "new").write_bytes(encode_png(pixels))
        return (temporary / "new").replace(directory / name)

    with create_temporary_directory(directory) as temporary:
        for index, pixels in enumerate(inputs if include_inputs else ()):
            write_image("real", index, pixels)
        samples = chain(first_batch, chain.from_iterable(batches))
        return [write_image("generated", index, pixels) for index, pixels in enumerate(samples)]
