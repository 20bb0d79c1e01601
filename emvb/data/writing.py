"""`write_csv`: columns as CSV that is safe to open in a spreadsheet."""

import csv
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.csv

from emvb.data.arrow import from_numbers, from_strings, in_threads
from emvb.data.atomic import replacing
from emvb.data.columns import Column
from emvb.data.values import to_cells
from emvb.errors import InputError

BLOCK_CELLS = 2**16
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

type Columns = Mapping[str, Any]


def write_csv(
    destination: str | os.PathLike[str] | TextIO, columns: Columns | Iterable[Columns]
) -> None:
    """Write equally long columns as UTF-8 CSV, to a text stream or atomically to a path.

    Floats are read back exactly, and missing values are empty cells. Text that a spreadsheet
    would run as a formula gets a leading apostrophe. The columns may come in parts.
    """
    tables = map(_table, [columns] if isinstance(columns, Mapping) else columns)
    if isinstance(destination, str | os.PathLike):
        with replacing(destination) as path, path.open("w", encoding="utf-8", newline="") as stream:
            _write(stream, tables)
    else:
        _write(destination, tables)


def _table(columns: Columns) -> list[Column]:
    table = [
        Column(str(name), to_cells(values, name, keep_padding=True))
        for name, values in columns.items()
    ]
    if len({len(column.cells) for column in table}) != 1:
        raise InputError("a CSV file needs at least one column, and all of the same length")
    return table


def _write(stream: TextIO, tables: Iterable[list[Column]]) -> None:
    for index, table in enumerate(tables):
        if not index:
            csv.writer(stream, lineterminator="\n").writerow(_inert(c.name) for c in table)
        _write_rows(stream, table)


def _write_rows(stream: TextIO, table: list[Column]) -> None:
    step = max(256, BLOCK_CELLS // len(table))
    blocks = (slice(start, start + step) for start in range(0, len(table[0].cells), step))
    stream.writelines(in_threads(partial(_formatted, table), blocks))


def _formatted(table: list[Column], rows: slice) -> str:
    arrays = [_to_arrow(column.take(rows)) for column in table]
    # Most readers skip a blank line, which a lone missing cell would be.
    options = pyarrow.csv.WriteOptions(include_header=False, null_string="NA" * (len(table) == 1))
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.RecordBatch.from_arrays(arrays, [""] * len(arrays)), sink, options)
    return str(sink.getvalue(), "utf-8")


def _to_arrow(column: Column) -> pa.Array:
    if column.is_numeric:
        return from_numbers(column.cells, column.missing())
    codes, labels = column.coded
    return from_strings(_inert(str(label)) for label in labels).take(from_numbers(codes, codes < 0))


def _inert(text: str) -> str:
    return f"'{text}" if text.lstrip(" \n").startswith(FORMULA_STARTS) else text
