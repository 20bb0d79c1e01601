"""How a text file writes its cells: the delimiter between them, and its decimal mark."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from emvb.data.cells import decimal_mark, is_missing, is_number_like, is_value, to_number
from emvb.errors import InputError

# Commas and spaces also occur inside cells, so they lose a tie.
DELIMITERS = ("\t", ";", "|", ",", " ")
SHAPE_ROWS = 80

_DECIMAL_COMMA = re.compile(r"[-+−]?(\d+|\d{1,3}(\.\d{3})+(?=,))(,\d+)?([eE][-+]?\d+)?")
_THOUSANDS_DOT = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_COMMENT = re.compile(r"#(?!N/A)\s*\S|sep=")
# What NumPy puts before a header, as opposed to the names "#" and "# of cases".
_MARKER = re.compile(r"^# +(?![ ,;|\t]|of )")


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
        return any(map(is_value, self.cells))


def split_rows(lines: Sequence[str], delimiter: str, skip: int = 0) -> Iterator[Row]:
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


def top_rows(lines: Sequence[str], delimiter: str, skip: int = 0) -> list[Row]:
    """Enough rows to show the table's shape, however many comments come first."""
    above = next((i for i, line in enumerate(lines) if line[0] not in "#\n"), 0)
    return list(islice(split_rows(lines, delimiter, skip), above + SHAPE_ROWS))


def find_delimiter(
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


def find_decimal(lines: Sequence[str], delimiter: str, above: int) -> str | None:
    """The decimal mark in some data lines, which have `above` lines before them, if any shows."""
    text = "".join(lines)
    if "." not in text and ("," not in text or (delimiter == "," and '"' not in text)):
        return None
    cells = (cell for row in split_rows(lines, delimiter, above) for cell in row.filled)
    decimal = decimal_mark(cell for cell in cells if "." in cell or "," in cell)
    # Semicolons come from the countries that write a thousand as 1.000.
    if decimal is None and delimiter == ";":
        for row in split_rows(lines, delimiter, above):
            for cell in filter(_THOUSANDS_DOT.fullmatch, row.cells):
                raise InputError(
                    f"line {row.line} holds {cell!r}, in which the dot may mark decimals or "
                    "thousands: give --decimal . or --decimal ,"
                )
    return decimal
