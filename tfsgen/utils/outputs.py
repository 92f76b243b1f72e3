"""tfsgen replaces only what it wrote for the same purpose, and says when it does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tfsgen.utils.errors import InputError
from tfsgen.utils.files import read_json, write_bytes, write_directory_atomically
from tfsgen.utils.messages import log

_IGNORED_FILENAMES = (".DS_Store", "Thumbs.db")


@dataclass(frozen=True)
class OutputFile:
    """A kind of output file.

    Attributes:
        purpose: Its name in messages, such as "a saved task".
        is_own_file: Returns whether tfsgen wrote an existing file for this purpose. It may raise.
    """

    purpose: str
    is_own_file: Callable[[Path], bool]

    def check(self, path: Path) -> None:
        """Raises an `InputError` if writing to `path` would destroy another kind of file."""
        if not path.exists() or (path.is_file() and path.stat().st_size == 0):
            return
        with suppress(ValueError, OSError, LookupError, TypeError):
            if self.is_own_file(path):
                return
        raise InputError(
            f"{path} exists, and is not {self.purpose} from tfsgen. It would be overwritten: "
            "move it, or choose another name."
        )

    def write(self, path: Path, content: bytes) -> None:
        """Checks `path`, and replaces it with `content` atomically."""
        self.check(path)
        existed = path.exists()
        write_bytes(path, content)
        if existed:
            log(f"Replaced {path}.")


@dataclass(frozen=True)
class OutputDirectory:
    """A kind of output directory.

    Attributes:
        purpose: Its name in messages, such as "an export".
        index: The name of its JSON file, whose entry `files` lists all its other files.
        keys: The keys by which that file is recognized.
    """

    purpose: str
    index: str
    keys: frozenset[str]

    def check(self, directory: Path) -> None:
        """Raises an `InputError` if replacing `directory` would delete a file not in its index."""
        own_files = set()
        with suppress(ValueError, OSError, TypeError):
            if self.keys <= set(listed := read_json(directory / self.index)):
                own_files = {self.index, *listed["files"]}
        present = [directory.name] if directory.is_file() else list_file_names(directory)
        if foreign := [name for name in present if name not in own_files]:
            raise InputError(
                f"Writing to {directory} would delete {foreign[0]}, which is not part of "
                f"{self.purpose} from tfsgen. Move it, or choose another --out."
            )

    @contextmanager
    def write(self, directory: Path) -> Iterator[Path]:
        """Yields an empty directory that replaces `directory` if the block ends normally."""
        existed = (directory / self.index).exists()
        with write_directory_atomically(directory) as new_directory:
            yield new_directory
            self.check(directory)
        if existed:
            log(f"Replaced {directory}.")


def list_file_names(directory: Path) -> list[str]:
    """Lists the files below a directory, except for system files.

    Args:
        directory: It may be missing.

    Returns:
        Sorted POSIX paths, relative to `directory`.
    """
    files = (path for path in sorted(directory.rglob("*")) if not path.is_dir())
    return [
        file.relative_to(directory).as_posix()
        for file in files
        if file.name not in _IGNORED_FILENAMES
    ]
