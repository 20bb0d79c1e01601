import numpy as np
import pytest
from numpy.testing import assert_allclose

import emvb


@pytest.mark.parametrize("parametric", [False, True])
def test_one_component_gives_the_standard_error_of_a_mean(parametric):
    values, weights = np.arange(8), np.array([20, 60, 90, 90, 68, 40, 20, 12])
    fit = emvb.fit(emvb.Mixture(emvb.Poisson(), 1), values, weights=weights)
    rows = np.repeat(values, weights)
    expected = np.sqrt((rows.mean() if parametric else rows.var()) / len(rows))
    found = emvb.bootstrap(fit, 600, parametric=parametric)
    # The sd of 600 replicates has a relative error of 3%.
    assert found.standard_errors["rates"].item() == pytest.approx(expected, rel=0.1)
    low, high = found.intervals()["rates"].ravel()
    assert (high - low) / 2 == pytest.approx(1.96 * expected, rel=0.15)


def test_components_are_matched_when_their_first_means_tie():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2)) + np.repeat([[0, 0], [0, 10]], [100, 300], axis=0)
    x[rng.random(x.shape) < 0.03] = np.nan
    fit = emvb.fit(emvb.Mixture(emvb.Gaussian("diag"), 2), x)
    found = emvb.bootstrap(fit, 200)
    for name in ("weights", "means"):
        assert_allclose(found.standard_errors[name], fit.standard_errors[name], rtol=0.2)


@pytest.mark.parametrize(("lengths", "parametric"), [([1500], True), ([30] * 50, False)])
def test_an_hmm_is_simulated_or_resampled_by_sequence(lengths, parametric):
    model = emvb.HMM(emvb.Poisson(), 2)
    truth = {"initial": 0.5, "transitions": [[0.9, 0.1], [0.2, 0.8]], "rates": [2, 9]}
    drawn = model.simulate(lengths, truth)
    fit = emvb.fit(model, drawn.data, sequence=drawn.sequence)
    found = emvb.bootstrap(fit, 150)
    assert found.parametric == parametric
    for name in ("transitions", "rates"):
        assert_allclose(found.standard_errors[name], fit.standard_errors[name], rtol=0.3)


def test_degenerate_replicates_are_counted_and_warned_of():
    x = np.append(np.linspace(-2, 2, 50), [9.0, 10.0, 11.5])
    with pytest.warns(emvb.EmvbWarning, match="replicates were degenerate"):
        found = emvb.bootstrap(emvb.fit(emvb.Mixture(emvb.Gaussian(), 2), x), 40)
    assert found.failures > 0
    assert found.failures + found.replicates == 40


def test_refusals():
    model, x = emvb.Mixture(emvb.Poisson(), 1), [1, 2, 4]
    with pytest.raises(emvb.InputError, match="em, map or hard-em"):
        emvb.bootstrap(emvb.fit(model, x, "vb"))
    with pytest.raises(emvb.InputError, match="whole-number weights"):
        emvb.bootstrap(emvb.fit(model, x, weights=[0.5, 1, 1]))
