"""The page that an experiment's report function writes on."""

import re
from dataclasses import dataclass, field
from inspect import cleandoc
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from emvb.errors import InputError
from emvb.report.plots import LOOKS, PALETTE
from emvb.tables import number

__all__ = ["LOOKS", "PALETTE", "Page", "escaped"]

_PANEL = (3.7, 2.9)
_MOST_ROWS = 200


@dataclass(eq=False)
class Page:
    """Findings, which go at the top, and then text, tables and figures in the order given."""

    findings: list[str] = field(default_factory=list)
    blocks: list[str] = field(default_factory=list)
    figures: dict[str, Figure] = field(default_factory=dict)

    def finding(self, text: str) -> None:
        """One conclusion, in Markdown. The first also stands in the index."""
        self.findings.append(" ".join(text.split()))

    def heading(self, text: str) -> None:
        self.blocks.append(f"## {text}")

    def text(self, markdown: str) -> None:
        self.blocks.append(cleandoc(markdown))

    def table(self, table: pd.DataFrame | pd.Series, caption: str = "") -> None:
        """A frame, with its index if that is named. Cells may be `Estimate`s."""
        frame = table.to_frame() if isinstance(table, pd.Series) else table
        frame = frame.reset_index(drop=not any(frame.index.names))
        header = [" ".join(map(str, c)) if isinstance(c, tuple) else c for c in frame.columns]
        rows = [header, ["---"] * len(header), *frame.head(_MOST_ROWS).astype(object).to_numpy()]
        lines = [f"| {' | '.join(map(_cell, row))} |" for row in rows]
        self.blocks += [cleandoc(caption)] * bool(caption) + ["\n".join(lines)]
        if len(frame) > _MOST_ROWS:
            self.text(f"These are the first {_MOST_ROWS} rows of {len(frame):,}.")

    def figure(
        self, name: str, caption: str, columns: int = 1, rows: int = 1, **options: Any
    ) -> Any:
        """Axes to draw on, as from `Figure.subplots`. They are saved as `name`.png."""
        if not re.fullmatch(r"[\w-]+", name) or name in self.figures:
            raise InputError(f"a figure needs a name of its own, of letters and digits: {name!r}")
        size = max(columns, 1.5) * _PANEL[0], rows * _PANEL[1]
        self.figures[name] = Figure(figsize=size, layout="constrained")
        self.blocks += [f"![{name}]({name}.png)", " ".join(caption.split())]
        return self.figures[name].subplots(rows, columns, **options)


def escaped(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"([\\`*|<$]|\](?=\()|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def _cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return number(float(value)).replace("-", "−")
    return "–" if value is None else escaped(str(value))
