"""What the benchmarks share: simulated data, timing and Markdown tables."""

import os
import time
import warnings

import numpy as np
from threadpoolctl import threadpool_limits

import emvb


def one_thread():
    """Hold emvb, BLAS and OpenMP to one thread, and silence the warnings of cut-short fits."""
    warnings.simplefilter("ignore")
    os.environ["OMP_NUM_THREADS"] = "1"
    return threadpool_limits(1)


def seconds(*jobs, repeats=3, warm_up=True):
    """Each job's best time. They take turns, after one untimed run, so they share any noise."""
    times = np.empty((repeats + warm_up, len(jobs)))
    for repeat, index in np.ndindex(times.shape):
        start = time.perf_counter()
        jobs[index]()
        times[repeat, index] = time.perf_counter() - start
    return times[-repeats:].min(axis=0)


def textbook(model, data, iterations, method="em", threads=1, **options):
    """Exactly this many plain iterations."""
    plain = {"restarts": 1, "accelerate": False, "tol": 0, "max_iter": iterations}
    return emvb.fit(model, data, method, threads=threads, **plain, **options)


def gaussian_parameters(d, k, rng, separation=3.0):
    """Correlated components whose means are typically `separation` standard deviations apart."""
    roots = np.eye(d) + 0.3 * rng.standard_normal((k, d, d)) / np.sqrt(d)
    means = separation * rng.standard_normal((k, d)) / np.sqrt(2 * d)
    return {"means": means, "covariances": roots @ roots.mT}


def gaussian_mixture(n, d, k, seed=0):
    """(model, rows, a start) for an overlapping full-covariance mixture."""
    rng, model = np.random.default_rng(seed), emvb.Mixture(emvb.Gaussian(), k)
    truth = {"weights": np.full(k, 1 / k), **gaussian_parameters(d, k, rng)}
    start = truth | {"covariances": np.tile(np.eye(d), (k, 1, 1))}
    return model, model.simulate(n, truth, seed=seed).data, start


def table(title, header, rows):
    """Print rows as they are computed."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
