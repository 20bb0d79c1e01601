"""What emvb raises and warns."""

import math
from numbers import Integral
from typing import Any


class InputError(ValueError):
    """The data, spec or options cannot be used. The message names the cause and the remedy."""


class EmvbWarning(UserWarning):
    """Something about a result that its reader should know."""


def describe(error: Exception) -> str:
    """An error as a message for a result. One that is not about the input names its type."""
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def require_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """`value` as a whole number in a range."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        limit = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {limit}, not {value!r}")
    return int(value)
