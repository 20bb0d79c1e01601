"""Linear mixed models by maximum likelihood against statsmodels: whole fits from a frame.

MixedLM always computes its standard errors, so emvb is made to as well.
"""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from common import one_thread, seconds, table

import emvb

#: Each design's random terms in emvb, and the same as arguments of `mixedlm`.
DESIGNS = {
    "intercepts": ("(1 | g)", {}),
    "slopes": ("(x | g)", {"re_formula": "~ x"}),
    "nested": ("(1 | g/h)", {"re_formula": "~ 1", "vc_formula": {"h": "0 + C(h)"}}),
}
CASES = [
    ("intercepts", 30, 6),
    ("slopes", 200, 20),
    ("nested", 2_000, 50),
    ("intercepts", 100_000, 100),
    ("intercepts", 20_000, 2_000),
    ("slopes", 20_000, 1_000),
]


def simulate(design, n, groups, rng):
    """Groups of unequal sizes, with a predictor within them and one between them."""
    g = np.append(np.arange(groups), rng.choice(groups, n - groups, p=rng.dirichlet([4] * groups)))
    x, w, h = rng.uniform(0, 4, n), rng.normal(size=groups)[g], rng.integers(4, size=n)
    y = 3 + x - 0.5 * w + rng.normal(size=groups)[g] + rng.normal(size=n)
    y += (design == "slopes") * 0.5 * rng.normal(size=groups)[g] * x
    y += (design == "nested") * 0.7 * rng.normal(size=(groups, 4))[g, h]
    return pd.DataFrame({"y": y, "x": x, "w": w, "g": g, "h": h})


def compare(design, n, groups):
    frame = simulate(design, n, groups, np.random.default_rng(n + groups))
    terms, options = DESIGNS[design]
    reached = {}

    def theirs():
        reached["peer"] = smf.mixedlm("y ~ x + w", frame, groups="g", **options).fit(reml=False).llf

    def ours():
        model = emvb.Mixed(f"y ~ x + w + {terms}")
        fit = emvb.fit(model, frame, threads=1)
        reached["own"], reached["errors"] = fit.log_likelihood, fit.standard_errors

    peer, own = seconds(theirs, ours, repeats=10 if n < 1000 else 1)
    assert reached["own"] > reached["peer"] - 1e-5
    times = [f"{1e3 * peer:,.0f}", f"{1e3 * own:,.1f}", f"**{peer / own:,.1f}×**"]
    return [design, f"{n:,}, {groups:,}", *times, f"{reached['own'] - reached['peer']:.0e}"]


if __name__ == "__main__":
    header = ["design", "rows, groups", "MixedLM", "emvb", "ratio", "emvb's lead in nats"]
    with one_thread():
        rows = (compare(*case) for case in CASES)
        table("Milliseconds to fit a linear mixed model: statsmodels and emvb", header, rows)
