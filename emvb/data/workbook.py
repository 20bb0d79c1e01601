"""A sheet of an Excel or OpenDocument workbook as tab-separated text.

Sheets have titles, totals and blank rows just as text files do, so one reader serves both.
"""

import csv
import io
from functools import cache, partial
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError

from emvb.data.columns import listing, suggestion
from emvb.errors import InputError


def sheet_as_text(
    file: Path, sheet: str | int | None, decimal: str | None
) -> tuple[str, list[str]]:
    """The text of the sheet that is asked for, or of the first with numbers, and notes on it."""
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
        f"{cell.value} in row {i}, column {j}"
        for i, row in enumerate(grid, 1)
        for j, cell in enumerate(row, 1)
        if isinstance(cell, CellError)
    ]
    if errors:
        notes.append(
            f"read {len(errors)} error cell(s) as missing, the first being {errors[0]} of the sheet"
        )

    cells = [[_cell_as_text(cell, decimal) for cell in row] for row in grid]
    margin = next((j for j, column in enumerate(zip(*cells, strict=True)) if any(column)), 0)
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(row[margin:] for row in cells)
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
    return "#N/A" if isinstance(cell, CellError) else str(cell)
