"""Opens a user's training data: whatever the reader takes, and .npy arrays."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tfsgen.data.memory import MEMORY_SUFFIX, open_memory_dataset
from tfsgen.data.reader import parse_split, read_dataset
from tfsgen.data.reader.archives import ExtractedArchive
from tfsgen.data.reader.dataset import is_archive, read_extracted
from tfsgen.data.reader.files import scan_directory
from tfsgen.data.reader.records import Listing, group_by_label
from tfsgen.data.reader.selection import is_split_by_class, select_labelled
from tfsgen.data.sources import SIZE_PROBE_COUNT, SourceImages, choose_image_size, open_class_files
from tfsgen.preprocessing.bit_depth import has_channels_first
from tfsgen.preprocessing.decoding import ImageLike
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.preprocessing.white_levels import fit_white_levels
from tfsgen.utils.errors import InputError

_ARRAY_LAYOUT = "Expected one numeric array of [class, sample, height, width, channel]."


def open_user_dataset(path: Path) -> SourceImages:
    """Opens a directory, an archive, a table or a .npy file."""
    if path.is_file() and path.suffix.lower() == ".npy":
        return _open_arrays([path])
    if path.suffix == MEMORY_SUFFIX:
        return open_memory_dataset(path)
    extracted = ExtractedArchive(path) if is_archive(path) else None
    if extracted or path.is_dir():
        tree = scan_directory(extracted.directory if extracted else path)
        arrays = [file for file in tree.list_files() if file.suffix.lower() == ".npy"]
        if arrays and not tree.has_images:
            return _open_arrays(arrays, extracted)
    return _open_listing(read_extracted(extracted) if extracted else read_dataset(path, True))


def _open_listing(listing: Listing) -> SourceImages:
    """Few-shot splits are by class. Splits that have classes in common are pooled."""
    records = select_labelled(listing)
    class_splits = {str(label): split for _, label, split in records if split}
    classes = group_by_label(records)
    return open_class_files(classes, class_splits if is_split_by_class(records) else {})


def _open_arrays(paths: Sequence[Path], owner: ExtractedArchive | None = None) -> SourceImages:
    """`owner` has the files, if they are an archive's."""
    arrays = [_map_array(path) for path in paths]
    classes: dict[str, np.ndarray] = {}
    class_splits: dict[str, str] = {}
    for path, array in zip(paths, arrays, strict=True):
        split, prefix = None, ""
        if len(paths) > 1:  # A file is a split, or else a group of classes.
            split = parse_split(path.stem)
            prefix = f"{path.stem}-" if split else f"{path.stem}/{path.stem}-"
        labelled = {f"{prefix}{index:05d}": samples for index, samples in enumerate(array)}
        classes |= labelled
        class_splits |= dict.fromkeys(labelled, split) if split else {}

    def iter_items(_owner: object = owner) -> Iterator[tuple[str, ImageLike]]:
        return ((label, image) for label, samples in classes.items() for image in samples)

    count = sum(map(len, classes.values()))
    levels = fit_white_levels(ImageSpec(0, 0), (image for _, image in iter_items())).white_levels
    return SourceImages(
        iter_items, choose_image_size(arrays[0][0, :1]), count, class_splits, levels
    )


def _map_array(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path} ({error}). {_ARRAY_LAYOUT}") from error
    is_numeric = array.dtype.kind in "biuf" and array.size > 0
    if not is_numeric or array.ndim not in (4, 5) or array.shape[3] <= 4:
        raise InputError(f"{path} has shape {array.shape}. {_ARRAY_LAYOUT}")
    could_be_images = array.ndim == 4 and array.shape[1] == 3
    if could_be_images and all(map(has_channels_first, array[:SIZE_PROBE_COUNT])):
        raise InputError(
            f"{path}, of shape {array.shape}, seems to have channels first. {_ARRAY_LAYOUT}"
        )
    return array
