"""Fits on the PyMC model, with z summed out: ADVI and NUTS. They start from VB and MAP."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from emvb.arrays import Array, Rng
from emvb.errors import InputError
from emvb.fitting.optima import adopted, ascent_for, find_optimum, initial_beliefs
from emvb.fitting.options import Options
from emvb.fitting.own_loop import describe
from emvb.inference.density import Density
from emvb.inference.em import Ascent
from emvb.inference.gaussian_q import Climb, Effort, GaussianQ, estimate_elbo, laplace, optimise
from emvb.inference.loop import CONVERGED, FAILED, MAX_ITER
from emvb.inference.relabel import Matcher
from emvb.methods import METHODS, Method, objection, target_of
from emvb.priors import Beliefs, Point, Role
from emvb.priors.block import batch_size, permuted, public_values, take
from emvb.priors.distribution import reveal
from emvb.problem import Problem
from emvb.results import Fit, Objective
from emvb.timing import compiling

#: NUTS is shaped by full-rank ADVI up to this many coordinates, and beyond by the curvature.
_CHEAP_FULL_RANK = 40
#: `compare` runs several of these methods on one problem, and their search is the same.
_searched: WeakKeyDictionary[Problem, dict[tuple, list[Beliefs]]] = WeakKeyDictionary()


def run(problem: Problem, method: Method, options: Options) -> Fit:
    if options.trace or options.grow or options.batch:
        raise InputError(f"trace, grow and batch belong to emvb's own loop, not to {method.name}")
    starts, points = _starts(problem, options), problem.joint().named(Role.MAXIMUM)
    values = public_values(
        problem.joint().blocks, {n: Point(b.typical) for n, b in starts[0].items()}
    )
    held = problem.holding({name: values[name][0] for name in points})
    density, rng = held.density(), options.rng()
    centres = [density.coordinates(start)[0] for start in (starts[:1] if points else starts)]

    solver = {"nuts": _nuts, "stock-advi": _stock}.get(method.name, _advi)
    found = solver(held, centres, method, options, rng)
    draws = found.pop("draws")
    pivot = density.points((found["q"].mean if "q" in found else centres[0])[None])
    draws = density.joint.nearest(draws, density.joint.canonical(pivot))
    order = held.joint().order(
        {name: Point(d.mean.mean(axis=0)[None]) for name, d in draws.items()}
    )
    draws = permuted(density.blocks, draws, order.repeat(batch_size(draws), axis=0))
    if "q" in found and (order != np.arange(density.joint.k)).any():
        found["q"] = found["q"].relabelled(density, order[0])
    some = take(draws, slice(None, None, -(-batch_size(draws) // 20)))
    return Fit(
        **describe(problem, method, options),
        **found,
        objective=Objective(found.get("elbo"), target_of(method, points), method.kind),
        counts=np.nanmean(Ascent(density.sweep).e_step(some).counts, axis=0),
        beliefs=draws,
        latents=density.sweep.latents(take(draws, slice(None, None, -(-batch_size(draws) // 200)))),
    )


def _starts(problem: Problem, options: Options) -> list[Beliefs]:
    """The user's `init`, or else the optima of VB and MAP, as far as those apply."""
    plain = problem.collapsed
    usable = [m for m in (METHODS["vb"], METHODS["map"]) if not objection(m, plain)]
    usable = usable or [METHODS["em" if plain.summable else "vem"]]
    if options.init is not None:
        ascent = ascent_for(plain, replace(usable[0], role=Role.MODE))
        joint, given = plain.joint(), initial_beliefs(ascent, options.init)
        return [adopted(problem, ascent, permuted(joint.blocks, given, joint.order(given)))]
    known, key = (
        _searched.setdefault(problem, {}),
        (options.seed, options.restarts, options.accelerate),
    )
    if key not in known:
        known[key] = _optima(problem, usable, options)
    return known[key]


def _optima(problem: Problem, methods: list[Method], options: Options) -> list[Beliefs]:
    stopping = replace(options, max_iter=1000, tol=1e-4, stop="gain").stopping(problem.data.n)
    ascents = [ascent_for(problem.collapsed, method) for method in methods]
    optima = [(ascent, find_optimum(ascent, stopping, options)) for ascent in ascents]
    sound = [pair for pair in optima if pair[1].status in (CONVERGED, MAX_ITER)]
    if not sound:  # As when a hierarchical prior has an unbounded mode.
        return [adopted(problem, ascents[0], optima[0][1].start)]
    return [adopted(problem, ascent, optimum.beliefs) for ascent, optimum in sound]


def _verify(problem: Problem, u: Array, options: Options) -> None:
    if options.verify and problem.joint().has_labels:
        with compiling():
            from emvb.ppl.model import confirm_density

            confirm_density(problem, u)


def _gaussians(density: Density, centres: list[Array]) -> list[GaussianQ]:
    """Laplace approximations at the centres, less any that lies within an earlier one."""
    kept: list[GaussianQ] = []
    for centre in centres:
        near = (
            q.log_density(q.mean[None]) - q.log_density(centre[None]) < density.size / 2
            for q in kept
        )
        if not any(near):
            kept.append(laplace(density, centre))
    return kept


def _advi(
    problem: Problem, centres: list[Array], method: Method, options: Options, rng: Rng
) -> dict[str, Any]:
    density, full_rank = problem.density(), method.name == "fullrank-advi"
    starts, effort = _gaussians(density, centres), options.advi_effort()
    if len(starts) > 1:
        rough = replace(effort, settled=max(effort.settled, 0.2), work=effort.work / 10)
        tried = [optimise(density, q, full_rank, rough, rng) for q in starts]
        elbos = [estimate_elbo(density, t.q, rng, rough.settled / 2, t.hessian)[0] for t in tried]
        starts = [starts[int(np.argmax(elbos))]]
    best = optimise(density, starts[0], full_rank, effort, rng)
    _verify(problem, best.q.sample(3, rng), options)
    return _variational(density, best, options, rng)


def _stock(
    problem: Problem, centres: list[Array], method: Method, options: Options, rng: Rng
) -> dict[str, Any]:
    with compiling():
        from emvb.ppl.advi import stock_fit

    density = problem.density()
    q, history = stock_fit(problem, options.stopping(0).max_iter, rng)
    # pm.fit has no stopping rule, so it is judged against the optimum of its own family.
    optimum = _advi(problem, centres, METHODS["advi"], replace(options, max_iter=None), rng)["elbo"]
    shortfall = optimum - estimate_elbo(density, q, rng)[0]
    found = _variational(density, Climb(q, shortfall < 0.5, history), options, rng)
    if found["status"] == MAX_ITER:
        found["notes"] = (f"stock pm.fit ended {shortfall:,.1f} nats short of what advi reaches",)
    return found


def _variational(density: Density, climb: Climb, options: Options, rng: Rng) -> dict[str, Any]:
    q, history = climb.q, climb.history
    elbo, error = estimate_elbo(density, q, rng, options.advi_effort().settled / 2, climb.hessian)
    elbo = float(reveal(np.array(elbo)))
    status = FAILED if not np.isfinite(elbo) else CONVERGED if climb.converged else MAX_ITER
    reasons = {
        MAX_ITER: "ADVI stopped before its ELBO settled; raise `budget` or `max_iter`",
        FAILED: "ADVI's ELBO is not finite: q reaches θ that overflow or rule out the data",
    }
    half = q.sample(options.draws // 2, rng)
    return {
        "q": q,
        "elbo": elbo,
        "elbo_se": error,
        "status": status,
        "iterations": int(history[:, 0].max(initial=-1)) + 1,
        "history": history,
        "draws": density.points(np.concatenate([half, 2 * q.mean - half])),
        "notes": (reasons[status],) if status in reasons else (),
    }


def _nuts(
    problem: Problem, centres: list[Array], method: Method, options: Options, rng: Rng
) -> dict[str, Any]:
    with compiling():
        from emvb.ppl.nuts import diagnose, sample

    density = problem.density()
    q = _gaussians(density, centres[:1])[0]
    if density.size <= _CHEAP_FULL_RANK:
        q = optimise(density, q, True, Effort(settled=0.2, work=2e9), rng).q
    _verify(problem, q.sample(3, rng), options)
    u, stats = sample(
        density, q, options.draws // options.chains, options.tune, options.chains, rng
    )
    pivot = density.joint.canonical(density.points(q.mean[None]))
    draws = density.joint.nearest(density.points(u), pivot)
    orders = Matcher(density.sweep, pivot).align(draws)
    draws = permuted(density.blocks, draws, orders)
    reported = density.joint.report(draws)
    diagnostics = diagnose(
        [reported[name] for name in density.joint.shown if name in reported], stats
    )
    mixed = diagnostics["r_hat"] < 1.05 and diagnostics["ess_bulk"] >= 100
    notes = (
        [f"NUTS had {count} divergent transition(s), so its draws may be biased"]
        if (count := diagnostics["divergences"])
        else []
    )
    if not mixed:
        notes.append(
            f"NUTS has not mixed (R-hat {diagnostics['r_hat']:.2f}, effective sample size "
            f"{diagnostics['ess_bulk']:.0f}); take more draws"
        )
    return {
        "status": CONVERGED if mixed else MAX_ITER,
        "iterations": len(u),
        "history": np.empty((0, 2)),
        "draws": draws,
        "diagnostics": diagnostics,
        "sample_stats": stats,
        "notes": tuple(notes),
    }
