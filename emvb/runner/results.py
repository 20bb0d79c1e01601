"""What a run found, as tidy tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from emvb.runner.experiment import Experiment
from emvb.runner.schedule import Completed


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """
    Attributes:
        page: The report, with `results.parquet` and the figures beside it.
        findings: The report's conclusions.
        report_error: Why the experiment's own report function gave way to the default, if it did.
    """

    experiment: Experiment
    completed: Sequence[Completed]
    page: Path
    quick: bool
    seed: int
    findings: Sequence[str] = ()
    report_error: str | None = None

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Each function's rows. A cell that failed has one, with its `failure` and no figures."""
        return {part.grid.name: _table(part) for part in self.completed}

    @cached_property
    def table(self) -> pd.DataFrame:
        """All the rows, with the function's name in `grid`, as in `results.parquet`."""
        whole = pd.concat(self.tables, names=["grid"]).reset_index(0).reset_index(drop=True)
        for name in whole.columns[whole.dtypes == "object"]:
            if pd.api.types.infer_dtype(whole[name], skipna=True) in ("mixed", "mixed-integer"):
                whole[name] = whole[name].map(str, na_action="ignore")
        return whole

    @cached_property
    def failures(self) -> list[dict[str, Any]]:
        return [
            {"grid": part.grid.name, **cell._asdict(), "error": found.error, "trace": found.trace}
            for part in self.completed
            for cell, found in zip(part.cells, part.outcomes, strict=True)
            if found.error is not None
        ]

    @property
    def cells(self) -> int:
        return sum(len(part.cells) for part in self.completed)

    @property
    def reused(self) -> int:
        return sum(part.reused for part in self.completed)

    @property
    def seconds(self) -> float:
        """The time spent inside cells, in this run or the one that made them."""
        return sum(outcome.seconds for part in self.completed for outcome in part.outcomes)

    @property
    def ok(self) -> bool:
        return not self.failures and self.report_error is None

    def to_dict(self) -> dict[str, Any]:
        from emvb.frozen import plain

        names = ("quick", "seed", "cells", "reused", "seconds", "findings", "failures")
        about = {"name": self.page.parent.name, "title": self.experiment.title}
        own = {name: getattr(self, name) for name in (*names, "report_error")}
        return plain(about | own | {"report": str(self.page)})

    def __repr__(self) -> str:
        counts = f"{self.cells:,} cells, {self.reused:,} reused, {len(self.failures):,} failed"
        errors = list(dict.fromkeys(failure["error"] for failure in self.failures))
        lines = [f"{self.experiment.title}: {counts}", *(f"- {text}" for text in self.findings)]
        lines += [f"Failed: {error}" for error in errors[:5]]
        lines += [f"The report function failed: {self.report_error}"] * bool(self.report_error)
        return "\n".join([*lines, f"Report: {self.page}"])


def _table(part: Completed) -> pd.DataFrame:
    rows, notes = [], []
    for cell, outcome in zip(part.cells, part.outcomes, strict=True):
        own = cell.labels | {"replicate": cell.replicate, "seed": cell.seed}
        for row in outcome.rows or [{}]:
            rows.append(own | row)
            notes.append((outcome.error, outcome.warnings))
    return pd.DataFrame(rows).join(
        pd.DataFrame(notes, columns=["failure", "warnings"], dtype="str")
    )
