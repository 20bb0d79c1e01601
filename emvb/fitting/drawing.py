"""Where Monte Carlo EM starts, and when it stops."""

from dataclasses import replace

import numpy as np

from emvb.errors import InputError
from emvb.fitting.optima import ascent_for, find_optimum, initial_beliefs
from emvb.fitting.options import Options
from emvb.inference import monte_carlo
from emvb.inference.em import Ascent
from emvb.inference.loop import CONVERGED, MAX_ITER, Stopping
from emvb.inference.optimum import Optimum
from emvb.inference.search import ROUGH
from emvb.inference.starts import Starts
from emvb.inference.states import States
from emvb.joint import Joint
from emvb.methods import METHODS, family_of
from emvb.priors import Beliefs, Point
from emvb.priors.block import off_the_edge
from emvb.priors.supports import Covariance
from emvb.problem import Problem
from emvb.protocols import DRAWS, Q

#: It stops within about this many nats of the maximum, for each ten parameters.
TOL = 0.01
_BLUR = 0.1


def climb(problem: Problem, ascent: Ascent, stopping: Stopping, options: Options) -> Optimum:
    """Monte Carlo EM cannot rank starts, so the cheapest deterministic bound chooses its one."""
    rng, joint = options.rng(), ascent.sweep.joint
    if ascent.sweep.data.streamed:
        raise InputError("mcem keeps draws for every row, so it cannot stream; use vem or em")
    guides = [name for name in ("vem", "hard-em") if family_of(METHODS[name], problem)]
    if options.init is not None:
        start = initial_beliefs(ascent, options.init)
    else:
        states = States(replace(ascent, q=Q(DRAWS, 1)))
        start = states.unpack(Starts.of(states, rng).fresh(1))
        if guides and options.restarts != 1:
            guide = ascent_for(problem, METHODS[guides[0]])
            found = find_optimum(guide, ROUGH, options)
            if found.status in (CONVERGED, MAX_ITER):
                start = _blurred(joint, found.beliefs, start)
    tol = TOL * max(1, joint.size / 10) if options.tol is None else options.tol
    work = 1e9 * options.budget if options.max_iter is None else np.inf
    return monte_carlo.climb(ascent, start, replace(stopping, tol=tol), work, rng)


def _blurred(joint: Joint, found: Beliefs, rough: Beliefs) -> Beliefs:
    """A bound's optimum may put a variance or a probability at 0, which EM would never leave."""
    moved = dict(found)
    for name in joint.free:
        support, value = joint.blocks[name].support, found[name].mean
        if support.limits[0] > -np.inf or isinstance(support, Covariance):
            moved[name] = Point(value + _BLUR * (rough[name].mean - value))
    return off_the_edge(joint.blocks, moved)
