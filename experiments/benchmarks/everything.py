"""Every model, method and job, through Python and the command line, at three sizes.

The inputs are the examples of `experiments/catalogue.py`. The other scripts here put the fits
beside their peers; this one does so for the jobs that they leave out. Name tables to run just
those.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from common import gaussian_mixture, one_thread, seconds, table
from sklearn.mixture import GaussianMixture

import emvb

sys.path.append(str(Path(__file__).parents[1]))
import catalogue

SIZES = (300, 3_000, 30_000)
METHODS = ("em", "map", "hard-em", "least-squares", "mcem", "vem", "vb", "advi", "nuts")
MODELS = [name for name in catalogue.MAKERS if "24 chains" not in name]
#: A job is not tried at the next size once it takes this many seconds.
PATIENCE = 0.7
EMVB = Path(sys.executable).with_name("emvb")
SCRIPT = """
import sys, pandas
from sklearn.mixture import GaussianMixture
fit = GaussianMixture(2, n_init=10, random_state=0).fit(pandas.read_csv(sys.argv[1]))
print(fit.weights_, fit.means_, fit.covariances_)
"""


def shown(time):
    return f"{1e3 * time:,.0f}" if time > 0.01 else f"{1e3 * time:.1f}"


def at_each_size(name, make):
    """Milliseconds at each size. `make(spec, frame)` prepares a job, which is then timed."""
    times = []
    for n in SIZES:
        if times and times[-1] > PATIENCE:
            break
        example = catalogue.example(name, n, seed=n)
        try:
            times += [*seconds(make(example.spec, example.frame), repeats=1, warm_up=False)]
            if times[-1] < 0.3 or (len(times) == 1 and times[-1] < PATIENCE):
                times[-1] = seconds(make(example.spec, example.frame), repeats=1, warm_up=False)[0]
        except emvb.InputError:
            break
    return " / ".join(map(shown, times))


def fits():
    def fitting(method):
        short = {"draws": 400, "tune": 100} if method == "nuts" else {}
        return lambda spec, frame: partial(emvb.fit, spec, frame, method, threads=1, **short)

    first = catalogue.example(MODELS[0])
    fitting("nuts")(first.spec, first.frame)()  # This imports PyMC.
    for name in MODELS:
        warm(name)
        yield [name, *(at_each_size(name, fitting(method)) for method in METHODS)]


def warm(name):
    example = catalogue.example(name, 120)
    for method in emvb.explain(example.spec, example.frame).recommended[:-1]:
        emvb.fit(example.spec, example.frame, method, max_iter=20)


def fitted(spec, frame):
    return emvb.fit(spec, frame, emvb.explain(spec, frame).recommended[0].replace("mcem", "vem"))


def jobs(folder):
    def save_and_load(spec, frame):
        fit, path = fitted(spec, frame), folder / "fit.nc"
        fit.to_dict()
        return lambda: (fit.save(path), emvb.load(path))

    def report(spec, frame):
        methods = [m for m in emvb.explain(spec, frame).recommended if m not in ("nuts", "advi")]
        return emvb.compare(spec, frame, methods[-2:], folds=0, evidence=False).to_html

    makers = [
        lambda spec, frame: partial(emvb.explain, spec, frame),
        lambda spec, frame: partial(fitted(spec, frame).predictions, frame),
        lambda spec, frame: partial(getattr, fitted(spec, frame), "standard_errors"),
        save_and_load,
        lambda spec, frame: partial(emvb.select, spec, frame, [1, 2, 3], folds=0, evidence=False),
        lambda spec, frame: partial(emvb.evidence, spec, frame, budget=5, sensitivity=False),
        lambda spec, frame: partial(emvb.compare, spec, frame, folds=2, evidence=False),
        report,
    ]
    first = catalogue.example(MODELS[0])
    for make in makers:  # The first call of each imports its libraries.
        make(first.spec, first.frame)()
    for name in MODELS:
        warm(name)
        yield [name, *(at_each_size(name, make) for make in makers)]


def process(*command, **settings):
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True, **settings)
    return time.perf_counter() - start


def commands(folder):
    """Seconds for `emvb fit` with an empty cache and then at each size, and for `emvb predict`."""
    for name in MODELS:
        env, times = os.environ | {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=folder)}, []
        for n in (SIZES[0], *SIZES):
            example, data = catalogue.example(name, n, seed=n), folder / "data.csv"
            example.frame.to_csv(data, index=False)
            flags = [part for key, value in example.keys.items() for part in (f"--{key}", value)]
            exact = emvb.explain(example.spec, example.frame).latent.tractable
            command = EMVB, "fit", data, *flags, "--method", "em" if exact else "vem", "--json"
            times.append(process(*command, env=env))
        process(*command, "--out", folder / "fit.nc", env=env)
        predict = [process(EMVB, "predict", folder / "fit.nc", data, env=env) for _ in range(2)]
        yield [
            name,
            f"{times[0]:.1f}",
            " / ".join(f"{t:.1f}" for t in times[1:]),
            f"{predict[1]:.1f}",
        ]


def beside_peers(folder):
    def row(job, peer, theirs, ours, repeats=3):
        times = seconds(theirs, ours, repeats=repeats)
        return [job, peer, *map(shown, times), f"**{times[0] / times[1]:.1f}×**"]

    def ten_starts(k, x, **settings):
        return GaussianMixture(k, n_init=10, random_state=0, **settings).fit(x)

    faithful, pair = emvb.datasets.load("faithful"), emvb.Mixture(emvb.Gaussian(), 2)
    jobs = partial(ten_starts, 2, faithful), partial(emvb.fit, pair, faithful)
    yield row("Old Faithful, in Python", "scikit-learn, `n_init=10`", *jobs, 20)
    rows = faithful.to_numpy()
    jobs = partial(ten_starts, 2, rows), partial(emvb.fit, pair, rows)
    yield row("The same, from an array", "scikit-learn, `n_init=10`", *jobs, 20)
    path = emvb.datasets.path("faithful")
    jobs = (
        partial(process, sys.executable, "-c", SCRIPT, path),
        partial(process, EMVB, "fit", path, "-k", 2),
    )
    yield row("Old Faithful, as a process", "pandas and scikit-learn", *jobs, 5)

    for n in (3_000, 300_000):
        model, x, _ = gaussian_mixture(n, 4, 3)
        peer, fit = GaussianMixture(3, random_state=0).fit(x), emvb.fit(model, x)
        for job in ("predict", "predict_proba", "score_samples"):
            both = (partial(getattr(each, job), x) for each in (peer, fit))
            yield row(f"`{job}`, {n:,} rows", "scikit-learn", *both)
        frame = pd.DataFrame(x).add_prefix("x")
        frame.to_csv(csv := folder / "x.csv", index=False)
        frame.to_parquet(parquet := folder / "x.parquet")
        for path, reader in ((csv, pd.read_csv), (parquet, pd.read_parquet)):
            both = partial(reader, path), partial(emvb.read_table, path)
            yield row(f"Reading {path.suffix[1:]}, {n:,} rows", "pandas", *both)
        table_ = fit.predictions(x)
        both = partial(pd.DataFrame(table_).to_csv, csv), partial(emvb.data.write_csv, csv, table_)
        yield row(f"Writing predictions, {n:,} rows", "pandas", *both, 1)
    model, x, _ = gaussian_mixture(3_000, 4, 3)
    select = partial(emvb.select, model, x, range(1, 6), folds=0, evidence=False, threads=1)
    for name, settings in {"its own": {}, "a tight": {"tol": 1e-7, "max_iter": 5000}}.items():
        yield row(
            "`select` by BIC, k = 1 to 5",
            f"scikit-learn, `n_init=10`, at {name} tolerance",
            lambda own=settings: [ten_starts(k, x, **own).bic(x) for k in range(1, 6)],
            partial(select, elbo=False),
            1,
        )
    fit.to_dict()
    yield row(
        "Saving and loading",
        "joblib's pickle",
        lambda: joblib.load(joblib.dump(peer, folder / "peer.pkl")[0]),
        lambda: (fit.save(folder / "fit.nc"), emvb.load(folder / "fit.nc")),
    )


def growth():
    """The time of ten plain iterations on 200,000 rows, over that on 20,000."""
    plain = {"restarts": 1, "accelerate": False, "tol": 0, "max_iter": 10, "threads": 1}
    for name in MODELS:
        examples = [catalogue.example(name, n) for n in (20_000, 200_000)]
        refused, cells = emvb.explain(*(examples[1].spec, examples[1].frame)).unavailable, []
        for method in ("em", "vem", "vb"):
            both = [partial(emvb.fit, e.spec, e.frame, method, **plain) for e in examples]
            times = np.ones(2) if method in refused else seconds(*both, repeats=1, warm_up=False)
            if 0.01 < times[1] < 1:
                times = seconds(*both, repeats=2, warm_up=False)
            cells.append("" if method in refused else f"{times[1] / times[0]:.1f}")
        yield [name, *cells]


if __name__ == "__main__":
    sizes = " / ".join(f"{n:,}" for n in SIZES)
    names = ["explain", "predictions", "standard errors", "save and load", "select", "evidence"]
    with tempfile.TemporaryDirectory() as temporary, one_thread():
        here = Path(temporary)
        tables = {
            "peers": (
                "Milliseconds beside a peer",
                ["job", "peer", "it", "emvb", "ratio"],
                beside_peers(here),
            ),
            "fits": (f"Milliseconds for a default fit at n = {sizes}", ["", *METHODS], fits()),
            "jobs": (f"Milliseconds at n = {sizes}", ["", *names, "compare", "report"], jobs(here)),
            "commands": (
                "Seconds for a command",
                ["", "first fit ever", f"fit at n = {sizes}", "predict"],
                commands(here),
            ),
            "growth": ("The time for ten times the rows", ["", "em", "vem", "vb"], growth()),
        }
        for key in sys.argv[1:] or tables:
            table(*tables[key])
