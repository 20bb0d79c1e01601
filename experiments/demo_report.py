"""Write the demo's reports to reports/demo/, and the README's figure beside them."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import emvb
from emvb.report import plots

OUT = Path(__file__).resolve().parents[1] / "reports" / "demo"


def draw(comparisons: Mapping[str, emvb.Comparison], path: Path) -> None:
    """For each case, the fitted densities and the intervals of its first parameters."""
    heights, faithful = comparisons["heights"], comparisons["faithful"]
    with plots.styled():
        figure = Figure(figsize=(10, 6.8), layout="constrained")
        (top_left, top_right), (bottom_left, bottom_right) = figure.subplots(2, 2)
        plots.marginal(top_left, heights, "height")
        plots.intervals(top_right, heights, range(1, 6))
        plots.contours(bottom_left, faithful, ["eruptions", "waiting"])
        plots.intervals(bottom_right, faithful, range(1, 6))
        top_left.set_title("Student heights")
        bottom_left.set_title("Old Faithful")
        for axes in (top_right, bottom_right):
            axes.set_title("95% intervals")
        looks = {name: plots.LOOKS[name] for name in faithful.fits}
        keys = [Line2D([], [], marker=look.marker, **look.line) for look in looks.values()]
        figure.legend(keys, looks, loc="outside upper center", ncols=len(keys), handlelength=4)
        figure.savefig(path)


if __name__ == "__main__":
    draw(emvb.demo.run(OUT, progress=True), OUT / "figure.png")
    print(f"Wrote {OUT / 'index.html'}")
