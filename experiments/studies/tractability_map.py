"""Where p(z | x; θ) can be computed, what it costs there, and what going without it loses."""

import time
import warnings

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

import emvb
from emvb.runner import LOOKS, average, averages, curves

experiment = emvb.Experiment(
    "1. The tractability map",
    question="""For each model, what does p(z | x; θ) cost as the problem grows, where does exact EM
    stop being affordable, and what do variational and Monte Carlo E-steps lose on either side?""",
    truth="""Processor time on one core; exact EM on the same data wherever it is affordable; and
    the parameters that made the data.""",
)

#: Iterations that are predicted to take longer than this are not timed.
MOST_SECONDS = 0.2
#: The most seconds that the map shows.
TOP = 1e3


def series(rows, columns, rng):
    """Rows with enough structure for a few iterations of any model."""
    sources = np.sign(np.sin(np.arange(rows)[:, None] * rng.uniform(0.02, 0.2, 4)))
    return sources @ rng.standard_normal((4, columns)) + rng.standard_normal((rows, columns))


def grouped(rows, slopes, rng, family="gaussian"):
    """Groups of 10 rows, each with its own intercept and slopes."""
    x, group = rng.standard_normal((rows, slopes)), np.arange(rows) // 10
    y = x.sum(axis=1) + rng.standard_normal(rows // 10)[group] + rng.logistic(size=rows)
    data = pd.DataFrame(x).add_prefix("x").assign(g=group, y=y if family == "gaussian" else y > 0)
    terms = " + ".join(["1", *data.columns[:slopes]])
    return emvb.Mixed(f"y ~ {terms} + ({terms} | g)", family=family), data


def crossed(rows, items, rng, sd=1.0):
    """People who each answer every item, with a random effect for both."""
    person, item = np.divmod(np.arange(rows), items)
    effects = sd * rng.standard_normal(rows)[person] + rng.standard_normal(items)[item]
    data = pd.DataFrame({"y": rng.random(rows) < expit(effects), "person": person, "item": item})
    return emvb.Mixed("y ~ 1 + (1 | person) + (1 | item)", family="bernoulli"), data


def regression(rows, weights, rng):
    x = pd.DataFrame(rng.standard_normal((rows, weights))).add_prefix("x")
    return emvb.Regression("y ~ .", precisions="each"), x.assign(y=x.sum(axis=1) + rng.random(rows))


def documents(count, length, topics, rng):
    return rng.multinomial(length, rng.dirichlet([1 / len(topics)] * len(topics), count) @ topics)


def corpus(rows, k, rng):
    return emvb.LDA(k), documents(rows // 40, 40, rng.dirichlet(np.full(50, 0.3), k), rng)


def on_series(model, columns=4):
    return lambda rows, size, rng: (model(size), series(rows, columns, rng))


#: What makes z harder to sum over, its sizes, and the model and data for (rows, size, rng).
MODELS = {
    "mixture": ("components", [2, 8, 32], on_series(lambda k: emvb.Mixture(emvb.Gaussian(), k))),
    "HMM": ("states", [2, 8, 32], on_series(lambda k: emvb.HMM(emvb.Gaussian(), k))),
    "regression": ("weights", [4, 32, 256], regression),
    "PPCA": ("components", [2, 8, 32], on_series(emvb.PPCA, 80)),
    "factor analysis": ("factors", [2, 8, 32], on_series(emvb.FactorAnalysis, 80)),
    "local level": ("coordinates", [1], on_series(lambda _: emvb.LocalLevel(), 1)),
    "state space": ("coordinates", [2, 4, 8], on_series(emvb.StateSpace, 16)),
    "linear mixed": ("effects a group", [1, 2, 4], lambda n, m, rng: grouped(n, m - 1, rng)),
    "IRT": ("items", [20, 80], lambda n, m, rng: (emvb.IRT(), series(n, m, rng) > 0)),
    "logistic mixed": (
        "effects a group",
        [1, 2, 3, 4, 5, 6],
        lambda rows, size, rng: grouped(rows, size - 1, rng, "bernoulli"),
    ),
    "crossed logistic": ("items", [2, 4, 8], crossed),
    "factorial HMM": ("chains", [2, 6, 9, 12, 14, 16, 20], on_series(emvb.FactorialHMM, 8)),
    "LDA": ("topics", [2, 3, 4, 5, 6, 8], corpus),
}


def iteration_seconds(model, data, method, expected):
    """The difference between a longer and a shorter run, which leaves out reading and starting."""
    plain = {"restarts": 1, "accelerate": False, "tol": 0, "threads": 1}
    with warnings.catch_warnings(action="ignore"):
        start, clock = emvb.fit(model, data, method, max_iter=1, **plain), []
        for steps in (1, 1 + int(np.clip(0.05 / expected, 1, 40))):
            began = time.process_time()
            fit = emvb.fit(model, data, method, init=start, max_iter=steps, **plain)
            clock.append((time.process_time() - began, fit.iterations))
    seconds, iterations = np.diff(clock, axis=0)[0]
    return seconds / iterations if seconds > 0 else np.nan


def measured(name, rows, size, rng):
    model, data = MODELS[name][2](rows, size, rng)
    verdict = emvb.explain(model, data).latent
    found = {"size": size, "route": verdict.route, "tractable": verdict.tractable}
    timed = verdict.tractable and verdict.seconds < MOST_SECONDS
    seconds = iteration_seconds(model, data, "em", verdict.seconds) if timed else np.nan
    return found | {"predicted": verdict.seconds, "seconds": seconds}


@experiment.cells(model=list(MODELS), replicates=3, quick={"replicates": 1})
def wider(model, rng):
    """1,000 rows (for LDA, words in documents of 40), and ever more to sum over."""
    return (measured(model, 1000, size, rng) for size in MODELS[model][1])


@experiment.cells(
    model=list(MODELS), rows=[4000, 40_000], replicates=3, quick={"rows": [4000], "replicates": 1}
)
def longer(model, rows, rng):
    """Each model at its smallest size, on more rows."""
    return measured(model, rows, MODELS[model][1][0], rng)


def chains(far, rng):
    """The effects are known, and the chains' chance of switching, 0.1, is learned."""
    count = 20 if far else 4
    effects = np.vstack([np.zeros(count), np.eye(count) + 0.4 * rng.standard_normal((count,) * 2)])
    known = {"initial": 0.5, "coefficients": effects, "covariance": 0.5}
    model, truth = emvb.FactorialHMM(count, fixed=known), {"transitions": [[0.9, 0.1], [0.1, 0.9]]}
    data = model.simulate(200, truth, seed=int(rng.integers(2**31))).data
    return model, data, truth, lambda found: found["transitions"][:, [0, 1], [1, 0]].mean() / 0.1


def topics(far, rng):
    """A topic's breadth is its perplexity."""
    k, length = (8, 50) if far else (3, 15)
    truth = {"topics": rng.dirichlet(np.ones(20), k)}

    def breadth(found):
        return np.exp(stats.entropy(found["topics"], axis=1)).mean()

    return (
        emvb.LDA(k),
        documents(150, length, truth["topics"], rng),
        truth,
        lambda found: breadth(found) / breadth(truth),
    )


def answers(far, rng):
    """100 people's sd is 2. The 6 items are fixed effects on the near side, and random beyond."""
    model, data = crossed(600, 6, rng, sd=2.0)
    if not far:
        model = emvb.Mixed("y ~ C(item) + (1 | person)", family="bernoulli")
    name = "person." * far + "random_effect_sd"
    return model, data, None, lambda found: found[name][0] / 2


CROSSINGS = {
    "factorial HMM: switching rate": chains,
    "LDA: topics' breadth": topics,
    "logistic: people's sd": answers,
}


@experiment.cells(case=CROSSINGS, side=["near", "far"], paired="side", replicates=10)
def losses(case, side, rng, seed):
    """Each method on the same data. Where there are many optima, all start from the truth."""
    model, data, start, relative = case(side == "far", rng)
    exact = emvb.explain(model, data).latent.tractable
    for method in ["em"] * exact + ["vem", "mcem"]:
        with warnings.catch_warnings(action="ignore"):
            fit = emvb.fit(model, data, method, init=start, seed=seed, budget=0.5, threads=1)
        if method == "em":
            top = fit.log_likelihood
        yield {
            "method": method,
            "tractable": exact,
            "error": relative(fit.parameters) - 1,
            "shortfall": top - fit.log_likelihood if exact else np.nan,
            "KL": fit.log_likelihood - fit.elbo if exact and method == "vem" else np.nan,
            "converged": fit.status == "converged",
        }


def the_map(wider, longer):
    """A row for each model."""
    for name, rows in wider.groupby("model", sort=False):
        what, first = MODELS[name][0], rows.iloc[0]
        refused = rows.loc[~rows["tractable"].astype(bool), "size"]
        timed = longer[longer["model"] == name].dropna(subset="seconds")
        times = averages(timed.eval("ms = 1000 * seconds"), "rows", "ms")
        yield {
            "model": name,
            "route": first["route"],
            **{f"ms an iteration, {count:,} rows": ms for count, ms in times.items()},
            "exact EM is refused": f"at {refused.min():g} {what}"
            if len(refused)
            else "at no size tried",
            "tried up to": f"{what}: {rows['size'].max():g}",
        }


def draw_costs(panels, wider):
    varied = [(n, rows) for n, rows in wider.groupby("model", sort=False) if len(MODELS[n][1]) > 1]
    for axes, (name, rows) in zip(panels.ravel(), varied, strict=True):
        each = rows.astype({"tractable": float}).groupby("size")
        each = each[["predicted", "seconds", "tractable"]].median()
        axes.plot(each["predicted"], color="grey", marker=".", label="predicted by explain")
        axes.plot(each["seconds"], label="measured", **LOOKS["em"].dot)
        if len(refused := each.index[each["tractable"] < 0.5]):
            axes.axvspan(refused[0], each.index[-1] * 1.05, color=LOOKS["vb"].colour, alpha=0.15)
            axes.text(refused[0], 3e-4, " refused", color=LOOKS["vb"].colour)
        if len(beyond := each["predicted"][each["predicted"] > TOP]):
            axes.plot(beyond.index, [TOP / 2] * len(beyond), "^", color="grey")
            least = f"over $10^{{{int(np.log10(beyond.min()))}}}$ s predicted"
            axes.text(beyond.index[-1], TOP / 20, least, color="grey", ha="right")
        axes.set(title=name, xlabel=MODELS[name][0], yscale="log", ylim=(1e-5, TOP))
        axes.set_xticks(each.index)
    for axes in panels[:, 0]:
        axes.set_ylabel("seconds")
    panels[0, 0].legend()


@experiment.report
def report(page, wider, longer, losses):
    table = pd.DataFrame(the_map(wider, longer)).set_index("model")
    ends = table["exact EM is refused"][lambda limit: limit != "at no size tried"]
    page.finding(
        f"""On 1,000 rows, exact EM stays affordable at every size tried for
        {len(table) - len(ends)} of {len(table)} models. It is refused for
        {"; ".join(f"{name} {limit}" for name, limit in ends.items())}."""
    )
    page.table(table, "The route to p(z | x; θ), and its cost at each model's smallest size.")
    caption = "One exact iteration on 1,000 rows. Triangles are predictions past the top."
    draw_costs(page.figure("map", caption, columns=3, rows=4), wider)
    costly = wider[wider["predicted"] > 0.005].dropna(subset="seconds")
    ratios = costly["seconds"] / costly["predicted"]
    page.finding(
        f"""Where `explain` predicts more than 5 ms, an iteration takes {ratios.min():.2g} to
        {ratios.max():.2g} times its prediction, over {len(ratios)} timings. Below that, fixed
        costs dominate."""
    )

    errors = losses.pivot(index=["case", "side", "replicate"], columns="method", values="error")
    for case, rows in losses.groupby("case", sort=False):
        near, far = errors.loc[case, "near"], errors.loc[case, "far"]
        short = averages(rows[rows["side"] == "near"], "method", "shortfall")
        page.finding(
            f"""{case}. Where exact EM is affordable, vem ends {short["vem"]} nats below its maximum
            and mcem {short["mcem"]}; their estimates differ from its own by
            {average(near["vem"] - near["em"]):.1%} and {average(near["mcem"] - near["em"]):.1%} of
            the truth. Beyond, vem's differs from mcem's by {average(far["vem"] - far["mcem"]):.1%},
            and mcem's from the truth by {average(far["mcem"]):.1%}."""
        )
    caption = "Each estimate's error as a share of the truth, on both sides of the line."
    panels = page.figure("losses", caption, columns=len(CROSSINGS))
    for axes, (case, rows) in zip(panels, losses.groupby("case", sort=False), strict=True):
        curves(axes, rows, "side", "error", by="method")
        axes.axhline(0, color="grey", linewidth=0.8)
        axes.set(title=case, xlabel="", xticklabels=["exact EM affordable", "refused"])
    bounded = losses[(losses["side"] == "near") & (losses["method"] == "vem")]
    page.table(
        averages(bounded, "case", ["KL", "shortfall"]),
        "For vem on the near side, in nats: KL(q ‖ p(z | x; θ)), and the shortfall in ln p(x; θ).",
    )
    page.table(
        averages(losses, ["case", "side", "method"], ["error", "converged"]),
        "mcem had a budget of half a second, which often ends before its own stopping rule.",
    )
