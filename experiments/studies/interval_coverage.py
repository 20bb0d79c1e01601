"""How often each method's 95% intervals hold the truth."""

import numpy as np
import pandas as pd

import emvb
from emvb.runner import PALETTE, averages

experiment = emvb.Experiment(
    "5. Coverage",
    question="""Do 95% intervals from EM, VB, linear response, ADVI and NUTS hold the truth 95% of
    the time?""",
    truth="""The weight and two means that made 400 rows from two unit Gaussians, with weights 0.4
    and 0.6. A replicate's coverage is the share of those three that its intervals hold.""",
)

MODEL = emvb.Mixture(emvb.Gaussian(), k=2)
OPTIONS = {
    "advi": {"verify": False, "tol": 0.1},
    "fullrank-advi": {"verify": False, "tol": 0.1},
    "nuts": {"verify": False, "draws": 400, "chains": 1, "tune": 100},
}
SEPARATIONS = [3, 6]


def three(theta):
    """The first weight and the means, with any leading axis of draws."""
    return np.concatenate(
        [np.asarray(theta["weights"])[..., :1], np.asarray(theta["means"])[..., 0]], -1
    )


def intervals(method, data, seed):
    """Wald intervals for EM and for linear response, and otherwise posterior quantiles."""
    own = "vb" if method == "linear response" else method
    fit = emvb.fit(MODEL, data, own, seed=seed, **OPTIONS.get(method, {}))
    if method == "em":
        sd = fit.standard_errors
    elif method == "linear response":
        sd = emvb.diagnose(fit, evidence=False, seed=seed).trust.linear_response
    else:
        return np.quantile(three(fit.draws()), [0.025, 0.975], axis=0)
    return three(fit.parameters) + 1.96 * np.outer([-1, 1], three(sd))


def trial(methods, separation, seed):
    truth = {"weights": [0.4, 0.6], "means": [[0], [separation]], "covariances": [[[1]], [[1]]]}
    data = MODEL.simulate(400, truth, seed=seed).data
    found = {method: intervals(method, data, seed) for method in dict.fromkeys(["em", *methods])}
    for method in methods:
        low, high = found[method]
        held = np.where(np.isnan(low), np.nan, (low <= three(truth)) & (three(truth) <= high))
        widths = (high - low) / np.diff(found["em"], axis=0)
        yield {"method": method, "coverage": held.mean(), "width / EM's": widths.mean()}


@experiment.cells(separation=SEPARATIONS, replicates=80, quick={"replicates": 8})
def approximate(separation, seed):
    return trial(["em", "vb", "linear response", "advi", "fullrank-advi"], separation, seed)


@experiment.cells(separation=SEPARATIONS, replicates=24, quick={"replicates": 1})
def sampled(separation, seed):
    """NUTS takes longer than the rest together, so it has fewer replicates."""
    return trial(["nuts"], separation, seed)


@experiment.report
def report(page, approximate, sampled):
    rows = pd.concat([approximate, sampled]).sort_values("separation", kind="stable")
    found = averages(rows, ["separation", "method"], ["coverage", "width / EM's"])
    for separation, own in found.groupby("separation"):
        own = own.droplevel("separation")
        short = [name for name, e in own["coverage"].items() if e.value + 2 * e.se < 0.95]
        each = "; ".join(f"{name} {e:.0%}" for name, e in own["coverage"].items())
        page.finding(
            f"""With means {separation} sd apart, coverage is clearly short of 95% for
            {", ".join(short) or "no method"} ({each}). VB's intervals are
            {own.iloc[:, 1]["vb"]:.0%} as wide as EM's, and linear response's
            {own.iloc[:, 1]["linear response"]:.0%}."""
        )

    caption = "Coverage and width, with two standard errors each way. The lines mark 95%, and EM."
    panels = page.figure("coverage", caption, columns=2, sharey=True)
    for axes, column, target in zip(panels, found, (0.95, 1), strict=True):
        axes.axvline(target, color="grey", linewidth=0.8)
        for index, (separation, own) in enumerate(found[column].groupby("separation")):
            values, errors = np.array([(e.value, 2 * e.se) for e in own]).T
            style = {
                "fmt": "os"[index % 2],
                "color": PALETTE[2 * index],
                "label": f"{separation} sd apart",
            }
            axes.errorbar(values, np.arange(len(own)) + 0.25 * index - 0.125, xerr=errors, **style)
        axes.set_yticks(range(len(own)), own.index.get_level_values("method"))
        axes.set_xlabel(column)
    panels[0].invert_yaxis()
    keys = panels[0].get_legend_handles_labels()
    panels[0].figure.legend(*keys, loc="outside upper center", ncols=2)
    page.table(found)
