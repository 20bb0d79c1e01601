"""Where the table is in a text file: below any titles, under its header, and above any totals."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice, pairwise

from emvb.data.cells import is_missing, is_value, to_number
from emvb.data.dialect import Row, find_decimal, find_delimiter, split_rows, top_rows
from emvb.data.reading import Reading
from emvb.errors import InputError

HEAD_LINES = 500
MOST_TITLE_ROWS = 30

_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """How to read the data rows of a text.

    Attributes:
        names: A name for each column, empty where it has none.
        lines_above: The number of lines before the first data row.
        numeric: The positions of the columns that start with a number.
    """

    delimiter: str
    decimal: str | None
    names: tuple[str, ...]
    lines_above: int
    notes: tuple[str, ...]
    numeric: tuple[int, ...]


def _commonest(counts: Iterable[int]) -> int:
    return Counter(counts).most_common(1)[0][0]


def find_layout(stream: Iterable[str], reading: Reading) -> Layout:
    """Find the table in a text, going by its first lines."""
    delimiter, decimal = reading.delimiter, reading.decimal
    header, skip = reading.header, reading.skip
    skipped = skip or 0
    lines = list(islice(stream, skipped, skipped + HEAD_LINES))
    if "\ufeff" in (text := "".join(lines)):
        lines = list(filter(None, (line.removeprefix("\ufeff") for line in lines)))
    if "\0" in text:
        raise InputError("this is not plain text; if it is UTF-16, give --encoding utf-16")
    head_at = cache(partial(top_rows, lines, skip=skipped))
    delimiter = delimiter or find_delimiter(lines, head_at, decimal)
    if delimiter == " ":
        lines = [line.strip(" \n") + "\n" for line in lines]
    head = top_rows(lines, delimiter, skipped) if delimiter == " " else head_at(delimiter)
    if not any(row.filled for row in head):
        raise InputError("there are no rows" + (f" after the first {skip} lines" if skip else ""))

    notes = []
    top = _first_filled(head) if skip is not None else _below_titles(head)
    if titles := [" ".join(row.filled) for row in head[:top] if row.filled]:
        notes.append(
            f"skipped {head[top].line - 1} line(s) above the table, from {titles[0][:60]!r} on; "
            "--skip sets how many"
        )
    first, below = head[top], [row for row in head[top + 1 :] if row.filled]
    if header is None and not (header := _is_header(first, below)):
        if titles and head[top - 1].filled and not head[top - 1].is_comment:
            raise InputError(
                f"line {head[top - 1].line} has fewer cells than the rows below it: if it is a "
                f"title, give --skip {first.line - 1}; if it is the header, check the --delimiter, "
                "and that numbers with commas in them are quoted"
            )
        notes.append(
            f"found no header, so the columns are x0, x1, ...; if line {first.line} names them, "
            "give --header"
        )
    elif header and not any(row.has_values for row in (first, *below)):
        notes.append(f"took line {first.line} for the header; if it is data, give --no-header")
    body = below if header else [first, *below]
    if not body:
        raise InputError("there are no rows below the header")

    width = _commonest(len(row.cells) for row in body)
    names = _names(first, body, width, delimiter) if header else ("",) * width
    above = first.last_line if header else first.line - 1
    if decimal is None:
        decimal = find_decimal(lines[above - skipped :], delimiter, above)
        if decimal == "," and width == 1:
            notes.append("read one column with decimal commas; for two, give --delimiter ,")
    numeric = (j for j, cell in enumerate(body[0].cells) if to_number(cell, decimal) is not None)
    return Layout(delimiter, decimal, names, above, tuple(notes), tuple(numeric))


def _first_filled(head: Sequence[Row]) -> int:
    return next(i for i, row in enumerate(head) if row.filled)


def _below_titles(head: Sequence[Row]) -> int:
    """The index of the table's first row, header or not."""
    top = _first_filled(head)
    filled = [row for row in head if row.filled and not row.is_comment] or [head[top]]
    usual = _commonest(len(row.filled) for row in filled[len(filled) // 2 :])

    last_blank = max((i for i, row in enumerate(head) if not row.filled), default=0)
    for i in range(top + 1, min(len(head) - 2, MOST_TITLE_ROWS, last_blank + 1)):
        above, blank, names = head[i - 1 : i + 2]
        if len(above.filled) >= usual and all(map(is_value, above.filled)):
            break
        # A blank line parts the header from a preamble, however wide that is.
        is_parted = not blank.filled and len(names.filled) >= usual - 1
        if is_parted and not names.has_values and _above_values(names, head[i + 2 :]):
            return i + 1

    for i, row in enumerate(head[top:-1], top):
        if row.filled and not _is_title(row, head[i + 1], usual):
            return i
    return top


def _is_title(row: Row, following: Row, usual: int) -> bool:
    """Whether a row is a comment, or text in the first cells of a much wider table."""
    first = row.cells[0]
    # NumPy writes the header itself as a comment, directly above the values.
    if row.marked:
        return len(row.filled) != usual or row.has_values or not following.has_values
    if row.is_comment:
        return len(row.filled) != usual or (usual == 1 and not following.has_values)
    if not first or is_value(first) or is_missing(first):
        return False
    return len(row.filled) < usual and (len(row.filled) == 1 or len(row.cells) < usual - 1)


def _above_values(first: Row, below: Sequence[Row]) -> list[str]:
    """The cells of `first` that stand above a column of numbers or dates."""
    cells = []
    for position, cell in enumerate(first.cells):
        column = [row.cells[position] for row in below[:20] if position < len(row.cells)]
        present = [value for value in column if not is_missing(value)]
        if not is_missing(cell) and 2 * sum(map(is_value, present)) > len(present):
            cells.append(cell)
    return cells


def _is_header(first: Row, below: Sequence[Row]) -> bool:
    if not first.has_values:
        return not all(map(is_missing, first.cells))
    cells = _above_values(first, below)
    # A vocabulary has a few numbers among its words.
    if len(values := [cell for cell in cells if is_value(cell)]) <= len(cells) // 10:
        return bool(cells)
    # Columns are often named 0, 1, 2 or 2019, 2020, 2021.
    counts = len(values) > 1 and all(map(str.isdecimal, values))
    counts = counts and all(int(b) - int(a) == 1 for a, b in pairwise(values))
    if counts or len(values) < len(cells):
        raise InputError(
            f"line {first.line} ({', '.join(first.cells[:6])}) may be names or data: "
            "give --header or --no-header"
        )
    return False


def _names(header: Row, body: Sequence[Row], width: int, delimiter: str) -> tuple[str, ...]:
    """The header's cells, lined up with data rows of `width` cells."""
    names = header.cells
    if not any(names[width:]) and not any(any(row.cells[len(names) :]) for row in body):
        return (*names, *[""] * width)[:width]
    # R's write.table gives the row names no header. With commas, a decimal comma is likelier.
    distinct = len({row.cells[0] for row in body}) == len(body)
    if len(names) == width - 1 and distinct and delimiter != ",":
        return ("", *names)
    odd = next(row for row in body if len(row.cells) != len(names))
    raise ragged(odd.line, len(odd.cells), len(names))


def ragged(line: int, cells: int, width: int) -> InputError:
    """The error for a row of the wrong length."""
    return InputError(
        f"line {line} has {cells} cell(s), but the table has {width} column(s): "
        "correct or remove the line, or give the right --delimiter or --skip"
    )


def without_footer(text: str, delimiter: str, width: int) -> tuple[str, list[str]]:
    """The last rows of a table without the totals and blank lines below them, and notes."""
    end, notes = len(text), []
    while end:
        begin = text.rfind("\n", 0, end - 1) + 1
        line = text[begin:end]
        cells = next(split_rows([line], delimiter)).filled
        words = [cell for cell in cells if not is_value(cell) and not is_missing(cell)]
        if len(words) == 1 and _is_summary(words[0], text, begin) and len(cells) > 1:
            notes.append(f"left out the summary row at the end, {line.strip()[:60]!r}")
        elif line.strip(f"{delimiter} \n"):
            break
        elif width == 1 or delimiter in line:
            notes.append("left out the empty rows at the end")
        end = begin
    return text[:end], list(dict.fromkeys(notes))


def _is_summary(word: str, text: str, end: int) -> bool:
    # A word such as "average" that other rows hold too is one of the column's labels.
    return _SUMMARY.fullmatch(word) is not None and text.find(word, 0, end) < 0
