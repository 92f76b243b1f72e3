"""Progress messages. They go to standard error, beside the progress bars."""

import sys

from tqdm import tqdm


def log(message: str) -> None:
    """Prints to standard error without breaking a progress bar.

    Args:
        message: One or more lines.
    """
    tqdm.write(message, file=sys.stderr)
