"""Whole default fits of Gaussian chains, against statsmodels and against pykalman's EM."""

import time

import numpy as np
from common import one_thread, seconds, table
from pykalman import KalmanFilter
from statsmodels.tsa.statespace.dynamic_factor_mq import DynamicFactorMQ
from statsmodels.tsa.statespace.structural import UnobservedComponents

import emvb

FIRST_LEVEL = {"initial_mean": 0.0, "initial_variance": 1e7}
#: Rows, and the level's variance as a share of the observations'.
LEVELS = [(100, 0.1), (2_000, 0.01), (100_000, 0.1)]
#: Rows, columns and coordinates.
SYSTEMS = [(200, 4, 2), (2_000, 20, 4)]
#: pykalman is stopped after this many times emvb's time, or this near to its log-likelihood.
PATIENCE, NEAR = 50, 0.001


def row(name, peer, own, lead):
    return name, f"{1e3 * peer:,.0f}", f"{1e3 * own:.1f}", f"{lead:+.1g}", f"**{peer / own:.1f}×**"


def local_level(n, ratio):
    truth = {"observation_variance": 100.0, "level_variance": 100 * ratio}
    return emvb.LocalLevel(prior=FIRST_LEVEL), emvb.LocalLevel().simulate(n, truth, seed=n).data


def against_statsmodels(n, ratio):
    model, y = local_level(n, ratio)
    found = {}

    def theirs():
        peer = UnobservedComponents(y, "llevel", loglikelihood_burn=0)
        peer.initialize_known(np.zeros(1), np.full((1, 1), FIRST_LEVEL["initial_variance"]))
        found["theirs"] = peer.fit(disp=False).llf

    def ours():
        found["ours"] = emvb.fit(model, y, threads=1).log_likelihood

    times = seconds(theirs, ours, repeats=1 if n > 10_000 else 15, warm_up=n <= 10_000)
    return row(f"{n:,}", *times, found["ours"] - found["theirs"])


def against_pykalman(name, model, y, peer, learned):
    """Both fit the same model: pykalman is given emvb's first state, and diagonal noise."""
    fit = emvb.fit(model, y, threads=1)
    (own,) = seconds(lambda: emvb.fit(model, y, threads=1), warm_up=False)
    peer, spent, behind = peer(fit), 0.0, np.inf
    while spent < PATIENCE * own and behind > NEAR:
        start = time.perf_counter()
        peer.em(y, n_iter=1, em_vars=["observation_covariance", *learned])
        peer.observation_covariance = np.diag(peer.observation_covariance.diagonal())
        spent += time.perf_counter() - start
        behind = fit.log_likelihood - peer.loglikelihood(y)
    ratio = f"**{'> ' * bool(behind > NEAR)}{spent / own:,.0f}×**"
    return name, f"{1e3 * spent:,.0f}", f"{1e3 * own:.1f}", f"{behind:+.2g}", ratio


def level_case(n, ratio):
    model, y = local_level(n, ratio)
    first = {"initial_state_mean": [0.0], "initial_state_covariance": [[1e7]]}
    learned = ["transition_covariance"]
    return f"local level, {n:,}", model, y, lambda fit: KalmanFilter(**first), learned


def system(n, d, k):
    rng, model = np.random.default_rng(n), emvb.StateSpace(k)
    transition = np.linalg.qr(rng.standard_normal((k, k)))[0] * rng.uniform(0.7, 0.95, k)
    truth = {"transition": transition, "loadings": rng.standard_normal((d, k))}
    return model.simulate(n, truth | {"observation_variances": rng.uniform(0.5, 2, d)}).data


def against_dynamic_factors(n, d, k):
    """The peer also estimates the first state's covariance, which is worth a nat or so to it."""
    y, found = system(n, d, k), {}

    def theirs():
        peer = DynamicFactorMQ(y, factor_multiplicities=k, idiosyncratic_ar1=False)
        # It standardises the columns.
        found["theirs"] = peer.fit(disp=False).llf - n * np.log(y.std(axis=0, ddof=1)).sum()

    def ours():
        found["ours"] = emvb.fit(emvb.StateSpace(k), y, threads=1).log_likelihood

    times = seconds(theirs, ours, repeats=2)
    return row(f"{n:,} × {d}, k = {k}", *times, found["ours"] - found["theirs"])


def system_case(n, d, k):
    model, y = emvb.StateSpace(k), system(n, d, k)

    def peer(fit):
        return KalmanFilter(
            transition_matrices=np.eye(k) / 2,
            observation_matrices=np.linalg.svd(y - y.mean(axis=0), full_matrices=False)[2][:k].T,
            observation_offsets=y.mean(axis=0),
            initial_state_covariance=fit.parameters["initial_covariance"],
        )

    learned = [
        f"{part}_{kind}"
        for part in ("transition", "observation")
        for kind in ("matrices", "offsets")
    ]
    return f"state space, {n:,} × {d}, k = {k}", model, y, peer, learned


if __name__ == "__main__":
    ending = ["emvb", "emvb's lead in nats", "ratio"]
    with one_thread():
        rows = (against_statsmodels(*shape) for shape in LEVELS)
        title = "Milliseconds to fit a local level: statsmodels and emvb"
        table(title, ["rows", "UnobservedComponents", *ending], rows)
        rows = (against_dynamic_factors(*shape) for shape in SYSTEMS)
        title = "Milliseconds to fit a state-space model: statsmodels' EM and emvb"
        table(title, ["rows × columns", "DynamicFactorMQ", *ending], rows)
        cases = [*(level_case(*s) for s in LEVELS[:2]), *(system_case(*s) for s in SYSTEMS)]
        title = f"Milliseconds to fit: pykalman's EM, for up to {PATIENCE} times as long, and emvb"
        table(title, ["model, rows", "pykalman", *ending], (against_pykalman(*c) for c in cases))
