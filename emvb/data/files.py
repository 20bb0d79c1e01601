"""`read_table`: a CSV, TSV, Parquet or Excel file as a `Table`."""

import csv
import glob
import gzip
import io
import os
import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from emvb.data.columns import Table, listing, suggestion
from emvb.data.delimited import parse_text
from emvb.data.engine import workspace
from emvb.data.values import from_columns
from emvb.errors import InputError

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
DELIMITER_NAMES = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def read_table(
    path: str | os.PathLike[str],
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip: int | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    na: str | Iterable[str] | None = None,
) -> Table:
    """Read a local file for `as_data`. What is not given is worked out, and noted if in doubt.

    Args:
        path: A Parquet file or a workbook, going by its suffix; otherwise text, gzipped if .gz.
        delimiter: One character, or "tab" or "space".
        decimal: "." or ",". The other is then the thousands separator.
        header: Whether the table's first row holds the columns' names.
        skip: The number of lines above the table.
        sheet: A sheet's name, or its position from 1. By default, the first that holds numbers.
        encoding: The text's encoding, if it is not UTF-8.
        na: Spellings of a missing value, besides the usual ones.

    Raises:
        InputError: Naming the file, the cause and the option that mends it.
    """
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    delimiter = DELIMITER_NAMES.get(delimiter or "", delimiter)
    missing = [na] if isinstance(na, str) else [str(spelling) for spelling in na or ()]
    _check_options(delimiter, decimal, skip)
    try:
        if file.is_dir():
            raise InputError("it is a folder")
        file.stat()
        if suffix in PARQUET:
            _refuse("Parquet", delimiter=delimiter, decimal=decimal, header=header, skip=skip)
            _refuse("Parquet", sheet=sheet, encoding=encoding, na=missing or None)
            return _read_parquet(file)
        if suffix in WORKBOOKS:
            _refuse("a workbook", delimiter=delimiter, encoding=encoding)
            text, notes = _sheet_as_text(file, sheet, decimal)
            table = parse_text(text, "\t", decimal, header, skip, missing)
            return replace(table, notes=(*notes, *table.notes))
        _refuse("a text file", sheet=sheet)
        return parse_text(_read_text(file, encoding), delimiter, decimal, header, skip, missing)
    except (InputError, OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from error


def _check_options(delimiter: str | None, decimal: str | None, skip: int | None) -> None:
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"--delimiter must be one character, tab or space, not {delimiter!r}")
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal must be . or , and not {decimal!r}")
    if skip is not None and skip < 0:
        raise InputError(f"--skip must be 0 or more, not {skip}")


def _refuse(kind: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"--{name} does not apply to {kind}")


def _read_text(file: Path, encoding: str | None) -> str:
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rt", encoding=encoding or "utf-8") as stream:
            return stream.read().removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a known text encoding") from None
    except UnicodeError:
        raise InputError(
            f"it is not {encoding or 'UTF-8'} text: give its --encoding, such as cp1252 or utf-16"
        ) from None


def _read_parquet(file: Path) -> Table:
    import duckdb

    # An absolute path cannot pass for a URL, nor an escaped one for a pattern.
    literal = glob.escape(str(file.absolute()))
    with workspace() as (connection, _):
        try:
            query = "SELECT * FROM read_parquet(?, hive_partitioning = false)"
            return from_columns(connection.execute(query, [literal]).fetchnumpy().items())
        except duckdb.Error as error:
            raise InputError(
                f"it is not readable Parquet ({str(error).splitlines()[0]})"
            ) from error


def _sheet_as_text(
    file: Path, sheet: str | int | None, decimal: str | None
) -> tuple[str, list[str]]:
    """A sheet as tab-separated text, since sheets have titles and totals just as text files do."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(file) as workbook:
            load = cache(partial(workbook.get_sheet_by_name, load_merged_cells=False))
            names = workbook.sheet_names
            if sheet is None:
                filled = [name for name in names if load(name).height]
                tables = (name for name in filled if _has_numbers(load(name)))
                name = next(tables, (filled or names)[0])
            else:
                name, filled = _sheet_name(names, sheet), []
            grid = load(name).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise InputError(f"it is not a readable workbook ({error})") from error

    margin = next((j for j, cells in enumerate(zip(*grid, strict=True)) if set(cells) != {""}), 0)
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        [_cell_as_text(cell, decimal) for cell in row[margin:]] for row in grid
    )
    note = f"read sheet {name!r} of {listing(filled)}; --sheet picks another"
    return text.getvalue(), [note] if len(filled) > 1 else []


def _has_numbers(sheet: Any) -> bool:
    """Whether a sheet is more than a cover page."""
    return (
        sum(isinstance(cell, float | int) for row in sheet.to_python(nrows=50) for cell in row) > 2
    )


def _sheet_name(names: list[str], sheet: str | int) -> str:
    numbered = {str(number): name for number, name in enumerate(names, 1)}
    name = str(sheet) if sheet in names else numbered.get(str(sheet))
    if name is None:
        raise InputError(f"there is no sheet {sheet!r}{suggestion(str(sheet), names)}")
    return name


def _cell_as_text(cell: Any, decimal: str | None) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal or ".")
    return str(cell)
