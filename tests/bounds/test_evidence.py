"""`evidence` on reference problems, its stochastic routes, and what it says about itself."""

import json
import math
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln

import emvb
from emvb.bounds.marginal import choice, estimate
from emvb.bounds.marginal.coordinates import prior_draws
from emvb.bounds.marginal.replicates import Replicate, equally_weighted, pool
from emvb.bounds.marginal.symmetry import Chamber
from emvb.kernels.particles import prune
from emvb.problem import Problem

FAITHFUL = emvb.datasets.load("faithful")
GALAXIES = emvb.datasets.load("galaxies")
CORRECTED = GALAXIES.replace(26.69, 26.96)
QUAKES = emvb.datasets.load("earthquakes")[["count"]]
GAMMA = {"concentration": 1, "shape": 2, "rate": 0.1}


def faithful(k):
    prior = {"mean": [3.5, 70], "mean_precision": 0.1, "degrees_of_freedom": 4, "scale": [0.5, 100]}
    return emvb.Mixture(emvb.Gaussian(), k, prior=prior | {"concentration": 1})


def galaxies(k):
    prior = {"mean": 20, "mean_precision": 0.05, "degrees_of_freedom": 3, "scale": 6}
    return emvb.Mixture(emvb.Gaussian(), k, prior=prior | {"concentration": 1})


def independent(k, covariance):
    prior = {"mean": 20, "mean_covariance": 100, "degrees_of_freedom": 6, "scale": 40}
    return emvb.Mixture(emvb.Gaussian(covariance), k, prior=prior | {"concentration": 1})


def assert_close(found, truth, truth_se=0.0):
    assert found.reliable, found.notes
    assert 0 < found.log_evidence_se <= 0.05
    allowed = max(4 * math.hypot(found.log_evidence_se, truth_se), 0.01)
    assert found.log_evidence == pytest.approx(truth, abs=allowed)


@pytest.mark.parametrize(
    ("model", "data", "route", "truth"),
    [
        (faithful(2), FAITHFUL[:12], "enumeration", -60.992743),
        (faithful(1), FAITHFUL, "closed form", -1308.148343),
        (emvb.Mixture(emvb.Poisson(), 2, prior=GAMMA), QUAKES, "count recursion", -367.052393),
        (emvb.HMM(emvb.Poisson(), 2, prior=GAMMA), QUAKES[:14], "enumeration", -50.13561),
    ],
)
def test_exact_references(model, data, route, truth):
    found = emvb.evidence(model, data)
    assert found.method == emvb.explain(model, data).posterior.route == route
    assert found.log_evidence == pytest.approx(truth, abs=1e-6)


@pytest.mark.parametrize(
    ("model", "data", "truth", "truth_se"),
    [
        (faithful(2), FAITHFUL, -1160.443, 0.001),
        (faithful(3), FAITHFUL, -1157.513, 0.044),
        (faithful(4), FAITHFUL, -1158.183, 0.045),
        (galaxies(3), GALAXIES, -225.585, 0.001),
        (galaxies(4), GALAXIES, -223.923, 0.005),
        (independent(2, "tied"), CORRECTED, -239.758, 0.01),
        pytest.param(independent(3, "tied"), CORRECTED, -226.807, 0.01, marks=pytest.mark.slow),
        (independent(3, "full"), CORRECTED, -226.785, 0.01),
    ],
)
def test_stochastic_references(model, data, truth, truth_se):
    assert not emvb.explain(model, data).posterior.tractable
    found = emvb.evidence(model, data)
    assert_close(found, truth, truth_se)
    assert found.second_opinion.agrees


@pytest.mark.parametrize("method", ["collapsed-smc", "tempered-smc"])
def test_samplers_on_a_chain_with_known_evidence(method):
    model = emvb.HMM(emvb.Poisson(), 2, prior=GAMMA)
    assert_close(emvb.evidence(model, QUAKES[:14], method=method), -50.13561)


def test_tempering_with_missing_cells_in_correlated_columns():
    # When the second column is missing only from the end, the likelihood factors into two that
    # are conjugate: the first column's, and that of the second given the first.
    data = FAITHFUL[:20].copy()
    data.iloc[14:, 1] = np.nan
    first = {"mean": 3.5, "mean_precision": 0.1, "degrees_of_freedom": 3, "scale": 0.5}
    marginal = emvb.Mixture(emvb.Gaussian(), 1, prior=first)
    whole, longer, shorter = (
        emvb.evidence(model, rows, method="closed form").log_evidence
        for model, rows in [
            (faithful(1), data[:14]),
            (marginal, data.iloc[:, :1]),
            (marginal, data.iloc[:14, :1]),
        ]
    )
    found = emvb.evidence(faithful(1), data)
    assert found.method == "tempered-smc"
    assert_close(found, whole + longer - shorter)


def test_importance_sampling_counts_all_relabellings_of_ten_components():
    rng, prior = np.random.default_rng(0), {"mean": 450, "mean_precision": 1e-5, "scale": 3}
    labels = np.arange(4000) % 10
    x = rng.normal(100.0 * labels)
    model = emvb.Mixture(emvb.Gaussian(), 10, prior=prior)
    # The clusters are so far apart that only one partition has any weight.
    one = emvb.evidence(model, x, labels=labels, sensitivity=False)
    found = emvb.evidence(model, x, sensitivity=False)
    assert (one.method, found.method) == ("closed form", "importance")
    assert_close(found, one.log_evidence + gammaln(11))


def test_importance_sampling_in_thirty_columns():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    x = rng.normal(size=(400, 30)) + 20 * labels[:, None]
    model = emvb.Mixture(emvb.Gaussian(), 2, prior={"scale": 1})
    one = emvb.evidence(model, x, labels=labels, sensitivity=False)
    found = emvb.evidence(model, x, method="importance", sensitivity=False)
    assert_close(found, one.log_evidence + math.log(2))


def test_importance_sampling_owns_up_to_a_posterior_that_is_far_from_gaussian():
    found = emvb.evidence(faithful(4), FAITHFUL, method="importance", budget=2)
    assert not found.reliable
    assert any("far from Gaussian" in note for note in found.notes)


def test_a_chamber_holds_exactly_one_copy_of_each_point():
    density = Problem.of(emvb.HMM(emvb.Gaussian(), 4), FAITHFUL).density()
    u = prior_draws(density, 50, np.random.default_rng(0))
    chamber = Chamber.around(density, equally_weighted(u))
    copies = [density.relabel(u, np.tile(order, (50, 1))) for order in permutations(range(4))]
    assert (sum(chamber.contains(copy) for copy in copies) == 1).all()
    assert chamber.log_copies == pytest.approx(math.log(24))
    np.testing.assert_allclose(chamber.fold(copies[9]), chamber.fold(u), atol=1e-6)


def test_pruning_preserves_each_weight_on_average():
    candidates = np.random.default_rng(0).dirichlet(np.full(48, 0.3)).reshape(3, 16)
    (parents, labels), weights = np.empty((2, 9), dtype=np.int64), np.empty(9)
    mean, offsets = np.zeros_like(candidates), (np.arange(5000) + 0.5) / 5000
    for offset in offsets:
        kept = prune(candidates, 8, offset, parents, labels, weights)
        mean[labels[:kept], parents[:kept]] += weights[:kept] / len(offsets)
    np.testing.assert_allclose(mean, candidates, atol=5e-5)


def test_the_answer_depends_on_the_seed_and_not_on_the_threads():
    one, two, other = (
        emvb.evidence(galaxies(4), GALAXIES, seed=seed, threads=threads, target_se=0.012).to_dict()
        for seed, threads in [(1, 1), (1, 2), (2, 2)]
    )
    assert one == two
    assert one["log_evidence"] != other["log_evidence"]
    assert one["log_evidence_se"] <= 0.012


@pytest.mark.parametrize(
    "method", ["count recursion", "quadrature", "collapsed-smc", "tempered-smc"]
)
def test_draws_follow_the_posterior_under_every_relabelling(method):
    problem = Problem.of(emvb.Mixture(emvb.Poisson(), 2, prior=GAMMA), QUAKES[:30])
    found = estimate(problem, method=method)
    u, weights = found.draws
    rates = problem.density().points(u)["rates"].mean[:, :, 0]
    assert weights @ (rates[:, 0] < rates[:, 1]) == pytest.approx(0.5, abs=0.04)
    # p(x) under another prior is p(x) times the posterior mean of the ratio of the priors.
    ratios = np.exp(stats.gamma.logpdf(rates, 3, scale=5) - stats.gamma.logpdf(rates, 2, scale=10))
    other = emvb.Mixture(emvb.Poisson(), 2, prior={"shape": 3, "rate": 0.2})
    expected = emvb.evidence(other, QUAKES[:30]).log_evidence - estimate(problem).log_evidence
    assert np.log(weights @ ratios.prod(axis=1)) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("method", [None, "collapsed-smc"])
def test_sensitivity_is_the_evidence_under_the_priors_that_it_names(method):
    model, data = emvb.Mixture(emvb.Poisson(), 2), QUAKES[:50]
    found = emvb.evidence(model, data, method=method)
    assert found.prior_follows_scale
    assert [each.prior for each in found.sensitivity] == ["narrower", "wider"]
    defaults = Problem.of(model, data).joint().prior
    for each in found.sensitivity:
        assert each.method == ("reweighting" if method else "count recursion")
        prior = {key: defaults[key] * factor for key, factor in each.factors.items()}
        truth = emvb.evidence(replace(model, prior=prior), data, sensitivity=False).log_evidence
        assert each.log_evidence == pytest.approx(truth, abs=4 * each.log_evidence_se + 1e-9)
        assert abs(each.change) > 0.1


def test_stated_priors_and_fixed_blocks_are_not_varied():
    stated = emvb.evidence(faithful(2), FAITHFUL[:8])
    assert not stated.prior_follows_scale
    assert stated.sensitivity == ()
    model = emvb.Mixture(emvb.Poisson(), 2, fixed={"rates": [15, 26]})
    found = emvb.evidence(model, QUAKES)
    assert not found.prior_follows_scale
    assert [list(each.factors) for each in found.sensitivity] == [["concentration"]] * 2


def test_default_priors_make_the_evidence_follow_a_change_of_units():
    model, data = emvb.Mixture(emvb.Gaussian(), 2), FAITHFUL[:10]
    plain, scaled = (emvb.evidence(model, x).log_evidence for x in (data, data * 1e30 + 1e33))
    assert scaled == pytest.approx(plain - 20 * math.log(1e30), abs=1e-6)


def test_an_estimate_below_a_lower_bound_is_not_reliable():
    found = estimate(Problem.of(galaxies(3), GALAXIES), lower_bound=-225.0)
    assert not found.reliable
    assert "below a lower bound" in repr(found)


def test_an_estimate_that_the_second_opinion_contradicts_is_not_reliable(monkeypatch):
    honest = choice.STOCHASTIC["collapsed-smc"]

    def biased(*arguments):
        found = honest(*arguments)
        return replace(found, log_evidence=found.log_evidence + 0.5)

    monkeypatch.setitem(choice.STOCHASTIC, "collapsed-smc", biased)
    found = emvb.evidence(galaxies(3), GALAXIES)
    assert not found.reliable
    assert found.second_opinion.log_evidence == pytest.approx(-225.585, abs=0.1)


def test_one_dominant_replicate_is_a_disagreement():
    def pooled(logs):
        return pool("test", [Replicate(value, 100, None) for value in logs])

    logs = np.random.default_rng(0).normal(0, 0.1, 24)
    assert not pooled(logs).doubts
    assert pooled(logs).log_evidence == pytest.approx(np.log(np.exp(logs).mean()))
    assert "disagree" in pooled([*logs, 3.0]).doubts[0]


def test_a_budget_too_small_is_reported():
    rough = emvb.evidence(galaxies(5), GALAXIES, budget=0.6, target_se=0.001)
    assert not rough.reliable
    assert any("far above the target" in note for note in rough.notes)
    nothing = emvb.evidence(galaxies(5), GALAXIES, budget=1e-4)
    assert not nothing.reliable
    assert nothing.to_dict()["log_evidence"] is None


def test_a_prior_with_mass_beyond_the_range_of_doubles_is_reported():
    model = emvb.Mixture(emvb.Poisson(), 1, prior={"shape": 0.002, "rate": 0.01})
    found = emvb.evidence(model, QUAKES[:8], method="tempered-smc", budget=5)
    assert any("within rounding error" in note for note in found.notes)


def test_the_result_prints_and_serialises():
    found = emvb.evidence(emvb.Mixture(emvb.Gaussian(), 2), GALAXIES)
    exported = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert exported["log_evidence"] == found.log_evidence
    assert exported["reliable"] is True
    assert exported["second_opinion"]["agrees"] is True
    for text in (repr(found), found._repr_html_()):
        assert f"{found.log_evidence:.3f}" in text
        assert "wider prior" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "tempered"}, "no route"),
        ({"method": "enumeration"}, "costs too much"),
        ({"method": "collapsed-smc"}, "cannot be integrated out"),
        ({"target_se": 0}, "target_se must be"),
        ({"budget": "long"}, "budget must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(emvb.InputError, match=message):
        emvb.evidence(independent(2, "tied"), GALAXIES, **options)


@pytest.mark.parametrize(("kind", "n"), [(emvb.Mixture, 40), (emvb.HMM, [7, 6])])
def test_the_bracket_holds_the_exact_evidence(kind, n):
    model = kind(emvb.Poisson(), 2, prior=GAMMA)
    found = emvb.bracket(model, n, seed=3, budget=3)
    rows = found.simulation
    truth = emvb.evidence(model, rows.data, sequence=rows.sequence if kind is emvb.HMM else None)
    assert truth.log_evidence_se == 0
    assert found.lower - 4 * found.lower_se < truth.log_evidence < found.upper + 4 * found.upper_se
    assert found.upper - found.lower < 1


def test_the_bracket_needs_an_explicit_prior():
    with pytest.raises(emvb.InputError, match="state the prior"):
        emvb.bracket(emvb.Mixture(emvb.Poisson(), 2), 20)
