"""The sections that show the data, with the plots that suit its columns and its structure."""

from collections.abc import Iterator
from functools import partial

from emvb.report import plots
from emvb.report.marginals import Axis, by_separation, can_score
from emvb.report.page import Block, Gallery, Plot
from emvb.report.plots.data import MASSES, MOST_DOTS, with_densities
from emvb.report.plots.series import MOST_STEPS, Opening
from emvb.report.results import Results

_MOST_COLUMNS = 8
_MOST_SERIES = 3
_MOST_PROFILE_ROWS = 30


def densities(results: Results) -> Iterator[Block]:
    problem, methods = results.problem, list(with_densities(results))
    if not problem.joint().has_labels:
        return
    columns = _telling_columns(results, _MOST_COLUMNS)
    axes = {name: Axis.of(problem, name) for name in columns}
    panels = [
        Plot(f"Distribution of {name}", partial(plots.marginal, results=results, column=name))
        for name in columns
    ]
    caption = "The observed cells of each column, in grey."
    if methods:
        caption += " Over them, each method's predictive distribution; these often coincide."
        if problem.joint().k > 1 and not all(axis.categories for axis in axes.values()):
            caption += f" Thin lines are {results.estimates.reference}'s components."
    if not all(can_score(problem, [axis]) for axis in axes.values()):
        caption += " Multinomial curves come from simulated rows that all have one total."
    if len(columns) < len(problem.data.columns):
        caption += (
            f" These are the {len(columns)} of {len(problem.data.columns):,} columns that best "
            "tell the components apart."
        )
    yield Gallery(panels, caption, methods)
    yield from _pair(results, [name for name in columns if not axes[name].discrete])
    yield from _profiles(results, list(axes.values()))


def _telling_columns(results: Results, most: int, among: list[str] | None = None) -> list[str]:
    """The columns that separate the components best, in the data's order."""
    columns = among or list(results.problem.data.columns)
    ranked = by_separation(results.reference) if results.reference else columns
    chosen = [name for name in ranked if name in columns][:most]
    return [name for name in columns if name in chosen]


def _pair(results: Results, continuous: list[str]) -> Iterator[Block]:
    if len(continuous) < 2:
        return
    pair, data = _telling_columns(results, 2, continuous), results.problem.data
    title, methods = " against ".join(pair[::-1]), list(with_densities(results))
    panels, remarks = [], []
    if methods or not results.reference:
        panels.append(Plot(title, partial(plots.contours, results=results, columns=pair)))
    if results.reference and not results.problem.model.sequential:
        draw = partial(plots.clusters, results=results, columns=pair)
        panels.append(Plot(f"{title}, by component", draw))
    if methods:
        remarks.append(
            "Contours enclose {:.0%} and {:.0%} of each predictive density.".format(*MASSES)
        )
    if len(continuous) > 2:
        remarks.append("These are the two columns in which the components differ most.")
    if len(data) > MOST_DOTS:
        remarks.append(f"The dots are a random {MOST_DOTS:,} rows.")
    if data.missing:
        remarks.append("A row that lacks either value is not drawn.")
    yield Gallery(panels, " ".join(remarks), methods)


def _profiles(results: Results, axes: list[Axis]) -> Iterator[Block]:
    scorable = (axis for axis in axes if can_score(results.problem, [axis]))
    levels = [(axis, level) for axis in scorable for level in range(len(axis.categories))]
    if results.reference and (shown := levels[:_MOST_PROFILE_ROWS]):
        draw = partial(plots.profiles, fit=results.reference, levels=shown)
        plot = Plot("Profiles of the components", draw, (plots.PANEL[0], 0.9 + 0.2 * len(shown)))
        first = f", for the first {len(shown)} levels" if len(shown) < len(levels) else ""
        yield Gallery([plot], f"The probability of each level within each component{first}.")


def states(results: Results) -> Iterator[Block]:
    fit = results.reference
    if not (fit and fit.model.sequential and fit.joint.has_labels):
        return
    data = results.problem.data
    opening = Opening.of(fit, data)
    panels = [
        Plot(f"{name} by state", partial(plots.decoded, opening=opening, column=name), plots.WIDE)
        for name in _telling_columns(results, _MOST_SERIES)
    ]
    draw = partial(plots.smoothed, opening=opening)
    panels.append(Plot("Smoothed probabilities of the states", draw, plots.WIDE))
    caption = (
        f"The series in the colours of {fit.method}'s likeliest path, and the probability of each "
        "state given the steps before and after."
    )
    if len(data) > MOST_STEPS:
        caption += f" These are the first {MOST_STEPS} of {len(data):,} steps."
    if len(opening.breaks):
        caption += " Upright lines part the sequences."
    yield Gallery(panels, caption)
    matrix = Plot("The transition matrix", partial(plots.transitions, fit=fit))
    yield Gallery([matrix], "Each row holds the probabilities of the next state.")
