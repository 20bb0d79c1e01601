"""Mixtures: each row has its own label, independent of the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.data.profile import Profile
from emvb.errors import InputError
from emvb.families import Family, Gaussian
from emvb.kernels import categorical
from emvb.models.base import Model
from emvb.models.structure import NO_ROWS, Inferred, Structure, priority_sample, with_favoured
from emvb.priors import Block
from emvb.priors.part import Setting
from emvb.protocols import Fold, Shard, Span

#: Rows are tallied when the table of all possible rows has at most this many cells.
_MOST_TALLIED = 2**18


@dataclass(frozen=True)
class Independent(Structure):
    """z ~ Categorical(weights), independently for each row."""

    def declare(self, setting: Setting) -> dict[str, Block]:
        return setting.probabilities("weights", "concentration", (setting.k,), ("component",))

    @property
    def lags(self) -> dict[str, tuple[int, ...]]:
        return {"weights": (0,)}

    def edges(self, data: Data) -> Array:
        return np.arange(len(data) + 1)

    def prepare(self, data: Data) -> Data:
        if data.lengths is not None:
            raise InputError("a mixture ignores the order of rows: drop `sequence`, or use an HMM")
        if not data.missing and (data.weights is None or data.weights.all()):
            return data
        seen = np.concatenate([~np.isnan(cells).all(axis=0) for _, cells, _ in data.chunks()])
        keep = seen if data.weights is None else seen & (data.weights > 0)
        if not keep.any():
            raise InputError("no row has both a value and a positive weight")
        if empty := len(data) - int(seen.sum()):
            note = f"{empty} row(s) with no value at all say nothing, and are not counted in n"
            cells = empty * len(data.columns)
            data = replace(data, notes=(*data.notes, note), dropped_cells=cells)
        return data if keep.all() else data.take(keep)

    def condense(self, data: Data) -> Data:
        if data.labels is not None:
            return data
        tops = np.fmax.reduce([np.fmax.reduce(cells, axis=1) for _, cells, _ in data.chunks()])
        # One more code than there are values, for a missing cell.
        sizes = np.nan_to_num(tops) + 2
        if np.log(sizes).sum() > np.log(min(_MOST_TALLIED, 100 * len(data))):
            return data
        shape = tuple(map(int, sizes))
        tally = np.zeros(np.prod(shape))
        for _, cells, weights in data.chunks():
            codes = np.fmin(cells, sizes[:, None] - 1).astype(np.intp)
            tally += np.bincount(np.ravel_multi_index(tuple(codes), shape), weights, len(tally))
        rows = np.column_stack(np.unravel_index(seen := np.flatnonzero(tally), shape))
        values = np.where(rows == sizes - 1, np.nan, rows)
        return replace(data, values=values, weights=tally[seen], source_rows=None)

    def spans(self, data: Data, rows: int) -> list[Span]:
        return [Span(slice(i, min(i + rows, len(data)))) for i in range(0, len(data), rows)]

    def infer(self, potential: Parameters, table: Array, shard: Shard, hard: bool) -> Inferred:
        assign = categorical.hardmax if hard else categorical.softmax
        normalisers, bound, counts = assign(table, potential["weights"], shard.frequencies)
        return Inferred(bound, normalisers, counts, {"weights": counts})

    def count(self, marginals: Array, shard: Shard) -> Parameters:
        return {"weights": marginals @ shard.frequencies}

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array = NO_ROWS) -> Data:
        if data.weights is None:
            chosen = rng.choice(len(data), rows, replace=False, shuffle=False)
            return data.take(np.union1d(chosen, favoured))
        chosen, weights = with_favoured(*priority_sample(data.weights, rows, rng), favoured)
        return replace(data.take(chosen), weights=weights)

    def folds(self, data: Data, count: int, rng: Rng) -> list[Fold]:
        """Each observation is held out once. A row that stands for several is shared out."""
        weights = data.frequencies()
        if data.weights is not None and (weights == np.round(weights)).all():
            held = rng.multinomial(weights.astype(np.int64), np.full(count, 1 / count)).T
        else:
            fold = rng.permutation(len(data)) % count
            held = weights * (fold == np.arange(count)[:, None])
        folds = []
        for out in held:
            rest = data if data.weights is None else replace(data, weights=weights - out)
            if out.any() and (weights > out).any():
                folds.append(Fold(rest.take(weights > out), data.take(out > 0), out[out > 0]))
        return folds

    def sample(self, values: Parameters, lengths: Array, rng: Rng) -> Array:
        return rng.choice(len(values["weights"]), size=lengths.sum(), p=values["weights"])


@dataclass(frozen=True)
class Mixture(Model):
    """A mixture of k components from one family. See `Model` for the arguments."""

    name: ClassVar[str] = "mixture"
    structure: ClassVar[Structure] = Independent()


@dataclass(frozen=True)
class KMeans(Mixture):
    """k-means: hard EM on a Gaussian mixture with equal weights and one fixed spherical variance.

    The variance has no effect on the clusters. It is set to the columns' mean variance, so that the
    objective keeps its digits in any units.
    """

    family: Family = field(default=Gaussian("spherical"), init=False, repr=False)

    name: ClassVar[str] = "kmeans"
    only_method: ClassVar[str | None] = "hard-em"

    @property
    def options(self) -> dict[str, Any]:
        return {key: v for key, v in super().options.items() if key not in self.family.options}

    def held(self, profile: Profile) -> Mapping[str, Any]:
        variance = float(np.nan_to_num(profile.variance.mean())) or 1.0
        return {"weights": 1 / self.k, "covariances": variance, **self.fixed}
