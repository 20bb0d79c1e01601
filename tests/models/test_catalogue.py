"""One contract for every model and every method that `explain` says can fit it."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import emvb
from emvb.cli import main
from emvb.ppl.model import flat_log_density, uncompiled
from emvb.priors.block import guesses
from emvb.problem import Problem
from experiments import catalogue

pytestmark = pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")
OUT_OF_REACH = ["Logistic mixed, crossed", "Factorial HMM, 24 chains", "LDA, long documents"]
NAMES = [name for name in catalogue.MAKERS if name not in ("k-means", "Factorial HMM, 24 chains")]
SUMMABLE = [name for name in NAMES if name not in OUT_OF_REACH]
PLAIN = {"restarts": 1, "accelerate": False, "tol": 0, "max_iter": 12}


@cache
def case(name):
    example = catalogue.example(name, 150)
    return example.spec, example.frame, emvb.explain(example.spec, example.frame)


def climbing_methods(name):
    found = case(name)[2]
    methods = [method for method in ("em", "map", "vb") if method not in found.unavailable]
    return [*methods, *(f"vem:{family}" for family in found.families)]


def test_the_manual_has_the_current_table_of_methods():
    assert catalogue.TABLE.search(catalogue.PAGE.read_text("utf-8"))[0] == catalogue.method_table()


@pytest.mark.parametrize("name", NAMES)
def test_plain_iterations_never_lower_the_objective(name):
    spec, frame, _ = case(name)
    for method in climbing_methods(name):
        values = emvb.fit(spec, frame, method, **PLAIN).history[:, 1]
        assert len(values) == 13, method
        assert np.diff(values).min() > -1e-8 * abs(values[-1]), method


@pytest.mark.parametrize("name", SUMMABLE)
def test_a_bound_is_below_the_likelihood_at_its_own_theta_and_that_below_the_maximum(name):
    spec, frame, found = case(name)
    best = emvb.fit(spec, frame)
    assert best.status == "converged"
    for family in found.families:
        fit = emvb.fit(spec, frame, f"vem:{family}")
        assert fit.elbo - 1e-6 <= fit.log_likelihood <= best.log_likelihood + 1e-4
        assert fit.bias.kl == pytest.approx(fit.log_likelihood - fit.elbo)
        shortfall = best.log_likelihood - fit.log_likelihood
        assert fit.bias.shortfall == pytest.approx(shortfall, abs=1e-3)


@pytest.mark.parametrize("name", SUMMABLE)
def test_monte_carlo_em_reaches_the_maximum(name):
    spec, frame, found = case(name)
    if "mcem" in found.unavailable:
        with pytest.raises(emvb.InputError, match="use em"):
            emvb.fit(spec, frame, "mcem")
        return
    fit = emvb.fit(spec, frame, "mcem")
    assert (fit.status, fit.objective.kind) == ("converged", "estimate")
    assert -1e-6 < emvb.fit(spec, frame).log_likelihood - fit.log_likelihood < 0.15


@pytest.mark.parametrize("name", NAMES)
@np.errstate(all="ignore")
def test_the_gradient_is_the_slope_of_the_density(name):
    spec, frame, _ = case(name)
    problem, rng = Problem.of(spec, frame).for_sampling, np.random.default_rng(0)
    density = problem.density()
    centre = density.coordinates(guesses(density.blocks))[0]
    centre += 0.1 * density.steps(centre) * rng.normal(size=density.size)
    direction = rng.normal(size=density.size) * density.steps(centre)
    above, below = density(centre + np.outer([1e-5, -1e-5], direction))
    slope = density.value_and_gradient(centre[None])[1][0] @ direction
    assert (above - below) / 2e-5 == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize("name", OUT_OF_REACH)
def test_em_is_refused_with_the_cost_and_the_methods_that_work(name):
    spec, frame, found = case(name)
    assert not found.latent.tractable
    with pytest.raises(emvb.InputError, match=r"would take about 10\^\d+ operations.*; use vem"):
        emvb.fit(spec, frame)


@pytest.mark.parametrize("name", NAMES)
def test_commands_and_saved_fits_agree_with_python(name, tmp_path):
    spec, frame, _ = case(name)
    frame.to_csv(data := str(tmp_path / "data.csv"), index=False)
    keys = catalogue.example(name).keys
    flags = [part for key, value in keys.items() for part in (f"--{key}", str(value))]
    for method in {climbing_methods(name)[0], climbing_methods(name)[-1]}:
        fit, out = emvb.fit(spec, frame, method), str(tmp_path / "fit.nc")
        command = ["fit", data, *flags, "--method", method, "--json", "--out", out]
        record = json.loads(CliRunner().invoke(main, command, catch_exceptions=False).stdout)
        assert record["objective"]["value"] == pytest.approx(fit.objective.value, rel=1e-7)
        loaded = emvb.load(out)
        assert loaded.to_dict() == record
        assert repr(loaded)
        CliRunner().invoke(main, ["predict", out, data, "--out", csv := str(tmp_path / "p.csv")])
        expected = pd.DataFrame(loaded.predictions(frame)).select_dtypes("number")
        np.testing.assert_allclose(pd.read_csv(csv)[expected.columns], expected, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_compare_writes_a_report_in_which_no_bound_passes_the_evidence(name, tmp_path):
    spec, frame, _ = case(name)
    comparison = emvb.compare(spec, frame, folds=2)
    assert not comparison.errors
    assert all(fit.usable for fit in comparison.fits.values())
    assert all(np.isfinite(score.total.value) for score in comparison.held_out.scores.values())
    if (truth := comparison.evidence) and truth.reliable:
        for fit in comparison.fits.values():
            if fit.objective.target == truth.target:
                assert fit.elbo < truth.log_evidence + 4 * (truth.log_evidence_se + fit.elbo_se)
    page = comparison.save_report(tmp_path).read_text("utf-8")
    assert ('id="fit"' in page) == (name not in ("Mixture", "HMM"))
    assert ('id="e-steps"' in page) == ("vem" in comparison.fits and name in SUMMABLE)


@pytest.mark.parametrize("name", NAMES)
@np.errstate(all="ignore")
def test_the_pymc_model_has_the_same_density(name):
    spec, frame, _ = case(name)
    density = Problem.of(spec, frame).for_sampling.density()
    centre = density.coordinates(guesses(density.blocks))[0]
    u = centre + 0.1 * density.steps(centre) * np.random.default_rng(0).normal(size=density.size)
    with uncompiled():
        theirs = flat_log_density(emvb.to_pymc(spec, frame), density)(u)
        assert theirs == pytest.approx(density(u[None])[0], rel=1e-8)
