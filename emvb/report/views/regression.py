"""Regression: each method's curve, its weights, and the residuals."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.errors import InputError
from emvb.models.regression.basis import Basis
from emvb.numerics import numerics
from emvb.report.page import Block, Gallery, Plot
from emvb.report.plots.style import FAINT, INK, LOOKS, PANEL, SOFT
from emvb.report.results import Results
from emvb.report.words import shortened
from emvb.results import Fit

_MOST_DOTS, _MOST_WEIGHTS = 2000, 15
_Z = 1.96


def section(results: Results) -> Iterator[Block]:
    reference, data = results.reference, results.problem.data.glimpse
    assert reference is not None
    basis, rows = _basis(reference), data.take(slice(None, None, 1 + len(data) // _MOST_DOTS))
    response, name = basis.design.matrices(rows).y, shortened(basis.design.response, 30)
    inputs = [column for column in data.columns if column not in basis.design.formula.outcomes]
    if len(inputs) == 1 and inputs[0] not in data.levels:
        yield from _curves(results, rows, response, inputs[0], name)
    if basis.sites is None:
        yield _weights(results.usable, basis)

    table = _predict(reference, rows)
    residuals = (response - table["mean"]) / table["sd"]
    plots = [
        Plot("Observed against fitted", partial(_fit, mean=table["mean"], y=response, name=name)),
        Plot("Residuals", partial(_residuals, mean=table["mean"], residuals=residuals, name=name)),
    ]
    caption = (
        f"The training rows under {reference.method}. If the model holds, the residuals show no "
        "trend or fan, and about 95% lie between the lines."
    )
    yield Gallery(plots, caption)


def _basis(fit: Fit) -> Basis:
    return fit.joint.basis  # type: ignore[attr-defined]


def _predict(fit: Fit, rows: Data) -> Parameters:
    with numerics():
        return fit.joint.predict(fit.predictor, rows)


def _curves(results: Results, rows: Data, y: Array, column: str, name: str) -> Iterator[Block]:
    x = rows.values[:, position := rows.columns.index(column)]
    values = np.full((200, len(rows.columns)), np.nan)
    values[:, position] = grid = np.linspace(x.min(), x.max(), len(values))
    plots = []
    for method, fit in results.usable.items():
        try:
            table = _predict(fit, Data(values, rows.columns, rows.levels))
        except InputError:  # A term such as log(x²) need not be defined between the rows.
            return
        draw = partial(_curve, fit=fit, grid=grid, table=table, dots=(x, y), labels=(column, name))
        plots.append(Plot(f"The curve by {method}", draw))
    caption = "The predictive mean, and the band that should hold 95% of new responses."
    if any(_used_sites(fit) is not None for fit in results.usable.values()):
        caption += " Triangles mark the kernels in use."
    yield Gallery(plots, caption)


def _used_sites(fit: Fit) -> Array | None:
    sites, count = _basis(fit).sites, fit.parameters.get("weights_in_use")
    if (
        sites is None
        or count is None
        or not fit.q_family
        or _basis(fit).terms[0] not in fit.columns
    ):
        return None
    sd = fit.latent_sd["coefficients"]
    clearness = np.abs(fit.parameters["coefficients"]) / np.where(sd > 0, sd, 1)
    return sites[np.argsort(-clearness)[: int(count)], 0]


def _curve(
    axes: Axes,
    fit: Fit,
    grid: Array,
    table: Parameters,
    dots: tuple[Array, Array],
    labels: tuple[str, str],
) -> None:
    look, mean, reach = LOOKS[fit.method], table["mean"], _Z * table["sd"]
    axes.fill_between(grid, mean - reach, mean + reach, color=look.colour, alpha=0.15, linewidth=0)
    _dots(axes, *dots)
    axes.plot(grid, mean, color=look.colour)
    title, margin = fit.method, np.ptp(dots[1]) / 4
    if (sites := _used_sites(fit)) is not None:
        axes.plot(sites, 0 * sites + 0.03, "^", color=INK, transform=axes.get_xaxis_transform())
        title += f": {len(sites)} of {_basis(fit).size:,} kernels"
    # Least squares can swing far beyond the data between two rows.
    axes.set_ylim(dots[1].min() - margin, dots[1].max() + margin)
    axes.set(title=title, xlabel=shortened(labels[0], 30), ylabel=labels[1])


def _weights(fits: Mapping[str, Fit], basis: Basis) -> Gallery:
    estimates = {}
    for method, fit in fits.items():
        sd = (fit.posterior_sd or fit.latent_sd).get("coefficients", np.nan)
        pairs = np.column_stack(np.broadcast_arrays(fit.parameters["coefficients"], sd))
        estimates[method] = pairs * basis.unit[:, None]
    sizes = np.fmin.reduce([np.abs(table[:, 0]) for table in estimates.values()])
    shown = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_WEIGHTS])

    def draw(axes: Axes) -> None:
        axes.axvline(0, color=FAINT)
        for place, (method, table) in enumerate(estimates.items()):
            heights = np.arange(len(shown)) + 0.7 * ((place + 0.5) / len(estimates) - 0.5)
            mean, sd = table[shown].T
            axes.errorbar(
                mean, heights, xerr=_Z * sd, markersize=3.5, elinewidth=1.1, **LOOKS[method].dot
            )
        axes.set_yticks(range(len(shown)), [shortened(basis.terms[j], 20) for j in shown])
        axes.set(ylim=(len(shown) - 0.5, -0.5), xlabel="weight × the term's sd")

    height = 0.8 + len(shown) * max(0.25, 0.085 * len(estimates))
    caption = "The change in the response for one sd of each term, with 95% intervals."
    if len(shown) < basis.size:
        caption += f" These are the {len(shown)} largest of {basis.size:,}."
    return Gallery([Plot("The weights", draw, (PANEL[0], height))], caption, list(estimates))


def _dots(axes: Axes, x: Array, y: Array) -> None:
    many = len(x) > 300
    axes.scatter(x, y, s=6 if many else 14, color=SOFT, alpha=0.7, linewidths=0, rasterized=many)


def _fit(axes: Axes, mean: Array, y: Array, name: str) -> None:
    axes.axline((mean[0], mean[0]), slope=1, color=FAINT, zorder=0)
    _dots(axes, mean, y)
    axes.set(xlabel=f"fitted {name}", ylabel=name)


def _residuals(axes: Axes, mean: Array, residuals: Array, name: str) -> None:
    for height in (-_Z, _Z):
        axes.axhline(height, color=FAINT, zorder=0)
    _dots(axes, mean, residuals)
    axes.set(xlabel=f"fitted {name}", ylabel="residual / predictive sd")
