import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

import emvb
import emvb.selection

FAITHFUL = emvb.datasets.load("faithful")
PRIOR = {
    "mean": [3.5, 70.0],
    "mean_precision": 0.1,
    "degrees_of_freedom": 4.0,
    "scale": [[0.5, 0.0], [0.0, 100.0]],
}
MODEL = emvb.Mixture(emvb.Gaussian(), k=1, prior=PRIOR)


def test_on_old_faithful_the_elbo_prefers_2_and_the_evidence_3():
    selection = emvb.select(MODEL, FAITHFUL, k=range(1, 5), folds=0)
    assert selection.best["elbo"].model.k == 2
    assert selection.best["log_evidence"].model.k == 3
    assert "choose differently" in selection.verdict[-1]
    assert len(selection.plot().axes) == 5


def test_criteria_equal_scikit_learns_for_every_covariance_type():
    x = FAITHFUL.to_numpy()
    for candidate in emvb.select(MODEL, x, 2, "all", folds=0, evidence=False).candidates:
        peer = GaussianMixture(2, covariance_type=candidate.covariance, reg_covar=0, tol=1e-12)
        peer.set_params(random_state=0, max_iter=1000).fit(x)
        doubt = -2 * np.log(peer.predict_proba(x).max(axis=1)).sum()
        expected = {"bic": peer.bic(x), "aic": peer.aic(x), "icl": peer.bic(x) + doubt}
        assert {key: candidate.figures[key] for key in expected} == pytest.approx(
            expected, abs=2e-3
        )


def test_held_out_density_finds_the_number_of_states():
    truth = {"initial": [1, 0, 0], "transitions": 0.85 * np.eye(3) + 0.05, "rates": [1, 8, 25]}
    model = emvb.HMM(emvb.Poisson(), k=3)
    selection = emvb.select(model, model.simulate(400, truth).data, [1, 2, 3], evidence=False)
    assert {candidate.model.k for candidate in selection.best.values()} == {3}
    errors = [row["held_out_se"] for row in selection.to_dict()["candidates"]]
    assert errors[0] > errors[1] > errors[2] == 0


def test_a_candidate_that_cannot_be_fitted_is_shown_and_never_wins():
    x = np.repeat([0.0, 1.0, 5.0], 10)
    selection = emvb.select(emvb.Mixture(emvb.Gaussian(), 1), x, [1, 3, 4], folds=0, evidence=False)
    rows = selection.to_dict()["candidates"]
    assert [row["status"] for row in rows] == ["converged", "degenerate", "failed"]
    assert [row["bic"] is None for row in rows] == [False, True, True]
    assert "3 distinct" in repr(selection)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (emvb.Mixture(emvb.Poisson(), 1), {"covariance": "diag"}, "no covariance"),
        (emvb.KMeans(2), {}, "no likelihood"),
        (MODEL, {"k": []}, "candidates"),
        (MODEL, {"k": [0]}, "whole number"),
    ],
)
def test_refusals(model, options, words):
    with pytest.raises(emvb.InputError, match=words):
        emvb.select(model, FAITHFUL, **options)


def test_the_budget_goes_to_each_evidence(monkeypatch):
    budgets, estimate = [], emvb.selection.estimate

    def spy(problem, **settings):
        budgets.append(settings["budget"])
        return estimate(problem, **settings)

    monkeypatch.setattr(emvb.selection, "estimate", spy)
    model, x = emvb.Mixture(emvb.Gaussian(), 1), emvb.datasets.load("galaxies")
    emvb.select(model, x, k=1, folds=0)
    emvb.select(model, x, k=1, folds=0, budget=2)
    assert budgets == [6, 2]
