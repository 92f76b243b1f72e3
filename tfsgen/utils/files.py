"""Atomic writes, file locks, and the user's cache directory."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import platformdirs
from filelock import FileLock

from tfsgen.utils.errors import InputError, WriteError

type PathLike = str | os.PathLike[str]

_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def get_cache_directory() -> Path:
    """Returns TFSGEN_CACHE_DIR, or else tfsgen's directory in the user's cache."""
    return Path(os.environ.get("TFSGEN_CACHE_DIR") or platformdirs.user_cache_dir("tfsgen"))


def compute_short_hash(*parts: object) -> str:
    """Names a cache entry.

    Args:
        *parts: Each is bytes, or has a stable `repr`.

    Returns:
        20 hexadecimal digits.
    """
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else ascii(part).encode())
    return digest.hexdigest()[:20]


def make_write_error(directory: Path, cause: object) -> WriteError:
    """Builds the error for a failed write.

    Args:
        directory: Where the write failed.
        cause: The operating system's message.

    Returns:
        The error to raise.
    """
    cached = directory.is_relative_to(get_cache_directory())
    advice = "set TFSGEN_CACHE_DIR to another directory" if cached else "choose another directory"
    return WriteError(f"Cannot write in {directory}: {cause}. Fix that, or {advice}.")


@contextmanager
def lock_file(file: Path, timeout: float = -1) -> Iterator[None]:
    """Holds a lock between processes. It ends with the process, so a crash leaves none behind.

    Args:
        file: The lock file. Its directory is created.
        timeout: Seconds to wait before raising `TimeoutError`. By default there is no limit.
    """
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(file).acquire(timeout)
    except TimeoutError:
        raise
    except OSError as error:
        raise make_write_error(file.parent, error.strerror) from error
    with lock:
        yield


def remove_abandoned_directories(parent: Path) -> None:
    """Removes the temporary directories that killed processes left.

    Args:
        parent: The directory that holds them.
    """
    for abandoned in parent.glob(".tfsgen-*.lock"):
        with suppress(OSError), lock_file(abandoned, timeout=0):
            _remove_temporary_directory(abandoned)


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Creates a hidden directory, and removes it when the block ends.

    Args:
        parent: Where to create it. It is created too.

    Returns:
        A context manager that yields the directory's path.
    """
    remove_abandoned_directories(parent)
    lock = parent / f".tfsgen-{uuid.uuid4().hex}.lock"
    with lock_file(lock):
        try:
            lock.with_suffix(".partial").mkdir()
            yield lock.with_suffix(".partial")
        except OSError as error:
            if error.errno not in _STORAGE_ERRORS:
                raise
            raise make_write_error(parent, error.strerror) from error
        finally:
            _remove_temporary_directory(lock)


def _remove_temporary_directory(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(".partial"), ignore_errors=True)
    with suppress(OSError):
        lock.unlink()


@contextmanager
def write_file_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Replaces a file only if the block ends normally.

    Args:
        path: The file. Its directory is created.

    Returns:
        A context manager that yields a binary stream for the new content.
    """
    with create_temporary_directory(path.parent) as directory:
        with (directory / "new").open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        (directory / "new").replace(path)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Replaces a directory only if the block ends normally.

    Args:
        path: The directory. Its parent is created.

    Returns:
        A context manager that yields an empty directory for the new content.
    """
    with create_temporary_directory(path.parent) as directory:
        (directory / "new").mkdir()
        yield directory / "new"
        if path.exists():
            shutil.move(path, directory / "old")
        (directory / "new").rename(path)


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file atomically.

    Args:
        path: The file. Its directory is created.
        content: Its new content.
    """
    with write_file_atomically(path) as stream:
        stream.write(content)


def write_json(path: Path, value: object) -> None:
    """Writes a JSON file atomically.

    Args:
        path: The file. Its directory is created.
        value: Anything that `json.dumps` takes.
    """
    write_bytes(path, json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> Any:
    """Reads a JSON file. A damaged one raises an `InputError`.

    Args:
        path: The file.

    Returns:
        Its value.
    """
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore the file.") from error
