"""What the report says, in order. To add a section, write one function and list it below."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from emvb.methods import METHODS
from emvb.report import plots, tables, views
from emvb.report.data_sections import densities, states
from emvb.report.evidence_sections import evidence, trust
from emvb.report.page import Block, Gallery, Plot, Section, render
from emvb.report.results import Results, Verdict
from emvb.report.words import listed

_MOST_PLOTTED = 24
_PER_PANEL = 6


def tractability(results: Results) -> Iterator[Block]:
    yield "x is the data, z the latent variables and θ the parameters."
    yield tables.tractability(results)
    explain = results.explain
    yield f"{explain.advice} Recommended: {listed(explain.recommended or ['none'])}."


def estimates(results: Results) -> Iterator[Block]:
    found, methods = results.estimates, list(results.usable)
    if not (found.names and found.methods):
        return
    yield (
        "Under each estimate is its 95% interval: posterior quantiles or, for a point estimate, a "
        "Wald interval on a scale that keeps it in range. Any components are matched across "
        "methods. Missing information is the share of a point estimate's variance "
        "that would vanish if the latent variables were seen. A bootstrap of em is added where it "
        "is quick and few of its replicates are degenerate."
    )
    yield tables.estimates(results)
    known = np.flatnonzero(np.isfinite(found.scale(methods))) if methods else np.empty(0, int)
    if len(shown := known[:_MOST_PLOTTED]):
        groups = np.array_split(shown, -(-len(shown) // _PER_PANEL))
        size = plots.PANEL[0], 0.6 + len(groups[0]) * max(0.36, 0.12 * len(methods))
        panels = [
            Plot(
                f"Intervals for {found.names[group[0]]} to {found.names[group[-1]]}",
                partial(plots.intervals, results=results, parameters=group.tolist()),
                size,
            )
            for group in groups
        ]
        which = "The same" if len(shown) == len(known) else f"The first {len(shown)}"
        caption = f"{which} intervals, each parameter in units of its own uncertainty."
        if found.yardstick:
            caption += f" A bar shorter than {found.yardstick}'s claims more certainty."
        yield Gallery(panels, caption, methods)


def bounds(results: Results) -> Iterator[Block]:
    if (table := tables.bounds(results)).rows:
        yield (
            "Figures can be compared only within a target. ln p(x; θ) is the likelihood at one θ; "
            "ln p(x) averages it over the prior, and the highest lower bound on it is the tightest."
        )
        yield table


def e_steps(results: Results) -> Iterator[Block]:
    if not results.biases:
        return
    yield (
        "The exact E-step is affordable here, so each approximate one can be measured. At its own "
        "θ, ln p(x; θ) = F + KL(q ‖ p(z | x; θ)). Climbing F also pulls θ towards where that KL "
        "is small, and away from the maximum: the second table gives this bias."
    )
    yield tables.e_steps(results)
    yield tables.biases(results)


def held_out(results: Results) -> Iterator[Block]:
    if not (held := results.held_out):
        return
    serial = " Errors allow for dependence in time." if results.problem.model.sequential else ""
    yield (
        f"Log predictive density, in nats, of {held.n:,.10g} held-out observations "
        f"({held.scheme}). Higher is better. Each method is refitted without them, default priors "
        f"included. All score the same rows, so judge a difference by its paired error.{serial}"
    )
    yield tables.held_out(results)
    if count := len(held.differences):
        draw, size = partial(plots.differences, held=held), (plots.PANEL[0], 0.8 + 0.3 * count)
        caption = "Paired differences with 95% intervals. One that crosses 0 may be noise."
        yield Gallery([Plot("Held-out differences from the best method", draw, size)], caption)


def timings(results: Results) -> Iterator[Block]:
    yield "In seconds. Compiling and loading is paid once, by the first method that needs the code."
    yield tables.timings(results)


def convergence(results: Results) -> Iterator[Block]:
    yield tables.convergence(results)
    panels = [
        Plot(f"Progress of {name}", partial(plots.history, fit=fit), (plots.PANEL[0], 1.9))
        for name, fit in results.fits.items()
        if np.isfinite(fit.history[:, 1]).sum() > 1
    ]
    caption = "The objective along each winning run."
    if {"advi", "fullrank-advi"} & set(results.fits):
        caption += (
            " ADVI starts from a closed-form fit and climbs on fixed draws, so its curve jumps "
            "when they are renewed; the bound reported above comes from fresh ones."
        )
    if panels:
        yield Gallery(panels, caption)


def staircase(results: Results) -> Iterator[Block]:
    if not results.staircase:
        return
    yield (
        "For any distribution q over the labels, ln p(x; θ) = F(q, θ) + KL(q ‖ p(z | x; θ)). An "
        "M-step (sloping) raises F by moving θ, which opens a gap. An E-step (upright) closes the "
        "gap by moving q, and leaves the likelihood as it is."
    )
    draw = partial(plots.staircase, steps=results.staircase)
    caption = "Plain EM from a deliberately rough start. This run is apart from the fits above."
    yield Gallery([Plot("F and the likelihood at each half step", draw)], caption)


def record(results: Results) -> Iterator[Block]:
    yield tables.provenance(results)
    users = [n for n in results.fits if METHODS[n].is_bayesian or n == "map"]
    yield (
        f"The prior is the same for every method that uses one ({listed(users)}). "
        "Defaults follow the scale of the data."
        if users
        else "None of these methods uses the model's prior."
    )
    if (priors := tables.priors(results)).rows:
        yield priors


#: Each section's anchor, title and contents. One that yields nothing is left out.
SECTIONS: list[tuple[str, str, Callable[[Results], Iterator[Block]]]] = [
    ("tractability", "Tractability", tractability),
    ("estimates", "Estimates and intervals", estimates),
    ("fit", "The data and the fit", views.section),
    ("densities", "Data and fitted densities", densities),
    ("states", "Hidden states", states),
    ("held-out", "Held-out prediction", held_out),
    ("bounds", "Bounds, by target", bounds),
    ("e-steps", "What the approximate E-steps cost", e_steps),
    ("evidence", "The evidence and the gap", evidence),
    ("trust", "Can each posterior be trusted?", trust),
    ("time", "Time", timings),
    ("convergence", "Convergence", convergence),
    ("staircase", "The F/KL staircase", staircase),
    ("record", "Data, priors, seed and versions", record),
]


def report(results: Results, verdict: Verdict, title: str) -> str:
    """The whole page."""
    sections = [Section("verdict", "Verdict", [verdict, tables.overview(results)])]
    sections += [Section(anchor, name, list(write(results))) for anchor, name, write in SECTIONS]
    return render(title, results.subject, [section for section in sections if section.blocks])
