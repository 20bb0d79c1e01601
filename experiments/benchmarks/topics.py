"""A default VB fit of latent Dirichlet allocation, against scikit-learn's batch and online ones.

Both have the same priors, and scikit-learn's `score` gives every bound.
"""

from functools import partial

import numpy as np
from common import one_thread, seconds, table
from scipy import sparse
from scipy.special import digamma
from sklearn.decomposition import LatentDirichletAllocation

import emvb

#: Documents, their mean length, the vocabulary and k.
SHAPES = [(200, 50, 300, 4), (2500, 150, 4000, 25)]
FITS = ["scikit-learn, batch", "scikit-learn, online", "emvb, 3 iterations", "emvb, default"]


def corpus(documents, length, words, k, rng):
    """Zipf's law for the words' frequencies, topics of unequal size, and skewed lengths."""
    common = 1 / (np.arange(words) + 10)
    topics = rng.dirichlet(0.1 * words * common / common.sum(), k)
    shares = rng.dirichlet(np.linspace(0.05, 0.3, k), documents)
    lengths = rng.negative_binomial(3, 3 / (3 + length), documents)
    rows = (
        sparse.csr_array(rng.multinomial(n, p @ topics)[None])
        for n, p in zip(lengths, shares, strict=True)
    )
    return sparse.vstack(list(rows), format="csr")


def compare(documents, length, words, k):
    counts = corpus(documents, length, words, k, np.random.default_rng(7))
    prior = emvb.fit(emvb.LDA(k), counts, "vb", max_iter=1).prior
    shared = {
        "doc_topic_prior": float(prior["concentration"]),
        "topic_word_prior": float(prior["topic_concentration"]),
        "random_state": 0,
    }
    peers = [LatentDirichletAllocation(k, learning_method=m, **shared) for m in ("batch", "online")]
    fits = {}

    def ours(steps):
        fits[steps] = emvb.fit(emvb.LDA(k), counts, "vb", threads=1, max_iter=steps)

    jobs = [partial(peer.fit, counts) for peer in peers] + [partial(ours, n) for n in (3, None)]
    times = seconds(*jobs, repeats=1, warm_up=False)
    bounds = [peer.score(counts) for peer in peers]
    bounds += [judged(peers[0], fit, counts) for fit in fits.values()]
    for name, time, bound in zip(FITS, times, bounds, strict=True):
        ratios = [f"**{peer / time:.1f}×**" if "emvb" in name else "" for peer in times[:2]]
        size = f"{documents:,} × {words:,}, {k}"
        yield [size, name, f"{time:.2f}", f"{bound / counts.sum():.4f}", *ratios]


def judged(peer, fit, counts):
    """The peer's own bound, at emvb's posterior."""
    peer.components_ = own = fit.beliefs["topics"].concentration[0]
    peer.exp_dirichlet_component_ = np.exp(digamma(own) - digamma(own.sum(axis=1))[:, None])
    return peer.score(counts)


if __name__ == "__main__":
    header = ["documents × words, k", "fit", "seconds", "nats a word", "over batch", "over online"]
    with one_thread():
        rows = (row for shape in SHAPES for row in compare(*shape))
        table("VB for LDA: scikit-learn and emvb", header, rows)
