"""What EM's two steps do to the bound, on the 200 heights."""

import numpy as np
from scipy import stats

import emvb
from emvb.runner import LOOKS, averages, curves

experiment = emvb.Experiment(
    "2. Anatomy of the bound",
    question="How do the E-step and the M-step move the bound F(q, θ) against ln p(x; θ)?",
    truth="ln p(x; θ) from SciPy's densities, and k-means by trying every split of the heights.",
)

HEIGHTS = emvb.datasets.load("heights")["height"].to_numpy()
START = {"weights": [0.3, 0.7], "means": [[155.0], [168.0]], "covariances": [[[60.0]], [[60.0]]]}
TEXTBOOK = {"restarts": 1, "accelerate": False, "tol": 0, "trace": True}
FAMILIES = {
    "gaussian": emvb.Gaussian(),
    "student-t": emvb.StudentT(),
    "log-normal": emvb.LogNormal(),
    "gamma": emvb.Gamma(),
}


def log_likelihood(theta):
    means, variances = np.ravel(theta["means"]), np.ravel(theta["covariances"])
    return np.log(
        stats.norm(means, np.sqrt(variances)).pdf(HEIGHTS[:, None]) @ theta["weights"]
    ).sum()


@experiment.cells(iteration=[1, 2, 3])
def touching(iteration):
    """F and ln p along the line from an iteration's old θ (t = 0) to its new one (t = 1)."""
    em, new = emvb.EM(emvb.Mixture(emvb.Gaussian(), k=2), HEIGHTS), START
    for _ in range(iteration):
        old, q = new, em.e_step(new)
        new = em.m_step(q)
    for t in np.arange(-4, 33) / 20:
        theta = {name: (1 - t) * np.asarray(old[name]) + t * new[name] for name in old}
        yield {"t": t, "F": em.F(q, theta), "log_likelihood": log_likelihood(theta)}


@experiment.cells()
def staircase():
    """The same run, after each half step."""
    fit = emvb.fit(emvb.Mixture(emvb.Gaussian(), k=2), HEIGHTS, init=START, max_iter=8, **TEXTBOOK)
    for index, half in enumerate(fit.trace):
        yield {"iteration": index / 2, "step": half.step, "F": half.F, "KL": half.KL}


@experiment.cells(family=FAMILIES, replicates=8)
def half_steps(family, seed):
    """Twenty textbook iterations from a random start."""
    model = emvb.Mixture(family, k=2)
    trace = emvb.fit(model, HEIGHTS, seed=seed, max_iter=20, **TEXTBOOK).trace
    rises = np.diff([half.F for half in trace])
    return {
        "largest KL after E": max(abs(half.KL) for half in trace if half.step == "E"),
        "largest fall of F": max(0.0, -rises.min()),
        "M-steps' share": rises[::2].sum() / rises.sum(),
        "maximum": emvb.fit(model, HEIGHTS, seed=seed).log_likelihood,
    }


@experiment.cells(sd=[8.0, 4.0, 2.0, 1.0, 0.5, 0.25])
def limit(sd):
    """Equal weights and one fixed variance, against the best split into two clusters."""
    splits = [np.split(np.sort(HEIGHTS), [size]) for size in range(1, len(HEIGHTS))]
    best = min(splits, key=lambda parts: sum(len(part) * part.var() for part in parts))
    fixed = {"weights": [0.5, 0.5], "covariances": [[[sd**2]]] * 2}
    fit = emvb.fit(emvb.Mixture(emvb.Gaussian(), k=2, fixed=fixed), HEIGHTS)
    return {
        "distance": np.abs(fit.parameters["means"].ravel() - [part.mean() for part in best]).max(),
        "doubt": stats.entropy(fit.predict_proba(HEIGHTS), axis=1).mean(),
    }


@experiment.report
def report(page, touching, staircase, half_steps, limit):
    gap = touching["log_likelihood"] - touching["F"]
    touch, after = gap[touching["t"] == 0].abs().max(), gap[touching["t"] == 1]
    tops = touching["t"][touching.groupby("iteration")["F"].idxmax()]
    page.finding(
        f"""F {"touches" if touch < 1e-8 else "misses"} ln p(x; θ) after each E-step (to
        {touch:.0e} nats), and {"never rises" if gap.min() > -1e-8 else "sometimes rises"} above it.
        The M-step {"goes to" if tops.eq(1).all() else "misses"} the top of F, and the first three
        leave gaps of {", ".join(f"{value:.2g}" for value in after)} nats for the next E-step to
        close."""
    )
    caption = "Each iteration's bound, on the line from its old θ (0) to its new one (1)."
    panels = page.figure("touching", caption, columns=3)
    for axes, (iteration, rows) in zip(panels, touching.groupby("iteration"), strict=True):
        axes.plot(rows["t"], rows["log_likelihood"], label="ln p(x; θ)", **LOOKS["em"].line)
        axes.plot(rows["t"], rows["F"], label="F(q, θ)", **LOOKS["vb"].line)
        axes.plot([0, 1], rows.set_index("t")["F"][[0, 1]], **LOOKS["vb"].dot)
        axes.set(title=f"Iteration {iteration}", xlabel="old θ → new θ", ylabel="nats")
    panels[0].legend()

    axes = page.figure("half-steps", "An M-step raises F and opens a gap, which an E-step closes.")
    steps = staircase.iloc[1:]
    axes.plot(steps["iteration"], steps["F"] + steps["KL"], label="ln p(x; θ)", **LOOKS["em"].line)
    axes.plot(steps["iteration"], steps["F"], label="F(q, θ)", **LOOKS["vb"].line)
    for half in steps.itertuples():
        place = half.iteration, half.F
        axes.annotate(half.step, place, (0, -12), textcoords="offset points", ha="center")
    axes.margins(y=0.12)
    axes.set(xlabel="iteration", ylabel="nats")
    axes.legend()

    worst = half_steps.groupby("family", sort=False)[
        ["largest KL after E", "largest fall of F"]
    ].max()
    found = averages(half_steps, "family", ["M-steps' share", "maximum"])
    broken = list(worst.index[worst.max(axis=1) > 1e-8])
    page.finding(
        f"""{f"It fails for {', '.join(broken)}" if broken else "The same holds for every family"}:
        over {len(half_steps)} runs, the largest fall of F was {worst.iloc[:, 1].max():.1g} nats.
        With Gaussian components the M-steps make {found.loc["gaussian"].iloc[0]:.1%} of the climb,
        and the E-steps the rest."""
    )
    page.table(found.join(worst), "Twenty iterations from random starts, and the best ln p found.")

    wide, narrow = limit.iloc[0], limit.iloc[-1]
    page.finding(
        f"""As a fixed sd shrinks from {wide.sd:g} to {narrow.sd:g} cm, EM's means
        {"become" if narrow.distance < 0.01 else "do not become"} those of k-means: the distance
        goes from {wide.distance:.2f} to {narrow.distance:.2g} cm, and a label's entropy from
        {wide.doubt:.2f} to {narrow.doubt:.1g} nats."""
    )
    left, right = page.figure("limit", "K-means is EM's limit at zero variance.", columns=2)
    curves(left, limit, "sd", "distance")
    curves(right, limit, "sd", "doubt")
    left.set(xlabel="fixed sd (cm)", ylabel="distance from k-means (cm)")
    right.set(xlabel="fixed sd (cm)", ylabel="mean entropy of a label (nats)")
