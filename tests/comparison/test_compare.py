import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import emvb
from emvb import comparison
from emvb.comparison import plan
from emvb.comparison.estimates import _wald, side_by_side
from emvb.priors.block import permuted
from emvb.priors.supports import Real
from emvb.problem import Problem
from experiments import catalogue

PAIR = emvb.Mixture(emvb.Gaussian(), k=2)
QUICK = {"methods": "em,vb", "folds": 0}


@pytest.fixture(scope="module")
def faithful():
    return emvb.datasets.load("faithful")


@pytest.fixture(scope="module")
def compared(faithful):
    return emvb.compare(PAIR, faithful, folds=2)


def test_the_default_methods_give_the_fits_that_fit_gives(compared, faithful):
    record = json.loads(json.dumps(compared.to_dict(), allow_nan=False))
    assert list(record["fits"]) == ["em", "vb", "advi", "fullrank-advi"]
    assert record["fits"]["vb"]["elbo"] == emvb.fit(PAIR, faithful, "vb").elbo
    assert record["explain"] == emvb.explain(PAIR, faithful).to_dict()
    assert list(record["held_out"]["scores"]) == list(record["fits"])
    assert "evidence" in record


def test_the_terminal_and_the_notebook_show_the_verdict_and_the_figures(compared):
    for view in repr(compared), compared._repr_html_():
        assert compared.verdict.headline in view
        assert f"{compared.fits['em'].log_likelihood:,.2f}" in view


def test_a_method_that_raises_does_not_lose_the_others(monkeypatch, faithful):
    def solve(problem, method, options, real=comparison.solve):
        return 1 / 0 if method == "vb" else real(problem, method, options)

    monkeypatch.setattr(comparison, "solve", solve)
    with pytest.warns(emvb.EmvbWarning, match="vb failed"):
        found = emvb.compare(PAIR, faithful, "vb,em", folds=2)
    failed = found.to_dict()["fits"]["vb"]
    assert (failed["status"], list(found.fits)) == ("failed", ["em"])
    assert "ZeroDivisionError" in failed["error"]
    assert "ZeroDivisionError" in found.to_html()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.ones(20), {}, "constant"),
        (np.arange(20.0) ** 2, {"methods": ["em", "bv"]}, "no method 'bv'"),
        (np.arange(20.0) ** 2, {"methods": []}, "at least one"),
        (np.arange(20.0) ** 2, {"methods": 3}, "no method '3'"),
        (np.arange(20.0) ** 2, {"method": "vb"}, "methods"),
        (np.arange(20.0) ** 2, {"folds": 1}, "folds"),
    ],
)
def test_input_that_no_method_can_use_raises(data, options, message):
    with pytest.raises(emvb.InputError, match=message):
        emvb.compare(PAIR, data, **options)


def test_a_default_that_does_not_suit_the_model_is_left_out_with_the_reason(faithful):
    found = emvb.compare(emvb.KMeans(k=2), faithful)
    assert list(found.fits) == ["hard-em"]
    assert "by definition" in found.left_out["vb"]


def test_a_slow_default_is_left_out_unless_it_is_named():
    problem = Problem.of(PAIR, np.random.default_rng(0).normal(size=(100_000, 16)))
    methods, reasons = plan.choose_methods(problem, None)
    assert methods == ["em", "vb"]
    assert re.search(r"would take roughly \d+ minutes", reasons["advi"])
    assert "advi" in plan.choose_methods(problem, None, budget=3600)[0]
    assert plan.choose_methods(problem, ["advi"]) == (["advi"], {})
    scored, _, reasons = plan.choose_held_out(problem, ["em", "fullrank-advi", "stock-advi"], 5)
    assert (scored, list(reasons)) == (["em"], ["fullrank-advi", "stock-advi"])


def test_a_method_that_the_model_does_not_have_is_not_said_to_be_left_out():
    case = catalogue.example("Regression", 30)
    methods, reasons = plan.choose_methods(Problem.of(case.spec, case.frame), None)
    assert (methods[:2], reasons) == (["least-squares", "em"], {})


def test_a_subsample_is_disclosed_beside_the_first_table(monkeypatch, faithful):
    monkeypatch.setattr(plan, "MOST_ROWS", 100)
    found = emvb.compare(PAIR, faithful, "em", folds=2, evidence=False)
    note = "Note: held-out scores use a random 100 of the 272 rows"
    assert note in repr(found)
    assert note in found.to_html().partition("</section>")[0]


@pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")
def test_no_more_is_spent_on_advi_once_it_has_run_out_of_budget(monkeypatch, faithful):
    def solve(problem, method, options, real=comparison.solve):
        fit = real(problem, method, options)
        return replace(fit, status="max_iter") if method == "advi" else fit

    monkeypatch.setattr(comparison, "solve", solve)
    found = emvb.compare(PAIR, faithful, folds=2, evidence=False, verify=False)
    assert "ran out of its budget" in found.left_out["fullrank-advi"]
    assert list(found.held_out.scores) == list(found.judged) == ["em", "vb"]
    assert found.verdict.headline.startswith("EM is enough")
    assert "advi stopped before converging" in str(found.verdict)


def test_an_option_of_one_method_does_not_fail_the_others(faithful):
    found = emvb.compare(PAIR, faithful, trace=True, grow=True, **QUICK)
    assert found.fits["em"].trace
    assert found.fits["vb"].status == "converged"


def test_components_are_matched_by_their_rows_and_not_their_order():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(300, 2)) + np.outer(np.repeat([0, 9, 18], [50, 100, 150]), [0, 1])
    found = emvb.compare(emvb.Mixture(emvb.Gaussian("tied"), k=3), data, **QUICK)
    vb = found.fits["vb"]
    turned = replace(vb, beliefs=permuted(vb.joint.blocks, vb.beliefs, np.array([[1, 2, 0]])))
    columns = side_by_side(found.problem, {**found.fits, "vb": turned}).methods
    assert columns["vb"].value == pytest.approx(columns["em"].value, abs=0.5)
    assert columns["vb"].sd[:3] == pytest.approx(columns["em"].sd[:3], rel=0.05)
    assert (columns["vb"].low < columns["em"].value)[:9].all()


def test_intervals_stay_in_range_and_are_symmetric_for_means():
    data = emvb.datasets.load("death_notices").assign(days=lambda frame: frame["days"] // 3)
    found = emvb.compare(emvb.Mixture(emvb.Poisson(), k=2), data, weights="days", **QUICK)
    em = found.estimates.methods["em"]
    assert (em.value - 1.96 * em.sd < 0).any()
    assert (em.low > 0).all()
    assert (em.high[:2] < 1).all()

    x = np.random.default_rng(0).normal(size=50)
    single = emvb.compare(emvb.Mixture(emvb.Gaussian(), k=1), x, **QUICK).estimates.methods["em"]
    assert single.high[0] == pytest.approx(x.mean() + 1.959964 * x.std() / np.sqrt(50), rel=1e-4)


def test_an_interval_between_minus_one_and_one_is_fishers():
    class Correlation(Real):
        limits = -1.0, 1.0

    ends = np.tanh(np.arctanh(-0.76) + np.array([-1.959964, 1.959964]) * 0.2 / (1 - 0.76**2))
    assert _wald(-0.76, 0.2, Correlation(()), ()) == pytest.approx(ends)


def test_the_staircase_climbs_and_each_e_step_closes_a_visible_gap(compared):
    steps = compared.staircase
    assert (np.diff([step.F for step in steps]) > -1e-8).all()
    assert [step.KL for step in steps[::2]] == pytest.approx([0] * len(steps[::2]), abs=1e-8)
    assert sum(step.KL > 1 for step in steps[1::2]) >= 3


def test_progress_goes_to_standard_error_and_only_on_request(capsys, faithful):
    emvb.compare(PAIR, faithful, "em", folds=2)
    assert capsys.readouterr() == ("", "")
    emvb.compare(PAIR, faithful, "em", folds=2, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert "Held-out folds" in err


def test_printing_em_against_vb_loads_neither_pymc_nor_matplotlib():
    script = (
        "import sys, emvb\n"
        "model, data = emvb.Mixture(emvb.Gaussian(), 2), emvb.datasets.path('heights')\n"
        "repr(emvb.compare(model, data, 'em,vb', folds=2))\n"
        "assert not {'pymc', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
