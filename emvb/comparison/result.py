"""`Comparison`: what `compare` returns."""

from dataclasses import dataclass, replace
from functools import cached_property
from html import escape
from os import PathLike
from pathlib import Path
from textwrap import TextWrapper
from typing import Any

from emvb.comparison.verdict import judge
from emvb.frozen import plain
from emvb.inference.loop import FAILED
from emvb.report import Results, Verdict, tables
from emvb.report.words import sentence
from emvb.tables import Grid

TITLE = "EM or variational Bayes?"
_PARAMETERS_SHOWN = 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Results):
    """The result of `emvb.compare`. Its attributes are described in `Results`."""

    @cached_property
    def verdict(self) -> Verdict:
        """What this run shows, in plain words."""
        return judge(self)

    def to_dict(self) -> dict[str, Any]:
        """The comparison as strict JSON values: what results.json holds."""
        failed = {
            name: {"method": name, "status": FAILED, "error": error}
            for name, error in self.errors.items()
        }
        data = self.problem.data
        record = {"model": self.problem.model.options, "n": data.n, "columns": data.columns}
        record |= {"verdict": self.verdict, "fits": {**self.fits, **failed}}
        own = ("left_out", "explain", "evidence", "held_out", "estimates", "staircase", "notes")
        record |= {"diagnoses": self.diagnoses, "biases": self.biases}
        return plain(record | {name: getattr(self, name) for name in (*own, "seed", "versions")})

    def to_html(self, title: str = TITLE) -> str:
        """The report: one page that needs no other file."""
        from emvb.report.sections import report

        return report(self, self.verdict, title)

    def save_report(self, folder: str | PathLike[str], title: str = TITLE) -> Path:
        """Write index.html and results.json into a folder, and return the page's path."""
        from emvb.report.page import save

        return save(folder, self.to_dict(), lambda: self.to_html(title))

    @property
    def _overview(self) -> Grid:
        return replace(tables.overview(self), above=[self.subject])

    def __repr__(self) -> str:
        overview = self._overview
        notes = [*overview.below, *(f"Note: {sentence(note)}" for note in overview.notes)]
        lines = [*notes, "", *str(self.verdict).splitlines()]
        wrapper = TextWrapper(100, subsequent_indent="  ", break_on_hyphens=False)
        table = replace(overview, below=(), notes=()).text()
        return "\n".join([table, "", *map(wrapper.fill, lines)])

    def _repr_html_(self) -> str:
        findings = "".join(
            f"<li><b>{escape(finding.topic)}.</b> {escape(finding.text)}</li>"
            for finding in self.verdict.findings
        )
        estimates = tables.estimates(self, _PARAMETERS_SHOWN, intervals=False)
        verdict = f"<p><b>{escape(self.verdict.headline)}</b></p><ul>{findings}</ul>"
        return f"<div>{verdict}{self._overview.html()}{estimates.html()}</div>"
