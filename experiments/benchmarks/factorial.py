"""The factorial HMM: `explain`'s predicted cost against measured time, and the flat HMM's cost."""

import itertools
from functools import reduce

import numpy as np
from common import one_thread, seconds, table, textbook
from hmmlearn.hmm import GaussianHMM

import emvb

COLUMNS = 6


def simulated(chains, rows):
    rng, model = np.random.default_rng(chains), emvb.FactorialHMM(chains)
    truth = {
        "initial": np.full((chains, 2), 0.5),
        "transitions": 0.85 * np.eye(2) + 0.15 * rng.dirichlet([4, 4], (chains, 2)),
        "coefficients": rng.standard_normal((chains + 1, COLUMNS)),
        "covariance": 0.25 * np.eye(COLUMNS),
    }
    return model, model.simulate(rows, truth).data, truth


def iteration(model, x, truth, method, count):
    """Seconds for one iteration, from two fits that differ by `count` of them."""
    jobs = (lambda n=n: textbook(model, x, n, method, init=truth) for n in (1, 1 + count))
    short, long = seconds(*jobs, repeats=2, warm_up=False)
    return (long - short) / count


def predicted_and_measured(chains, rows):
    model, x, truth = simulated(chains, rows)
    predicted = emvb.explain(model, x).latent.seconds
    measured = iteration(model, x, truth, "em", int(np.clip(0.1 / predicted, 2, 50)))
    times = [f"{1e3 * each:.1f}" for each in (predicted, measured)]
    return [chains, f"{rows:,}", *times, f"**{predicted / measured:.2f}**"]


def against_the_flat_hmm(chains, rows=1000):
    """hmmlearn's E-step on the 2^M joint states, and a whole iteration of each of our methods."""
    model, x, truth = simulated(chains, rows)
    states = np.array(list(itertools.product((0, 1), repeat=chains)))
    peer = GaussianHMM(len(states), "tied", init_params="", implementation="scaling")
    peer.startprob_ = np.full(len(states), 1 / len(states))
    peer.transmat_ = reduce(np.kron, truth["transitions"])
    peer.means_ = truth["coefficients"][0] + states @ truth["coefficients"][1:]
    peer.covars_ = truth["covariance"]
    ours = textbook(model, x, 0, init=truth).log_likelihood
    np.testing.assert_allclose(ours, peer.score(x), rtol=1e-9)
    (theirs,) = seconds(lambda: peer.score_samples(x), repeats=1, warm_up=False)
    own = [iteration(model, x, truth, method, 20) for method in ("em", "vem", "vem:mean-field")]
    return [
        chains,
        *(f"{1e3 * each:.1f}" for each in (theirs, *own)),
        f"**{theirs / own[0]:.0f}×**",
    ]


if __name__ == "__main__":
    with one_thread():
        for method in ("em", "vem"):
            textbook(*simulated(4, 50)[:2], 2, method)
        header = ["chains", "rows", "predicted", "measured", "ratio"]
        sizes = itertools.product(range(6, 15, 2), (200, 1000))
        rows = (predicted_and_measured(*size) for size in sizes)
        table("Milliseconds an exact iteration of the factorial HMM", header, rows)
        header = ["chains", "hmmlearn's E-step", "em", "vem", "vem:mean-field", "hmmlearn over em"]
        rows = map(against_the_flat_hmm, (4, 6, 8))
        table("Milliseconds an iteration on 1,000 rows: the flat HMM and emvb", header, rows)
