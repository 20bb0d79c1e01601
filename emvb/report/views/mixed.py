"""Mixed models: each group's effects in rank order, and the lines of a few groups."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from emvb.arrays import Array
from emvb.data import Data
from emvb.data.expressions import names_in
from emvb.models.mixed.base import MixedJoint
from emvb.models.mixed.effects import Effects, Varying
from emvb.numerics import numerics
from emvb.report.page import Block, Gallery, Plot
from emvb.report.plots.style import FAINT, LOOKS, SOFT
from emvb.report.results import Results
from emvb.report.words import shortened
from emvb.results import Fit

_MOST_EFFECTS, _MOST_RANKED, _MOST_NAMED = 4, 200, 20
_MOST_LINES, _MOST_DOTS, _BINS = 6, 2000, 10
_SIZE = (4.4, 2.3)


def section(results: Results) -> Iterator[Block]:
    reference, data = results.reference, results.problem.data
    assert reference is not None
    assert isinstance(reference.joint, MixedJoint)
    effects = reference.joint.effects
    yield _caterpillars(results, reference, effects)
    if (predictor := _along(effects)) is not None:
        yield _lines(results, reference, effects, predictor)

    rows = data.take(slice(None, None, 1 + len(data) // _MOST_DOTS))
    fitted, (observed, weights) = _predicted(reference, rows)[0], _observed(effects, rows)
    caption = f"The response against {reference.method}'s prediction with each group's effects."
    if len(rows) < len(data):
        caption += f" These are {len(rows):,} evenly spaced rows."
    if getattr(reference.model, "is_binomial", False):
        fitted, observed = _binned(fitted, observed, weights)
        caption += " Each dot pools a tenth of the rows."
    draw = partial(_agreement, fitted=fitted, observed=observed, name=effects.design.response)
    yield Gallery([Plot("Observed against fitted", draw)], caption)


def _caterpillars(results: Results, reference: Fit, effects: Effects) -> Gallery:
    every = [(term, j) for term in effects.terms for j in range(term.q)]
    panels = []
    for term, j in every[:_MOST_EFFECTS]:
        title = f"{term.grouping.names[j]} by {term.grouping.name}"
        draw = partial(_caterpillar, fits=results.usable, reference=reference, term=term, j=j)
        panels.append(Plot(f"The effects on {title}", draw))
    caption = (
        f"Each group's departure from the fixed effect, in rank order, with {reference.method}'s "
        "mean ± 2 posterior sds. The methods' means often coincide."
    )
    if any(len(term.present) > _MOST_RANKED for term in effects.terms):
        caption += f" No more than {_MOST_RANKED} groups, evenly spaced in rank, are drawn."
    if len(every) > _MOST_EFFECTS:
        caption += f" These are the first {_MOST_EFFECTS} of {len(every)} kinds of effect."
    return Gallery(panels, caption, list(results.usable))


def _ranked(values: Array, most: int) -> Array:
    """Indices that are evenly spaced in rank, from the lowest value to the highest."""
    return np.argsort(values)[np.linspace(0, len(values) - 1, min(most, len(values))).astype(int)]


def _caterpillar(
    axes: Axes, fits: Mapping[str, Fit], reference: Fit, term: Varying, j: int
) -> None:
    means = reference.parameters[term.latent][:, j]
    sd = (reference.posterior_sd or reference.latent_sd)[term.latent][:, j]
    shown = _ranked(means, _MOST_RANKED)
    places, is_few = np.arange(len(shown)), len(shown) <= _MOST_NAMED
    axes.axvline(0, color=SOFT, linewidth=0.8)
    axes.hlines(places, (means - 2 * sd)[shown], (means + 2 * sd)[shown], FAINT, linewidth=2)
    for method, fit in fits.items():
        own = fit.parameters[term.latent][shown, j]
        axes.plot(own, places, **LOOKS[method].dot, markersize=4 if is_few else 2)
    labels = [shortened(term.grouping.levels[code], 14) for code in term.present[shown]]
    axes.set_yticks(places if is_few else [], labels if is_few else [], fontsize=7.5)
    axes.set_ylabel(shortened(term.grouping.name, 30))
    axes.set_xlabel(f"effect on {shortened(term.grouping.names[j], 30)}")


def _along(effects: Effects) -> str | None:
    """The number to draw lines along: one with a random slope, if there is one."""
    formula = effects.design.formula
    sloped = (factor for part in formula.varying for term in part.terms for factor in term)
    numeric = names_in(*formula.numeric)
    names = (name for name in names_in(*sloped, *formula.factors) if name in numeric)
    return next((name for name in names if name not in effects.design.levels), None)


def _lines(results: Results, reference: Fit, effects: Effects, predictor: str) -> Gallery:
    data, term = results.problem.data, effects.terms[0]
    codes, position = effects.design.groups(data)[0], data.columns.index(predictor)
    grid = np.linspace(data.values[:, position].min(), data.values[:, position].max(), 40)
    observed = _observed(effects, data)[0]
    panels = []
    for code in term.present[_ranked(reference.parameters[term.latent][:, -1], _MOST_LINES)]:
        members = np.flatnonzero(codes == code)
        own = data.take(members[:: 1 + len(members) * _MOST_LINES // _MOST_DOTS])
        values = np.tile(own.values[0], (len(grid), 1))
        values[:, position] = grid
        line = replace(own.take(np.zeros(len(grid), dtype=int)), values=values)
        title = f"{term.grouping.name} {term.grouping.levels[code]}"
        draw = partial(
            _group,
            dots=(own.values[:, position], _observed(effects, own)[0]),
            extent=(np.nanmin(observed), np.nanmax(observed)),
            grid=grid,
            curves={method: _predicted(fit, line)[0] for method, fit in results.usable.items()},
            population=_predicted(reference, line)[1],
            labels=(title, predictor, effects.design.response),
        )
        panels.append(Plot(f"The rows and the line of {title}", draw, _SIZE))
    caption = (
        f"Groups that span the range of the effects on {term.grouping.names[-1]}, each with its "
        "own line under every method. The grey line has no random effects."
    )
    if len(names_in(*effects.design.formula.factors)) > 1 or len(effects.terms) > 1:
        caption += " Everything else is held as in the group's first row."
    return Gallery(panels, caption, list(results.usable))


def _predicted(fit: Fit, data: Data) -> list[Array]:
    """The response's mean with the groups' effects, and without."""
    with numerics():
        return list(fit.joint.predict(fit.predictor, data).values())


def _observed(effects: Effects, data: Data) -> tuple[Array, Array]:
    """The response for each trial, and the number of trials."""
    rows = effects.design.matrices(data)
    return rows.y / np.where(rows.trials > 0, rows.trials, np.nan), rows.trials * rows.weights


def _binned(fitted: Array, observed: Array, weights: Array) -> tuple[Array, Array]:
    bins = np.argsort(np.argsort(fitted)) * _BINS // len(fitted)
    mass, x, y = (np.bincount(bins, weights * v) for v in (1, fitted, np.nan_to_num(observed)))
    return x[mass > 0] / mass[mass > 0], y[mass > 0] / mass[mass > 0]


def _group(
    axes: Axes,
    dots: tuple[Array, Array],
    extent: tuple[float, float],
    grid: Array,
    curves: Mapping[str, Array],
    population: Array,
    labels: tuple[str, str, str],
) -> None:
    axes.update_datalim([(grid[0], y) for y in extent])
    axes.plot(grid, population, color=FAINT, linewidth=3)
    axes.plot(*dots, "o", color=SOFT, markerfacecolor="white")
    for method, curve in curves.items():
        axes.plot(grid, curve, **LOOKS[method].line)
    title, x, y = (shortened(label, 26) for label in labels)
    axes.set(title=title, xlabel=x, ylabel=y)


def _agreement(axes: Axes, fitted: Array, observed: Array, name: str) -> None:
    axes.plot(*[[fitted.min(), fitted.max()]] * 2, color=FAINT, linewidth=3, zorder=0)
    many = len(fitted) > 300
    axes.scatter(fitted, observed, s=6 if many else 14, color=SOFT, linewidths=0, rasterized=many)
    axes.set(xlabel="fitted", ylabel=shortened(name, 30))
