"""The exceptions that a command reports as a message, with no traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""


class WriteError(InputError, OSError):
    """A directory that is full or read-only."""


class ParityError(RuntimeError):
    """An export does not compute what its model does."""


def make_unknown_name_error(what: str, value: object, known: Iterable[object]) -> InputError:
    """Builds the error for an invalid choice, with the closest valid one.

    Args:
        what: The argument or the kind of name, such as "preset".
        value: The value received.
        known: The valid values.

    Returns:
        The error to raise.
    """
    names = [str(name) for name in known]
    close = difflib.get_close_matches(str(value), names, n=1)
    guess = f" Did you mean {close[0]}?" if close else ""
    return InputError(f"Unknown {what} {value!r}.{guess} Choose from: {', '.join(names)}.")


def require_at_least(name: str, value: int, minimum: int) -> None:
    """Raises an `InputError` if an argument is too small.

    Args:
        name: The argument's name.
        value: The value received.
        minimum: The smallest valid value.
    """
    if value < minimum:
        raise InputError(f"{name} must be at least {minimum}, got {value}.")
