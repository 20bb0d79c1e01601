"""Plots of the data under the fitted densities."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from emvb.arrays import Array
from emvb.data import Data
from emvb.numerics import numerics
from emvb.report.marginals import Axis, scored, shares, typical_rows
from emvb.report.plots.style import (
    FAINT,
    INK,
    LOOKS,
    SOFT,
    component_colours,
    probability_grid,
)
from emvb.report.results import Results
from emvb.report.words import shortened
from emvb.results import Fit

#: Each method's contours enclose these shares of its predictive density.
MASSES = (0.9, 0.5)
MOST_DOTS = 3000
_MOST_LEVELS = 12
_MOST_LABELLED = 10
_MESH = 60


def with_densities(results: Results) -> dict[str, Fit]:
    """The fits whose density is worth drawing. That of k-means has an arbitrary variance."""
    return {name: fit for name, fit in results.usable.items() if fit.inertia is None}


def marginal(axes: Axes, results: Results, column: str) -> None:
    """One column's histogram under each method's predictive, and the reference's components."""
    axis = Axis.of(results.problem, column)
    parts = {name: shares(f, results.problem, axis) for name, f in with_densities(results).items()}
    if axis.categories:
        _bars(axes, axis, parts)
    else:
        _curves(axes, axis, parts, results.estimates.reference)
    beyond = f" ({axis.outside:,.10g} far off the plot)" if axis.outside else ""
    axes.set(xlabel=shortened(column) + beyond, ylabel="share" if axis.discrete else "density")


def _curves(axes: Axes, axis: Axis, parts: dict[str, Array], reference: str | None) -> None:
    axes.stairs(axis.heights, axis.edges, fill=True, color=FAINT)
    peak = max((part.sum(axis=0).max() for part in parts.values()), default=0)
    # A spike must not flatten the data.
    top = 1.08 * np.clip(peak, axis.heights.max(), 2 * axis.heights.max())
    components = parts.get(reference or "", ())
    for j, curve in enumerate(components if 1 < len(components) <= _MOST_LABELLED else ()):
        axes.plot(axis.points, curve, color=SOFT, linewidth=0.7)
        if curve.max() > 0.1 * top:
            at = axis.points[curve.argmax()], 0.5 * min(curve.max(), top)
            axes.text(*at, str(j), color=SOFT, ha="center", va="center")
    marked = axis.discrete and len(axis.points) <= 25
    for name, part in parts.items():
        look = LOOKS[name]
        axes.plot(axis.points, part.sum(axis=0), marker=look.marker if marked else "", **look.line)
    axes.set_ylim(0, top)
    axes.locator_params(axis="x", nbins=6, integer=axis.discrete)


def _bars(axes: Axes, axis: Axis, parts: dict[str, Array]) -> None:
    names = axis.categories
    shown = np.sort(np.argsort(-axis.heights, kind="stable")[:_MOST_LEVELS])
    x = np.arange(len(shown))
    axes.bar(x, axis.heights[shown], color=FAINT)
    for place, (name, part) in enumerate(parts.items()):
        offset = 0.7 * ((place + 0.5) / len(parts) - 0.5)
        axes.plot(x + offset, part.sum(axis=0)[shown], **LOOKS[name].dot)
    labels = [shortened(names[level], 14) for level in shown]
    crowded = len(labels) * max(map(len, labels)) > 40
    axes.set_xticks(x, labels, rotation=40 * crowded, ha="right" if crowded else "center")
    if len(shown) < len(names):
        axes.set_title(f"the commonest {len(shown)} of {len(names)} levels")


def profiles(axes: Axes, fit: Fit, levels: Sequence[tuple[Axis, int]]) -> None:
    """The probability of each (column, level) within each component."""
    columns = dict.fromkeys(axis for axis, _ in levels)
    joint = {axis: scored(fit, [axis], axis.points[None]) for axis in columns}
    with numerics():
        table = np.array([joint[axis][:, at] / joint[axis].sum(axis=1) for axis, at in levels])
    names = [f"{axis.name} = {axis.categories[at]}" for axis, at in levels]
    probability_grid(axes, table, names)
    axes.set(xlabel="component", title=f"Profiles by {fit.method}")


def contours(axes: Axes, results: Results, columns: Sequence[str]) -> None:
    """Two continuous columns under each method's contours."""
    pair = [Axis.of(results.problem, name) for name in columns]
    _scatter(axes, typical_rows(results.problem.data, MOST_DOTS), pair, color=SOFT, alpha=0.45)
    x, y = np.meshgrid(*(np.linspace(axis.points[0], axis.points[-1], _MESH) for axis in pair))
    for name, fit in with_densities(results).items():
        density = scored(fit, pair, np.array([x.ravel(), y.ravel()])).sum(axis=0)
        ranked = np.sort(density)[::-1]
        levels = np.unique(
            ranked[np.searchsorted(ranked.cumsum(), ranked.sum() * np.array(MASSES))]
        )
        line = LOOKS[name].line
        style = {"colors": line["color"], "linestyles": [line["linestyle"]], "linewidths": 1.3}
        axes.contour(x, y, density.reshape(x.shape), levels, **style)


def clusters(axes: Axes, results: Results, columns: Sequence[str]) -> None:
    """Two columns, with each row in the colour of its likeliest component under the reference."""
    fit = results.reference
    assert fit is not None
    pair = [Axis.of(results.problem, name) for name in columns]
    rows = typical_rows(results.problem.data, MOST_DOTS)
    with numerics():
        labels = fit.labeller.labels(rows)
    _scatter(axes, rows, pair, color=component_colours(labels), alpha=0.8)
    cells = rows.cells()[[axis.index for axis in pair]]
    whole = ~np.isnan(cells).any(axis=0)
    box = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": INK, "linewidth": 0.6}
    for j in np.unique(labels[whole])[: 2 * _MOST_LABELLED]:
        centre = tuple(np.median(cells[:, whole & (labels == j)], axis=1))
        axes.annotate(str(j), centre, ha="center", va="center", bbox=box)
    axes.set_title(f"Likeliest component, by {fit.method}")


def _scatter(axes: Axes, rows: Data, pair: list[Axis], **style: Any) -> None:
    area: Any = 9 if len(rows) < 1000 else 4
    if rows.weights is not None:
        area *= np.clip(rows.weights / rows.weights.mean(), 0.2, 12)
    x, y = (rows.values[:, axis.index] for axis in pair)
    axes.scatter(x, y, s=area, linewidths=0, rasterized=len(rows) > 300, **style)
    across, up = (
        axis.edges[[0, -1]] + np.ptp(axis.edges) * np.array([-0.06, 0.06]) for axis in pair
    )
    axes.set(
        xlim=across, ylim=up, xlabel=shortened(pair[0].name), ylabel=shortened(pair[1].name, 30)
    )
