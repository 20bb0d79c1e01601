"""Latent class models against StepMix: a fixed number of iterations, and a whole fit."""

import numpy as np
from common import one_thread, seconds, table, textbook
from stepmix.stepmix import StepMix

import emvb

ITERATIONS = 50
SHAPES = [(1_000, 7, 2, 3), (20_000, 20, 2, 5), (20_000, 12, 4, 4)]


def compare(n, items, levels, k):
    rng, model = np.random.default_rng(0), emvb.Mixture(emvb.Categorical(), k)
    truth = {
        "weights": np.full(k, 1 / k),
        "probabilities": rng.dirichlet(np.ones(levels), (k, items)),
    }
    x = model.simulate(n, truth).data.astype(int)
    quiet = {"n_components": k, "random_state": 0, "verbose": 0, "progress_bar": 0}
    quiet["measurement"] = "binary" if levels == 2 else "categorical"
    fixed = StepMix(max_iter=ITERATIONS, abs_tol=0, rel_tol=0, **quiet)
    whole = StepMix(n_init=10, **quiet)
    times = seconds(
        lambda: fixed.fit(x),
        lambda: textbook(model, x, fixed.n_iter_),
        lambda: whole.fit(x),
        lambda: emvb.fit(model, x, threads=1),
        repeats=1,
    )
    cells = [f"{n:,}, {items}, {levels}, {k}"]
    for theirs, own in 1e3 * times.reshape(2, 2):
        cells += [f"{theirs:.0f}", f"{own:.1f}", f"**{theirs / own:.1f}×**"]
    return [*cells, f"{emvb.fit(model, x).log_likelihood - n * whole.score(x):+.3f}"]


if __name__ == "__main__":
    header = ["n, items, levels, k", f"StepMix, {ITERATIONS} iterations", "emvb", "ratio"]
    header += ["StepMix, 10 starts", "emvb, defaults", "ratio", "nats gained"]
    with one_thread():
        table("Milliseconds for a latent class model", header, (compare(*s) for s in SHAPES))
