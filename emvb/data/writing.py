"""`write_csv`: columns as CSV that is safe to open in a spreadsheet."""

import csv
import os
import shutil
from collections.abc import Mapping
from typing import Any, TextIO

import numpy as np

from emvb.arrays import Array
from emvb.data.atomic import replacing
from emvb.data.columns import Column
from emvb.data.engine import workspace
from emvb.data.values import to_cells
from emvb.errors import InputError

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(destination: str | os.PathLike[str] | TextIO, columns: Mapping[str, Any]) -> None:
    """Write equally long columns as UTF-8 CSV, to a text stream or atomically to a path.

    Floats are read back exactly, and missing values are empty cells. Text that a spreadsheet
    would run as a formula gets a leading apostrophe.
    """
    table = [
        Column(str(name), to_cells(values, name, keep_padding=True))
        for name, values in columns.items()
    ]
    if len({len(column.cells) for column in table}) != 1:
        raise InputError("a CSV file needs at least one column, and all of the same length")
    if isinstance(destination, str | os.PathLike):
        with replacing(destination) as path, path.open("w", encoding="utf-8", newline="") as stream:
            _write(stream, table)
    else:
        _write(destination, table)


def _write(stream: TextIO, table: list[Column]) -> None:
    csv.writer(stream, lineterminator="\n").writerow(_inert(column.name) for column in table)
    arrays, expressions, parameters = {}, [], {}
    for position, column in enumerate(table):
        key = f"c{position}"
        if column.is_numeric:
            arrays[key] = _native(column.cells)
            expressions.append(key)
        else:
            codes, labels = column.coded
            # DuckDB counts from 1, and gives NULL for index 0, where the missing cells land.
            arrays[key] = codes + 1
            parameters[key] = [_inert(str(label)) for label in labels]
            expressions.append(f"CAST(${key} AS VARCHAR[])[{key}]")
    # Most readers skip a blank line, which a lone missing cell would be.
    if len(table) == 1:
        expressions = [f"coalesce(CAST({expressions[0]} AS VARCHAR), 'NA')"]

    with workspace() as (connection, scratch):
        connection.register("arrays", arrays)
        connection.execute(
            f"COPY (SELECT {', '.join(expressions)} FROM arrays) TO $path (HEADER false)",
            {"path": str(scratch), **parameters},
        )
        with scratch.open(encoding="utf-8", newline="") as body:
            shutil.copyfileobj(body, stream)


def _native(cells: Array) -> Array:
    dtype = np.float64 if cells.dtype.kind == "f" else cells.dtype.newbyteorder("=")
    return np.ascontiguousarray(cells, dtype=dtype)


def _inert(text: str) -> str:
    return f"'{text}" if text.lstrip(" \n").startswith(FORMULA_STARTS) else text
