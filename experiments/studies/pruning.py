"""Twenty components for five clusters."""

import numpy as np
from matplotlib.patches import Ellipse
from scipy import special, stats

import emvb
from emvb.runner import averages, curves, share

experiment = emvb.Experiment(
    "7. Singularities and pruning",
    question="""Given 20 components for 5 clusters, what do EM, VB, point weights and splitting do
    with the spare ones, and how does the Dirichlet concentration matter?""",
    truth="""300 rows from five Gaussians in the plane. The loss is the true log density less the
    fitted one, in nats a row, on 1,000 fresh rows.""",
)

RISING, FALLING = [[1, 0.5], [0.5, 1]], [[1, -0.5], [-0.5, 1]]
TRUTH = {
    "weights": [0.2] * 5,
    "means": [[0, 0], [3, -3], [3, 3], [-3, 3], [-3, -3]],
    "covariances": [np.eye(2), RISING, FALLING, RISING, FALLING],
}
SPREAD = {"mean": 0, "degrees_of_freedom": 4, "scale": 3}


def mixture(concentration=1.0):
    prior = SPREAD | {"mean_precision": 0.1, "concentration": concentration}
    return emvb.Mixture(emvb.Gaussian(), k=20, prior=prior)


POINTS = emvb.Mixture(
    emvb.Gaussian(), 20, points=["weights"], prior=SPREAD | {"mean_covariance": 10}
)
WAYS = {
    "EM, one start": (mixture(), "em", {"restarts": 1}),
    "EM": (mixture(), "em", {}),
    "VB, one start": (mixture(), "vb", {"restarts": 1}),
    "VB": (mixture(), "vb", {}),
    "point weights": (POINTS, "vb", {}),
    "splitting": (POINTS, "vb", {"grow": True}),
}


def simulate(n, seed):
    return emvb.Mixture(emvb.Gaussian(), k=5).simulate(n, TRUTH, seed=seed).data


def measure(fit, seed):
    test = simulate(1000, seed + 1)
    laws = map(stats.multivariate_normal, TRUTH["means"], TRUTH["covariances"])
    truth = special.logsumexp([law.logpdf(test) for law in laws], axis=0, b=0.2).mean()
    if not fit.usable:
        return {"degenerate": True}
    loss = truth - fit.score(test) / len(test)
    return {"degenerate": False, "components": fit.active_components, "loss": loss}


@experiment.cells(way=WAYS, paired="way", replicates=12)
def ways(way, seed):
    model, method, options = way
    return measure(emvb.fit(model, simulate(300, seed), method, seed=seed, **options), seed)


@experiment.cells(
    concentration=[0.001, 0.1, 1, 2, 4, 10, 100],
    paired="concentration",
    replicates=12,
    quick={"concentration": [0.001, 1, 100]},
)
def concentrations(concentration, seed):
    """One start, so that the updates do the pruning and no search does."""
    fit = emvb.fit(mixture(concentration), simulate(300, seed), "vb", seed=seed, restarts=1)
    return measure(fit, seed)


@experiment.cells(shrink=[1e-10, 1e-20, 1e-30, 1e-40])
def spike(shrink):
    """The true components, and a sixth on the first row."""
    data = simulate(300, 0)
    data, means = data - data[0], np.array(TRUTH["means"]) - data[0]
    theta = {
        "weights": [0.199] * 5 + [0.005],
        "means": [*means, data[0]],
        "covariances": [*TRUTH["covariances"], shrink * np.eye(2)],
    }
    return {
        "log_likelihood": emvb.EM(emvb.Mixture(emvb.Gaussian(), k=6), data).log_likelihood(theta)
    }


@experiment.cells(way={name: WAYS[name] for name in ("EM", "VB", "splitting")})
def example(way):
    model, method, options = way
    fit = emvb.fit(model, simulate(300, 0), method, **options)
    used = fit.counts >= 0.5
    (x, y), (sizes, axes) = (
        fit.parameters["means"][used].T,
        np.linalg.eigh(fit.parameters["covariances"][used]),
    )
    angle = np.degrees(np.arctan2(axes[:, 1, 0], axes[:, 0, 0]))
    return {
        "x": x,
        "y": y,
        "width": 4 * sizes[:, 0] ** 0.5,
        "height": 4 * sizes[:, 1] ** 0.5,
        "angle": angle,
    }


@experiment.report
def report(page, ways, concentrations, spike, example):
    found = averages(ways, "way", ["degenerate", "components", "loss"])
    kept = {way: found.loc[way, "components"] for way in ("VB", "point weights", "splitting")}
    right = [way for way, e in kept.items() if abs(e.value - 5) < 0.5]
    page.finding(
        f"""{", ".join(right) or "No way"} found the five clusters, to within half a component on
        average ({"; ".join(f"{way} {e}" for way, e in kept.items())}). EM keeps
        {found.loc["EM", "components"]}, and loses {found.loc["EM", "loss"]} nats a row against VB's
        {found.loc["VB", "loss"]}."""
    )
    slope = np.polyfit(-np.log(spike["shrink"]), spike["log_likelihood"], 1)[0]
    page.finding(
        f"""The likelihood {"has no maximum" if slope > 0.5 else "stayed bounded"}: with a component
        on one row, it gains {slope:.3f} nats each time that the variance falls by a factor of e. A
        single start of EM ended degenerate
        {share(ways.query("way == 'EM, one start'")["degenerate"]):.0%} of the time, and one of VB
        {share(ways.query("way == 'VB, one start'")["degenerate"]):.0%}."""
    )
    counts = averages(concentrations, "concentration", "components")
    full = [value for value, e in counts.items() if e.value > 19]
    stop = f"at {min(full):g}" if full else "at no concentration tried"
    page.finding(
        f"""From one start, VB keeps {counts.iloc[0]} components at a concentration of
        {counts.index[0]:g}, and {counts[1]} at 1. It stops emptying them {stop}."""
    )

    panels = page.figure("fits", "One data set, and each active component at two sd.", columns=3)
    for axes, (way, rows) in zip(panels, example.groupby("way", sort=False), strict=True):
        axes.plot(*simulate(300, 0).T, ".", color="grey", markersize=2)
        for row in rows.itertuples():
            shape = Ellipse((row.x, row.y), row.width, row.height, angle=row.angle)
            axes.add_patch(shape).set(fill=False, color="#0072b2")
        axes.set(title=f"{way}: {len(rows)} components", aspect="equal")
    page.table(found, "A degenerate fit has no count and no loss, so it is listed as missing.")
    left, right = page.figure("concentration", "VB from one start, as the prior varies.", columns=2)
    curves(left, concentrations, "concentration", "components")
    curves(right, concentrations, "concentration", "loss")
    left.axhline(5, color="grey", linewidth=0.8)
