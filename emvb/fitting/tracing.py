"""The terms of the bound after each half step of a winning run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from emvb.errors import InputError
from emvb.inference.em import Ascent
from emvb.inference.loop import RUNNING, Runs, Stopping
from emvb.inference.optimum import Optimum
from emvb.inference.states import States
from emvb.methods import Method
from emvb.priors import Beliefs
from emvb.priors.block import public_values
from emvb.problem import Problem
from emvb.protocols import EXACT
from emvb.stepwise import EM, HalfStep

type Stepper = Callable[[Beliefs, int], list[HalfStep]]


def stepper(problem: Problem, method: Method, ascent: Ascent) -> Stepper:
    """One iteration's two half steps, from any θ."""
    if not ascent.sweep.joint.has_labels and method.q == EXACT:
        return partial(_from_expectations, ascent)
    em = EM(problem, method=method.name)

    def by_hand(beliefs: Beliefs, iteration: int) -> list[HalfStep]:
        theta = public_values(ascent.sweep.joint.blocks, beliefs)
        return em.half_steps({name: value[0] for name, value in theta.items()}, iteration)[0]

    return by_hand


def _from_expectations(ascent: Ascent, old: Beliefs, iteration: int) -> list[HalfStep]:
    """An exact q has F = ln p(x; θ_old), which gives its entropy."""
    sweep, statistics = ascent.sweep, ascent.e_step(old).statistics
    steps: list[HalfStep] = []
    for step, theta in (("E", old), ("M", ascent.m_step(statistics, old))):
        if (found := sweep.joint.expected(statistics, theta)) is None:
            raise InputError("this model has no `trace`; `fit.history` has each step's objective")
        likelihood, expected = float(sweep.log_likelihood(theta)[0]), float(found[0])
        entropy = steps[0].H if steps else likelihood - expected
        bound = expected + entropy
        steps.append(
            HalfStep(iteration, step, likelihood, bound, expected, entropy, likelihood - bound)
        )
    return steps


def replay(step: Stepper, ascent: Ascent, best: Optimum, stopping: Stopping) -> list[HalfStep]:
    """An extrapolation shows as a rise between an M-step and the next E-step."""
    states, steps = States(ascent), list[HalfStep]()
    runs = Runs(states, states.pack(best.start), replace(stopping, watch=None))
    while runs.status[0] == RUNNING:
        try:
            steps += step(states.unpack(runs.state), int(runs.iterations[0]) + 1)
        except InputError:  # The M-step collapsed a component, so there is no likelihood to show.
            if not states.joint.has_labels:
                raise
            break
        runs.advance(np.array([0]))
    return steps
