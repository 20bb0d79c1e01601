"""Discrete latent variables that sort the data into components, and guesses at them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.clustering import partition
from emvb.kernels.simd import padded
from emvb.ppl.user.scores import Expected
from emvb.ppl.user.tape.reach import reaches
from emvb.ppl.user.variables import Sites, Term

#: The most states of a label.
MOST_COMPONENTS = 50
_MOST_FEATURES = 50


@dataclass(frozen=True, eq=False)
class Labels:
    """The sites that have k states, where there are more such sites than that."""

    k: int
    sites: Sites
    terms: Sequence[Term]

    @classmethod
    def among(cls, sites: Sites, terms: Sequence[Term]) -> list["Labels"]:
        """Each kind of label, the commonest first."""
        kinds, counts = np.unique(sites.radices, return_counts=True)
        usable = (kinds > 1) & (kinds <= np.minimum(counts, MOST_COMPONENTS))
        return [cls(int(kinds[i]), sites, terms) for i in np.argsort(-counts) if usable[i]]

    @cached_property
    def own(self) -> Array:
        return np.flatnonzero(self.sites.radices == self.k)

    @cached_property
    def features(self) -> Array:
        """(features, labels) the standardised data that each label bears on."""
        observed = [term for term in self.terms if term.observed is not None]
        places = np.full(self.sites.count + 1, -1)
        places[self.own] = np.arange(len(self.own))
        owners, values = dict[int, list[Array]](), dict[int, list[Array]]()
        for term, reach in zip(
            observed, reaches([t.node for t in observed], self.sites.numbers), strict=True
        ):
            if (
                reach is not None
                and reach.size
                and term.observed is not None
                and not term.observed.size % len(reach)
            ):
                rows = np.reshape(term.observed, (len(reach), -1)).astype(float)
                owners.setdefault(rows.shape[1], []).append(places[reach].max(axis=1))
                values.setdefault(rows.shape[1], []).append(rows)
        columns = [np.empty((len(self.own), 0))]
        for width, own in owners.items():
            label, rows = np.concatenate(own), np.concatenate(values[width])
            label, rows = label[label >= 0], rows[label >= 0]
            counts = np.bincount(label, minlength=len(self.own))
            if (counts == counts[0]).all() and counts[0] * width <= _MOST_FEATURES:
                columns.append(rows[np.argsort(label, kind="stable")].reshape(len(counts), -1))
            else:
                sums = [np.bincount(label, x, len(counts)) for x in rows.T[:_MOST_FEATURES]]
                columns.append((sums / counts).T)
        table = np.concatenate(columns, axis=1).T
        seen = np.maximum(np.isfinite(table).sum(axis=1, keepdims=True), 1)
        table = np.nan_to_num(table - np.nansum(table, axis=1, keepdims=True) / seen)
        return np.nan_to_num(table / table.std(axis=1, keepdims=True))

    def chances(self, q: Expected) -> Array:
        """(batch, k, labels) q(z = j)."""
        weights, z = q.site_weights(self.own), q.z[..., self.own]
        return np.stack([(weights * (z == j)).sum(axis=1) for j in range(self.k)], axis=1)

    def counts(self, q: Expected) -> Array:
        """(batch, k) the effective number of labels in each state."""
        if len(self.own) == self.sites.count and q.scores.built_in == self.k:
            return q.weights[..., : self.sites.count].sum(axis=2)
        return self.chances(q).sum(axis=2)

    def centres(self, chances: Array) -> Array:
        """(batch, k) the mean of the first feature in each component."""
        return chances @ self.features[0] / chances.sum(axis=2)

    def guess(self, turn: int, rng: Rng) -> Array:
        """(k, labels) a partition of the data, by k-means on some turns and at random on others."""
        points, is_careful = self.features, turn % 3 != 2
        if turn % 3 == 1:
            # Stressing a few columns finds clusters that the noise in the others would hide.
            points = points * rng.exponential(size=(len(points), 1)) ** 2
        uniforms, weights = rng.random((self.k, 3 if turn % 3 == 0 else 1)), np.ones(len(self.own))
        found = partition(padded(points), padded(weights, 0), uniforms, is_careful, 3 * is_careful)
        chosen = found[: len(self.own)] == np.arange(self.k)[:, None]
        # Where the components differ in kind, it matters which is which; most often they rise.
        return chosen[
            rng.permutation(self.k) if turn % 4 == 3 else np.argsort(self.centres(chosen[None])[0])
        ]
