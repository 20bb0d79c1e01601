"""Fits by emvb's own loop: em, map, hard-em and vb."""

from dataclasses import replace
from typing import Any

import numpy as np

from emvb.errors import InputError
from emvb.fitting.options import Options
from emvb.inference.em import Ascent
from emvb.inference.loop import CONVERGED, MAX_ITER, RUNNING, Runs, Stopping
from emvb.inference.race import AGREEMENT
from emvb.inference.search import Optimum, climb, search
from emvb.inference.states import States
from emvb.methods import Method, target_of
from emvb.models import KMeans
from emvb.priors import Beliefs, Role
from emvb.priors.block import guesses, public_values, read_points
from emvb.priors.distribution import reveal
from emvb.problem import Problem
from emvb.results import Fit, Objective
from emvb.stepwise import EM, HalfStep


def run(problem: Problem, method: Method, options: Options) -> Fit:
    assert method.role is not None
    if options.grow and method.role is not Role.POSTERIOR:
        raise InputError("grow needs vb, since the likelihood never falls as components are added")
    stepwise = EM(problem, method=method.name) if options.trace else None
    ascent = Ascent(problem.sweep(method.role), method.hard)
    stopping, joint = stopping_for(problem, method, options), problem.joint(method.role)
    best = find_optimum(ascent, stopping, options)

    figures: dict[str, Any] = {"elbo": best.value, "elbo_se": 0.0}
    if not method.is_bayesian:
        figures = {"log_likelihood": best.value}
        if method.hard or method.role is Role.MODE:
            figures["log_likelihood"] = float(ascent.sweep.log_likelihood(best.beliefs)[0])
    if isinstance(problem.model, KMeans):
        figures["inertia"] = _inertia(ascent, best.beliefs)
    return Fit(
        **describe(problem, method, options),
        **figures,
        status=best.status,
        iterations=best.iterations,
        objective=Objective(best.value, target_of(method, joint.named(Role.MAXIMUM)), method.kind),
        counts=best.counts,
        history=best.history,
        beliefs=best.beliefs,
        starts=best.tally,
        trace=None if stepwise is None else _trace(stepwise, ascent, best, stopping),
        notes=_status_notes(best),
    )


def stopping_for(problem: Problem, method: Method, options: Options) -> Stopping:
    """With closed-form M-steps, hard EM ends in a few of them, so it stays exactly Lloyd's."""
    stopping, joint = options.stopping(problem.data.n), problem.joint(method.role or Role.MODE)
    is_lloyds = method.hard and set(joint.free) <= joint.conjugate(problem.data)
    return replace(stopping, accelerate=False) if is_lloyds else stopping


def describe(problem: Problem, method: Method, options: Options) -> dict[str, Any]:
    """The fields of a `Fit` that are known before it is made."""
    data = problem.data
    return {
        "spec": problem.spec,
        "method": method.name,
        "n": int(data.n) if float(data.n).is_integer() else data.n,
        "missing": data.missing_as_given,
        "seed": options.seed,
        "profile": problem.joint(method.role or Role.MODE).family.profile,
        "labelled": problem.labelled,
        "label_names": data.label_names,
        "problem": problem,
    }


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
        return read_points(blocks, init)
    if init.columns != columns and set(init.columns) == set(columns):
        raise InputError(f"init has the columns in another order: {', '.join(init.columns)}")
    if init.model.k != (k := ascent.sweep.joint.k):
        raise InputError(f"init has {init.model.k} component(s), but the model has {k}")
    centre = public_values(init.joint.blocks, init.predictor.centre)
    points = read_points(blocks, {name: values[0] for name, values in centre.items()})
    fixed = {
        name: point for name, point in guesses(blocks).items() if blocks[name].role is Role.FIXED
    }
    own = init.beliefs | fixed
    return own if init.method == "vb" and States(ascent).fits(own) else points


def _inertia(ascent: Ascent, beliefs: Beliefs) -> float:
    """The sum of squared distances to the nearest centre, over the observed cells."""
    _, moments = ascent.e_step(beliefs).statistics
    missing = ascent.sweep.total(lambda shard: (shard.encoded.missing * shard.frequencies).sum())
    return float(moments.second.sum() - missing * beliefs["covariances"].mean.flat[0])


def _trace(em: EM, ascent: Ascent, best: Optimum, stopping: Stopping) -> list[HalfStep]:
    """Replay the winning run. An extrapolation shows as a rise between an M-step and an E-step."""
    states, steps = States(ascent), []
    runs = Runs(states, states.pack(best.start), stopping)
    while runs.status[0] == RUNNING:
        theta = public_values(states.joint.blocks, states.unpack(runs.state))
        try:
            taken, _ = em.half_steps(
                {n: v[0] for n, v in theta.items()}, int(runs.iterations[0]) + 1
            )
        except InputError:  # The M-step collapsed a component, so there is no likelihood to show.
            break
        steps += taken
        runs.advance(np.array([0]))
    return steps


def _status_notes(best: Optimum) -> tuple[str, ...]:
    if best.status == CONVERGED:
        tally = best.tally
        if tally.collapse and tally.degenerate >= max(tally.tried / 4, 1):
            aside = f"{tally.degenerate} of {tally.tried} starts were degenerate and set aside"
            return (f"{aside} (in one, {tally.collapse}); look for outliers or repeated rows",)
        return ()
    if best.status == MAX_ITER:
        return (f"stopped at max_iter after {best.iterations} iterations, before converging",)
    every = "every start was degenerate or failed; in this one, " if best.tally.tried > 1 else ""
    remedy = "Try a smaller k, or a method with a prior (map, vb), and look for outliers or repeats"
    return (f"the fit is {best.status}: {every}{best.reason}. {remedy}",)
