import datetime
import gzip
import os
import tracemalloc

import numpy as np
import openpyxl
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from emvb.data import as_data, delimited, read_table, scan_table
from emvb.errors import InputError

nan = np.nan
CLEAN = [[1.5, 2], [nan, 4], [1250.25, -6]]


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("a,b\n1.5,2\n,4\n1250.25,-6", ""),
        ("\ufeffa,b\r\n1.5,2\r\nNA,4\n1250.25,-6\r", ""),
        ("a\tb\n1.5\t2\n#N/A\t4\n1.25025e3\t-6\n", ""),
        ("a;b\n1,5;2\n-;4\n1.250,25;−6\n", ""),
        ('a,b\n"1,5",2\n?,4\n"1250,25",-6\n', ""),
        ('"a", "b"\n 1.5 , "2"\n  \n\n n/a ,4\n"1,250.25",-6\n\n', ""),
        ("  a    b\n  1.5  2\n  NA   4\n1250.25  -6 \n", ""),
        ("a,b\n1.5,2,\n,4,\n1250.25,-6,\n", "no name and no values"),
        ("a,b,\n1.5,2\n,4\n1250.25,-6\n", ""),
        (",a,b\n0,1.5,2\n1,,4\n2,1250.25,-6\n", "unnamed index"),
        ("a\tb\nr1\t1.5\t2\nr2\tNA\t4\nr3\t1250.25\t-6\n", "unnamed index"),
        ("a,b,c\n1.5,2,x;y\n,4,x;z\n1250.25,-6,y;z\n", "holds text"),
        ("# a b\n1.5 2\nnan 4\n1250.25 -6\n", ""),
        ("# a,b\n1.5,2\nnan,4\n1250.25,-6\n", ""),
        ("# my data\na b\n1.5 2\nnan 4\n1250.25 -6\n", "skipped 1 line"),
        ("# from a b\n" * 90 + "# a b\n1.5 2\nnan 4\n1250.25 -6\n", "skipped 90 line"),
        ("Results\na,b\n1.5,2\n,4\n1250.25,-6\n", "'Results'"),
        ("Results,\nSite,North\n,\na,b\n1.5,2\n,4\n1250.25,-6\n", "skipped 3 line"),
        ("a,b\n1.5,2\n,\n,4\n1250.25,-6\n,\n", "1 empty row"),
        ("c,a,b\nu,1.5,2\nv,,4\nw,1250.25,-6\nTotal,1251.75,0\n", "summary row"),
    ],
    ids=lambda value: value[:30],
)
def test_files_as_people_save_them(read, content, note):
    data = as_data(read(content))
    assert_array_equal(data.values, CLEAN)
    assert data.columns == ("a", "b")
    assert note in " ".join(data.notes) if note else not data.notes


@pytest.mark.parametrize(
    "content",
    [
        "body height\n170.5\n\n165\n\n",
        "body height\n170,5\nNA\n165\n",
        'body height\n"170,5"\n""\n165\n',
        "Survey, 2024\n\nbody height\n170.5\n\n165\n",
        "# Survey\nbody height\n170.5\n\n165\n",
    ],
)
def test_one_column(read, content):
    data = as_data(read(content))
    assert_array_equal(data.values, [[170.5], [nan], [165]])
    assert data.columns == ("body height",)


def test_no_header(read):
    data = as_data(read("1.5,2\n,4\n1250.25,-6\n"))
    assert_array_equal(data.values, CLEAN)
    assert data.columns == ("x0", "x1")
    assert "--header" in data.notes[0]


@pytest.mark.parametrize(
    ("content", "message", "options", "values"),
    [
        ('a,b\n"1,234",5\n', "--decimal", {"decimal": "."}, [[1234, 5]]),
        ("a\n1,234\n5\n", "--decimal", {"decimal": ","}, [[1.234], [5]]),
        ("a;b\n1.234;5\n", "--decimal", {"decimal": ","}, [[1234, 5]]),
        ("170,5\n165,2\n", "--decimal ,", {"decimal": ","}, [[170.5], [165.2]]),
        ("170,5\n165,2\n", "--delimiter ,", {"delimiter": ","}, [[170, 5], [165, 2]]),
        ("2019,2020\n1.5,2.5\n", "--header", {"header": True}, [[1.5, 2.5]]),
        ("Title\na\n1\n2\n", "--skip", {"skip": 1}, [[1], [2]]),
        ("Title\n1.5,2\n3,4\n", "--skip 1", {"skip": 1}, [[1.5, 2], [3, 4]]),
        ("a\n1\n2\nlost\n", "row 3.*--na", {"na": "lost"}, [[1], [2], [nan]]),
        ("a:b\n1:2\n", "--delimiter", {"delimiter": ":"}, [[1, 2]]),
        ("größe\n1\n".encode("cp1252"), "--encoding", {"encoding": "cp1252"}, [[1]]),
        ("a\n1\n".encode("utf-16"), "--encoding", {"encoding": "utf-16"}, [[1]]),
    ],
)
def test_the_flag_that_a_message_names_mends_the_file(read, content, message, options, values):
    with pytest.raises(InputError, match=message):
        as_data(read(content))
    assert_array_equal(as_data(read(content, **options)).values, values)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("Title\na,b\n1,2\n3,4\n5\n6,7\n", {}, "line 5 has 1 cell"),
        ("a,b\n" + "1,2\n" * 600 + "1,2,3\n", {}, "line 602 has 3 cell"),
        ("a,b\n1,2\n3,4,\n5,6\n", {}, "line 3 has 3 cell"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", {}, "commas in them"),
        ('a,b\n1,2\n3,4\n5,"x\n6,7\n', {}, "line 4 has a quote"),
        ('a,b\n1,2\n3,"x\n4,5\n6,"y\n7,8\n', {}, "line 3 has a quote"),
        ("a,a\n1,2\n", {}, "more than one column named 'a'"),
        ("", {}, "no rows"),
        ("a,b\n", {}, "no rows below the header"),
        ("a\n1\n", {"encoding": "klingon"}, "not a known text encoding"),
        ("a\n1\n", {"sheet": "x"}, "--sheet does not apply"),
        ("a\n1\n", {"name": "t.csv.gz"}, "gzip"),
        ("a\n1\n", {"name": "t.parquet"}, "not readable Parquet"),
        ("a\n1\n", {"name": "t.xlsx"}, "not a readable workbook"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_broken_files(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: No such file"):
        as_data(tmp_path / "absent.csv")


def test_late_rows_decide_the_type_too(read):
    top = "a,b\n" + "1,2\n" * 30_000
    assert as_data(read(top + "2.5,2\n")).values[-1].tolist() == [2.5, 2]
    with pytest.raises(InputError, match="row 30001, column 'b' holds 'oops'"):
        as_data(read(top + "1,oops\n"))


def test_labels_booleans_and_missing_codes(read):
    table = read('a,b,c\nNone,TRUE,-999.0\n"x,\ny",false,1\nNA,,2\n', na=["-999"])
    data = as_data(table, text=True)
    assert_array_equal(data.values, [[0, 1, nan], [1, 0, 1], [nan, nan, 2]])
    assert data.levels == {"a": ("None", "x,\ny")}


@pytest.mark.parametrize(
    "names", [("9007199254740992", "9007199254740993"), ("1_11", "11_1"), ("1.1", "1.10")]
)
def test_identifiers_are_not_merged_as_numbers(read, names):
    table = read("s,y\n{0},1\n,\n{1},2\n{0},3\n".format(*names))
    assert as_data(table, sequence="s").lengths.tolist() == [2, 1]


def test_labels_are_named_as_written(read):
    data = as_data(read("z,y\n1.10,1\nNA,2\n1.1,3\n"), labels="z")
    assert (data.labels.tolist(), data.label_names) == ([1, -1, 0], ("1.1", "1.10"))


def test_a_file_that_changes_under_its_table_is_noticed(read):
    table = read("s,y\n1,1\n2,2\n")
    read("s,y\n1,1\n")
    with pytest.raises(InputError, match="has changed"):
        as_data(table, sequence="s")


def test_blocks_join_up(read, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 1)
    rows = "".join(f'{i / 4},"x\ny",0{i % 3}\n' for i in range(5000))
    data = as_data(read(f"a,b,c\n{rows}0,z,other\n\n\n"), text=True)
    assert_array_equal(data.values[:-1, 0], np.arange(5000) / 4)
    assert data.levels == {"b": ("x\ny", "z"), "c": ("00", "01", "02", "other")}


def test_numbers_are_held_once(tmp_path):
    path = tmp_path / "long.csv"
    path.write_text("a,b\n" + "0.25,0.5\n0.5,0.75\n" * 1_500_000)
    tracemalloc.start()
    data = as_data(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.6 * data.values.nbytes


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, b"a,b\n1,u\n2,v\n")
    os.close(writing)
    assert as_data(f"/dev/fd/{reading}", text=True).values.tolist() == [[1, 0], [2, 1]]
    os.close(reading)


def test_a_name_may_start_with_a_hash(read):
    assert read("# of cases,b\n1,2\n3,5\n").names == ("# of cases", "b")


def test_an_empty_row_is_a_gap_in_a_time_series(read):
    table = read("a,b\n1,2\n,\n3,4\n")
    assert_array_equal(as_data(table, sequences=True).values, [[1, 2], [nan, nan], [3, 4]])
    assert as_data(table, weights="b").n == 6


def test_an_unlabelled_total_is_pointed_out(read):
    data = as_data(read("a,b\n1,2\n3,4\n5,7\n9,13\n"))
    assert len(data) == 4
    assert "sum of those above" in data.notes[0]


def test_gzip(read):
    assert as_data(read(gzip.compress(b"a\tb\n1\t2\n"), "t.tsv.gz")).values.tolist() == [[1, 2]]


def test_parquet_paths_are_taken_literally(tmp_path):
    folder = tmp_path / "site=it's"
    folder.mkdir()
    frame = pl.DataFrame({"a": [1.5, None], "b": [None, 3], "c": ["u", None]})
    frame.write_parquet(folder / "t.parquet")
    (folder / "t.parquet").rename(folder / "t[1].parquet")
    frame.head(1).write_parquet(folder / "t1.parquet")
    data = as_data(folder / "t[1].parquet", text=True)
    assert_array_equal(data.values, [[1.5, nan, 0], [nan, 3, nan]])


def test_parquet_types(tmp_path):
    frame = pl.DataFrame(
        {
            "s": [2**60, 2**60 + 1],
            "flag": [True, None],
            "small": pl.Series([1.5, 2], dtype=pl.Float32),
            "country": pl.Series(["NA", "ZA"], dtype=pl.Categorical),
            "when": [datetime.datetime(2024, 1, 1), None],
            "tags": [[1], [2, 3]],
        }
    )
    frame.write_parquet(tmp_path / "t.parquet")
    data = as_data(tmp_path / "t.parquet", sequence="s", text=True)
    assert_array_equal(data.values, [[1, 1.5, 0], [nan, 2, 1]])
    assert data.lengths.tolist() == [1, 1]
    assert [note.split("'")[1] for note in data.notes] == ["tags", "when"]


def test_a_wrong_option_is_refused_before_a_scan_begins():
    with pytest.raises(InputError, match=r"no option 'sep'.*delimiter"):
        scan_table("absent.csv", sep=";")


def test_error_cells_are_missing_with_a_note(tmp_path):
    book = openpyxl.Workbook()
    for row in [["a", "b"], [1.5, 2], ["#DIV/0!", 4], [1250.25, -6]]:
        book.active.append(row)
    book.save(tmp_path / "book.xlsx")
    data = as_data(tmp_path / "book.xlsx")
    assert_array_equal(data.values, CLEAN)
    assert "#DIV/0! in row 3, column 1" in data.notes[0]


def test_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Cover page"])
    sheet = book.create_sheet("Results")
    for row in [["Title"], [], ["a", "b"], [1.5, 2], [None, "4"], [], [1250.25, -6]]:
        sheet.append([None, *row])
    path = tmp_path / "book.xlsx"
    book.save(path)
    assert "read sheet 'Results'" in as_data(path).notes[0]
    for options in [{}, {"sheet": "Results"}, {"sheet": "2", "decimal": ","}]:
        assert_array_equal(as_data(read_table(path, **options)).values, CLEAN)
    with pytest.raises(InputError, match="did you mean 'Results'"):
        read_table(path, sheet="result")


def test_a_vocabulary_with_a_few_numbers_is_a_header(read):
    words = ["10", "16", *(f"word{letter}" for letter in "abcdefghijklmnopqrst")]
    table = read(f"{','.join(words)}\n{'1,' * 21}0\n{'2,' * 21}3\n")
    assert [column.name for column in table.columns] == words
