"""What a cell of text means: a number, a date, or nothing."""

import math
import re
from collections.abc import Iterable
from itertools import islice

# "None", "-" and "?" can be answers in a column of labels, so they are missing only among numbers.
MISSING_LABELS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", r"\N"})
MISSING_NUMBERS = frozenset(
    {label.lower() for label in MISSING_LABELS}
    | {"n.a.", "none", "missing", "-", "--", "–", "—", ".", "?"}
)
TRUTH = {"false": 0.0, "true": 1.0}
LARGEST_EXACT_INTEGER = 2**53

_GROUPED = {
    decimal: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{marks}'’\s]\d{{3}})+([{decimal}]\d*)?")
    for decimal, marks in {".": ",", ",": "."}.items()
}
_NUMBER_LIKE = re.compile(r"[-+−(<>≤≥~$€£¥'\s]*[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[-%$€£¥)*\s]*")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)|\d{4}-\d\d)([T ]\d.*)?"
    r"|\d\d?:\d\d(:.*)?"
)


def to_number(cell: str, decimal: str | None = None) -> float | None:
    """The cell's value: NaN if it is missing, None if it is not a number.

    Thousands separators are read only once the decimal mark is known, as 1,234 depends on it.
    """
    cell = cell.strip().replace("−", "-")
    if cell.lower() in MISSING_NUMBERS:
        return math.nan
    if decimal and _GROUPED[decimal].fullmatch(cell):
        cell = re.sub(rf"[^-\d{decimal}]", "", cell)
    # float() would read the label 2024_01 as 202401.
    if "_" in cell or (decimal == "," and "." in cell):
        return None
    try:
        return float(cell.replace(decimal or ".", "."))
    except ValueError:
        return None


def is_missing(cell: str) -> bool:
    """Whether the cell would be missing in a column of numbers."""
    return cell.strip().lower() in MISSING_NUMBERS


def is_date(cell: str) -> bool:
    """Whether the cell is a date or a time of day, written in digits."""
    return _DATE.fullmatch(cell) is not None


def is_number_like(cell: str) -> bool:
    """Whether a person would call the cell a number, as 1,234 or 12% are, readable or not."""
    if is_missing(cell) or is_date(cell):
        return False
    return to_number(cell) is not None or _NUMBER_LIKE.fullmatch(cell) is not None


def is_value(cell: str) -> bool:
    """Whether the cell looks like data, and not like a name: a number, a date, true or false."""
    return is_number_like(cell) or is_date(cell) or cell.lower() in TRUTH


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark under which more of the first telling cells are numbers, or None."""
    votes = ((to_number(c, ".") is None) - (to_number(c, ",") is None) for c in cells)
    lead = sum(islice(filter(None, votes), 15))
    return None if lead == 0 else "," if lead > 0 else "."
