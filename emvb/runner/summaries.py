"""Averages over replicates, with their Monte Carlo error and a count of what they lack."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import stdtrit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Estimate:
    """A figure and its standard error, from `count` values. Another `missing` had no number.

    It prints to the precision that its error supports, or in any format such as `.1%`.
    """

    value: float
    se: float = math.nan
    count: int = 1
    missing: int = 0

    def exceeds(self, other: "Estimate | float" = 0.0) -> bool:
        """Whether it is above an independent figure, by a two-sided t test at 5%."""
        other = other if isinstance(other, Estimate) else Estimate(other, 0.0)
        counts = [each.count for each in (self, other) if each.count > 1]
        margin = stdtrit(min(counts, default=math.inf) - 1, 0.975) * math.hypot(self.se, other.se)
        return bool(self.value - other.value > margin)

    def differs(self, other: "Estimate | float" = 0.0) -> bool:
        other = other if isinstance(other, Estimate) else Estimate(other, 0.0)
        return self.exceeds(other) or other.exceeds(self)

    def __format__(self, style: str) -> str:
        shown = 1e-6 * abs(self.value) < self.se < math.inf
        if shown and not style:
            digits = max(0, -math.floor(math.log10(self.se / 2.5)))
            style = f",.{digits}f" if digits <= 7 and abs(self.value) < 1e9 else ".3g"
        style = f"z{style or ('.4g' if abs(self.value) < 100 else ',.6g')}"
        text = "–" if math.isnan(self.value) else f"{self.value:{style}}".replace("-", "−")
        if shown:
            # An error too small for the format reads as 1 in the last place, never as 0.
            text += " ± " + re.sub(r"^(0\.0*|)0(%?)$", r"\g<1>1\2", f"{self.se:{style}}")
        total = self.count + self.missing
        return f"{text} ({self.missing} of {total} missing)" if self.missing else text

    def __str__(self) -> str:
        return format(self)


def average(values: Any) -> Estimate:
    """The mean of independent values. NaN, as a failed cell leaves, is counted as missing."""
    numbers = np.asarray(values, dtype=float).ravel()
    known = numbers[~np.isnan(numbers)]
    count = len(known)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = known.mean() if count else math.nan
        se = known.std(ddof=1) / math.sqrt(count) if count > 1 else math.nan
    return Estimate(float(mean), float(se), count, len(numbers) - count)


def share(flags: Any) -> Estimate:
    """How often something happened. The error is Agresti and Coull's, so it is never 0."""
    found = average(flags)
    shrunk = (found.value * found.count + 2) / (found.count + 4)
    se = math.sqrt(shrunk * (1 - shrunk) / (found.count + 4))
    return Estimate(found.value, se, found.count, found.missing)


def averages(table: "pd.DataFrame", by: str | Sequence[str], values: str | Sequence[str]) -> Any:
    """An `Estimate` for each group of rows: a series for one column, and a frame for several.

    Groups keep the table's order. A column of True and False is a `share`.
    """
    import pandas as pd

    if not isinstance(values, str):
        return pd.DataFrame({name: averages(table, by, name) for name in values})
    is_flag = pd.api.types.infer_dtype(table[values], skipna=True) == "boolean"
    groups = table.groupby(by if isinstance(by, str) else list(by), sort=False, dropna=False)
    return groups[values].agg(share if is_flag else average)


def curves(axes: "Axes", table: "pd.DataFrame", x: str, y: str, by: str | None = None) -> None:
    """Draw the average of `y` against `x`, with bars of two standard errors, for each `by`."""
    import pandas as pd

    from emvb.report.plots import LOOKS, PALETTE

    table = table.dropna(subset=[x])
    numeric = pd.api.types.infer_dtype(table[x]) in ("integer", "floating")
    ticks = table[x].unique().tolist()
    groups = table.groupby(by, sort=False) if by else [(None, table)]
    for index, (name, rows) in enumerate(groups):
        look = LOOKS.get(str(name))
        plain = {"color": PALETTE[index % len(PALETTE)], "marker": "osD^vPX"[index % 7]}
        style: dict[str, Any] = look.line | {"marker": look.marker} if look else plain
        found = averages(rows, x, y)
        found = found.sort_index() if numeric else found
        means, errors = np.array([(each.value, each.se) for each in found]).T
        means[np.isinf(means)] = np.nan
        # Named settings stand in a row, with each series a little aside from the last.
        places = (
            found.index if numeric else [ticks.index(name) + 0.05 * index for name in found.index]
        )
        style |= {} if numeric else {"linestyle": "none"}
        axes.errorbar(places, means, 2 * errors, label=str(name), elinewidth=0.8, **style)
    if numeric and 0 < 8 * min(ticks) <= max(ticks):
        axes.set_xscale("log")
    if not numeric:
        axes.set_xticks(range(len(ticks)), list(map(str, ticks)))
        axes.set_xlim(-0.5, len(ticks) - 0.3)
    elif len(ticks) <= 8:
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xticks([], minor=True)
    axes.set(xlabel=x, ylabel=y)
    # Panels side by side share their series, so one key is enough.
    (handles, names), keys = axes.get_legend_handles_labels(), axes.figure.legends
    if by and not keys and axes.figure.get_constrained_layout():
        axes.figure.legend(handles, names, loc="outside upper center", ncols=min(len(names), 4))
    elif by and not (keys and names == [text.get_text() for text in keys[0].texts]):
        axes.legend()
