"""What a fit predicts for one column or two, for any family, and what the data show there."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from emvb.arrays import Array
from emvb.data import Data
from emvb.errors import InputError
from emvb.families import Custom, Family, Product
from emvb.kernels.simd import padded
from emvb.models.labels import LabelModel
from emvb.numerics import numerics
from emvb.priors.block import batch_size, take
from emvb.problem import Problem
from emvb.results import Fit

#: A curve averages up to this many draws of θ, and fewer if they would hold this many numbers.
_DRAWS, _DRAWN_NUMBERS = 200, 200_000
_SIMULATED_ROWS = 20_000
_POINTS = 160
_MOST_BINS = 50


@dataclass(frozen=True, eq=False)
class Axis:
    """One column, laid out for plotting.

    Attributes:
        categories: Its levels' names, if it has levels or is binary.
        discrete: Whether the model gives its values probabilities and not densities.
        edges: The histogram's bins.
        heights: The observed density in each bin, by weight.
        points: Where to evaluate the model, all within its support.
        outside: How many observations lie beyond the bins.
    """

    index: int
    name: str
    categories: tuple[str, ...]
    discrete: bool
    edges: Array
    heights: Array
    points: Array
    outside: float

    @classmethod
    def of(cls, problem: Problem, name: str) -> "Axis":
        data, family = problem.data, _family_of(cast(LabelModel, problem.model).family, name)
        column = np.asarray(data.values[:, index := data.columns.index(name)], dtype=float)
        values, weights = column[seen := ~np.isnan(column)], data.frequencies()[seen]
        whole = bool((values == np.round(values)).all())
        discrete = family.domain.discrete or (whole and isinstance(family, Custom))
        binary = family.domain.discrete and values.max() == 1
        levels = data.levels.get(name, ("0", "1") if binary else ())
        low, high = (0, len(levels) - 1) if levels else _span(values, weights)
        bins = int(np.clip(1.5 * np.sqrt(weights.sum()), 8, _MOST_BINS))
        if whole:  # Every bin must hold the same number of possible values.
            width = 1 if levels else np.ceil((high - low + 1) / (_MOST_BINS if discrete else bins))
            edges = np.floor(low) - 0.5 + width * np.arange((high - np.floor(low)) // width + 2)
        else:
            edges = np.linspace(low, high if high > low else low + max(1, abs(low)), bins + 1)
        margin = 0.0 if discrete else 0.06 * np.ptp(edges)
        points = np.linspace(edges[0] - margin, edges[-1] + margin, _POINTS)
        if discrete:
            points = np.unique(np.round(np.clip(points, edges[0] + 0.5, edges[-1] - 0.5)))
        if levels:
            points = np.arange(len(levels), dtype=float)
        elif family.domain.contains:
            points = points[family.domain.contains(points)]
        tally = np.histogram(values, edges, weights=weights)[0]
        outside = float(weights[(values < edges[0]) | (values > edges[-1])].sum())
        heights = tally / weights.sum() / np.diff(edges)
        return cls(index, name, levels, discrete, edges, heights, points, outside)


def _family_of(family: Family, column: str) -> Family:
    if not isinstance(family, Product):
        return family
    return _family_of(next(m.family for m in family.members if column in m.columns), column)


def _span(values: Array, weights: Array) -> tuple[float, float]:
    """The range, without outliers so far off that they would squeeze the rest into one bin."""
    step = 1 + len(values) // 100_000
    low, high = np.quantile(
        values[::step], [0.02, 0.98], weights=weights[::step], method="inverted_cdf"
    )
    reach = 1.5 * (high - low) or np.inf
    near = values[(values >= low - reach) & (values <= high + reach)]
    return float(near.min()), float(near.max())


def shares(fit: Fit, problem: Problem, axis: Axis) -> Array:
    """(k, points) each component's part of the column's predictive density."""
    if can_score(problem, [axis]):
        return scored(fit, [axis], axis.points[None])
    with numerics():
        labels, rows = fit.predictor.sample(np.array([_SIMULATED_ROWS]), np.random.default_rng(0))
    every = np.arange(fit.joint.k + 1) - 0.5
    tally = np.histogram2d(labels, rows[:, axis.index], [every, axis.edges])[0]
    return (tally / len(rows) / np.diff(axis.edges))[:, np.digitize(axis.points, axis.edges) - 1]


def can_score(problem: Problem, axes: list[Axis]) -> bool:
    """Whether the family accepts a row in which only these columns are seen."""
    cells = _rows(problem.data.columns, axes, np.array([axis.points[:1] for axis in axes]))
    try:
        cast(LabelModel, problem.model).family.check(
            Data(cells.T, problem.data.columns, problem.data.levels)
        )
    except InputError:
        return False
    return True


def scored(fit: Fit, axes: list[Axis], points: Array) -> Array:
    """(k, rows) p(z, these columns), at points (axes, rows), the other columns being missing.

    An HMM's states are weighted by the time spent in them.
    """
    family, size = fit.labeller.joint.family, sum(value.size for value in fit.parameters.values())
    total = np.zeros((fit.joint.k, points.shape[1]))
    with numerics():
        count = int(np.clip(_DRAWN_NUMBERS // size, 1, _DRAWS))
        draws = fit.predictor.draws(count, np.random.default_rng(0))
        encoded = family.encode(padded(_rows(fit.columns, axes, points)))
        for start in range(0, batch_size(draws), 20):
            some = take(draws, slice(start, start + 20))
            table = family.score(family.potential(some), encoded).table[..., : points.shape[1]]
            weights = (
                fit.counts / fit.counts.sum() if fit.model.sequential else some["weights"].mean
            )
            total += np.nansum(weights[..., None] * np.exp(table), axis=0)
    return total / batch_size(draws)


def _rows(columns: tuple[str, ...], axes: list[Axis], points: Array) -> Array:
    cells = np.full((len(columns), points.shape[1]), np.nan)
    cells[[axis.index for axis in axes]] = points
    return cells


def by_separation(fit: Fit) -> list[str]:
    """The columns, with those in which the components' centres differ most first."""
    joint, weights = fit.labeller.joint, fit.counts / fit.counts.sum()
    with numerics():
        values = {name: point.mean for name, point in fit.predictor.centre.items()}
        centres = joint.family.transform(joint.family.expected_values(values)[0].T, fit.columns)
        between = np.square(centres - (centres @ weights)[:, None]) @ weights
        order = np.argsort(-np.nan_to_num(between / fit.profile.variance), kind="stable")
    return [fit.columns[index] for index in order]


def typical_rows(data: Data, most: int) -> Data:
    """At most so many independent rows, chosen with regard to their weights."""
    if len(data) <= most:
        return replace(data, lengths=None)
    chances = None if data.weights is None else data.weights / data.n
    rows = np.random.default_rng(0).choice(len(data), most, replace=chances is not None, p=chances)
    return data.take(np.sort(rows)).unweighted()
