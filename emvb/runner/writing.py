"""The folder of results: for each experiment a table, figures and a page; and an index of all."""

import inspect
import json
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

import matplotlib
import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure

from emvb.data.atomic import replacing
from emvb.errors import InputError, describe
from emvb.report.plots import styled
from emvb.runner.defaults import summarise
from emvb.runner.page import Page, escaped
from emvb.runner.results import Results
from emvb.runner.worker import own_trace

#: Git hosts show a file of this name when its folder is opened.
PAGE = "README.md"
_SUMMARY = "summary.json"
_MARK = "<!-- Written by `emvb run`, which overwrites it. -->"
_DPI = 120


def prepare(out: Path, names: list[str]) -> Path:
    """Make the folders, unless that would overwrite somebody's page. Returns the one for cells."""
    try:
        for folder in (out, *(out / name for name in names)):
            if (folder / PAGE).exists() and _MARK.encode() not in (folder / PAGE).read_bytes():
                raise InputError(f"{folder / PAGE} is not emvb's to overwrite; choose another out")
            folder.mkdir(parents=True, exist_ok=True)
        (kept := out / ".cells").mkdir(exist_ok=True)
        (kept / ".gitignore").write_text("*\n")
    except OSError as error:
        raise InputError(f"cannot write in {out}: {error.strerror}") from error
    return kept


def write(results: Results) -> Results:
    """Write one experiment's files. Returns the results with what its report found."""
    folder = results.page.parent
    with replacing(folder / "results.parquet") as path:
        results.table.to_parquet(path, compression="zstd", index=False)
    for name in _summary(folder).get("figures", []):
        (folder / f"{Path(name).name}.png").unlink(missing_ok=True)
    try:
        page = _drawn(results, results.experiment.reporter)
    except Exception as error:  # The cells may have taken hours, so they still get a page.
        results = replace(results, report_error=f"{describe(error)}\n{own_trace(error)}")
        page = _drawn(results, None)
    results = replace(results, findings=tuple(page.findings))
    _write_text(results.page, "\n\n".join([*_sections(results, page), _MARK]))
    about = {"question": " ".join(results.experiment.question.split()), "figures": [*page.figures]}
    lasting = {k: v for k, v in results.to_dict().items() if k not in ("report", "reused")}
    _write_text(folder / _SUMMARY, json.dumps(lasting | about, indent=1, ensure_ascii=False))
    return results


@styled()
def _drawn(results: Results, reporter: Any) -> Page:
    page = Page()
    if reporter is None:
        for part in results.completed:
            own = results.experiment.summaries.get(part.grid.name, summarise)
            own(page, part.grid, results.tables[part.grid.name])
    else:
        wanted = list(inspect.signature(reporter).parameters)[1:]
        tables = {name: t.copy() for name, t in results.tables.items() if name in wanted}
        matplotlib.rcParams["text.parse_math"] = True  # These labels are the author's own.
        with redirect_stdout(sys.stderr):
            reporter(page, **tables)
    for name, figure in page.figures.items():
        with replacing(results.page.with_name(f"{name}.png")) as path:
            _plain_ticks(figure)
            figure.savefig(path, dpi=_DPI, metadata={"Software": None})
    return page


def _plain_ticks(figure: Figure) -> None:
    """On logarithmic axes, 0.01 and not a power of ten."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_formatter(), ticker.LogFormatter):
            axis.set_major_formatter(lambda value, _: f"{value:g}".replace("-", "−"))
            axis.set_minor_formatter(ticker.NullFormatter())
            low, high = sorted(axis.get_view_interval())
            if axis.get_scale() == "log" and high < 100 * low:
                axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))


def _sections(results: Results, page: Page) -> Iterator[str]:
    experiment, failures = results.experiment, results.failures
    yield f"# {escaped(experiment.title)}"
    if results.quick:
        yield "> This is a quick run, on a smaller grid. Do not rely on its figures."
    if failures:
        yield (
            f"> **{len(failures):,} of {results.cells:,} cells failed**, so averages over the rest "
            "may be biased. They are [listed below](#failed-cells)."
        )
    if results.report_error:
        yield "> **The report function failed**, so this is the default report."
        yield _verbatim(results.report_error)
    for name, text in (("Question", experiment.question), ("Ground truth", experiment.truth)):
        if text:
            yield f"**{name}.** {inspect.cleandoc(text)}"
    if page.findings:
        yield from ("## Findings", "\n".join(f"- {text}" for text in page.findings))
    yield from page.blocks
    yield from _troubles(results).blocks
    yield (
        f"---\n\nA figure after ± is one Monte Carlo standard error. {results.cells:,} cells took "
        f"{results.seconds:,.0f} s in all, with seed {results.seed} and emvb {version('emvb')}. "
        "Their rows are in [results.parquet](results.parquet)."
    )


def _troubles(results: Results) -> Page:
    page = Page()
    if results.failures:
        failed = pd.DataFrame(results.failures)
        failed["setting"] = [
            ", ".join(f"{k} = {v}" for k, v in d.items()) for d in failed["labels"]
        ]
        groups = failed.groupby(["grid", "setting", "error"], sort=False)
        page.heading("Failed cells")
        page.table(groups["seed"].agg(cells="size", first_seed="first"))
        for failure in failed.dropna(subset="trace").drop_duplicates("trace").head(5).itertuples():
            page.blocks.append(_verbatim(f"{failure.trace}\n{failure.error}"))
    said = [o.warnings for part in results.completed for o in part.outcomes if o.warnings]
    if said:
        page.text(f"The table's `warnings` column has entries for {len(said):,} of the cells.")
    return page


def _verbatim(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.strip().splitlines())


def write_index(out: Path) -> Path:
    """List every experiment that has results in the folder, and any other report there."""
    folders = sorted(path for path in out.iterdir() if path.is_dir())
    found = [(summary, folder) for folder in folders if (summary := _summary(folder))]
    blocks = ["# Reports"]
    for summary, folder in sorted(found, key=lambda pair: _natural(pair[0]["title"])):
        blocks.append(f"## [{escaped(summary['title'])}]({quote(folder.name)}/{PAGE})")
        blocks += [summary["question"], *(f"**Finding.** {t}" for t in summary["findings"][:1])]
        failed = len(summary["failures"])
        flags = {
            "This was a quick run.": summary["quick"],
            f"**{failed:,} of {summary['cells']:,} cells failed.**": failed,
            "**Its report function failed.**": summary["report_error"],
        }
        blocks.append(" ".join(text for text, holds in flags.items() if holds))
    if others := [folder.name for folder in folders if (folder / "index.html").is_file()]:
        links = [f"- [{escaped(name)}]({quote(name)}/index.html)" for name in others]
        blocks += ["## Other reports", "\n".join(links)]
    _write_text(out / PAGE, "\n\n".join([*filter(None, blocks), _MARK]))
    return out / PAGE


def _summary(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        summary = json.loads((folder / _SUMMARY).read_text("utf-8"))
        if isinstance(summary, dict) and {"findings", "report_error"} <= summary.keys():
            return summary
    return {}


def _natural(title: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", title)]


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(f"{text}\n", "utf-8")
