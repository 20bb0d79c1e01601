"""Item response theory: each item's curve, and where the test measures ability well."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from scipy.special import expit, ndtr, ndtri

from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.report.page import Block, Gallery, Plot
from emvb.report.plots.style import FAINT, LOOKS, SOFT
from emvb.report.results import Results
from emvb.report.words import shortened
from emvb.results import Fit

_MOST_ITEMS, _MOST_PEOPLE = 8, 5000
_ABILITIES = np.linspace(-3.5, 3.5, 71)
#: The edges of ten bins that each hold a tenth of N(0, 1), and the mean within each.
_TENTHS = ndtri(np.linspace(0, 1, 11))
_CENTRES = -10 * np.diff(np.exp(-(_TENTHS**2) / 2)) / np.sqrt(2 * np.pi)
_SIZE = (4.4, 2.3)


def section(results: Results) -> Iterator[Block]:
    reference, data = results.reference, results.problem.data
    assert reference is not None
    chances, information = {}, {}
    for name, fit in results.usable.items():
        chances[name], information[name] = _curves(fit)
    people = data.take(slice(None, None, 1 + len(data) // _MOST_PEOPLE))
    abilities = reference.joint.predict(reference.predictor, people)
    tenths = _binned(people, abilities, _TENTHS)

    by_difficulty = np.argsort(-results.problem.profile.mean, kind="stable")
    shown = by_difficulty[
        np.unique(np.linspace(0, len(by_difficulty) - 1, _MOST_ITEMS).round().astype(int))
    ]
    panels = []
    for j in np.sort(shown):
        curves = {name: table[:, j] for name, table in chances.items()}
        answers = people.values[:, j]
        dots = tenths @ (answers == 1) / np.maximum(tenths @ ~np.isnan(answers), 1e-300)
        draw = partial(_item, name=data.columns[j], curves=curves, dots=dots)
        panels.append(Plot(f"The curve of item {data.columns[j]}", draw, _SIZE))
    caption = (
        "The chance of a right answer at each ability, under each method; these often coincide. "
        "Dots are the observed shares in tenths of ability, with each person spread over them as "
        f"{reference.method}'s posterior says."
    )
    if len(shown) < len(data.columns):
        caption += f" These {len(shown)} of {len(data.columns):,} items span easiest to hardest."
    yield Gallery(panels, caption, list(chances))

    counts = _binned(people, abilities, _ABILITIES[::5]).sum(axis=1)
    draw = partial(_test, information=information, counts=counts)
    caption = (
        "The information in a full set of answers, Σ a² p (1 − p), over the spread of the people "
        "in grey. An ability's posterior sd is about 1 / √(1 + information)."
    )
    yield Gallery([Plot("The test's information", draw)], caption, list(information))


def _curves(fit: Fit) -> tuple[Array, Array]:
    """P(right) as (abilities, items), and the test's information, averaged over any posterior."""
    draws = fit.draws(50)
    slopes = draws["discrimination"][:, None]
    chances = expit(draws["intercepts"][:, None] + slopes * _ABILITIES[:, None])
    return chances.mean(axis=0), (slopes**2 * chances * (1 - chances)).sum(axis=2).mean(axis=0)


def _binned(people: Data, abilities: Parameters, edges: Array) -> Array:
    """(bins, people) weights. Posterior means alone would make every item look too steep."""
    below = ndtr((edges[:, None] - abilities["ability"]) / abilities["ability_sd"])
    return np.diff(below, axis=0) * people.frequencies()


def _item(axes: Axes, name: str, curves: Mapping[str, Array], dots: Array) -> None:
    for method, curve in curves.items():
        axes.plot(_ABILITIES, curve, **LOOKS[method].line)
    axes.plot(_CENTRES, dots, "o", color=SOFT, markerfacecolor="white")
    axes.set(title=shortened(name, 40), xlabel="ability", ylabel="P(right)", ylim=(-0.03, 1.03))


def _test(axes: Axes, information: Mapping[str, Array], counts: Array) -> None:
    top = max((curve.max() for curve in information.values()), default=1.0)
    axes.stairs(0.5 * top * counts / counts.max(), _ABILITIES[::5], fill=True, color=FAINT)
    for method, curve in information.items():
        axes.plot(_ABILITIES, curve, **LOOKS[method].line)
    axes.set(xlabel="ability", ylabel="information")
