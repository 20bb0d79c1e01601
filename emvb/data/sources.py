"""Arrays, lists, dicts and data frames as a `Table`."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.data.cells import LARGEST_EXACT_INTEGER
from emvb.data.columns import Column, Table, column_at, listing
from emvb.data.memory import require_room
from emvb.data.observed import Data
from emvb.data.values import from_columns, is_instance, to_cells
from emvb.errors import InputError

_INTEGERS_AND_FLOATS = {np.dtype(np.int64), np.dtype(np.float64)}
_PLAIN_NUMBERS = _INTEGERS_AND_FLOATS | {np.dtype(np.float32)}
#: Beyond this many rows, converting a column that may not be wanted costs more than its Series.
_FEW_ROWS = 10_000
#: So many Series are quicker to take than a frame's types are to ask for.
_FEW_COLUMNS = range(2, 5)
_COLLECTED = (
    "brought all the rows of the Dask collection into this process, since this model or job "
    "cannot work a partition at a time"
)


def to_table(source: Any, sequences: bool = False, only: Collection[Any] = ()) -> Table:
    """Any accepted source as a table, without copying an array of real numbers.

    Args:
        sequences: Whether it may be several sequences, as for `as_data`.
        only: If given, the columns that are wanted, so that the others need not be converted.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, Data):
        return _from_data(source)
    if type(source) is np.ndarray:
        return _from_array(source, sequences)
    if is_instance(source, "pandas", "DataFrame"):
        return _from_pandas(source, only)
    if isinstance(source, str | os.PathLike):
        from emvb.data.files import read_table

        return read_table(source)
    if is_instance(source, "emvb.data.scan", "Scan"):
        return source.read()
    if hasattr(source, "__dask_graph__"):
        require_room(source.size if hasattr(source, "chunks") else 0)
        table = to_table(source.compute(), sequences)
        return replace(table, notes=(*table.notes, _COLLECTED))
    if isinstance(source, Mapping):
        return from_columns(source.items())
    if is_instance(source, "polars", "LazyFrame"):
        return to_table(source.collect())
    if is_instance(source, "polars", "DataFrame"):
        return from_columns(source.to_dict().items())
    if is_instance(source, "pandas", "Series") or is_instance(source, "polars", "Series"):
        return from_columns([(source.name or None, source)])
    if is_instance(source, "scipy.sparse", "sparray") or is_instance(
        source, "scipy.sparse", "spmatrix"
    ):
        raise InputError("sparse matrices are not supported: pass matrix.toarray()")
    if isinstance(source, list | tuple | range):
        return _from_list(source, sequences)
    if hasattr(source, "__array__"):
        return _from_array(np.asanyarray(source), sequences)
    raise InputError(
        f"cannot read data of type {type(source).__name__}: "
        "pass an array, a list, a data frame, a dict of columns or a file's path"
    )


def _from_pandas(frame: Any, only: Collection[Any]) -> Table:
    # A name that is unknown or repeated is reported later, with all the names at hand.
    if only and not (frame.columns.is_unique and all(type(n) is str and n in frame for n in only)):
        only = ()
    width = len(frame.columns)
    wanted = len(only) or width
    matrix = _as_one_matrix(frame) if wanted not in _FEW_COLUMNS and 2 * wanted > width else None
    if matrix is not None:
        items = list(zip(frame.columns.tolist(), matrix.T, strict=True))
    else:
        items = [(name, frame[name]) for name in only] or list(frame.items())
    # The names 0, 1, ... are the ones that pandas makes up.
    if [name for name, _ in items] == list(range(len(items))):
        return from_columns((None, cells) for _, cells in items)
    return from_columns(items, matrix)


def _as_one_matrix(frame: Any) -> Array | None:
    """A copy of a frame of plain numbers, which is far quicker than a Series for each column."""
    kinds = set(frame.dtypes.tolist())
    if len(kinds) == 1 and kinds <= _PLAIN_NUMBERS:
        return frame.to_numpy(copy=True)
    if kinds == _INTEGERS_AND_FLOATS and len(frame) <= _FEW_ROWS:
        matrix = frame.to_numpy()
        # Rounding to floats would merge long identifiers.
        if not (np.abs(matrix) >= LARGEST_EXACT_INTEGER).any():
            return matrix
    return None


def _from_data(data: Data) -> Table:
    columns = []
    for position, (name, cells) in enumerate(zip(data.columns, data.values.T, strict=True)):
        if name in data.levels:
            labels = np.array([*data.levels[name], None], dtype=object)
            cells = labels[np.nan_to_num(cells, nan=-1).astype(np.int64)]
        column = column_at(position, "", cells)
        columns.append(column if column.name == name else Column(name, cells))
    return Table(
        tuple(columns),
        data.notes,
        matrix=data.values,
        lengths=data.lengths,
        categorical=tuple(data.levels),
    )


def _from_array(array: Array, sequences: bool) -> Table:
    if array.dtype.names:
        return from_columns((name, array[name]) for name in array.dtype.names)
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
        return from_columns((None, cells) for cells in array.T)
    if np.ma.is_masked(array):
        array = np.where(np.ma.getmaskarray(array), np.nan, array)
    matrix = np.asarray(array).view(np.uint8) if array.dtype == bool else np.asarray(array)
    return Table(tuple(column_at(j, "", cells) for j, cells in enumerate(matrix.T)), matrix=matrix)


def _is_nested(item: Any) -> bool:
    return isinstance(item, list | tuple | range | Mapping) or bool(getattr(item, "shape", ()))


def _from_list(items: Sequence, sequences: bool) -> Table:
    nested = [_is_nested(item) for item in items]
    if not any(nested):
        return from_columns([(None, items)])
    if not all(nested):
        raise InputError(f"row {nested.index(False) + 1} is one value, but others are lists")
    if isinstance(items[0], Mapping) and not any(map(_is_nested, items[0].values())):
        names = dict.fromkeys(name for record in items for name in record)
        return from_columns((name, [record.get(name) for record in items]) for name in names)
    if sequences and not _is_plain_grid(items):
        return join([_sequence(number, item) for number, item in enumerate(items, 1)])
    if isinstance(items[0], Mapping) or np.ndim(items[0][:1]) > 1:
        raise InputError("the data are a list of tables, which only a time-series model takes")
    for number, row in enumerate(items, 1):
        if len(row) != len(items[0]):
            raise InputError(
                f"row {number} has {len(row)} values, but row 1 has {len(items[0])}; "
                "only a time-series model takes sequences of unequal length"
            )
    table = from_columns((None, cells) for cells in zip(*items, strict=True))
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


def join(parts: Sequence[Table]) -> Table:
    """Sequences one below the other, with their columns matched by name."""
    first = parts[0]
    if all(len(part.columns) == 1 for part in parts):
        # A series is often named after its sequence, and there is nothing to match.
        parts = [Table((replace(first.columns[0], cells=p.columns[0].cells),)) for p in parts]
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
