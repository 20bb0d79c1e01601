"""Fits by emvb's own loop: every method but ADVI and NUTS."""

from dataclasses import replace
from typing import Any

import numpy as np

from emvb.errors import InputError
from emvb.fitting.options import Options
from emvb.inference import monte_carlo
from emvb.inference.em import Ascent
from emvb.inference.loop import CONVERGED, MAX_ITER, RUNNING, Runs, Stopping
from emvb.inference.race import AGREEMENT
from emvb.inference.search import Optimum, climb, search
from emvb.inference.starts import Starts
from emvb.inference.states import States
from emvb.joint import Joint
from emvb.methods import METHODS, Method, family_of, target_of
from emvb.models import KMeans
from emvb.models.labels import LabelJoint
from emvb.priors import Beliefs, Point, Role
from emvb.priors.block import guesses, off_the_edge, public_values, read_points
from emvb.priors.distribution import reveal
from emvb.priors.supports import Covariance
from emvb.problem import Problem
from emvb.protocols import DRAWS, EXACT, MODE, Q
from emvb.results import Fit, Objective
from emvb.stepwise import EM, HalfStep

#: Monte Carlo EM stops within about this many nats of the maximum, for each ten parameters.
MONTE_CARLO_TOL = 0.01
_BLUR = 0.1


def run(problem: Problem, method: Method, options: Options) -> Fit:
    assert method.role is not None
    joint, ascent = problem.joint(method.role), ascent_for(problem, method)
    if options.grow and not (method.role is Role.POSTERIOR and joint.has_labels):
        raise InputError(
            "grow needs vb, since the likelihood never falls as components are added, and a model "
            "with a label for each row"
        )
    stepwise = EM(problem, method=method.name) if options.trace else None
    stopping = stopping_for(problem, method, options)
    if method.q == DRAWS:
        best = _by_draws(problem, ascent, options)
        ascent = replace(ascent, q=Q(DRAWS, best.draws, options.seed or 0))
    else:
        best = find_optimum(ascent, stopping, options)

    figures: dict[str, Any] = {}
    if method.kind == "lower bound" and method.q != MODE:
        figures = {"elbo": best.value, "elbo_se": 0.0}
    if method.role is Role.MAXIMUM and method.q == EXACT:
        figures["log_likelihood"] = best.value
    elif not method.is_bayesian and problem.summable:
        figures["log_likelihood"] = float(ascent.sweep.log_likelihood(best.beliefs)[0])
    if isinstance(problem.model, KMeans):
        figures["inertia"] = _inertia(ascent, best.beliefs)
    return Fit(
        **describe(problem, method, options),
        **figures,
        q_family=ascent.q.family,
        status=best.status,
        iterations=best.iterations,
        objective=Objective(best.value, target_of(method, joint.named(Role.MAXIMUM)), method.kind),
        counts=best.counts,
        history=best.history,
        beliefs=best.beliefs,
        latents=ascent.sweep.latents(best.beliefs, ascent.q, best.memory),
        starts=best.tally,
        diagnostics={"draws": best.draws} if best.draws else {},
        trace=None if stepwise is None else _trace(stepwise, ascent, best, stopping),
        notes=_status_notes(best),
    )


def ascent_for(problem: Problem, method: Method) -> Ascent:
    return Ascent(problem.sweep(method.role or Role.MODE), Q(family_of(method, problem) or EXACT))


def _by_draws(problem: Problem, ascent: Ascent, options: Options) -> Optimum:
    """Monte Carlo EM cannot rank starts, so the cheapest deterministic bound chooses its one."""
    rng, joint = options.rng(), ascent.sweep.joint
    guides = [name for name in ("vem", "hard-em") if family_of(METHODS[name], problem)]
    if options.init is not None:
        start = initial_beliefs(ascent, options.init)
    else:
        states = States(replace(ascent, q=Q(DRAWS, 1)))
        start = states.unpack(Starts.of(states, rng).fresh(1))
        if guides and options.restarts != 1:
            guide = ascent_for(problem, METHODS[guides[0]])
            found = find_optimum(guide, Stopping(200, 1e-2), options)
            if found.status in (CONVERGED, MAX_ITER):
                start = _blurred(joint, found.beliefs, start)
    tol = MONTE_CARLO_TOL * max(1, joint.size / 10) if options.tol is None else options.tol
    stopping = replace(options, tol=tol).stopping(problem.data.n)
    work = 1e9 * options.budget if options.max_iter is None else np.inf
    return monte_carlo.climb(ascent, start, stopping, work, rng)


def _blurred(joint: Joint, found: Beliefs, rough: Beliefs) -> Beliefs:
    """A bound's optimum may put a variance or a probability at 0, which EM would never leave."""
    moved = dict(found)
    for name in joint.free:
        support, value = joint.blocks[name].support, found[name].mean
        if support.limits[0] > -np.inf or isinstance(support, Covariance):
            moved[name] = Point(value + _BLUR * (rough[name].mean - value))
    return off_the_edge(joint.blocks, moved)


def stopping_for(problem: Problem, method: Method, options: Options) -> Stopping:
    """With closed-form M-steps, hard EM ends in a few of them, so it stays exactly Lloyd's."""
    stopping, joint = options.stopping(problem.data.n), problem.joint(method.role or Role.MODE)
    if method.q == MODE and isinstance(joint, LabelJoint):
        return replace(
            stopping, accelerate=stopping.accelerate and not joint.is_conjugate(problem.data)
        )
    return stopping


def describe(problem: Problem, method: Method, options: Options) -> dict[str, Any]:
    """The fields of a `Fit` that are known before it is made."""
    data = problem.data
    return {
        "spec": problem.spec,
        "method": method.name,
        "n": int(data.n) if float(data.n).is_integer() else data.n,
        "missing": data.missing_as_given,
        "seed": options.seed,
        "profile": problem.joint(method.role or Role.MODE).profile,
        "lifted": problem.lifted,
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
        return read_points(blocks, init, ascent.sweep.joint.quantities)
    if init.columns != columns and set(init.columns) == set(columns):
        raise InputError(f"init has the columns in another order: {', '.join(init.columns)}")
    if init.joint.k != (k := ascent.sweep.joint.k):
        raise InputError(f"init has {init.joint.k} component(s), but the model has {k}")
    centre = public_values(init.joint.blocks, init.predictor.centre)
    given = {name: values[0] for name, values in centre.items()}
    points = read_points(blocks, given, ascent.sweep.joint.quantities)
    fixed = {
        name: point for name, point in guesses(blocks).items() if blocks[name].role is Role.FIXED
    }
    own = init.beliefs | fixed
    return (
        own if METHODS[init.method].role is Role.POSTERIOR and States(ascent).fits(own) else points
    )


def adopted(problem: Problem, ascent: Ascent, beliefs: Beliefs) -> Beliefs:
    """For a lifted problem, the beliefs with a value for each latent variable."""
    if not problem.lifted:
        return beliefs
    known = beliefs | ascent.sweep.latents(beliefs, ascent.q)
    centres = problem.joint().adopt({name: belief.typical for name, belief in known.items()})
    return {name: Point(value) for name, value in centres.items()}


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
    if best.status == MAX_ITER and best.draws:
        return (f"mcem stopped at {best.draws:,} draws a step before settling; raise `budget`",)
    if best.status == MAX_ITER:
        return (f"stopped at max_iter after {best.iterations} iterations, before converging",)
    every = "every start was degenerate or failed; in this one, " if best.tally.tried > 1 else ""
    remedy = "Try a smaller k, or a method with a prior (map, vb), and look for outliers or repeats"
    return (f"the fit is {best.status}: {every}{best.reason}. {remedy}",)
