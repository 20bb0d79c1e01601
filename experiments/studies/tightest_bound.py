"""A bound's height says little about where its maximum is, after Turner and Sahani."""

import numpy as np
import pandas as pd
from scipy.special import expit

import emvb
from emvb.runner import average, averages, curves

experiment = emvb.Experiment(
    "9. The tightest bound is not the least biased",
    question="Does the family of q(z) with the highest bound also give the best estimate of θ?",
    truth="""Exact EM on the same data: by the Kalman smoother, or by adaptive quadrature. A *gap*
    is the maximum of ln p(x; θ) less that of the bound, and a *bias* is the estimate less exact
    EM's.""",
)

CHAINS = {"over time": "time", "over coordinates": "coordinates", "over both": "mean-field"}
LOGISTIC = {"Gaussian q": "gaussian", "Jaakkola–Jordan": "jaakkola-jordan", "Böhning": "bohning"}


def against_exact(model, data, families, estimate):
    exact = emvb.fit(model, data)
    for name, family in families.items():
        fit = emvb.fit(model, data, f"vem:{family}")
        gap, bias = exact.log_likelihood - fit.elbo, estimate(fit) - estimate(exact)
        yield {"family": name, "gap": gap, "bias": bias}


@experiment.cells(
    learned={"noise variance": "observation_variances", "persistence": "transition"},
    persistence=[0.2, 0.5, 0.7, 0.9],
    replicates=16,
    quick={"persistence": [0.2, 0.9], "replicates": 4},
)
def chains(learned, persistence, seed):
    """Two AR(1) states of unit variance, in two outputs that mix them. One block is learned."""
    truth = {
        "initial_mean": [0, 0],
        "initial_covariance": np.eye(2),
        "drift": [0, 0],
        "transition": persistence * np.eye(2),
        "state_covariance": (1 - persistence**2) * np.eye(2),
        "offsets": [0, 0],
        "loadings": [[1, 0.6], [0.6, 1]],
        "observation_variances": [0.4, 0.4],
    }
    data = emvb.StateSpace(k=2).simulate(300, truth, seed=seed).data
    model = emvb.StateSpace(k=2, fixed={n: value for n, value in truth.items() if n != learned})

    def estimate(fit):
        value = fit.parameters[learned]
        return (value if value.ndim == 1 else np.diag(value)).mean()

    return against_exact(model, data, CHAINS, estimate)


@experiment.cells(sd=[0.5, 1, 2, 3], replicates=20, quick={"sd": [1, 3], "replicates": 4})
def logistic(sd, rng):
    """60 groups of 8 binary outcomes, with one predictor and a random intercept."""
    group, x = np.arange(480) // 8, rng.standard_normal(480)
    y = rng.random(480) < expit(x + sd * rng.standard_normal(60)[group])
    data = pd.DataFrame({"y": y.astype(int), "x": x, "group": group})
    model = emvb.Mixed("y ~ x + (1 | group)", family="bernoulli")
    return against_exact(model, data, LOGISTIC, lambda fit: fit.parameters["random_effect_sd"][0])


def upsets(table, setting):
    """For each setting: the tightest family, the least biased, and how much less it is biased."""
    for key, rows in table.dropna(subset="family").groupby(setting, sort=False):
        wide = rows.pivot(index="replicate", columns="family", values=["gap", "bias"])
        signed = wide["bias"] * np.sign(wide["bias"].mean())
        tightest, fairest = wide["gap"].mean().idxmin(), signed.mean().idxmin()
        yield key, tightest, fairest, average(signed[tightest] - signed[fairest])


@experiment.report
def report(page, chains, logistic):
    setting = ["learned", "persistence"]
    found, ranked = (
        averages(chains, [*setting, "family"], ["gap", "bias"]),
        list(upsets(chains, setting)),
    )
    clear = [each for each in ranked if each[-1].exceeds()]
    text = f"""In the state-space model, a looser bound is clearly less biased than the tightest in
        {len(clear)} of {len(ranked)} settings."""
    if clear:
        key, tightest, fairest, _ = max(clear, key=lambda each: each[-1].value / each[-1].se)
        first, second = found.loc[(*key, tightest)], found.loc[(*key, fairest)]
        text += f""" The clearest is learning the {key[0]} with a true persistence of {key[1]:g}:
            the q factorised {tightest} has a gap of {first["gap"]} nats and a bias of
            {first["bias"]}; factorised {fairest}, the gap is {second["gap"]} and the bias
            {second["bias"]}."""
    page.finding(text)
    caption = (
        "Two AR(1) states over 300 steps, by how q is factorised. Above, the gap; below, the bias."
    )
    panels = page.figure("chains", caption, columns=2, rows=2, sharex=True)
    for (top, bottom), (learned, rows) in zip(
        panels.T, chains.groupby("learned", sort=False), strict=True
    ):
        curves(top, rows, "persistence", "gap", by="family")
        curves(bottom, rows, "persistence", "bias", by="family")
        bottom.axhline(0, color="grey", linewidth=0.8)
        bottom.set_xlabel("true persistence")
        top.set(title=f"Learning the {learned}", xlabel="", ylabel="gap (nats)")
    page.table(found.unstack(sort=False))

    found, ranked = (
        averages(logistic, ["sd", "family"], ["gap", "bias"]),
        list(upsets(logistic, "sd")),
    )
    upset = sum(each[-1].exceeds() for each in ranked)
    largest = found.loc[logistic["sd"].max()]
    page.finding(
        f"""Among the logistic bounds, a looser one is clearly less biased in {upset} of
        {len(ranked)} settings. At a group sd of {logistic["sd"].max():g}, the estimates differ from
        quadrature's by {", ".join(f"{e} ({name})" for name, e in largest["bias"].items())}, with
        gaps of {", ".join(map(str, largest["gap"]))} nats."""
    )
    left, right = page.figure("logistic", "A random intercept for 60 groups of 8.", columns=2)
    curves(left, logistic, "sd", "gap", by="family")
    curves(right, logistic, "sd", "bias", by="family")
    left.set(xlabel="true sd of the groups", ylabel="gap (nats)")
    right.set(xlabel="true sd of the groups", ylabel="bias in that sd")
    page.table(found.unstack(sort=False))
