"""Dask collections, on a real cluster on loopback."""

import os
import signal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client, LocalCluster

import emvb
from emvb.inference.sweep import Streamed
from tests.streaming.test_streaming import MODEL, PLAIN, assert_same_fit, blobs

pytestmark = pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        LocalCluster(host="127.0.0.1", silence_logs=50, **options) as cluster,
        Client(cluster) as own,
    ):
        yield own


def test_without_a_cluster():
    rows = blobs().to_numpy()
    assert_same_fit(MODEL, rows, da.from_array(rows, chunks=(2500, 1)), "vb")


def test_a_sequence_in_two_partitions_is_refused():
    frame = dd.from_pandas(blobs().assign(who=np.arange(6000) % 3), npartitions=3)
    with pytest.raises(emvb.InputError, match="several partitions"):
        emvb.fit(emvb.HMM(emvb.Gaussian(), 2), frame, sequence="who")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["em", "vb"])
def test_a_frame_on_a_cluster(client, method):
    frame = blobs().assign(w=np.arange(6000) % 3)
    parts = dd.from_pandas(frame, npartitions=4)
    whole, remote = assert_same_fit(MODEL, frame, parts, method, weights="w")
    np.testing.assert_array_equal(remote.predict(parts), whole.predict(frame))
    assert sum(map(len, client.has_what().values())) >= 4


@pytest.mark.slow
def test_groups_that_straddle_partitions_with_weights_beside_them(client):
    frame = blobs().assign(who=[f"g{row // 70:02}" for row in range(6000)], late=["u", "v"] * 3000)
    frame.loc[5900:, "late"] = "w"
    parts, weights = dd.from_pandas(frame, npartitions=4), da.arange(6000, chunks=999) % 3
    model = emvb.Mixed("a ~ b + late + (1 | who)")
    whole, _ = assert_same_fit(model, frame, parts, weights=weights)
    np.testing.assert_allclose(whole.predict(parts), whole.predict(frame))


@pytest.mark.slow
def test_a_worker_is_killed_during_a_fit(client, monkeypatch):
    rows, passes, total = blobs().to_numpy(), [], Streamed.total
    start = emvb.fit(MODEL, rows, max_iter=1).parameters

    def sabotaged(sweep, function):
        passes.append(None)
        if len(passes) == 3:
            busiest = max((held := client.has_what()), key=lambda worker: len(held[worker]))
            os.kill(client.run(os.getpid)[busiest], signal.SIGKILL)
        return total(sweep, function)

    monkeypatch.setattr(Streamed, "total", sabotaged)
    remote = emvb.fit(MODEL, da.from_array(rows, chunks=(1000, 2)), init=start, **PLAIN)
    assert len(passes) > 3
    expected = emvb.fit(MODEL, rows, init=start, **PLAIN).log_likelihood
    assert remote.log_likelihood == pytest.approx(expected, rel=1e-9)
