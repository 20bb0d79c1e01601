"""The exact E-step that a structure allows, and the verdict that `explain` gives on it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from emvb import elimination
from emvb.arrays import Array
from emvb.elimination import Route
from emvb.ppl.user.integrating import Integration, ladder
from emvb.ppl.user.scores import Expected, Theta
from emvb.ppl.user.structure import Structure
from emvb.ppl.user.summing import Summation

type Exact = Summation | Integration

VARIABLE_ELIMINATION = "variable elimination"
#: A rule of up to this many settings × elements takes no time to speak of.
_CHEAP = 2**21
#: Up to this many settings, an E-step costs a modest amount for each row.
_MODEST = 400


def closed(route: Route, obstacle: str) -> Route:
    return replace(route, open=False, reason=f"{route.reason}, but {obstacle}")


def propose(structure: Structure) -> tuple[Route, Exact | None]:
    """The route that the factor graph shows, and an E-step by it if it is affordable."""
    route, radices = elimination.route(structure.graph), structure.sites.radices
    if radices.all() and structure.widest > 1 and route.name == elimination.ENUMERATION:
        route = replace(route, name=VARIABLE_ELIMINATION)
    if radices.any() and not radices.all() and structure.is_gaussian:
        return _given_labels(structure, route)
    if not route.affordable:
        return route, None
    exact: Exact | None
    obstacle = "the tables for this model's terms would not fit in memory"
    if radices.all():
        exact = Summation.of(structure)
    else:
        exact = Integration(structure)
        if structure.is_gaussian:
            size = f"{exact.dimension:,} coordinate(s)"
            reason = route.reason.partition("; they form a chain")[0]
            power = max(route.log10_operations, math.log10(exact.dimension**3 / 5))
            formula = f"blocks of up to {size}"
            route = Route(elimination.CLOSED_FORM, power, formula, reason, route.linear)
            obstacle = f"a PyMC model's are solved as dense blocks, and one has {size}"
        else:
            exact = replace(exact, rule=ladder(exact.dimension)[0])
        exact = exact if exact.fits else None
    if exact is None:
        return closed(route, obstacle), None
    return route, exact


def _given_labels(structure: Structure, route: Route) -> tuple[Route, Integration | None]:
    """Blocks that are Gaussian at each combination of their labels, so that no grid is needed."""
    exact, (first, *others) = Integration(structure), structure.graph.variables
    labels = " and ".join(each.name for each in others)
    reason = f"given θ and the {labels}, every factor is Gaussian in the {first.name}"
    if not exact.fits:
        obstacle = f"the blocks, at each combination of their {labels}, are too large to list"
        return closed(replace(route, reason=reason), obstacle), None
    size = f"{exact.combinations:,} × blocks of up to {exact.dimension:,} coordinate(s)"
    reason += f", so each block is a mixture of up to {exact.combinations:,} Gaussians"
    return replace(
        route, name=elimination.ENUMERATION, formula=size, reason=reason, open=True
    ), exact


def costed(route: Route, exact: Exact, theta: Theta) -> Route:
    """The route at the cost of the E-step that takes it."""
    power = math.log10(work(exact, theta))
    return replace(route, log10_operations=power, linear=route.linear and exact.settings <= _MODEST)


def one_pass(structure: Structure, theta: Theta) -> float:
    """Roughly the nanoseconds that the terms take at one setting."""
    scores, z = structure.scores, structure.sites.initial[None, None]
    return scores.program.cells(next(scores.passes(theta, z))[1]) + scores.elements


def work(exact: Exact, theta: Theta) -> float:
    """Roughly the nanoseconds that an exact E-step takes, for each member of a large batch."""
    scores, each = exact.scores, one_pass(exact.structure, theta)
    if isinstance(exact, Integration):
        d, iterations = exact.dimension, 5 if exact.rule else 1
        algebra = exact.combinations * exact.buckets.count * (100 + d**3 / 5)
        return exact.settings * each + iterations * (3 * (d + 1) * each + algebra)
    if scores.built_in:
        each = 0.7 * scores.program.cells(scores.program.run(*theta)) / exact.settings
    return 100 + exact.settings * (each + exact.buckets.count * (2 if exact.is_flat else 10))


def in_pieces(exact: Exact, theta: Theta) -> list[slice]:
    """The members of a batch, as many at a time as suits the E-step."""
    step = exact.scores.members_at_once(exact.settings)
    return [slice(start, start + step) for start in range(0, len(theta[0]), step)]


def log_likelihood(exact: Exact, theta: Theta) -> Array:
    return np.concatenate(
        [exact.infer([x[own] for x in theta])[0] for own in in_pieces(exact, theta)]
    )


def likelihood(exact: Exact, theta: Theta, runs: Array | None = None) -> tuple[Array, list[Array]]:
    """ln p(x; θ) and its gradient, which by Fisher's identity is that of Q."""
    values, slopes = [], []
    for own in in_pieces(exact, theta):
        value, q = exact.infer(some := [each[own] for each in theta])
        values.append(value)
        slopes.append(q.own_slopes(some))
    return np.concatenate(values), list(map(np.concatenate, zip(*slopes, strict=True)))


def posteriors(exact: Exact, theta: Theta) -> Iterator[Expected]:
    """p(z | x; θ) for some members of a batch at a time."""
    for own in in_pieces(exact, theta):
        yield replace(exact.infer([each[own] for each in theta])[1], run=None)


def posterior(exact: Exact, theta: Theta) -> Expected:
    """p(z | x; θ) for a batch of any size."""
    qs = list(posteriors(exact, theta))
    z = qs[0].z if isinstance(exact, Summation) else np.concatenate([q.z for q in qs])
    return replace(qs[0], z=z, weights=np.concatenate([q.weights for q in qs]))


def allowed_error(exact: Integration) -> float:
    """In nats."""
    return 1e-4 * max(1, exact.buckets.count / 1000)


def yardsticks(exact: Integration) -> list[Integration]:
    """Finer rules to check one by, from the finest that is cheap.

    In one dimension they all reach far enough to see a second mode.
    """
    finer = [each for each in exact.finer() if each.settings > 100]
    cheap = sum(each.settings * each.scores.elements <= _CHEAP for each in finer)
    return finer[max(cheap - 1, 0) :]


def accurate(exact: Integration, theta: Theta) -> Integration | None:
    """The coarsest rule that agrees with a yardstick at each θ, or None if none does."""
    rules = [exact, *exact.finer()]
    values = cache(lambda index: log_likelihood(rules[index], theta))
    for finest in range(len(rules) - len(yardsticks(exact)), len(rules)):
        for index in range(finest):
            if (np.abs(values(index) - values(finest)) < allowed_error(exact)).all():
                return rules[index]
    return None
