"""Converts labels to names that are safe as paths on any system."""

import re
from collections.abc import Iterable

# What Windows forbids, and what would hide a name or lead out of its directory.
_UNSAFE_TEXT = re.compile(r'[<>:"\\|?*\x00-\x1f]|^[. ]|[. ]$|^$')
_WINDOWS_DEVICE = re.compile(r"^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", re.IGNORECASE)
_MAX_NAME_BYTES = 240  # File systems allow 255.


def make_label_paths(labels: Iterable[str], nested: bool) -> list[str]:
    """Gives each label a directory of its own.

    Args:
        labels: Any text.
        nested: Whether the label a/b gets the path a/b. Otherwise it gets a__b, since Keras and
            torchvision take only top-level directories for classes.

    Returns:
        A relative path for each label. None leads out of its parent directory, and no two are
        equal, even where case is ignored.
    """
    paths, used = [], set()
    for label in labels:
        parts = label.split("/") if nested else [label.replace("/", "__")]
        path = "/".join(map(_sanitize_name, parts))
        while path.casefold() in used:
            path += "_"
        used.add(path.casefold())
        paths.append(path)
    return paths


def _sanitize_name(name: str) -> str:
    while len(name.encode(errors="replace")) > _MAX_NAME_BYTES:
        name = name[: min(len(name) - 1, _MAX_NAME_BYTES)]
    return _WINDOWS_DEVICE.sub(r"\1_", _UNSAFE_TEXT.sub("_", name))
