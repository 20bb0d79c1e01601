"""Criteria against k, for `select`."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from emvb.report.plots.style import INK, PALETTE, PANEL, styled

type Curve = Sequence[tuple[int, float | None]]


def criterion(axes: Axes, title: str, sign: int, curves: Mapping[str, Curve]) -> None:
    """One curve for each covariance type, with a ring round the best point of all."""
    tables = {name: np.array(sorted(curve), dtype=float) for name, curve in curves.items()}
    for (name, table), colour, marker in zip(tables.items(), PALETTE, "os^D", strict=False):
        axes.plot(*table.T, color=colour, marker=marker, label=name)
    points = np.concatenate(list(tables.values()))
    best = points[np.nanargmax(sign * points[:, 1])]
    axes.plot(*best, marker="o", markersize=11, markerfacecolor="none", color=INK)
    # A hopeless k = 1 would flatten the differences that matter.
    losses = np.sort(sign * (best[1] - points[np.isfinite(points[:, 1]), 1]))
    if len(losses) > 3 and losses[-1] > (span := 4 * losses[len(losses) // 2]) > 0:
        axes.set_ylim(*sorted([best[1] + sign * span / 12, best[1] - sign * span]))
    axes.set_title(f"{title} ({'higher' if sign > 0 else 'lower'} is better)")
    axes.set_xlabel("k")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.ticklabel_format(axis="y", useOffset=False)
    if len(tables) > 1:
        axes.legend()


def sheet(panels: Sequence[Callable[[Axes], object]]) -> Figure:
    """Panels three to a row, in one figure."""
    rows, columns = -(-len(panels) // 3), min(len(panels), 3)
    with styled():
        figure = Figure(figsize=(PANEL[0] * columns, PANEL[1] * rows), layout="constrained")
        for place, draw in enumerate(panels, start=1):
            draw(figure.add_subplot(rows, columns, place))
    return figure
