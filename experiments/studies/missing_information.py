"""One matrix sets EM's speed, VB's narrowness and the ELBO's gap."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, special, stats

import emvb
from emvb.runner import averages, curves

experiment = emvb.Experiment(
    "3. Missing information",
    question="""With R the matrix of missing-information fractions, is EM's rate R's top eigenvalue,
    are VB's variance ratios the eigenvalues of I − R, and is the ELBO's gap −½ ln det(I − R) plus
    label symmetry?""",
    truth="""EM's own iterates, `emvb.evidence`, and the posterior covariance by importance sampling
    from SciPy's densities. Copying the counts raises n and leaves R as it is.""",
)


class Case(NamedTuple):
    """`build(copies)` gives a spec and a table; `free(θ)` picks the parameters (draws, p)."""

    build: Callable
    free: Callable
    log_posterior: Callable


LINKAGE = np.array([125, 18, 20, 34])
NOTICES = emvb.datasets.load("death_notices")


def split_cell(copies):
    """The classical form: cell 1, of probability ½ + t/4, is split into its two terms.

    Component 0 is the ½, and component 1 tosses a coin of bias t and a fair one. The last row,
    whose label is known, pins component 0's first coin to heads.
    """
    coins = emvb.Product({"a": emvb.Bernoulli(), "b": emvb.Bernoulli()}, names=("a", "b"))
    model = emvb.Mixture(coins, k=2, fixed={"weights": [0.5, 0.5], "b.probabilities": [[1], [0.5]]})
    rows = {"a": [1, 0, 0, 1, 1], "b": [1, 0, 1, 0, 1], "label": [-1, -1, -1, -1, 0]}
    table = pd.DataFrame(rows | {"count": [*(copies * LINKAGE), 1e8]})
    return emvb.Spec(model, weights="count", labels="label"), table


def two_urns(copies):
    """The same likelihood with more hidden: the cells at t = 1 and at t = 0, mixed by t."""
    urns = {"probabilities": [[[0.75, 0, 0, 0.25]], [[0.5, 0.25, 0.25, 0]]]}
    table = pd.DataFrame({"cell": list("ABCD"), "count": copies * LINKAGE})
    return emvb.Spec(emvb.Mixture(emvb.Categorical(), k=2, fixed=urns), weights="count"), table


def notices(copies):
    model = emvb.Mixture(emvb.Poisson(), k=2, prior={"shape": 1.0, "rate": 0.1})
    return emvb.Spec(model, weights="days"), NOTICES.assign(days=copies * NOTICES["days"])


def linkage_posterior(t, copies):
    cells = np.hstack([2 + t, 1 - t, 1 - t, t]) / 4
    return copies * np.log(cells.clip(1e-300)) @ LINKAGE


def notices_posterior(theta, copies):
    weight, low, high = theta.T[..., None]
    first, second = (stats.poisson.pmf(NOTICES["deaths"].to_numpy(), rate) for rate in (low, high))
    chances = np.where(
        (weight > 0) & (weight < 1) & (low < high), weight * first + (1 - weight) * second, 0
    )
    logs = np.log(np.nan_to_num(chances).clip(1e-300))
    return copies * logs @ NOTICES["days"].to_numpy() - 0.1 * (low + high).ravel()


CASES = {
    "linkage": Case(split_cell, lambda p: p["a.probabilities"][:, 1], linkage_posterior),
    "linkage, two urns": Case(two_urns, lambda p: p["weights"][:, :1], linkage_posterior),
    "death notices": Case(
        notices, lambda p: np.hstack([p["weights"][:, :1], p["rates"][..., 0]]), notices_posterior
    ),
}


def posterior_covariance(case, copies, draws, rng):
    """Importance sampling from a t distribution that is refitted, starting from some draws."""
    mean, covariance = draws.mean(axis=0), 25 * np.atleast_2d(np.cov(draws.T))
    for _ in range(5):
        proposal = stats.multivariate_t(mean, covariance, df=4, seed=rng)
        points = proposal.rvs(20_000).reshape(20_000, -1)
        weights = special.softmax(case.log_posterior(points, copies) - proposal.logpdf(points))
        mean, covariance = weights @ points, np.atleast_2d(np.cov(points.T, aweights=weights))
    return covariance


def observed_rate(case, spec, table, near):
    """The ratio of successive steps of plain EM, from a θ near its limit."""
    em, theta, path = emvb.EM(spec, table), near, []
    while len(path) < 3 or (len(path) < 60 and np.linalg.norm(path[-1] - path[-2]) > 1e-8):
        theta = em.m_step(em.e_step(theta), theta)
        path.append(case.free({name: value[None] for name, value in theta.items()}))
    return np.linalg.norm(path[-1] - path[-2]) / np.linalg.norm(path[-2] - path[-3])


@experiment.cells(case=CASES, copies=[1, 10, 100], replicates=5, quick={"copies": [1, 100]})
def identities(case, copies, seed, rng):
    spec, table = case.build(copies)
    em, vb = (
        emvb.fit(spec, table, method, seed=seed)
        for method in ("map" if spec.labels else "em", "vb")
    )
    draws = case.free(vb.draws(20_000))
    truth = posterior_covariance(case, copies, draws, rng)
    fractions = em.information.missing_fractions[: len(truth)]
    evidence = emvb.evidence(spec, table, seed=seed, target_se=0.005, budget=2, sensitivity=False)
    gap = emvb.diagnose(vb, evidence=evidence, seed=seed).gap
    return {
        "direction": range(len(truth)),
        "R": fractions,
        "variance ratio": linalg.eigvalsh(np.atleast_2d(np.cov(draws.T)), truth),
        "rate": observed_rate(case, spec, table, vb.parameters),
        "gap": gap.total.value,
        "predicted gap": gap.symmetry.value - np.log1p(-fractions).sum() / 2,
    }


@experiment.report
def report(page, identities):
    rows = identities.assign(**{"1 − R": 1 - identities["R"]})
    rows["ratio / (1 − R)"] = rows["variance ratio"] / rows["1 − R"]
    rows["gap − predicted"] = rows["gap"] - rows["predicted gap"]
    top = rows[rows["direction"].fillna(0) == 0]
    most = rows["copies"].max()
    large = top[top["copies"] == most]

    ratios = averages(rows[rows["copies"] == most], ["case", "direction"], "ratio / (1 − R)")
    gaps = averages(large, "case", "gap − predicted")
    ratio, gap = max(ratios, key=lambda e: abs(e.value - 1)), max(gaps, key=lambda e: abs(e.value))
    rate = (large["rate"] - large["R"]).abs().max()
    holds = rate < 0.002 and abs(ratio.value - 1) < 0.05 and abs(gap.value) < 0.05
    page.finding(
        f"""At large n, {"all three identities hold" if holds else "not every identity holds"}. With
        {most} copies of the counts, EM's rate is within {rate:.1g} of R's top eigenvalue; VB's
        variance ratios are at worst {ratio} times those of I − R; and the gap is at worst {gap}
        nats from its prediction."""
    )
    own = top[top["copies"] == 1]
    found = averages(own, "case", ["R", "rate", "1 − R", "variance ratio", "predicted gap", "gap"])
    deaths, first, second = (found.loc[name] for name in ("death notices", *list(CASES)[:2]))
    page.finding(
        f"""The death notices hide {deaths["R"].value:.2%} of the information in one direction. EM
        needs {-np.log(10) / np.log(deaths["rate"].value):.0f} iterations for each digit, and VB's
        variance there is {deaths["variance ratio"]} of the posterior's, against a predicted
        {deaths["1 − R"].value:.2g}."""
    )
    differ = abs(first["R"].value - second["R"].value) > 0.01
    page.finding(
        f"""For one likelihood, R {"depends on" if differ else "ignores"} the latents. The linkage
        counts have R = {first["R"].value:.4f} in their classical form and {second["R"].value:.4f}
        as two urns, and VB's gaps are {first["gap"]} and {second["gap"]} nats."""
    )
    exact = ["R", "rate", "1 − R"]
    found[exact] = found[exact].map(lambda estimate: estimate.value)
    page.table(found, "The real counts, in the direction with the most missing information.")

    left, right = page.figure(
        "identities", "Both predictions, as the counts are copied.", columns=2
    )
    curves(left, top, "copies", "ratio / (1 − R)", by="case")
    curves(right, top, "copies", "gap − predicted", by="case")
    left.axhline(1, color="grey", linewidth=0.8)
    right.axhline(0, color="grey", linewidth=0.8)
    left.set_ylabel("VB's variance ratio / (1 − R)")
    right.set_ylabel("gap − predicted (nats)")
