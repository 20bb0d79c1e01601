"""Which columns of a table are the observations."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from emvb.data.columns import Column, Table, automatic_name, listing, require_distinct
from emvb.errors import InputError

# Fewer consecutive values than this are as likely to be the left column of a frequency table.
SURE_ROWS = 12
YEARS = range(1500, 2200)

_INDEX_NAME = re.compile(r"unnamed: 0(\.\d+)?|__index_level_\d+__|\.\.\.1", re.IGNORECASE)
_DATE_NAME = re.compile(r"(.+[ _.-])?(date|datetime|timestamp)", re.IGNORECASE)
_ID_NAME = re.compile(
    r"(?i:id|idx|index|uuid|#|row[ _.]?(names?|number|id)?|.+[ _.-]id|id[ _.-].+)|.*[a-z]I[dD]"
)


def named_columns(table: Table, names: Sequence[str], taken: Collection[str]) -> list[Column]:
    """The columns that the user asked for, none of which may have another role."""
    if not names:
        raise InputError("the list of columns is empty")
    require_distinct(names, "column {} is asked for more than once")
    for name in names:
        if name in taken:
            raise InputError(
                f"column {name!r} gives the weights, sequence or labels, so it cannot be observed"
            )
    return [table[name] for name in names]


def default_columns(
    table: Table, taken: Collection[str], text: Collection[str]
) -> tuple[list[Column], list[str]]:
    """The columns without another role that look like observations, and notes on the rest."""
    free = [column for column in table.columns if column.name not in taken]
    if not free:
        raise InputError("no column is left to observe besides the weights, sequence and labels")
    if table.matrix is not None and not table.has_names:
        return free, []
    unusable = {column.name: _why_unusable(table, column, text) for column in free}
    reasons = dict(unusable)
    if table.has_names and len(free) > 1:
        reasons |= {c.name: why for c in free if (why := _why_identifier(table, c))}
    kept = [column for column in free if not reasons[column.name]]
    if not kept:
        found = "; ".join(f"{name!r} {why}" for name, why in list(reasons.items())[:12])
        raise InputError(
            f"no column can be modelled: {found}. Name the columns with --columns (columns= in "
            "Python), use the categorical family for text, or check a file's --delimiter"
        )
    notes = []
    for column in free:
        if why := reasons[column.name]:
            remedy = "name it in --columns (columns= in Python)"
            if unusable[column.name] and column.name not in text:
                remedy = f"use a family that takes text and {remedy}"
            advice = "" if column.is_empty else f"; to include it, {remedy}"
            notes.append(f"left out column {column.name!r}, which {why}{advice}")
    return kept, notes


def matching_columns(table: Table, free: Sequence[Column], wanted: Sequence[str]) -> list[Column]:
    """The columns of new data that answer to the training columns, in the training order."""
    available = {column.name: column for column in free}
    automatic = all(name == automatic_name(position) for position, name in enumerate(wanted))
    if table.has_names and (not automatic or available.keys() >= set(wanted)):
        try:
            return [table[name] for name in wanted]
        except InputError as error:
            raise InputError(f"the model was fitted to {listing(wanted)}, but {error}") from None
    if len(free) > len(wanted) and table.matrix is None:
        taken = set(table.names) - available.keys()
        free, _ = default_columns(table, taken, text=())
    if len(free) != len(wanted):
        raise InputError(
            f"the model was fitted to {len(wanted)} columns ({listing(wanted)}), but the new data "
            f"have {len(available)}; columns without names are matched by position"
        )
    return list(free)


def _why_unusable(table: Table, column: Column, text: Collection[str]) -> str | None:
    if column.is_empty:
        return "has no name and no values" if column.unnamed else None
    if column.is_numeric:
        return None
    if column.is_dates:
        return "holds dates or times"
    # A numeric column with a slip in it is kept, so that the slip is reported.
    if column.name in text or column.is_mostly_numbers:
        return None
    return None if column.first_unreadable(table.decimal) is None else "holds text"


def _why_identifier(table: Table, column: Column) -> str | None:
    if column.is_empty or column.is_dates:
        return None
    if _INDEX_NAME.fullmatch(column.name) or (column.unnamed and column is table.columns[0]):
        return "is an unnamed index"
    if not column.is_numeric:
        if _ID_NAME.fullmatch(column.name):
            return "is named like an identifier"
        distinct = not column.is_mostly_numbers and len(column.coded[1]) == len(table)
        return (
            "has a different label in every row" if distinct and len(table) >= SURE_ROWS else None
        )
    if _DATE_NAME.fullmatch(column.name):
        return "is named like a date"
    # A price index or a refractive index is a measurement, and its fractions show it.
    if _ID_NAME.fullmatch(column.name) and not (column.cells % 1 > 0).any():
        return "is named like an identifier"
    return _why_counter(column)


def _why_counter(column: Column) -> str | None:
    cells = column.cells[~column.missing()]
    first = float(cells[0])
    if len(cells) < SURE_ROWS or abs(float(cells[-1]) - first) != len(cells) - 1:
        return None
    ascending = cells if cells[-1] > first else cells[::-1]
    if not (np.diff(ascending) == 1).all():
        return None
    if ascending[0] in (0, 1):
        return "counts the rows"
    return "counts the years" if ascending[0] in YEARS and ascending[-1] in YEARS else None
