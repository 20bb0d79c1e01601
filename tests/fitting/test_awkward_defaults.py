"""Data on which a shortcut in the defaults (a subsample, a scale, a threshold) could mislead."""

import math
from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import emvb
from emvb import Gaussian, Mixture
from tests import oracles


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("block", ["weights", "covariances"])
def test_the_search_gives_each_cluster_the_fixed_value_that_suits_it(block, rng):
    weights, variances = rng.permutation(np.arange(1, 7)) / 21, rng.permutation(6) * 0.5 + 0.3
    truth = {"weights": weights, "means": 15.0 * np.arange(6), "covariances": variances}
    x = Mixture(Gaussian(), 6).simulate(1000, truth).data
    model = Mixture(Gaussian(), 6, fixed={block: truth[block]})
    assert emvb.fit(model, x).log_likelihood >= emvb.fit(model, x, init=truth).log_likelihood - 1e-6


@pytest.mark.parametrize("method", ["map", "vb"])
@pytest.mark.parametrize("rounded", [False, True])
def test_a_distant_cluster_does_not_inflate_the_default_prior(method, rounded, rng):
    x = rng.normal(size=(3, 200)) + np.array([[0], [6], [1000]])
    x = np.round(0.7 * x) if rounded else x
    fit = emvb.fit(Mixture(Gaussian(), 3), x.ravel(), method)
    assert_allclose(fit.parameters["covariances"].ravel(), x.var(axis=1), rtol=0.15)


@pytest.mark.parametrize("family", [emvb.Exponential(), emvb.Gamma()], ids=str)
def test_long_waits_do_not_swamp_the_rate_of_short_ones(family, rng):
    x = np.append(rng.exponential(1, 200), rng.exponential(1e8, 200))
    em, vb = (emvb.fit(Mixture(family, 2), x, method) for method in ("em", "vb"))
    assert_allclose(vb.parameters["rates"], em.parameters["rates"], rtol=0.03)


def test_a_rare_high_rate_is_not_shrunk_to_the_mean(rng):
    x = np.append(rng.poisson(0.01, 5000), high := rng.poisson(9, 20))
    rates = emvb.fit(Mixture(emvb.Poisson(), 2), x, "vb").parameters["rates"]
    assert rates[1, 0] == pytest.approx(high.mean(), rel=0.03)


def test_the_default_prior_ignores_the_order_of_rows(rng):
    x = rng.normal(size=20_000) * np.tile([0.01, 1], 10_000) + np.tile([0, 50], 10_000)
    priors = [emvb.fit(Mixture(Gaussian(), 2), np.roll(x, i), max_iter=0).prior for i in (0, 1)]
    assert_allclose(priors[0]["scale"], priors[1]["scale"], rtol=1e-9)


def test_a_few_heavy_rows_are_not_missed_by_the_subsample(rng):
    x = np.append(rng.normal(size=60_000) + 8 * (np.arange(60_000) % 2), rng.normal(4, 0.2, 15))
    weights, model = np.append(np.ones(60_000, int), np.full(15, 3000)), Mixture(Gaussian(), 3)
    weighted, repeated = emvb.fit(model, x, weights=weights), emvb.fit(model, x.repeat(weights))
    assert weighted.log_likelihood == pytest.approx(repeated.log_likelihood, abs=1e-3)


def test_a_rare_cluster_is_not_missed_by_the_subsample(rng):
    x = np.append(rng.normal(size=400_000) + 4 * (np.arange(400_000) % 2), rng.normal(40, 1, 12))
    assert emvb.fit(Mixture(Gaussian(), 3), x).counts[2] == pytest.approx(12)


def test_a_column_that_is_constant_only_in_the_subsample_is_no_collapse(rng):
    x = np.column_stack([rng.normal(size=200_000), np.arange(200_000) < 3])
    fit = emvb.fit(Mixture(Gaussian(), 1), x)
    assert fit.status == "converged"
    assert_allclose(fit.parameters["covariances"][0], np.cov(x.T, bias=True), atol=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_a_sparse_column_gives_no_converged_spike(seed):
    x = np.random.default_rng(seed).normal(size=(300, 2))
    x[15:, 1] = np.nan
    fit = emvb.fit(Mixture(Gaussian(), 3), x, restarts=6, max_iter=500)
    assert (
        fit.status != "converged" or np.linalg.eigvalsh(fit.parameters["covariances"]).min() > 1e-5
    )


def test_a_custom_family_collapses_by_any_parameter(rng):
    normal = emvb.Custom(lambda x, m, s: stats.norm.logpdf(x, m, s), {"m": "real", "s": "positive"})
    x = np.append(rng.beta(2, 5, 100), np.full(10, 0.9))
    for family in (normal, emvb.from_scipy("beta")):
        fit = emvb.fit(Mixture(family, 2), x, restarts=4, max_iter=200)
        assert not fit.usable or fit.log_likelihood < 80


def test_a_small_rate_that_rests_on_many_events_is_not_on_the_boundary(rng):
    low = rng.poisson(2.3, 100)
    fit = emvb.fit(Mixture(emvb.Poisson(), 2), np.append(low, rng.poisson(1e6, 100)))
    assert fit.standard_errors["rates"][0, 0] == pytest.approx(math.sqrt(low.mean() / 100))


def test_a_simulated_multinomial_keeps_its_totals(rng):
    z = np.arange(200) % 2
    x = rng.multinomial(np.where(z, 1000, 20), np.where(z[:, None], [0.9, 0.1], [0.2, 0.8]))
    fit = emvb.fit(Mixture(emvb.Multinomial(), 1), x[z == 0].tolist() + [[0, 1]] * 100)
    found = emvb.bootstrap(fit, 300, parametric=True).standard_errors["probabilities"]
    assert_allclose(found, fit.standard_errors["probabilities"], rtol=0.15)
    drawn = fit.joint.sample(fit.beliefs, np.array([200]), rng, like=x)[1]
    assert (drawn.sum(axis=1) == x.sum(axis=1)).all()


def test_init_counts_among_the_starts():
    model, x = Mixture(Gaussian(), 2), emvb.datasets.load("faithful")
    starts = emvb.fit(model, x, init=emvb.fit(model, x), restarts=10).starts
    fresh = emvb.fit(model, x, restarts=9).starts
    assert (starts.tried, starts.agreed) == (10, fresh.agreed + 1)


@pytest.mark.parametrize("seed", range(6))
def test_advis_gaussian_has_the_order_of_its_parameters(seed):
    x = np.random.default_rng(seed).normal(size=400) * np.tile([1, 6], 200)
    fit = emvb.fit(Mixture(Gaussian(), 2), np.append(x, -x), "advi", verify=False, seed=seed)
    density = fit.problem.density()
    assert_allclose(density.locate(fit.beliefs).mean(axis=0), fit.q.mean, atol=1e-9)


def test_the_evidence_counts_labellings_that_a_fixed_block_barely_tells_apart(rng):
    prior = {"mean": [30.0], "mean_precision": 1e-3, "degrees_of_freedom": 3.0, "scale": [[1.0]]}
    groups = rng.normal(size=(4, 600, 1)) + 20 * np.arange(4)[:, None, None]
    groups, weights = [g[: 600 - 9 * j] for j, g in enumerate(groups)], [0.24, 0.247, 0.253, 0.26]
    labellings = [np.log(order) @ list(map(len, groups)) for order in permutations(weights)]
    truth = oracles.gaussian_marginal(groups, prior) + logsumexp(labellings)
    model = Mixture(Gaussian(), 4, prior=prior, fixed={"weights": weights})
    found = emvb.evidence(model, np.concatenate(groups))
    assert found.reliable
    assert found.log_evidence == pytest.approx(truth, abs=4 * found.log_evidence_se + 1e-6)


def test_another_models_evidence_is_refused():
    x, model = [1, 2, 2, 7, 9], Mixture(emvb.Poisson(), 2)
    other = emvb.evidence(Mixture(emvb.Poisson(), 2, prior={"rate": 5.0}), x)
    with pytest.raises(emvb.InputError, match="same model, prior and data"):
        emvb.diagnose(emvb.fit(model, x, "vb"), evidence=other)


@pytest.mark.parametrize(("d", "n", "apart"), [(10, 150, 3.0), (20, 1000, 1.0)])
@pytest.mark.parametrize("method", ["map", "vb"])
def test_the_default_prior_does_not_merge_distinct_clusters_of_many_columns(d, n, apart, method):
    rng = np.random.default_rng(3)
    centres, z = apart * rng.normal(size=(3, d)), rng.integers(0, 3, n)
    fit = emvb.fit(Mixture(Gaussian(), 3), rng.normal(size=(n, d)) + centres[z], method)
    assert_allclose(np.sort(fit.counts), np.sort(np.bincount(z)), atol=2)


def test_the_default_prior_is_thin_where_the_data_are(rng):
    first = rng.normal(size=1000) + 5 * (np.arange(1000) % 2)
    x = np.column_stack([first, first + 0.01 * rng.normal(size=1000)])
    thinnest = np.linalg.eigvalsh(
        emvb.fit(Mixture(Gaussian(), 2), x, "vb").parameters["covariances"]
    )
    assert (thinnest[:, 0] < 2 * 0.01**2 / 2).all()


def test_starts_that_collapse_onto_repeated_rows_are_mentioned(rng):
    x = np.append(rng.normal(size=300) + 6 * (np.arange(300) % 2), np.full(12, 1.7))
    fit = emvb.fit(Mixture(Gaussian(), 4), np.append(x, np.full(30, 7.4)))
    assert any("collapsed onto" in note and "repeat" in note for note in fit.notes)


def test_a_posterior_that_holds_a_shape_at_a_point_is_not_endorsed(rng):
    fit = emvb.fit(Mixture(emvb.Gamma(), 1), rng.gamma(9, size=200), "vb")
    trust = emvb.diagnose(fit).trust
    assert not trust.trusted
    assert "holds shapes at a point" in trust.verdict
