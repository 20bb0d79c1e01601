"""q(z) for a bag of documents, in each family: which topic said each word."""

import math
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array, Rng
from emvb.errors import InputError
from emvb.kernels.simd import LANES
from emvb.kernels.topics import mean_field as updates
from emvb.kernels.topics import urn
from emvb.models.topics.documents import Bags

#: A document's updates stop once they move fewer words than this: in a run, whose later
#: iterations take them further, and in a step that stands alone.
_ROUGH, _FINE = 0.02, 1e-4
_MOST_STEPS = 10**8


class Odds(NamedTuple):
    """exp E[ln p(word | topic)], as `relative` (batch, vocabulary, k) × exp of a word's `scale`."""

    relative: Array
    scale: Array

    @classmethod
    def of(cls, logs: Array) -> "Odds":
        """From (batch, k, vocabulary). Under a sparse prior a word's odds could all underflow."""
        scale = logs.max(axis=1)
        relative = np.subtract(logs.mT, scale[..., None], order="C")
        # The floor keeps denormals, which are slow, out of the kernels.
        vanishes = relative < -300
        np.exp(relative, out=relative, where=~vanishes)
        relative[vanishes] = 0
        return cls(relative, scale)


class Allocation(NamedTuple):
    """
    Attributes:
        bounds: (batch, documents) each one's share of F, before its frequency.
        expected: (batch, vocabulary, k) how often each topic said each word.
        uses, spreads: (batch, documents, k) the mean of the number of a document's words that
            each topic said, and as much of its variance as q passes on to the proportions.
    """

    bounds: Array
    expected: Array
    uses: Array
    spreads: Array | float = 0.0

    def proportions(self, alpha: float) -> tuple[Array, Array]:
        """The mean and variance (batch, documents, k) of Dirichlet(α + uses) over q."""
        total = (shares := alpha + self.uses).sum(axis=-1, keepdims=True)
        mean = shares / total
        return mean, (mean * (1 - mean) + self.spreads / total) / (total + 1)


def mean_field(odds: Odds, bags: Bags, alpha: float, memory: Array | None = None) -> Allocation:
    """q(proportions) q(topics), starting from any `memory` (batch, documents × (k + 1))."""
    batch, _, k = odds.relative.shape
    shape = batch, len(bags.copies), k + 1
    state = np.zeros(shape) if memory is None else np.nan_to_num(memory).reshape(shape)
    tolerances = np.where(state.any(axis=(1, 2)), _ROUGH, _FINE)
    bounds, expected = updates.infer(odds.relative, *bags.entries, alpha, state, tolerances)
    if memory is not None:
        memory[:] = state.reshape(memory.shape)
    return Allocation(bounds + _scales(odds, bags), expected, state[..., :k])


def steps(k: int, length: int) -> int:
    """What one pass of the count recursion over a document takes."""
    return k * math.comb(length + k, k)


def exact(odds: Odds, bags: Bags, alpha: float) -> Allocation:
    """p(z | x; θ), by the count recursion."""
    if (k := odds.relative.shape[2]) == 1:
        return mean_field(odds, bags, alpha)
    longest = int(bags.lengths.max(initial=0))
    # Of streamed documents, the route was judged on a sample.
    if steps(k, longest) > _MOST_STEPS:
        raise InputError(f"a document of {longest:,} words is too long to sum out; use vem or vb")
    states = urn.count_vectors(k, longest)
    return _from_urn(odds, bags, *urn.count_recursion(odds.relative, *bags.tokens, alpha, states))


def sweeps(draws: int) -> int:
    """Gibbs sweeps for so many draws. Each makes one in every lane, and the chain must move on."""
    return max(-(-draws // LANES), 2)


def drawn(odds: Odds, bags: Bags, alpha: float, memory: Array, draws: int, rng: Rng) -> Allocation:
    """Averages over Gibbs sweeps, which continue the chains in `memory` (batch, words said)."""
    np.nan_to_num(memory, copy=False)
    found = urn.gibbs(odds.relative, *bags.tokens, alpha, memory, sweeps(draws), rng)
    return _from_urn(odds, bags, *found)


def _from_urn(odds: Odds, bags: Bags, bounds: Array, expected: Array, moments: Array) -> Allocation:
    uses, squares = moments
    return Allocation(bounds + _scales(odds, bags), expected, uses, np.fmax(squares - uses**2, 0))


def _scales(odds: Odds, bags: Bags) -> Array:
    return (bags.matrix @ odds.scale.T).T
