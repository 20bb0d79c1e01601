"""Latent Dirichlet allocation with each document's proportions as a point.

`entries` is the `starts`, `words`, `counts` and `copies` of `kernels.topics.mean_field`. The last
axis of `shares` (documents, k) and of `topics` (vocabulary, k) is padded with 0 to whole lanes.
"""

import numpy as np

from emvb.arrays import Array
from emvb.kernels.simd import LANES, kernel, load, splat, spread, store, total
from emvb.kernels.topics.mean_field import count_log

type Entries = tuple[Array, Array, Array, Array]


@kernel
def differentiate(
    shares: Array, topics: Array, entries: Entries, by_shares: Array, by_topics: Array
) -> Array:
    """(batch, documents) ln p(words | shares, topics), for a batch of both.

    It writes the slopes of that in `by_shares`, and adds those of its sum over the documents'
    copies to `by_topics`.
    """
    starts, words, counts, copies = entries
    batch, documents, width = shares.shape
    longest = 0
    for d in range(documents):
        longest = max(longest, starts[d + 1] - starts[d])
    fits, work = np.empty((batch, documents)), np.empty((2, longest + LANES))
    for s in range(batch):
        for d in range(documents):
            first, size, fit = starts[d], starts[d + 1] - starts[d], splat(0.0)
            for t in range(size):
                mass, word = splat(0.0), words[first + t]
                for j in range(0, width, LANES):
                    mass += load(shares, (s, d, j)) * load(topics, (s, word, j))
                work[0, t], work[1, t] = counts[first + t], total(mass)
            store(work, (0, size), splat(0.0))
            store(work, (1, size), splat(1.0))
            for t in range(0, size, LANES):
                count, mass = load(work, (0, t)), load(work, (1, t))
                fit += count_log(count, mass, count / mass)
                store(work, (0, t), count / mass)
            fits[s, d] = total(fit)
            for j in range(0, width, LANES):
                pull, share = splat(0.0), copies[d] * load(shares, (s, d, j))
                for t in range(size):
                    at, ratio = (s, words[first + t], j), spread(work, (0, t))
                    pull += ratio * load(topics, at)
                    store(by_topics, at, load(by_topics, at) + ratio * share)
                store(by_shares, (s, d, j), pull)
    return fits


@kernel
def soften(tallies: Array, entries: Entries, alpha: float, eta: float, sweeps: int) -> float:
    """Improve a start, `tallies` (vocabulary, k) of words by topic, in place.

    These are the mean-field updates with means in place of exp E ln. They climb no bound, but nor
    do they lock a rare word or topic out. Returns ln p(words | shares, topics) in the last sweep.
    """
    (vocabulary, k), copies = tallies.shape, entries[3]
    width, documents = k + -k % LANES, len(copies)
    topics, slopes = np.zeros((1, vocabulary, width)), np.zeros((1, vocabulary, width))
    shares, pulls = np.zeros((1, documents, width)), np.zeros((1, documents, width))
    sizes, fit = np.empty(k), 0.0
    for _ in range(sweeps):
        for d in range(documents):
            length = 0.0
            for j in range(k):
                shares[0, d, j] = alpha + shares[0, d, j] * pulls[0, d, j]
                length += shares[0, d, j]
            for j in range(k):
                shares[0, d, j] /= length
        for j in range(k):
            sizes[j] = vocabulary * eta
        for word in range(vocabulary):
            for j in range(k):
                sizes[j] += tallies[word, j]
        for word in range(vocabulary):
            for j in range(k):
                topics[0, word, j], slopes[0, word, j] = (tallies[word, j] + eta) / sizes[j], 0.0
        fits, fit = differentiate(shares, topics, entries, pulls, slopes), 0.0
        for d in range(documents):
            fit += copies[d] * fits[0, d]
        for word in range(vocabulary):
            for j in range(k):
                tallies[word, j] = topics[0, word, j] * slopes[0, word, j]
    return fit
