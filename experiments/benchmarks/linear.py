"""Whole default fits of the linear-Gaussian models, against scikit-learn's.

`gain` is emvb's log-likelihood, or log evidence, less the same function at the peer's estimate.
"""

import numpy as np
import pandas as pd
from common import one_thread, seconds, table
from sklearn.decomposition import FactorAnalysis
from sklearn.linear_model import ARDRegression, BayesianRidge

import emvb

#: Rows, columns, true factors and fitted factors.
FACTORS = [(200, 10, 2, 2), (300, 12, 2, 3), (2_500, 25, 5, 5), (20_000, 50, 8, 8)]
FACTORS += [(3_000, 500, 10, 10), (200, 3_000, 5, 5)]
#: Rows and predictors.
RIDGE = [(400, 10), (5_000, 50), (100_000, 50), (5_000, 500), (300, 2_000)]
SPARSE = [(400, 10), (500, 50), (20_000, 100), (2_000, 250)]
KERNELS = [50, 150]


def row(shape, ours, theirs, objective):
    fits = []
    times = seconds(lambda: fits.append(theirs()), lambda: fits.append(ours()), repeats=2)
    gain = fits[-1].log_likelihood - objective(fits[-2])
    peer, own = 1e3 * times
    return [shape, f"{peer:,.1f}", f"{own:,.1f}", f"**{peer / own:.1f}×**", f"{gain:+.2g}"]


def factors(n, d, true, k):
    rng = np.random.default_rng([n, d])
    x = rng.normal(size=(n, true)) @ rng.normal(size=(true, d))
    x = (x + rng.uniform(0.5, 2, d) * rng.normal(size=(n, d))) * rng.lognormal(size=d)
    return row(
        f"{n:,}, {d:,}, {k}",
        lambda: emvb.fit(emvb.FactorAnalysis(k), x, threads=1),
        lambda: FactorAnalysis(k).fit(x),
        lambda peer: peer.loglike_[-1],
    )


def evidence(x, y, alpha, beta):
    """ln N(y; mean, I / β + X diag(1 / α) Xᵀ), for centred X."""
    x, y = (x - x.mean(axis=0)) * np.sqrt(beta / alpha), y - y.mean()
    precision = np.eye(x.shape[1]) + x.T @ x
    misfit = y @ y - y @ x @ np.linalg.solve(precision, x.T @ y)
    return (
        len(y) * np.log(beta / (2 * np.pi)) - np.linalg.slogdet(precision)[1] - beta * misfit
    ) / 2


def regression(n, p, precisions):
    rng, peer = np.random.default_rng([n, p]), {"shared": BayesianRidge, "each": ARDRegression}
    x = rng.normal(size=(n, p)) + 0.7 * rng.normal(size=(n, 1))
    weights = rng.normal(size=p) * (rng.random(p) < (0.2 if precisions == "each" else 1))
    y = x @ weights + np.sqrt(p) * rng.normal(size=n)
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y)
    return row(
        f"{n:,}, {p:,}",
        lambda: emvb.fit(emvb.Regression("y ~ .", precisions), frame, threads=1),
        lambda: peer[precisions]().fit(frame.drop(columns="y"), frame["y"]),
        lambda found: evidence(x, y, found.lambda_, found.alpha_),
    )


def kernels(n):
    rng = np.random.default_rng(n)
    x = rng.uniform(-10, 10, n)
    y, basis = np.sinc(x / 3) + 0.2 * rng.normal(size=n), np.exp(-((x[:, None] - x) ** 2) / 8)
    model = emvb.Regression("y ~ x", "each", "gaussian", width=2)
    return row(
        f"{n:,} kernels",
        lambda: emvb.fit(model, {"x": x, "y": y}, threads=1),
        lambda: ARDRegression().fit(basis, y),
        lambda found: evidence(basis, y, found.lambda_, found.alpha_),
    )


if __name__ == "__main__":
    header = ["scikit-learn", "emvb", "ratio", "gain (nats)"]
    with one_thread():
        rows = (factors(*shape) for shape in FACTORS)
        table("Milliseconds for factor analysis", ["rows, columns, k", *header], rows)
        rows = (regression(*shape, "shared") for shape in RIDGE)
        table("Milliseconds against BayesianRidge", ["rows, predictors", *header], rows)
        rows = [*(regression(*shape, "each") for shape in SPARSE), *map(kernels, KERNELS)]
        table("Milliseconds against ARDRegression", ["rows, predictors", *header], rows)
