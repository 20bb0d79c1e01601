import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from emvb import priors
from emvb.priors.supports import Positive, Real, UnitInterval
from tests.oracles import jacobian

DRAWS = 40_000
MATRIX = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 1.5]])
A = np.array

# Each distribution, another of its kind, and SciPy's twin of the first.
PAIRS = {
    "dirichlet": (
        priors.Dirichlet(A([1.5, 4.2, 2.0])),
        priors.Dirichlet(A([0.7, 1.0, 3.0])),
        stats.dirichlet([1.5, 4.2, 2.0]),
    ),
    "beta": (priors.Beta(A([2.5, 4.0])), priors.Beta(A([0.5, 1.2])), stats.beta(2.5, 4.0)),
    "gamma": (
        priors.Gamma(A(3.3), A(0.7)),
        priors.Gamma(A(0.8), A(0.1)),
        stats.gamma(3.3, scale=1 / 0.7),
    ),
    "normal": (
        priors.Normal(A([1.0, -2, 0]), np.linalg.inv(MATRIX)[None]),
        priors.Normal(np.zeros(3), 0.3 * MATRIX[None]),
        stats.multivariate_normal([1.0, -2, 0], MATRIX),
    ),
    "inverse-wishart": (
        priors.InverseWishart(A(15.4), MATRIX),
        priors.InverseWishart(A(2.3), np.eye(3)),
        stats.invwishart(15.4, MATRIX),
    ),
}
each = pytest.mark.parametrize(("own", "other", "twin"), PAIRS.values(), ids=PAIRS)


def draws(distribution):
    batch = distribution.map(lambda array: np.broadcast_to(array, (DRAWS, *array.shape)))
    return batch.sample(np.random.default_rng(0))


def assert_averages_to(values, expected):
    assert (abs(values.mean(axis=0) - expected) < 4.5 * values.std(axis=0) / DRAWS**0.5).all()


def tangent(value):
    """A direction that stays in the support: symmetric for a matrix, summing to 0 for a vector."""
    direction = np.random.default_rng(1).standard_normal(np.shape(value))
    return direction + direction.T - (2 * direction.mean() if direction.ndim == 1 else 0)


@each
def test_density_and_gradient_are_scipys(own, other, twin):
    for value in draws(own)[:3]:
        way = tangent(value)
        assert_allclose(own.log_density(value), twin.logpdf(value), rtol=1e-11)
        slope = jacobian(lambda t, v=value, w=way: twin.logpdf(v + t[0] * w), np.zeros(1), 1e-7)
        assert_allclose((own.gradient(value) * way).sum(), slope, rtol=1e-5)


@each
def test_the_mode_is_stationary(own, other, twin):
    assert abs((own.gradient(own.mode) * tangent(own.mode)).sum()) < 1e-10


@each
def test_moments_and_kl_match_draws(own, other, twin):
    values = draws(own)
    assert_allclose(own.mean, twin.mean() if callable(twin.mean) else twin.mean, rtol=1e-12)
    assert_averages_to(values, own.mean)
    assert_averages_to((values - own.mean) ** 2, own.variance)
    assert_averages_to(own.log_density(values) - other.log_density(values), own.kl(other))
    assert_allclose(own.kl(other) - own.kl(own), own.kl(other), rtol=1e-12)


def test_the_expectations_that_e_steps_use():
    for name in ("dirichlet", "beta", "gamma"):
        assert_averages_to(np.log(draws(PAIRS[name][0])), PAIRS[name][0].mean_log)
    beta, wishart = PAIRS["beta"][0], PAIRS["inverse-wishart"][0]
    assert_averages_to(np.log1p(-draws(beta)), beta.mean_log_complement)
    assert_averages_to(np.linalg.inv(matrices := draws(wishart)), wishart.precision)
    assert_averages_to(np.linalg.slogdet(matrices)[1], wishart.whitened[1])


def test_a_sparse_dirichlet_draws_usable_probabilities():
    values = draws(priors.Dirichlet(np.full(4, 1e-4)))
    assert (values > 0).all()
    assert_allclose(values.sum(axis=1), 1)
    assert_averages_to(values, 0.25)


@pytest.mark.parametrize("support", [Real(()), Positive(()), UnitInterval(())])
def test_a_warped_normal_is_a_change_of_variables(support):
    prior, free = priors.WarpedNormal(support, A(0.3), A(0.8)), stats.norm(0.3, 0.8)
    value = A([0.6])
    density = jacobian(lambda v: free.cdf(support.inverse(v)), value)[0]
    assert_allclose(prior.log_density(value), np.log(density), atol=1e-8)
    assert_allclose(prior.gradient(value), jacobian(prior.log_density, value)[0], rtol=1e-7)
    assert stats.kstest(support.inverse(draws(prior)), free.cdf).pvalue > 1e-3
