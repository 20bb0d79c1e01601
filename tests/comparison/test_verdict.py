import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import emvb
from emvb.comparison.estimates import side_by_side
from experiments import catalogue

pytestmark = pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")

PAIR = emvb.Mixture(emvb.Gaussian(), k=2)


def two_groups(apart):
    return np.random.default_rng(0).normal(size=1000) + apart * (np.arange(1000) % 2)


def compare(model, data, **options):
    return emvb.compare(
        model, data, **{"methods": "em,vb", "folds": 3, "evidence": False} | options
    )


def cautions(found):
    return {each.topic: each.text for each in found.verdict.findings if each.tone == "caution"}


def test_em_is_enough_for_distinct_groups():
    found = compare(PAIR, two_groups(8))
    assert found.verdict.headline.startswith("EM is enough")
    assert cautions(found) == {}


def test_overlap_makes_vb_too_narrow_by_the_stated_amount():
    found = compare(PAIR, two_groups(2.5))
    errors, sds = found.fits["em"].standard_errors, found.fits["vb"].posterior_sd
    least = min((sds[name] / errors[name]).min() for name in errors)
    assert "too narrow" in found.verdict.headline
    assert f"only {least:.0%}" in cautions(found)["Intervals"]


def test_a_strong_wrong_prior_makes_the_methods_differ_and_em_predict_better():
    model = replace(PAIR, prior={"mean": 30.0, "mean_precision": 50.0})
    found = compare(model, two_groups(8))
    assert found.verdict.headline.startswith("The method matters")
    assert "em beats vb" in cautions(found)["Prediction"]


def test_few_rows_for_each_parameter_favour_the_posterior():
    data = np.random.default_rng(0).normal(size=(30, 8))
    found = compare(emvb.Mixture(emvb.Gaussian(), k=1), data)
    assert found.verdict.headline == "EM is not enough here: vb predicts held-out data better."


def test_of_methods_that_predict_alike_a_trusted_one_is_named():
    data = np.random.default_rng(0).normal(size=(30, 8))
    found = compare(emvb.Mixture(emvb.Gaussian(), k=1), data, evidence=True)
    assert found.trusts["vb"].trusted
    # A rival whose posterior has not been checked, and which wins by a hair.
    own = found.held_out.scores["vb"]
    scores = {**found.held_out.scores, "advi": replace(own, densities=own.densities + 1e-6)}
    found = replace(found, held_out=replace(found.held_out, scores=scores))
    assert found.held_out.best == "advi"
    assert found.verdict.headline == "EM is not enough here: vb predicts held-out data better."


def test_a_range_of_widths_with_equal_ends_is_one_figure():
    x = np.random.default_rng(0).poisson(20, 2000)
    found = compare(emvb.Mixture(emvb.Poisson(), k=1), x, folds=0)
    assert "their sds are 100% of em's" in said(found, "Intervals")


def test_a_collapsed_fit_is_named_and_takes_no_part():
    found = compare(PAIR, np.r_[two_groups(0)[:99], 1000])
    assert found.verdict.headline.startswith("EM is not enough")
    assert "degenerate" in cautions(found)["Fits"]
    assert list(found.held_out.scores) == ["vb"]


def test_em_is_not_enough_if_it_needs_every_row():
    rows = np.random.default_rng(0).normal(size=(6, 4))
    found = compare(emvb.Mixture(emvb.Gaussian(), k=1), rows)
    assert found.fits["em"].status == "converged"
    assert "no usable fit once some of the rows are held out" in found.verdict.headline


def test_an_unidentified_model_is_not_left_to_em():
    data = np.random.default_rng(0).integers(2, size=(200, 2))
    found = compare(emvb.Mixture(emvb.Bernoulli(), k=2), data, folds=0)
    assert "do not identify" in found.verdict.headline


def test_no_conclusion_is_drawn_before_convergence():
    with pytest.warns(emvb.EmvbWarning, match="max_iter"):
        found = compare(PAIR, two_groups(2.5), max_iter=2)
    assert found.verdict.headline.startswith("It is too early")


def test_prediction_is_not_claimed_unless_it_was_measured():
    assert "predict" not in str(compare(PAIR, two_groups(8), folds=0).verdict)


def test_a_likelihood_is_never_ranked_against_a_bound_on_the_evidence():
    found = compare(PAIR, two_groups(8), methods="em,map,vb,advi", folds=0, verify=False)
    (ranking,) = (each.text for each in found.verdict.findings if each.topic == "Bounds")
    assert f"{abs(found.fits['vb'].elbo - found.fits['advi'].elbo):.2f} above" in ranking


def test_nuts_replaces_em_as_the_yardstick():
    found = compare(PAIR, two_groups(2.5), methods="em,vb,fullrank-advi", folds=0, verify=False)
    # Full-rank ADVI's draws stand in for a chain, which would take far longer.
    fits = dict(found.fits)
    fits["nuts"] = replace(fits.pop("fullrank-advi"), method="nuts")
    found = replace(found, fits=fits, estimates=side_by_side(found.problem, fits))
    assert "the sds from nuts" in cautions(found)["Intervals"]


def said(found, topic):
    return " ".join(each.text for each in found.verdict.findings if each.topic == topic)


def test_an_unclear_gap_is_given_with_its_paired_interval():
    found = compare(PAIR, two_groups(2.5))
    first, second = (score.densities for score in found.held_out.scores.values())
    better, worse = sorted([first, second], key=sum, reverse=True)
    low, high = 1000 * np.array(stats.ttest_rel(better, worse).confidence_interval())
    assert f"95% interval {low:.2f} to {high:.2f}" in said(found, "Prediction")


def test_a_biased_e_step_is_not_among_the_methods_said_to_agree():
    case = catalogue.example("Logistic mixed, one grouping")
    found = compare(case.spec, case.frame, methods="em,vem:bohning,vb", folds=0)
    assert "bohning" in cautions(found)["E-steps"]
    assert said(found, "Estimates").startswith("The estimates of vb agree with em's")


def test_a_posterior_that_is_too_narrow_where_em_has_no_error_is_not_called_wide_enough():
    walk = np.random.default_rng(0).normal(size=101).cumsum()
    found = compare(emvb.LocalLevel(), walk[1:] + 0.3 * walk[:-1], folds=0, evidence=True)
    assert "observation_variance is on the boundary" in said(found, "Identification")
    assert "Its sd for observation_variance is only" in cautions(found)["Posteriors"]
    assert "not too narrow" not in said(found, "Intervals")


def test_standard_errors_that_the_bootstrap_contradicts_are_named():
    x = np.random.default_rng(0).negative_binomial(1, 0.1, 400)
    found = compare(emvb.Mixture(emvb.Poisson(), k=1), x, methods="em", folds=0)
    share = re.search(r"is only (\d+)% of the bootstrap's", said(found, "Intervals"))
    assert int(share[1]) == pytest.approx(100 * np.sqrt(x.mean() / x.var()), rel=0.25)
