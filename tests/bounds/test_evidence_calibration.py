"""Over simulated problems whose evidence is known, nominal 95% intervals must mostly cover it."""

import numpy as np
import pytest

import emvb
from emvb.bounds.marginal import estimate
from emvb.problem import Problem

pytestmark = pytest.mark.slow

PROBLEMS = 200
GAMMA = {"shape": 2, "rate": 0.3}
NORMAL = {"mean": 0, "mean_precision": 0.1, "degrees_of_freedom": 5, "scale": 3}


def coverage(cases, method, **options):
    """The share of intervals that cover the truth, for the route and for its second opinion."""
    covered, seconded = [], []
    for seed in range(PROBLEMS):
        problem = cases(seed)
        truth = estimate(problem, sensitivity=False)
        assert truth.log_evidence_se == 0
        found = estimate(problem, method=method, seed=seed, lower_bound=-np.inf, **options)
        for hits, each in ((covered, found), (seconded, found.second_opinion)):
            if each is not None:
                gap = abs(each.log_evidence - truth.log_evidence)
                hits.append(gap <= 1.96 * each.log_evidence_se)
    return covered, seconded


def simulated(model, n, seed):
    return Problem.of(model, model.simulate(n, seed=seed).data, threads=1)


def assert_calibrated(hits):
    assert len(hits) == PROBLEMS
    assert np.mean(hits) >= 0.9


def test_collapsed_smc_and_the_bridge():
    # Each has far more labellings than the filter has particles.
    models = [
        (emvb.Mixture(emvb.Poisson(), 2, prior=GAMMA), 50),
        (emvb.Mixture(emvb.Gaussian(), 2, prior=NORMAL), 16),
        (emvb.Mixture(emvb.Gaussian("tied"), 3, prior=NORMAL), 11),
        (emvb.HMM(emvb.Poisson(), 2, prior=GAMMA), 16),
    ]
    for hits in coverage(lambda seed: simulated(*models[seed % 4], seed), "collapsed-smc"):
        assert_calibrated(hits)


def test_tempered_smc():
    models = [
        (emvb.Mixture(emvb.Poisson(), 2, prior=GAMMA), 25),
        (emvb.Mixture(emvb.Gaussian("tied"), 2, prior=NORMAL), 10),
        (emvb.HMM(emvb.Poisson(), 2, prior=GAMMA), 10),
    ]
    covered, _ = coverage(lambda seed: simulated(*models[seed % 3], seed), "tempered-smc")
    assert_calibrated(covered)


def test_importance_sampling():
    model = emvb.Mixture(emvb.Poisson(), 2, prior=GAMMA)
    covered, _ = coverage(lambda seed: simulated(model, 50, seed), "importance")
    assert_calibrated(covered)


def test_importance_sampling_where_it_is_the_default():
    """Thousands of rows. Fixed weights leave two rates, so that quadrature gives the truth."""
    prior = {"shape": 3, "rate": 0.5}
    models = [
        emvb.Mixture(emvb.Poisson(), 2, prior=prior, fixed={"weights": weights})
        for weights in ([0.5, 0.5], [0.495, 0.505])
    ]
    covered, _ = coverage(lambda seed: simulated(models[seed % 2], 2000, seed), "importance")
    assert_calibrated(covered)
