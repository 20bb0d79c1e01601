"""Where runs start, and which of their ends are degenerate."""

from functools import partial

import numpy as np

from emvb.arrays import Array, Rng
from emvb.ppl.user import routing
from emvb.ppl.user.analysis import COLLAPSED, Analysis
from emvb.ppl.user.coordinates import Coordinates, Function
from emvb.ppl.user.newton import Newton
from emvb.ppl.user.pilot import ANCHOR
from emvb.ppl.user.prior import Density
from emvb.ppl.user.scores import Theta
from emvb.ppl.user.summing import Summation

#: A run is on a spike if Q is this much more sharply curved than at the start, while some
#: component has fewer rows than the second number.
_THIN, _FEW_ROWS = 300.0, 5.5
#: A coordinate that has moved this far along a logarithm has run to the edge of its range.
_RUN_OFF = 8.0

_COLLAPSE = "the density has collapsed onto a few points, which fix {} exactly"
_SPIKE = "a component is a thin spike on a few rows, which fix {}"
_NO_MODE = "the prior density is infinite at the edge of the range of {}, so there is no mode"


def starts(analysis: Analysis, coordinates: Coordinates, count: int, rng: Rng) -> Array:
    """(count, size): M-steps from guesses at the labels, and random changes to the first θ."""
    centre, exact = analysis.pilot.centre, analysis.exact
    u = analysis.nearby(count, 1.0, rng)
    u = centre + (u - centre) * rng.uniform(0.2, 1, (count, 1))
    if not analysis.sites.radices.any():
        u[0] = centre
    elif isinstance(exact, Summation) and len(centre):
        labels = [each for each in analysis.labels if each.features.size]
        guessed = np.flatnonzero((np.arange(count) % 3 != 2) & bool(labels or not analysis.labels))
        leanings = np.zeros((len(guessed), exact.radices.max(), analysis.sites.count))
        for turn, own in enumerate(leanings):
            if labels:
                chosen = labels[turn % len(labels)]
                own[: chosen.k, chosen.own] = chosen.guess(turn, rng)
            else:
                own[rng.integers(analysis.sites.radices), np.arange(analysis.sites.count)] = 1.0
        # Every component sees every row a little, so that none starts empty or collapsed.
        u[guessed] = maximised(analysis, coordinates, leanings * np.log(10 * leanings[:1].size + 1))
    for _ in range(8):
        if (possible := analysis.is_possible(coordinates.theta(u))).all():
            break
        u[~possible] = centre + (u[~possible] - centre) / 4
    return u


def maximised(
    analysis: Analysis, coordinates: Coordinates, leanings: Array, anchor: float = ANCHOR
) -> Array:
    """An M-step from the first θ for each guess at the labels' log-odds (batch, states, sites)."""
    assert isinstance(analysis.exact, Summation)
    centre, walls = analysis.pilot.centre, analysis.prior.functions(())
    found = [np.empty((0, len(centre)))]
    for own in routing.in_pieces(analysis.exact, [leanings]):
        q = analysis.exact.assume(analysis.centre, leanings[own])
        objective = coordinates.anchored(coordinates.objective(q, *walls), centre, anchor)
        found.append(
            analysis.pilot.newton.climb(
                objective, np.tile(centre, (len(q.weights), 1)), 15 if anchor else 60, anchor > 0
            )
        )
    return np.concatenate(found)


def degeneracies(
    analysis: Analysis, coordinates: Coordinates, prior: Density, theta: Theta
) -> list[str]:
    """For each point at which a run ended, why it is no estimate, or an empty string."""
    u, pilot, exact = coordinates.of(theta), analysis.pilot, analysis.exact
    runs, findings = np.arange(len(u)), dict[str, Array]()

    def sharpness(newton: Newton, function: Function) -> Array:
        curvature = newton.diagonal(newton.curvature(coordinates.objective(function), u, runs)[2])
        return np.abs(curvature) / (analysis.count * np.maximum(pilot.information, 1))

    if isinstance(exact, Summation):
        sharp = sharpness(pilot.newton, q := routing.posterior(exact, theta))
        findings[_COLLAPSE] = sharp > COLLAPSED / 4
        if analysis.labels:
            is_few = analysis.labels[0].counts(q).min(axis=1, keepdims=True) < _FEW_ROWS
            findings[_SPIKE] = is_few & (sharp > _THIN)
    gaps = (u - pilot.centre) * ~coordinates.straight
    if (is_far := np.abs(gaps) > _RUN_OFF).any() and not prior.walls:
        functions = [prior, partial(routing.likelihood, exact)] if exact else [prior]
        slopes = [coordinates.objective(*functions[:count])(u, runs)[1] for count in (1, 2)]
        # So near the edge a slope may overflow, and then it says nothing.
        is_rising = ~((np.sign(gaps) * slopes < 1e-3) & np.isfinite(slopes)).any(axis=0)
        is_funnel = (sharpness(analysis.newton, prior) > COLLAPSED / 4).any(axis=1, keepdims=True)
        findings[_NO_MODE] = is_far & (is_rising | is_funnel)
    sizes = [support.size for support in coordinates.supports]
    names = np.repeat([each.name for each in analysis.reading.parameters], sizes)
    reasons = [""] * len(u)
    for phrase, flags in findings.items():
        for run, index in np.argwhere(flags):
            reasons[run] = reasons[run] or phrase.format(names[index])
    return reasons
