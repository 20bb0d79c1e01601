"""A user's PyMC model: its data, and the posterior of each latent variable."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from emvb.arrays import Array
from emvb.elimination import ENUMERATION
from emvb.report.page import Block, Gallery, Plot
from emvb.report.plots.style import FAINT, LOOKS, SOFT, component_colours
from emvb.report.results import Results
from emvb.report.words import shortened
from emvb.results import Fit

_MOST_PANELS, _MOST_DOTS, _MOST_STATES = 4, 300, 8
_CHANCES = "_probabilities"


def section(results: Results) -> Iterator[Block]:
    reference, data = results.reference, results.problem.data
    assert reference is not None
    fits = results.usable
    latents = {method: _latents(fit) for method, fit in fits.items()}
    own, column = _latents(reference), data.values[:, 0]
    chances = [name for name in own if name.endswith(_CHANCES)]
    panels, captions = [], []
    for name in chances:
        label, table = name.removesuffix(_CHANCES), own[name]
        states = list(reference.joint.coords.get(f"{label}_state", range(table.shape[-1])))
        tables = {m: each[name] for m, each in latents.items() if name in each}
        if table.size == len(states):
            panels.append(
                Plot(
                    f"The posterior of {label}",
                    partial(_distribution, tables=tables, states=states, name=label),
                )
            )
            continue
        table = table.reshape(-1, len(states))
        if len(table) == len(data) and len(states) <= _MOST_STATES:
            draw = partial(
                _shares, values=column, table=table, states=states, names=(data.columns[0], label)
            )
            panels.append(Plot(f"The data, shared out among the values of {label}", draw))
            captions.append("Each bar of the data is divided by its rows' posterior probabilities.")
            if results.explain.latent.route == ENUMERATION:  # Their order then means nothing.
                continue
        draw = partial(_image, table=table, states=states, name=label)
        panels.append(Plot(f"The probability of each value of {label}", draw))
        captions.append("Darker cells are likelier values.")
    for name in (name for name in own if name not in chances and name + _CHANCES not in own):
        sd = (reference.posterior_sd or reference.latent_sd).get(name, np.zeros(own[name].shape))
        means = {m: each[name].ravel() for m, each in latents.items() if name in each}
        draw = partial(_intervals, means=means, centre=own[name].ravel(), sd=sd.ravel(), name=name)
        panels.append(Plot(f"The posterior of {name}", draw))
        captions.append("Bars are the mean ± 2 posterior sds, and dots each method's mean.")
    if not panels:
        draw = partial(
            _shares,
            values=column,
            table=np.ones((len(data), 1)),
            states=[],
            names=(data.columns[0], ""),
        )
        yield Gallery(
            [Plot("The data", draw)], "The first column of data, unweighted. Nothing is latent."
        )
        return
    caption = " ".join(
        [f"The latent variables under {reference.method}.", *dict.fromkeys(captions)]
    )
    if len(panels) > _MOST_PANELS:
        caption += f" These are the first {_MOST_PANELS} of {len(panels)} plots."
    shown = panels[:_MOST_PANELS]
    has_methods = any(each.description.startswith("The posterior") for each in shown)
    yield Gallery(shown, caption, list(fits) if has_methods else [])


def _latents(fit: Fit) -> dict[str, Array]:
    """The latent variables' means, with a run of scalars, such as a loop declares, as one."""
    named = getattr(fit.model, "latent", ())
    found = {
        name: fit.parameters[name]
        for name in fit.parameters
        if name in fit.latents or name in named
    }
    for suffix in (_CHANCES, ""):
        scalars = [n + suffix for n in named if n + suffix in found and not fit.parameters[n].ndim]
        if len(scalars) > _MOST_PANELS and len({found[name].shape for name in scalars}) == 1:
            name = f"{scalars[0].removesuffix(suffix)}, ..., {scalars[-1]}"
            found[name] = np.stack([found.pop(each) for each in scalars])
    return found


def _distribution(axes: Axes, tables: Mapping[str, Array], states: list[int], name: str) -> None:
    for method, table in tables.items():
        axes.plot(states, table.ravel(), **LOOKS[method].line, drawstyle="steps-mid")
    likely = np.flatnonzero(np.max([table.ravel() for table in tables.values()], axis=0) > 1e-5)
    axes.set_xlim(states[likely[0]] - 1, states[likely[-1]] + 1)
    axes.set(xlabel=shortened(name, 30), ylabel="posterior probability", ylim=(0, None))


def _shares(
    axes: Axes, values: Array, table: Array, states: list[int], names: tuple[str, str]
) -> None:
    distinct = np.unique(values)
    is_counts = (distinct % 1 == 0).all() and np.ptp(distinct) < 60
    edges = (
        np.arange(distinct[0] - 0.5, distinct[-1] + 1)
        if is_counts
        else np.histogram_bin_edges(values, 30)
    )
    colours = component_colours(np.arange(len(states))).tolist() or [FAINT]
    labels = [f"{shortened(names[1], 16)} = {state}" for state in states] or None
    weights = list(table.T)
    axes.hist(
        [values] * len(weights),
        edges.tolist(),
        weights=weights,
        stacked=True,
        color=colours,
        label=labels,
    )
    if labels:
        axes.legend(fontsize=7.5)
    axes.set(xlabel=shortened(names[0], 30), ylabel="rows")


def _image(axes: Axes, table: Array, states: list[int], name: str) -> None:
    shown = table[:_MOST_DOTS]
    extent = -0.5, len(shown) - 0.5, states[0] - 0.5, states[-1] + 0.5
    axes.imshow(
        shown.T,
        cmap="Greys",
        vmin=0,
        vmax=1,
        aspect="auto",
        origin="lower",
        extent=extent,
        interpolation="nearest",
    )
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.grid(False)
    first = f" (the first {len(shown)} of {len(table):,})" if len(shown) < len(table) else ""
    axes.set(xlabel=f"element{first}", ylabel=shortened(name, 30))


def _intervals(axes: Axes, means: Mapping[str, Array], centre: Array, sd: Array, name: str) -> None:
    shown = np.arange(len(centre))[:: -(-len(centre) // _MOST_DOTS)]
    is_few = len(shown) <= 40
    axes.vlines(
        shown, (centre - 2 * sd)[shown], (centre + 2 * sd)[shown], SOFT if is_few else FAINT
    )
    for method, own in means.items():
        axes.plot(shown, own[shown], **LOOKS[method].dot, markersize=4 if is_few else 2)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set(xlabel="element", ylabel=shortened(name, 30))
