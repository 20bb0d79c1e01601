"""How every plot looks, and how it becomes SVG. Nothing here outlives a `with styled()` block."""

import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import StringIO
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.markers import MarkerStyle

from emvb.arrays import Array
from emvb.report.words import shortened

#: Sizes in inches: a panel fills a phone's width or half a page's, and a wide one a whole page's.
PANEL = (4.4, 3.0)
WIDE = (9.0, 2.4)
INK, SOFT, FAINT = "#1d2329", "#56616c", "#d9dee3"


@dataclass(frozen=True)
class Look:
    """A colour, and a marker and dashes that tell series apart where colour cannot."""

    colour: str
    marker: str
    dashes: tuple[float, ...] = ()

    @property
    def line(self) -> dict[str, Any]:
        """Keywords for `Axes.plot`, for a curve."""
        return {"color": self.colour, "linestyle": (0, self.dashes) if self.dashes else "-"}

    @property
    def dot(self) -> dict[str, Any]:
        """Keywords for `Axes.plot`, for separate points."""
        return {"color": self.colour, "marker": self.marker, "linestyle": "none"}

    @property
    def dash_array(self) -> str:
        """The dashes, for a key drawn in SVG."""
        return " ".join(f"{2 * length:g}" for length in self.dashes) or "none"

    @property
    def outline(self) -> str:
        """The marker, likewise."""
        marker = MarkerStyle(self.marker)
        points = marker.get_transform().transform(marker.get_path().vertices)[:-1]
        return "M" + "L".join(f"{x:.2f} {y:.2f}" for x, y in points) + "Z"


class _Looks(dict[str, Look]):
    def __missing__(self, name: str) -> Look:
        """A method that names its family of q(z) has that family's colour and marker."""
        base, _, family = name.partition(":")
        colour, marker = _FAMILIES.get(family, ("#aa4499", "d"))
        return Look(colour, marker, (*self[base].dashes, 1, 1))


_FAMILIES = {
    "mean-field": ("#882255", "<"),
    "jaakkola-jordan": ("#882255", "<"),
    "bohning": ("#56b4e9", ">"),
    "coordinates": ("#56b4e9", ">"),
    "time": ("#999933", "h"),
}
#: Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
LOOKS = _Looks(
    {
        "em": Look("#0072b2", "o"),
        "vb": Look("#d55e00", "s", (4, 2)),
        "advi": Look("#009e73", "^", (1, 1.5)),
        "fullrank-advi": Look("#cc79a7", "D", (5, 2, 1, 2)),
        "nuts": Look("#000000", "P", (2, 3)),
        "map": Look("#56b4e9", "v", (7, 2)),
        "hard-em": Look("#e69f00", "X", (3, 1)),
        "stock-advi": Look("#8a8a8a", "p", (1, 3)),
        "vem": Look("#b8860b", "*", (6, 1.5)),
        "mcem": Look("#332288", "H", (2, 1)),
        "least-squares": Look("#8a8a8a", "X", (3, 1)),
    }
)
#: For series that are not methods, such as components: from Paul Tol's muted scheme.
PALETTE = ("#332288", "#ddcc77", "#882255", "#88ccee", "#117733", "#cc6677", "#999933", "#aa4499")

_SETTINGS = {
    "text.parse_math": False,  # A column may well be called "$ per $100".
    "svg.fonttype": "none",
    "font.family": "DejaVu Sans",
    "font.size": 9.5,
    "text.color": INK,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # Searching for a clear place would lay out every tick again.
    "axes.labelcolor": INK,
    "axes.edgecolor": SOFT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 7),
    "axes.axisbelow": True,
    "xtick.color": SOFT,
    "ytick.color": SOFT,
    "grid.color": FAINT,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "savefig.dpi": 160,
}
# Matplotlib's settings belong to the process, so only one thread at a time may borrow them.
_BORROWED = threading.RLock()


@contextmanager
def styled() -> Iterator[None]:
    """Build and save figures in here. The caller's own settings are neither used nor changed."""
    with _BORROWED, matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        # The browser draws the text, with fonts that Matplotlib may lack.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def panel(size: tuple[float, float] = PANEL) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size, layout=TightLayoutEngine(pad=0.4))
    return figure, figure.add_subplot()


def svg(figure: Figure, name: str) -> str:
    """An <svg> element to put inline. `name` keeps its ids apart from other figures' on a page."""
    buffer = StringIO()
    # Left to `savefig`, the layout would cost a whole extra drawing.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    with matplotlib.rc_context({"svg.hashsalt": ascii(name)}):
        figure.savefig(buffer, format="svg", transparent=True)
    width, height = 72 * figure.get_size_inches()
    body = buffer.getvalue().partition("</defs>")[2]
    # Text is escaped, so only real tags can match. Groups' ids would repeat in every figure.
    body = re.sub(r"\n *<", "<", re.sub(r'<g id="[^"]*"', "<g", body))
    body = re.sub(r"<text [^>]*>", _in_page_font, body)
    return f'<svg viewBox="0 0 {width:g} {height:g}">{body}'


def _in_page_font(tag: re.Match[str]) -> str:
    return re.sub(r'font-family: [^;"]*(; )?', "", tag[0])


def component_colours(labels: Array) -> Array:
    return np.array(PALETTE)[labels % len(PALETTE)]


def probability_grid(axes: Axes, table: Array, rows: Sequence[str]) -> None:
    """Probabilities (rows, components) as shaded cells, with their values if there is room."""
    count, k = table.shape
    edges = np.arange(k + 1) - 0.5, np.arange(count + 1) - 0.5
    axes.pcolormesh(*edges, table, cmap="Greys", vmin=0, vmax=1.15, rasterized=table.size > 400)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    if k > 8:
        axes.locator_params(integer=True)
    else:
        axes.set_xticks(range(k))
        for (row, column), value in np.ndenumerate(table):
            colour = "white" if value > 0.6 else INK
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour)
    if count <= 40:
        axes.set_yticks(range(count), [shortened(name, 24) for name in rows])
