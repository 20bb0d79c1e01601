"""Cutting and joining the parts of a source so that no group or sequence is split."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.data.cells import LARGEST_EXACT_INTEGER, to_number
from emvb.data.columns import Column, Table
from emvb.data.parts import Lazy, OnDask, Parts
from emvb.data.values import to_cells

type Key = Callable[[Table], Column]


class _Ends(NamedTuple):
    """A table's first and last keys, and where the first gives way to another, if it does."""

    first: Any
    last: Any
    change: int | None

    @classmethod
    def of(cls, column: Column) -> "_Ends":
        cells = column.cells
        change = int((others := cells != cells[0]).argmax())
        return cls(cells[0], cells[-1], change if others[change] else None)


def whole_units(tables: Parts[Table], key: Key) -> Parts[Table]:
    """The same rows, cut only where the key changes."""
    if isinstance(tables, Lazy):
        return tables.through(lambda own: _recut((t, _Ends.of(key(t))) for t in own))
    import dask

    assert isinstance(tables, OnDask)
    ends = tables.map(lambda table: _Ends.of(key(table)))
    return OnDask(list(_recut(zip(tables.delayed, ends, strict=True), dask.delayed)))


def _recut(tables: Iterable[tuple[Any, _Ends]], lift: Any = lambda job: job) -> Iterator[Any]:
    held: list[Any] = []
    last = None
    for table, ends in tables:
        goes_on, last = bool(held) and ends.first == last, ends.last
        if goes_on:
            held.append(lift(_leading)(table, ends.change))
            if ends.change is None:
                continue
            table = lift(Table.take)(table, slice(ends.change, None))
        if held:
            yield lift(stacked)(held)
        held = [table]
    if held:
        yield lift(stacked)(held)


def _leading(table: Table, rows: int | None) -> Table:
    return table if rows is None else replace(table.take(slice(rows)), notes=())


def are_apart(tables: Parts[Table], key: Key) -> bool:
    """Whether no key occurs in two parts. It takes 8 bytes for each key."""
    codes = np.concatenate(list(tables.map(lambda table: _codes(key(table)))))
    codes.sort()
    return not (codes[1:] == codes[:-1]).any()


def _codes(column: Column) -> Array:
    """A code for each distinct key, the same whether a part has it as a number or as text."""
    if column.is_numeric and not (np.abs(column.cells) >= LARGEST_EXACT_INTEGER).any():
        return np.unique(column.cells[~column.missing()] + 0.0).astype(float).view(np.int64)

    def code(label: str) -> bytes:
        if (value := to_number(label)) is not None and abs(value) < LARGEST_EXACT_INTEGER:
            return np.float64(value).tobytes()
        return blake2b(label.encode(errors="replace"), digest_size=8).digest()

    labels = map(str, column.as_written().coded[1])
    return np.unique(np.frombuffer(b"".join(map(code, labels)), np.int64))


def stacked(tables: Sequence[Table]) -> Table:
    """Tables of one source, one below the other."""
    first, *rest = tables
    if not rest:
        return first

    def joined(arrays: list[Any]) -> Array | None:
        return None if any(each is None for each in arrays) else np.concatenate(arrays)

    spacers = [np.zeros(len(t), dtype=bool) if t.spacers is None else t.spacers for t in tables]
    return replace(
        first,
        columns=tuple(_stacked([table[name] for table in tables]) for name in first.names),
        notes=tuple(dict.fromkeys(note for table in tables for note in table.notes)),
        matrix=joined([table.matrix for table in tables]) if not first.has_names else None,
        lengths=joined([table.lengths for table in tables]),
        spacers=joined(spacers),
        beside={role: _stacked([table.beside[role] for table in tables]) for role in first.beside},
    )


def _stacked(pieces: Sequence[Column]) -> Column:
    def spell() -> Array:
        return np.concatenate([piece.as_written().cells for piece in pieces])

    first = pieces[0]
    if len({piece.is_numeric for piece in pieces}) > 1:
        return replace(first, cells=to_cells(spell(), first.name), spell=None)
    is_spelled = all(piece.spell for piece in pieces)
    cells = np.concatenate([piece.cells for piece in pieces])
    return replace(first, cells=cells, spell=spell if is_spelled else None)
