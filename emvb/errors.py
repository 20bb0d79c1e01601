"""What emvb raises and warns."""

import math
import os
from collections.abc import Collection, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """The data, spec or options cannot be used. The message names the cause and the remedy."""


class EmvbWarning(UserWarning):
    """Something about a result that its reader should know."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a fit. Its best state so far is `fit`, from which `init=` continues."""

    def __init__(self, fit: Any) -> None:
        super().__init__("interrupted; the best state so far is this exception's `fit`")
        self.fit = fit


def describe(error: BaseException) -> str:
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


def require_seed(seed: Any) -> int | None:
    """A seed for NumPy, where None asks for a fresh one."""
    return None if seed is None else require_count("seed", seed, least=0)


def require_named(name: str, value: Any) -> Mapping[str, Any]:
    """`value` as a mapping whose keys are names."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InputError(f"{name} must map names to values, not be {value!r:.60}")
    return value


def require_keywords(given: Collection[str], known: Collection[str]) -> None:
    """Refuse keyword arguments that a function gathered but has no use for."""
    for name in given:
        if name not in known:
            raise InputError(f"there is no option {name!r}; the options are {', '.join(known)}")


def require_path(path: Any) -> Path:
    """`path` as a `Path`, with any ~ expanded."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a file's path is needed, not {path!r:.60}")
    return Path(path).expanduser()
