"""A few rows of a source in parts, among which every column has a value and every label occurs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from emvb.arrays import Array
from emvb.data.columns import Column, Table
from emvb.data.groups import labels_of
from emvb.data.parts import Parts
from emvb.data.units import Key, stacked

_ENOUGH_CELLS = 2**20


@dataclass(frozen=True)
class Witnesses:
    """The source's first rows, and then some scattered ones.

    Attributes:
        positions: Where each row is in the source.
        weights: Gives a table's column of weights, if there is one.
    """

    table: Table
    positions: Array
    weights: Key | None

    @classmethod
    def of(cls, tables: Parts[Table], rows: int, weights: Key | None) -> "Witnesses":
        """About so many first rows."""
        tops = []
        for top in tables.in_turn(lambda table: table.take(slice(rows))):
            tops.append(top)
            taken = sum(map(len, tops))
            if 2 * taken >= rows or taken * len(top.columns) >= _ENOUGH_CELLS:
                break
        head = stacked(tops)
        return cls(replace(head, consecutive=len(head)), np.arange(len(head)), weights)

    def with_values(self, tables: Parts[Table]) -> "Witnesses":
        """Add each part's fullest row, and one with a value in each column that has none yet."""
        weights, names = self.weights, self.table.names
        counts = _faults(self.table, (), weights) == 0
        lacking = [column.name for column in self.table.columns if column.missing()[counts].all()]

        def pick(table: Table) -> list[Array]:
            order = np.argsort(_faults(table, names, weights), kind="stable")
            return [order[:2], *(order[~table[name].missing()[order]][:1] for name in lacking)]

        return self._extended(tables, pick, ())

    def with_levels(
        self, tables: Parts[Table], labelled: Sequence[tuple[Key, int | None]], used: Sequence[str]
    ) -> "Witnesses":
        """Add a row for each new label of some columns, up to a number for each in each part.

        It is the row that a model is least likely to leave out, going by the columns `used`.
        """
        weights = self.weights
        is_sound = _faults(self.table, used, weights) == 0
        sound = self.table.take(is_sound) if is_sound.any() else None
        known = [set(labels_of(key(sound)).levels if sound else ()) for key, _ in labelled]

        def pick(table: Table) -> list[Array]:
            order, rows = np.argsort(_faults(table, used, weights), kind="stable"), []
            for (key, most), seen in zip(labelled, known, strict=True):
                found = labels_of(key(table))
                if new := [code for code, label in enumerate(found.levels) if label not in seen]:
                    _, firsts = np.unique(found.values[order], return_index=True)
                    rows.append(order[firsts[new[:most]]])
            return rows

        return self._extended(tables, pick, [key for key, _ in labelled])

    def _extended(
        self, tables: Parts[Table], pick: Callable[[Table], list[Array]], spelled: Sequence[Key]
    ) -> "Witnesses":
        taken = self.positions

        def chosen(table: Table) -> tuple[Table, Array] | None:
            rows = np.concatenate([np.empty(0, dtype=np.intp), *pick(table)])
            if not len(positions := np.setdiff1d(rows + table.first_row, taken)):
                return None
            return _detached(table.take(positions - table.first_row), spelled), positions

        pieces, positions = zip((self.table, taken), *filter(None, tables.map(chosen)), strict=True)
        return replace(self, table=stacked(pieces), positions=np.concatenate(positions))


def _faults(table: Table, names: Sequence[str], weights: Key | None) -> Array:
    """How many of some cells each row lacks. Having no weight is worse than any number of those."""
    faults = np.zeros(len(table), dtype=np.int32)
    for name in names:
        faults += table[name].missing()
    return faults + (len(names) + 1) * (weights(table).cells == 0) if weights else faults


def _detached(table: Table, spelled: Sequence[Key]) -> Table:
    """The table without its hold on the text of its part, of which it keeps some columns'."""
    names = {key(table).name for key in spelled}

    def own(column: Column) -> Column:
        is_kept = column.name in names and column.spell
        return replace(
            column, spell=partial(np.copy, column.as_written().cells) if is_kept else None
        )

    return replace(table, columns=tuple(map(own, table.columns)))
