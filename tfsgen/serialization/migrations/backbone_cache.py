"""Where release 0.5.0 cached a named backbone. The entry is valid in later releases."""

from tfsgen.backbones import HubCheckpoint
from tfsgen.utils.files import compute_short_hash


def compute_0_5_0_cache_key(cache_version: int, checkpoint: HubCheckpoint, image_size: int) -> str:
    """Computes the name of the entry's parent directory.

    Args:
        cache_version: The current version of the shipped metrics, so that no older one is found.
        checkpoint: The backbone's checkpoint.
        image_size: The height and width of its input.

    Returns:
        The key, which has neither the revision nor the run format.
    """
    source = checkpoint.repository, checkpoint.config_sha256, checkpoint.weights_sha256
    return compute_short_hash(cache_version, source, image_size)
