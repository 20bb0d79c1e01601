"""`read_table`: a CSV, TSV, Parquet or Excel file as a `Table`."""

import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from emvb.data.columns import Table
from emvb.data.delimited import delimited_parts
from emvb.data.memory import TOO_LARGE, require_room
from emvb.data.reading import Reading
from emvb.errors import InputError, require_path

if TYPE_CHECKING:
    from emvb.data.parquet import Parquet

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_LONGEST_NUMBER = len("-1.2345678901234567e-100,")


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
    options = {"decimal": decimal, "header": header, "skip": skip, "sheet": sheet}
    return next(read_parts(path, Reading.of(delimiter, na, encoding=encoding, **options)))


def read_parts(
    path: str | os.PathLike[str], reading: Reading, cells: int | None = None
) -> Iterator[Table]:
    """What `read_table` reads, in parts of about so many cells. A workbook is always one part."""
    file = require_path(path)
    try:
        size = file.stat().st_size
        if is_parquet(file):
            reading.refuse("Parquet", *vars(reading))
            source = open_parquet(file)
            require_room(0 if cells else source.cells)
            yield from source.parts(cells)
        elif is_workbook(file):
            reading.refuse("a workbook", "delimiter", "encoding")
            yield _sheet(file, reading)
        else:
            reading.refuse("a text file", "sheet")
            require_room(0 if cells else size / _LONGEST_NUMBER)
            yield from delimited_parts(_opener(file, reading.encoding), reading, cells)
    except UnicodeError:
        raise InputError(
            f"cannot read {path}: it is not {reading.encoding or 'UTF-8'} text: give its "
            "--encoding, such as cp1252 or utf-16"
        ) from None
    except MemoryError:
        raise InputError(f"cannot read {path}: {TOO_LARGE}") from None
    except (InputError, OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from error


def _sheet(file: Path, reading: Reading) -> Table:
    from emvb.data.workbook import sheet_as_text

    text, notes = sheet_as_text(file, reading.sheet, reading.decimal)
    table = next(delimited_parts(partial(io.StringIO, text), replace(reading, delimiter="\t")))
    return replace(table, notes=(*notes, *table.notes))


def _opener(file: Path, encoding: str | None) -> Callable[[], TextIO]:
    encoding = encoding or "utf-8-sig"
    if not file.is_file():
        # A pipe can be read only once.
        return partial(io.StringIO, file.read_text(encoding))
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    return partial(opener, file.absolute(), "rt", encoding=encoding)


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() in PARQUET or file.is_dir()


def is_workbook(file: Path) -> bool:
    return file.suffix.lower() in WORKBOOKS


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
