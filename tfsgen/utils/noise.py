"""Normal noise from a seed, in 32-bit integer steps that any language can repeat exactly.

Value j of image i is sqrt(-2 ln u(2j + 1)) * cos(2 pi u(2j + 2)), where
u(n) = (mix(mix(mix(seed) + i) + n * GOLDEN) + 0.5) / 2**32 and `mix` is MurmurHash3's finaliser.
An image's noise does not depend on how many others are drawn.
"""

import numpy as np

from tfsgen.utils.errors import InputError

ALGORITHM = "fmix32-box-muller-1"
GOLDEN = np.uint32(0x9E3779B9)
MULTIPLIERS = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 16)) * MULTIPLIERS[0]
    x = (x ^ (x >> 13)) * MULTIPLIERS[1]
    return np.asarray(x ^ (x >> 16))


def sample_normal(seed: int, count: int, size: int, start: int = 0) -> np.ndarray:
    """Draws standard normal noise.

    Args:
        seed: From 0 to 2**32 - 1.
        count: The number of images.
        size: The number of values for each.
        start: The index of the first image.

    Returns:
        float32 [count, size].
    """
    if not 0 <= seed < 2**32:
        raise InputError(f"seed must be from 0 to {2**32 - 1}, got {seed}.")
    images = np.arange(start, start + count, dtype=np.uint32)
    keys = _mix(_mix(np.array([seed], np.uint32)) + images)
    bits = _mix(keys[:, None] + np.arange(1, 2 * size + 1, dtype=np.uint32) * GOLDEN)
    uniform = (bits + 0.5) / 2**32
    radius, angle = np.sqrt(-2 * np.log(uniform[:, 0::2])), 2 * np.pi * uniform[:, 1::2]
    return np.asarray(radius * np.cos(angle), np.float32)
