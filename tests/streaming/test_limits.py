"""Input past a limit is refused, and large input is streamed, under caps on memory and time."""

import json
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]

PRELUDE = """
import json, re, resource, warnings
resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9, 3 * 10**9))
import numpy as np, emvb
warnings.simplefilter("ignore")
rng, G = np.random.default_rng(0), emvb.Gaussian()
x, pair = rng.normal(size=(3000, 2)), emvb.Mixture(G, 2)
def refusal(job):
    try:
        eval(job)
    except emvb.InputError as error:
        return str(error)
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
"""
REFUSALS = {
    "emvb.fit(emvb.Mixture(G, 10**9), x)": "1000",
    "emvb.fit(emvb.Mixture(G, 2), rng.normal(size=(30, 30_000)))": "20,000,000",
    "emvb.fit(emvb.Mixture(G, 2), rng.normal(size=(30, 30_000)), 'vb')": "20,000,000",
    "emvb.fit(emvb.HMM(G, 900), rng.normal(size=(3000, 400)))": "20,000,000",
    "emvb.fit(emvb.Mixture(emvb.Categorical(), 2), np.arange(10**6))": "1000",
    "emvb.fit(pair, rng.normal(size=(3000, 60)), 'nuts')": "1,000",
    "emvb.fit(pair, rng.normal(size=(3000, 60)), 'advi')": "1,000",
    "emvb.fit(emvb.FactorialHMM(chains=40, k=2), x, 'em')": "operations",
    "emvb.fit(emvb.LDA(10), rng.poisson(3, (50, 200)), 'em')": "operations",
    "emvb.fit(pair, x, restarts=10**9)": "10000",
    "emvb.select(pair, x, range(1, 10**9))": "400",
    "emvb.select(pair, x, [1, 2], folds=10**9)": "1000",
    "emvb.read_table('vast')": "does not fit in memory",
    "emvb.fit(emvb.HMM(G, 2), 'vast')": "does not fit in memory",
}


def capped(code, folder):
    """What some code prints as JSON, in a process with 3 GB of address space."""
    single = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + code],
        capture_output=True,
        text=True,
        timeout=300,
        cwd=folder,
        env=os.environ | single,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def test_limits_are_refused_within_a_cap_on_memory(tmp_path):
    (tmp_path / "vast").mkdir()
    parquet.write_table(pa.table({"a": np.zeros(10**6)}), first := tmp_path / "vast" / "0.parquet")
    for number in range(1, 500):
        os.link(first, first.with_stem(str(number)))
    found = capped(f"print(json.dumps([refusal(job) for job in {list(REFUSALS)}]))", tmp_path)
    wrong = {
        job: message
        for (job, limit), message in zip(REFUSALS.items(), found, strict=True)
        if limit not in (message or "")
    }
    assert not wrong


def test_memory_does_not_grow_with_the_rows(tmp_path):
    """The identifier makes the observed columns a strided view, which has to leave memory too."""
    rows = 200_000
    cells = np.random.default_rng(0).normal(size=(4, rows)) + 5 * (np.arange(rows) % 2)
    table = pa.table({"id": np.arange(rows), **dict(zip("abcd", cells, strict=True))})
    for name, copies in {"short": 5, "long": 50}.items():
        (tmp_path / name).mkdir()
        parquet.write_table(table, first := tmp_path / name / "0.parquet")
        for number in range(1, copies):
            os.link(first, first.with_stem(str(number)))
    code = """
found = []
for name in ("short", "long"):
    source = emvb.scan_table(name, cells=10**6)
    fit = emvb.fit(pair, source, "vb", restarts=1, max_iter=2)
    found.append([fit.n, sum(len(p["row"]) for p in fit.predictions_in_parts(source)), peak()])
print(json.dumps(found))
"""
    short, long = capped(code, tmp_path)
    assert long[:2] == [50 * rows] * 2
    assert long[2] - short[2] < 45 * rows * 4 * 8 / 4
