"""What each method makes of the user's prior, and the evidence under it."""

import warnings
from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import emvb
from emvb.errors import InputError
from emvb.ppl.user.reading import quietly
from emvb.problem import Problem
from tests.ppl.user import models

Y = np.array([-2.9, -2.1, -1.7, -2.4, 1.6, 2.8, 2.2, 3.1, 1.9, 2.5])


def location(prior):
    with pm.Model() as model:
        pm.Normal("y", prior(), 1, observed=Y)
    return model


def penalised():
    mu = pm.Normal("mu", 0, 1)
    pm.Potential("ridge", -2 * mu**2)
    return mu


def test_em_ignores_the_prior_and_map_has_no_jacobian():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 5, 2), observed=[1, 0, 2, 1])
    model = emvb.from_pymc(model)
    assert emvb.fit(model).parameters["rate"] == pytest.approx(1)
    mode = emvb.fit(model, method="map")
    assert mode.parameters["rate"] == pytest.approx(8 / 6)
    assert mode.objective.value - mode.log_likelihood == pytest.approx(
        stats.gamma.logpdf(8 / 6, 5, scale=0.5)
    )


@pytest.mark.parametrize(
    ("prior", "edge"),
    [
        (lambda: pm.Uniform("mu", 1, 3), 1),
        (lambda: pm.TruncatedNormal("mu", upper=-1), -1),
        (lambda: pm.Uniform("mu", 1, 3, default_transform=None), 1),
    ],
)
def test_supports_bind_under_em(prior, edge):
    assert emvb.fit(emvb.from_pymc(location(prior))).parameters["mu"] == pytest.approx(
        edge, abs=1e-6
    )


def test_a_potential_is_prior_unless_the_user_says_otherwise():
    with pytest.warns(emvb.EmvbWarning, match="ridge is taken as part of the prior"):
        assert emvb.fit(emvb.from_pymc(location(penalised))).parameters["mu"] == pytest.approx(
            Y.mean()
        )
    prior, data = (
        emvb.from_pymc(location(penalised), potentials={"ridge": r})
        for r in ("prior", "likelihood")
    )
    assert emvb.fit(prior, method="map").parameters["mu"] == pytest.approx(Y.sum() / 15)
    assert emvb.fit(data).parameters["mu"] == pytest.approx(Y.sum() / 14)


def test_a_prior_potential_that_forbids_still_binds():
    def walled():
        mu = pm.Normal("mu", 2, 1)
        pm.Potential("wall", pt.switch(mu > 1, 0, -np.inf))
        return mu

    fit = emvb.fit(emvb.from_pymc(location(walled), potentials={"wall": "prior"}))
    assert fit.parameters["mu"] == pytest.approx(1, abs=1e-5)


@pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")
@pytest.mark.parametrize(
    ("prior", "reason"),
    [
        (lambda: pm.Flat("mu"), "mu is flat and so improper"),
        (penalised, "Potential ridge .* mass unknown"),
        (
            lambda: pm.Normal("mu", transform=pm.distributions.transforms.log, initval=1),
            "transform of mu cuts off",
        ),
        (lambda: pm.CustomDist("mu", logp=lambda x: -pt.abs(x)), "cannot draw from the prior"),
    ],
)
def test_an_unknown_constant_means_no_evidence(prior, reason):
    model = emvb.from_pymc(location(prior))
    with pytest.raises(InputError, match=reason):
        emvb.evidence(model)
    assert emvb.compare(model, methods="em").evidence is None


def test_a_constant_potential_is_normalised_away():
    def shifted():
        pm.Potential("constant", pt.as_tensor(3.0))
        return pm.Normal("mu")

    expected = stats.multivariate_normal.logpdf(Y, cov=np.eye(10) + 1)
    assert emvb.evidence(emvb.from_pymc(location(shifted))).log_evidence == pytest.approx(expected)


def two_means(way, centres=(0.0, 0.0)):
    """Unit variances, uniform weights and means of sd 3."""
    with pm.Model() as model:
        if way == "scalars":
            z = pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=len(Y))
            means = [pm.Normal(f"mu{j}", centre, 3) for j, centre in enumerate(centres)]
            pm.Normal("y", pt.switch(z, *means[::-1]), 1, observed=Y)
            return emvb.from_pymc(model, "z")
        order = {"transform": models.ORDERED, "initval": [-1, 1]} if way == "ordered" else {}
        w, mu = pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", centres, 3, **order)
        if way == "by hand":
            pm.Potential("y", pt.log(pt.exp(pm.logp(pm.Normal.dist(mu), Y[:, None])) @ w))
        else:
            pm.NormalMixture("y", w, mu, 1, observed=Y)
    return emvb.from_pymc(model)


def summed_over_labellings(centres, ordered):
    z = np.array(list(product([0, 1], repeat=len(Y))))
    logs, means, variances = special.betaln(1 + z.sum(1), 11 - z.sum(1)), [], []
    for own, centre in zip((1 - z, z), centres, strict=True):
        variances.append(1 / (1 / 9 + own.sum(1)))
        means.append(variances[-1] * (centre / 9 + own @ Y))
        at_zero = own @ stats.norm.logpdf(Y) + stats.norm.logpdf(0, centre, 3)
        logs += at_zero - stats.norm.logpdf(0, means[-1], np.sqrt(variances[-1]))
    if ordered:
        logs += stats.norm.logcdf((means[1] - means[0]) / np.sqrt(sum(variances)))
        logs -= stats.norm.logcdf(np.diff(centres) / np.sqrt(18))
    return special.logsumexp(logs)


@pytest.mark.parametrize("centres", [(0.0, 0.0), pytest.param((-1.0, 1.5), marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", ["axes", "scalars", "by hand", "ordered"])
def test_the_evidence_counts_every_relabelling(way, centres):
    found = emvb.evidence(two_means(way, centres), method="importance", target_se=0.01)
    assert found.reliable
    assert found.log_evidence == pytest.approx(
        summed_over_labellings(centres, way == "ordered"), abs=0.04
    )


@pytest.mark.slow
@pytest.mark.parametrize("way", ["scalars", "ordered"])
@pytest.mark.parametrize("method", [None, "tempered-smc"])
def test_the_other_routes_agree(way, method):
    found = emvb.evidence(two_means(way, (-1.0, 1.5)), method=method)
    assert found.log_evidence == pytest.approx(
        summed_over_labellings((-1.0, 1.5), way == "ordered"), abs=0.15
    )


def test_a_change_of_sign_is_counted():
    y = np.random.default_rng(0).normal(0, 3, 40)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("loading", 0, 3) * pm.Normal("z", shape=40), 1, observed=y)
    grid = np.linspace(-15, 15, 3001)
    logs = stats.norm.logpdf(y[:, None], 0, np.hypot(grid, 1)).sum(0) + stats.norm.logpdf(
        grid, 0, 3
    )
    found = emvb.evidence(emvb.from_pymc(model, "z"), method="importance", target_se=0.01)
    assert found.log_evidence == pytest.approx(special.logsumexp(logs) + np.log(0.01), abs=0.04)


def test_components_come_in_one_order():
    model = two_means("scalars")
    for seed, method in enumerate(["em", "em", "map", "advi", "mcem"]):
        assert emvb.fit(model, method=method, seed=seed).parameters["mu0"] < 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "declare",
    [
        lambda: pm.LKJCholeskyCov("x", n=2, eta=2, sd_dist=pm.Gamma.dist(4, 4)),
        lambda: pm.LKJCholeskyCov("x", n=3, eta=3, sd_dist=pm.Gamma.dist(4, 4)),
        lambda: pm.LKJCorr("x", n=3, eta=3),
        lambda: pm.Wishart("x", nu=5, V=np.eye(2)),
        lambda: pm.ZeroSumNormal("x", shape=3),
        lambda: pm.Normal("x", pm.Normal("a"), pm.Gamma("b", 9, 9), shape=2),
        lambda: pm.Gamma("x", 4, 1, shape=3, transform=models.ORDERED, initval=[1, 2, 3]),
    ],
)
def test_the_prior_has_mass_one_and_the_draws_are_from_it(declare):
    with pm.Model() as model:
        declare()
    with quietly():
        density = Problem.of(emvb.from_pymc(model), None).density()
        u = density.locate(density.joint.prior_points(40_000, np.random.default_rng(0)))
        # The mean of q / p under p is the mass of q, for any q with light enough tails.
        narrow = stats.multivariate_normal(u.mean(axis=0), 0.5 * np.cov(u.T))
        assert np.exp(narrow.logpdf(u) - density(u)).mean() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("latent", [[], ["x"]])
def test_advi_weighs_the_prior_and_one_observation(latent):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 0, 1), 0.5, observed=10.0)
    fit = emvb.fit(emvb.from_pymc(model, latent), method="advi")
    assert fit.parameters["x"] == pytest.approx(8, abs=0.01)
    assert fit.elbo == pytest.approx(stats.norm.logpdf(10, 0, np.sqrt(1.25)), abs=0.01)


@pytest.mark.slow
def test_nuts_recovers_the_latent_variables():
    (y, sd), tau = models.SCHOOLS, np.geomspace(1e-3, 300, 2000)
    covariances = np.diag(sd**2) + np.eye(8) * tau[:, None, None] ** 2 + 25
    weights = [stats.multivariate_normal.pdf(y, cov=each) for each in covariances]
    weights *= tau * stats.halfcauchy.pdf(tau, scale=5)
    means = np.average(y - sd**2 * np.linalg.solve(covariances, y), 0, weights)
    fit = emvb.fit(
        emvb.from_pymc(*models.eight_schools()), method="nuts", draws=400, tune=60, chains=2
    )
    np.testing.assert_allclose(fit.parameters["theta"], means, atol=0.8)


def test_a_prior_with_no_mode_is_named_and_advi_still_starts():
    model = emvb.from_pymc(models.eight_schools()[0])
    with pytest.warns(emvb.EmvbWarning, match="prior density is infinite .* tau"):
        assert emvb.fit(model, method="map").status == "degenerate"
    with pytest.warns(emvb.EmvbWarning, match="does not depend on mu and tau"):
        emvb.fit(model)
    assert -36 < emvb.fit(model, method="advi").elbo < -31.311


def test_a_run_to_where_the_prior_is_infinite_is_not_taken_for_the_mode():
    velocities = emvb.datasets.load("galaxies")["velocity"].to_numpy()
    with pm.Model() as model:
        order = pm.distributions.transforms.ordered
        mu = pm.Normal("mu", 0, 1e5, shape=3, transform=order, initval=[-1, 0, 1])
        tau = pm.Gamma("tau", 0.01, 0.01, shape=3)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), mu, tau=tau, observed=velocities)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", emvb.EmvbWarning)
        fit = emvb.fit(emvb.from_pymc(model), method="map")
    assert fit.parameters["tau"].min() > 0.01


@pytest.mark.parametrize("origin", [0, 1000])
def test_components_with_no_axis_are_ordered_and_their_draws_kept_together(origin):
    y = origin + np.concatenate([Y, [-2.0, -2.6, -2.2]])
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=len(y))
        mean = pt.where(z, pm.Normal("high", origin, 10), pm.Normal("low", origin, 10))
        pm.Normal("y", mean, 0.5, observed=y)
    model = emvb.from_pymc(model, "z")
    for method in ("em", "advi"):
        found = emvb.fit(model, method=method).parameters
        assert found["low"] == pytest.approx(y[y < origin].mean(), abs=0.05)
        assert found["high"] == pytest.approx(y[y > origin].mean(), abs=0.05)


def test_a_flat_prior_is_named_though_others_come_before_it():
    model = emvb.from_pymc(location(lambda: pm.Uniform("shift", -1, 1) + pm.Flat("mu")))
    with pytest.raises(InputError, match="the prior of mu is flat"):
        emvb.evidence(model)
