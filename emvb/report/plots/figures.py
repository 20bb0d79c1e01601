"""Plots of the methods' figures: intervals, held-out differences and progress."""

from collections.abc import Sequence
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes

from emvb.bounds.diagnosis import Diagnosis
from emvb.bounds.rungs import APPROXIMATION, ESTIMATE, LOWER
from emvb.held_out import HeldOut
from emvb.report.plots.style import FAINT, INK, LOOKS, SOFT, Look
from emvb.report.results import Results
from emvb.report.tables import objective_name, step_name
from emvb.report.words import greek, shortened
from emvb.results import Fit
from emvb.stepwise import HalfStep

_MOST_POINTS = 300


def intervals(axes: Axes, results: Results, parameters: Sequence[int]) -> None:
    """95% intervals, centred on the yardstick's estimate and in units of its sd."""
    estimates, methods, which = results.estimates, list(results.usable), list(parameters)
    origin = estimates.yardstick or methods[0]
    centre, scale = estimates.methods[origin].value[which], estimates.scale(methods)[which]
    rows, reach = np.arange(len(which)), 2.5
    for place, name in enumerate(methods):
        column, y = estimates.methods[name], rows + 0.7 * ((place + 0.5) / len(methods) - 0.5)
        value, low, high = (
            (x[which] - centre) / scale for x in (column.value, column.low, column.high)
        )
        axes.hlines(y, low, high, color=LOOKS[name].colour)
        axes.plot(value, y, **LOOKS[name].dot)
        # A long tail may run off the plot, but no estimate does.
        reach = np.fmax.reduce([reach, *np.abs(value), *np.minimum(np.abs([*low, *high]), 8)])
    for row in rows[::2]:
        axes.axhspan(row - 0.5, row + 0.5, color=FAINT, alpha=0.35, linewidth=0, zorder=0)
    axes.axvline(0, color=SOFT, linewidth=0.6, zorder=1)
    axes.set_yticks(rows, [_stacked(estimates.names[index]) for index in which], fontsize=8.5)
    axes.tick_params(axis="y", length=0, labelcolor=INK)
    axes.set(xlim=(-1.05 * reach, 1.05 * reach), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel(f"sds from {origin}'s estimate")


def _stacked(name: str) -> str:
    """`block[a, b]` on two lines. Each index is cut on its own, so that all stay recognisable."""
    block, bracket, rest = name.partition("[")
    indices = rest.removesuffix("]").split(", ")
    room = 30 if len(indices) == 1 else 13
    place = shortened(", ".join(shortened(index, room) for index in indices), 34)
    return shortened(block, 28) + f"\n[{place}]" * bool(bracket)


def differences(axes: Axes, held: HeldOut) -> None:
    """Each method's held-out total minus the best's, with a paired 95% interval."""
    gaps = held.differences
    for row, (name, gap) in enumerate(gaps.items()):
        axes.hlines(row, gap.value - gap.margin, gap.value + gap.margin, color=LOOKS[name].colour)
        axes.plot(gap.value, row, **LOOKS[name].dot)
    axes.axvline(0, color=LOOKS[held.best or ""].colour, linewidth=1)
    axes.set_yticks(range(len(gaps)), list(gaps))
    axes.set(ylim=(len(gaps) - 0.5, -0.5), xlabel=f"held-out nats, minus {held.best}'s")


def ladder(axes: Axes, diagnoses: Sequence[Diagnosis]) -> None:
    """Each rung minus the evidence if that is reliable, with 95% Monte Carlo intervals."""
    truth = diagnoses[0].evidence
    truth = truth if truth and truth.reliable else None
    origin = truth.log_evidence if truth else 0.0
    rungs = {rung.name: rung.kind for each in diagnoses for rung in each.ladder}
    names = sorted(rungs, key=lambda name: [LOWER, ESTIMATE, APPROXIMATION].index(rungs[name]))
    for place, each in enumerate(diagnoses):
        for rung in each.ladder:
            shared = rung.kind == APPROXIMATION
            y = names.index(rung.name) + (not shared) * 0.6 * ((place + 0.5) / len(diagnoses) - 0.5)
            look, x = Look(INK, "o") if shared else LOOKS[each.method], rung.value - origin
            axes.hlines(y, x - 2 * rung.se, x + 2 * rung.se, color=look.colour, linewidth=1)
            axes.plot(x, y, **look.dot, markerfacecolor=None if rung.kind == LOWER else "white")
    # An upper estimate can be hundreds of nats away, which would hide the bounds.
    lows = [rung.value - origin for each in diagnoses for rung in each.ladder if rung.kind == LOWER]
    if len(shown := [x for x in (*lows, *([0.0] if truth else [])) if np.isfinite(x)]):
        left, right, room = *axes.get_xlim(), max(np.ptp(shown), 0.5)
        axes.set_xlim(max(left, min(shown) - room), min(right, max(shown) + 1.5 * room))
    if truth:
        axes.axvline(0, color=INK, linewidth=0.8)
        axes.axvspan(-2 * truth.log_evidence_se, 2 * truth.log_evidence_se, color=FAINT, zorder=0)
    axes.set_yticks(range(len(names)), [fill(name, 20) for name in names], fontsize=8.5)
    axes.tick_params(axis="y", length=0, labelcolor=INK)
    axes.grid(axis="y", linewidth=0.4)
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.locator_params(axis="x", nbins=5)
    target = greek(diagnoses[0].target)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel=f"nats, minus {target}" if truth else "nats")


def history(axes: Axes, fit: Fit) -> None:
    """The objective along the winning run."""
    points = fit.history[np.isfinite(fit.history[:, 1])]
    if len(points) > _MOST_POINTS:
        points = points[np.linspace(0, len(points) - 1, _MOST_POINTS).astype(int)]
    look = LOOKS[fit.method]
    axes.plot(*points.T, color=look.colour, marker=look.marker if len(points) < 40 else "")
    axes.set(title=f"{fit.method}: {objective_name(fit)}", xlabel=step_name(fit))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.locator_params(axis="y", nbins=4)


def staircase(axes: Axes, steps: Sequence[HalfStep]) -> None:
    """F climbing under ln p(x; θ), with the KL divergence between them."""
    # An E-step changes q at once and leaves θ be, so it is drawn upright.
    x = [step.iteration - (step.step == "E") for step in steps]
    bound, likelihood = [step.F for step in steps], [step.log_likelihood for step in steps]
    axes.plot(x, likelihood, color=LOOKS["em"].colour, label="ln p(x; θ)", zorder=3)
    axes.plot(x, bound, color=INK, linewidth=1.1, marker=".", label="F(q, θ)")
    gap = {"color": LOOKS["em"].colour, "alpha": 0.2, "linewidth": 0}
    axes.fill_between(x, bound, likelihood, label="KL(q ‖ p(z | x; θ))", **gap)  # type: ignore[arg-type]
    axes.set(xlabel="iteration", ylabel="nats")
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.locator_params(axis="x", integer=True)
    axes.legend(loc="best")
