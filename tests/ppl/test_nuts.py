"""The sampler's driver, on a Gaussian whose moments are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kstest, loggamma

from emvb.inference.gaussian_q import GaussianQ
from emvb.ppl.lockstep import ask, together
from emvb.ppl.nuts import rounding, sample

ROOT = np.array([[8, 0, 0], [0.3, 0.05, 0], [-1, 0.5, 1]])
COVARIANCE = ROOT @ ROOT.T


class Skewed:
    size = 3

    def __init__(self):
        self.batches = []

    def value_and_gradient(self, u):
        self.batches.append(len(u))
        slopes = -np.linalg.solve(COVARIANCE, u.T).T
        return np.vecdot(u, slopes) / 2, slopes


def test_draws_and_their_gradients_give_a_gaussians_covariance():
    # Whatever their own spread, provided that it swamps the pull towards the identity.
    points = 1e4 * np.random.default_rng(0).random((6, 3))
    root = rounding(points, Skewed().value_and_gradient(points)[1])
    assert_allclose(root, ROOT, rtol=1e-3, atol=1e-9)


def test_chains_share_their_gradients_and_mend_poor_coordinates():
    target, rng = Skewed(), np.random.default_rng(0)
    u, stats = sample(target, GaussianQ(np.ones(3), np.eye(3)), 150, 80, 3, rng)
    white = np.linalg.solve(ROOT, u.T)
    assert_allclose(white.mean(axis=1), 0, atol=0.2)
    assert_allclose(np.cov(white), np.eye(3), atol=0.3)
    assert np.median(target.batches) == 3
    # In the first coordinates a trajectory takes about a hundred steps.
    assert stats["n_steps"].mean() < 10
    assert len(np.unique(u.reshape(3, 150, 3)[:, -1, 0])) == 3


def test_jobs_of_unequal_length_get_their_own_answers():
    def job(count):
        return lambda: [ask(10 * count + step) for step in range(count)]

    found = together([job(2), job(0), job(3)], lambda questions: [-q for q in questions])
    assert found == [[-20, -21], [], [-30, -31, -32]]
    with pytest.raises(ZeroDivisionError):
        together([job(1), lambda: 1 / ask(0)], list)


class LogGamma:
    """ln of gamma variables, which is lopsided. The user interrupts after `patience` passes."""

    size, shapes = 2, np.array([1.0, 20.0])
    start = GaussianQ(np.zeros(2), np.eye(2))

    def __init__(self, patience=np.inf):
        self.patience = patience

    def value_and_gradient(self, u):
        self.patience -= 1
        if self.patience < 0:
            raise KeyboardInterrupt
        return (self.shapes * u - np.exp(u)).sum(axis=1), self.shapes - np.exp(u)


def test_one_chain_finds_a_lopsided_posterior():
    u, _ = sample(LogGamma(), LogGamma.start, 400, 60, 1, np.random.default_rng(0))
    for draws, shape in zip(u.T, LogGamma.shapes, strict=True):
        assert kstest(draws, loggamma(shape).cdf).statistic < 0.1


@pytest.mark.parametrize("tune", [0, 3])
def test_a_seed_gives_the_same_draws_even_after_an_interruption(tune):
    def run(target):
        return sample(target, LogGamma.start, 10, tune, 2, np.random.default_rng(0))[0]

    first = run(LogGamma())
    with pytest.raises(KeyboardInterrupt):
        run(LogGamma(patience=5))
    assert_array_equal(run(LogGamma()), first)
    assert not np.array_equal(first[:10], first[10:])
