"""Sources whose first rows, or single parts, are unlike the whole."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import emvb
from emvb import streaming
from emvb.data import scan
from emvb.data.partitioned import Partitioned, concatenate
from emvb.problem import Problem
from tests.streaming.test_streaming import MODEL, assert_same_fit, blobs, saved

pytestmark = pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")
HMM, N = emvb.HMM(emvb.Gaussian(), 2), 900
ROW = np.arange(N)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(streaming, "_HEAD_ROWS", 50)
    monkeypatch.setattr(scan, "LARGE_CELLS", 400)
    monkeypatch.setattr(scan, "PART_CELLS", 400)


@pytest.fixture(params=["csv", "csv.gz", "parquet", "dask"])
def both(request, tmp_path):
    """A frame as a source that is read whole, and as one that is streamed."""

    def sources(frame):
        if request.param == "dask":
            return frame, dd.from_pandas(frame, npartitions=7)
        source = saved(
            frame, tmp_path / f"x.{request.param}", 400 if request.param == "parquet" else 150
        )
        return source.read(), source

    return sources


def assert_same_data(model, whole, source, **roles):
    """The parts, one below the other, are the data that reading the whole gives."""
    expected = Problem.of(model, whole, **roles).data
    data = Problem.of(model, source, stream=True, **roles).data
    assert isinstance(data, Partitioned)
    assert len(data.censuses) > 1
    assert (data.columns, data.levels) == (expected.columns, expected.levels)
    assert (data.label_names, data.missing_as_given) == (
        expected.label_names,
        expected.missing_as_given,
    )
    found = concatenate(list(data.map(lambda part: part)))
    for name in ("values", "weights", "lengths", "labels"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name)
    return data, expected


def test_parts_with_no_weight(both):
    frame = blobs(N).assign(w=1.0 * ((ROW > 300) & (ROW < 650)), time=ROW)
    data, expected = assert_same_data(MODEL, *both(frame), weights="w")
    assert data.notes == expected.notes
    assert_same_data(
        HMM, *both(frame.assign(who=ROW // 5, w=ROW // 300)), weights="w", sequence="who"
    )
    with pytest.raises(emvb.InputError, match="every weight is zero"):
        emvb.fit(MODEL, both(frame.assign(w=0))[1], weights="w")


@pytest.mark.parametrize("blank", [["a"], ["a", "b"]])
def test_parts_with_no_values_leave_counters_out_all_the_same(both, blank):
    frame = blobs(N).assign(time=ROW, index=ROW[::-1])
    frame.loc[:400, blank] = np.nan
    data, expected = assert_same_data(MODEL, *both(frame))
    assert (data.columns, sorted(data.notes)) == (("a", "b"), sorted(expected.notes))


def test_a_bad_cell_among_late_values_has_its_own_row(both):
    frame = blobs(N)
    frame.loc[:700, "a"], frame.loc[701, "a"] = np.nan, np.inf
    with pytest.raises(emvb.InputError, match="row 702, column 'a' holds inf"):
        emvb.fit(MODEL, both(frame)[1])


def test_labels_that_look_like_numbers_until_late(both):
    answers = np.array(["01", "02", "03", "refused"])
    frame = pd.DataFrame({"u": answers[ROW % 2 + ROW // 400], "v": ROW % 3})
    frame["known"] = np.where(ROW < 300, None, np.where(ROW < 890, "2", "other"))
    assert_same_data(emvb.Mixture(emvb.Categorical(), 3), *both(frame), labels="known")


def test_a_formula_with_counters_and_levels_that_come_late_or_never_count(both):
    frame = blobs(N).assign(time=ROW, index=ROW[::-1], g=np.array([*"uvwxyz"])[ROW // 150])
    frame.loc[frame.g == "x", "a"] = np.nan
    data, _ = assert_same_data(emvb.Regression("a ~ ."), *both(frame))
    assert (data.columns, data.levels["g"]) == (("a", "b", "g"), tuple("uvwyz"))


@pytest.mark.parametrize("ids", [ROW // 7, 2**60 + ROW // 7 * 99, [f"s{i:03}" for i in ROW // 7]])
def test_units_stay_whole_and_distinct(both, ids):
    sources = both(blobs(N).assign(who=ids))
    assert_same_data(HMM, *sources, sequence="who")
    assert_same_data(emvb.Mixed("a ~ b + (1 | who)"), *sources)


def test_a_partition_for_each_sequence_stays_so():
    frame = blobs(N).assign(who=ROW // 300)
    data, _ = assert_same_data(HMM, frame, dd.from_pandas(frame, npartitions=3), sequence=2)
    assert len(data.censuses) == 3


def test_a_categorical_column_of_numbers_is_a_factor():
    frame = blobs(N).assign(g=pd.Categorical(ROW // 300))
    source = dd.from_pandas(frame, npartitions=4)
    assert assert_same_data(emvb.Regression("a ~ g"), frame, source)[0].levels


@pytest.mark.parametrize("kind", [np.asarray, pd.Series, lambda x: da.from_array(x, chunks=77)])
def test_roles_given_as_arrays(kind, tmp_path):
    np.save(tmp_path / "x.npy", rows := blobs(N).to_numpy())
    roles = {"weights": kind(ROW // 9 % 4), "sequence": kind(ROW // 9)}
    for source in (np.load(tmp_path / "x.npy", mmap_mode="r"), da.from_array(rows, chunks=200)):
        assert_same_data(HMM, rows, source, **roles)
        assert_same_data(MODEL, rows, source, labels=kind(ROW // 400 - 1))
        with pytest.raises(emvb.InputError, match="weights has 899 values, but the data have 900"):
            emvb.fit(MODEL, source, weights=kind(ROW[1:]))
    fit, _ = assert_same_fit(HMM, rows, source, **roles)
    assert fit.score(source, **roles) == pytest.approx(fit.score(rows, **roles))


def test_an_array_of_sequences(tmp_path):
    np.save(tmp_path / "x.npy", rows := blobs(N).to_numpy().reshape(45, 20, 2))
    for source in (np.load(tmp_path / "x.npy", mmap_mode="r"), da.from_array(rows, chunks=8)):
        assert_same_data(HMM, rows, source)


def test_reading_whole_is_never_silent(tmp_path):
    frame = blobs(N)
    data = Problem.of(HMM, dd.from_pandas(frame, npartitions=3), stream=True).data
    assert "brought all the rows" in data.notes[0]
    source = saved(frame.assign(who=ROW % 3), tmp_path / "x.csv", 400)
    with pytest.warns(emvb.EmvbWarning, match="all are read into memory"):
        Problem.of(HMM, source, stream=True, sequence="who")


def test_a_folder_of_parquet_files(tmp_path):
    frame = blobs(N).assign(who=ROW // 7)
    dd.from_pandas(frame, npartitions=12).to_parquet(tmp_path / "plain")
    assert_same_data(HMM, frame, tmp_path / "plain", sequence="who")
    frame = blobs(N).assign(site=np.where(ROW < 500, "a/b", "c"))
    frame.to_parquet(tmp_path / "keyed", partition_cols=["site"])
    for whole in (frame, emvb.read_table(tmp_path / "keyed")):
        assert_same_data(emvb.Regression("a ~ ."), whole, tmp_path / "keyed")
    frame[["a"]].to_parquet(tmp_path / "plain" / "stray.parquet")
    with pytest.raises(emvb.InputError, match=r"stray\.parquet has the columns 'a', but"):
        emvb.fit(MODEL, tmp_path / "plain")


def test_a_file_that_changes_is_noticed(tmp_path):
    fit, source = emvb.fit(MODEL, blobs(N)), saved(blobs(N), tmp_path / "x.csv", 400)
    next(parts := fit.predictions_in_parts(source))
    saved(blobs(N // 2), tmp_path / "x.csv")
    with pytest.raises(emvb.InputError, match="changed while it was being read"):
        list(parts)


def test_a_sample_gives_each_part_its_weight(tmp_path):
    frame = pd.DataFrame({"a": 1.0 * (ROW < 200), "w": np.where(ROW < 200, 70, 2)})
    data = Problem.of(
        MODEL, saved(frame, tmp_path / "x.parquet", 400), stream=True, weights="w"
    ).data
    sample = data.subsample(MODEL.layout.subsample, 100, np.random.default_rng(0))
    assert sample.weights @ sample.values[:, 0] / sample.n == pytest.approx(10 / 11)


@pytest.mark.parametrize("words", [ROW * 7 % 13 + ROW // 100, np.array([*"abcdefghi"])[ROW // 100]])
def test_documents(both, words):
    frame = pd.DataFrame({"doc": ROW // 11, "word": words, "count": 1 + ROW % 3})
    assert_same_data(emvb.LDA(2), *both(frame), sequence="doc")
