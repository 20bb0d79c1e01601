"""The E-step: q(u) for each person's ability.

People share their items, so the exact step lays one grid under all of them, as fine as the most
informative set of answers calls for. Each item's curve is then evaluated once a node, and under VB
its expectation is too, which leaves q(u) free of any assumed form.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.categorical import softmax
from emvb.kernels.softplus import Bound, gaussian, softplus
from emvb.models.irt.items import INTERCEPTS, SLOPES, STEEPEST, Statistics
from emvb.models.logit.predictor import Predictor, Term
from emvb.models.logit.variational import maximise
from emvb.priors import Beliefs, Moments, Point
from emvb.priors.block import take
from emvb.priors.normal import LOG_TWO_PI
from emvb.protocols import Local, Shard

#: −ln of the relative error allowed in one person's likelihood.
_DEPTH = 24.0
#: The grid reaches the first of these many sds that leaves next to no one at its ends.
_REACHES = (7.0, 10.0, 20.0, 60.0)
_AT_THE_ENDS = 1e-9
#: Members of a batch share a grid if the logarithms of their steps are about this close.
_GRADE = 0.7


class Answers(NamedTuple):
    """(items, people): which answers are right, and which were given, unless all were."""

    right: Array
    given: Array | None

    @classmethod
    def of(cls, cells: Array) -> "Answers":
        gaps = np.isnan(cells)
        return cls(np.where(gaps, 0, cells), 1.0 - gaps) if gaps.any() else cls(cells, None)


def on_grid(beliefs: Beliefs, shard: Shard, draws: int = 0, rng: Rng | None = None) -> Local:
    """The exact posterior or, given `draws`, the histogram of so many for each person.

    Members of a batch share a grid only with those that need about the same step and reach, since
    a few draws from a wide distribution of θ would otherwise set the cost of them all.
    """
    steps = _grid_steps(_items(beliefs)[1], shard.encoded.given)
    grades, parts = (np.log(steps.max() / steps) / _GRADE).astype(np.intp), []
    for grade in range(grades.max() + 1):
        members = np.flatnonzero(grades == grade)
        for reach in _REACHES:
            if len(members):
                own = beliefs if len(members) == len(steps) else take(beliefs, members)
                local, spills = _on_one_grid(own, shard, steps[members].min(), reach, draws, rng)
                parts.append((members, local))
                members = members[spills]
    return parts[-1][1] if len(parts[-1][0]) == len(steps) else _merged(parts, len(steps))


def _grid_steps(slopes: Array, given: Array | None) -> Array:
    """The trapezoid rule errs through the posterior's narrowness, and through the curves' poles."""
    squares = np.minimum(np.fmax(slopes**2, 0), (3 * STEEPEST) ** 2)  # NaN counts as 0.
    information = (squares.sum(axis=1) if given is None else (squares @ given).max(axis=1)) / 4
    narrowness = 2 * (1 + information) / _DEPTH
    return 2 * math.pi / _DEPTH / np.sqrt(narrowness + squares.max(axis=1) / math.pi**2)


def _merged(parts: list[tuple[Array, Local]], batch: int) -> Local:
    """From results for some members each. A later one replaces an earlier."""

    def joined(pieces: Sequence[Array]) -> Array:
        whole = np.empty((batch, *pieces[0].shape[1:]))
        for (members, _), piece in zip(parts, pieces, strict=True):
            whole[members] = piece
        return whole

    def each(read: Callable[[Local], Iterable[Array]]) -> Iterator[Array]:
        return map(joined, zip(*(read(local) for _, local in parts), strict=True))

    bound, normalisers = each(lambda local: (local.bound, local.normalisers))
    return Local(
        bound,
        lambda: Statistics(*each(lambda local: local.statistics())),
        normalisers,
        lambda: Moments(*each(lambda local: local.marginals().arrays.values())),
    )


def _on_one_grid(
    beliefs: Beliefs, shard: Shard, step: float, reach: float, draws: int, rng: Rng | None
) -> tuple[Local, Array]:
    """The E-step, and (batch,) whether it leaves anyone at an end of the grid."""
    (right, given), frequencies = shard.encoded, shard.frequencies
    c, a = _items(beliefs)
    u = step * np.arange(-(count := math.ceil(reach / step)), count + 1)
    costs, chances, spreads = _curves(beliefs, u)
    table, log_weights = (a @ right)[:, None] * u[:, None], math.log(step) - (u**2 + LOG_TWO_PI) / 2
    if given is None:
        log_weights = log_weights - np.ones(len(right)) @ costs
    else:
        table -= costs.mT @ given
        log_weights = np.tile(log_weights, (len(c), 1))
    normalisers, bound, counts = softmax(table, log_weights, frequencies)
    spills = (table[:, :: 2 * count] > _AT_THE_ENDS * step * frequencies).any(axis=(1, 2))
    level = c @ right
    normalisers += level
    bound += level @ frequencies
    if rng is not None:
        table, log_densities = _drawn(table, frequencies, draws, rng)
        bound += log_densities - math.log(step) * frequencies.sum()
        counts = table.sum(axis=2)
    powers = u ** np.arange(3)[:, None]

    def statistics() -> Statistics:
        asked = counts[:, None] if given is None else given @ table.mT
        expected, information = powers[:2] @ (asked * chances).mT, powers @ (asked * spreads).mT
        gaps = right @ frequencies - expected[:, 0], (u @ table) @ right.T - expected[:, 1]
        cc, ca, aa = information.swapaxes(0, 1)
        return Statistics(*gaps, cc, ca, aa, counts @ powers.T).moved(-c, -a)

    def moments() -> Moments:
        mass, first, second = (powers @ table[..., : shard.size]).swapaxes(0, 1)
        mean = first / mass
        return Moments(mean[..., None], (second / mass - mean**2)[..., None, None])

    return Local(bound, statistics, normalisers, moments), spills


def by_bound(bound: Bound, points: Beliefs, shard: Shard) -> Local:
    """The best Gaussian q(u) under a bound."""
    (right, given), frequencies = shard.encoded, shard.frequencies
    (c, a), (items, people) = _items(points), right.shape
    term = Term(np.tile(np.arange(people), items), people, a.repeat(people, axis=1)[..., None])
    trials = np.ones(right.size) if given is None else given.ravel()
    predictor = Predictor(right.ravel(), trials, c.repeat(people, axis=1), [term])
    effects = maximise(bound, predictor, shard.memory)
    shape, (moments,) = (len(c), items, people), effects.moments
    normalisers = effects.by_row.reshape(shape).sum(axis=1) + effects.by_level[0]

    def statistics() -> Statistics:
        mean, variance = moments.mean, frequencies[:, None] * moments.variance
        powers = frequencies[:, None] * mean ** np.arange(3)
        gaps = effects.residuals.reshape(shape) @ powers[..., :2]
        cc, ca, aa = np.moveaxis(effects.curvatures.reshape(shape) @ powers, 2, 0)
        blur = (effects.precisions.reshape(shape) @ variance)[..., 0]
        powers[..., 2:] += variance
        sums = gaps[..., 0], gaps[..., 1] - a * blur, cc, ca, aa + blur, powers.sum(axis=1)
        return Statistics(*sums).moved(-c, -a)

    return Local(normalisers @ frequencies, statistics, normalisers, lambda: moments)


def _items(beliefs: Beliefs) -> tuple[Array, Array]:
    """(batch, items) the mean intercepts and slopes."""
    intercepts = beliefs[INTERCEPTS].mean
    return intercepts, beliefs[SLOPES].mean + np.zeros_like(intercepts)


def _curves(beliefs: Beliefs, u: Array) -> Any:
    """Three of (batch, items, nodes): E ln(1 + e^η), E p and E p (1 − p)."""
    c, a = beliefs[INTERCEPTS], beliefs[SLOPES]
    logits = c.mean[..., None] + a.mean[..., None] * u
    if isinstance(c, Point) and isinstance(a, Point):
        return softplus(logits)
    average = gaussian(logits, c.variance[..., None] + a.variance[..., None] * u**2)
    return average.value, average.by_mean, average.by_mean_twice


def _drawn(table: Array, frequencies: Array, draws: int, rng: Rng) -> tuple[Array, Array]:
    """Frequency × the histogram of even quantiles from a random start, and Σ that × ln q."""
    # A tallied pattern stands for many people, each with draws of their own.
    sizes = draws * np.maximum(np.ceil(frequencies), 1)
    chances = table / np.where(frequencies > 0, frequencies, 1)
    passed = np.floor(sizes * chances.cumsum(axis=1) + rng.random((len(table), 1, len(sizes))))
    shares = np.diff(passed, axis=1, prepend=0) * (frequencies / sizes)
    return shares, np.einsum("bkn,bkn->b", shares, np.log(np.maximum(chances, 1e-300)))
