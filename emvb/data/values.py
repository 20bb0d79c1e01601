"""Columns from NumPy, pandas, Polars or plain Python as the cells of a `Column`."""

import math
import numbers
import sys
from collections.abc import Iterable
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.data.cells import LARGEST_EXACT_INTEGER
from emvb.data.columns import Column, Table, automatic_name
from emvb.errors import InputError

#: What pandas and Polars call their types of labels.
_CATEGORICAL = ("CategoricalDtype", "Categorical", "Enum")


def to_cells(values: Any, name: str, keep_padding: bool = False) -> Array:
    """One column from any library, in a form that `Column.cells` allows."""
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "iuf":
        return values
    if is_instance(values, "pandas", "Series"):
        if values.dtype.type is str or values.dtype.name == "category":
            codes, distinct = values.array.factorize()
            return _from_objects([*distinct.tolist(), None], name, keep_padding)[codes]
        values = _from_pandas(values)
    elif is_instance(values, "polars", "Series"):
        rounds = values.dtype.is_integer() and values.has_nulls()
        values = values.to_list() if rounds or values.dtype.is_nested() else values.to_numpy()
    if isinstance(values, list | tuple):
        values = np.fromiter(values, dtype=object, count=len(values))
    cells = np.asanyarray(values)
    if cells.ndim != 1:
        raise InputError(f"{name!r} must hold one value for each row, but has shape {cells.shape}")
    if np.ma.is_masked(cells):
        # Only floats have a missing value of their own, and long integers do not fit in one.
        blank: Any = np.nan if cells.dtype.kind == "f" else None
        cells = np.where(np.ma.getmaskarray(cells), blank, cells)
    cells = np.asarray(cells)
    if cells.dtype.kind == "c":
        raise _complex_error(name)
    if cells.dtype.kind == "b":
        return cells.view(np.uint8)
    return (
        cells if cells.dtype.kind in "iufMm" else _from_objects(cells.tolist(), name, keep_padding)
    )


def is_instance(source: Any, module: str, kind: str) -> bool:
    """`isinstance` that imports nothing: a library that is not loaded has made no objects."""
    return isinstance(source, getattr(sys.modules.get(module), kind, ()))


def _complex_error(name: str) -> InputError:
    return InputError(
        f"Complex data not supported: split {name!r} into its real and imaginary parts"
    )


def _from_pandas(series: Any) -> Array:
    if isinstance(series.dtype, np.dtype):
        return series.to_numpy()
    if series.dtype.kind == "M":
        return series.to_numpy(dtype="datetime64[us]")
    if series.dtype.kind in "bf":
        return series.to_numpy(dtype=np.float64, na_value=np.nan)
    if series.dtype.kind in "iu" and not series.hasnans:
        return series.to_numpy()
    return series.astype(object).to_numpy(na_value=None)


def _from_objects(cells: list, name: str, keep_padding: bool) -> Array:
    """Python objects as numbers if all of them are, otherwise as text."""
    kinds = set(map(type, cells))
    if any(issubclass(kind, complex | np.complexfloating) for kind in kinds):
        raise _complex_error(name)
    absent = {kind for kind in kinds if kind.__name__ in ("NoneType", "NAType", "NaTType")}
    if all(issubclass(kind, numbers.Real | Decimal | np.bool_) for kind in kinds - absent):
        values = np.array([math.nan if type(c) in absent else c for c in cells], dtype=np.float64)
        whole = all(issubclass(kind, numbers.Integral) for kind in kinds - absent)
        # Rounding would merge long identifiers. As text they still convert if they are observed.
        if not (whole and (np.abs(values) >= LARGEST_EXACT_INTEGER).any()):
            return values

    def spell(cell: Any) -> str | None:
        return None if type(cell) in absent else _to_text(cell, keep_padding)

    # Labels repeat. Other objects may not hash, or may be equal yet spelled apart, as 1 and True.
    spelling = cache(spell) if kinds - absent <= {str, float} else spell
    return np.fromiter(map(spelling, cells), object, len(cells))


def _to_text(cell: Any, keep_padding: bool) -> str | None:
    if isinstance(cell, float | np.floating) and math.isnan(cell):
        return None
    text = cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    return (text if keep_padding else text.strip()) or None


def from_columns(items: Iterable[tuple[Any, Any]], matrix: Array | None = None) -> Table:
    """A table of (name, values) pairs, in which a name may be None or empty. See `Table.matrix`."""
    columns, categorical = [], []
    for position, (key, values) in enumerate(items):
        unnamed = key is None or key == ""
        name = automatic_name(position) if unnamed else str(key)
        columns.append(Column(name, to_cells(values, name), unnamed))
        if type(getattr(values, "dtype", None)).__name__ in _CATEGORICAL:
            categorical.append(name)
    return Table(tuple(columns), matrix=matrix, categorical=tuple(categorical))
