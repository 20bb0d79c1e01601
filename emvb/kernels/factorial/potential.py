"""What every E-step for coupled chains is given, and what it returns.

Row t has M labels of k states each. With s_t their one-hot vectors end to end (length M k),

    ln p(x, z) = Σ_t [fields_t · s_t + ½ s_tᵀ couplings_t s_t] + Σ_m ln p(chain m) + constant

Rows of one pattern (of missing cells) share their couplings. Rows are padded to whole lanes.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import kernel


@dataclass(frozen=True)
class Potential:
    """The log density of the labels, up to a constant.

    Attributes:
        fields: (batch, M k, rows).
        couplings: (batch, patterns, M k, M k), symmetric and negative semi-definite.
        log_initial, log_transitions: (batch, M, k) and (batch, M, k, k).
        patterns: (rows,) each row's pattern.
        edges: Sequence i covers rows edges[i] to edges[i + 1].
        frequencies: (rows,) that of each row's sequence, and 0 in the padding.
    """

    fields: Array
    couplings: Array
    log_initial: Array
    log_transitions: Array
    patterns: Array
    edges: Array
    frequencies: Array

    @property
    def chains(self) -> int:
        return self.log_transitions.shape[1]

    @property
    def k(self) -> int:
        return self.log_transitions.shape[2]

    @cached_property
    def per_frequency(self) -> Array:
        """(rows,) what turns a pass's frequency × marginal into the marginal."""
        return 1 / np.maximum(self.frequencies, 1e-300)

    def correlate(self, left: Array, right: Array) -> Array:
        """Σ left rightᵀ over the rows of each pattern."""
        return correlate(left, right, self.patterns, self.couplings.shape[1])

    def opened(self) -> Array:
        """The fields, with the initial distributions added in each sequence's first row."""
        fields = self.fields.copy()
        fields[..., self.edges[:-1]] += self.log_initial.reshape(len(fields), -1, 1)
        return fields

    def take(self, members: slice | Array) -> "Potential":
        """Some members of the batch."""
        return replace(
            self,
            fields=self.fields[members],
            couplings=self.couplings[members],
            log_initial=self.log_initial[members],
            log_transitions=self.log_transitions[members],
        )


class Expectations(NamedTuple):
    """What the M-step needs of q(z). Only the sums over rows count frequencies.

    Attributes:
        terms: (batch, rows) each row's share of the bound.
        marginals: (batch, M k, rows) E s_t.
        products: (batch, patterns, M k, M k) Σ E s_t s_tᵀ.
        pairs: (batch, M, k, k) the transition counts.
    """

    terms: Array
    marginals: Array
    products: Array
    pairs: Array

    @classmethod
    def zeros(cls, potential: Potential) -> "Expectations":
        like = potential.fields[:, 0], potential.fields, potential.couplings
        return cls(*(np.zeros(array.shape) for array in (*like, potential.log_transitions)))

    def take(self, members: slice | Array) -> "Expectations":
        return Expectations(*(array[members] for array in self))

    def put(self, members: slice | Array, others: "Expectations") -> None:
        """Overwrite some members of the batch."""
        for mine, theirs in zip(self, others, strict=True):
            mine[members] = theirs


@lru_cache(maxsize=4)
def joint_states(chains: int, k: int) -> Array:
    """(k^chains, chains × k) s in each joint state of so many chains."""
    states = np.indices((k,) * chains).reshape(chains, k**chains).T
    return np.eye(k)[states].reshape(len(states), chains * k)


def by_row(values: Array, patterns: Array) -> Array:
    """Values (..., patterns) as each row's, or as one for all the rows if they share a pattern."""
    return values if values.shape[-1] == 1 else values.take(patterns, axis=-1)


def transform(matrices: Array, patterns: Array, vectors: Array) -> Array:
    """Each row's vector (batch, c, rows) times its pattern's matrix (batch, patterns, r, c)."""
    if matrices.shape[1] == 1:
        return matrices[:, 0] @ vectors
    return _transform(np.ascontiguousarray(matrices), patterns, np.ascontiguousarray(vectors))


def correlate(left: Array, right: Array, patterns: Array, count: int) -> Array:
    """Σ left rightᵀ over the rows of each of `count` patterns: (batch, count, r, c)."""
    if count == 1:
        return (left @ right.mT)[:, None]
    return _correlate(np.ascontiguousarray(left), np.ascontiguousarray(right), patterns, count)


@kernel
def _transform(matrices: Array, patterns: Array, vectors: Array) -> Array:
    batch, _, height, width = matrices.shape
    images = np.empty((batch, height, len(patterns)))
    for s in range(batch):
        for t, pattern in enumerate(patterns):
            for i in range(height):
                image = 0.0
                for j in range(width):
                    image += matrices[s, pattern, i, j] * vectors[s, j, t]
                images[s, i, t] = image
    return images


@kernel
def _correlate(left: Array, right: Array, patterns: Array, count: int) -> Array:
    batch, height, width = len(left), left.shape[1], right.shape[1]
    sums = np.zeros((batch, count, height, width))
    for s in range(batch):
        for t, pattern in enumerate(patterns):
            for i in range(height):
                for j in range(width):
                    sums[s, pattern, i, j] += left[s, i, t] * right[s, j, t]
    return sums
