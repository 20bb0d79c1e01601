"""Plots of results. Each draws on axes that it is given, inside `styled()`:

with plots.styled():
    figure, axes = plots.panel()
    plots.marginal(axes, comparison, "waiting")
    figure.savefig("waiting.png")
"""

from emvb.report.plots.criteria import criterion, sheet
from emvb.report.plots.data import clusters, contours, marginal, profiles
from emvb.report.plots.figures import differences, history, intervals, ladder, staircase
from emvb.report.plots.series import decoded, smoothed, transitions
from emvb.report.plots.style import LOOKS, PALETTE, PANEL, WIDE, panel, styled, svg

__all__ = [
    "LOOKS",
    "PALETTE",
    "PANEL",
    "WIDE",
    "clusters",
    "contours",
    "criterion",
    "decoded",
    "differences",
    "history",
    "intervals",
    "ladder",
    "marginal",
    "panel",
    "profiles",
    "sheet",
    "smoothed",
    "staircase",
    "styled",
    "svg",
    "transitions",
]
