"""Every bound for every q, and whether a bad q can be told from a good one without the truth."""

import functools

import numpy as np
import pandas as pd

import emvb
from emvb.runner import LOOKS, average, averages, share

experiment = emvb.Experiment(
    "10. The ladder of bounds",
    question="""How much of the gap does each tighter bound close, how does stock ADVI compare with
    emvb's, and do the diagnostics notice a bad approximation?""",
    truth="""`emvb.evidence`, under the default priors. A q is *bad* if, after allowing for
    relabelling, it is more than a nat of KL divergence from the posterior.""",
)

CASES = {
    "Old Faithful, k = 2": ("faithful", 2),
    "heights, k = 2": ("heights", 2),
    "galaxies, k = 3": ("galaxies", 3),
    "galaxies, k = 5": ("galaxies", 5),
}
#: A name for each rung, and how it starts in `emvb.diagnose`.
RUNGS = {
    "ELBO": "ELBO",
    "with symmetry": "ELBO with symmetry",
    "Rényi": "Rényi",
    "thermodynamic": "thermodynamic",
    "importance-weighted": "importance",
    "EUBO": "EUBO",
    "CUBO": "CUBO",
}
LOWER, UPPER = list(RUNGS)[:-2], list(RUNGS)[-2:]
ALARMS = ["not converged", "Pareto k over 0.7", "narrower than linear response", "any of the three"]


@functools.cache
def problem(name, k):
    model, data = emvb.Mixture(emvb.Gaussian(), k), emvb.datasets.load(name)
    return model, data, emvb.evidence(model, data, sensitivity=False, budget=10)


def climb(case, method, seed):
    model, data, evidence = problem(*case)
    fit = emvb.fit(model, data, method, seed=seed, verify=False)
    found = emvb.diagnose(fit, evidence=evidence, seed=seed)
    narrowest = found.trust.against_response
    alarms = [
        fit.status != "converged",
        found.pareto_k > 0.7,
        not narrowest or narrowest.ratio < 0.8,
    ]
    return {
        **{name: evidence.log_evidence - found[rung].value for name, rung in RUNGS.items()},
        "evidence's se": evidence.log_evidence_se,
        "KL": found.gap.shape and found.gap.shape.value,
        **dict(zip(ALARMS, [*alarms, any(alarms)], strict=True)),
        "seconds": fit.timings.fit,
    }


@experiment.cells(
    case=CASES,
    method=["vb", "advi", "fullrank-advi"],
    replicates=3,
    quick={"case": list(CASES)[:2]},
)
def ours(case, method, seed):
    return climb(case, method, seed)


@experiment.cells(
    case=dict(list(CASES.items())[:3]),
    method=["stock-advi"],
    replicates=2,
    quick={"case": list(CASES)[:1], "replicates": 1},
)
def stock(case, method, seed):
    """`pm.fit` with every default."""
    return climb(case, method, seed)


@experiment.report
def report(page, ours, stock):
    rows = pd.concat([ours, stock])
    gaps = averages(rows, ["case", "method"], [*RUNGS, "KL", "seconds"])
    elbo = gaps["ELBO"]
    each = [
        f"{elbo[case, 'stock-advi']} against {elbo[case, 'advi']} for {case}"
        for case in stock["case"].unique()
    ]
    means = rows.pivot_table("ELBO", "case", "method").dropna()
    behind = (means["stock-advi"] > means["advi"] + 1).sum()
    page.finding(
        f"""Stock ADVI ends over a nat behind emvb's, which has the same family, in {behind} of
        {len(means)} cases. Their gaps in nats are {"; ".join(each)}."""
    )
    left = {name: average(ours[name]) for name in LOWER}
    best = min(left, key=lambda name: left[name].value)
    closed = averages(ours.assign(closed=1 - ours[best] / ours["ELBO"]), "case", "closed")
    page.finding(
        f"""For emvb's own fits, the tightest rung is the {best} bound. The share of the ELBO's gap
        that it closes is {"; ".join(f"{e:.0%} for {case}" for case, e in closed.items())}."""
    )
    slack = 0.1 + 2 * rows["evidence's se"]
    under = [f"{name} in {(rows[name] > slack).sum()}" for name in UPPER]
    page.finding(
        f"""Of {len(rows)} fits, a lower bound was clearly above the evidence in
        {rows[LOWER].lt(-slack, axis=0).any(axis=1).sum()}. The estimates of upper bounds were
        clearly below it: {" and ".join(under)}."""
    )
    known = rows.dropna(subset="KL")
    bad, good = known[known["KL"] > 1], known[known["KL"] <= 1]
    caught = {name: (int(bad[name].sum()), int(good[name].sum())) for name in ALARMS}
    page.finding(
        f"""Without the evidence, some alarm rang for {caught[ALARMS[-1]][0]} of the {len(bad)} bad
        fits, and for {caught[ALARMS[-1]][1]} of the {len(good)} good ones. Pareto k alone rang for
        {caught[ALARMS[1]][0]} and {caught[ALARMS[1]][1]}."""
    )

    cases = rows.groupby("case", sort=False)
    caption = "How far each bound lies below ln p(x). The scale is linear within a nat of it."
    panels = page.figure("ladder", caption, 2, -(-len(cases) // 2), sharex=True, sharey=True)
    for axes, (case, own) in zip(panels.flat, cases, strict=False):
        for method, gap in own.groupby("method", sort=False)[list(RUNGS)].mean().iterrows():
            look = LOOKS[method]
            axes.plot(gap, list(RUNGS), label=method, marker=look.marker, **look.line)
        axes.set_xscale("symlog", linthresh=1)
        axes.axvline(0, color="grey", linewidth=0.8)
        axes.set(title=case, xlabel="gap (nats)")
    panels.flat[0].figure.legend(
        *panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4
    )
    error = np.nanmax(rows["evidence's se"])
    page.table(gaps, f"Gaps in nats. They share the evidence's own error, at most {error:.2f}.")
    rates = {"bad fits": bad, "good fits": good}
    table = pd.DataFrame({kind: {a: share(own[a]) for a in ALARMS} for kind, own in rates.items()})
    page.table(table.rename_axis("alarm").map("{:.0%}".format), "How often each alarm rang.")
