"""Converts images with an ICC profile to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_PROBE_SIZE = 32
_MAX_NEGLIGIBLE_CHANGE = 2  # Of 255 levels.


@lru_cache(16)
def build_srgb_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform from `mode` under `profile`. None if it has no use or effect."""
    if not profile:
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        flags = ImageCms.Flags.NOCACHE  # Threads share the transform.
        target = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, target, mode, "RGB", flags=flags)
    except OSError, ImageCms.PyCMSError:
        return None
    colors = np.random.default_rng(0).bytes(_PROBE_SIZE**2 * len(mode))
    probe = Image.frombytes(mode, (_PROBE_SIZE, _PROBE_SIZE), colors)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _MAX_NEGLIGIBLE_CHANGE else None
