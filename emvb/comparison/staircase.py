"""A short run of plain EM, made to show its half steps."""

import math

import numpy as np

from emvb.arrays import Rng
from emvb.errors import InputError
from emvb.problem import Problem
from emvb.stepwise import EM, HalfStep

_ROWS = 2000
_ITERATIONS = 10
#: The start gives this share of each row to its cluster, and spreads the rest over all of them.
_CONVICTION = 0.6


def staircase(problem: Problem, rng: Rng) -> list[HalfStep]:
    """The terms after each half step. Empty where there is no E-step to show, or EM cannot run."""
    model, data = problem.model, problem.data
    if (k := problem.joint().k) == 1 or model.only_method or not problem.joint().has_labels:
        return []
    if len(data) > _ROWS:
        problem = problem.with_data(model.layout.subsample(data, _ROWS, rng))
    steps: list[HalfStep] = []
    try:
        em = EM(problem)
        theta = em.start(int(rng.integers(2**32)))
        blurred = _CONVICTION * np.asarray(em.e_step(theta)) + (1 - _CONVICTION) / k
        theta = em.m_step(blurred, theta)
        for iteration in range(1, _ITERATIONS + 1):
            (before, after), theta = em.half_steps(theta, iteration)
            if not math.isfinite(after.F + after.log_likelihood):
                break
            steps += [before, after]
            if after.F - before.F < 1e-3 * (after.F - steps[0].F):
                break
    except InputError:  # A component has collapsed, and there is no likelihood left to show.
        pass
    return steps
