"""`Column` and `Table`: what every source becomes before any column is given a role."""

import difflib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from emvb.arrays import Array
from emvb.data.cells import is_date, is_missing, is_number_like, to_number
from emvb.data.observed import CHUNK_CELLS
from emvb.errors import InputError

SAMPLE_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a source.

    Attributes:
        name: Its name in the source, or x0, x1, ... by position if `unnamed`.
        cells: (rows,) real numbers with NaN for missing, NumPy dates, or objects that are each
            a non-empty string or None.
        spell: Reads a file's column again as text, in which 1.1 and 1.10 differ.
    """

    name: str
    cells: Array
    unnamed: bool = False
    spell: Callable[[], Array] | None = None

    @property
    def is_numeric(self) -> bool:
        return self.cells.dtype.kind in "iuf"

    @property
    def is_whole(self) -> bool:
        """Whether the column holds numbers, none of which has a fraction."""
        return self.is_numeric and not (np.floor(self.cells) < self.cells).any()

    @property
    def is_dates(self) -> bool:
        if self.cells.dtype != object:
            return not self.is_numeric
        return 2 * self._count(is_date) > self._sample.total()

    @property
    def is_mostly_numbers(self) -> bool:
        """Whether a text column looks meant to hold numbers."""
        return 2 * self._count(is_number_like) >= max(1, self._sample.total())

    @cached_property
    def is_empty(self) -> bool:
        if self.cells.dtype.kind in "iuf" and len(self.cells) and not math.isnan(self.cells[0]):
            return False
        starts = range(0, len(self.cells), CHUNK_CELLS)
        return all(self.missing(slice(start, start + CHUNK_CELLS)).all() for start in starts)

    @cached_property
    def _sample(self) -> Counter[str]:
        """Filled cells from the whole length of a text column."""
        filled = self.cells[~self.missing()]
        spread = Counter(filled[:: 1 + len(filled) // SAMPLE_ROWS])
        return Counter({cell: times for cell, times in spread.items() if not is_missing(cell)})

    def _count(self, test: Callable[[str], bool]) -> int:
        return sum(times for cell, times in self._sample.items() if test(cell))

    @cached_property
    def coded(self) -> tuple[Array, list]:
        """Each row's index among the distinct values (-1 if missing), and those values, sorted."""
        if self.cells.dtype != object:
            distinct, codes = np.unique(self.cells, return_inverse=True)
            missing = self.missing()
            return np.where(missing, -1, codes), list(distinct[: len(distinct) - missing.any()])
        levels = sorted(set(self.cells) - {None})
        index = {None: -1} | {level: code for code, level in enumerate(levels)}
        return np.fromiter(map(index.__getitem__, self.cells), np.int64, len(self.cells)), levels

    def missing(self, rows: slice = slice(None)) -> Array:
        """Which of the rows are empty."""
        cells = self.cells[rows]
        return ~cells.astype(bool) if cells.dtype == object else np.isnan(cells)

    def as_written(self) -> "Column":
        """The column with a file's numbers as the text that they were read from."""
        if self.spell is None or not self.is_numeric:
            return self
        try:
            written = self.spell().reshape(self.cells.shape)
        except (OSError, ValueError, IndexError) as error:
            raise InputError(
                f"the file with column {self.name!r} has changed: read it again"
            ) from error
        written[self.missing()] = None
        return replace(self, cells=written)

    def take(self, rows: slice | Array) -> "Column":
        """Some of the rows."""
        spell = self.spell
        return replace(self, cells=self.cells[rows], spell=spell and (lambda: spell()[rows]))

    def parsed(self, decimal: str | None = None) -> "Column":
        """The column as numbers if every cell is one, otherwise unchanged."""
        if self.cells.dtype != object or self.first_unreadable(decimal) is not None:
            return self
        numbers = {cell: to_number(cell or "", decimal) for cell in set(self.cells)}
        return replace(
            self, cells=np.fromiter(map(numbers.get, self.cells), float, len(self.cells))
        )

    def first_unreadable(self, decimal: str | None = None) -> int | None:
        """The first row of a text column that is neither a number nor missing."""
        number = lru_cache(SAMPLE_ROWS)(lambda cell: to_number(cell or "", decimal))
        return next((i for i, cell in enumerate(self.cells) if number(cell) is None), None)

    def error(self, row: int, problem: str) -> InputError:
        """An error that names a cell, counting data rows from 1."""
        cell = self.cells[row]
        if self.missing(slice(row, row + 1))[0]:
            content = "is empty"
        else:
            content = f"holds {cell:.10g}" if self.is_numeric else f"holds {str(cell)!r}"
        return InputError(f"row {row + 1}, column {self.name!r} {content}, but {problem}")


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length with distinct names.

    Attributes:
        columns: The columns, in the source's order.
        notes: What was skipped or assumed while reading.
        decimal: The decimal mark of a text file, if known.
        matrix: The array of which the columns are views, so that it need not be copied.
        lengths: The lengths of the sequences that were joined to make the table.
        spacers: (rows,) which rows of a file are blank in every one of several columns.
        first_row: How many rows of its source come before it, if it is only a part.
        consecutive: If it is a sample, how many rows at its top are consecutive in the source.
        beside: For a part, its share of any roles that were given as one value for each row.
        categorical: The columns that are labels by their type, even if those are numbers.
    """

    columns: tuple[Column, ...]
    notes: tuple[str, ...] = ()
    decimal: str | None = None
    matrix: Array | None = None
    lengths: Array | None = None
    spacers: Array | None = None
    first_row: int = 0
    consecutive: int | None = None
    beside: Mapping[str, Column] = field(default_factory=dict)
    categorical: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.columns:
            raise InputError("the data have no columns")
        if not len(self):
            raise InputError("the data have no rows")
        require_distinct(self.names, "the data have more than one column named {}: rename one")
        first = self.columns[0]
        for column in self.columns:
            if len(column.cells) != len(first.cells):
                raise InputError(
                    f"column {column.name!r} has {len(column.cells)} rows, "
                    f"but column {first.name!r} has {len(self)}"
                )

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    def __getitem__(self, name: str) -> Column:
        if name not in self.positions:
            raise InputError(f"there is no column {name!r}{suggestion(name, self.names)}")
        return self.columns[self.positions[name]]

    def name_of(self, key: object) -> str:
        """The name that a user means: an integer is a position, unless a column is so named."""
        if str(key) in self.positions or not isinstance(key, int | np.integer):
            return str(key)
        return self.names[key] if 0 <= key < len(self.columns) else str(key)

    def take(self, rows: slice | Array) -> "Table":
        """Some of the rows, in order."""
        lengths = self.lengths
        if lengths is not None:
            _, lengths = np.unique(
                np.arange(len(lengths)).repeat(lengths)[rows], return_counts=True
            )
        return replace(
            self,
            columns=tuple(column.take(rows) for column in self.columns),
            matrix=None if self.matrix is None else self.matrix[rows],
            lengths=lengths,
            spacers=None if self.spacers is None else self.spacers[rows],
            first_row=self.first_row + ((rows.start or 0) if isinstance(rows, slice) else 0),
            beside={role: column.take(rows) for role, column in self.beside.items()},
        )

    def without_spacers(self) -> "Table":
        """The table as if its blank rows were not there, with a note if there were any."""
        if self.spacers is None or not self.spacers.any():
            return self
        notes = (*self.notes, f"left out {self.spacers.sum()} empty row(s)")
        return replace(self, notes=notes, matrix=None, spacers=None).take(~self.spacers)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    @cached_property
    def has_names(self) -> bool:
        return not all(column.unnamed for column in self.columns)


def automatic_name(position: int) -> str:
    """What a column without a name is called."""
    return f"x{position}"


def column_at(
    position: int, name: str, cells: Array, spell: Callable[[], Array] | None = None
) -> Column:
    """A column, named after its position if the name is empty."""
    return Column(name or automatic_name(position), cells, not name, spell)


def require_distinct(names: Sequence[str], message: str) -> None:
    """Raise `message`, formatted with the name, if a name is repeated."""
    if len(set(names)) < len(names):
        raise InputError(message.format(repr(Counter(names).most_common(1)[0][0])))


def listing(names: Sequence[str], most: int = 12) -> str:
    """Quoted names for a message."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def suggestion(name: str, known: Sequence[str]) -> str:
    """The end of a message about an unknown name: the near match, or else all the choices."""
    folded = {choice.casefold(): choice for choice in known}
    near = difflib.get_close_matches(name.casefold(), folded, n=1)
    return f"; did you mean {folded[near[0]]!r}?" if near else f"; there are {listing(known)}"
