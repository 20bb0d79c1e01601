"""The time to ln p(x) ± 0.05 on Old Faithful: `emvb.evidence` against `pm.sample_smc`.

PyMC would take too long to reach that error, so its time is projected from a few chains: the
seconds for one chain, times the number of chains whose mean has emvb's error. That lets it off
lightly, since it leaves out compilation and counts none of its bias. Usage: evidence.py [K ...]
"""

import logging
import sys
import time

import numpy as np
import pymc as pm
from common import one_thread, table

import emvb

PRIOR = {
    "concentration": 1,
    "mean": [3.5, 70],
    "mean_precision": 0.1,
    "degrees_of_freedom": 4,
    "scale": [0.5, 100],
}
SEEDS, CHAINS, DRAWS, TARGET = 5, 6, 2000, 0.05


def timed(job):
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def pymc_chains(model, draws):
    """Each chain's estimate of ln p(x)."""
    quiet = {"progressbar": False, "compute_convergence_checks": False}
    found = pm.sample_smc(draws, chains=CHAINS, cores=1, model=model, random_seed=0, **quiet)
    # Each chain lists its stages, which differ in number, with NaN in all but the last.
    stages = np.hstack(found.sample_stats["log_marginal_likelihood"].values.ravel()).astype(float)
    return stages[~np.isnan(stages)]


def row(k, data):
    model = emvb.Mixture(emvb.Gaussian(), k, prior=PRIOR)
    emvb.evidence(model, data, threads=1, budget=2)
    runs = [timed(lambda s=s: emvb.evidence(model, data, seed=s, threads=1)) for s in range(SEEDS)]
    value = np.mean([found.log_evidence for found, _ in runs])
    error = max(found.log_evidence_se for found, _ in runs)
    ours = [seconds for _, seconds in runs]

    graph = emvb.to_pymc(model, data)
    pymc_chains(graph, 100)
    _, overhead = timed(lambda: pymc_chains(graph, 100))
    chains, seconds = timed(lambda: pymc_chains(graph, DRAWS))
    each = (seconds - overhead) / CHAINS
    theirs = each * max(chains.var(ddof=1) / TARGET**2, 1)
    return [
        k,
        f"{value:.2f} ± {error:.3f}",
        f"{np.median(ours):.1f} ({max(ours):.1f})",
        f"{chains.mean():.2f} ± {chains.std(ddof=1):.2f}",
        f"{each:.1f}",
        f"{theirs:,.0f}",
        f"**{theirs / np.median(ours):,.0f}×**",
    ]


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    header = [
        "k",
        "emvb ± largest se",
        "seconds (slowest seed)",
        "`pm.sample_smc` ± sd of a chain",
        "seconds a chain",
        f"projected seconds to ± {TARGET}",
        "ratio",
    ]
    faithful, ks = emvb.datasets.load("faithful"), map(int, sys.argv[1:] or (2, 3, 4))
    with one_thread():
        table("The evidence of Old Faithful", header, (row(k, faithful) for k in ks))
