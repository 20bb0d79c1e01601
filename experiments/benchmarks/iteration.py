"""One iteration of EM and of VB on a full-covariance mixture, against scikit-learn.

Each side makes one whole call of ITERATIONS iterations, checks and set-up included.
"""

import numpy as np
from common import gaussian_mixture, one_thread, seconds, table, textbook
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture

ITERATIONS = 20
SHAPES = [(500_000, 1, 2), (500_000, 2, 5), (200_000, 8, 10), (50_000, 32, 16), (20_000, 128, 8)]


def compare(n, d, k):
    model, x, start = gaussian_mixture(n, d, k)
    plain = {"tol": 0, "max_iter": ITERATIONS, "init_params": "random_from_data", "random_state": 0}
    em = GaussianMixture(
        k,
        reg_covar=0,
        weights_init=start["weights"],
        means_init=start["means"],
        precisions_init=np.linalg.inv(start["covariances"]),
        **plain,
    )
    start_q = textbook(model, x, 0, init=start).predict_proba(x)

    class StartedVB(BayesianGaussianMixture):
        """scikit-learn's VB has no public way to take a start."""

        def _initialize_parameters(self, X, random_state, **_):
            self._initialize(X, start_q)

    vb = StartedVB(
        n_components=k, weight_concentration_prior_type="dirichlet_distribution", **plain
    )
    times = seconds(
        lambda: em.fit(x),
        lambda: textbook(model, x, ITERATIONS, init=start),
        lambda: vb.fit(x),
        lambda: textbook(model, x, ITERATIONS, "vb", init=start),
        repeats=1 + (d <= 2),
    )
    ours = textbook(model, x, ITERATIONS, init=start).log_likelihood
    np.testing.assert_allclose(ours, n * em.score(x), rtol=1e-10)
    cells = [f"{n:,}, {d}, {k}"]
    for theirs, own in (1e3 * times / ITERATIONS).reshape(2, 2):
        cells += [f"{theirs:.0f}", f"{own:.1f}", f"**{theirs / own:.1f}×**"]
    return cells


def missing_cells():
    model, x, start = gaussian_mixture(200_000, 8, 10)
    holed = np.where(np.random.default_rng(1).random(x.shape) < 0.1, np.nan, x)
    jobs = (lambda rows=rows: textbook(model, rows, ITERATIONS, init=start) for rows in (x, holed))
    whole, partial = 1e3 * seconds(*jobs) / ITERATIONS
    return ["200,000, 8, 10", f"{whole:.1f}", f"{partial:.1f}", f"**{partial / whole:.1f}×**"]


if __name__ == "__main__":
    with one_thread():
        header = ["n, d, k", "scikit-learn EM", "emvb", "ratio", "scikit-learn VB", "emvb", "ratio"]
        table("Milliseconds an iteration", header, (compare(*shape) for shape in SHAPES))
        header = ["n, d, k", "complete", "10% missing", "ratio"]
        table("Milliseconds an iteration, with missing cells", header, [missing_cells()])
