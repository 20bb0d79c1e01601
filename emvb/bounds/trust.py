"""Whether a variational posterior can be trusted, in plain words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from emvb.arrays import Parameters, Rng
from emvb.bounds import response
from emvb.bounds.rungs import Nats
from emvb.inference.loop import CONVERGED
from emvb.inference.relabel import Matcher
from emvb.methods import MOST_COORDINATES
from emvb.priors import Role
from emvb.results import Fit
from emvb.results.display import places

#: An sd below this share of the reference's turns a 95% interval into an 88% one.
NARROW = 0.8
#: Above this Pareto k, reweighting q's draws cannot recover the posterior.
HEAVY_TAIL = 0.7
#: A q whose shape costs more nats than this covers too little of the posterior to stand for it.
MISSHAPEN = 1.0
#: A mean is off if it is this many of NUTS's sds from NUTS's mean.
SHIFTED = 0.5


@dataclass(frozen=True)
class Narrowest:
    """The parameter whose sd is the smallest share of a reference's, and that share."""

    parameter: str
    ratio: float


def narrowest(fit: Fit, own: Parameters | None, reference: Parameters | None) -> Narrowest | None:
    if own is None or reference is None:
        return None
    ratios = {
        name: float(own[block][index] / reference[block][index])
        for name, block, index in places(fit.joint)
        if all(block in sds and sds[block][index] > 0 for sds in (own, reference))
    }
    return Narrowest(name := min(ratios, key=ratios.__getitem__), ratios[name]) if ratios else None


@dataclass(frozen=True, eq=False)
class Trust:
    """The checks on one variational posterior, and what follows from them.

    Attributes:
        points: Blocks that the method, not the user, keeps as points.
        has_nuts: Whether NUTS can fit the model.
        pareto_k: The tail index of p/q. It cannot see a mode that q never visits.
        linear_response: Corrected standard deviations, shaped like the parameters.
        nuts_sd: NUTS's, with the components matched, if it was run and mixed.
        against_response, against_nuts: Where q's sds fall furthest short of those.
        response_against_nuts: Likewise for the corrected sds.
        largest_shift: How far q's means are from NUTS's at most, in its sds.
        explained: The part of `shape` that narrowness accounts for, by linear response.
        shape, shape_se: The nats lost to q's shape and missed modes, if the evidence is reliable.
    """

    method: str
    points: tuple[str, ...]
    has_nuts: bool
    pareto_k: float
    linear_response: Parameters | None
    nuts_sd: Parameters | None
    against_response: Narrowest | None
    against_nuts: Narrowest | None
    response_against_nuts: Narrowest | None
    largest_shift: float | None
    explained: float | None
    shape: float | None
    shape_se: float | None

    @property
    def too_narrow(self) -> bool:
        found = self.against_nuts or self.against_response
        return found is not None and found.ratio < NARROW

    @property
    def _shifted(self) -> bool:
        return self.largest_shift is not None and self.largest_shift > SHIFTED

    def _checks(self) -> Iterator[tuple[bool, str]]:
        """Whether each check is passed, and its outcome in a sentence."""
        if self.points:
            held = ", ".join(self.points)
            yield False, f"It holds {held} at a point, so its sds leave out that uncertainty."
        source = "NUTS's" if self.against_nuts else "that corrected by linear response"
        if not (found := self.against_nuts or self.against_response):
            yield False, "Its sds could not be checked by linear response."
        elif self.too_narrow:
            yield False, f"Its sd for {found.parameter} is only {found.ratio:.0%} of {source}."
        else:
            yield True, f"No sd is below {min(found.ratio, 1):.0%} of {source}."
        if self._shifted:
            yield False, f"Its means are up to {self.largest_shift:.1f} sds from NUTS's."
        if self.shape is None:
            yield True, "Without a reliable evidence, a missed mode cannot be ruled out."
        else:
            slight = self.shape - 2 * (self.shape_se or 0) <= MISSHAPEN
            yield slight, f"Its shape and any missed modes cost {max(self.shape, 0):.2f} nats."
        if self.pareto_k > HEAVY_TAIL:
            # A heavy tail does not count if the gap shows directly that q is close.
            close = self.shape is not None and self.shape <= MISSHAPEN / 2
            yield close, f"Its tails are too light to reweight: Pareto k is {self.pareto_k:.2f}."
        elif math.isfinite(self.pareto_k):
            yield True, f"Pareto k is {self.pareto_k:.2f}."

    @property
    def doubts(self) -> list[str]:
        """The checks that are failed."""
        return [outcome for passed, outcome in self._checks() if not passed]

    @property
    def trusted(self) -> bool:
        return not self.doubts

    @property
    def conclusion(self) -> str:
        return (
            f"{self.method}'s posterior {'can' if self.trusted else 'should not'} be used as it is."
        )

    @property
    def verdict(self) -> str:
        """The conclusion, the outcome of every check, and what to use instead if need be."""
        outcomes = (outcome for _, outcome in self._checks())
        return " ".join([self.conclusion, *outcomes, self.remedy]).strip()

    @property
    def remedy(self) -> str:
        if self.trusted:
            return ""
        if not self.has_nuts:
            return "The model is too large for nuts, so treat its intervals as too narrow."
        if self.points:
            return "Use fullrank-advi or nuts for intervals."
        check = self.response_against_nuts
        if check is not None:
            repaired = check.ratio >= NARROW and not self._shifted
        else:
            repaired = self.too_narrow and self._is_local
        if repaired:
            return "Keep its means and use the linear-response sds, or use nuts."
        return "Use nuts for intervals."

    @property
    def _is_local(self) -> bool:
        """Whether narrowness accounts for q's loss, which leaves no room for a missed mode."""
        if self.explained is None or self.shape is None:
            return False
        return self.shape - self.explained < MISSHAPEN / 2


def assess(fit: Fit, pareto_k: float, shape: Nats | None, nuts: Fit | None, rng: Rng) -> Trust:
    corrected, divergence = response.linear_response(fit, rng) or (None, None)
    own = fit.posterior_sd
    reference = shift = None
    if nuts is not None and nuts.status == CONVERGED:
        means, reference = (
            _matched(fit, nuts, v) for v in (nuts.parameters, nuts.posterior_sd or {})
        )
        gaps = [
            np.abs(fit.parameters[n] - means[n])[sd > 0] / sd[sd > 0]
            for n, sd in reference.items()
            if n in fit.parameters
        ]
        shift = float(np.fmax.reduce(np.concatenate(gaps), initial=0))
    return Trust(
        method=fit.method,
        points=tuple(n for n in fit.joint.named(Role.MAXIMUM) if n not in fit.model.points),
        has_nuts=fit.joint.size <= MOST_COORDINATES,
        pareto_k=pareto_k,
        linear_response=corrected,
        nuts_sd=reference,
        against_response=narrowest(fit, own, corrected),
        against_nuts=narrowest(fit, own, reference),
        response_against_nuts=narrowest(fit, corrected, reference),
        largest_shift=shift,
        explained=divergence,
        shape=shape.value if shape else None,
        shape_se=shape.se if shape else None,
    )


def _matched(fit: Fit, other: Fit, values: Parameters) -> Parameters:
    """Arrays of the other fit, with its components in the order of this one's."""
    sweep = fit.conditional_problem.sweep(Role.MODE)
    order = Matcher(sweep, fit.predictor.centre).orders(other.predictor.centre)
    return other.joint.reordered(values, order[0])
