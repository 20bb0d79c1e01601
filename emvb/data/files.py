"""`read_table`: a CSV, TSV, Parquet or Excel file as a `Table`."""

import csv
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from emvb.data.arrow import collect
from emvb.data.columns import Table, listing, suggestion
from emvb.data.delimited import delimited_parts, read_delimited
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
    options: dict[str, Any] = {"delimiter": delimiter, "decimal": decimal, "header": header}
    options |= {"skip": skip, "sheet": sheet, "encoding": encoding, "na": na}
    return next(read_parts(path, None, **options))


def read_parts(
    path: str | os.PathLike[str],
    cells: int | None,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip: int | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    na: str | Iterable[str] | None = None,
) -> Iterator[Table]:
    """What `read_table` reads, in parts of about so many cells. A workbook is always one part."""
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    delimiter = DELIMITER_NAMES.get(delimiter or "", delimiter)
    missing = [na] if isinstance(na, str) else [str(spelling) for spelling in na or ()]
    _check_options(delimiter, decimal, skip, encoding)
    try:
        if file.is_dir():
            raise InputError("it is a folder")
        file.stat()
        if suffix in PARQUET:
            _refuse("Parquet", delimiter=delimiter, decimal=decimal, header=header, skip=skip)
            _refuse("Parquet", sheet=sheet, encoding=encoding, na=missing or None)
            yield from _parquet_parts(file, cells)
        elif suffix in WORKBOOKS:
            _refuse("a workbook", delimiter=delimiter, encoding=encoding)
            text, notes = _sheet_as_text(file, sheet, decimal)
            table = read_delimited(partial(io.StringIO, text), "\t", decimal, header, skip, missing)
            yield replace(table, notes=(*notes, *table.notes))
        else:
            _refuse("a text file", sheet=sheet)
            opener = _opener(file, encoding)
            yield from delimited_parts(opener, delimiter, decimal, header, skip, missing, cells)
    except UnicodeError:
        raise InputError(
            f"cannot read {path}: it is not {encoding or 'UTF-8'} text: give its --encoding, "
            "such as cp1252 or utf-16"
        ) from None
    except (InputError, OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from error


def _check_options(
    delimiter: str | None, decimal: str | None, skip: int | None, encoding: str | None
) -> None:
    if delimiter is not None and not re.fullmatch(r"[\t !#-~]", delimiter):
        raise InputError(
            f"--delimiter must be one ASCII character, tab or space, not {delimiter!r}"
        )
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal must be . or , and not {decimal!r}")
    if skip is not None and skip < 0:
        raise InputError(f"--skip must be 0 or more, not {skip}")
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a known text encoding") from None


def _refuse(kind: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"--{name} does not apply to {kind}")


def _opener(file: Path, encoding: str | None) -> Callable[[], TextIO]:
    encoding = encoding or "utf-8-sig"
    if not file.is_file():
        # A pipe can be read only once.
        return partial(io.StringIO, file.read_text(encoding))
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    return partial(opener, file.absolute(), "rt", encoding=encoding)


def parquet_cells(file: Path) -> int:
    """The size of a Parquet file's table, or 0 if it is unreadable, which reading will explain."""
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(pa.OSFile(str(file)))
    except (OSError, pa.ArrowException):
        return 0
    return metadata.num_rows * metadata.num_columns


def _parquet_parts(file: Path, cells: int | None) -> Iterator[Table]:
    from pyarrow import parquet

    def scan(positions: Sequence[int] | None, rows: int = 2**16) -> Iterator[pa.RecordBatch]:
        with parquet.ParquetFile(pa.OSFile(path), pre_buffer=False, buffer_size=2**20) as reader:
            yield from reader.iter_batches(
                rows, columns=[names[j] for j in positions or ()] or names
            )

    path = str(file.absolute())
    try:
        fields = parquet.read_schema(pa.OSFile(path))
        names = [field.name for field in fields if not _is_opaque(field.type)]
        notes = [
            f"left out column {field.name!r}, which holds {field.type}"
            for field in fields
            if _is_opaque(field.type)
        ]
        scans: Iterable[Any] = [scan]
        if cells is not None and names:
            scans = (partial(_columns_of, b) for b in scan(None, -(-cells // len(names))))
        for each in scans:
            table = collect(each, names, missing={""}) if names else Table(())
            yield replace(table, notes=tuple(notes))
    except pa.ArrowException as error:
        raise InputError(f"it is not readable Parquet ({error})") from error


def _columns_of(batch: pa.RecordBatch, positions: Sequence[int] | None) -> list[pa.RecordBatch]:
    return [batch.select(positions) if positions else batch]


def _is_opaque(kind: pa.DataType) -> bool:
    """Whether a type's values are neither numbers nor labels."""
    return pa.types.is_nested(kind) or "binary" in str(getattr(kind, "storage_type", kind))


def _sheet_as_text(
    file: Path, sheet: str | int | None, decimal: str | None
) -> tuple[str, list[str]]:
    """A sheet as tab-separated text, since sheets have titles and totals just as text files do."""
    from python_calamine import CalamineError, CalamineWorkbook, CellError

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
            grid: list[list[Any]] = load(name).to_python(
                skip_empty_area=False, preserve_errors=True
            )
    except CalamineError as error:
        raise InputError(f"it is not a readable workbook ({error})") from error

    notes = [f"read sheet {name!r} of {listing(filled)}; --sheet picks another"] * (len(filled) > 1)
    errors = [
        (i, j) for i, row in enumerate(grid) for j, c in enumerate(row) if isinstance(c, CellError)
    ]
    if errors:
        i, j = errors[0]
        notes.append(
            f"read {len(errors)} error cell(s) as missing, the first being "
            f"{grid[i][j].value} in row {i + 1}, column {j + 1} of the sheet"
        )
    for i, j in errors:
        grid[i][j] = "#N/A"

    margin = next((j for j, cells in enumerate(zip(*grid, strict=True)) if set(cells) != {""}), 0)
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        [_cell_as_text(cell, decimal) for cell in row[margin:]] for row in grid
    )
    return text.getvalue(), notes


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
