"""Walks a directory tree, and tells the images in it from other files."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tfsgen.preprocessing.decoding import RAW_SUFFIXES, read_image_file
from tfsgen.utils.errors import InputError

READABLE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".mpo"}
    | {".heic", ".heif", ".avif", ".pbm", ".pgm", ".ppm", ".jp2", ".j2k"}
)
IMAGE_SUFFIXES = (
    READABLE_SUFFIXES
    | RAW_SUFFIXES
    | {".jxl", ".psd", ".xcf", ".svg", ".eps", ".tga", ".pcx", ".qoi"}
    | {".dcm", ".exr", ".hdr", ".dds", ".fits", ".jxr"}
)
_IGNORED_NAMES = frozenset(
    {"__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
)


@dataclass(frozen=True, eq=False)
class Directory:
    """A directory tree in a fixed order, without hidden and system files."""

    path: Path
    files: list[Path]
    subdirectories: list[Directory]

    @property
    def name(self) -> str:
        return normalize_name(self.path.name)

    @cached_property
    def images(self) -> list[Path]:
        """The images directly in it."""
        return select_images(self.files)

    @cached_property
    def image_subdirectories(self) -> list[Directory]:
        """The subdirectories that have an image at any depth."""
        return [child for child in self.subdirectories if child.has_images]

    @property
    def has_images(self) -> bool:
        return bool(self.images or self.image_subdirectories)

    def walk(self) -> Iterator[Directory]:
        """Yields it and every directory below it, parents first."""
        yield self
        for child in self.subdirectories:
            yield from child.walk()

    def list_files(self) -> list[Path]:
        return [file for directory in self.walk() for file in directory.files]

    def list_images(self) -> list[Path]:
        return [file for directory in self.walk() for file in directory.images]


def scan_directory(path: Path, ancestors: frozenset[Path] = frozenset()) -> Directory:
    """Reads a tree's names. It follows symbolic links, except those to one of `ancestors`."""
    ancestors |= {path.resolve()}
    files, subdirectories = [], []
    for entry in sorted(
        os.scandir(path), key=lambda entry: (normalize_name(entry.name), entry.name)
    ):
        if entry.name.startswith(".") or entry.name in _IGNORED_NAMES:
            continue
        child = Path(entry)
        # `DirEntry.is_dir` raises on a link that loops; `Path.is_dir` returns False.
        if not (child.is_dir() if entry.is_symlink() else entry.is_dir()):
            files.append(child)
        elif child.resolve() not in ancestors:
            subdirectories.append(scan_directory(child, ancestors))
    return Directory(path, files, subdirectories)


def walk_files(directory: Path) -> list[Path]:
    """Lists the files below a directory.

    Args:
        directory: An existing directory.

    Returns:
        Its files at any depth in a fixed order, without hidden and system files.
    """
    return scan_directory(directory).list_files()


def select_images(files: Sequence[Path]) -> list[Path]:
    """Returns the images among the files of one directory.

    A file with an image's suffix counts even if it cannot be decoded, so that it is reported
    and not dropped. The exception is a RAW or an editor's file beside a readable copy.
    """
    readable_stems = {file.stem for file in files if file.suffix.lower() in READABLE_SUFFIXES}

    def is_image(file: Path) -> bool:
        suffix = file.suffix.lower()
        if suffix in IMAGE_SUFFIXES:
            return suffix in READABLE_SUFFIXES or file.stem not in readable_stems
        try:
            return file.is_file() and read_image_file(file, lambda _: True)
        except InputError:
            return False

    return list(filter(is_image, files))


def normalize_name(name: str) -> str:
    """Returns `name` in NFC. macOS stores an accented letter as two code points, others as one."""
    return unicodedata.normalize("NFC", name)
