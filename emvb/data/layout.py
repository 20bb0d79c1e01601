"""Where the table is in a text file: its delimiter, its header and its first and last rows."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice, pairwise
from typing import NamedTuple

from emvb.data.cells import TRUTH, decimal_mark, is_date, is_missing, is_number_like, to_number
from emvb.errors import InputError

# Commas and spaces also occur inside cells, so they lose a tie.
DELIMITERS = ("\t", ";", "|", ",", " ")
HEAD_LINES = 500
SHAPE_ROWS = 80
MOST_TITLE_ROWS = 30

_DECIMAL_COMMA = re.compile(r"[-+−]?(\d+|\d{1,3}(\.\d{3})+(?=,))(,\d+)?([eE][-+]?\d+)?")
_THOUSANDS_DOT = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_COMMENT = re.compile(r"#(?!N/A)\s*\S|sep=")
# What NumPy puts before a header, as opposed to the names "#" and "# of cases".
_MARKER = re.compile(r"^# +(?![ ,;|\t]|of )")
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)


class Row(NamedTuple):
    """A row's cells without their padding, and its lines, counted from 1.

    Attributes:
        text: Its first line as written.
        marked: Whether it starts with "# ", which is not part of the first cell.
    """

    cells: list[str]
    filled: list[str]
    line: int
    last_line: int
    text: str
    marked: bool

    @property
    def is_comment(self) -> bool:
        return self.marked or _COMMENT.match(self.cells[0]) is not None

    @property
    def has_values(self) -> bool:
        return any(map(_is_value, self.cells))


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


def _rows(lines: Sequence[str], delimiter: str, skip: int = 0) -> Iterator[Row]:
    """The rows of some lines that follow `skip` others, split only as they are asked for."""
    unmarked = (_MARKER.sub("", line, 1) if line[:2] == "# " else line for line in lines)
    reader = csv.reader(unmarked, delimiter=delimiter, skipinitialspace=True)
    start = 0
    try:
        for padded in reader:
            cells, text = list(map(str.strip, padded)), lines[start]
            filled, marked = list(filter(None, cells)), text[0] == "#" and bool(_MARKER.match(text))
            yield Row(cells, filled, skip + start + 1, skip + reader.line_num, text, marked)
            start = reader.line_num
    except csv.Error:
        line = skip + start + 1
        raise InputError(f"line {line} is too long, or opens a quote that is not closed") from None


def _head(lines: Sequence[str], delimiter: str, skip: int = 0) -> list[Row]:
    """Enough rows to show the table's shape, however many comments come first."""
    above = next((i for i, line in enumerate(lines) if line[0] not in "#\n"), 0)
    return list(islice(_rows(lines, delimiter, skip), above + SHAPE_ROWS))


def _commonest(counts: Iterable[int]) -> int:
    return Counter(counts).most_common(1)[0][0]


def _find_delimiter(
    lines: Sequence[str], head_at: Callable[[str], list[Row]], decimal: str | None
) -> str:
    """The delimiter that splits the top rows most evenly; a tab if there is only one column."""
    text = "".join(lines)
    if declared := re.match(r"sep=(.)\n", text):
        return declared[1]
    evenness: dict[str, float] = {}
    for delimiter in filter(text.__contains__, DELIMITERS):
        if delimiter == " " and evenness:
            break
        head = [row for row in head_at(delimiter) if row.filled and not row.marked]
        widths = Counter(len(row.cells) for row in head if len(row.cells) > 1)
        if 2 * widths.total() < len(head) or not widths:
            continue
        if delimiter == "," and not evenness and _is_one_column(head, decimal):
            break
        if delimiter != " " or _has_several_numbers(head[-1]):
            evenness[delimiter] = max(widths.values()) / len(head)
    return max(evenness, key=evenness.__getitem__, default="\t")


def find_layout(
    stream: Iterable[str],
    delimiter: str | None,
    decimal: str | None,
    header: bool | None,
    skip: int | None,
) -> Layout:
    """Find the table in a text, going by its first lines. The options are `read_table`'s."""
    skipped = skip or 0
    lines = list(islice(stream, skipped, skipped + HEAD_LINES))
    if "\ufeff" in (text := "".join(lines)):
        lines = list(filter(None, (line.removeprefix("\ufeff") for line in lines)))
    if "\0" in text:
        raise InputError("this is not plain text; if it is UTF-16, give --encoding utf-16")
    head_at = cache(partial(_head, lines, skip=skipped))
    delimiter = delimiter or _find_delimiter(lines, head_at, decimal)
    if delimiter == " ":
        lines = [line.strip(" \n") + "\n" for line in lines]
    head = _head(lines, delimiter, skipped) if delimiter == " " else head_at(delimiter)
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
        decimal = _find_decimal(lines[above - skipped :], delimiter, above)
        if decimal == "," and width == 1:
            notes.append("read one column with decimal commas; for two, give --delimiter ,")
    numeric = (j for j, cell in enumerate(body[0].cells) if to_number(cell, decimal) is not None)
    return Layout(delimiter, decimal, names, above, tuple(notes), tuple(numeric))


def _is_value(cell: str) -> bool:
    return is_number_like(cell) or is_date(cell) or cell.lower() in TRUTH


def _has_several_numbers(row: Row) -> bool:
    """Whether a row split at spaces looks like columns, and not like words or 1 234."""
    numbers = [cell for cell in row.cells if is_number_like(cell)]
    return (
        len(numbers) > 1 and to_number(" ".join(row.filled), decimal_mark(numbers) or ".") is None
    )


def _is_one_column(head: Sequence[Row], decimal: str | None) -> bool:
    """Whether the commas in the rows are decimal commas."""
    lines = [row.text.strip() for row in head]
    numeric = [bool(_DECIMAL_COMMA.fullmatch(line)) for line in lines]
    if True not in numeric or decimal == ".":
        return False
    top = numeric.index(True)
    if 10 * sum(numeric) < 9 * sum(not is_missing(line) for line in lines[top:]):
        return False
    if top:
        return len(head[top - 1].cells) == 1
    if decimal is None and all(len(row.cells) == 2 for row in head):
        raise InputError(
            f"line {head[0].line} holds {lines[0]!r}, which may be two columns or one with a "
            "decimal comma: give --delimiter , or --decimal ,"
        )
    return True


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
        if len(above.filled) >= usual and all(map(_is_value, above.filled)):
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
    if not first or _is_value(first) or is_missing(first):
        return False
    return len(row.filled) < usual and (len(row.filled) == 1 or len(row.cells) < usual - 1)


def _above_values(first: Row, below: Sequence[Row]) -> list[str]:
    """The cells of `first` that stand above a column of numbers or dates."""
    cells = []
    for position, cell in enumerate(first.cells):
        column = [row.cells[position] for row in below[:20] if position < len(row.cells)]
        present = [value for value in column if not is_missing(value)]
        if not is_missing(cell) and 2 * sum(map(_is_value, present)) > len(present):
            cells.append(cell)
    return cells


def _is_header(first: Row, below: Sequence[Row]) -> bool:
    if not first.has_values:
        return not all(map(is_missing, first.cells))
    cells = _above_values(first, below)
    if not (values := [cell for cell in cells if _is_value(cell)]):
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
        cells = next(_rows([line], delimiter)).filled
        words = [cell for cell in cells if not _is_value(cell) and not is_missing(cell)]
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


def _find_decimal(lines: Sequence[str], delimiter: str, above: int) -> str | None:
    text = "".join(lines)
    if "." not in text and ("," not in text or (delimiter == "," and '"' not in text)):
        return None
    cells = (cell for row in _rows(lines, delimiter, above) for cell in row.filled)
    decimal = decimal_mark(cell for cell in cells if "." in cell or "," in cell)
    # Semicolons come from the countries that write a thousand as 1.000.
    if decimal is None and delimiter == ";":
        for row in _rows(lines, delimiter, above):
            for cell in filter(_THOUSANDS_DOT.fullmatch, row.cells):
                raise InputError(
                    f"line {row.line} holds {cell!r}, in which the dot may mark decimals or "
                    "thousands: give --decimal . or --decimal ,"
                )
    return decimal
