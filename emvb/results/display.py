"""A fit as named entries and as a small table."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from emvb.arrays import Parameters
from emvb.methods import LIKELIHOOD, METHODS
from emvb.priors import Role
from emvb.priors.supports import Covariances, Positive, Support
from emvb.protocols import DRAWS, EXACT, MODE
from emvb.results.bias import Bias
from emvb.tables import Grid, counted, nats, number, some

if TYPE_CHECKING:
    from emvb.joint import Joint
    from emvb.results.fit import Fit

BOUNDARY = "on the boundary"
#: The rows in a printed fit. It has none if headlines sum up a first block of `_VAST` entries.
_MOST_SHOWN, _VAST = 60, 300
MOST_COMPARED = 5000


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


def places(joint: "Joint", estimates: Parameters | None = None) -> Iterator[Place]:
    """Every distinct number that is shown, named like `means[0, waiting]`.

    Given `estimates`, a quantity with very many entries keeps only its largest.
    """
    for name in joint.shown:
        quantity = joint.quantities[name]
        labels = [joint.coords[dim] for dim in quantity.dims]
        indices: Iterable[tuple[int, ...]] = _distinct(quantity.support)
        if estimates and (values := estimates.get(name, np.empty(0))).size > MOST_COMPARED:
            largest = np.sort(np.argpartition(-np.abs(values), MOST_COMPARED, None)[:MOST_COMPARED])
            indices = zip(
                *(a.tolist() for a in np.unravel_index(largest, values.shape)), strict=True
            )
        for index in indices:
            parts = [str(axis[i]) for axis, i in zip(labels, index, strict=True)]
            if joint.has_labels and quantity.dims[-1].endswith("level"):
                parts[-1] = joint.profile.levels[parts[-2]][index[-1]]
            yield Place(f"{name}[{', '.join(parts)}]" if parts else name, name, index)


def is_learned(joint: "Joint", place: Place) -> bool:
    return place.block in joint.free or place.block not in joint.blocks


def _distinct(support: Support) -> Iterator[tuple[int, ...]]:
    """The indices that are not repeats or structural zeros."""
    if not isinstance(support, Covariances):
        yield from np.ndindex(support.shape)
        return
    for j, group, row, column in np.ndindex(support.shape):
        if row <= column:
            index = j, group * support.b + row, group * support.b + column
            yield index[-len(support.public_shape) :]


def entries(fit: "Fit", chosen: Iterable[Place] | None = None) -> Iterator[Entry]:
    known = fit.quick_information
    deviations = fit.latent_sd | ((known.standard_errors if known else fit.posterior_sd) or {})
    for name, block, index in places(fit.joint) if chosen is None else chosen:
        if block not in fit.parameters:  # An interrupted fit has not kept its latent variables.
            continue
        note, role = "", fit.joint.blocks[block].role if block in fit.joint.blocks else None
        if role is Role.FIXED:
            note = "fixed"
        elif known and block in known.boundary and known.boundary[block][index]:
            note = BOUNDARY
        elif fit.posterior_sd and role is Role.MAXIMUM:
            note = "point estimate"
        sd = deviations[block][index] if block in deviations and not note else np.nan
        yield Entry(name, float(fit.parameters[block][index]), float(sd), note)


def all_notes(fit: "Fit") -> list[str]:
    """The fit's notes, and those that come with its standard errors."""
    notes, known = list(fit.notes), fit.quick_information
    if (exact := fit.exact_optimum) and exact.reason:
        notes.append(f"only the approximation has an optimum here; under exact EM, {exact.reason}")
    if fit.has_costly_errors:
        notes.append("standard errors would take a while; `fit.standard_errors` computes them")
    if known and fit.objective.kind != "exact":
        notes.append("the standard errors come from the curvature of a bound, not the likelihood")
    if known and known.unidentified:
        notes.append(
            f"the likelihood is flat in {known.unidentified} direction(s) here, so some parameters "
            "are not identified and have no standard error"
        )
    if known and (edge := [name for name, flags in known.boundary.items() if flags.any()]):
        notes.append(
            f"some estimates of {', '.join(edge)} are on the boundary, and have no standard error"
        )
    return notes


def bias_in_words(joint: "Joint", bias: Bias) -> str:
    """The true KL, and the estimates that moved most: overall, and among the spreads."""
    known: dict[Place, float] = {}
    for place in places(joint):
        if place.block in bias.exact and is_learned(joint, place):
            errors = bias.standard_errors.get(place.block)
            if errors is not None and (error := errors[place.position]) > 0:
                known[place] = abs(bias.difference[place.block][place.position]) / error
    known = {place: shift for place, shift in known.items() if shift >= 0.005}
    spreads = {
        p: v for p, v in known.items() if isinstance(joint.quantities[p.block].support, Positive)
    }
    worst = dict.fromkeys(max(each, key=known.__getitem__) for each in (spreads, known) if each)
    moves = []
    for name, block, at in worst:
        exact, gap = bias.exact[block][at], bias.difference[block][at]
        shift = f"{gap / bias.standard_errors[block][at]:+.2f} standard errors"
        if Place(name, block, at) in spreads and abs(gap) >= 0.005 * abs(exact):
            shift = f"{'shrunk' if gap < 0 else 'inflated'} by {abs(gap / exact):.0%}, or {shift}"
        moves.append(f"{name} is {exact + gap:.4g} against {exact:.4g} ({shift})")
    kl = "" if bias.kl is None else f"KL(q ‖ p(z | x; θ)) is {nats(bias.kl, digits=3)} nats, and "
    loss = f"the likelihood is {nats(max(bias.shortfall, 0), digits=3)} nats below its maximum"
    return "; ".join([kl + loss, *moves])


def _facts(fit: "Fit") -> list[str]:
    objective, starts = fit.objective, fit.starts
    facts = [
        f"{fit.model} by {fit.method}: {fit.status} after {counted(fit.iterations, 'iteration')}",
        f"n = {fit.n:,.10g}; columns: {some(fit.columns)}",
    ]
    if objective.value is not None:
        error = f" ± {fit.elbo_se:.3f}" if fit.elbo_se else ""
        relation = {"exact": "=", "estimate": "≈"}.get(objective.kind or "", "≥")
        facts.append(f"{objective.target} {relation} {objective.value:.3f}{error}")
    if fit.q_family not in (None, EXACT, MODE, DRAWS):
        facts.append(f"q(z): {fit.q_family}")
    if fit.log_likelihood is not None and METHODS[fit.method].approximates_e_step:
        facts.append(f"at this θ, {LIKELIHOOD} = {fit.log_likelihood:.3f}")
    if fit.inertia is not None:
        facts.append(f"inertia = {fit.inertia:.7g}")
    if fit.diagnostics:
        facts.append(", ".join(f"{key} {value:.4g}" for key, value in fit.diagnostics.items()))
    if starts and starts.tried > 1:
        reached = f"{starts.agreed} of {starts.tried} starts reached this optimum"
        improved = (
            f"the best of {starts.tried} starts was improved by {counted(starts.moves, 'move')}"
        )
        facts.append(improved if starts.moves else reached)
    return facts


def grid(fit: "Fit") -> Grid:
    notes, joint = all_notes(fit), fit.joint
    headlines = joint.headlines(fit.parameters)
    is_vast = bool(headlines) and np.size(fit.parameters.get(joint.shown[0], 0)) > _VAST
    shown = [] if is_vast else list(islice(_worth_showing(fit), _MOST_SHOWN + 1))
    if is_vast or len(shown) > _MOST_SHOWN:
        notes.append("more parameters are in fit.summary(), or in the output of --json")
    rows = [(e.name, number(e.estimate, e.sd), e.note or number(e.sd)) for e in shown[:_MOST_SHOWN]]
    header = "parameter", "estimate", "posterior sd" if fit.posterior_sd else "standard error"
    width = 3 if any(entry.note or not np.isnan(entry.sd) for entry in shown) else 2
    below = [f"Against exact EM, {bias_in_words(joint, fit.bias)}."] if fit.bias else []
    above = [*_facts(fit), *headlines]
    return Grid(header[:width], [row[:width] for row in rows], above, notes, below=below)


def _worth_showing(fit: "Fit") -> Iterator[Entry]:
    """All but what defines a special case, such as k-means, and pruned weights in a long table."""
    is_long = next(islice(places(fit.joint), _MOST_SHOWN, None), None) is not None
    for entry in entries(fit):
        is_given = entry.note == "fixed" and fit.model.only_method
        if not (is_given or (is_long and entry.estimate == entry.sd == 0)):
            yield entry
