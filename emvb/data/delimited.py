"""Delimited text as a `Table`."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from emvb.arrays import Array
from emvb.data.cells import (
    LARGEST_EXACT_INTEGER,
    MISSING_LABELS,
    MISSING_NUMBERS,
    TRUTH,
    to_number,
)
from emvb.data.columns import Column, Table, column_at
from emvb.data.engine import workspace
from emvb.data.layout import Layout, find_delimiter, find_layout, ragged, rows
from emvb.errors import InputError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# DuckDB's sniffer is off: it skips rows that do not fit, and types columns by their first rows.
_SCAN = """read_csv($path, auto_detect = false, header = false, delim = $delimiter, quote = '"',
    escape = '"', columns = $columns, nullstr = $missing, hive_partitioning = false)"""

# NaN is a missing cell, and NULL one that has to be looked at as text.
_AS_NUMBER = {
    ".": "TRY_CAST(CASE WHEN contains({0}, '_') THEN '' ELSE coalesce({0}, 'nan') END AS DOUBLE)",
    ",": "TRY_CAST(CASE WHEN contains({0}, '_') OR contains({0}, '.') THEN '' "
    "ELSE coalesce(replace({0}, ',', '.'), 'nan') END AS DOUBLE)",
}


def parse_text(
    text: str,
    delimiter: str | None,
    decimal: str | None,
    header: bool | None,
    skip: int | None,
    na: Collection[str],
) -> Table:
    """The table in a text whose lines end in a line feed. The options are `read_table`'s."""
    import duckdb

    if "\0" in text:
        raise InputError("this is not plain text; if it is UTF-16, give --encoding utf-16")
    delimiter = delimiter or find_delimiter(text.split("\n", skip)[-1] if skip else text, decimal)
    text = _unpadded(text, delimiter)
    layout = find_layout(text, delimiter, decimal, header, skip)
    with workspace() as (connection, scratch):
        scratch.write_text(text[layout.span], encoding="utf-8", newline="\n")
        try:
            columns = _read_columns(connection, scratch, layout, na)
        except duckdb.Error as error:
            raise _explain(text, layout) from error
    notes = list(layout.notes)
    empty = np.logical_and.reduce([column.missing() for column in columns])
    # Only rows of bare delimiters may be spacers; NA, or a gap in a lone column, is an observation.
    bare = re.compile(f"\n{re.escape(delimiter)}[{re.escape(delimiter)} ]*\n")
    spacers = empty.any() and bare.search(text, max(0, layout.span.start - 1), layout.span.stop)
    if empty.any() and not spacers:
        notes.append(
            f"kept {empty.sum()} row(s) without values as missing, the first at row "
            f"{empty.argmax() + 1}"
        )
    numeric = [c.cells for c in columns if c.is_numeric and np.isfinite(c.cells[-1:]).any()]
    if numeric and all(map(_ends_in_total, numeric)):
        notes.append("the last row is the sum of those above it; if it is a total, remove it")
    return Table(tuple(columns), tuple(notes), layout.decimal, spacers=empty if spacers else None)


def _unpadded(text: str, delimiter: str) -> str:
    """The text without the spaces that DuckDB would take for cells or that would hide a quote."""
    if " " not in text:
        return text
    text = re.sub(r"\n +", "\n", text.lstrip(" "))
    if delimiter == " ":
        return re.sub(r" +(?= |\n|\Z)", "", text)
    return re.sub(f'({re.escape(delimiter)}) +"', r'\1"', text) if ' "' in text else text


def _read_columns(
    connection: "DuckDBPyConnection", path: Path, layout: Layout, na: Collection[str]
) -> list[Column]:
    """Convert plain numbers in one pass, then fetch as text the columns that hold anything else."""
    keys = [f"c{position}" for position in range(len(layout.names))]

    def fetch(expressions: Iterable[str], missing: Iterable[str]) -> list[Array]:
        parameters = {
            "path": str(path),
            "delimiter": layout.delimiter,
            "columns": dict.fromkeys(keys, "VARCHAR"),
            "missing": [m for m in missing if layout.delimiter not in m and '"' not in m],
        }
        query = f"SELECT {', '.join(expressions)} FROM {_SCAN}"
        return list(connection.execute(query, parameters).fetchnumpy().values())

    as_number = _AS_NUMBER[layout.decimal or "."].format
    numbers = fetch(map(as_number, keys), {*MISSING_LABELS, *MISSING_NUMBERS, *na})
    doubtful = [
        key
        for key, cells in zip(keys, numbers, strict=True)
        if np.ma.is_masked(cells) or (np.abs(cells) >= LARGEST_EXACT_INTEGER).any()
    ]
    written = [f"coalesce({key}, '')" for key in doubtful]
    texts = dict(zip(doubtful, fetch(written, [""]) if doubtful else [], strict=True))

    # A code such as -999 is missing however it is written: -999.0, or with padding.
    codes = [
        code for code in map(partial(to_number, decimal=layout.decimal), na) if code is not None
    ]
    columns = []
    for position, (key, name) in enumerate(zip(keys, layout.names, strict=True)):
        column = column_at(position, name, np.asarray(numbers[position]))
        if key in texts:
            column = _from_text(replace(column, cells=texts[key]), layout.decimal, na)
        if codes and column.is_numeric:
            cells = np.where(np.isin(column.cells, codes), np.nan, column.cells)
            column = replace(column, cells=cells)
        columns.append(column)
    return columns


def _from_text(column: Column, decimal: str | None, na: Collection[str]) -> Column:
    """A column as written, as booleans, numbers or labels."""
    missing = {*MISSING_LABELS, *na}
    meaning = {
        cell: None if cell.strip() in missing else cell.strip() for cell in set(column.cells)
    }
    labels = [label for label in meaning.values() if label]
    if all(label.lower() in TRUTH for label in labels):
        truth = {cell: TRUTH[label.lower()] if label else np.nan for cell, label in meaning.items()}
        return replace(column, cells=np.fromiter(map(truth.get, column.cells), np.float64))
    column = replace(column, cells=np.fromiter(map(meaning.get, column.cells), object))
    # Identifiers that are too long for a float stay text, so that no two are rounded together.
    if all(map(str.isdecimal, labels)) and max(map(float, labels)) >= LARGEST_EXACT_INTEGER:
        return column
    return column.parsed(decimal)


def _explain(text: str, layout: Layout) -> InputError:
    """Find, in the user's own line numbers, the row that DuckDB refused."""
    width = len(layout.names)
    for row in rows(text[: layout.span.stop], layout.delimiter, layout.span.start):
        if row.cells and (len(row.cells) < width or any(row.cells[width:])):
            return ragged(row, width)
    return InputError('a quote (") is not closed, or is followed by more text in its cell')


def _ends_in_total(cells: Array) -> bool:
    terms = cells[:-1][np.isfinite(cells[:-1])]
    return bool(np.count_nonzero(terms) > 2 and np.isclose(terms.sum(), cells[-1], atol=0))
