"""Named arrays in .npz files: written atomically, and never unpickled."""

import hashlib
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tfsgen.utils.errors import InputError
from tfsgen.utils.files import compute_short_hash, write_file_atomically

type Arrays = dict[str, np.ndarray]


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an .npz file atomically.

    Args:
        path: The file. Its directory is created.
        arrays: Numeric or string arrays, by name.
    """
    with write_file_atomically(path) as stream:
        np.savez(stream, allow_pickle=False, **arrays)


def load_arrays(path: Path, only: Sequence[str] | None = None) -> Arrays:
    """Reads an .npz file.

    Args:
        path: The file.
        only: The names to read. By default all.

    Returns:
        The arrays, by name.

    Raises:
        InputError: The file is damaged, or lacks one of `only`.
    """
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            return {name: archive[name] for name in (archive.files if only is None else only)}
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError) as error:
        raise InputError(f"{path} is damaged, or not from tfsgen ({error}).") from error


def compute_weights_id(weights: Mapping[str, np.ndarray]) -> str:
    """Hashes a model's weights.

    Args:
        weights: Arrays by name.

    Returns:
        An ID that depends on their values alone, and not on their names, order or float type.
    """
    values = (np.ascontiguousarray(array, np.float32) for array in weights.values())
    return compute_short_hash(sorted(hashlib.sha256(array.data).hexdigest() for array in values))
