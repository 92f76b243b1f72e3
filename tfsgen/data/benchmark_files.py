"""Opens the benchmarks' published files."""

import gzip
import os
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from tfsgen.data.reader import ClassFiles, ImageFile, list_image_files
from tfsgen.data.reader.archives import ExtractedArchive
from tfsgen.data.sources import SourceImages, open_class_files
from tfsgen.preprocessing.decoding import ImageLike
from tfsgen.utils.errors import InputError

EMNIST_IMAGES = "emnist-balanced-*images-idx3-ubyte*"
_EMNIST_SIZE = 28
_IDX_LABELS_HEADER_BYTES, _IDX_IMAGES_HEADER_BYTES = 8, 16
_CIFAR_SIZE = 32
_CIFAR_RECORD_BYTES = 2 + 3 * _CIFAR_SIZE**2
_CIFAR_FLOWERS = {"orchid", "poppy", "rose", "sunflower", "tulip"}
_CIFAR_IMAGES_BESIDE_GROCERY = 30  # Of each class.
_GROCERY_SIZE = 128
_FLOWER_FILE = re.compile(r"image_(\d{5})\.jpg")
_WORDNET_ID = re.compile(r"n\d{8}")


def read_class_list(name: str) -> list[str]:
    """Returns the class names in data/class_lists/NAME.txt."""
    return (resources.files("tfsgen.data") / "class_lists" / f"{name}.txt").read_text().split()


def open_cifar100(paths: Sequence[Path]) -> SourceImages:
    """A record is a coarse label, a fine label and planar RGB. Train and test are pooled."""
    extracted = None if paths[0].is_dir() else ExtractedArchive(paths[0])
    files = sorted((extracted.directory if extracted else paths[0]).rglob("*.bin"))
    contents = [np.fromfile(file, np.uint8) for file in files]
    if not contents or any(len(content) % _CIFAR_RECORD_BYTES for content in contents):
        raise InputError(f"{paths[0]} is not CIFAR-100's binary version. Download it again.")
    records = np.concatenate(contents).reshape(-1, _CIFAR_RECORD_BYTES)
    names = read_class_list("cifar100_fine_labels")
    labels = [names[index] for index in records[:, 1]]
    images = records[:, 2:].reshape(-1, 3, _CIFAR_SIZE, _CIFAR_SIZE).transpose(0, 2, 3, 1)
    return SourceImages(lambda: zip(labels, images, strict=True), _CIFAR_SIZE, len(images))


def open_cifar_grocery(paths: Sequence[Path]) -> SourceImages:
    """The grocery photos, and a few images of each class that both splits of CIFAR train on."""
    if len(paths) != 2:
        raise InputError(
            "cifar_grocery needs cifar100/cifar-100-binary.tar.gz and photos/grocery.zip."
        )
    cifar_path, grocery_path = sorted(paths, key=lambda path: path.name)
    base_classes = {*read_class_list("fc100_train")} & {*read_class_list("cifar_fs_train")}
    photos = open_class_directories([grocery_path]).iter_items()
    items = [(f"grocery/{label}", file) for label, file in photos]
    counts: Counter[str] = Counter()
    for label, image in open_cifar100([cifar_path]).iter_items():
        counts[label] += 1
        is_base_class = label in base_classes and label not in _CIFAR_FLOWERS
        if is_base_class and counts[label] <= _CIFAR_IMAGES_BESIDE_GROCERY:
            items.append((label, image))
    return SourceImages(lambda: items, _GROCERY_SIZE, len(items))


def open_omniglot(paths: Sequence[Path]) -> SourceImages:
    """Classes are named background/Alphabet/character01, which sorts in the papers' order."""
    classes: ClassFiles = {}
    for path in paths:
        part = path.stem.removeprefix("images_")
        for file in list_image_files(path):
            classes.setdefault("/".join([part, *Path(file).parts[-3:-1]]), []).append(file)
    return open_class_files(classes)


def open_emnist(paths: Sequence[Path]) -> SourceImages:
    """IDX files, in which each image is stored transposed, or the zip of all of EMNIST's."""
    files: dict[str, Any] = {}
    for path in paths:
        is_zip = zipfile.is_zipfile(path)
        members = zipfile.Path(path).glob(f"*/{EMNIST_IMAGES}") if is_zip else [path]
        files |= {file.name.split(".")[0]: file for file in members}
    if not files:
        raise InputError(f"{paths[0]} holds none of the emnist-balanced files. Download it again.")
    items: list[tuple[str, ImageLike]] = []
    for _, path in sorted(files.items()):
        labels_path = path.parent / path.name.replace("images-idx3", "labels-idx1")
        labels = _read_idx(labels_path, _IDX_LABELS_HEADER_BYTES)
        pixels = _read_idx(path, _IDX_IMAGES_HEADER_BYTES)
        if len(pixels) != len(labels) * _EMNIST_SIZE**2:
            raise InputError(f"{path} does not match its labels file. Download both again.")
        images = pixels.reshape(-1, _EMNIST_SIZE, _EMNIST_SIZE, 1).transpose(0, 2, 1, 3)
        items += [(f"{label:02d}", image) for label, image in zip(labels, images, strict=True)]
    return SourceImages(lambda: items, _EMNIST_SIZE, len(items))


def _read_idx(path: Any, header_bytes: int) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return np.frombuffer(content, np.uint8, offset=header_bytes)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} ({error}). Download it again.") from error


def open_class_directories(paths: Sequence[Path]) -> SourceImages:
    """One directory a class, inside any outer directories."""
    return open_class_files(_group_by_parent(_list_images(paths)))


def _list_images(paths: Sequence[Path]) -> list[ImageFile]:
    return [file for path in paths for file in list_image_files(path)]


def _group_by_parent(files: Sequence[ImageFile]) -> ClassFiles:
    classes: ClassFiles = {}
    for file in files:
        classes.setdefault(Path(file).parent.name, []).append(file)
    return classes


def open_flowers(paths: Sequence[Path]) -> SourceImages:
    """The official photos with their labels file, or directories named by class number."""
    files = _list_images(paths)
    numbered = {
        int(match[1]): file
        for file in files
        if Path(file).parent.name == "jpg" and (match := _FLOWER_FILE.fullmatch(Path(file).name))
    }
    classes = {} if numbered else _group_by_parent(files)
    if numbered:
        labels_file = (paths[0] if paths[0].is_dir() else paths[0].parent) / "imagelabels.mat"
        labels = _read_flower_labels(labels_file, max(numbered))
        for number, file in numbered.items():
            classes.setdefault(str(labels[number - 1]), []).append(file)
    return open_class_files({label.zfill(3): members for label, members in classes.items()})


def _read_flower_labels(path: Path, count: int) -> list[int]:
    from scipy.io import loadmat, matlab

    try:
        return [int(x) for x in loadmat(os.fspath(path))["labels"].ravel()[np.arange(count)]]
    except (OSError, ValueError, LookupError, matlab.MatReadError) as error:
        raise InputError(
            f"The photos of Flowers-102 need their labels. Put the official {path.name} in "
            f"{path.parent}/."
        ) from error


def open_imagenet(paths: Sequence[Path]) -> SourceImages:
    """The WordNet ID names the directory, or starts the file's name: n0153282900000005.jpg."""
    classes: ClassFiles = {}
    for file in _list_images(paths):
        match = _WORDNET_ID.match(Path(file).parent.name) or _WORDNET_ID.match(Path(file).name)
        if not match:
            raise InputError(
                f"Cannot tell the class of {file}. Put it in a directory named by its WordNet ID."
            )
        classes.setdefault(match[0], []).append(file)
    return open_class_files(classes)
