"""The log of native libraries, such as TensorFlow's C++ runtime, kept out of the terminal."""

import os
import re
import tempfile
from typing import IO

_STDERR_DESCRIPTOR = 2
# Abseil's prefix: severity and date, time, thread ID, source file and line.
_LOG_RECORD = re.compile(r"^[IWEF]\d{4} \S+ +\d+ \S+:\d+\] (?P<message>.*)$", re.MULTILINE)
_GPU_TERM = re.compile(r"cuda|cudnn|cublas|cuinit|nvidia|gpu|dynamic library", re.IGNORECASE)
_SEARCH_PATH_SUFFIX = re.compile(r"; LD_LIBRARY_PATH: .*")

_log_file: IO[bytes] | None = None


def capture_native_log() -> None:
    """Redirects file descriptor 2 to a temporary file, for the rest of the process.

    Native code writes to that descriptor whatever Python's log level is. Call this before
    TensorFlow is imported, and give `sys.stderr` a duplicate of the descriptor first.
    """
    global _log_file
    # TensorFlow names a library that it cannot load only at this verbosity.
    os.environ.setdefault("TF_CPP_VMODULE", "dso_loader=1")
    _log_file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
    os.dup2(_log_file.fileno(), _STDERR_DESCRIPTOR)


def read_native_log() -> str:
    """Reads what native code has logged since `capture_native_log`.

    Returns:
        The log's text, which is empty if the log is not being captured.
    """
    if _log_file is None:
        return ""
    _log_file.seek(0)  # The file is in append mode, so this does not affect its writers.
    return _log_file.read().decode(errors="replace")


def read_gpu_errors() -> list[str]:
    """Reads TensorFlow's reasons for not using a GPU, such as a missing CUDA library.

    TensorFlow logs them when it first lists its devices, so call this afterwards.

    Returns:
        The distinct messages, in the order in which they were logged. The list is empty if the
        log is not being captured, in which case the messages are already on standard error.
    """
    messages = (record["message"] for record in _LOG_RECORD.finditer(read_native_log()))
    messages = (_SEARCH_PATH_SUFFIX.sub("", message) for message in messages)
    errors = (
        message
        for message in messages
        if _GPU_TERM.search(message) and not message.startswith("Successfully")
    )
    return list(dict.fromkeys(errors))
