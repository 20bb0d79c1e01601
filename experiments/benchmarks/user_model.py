"""`compare` on a user's two-component mixture in PyMC: the first call, later ones, and more rows.

The first call is in a fresh process, and includes importing PyMC. With `--cold` that process also
has an empty cache, so it compiles emvb's kernels. `--small` stops at 10,000 rows.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pymc as pm
from common import one_thread, table

import emvb


def mixture(n, way):
    rng = np.random.default_rng(n)
    y = np.where(rng.random(n) < 0.35, rng.normal(10, 2, n), rng.normal(18, 3, n))
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(2))
        mu, sigma = pm.Normal("mu", 15, 10, shape=2), pm.HalfNormal("sigma", 5, shape=2)
        if way == "NormalMixture":
            pm.NormalMixture("y", w, mu, sigma, observed=y)
            return emvb.from_pymc(model)
        z = pm.Categorical("z", w, shape=n)
        pm.Normal("y", mu[z], sigma[z], observed=y)
    return emvb.from_pymc(model, latent=["z"])


def timed(job):
    start = time.process_time()
    job()
    return f"{time.process_time() - start:.1f}"


def first_call():
    """The seconds of a whole process."""
    with tempfile.TemporaryDirectory() as empty:
        cache = {"NUMBA_CACHE_DIR": empty} if "--cold" in sys.argv else {}
        before = sum(os.times()[2:4])
        command = [sys.executable, __file__, "--once"]
        subprocess.run(command, env=os.environ | cache, check=True)
        return f"{sum(os.times()[2:4]) - before:.1f}"


def rows():
    sizes = [1000, 10_000] + [100_000] * ("--small" not in sys.argv)
    for n, way in [(1000, "NormalMixture"), *((n, "explicit labels") for n in sizes)]:
        model = mixture(n, way)
        jobs = (
            lambda n=n, way=way: mixture(n, way),
            lambda model=model: emvb.fit(model, threads=1),
            lambda model=model: emvb.compare(model, threads=1),
        )
        yield f"{n:,}", way, *map(timed, jobs)


if __name__ == "__main__":
    with one_thread():
        emvb.compare(mixture(1000, "explicit labels"), threads=1)
        if "--once" not in sys.argv:
            table(
                "A PyMC mixture of 1,000 rows",
                ["first `compare`, whole process (s)"],
                [[first_call()]],
            )
            table(
                "Later calls",
                ["rows", "written with", "`from_pymc` (s)", "`em` (s)", "`compare` (s)"],
                rows(),
            )
