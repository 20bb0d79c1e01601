"""Where runs start, which of their ends are degenerate, and the copies that symmetry makes."""

from collections.abc import Iterator
from itertools import permutations
from typing import TYPE_CHECKING

import numpy as np

from emvb.arrays import Array, Rng
from emvb.ppl.user import routing
from emvb.ppl.user.analysis import Analysis
from emvb.ppl.user.coordinates import Coordinates
from emvb.ppl.user.integrating import Integration
from emvb.ppl.user.labels import Labels
from emvb.ppl.user.pilot import ANCHOR
from emvb.ppl.user.scores import Theta
from emvb.ppl.user.summing import Summation
from emvb.priors.supports import Real

if TYPE_CHECKING:
    from emvb.ppl.user.prior import Density

#: A run has collapsed if Q is this much more sharply curved than at the start; and is on a spike
#: if it is the second factor more so, while some component has fewer rows than the third number.
_COLLAPSED, _THIN, _FEW_ROWS = 1e11, 300.0, 5.5
#: A coordinate that has moved this far along a logarithm has run to the edge of its range.
_RUN_OFF = 15.0
#: Relabellings are listed for up to this many components.
LISTED = 4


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
        u[guessed] = _maximised(analysis, coordinates, leanings * np.log(10 * leanings[:1].size + 1))
    for _ in range(8):
        if (possible := analysis.is_possible(coordinates.theta(u))).all():
            break
        u[~possible] = centre + (u[~possible] - centre) / 4
    return u


def _maximised(analysis: Analysis, coordinates: Coordinates, leanings: Array) -> Array:
    """An M-step from the first θ for each guess at the labels' log-odds (batch, states, sites)."""
    assert isinstance(analysis.exact, Summation)
    centre, walls = analysis.pilot.centre, analysis.prior.functions(())
    found = [np.empty((0, len(centre)))]
    for own in routing.in_pieces(analysis.exact, [leanings]):
        q = analysis.exact.assume(analysis.centre, leanings[own])
        objective = coordinates.anchored(coordinates.objective(q, *walls), centre, ANCHOR)
        found.append(analysis.pilot.newton.climb(objective, np.tile(centre, (len(q.weights), 1)), 15))
    return np.concatenate(found)


def degeneracies(analysis: Analysis, coordinates: Coordinates, prior: "Density", theta: Theta) -> list[str]:
    """For each point at which a run ended, why it is no estimate, or an empty string."""
    u, pilot, exact = coordinates.of(theta), analysis.pilot, analysis.exact
    names = np.repeat([each.name for each in analysis.reading.parameters], [s.size for s in coordinates.supports])
    runs, findings = np.arange(len(u)), dict[str, Array]()
    if isinstance(exact, Summation):
        q = routing.posterior(exact, theta)
        curvature = pilot.newton.diagonal(pilot.newton.curvature(coordinates.objective(q), u, runs)[2])
        sharpness = np.abs(curvature) / (analysis.count * np.maximum(pilot.information, 1))
        findings["the density has collapsed onto a few points, which fix {} exactly"] = sharpness > _COLLAPSED
        if analysis.labels:
            is_few = analysis.labels[0].chances(q).sum(axis=2).min(axis=1, keepdims=True) < _FEW_ROWS
            findings["a component is a thin spike on a few rows, which fix {}"] = is_few & (sharpness > _THIN)
    gaps = (u - pilot.centre) * ~coordinates.straight
    if (is_far := np.abs(gaps) > _RUN_OFF).any():
        slopes = coordinates.objective(prior)(u, runs)[1]
        phrase = "the prior density is infinite at the edge of the range of {}, so there is no mode"
        findings[phrase] = is_far & ~(slopes * np.sign(gaps) < 1e-4)
    reasons = [""] * len(u)
    for phrase, flags in findings.items():
        for run, index in np.argwhere(flags):
            reasons[run] = reasons[run] or phrase.format(names[index])
    return reasons


def relabellings(analysis: Analysis, coordinates: Coordinates, labels: Labels, theta: Theta) -> Array:
    """M-steps from the posterior at one θ, with the labels renamed in each way, or by one swap."""
    assert analysis.exact
    k, q = labels.k, analysis.exact.infer(theta)[1]
    orders = list(permutations(range(k)))[1:] if k <= LISTED else [(1, 0, *range(2, k))]
    if isinstance(analysis.exact, Integration):
        return analysis.nearby(4 * len(orders) + 4, 1.0, np.random.default_rng(0))
    leanings = np.zeros((len(orders), analysis.sites.radices.max(), analysis.sites.count))
    leanings[:, :k, labels.own] = np.log(labels.chances(q)[0] + 1e-30)[np.array(orders)]
    return _maximised(analysis, coordinates, leanings)


def reflections(analysis: Analysis) -> list[list[Array]]:
    """Each change of sign, of a parameter or of one of its rows or columns, that leaves the
    likelihood as it is: as multipliers for θ."""
    assert analysis.exact

    def signs(shape: tuple[int, ...]) -> Iterator[Array]:
        yield -np.ones(shape)
        for axis, length in enumerate(shape):
            for index in range(length if 1 < length <= 10 else 0):
                yield np.where(np.indices(shape)[axis] == index, -1.0, 1.0)

    felt = analysis.felt
    flips = [
        [own if other is variable else np.ones(()) for other in analysis.reading.parameters]
        for variable in felt
        if isinstance(variable.support, Real) and variable.node.size
        for own in signs(variable.node.shape)
    ]
    generic = analysis.coordinates.theta(analysis.nearby(1, 0.5, np.random.default_rng(0)))
    points = [generic, *(list(map(np.multiply, generic, flip)) for flip in flips)]
    usual, *values = routing.log_likelihood(analysis.exact, list(map(np.concatenate, zip(*points, strict=True))))
    return [f for f, value in zip(flips, values, strict=True) if abs(value - usual) < 1e-9 * (10 + abs(usual))]
