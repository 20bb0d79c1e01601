"""Fits by emvb's own loop: every method but ADVI and NUTS."""

from dataclasses import replace
from typing import Any

import numpy as np

from emvb.errors import InputError, Interrupted
from emvb.fitting import drawing, tracing
from emvb.fitting.optima import ascent_for, find_optimum
from emvb.fitting.options import Options
from emvb.inference import online
from emvb.inference.em import Ascent
from emvb.inference.loop import CONVERGED, MAX_ITER, Stopping
from emvb.inference.optimum import Optimum
from emvb.inference.watch import Watch
from emvb.methods import Method, family_of, target_of
from emvb.models import KMeans
from emvb.models.labels import LabelJoint
from emvb.numerics import numerics
from emvb.priors import Beliefs, Role
from emvb.priors.block import permuted
from emvb.problem import Problem
from emvb.protocols import DRAWS, EXACT, MODE, Q
from emvb.results import Fit, Objective
from emvb.tables import counted

#: Worth a note however many starts there were, since a large race drops most before they collapse.
_MANY_COLLAPSES = 5


def run(problem: Problem, method: Method, options: Options) -> Fit:
    joint, ascent = problem.joint(method.role), ascent_for(problem, method)
    if options.grow and not (method.role is Role.POSTERIOR and joint.has_labels):
        raise InputError(
            "grow needs vb, since the likelihood never falls as components are added, and a model "
            "with a label for each row"
        )
    stepper = tracing.stepper(problem, method, ascent) if options.trace else None
    if options.batch and (options.trace or method.q == DRAWS):
        raise InputError("batch makes each step random, so it cannot go with trace or mcem")
    if options.batch and joint.pools_rows:
        raise InputError("one pass reduces this model's rows to a summary, so drop `batch`")

    def save(watch: Watch) -> None:
        _unfinished(problem, method, options, watch).save(options.checkpoint or "")

    watch = Watch(save if options.checkpoint else None)
    stopping = replace(stopping_for(problem, method, options), watch=watch)
    try:
        with numerics():
            best = _optimise(problem, ascent, stopping, options)
    except KeyboardInterrupt:
        if watch.best is None:
            raise
        if watch.save:
            save(watch)
        raise Interrupted(_unfinished(problem, method, options, watch)) from None
    if best.draws:
        ascent = replace(ascent, q=Q(DRAWS, best.draws, options.seed or 0))

    figures: dict[str, Any] = {}
    if method.kind == "lower bound" and method.q != MODE:
        error = joint.bound_error(best.beliefs, ascent.q, best.memory, ascent.sweep.data)
        figures = {"elbo": best.value, "elbo_se": error}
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
        trace=None if stepper is None else tracing.replay(stepper, ascent, best, stopping),
        notes=_status_notes(best, joint.remedy),
    )


def _optimise(problem: Problem, ascent: Ascent, stopping: Stopping, options: Options) -> Optimum:
    if ascent.q.family == DRAWS:
        return drawing.climb(problem, ascent, stopping, options)
    if options.batch is None or options.batch >= len(ascent.sweep.data):
        return find_optimum(ascent, stopping, options)

    def first(on_a_sample: Ascent) -> Optimum:
        rough = Stopping(100, online.TOL * problem.data.n / 100)
        return find_optimum(on_a_sample, rough, options)

    steps = online.STEPS if options.max_iter is None else options.max_iter
    tol = online.TOL if options.tol is None else options.tol
    limits = replace(stopping, max_iter=steps, tol=tol)
    return online.fit(ascent, first, options.batch, limits, options.rng())


def _unfinished(problem: Problem, method: Method, options: Options, watch: Watch) -> Fit:
    """The watch's best state as a fit, at the cost of no pass over the data."""
    assert watch.best is not None
    (states, state, value, iterations), joint = watch.best, problem.joint(method.role)
    beliefs = joint.canonical(states.unpack(state[None]))
    on_all_rows = states.sweep.data is problem.condensed and not np.isnan(value)
    target = target_of(method, joint.named(Role.MAXIMUM))
    return Fit(
        **describe(problem, method, options),
        q_family=states.ascent.q.family,
        status=MAX_ITER,
        iterations=int(iterations),
        objective=Objective(float(value) if on_all_rows else None, target, method.kind),
        counts=np.full(joint.k, np.nan),
        history=np.empty((0, 2)),
        beliefs=permuted(joint.blocks, beliefs, joint.order(beliefs)),
        notes=("this fit was interrupted; pass it as `init` to continue",),
    )


def stopping_for(problem: Problem, method: Method, options: Options) -> Stopping:
    """With closed-form M-steps, hard EM ends in a few of them, so it stays exactly Lloyd's."""
    stopping, joint = options.stopping(problem.data.n), problem.joint(method.role)
    if options.tol is None:
        least = joint.least_tol(Q(family_of(method, problem) or EXACT))
        stopping = replace(stopping, tol=max(stopping.tol, least))
    if method.q == MODE and isinstance(joint, LabelJoint):
        closed_form = joint.is_conjugate(problem.data.glimpse)
        return replace(stopping, accelerate=stopping.accelerate and not closed_form)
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
        "profile": problem.joint(method.role).profile,
        "lifted": problem.lifted,
        "labelled": problem.labelled,
        "label_names": data.label_names,
        "problem": problem,
    }


def _inertia(ascent: Ascent, beliefs: Beliefs) -> float:
    """The sum of squared distances to the nearest centre, over the observed cells."""
    _, moments = ascent.e_step(beliefs).statistics
    missing = ascent.sweep.total(lambda shard: (shard.encoded.missing * shard.frequencies).sum())
    return float(moments.second.sum() - missing * beliefs["covariances"].mean.flat[0])


def _status_notes(best: Optimum, remedy: str) -> tuple[str, ...]:
    if best.status == CONVERGED:
        tally = best.tally
        if tally.collapse and tally.degenerate >= min(tally.tried / 4, _MANY_COLLAPSES):
            aside = f"{tally.degenerate} of {tally.tried} starts were degenerate and set aside"
            return (f"{aside} (in one, {tally.collapse}); look for outliers or repeated rows",)
        return ()
    if best.status == MAX_ITER and best.draws:
        return (f"mcem stopped at {best.draws:,} draws a step before settling; raise `budget`",)
    if best.status == MAX_ITER:
        steps = counted(best.iterations, "iteration")
        return (f"stopped at max_iter after {steps}, before converging",)
    every = "every start was degenerate or failed; in this one, " if best.tally.tried > 1 else ""
    return (f"the fit is {best.status}: {every}{best.reason}. {remedy}",)
