"""Delimited text as a `Table`."""

import csv
import io
import math
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, islice
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from emvb.arrays import Array
from emvb.data.arrow import collect, in_threads
from emvb.data.cells import MISSING_LABELS, MISSING_NUMBERS, to_number
from emvb.data.columns import Table
from emvb.data.layout import Layout, find_layout, ragged, without_footer
from emvb.data.reading import Reading
from emvb.errors import InputError

BLOCK_CHARACTERS = 2**20
MOST_CELL_LINES = 1000
_CHARACTERS_A_CELL, _FOOTER_CHARACTERS = 8, 500

type Blocks = Callable[[], Iterator[str]]


def delimited_parts(
    open_text: Callable[[], TextIO], reading: Reading, cells: int | None = None
) -> Iterator[Table]:
    """The table in a text that can be opened repeatedly, whole or in parts of about `cells`."""
    with open_text() as stream:
        layout = find_layout(stream, reading)
    body = Body(open_text, layout, reading.na)
    if cells is None:
        yield _table(body, body.blocks)
        return
    characters = max(_CHARACTERS_A_CELL * cells, _FOOTER_CHARACTERS)
    size = min(body.block_size, characters)
    for some in batched(filter(None, body.blocks(size)), characters // size):
        yield _table(body, partial(iter, some), is_whole=False)


def _table(body: "Body", blocks: Blocks, is_whole: bool = True) -> Table:
    layout, na = body.layout, body.na
    try:
        table = collect(
            partial(body.scan, blocks), layout.names, {*MISSING_LABELS, *na}, layout.decimal
        )
    except (pa.ArrowInvalid, csv.Error) as error:
        raise body.explain() from error

    # A code such as -999 is missing however it is written: -999.0, or with padding.
    numeric = [column.cells for column in table.columns if column.is_numeric]
    if codes := [code for cell in na if (code := to_number(cell, layout.decimal)) is not None]:
        for cells in numeric:
            cells[np.isin(cells, codes)] = np.nan

    notes, spacers = [*layout.notes, *body.footnotes], None
    empty = _empty_rows(table)
    # Only rows of bare delimiters may be spacers; NA, or a gap in a lone column, is an observation.
    if empty.any() and body.has_bare_delimiters(blocks):
        spacers = empty
    elif empty.any():
        notes.append(
            f"kept {empty.sum()} row(s) without values as missing, the first at row "
            f"{empty.argmax() + 1}"
        )
    totals = [cells for cells in numeric if math.isfinite(cells[-1])]
    if is_whole and totals and all(map(_ends_in_total, totals)):
        notes.append("the last row is the sum of those above it; if it is a total, remove it")
    return replace(table, notes=tuple(notes), spacers=spacers)


def _empty_rows(table: Table) -> Array:
    empty = np.ones(len(table), dtype=bool)
    for column in sorted(table.columns, key=lambda column: not column.is_numeric):
        empty &= column.missing()
        if not empty.any():
            break
    return empty


@dataclass
class Body:
    """The data rows of a text, of which only a few blocks are in memory at a time.

    Attributes:
        footnotes: What the last scan left out below the table.
    """

    open_text: Callable[[], TextIO]
    layout: Layout
    na: Collection[str]
    footnotes: list[str] = field(default_factory=list)

    @property
    def block_size(self) -> int:
        return max(BLOCK_CHARACTERS, 2000 * len(self.layout.names))

    def scan(self, blocks: Blocks, as_text: Sequence[int] | None) -> Iterator[pa.RecordBatch]:
        """Parse the blocks on several threads. See `emvb.data.arrow.Batches`."""
        keys = [str(position) for position in as_text or ()]
        conversion = partial(
            pyarrow.csv.ConvertOptions,
            include_columns=keys,
            null_values=[*MISSING_LABELS, *MISSING_NUMBERS, *self.na],
            true_values=["true", "True", "TRUE"],
            false_values=["false", "False", "FALSE"],
            decimal_point=self.layout.decimal or ".",
        )
        numeric = dict.fromkeys(map(str, self.layout.numeric), pa.float64())

        def parse(block: str) -> pa.Table:
            # Working out each column's type takes longer than parsing a block of a wide table.
            if numeric and not keys:
                with suppress(pa.ArrowInvalid):
                    return self._parse(block, conversion(column_types=numeric.copy()))
                numeric.clear()
            return self._parse(block, conversion(column_types=dict.fromkeys(keys, pa.string())))

        for parsed in in_threads(parse, filter(None, blocks())):
            yield from parsed.to_batches()

    def has_bare_delimiters(self, blocks: Blocks) -> bool:
        """Whether some row consists of delimiters alone."""
        delimiter = re.escape(self.layout.delimiter)
        bare = re.compile(f"\n{delimiter}[{delimiter} ]*\n")
        return any(bare.search(f"\n{block}") for block in blocks())

    def explain(self) -> InputError:
        """Find, in the user's own line numbers, the row that could not be parsed."""
        lines = (line for block in self.blocks() for line in io.StringIO(block))
        reader = csv.reader(lines, delimiter=self.layout.delimiter, strict=True)
        line, width = self.layout.lines_above + 1, len(self.layout.names)
        try:
            for cells in reader:
                if cells and len(cells) != width:
                    return ragged(line, len(cells), width)
                line = self.layout.lines_above + reader.line_num + 1
        except csv.Error:
            return InputError(f'line {line} has a quote (") that does not end with its cell')
        return InputError(f"its cells cannot be split at {self.layout.delimiter!r}")

    def blocks(self, size: int | None = None) -> Iterator[str]:
        """Whole rows without padding, and without the footer."""
        delimiter, width = self.layout.delimiter, len(self.layout.names)
        size = size or self.block_size
        with self.open_text() as stream:
            deque(islice(iter(stream.readline, ""), self.layout.lines_above), maxlen=0)
            block = _read_rows(stream, size)
            while len(following := _read_rows(stream, size)) >= size:
                yield _unpadded(block, delimiter)
                block = following
        last, self.footnotes = without_footer(block + following, delimiter, width)
        yield _unpadded(last, delimiter)

    def _parse(self, block: str, conversion: pyarrow.csv.ConvertOptions) -> pa.Table:
        encoded, width = block.encode(), len(self.layout.names)
        rows = pyarrow.csv.read_csv(
            pa.py_buffer(encoded),
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(width))),
                block_size=len(encoded) + 1,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.layout.delimiter,
                newlines_in_values='"' in block,
                ignore_empty_lines=width > 1,
            ),
            conversion,
        )
        # pyarrow lets an unclosed quote swallow the rows below it, which a strict reader refuses.
        if '"' in block and len(rows) < block.count("\n") + (block[-1] != "\n"):
            deque(csv.reader(io.StringIO(block), delimiter=self.layout.delimiter, strict=True), 0)
        return rows


def _read_rows(stream: TextIO, size: int) -> str:
    """At least `size` characters if there are so many, up to a line's end outside quotes."""
    parts = [stream.read(size) + stream.readline()]
    quotes = parts[0].count('"') if '"' in parts[0] else 0
    # A stray mark, as in 5'11", is never closed, so the search has to end.
    while quotes % 2 and len(parts) < MOST_CELL_LINES and (line := stream.readline()):
        parts.append(line)
        quotes += line.count('"')
    return "".join(parts)


def _unpadded(text: str, delimiter: str) -> str:
    """The text without the spaces that pyarrow would take for cells or that would hide a quote."""
    if " " not in text:
        return text
    text = text.lstrip(" ")
    text = re.sub(r"\n +", "\n", text) if "\n " in text else text
    if delimiter == " ":
        return re.sub(r" +(?= |\n|\Z)", "", text) if "  " in text or " \n" in f"{text}\n" else text
    return re.sub(f'({re.escape(delimiter)}) +"', r'\1"', text) if '"' in text else text


def _ends_in_total(cells: Array) -> bool:
    terms, last = cells[:-1], cells[-1]
    with np.errstate(all="ignore"):
        if not math.isfinite(total := terms.sum()):
            total = (terms := terms[np.isfinite(terms)]).sum()
    return bool(abs(total - last) <= 1e-5 * abs(last) and np.count_nonzero(terms) > 2)
