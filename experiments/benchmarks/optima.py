"""How often defaults reach the best known optimum of a hard mixture, against scikit-learn.

The best known optimum is the highest non-degenerate one found by either side, by EM from the true
parameters, or by emvb with ten times its restarts. emvb's rule decides what is degenerate.
"""

import sys
import time

import numpy as np
from common import gaussian_parameters, one_thread, table, textbook
from sklearn.mixture import GaussianMixture

import emvb

WITHIN = 0.01


def problem(seed):
    """k from 2 to 20, d from 2 to 5, unequal weights, and neighbours that overlap."""
    rng = np.random.default_rng(seed)
    k, d = 2 + seed * 7 % 19, rng.integers(2, 6)
    truth = gaussian_parameters(d, k, rng, separation=rng.uniform(2.5, 4) * k ** (1 / d))
    truth["weights"] = rng.dirichlet(np.full(k, 3.0))
    model = emvb.Mixture(emvb.Gaussian(), k)
    return model, model.simulate(300 + 100 * k, truth, seed=seed).data, truth


def height(fit):
    return -np.inf if fit.status in ("degenerate", "failed") else fit.log_likelihood


def theirs(model, x):
    peer = GaussianMixture(model.k, n_init=10, tol=1e-7, max_iter=5000, random_state=0).fit(x)
    found = {"weights": peer.weights_, "means": peer.means_, "covariances": peer.covariances_}
    return found | {"covariances": (peer.covariances_ + peer.covariances_.mT) / 2}


def contest(seed):
    model, x, truth = problem(seed)
    start = time.perf_counter()
    found = theirs(model, x)
    middle = time.perf_counter()
    ours = emvb.fit(model, x, threads=1)
    times = middle - start, time.perf_counter() - middle
    # The peer is credited with the optimum that it was heading for, unless that is degenerate.
    heights = [height(emvb.fit(model, x, init=found)), height(ours)]
    others = emvb.fit(model, x, init=truth), emvb.fit(model, x, restarts=300, seed=1)
    best = max(*heights, *map(height, others))
    return [*times, *(h > best - WITHIN for h in heights), heights[1] > heights[0] - WITHIN]


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 50
    with one_thread():
        textbook(*problem(0)[:2], 1)
        slow, fast, their_hits, our_hits, no_worse = np.sum([contest(s) for s in range(count)], 0)
    rows = [
        ["scikit-learn, `n_init=10, tol=1e-7`", f"{their_hits:.0f}", "", f"{slow:.1f}", ""],
        [
            "emvb, defaults",
            f"{our_hits:.0f}",
            f"{no_worse:.0f}",
            f"{fast:.1f}",
            f"**{slow / fast:.1f}×**",
        ],
    ]
    header = ["", "best known optimum", "at least the peer's", "seconds", "ratio"]
    table(f"{count} simulated mixtures", header, rows)
