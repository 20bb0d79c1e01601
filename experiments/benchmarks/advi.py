"""The time to a good mean-field ELBO on Old Faithful: emvb's ADVI against stock `pm.fit`.

Stock ADVI is let off lightly: it is done once the mean of its last 2,000 one-draw estimates is
within half a nat of emvb's ELBO, and its compilation is not counted. emvb's time includes its
starts, its ELBO on fresh draws and its check against the PyMC model.
"""

import logging

import pymc as pm
from common import one_thread, seconds, table

import emvb

CHUNK, MOST_STEPS, WITHIN = 2_000, 1_000_000, 0.5

if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    model, data = emvb.Mixture(emvb.Gaussian(), k=2), emvb.datasets.load("faithful")
    with one_thread():
        (ours,) = seconds(lambda: emvb.fit(model, data, "advi", threads=1))
        elbo = emvb.fit(model, data, "advi").elbo
        with emvb.to_pymc(model, data):
            stock = pm.ADVI(random_seed=0)
            stock.fit(1, progressbar=False)

        def catch_up():
            while len(stock.hist) < MOST_STEPS and -stock.hist[-CHUNK:].mean() < elbo - WITHIN:
                stock.refine(CHUNK, progressbar=False)

        theirs = seconds(catch_up, repeats=1, warm_up=False)[0]
    reached = -stock.hist[-CHUNK:].mean()
    rows = [
        ["stock `pm.fit`", f"{len(stock.hist):,}", f"{reached:.1f}", f"{theirs:.1f}", ""],
        ["emvb `advi`", "", f"{elbo:.1f}", f"{ours:.2f}", f"**{theirs / ours:.0f}×**"],
    ]
    table("ADVI on Old Faithful", ["", "steps", "ELBO", "seconds", "ratio"], rows)
