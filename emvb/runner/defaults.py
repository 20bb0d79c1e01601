"""The reports of experiments that do not write their own."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from emvb.runner.experiment import RESERVED, Grid
from emvb.runner.page import Page, escaped
from emvb.runner.summaries import average, averages, curves

_MOST_COLUMNS, _MOST_PANELS, _MOST_SERIES = 12, 6, 8
_NUMBERS = ("integer", "floating")
_CAPTION = "Means and their standard errors."


def summarise(page: Page, grid: Grid, table: pd.DataFrame) -> None:
    """Every numeric column, averaged at each setting."""
    kinds = {name: pd.api.types.infer_dtype(table[name], skipna=True) for name in table}
    own = [name for name in table if name not in (*grid.axes, *RESERVED)]
    values = [name for name in own if kinds[name] in (*_NUMBERS, "boolean")][:_MOST_COLUMNS]
    if not values:
        return
    # Text that tells one cell's rows apart, such as a method's name, is a setting too.
    several = table.duplicated([*grid.axes, "replicate"]).any()
    by = _varying(table, [*grid.axes, *(n for n in own if several and kinds[n] == "string")])
    page.heading(escaped(grid.name))
    page.table(averages(table.assign(grid=grid.name), by or "grid", values), _CAPTION)
    _plot(page, grid.name, table, sorted(by, key=lambda name: kinds[name] not in _NUMBERS), values)


def summarise_fits(page: Page, grid: Grid, table: pd.DataFrame) -> None:
    """For each source of data: how the fits went, and which predicts best at the largest size."""
    table = table.dropna(axis="columns", how="all")
    figures = ("converged", "held_out", "log_likelihood", "elbo", "iterations", "seconds")
    values = [name for name in figures if name in table]
    sizes = ["n"] * ("n" in table)
    for number, (source, rows) in enumerate(table.groupby("data", sort=False) if values else ()):
        page.heading(escaped(str(source)))
        by = [*sizes, "model", "method"]
        page.table(_figures(rows.sort_values(sizes, kind="stable"), by, values), _CAPTION)
        shown = [name for name in ("held_out", "seconds") if name in values]
        _plot(page, f"fits-{number + 1}", rows, _varying(rows, by), shown)
        if "held_out" in values:
            _rank(page, str(source), rows[rows["n"] == rows["n"].max()] if sizes else rows)


def _figures(rows: pd.DataFrame, by: list[str], values: Sequence[str]) -> pd.DataFrame:
    """A figure that a method never has, such as EM's ELBO, is blank and not counted as missing."""
    found = averages(rows, by, values)
    sound = np.array([each.value > 0 for each in found["converged"]])
    for name in found.columns.intersection(["log_likelihood", "elbo"]):
        found.loc[sound & [not each.count for each in found[name]], name] = None
    found["converged"] = [
        f"{each.value * each.count:.0f} of {each.count + each.missing}" if each.count else "–"
        for each in found["converged"]
    ]
    return found


def _rank(page: Page, source: str, rows: pd.DataFrame) -> None:
    scores = rows.pivot(index="replicate", columns=["model", "method"], values="held_out")
    # A fit that lacks some scores must not win on the others.
    whole = scores.dropna(axis="columns").mean().sort_values(ascending=False, kind="stable").index
    if len(whole) < 2:
        return
    if rows["scored"].nunique() > 1:
        page.finding(
            f"""On {escaped(source)}, the models hold out different rows or predict different
            columns, so their scores are not ranked."""
        )
        return
    lead = average(scores[whole[0]] - scores[whole[1]])
    first, second = (escaped(f"{model} by {method}") for model, method in whole[:2])
    size = f" at n = {rows['n'].max():,}" if "n" in rows else ""
    if lead.count == 1:
        verdict = "in one replicate, which gives no Monte Carlo error"
    elif lead.se <= 1e-6 * lead.value:
        verdict = "in every replicate alike, which says nothing of other data"
    else:
        verdict = f"which is {'beyond' if lead.exceeds() else 'not clear of'} Monte Carlo error"
    lacking = scores.shape[1] - len(whole)
    page.finding(
        f"""On {escaped(source)}{size}, {first} predicts best. Its lead over {second} is {lead} nats
        an observation, {verdict}.
        {f"Not ranked, for lack of scores: {lacking}." if lacking else ""}"""
    )


def _varying(table: pd.DataFrame, names: Sequence[str]) -> list[str]:
    return [name for name in names if table[name].nunique(dropna=False) > 1]


def _plot(
    page: Page, name: str, table: pd.DataFrame, by: Sequence[str], values: Sequence[str]
) -> None:
    """A panel for each value against the first setting, with a series for the other settings."""
    series = [", ".join(map(str, row)) for row in table[by[1:]].astype(object).to_numpy()]
    shown = [value for value in values if table[value].nunique() > 1][:_MOST_PANELS]
    if not by or not shown or len(set(series)) > _MOST_SERIES:
        return
    shape = min(len(shown), 3), -(-len(shown) // 3)
    caption = "Bars span two standard errors each way."
    panels = list(page.figure(name, caption, *shape, squeeze=False).flat)
    for axes, value in zip(panels, shown, strict=False):
        curves(axes, table.assign(grid=series), by[0], value, "grid" if by[1:] else None)
    for axes in panels[len(shown) :]:
        axes.remove()
