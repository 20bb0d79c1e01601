"""Cheap criteria for the number of components, against the evidence."""

import emvb
from emvb.runner import PALETTE, Estimate, average, averages, share

experiment = emvb.Experiment(
    "8. Choosing k",
    question="""Do BIC, Cheeseman–Stutz and the ELBO choose the k that the evidence does, and if
    not, why?""",
    truth="""`emvb.evidence`, under a stated prior. The simulated sets have 100 rows from three unit
    Gaussians that are 3.5 sd apart. The prior favours components narrower than those, and a spare
    one can share a cluster with another.""",
)

CRITERIA = {
    "BIC": "BIC",
    "Cheeseman–Stutz": "Cheeseman–Stutz",
    "ELBO": "ELBO",
    "ELBO + symmetry": "ELBO with symmetry",
}
PARTS = ["factorisation", "symmetry", "shape"]
REAL = {
    "galaxies": (
        emvb.datasets.load("galaxies"),
        {"mean": 20, "mean_precision": 0.05, "degrees_of_freedom": 3, "scale": 6},
    ),
    "Old Faithful": (
        emvb.datasets.load("faithful"),
        {"mean": [3.5, 70], "mean_precision": 0.1, "degrees_of_freedom": 4, "scale": [0.5, 100]},
    ),
}


def criteria(data, prior, k, seed, **effort):
    """Each criterion on the scale of ln p(x), and the parts of the ELBO's gap."""
    model = emvb.Mixture(emvb.Gaussian(), k, prior=prior)
    evidence = emvb.evidence(model, data, seed=seed, sensitivity=False, **effort)
    found = emvb.diagnose(emvb.fit(model, data, "vb", seed=seed), evidence=evidence, seed=seed)
    ladder = {rung.name: rung.value for rung in found.ladder}
    return {
        "evidence": evidence.log_evidence,
        "se": evidence.log_evidence_se,
        "reliable": found.evidence.reliable,
        **{name: ladder.get(rung) for name, rung in CRITERIA.items()},
        **{part: getattr(getattr(found.gap, part), "value", None) for part in PARTS},
    }


@experiment.cells(data=REAL, k=range(1, 6), quick={"data": ["galaxies"], "k": [2, 3, 4]})
def real(data, k, seed):
    return criteria(*data, k, seed, target_se=0.07, budget=8)


@experiment.cells(k=range(1, 6), paired="k", replicates=12, quick={"k": [2, 3]})
def simulated(k, seed, rng):
    data = 3.5 * rng.integers(-1, 2, 100) + rng.standard_normal(100)
    prior = {"mean": 0, "mean_precision": 0.1, "degrees_of_freedom": 4, "scale": 2}
    return criteria(data, prior, k, seed, target_se=0.1, budget=2)


def choices(rows, by):
    """The k that each criterion prefers. A set that lacks any k has no choice."""
    scores = rows.set_index("k").groupby(by, sort=False)[["evidence", *CRITERIA]]
    return scores.agg(lambda own: own.idxmax() if own.notna().all() else None)


@experiment.report
def report(page, real, simulated):
    picks = choices(simulated, "replicate")
    agree = {
        name: share(picks[name].eq(picks["evidence"]).where(picks[name].notna()))
        for name in CRITERIA
    }
    fewer = average(picks["evidence"] - picks["ELBO"])
    page.finding(
        f"""In simulations, the share of choices that match the evidence's is
        {", ".join(f"{e:.0%} for {name}" for name, e in agree.items())}. The ELBO
        {"leans" if fewer.exceeds() else "does not clearly lean"} to fewer components:
        the evidence takes {fewer} more. The true k was chosen {share(picks["evidence"] == 3):.0%}
        of the time by the evidence, and {share(picks["ELBO"] == 3):.0%} by the ELBO."""
    )
    gains = simulated.pivot(index="replicate", columns="k", values="evidence")
    gains = gains.reindex(columns=range(1, 6)).diff(axis="columns")
    third, fourth, fifth = (average(gains[k]) for k in (3, 4, 5))
    is_one_sided = third.exceeds() and not Estimate(0.0, 0.0).exceeds(fourth)
    page.finding(
        f"""In those simulations the third component adds {third} nats to the evidence, the fourth
        {fourth} and the fifth {fifth}."""
        + " So the evidence rules out too few components, but not one too many." * is_one_sided
    )
    for name, picked in choices(real, "data").astype("Int64").iterrows():
        rows = real[real["data"] == name].set_index("k")
        best, own = rows.loc[picked["evidence"]], rows.loc[picked["ELBO"]]
        gaps = [Estimate(row["evidence"] - row["ELBO"], row["se"]) for row in (own, best)]
        close = rows.index[
            rows["evidence"] > best["evidence"] - 2 * (best["se"] ** 2 + rows["se"] ** 2) ** 0.5
        ]
        parts = best[PARTS].astype(float)
        rivals = "".join(f" (within error of k = {k})" for k in close if k != picked["evidence"])
        page.finding(
            f"""For {name}, the evidence chooses k = {picked["evidence"]}{rivals};
            {", ".join(f"{criterion} {picked[criterion]}" for criterion in CRITERIA)}. The ELBO's
            gap is {gaps[0]:.2f} nats at its own choice and {gaps[1]:.2f} at the evidence's, where
            the largest part is {parts.idxmax() if parts.notna().all() else "not known"}."""
        )
    doubtful = (~real["reliable"].eq(True)).sum() + (~simulated["reliable"].eq(True)).sum()
    if doubtful:
        page.finding(
            f"{doubtful} of the evidences were not reliable. They are used, but give no gap."
        )

    sets = dict(list(real.groupby("data", sort=False))) | {"simulated, on average": simulated}
    caption = "Above, each criterion. Below, the three parts of the evidence less the ELBO."
    panels = page.figure("criteria", caption, columns=len(sets), rows=2, squeeze=False)
    for (top, bottom), (name, rows) in zip(panels.T, sets.items(), strict=True):
        means = rows.groupby("k")[["evidence", *CRITERIA, *PARTS]].mean()
        means[["evidence", *CRITERIA]] -= means["evidence"].max()
        means[["evidence", *CRITERIA]].plot(
            ax=top, style=["o-", "s--", "^:", "D-.", "v--"], color=["black", *PALETTE], legend=False
        )
        top.set(title=name, ylim=(-25, 5), xticks=means.index, ylabel="nats from the best evidence")
        means[PARTS].plot.bar(ax=bottom, stacked=True, color=PALETTE[3:], rot=0, legend=False)
        bottom.set_ylabel("gap (nats)")
    panels[0, -1].legend(fontsize="small")
    panels[1, -1].legend()
    shown = real.assign(evidence=list(map(Estimate, real["evidence"], real["se"])))
    shown[list(CRITERIA)] = shown[list(CRITERIA)].map(lambda value: f"{Estimate(value):.2f}")
    page.table(
        shown[["data", "k", "evidence", *CRITERIA, *PARTS]].round(2), "The real data, in nats."
    )
    page.table(averages(simulated, "k", PARTS), "The gap's parts in the simulations.")
