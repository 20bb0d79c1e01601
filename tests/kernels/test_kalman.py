"""The Gaussian chain's E-steps, against the dense Gaussian over all states and cells at once."""

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from emvb.kernels import kalman
from emvb.kernels.kalman import System
from emvb.models.state_space import posteriors
from emvb.models.state_space.posteriors import Series


def random_system(d, k, rng):
    def covariance():
        root = rng.normal(size=(k, k))
        return root @ root.T / k + 0.3 * np.eye(k)

    transition = rng.normal(size=(k, k))
    transition *= 0.8 / np.abs(np.linalg.eigvals(transition)).max()
    dynamics = transition, rng.normal(size=k), covariance()
    outputs = rng.normal(size=(d, k)), rng.normal(size=d), rng.uniform(0.2, 2, d)
    return System(rng.normal(size=k), covariance(), *dynamics, *outputs)


def batched(*systems):
    return System(*map(np.array, zip(*systems, strict=True)))


def dense(system, rows):
    """ln p(y), and the mean (n k,) and covariance of all the states given y, for one sequence."""
    n, k = len(rows), len(system.drift)
    walk = np.linalg.inv(np.eye(n * k) - np.kron(np.eye(n, k=-1), system.transition))
    mean = walk @ np.concatenate([system.initial_mean, *[system.drift] * (n - 1)])
    prior = (
        walk @ block_diag(system.initial_covariance, *[system.state_covariance] * (n - 1)) @ walk.T
    )
    seen = ~np.isnan(rows.ravel())
    view = np.kron(np.eye(n), system.loadings)[seen]
    error = (rows - system.offsets).ravel()[seen] - view @ mean
    total = view @ prior @ view.T + np.diag(np.tile(system.observation_variances, n)[seen])
    gain = np.linalg.solve(total, view @ prior).T
    value = multivariate_normal(cov=total).logpdf(error) if seen.any() else 0.0
    return value, mean + gain @ error, prior - gain @ view @ prior


def products(system, rows, mean, covariance):
    """Σ E[z zᵀ] for the outputs, the dynamics and the start, with z as in `Regression`."""
    (n, d), k = rows.shape, len(system.drift)
    moments = block_diag(0, covariance) + np.outer(np.r_[1, mean], np.r_[1, mean])
    one, states = np.eye(1 + n * k)[:1], np.eye(1 + n * k)[1:].reshape(n, k, -1)

    def gram(*parts):
        return np.vstack(parts) @ moments @ np.vstack(parts).T

    outputs, dynamics = np.zeros((d, k + 2, k + 2)), np.zeros((1, 2 * k + 1, 2 * k + 1))
    for t, j in np.argwhere(~np.isnan(rows)):
        error = (rows[t, j] - system.offsets[j]) * one - system.loadings[j] @ states[t]
        outputs[j] += gram(one, states[t], error)
    for t in range(n - 1):
        shock = states[t + 1] - system.transition @ states[t] - system.drift[:, None] * one
        dynamics += gram(one, states[t], shock)
    return outputs, dynamics, gram(one, states[0] - system.initial_mean[:, None] * one)[None]


def factorised(covariance, k, family):
    """The best Gaussian's covariance in a family, and its KL from the truth."""
    time, coordinate = np.divmod(np.arange(len(covariance)), k)
    same = {"time": time, "coordinates": coordinate, "mean-field": np.arange(len(time))}[family]
    own = np.linalg.inv(np.linalg.inv(covariance) * (same == same[:, None]))
    trace = np.trace(np.linalg.solve(covariance, own))
    log_ratio = np.linalg.slogdet(covariance)[1] - np.linalg.slogdet(own)[1]
    return own, (trace - len(own) + log_ratio) / 2


def case(d, k, seed):
    """Sequences of 1, 7 and 90 rows. The last has gaps, and stretches long enough to settle."""
    rng = np.random.default_rng(seed)
    rows = 2 * rng.normal(size=(98, d))
    rows[:12][rng.random((12, d)) < 0.3] = np.nan
    rows[8], rows[60:63], rows[63:, 0] = np.nan, np.nan, np.nan
    return random_system(d, k, rng), Series(rows, np.array([0, 1, 8, 98]), np.array([2, 0.5, 1]))


def expected(system, series, family="exact"):
    value, sums = 0.0, [0, 0, 0]
    for rows, weight in zip(np.split(series.rows, series.edges[1:-1]), series.weights, strict=True):
        own, mean, covariance = dense(system, rows)
        kl = 0
        if family != "exact":
            covariance, kl = factorised(covariance, len(system.drift), family)
        value += weight * (own - kl)
        parts = products(system, rows, mean, covariance)
        sums = [total + weight * part for total, part in zip(sums, parts, strict=True)]
    return value, sums


def whole_products(statistics, member=0):
    for each in (statistics.outputs, statistics.dynamics, statistics.start):
        whole, r = each.products[member].copy(), each.noise.shape[-1]
        whole[:, -r:, -r:] += each.count[member, :, None, None] * each.noise[member]
        yield whole


@pytest.mark.parametrize("family", ["exact", "time", "coordinates", "mean-field"])
@pytest.mark.parametrize(("d", "k"), [(1, 1), (1, 3), (3, 2)])
def test_each_e_step_equals_the_dense_gaussian(d, k, family):
    system, series = case(d, k, seed=d + k)
    pair = batched(random_system(d, k, np.random.default_rng(9)), system)
    if family == "exact":
        shares, statistics = posteriors.exact(pair, series)
    else:
        shares, statistics = posteriors.restricted(pair, series, family)
    value, sums = expected(system, series, family)
    assert shares[1] @ series.frequencies == pytest.approx(value, abs=1e-9)
    for ours, theirs in zip(whole_products(statistics(), 1), sums, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-8)


def test_draws_average_to_the_exact_statistics():
    system, series = case(3, 2, seed=0)
    _, statistics = posteriors.drawn(batched(system), series, 20_000, np.random.default_rng(0))
    for ours, theirs in zip(whole_products(statistics()), expected(system, series)[1], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0.01, atol=0.15)


def test_settled_covariances_change_nothing():
    system, series = case(3, 2, seed=0)
    (quick, path), (slow, _) = (
        kalman.forward(batched(system), series.rows, series.edges, every) for every in (False, True)
    )
    assert path.firsts.sum() < 90
    np.testing.assert_allclose(quick, slow, rtol=1e-12)


def test_row_moments_equal_the_dense_gaussian():
    system, series = case(3, 2, seed=2)
    rows = series.rows[8:20]
    one = Series(rows, np.array([0, 12]), np.ones(1))
    means, variances = posteriors.row_moments(batched(system), one, "exact")
    _, mean, covariance = dense(system, rows)
    np.testing.assert_allclose(means[:, :2].ravel(), mean, rtol=1e-9)
    np.testing.assert_allclose(variances[:, :2].ravel(), covariance.diagonal(), rtol=1e-9)
    _, mean, covariance = dense(system, np.vstack([rows[:-1], np.nan * rows[-1]]))
    spread = (system.loadings @ covariance[-2:, -2:] @ system.loadings.T).diagonal()
    np.testing.assert_allclose(means[-1, 5:], system.offsets + system.loadings @ mean[-2:])
    np.testing.assert_allclose(variances[-1, 5:], spread + system.observation_variances)


def test_a_variance_may_be_zero():
    system, series = case(3, 2, seed=3)
    system.observation_variances[1] = 0
    system = system._replace(state_covariance=np.outer([1, 2.0], [1, 2.0]))
    shares, statistics = posteriors.exact(batched(system), series)
    value, sums = expected(system, series)
    assert shares[0] @ series.frequencies == pytest.approx(value, rel=1e-9)
    for ours, theirs in zip(whole_products(statistics()), sums, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-7)


def test_a_vague_start_costs_no_digits():
    """With a prior 1e19 times the noise, the level is known from the one cell alone."""
    ones = np.ones((1, 1))
    system = System(0 * ones, 1e7 * ones[None], ones[None], 0 * ones, 2e-12 * ones[None],
                    ones[None], 0 * ones, 1e-12 * ones)  # fmt: skip
    series = Series(np.array([[3e-6], [np.nan]]), np.array([0, 2]), np.ones(1))
    _, variances = posteriors.row_moments(system, series, "exact")
    np.testing.assert_allclose(variances[:, 0], [1e-12, 3e-12], rtol=1e-9)
