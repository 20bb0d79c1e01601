"""What `emvb run` adds to each of 10,000 cells that do next to nothing, reports included."""

import time
from tempfile import TemporaryDirectory

from common import table

import emvb

CELLS = 10_000
experiment = emvb.Experiment("Overhead")


@experiment.cells(n=range(1, 11), replicates=CELLS // 10)
def tiny(n, rng):
    return {"x": n * rng.random()}


def milliseconds(out, **options):
    start = time.perf_counter()
    assert emvb.run(experiment, out, **options).ok
    return f"{1000 * (time.perf_counter() - start) / CELLS:.2f}"


def row(name, **options):
    with TemporaryDirectory() as out:
        return name, milliseconds(out, **options), milliseconds(out, **options)


def rows():
    from distributed import LocalCluster

    yield row("1 worker", workers=1)
    yield row("2 workers", workers=2)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
        yield row("Dask, 2 workers", scheduler=cluster.scheduler_address)


if __name__ == "__main__":
    table("The runner: milliseconds a cell", ["Where", "First run", "All reused"], rows())
