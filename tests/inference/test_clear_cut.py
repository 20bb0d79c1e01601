"""The search stops early only where a longer one would find nothing."""

import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

import emvb
from emvb import Gaussian, Mixture


def clusters(centres, sizes, seed=0):
    rng, centres = np.random.default_rng(seed), np.array(centres, dtype=float)
    return centres.repeat(sizes, axis=0) + rng.normal(size=(sum(sizes), centres.shape[1]))


@pytest.mark.parametrize("seed", range(3))
def test_distinct_clusters_need_only_the_first_starts(seed):
    x = clusters([[0, 0], [9, 0], [0, 9], [9, 9]], [300, 100, 200, 150], seed)
    fit = emvb.fit(Mixture(Gaussian(), 4), x)
    peer = GaussianMixture(4, n_init=10, tol=1e-10, reg_covar=0, random_state=0).fit(x)
    assert (fit.starts.tried, fit.status) == (10, "converged")
    assert fit.log_likelihood == pytest.approx(peer.score(x) * len(x), abs=1e-6)


@pytest.mark.parametrize(
    ("centres", "sizes"),
    [
        pytest.param([[0], [2], [20]], [200, 200, 200], id="overlapping"),
        pytest.param([[0], [9], [30], [60]], [200, 200, 200, 200], id="two in one"),
        pytest.param([[0], [9], [30], [60]], [400, 8, 200, 200], id="a small one in a large one"),
        pytest.param([[0], [30], [60]], [200, 200, 12], id="few rows"),
    ],
)
def test_any_doubt_brings_every_start(centres, sizes):
    assert emvb.fit(Mixture(Gaussian(), 3), clusters(centres, sizes)).starts.tried >= 30


def test_a_stated_number_of_starts_is_kept():
    x = clusters([[0], [20]], [200, 200])
    assert emvb.fit(Mixture(Gaussian(), 2), x, restarts=25).starts.tried == 25


def test_a_late_start_keeps_its_own_history():
    x = emvb.datasets.load("galaxies")
    for seed in range(4):
        fit = emvb.fit(Mixture(Gaussian(), 4), x, seed=seed)
        iterations, values = fit.history.T
        assert (iterations[0], values[-1]) == (0, fit.log_likelihood)
        assert (np.diff(iterations) > 0).all()
        assert (np.diff(values) > -1e-9).all()
