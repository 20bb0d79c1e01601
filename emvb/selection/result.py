"""`Selection`: what `select` returns."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emvb.bounds.marginal import Evidence
from emvb.frozen import plain
from emvb.held_out import Score
from emvb.models import Model
from emvb.problem import Problem
from emvb.results import Fit
from emvb.tables import Grid, Tabulated, nats, some

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: Each criterion's heading, and the sign that makes a higher value better.
CRITERIA = {
    "bic": ("BIC", -1),
    "aic": ("AIC", -1),
    "icl": ("ICL", -1),
    "elbo": ("ELBO", 1),
    "held_out": ("held-out", 1),
    "log_evidence": ("evidence", 1),
}


def size_of(model: Model) -> int:
    return model.options["k"]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One model. A criterion is None where it does not exist, and `notes` say why."""

    model: Model
    em: Fit | None
    vb: Fit | None
    icl: float | None
    score: Score | None
    evidence: Evidence | None
    notes: tuple[str, ...]

    @property
    def covariance(self) -> str | None:
        return self.model.options.get("covariance")

    @property
    def figures(self) -> dict[str, float | None]:
        em = self.em if self.em and self.em.usable else None
        truth = self.evidence if self.evidence and self.evidence.reliable else None
        total = self.score.total.value if self.score else math.nan
        return {
            "log_likelihood": em.log_likelihood if em else None,
            "bic": em.bic if em else None,
            "aic": em.aic if em else None,
            "icl": self.icl,
            "elbo": self.vb.elbo if self.vb and self.vb.usable else None,
            "held_out": None if math.isnan(total) else total,
            "log_evidence": truth.log_evidence if truth else None,
            "log_evidence_se": truth.log_evidence_se if truth else None,
        }

    @property
    def name(self) -> dict[str, Any]:
        return {"k": size_of(self.model), "covariance": self.covariance}


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Tabulated):
    """The `candidates`, and the `best` of them by each criterion."""

    problem: Problem
    candidates: tuple[Candidate, ...]
    notes: tuple[str, ...]

    @cached_property
    def best(self) -> dict[str, Candidate]:
        chosen = {}
        for key, (_, sign) in CRITERIA.items():
            values = {each: each.figures[key] for each in self.candidates}
            known = {
                each: sign * v for each, v in values.items() if v is not None and v > -math.inf
            }
            # The one candidate that has a figure has beaten nothing.
            if len(known) > (key == "log_evidence" and len(values) > 1):
                chosen[key] = max(known, key=known.__getitem__)
        return chosen

    def label(self, candidate: Candidate) -> str:
        several = len({each.covariance for each in self.candidates}) > 1
        return f"k = {size_of(candidate.model)}" + (f" ({candidate.covariance})" if several else "")

    @property
    def verdict(self) -> list[str]:
        """Which model each criterion prefers, and whether the ELBO misleads."""
        voters: dict[str, list[str]] = {}
        for key, candidate in self.best.items():
            voters.setdefault(self.label(candidate), []).append(CRITERIA[key][0])
        lines = [f"{label} is best by {', '.join(names)}." for label, names in voters.items()]
        truth, bound = self.best.get("log_evidence"), self.best.get("elbo")
        if truth and bound and truth.evidence:
            lines.append(self._elbo_against_evidence(bound, truth, truth.evidence))
        return lines or ["No candidate gave a usable fit."]

    def _elbo_against_evidence(self, bound: Candidate, truth: Candidate, top: Evidence) -> str:
        unknown = [each for each in self.candidates if each.figures["log_evidence"] is None]
        caveat = (
            f" The evidence is not known for {'; '.join(map(self.label, unknown))}."
            if unknown
            else ""
        )
        if bound.vb and bound.vb.objective.target != top.target:
            caveat += f" The ELBO bounds {bound.vb.objective.target}, not {top.target}."
        if bound is truth:
            return f"The ELBO chooses as the evidence does.{caveat}"
        choice = f"The ELBO would choose differently from the evidence: {self.label(bound)}"
        if bound.evidence is None or bound in unknown:
            return f"{choice}.{caveat}"
        lead = top.log_evidence - bound.evidence.log_evidence
        error = math.hypot(top.log_evidence_se, bound.evidence.log_evidence_se)
        doubt = "" if lead > 2 * error else ", which is within its error"
        return f"{choice}, where the evidence is {nats(lead, error)} nats lower{doubt}.{caveat}"

    def to_dict(self) -> dict[str, Any]:
        rows = []
        for each in self.candidates:
            row = each.name | {"n_parameters": each.em.n_parameters if each.em else None}
            row |= {"status": each.em.status if each.em else "failed"} | each.figures
            rows.append(row | {"held_out_se": self._paired_error(each), "notes": each.notes})
        best = {key: candidate.name for key, candidate in self.best.items()}
        data = self.problem.data
        record = {"n": data.n, "columns": data.columns, "candidates": rows, "best": best}
        return plain(record | {"verdict": self.verdict, "notes": self.notes})

    def _paired_error(self, candidate: Candidate) -> float | None:
        """The standard error of the held-out difference from the best candidate."""
        top = self.best.get("held_out")
        return (
            candidate.score.minus(top.score).se if top and top.score and candidate.score else None
        )

    def grid(self) -> Grid:
        rows = []
        for each in self.candidates:
            figures = each.figures
            errors = {
                "held_out": self._paired_error(each),
                "log_evidence": figures["log_evidence_se"],
            }
            cells = [
                nats(figures[key], errors.get(key)) + (" *" if self.best.get(key) is each else "  ")
                for key in self.best
            ]
            rows.append((self.label(each), nats(figures["log_likelihood"]), *cells))
        header = ("model", "ln p(x; θ)", *(CRITERIA[key][0] for key in self.best))
        model, data = self.problem.model, self.problem.data
        columns, family = some(data.columns), model.options.get("family")
        name = f"{model.name} ({family})" if family else model.name
        above = [f"{name}; n = {data.n:,.10g}; columns: {columns}"]
        key = "* marks the best."
        if "held_out" in self.best:
            key += " Held-out errors are of the difference from the best."
        notes = [f"{self.label(each)}: {note}" for each in self.candidates for note in each.notes]
        return Grid(header, rows, above, [*self.notes, *notes], below=[key, *self.verdict])

    def _curves(self, key: str) -> dict[str, list[tuple[int, float | None]]]:
        curves: dict[str, list[tuple[int, float | None]]] = {}
        for each in self.candidates:
            curves.setdefault(each.covariance or "", []).append(
                (size_of(each.model), each.figures[key])
            )
        return curves

    def _panels(self) -> dict[str, Any]:
        from emvb.report.plots import criterion

        return {
            CRITERIA[key][0]: partial(
                criterion, title=CRITERIA[key][0], sign=CRITERIA[key][1], curves=self._curves(key)
            )
            for key in self.best
        }

    def plot(self) -> "Figure":
        """A Matplotlib figure with one panel for each criterion."""
        from emvb.report.plots import sheet

        return sheet(list(self._panels().values()))

    def save_report(self, folder: str | PathLike[str]) -> Path:
        """Write index.html and results.json into a folder, and return the page's path."""
        from emvb.report import page

        grid, panels = self.grid(), [page.Plot(*panel) for panel in self._panels().items()]
        table = replace(grid, above=(), below=grid.below[:1])
        gallery = page.Gallery(panels, "Each criterion against k. The ring marks its choice.")
        sections = [page.Section("criteria", "Criteria", [*self.verdict, table, gallery])]
        return page.save(
            folder,
            self.to_dict(),
            lambda: page.render("How many components?", grid.above[0], sections),
        )
