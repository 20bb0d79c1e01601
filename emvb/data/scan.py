"""Sources read a part at a time: large files, memory-mapped arrays and Dask collections."""

import mmap
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.data.columns import Column, Table
from emvb.data.parts import Lazy, OnDask, Parts
from emvb.data.reading import Reading
from emvb.data.roles import miscounted
from emvb.data.sources import to_table
from emvb.data.values import to_cells
from emvb.errors import InputError, require_count, require_path

#: A source with more cells than this is streamed, in parts of about the second number.
LARGE_CELLS, PART_CELLS = 2**24, 2**21
_TEXT_BYTES_A_CELL, _COMPRESSION = 8, 3


@dataclass(frozen=True)
class Scan:
    """A file that has not been read yet. See `scan_table`."""

    path: Path
    reading: Reading
    cells: int | None = None

    def read(self) -> Table:
        from emvb.data.files import read_parts

        return next(read_parts(self.path, self.reading))

    @property
    def is_large(self) -> bool:
        from emvb.data import files

        file = self.path
        if not (file.is_file() or file.is_dir()) or files.is_workbook(file):
            return False
        if self.cells is not None:
            return True
        if files.is_parquet(file):
            try:
                return files.open_parquet(file).cells > LARGE_CELLS
            except (InputError, OSError):  # Reading it will say why.
                return False
        size = file.stat().st_size * (_COMPRESSION if file.suffix.lower() == ".gz" else 1)
        return size > _TEXT_BYTES_A_CELL * LARGE_CELLS

    @property
    def stamp(self) -> list[tuple[int, int]]:
        """What changes if the file is written to."""
        from emvb.data.files import files_of

        try:
            found = [file.stat() for file in files_of(self.path)]
        except OSError:
            return []
        return [(each.st_size, each.st_mtime_ns) for each in found]

    def tables(self, stamp: list[tuple[int, int]]) -> Iterator[Table]:
        """The parts, provided that the file keeps its `stamp`."""
        from emvb.data.files import read_parts

        def require_unchanged() -> None:
            if self.stamp != stamp:
                raise InputError(f"{self.path} changed while it was being read; use a copy of it")

        require_unchanged()
        try:
            yield from read_parts(self.path, self.reading, self.cells or PART_CELLS)
        except InputError:
            require_unchanged()
            raise
        require_unchanged()


def scan_table(path: str | os.PathLike[str], *, cells: int | None = None, **options: Any) -> Scan:
    """A file with the options of `read_table`, to be streamed if it is large.

    Args:
        cells: Stream it whatever its size, in parts of about this many cells.
    """
    cells = None if cells is None else require_count("cells", cells)
    return Scan(require_path(path), Reading.of(**options), cells)


def parts_of(source: Any, sequences: bool = False, spacers: bool = True) -> Parts[Table] | None:
    """The source as tables that know their `first_row`, if it should be streamed.

    Args:
        sequences: Whether an array may be (sequences, rows, columns).
        spacers: Whether a file's blank rows are kept.
    """
    if isinstance(source, str | os.PathLike):
        source = scan_table(source)
    if isinstance(source, Scan) and source.is_large:
        tables = Lazy(partial(source.tables, source.stamp))
        return (tables if spacers else tables.through(_without_spacers)).through(_numbered)
    if isinstance(source, np.memmap) and source.size > LARGE_CELLS:
        return Lazy(lambda: _numbered(_slices(source, sequences)), costly=False)
    return _partitions(source, sequences) if _is_dask(source) else None


def _is_dask(source: Any) -> bool:
    return hasattr(type(source), "to_delayed")


def _without_spacers(tables: Iterator[Table]) -> Iterator[Table]:
    return (t.without_spacers() for t in tables if t.spacers is None or not t.spacers.all())


def _numbered(tables: Iterator[Table]) -> Iterator[Table]:
    before = 0
    for table in tables:
        yield replace(table, first_row=before)
        before += len(table)


def _slices(array: np.memmap, sequences: bool) -> Iterator[Table]:
    step = max(1, PART_CELLS * len(array) // array.size)
    for start in range(0, len(array), step):
        yield to_table(_copied(array[start : start + step]), sequences)


def _copied(piece: Any) -> Array:
    """A copy, so that any mapped pages can be handed back as soon as they have been read."""
    copy = np.array(piece, order="F" if piece.ndim == 2 else "C")
    # A private map holds changes that are nowhere else.
    if (mapping := getattr(piece, "_mmap", None)) is not None and piece.mode != "c":
        mapping.madvise(mmap.MADV_DONTNEED)
    return copy


def _partitions(source: Any, sequences: bool) -> OnDask[Table]:
    import dask

    if hasattr(source, "chunks"):
        source = source.rechunk(dict.fromkeys(range(1, source.ndim), -1))
        pieces, sizes = np.ravel(source.to_delayed()), source.chunks[0] if source.ndim else [1]
    else:
        pieces, sizes = source.to_delayed(), [np.nan]
    if np.isnan(sizes).any():
        sizes = dask.compute(*map(dask.delayed(len), pieces))
    starts = np.cumsum([0, *sizes[:-1]]) * (source.shape[1] if source.ndim == 3 else 1)
    tables = [
        dask.delayed(_partition)(piece, sequences, int(start))
        for piece, size, start in zip(pieces, sizes, starts, strict=True)
        if size or not any(sizes)
    ]
    return OnDask(tables)


def _partition(piece: Any, sequences: bool, first_row: int) -> Table:
    return replace(to_table(piece, sequences), first_row=first_row)


def with_role(tables: Parts[Table], role: str, given: Any) -> Parts[Table]:
    """The tables, each with its share of one value for each row of the source `beside` it."""
    if _is_dask(given):
        given = given if hasattr(given, "chunks") else given.to_dask_array()
        given = given.copy().compute_chunk_sizes() if np.isnan(given.size) else given
    if not ((_is_dask(given) or isinstance(given, np.memmap)) and given.ndim == 1):
        given = to_cells(given, role)

    def local(parts: Iterator[Table]) -> Iterator[Table]:
        end = 0
        for table in parts:
            if (end := table.first_row + len(table)) <= len(given):
                yield _beside(table, role, given[table.first_row : end])
        if end != len(given):
            raise miscounted(role, len(given), end)

    if isinstance(tables, Lazy):
        return tables.through(local)
    return _with_remote_role(tables, list(tables.map(len)), role, given)


def _with_remote_role(tables: Any, sizes: Sequence[int], role: str, given: Any) -> OnDask[Table]:
    import dask

    if sum(sizes) != len(given):
        raise miscounted(role, len(given), sum(sizes))
    ends = zip(tables.delayed, sizes, np.cumsum(sizes), strict=True)
    return OnDask([dask.delayed(_beside)(t, role, given[end - n : end]) for t, n, end in ends])


def _beside(table: Table, role: str, cells: Any) -> Table:
    column = Column(role, to_cells(_copied(cells), role))
    return replace(table, beside={**table.beside, role: column})
