"""Columns that say something about each row: its weight, its sequence, its known component."""

from dataclasses import replace
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.data.columns import Column, Table
from emvb.data.encoding import numbers
from emvb.data.observed import Data
from emvb.data.values import to_cells
from emvb.errors import InputError

UNKNOWN = -1


def role_column(table: Table, given: Any, role: str) -> Column:
    """The column whose name or position an option gives, or the per-row values that it holds."""
    if role in table.beside:
        return table.beside[role]
    if isinstance(given, str) or type(given) is int:
        return table[table.name_of(given)]
    if table.lengths is not None and isinstance(given, list | tuple) and np.ndim(given[:1]) > 1:
        given = np.concatenate([to_cells(part, role) for part in given])
    column = Column(role, to_cells(given, role))
    if len(column.cells) != len(table):
        raise miscounted(role, len(column.cells), len(table))
    return column


def miscounted(role: str, values: int, rows: int) -> InputError:
    return InputError(f"{role} has {values} values, but the data have {rows} rows")


def to_weights(column: Column, decimal: str | None) -> Array:
    """Frequencies as float64."""
    weights = np.array(numbers(column, decimal), dtype=np.float64)
    valid = (weights >= 0) & (weights < np.inf)
    if not valid.all():
        raise column.error(int(valid.argmin()), "a weight must be a finite number, 0 or more")
    return weights


def to_labels(column: Column) -> tuple[Array, tuple[str, ...]]:
    """Each row's component (-1 if unknown), and the components' names unless they are numbered."""
    if column.is_whole:
        if (invalid := (column.cells < UNKNOWN) | (column.cells >= 2**31)).any():
            problem = "components are numbered from 0, with -1 for unknown"
            raise column.error(int(invalid.argmax()), problem)
        return np.where(column.missing(), UNKNOWN, column.cells.astype(float)).astype(np.int64), ()
    codes, distinct = column.as_written().coded
    names = [str(value) for value in distinct]
    known = np.array([name not in ("-1", "-1.0") for name in names] + [False])
    components = np.where(known, known.cumsum() - 1, UNKNOWN)
    return components[codes], tuple(name for name, kept in zip(names, known, strict=False) if kept)


def sequence_starts(column: Column) -> Array:
    """For each row, the row at which its sequence first appears."""
    codes, _ = column.as_written().coded
    if (missing := codes < 0).any():
        raise column.error(int(missing.argmax()), "every row must name its sequence")
    return np.unique(codes, return_index=True)[1][codes]


def grouped(data: Data, starts: Array) -> Data:
    """The rows gathered into their sequences, both in order of first appearance."""
    _, lengths = np.unique(starts, return_counts=True)
    if (starts[1:] >= starts[:-1]).all():
        return replace(data, lengths=lengths)
    return data.take(np.argsort(starts, kind="stable"), lengths)
