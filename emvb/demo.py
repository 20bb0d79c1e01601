"""The demo: two bundled cases, one with overlapping components and one with distinct ones."""

from os import PathLike
from pathlib import Path

from emvb import datasets
from emvb.comparison import Comparison, compare
from emvb.comparison.result import TITLE
from emvb.families import Gaussian
from emvb.models import Mixture
from emvb.report import page, tables

#: Each data set's title, and what is hidden in it.
CASES = {
    "heights": (
        "Student heights",
        "The heights of 200 simulated students whose sex was not recorded.",
    ),
    "faithful": (
        "Old Faithful",
        "The lengths of 272 eruptions of the geyser, and the waits between them.",
    ),
}


def run(
    out: str | PathLike[str],
    seed: int | None = 0,
    threads: int | None = None,
    progress: bool = False,
) -> dict[str, Comparison]:
    """Write each case's report into a folder under `out`, and a landing page, out/index.html."""
    model, comparisons, sections = Mixture(Gaussian(), k=2), {}, []
    for name, (title, story) in CASES.items():
        found = compare(model, datasets.path(name), seed=seed, threads=threads, progress=progress)
        found.save_report(Path(out) / name, title)
        link = page.Link(f"The full report: {title}", f"{name}/index.html")
        sections.append(
            page.Section(name, title, [story, found.verdict, tables.overview(found), link])
        )
        comparisons[name] = found
    subtitle = "A mixture of two Gaussians, fitted by each method to two data sets."
    record = {name: found.to_dict() for name, found in comparisons.items()}
    page.save(out, record, lambda: page.render(TITLE, subtitle, sections))
    return comparisons
