"""The logistic kernels against SciPy's integrators and dense grids."""

import numpy as np
import pytest
from scipy import integrate as scipy_integrate
from scipy.special import expit, logsumexp
from scipy.stats import norm

from emvb.kernels import softplus
from emvb.kernels.logit_quadrature import integrate

MEANS, VARIANCES = (
    a.ravel() for a in np.meshgrid([-30, -4, -0.3, 0, 1.5, 9], [0, 1e-7, 0.2, 1, 9, 900])
)


def test_the_gaussian_expectation_is_the_integral():
    def oracle(mean, sd):
        kink = [np.clip(-mean / sd, -11, 11)] if sd else None
        return scipy_integrate.quad(
            lambda e: np.logaddexp(0, mean + sd * e) * np.exp(-e * e / 2) / np.sqrt(2 * np.pi),
            -12, 12, points=kink, epsabs=1e-12, epsrel=1e-12, limit=200,
        )[0]  # fmt: skip

    expected = list(map(oracle, MEANS, np.sqrt(VARIANCES)))
    found = softplus.gaussian(MEANS, VARIANCES).value
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=2e-9)


def test_the_bounds_are_ordered_and_tight_without_variance():
    values = np.array([bound(MEANS, VARIANCES).value for bound in softplus.BOUNDS.values()])
    assert (np.diff(values, axis=0) > -1e-13).all()
    assert (np.diff(values, axis=0)[:, (VARIANCES >= 1) & (np.abs(MEANS) < 5)] > 1e-4).all()
    for value in values[:, VARIANCES == 0]:
        np.testing.assert_allclose(value, np.logaddexp(0, MEANS[VARIANCES == 0]), atol=1e-14)


@pytest.mark.parametrize("name", softplus.BOUNDS)
def test_the_derivatives_are_those_of_the_value(name):
    bound, h = softplus.BOUNDS[name], 1e-4
    mean, variance = np.array([-3, -0.2, 0.0, 2.5]), np.array([0.3, 0.01, 2.0, 5.0])
    at = bound(mean, variance)
    by_mean = (np.array(bound(mean + h, variance)) - bound(mean - h, variance)) / (2 * h)
    by_variance = (np.array(bound(mean, variance + h)) - bound(mean, variance - h)) / (2 * h)
    np.testing.assert_allclose(by_mean[:3], [at.by_mean, at.by_mean_twice, at.by_both], atol=1e-6)
    expected = [at.by_variance, at.by_both, at.by_variance_twice]
    np.testing.assert_allclose(by_variance[:3], expected, atol=1e-6)


def on_a_grid(offsets, loadings, successes, trials, nodes):
    d, axis = loadings.shape[1], np.linspace(-9, 9, nodes)
    u = np.stack(np.meshgrid(*[axis] * d), axis=-1).reshape(-1, d)
    eta = offsets + u @ loadings.T
    logs = eta @ successes - np.logaddexp(0, eta) @ trials + norm.logpdf(u).sum(axis=1)
    weights = np.exp(logs - logsumexp(logs))
    covariance = np.atleast_2d(np.cov(u.T, aweights=weights, ddof=0))
    log = logsumexp(logs) + d * np.log(axis[1] - axis[0])
    return log, weights @ u, covariance, weights @ expit(eta)


@pytest.mark.parametrize(
    ("d", "sd", "trials", "nodes", "error"),
    [
        (1, 1e-3, 1, 201, 2e-9),
        (1, 0.7, 1, 2001, 2e-9),
        (1, 3, 200, 20001, 1e-8),
        (1, 25, 1, 20001, 1e-8),
        (1, 25, 30, 40001, 1e-8),
        (2, 1, 1, 121, 1e-7),
        (2, 4, 3, 451, 1e-7),
        (3, 1, 1, 49, 2e-6),
    ],
)
def test_quadrature_equals_a_dense_grid(d, sd, trials, nodes, error):
    rng, edges = np.random.default_rng(d), np.array([0, 1, 4, 10, 16])
    offsets, n = rng.normal(0, 1.5, 16), np.full(16, float(trials))
    loadings = sd * np.column_stack([np.ones(16), rng.normal(0, 0.6, (16, d - 1))])
    y = rng.binomial(trials, expit(offsets)).astype(float)
    y[1:4], y[4:10] = 0, trials
    found = integrate(edges, offsets[None], loadings[None], y, n)
    for g, rows in enumerate(map(slice, edges, edges[1:])):
        log, mean, covariance, chances = on_a_grid(
            offsets[rows], loadings[rows], y[rows], n[rows], nodes
        )
        assert found.logs[0, g] == pytest.approx(log, abs=error)
        np.testing.assert_allclose(found.means[0, g], mean, atol=200 * error)
        np.testing.assert_allclose(found.covariances[0, g], covariance, atol=200 * error)
        np.testing.assert_allclose(found.chances[0, rows], chances, atol=200 * error)


def test_a_bad_member_of_a_batch_leaves_the_others_alone():
    offsets, loadings = np.zeros((3, 2)), np.ones((3, 2, 1))
    offsets[0, 0], loadings[2, 1] = np.nan, np.inf
    logs = integrate(np.array([0, 2]), offsets, loadings, np.array([0.0, 1]), np.ones(2)).logs[:, 0]
    assert np.isnan(logs[[0, 2]]).all()
    assert logs[1] == pytest.approx(on_a_grid(offsets[1], loadings[1], [0, 1], [1, 1], 201)[0])
