"""`Evidence`: ln p(x), its error, and whether to believe them."""

from dataclasses import dataclass, field, fields
from typing import Any

from emvb.arrays import Parameters
from emvb.bounds.marginal.replicates import Draws
from emvb.bounds.marginal.sensitivity import Variation
from emvb.frozen import plain
from emvb.tables import Grid, Tabulated


@dataclass(frozen=True)
class Opinion:
    """Another route's estimate, and whether it is within four joint standard errors."""

    method: str
    log_evidence: float
    log_evidence_se: float
    agrees: bool


@dataclass(frozen=True, eq=False, repr=False)
class Evidence(Tabulated):
    """The marginal likelihood in nats, with every constant and every relabelling counted.

    Attributes:
        log_evidence_se: The Monte Carlo error: 0 for an exact route.
        method: The route, named as `explain` names it if it is exact.
        target: "ln p(x)", or that given the estimates of any point blocks, which are in `held`.
        notes: Why the estimate is not `reliable`, and anything else that its reader should know.
        lower_bound: The bound that the estimate was checked against, if any.
        prior_follows_scale: Whether some default prior was derived from the data's own scale.
        sensitivity: The evidence with the default hyperparameters made narrower and wider.
        draws: Weighted draws from the whole posterior, every relabelling alike, in the coordinates
            of `problem.holding(held).density()`.
        subject: The fingerprint of the model and the data.
    """

    model: str
    n: float
    log_evidence: float
    log_evidence_se: float
    method: str
    reliable: bool
    target: str
    notes: tuple[str, ...]
    second_opinion: Opinion | None
    lower_bound: float | None
    prior_follows_scale: bool
    sensitivity: tuple[Variation, ...]
    held: Parameters
    draws: Draws | None = field(metadata={"exported": False})
    subject: tuple[Any, ...] = field(metadata={"exported": False})

    def to_dict(self) -> dict[str, Any]:
        names = [each.name for each in fields(self) if each.metadata.get("exported", True)]
        return {name: plain(getattr(self, name)) for name in names}

    def grid(self) -> Grid:
        def row(label: str, found: Any, change: str = "") -> tuple[str, ...]:
            value, error = found.log_evidence, found.log_evidence_se
            figures = (f"{value:.3f}", f"{error:.2g}") if error else (f"{value:.6f}", "exact")
            return label, found.method, *figures, change

        rows = [row("evidence", self)]
        if self.second_opinion:
            gap = self.second_opinion.log_evidence - self.log_evidence
            rows.append(row("second opinion", self.second_opinion, f"{gap:+.3f}"))
        below = [] if self.reliable else ["This estimate is not reliable."]
        if self.prior_follows_scale:
            below.append("The default prior follows the data's scale, and so does this figure.")
        for each in self.sensitivity:
            label = f"{each.prior} prior{'' if each.reliable else ' (not reliable)'}"
            rows.append(row(label, each, f"{each.change:+.3f}"))
            changes = ", ".join(f"{key} × {factor:g}" for key, factor in each.factors.items())
            below.append(f"The {each.prior} prior has {changes}.")
        header = ("", "route", self.target, "se", "difference")
        above = [f"{self.model}; n = {self.n:,.10g}"]
        return Grid(header, rows, above, self.notes, left=2, below=below)
