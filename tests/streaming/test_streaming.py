"""Streamed sources give the fits, predictions and errors of the same rows in memory."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import emvb
from emvb.cli import main
from emvb.data import as_data, scan
from emvb.data.partitioned import Partitioned
from emvb.data.quantiles import quantiles
from emvb.problem import Problem
from tests.cases import CASES

pytestmark = pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")
PLAIN = {"restarts": 1, "accelerate": False, "tol": 0, "max_iter": 5}
MODEL = emvb.Mixture(emvb.Gaussian(), 2)


def blobs(n=6000, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        rng.normal(size=(n, 2)) + 4 * (rng.random((n, 1)) < 0.3), columns=["a", "b"]
    )


def saved(frame, path, cells=2000):
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_csv(path, index=False)
    return emvb.scan_table(path, cells=cells)


def assert_same_fit(model, frame, source, method="em", **roles):
    start = emvb.fit(model, frame, max_iter=2, **roles).parameters
    whole, parts = (
        emvb.fit(model, s, method, init=start, **PLAIN, **roles) for s in (frame, source)
    )
    assert isinstance(parts.problem.data, Partitioned)
    assert len(parts.problem.data.censuses) > 1
    assert (parts.n, parts.missing) == (pytest.approx(whole.n), whole.missing)
    assert parts.objective.value == pytest.approx(whole.objective.value, rel=1e-9)
    for name, value in whole.parameters.items():
        np.testing.assert_allclose(parts.parameters[name], value, rtol=1e-9, atol=1e-12)
    return whole, parts


@pytest.mark.parametrize("method", ["em", "map", "vb"])
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_file_with_weights_and_holes(method, suffix, tmp_path):
    frame = blobs().assign(w=np.arange(6000) % 4)
    frame.loc[::7, "a"] = np.nan
    frame.loc[::21, "b"] = np.nan
    assert_same_fit(MODEL, frame, saved(frame, tmp_path / f"x.{suffix}"), method, weights="w")


@pytest.mark.parametrize("name", [n for n, case in CASES.items() if "product" not in n])
def test_every_family(name, tmp_path):
    case = CASES[name]
    frame = pd.DataFrame(np.asarray(case.data(n=1500))).add_prefix("x")
    assert_same_fit(case.model(), frame, saved(frame, tmp_path / "x.parquet", 500), "map")


def test_levels_and_labels_that_first_appear_late(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"u": rng.choice(["b", "c"], 9000), "v": rng.integers(3, 6, 9000)})
    frame["known"] = None
    frame.loc[8000:, "u"], frame.loc[8500:, "v"] = "a", 0
    frame.loc[:5, "known"], frame.loc[8990:, "known"] = "young", "old"
    model, source = emvb.Mixture(emvb.Categorical(), 2), saved(frame, tmp_path / "x.parquet")
    whole, parts = assert_same_fit(model, frame, source, "vb", labels="known")
    assert (parts.profile.levels, parts.label_names) == (whole.profile.levels, ("old", "young"))


def test_sequences_are_never_cut(tmp_path):
    frame = blobs().assign(who=np.sort(np.random.default_rng(0).integers(40, size=6000)))
    source, model = saved(frame, tmp_path / "x.parquet"), emvb.HMM(emvb.Gaussian(), 2)
    whole, _ = assert_same_fit(model, frame, source, sequence="who")
    np.testing.assert_allclose(whole.score_samples(source), whole.score_samples(frame))


def test_interleaved_sequences_are_read_whole(tmp_path):
    frame = blobs().assign(who=np.arange(6000) % 3)
    source, model = saved(frame, tmp_path / "x.parquet"), emvb.HMM(emvb.Gaussian(), 2)
    data = Problem.of(model, source, stream=True, sequence="who").data
    assert data.lengths.tolist() == [2000] * 3


def test_a_memory_map(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "LARGE_CELLS", 1000)
    monkeypatch.setattr(scan, "PART_CELLS", 1000)
    np.save(tmp_path / "x.npy", rows := blobs().to_numpy().astype("float32"))
    assert_same_fit(MODEL, rows, np.load(tmp_path / "x.npy", mmap_mode="r"), "vb")
    private = np.load(tmp_path / "x.npy", mmap_mode="c")
    private += 5
    assert_same_fit(MODEL, rows + 5, private, "vb")


@pytest.mark.parametrize("weighted", [False, True])
def test_quantiles_are_exact(weighted, tmp_path, monkeypatch):
    monkeypatch.setattr("emvb.streaming.GLIMPSE_ROWS", 50)
    frame = blobs().assign(ties=np.arange(6000) % 5 // 3, w=1 + np.arange(6000) % 3)
    frame.loc[::5, "a"] = np.nan
    roles, levels = {"weights": "w"} if weighted else {}, np.linspace(0, 1, 65)
    data = Problem.of(MODEL, saved(frame, tmp_path / "x.parquet"), stream=True, **roles).data
    np.testing.assert_array_equal(
        quantiles(data, levels), quantiles(as_data(frame, **roles), levels)
    )


def test_defaults_find_a_rare_cluster_in_sorted_rows(tmp_path):
    frame = blobs(60_000).sort_values("a", ignore_index=True)
    frame.loc[59_980:] += 40
    model = emvb.Mixture(emvb.Gaussian(), 3)
    parts = emvb.fit(model, saved(frame, tmp_path / "x.parquet", 20_000))
    whole = emvb.fit(model, frame)
    assert parts.log_likelihood == pytest.approx(whole.log_likelihood, abs=1e-3)
    assert parts.counts[2] == pytest.approx(20)
    np.testing.assert_allclose(parts.standard_errors["means"], whole.standard_errors["means"], 1e-2)


def test_an_error_counts_rows_from_the_top(tmp_path):
    frame = pd.DataFrame({"c": np.arange(9000.0) % 7})
    frame.loc[7776, "c"] = 2.5
    with pytest.raises(emvb.InputError, match=r"row 7777, column 'c' holds 2\.5"):
        emvb.fit(emvb.Mixture(emvb.Poisson(), 2), saved(frame, tmp_path / "x.parquet"))


def test_predictions(tmp_path, monkeypatch):
    frame = blobs()
    fit, source = emvb.fit(MODEL, frame, "vb"), saved(frame, tmp_path / "x.csv")
    expected = pd.DataFrame(fit.predictions(frame))
    assert len(list(fit.predictions_in_parts(source))) > 1
    pd.testing.assert_frame_equal(pd.DataFrame(fit.predictions(source)), expected)
    assert fit.score(source) == pytest.approx(fit.score(frame))

    monkeypatch.setattr(scan, "LARGE_CELLS", 1000)
    monkeypatch.setattr(scan, "PART_CELLS", 1000)
    fit.save(tmp_path / "fit.nc")
    names = [str(tmp_path / name) for name in ("fit.nc", "x.csv", "out.csv")]
    assert CliRunner().invoke(main, ["predict", *names[:2], "--out", names[2]]).exit_code == 0
    pd.testing.assert_frame_equal(pd.read_csv(names[2]), expected)


def test_select_explain_and_compare(tmp_path, monkeypatch):
    monkeypatch.setattr("emvb.comparison.plan._STREAMED_CELLS", 2000)
    source = saved(frame := blobs(), tmp_path / "x.parquet")
    chosen = emvb.select(MODEL, source, [1, 2], folds=2)
    assert chosen.best["bic"].em.bic == pytest.approx(emvb.fit(MODEL, frame).bic)
    assert repr(chosen).count("not estimated for streamed data") == 1
    assert emvb.explain(MODEL, source).latent.cost == emvb.explain(MODEL, frame).latent.cost
    comparison = emvb.compare(MODEL, source, "em,vb", folds=0, evidence=False)
    assert any("a random 1,00" in note and "of the 6,000 rows" in note for note in comparison.notes)


def test_what_needs_every_row_says_so(tmp_path):
    fit = emvb.fit(MODEL, saved(blobs(), tmp_path / "x.parquet"))
    with pytest.raises(emvb.InputError, match="being streamed"):
        emvb.bootstrap(fit, 5)
