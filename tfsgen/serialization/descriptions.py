"""Reads the JSON file that describes a stored model, and stores its record of training classes."""

from pathlib import Path
from typing import Any

from tfsgen.data.seen import KnownClasses, TrainingClassRecord
from tfsgen.utils.arrays import load_arrays, save_arrays
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import read_json

SEEN_FILE = "seen.npz"


def read_description(path: Path, max_version: int, required_keys: frozenset[str]) -> dict[str, Any]:
    """Reads a run.json or a manifest.json.

    Args:
        path: The file.
        max_version: The highest `format_version` that this release reads.
        required_keys: The keys that every format version has.

    Returns:
        The JSON object, in the format in which it was written.

    Raises:
        InputError: If another tool or a later release wrote the file.
    """
    description = read_json(path)
    version = description.get("format_version") if isinstance(description, dict) else None
    if isinstance(version, int) and version > max_version:
        raise InputError(
            f"{path} has format version {version}; this release reads up to {max_version}. "
            "Upgrade tfsgen."
        )
    if not isinstance(version, int) or not required_keys <= description.keys():
        raise InputError(f"{path} was not written by tfsgen, or has been altered.")
    return dict(description)


def write_seen(directory: Path, seen: TrainingClassRecord) -> dict[str, list[str]]:
    """Writes the perceptual hashes of a model's training and validation images.

    Args:
        directory: The model's directory.
        seen: The classes that the model trained and validated on.

    Returns:
        The class IDs, as the `seen` and `validated` entries of the model's JSON file.
    """
    hashes = {
        "trained": seen.trained.perceptual_hashes,
        "validated": seen.validated.perceptual_hashes,
    }
    if any(map(len, hashes.values())):
        save_arrays(directory / SEEN_FILE, hashes)
    return {"seen": sorted(seen.trained.ids), "validated": sorted(seen.validated.ids)}


def read_seen(directory: Path, description: dict[str, Any]) -> TrainingClassRecord:
    """Reads what `write_seen` stored.

    Args:
        directory: The model's directory.
        description: The model's JSON file, in the current format.

    Returns:
        The classes that the model trained and validated on.
    """
    hashes = load_arrays(directory / SEEN_FILE) if (directory / SEEN_FILE).exists() else {}
    no_hashes = KnownClasses().perceptual_hashes
    return TrainingClassRecord(
        KnownClasses(frozenset(description["seen"]), hashes.get("trained", no_hashes)),
        KnownClasses(frozenset(description["validated"]), hashes.get("validated", no_hashes)),
    )
