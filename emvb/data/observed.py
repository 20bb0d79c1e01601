"""`Data`: the one form in which models see observations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from emvb.arrays import Array, Rng
from emvb.errors import InputError

CHUNK_CELLS = 2**17


@dataclass(frozen=True, eq=False)
class Data:
    """Observed columns, and what else is known about each row.

    Attributes:
        values: (rows, columns) of any real dtype, often a view of the caller's array and never
            written to. NaN marks a missing cell. A text column holds indices into its `levels`.
        columns: The columns' names.
        levels: For each text column, its sorted labels.
        weights: (rows,) non-negative frequencies, or None for all ones.
        lengths: Lengths of consecutive sequences, or None if none were given.
        labels: (rows,) the known component of each row, -1 where unknown, or None.
        label_names: What each known label was called in the source.
        source_rows: (rows,) each row's position in the source, or None if none has moved.
        dropped_cells: The number of empty cells in rows that were left out for having no others.
        notes: What the reader should be told, such as which columns were left out and why.
    """

    values: Array
    columns: tuple[str, ...]
    levels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    weights: Array | None = None
    lengths: Array | None = None
    labels: Array | None = None
    label_names: tuple[str, ...] = ()
    source_rows: Array | None = None
    dropped_cells: int = 0
    notes: tuple[str, ...] = ()

    #: Whether the rows are read a part at a time, and `values` is not at hand.
    streamed: ClassVar[bool] = False

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def n(self) -> float:
        """The number of observations: the rows, each counted as often as its weight says."""
        return len(self) if self.weights is None else float(self.weights.sum())

    @cached_property
    def missing(self) -> int:
        """The number of empty cells."""
        return sum(int(np.count_nonzero(np.isnan(self.values[rows]))) for rows in self.stretches())

    @property
    def missing_as_given(self) -> int:
        return self.missing + self.dropped_cells

    @property
    def labelled(self) -> tuple[int, ...]:
        """The components that some row is known to come from."""
        labels = self.labels
        return () if labels is None else tuple(np.unique(labels[labels >= 0]).tolist())

    def sizes(self) -> Array:
        """(rows,) how many observations each row holds."""
        return np.ones(len(self))

    # The three ways to reach rows that may not all be in memory: see `Partitioned`.

    @property
    def glimpse(self) -> "Data":
        """Rows that are at hand, and stand for them all."""
        return self

    def map[T](self, function: Callable[["Data"], T]) -> Iterator[T]:
        """The function of each part."""
        yield function(self)

    def subsample(
        self, pick: Callable[..., "Data"], rows: int, rng: Rng, favoured: Array | None = None
    ) -> "Data":
        """About `rows` rows and the `favoured` ones, as a layout or a joint would `pick` them."""
        return pick(self, rows, rng, favoured)

    def stretches(self) -> list[slice]:
        """All the rows, a cache's worth at a time."""
        rows, step = len(self), max(256, CHUNK_CELLS // len(self.columns))
        return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]

    def chunks(self) -> Iterator[tuple[slice, Array, Array]]:
        """Yield (which rows, float64 cells as (columns, rows), weights) in bounded memory."""
        for rows in self.stretches():
            yield rows, self.cells(rows), self.frequencies(rows)

    def cells(self, rows: slice | Array = slice(None)) -> Array:
        """Some rows as a contiguous float64 array of shape (columns, rows)."""
        return np.ascontiguousarray(self.values[rows].T, dtype=np.float64)

    def frequencies(self, rows: slice | Array = slice(None)) -> Array:
        """The weights of some rows."""
        return np.ones(len(self.values[rows])) if self.weights is None else self.weights[rows]

    def take(self, rows: slice | Array, lengths: Array | None = None) -> "Data":
        """Some rows, which form sequences of the given lengths."""
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        elif rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return replace(
            self,
            values=self.values[rows],
            weights=None if self.weights is None else self.weights[rows],
            labels=None if self.labels is None else self.labels[rows],
            lengths=lengths,
            source_rows=rows if self.source_rows is None else self.source_rows[rows],
        )

    def with_label_names(self, names: tuple[str, ...]) -> "Data":
        """The known labels renumbered as positions in `names`."""
        if unknown := [name for name in self.label_names if name not in names]:
            raise InputError(f"the label {unknown[0]!r} was not seen in training")
        codes = np.array([*(names.index(name) for name in self.label_names), -1])
        return replace(self, labels=codes[self.labels], label_names=names)

    def unweighted(self) -> "Data":
        """The same rows, each counted once."""
        return self if self.weights is None else replace(self, weights=None)

    def in_source_order(self, results: Array) -> Array:
        """One result for each row, in the order that the rows had before any regrouping."""
        return results if self.source_rows is None else results[np.argsort(self.source_rows)]

    def select(self, columns: Sequence[str]) -> "Data":
        """Some columns, by name."""
        if tuple(columns) == self.columns:
            return self
        return replace(
            self,
            values=self.values[:, [self.columns.index(name) for name in columns]],
            columns=tuple(columns),
            levels={name: self.levels[name] for name in columns if name in self.levels},
        )

    def cell_error(self, row: int, column: int, problem: str) -> InputError:
        """An error that names a cell, counting the source's data rows from 1."""
        position = row if self.source_rows is None else self.source_rows[row]
        return InputError(
            f"row {position + 1}, column {self.columns[column]!r} holds "
            f"{self.values[row, column]:.10g}, but {problem}"
        )
