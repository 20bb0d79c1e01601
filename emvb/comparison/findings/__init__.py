"""The verdict's findings. To add one, write a rule that yields it and list the rule here."""

from collections.abc import Callable, Iterator

from emvb.comparison.findings import fits, intervals, scores
from emvb.report import Finding, Results

RULES: list[Callable[[Results], Iterator[Finding]]] = [
    fits.trouble,
    fits.agreement,
    fits.identification,
    fits.components,
    fits.e_steps,
    intervals.widths,
    intervals.resampling,
    intervals.trust,
    scores.prediction,
    scores.bounds,
    scores.truth,
    scores.shortfalls,
]
