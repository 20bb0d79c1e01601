"""Factor models: the loadings, what each factor explains, and what is left unexplained."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from emvb.arrays import Array
from emvb.data import Data
from emvb.numerics import numerics
from emvb.report.page import Block, Gallery, Plot
from emvb.report.plots.style import INK, LOOKS, PANEL, SOFT
from emvb.report.results import Results
from emvb.report.words import shortened
from emvb.results import Fit

_MOST_COLUMNS, _MOST_FACTORS, _MOST_DOTS = 40, 12, 2000


def section(results: Results) -> Iterator[Block]:
    fit, data = results.reference, results.problem.data.glimpse
    assert fit is not None
    theta = fit.parameters
    noise = theta.get("noise_variances", theta.get("noise_variance"))
    sd = np.sqrt((theta["loadings"] ** 2).sum(axis=1) + noise)
    loadings = theta["loadings"] / sd[:, None]
    shown = np.sort(np.argsort(-(loadings**2).sum(axis=1), kind="stable")[:_MOST_COLUMNS])
    names, size = [data.columns[j] for j in shown], (PANEL[0], max(1.2 + 0.17 * len(shown), 2.6))

    left = _correlations(data, shown) - loadings[shown] @ loadings[shown].T
    np.fill_diagonal(left, np.nan)
    plots = [
        Plot("The loadings", partial(_loadings, table=loadings[shown], names=names), size),
        Plot("Correlations left unexplained", partial(_leftovers, table=left, names=names), size),
    ]
    caption = (
        f"By {fit.method}: each column's correlation with each factor, and the observed "
        "correlations less those that the factors imply. Blue is positive and red negative."
    )
    if len(shown) < len(sd):
        caption += f" These are the {len(shown)} best explained of {len(sd):,} columns."
    yield Gallery(plots, caption)

    shares = {name: each.parameters["variance_explained"] for name, each in results.usable.items()}
    rows = data.take(slice(None, None, 1 + len(data) // _MOST_DOTS))
    plots = [
        Plot("Variance explained by each factor", partial(_shares, shares=shares)),
        Plot("The rows' factor scores", partial(_scores, fit=fit, rows=rows)),
    ]
    caption = (
        "The share of the variance that each factor explains; one that is switched off lies at 0. "
        f"The scores are the factors' posterior means under {fit.method}."
    )
    yield Gallery(plots, caption, list(shares))


def _correlations(data: Data, columns: Array) -> Array:
    """Each pair's correlation, from the rows that have both."""
    cells = data.values[:, columns].astype(float)
    seen, weights = ~np.isnan(cells), data.frequencies()
    with np.errstate(all="ignore"):
        centred = np.nan_to_num(cells - weights @ np.nan_to_num(cells) / (weights @ seen))
        squares = (centred**2).T * weights @ seen
        return centred.T * weights @ centred / np.sqrt(squares * squares.T)


def _grid(axes: Axes, table: Array, names: Sequence[str], reach: float) -> None:
    edges = (np.arange(size + 1) - 0.5 for size in table.shape[::-1])
    axes.pcolormesh(
        *edges, table, cmap="RdBu", vmin=-reach, vmax=reach, rasterized=table.size > 400
    )
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.set_yticks(range(len(names)), [shortened(name, 16) for name in names])


def _loadings(axes: Axes, table: Array, names: Sequence[str]) -> None:
    table = table[:, :_MOST_FACTORS]
    _grid(axes, table, names, 1.1)
    axes.set(xticks=range(table.shape[1]), xlabel="factor", title="Standardised loadings")
    for (row, column), value in np.ndenumerate(table):
        if abs(value) >= 0.3 and table.shape[1] <= 8:
            colour = "white" if abs(value) > 0.65 else INK
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, size=8)


def _leftovers(axes: Axes, table: Array, names: Sequence[str]) -> None:
    largest = float(np.nan_to_num(np.abs(table)).max())
    _grid(axes, table, names, max(largest, 0.2))
    axes.set(xticks=[], xlabel="the same columns", title=f"Unexplained: at most {largest:.2f}")


def _shares(axes: Axes, shares: Mapping[str, Array]) -> None:
    for method, values in shares.items():
        axes.plot(100 * values, marker=LOOKS[method].marker, clip_on=False, **LOOKS[method].line)
    axes.set(xlabel="factor", ylabel="% of the variance", ylim=(0, None))
    axes.locator_params("x", integer=True, min_n_ticks=1)


def _scores(axes: Axes, fit: Fit, rows: Data) -> None:
    with numerics():
        scores = fit.joint.predict(fit.predictor, rows)["factor"]
    if scores.shape[1] == 1:
        axes.hist(scores[:, 0], 30, weights=rows.frequencies(), color=SOFT)
        axes.set(xlabel="factor 0", ylabel="rows")
    else:
        axes.scatter(
            scores[:, 0], scores[:, 1], s=7, color=SOFT, alpha=0.6, linewidths=0, rasterized=True
        )
        axes.set(xlabel="factor 0", ylabel="factor 1")
