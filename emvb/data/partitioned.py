"""`Partitioned`: data of which only one part is in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data.parts import Parts
from emvb.data.table import Data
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

    @classmethod
    def of(cls, data: Data) -> "Census":
        return cls(len(data), data.n, data.missing, data.dropped_cells, frozenset(data.labelled))


@dataclass(frozen=True, eq=False, kw_only=True)
class Partitioned(Data):
    """Parts that are each a `Data` of whole units, with the same columns and levels."""

    values: Any = field(default_factory=_Elsewhere)
    parts: Parts[Data]
    censuses: Sequence[Census]
    sample: Data | None = None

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
        """Each part gives its share."""
        wanted = np.empty(0, dtype=np.intp) if favoured is None else favoured
        shares = np.diff(
            np.ceil(np.cumsum([0, *(c.rows for c in self.censuses)]) * rows / len(self))
        )
        orders = [
            (
                int(min(max(share, 1), census.rows)),
                seed,
                wanted[(wanted >= a) & (wanted < a + census.rows)] - a,
            )
            for share, census, a, seed in zip(
                shares,
                self.censuses,
                self.starts,
                rng.integers(2**62, size=len(shares)),
                strict=True,
            )
        ]

        def one(part: Data, order: tuple[int, int, Array]) -> Data:
            return pick(part, order[0], np.random.default_rng(order[1]), order[2])

        return concatenate(list(self.parts.map(one, orders)))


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
