"""Small tables for terminals and notebooks. Every cell is text, whatever it looks like."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from io import StringIO


def number(value: float | None, sd: float = math.nan) -> str:
    """Four significant digits, or as many more as it takes to resolve `sd`; a dash for nothing."""
    if value is None or math.isnan(value):
        return "–"
    digits = 4
    if value and math.isfinite(value):
        resolution = min(sd / 10, 1) if sd > 0 else 1
        digits = min(max(4, math.floor(math.log10(abs(value) / resolution)) + 1), 12)
    return f"{value:.{digits}g}"


def nats(value: float | None, se: float | None = None, digits: int = 2) -> str:
    """A total with its standard error, if it has one; a dash for nothing."""
    if value is None or math.isnan(value):
        return "–"
    if math.isinf(value):
        return "−∞" if value < 0 else "∞"
    style = f"z,.{digits}f" if abs(value) < 1e12 else ".3g"
    if not (se and 10 ** -(digits + 2) < se < math.inf):
        return f"{value:{style}}"
    return f"{value:{style}} ± {se:{style if se >= 10**-digits else '.1g'}}"


@dataclass(frozen=True)
class Grid:
    """A table, with lines above and below it, and notes. Its first `left` columns are words."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    above: Sequence[str] = ()
    notes: Sequence[str] = ()
    left: int = 1
    below: Sequence[str] = ()

    @property
    def _after(self) -> list[str]:
        return [*self.below, *(f"Note: {note}" for note in self.notes)]

    def text(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table

        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(self.header):
            table.add_column(name, justify="left" if index < self.left else "right")
        for row in self.rows:
            table.add_row(*row)
        buffer = StringIO()
        plain = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
        Console(file=buffer, width=400, color_system=None, **plain).print(table)  # type: ignore[arg-type]
        body = "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
        parts = ("\n".join(self.above), body if self.rows else "", "\n".join(self._after))
        return "\n\n".join(part for part in parts if part)

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            sides = ["left"] * self.left + ["right"] * len(cells)
            each = zip(sides, map(escape, cells), strict=False)
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:{s}">{c}</{tag}>' for s, c in each)
                + "</tr>"
            )

        body = "".join(row("td", cells) for cells in self.rows)
        table = f"<table><thead>{row('th', self.header)}</thead><tbody>{body}</tbody></table>"
        above = "<br>".join(map(escape, self.above))
        notes = "".join(f"<p>{escape(line)}</p>" for line in self._after)
        return f"<div><p>{above}</p>{table if self.rows else ''}{notes}</div>"


class Tabulated(ABC):
    """A result that shows itself as a table, in a terminal and in a notebook."""

    @abstractmethod
    def grid(self) -> Grid: ...

    def __repr__(self) -> str:
        return self.grid().text()

    def _repr_html_(self) -> str:
        return self.grid().html()


def counted(count: float, noun: str) -> str:
    """Such as "1 row" or "2,000 rows"."""
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int = 30) -> str:
    """The first names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" * (len(names) > most))
