"""Downloads with retries, and Hugging Face files pinned by revision and hash."""

import errno
import hashlib
import socket
import time
from collections.abc import Callable
from pathlib import Path

from tfsgen.utils.errors import InputError
from tfsgen.utils.messages import log

_RETRY_DELAYS = (1, 3)  # In seconds.
_MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000  # epoll takes a 32-bit number of milliseconds.
_UNREACHABLE_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)


class NetworkError(InputError):
    """A download failed because the server is unreachable, or because offline mode is on."""


def call_with_retries[Result](download: Callable[[], Result], description: str) -> Result:
    """Calls `download`, and retries after any exception.

    Each library has its own exception types for a lost connection.

    Args:
        download: The function to call.
        description: What it downloads, for the log.

    Returns:
        The result of the first call that succeeds. The last call's exception propagates.
    """
    for delay in _RETRY_DELAYS:
        try:
            return download()
        except Exception as error:
            log(f"Could not fetch {description} ({type(error).__name__}). Trying again.")
            time.sleep(delay)
    return download()


def download_hub_file(
    repository: str, revision: str, filename: str, sha256: str, advice: str
) -> Path:
    """Returns a file from Hugging Face's cache, and downloads it if it is missing or damaged.

    Args:
        repository: The repository's ID.
        revision: The commit to download.
        filename: The file's path in the repository.
        sha256: The hash of its content.
        advice: What a user can do instead, for the error messages.

    Returns:
        The path of a file with that hash.

    Raises:
        NetworkError: If the file is not cached, and Hugging Face is unreachable.
        InputError: If the download fails for any other reason, or has another hash.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # A download of "main" may have cached the same content under another commit.
    cached_paths = [
        try_to_load_from_cache(repository, filename, revision=x) for x in (revision, "main")
    ]
    for cached_path in cached_paths:
        if isinstance(cached_path, str) and has_hash(Path(cached_path), sha256):
            return Path(cached_path)
    _limit_hub_timeouts()
    description = f"{filename} of {repository}"
    try:  # The client retries by itself. It would reuse a damaged blob unless forced.
        is_damaged = any(isinstance(cached_path, str) for cached_path in cached_paths)
        path = Path(
            hf_hub_download(repository, filename, revision=revision, force_download=is_damaged)
        )
    except Exception as error:
        if cause := _find_connection_error(error):
            raise NetworkError(
                f"Could not fetch {description}: Hugging Face is unreachable ({cause}). {advice}"
            ) from error
        reason = error.__cause__ or error  # The client reports any HTTP error as a cache miss.
        raise InputError(
            f"Could not fetch {description} from Hugging Face ({type(reason).__name__}: {reason}). "
            f"{advice}"
        ) from error
    if not has_hash(path, sha256):
        raise InputError(f"{description} does not have the expected SHA-256 {sha256}. {advice}")
    return path


def has_hash(path: Path, sha256: str) -> bool:
    """Checks a file's content.

    Args:
        path: An existing file.
        sha256: The expected hash, in hexadecimal.

    Returns:
        Whether the file has that hash.
    """
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == sha256


def _limit_hub_timeouts() -> None:
    """Caps HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT at about 25 days.

    With a larger value, which users set to mean no timeout, opening a connection raises
    `OverflowError`. A process's first download escapes that by reusing the connection of a request
    with a fixed timeout, so only a later one fails.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


def _find_connection_error(error: BaseException | None) -> OSError | None:
    """Searches an exception's chain of causes for a failure to reach a server."""
    while error is not None:
        if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
            return error
        if isinstance(error, OSError) and error.errno in _UNREACHABLE_ERRNOS:
            return error
        error = error.__cause__ or error.__context__
    return None
