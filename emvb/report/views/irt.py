"""Item response theory: each item's curve, and where the test measures ability well."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from scipy.special import expit, ndtri

from emvb.arrays import Array
from emvb.data import Data
from emvb.report.page import Block, Gallery, Plot
from emvb.report.plots.style import FAINT, LOOKS, SOFT
from emvb.report.results import Results
from emvb.report.words import shortened
from emvb.results import Fit

_MOST_ITEMS, _MOST_PEOPLE = 8, 5000
_BINS, _DRAWS = 10, 20
_ABILITIES = np.linspace(-3.5, 3.5, 71)
_SIZE = (4.4, 2.3)


def section(results: Results) -> Iterator[Block]:
    reference, data = results.reference, results.problem.data
    assert reference is not None
    chances, information = {}, {}
    for name, fit in results.usable.items():
        chances[name], information[name] = _curves(fit)
    people = data.take(slice(None, None, 1 + len(data) // _MOST_PEOPLE))
    abilities = _plausible_abilities(reference, people)

    by_difficulty = np.argsort(-results.problem.profile.mean, kind="stable")
    shown = by_difficulty[
        np.unique(np.linspace(0, len(by_difficulty) - 1, _MOST_ITEMS).round().astype(int))
    ]
    panels = []
    for j in np.sort(shown):
        curves = {name: table[:, j] for name, table in chances.items()}
        dots = _binned(abilities, people.values[:, j], people.frequencies())
        draw = partial(_item, name=data.columns[j], curves=curves, dots=dots)
        panels.append(Plot(f"The curve of item {data.columns[j]}", draw, _SIZE))
    caption = (
        "The chance of a right answer at each ability, under each method; these often coincide. "
        f"Dots are the observed shares in tenths of ability, drawn from {reference.method}'s "
        "posterior for each person."
    )
    if len(shown) < len(data.columns):
        caption += f" These {len(shown)} of {len(data.columns):,} items span easiest to hardest."
    yield Gallery(panels, caption, list(chances))

    draw = partial(
        _test, information=information, abilities=abilities, weights=people.frequencies()
    )
    caption = (
        "The information in a full set of answers, Σ a² p (1 − p), over the spread of the people in "
        "grey. An ability's posterior sd is about 1 / √(1 + information)."
    )
    yield Gallery([Plot("The test's information", draw)], caption, list(information))


def _curves(fit: Fit) -> tuple[Array, Array]:
    """P(right) as (abilities, items), and the test's information, averaged over any posterior."""
    draws = fit.draws(50)
    slopes = draws["discrimination"][:, None]
    chances = expit(draws["intercepts"][:, None] + slopes * _ABILITIES[:, None])
    return chances.mean(axis=0), (slopes**2 * chances * (1 - chances)).sum(axis=2).mean(axis=0)


def _plausible_abilities(fit: Fit, people: Data) -> Array:
    """(draws, people). Posterior means would be shrunk, and make every item look too steep."""
    found = fit.joint.predict(fit.predictor, people)
    quantiles = ndtri((np.arange(_DRAWS) + 0.5) / _DRAWS)
    return found["ability"] + found["ability_sd"] * quantiles[:, None]


def _binned(abilities: Array, answers: Array, weights: Array) -> tuple[Array, Array]:
    """The mean ability and the share of right answers, in each bin that has any answer."""
    bins = np.searchsorted(ndtri(np.arange(1, _BINS) / _BINS), abilities).ravel()
    given = weights * ~np.isnan(answers) * np.ones_like(abilities)
    mass, centres, right = (
        np.bincount(bins, (given * each).ravel()) for each in (1, abilities, np.nan_to_num(answers))
    )
    return centres[mass > 0] / mass[mass > 0], right[mass > 0] / mass[mass > 0]


def _item(axes: Axes, name: str, curves: Mapping[str, Array], dots: tuple[Array, Array]) -> None:
    for method, curve in curves.items():
        axes.plot(_ABILITIES, curve, **LOOKS[method].line)
    axes.plot(*dots, "o", color=SOFT, markerfacecolor="white")
    axes.set(title=shortened(name, 40), xlabel="ability", ylabel="P(right)", ylim=(-0.03, 1.03))


def _test(axes: Axes, information: Mapping[str, Array], abilities: Array, weights: Array) -> None:
    top = max((curve.max() for curve in information.values()), default=1.0)
    edges = _ABILITIES[::5]
    counts, _ = np.histogram(abilities, edges, weights=weights * np.ones_like(abilities))
    axes.stairs(0.5 * top * counts / counts.max(), edges, fill=True, color=FAINT)
    for method, curve in information.items():
        axes.plot(_ABILITIES, curve, **LOOKS[method].line)
    axes.set(xlabel="ability", ylabel="information")
