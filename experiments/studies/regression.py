"""Least squares, EM and VB with a kernel on each point, after Tzikas, Likas and Galatsanos."""

import numpy as np
import pandas as pd

import emvb
from emvb.runner import average, averages

experiment = emvb.Experiment(
    "6. Regression three ways",
    question="""With as many kernels as points, how do least squares, one shared precision and one
    precision a weight recover a signal that is flat in parts, and one that is not?""",
    truth="""The signal, seen at 50 even steps from −10 to 10 through noise of variance 0.04. Each
    point has a Gaussian kernel of sd 1. The error is the mean squared distance from the signal.""",
)

X, GRID = np.linspace(-10, 10, 50), np.linspace(-10, 10, 197)
SIGNALS = {
    "flat in parts": lambda x: np.where(np.abs(x) < np.pi, np.sin(x) * (1 + np.cos(x)), 0),
    "smooth": lambda x: np.sin(0.9 * x) + 0.5 * np.cos(0.4 * x),
}
WAYS = {
    "least squares": ("none", "em"),
    "EM, one precision": ("shared", "em"),
    "EM, one a weight": ("each", "em"),
    "VB, one a weight": ("each", "vb"),
}


def regress(way, y):
    precisions, method = way
    model = emvb.Regression("y ~ x", precisions=precisions, kernel="gaussian", width=1.0)
    return emvb.fit(model, pd.DataFrame({"x": X, "y": y}), method)


@experiment.cells(signal=SIGNALS, way=WAYS, paired="way", replicates=100, quick={"replicates": 20})
def errors(signal, way, rng):
    fit = regress(way, signal(X) + 0.2 * rng.standard_normal(len(X)))
    at, between = ((fit.predict(pd.DataFrame({"x": x})) - signal(x)) ** 2 for x in (X, GRID))
    return {
        "error": at.mean(),
        "error between points": between.mean(),
        "noise variance": float(fit.parameters["noise_variance"]),
        "kernels in use": float(fit.parameters.get("weights_in_use", len(X))),
    }


@experiment.cells(signal=SIGNALS, way=WAYS, paired="way", replicates=5)
def example(signal, way, rng):
    y = signal(X) + 0.2 * rng.standard_normal(len(X))
    yield {"x": X, "seen": y}
    yield {"x": GRID, "fitted": regress(way, y).predict(pd.DataFrame({"x": GRID}))}


@experiment.report
def report(page, errors, example):
    columns = ["error", "error between points", "noise variance", "kernels in use"]
    found = averages(errors, ["signal", "way"], columns)
    squares, shared, each, sparse = WAYS
    for signal, rows in errors.groupby("signal", sort=False):
        paired, own = (
            rows.pivot(index="replicate", columns="way", values="error"),
            found.loc[signal],
        )
        gain = average(paired[shared] - paired[sparse])
        verdict = "ties with" if not gain.differs() else "beats" if gain.value > 0 else "loses to"
        page.finding(
            f"""On the signal that is {signal}, sparse VB {verdict} one shared precision: their
            errors are {own["error"][sparse]} and {own["error"][shared]}, a paired gain of {gain}.
            VB keeps {own["kernels in use"][sparse]} of the 50 kernels. EM with a precision for each
            keeps {own["kernels in use"][each]}, and its error is {own["error"][each]}."""
        )
    plain = errors[errors["way"] == squares]
    error = average(plain["error"])
    page.finding(
        f"""Least squares {"fits" if error.value > 0.02 else "removes"} most of the noise: its error
        is {error} against a noise variance of 0.04, which it puts at
        {average(plain["noise variance"])}."""
    )

    caption = (
        "Fits to several data sets, and the points of the first. The dashed line is the truth."
    )
    panels = page.figure("fits", caption, len(SIGNALS), len(WAYS), sharex=True, sharey=True)
    panels[0, 0].figure.set_figheight(8)
    for axes, ((signal, way), rows) in zip(
        panels.T.flat, example.groupby(["signal", "way"], sort=False), strict=True
    ):
        axes.plot(X, rows["seen"][: len(X)], ".", color="grey")
        for _, one in rows.groupby("replicate"):
            axes.plot(one["x"], one["fitted"], color="#0072b2", linewidth=0.8, alpha=0.7)
        axes.plot(GRID, SIGNALS[signal](GRID), "k--", linewidth=1.1)
        axes.set(title=f"{way}: {signal}", ylim=(-2.2, 2.2))
    page.table(found)
