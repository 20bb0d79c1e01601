"""Plots for the factorial HMM: the series and its fitted signal, each chain, and their effects."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from emvb.arrays import Array
from emvb.data import Data
from emvb.layouts import edges_of
from emvb.models.factorial.joint import FactorialJoint
from emvb.numerics import numerics
from emvb.report.page import Block, Gallery, Plot
from emvb.report.plots.series import MOST_STEPS, over_time
from emvb.report.plots.style import LOOKS, PANEL, SOFT, WIDE, component_colours
from emvb.report.results import Results
from emvb.report.words import shortened
from emvb.results import Fit

_MOST_SERIES, _MOST_CHAINS, _MOST_COLUMNS = 3, 16, 12


@dataclass(frozen=True, eq=False)
class _Opening:
    """The first rows, their states' probabilities (rows, M, k), and where sequences start."""

    cells: Array
    probabilities: Array
    breaks: Array

    @classmethod
    def of(cls, fit: Fit, joint: FactorialJoint, data: Data) -> "_Opening":
        # Smoothing looks ahead, so it is given as many rows again as are shown.
        edges = np.unique(np.minimum(edges_of(data), 2 * MOST_STEPS))
        head = data.take(slice(edges[-1]), np.diff(edges))
        with numerics():
            probabilities = joint.marginals(fit.predictor.centre, head)[:MOST_STEPS]
        breaks = edges[1:-1][edges[1:-1] < MOST_STEPS]
        return cls(head.cells(slice(MOST_STEPS)), probabilities, breaks)


def section(results: Results) -> Iterator[Block]:
    if not (fit := results.reference):
        return
    joint, data = fit.joint, results.problem.data
    assert isinstance(joint, FactorialJoint)
    design, opening = joint.design, _Opening.of(fit, joint, data)
    coefficients, noise = fit.parameters["coefficients"], np.diag(fit.parameters["covariance"])
    effects = design.effects(coefficients)[:_MOST_CHAINS] / np.sqrt(noise)
    telling = np.argsort(-np.square(effects).sum(axis=(0, 1)), kind="stable")
    signal = design.means(opening.probabilities, coefficients)

    panels = [
        Plot(
            f"{data.columns[j]} and its fitted mean",
            partial(_series, opening=opening, fit=fit, column=j, signal=signal[:, j]),
            WIDE,
        )
        for j in np.sort(telling[:_MOST_SERIES])
    ]
    tall = WIDE[0], 0.9 + 0.3 * len(effects)
    panels.append(Plot("The states of each chain", partial(_chains, opening=opening), tall))
    caption = (
        f"The series with the mean that {fit.method} gives it, and for each chain the probability "
        "of each state given the steps before and after."
    )
    if len(data) > MOST_STEPS:
        caption += f" These are the first {MOST_STEPS} of {len(data):,} steps."
    if design.chains > _MOST_CHAINS:
        caption += f" The {_MOST_CHAINS} strongest of the {design.chains} chains are drawn."
    if len(opening.breaks):
        caption += " Upright lines part the sequences."
    yield Gallery(panels, caption)

    shown, size = np.sort(telling[:_MOST_COLUMNS]), (PANEL[0], 1.4 + 0.25 * effects[:, 1:, 0].size)
    steps = (effects[:, 1:] - effects[:, :1])[..., shown]
    draw = partial(_effects, steps=steps, columns=[data.columns[j] for j in shown])
    stays = partial(_stays, transitions=fit.parameters["transitions"][:_MOST_CHAINS])
    yield Gallery(
        [Plot("What each state adds", draw, size), Plot("How long states last", stays, size)],
        "What each state adds to each column, against state 0 of its chain and in standard "
        "deviations of the noise; and the mean number of steps that a visit to it lasts.",
    )


def _series(axes: Axes, opening: _Opening, fit: Fit, column: int, signal: Array) -> None:
    time = np.arange(len(signal), dtype=float)
    axes.scatter(time, opening.cells[column], s=6, color=SOFT, alpha=0.6, lw=0, rasterized=True)
    lifted = (np.insert(values, opening.breaks, np.nan) for values in (time, signal))
    axes.plot(*lifted, color=LOOKS[fit.method].colour, linewidth=1, drawstyle="steps-mid")
    axes.set_ylabel(shortened(fit.columns[column], 22))
    over_time(axes, len(opening.probabilities), opening.breaks)


def _chains(axes: Axes, opening: _Opening) -> None:
    """One band for each chain, shared among its states by their probabilities."""
    chances = opening.probabilities[:, :_MOST_CHAINS]
    steps, chains, k = chances.shape
    tops = np.concatenate([chances, chances[-1:]]).cumsum(axis=2)
    style: dict[str, Any] = {"step": "post", "linewidth": 0, "rasterized": True}
    for m in range(chains):
        for j, colour in reversed(list(enumerate(_colours(k)))):
            edge, label = m + 0.4 - 0.8 * tops[:, m, j], None if m else f"state {j}"
            axes.fill_between(
                np.arange(steps + 1) - 0.5, m + 0.4, edge, color=colour, label=label, **style
            )
    axes.set_yticks(range(chains), [f"chain {m}" for m in range(chains)])
    axes.set_ylim(chains - 0.5, -0.5)
    if k <= 8:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=k, borderaxespad=0, reverse=True)
    over_time(axes, len(opening.probabilities), opening.breaks)


def _colours(k: int) -> list[str]:
    """State 0 is the baseline, so it is grey."""
    return ["#c9ced4", *component_colours(np.arange(k - 1))]


def _effects(axes: Axes, steps: Array, columns: list[str]) -> None:
    chains, others, _ = steps.shape
    table, reach = steps.reshape(chains * others, -1), np.abs(steps).max() or 1.0
    axes.pcolormesh(table, cmap="RdBu_r", vmin=-reach, vmax=reach, edgecolors="white")
    for (row, column), value in np.ndenumerate(table if len(columns) <= 8 else table[:0]):
        colour = "white" if abs(value) > 0.6 * reach else "black"
        words = f"{value:.0f}" if abs(value) >= 10 else f"{value:.1f}"
        axes.text(column + 0.5, row + 0.5, words, ha="center", va="center", color=colour, size=8)
    names = [f"chain {m}, state {j + 1}" for m in range(chains) for j in range(others)]
    axes.set_yticks(np.arange(len(names)) + 0.5, names)
    labels = [shortened(name, 10) for name in columns]
    axes.set_xticks(np.arange(len(labels)) + 0.5, labels, rotation=45 * (len(labels) > 4))
    axes.set(ylim=(len(names), 0), title="Effects, in sds of the noise")
    axes.spines[:].set_visible(False)


def _stays(axes: Axes, transitions: Array) -> None:
    chains, k, _ = transitions.shape
    stays = 1 / np.maximum(1 - transitions.diagonal(axis1=1, axis2=2), 1e-6)
    for j, colour in enumerate(_colours(k)):
        axes.plot(stays[:, j], range(chains), "o", color=colour, mec=SOFT, mew=0.5, ms=7)
    axes.set_yticks(range(chains), [f"chain {m}" for m in range(chains)])
    axes.set(ylim=(chains - 0.5, -0.5), xlabel="steps", title="Mean length of a visit")
    if stays.max() > 30 * stays.min():
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.set_xlim(0, 1.08 * stays.max())
    axes.grid(axis="y")
