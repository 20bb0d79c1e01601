"""`read_table`: a CSV, TSV, Parquet or Excel file as a `Table`."""

import csv
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from emvb.data.columns import Table, listing, suggestion
from emvb.data.delimited import delimited_parts
from emvb.data.memory import TOO_LARGE, require_room
from emvb.errors import InputError

if TYPE_CHECKING:
    from emvb.data.parquet import Parquet

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_LONGEST_NUMBER = len("-1.2345678901234567e-100,")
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
        path: A Parquet file or a workbook, going by its suffix, or a folder of Parquet files;
            otherwise text, gzipped if .gz.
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
        file.stat()
        if is_parquet(file):
            _refuse("Parquet", delimiter=delimiter, decimal=decimal, header=header, skip=skip)
            _refuse("Parquet", sheet=sheet, encoding=encoding, na=missing or None)
            source = open_parquet(file)
            require_room(0 if cells else source.cells)
            yield from source.parts(cells)
        elif suffix in WORKBOOKS:
            _refuse("a workbook", delimiter=delimiter, encoding=encoding)
            text, notes = _sheet_as_text(file, sheet, decimal)
            table = next(
                delimited_parts(
                    partial(io.StringIO, text), "\t", decimal, header, skip, missing, None
                )
            )
            yield replace(table, notes=(*notes, *table.notes))
        else:
            _refuse("a text file", sheet=sheet)
            require_room(0 if cells else file.stat().st_size / _LONGEST_NUMBER)
            opener = _opener(file, encoding)
            yield from delimited_parts(opener, delimiter, decimal, header, skip, missing, cells)
    except UnicodeError:
        raise InputError(
            f"cannot read {path}: it is not {encoding or 'UTF-8'} text: give its --encoding, "
            "such as cp1252 or utf-16"
        ) from None
    except MemoryError:
        raise InputError(f"cannot read {path}: {TOO_LARGE}") from None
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


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() in PARQUET or file.is_dir()


def files_of(file: Path) -> list[Path]:
    """The file itself, or the Parquet files under a folder."""
    if not file.is_dir():
        return [file]
    from emvb.data.parquet import members

    return members(file, PARQUET)


def open_parquet(file: Path) -> "Parquet":
    from emvb.data.parquet import Parquet

    if not (files := files_of(file := file.absolute())):
        raise InputError("it is a folder, and holds no Parquet files")
    return Parquet.of(file, files)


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
