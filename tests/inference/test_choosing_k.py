"""VB given too many components, and the search given many."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import emvb
from tests.cases import CASES

CENTRES = np.array([[-6.0, 0], [0, 6], [6, 0]])
X = np.random.default_rng(0).normal(CENTRES.repeat(100, axis=0))


@pytest.mark.parametrize(
    ("settings", "options", "target"),
    [
        ({"prior": {"concentration": 1e-3}}, {}, "ln p(x)"),
        ({"prior": {"concentration": 1e-3}}, {"grow": True}, "ln p(x)"),
        ({}, {"grow": True}, "ln p(x)"),
        ({"prior": {"mean_covariance": 100}, "points": ["weights"]}, {}, "ln p(x; weights)"),
    ],
)
def test_spare_components_are_left_empty(settings, options, target):
    fit = emvb.fit(emvb.Mixture(emvb.Gaussian(), 7, **settings), X, "vb", **options)
    assert (fit.status, fit.active_components, fit.objective.target) == ("converged", 3, target)
    assert_allclose(fit.parameters["means"][fit.counts > 1], CENTRES, atol=0.3)


@pytest.mark.parametrize("name", ["gaussian-full", "poisson"])
def test_an_hmm_grows_to_its_true_size(name):
    model = emvb.HMM(CASES[name].family, 4, prior={"concentration": 0.1})
    assert emvb.fit(model, CASES[name].data("hmm", 300), "vb", grow=True).active_components == 2


@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
def test_the_elbo_under_independent_priors_is_the_expectation_that_defines_it(covariance):
    case = CASES[f"gaussian-{covariance}"]
    prior = {key: value for key, value in case.prior.items() if key != "mean_precision"}
    x = case.data(n=30)
    fit = emvb.fit(case.model(k=1, prior=prior | {"mean_covariance": [4, 9]}), x, "vb")
    draws, ratios = fit.draws(300), []
    for i in range(300):
        theta = {name: value[i] for name, value in draws.items()}
        blocks = {n: b.support.absorb(theta[n][None]) for n, b in fit.joint.blocks.items()}
        log_q = sum(fit.beliefs[name].log_density(value).sum() for name, value in blocks.items())
        ratios.append(case.log_likelihood(x, theta) + case.own_log_prior(theta, fit.prior) - log_q)
    assert fit.elbo == pytest.approx(np.mean(ratios), abs=4 * np.std(ratios) / 300**0.5)
    assert np.std(ratios) < 0.6


@pytest.mark.parametrize("method", ["em", "vb"])
def test_the_search_finds_twelve_unbalanced_clusters(method):
    rng = np.random.default_rng(1)
    centres = 7.0 * np.indices((4, 3)).reshape(2, -1).T
    x = rng.normal(centres.repeat(np.resize([200, 25, 60], 12), axis=0))
    model = emvb.Mixture(emvb.Gaussian("spherical"), 12)
    from_truth = emvb.fit(model, x, method, init={"means": centres, "covariances": 1})
    assert emvb.fit(model, x, method).objective.value > from_truth.objective.value - 1e-3
