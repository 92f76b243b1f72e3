"""Defers Ctrl-C until the training loop has saved a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tfsgen.utils.messages import log


@contextmanager
def defer_interrupt(is_enabled: bool) -> Iterator[threading.Event]:
    """Raises the first Ctrl-C when the block ends, and a second one immediately.

    Args:
        is_enabled: If False, outside the main thread, or if the caller handles SIGINT, Ctrl-C
            is not deferred.

    Yields:
        An event that the first Ctrl-C sets.
    """
    interrupted = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not (is_enabled and is_main_thread and has_default_handler):
        yield interrupted
        return

    def handle_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupted.set()
        log("Saving a checkpoint. Press Ctrl-C again to stop without it.")

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
