import gzip

import numpy as np
import openpyxl
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from emvb.data import as_data, read_table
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
        ("Results\na,b\n1.5,2\n,4\n1250.25,-6\n", "'Results'"),
        ("Results,\nSite,North\n,\na,b\n1.5,2\n,4\n1250.25,-6\n", "skipped 3 line"),
        ("a,b\n1.5,2\n,\n,4\n1250.25,-6\n,\n", "1 empty row"),
        ("c,a,b\nu,1.5,2\nv,,4\nw,1250.25,-6\nTotal,1251.75,0\n", "summary row"),
    ],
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
        ("a,b\n1,5,2,5\n3,5,4,5\n", {}, "commas in them"),
        ('a,b\n1,2\n3,4\n5,"x\n6,7\n', {}, "quote"),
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


@pytest.mark.parametrize("names", [("9007199254740992", "9007199254740993"), ("1_11", "11_1")])
def test_identifiers_are_not_merged_as_numbers(read, names):
    table = read("s,y\n{},1\n{},2\n".format(*names))
    assert as_data(table, sequence="s").lengths.tolist() == [1, 1]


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
