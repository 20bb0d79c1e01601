"""From a method and its options to the best optimum of emvb's own loop."""

from dataclasses import replace
from typing import Any

import numpy as np

from emvb.errors import InputError
from emvb.fitting.options import Options
from emvb.inference.em import Ascent
from emvb.inference.loop import CONVERGED, MAX_ITER, Stopping
from emvb.inference.optimum import Optimum
from emvb.inference.race import AGREEMENT
from emvb.inference.search import climb, search
from emvb.inference.states import States
from emvb.methods import METHODS, Method, family_of
from emvb.priors import Beliefs, Point, Role
from emvb.priors.block import guesses, public_values, read_points
from emvb.priors.distribution import reveal
from emvb.problem import Problem
from emvb.protocols import EXACT, Q
from emvb.results import Fit


def ascent_for(problem: Problem, method: Method) -> Ascent:
    return Ascent(problem.sweep(method.role), Q(family_of(method, problem) or EXACT))


def find_optimum(ascent: Ascent, stopping: Stopping, options: Options) -> Optimum:
    """Climb from `init`, search from fresh starts, or both and keep the better."""
    restarts, found = options.restarts, []
    if options.init is not None:
        found.append(climb(ascent, initial_beliefs(ascent, options.init), stopping))
        restarts = (restarts or 1) - 1
    if restarts != 0:
        found.append(search(ascent, stopping, restarts, options.rng(), grow=options.grow))
    best = max(found, key=lambda optimum: (optimum.status in (CONVERGED, MAX_ITER), optimum.value))
    if len(found) > 1:
        tallies = [optimum.tally for optimum in found]
        agreed = sum(o.tally.agreed for o in found if abs(o.value - best.value) < AGREEMENT)
        tried, lost = sum(t.tried for t in tallies), sum(t.degenerate for t in tallies)
        best = replace(best, tally=replace(best.tally, tried=tried, agreed=agreed, degenerate=lost))
    held = any(block.role is Role.FIXED for block in ascent.sweep.joint.blocks.values())
    if (held or options.init is not None) and reveal(np.array(best.value)) < best.value:
        raise InputError(
            "some rows have probability 0 under every component that they could come from; look "
            "for a 0 in `fixed` or `init` that the data or the known labels contradict"
        )
    return best


def initial_beliefs(ascent: Ascent, init: Any) -> Beliefs:
    """A previous fit's own beliefs if they are of the right kind, and otherwise points."""
    blocks, columns = ascent.sweep.joint.blocks, ascent.sweep.data.columns
    if not isinstance(init, Fit):
        return read_points(blocks, init, ascent.sweep.joint.quantities)
    if init.columns != columns and set(init.columns) == set(columns):
        raise InputError(f"init has the columns in another order: {', '.join(init.columns)}")
    if init.joint.k != (k := ascent.sweep.joint.k):
        raise InputError(f"init has {init.joint.k} component(s), but the model has {k}")
    centre = public_values(init.joint.blocks, init.predictor.centre)
    given = {name: values[0] for name, values in centre.items()}
    points = read_points(blocks, given, ascent.sweep.joint.quantities)
    own = init.beliefs | guesses({n: b for n, b in blocks.items() if b.role is Role.FIXED})
    is_posterior = METHODS[init.method].role is Role.POSTERIOR
    return own if is_posterior and States(ascent).fits(own) else points


def adopted(problem: Problem, ascent: Ascent, beliefs: Beliefs) -> Beliefs:
    """For a lifted problem, the beliefs with a value for each latent variable."""
    if not problem.lifted:
        return beliefs
    known = beliefs | ascent.sweep.latents(beliefs, ascent.q)
    centres = problem.joint().adopt({name: belief.typical for name, belief in known.items()})
    return {name: Point(value) for name, value in centres.items()}
