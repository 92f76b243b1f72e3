"""Parses and checks a config field according to its type annotation."""

import math
import typing
from typing import Annotated, Any, Literal

from tfsgen.utils.errors import InputError, make_unknown_name_error


def parse_field(name: str, value: Any, annotation: Any) -> Any:
    """Converts a value to a field's type, and checks its range.

    Args:
        name: The field's name, for the error message.
        value: A value of that type, or its text from a command line.
        annotation: `bool`, `str`, a `Literal`, `Annotated[int or float, minimum, maximum]`, or a
            variable-length tuple of one of these.

    Returns:
        The converted value.
    """
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else str(value).strip("()[] ").split(",")
        return tuple(parse_field(name, item, arguments[0]) for item in items if item != "")
    if origin is Literal or annotation is bool:
        choices = {str(choice).lower(): choice for choice in arguments or (True, False)}
        text = str(value).strip().lower()
        if text not in choices:
            raise make_unknown_name_error(name, value, choices)
        return choices[text]
    if origin is Annotated:
        return _parse_number(name, value, *arguments)
    if annotation in (int, float):
        return _parse_number(name, value, annotation, -math.inf, math.inf)
    return str(value)


def _parse_number(name: str, value: Any, number_type: type, minimum: float, maximum: float) -> Any:
    try:
        number = number_type(str(value))
    except ValueError:
        number = math.nan
    if minimum <= number <= maximum and math.isfinite(number):
        return number
    expected = "an integer" if number_type is int else "a number"
    if maximum < math.inf:
        expected += f" from {minimum} to {maximum}"
    elif minimum > -math.inf:
        expected += f" of at least {minimum}"
    raise InputError(f"{name} must be {expected}, got {value!r}.")
