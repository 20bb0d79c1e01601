import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from emvb.data import as_data
from emvb.errors import InputError

nan = np.nan
GAPPY = [[1.5, 2], [nan, 4], [5, 0]]
NOISE = np.random.default_rng(0).normal(size=20)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (np.array(GAPPY), ("x0", "x1")),
        (np.ma.masked_equal([[1.5, 2], [-9, 4], [5, 0]], -9), ("x0", "x1")),
        (np.array([["1.5", "2"], ["", "4"], ["5", "0"]]), ("x0", "x1")),
        (np.array([[1.5, 2], [None, 4], [5, False]], dtype=object), ("x0", "x1")),
        ([[1.5, 2], [None, 4], (5, 0)], ("x0", "x1")),
        ([{"a": 1.5, "b": 2}, {"b": 4}, {"b": 0, "a": 5}], ("a", "b")),
        ({"a": [1.5, None, 5], "b": np.array([2, 4, 0])}, ("a", "b")),
        (pd.DataFrame(GAPPY, columns=["a", "b"]), ("a", "b")),
        (pd.DataFrame(GAPPY, columns=["a", "b"]).convert_dtypes(), ("a", "b")),
        (pd.DataFrame(GAPPY), ("x0", "x1")),
        (pd.DataFrame(GAPPY).astype("category"), ("x0", "x1")),
        (pd.DataFrame(GAPPY).convert_dtypes(dtype_backend="pyarrow"), ("x0", "x1")),
        (pl.DataFrame({"a": [1.5, None, 5], "b": [2, 4, 0]}), ("a", "b")),
    ],
)
def test_every_kind_of_table_gives_the_same_values(source, names):
    data = as_data(source)
    assert_array_equal(data.values, GAPPY)
    assert (data.columns, data.notes) == (names, ())


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ([True, None, False], "x0"),
        (pd.Series([True, None, False], dtype="boolean", name="a"), "a"),
        (pd.Series([1, None, 0], dtype="Int64"), "x0"),
        (pd.Series([1, None, 0], dtype="category"), "x0"),
        (pl.Series("a", [True, None, False]), "a"),
        (pl.Series("a", [1, None, 0]), "a"),
    ],
)
def test_a_series_is_one_column(source, name):
    data = as_data(source)
    assert_array_equal(data.values, [[1], [nan], [0]])
    assert data.columns == (name,)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, bool])
@pytest.mark.parametrize("columns", [None, ["x2", "x0"]])
def test_a_real_array_is_neither_copied_nor_scanned_whole(dtype, columns):
    array = np.zeros((2_000_000, 3), dtype=dtype)
    tracemalloc.start()
    data = as_data(array, columns=columns)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.shares_memory(data.values, array)
    assert peak < 1_000_000


@pytest.mark.parametrize("order", [[3, 1], [0, 2], [1], [0, 1, 3], [2, 1, 0]])
def test_columns_come_in_the_order_asked_for(order):
    array = np.arange(8).reshape(2, 4)
    assert_array_equal(as_data(array, columns=[f"x{j}" for j in order]).values, array[:, order])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (np.r_[np.zeros(200_000), np.inf], {}, "row 200001, column 'x0' holds inf"),
        ({"a": [1, 2], "b": [nan, nan]}, {}, "column 'b' is empty"),
        (np.array([[1, nan], [2, nan]]), {}, "column 'x1' is empty"),
        ({"a": ["1", "2", "x"], "b": [1, 2, 3]}, {}, "row 3, column 'a' holds 'x'"),
        ({"a": ["1%", "2%"], "b": [1, 2]}, {}, "'1%'.*remove the units"),
        ({"a": [*map(str, NOISE), "x"]}, {"text": True}, "row 21, column 'a' holds 'x'"),
        ({"a": ["u", "v"]}, {}, "no column can be modelled: 'a' holds text"),
        ({"a": ["u", "v"]}, {"columns": ["a"]}, "row 1.*numbers are needed"),
        ({"height": [1]}, {"columns": ["Hieght"]}, "did you mean 'height'"),
        ({"a": [1]}, {"columns": ["a", "a"]}, "'a' is asked for more than once"),
        ({"a": [1]}, {"columns": ["a"], "weights": "a"}, "cannot be observed"),
        ({"a": [1], "b": [1, 2]}, {}, "'b' has 2 rows"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "more than one column named 'a'"),
        ([], {}, "no rows"),
        (np.zeros((3, 0)), {}, "no columns"),
        (np.array(1.0), {}, r"shape \(\)"),
        (np.zeros((2, 2, 2)), {}, "time-series"),
        ([np.zeros((2, 2))] * 2, {}, "time-series"),
        ([pd.DataFrame({"a": [1, 2]})] * 2, {}, "time-series"),
        ([[1, 2], [3]], {}, "row 2 has 1 values"),
        (np.array([1j]), {}, "Complex"),
        (sparse.eye_array(2), {}, "sparse"),
        (None, {}, "NoneType"),
        ([1, 2], {"weights": [1, -1]}, "row 2, column 'weights' holds -1"),
        ([1, 2], {"weights": [nan, 1]}, "row 1, column 'weights' is empty"),
        ([1, 2], {"weights": [0, 0]}, "every weight is zero"),
        ([1, 2], {"weights": [1]}, "1 values, but the data have 2 rows"),
        ([1, 2], {"sequence": ["a", None]}, "row 2.*must name its sequence"),
        ([1, 2], {"labels": [0, -2]}, "row 2.*numbered from 0"),
        ([[1], []], {"sequences": True}, "sequence 2: the data have no rows"),
        ([np.eye(2), np.eye(1)], {"sequences": True}, "sequence 2 has columns 'x0', but"),
    ],
)
def test_bad_input_is_named(source, options, message):
    with pytest.raises(InputError, match=message):
        as_data(source, **options)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("id", np.arange(20) * 7),
        ("patientID", np.arange(20) % 3),
        ("subject_id", list("ab" * 10)),
        ("Unnamed: 0", np.arange(20) * 7),
        ("t", np.arange(1, 21)),
        ("visit", np.arange(20) % 4),
        ("Time (s)", np.arange(20) / 10),
        ("index", np.arange(20) ** 2),
        ("season", np.arange(2020, 2000, -1)),
        ("when", pd.date_range("2024-01-01", periods=20, tz="UTC")),
        ("day", ["2024-01-01"] * 20),
        ("name", [f"person {i}" for i in range(20)]),
    ],
)
def test_identifiers_are_left_out_with_a_note_unless_asked_for(name, cells):
    frame = pd.DataFrame({name: cells, "y": NOISE})
    data = as_data(frame, text=True)
    assert data.columns == ("y",)
    assert f"left out column {name!r}" in data.notes[0]
    assert as_data(frame, text=True, columns=[name, "y"]).columns == (name, "y")


@pytest.mark.parametrize(
    "source",
    [
        {"deaths": range(10), "days": NOISE[:10]},
        {"index": NOISE, "lipid": np.arange(20) % 3},
        {"age": range(30, 50), "y": NOISE},
        {"id": range(20)},
        {"index": np.arange(20) % 7, "flowering_date": np.arange(20) ** 2},
        {"time": np.sort(NOISE), "trial": np.arange(20) % 2},
    ],
)
def test_measurements_that_resemble_identifiers_are_kept(source):
    assert as_data(source).columns == tuple(source)


def test_a_counter_without_a_telling_name_is_kept_with_a_note():
    data = as_data({"dose": range(20), "y": NOISE})
    assert data.columns == ("dose", "y")
    assert "kept column 'dose'" in data.notes[0]


def test_columns_left_out_for_one_reason_share_a_note():
    words = ["a", "b"] * 10
    data = as_data({"sex": words, "id": np.arange(20), "x": NOISE, "site": words})
    assert [note.partition(";")[0] for note in data.notes] == [
        "left out columns 'sex', 'site', each of which holds text",
        "left out column 'id', which is named like an identifier",
    ]


def test_a_small_table_loses_its_id():
    assert as_data({"id": [1, 2, 3], "y": [0.5, 2, 1]}).columns == ("y",)


@pytest.mark.parametrize("times", [[1, 2, 3, 4], [0.5, 2, 2.25, 7]])
def test_a_clock_that_restarts_in_each_sequence_is_left_out(times):
    frame = pd.DataFrame({"s": np.tile(range(5), 4), "t": np.repeat(times, 5), "y": NOISE})
    parts = [part[["t", "y"]] for _, part in frame.groupby("s")]
    for data in as_data(frame, sequence="s", sequences=True), as_data(parts, sequences=True):
        assert data.columns == ("y",)
        assert "left out column 't'" in data.notes[0]


@pytest.mark.parametrize("source", [np.array, pd.DataFrame])
def test_integers_pick_columns_by_position(source):
    data = as_data(source([[1, 2, 3], [4, 5, 6]]), columns=[2, 0], weights=1)
    assert (data.values.tolist(), data.weights.tolist()) == ([[3, 1], [6, 4]], [2, 5])


def test_an_integer_is_a_name_before_it_is_a_position():
    assert as_data(pd.DataFrame({1: [7], 2: [8]}), columns=[1]).values.tolist() == [[7]]


def test_a_frequency_table_keeps_its_counter():
    data = as_data({"day": range(20), "n": [2] * 20}, weights="n")
    assert (data.columns, data.n, data.weights.dtype) == (("day",), 40, np.float64)


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame])
def test_text_becomes_codes_only_where_it_is_allowed(frame):
    data = as_data(frame({"a": ["v", None, "u"], "b": list("pqp"), "c": [1, 2, 3]}), text=["a"])
    assert_array_equal(data.values, [[1, 1], [nan, 2], [0, 3]])
    assert data.levels == {"a": ("u", "v")}
    assert "'b', which holds text" in data.notes[0]


def test_a_scale_with_a_word_in_it_is_labels():
    data = as_data({"a": [1, 2, 2, "refused"]}, text=True)
    assert data.levels == {"a": ("1", "2", "refused")}
    assert "not as numbers" in data.notes[0]


def test_sequences_are_gathered_with_their_weights_and_labels():
    source = {"y": [1, 2, 3, 4, 5], "s": list("bacab"), "z": ["v", "", "u", None, "-1"]}
    data = as_data(source, sequence="s", labels="z", weights=[10, 20, 30, 40, 50])
    assert data.values.T.tolist() == [[1, 5, 2, 4, 3]]
    assert data.lengths.tolist() == [2, 2, 1]
    assert data.source_rows.tolist() == [0, 4, 1, 3, 2]
    assert data.weights.tolist() == [10, 50, 20, 40, 30]
    assert (data.labels.tolist(), data.label_names) == ([1, -1, -1, -1, 0], ("u", "v"))


def test_long_sequence_numbers_stay_apart():
    data = as_data([1, 2, 3], sequence=[2**60 + 1, 2**60 + 1, 2**60])
    assert (data.lengths.tolist(), data.source_rows) == ([2, 1], None)


def test_integer_labels_are_indices():
    data = as_data([1, 2, 3, 4], labels=[2, nan, -1, 0])
    assert (data.labels.tolist(), data.label_names) == ([2, -1, -1, 0], ())


@pytest.mark.parametrize(
    ("source", "lengths", "width"),
    [
        ([[1], [2, 3, 4]], [1, 3], 1),
        ([np.array([1, 2]), np.array([3, 4])], [2, 2], 1),
        ([pd.Series([1], name="ann"), pd.Series([2, 3, 4], name="bo")], [1, 3], 1),
        ([[[1, 2]], [[3, 4]]], [1, 1], 2),
        (np.array([[[1], [2]], [[3], [4]]]), [2, 2], 1),
        ([pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [4], "a": [3]})], [1, 1], 2),
        ([[1, 2], [3, 4]], None, 2),
    ],
)
def test_lists_of_sequences(source, lengths, width):
    data = as_data(source, sequences=True)
    assert_array_equal(data.values, np.reshape([1, 2, 3, 4], (-1, width)))
    assert_array_equal(data.lengths, lengths)


def test_weights_may_be_given_sequence_by_sequence():
    data = as_data([[1], [2, 3]], sequences=True, weights=[[4], [5, 6]])
    assert data.weights.tolist() == [4, 5, 6]


def test_options_apply_to_data_and_keep_the_rest():
    source = {"a": list("uvw"), "b": [1, 2, 3], "w": [4, 5, 6]}
    data = as_data(source, text=True, labels=[0, 1, -1]).take(slice(1, 3))
    assert as_data(data) is data
    weighted = as_data(data, weights="w")
    assert weighted.values.tolist() == [[1, 2], [2, 3]]
    assert (weighted.levels, weighted.n) == (data.levels, 11)
    assert (weighted.labels.tolist(), weighted.source_rows.tolist()) == ([1, -1], [1, 2])


LIKE = (("a", "b"), {"b": ("01", "02", "other")})


@pytest.mark.parametrize(
    "source",
    [
        {"extra": ["x", "y"], "b": ["02", None], "a": [nan, nan]},
        {"a": [nan, nan], "b": [2, nan]},
        [[None, "02"], [None, None]],
    ],
)
def test_new_data_are_matched_to_the_training_data(source):
    data = as_data(source, like=LIKE)
    assert_array_equal(data.values, [[nan, 1], [nan, nan]])
    assert (data.columns, data.levels) == LIKE


def test_an_identifier_is_left_out_when_columns_are_matched_by_position():
    frame = pd.DataFrame({"id": np.arange(20.0), **dict.fromkeys("abcd", NOISE)})
    data = as_data(frame, like=(("x0", "x1", "x2", "x3"), {}))
    assert_array_equal(data.values, frame[list("abcd")])


def test_automatic_names_out_of_order_pick_the_columns_of_an_array():
    rows = NOISE.reshape(10, 2)
    assert_array_equal(as_data(rows, like=(("x1", "x0"), {})).values, rows[:, ::-1])


def test_long_integers_beside_floats_stay_apart():
    frame = pd.DataFrame({"unit": 2**60 + np.arange(20) // 10, **dict.fromkeys("abcd", NOISE)})
    assert as_data(frame, sequence="unit").lengths.tolist() == [10, 10]


def test_a_frame_matches_automatic_names_by_position():
    data = as_data({"id": [7], "q": [1], "p": [2]}, like=(("x0", "x1"), {}))
    assert data.values.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"a": [1, 2], "b": ["01", "new"]}, "row 2, column 'b' holds 'new'.*'other'"),
        ({"a": [1]}, "no column 'b'"),
        (np.zeros((2, 3)), "fitted to 2 columns.*have 3"),
    ],
)
def test_new_data_that_do_not_match(source, message):
    with pytest.raises(InputError, match=message):
        as_data(source, like=LIKE)


def test_libraries_load_only_when_needed():
    script = """
import io, sys
from emvb.data import as_data
from emvb.datasets import path
as_data([[1, 2]])
assert not {"pandas", "polars", "pyarrow", "scipy"} & sys.modules.keys()
from emvb.data import write_csv
data = as_data(path("faithful"), sequence="waiting")
write_csv(io.StringIO(), {"a": data.values[:2, 0], "b": ["u", None]})
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("width", [2, 3, 5])
def test_a_later_edit_of_a_frame_does_not_reach_the_data(width):
    frame = pd.DataFrame(np.exp(NOISE)[:, None] + np.arange(width)).add_prefix("c")
    data = as_data(frame, columns=["c0"], weights="c1")
    frame.iloc[:5] = 9.0
    assert_array_equal(data.values[:, 0], np.exp(NOISE))
    assert_array_equal(data.weights, np.exp(NOISE) + 1)
