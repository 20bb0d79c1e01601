"""Memory, threads, and whole commands from a cold start."""

import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from common import gaussian_mixture, seconds, table, textbook

import emvb

EMVB = Path(sys.executable).with_name("emvb")


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def memory():
    """The growth of the process's peak during default fits, beyond the data themselves."""
    rng, model = np.random.default_rng(0), emvb.Mixture(emvb.Gaussian(), k=3)
    emvb.fit(model, rng.normal(size=(100, 2)), "vb")
    x = rng.standard_normal((10_000_000, 2))
    x[::3, 0] += 4
    x[1::3, 1] += 4
    before = peak_megabytes()
    for method in ("em", "vb"):
        fit = emvb.fit(model, x, method)
        yield [method, f"{fit.timings.fit:.1f}", f"{peak_megabytes() - before:.0f}"]


def threads():
    for n, d, k in [(2_000_000, 2, 5), (500_000, 8, 10)]:
        model, x, start = gaussian_mixture(n, d, k)
        jobs = (
            lambda t=t, job=(model, x, 20), s=start: textbook(*job, init=s, threads=t)
            for t in (1, 2)
        )
        one, two = seconds(*jobs)
        yield [f"{n:,}, {d}, {k}", f"{one:.2f}", f"{two:.2f}", f"**{one / two:.2f}×**"]


def commands():
    """Each command has empty Numba, PyTensor and Matplotlib caches the first time."""
    spec = [str(emvb.datasets.path("faithful")), "-k", "2"]
    for name, *rest in (["--help"], ["fit", *spec], ["evidence", *spec], ["compare", *spec]):
        with tempfile.TemporaryDirectory() as folder:
            caches = {"NUMBA_CACHE_DIR": folder, "MPLCONFIGDIR": folder}
            env = os.environ | caches | {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}
            times = []
            for _ in range(3):
                start = time.perf_counter()
                subprocess.run(
                    [EMVB, name, *rest], env=env, cwd=folder, check=True, capture_output=True
                )
                times.append(time.perf_counter() - start)
        yield [f"`emvb {name}`", f"{times[0]:.1f}", f"{min(times[1:]):.2f}"]


if __name__ == "__main__":
    warnings.simplefilter("ignore", emvb.EmvbWarning)
    table(
        "10 million rows by 2 columns, k = 3", ["method", "seconds", "MB beyond the data"], memory()
    )
    table("Seconds for 20 iterations", ["n, d, k", "1 thread", "2 threads", "ratio"], threads())
    table(
        "Seconds for a command on Old Faithful", ["", "first time ever", "afterwards"], commands()
    )
