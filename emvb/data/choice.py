"""Which columns of a table are the observations."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from emvb.arrays import Array
from emvb.data.columns import SAMPLE_ROWS, Column, Table, automatic_name, listing, require_distinct
from emvb.errors import InputError

# Fewer consecutive values than this are as likely to be the left column of a frequency table.
SURE_ROWS = 12
# Below this, a "date" is more likely a day of the year than a day or a second since some epoch.
SMALLEST_DATE = 10_000

_INDEX_NAME = re.compile(
    r"unnamed: 0(\.\d+)?|__(index_level_\d+|null_dask_index)__|\.\.\.1", re.IGNORECASE
)
_DATE_NAME = re.compile(r"(.+[ _.-])?(date|datetime|timestamp)", re.IGNORECASE)
_ID_NAME = re.compile(r"(?i:id|uuid|row[ _.]?(names?|id)|.+[ _.-]id|id[ _.-].+)|.*[a-z]I[dD]")
_ROW_NAME = re.compile(r"idx|index|#|nr|no\.?|row([ _.]?(number|no))?", re.IGNORECASE)
_CLOCK_NAME = re.compile(
    r"(t|i|time|(time)?[ _.]?(step|point)|tick|frame|epoch|iter(ation)?|trial|visit|wave|period"
    r"|occasion|session|season|obs(ervation)?|sample|case|record|subject|participant|respondent"
    r"|patient|year|yr|quarter|month|week|day|hour|minute|second)"
    r"([ _.](no|num|number|idx|index|s|ms|sec|min)| ?\(\w+\))?",
    re.IGNORECASE,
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
    table: Table,
    taken: Collection[str],
    text: Collection[str],
    starts: Array | None = None,
    is_series: bool = False,
) -> tuple[list[Column], list[str]]:
    """The columns without another role that look like observations, and notes on the rest.

    Args:
        starts: For each row, the row at which its sequence starts, if a column tells.
        is_series: Whether the rows are in order of time.
    """
    free = [column for column in table.columns if column.name not in taken]
    if not free:
        raise InputError("no column is left to observe besides the weights, sequence and labels")
    if table.matrix is not None and not table.has_names:
        return free, []
    unusable = {column.name: _why_unusable(table, column, text) for column in free}
    reasons = dict(unusable)
    doubtful = []
    if table.has_names and len(free) > 1:
        for column in free:
            why = _why_identifier(table, column)
            if not why and column.is_numeric and not column.is_empty:
                if _CLOCK_NAME.fullmatch(column.name):
                    why = _why_clock(_steps(table, column, starts, len(table)), is_series)
                elif _counts(table, column, starts):
                    doubtful.append(column.name)
            reasons[column.name] = why or reasons[column.name]
    kept = [column for column in free if not reasons[column.name]]
    if not kept:
        found = "; ".join(f"{name!r} {why}" for name, why in list(reasons.items())[:12])
        raise InputError(
            f"no column can be modelled: {found}. Name the columns with --columns (columns= in "
            "Python), use the categorical family for text, or check a file's --delimiter"
        )
    notes = [
        f"kept column {name!r}, although it counts in steps of 1; if it is not a measurement, "
        "name the others in --columns (columns= in Python)"
        for name in doubtful
        if len(kept) > 1
    ]
    left_out: dict[tuple[str, str], list[str]] = {}
    for column in free:
        if why := reasons[column.name]:
            remedy = "" if column.is_empty else "name it in --columns (columns= in Python)"
            if remedy and unusable[column.name] and column.name not in text:
                remedy = f"use a family that takes text and {remedy}"
            left_out.setdefault((why, remedy), []).append(column.name)
    return kept, notes + [_left_out(names, *cause) for cause, names in left_out.items()]


def _left_out(names: Sequence[str], why: str, remedy: str) -> str:
    """One note for all the columns that share a reason."""
    if len(names) == 1:
        return f"left out column {names[0]!r}, which {why}" + (
            remedy and f"; to include it, {remedy}"
        )
    note = f"left out columns {listing(names)}, each of which {why}"
    return note + (remedy and f"; to include one, {remedy}")


def matching_columns(table: Table, free: Sequence[Column], wanted: Sequence[str]) -> list[Column]:
    """The columns of new data that answer to the training columns, in the training order."""
    available = {column.name: column for column in free}
    automatic = all(name == automatic_name(position) for position, name in enumerate(wanted))
    if available.keys() >= set(wanted) and (table.has_names or not automatic):
        return [available[name] for name in wanted]
    if table.has_names and not automatic:
        try:
            return [table[name] for name in wanted]
        except InputError as error:
            raise InputError(f"the model was fitted to {listing(wanted)}, but {error}") from None
    if len(free) > len(wanted):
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
        if _ID_NAME.fullmatch(column.name) or _ROW_NAME.fullmatch(column.name):
            return "is named like an identifier"
        distinct = not column.is_mostly_numbers and len(column.coded[1]) == len(table)
        return (
            "has a different label in every row" if distinct and len(table) >= SURE_ROWS else None
        )
    if _DATE_NAME.fullmatch(column.name) and np.nanmin(column.cells) >= SMALLEST_DATE:
        return "is named like a date"
    # A refractive index or a UV index is a measurement, and its fractions or repeats show it.
    is_row_number = _ROW_NAME.fullmatch(column.name) and len(column.coded[1]) == len(table)
    if (is_row_number or _ID_NAME.fullmatch(column.name)) and column.is_whole:
        return "is named like an identifier"
    return None


def _steps(table: Table, column: Column, starts: Array | None, most: int) -> Array:
    """The changes from row to row within sequences, which a return to the first value also ends."""
    rows = slice(min(most, table.consecutive or most))
    cells = column.cells[rows].astype(np.float64)
    if starts is not None:
        order = np.argsort(starts[rows], kind="stable")
        return np.diff(cells[order])[np.diff(starts[rows][order]) == 0]
    steps, goes_on = np.diff(cells), cells[1:] != cells[0]
    if table.lengths is not None:
        ends = table.lengths.cumsum() - 1
        goes_on = ~np.isin(np.arange(len(steps)), ends)
    elif 3 * goes_on.sum() < 2 * len(steps):
        # So many restarts are the mark of a binary or a mostly constant measurement.
        goes_on[:] = True
    return steps[goes_on & ~np.isnan(steps)]


def _why_clock(steps: Array, is_series: bool) -> str | None:
    if len(steps) < 4:
        return None
    if steps[0] != 0 and np.allclose(steps, steps[0], atol=0):
        return "is named like a counter and moves in equal steps"
    # Outside a time series, times in rising order are just sorted durations.
    return "is named like a clock and only rises" if is_series and (steps > 0).all() else None


def _counts(table: Table, column: Column, starts: Array | None) -> bool:
    """Whether the first rows of a column go up or down by 1 each."""
    top = column.cells[:3].tolist()
    # Most columns are ruled out by their first steps, which matters in a wide table.
    is_one_run = starts is None and table.lengths is None and top[0] not in top[1:]
    if is_one_run and any(abs(abs(b - a) - 1) > 0 for a, b in pairwise(top)):
        return False
    steps = _steps(table, column, starts, SAMPLE_ROWS)
    return len(steps) >= SURE_ROWS - 1 and abs(steps[0]) == 1 and bool((steps == steps[0]).all())
