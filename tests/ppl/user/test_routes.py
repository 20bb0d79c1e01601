"""Verdicts and likelihoods against published values, brute force and the built-in models."""

from functools import partial
from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, optimize, special, stats

import emvb
from emvb.errors import InputError
from emvb.ppl.user import structure
from emvb.priors import Role
from emvb.priors.block import read_points
from emvb.problem import Problem
from emvb.protocols import Q
from tests.ppl.user import models

pytestmark = pytest.mark.filterwarnings("ignore:Scan return signature", "ignore:the Potential")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def bound(model, theta, family="exact"):
    problem = Problem.of(model, None)
    points = read_points(problem.joint(Role.MAXIMUM).blocks, theta)
    with np.errstate(all="ignore"):
        return problem.sweep(Role.MAXIMUM).log_likelihood(points, Q(family))[0]


def maximum(log_likelihood, start):
    return -optimize.minimize(lambda x: -log_likelihood(*x), start, method="BFGS").fun


@pytest.mark.parametrize(
    ("make", "route", "expected"),
    [
        (models.indexed_mixture, "enumeration", -1034.00175),
        (models.switched_mixture, "enumeration", -1034.00175),
        (models.marginal_mixture, "enumeration", -1034.00175),
        slow(models.one_hot_mixture, "enumeration", -1034.00175),
        slow(models.multivariate_mixture, "enumeration", -1130.26396),
        slow(partial(models.multivariate_mixture, marginal=True), "enumeration", -1130.26396),
        slow(
            partial(models.indexed_mixture, models.column("galaxies"), 3), "enumeration", -203.17923
        ),
        (models.weighted_mixture, "closed form", -1989.94586),
        (models.potential_hmm, "forward-backward", -341.87870),
        (models.scan_hmm, "forward-backward", -341.87870),
        slow(models.custom_hmm, "forward-backward", -341.87870),
        slow(partial(models.potential_hmm, 3), "forward-backward", -328.52748),
        slow(partial(models.potential_hmm, counted=True), "forward-backward", -341.87870),
        slow(models.forward_hmm, "closed form", -341.87870),
        (models.correlated_effects, "closed form", -875.96967),
        slow(models.uncentred_effects, "closed form", -875.96967),
        (models.design_matrix_effects, "closed form", -163.66353),
        slow(models.local_level, "closed form", -641.58558),
        (models.logistic_effects, "quadrature", -91.98337),
        (models.uncentred_logistic, "quadrature", -91.98337),
    ],
)
def test_published_likelihoods(make, route, expected):
    model = emvb.from_pymc(*make())
    verdicts, fit = emvb.explain(model), emvb.fit(model)
    assert (verdicts.latent.tractable, verdicts.latent.route) == (True, route)
    assert fit.status == "converged"
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_loop_of_scalars_is_a_chain():
    model, rows = emvb.from_pymc(*models.loop_hmm(15)), models.column("earthquakes", -1)[:15]
    theta = {"initial": [0.3, 0.7], "A": [[0.9, 0.1], [0.2, 0.8]], "rate": [12.0, 25.0]}
    alpha = np.array(theta["initial"])
    for count in rows:
        alpha = alpha * stats.poisson.pmf(count, theta["rate"]) @ theta["A"]
    assert emvb.explain(model).latent.route == "forward-backward"
    assert bound(model, theta) == pytest.approx(np.log(alpha.sum()), abs=1e-9)


def test_standard_errors_and_latents_match_the_built_in_model():
    y = models.column("faithful", 1)
    ours, theirs = (
        emvb.fit(emvb.from_pymc(*models.indexed_mixture())),
        emvb.fit(emvb.Mixture(emvb.Gaussian(), 2), y),
    )
    np.testing.assert_allclose(ours.standard_errors["mu"], [0.699675, 0.504595], rtol=1e-3)
    np.testing.assert_allclose(
        ours.parameters["z_probabilities"], theirs.predict_proba(y), atol=1e-4
    )
    assert ours.bic == pytest.approx(theirs.bic)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_units_do_not_matter(scale):
    fit = emvb.fit(emvb.from_pymc(*models.design_matrix_effects(scale)))
    assert fit.log_likelihood + 30 * np.log(scale) == pytest.approx(-163.66353, abs=1e-4)
    assert fit.standard_errors["mu"] / scale == pytest.approx(17.69455, rel=1e-3)


@pytest.mark.slow
def test_a_far_origin_does_not_matter():
    fit = emvb.fit(emvb.from_pymc(*models.indexed_mixture(models.column("faithful", 1) + 1e8)))
    assert fit.log_likelihood == pytest.approx(-1034.00175, abs=1e-4)


# Models that emvb has no class for.


def test_genetic_linkage():
    model = emvb.from_pymc(*models.linkage())
    fit, plain = emvb.fit(model), {"restarts": 1, "accelerate": False, "tol": 0}
    assert fit.parameters["t"] == pytest.approx(0.6268214979, abs=1e-7)
    assert fit.standard_errors["t"] == pytest.approx(0.05147, rel=1e-3)
    assert fit.information.missing_fractions[0] == pytest.approx(0.132779, rel=1e-3)
    assert fit.parameters["z"] == pytest.approx(125 * 0.6268215 / 2.6268215)
    with pytest.warns(emvb.EmvbWarning, match="max_iter"):
        step = emvb.fit(model, init={"t": 0.5}, max_iter=1, **plain)
    assert step.parameters["t"] == pytest.approx(59 / 97, abs=1e-9)
    for each in (model, emvb.from_pymc(*models.linkage_by_binomial())):
        assert emvb.evidence(each).log_evidence == pytest.approx(-9.602692, abs=1e-5)


def test_a_mixture_of_regressions():
    rng = np.random.default_rng(1)
    x = rng.normal(size=150)
    y = x * rng.choice([-1, 2], 150) + 0.5 * rng.normal(size=150)

    def direct(odds, a, b, c, d, s, t):
        each = stats.norm.pdf(y, [a + b * x, c + d * x], np.exp([[s], [t]]))
        return np.log(special.expit([odds, -odds]) @ each).sum()

    fit = emvb.fit(emvb.from_pymc(*models.regression_mixture(x, y)))
    assert fit.log_likelihood == pytest.approx(maximum(direct, [0, 0, -1, 0, 2, -1, -1]), abs=1e-5)


def test_a_zero_inflated_poisson():
    rng = np.random.default_rng(2)
    y = rng.poisson(2, 200) * (rng.random(200) < 0.6)
    fit = emvb.fit(emvb.from_pymc(*models.zero_inflated(y)))
    rate = optimize.brentq(lambda r: r / -np.expm1(-r) - y[y > 0].mean(), 0.1, 10)
    psi = y.mean() / rate
    assert [fit.parameters["psi"], fit.parameters["rate"]] == pytest.approx([psi, rate], rel=1e-4)
    hidden = psi * np.exp(-rate)
    np.testing.assert_allclose(
        fit.parameters["z"], np.where(y, 1, hidden / (hidden + 1 - psi)), atol=1e-4
    )


def test_a_change_point():
    y = np.random.default_rng(3).poisson(np.repeat([3, 1], [15, 25]))
    early = np.tri(40)

    def each(a, b):
        return stats.poisson.logpmf(y, np.exp(np.where(early, a, b))).sum(axis=1) - np.log(40)

    model = emvb.from_pymc(*models.change_point(y))
    fit = emvb.fit(model)
    assert fit.log_likelihood == pytest.approx(
        maximum(lambda *x: special.logsumexp(each(*x)), [1, 0])
    )
    chances = special.softmax(each(*np.log([fit.parameters["early"], fit.parameters["late"]])))
    np.testing.assert_allclose(fit.parameters["tau_probabilities"], chances, atol=1e-9)
    halves = [
        special.gammaln(1 + part @ y) - (1 + part @ y) * np.log1p(part.sum(1))
        for part in (early, 1 - early)
    ]
    exact = special.logsumexp(sum(halves)) - np.log(40) - special.gammaln(y + 1).sum()
    assert emvb.evidence(model).log_evidence == pytest.approx(exact, abs=1e-4)


@pytest.mark.slow
def test_dawid_and_skene():
    rng = np.random.default_rng(4)
    truth = rng.integers(3, size=(120, 1))
    ratings = np.where(rng.random((120, 4)) < 0.7, truth, rng.integers(3, size=(120, 4)))
    votes = np.eye(3)[ratings]
    q = votes.mean(axis=1)
    for _ in range(3000):
        confusion = np.einsum("ik,ijl->jkl", q, votes) / q.sum(axis=0)[:, None]
        joint = q.mean(axis=0) * np.einsum("jkl,ijl->ijk", confusion, votes).prod(axis=1)
        q = joint / joint.sum(axis=1, keepdims=True)
    fit = emvb.fit(emvb.from_pymc(*models.raters(ratings, 3)))
    assert fit.log_likelihood == pytest.approx(np.log(joint.sum(axis=1)).sum(), abs=1e-4)
    np.testing.assert_allclose(fit.parameters["confusion"], confusion, atol=2e-3)


@pytest.mark.parametrize("centred", [True, False])
def test_eight_schools(centred):
    (y, sd), model = models.SCHOOLS, emvb.from_pymc(*models.eight_schools(centred))
    fit, pooled = emvb.fit(model), np.average(y, weights=sd**-2)
    assert fit.log_likelihood == pytest.approx(stats.norm.logpdf(y, pooled, sd).sum(), abs=1e-6)
    assert fit.information.boundary["tau"]
    assert fit.standard_errors["mu"] == pytest.approx((sd**-2).sum() ** -0.5, rel=1e-3)

    def density(tau):
        marginal = stats.multivariate_normal.pdf(y, cov=np.diag(sd**2 + tau**2) + 25)
        return 1e13 * marginal * stats.halfcauchy.pdf(tau, scale=5)

    exact = np.log(integrate.quad(density, 0, 500)[0] / 1e13)
    assert emvb.evidence(model).log_evidence == pytest.approx(exact, abs=1e-4)


def test_labels_beside_continuous_effects():
    y = np.random.default_rng(5).normal(size=(6, 3))
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=6)
        u = pm.Normal("u", 2 * z, pm.HalfNormal("tau"))
        pm.Normal("y", u[:, None], 1, observed=y)
    each = [stats.multivariate_normal.pdf(y, [2 * j] * 3, np.eye(3) + 0.49) for j in (0, 1)]
    found = bound(emvb.from_pymc(model, ["z", "u"]), {"p": 0.3, "tau": 0.7})
    assert found == pytest.approx(np.log(np.dot([0.7, 0.3], each)).sum(), abs=1e-9)


def test_a_positive_latent_variable():
    y = np.random.default_rng(6).negative_binomial(2, 0.3, 60)
    with pm.Model() as model:
        rate = pm.Gamma("rate", pm.HalfFlat("shape"), pm.HalfFlat("beta"), shape=60)
        pm.Poisson("y", rate, observed=y)
    fit = emvb.fit(emvb.from_pymc(model, "rate"))
    expected = maximum(
        lambda a, b: stats.nbinom.logpmf(y, np.exp(a), special.expit(b)).sum(), [0, 0]
    )
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-3)
    means = (fit.parameters["shape"] + y) / (fit.parameters["beta"] + 1)
    np.testing.assert_allclose(fit.parameters["rate"], means, rtol=1e-4)


def test_a_concentration_too_large_to_compute_with_cannot_win():
    rng = np.random.default_rng(5)
    trials = rng.integers(5, 60, 50)
    y = rng.binomial(trials, rng.beta(2, 12, 50))
    with pm.Model() as model:
        mean, size = pm.Uniform("mean", 0, 1), pt.exp(pm.Exponential("log_size", 1.5))
        rates = pm.Beta("rates", mean * size, (1 - mean) * size, shape=50)
        pm.Binomial("y", trials, rates, observed=y)
    expected = maximum(lambda *logs: stats.betabinom.logpmf(y, trials, *np.exp(logs)).sum(), [1, 2])
    fit = emvb.fit(emvb.from_pymc(model, "rates"))
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_two_modes_are_both_integrated():
    y = np.array([0.5, 9.0, -12.0, 3.0])
    with pm.Model() as model:
        u = pm.StudentT("u", nu=2, mu=pm.Flat("mu"), shape=4)
        pm.StudentT("y", nu=2, mu=u, sigma=1, observed=y)
    grid = np.linspace(-300, 300, 60001)[:, None]
    expected = np.log((stats.t.pdf(grid, 2) * stats.t.pdf(y - grid, 2)).sum(axis=0) * 0.01).sum()
    assert bound(emvb.from_pymc(model, "u"), {"mu": 0}) == pytest.approx(expected, abs=1e-3)


def test_a_density_that_is_gaussian_only_near_its_mode_is_not_called_so():
    with pm.Model() as model:
        u = pm.Normal("u", pm.Flat("mu"), shape=5)
        pm.Potential("tails", pt.switch(u > 50, -u, 0))
        pm.Normal("y", u, 1, observed=np.arange(5.0))
    assert emvb.explain(emvb.from_pymc(model, "u")).latent.route == "quadrature"


@pytest.mark.filterwarnings("ignore:.*imputed", "ignore:invalid value encountered in cast")
def test_missing_cells_are_integrated_out():
    y = np.array([[1.0, 2], [np.nan, 1], [3, np.nan], [4, 5]])
    seen = y[~np.isnan(y)]
    with pm.Model() as counts:
        pm.Poisson("y", pm.HalfFlat("rate"), observed=y.ravel())
    assert emvb.fit(emvb.from_pymc(counts)).log_likelihood == pytest.approx(
        stats.poisson.logpmf(seen, seen.mean()).sum()
    )
    with pm.Model() as vectors:
        pm.MvNormal("y", pm.Flat("mu", shape=2), cov := np.eye(2) + 0.5, observed=y)
    expected = stats.multivariate_normal.logpdf(
        y[[0, 3]], [2, 2], cov
    ).sum() + 2 * stats.norm.logpdf(1, 0, 1.5**0.5)
    assert bound(emvb.from_pymc(vectors), {"mu": [2, 2]}) == pytest.approx(expected)


# Near misses.

COUPLINGS = {
    "total": lambda z, mu: (0, -0.05 * (z.sum(1) - 3) ** 2),
    "neighbours": lambda z, mu: (0, 0.7 * (z[:, 1:] == z[:, :-1]).sum(1)),
    "grid": lambda z, mu: (
        0,
        0.3 * sum((np.diff(z.reshape(-1, 3, 3), axis=a) == 0).sum((1, 2)) for a in (1, 2)),
    ),
    "shared sum": lambda z, mu: (z.mean(1, keepdims=True), 0),
    "shifted": lambda z, mu: (0.5 * mu[np.roll(z, 1, axis=1)], 0),
    "rarely": lambda z, mu: (0, np.where(z.all(1), -np.inf, 0)),
    "faintly": lambda z, mu: (1e-12 * z[:, :1], 0),
}


@pytest.mark.parametrize("kind", COUPLINGS)
def test_coupled_labels_are_summed_together(kind):
    y, mu = np.random.default_rng(7).normal(1, 1.5, 9), np.array([-0.5, 1.5])
    z = np.array(list(product([0, 1], repeat=9)))
    shift, extra = COUPLINGS[kind](z, mu)
    each = (stats.bernoulli.logpmf(z, 0.8) + stats.norm.logpdf(y, mu[z] + shift)).sum(1) + extra
    model, theta = emvb.from_pymc(*models.coupled(kind, y)), {"p": 0.8, "mu": mu}
    assert emvb.explain(model).latent.route in ("forward-backward", "variable elimination")
    assert bound(model, theta) == pytest.approx(special.logsumexp(each), abs=1e-9)
    if kind != "rarely":
        assert 0 < special.logsumexp(each) + 1e-9 - bound(model, theta, "mean-field") < 0.5


@pytest.mark.parametrize(
    ("kind", "factor"), [("total", "budget"), ("shared sum", "y"), ("grid", "smooth")]
)
def test_the_factor_that_blocks_a_route_is_named(kind, factor):
    model = emvb.from_pymc(*models.coupled(kind, np.random.default_rng(8).normal(size=900)))
    verdict = emvb.explain(model).latent
    assert (verdict.tractable, verdict.route) == (False, "no exact route found")
    assert f"the factor {factor} links" in verdict.reason
    assert "of the z" in verdict.reason
    with pytest.raises(InputError, match=r"no affordable exact route.*mcem"):
        emvb.fit(model)


def test_a_structure_that_the_numbers_contradict_is_not_used(monkeypatch):
    monkeypatch.setattr(structure, "tidy", lambda reach: reach[:, :1])
    verdict = emvb.explain(emvb.from_pymc(*models.coupled("shifted", np.arange(30.0)))).latent
    assert not verdict.tractable
    assert "did not confirm" in verdict.reason


# With no exact route, or in place of it.


def test_a_mean_field_over_linked_labels_is_the_best_of_its_kind():
    y, z = np.array([0.4, 1.3, 1.6]), np.array(list(product([0, 1], repeat=4)))
    with pm.Model() as model:
        own = pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=4)
        pm.Normal("y", own[:-1] + own[1:], 0.8, observed=y)
    joint = stats.bernoulli.logpmf(z, 0.3).sum(axis=1)
    joint += stats.norm.logpdf(y, z[:, :-1] + z[:, 1:], 0.8).sum(axis=1)

    def elbo(*logits):
        q = stats.bernoulli.pmf(z, special.expit(logits)).prod(axis=1)
        return q @ (joint - np.log(q))

    found = bound(emvb.from_pymc(model, "z"), {"p": 0.3}, "mean-field")
    assert found == pytest.approx(maximum(elbo, np.zeros(4)), abs=1e-5)
    assert found < special.logsumexp(joint) - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("make", [models.logistic_effects, models.switched_mixture])
def test_approximate_steps_come_near_the_maximum(make):
    model = emvb.from_pymc(*make())
    best, bounded, drawn = (emvb.fit(model, method=name) for name in ("em", "vem", "mcem"))
    assert best.log_likelihood - 0.2 < bounded.elbo <= bounded.log_likelihood + 1e-8
    assert drawn.log_likelihood == pytest.approx(best.log_likelihood, abs=0.03)


@pytest.mark.slow
def test_crossed_effects_by_every_method_that_applies():
    rng = np.random.default_rng(9)
    y = rng.random((12, 10)) < special.expit(rng.normal(size=(12, 1)) + rng.normal(size=10))
    model = emvb.from_pymc(*models.crossed_logistic(y))
    assert "the factor y is not Gaussian in the a and b" in emvb.explain(model).latent.reason
    bounded = emvb.fit(model, method="vem")
    theta = bounded.parameters
    a, b = (rng.normal(theta[n], 1.2 * bounded.latent_sd[n], (20000, len(theta[n]))) for n in "ab")
    logs = stats.bernoulli.logpmf(y, special.expit(theta["mu"] + a[..., None] + b[:, None])).sum(
        (1, 2)
    )
    for name, x in (("a", a), ("b", b)):
        own = stats.norm.logpdf(x, theta[name], 1.2 * bounded.latent_sd[name])
        logs += (stats.norm.logpdf(x, 0, theta[f"sd_{name}"]) - own).sum(axis=1)
    assert 0 < special.logsumexp(logs) - np.log(20000) - bounded.elbo < 0.6
    for method in ("mcem", "advi"):
        fit = emvb.fit(model, method=method)
        assert fit.status == "converged"
        np.testing.assert_allclose(fit.parameters["a"], theta["a"], atol=0.35)


@pytest.mark.slow
def test_labels_in_a_shared_sum_by_vem_and_mcem():
    rng = np.random.default_rng(10)
    y = rng.normal(3 * (rng.random(60) < 0.5))

    def direct(odds, *mu):
        # The labels' total has a distribution that a product of polynomials gives.
        totals = np.ones(1)
        for each in stats.norm.pdf(y[:, None], mu) * special.expit([-odds, odds]):
            totals = np.convolve(totals, each)
        return np.log(totals @ np.exp(-0.05 * (np.arange(61) - 20) ** 2))

    model = emvb.from_pymc(*models.coupled("total", y))
    for method in ("mcem", "vem"):
        fit = emvb.fit(model, method=method)
        point = [special.logit(fit.parameters["p"]), *fit.parameters["mu"]]
        assert direct(*point) == pytest.approx(maximum(direct, point), abs=0.1)
    assert fit.elbo == pytest.approx(direct(*point), abs=1)


@pytest.mark.parametrize(
    "make", [models.switched_mixture, models.potential_hmm, models.logistic_effects]
)
@pytest.mark.parametrize("method", ["em", "map"])
def test_plain_iterations_climb(make, method):
    plain = {"restarts": 1, "accelerate": False, "tol": 0, "max_iter": 8, "trace": method == "em"}
    with pytest.warns(emvb.EmvbWarning, match="max_iter"):
        fit = emvb.fit(emvb.from_pymc(*make()), method=method, **plain)
    assert fit.iterations == 8
    assert np.diff(fit.history[:, 1]).min() > -1e-8 < np.ptp(fit.history[:, 1])
    assert all(step.KL > -1e-8 for step in fit.trace or ())


def test_weights_that_are_gaussian_given_their_indicators_need_no_grid():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 5))
    y = 2 * x[:, 0] + rng.normal(size=20)
    with pm.Model() as model:
        weights = pm.Bernoulli("used", 0.5, shape=5) * pm.Normal("slab", 0, 2, shape=5)
        pm.Normal("y", x @ weights, pm.HalfNormal("sd"), observed=y)
    model = emvb.from_pymc(model, ["used", "slab"])
    assert "mixture of up to 32 Gaussians" in emvb.explain(model).latent.reason
    fit, subsets = emvb.fit(model), np.indices([2] * 5).reshape(5, -1).T
    noise = fit.parameters["sd"] ** 2 * np.eye(20)
    each = [stats.multivariate_normal.pdf(y, cov=4 * (x * own) @ x.T + noise) for own in subsets]
    assert fit.log_likelihood == pytest.approx(np.log(np.mean(each)))
    np.testing.assert_allclose(fit.parameters["used"], np.average(subsets, 0, each), atol=1e-6)
