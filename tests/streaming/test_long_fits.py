"""Online fits, and fits that are interrupted."""

import numpy as np
import pytest
from click.testing import CliRunner

import emvb
from emvb.cli import main
from emvb.inference.loop import Runs
from tests.streaming.test_streaming import MODEL, PLAIN, blobs, saved

pytestmark = pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")


@pytest.mark.parametrize("method", ["em", "vb"])
@pytest.mark.parametrize("streamed", [False, True])
def test_batches_come_near_the_optimum_and_report_all_the_rows(method, streamed, tmp_path):
    frame = blobs(100_000).sort_values("a")
    source = saved(frame, tmp_path / "x.parquet", 40_000) if streamed else frame
    online, best = emvb.fit(MODEL, source, method, batch=1000), emvb.fit(MODEL, frame, method)
    assert online.status == "converged"
    assert -1e-3 < best.objective.value - online.objective.value < 0.5
    again = emvb.fit(MODEL, frame, method, init=online, max_iter=0)
    assert again.objective.value == pytest.approx(online.objective.value, rel=1e-9)


def test_batches_that_lack_a_rare_level_do_not_spoil_the_fit():
    frame = blobs(8000).assign(who=np.arange(8000) // 20, rare=np.arange(8000) >= 7900)
    frame["a"] += 9 * frame.rare + np.random.default_rng(1).normal(size=400)[frame.who]
    model = emvb.Mixed("a ~ b + rare + (1 | who)")
    best = emvb.fit(model, frame).log_likelihood
    assert emvb.fit(model, frame, batch=400).log_likelihood == pytest.approx(best, abs=5)


def test_too_few_steps_are_not_called_converged():
    start = {"means": [[0, 0], [0.5, 0.5]], "covariances": 4.0}
    assert emvb.fit(MODEL, blobs(), batch=100, max_iter=1, init=start).status == "max_iter"


@pytest.fixture
def interrupt(monkeypatch):
    """Press Ctrl-C, once, before the fourth step."""
    advance, calls = Runs.advance, []

    def interrupted(runs, which):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        advance(runs, which)

    monkeypatch.setattr(Runs, "advance", interrupted)


@pytest.mark.parametrize("method", ["em", "vb"])
def test_an_interrupted_fit_continues_where_it_stopped(interrupt, method):
    frame = blobs(500)
    with pytest.raises(emvb.Interrupted) as stop:
        emvb.fit(MODEL, frame, method, **PLAIN)
    part = stop.value.fit
    assert (part.status, part.iterations) == ("max_iter", 3)
    assert "interrupted" in repr(part)
    rest = emvb.fit(MODEL, frame, method, init=part, **PLAIN | {"max_iter": 2})
    whole = emvb.fit(MODEL, frame, method, **PLAIN)
    np.testing.assert_allclose(rest.parameters["means"], whole.parameters["means"], rtol=1e-10)


def test_the_command_keeps_the_state_and_overwrites_nothing(interrupt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fit.nc").write_text("an earlier result")
    command = ["fit", str(emvb.datasets.path("heights")), "-k", "2", "--out", "fit.nc"]
    result = CliRunner().invoke(main, command)
    assert (result.exit_code, (tmp_path / "fit.nc").read_text()) == (130, "an earlier result")
    assert "--init emvb-interrupted.nc" in result.stderr
    assert CliRunner().invoke(main, [*command, "--init", "emvb-interrupted.nc"]).exit_code == 0
    assert emvb.load("fit.nc").status == "converged"


def test_a_checkpoint_survives_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr("emvb.inference.watch.INTERVAL", 0)
    monkeypatch.setattr("emvb.fitting.checks.notes", None)
    with pytest.raises(TypeError):
        emvb.fit(MODEL, blobs(500), checkpoint=tmp_path / "c.nc", **PLAIN | {"max_iter": 3})
    assert emvb.load(tmp_path / "c.nc").iterations == 2
