"""A fit as named entries and as a small table."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from emvb.priors import Block, Role
from emvb.priors.supports import Covariances
from emvb.tables import Grid, number

if TYPE_CHECKING:
    from emvb.models.joint import Joint
    from emvb.results.fit import Fit

BOUNDARY = "on the boundary"
_MOST_SHOWN = 60


class Place(NamedTuple):
    """One distinct number in a block's public array."""

    name: str
    block: str
    position: tuple[int, ...]


class Entry(NamedTuple):
    """A parameter's estimate, and its standard error or posterior standard deviation."""

    name: str
    estimate: float
    sd: float
    note: str


def places(joint: "Joint") -> Iterator[Place]:
    """Every distinct parameter, named like `means[0, waiting]`."""
    for name, block in joint.blocks.items():
        labels = [joint.coords[dim] for dim in block.dims]
        for index in _distinct(block):
            parts = [str(axis[i]) for axis, i in zip(labels, index, strict=True)]
            if block.dims[-1].endswith("level"):
                parts[-1] = joint.family.profile.levels[parts[-2]][index[-1]]
            yield Place(f"{name}[{', '.join(parts)}]", name, index)


def _distinct(block: Block) -> Iterator[tuple[int, ...]]:
    """The indices that are not repeats or structural zeros."""
    support = block.support
    if not isinstance(support, Covariances):
        yield from np.ndindex(support.shape)
        return
    for j, group, row, column in np.ndindex(support.shape):
        if row <= column:
            yield j, group * support.b + row, group * support.b + column


def entries(fit: "Fit") -> Iterator[Entry]:
    known = fit.quick_information
    deviations = known.standard_errors if known else fit.posterior_sd
    for name, block, index in places(fit.joint):
        note = ""
        if fit.joint.blocks[block].role is Role.FIXED:
            note = "fixed"
        elif known and known.boundary[block][index]:
            note = BOUNDARY
        elif fit.posterior_sd and fit.joint.blocks[block].role is Role.MAXIMUM:
            note = "point estimate"
        sd = deviations[block][index] if deviations and not note else np.nan
        yield Entry(name, float(fit.parameters[block][index]), float(sd), note)


def all_notes(fit: "Fit") -> list[str]:
    """The fit's notes, and those that come with its standard errors."""
    notes, known = list(fit.notes), fit.quick_information
    if known and known.unidentified:
        notes.append(
            f"the likelihood is flat in {known.unidentified} direction(s) here, so some parameters "
            "are not identified and have no standard error"
        )
    if known and (edge := [name for name, flags in known.boundary.items() if flags.any()]):
        notes.append(f"some {' and '.join(edge)} are on the boundary, and have no standard error")
    return notes


def _facts(fit: "Fit") -> list[str]:
    objective, starts = fit.objective, fit.starts
    facts = [
        f"{fit.model} by {fit.method}: {fit.status} after {fit.iterations:,} iterations",
        f"n = {fit.n:,.10g}; columns: {', '.join(fit.columns)}",
    ]
    if objective.value is not None:
        error = f" ± {fit.elbo_se:.3f}" if fit.elbo_se else ""
        relation = "=" if objective.kind == "exact" else "≥"
        facts.append(f"{objective.target} {relation} {objective.value:.3f}{error}")
    if fit.inertia is not None:
        facts.append(f"inertia = {fit.inertia:.7g}")
    if fit.diagnostics:
        facts.append(", ".join(f"{key} {value:.4g}" for key, value in fit.diagnostics.items()))
    if starts and starts.tried > 1:
        moves = f"; {starts.moves} split-and-merge move(s) improved on them" if starts.moves else ""
        facts.append(f"{starts.agreed} of {starts.tried} starts reached this optimum{moves}")
    return facts


def _grid(fit: "Fit") -> Grid:
    rows, notes = list[tuple[str, ...]](), all_notes(fit)
    for entry in entries(fit):
        if len(rows) == _MOST_SHOWN:
            notes.append("more parameters are in fit.summary(), or in the output of --json")
            break
        rows.append((entry.name, number(entry.estimate, entry.sd), entry.note or number(entry.sd)))
    spread = "posterior sd" if fit.posterior_sd else "standard error"
    return Grid(("parameter", "estimate", spread), rows, _facts(fit), notes)


def as_text(fit: "Fit") -> str:
    return _grid(fit).text()


def as_html(fit: "Fit") -> str:
    return _grid(fit).html()
