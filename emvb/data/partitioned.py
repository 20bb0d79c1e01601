"""`Partitioned`: data of which only one part is in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data.observed import Data
from emvb.data.parts import Parts
from emvb.errors import InputError

type Picker = Callable[[Data, int, Rng, Array | None], Data]

_STREAMED = (
    "this needs all the rows in memory, but they are being streamed; read them first with "
    "emvb.read_table, or take a sample"
)


class _Elsewhere:
    """Stands for the values, so that code which needs them all fails rather than sees none."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InputError(_STREAMED)

    def __getitem__(self, key: Any) -> NoReturn:
        raise InputError(_STREAMED)


class Census(NamedTuple):
    """What one part holds."""

    rows: int
    n: float
    missing: int
    dropped_cells: int
    labelled: frozenset[int]
    is_weighted: bool

    @classmethod
    def of(cls, data: Data) -> "Census":
        counts = len(data), data.n, data.missing, data.dropped_cells
        return cls(*counts, frozenset(data.labelled), data.weights is not None)


@dataclass(frozen=True, eq=False, kw_only=True)
class Partitioned(Data):
    """Parts that are each a `Data` of whole units, with the same columns and levels."""

    values: Any = field(default_factory=_Elsewhere)
    parts: Parts[Data]
    censuses: Sequence[Census]
    sample: Data | None = None

    streamed: ClassVar[bool] = True

    def __len__(self) -> int:
        return sum(census.rows for census in self.censuses)

    @cached_property
    def n(self) -> float:
        return sum(census.n for census in self.censuses)

    @cached_property
    def missing(self) -> int:
        return sum(census.missing for census in self.censuses)

    @property
    def labelled(self) -> tuple[int, ...]:
        return tuple(sorted(frozenset[int]().union(*(c.labelled for c in self.censuses))))

    @property
    def glimpse(self) -> Data:
        assert self.sample is not None
        return self.sample

    @property
    def starts(self) -> list[int]:
        """The position of each part's first row."""
        return np.cumsum([0, *(census.rows for census in self.censuses[:-1])]).tolist()

    def map[T](self, function: Callable[[Data], T]) -> Iterator[T]:
        return self.parts.map(function)

    def subsample(self, pick: Picker, rows: int, rng: Rng, favoured: Array | None = None) -> Data:
        """Each part gives its share of the observations, and weighs in by that share."""
        wanted = np.empty(0, dtype=np.intp) if favoured is None else favoured
        sizes, n = np.array([(census.rows, census.n) for census in self.censuses]).T
        is_weighted = any(census.is_weighted for census in self.censuses)
        mass = n if is_weighted else sizes
        shares = np.diff(np.ceil(np.cumsum([0, *mass]) * rows / mass.sum())).clip(1, sizes)
        seeds = rng.integers(2**62, size=len(shares))
        orders = [
            (int(share), seed, wanted[(wanted >= a) & (wanted < a + size)] - a)
            for share, seed, a, size in zip(shares, seeds, self.starts, sizes, strict=True)
        ]

        def one(part: Data, order: tuple[int, int, Array]) -> Data:
            return pick(part, order[0], np.random.default_rng(order[1]), order[2])

        samples = list(self.parts.map(one, orders))
        if is_weighted:
            scales = n / n.sum() * sum(s.n for s in samples) / [s.n for s in samples]
            pairs = zip(samples, scales, strict=True)
            samples = [replace(s, weights=s.frequencies() * scale) for s, scale in pairs]
        return concatenate(samples)


def concatenate(parts: Sequence[Data]) -> Data:
    """Parts one below the other."""

    def joined(name: str, absent: Callable[[Data], Array]) -> Array | None:
        own = [getattr(part, name) for part in parts]
        if all(array is None for array in own):
            return None
        pairs = zip(own, parts, strict=True)
        return np.concatenate([absent(part) if array is None else array for array, part in pairs])

    return replace(
        parts[0],
        values=np.concatenate([part.values for part in parts]),
        weights=joined("weights", Data.frequencies),
        lengths=joined("lengths", lambda part: np.array([len(part)])),
        labels=joined("labels", lambda part: np.full(len(part), -1)),
        source_rows=None,
    )
