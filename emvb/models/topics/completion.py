"""New documents: their proportions, and their score by completion.

Nothing about one document's results depends on the others that come with it.
"""

import numpy as np
from scipy import sparse

from emvb.arrays import Array
from emvb.models.topics import allocation
from emvb.models.topics.allocation import Odds
from emvb.models.topics.documents import Bags

#: A document gets its exact posterior if the count recursion takes at most this many steps.
_MOST_STEPS = 50_000


def proportions(odds: Odds, bags: Bags, alpha: float) -> Array:
    """(documents, k) E[proportions | words], under one set of topics."""
    k, longest = odds.relative.shape[2], 0
    while k > 1 and allocation.steps(k, longest + 1) <= _MOST_STEPS:
        longest += 1
    means, is_short = np.empty((len(bags.copies), k)), bags.lengths <= longest
    for chosen, infer in ((is_short, allocation.exact), (~is_short, allocation.mean_field)):
        if chosen.any():
            means[chosen] = infer(odds, bags.take(chosen), alpha).proportions(alpha)[0][0]
    return means


def complete(odds: Odds, cells: Array, edges: Array, alpha: float) -> Array:
    """(rows,) Σ ln p(word | the other half of its document), for `cells` (words, counts)."""
    words, counts = cells[0].astype(np.int64), cells[1]
    documents, (_, vocabulary, _) = len(edges) - 1, odds.relative.shape
    owners, first = np.arange(documents).repeat(np.diff(edges)), _half(words, counts, edges)
    scores = np.zeros(len(words))
    for given, scored in ((first, counts - first), (counts - first, first)):
        matrix = sparse.csr_array((given, (owners, words)), (documents, vocabulary))
        matrix.eliminate_zeros()
        means, rows = proportions(odds, Bags(matrix, np.ones(documents)), alpha), scored > 0
        chances = np.vecdot(means[owners[rows]], odds.relative[0, words[rows]])
        scores[rows] += scored[rows] * (np.log(chances) + odds.scale[0, words[rows]])
    return scores


def _half(words: Array, counts: Array, edges: Array) -> Array:
    """Each count thinned by tossing a coin for each word, with the document itself as the seed."""
    keys = _scramble(_scramble(words.astype(np.uint64)) + counts.astype(np.uint64)) * (counts > 0)
    coins = _scramble(keys + _scramble(np.add.reduceat(keys, edges[:-1])).repeat(np.diff(edges)))
    tosses = np.clip(counts, 1, 64)
    heads = np.bitwise_count(coins >> (64 - tosses).astype(np.uint64))
    # Past 64 tosses, those are stretched to the binomial's mean and variance.
    return np.round(counts / 2 + (heads - tosses / 2) * np.sqrt(counts / tosses))


def _scramble(bits: Array) -> Array:
    """The SplitMix64 hash."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
