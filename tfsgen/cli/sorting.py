"""Copies each image into its class's directory. Nothing is moved or overwritten."""

import hashlib
import shutil
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import count
from pathlib import Path

from tfsgen.cli.predictions import Prediction
from tfsgen.data.reader import ImageFile, walk_files
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import (
    create_temporary_directory,
    lock_file,
    make_write_error,
    remove_abandoned_directories,
)
from tfsgen.utils.messages import log
from tfsgen.utils.paths import make_label_paths

_NO_CLASS_DIRECTORY = "none_of_these"
_LOCK_NAME = ".tfsgen-sort.lock"
_MAX_NAMED_CONFLICTS = 5


class SortedDirectory:
    """The output directory of `--sort_into`, for one task's classes."""

    def __init__(self, path: Path, classes: Sequence[object]) -> None:
        labels = [*map(str, classes)]
        names = make_label_paths([*labels, _NO_CLASS_DIRECTORY], nested=True)
        self._path = path
        self._directories = {
            label: path / name for label, name in zip([*labels, None], names, strict=True)
        }

    def exclude_copies(self, query: Path, files: list[ImageFile]) -> list[ImageFile]:
        """Returns the `files` of one `--query`, without the copies of an earlier run."""
        root = self._path.resolve()
        if not root.is_relative_to(query.resolve()):
            return files
        class_directories = {directory.resolve() for directory in self._directories.values()}
        parents = {file: Path(file).parent.resolve() for file in files}
        originals = _ContentIndex(x for x in files if not parents[x].is_relative_to(root))
        copies = {
            file
            for file, parent in parents.items()
            if parent in class_directories
            or (parent.is_relative_to(root) and originals.find_equal(file))
        }
        if copies:
            log(f"Skipped {len(copies)} images that are already sorted in {self._path}.")
        return [file for file in files if file not in copies]

    def copy_images(self, predictions: Sequence[Prediction]) -> int:
        """Copies the images that are not sorted yet, and returns their number."""
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            # Under the lock, a name that is free stays free until the copy is renamed to it.
            with lock_file(self._path / _LOCK_NAME), create_temporary_directory(self._path) as tmp:
                copy_count = self._copy_new_images(predictions, tmp / "copy")
        except OSError as error:
            raise make_write_error(self._path, error) from error
        remove_abandoned_directories(self._path)
        return copy_count

    def _copy_new_images(self, predictions: Sequence[Prediction], temporary: Path) -> int:
        queries = {Path(prediction.file).resolve() for prediction in predictions}
        class_directories = set(self._directories.values())
        sorted_files = _ContentIndex(
            file
            for file in walk_files(self._path)
            if file.parent in class_directories
            or (file.parent != self._path and file.resolve() not in queries)
        )
        copy_count, conflicts, used = 0, [], set[Path]()
        for file, label, _ in predictions:
            directory, existing = self._directories[label], sorted_files.find_equal(file)
            # Equal queries each have a copy of their own.
            if unused := [x for x in existing if x.parent == directory and x not in used]:
                used.add(unused[0])
            elif existing and all(x.parent != directory for x in existing):
                conflicts.append(f"  {existing[0]} is now predicted as {label or 'no class'}")
            else:
                _copy_file(Path(file), directory, temporary)
                copy_count += 1
        if conflicts:
            # The user may have moved them there, which a second copy or a move would undo.
            log(
                f"{len(conflicts)} images are already sorted into another class directory, and "
                "were not copied again. Delete those copies, or choose a new --sort_into:\n"
                + "\n".join(conflicts[:_MAX_NAMED_CONFLICTS])
            )
        return copy_count


def check_sort_directory(directory: Path, support: Sequence[Path]) -> None:
    """Refuses a `--sort_into` that is a file, or that is inside the `support` paths."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"--sort_into={directory} is a file. Expected a directory.")
    if any(directory.resolve().is_relative_to(path.resolve()) for path in support):
        raise InputError(
            f"--sort_into={directory} is inside --support, where predictions would become "
            "examples. Choose a directory outside it."
        )


class _ContentIndex:
    """Finds files by content. It reads only those whose size matches a lookup, and each once."""

    def __init__(self, files: Iterable[ImageFile]) -> None:
        self._by_size: dict[int, list[Path]] = {}
        for path in filter(Path.is_file, map(Path, files)):
            self._by_size.setdefault(path.stat().st_size, []).append(path)
        self._group_by_hash = cache(self._hash_files)

    def find_equal(self, file: ImageFile) -> list[Path]:
        if not Path(file).is_file() or (size := Path(file).stat().st_size) not in self._by_size:
            return []
        return self._group_by_hash(size).get(_hash_file(Path(file)), [])

    def _hash_files(self, size: int) -> dict[bytes, list[Path]]:
        groups: dict[bytes, list[Path]] = {}
        for path in self._by_size[size]:
            groups.setdefault(_hash_file(path), []).append(path)
        return groups


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _copy_file(source: Path, directory: Path, temporary: Path) -> None:
    """The copy appears complete or not at all. It takes a free name, or an empty file's."""

    def is_free(path: Path) -> bool:
        return not path.exists(follow_symlinks=False) or (
            path.is_file() and not path.lstat().st_size
        )

    directory.mkdir(parents=True, exist_ok=True)
    names = (source.name if n == 1 else f"{source.stem} ({n}){source.suffix}" for n in count(1))
    shutil.copy2(source, temporary)
    temporary.replace(next(filter(is_free, (directory / name for name in names))))
