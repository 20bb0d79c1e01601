"""A series with its smoothed signal, its states and its one-step forecasts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from emvb.arrays import Array
from emvb.data import Data
from emvb.layouts import edges_of
from emvb.models.state_space.chain import Chain
from emvb.numerics import numerics
from emvb.protocols import EXACT
from emvb.report.page import Block, Gallery, Plot
from emvb.report.plots.style import LOOKS, SOFT, WIDE
from emvb.report.results import Results
from emvb.report.words import shortened
from emvb.results import Fit

_MOST_STEPS, _MOST_PANELS = 300, 3
_BAND = 1.96

#: Means and sds (rows, ·) by name: see `Chain.moments`.
type Moments = Mapping[str, tuple[Array, Array]]


@dataclass(frozen=True, eq=False)
class _Opening:
    """The first rows, where sequences start among them, and each method's moments there."""

    values: Array
    breaks: Array
    methods: Mapping[str, Moments]

    @classmethod
    def of(cls, fits: Mapping[str, Fit], data: Data) -> "_Opening":
        # Smoothing looks ahead, so it is given as many rows again as are shown.
        edges = np.unique(np.minimum(edges_of(data), 2 * _MOST_STEPS))
        head, methods = data.take(slice(edges[-1]), np.diff(edges)), {}
        for name, fit in fits.items():
            assert isinstance(fit.joint, Chain)
            with numerics():
                methods[name] = fit.joint.moments(fit.predictor, head, fit.q_family or EXACT)
        return cls(head.values[:_MOST_STEPS], edges[1:-1][edges[1:-1] < _MOST_STEPS], methods)

    def parted(self, values: Array) -> Array:
        """The shown rows, with a hole between sequences so that no line joins them."""
        return np.insert(values[:_MOST_STEPS].astype(float), self.breaks, np.nan)


def section(results: Results) -> Iterator[Block]:
    data, joint, fits = results.problem.data.glimpse, results.problem.joint(), results.usable
    assert isinstance(joint, Chain)
    opening, methods = _Opening.of(fits, data), list(fits)
    columns = data.columns[:_MOST_PANELS]

    def panels(kind: str, title: str, labels: list[str] | tuple[str, ...]) -> list[Plot]:
        draw = partial(_bands, opening=opening, kind=kind)
        return [
            Plot(title.format(label), partial(draw, index=index, label=label), WIDE)
            for index, label in enumerate(labels)
        ]

    caption = "The data, in grey, and what each method takes them to be without their noise, "
    caption += "given all the rows, with 95% bands. A vem band is that of its own factorised q."
    if len(data) > _MOST_STEPS:
        caption += f" These are the first {_MOST_STEPS} of {len(results.problem.data):,} steps."
    if len(data.columns) > len(columns):
        caption += f" These are the first {len(columns)} of {len(data.columns):,} columns."
    if len(opening.breaks):
        caption += " Upright lines part the sequences."
    yield Gallery(panels("signal", "{}, smoothed", columns), caption, methods)
    if not fits:
        return
    if "loadings" in joint.blocks:
        labels = [f"state {i}" for i in range(min(joint.dimension, _MOST_PANELS))]
        caption = (
            "The smoothed states, less their means. Each method has its own scale, and a q with "
            "independent coordinates its own axes too, so compare their shapes."
        )
        yield Gallery(panels("state", "Smoothed {}", labels), caption, methods)
    caption = (
        "Each step forecast from those before it, with 95% bands that should hold 19 in 20 of "
        "the dots. The parameters were fitted to all the rows."
    )
    yield Gallery(panels("forecast", "{}, one step ahead", columns), caption, methods)


def _bands(axes: Axes, opening: _Opening, kind: str, index: int, label: str) -> None:
    steps = len(opening.values)
    time, extent = opening.parted(np.arange(steps)), []
    if kind != "state":
        extent.append(values := opening.parted(opening.values[:, index]))
        axes.plot(time, values, ".", color=SOFT, markersize=3.5, zorder=3)
    for name, moments in opening.methods.items():
        mean, sd = (opening.parted(each[:, index]) for each in moments[kind])
        mean = mean - np.nanmean(mean) if kind == "state" else mean
        look, shade = LOOKS[name], 0.3 / len(opening.methods)
        edges = mean - _BAND * sd, mean + _BAND * sd
        axes.fill_between(
            time, *edges, color=look.colour, alpha=shade, linewidth=0, rasterized=True
        )
        axes.plot(time, mean, linewidth=1.1, **look.line)
        # The first forecast of a sequence can be as vague as the prior, and is left to overflow.
        extent += [edge[sd < 3 * np.nanmedian(sd)] for edge in edges]
    shown = np.concatenate(extent)
    if np.isfinite(shown).any() and (low := np.nanmin(shown)) < (high := np.nanmax(shown)):
        axes.set_ylim(low - (high - low) / 25, high + (high - low) / 25)
    upright = axes.get_xaxis_transform()
    axes.vlines(opening.breaks - 0.5, 0, 1, transform=upright, color=SOFT, linewidth=0.5)
    axes.set(xlim=(-0.5, steps - 0.5), xlabel="step", ylabel=shortened(label, 22))
