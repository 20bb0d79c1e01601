"""Nested settings as immutable values, and back to what JSON can hold."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


class FrozenMap(Mapping[str, Any]):
    """A hashable mapping. Arrays and lists become tuples; nested mappings become dotted keys."""

    def __init__(self, items: Mapping[str, Any] | None = None) -> None:
        self._items: dict[str, Any] = {}
        for key, value in (items or {}).items():
            if isinstance(value, Mapping):
                self._items |= {f"{key}.{inner}": v for inner, v in FrozenMap(value).items()}
            else:
                self._items[key] = freeze(value)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def freeze(value: Any) -> Any:
    """Arrays and lists, at any depth, as tuples."""
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    return tuple(map(freeze, value)) if isinstance(value, list | tuple) else value


def plain(value: Any) -> Any:
    """Dataclasses, mappings and arrays as strict JSON values, with None for what is not finite."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
