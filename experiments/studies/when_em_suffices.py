"""Where a point estimate predicts as well as a posterior."""

import numpy as np
from scipy import special, stats

import emvb
from emvb.runner import average, averages, curves, share

experiment = emvb.Experiment(
    "4. When does EM suffice?",
    question="""Over sample size, dimension and separation, when does EM predict new rows as well as
    MAP, VB and ADVI, and how often does it collapse?""",
    truth="""An equal mixture of two unit Gaussians. The loss is the true log density less the
    fitted one, in nats a row, on 3,000 fresh rows: an estimate of the KL divergence.""",
)

MODEL = emvb.Mixture(emvb.Gaussian(), k=2)
OPTIONS = {"em": {}, "map": {}, "vb": {}, "advi": {"verify": False, "tol": 0.3, "budget": 1}}
#: EM suffices if its loss exceeds VB's by less than this many nats a row.
ENOUGH = 0.01


def simulate(n, d, separation, rng):
    """Rows, and their true log densities."""
    means = np.outer([-0.5, 0.5], np.full(d, separation / np.sqrt(d)))
    rows = means[rng.integers(2, size=n)] + rng.standard_normal((n, d))
    parts = [stats.multivariate_normal(mean).logpdf(rows) for mean in means]
    return rows, special.logsumexp(parts, axis=0, b=0.5)


@experiment.cells(
    d=[1, 3, 8],
    separation=[2, 6],
    n=[20, 60, 200, 2000],
    replicates=6,
    quick={"d": [1, 3], "separation": [6], "n": [20, 2000], "replicates": 3},
)
def losses(d, separation, n, seed, rng):
    (train, _), (test, truth) = simulate(n, d, separation, rng), simulate(3000, d, separation, rng)
    for method, options in OPTIONS.items():
        fit = emvb.fit(MODEL, train, method, seed=seed, **options)
        yield {
            "method": method,
            "rows a parameter": n / fit.n_parameters,
            "usable": fit.usable,
            "loss": truth.mean() - fit.score(test) / len(test) if fit.usable else None,
            "collapsed starts": fit.starts.degenerate / fit.starts.tried if fit.starts else None,
        }


@experiment.report
def report(page, losses):
    setting = ["d", "separation", "n"]
    keys = [*setting, "rows a parameter", "replicate"]
    wide = losses.dropna(subset="method").pivot(index=keys, columns="method", values="loss")
    excess = wide.sub(wide["vb"], axis=0).reset_index()
    by_rows = averages(excess, ["rows a parameter", *setting], "em").sort_index()
    short = [rows for (rows, *_), e in by_rows.items() if e.missing or e.value > ENOUGH]
    line = max(short, default=0)
    above, below = (excess[(excess["rows a parameter"] > line) == side] for side in (True, False))
    if len(above):
        page.finding(
            f"""EM suffices in every setting with {above["rows a parameter"].min():.0f} or more rows
            for each parameter: there it loses {average(above["em"])} nats a row against VB."""
        )
    else:
        page.finding(f"EM loses over {ENOUGH} nats a row to VB even with the most rows tried.")
    if len(below):
        few = excess[excess["rows a parameter"] < 5]
        em, prior, advi = (average(few[method]) for method in ("em", "map", "advi"))
        page.finding(
            f"""With under 5 rows a parameter, the median loss against VB is
            {few["em"].median():.2f} nats a row for EM (mean {em}), {few["map"].median():.2f} for
            MAP (mean {prior}) and {few["advi"].median():.2f} for ADVI (mean {advi}). So a prior
            {"helps" if average(few["em"] - few["map"]).exceeds() else "does not clearly help"}, and
            averaging over θ {"helps further" if prior.exceeds() else "adds nothing clear"}."""
        )
    starts = averages(losses[losses["method"] == "em"], setting, "collapsed starts")
    (d, separation, n), worst = max(starts.items(), key=lambda pair: pair[1].value)
    others = losses[losses["method"].isin(["map", "vb"])]["collapsed starts"]
    page.finding(
        f"""EM's starts collapse most at d = {d}, n = {n} and separation {separation}: {worst:.0%}
        of them. Those are set aside, and {share(losses.query("method == 'em'")["usable"]):.0%} of
        EM's fits were usable. With a prior, {average(others):.1%} of starts collapsed."""
    )

    shape = losses["d"].nunique(), losses["separation"].nunique()
    caption = (
        "Loss on fresh rows. The grey line is p / 2n, the large-sample loss with p parameters."
    )
    panels = page.figure("loss", caption, *shape, squeeze=False, sharey=True)
    for axes, ((separation, d), rows) in zip(
        panels.flat, losses.groupby(["separation", "d"]), strict=True
    ):
        curves(axes, rows, "n", "loss", by="method")
        axes.plot(rows["n"], 0.5 / rows["rows a parameter"], color="grey", linewidth=0.8)
        axes.set(yscale="log", title=f"d = {d}, means {separation} sd apart", ylabel="nats a row")
    table = averages(losses, [*setting, "method"], "loss").unstack()[list(OPTIONS)]
    page.table(
        table.join(starts), "Loss in nats a row, and the share of EM's starts that collapsed."
    )
