"""Sources read a part at a time: large files, memory-mapped arrays and Dask collections."""

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from emvb.data.columns import Table
from emvb.data.parts import Lazy, OnDask, Parts
from emvb.data.sources import join, to_table
from emvb.errors import require_count

#: A source with more cells than this is streamed, in parts of about the second number.
LARGE_CELLS, PART_CELLS = 2**24, 2**21
_TEXT_BYTES_A_CELL, _COMPRESSION = 8, 3


@dataclass(frozen=True)
class Scan:
    """A file that has not been read yet. See `scan_table`."""

    path: str | os.PathLike[str]
    options: dict[str, Any] = field(default_factory=dict)
    cells: int | None = None

    def read(self) -> Table:
        from emvb.data.files import read_table

        return read_table(self.path, **self.options)

    @property
    def is_large(self) -> bool:
        from emvb.data import files

        file = Path(self.path).expanduser()
        if not file.is_file() or file.suffix.lower() in files.WORKBOOKS:
            return False
        if self.cells is not None:
            return True
        if file.suffix.lower() in files.PARQUET:
            return files.parquet_cells(file) > LARGE_CELLS
        size = file.stat().st_size * (_COMPRESSION if file.suffix.lower() == ".gz" else 1)
        return size > _TEXT_BYTES_A_CELL * LARGE_CELLS

    def tables(self) -> Iterator[Table]:
        from emvb.data.files import read_parts

        return read_parts(self.path, self.cells or PART_CELLS, **self.options)


def scan_table(path: str | os.PathLike[str], *, cells: int | None = None, **options: Any) -> Scan:
    """A file with the options of `read_table`, to be streamed if it is large.

    Args:
        cells: Stream it whatever its size, in parts of about this many cells.
    """
    return Scan(path, options, None if cells is None else require_count("cells", cells))


def parts_of(source: Any) -> Parts[Table] | None:
    """The source as tables, if it should be streamed."""
    if isinstance(source, str | os.PathLike):
        source = Scan(source)
    if isinstance(source, Scan):
        return Lazy(source.tables) if source.is_large else None
    if isinstance(source, np.memmap) and source.size > LARGE_CELLS and source.ndim <= 2:
        return Lazy(lambda: _slices(source), costly=False)
    if hasattr(source, "__dask_graph__") and hasattr(source, "to_delayed"):
        if hasattr(source, "chunks") and source.ndim > 1:
            source = source.rechunk(dict.fromkeys(range(1, source.ndim), -1))
        import dask

        pieces = np.ravel(source.to_delayed()) if hasattr(source, "chunks") else source.to_delayed()
        sizes = dask.compute(*map(dask.delayed(len), pieces))
        filled = [piece for piece, size in zip(pieces, sizes, strict=True) if size]
        return OnDask([dask.delayed(to_table)(piece) for piece in filled or pieces[:1]])
    return None


def _slices(array: np.memmap) -> Iterator[Table]:
    """Copies, so that the mapped pages can be handed back as soon as they have been read."""
    step, mapping = max(1, PART_CELLS * len(array) // array.size), getattr(array, "_mmap", None)
    for start in range(0, len(array), step):
        piece = np.array(array[start : start + step])
        # A private map holds changes that are nowhere else.
        if mapping is not None and array.mode != "c":
            mapping.madvise(mmap.MADV_DONTNEED)
        yield to_table(piece)


def whole_units(tables: Iterator[Table], column: str) -> Iterator[Table]:
    """The same rows, cut only where the column changes."""
    held: list[Table] = []
    for table in tables:
        cells = table[column].cells
        changes = np.flatnonzero(cells[1:] != cells[:-1])
        if not len(changes):
            held.append(table)
            continue
        yield stacked([*held, table.take(slice(changes[-1] + 1))])
        held = [table.take(slice(changes[-1] + 1, None))]
    yield stacked(held)


def stacked(tables: list[Table]) -> Table:
    """Tables of one source, one below the other."""
    notes = tuple(dict.fromkeys(note for table in tables for note in table.notes))
    written = [replace(t, columns=tuple(map(_settled, t.columns))) for t in tables]
    return replace(join(written), notes=notes, decimal=tables[0].decimal, lengths=None)


def _settled(column: Any) -> Any:
    return replace(column, spell=None)
