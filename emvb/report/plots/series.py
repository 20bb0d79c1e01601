"""Plots for hidden Markov models: the series, its states and their transitions."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from emvb.arrays import Array
from emvb.data import Data
from emvb.layouts import edges_of
from emvb.numerics import numerics
from emvb.report.plots.style import FAINT, PALETTE, SOFT, component_colours, probability_grid
from emvb.report.words import shortened
from emvb.results import Fit

MOST_STEPS = 600


@dataclass(frozen=True, eq=False)
class Opening:
    """The first rows, their likeliest path, their smoothed probabilities, and sequences' starts."""

    rows: Data
    path: Array
    probabilities: Array
    breaks: Array

    @classmethod
    def of(cls, fit: Fit, data: Data) -> "Opening":
        # Smoothing looks ahead, so it is given as many rows again as are shown.
        edges = np.unique(np.minimum(edges_of(data), 2 * MOST_STEPS))
        head, shown = data.take(slice(edges[-1]), np.diff(edges)), slice(MOST_STEPS)
        with numerics():
            path = fit.labeller.labels(head)
            _, probabilities = fit.labeller.scores(head, marginals=True)
        breaks = edges[1:-1][edges[1:-1] < MOST_STEPS]
        return cls(head.take(shown), path[shown], probabilities[shown], breaks)


def decoded(axes: Axes, opening: Opening, column: str) -> None:
    """One column over time, in the colours of the Viterbi path."""
    values = opening.rows.values[:, opening.rows.columns.index(column)].astype(float)
    time, levels = np.arange(len(values)), opening.rows.levels.get(column, ())
    lifted = (np.insert(a, opening.breaks, np.nan) for a in (time.astype(float), values))
    axes.plot(*lifted, color=FAINT, linewidth=1, zorder=1)
    many = len(values) > 300
    colours = component_colours(opening.path)
    axes.scatter(time, values, s=7 if many else 16, color=colours, linewidths=0, rasterized=many)
    if 0 < len(levels) <= 10:
        axes.set_yticks(range(len(levels)), [shortened(level, 8) for level in levels])
    axes.set_ylabel(shortened(column, 22))
    over_time(axes, len(opening.path), opening.breaks)


def smoothed(axes: Axes, opening: Opening) -> None:
    """p(state | the whole sequence) at each step, stacked."""
    steps, k = opening.probabilities.shape
    colours, names = component_colours(np.arange(k)), [f"state {j}" for j in range(k)]
    tops = np.vstack([opening.probabilities, opening.probabilities[-1]]).T
    style = {"step": "post", "linewidth": 0, "rasterized": steps * k > 600}
    axes.stackplot(np.arange(steps + 1) - 0.5, tops, colors=colours, labels=names, **style)
    axes.set(ylim=(0, 1), ylabel="probability")
    if k <= len(PALETTE):
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=k, borderaxespad=0)
    over_time(axes, len(opening.path), opening.breaks)


def over_time(axes: Axes, steps: int, breaks: Array) -> None:
    """Make the horizontal axis time, with an upright line where each later sequence starts."""
    upright = axes.get_xaxis_transform()
    axes.vlines(breaks - 0.5, 0, 1, transform=upright, color=SOFT, linewidth=0.5)
    axes.set(xlim=(-0.5, steps - 0.5), xlabel="step")
    # Fixed margins keep the time axes of stacked panels in line.
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.set_layout_engine("none")
    below, above = np.array([0.45, 0.3]) / figure.get_figheight()
    axes.set_position((0.09, below, 0.89, 1 - below - above))


def transitions(axes: Axes, fit: Fit) -> None:
    probability_grid(axes, fit.parameters["transitions"], list(map(str, range(fit.joint.k))))
    axes.set(xlabel="to state", ylabel="from state", title=f"Transitions, by {fit.method}")
