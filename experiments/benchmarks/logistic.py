"""Whole default fits of IRT against girth, and of the logistic mixed model against statsmodels."""

import girth
import numpy as np
import pandas as pd
from common import one_thread, seconds, table
from scipy.special import expit
from statsmodels.genmod.bayes_mixed_glm import BinomialBayesMixedGLM

import emvb

TESTS = [(1_000, 5), (500, 8), (5_000, 30)]
PEERS = {"each": girth.twopl_mml, "shared": girth.onepl_mml, "fixed": girth.rasch_mml}
DESIGNS = [(300, (30,)), (10_000, (500,)), (10_000, (300, 50))]


def ratio(theirs, ours):
    return f"{1e3 * theirs:,.1f}", f"{1e3 * ours:,.1f}", f"**{theirs / ours:.1f}×**"


def against_girth(people, items, kind):
    rng, model = np.random.default_rng(people), emvb.IRT(kind)
    slopes = 1.0 if kind == "fixed" else rng.lognormal(0.1, 0.3, items if kind == "each" else 1)
    truth = {"discrimination": slopes, "intercepts": rng.normal(0, 1, items)}
    answers = model.simulate(people, truth).data
    peer, given = PEERS[kind], answers.T.astype(int)
    found = {}
    jobs = (lambda: found.update(peer(given)), lambda: emvb.fit(model, answers, threads=1))
    is_small = answers.size < 10_000
    times = seconds(*jobs, repeats=5 if is_small else 1, warm_up=is_small)
    slopes = found["Discrimination"]
    theirs = {"discrimination": slopes, "intercepts": -slopes * found["Difficulty"]}
    gain = (
        jobs[1]().log_likelihood - emvb.fit(model, answers, init=theirs, max_iter=0).log_likelihood
    )
    assert gain > -1e-6
    return [f"{people:,} × {items}", peer.__name__, *ratio(*times), f"{gain:.3f}"]


def against_statsmodels(rows, levels):
    """Both fit a Gaussian q, and each forms its own matrices from the data frame."""
    rng, names = np.random.default_rng(rows), "gh"[: len(levels)]
    frame = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["x", "w"])
    logits = -0.4 + 0.7 * frame.x - 0.3 * frame.w
    for name, count in zip(names, levels, strict=True):
        frame[name] = rng.integers(count, size=rows)
        logits += rng.normal(0, 0.9, count)[frame[name]]
    frame["y"] = 1 * (rng.random(rows) < expit(logits))
    model = emvb.Mixed("y ~ x + w" + "".join(f" + (1 | {g})" for g in names), family="bernoulli")
    found = {}

    def theirs():
        terms = {name: f"0 + C({name})" for name in names}
        peer = BinomialBayesMixedGLM.from_formula("y ~ x + w", terms, frame)
        found["peer"] = peer.fit_vb()

    def ours(method):
        return lambda: found.update({method: emvb.fit(model, frame, method, threads=1)})

    jobs = theirs, ours("vb"), ours("vem")
    peer, vb, vem = seconds(*jobs, repeats=3 if rows < 1000 else 1, warm_up=rows < 1000)
    # The priors differ, so the ELBOs do not compare. The estimates do, on the bound of vem.
    variances = np.exp(2 * found["peer"].vcp_mean)
    estimates = dict(
        zip(found["vem"].joint.blocks, [found["peer"].fe_mean, *variances], strict=True)
    )
    gain = found["vem"].elbo - emvb.fit(model, frame, "vem", init=estimates, max_iter=0).elbo
    assert gain > -1e-6
    shape = [f"{rows:,}", " × ".join(map(str, levels))]
    return [*shape, *ratio(peer, vb), *ratio(peer, vem)[1:], f"{gain:.3f}"]


if __name__ == "__main__":
    with one_thread():
        header = ["people × items", "girth's function", "girth", "emvb", "ratio", "nats gained"]
        rows = (against_girth(*shape, kind) for shape in TESTS for kind in PEERS)
        table("Milliseconds to fit an IRT model: girth and emvb", header, rows)
        header = ["rows", "levels", "statsmodels", "vb", "ratio", "vem", "ratio", "nats gained"]
        rows = (against_statsmodels(*design) for design in DESIGNS)
        table("Milliseconds to fit a logistic mixed model: statsmodels' VB and emvb", header, rows)
