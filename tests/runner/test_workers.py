"""The same table from any workers, through interruptions and deaths."""

import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import emvb

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

#: The environment steers the cells, because a change to the file would make them stale.
SOURCE = """
import os, signal, time
import numpy as np
import emvb

experiment = emvb.Experiment("Draws")

@experiment.cells(n=[3, 30], kind=["a", "b"], replicates=6)
def draws(n, kind, replicate, rng):
    with open(os.environ["LOG"], "a") as log:
        print(os.getpid(), file=log)
    time.sleep(float(os.environ.get("PAUSE", 0)))
    if (n, kind, replicate) == (30, "a", 3) and (fate := os.environ.get("DIE")):
        mark = os.environ["LOG"] + ".died"
        if fate == "always" or not os.path.exists(mark):
            open(mark, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
    return {"own": rng.normal(size=n).mean(), "global": np.random.rand()}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    (path := tmp_path / "draws.py").write_text(SOURCE)
    return path


@pytest.fixture
def expected(source):
    table = emvb.run(source, source.parent / "expected", workers=0).table
    (source.parent / "log").write_text("")
    assert table["own"].nunique() == table["global"].nunique() == 24
    return table


def calls(source):
    return [int(line) for line in (source.parent / "log").read_text().split()]


def assert_saved(source, expected):
    saved = pd.read_parquet(source.parent / "out/draws/results.parquet")
    pd.testing.assert_frame_equal(saved, expected, check_exact=True)


@pytest.mark.parametrize("workers", [1, 2])
def test_any_number_of_workers_gives_the_same_table(source, expected, workers):
    emvb.run(source, source.parent / "out", workers=workers)
    assert_saved(source, expected)
    assert len(calls(source)) == 24
    assert len(set(calls(source)) - {os.getpid()}) in (1, workers)


def test_a_lost_worker_is_replaced(source, expected, monkeypatch):
    monkeypatch.setenv("DIE", "once")
    assert emvb.run(source, source.parent / "out", workers=1).ok
    assert len(set(calls(source))) == 2
    assert_saved(source, expected)


def test_a_cell_that_kills_its_worker_fails_alone_and_is_tried_again(source, expected, monkeypatch):
    monkeypatch.setenv("DIE", "always")
    (failure,) = emvb.run(source, source.parent / "out", workers=1).failures
    assert (failure["labels"], failure["replicate"]) == ({"n": 30, "kind": "a"}, 3)
    assert "worker died" in failure["error"]
    monkeypatch.delenv("DIE")
    assert emvb.run(source, source.parent / "out", workers=0).reused == 23
    assert_saved(source, expected)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_a_run_stopped_halfway_is_finished_by_the_next(source, expected, how):
    psutil = pytest.importorskip("psutil")
    command = [sys.executable, "-m", "emvb", "run", source, "--out", source.parent / "out"]
    with subprocess.Popen(
        [*command, "--workers", "2"],
        env=os.environ | {"PAUSE": "0.21"},
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A shell's background job inherits a SIGINT that is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_for(lambda: len(calls(source)) >= 8)
        workers = [psutil.Process(pid) for pid in set(calls(source))]
        if how == "kill":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=120)[1].decode()
    if how == "ctrl-c":
        assert process.returncode == 130
        assert "Finished cells are kept" in said
        assert "Traceback" not in said

    def is_gone(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, workers)))
    begun = len(calls(source))
    again = emvb.run(source, source.parent / "out", workers=0)
    assert begun - 2 <= again.reused < 24
    assert len(calls(source)) == begun + 24 - again.reused
    assert_saved(source, expected)


def test_a_worker_compiles_once(tmp_path):
    import numba

    @numba.njit
    def double(x):
        return 2 * x

    experiment = emvb.Experiment("Compiling")

    @experiment.cells(replicates=6)
    def doubling(replicate):
        return {"ready": bool(double.signatures), "value": double(replicate)}

    table = emvb.run(experiment, tmp_path, workers=1).table
    assert table["ready"].tolist() == [False] + [True] * 5
    assert table["value"].tolist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.slow
def test_dask_gives_the_same_table_though_a_worker_dies(source, expected, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("DIE", "once")
    with distributed.LocalCluster(
        host="127.0.0.1",
        n_workers=2,
        threads_per_worker=2,
        dashboard_address="127.0.0.1:0",
        local_directory=source.parent / "dask",
    ) as cluster:
        command = [sys.executable, "-m", "emvb", "run", source, "--out", source.parent / "out"]
        flags = ["--scheduler", cluster.scheduler_address, "--json"]
        done = subprocess.run([*command, *flags], capture_output=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout)["experiments"][0]["cells"] == 24
    assert (source.parent / "log.died").exists()
    assert_saved(source, expected)
