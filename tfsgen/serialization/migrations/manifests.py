"""Upgrades the manifest of an export from an earlier release."""

from typing import Any

# Versions 1 and 2 declare no batch inputs. These are all of their signatures that have one.
_BATCH_INPUTS = {
    "classifier": "images",
    "classify": "query",
    "classify_features": "features",
    "decode": "noise",
    "embed": "images",
    "encode": "images",
    "generate": "noise",
    "predict": "query",
}


def upgrade_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Adds the entries that earlier versions lack and `read_manifest` needs.

    Args:
        stored: The content of manifest.json, of any supported version.

    Returns:
        The same content with the entries of the current version.
    """
    if stored["format_version"] < 2:
        stored = stored | {"validated": [], "weights_id": None}
    if stored["format_version"] < 3:
        signatures = {
            name: description | {"batch_input": _BATCH_INPUTS.get(name)}
            for name, description in stored["signatures"].items()
        }
        stored = stored | {"signatures": signatures}
    return stored
