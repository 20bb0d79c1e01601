"""A start that is said to be an optimum is still held to the stopping rule."""

import numpy as np
import pytest

import emvb
from emvb.inference.em import Ascent
from emvb.inference.loop import Stopping
from emvb.inference.search import climb
from emvb.numerics import numerics
from emvb.priors import Point, Role


@pytest.mark.parametrize(("stop", "tol"), [("gain", 1e-14), ("parameters", 1e-10)])
def test_a_tight_tolerance_moves_a_start_that_is_nearly_right(stop, tol):
    x = np.random.default_rng(0).normal(3, 2, (500, 1))
    fit = emvb.fit(emvb.Mixture(emvb.Gaussian(), 1), x)
    start = fit.beliefs | {"covariances": Point(fit.beliefs["covariances"].mean * (1 + 5e-6))}
    ascent = Ascent(fit.problem.sweep(Role.MAXIMUM))
    with numerics():
        found = climb(ascent, start, Stopping(100, tol, stop, settled=True))
    assert found.status == "converged"
    assert found.beliefs["covariances"].mean.item() == pytest.approx(x.var(), rel=1e-10)
