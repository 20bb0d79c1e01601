"""Arrays, lists, dicts and data frames as a `Table`."""

import math
import numbers
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.data.columns import Column, Table, column_at, listing
from emvb.data.files import read_table
from emvb.data.table import Data
from emvb.errors import InputError

LARGEST_EXACT_INTEGER = 2**53


def to_table(source: Any, sequences: bool = False) -> Table:
    """Any accepted source as a table, without copying an array of real numbers."""
    if isinstance(source, Table):
        return source
    if isinstance(source, Data):
        return _from_data(source)
    if isinstance(source, str | os.PathLike):
        return read_table(source)
    if isinstance(source, Mapping):
        return _from_columns(source.items())
    if _is(source, "pandas", "DataFrame"):
        return _from_columns(source.items())
    if _is(source, "polars", "LazyFrame"):
        return to_table(source.collect())
    if _is(source, "polars", "DataFrame"):
        return _from_columns(source.to_dict().items())
    if _is(source, "pandas", "Series") or _is(source, "polars", "Series"):
        return _from_columns([(source.name, source)])
    if _is(source, "scipy.sparse", "sparray") or _is(source, "scipy.sparse", "spmatrix"):
        raise InputError("sparse matrices are not supported: pass matrix.toarray()")
    if isinstance(source, list | tuple | range):
        return _from_list(source, sequences)
    if hasattr(source, "__array__"):
        return _from_array(np.asanyarray(source), sequences)
    raise InputError(
        f"cannot read data of type {type(source).__name__}: "
        "pass an array, a list, a data frame, a dict of columns or a file's path"
    )


def to_cells(values: Any, name: str) -> Array:
    """One column from any library, in a form that `Column.cells` allows."""
    if _is(values, "pandas", "Series") and not isinstance(values.dtype, np.dtype):
        values = _from_pandas_extension(values)
    elif _is(values, "polars", "Series"):
        rounds = values.dtype.is_integer() and values.has_nulls()
        values = values.to_list() if rounds or values.dtype.is_nested() else values.to_numpy()
    if isinstance(values, list | tuple):
        values = np.fromiter(values, dtype=object, count=len(values))
    cells = np.asanyarray(values)
    if cells.ndim != 1:
        raise InputError(f"{name!r} must hold one value for each row, but has shape {cells.shape}")
    if np.ma.is_masked(cells):
        cells = np.where(np.ma.getmaskarray(cells), None, cells.astype(object))
    cells = np.asarray(cells)
    if cells.dtype.kind == "c":
        raise _complex_error(name)
    if cells.dtype.kind == "b":
        return cells.view(np.uint8)
    return cells if cells.dtype.kind in "iufMm" else _from_objects(cells.tolist(), name)


def _is(source: Any, module: str, kind: str) -> bool:
    """`isinstance` that imports nothing: a library that is not loaded has made no objects."""
    return isinstance(source, getattr(sys.modules.get(module), kind, ()))


def _complex_error(name: str) -> InputError:
    return InputError(
        f"Complex data not supported: split {name!r} into its real and imaginary parts"
    )


def _from_pandas_extension(series: Any) -> Array:
    if series.dtype.kind == "M":
        return series.to_numpy(dtype="datetime64[us]")
    if series.dtype.kind in "bf":
        return series.to_numpy(dtype=np.float64, na_value=np.nan)
    if series.dtype.kind in "iu" and not series.hasnans:
        return series.to_numpy()
    return series.astype(object).to_numpy(na_value=None)


def _from_objects(cells: list, name: str) -> Array:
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
    text = [None if type(cell) in absent else _to_text(cell) for cell in cells]
    return np.array(text, dtype=object)


def _to_text(cell: Any) -> str | None:
    if isinstance(cell, float | np.floating) and math.isnan(cell):
        return None
    return str(cell.decode(errors="replace") if isinstance(cell, bytes) else cell).strip() or None


def _from_columns(items: Iterable[tuple[Any, Any]]) -> Table:
    columns = []
    for position, (key, values) in enumerate(items):
        column = column_at(position, "" if key is None else str(key), np.empty(0))
        columns.append(replace(column, cells=to_cells(values, column.name)))
    return Table(tuple(columns))


def _from_data(data: Data) -> Table:
    columns = []
    for position, (name, cells) in enumerate(zip(data.columns, data.values.T, strict=True)):
        if name in data.levels:
            labels = np.array([*data.levels[name], None], dtype=object)
            cells = labels[np.nan_to_num(cells, nan=-1).astype(np.int64)]
        column = column_at(position, "", cells)
        columns.append(column if column.name == name else Column(name, cells))
    return Table(tuple(columns), data.notes, matrix=data.values, lengths=data.lengths)


def _from_array(array: Array, sequences: bool) -> Table:
    if array.dtype.names:
        return _from_columns((name, array[name]) for name in array.dtype.names)
    if array.ndim == 3 and sequences:
        count, length, width = array.shape
        table = _from_array(array.reshape(count * length, width), sequences=False)
        return replace(table, lengths=np.full(count, length))
    if array.ndim not in (1, 2):
        hint = "; only a time-series model takes (sequences, rows, columns)" * (array.ndim == 3)
        raise InputError(f"the data have shape {array.shape}, but must be (rows, columns){hint}")
    if array.ndim == 1:
        if array.dtype == object and len(array) and _is_nested(array[0]):
            return _from_list(list(array), sequences)
        array = array[:, None]
    if array.dtype.kind not in "biuf":
        return _from_columns((None, cells) for cells in array.T)
    if np.ma.is_masked(array):
        array = np.where(np.ma.getmaskarray(array), np.nan, array)
    matrix = np.asarray(array).view(np.uint8) if array.dtype == bool else np.asarray(array)
    return Table(tuple(column_at(j, "", cells) for j, cells in enumerate(matrix.T)), matrix=matrix)


def _is_nested(item: Any) -> bool:
    return isinstance(item, list | tuple | range | Mapping) or bool(getattr(item, "shape", ()))


def _from_list(items: Sequence, sequences: bool) -> Table:
    nested = [_is_nested(item) for item in items]
    if not any(nested):
        return _from_columns([(None, items)])
    if not all(nested):
        raise InputError(f"row {nested.index(False) + 1} is one value, but others are lists")
    if isinstance(items[0], Mapping) and not any(map(_is_nested, items[0].values())):
        names = dict.fromkeys(name for record in items for name in record)
        return _from_columns((name, [record.get(name) for record in items]) for name in names)
    if sequences and not _is_plain_grid(items):
        return _join([_sequence(number, item) for number, item in enumerate(items, 1)])
    if isinstance(items[0], Mapping) or np.ndim(items[0][:1]) > 1:
        raise InputError("the data are a list of tables, which only a time-series model takes")
    for number, row in enumerate(items, 1):
        if len(row) != len(items[0]):
            raise InputError(
                f"row {number} has {len(row)} values, but row 1 has {len(items[0])}; "
                "only a time-series model takes sequences of unequal length"
            )
    table = _from_columns((None, cells) for cells in zip(*items, strict=True))
    if sequences and len(table.columns) > len(table):
        note = (
            f"read the list as one sequence of {len(table)} rows and {len(table.columns)} "
            f"columns; for {len(table)} sequences, pass a list of arrays"
        )
        return replace(table, notes=(note,))
    return table


def _is_plain_grid(items: Sequence) -> bool:
    """Whether the items are equally long Python lists of single values, as `tolist()` gives."""
    return all(
        isinstance(row, list | tuple)
        and len(row) == len(items[0])
        and not any(map(_is_nested, row))
        for row in items
    )


def _sequence(number: int, source: Any) -> Table:
    try:
        return to_table(source)
    except InputError as error:
        raise InputError(f"sequence {number}: {error}") from None


def _join(parts: Sequence[Table]) -> Table:
    """Sequences one below the other, with their columns matched by name."""
    first = parts[0]
    for number, part in enumerate(parts, 1):
        if set(part.names) != set(first.names):
            raise InputError(
                f"sequence {number} has columns {listing(part.names)}, "
                f"but sequence 1 has {listing(first.names)}"
            )
    columns = []
    for column in first.columns:
        cells = np.concatenate([part[column.name].cells for part in parts])
        columns.append(replace(column, cells=to_cells(cells, column.name)))
    return Table(tuple(columns), lengths=np.array([len(part) for part in parts]))
