"""The report's tables, which also serve the terminal and notebooks."""

from collections.abc import Iterable

import numpy as np

from emvb.methods import METHODS
from emvb.report.results import Column, Results
from emvb.report.words import greek, rounded
from emvb.results import Fit
from emvb.results.display import is_learned, places
from emvb.tables import Grid, counted, nats, number, some

MOST_PARAMETERS = 40
_MOST_NUMBERS = 16


def overview(results: Results) -> Grid:
    """One line for each method, a key to the columns, and whatever was skipped or subsampled."""
    scores = results.held_out.scores if results.held_out else {}
    behind = _behind_best(results)
    rows: list[tuple[str, ...]] = [
        (
            name,
            fit.status,
            objective_name(fit),
            nats(fit.objective.value, fit.elbo_se) if fit.usable else "–",
            nats(scores[name].total.value) if name in scores else "–",
            behind.get(name, "–"),
            f"{fit.timings.fit:.2f}",
        )
        for name, fit in results.fits.items()
    ]
    rows += [(name, "failed", "–", "–", "–", "–", "–") for name in results.errors]
    header: tuple[str, ...] = (
        "method",
        "status",
        "objective",
        "nats",
        "held-out",
        "against best",
        "seconds",
    )
    key, notes = ["Higher is better, but different objectives cannot be ranked."], results.notes
    if held := results.held_out:
        key.append("Held-out is the log predictive density, which can. ± is one standard error.")
        notes += held.notes
    else:
        header, *rows = ((*row[:4], row[6]) for row in (header, *rows))
    return Grid(header, rows, left=3, below=[" ".join(key)], notes=notes)


def objective_name(fit: Fit) -> str:
    target, kind = fit.objective.target, fit.objective.kind
    prefix = {"lower bound": "bound on ", "estimate": "estimate of "}.get(kind or "", "")
    return "–" if target is None else greek(prefix + target)


def with_family(fit: Fit) -> str:
    """A method's name, and its family of q(z) if the name does not say."""
    return f"{fit.method} ({fit.q_family})" if fit.method == "vem" else fit.method


def e_steps(results: Results) -> Grid:
    rows = [
        (
            with_family(fit := results.fits[name]),
            nats(fit.elbo, digits=3),
            nats(bias.kl, digits=3),
            nats(fit.log_likelihood, digits=3),
            nats(max(bias.shortfall, 0), digits=3),
        )
        for name, bias in results.biases.items()
    ]
    return Grid(("method", "F", "true KL", "ln p(x; θ)", "below its maximum"), rows)


def biases(results: Results) -> Grid:
    """Each estimate minus exact EM's, and that in standard errors."""
    joint, found = results.problem.joint(), results.biases
    first, rows = next(iter(found.values())), []
    for name, block, at in (place for place in places(joint) if is_learned(joint, place)):
        if block in first.exact:
            cells = []
            for bias in found.values():
                gap, errors = bias.difference[block][at], bias.standard_errors.get(block)
                se = np.nan if errors is None else errors[at]
                cells.append(f"{gap:+.3g}" + (f"\n{gap / se:+.2f} se" if se > 0 else ""))
            rows.append((name, number(first.exact[block][at]), *cells))
    more = [f"{len(rows) - MOST_PARAMETERS:,} more are in results.json."]
    below = more * (len(rows) > MOST_PARAMETERS)
    return Grid(("parameter", "exact EM", *found), rows[:MOST_PARAMETERS], below=below)


def _behind_best(results: Results) -> dict[str, str]:
    if not (held := results.held_out) or not held.best:
        return {}
    gaps = {name: nats(gap.value, gap.se) for name, gap in held.differences.items()}
    return {held.best: "best"} | gaps


def tractability(results: Results) -> Grid:
    verdicts = {
        "p(z | x; θ)\nwhat EM needs": results.explain.latent,
        "p(z, θ | x)\nwhat Bayes needs": results.explain.posterior,
    }
    rows = []
    for name, each in verdicts.items():
        answer = f"Yes, by {each.route}, in" if each.tractable else "No. The best route found takes"
        rows.append((name, f"{answer} {each.cost}.\nWhy: {each.reason}."))
    return Grid(("distribution", "tractable?"), rows, left=2)


def estimates(results: Results, most: int = MOST_PARAMETERS, intervals: bool = True) -> Grid:
    """A row for each parameter and a column for each method."""
    names, columns = results.estimates.names, results.estimates.methods
    header = ["parameter", *(_heading(results.fits[name], intervals) for name in columns)]
    rows = [
        [name, *(_estimate(column, index, intervals) for column in columns.values())]
        for index, name in enumerate(names[:most])
    ]
    extras = [
        ("bootstrap\nstandard error", (each.bootstrap for each in columns.values()), _rounded),
        (
            "missing\ninformation",
            (each.missing_information for each in columns.values()),
            "{:.0%}".format,
        ),
    ]
    for heading, arrays, show in extras if intervals else ():
        if (values := next((a for a in arrays if np.isfinite(a).any()), None)) is not None:
            header.append(heading)
            for row, value in zip(rows, values, strict=False):
                row.append(show(value) if np.isfinite(value) else "–")
    more = [f"{len(names) - most:,} more parameters are in results.json."] * (len(names) > most)
    return Grid(header, rows, below=more)


def _rounded(sd: float) -> str:
    return rounded(sd, sd)


def _heading(fit: Fit, explained: bool) -> str:
    name = fit.method if fit.usable else f"{fit.method} ({fit.status})"
    has_spread = fit.posterior_sd or fit.quick_information
    spread = "posterior sd" if METHODS[fit.method].is_bayesian else "standard error"
    return f"{name}\n± {spread}" if explained and fit.usable and has_spread else name


def _estimate(column: Column, index: int, interval: bool) -> str:
    sd = column.sd[index]
    value, low, high = (rounded(x[index], sd) for x in (column.value, column.low, column.high))
    if note := column.notes[index]:
        return f"{value}\n{note}" if interval else f"{value} ({note})"
    spread = f" ± {_rounded(sd)}" if sd > 0 else ""
    ends = f"\n{low} to {high}" if interval and column.low[index] < column.high[index] else ""
    return value + spread + ends


def bounds(results: Results) -> Grid:
    """Objectives, grouped by target. Only those of one target are subtracted."""
    rows = []
    for target, fits in by_target(results.usable.values()).items():
        for fit in fits:
            value, top = fit.objective.value or 0.0, fits[0].objective.value or 0.0
            gap = nats(value - top) if fit is not fits[0] else "highest" if fits[1:] else "–"
            label = greek(target) if fit is fits[0] else ""
            rows.append(
                (label, fit.method, fit.objective.kind or "", nats(value, fit.elbo_se), gap)
            )
    return Grid(("target", "method", "kind", "nats", "within target"), rows, left=3)


def by_target(fits: Iterable[Fit]) -> dict[str, list[Fit]]:
    """The fits that have an objective, grouped by what it is about, the highest first."""
    groups: dict[str, list[Fit]] = {}
    for fit in fits:
        if fit.objective.target is not None and fit.objective.kind != "estimate":
            groups.setdefault(fit.objective.target, []).append(fit)
    return {
        target: sorted(group, key=lambda fit: -(fit.objective.value or 0.0))
        for target, group in groups.items()
    }


def held_out(results: Results) -> Grid:
    assert results.held_out is not None
    held, behind = results.held_out, _behind_best(results)
    rows = [
        (
            name,
            nats(score.total.value, score.total.se),
            nats(score.per_observation, digits=4),
            behind.get(name, "–"),
        )
        for name, score in held.scores.items()
    ]
    notes = [f"{name}: {note}" for name, score in held.scores.items() for note in score.notes]
    header = ("method", "total", "per observation", "against best, paired")
    return Grid(header, rows, notes=[*notes, *held.notes])


def timings(results: Results) -> Grid:
    scores = results.held_out.scores if results.held_out else {}
    rows = [
        (
            name,
            f"{fit.timings.fit:.3f}",
            f"{fit.timings.compile:.3f}",
            f"{scores[name].seconds:.3f}" if name in scores else "–",
        )
        for name, fit in results.fits.items()
    ]
    return Grid(("method", "fitting", "compiling and loading", "held-out refits"), rows)


def convergence(results: Results) -> Grid:
    rows = [
        (name, f"{fit.status} after {fit.iterations:,} {step_name(fit)}s\n{_checks(fit)}")
        for name, fit in results.fits.items()
    ]
    rows += [(name, f"failed\n{error}") for name, error in results.errors.items()]
    return Grid(("method", "status"), rows, left=2)


def step_name(fit: Fit) -> str:
    """What `Fit.iterations` counts."""
    if not METHODS[fit.method].on_pymc:
        return "iteration"
    return "draw" if fit.method == "nuts" else "gradient"


def _checks(fit: Fit) -> str:
    if (starts := fit.starts) and not fit.diagnostics:
        aside = f"; {starts.degenerate} degenerate" if starts.degenerate else ""
        moves = f"; {counted(starts.moves, 'move')} improved on them" if starts.moves else ""
        return f"{starts.agreed} of {starts.tried} starts reached this optimum{aside}{moves}"
    return ", ".join(f"{key} {value:.4g}" for key, value in fit.diagnostics.items())


def priors(results: Results) -> Grid:
    model = results.problem.model
    rows = [
        (
            key,
            "stated" if {key, key.rpartition(".")[2]} & set(model.prior) else "default",
            _array(v),
        )
        for key, v in results.problem.joint().prior.items()
    ]
    rows += [(name, "fixed parameter", _array(value)) for name, value in model.fixed.items()]
    return Grid(("name", "source", "value"), rows, left=3)


def _array(value: object) -> str:
    array = np.asarray(value, dtype=float)
    text = np.array2string(
        array, separator=", ", threshold=_MOST_NUMBERS, edgeitems=2, formatter={"all": number}
    )
    return " ".join(text.split())


def provenance(results: Results) -> Grid:
    data, spec = results.problem.data, results.problem.spec
    rows = [("model", str(spec.model)), ("columns", some(data.columns, 200))]
    rows += [(role, name) for role, name in spec.roles.items() if role != "columns"]
    rows.append(("observations", f"{data.n:,.10g}, in {len(data):,} rows"))
    if data.lengths is not None:
        rows.append((f"{spec.model.layout.unit}s", f"{len(data.lengths):,}"))
    rows.append(("missing cells", f"{data.missing_as_given:,}"))
    rows.append(("seed", str(results.seed)))
    rows.append(("versions", ", ".join(map(" ".join, results.versions.items()))))
    return Grid(("item", "value"), rows, left=2)
