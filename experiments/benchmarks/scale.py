"""Memory, threads, and whole commands from a cold start."""

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from common import gaussian_mixture, seconds, table, textbook
from pyarrow import parquet

import emvb

EMVB = Path(sys.executable).with_name("emvb")


def peak_megabytes(usage=None):
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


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


def streaming():
    """A default fit of a Parquet file, as a process of its own."""
    rng, names = np.random.default_rng(0), list("abcd")
    centres, schema = 3 * rng.normal(size=(5, 4)), pa.schema([(n, pa.float64()) for n in names])
    with tempfile.TemporaryDirectory() as folder:
        with parquet.ParquetWriter(path := Path(folder, "rows.parquet"), schema) as writer:
            for _ in range(100):
                rows = centres[rng.integers(5, size=500_000)] + rng.normal(size=(500_000, 4))
                writer.write_table(pa.table(list(rows.T), names))
        start = time.perf_counter()
        command = [EMVB, "fit", path, "-k", "5", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            status = json.load(child.stdout)["status"]
            usage = os.wait4(child.pid, 0)[2]
        yield [status, f"{time.perf_counter() - start:.0f}", f"{peak_megabytes(usage):.0f}"]


def twice_at_once(job):
    """In two processes, which share nothing. This shows how much the second core can give."""
    pair = [multiprocessing.get_context("fork").Process(target=job) for _ in range(2)]
    for process in pair:
        process.start()
    for process in pair:
        process.join()


def threads():
    for n, d, k in [(2_000_000, 2, 5), (500_000, 8, 10)]:
        model, x, start = gaussian_mixture(n, d, k)
        alone, shared = (partial(textbook, model, x, 20, init=start, threads=t) for t in (1, 2))
        one, two, apart = seconds(alone, shared, partial(twice_at_once, alone), repeats=7)
        ratios = f"**{one / two:.2f}×**", f"{2 * one / apart:.2f}×"
        yield [f"{n:,}, {d}, {k}", f"{one:.2f}", f"{two:.2f}", *ratios]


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
    table("50 million rows by 4 columns, k = 5", ["status", "seconds", "peak MB"], streaming())
    table(
        "10 million rows by 2 columns, k = 3", ["method", "seconds", "MB beyond the data"], memory()
    )
    table(
        "Seconds for 20 iterations",
        ["n, d, k", "1 thread", "2 threads", "ratio", "two processes"],
        threads(),
    )
    table(
        "Seconds for a command on Old Faithful", ["", "first time ever", "afterwards"], commands()
    )
