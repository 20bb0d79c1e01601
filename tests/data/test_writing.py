import csv
import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from emvb.data import as_data, write_csv
from emvb.data.atomic import replacing
from emvb.errors import InputError


@pytest.mark.parametrize("width", [1, 2])
def test_floats_come_back_exactly(tmp_path, width):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, width)) * 10.0 ** rng.integers(-300, 300, size=(300, 1))
    values[-1, 0] = np.nan
    write_csv(tmp_path / "out.csv", dict(zip("ab", values.T, strict=False)))
    assert_array_equal(as_data(tmp_path / "out.csv").values, values)


def test_text_stays_text():
    stream = io.StringIO()
    write_csv(stream, {"=a": ["=1+1", "@x", 'é,"\n', None], "n": np.array([-1, 0, 1, 2**60 + 1])})
    assert list(csv.reader(io.StringIO(stream.getvalue()))) == [
        ["'=a", "n"],
        ["'=1+1", "-1"],
        ["'@x", "0"],
        ['é,"\n', "1"],
        ["", str(2**60 + 1)],
    ]


def test_a_long_table_keeps_its_order():
    stream = io.StringIO()
    write_csv(stream, {"n": np.arange(600_000)})
    assert stream.getvalue().split() == ["n", *map(str, range(600_000))]


def test_columns_must_be_equally_long():
    with pytest.raises(InputError, match="same length"):
        write_csv(io.StringIO(), {"a": [1], "b": [1, 2]})


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail():
        with replacing(target) as temporary:
            temporary.write_text("half")
            raise KeyboardInterrupt

    target = tmp_path / "out.csv"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        fail()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_links_and_permissions_survive(tmp_path):
    target, link, ordinary = (tmp_path / name for name in ("target", "link", "ordinary"))
    link.symlink_to(target)
    ordinary.touch()
    write_csv(link, {"a": np.array([1])})
    assert target.stat().st_mode == ordinary.stat().st_mode
    target.chmod(0o640)
    write_csv(link, {"a": np.array([2])})
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("a\n2\n", 0o640)
    assert link.is_symlink()


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot write .*absent"):
        write_csv(tmp_path / "absent" / "out.csv", {"a": [1]})
