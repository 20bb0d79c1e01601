"""Topics to start from: clusters of documents, improved by updates that lock nothing out.

Mean-field updates under sparse priors keep whichever words and topics they are first given, so
the start decides most of the final bound.
"""

import numpy as np
from scipy import sparse

from emvb.arrays import Array, Rng
from emvb.kernels.clustering import partition
from emvb.kernels.simd import padded
from emvb.kernels.topics.mixing import soften
from emvb.models.topics.documents import Bags

_CANDIDATES = 4
_TRIAL_SWEEPS, _LATER_SWEEPS = 20, 60
_EXTRA_DIRECTIONS = 10
#: The power steps for the first singular space, and for later ones, left rough so that they differ.
_EXACT, _ROUGH = 10, 3


def starting_topics(bags: Bags, k: int, alpha: float, eta: float, count: int, rng: Rng) -> Array:
    """(count, k, vocabulary) the most promising first."""
    alpha, eta = float(np.clip(alpha, 0.02, 0.5)), float(np.clip(eta, 0.02, 0.2))
    weights, tried = padded(bags.copies, 0), []
    for attempt in range(max(count, _CANDIDATES)):
        # One round of attempts is noise alone, which does well on few words.
        is_clustered = attempt // _CANDIDATES != 1
        if is_clustered and not attempt % _CANDIDATES:
            points = padded(_directions(bags, k, _ROUGH if attempt else _EXACT, rng).T.copy())
        # The noise parts topics that got the same documents, and makes later attempts differ.
        shares = rng.dirichlet(np.ones(k), len(bags.copies))
        if is_clustered:
            labels = partition(points, weights, rng.random((k, 4)), True, 10)[: len(shares)]
            shares = 0.02 * shares + (labels[:, None] == np.arange(k))
        tallies = bags.matrix.T @ (shares * bags.copies[:, None])
        tallies *= rng.gamma(100, 0.01, tallies.shape)
        tried.append((soften(tallies, bags.entries, alpha, eta, _TRIAL_SWEEPS), tallies))
    best = [tallies for _, tallies in sorted(tried, key=lambda pair: -pair[0])[:count]]
    for tallies in best:
        soften(tallies, bags.entries, alpha, eta, _LATER_SWEEPS)
    topics = np.array(best).mT + eta / 2
    return topics / topics.sum(axis=-1, keepdims=True)


def _directions(bags: Bags, k: int, steps: int, rng: Rng) -> Array:
    """(documents, ≤ k) unit vectors in the leading singular space, by a randomised SVD.

    The counts are first scaled so that their noise is about even, as in correspondence analysis.
    """
    said = bags.copies @ bags.matrix
    by_document = sparse.diags_array(np.sqrt(bags.copies / np.maximum(bags.lengths, 1)))
    scaled = by_document @ bags.matrix @ sparse.diags_array((said + said.mean()) ** -0.5)
    basis = np.linalg.qr(rng.standard_normal((len(bags.copies), k + _EXTRA_DIRECTIONS)))[0]
    for _ in range(steps):
        basis = np.linalg.qr(scaled @ (scaled.T @ basis))[0]
    loadings = scaled.T @ basis
    variances, axes = np.linalg.eigh(loadings.T @ loadings)
    points = basis @ axes[:, -k:] * np.sqrt(np.abs(variances[-k:]))
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)
