"""From plain results to tables, plots and one self-contained HTML page.

`sections.SECTIONS` lists what the page shows. Matplotlib and Jinja are imported only by `plots`,
`page` and `sections`, so a comparison that is just printed never loads them.
"""

from emvb.report.results import Column, Estimates, Finding, Results, Tone, Verdict

__all__ = ["Column", "Estimates", "Finding", "Results", "Tone", "Verdict"]
