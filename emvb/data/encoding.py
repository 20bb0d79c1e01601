"""Observed columns as one matrix of numbers, with text replaced by codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from emvb.arrays import Array
from emvb.data.cells import TRUTH, is_number_like, to_number
from emvb.data.columns import Column, Table, listing
from emvb.errors import InputError

# Answers such as 1, 2, 3 and "refused" are labels; hundreds of numbers and one word are a slip.
MOST_MIXED_LEVELS = 12


@dataclass(frozen=True, eq=False)
class Encoded:
    """A column's numbers, or its codes and the labels that they stand for."""

    values: Array
    levels: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def encode(table: Table, column: Column, may_be_text: bool) -> Encoded:
    """A column of training data."""
    column = column.parsed(table.decimal)
    if column.is_empty:
        raise InputError(
            f"column {column.name!r} is empty: leave it out with --columns (columns= in Python)"
        )
    if column.is_numeric or not may_be_text:
        return Encoded(numbers(column, table.decimal))
    codes, distinct = column.coded
    levels = tuple(map(str, distinct))
    notes: tuple[str, ...] = ()
    if column.cells.dtype == object and column.is_mostly_numbers:
        if len(levels) > MOST_MIXED_LEVELS:
            raise _unreadable(column, table.decimal)
        notes = (f"read column {column.name!r} as the labels {listing(levels)}, not as numbers",)
    return Encoded(np.where(codes < 0, np.nan, codes), levels, notes)


def encode_like(table: Table, column: Column, levels: Sequence[str] | None) -> Encoded:
    """A column of new data: codes into the training `levels`, or numbers if there were none."""
    if levels is None:
        return Encoded(numbers(column, table.decimal))
    index: Mapping[object, int] = {label: code for code, label in enumerate(levels)}
    if column.is_numeric:
        # A file that holds only the labels 01 and 02 of "01", "02", "other" is read as numbers.
        index = {_label_value(label, table.decimal): code for code, label in enumerate(levels)}
    codes, distinct = column.coded
    known = [index.get(value if column.is_numeric else str(value), -1) for value in distinct]
    values = np.array([*known, np.nan])[codes]
    if (unseen := values < 0).any():
        problem = f"the model knows only the labels {listing(levels)}"
        raise column.error(int(unseen.argmax()), problem)
    return Encoded(values, tuple(levels))


def numbers(column: Column, decimal: str | None) -> Array:
    """The cells of a column that has to be numeric."""
    column = column.parsed(decimal)
    if not column.is_numeric:
        raise _unreadable(column, decimal)
    return column.cells


def stack(table: Table, columns: Sequence[Column], encoded: Sequence[Encoded]) -> Array:
    """The (rows, columns) matrix, as a view of the table's own if possible, or else a copy."""
    if table.matrix is not None and not any(part.levels for part in encoded):
        positions = [table.positions[column.name] for column in columns]
        step = positions[1] - positions[0] if len(positions) > 1 else 1
        if positions == list(range(positions[0], positions[-1] + step, step)):
            return table.matrix[:, positions[0] :: step][:, : len(positions)]
    return np.array([part.values for part in encoded]).T


def _label_value(label: str, decimal: str | None) -> float | None:
    return TRUTH.get(label.lower(), to_number(label, decimal))


def _unreadable(column: Column, decimal: str | None) -> InputError:
    if column.is_dates:
        row = int(column.missing().argmin())
        return column.error(row, "dates cannot be modelled: convert them to numbers")
    row = column.first_unreadable(decimal) or 0
    cell = column.cells[row]
    if any(to_number(cell, mark) is not None for mark in ".,"):
        problem = "its decimal mark is unclear: read the file with --decimal , or --decimal ."
    elif not column.is_mostly_numbers:
        problem = "numbers are needed: leave the column out, or use a family that takes text"
    elif is_number_like(cell):
        problem = "only plain numbers can be read: remove the units or symbols"
    else:
        problem = "the column is numeric: correct the cell, or name it as missing with --na"
        if row < 3:
            problem += "; if the file's header is further down, give --skip"
    return column.error(row, problem)
