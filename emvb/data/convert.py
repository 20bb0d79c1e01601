"""`as_data`: from whatever the user has to `Data`."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.data.choice import default_columns, matching_columns, named_columns
from emvb.data.columns import Table, automatic_name
from emvb.data.encoding import encode, encode_like, stack
from emvb.data.observed import Data
from emvb.data.roles import grouped, role_column, sequence_starts, to_labels, to_weights
from emvb.data.sources import to_table
from emvb.errors import InputError

type Schema = tuple[Sequence[str], Mapping[str, Sequence[str]]]


def as_data(
    source: Any,
    *,
    columns: Iterable[str | int] | None = None,
    weights: Any = None,
    sequence: Any = None,
    labels: Any = None,
    text: bool | Collection[str] = False,
    sequences: bool = False,
    like: Schema | None = None,
) -> Data:
    """Check a source of observations and put it in the form that models see.

    Args:
        source: An array (never copied if it holds real numbers), nested lists, a pandas or Polars
            frame or series, a dict of columns, a file's path, a `Table` or a `Data`.
        columns: The observed columns, by name or by position from 0. By default, all that have no
            other role, except identifiers and those that the family cannot use; `Data.notes`
            names each one left out.
        weights: Each row's frequency: a column's name or position, or one value for each row.
        sequence: Each row's sequence, likewise. Rows are regrouped by first appearance.
        labels: Each row's component where it is known, likewise. Integers are components'
            indices, with -1 for unknown; other labels are numbered in sorted order.
        text: Which columns may hold text: none, all, or those named.
        sequences: Whether a 3-D array, or a list of arrays, frames or unequal lists, is several
            sequences. Equally long plain lists of values are always the rows of one table.
        like: The `(columns, levels)` of training data that the result must match.

    Raises:
        InputError: Naming the row, the column and the remedy where there are any.
    """
    roles: tuple[Any, ...] = (weights, sequence, labels)
    if columns is None and weights is None and sequence is None and labels is None:
        if isinstance(source, Data) and like is None:
            return source
        if (plain := _plain_matrix(source, like)) is not None:
            return plain
    table = to_table(source, sequences)
    roles = weights, sequence, labels = tuple(
        table.name_of(role) if type(role) is int else role for role in roles
    )
    # A blank row is a gap in a lone time series, and a prediction is owed for every row.
    if isinstance(sequence, str) or not (sequences or like):
        table = table.without_spacers()
    taken = {role for role in roles if isinstance(role, str)}
    names = None if columns is None else _names(table, columns)
    starts = None
    if sequence is not None:
        if table.lengths is not None and not isinstance(source, Data):
            raise InputError("give either a list of sequences or a sequence column, not both")
        starts = sequence_starts(role_column(table, sequence, "sequence"))

    if isinstance(source, Data):
        # Its columns have been chosen already, and its codes must keep their meaning.
        free = [name for name in source.columns if name not in taken]
        observed = _observe(table, names, taken, (), like or (names or free, source.levels))
        data = replace(
            source, values=observed.values, columns=observed.columns, levels=observed.levels
        )
    else:
        textual = table.names if text is True else _names(table, text or ())
        data = _observe(table, names, taken, frozenset(textual), like, starts, sequences)
    _require_finite(data)

    if weights is not None:
        column = role_column(table, weights, "weights")
        data = replace(data, weights=to_weights(column, table.decimal))
        if like is None and not data.n:
            raise InputError("every weight is zero, so there is nothing to fit")
    if labels is not None:
        components, label_names = to_labels(role_column(table, labels, "labels"))
        data = replace(data, labels=components, label_names=label_names)
    return data if starts is None else grouped(data, starts)


def _plain_matrix(source: Any, like: Schema | None) -> Data | None:
    """A matrix of finite floats as it stands, if there is nothing to decide or say about it."""
    if type(source) is not np.ndarray or source.ndim != 2 or source.dtype.kind != "f":
        return None
    width = source.shape[1]
    numbered = tuple(map(automatic_name, range(width)))
    names, levels = like or (numbered, {})
    # Names such as x1, x0 pick their columns out of order.
    is_in_order = len(names) == width and (tuple(names) == numbered or set(names) != set(numbered))
    with np.errstate(all="ignore"):
        is_plain = is_in_order and not levels and source.size and math.isfinite(source.sum())
    return Data(source, tuple(names)) if is_plain else None


def _names(table: Table, keys: Iterable[str | int] | int) -> list[str]:
    return list(map(table.name_of, [keys] if isinstance(keys, str | int) else keys))


def _observe(
    table: Table,
    names: Sequence[str] | None,
    taken: Collection[str],
    text: Collection[str],
    like: Schema | None,
    starts: Array | None = None,
    is_series: bool = False,
) -> Data:
    """Choose and encode the observed columns."""
    notes = list(table.notes)
    if names is not None:
        chosen = named_columns(table, names, taken)
    elif like is not None:
        chosen = [column for column in table.columns if column.name not in taken]
    else:
        chosen, left_out = default_columns(table, taken, text, starts, is_series)
        notes += left_out

    if like is None:
        names = [column.name for column in chosen]
        encoded = [encode(table, column, column.name in text) for column in chosen]
    else:
        names, levels = like
        chosen = matching_columns(table, chosen, names)
        encoded = [encode_like(table, c, levels.get(n)) for c, n in zip(chosen, names, strict=True)]
    return Data(
        values=stack(table, chosen, encoded),
        columns=tuple(names),
        levels={
            name: part.levels for name, part in zip(names, encoded, strict=True) if part.levels
        },
        lengths=table.lengths,
        notes=(*notes, *(note for part in encoded for note in part.notes)),
    )


def _require_finite(data: Data) -> None:
    if data.values.dtype.kind != "f":
        return
    for rows in data.stretches():
        infinite = np.isinf(data.values[rows])
        if np.count_nonzero(infinite):
            row, column = np.argwhere(infinite)[0]
            raise data.cell_error(rows.start + row, column, "values must be finite or missing")
