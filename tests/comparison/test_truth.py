from dataclasses import replace

import numpy as np
import pytest

import emvb
from emvb.comparison import truth
from tests import oracles

PRIOR = {"concentration": 1.0, "shape": 2.0, "rate": 0.5}
MODEL = emvb.Mixture(emvb.Poisson(), 2, prior=PRIOR)
COUNTS = np.array([0, 1, 1, 2, 2, 3, 4, 5, 6, 8, 9, 11])


def compare(model=MODEL, data=COUNTS, methods="em,vb,advi"):
    return emvb.compare(model, data, methods, folds=0, verify=False)


def test_the_verdict_and_the_page_give_the_gap_to_the_exact_evidence():
    found = compare()
    exact = oracles.log_evidence(COUNTS[:, None], 2, oracles.poisson_marginal, PRIOR)
    assert found.to_dict()["evidence"]["log_evidence"] == pytest.approx(exact, abs=1e-9)
    assert list(found.diagnoses) == ["vb", "advi"]
    words = f"ELBO is {exact - found.fits['vb'].elbo:.2f} nats below ln p(x)"
    assert words in str(found.verdict)
    assert words in found.to_html()
    assert "default prior" not in str(found.verdict)


def test_a_fit_without_a_ladder_still_has_its_gap_stated(monkeypatch):
    monkeypatch.setattr(truth, "_SLOWEST_PASS", 0)
    found = compare(methods="em,vb")
    exact = oracles.log_evidence(COUNTS[:, None], 2, oracles.poisson_marginal, PRIOR)
    assert "the ladder of bounds would take minutes" in found.notes[0]
    assert f"is {exact - found.fits['vb'].elbo:.2f} for vb" in str(found.verdict)


def test_a_default_prior_is_labelled_and_varied():
    verdict = str(compare(emvb.Mixture(emvb.Poisson(), 2), methods="vb").verdict)
    assert "set from the data's own scale" in verdict
    assert "half or twice as wide" in verdict


def test_an_estimate_that_a_bound_refutes_gives_no_gap(monkeypatch):
    honest = truth.evidence_for

    def too_low(fit, **options):
        return replace(honest(fit, **options), log_evidence=fit.elbo + 0.05)

    monkeypatch.setattr(truth, "evidence_for", too_low)
    found = compare()
    assert not found.evidence.reliable
    assert [each.gap.total for each in found.diagnoses.values()] == [None, None]
    assert "not reliable" in str(found.verdict)
    assert "nats below" not in found.to_html()


def test_each_fit_is_measured_against_its_own_target():
    x = np.random.default_rng(0).gamma(3, size=30)
    found = compare(emvb.Mixture(emvb.Gamma(), 1), x, "vb,advi")
    targets = {name: each.evidence.target for name, each in found.diagnoses.items()}
    assert targets == {"vb": "ln p(x; shapes)", "advi": "ln p(x)"}
    assert found.evidence.target == "ln p(x)"
    # With the shape held, one gamma component is conjugate, and VB is exact.
    assert found.diagnoses["vb"].gap.total.value == pytest.approx(0, abs=1e-8)


def test_a_failing_evidence_does_not_lose_the_fits(monkeypatch):
    monkeypatch.setattr(truth, "evidence_for", lambda *_, **__: 1 / 0)
    found = compare(methods="em,vb")
    assert (list(found.fits), found.evidence) == (["em", "vb"], None)
    assert any("ZeroDivisionError" in note for note in found.notes)


def test_the_report_sets_a_bootstrap_beside_the_standard_errors():
    faithful = emvb.datasets.load("faithful")
    found = emvb.compare(emvb.Mixture(emvb.Gaussian(), 1), faithful, "em", folds=0, evidence=False)
    expected = faithful.std().to_numpy() / np.sqrt(272)
    assert found.estimates.methods["em"].bootstrap[:2] == pytest.approx(expected, rel=0.2)
    assert "bootstrap" in found.to_html()
