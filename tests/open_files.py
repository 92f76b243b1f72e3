"""Finds the files that this process holds, which on Windows would block a rename."""

import gc
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock


def list_held_files(directory):
    """Returns the files under `directory` that are open or memory-mapped."""
    paths = [
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    ]
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # The descriptor of this listing is closed by now.
            paths.append(descriptor.readlink())
    return sorted({str(path) for path in paths if Path(path).is_relative_to(directory.resolve())})


@contextmanager
def assert_renames_are_possible_on_windows():
    """Fails unless the block renames a directory, and holds no file of it at that moment."""
    rename, held_files = os.rename, {}

    def record_and_rename(source, target):
        if Path(source).is_dir():
            held_files[source] = list_held_files(Path(source))
        rename(source, target)

    gc.disable()  # A session in a reference cycle must not be freed by chance.
    try:
        with mock.patch.object(os, "rename", record_and_rename):
            yield
    finally:
        gc.enable()
    assert held_files
    assert not any(held_files.values()), held_files
