"""What is kept between runs, and what makes it stale."""

import sys
import textwrap

import pandas as pd
import pytest

import emvb
from emvb.runner import schedule

SOURCE = """
import dataclasses, functools, pathlib
import numpy as np, pyarrow.parquet
import emvb
import neighbour

HERE = pathlib.Path(__file__).parent
SIZES, SCALE, LOADED = [1, 2], 1.0, np.loadtxt(HERE / "early.txt")
experiment = emvb.Experiment("Sums")

@dataclasses.dataclass
class Shift:
    by: float = 0.25
    def apply(self, x):
        return x + self.by

@functools.cache
def late(name):
    return float((HERE / (name + ".txt")).read_text())

@experiment.cells(n=SIZES, shift={"one": Shift(), "two": Shift(2)}, replicates=2)
def sums(n, shift, rng, power=1):
    import inner
    with open(HERE / "calls.log", "a") as log:
        log.write(".")
    native = pyarrow.parquet.ParquetFile(str(HERE / "native.parquet")).read()["x"][0].as_py()
    files = float(LOADED) + late("late") + native + neighbour.value() + inner.VALUE
    return {"sum": shift.apply(SCALE * rng.random(n).sum()) ** power + files}

@experiment.report
def report(page, sums):
    page.finding("Words.")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (tmp_path / "sums.py").write_text(SOURCE)
    (tmp_path / "neighbour.py").write_text("def value():\n    return 100\n")
    (tmp_path / "inner.py").write_text("VALUE = 1000\n")
    (tmp_path / "early.txt").write_text("3")
    (tmp_path / "late.txt").write_text("5")
    pd.DataFrame({"x": [7]}).to_parquet(tmp_path / "native.parquet")
    return tmp_path


def run(folder, out="out", **options):
    try:
        results = emvb.run(folder / "sums.py", folder / out, workers=0, **options)
    finally:
        sys.modules.pop("inner", None)
    assert results.ok, results
    return results


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "new", "reused", "cells"),
    [
        ("sums.py", "import emvb", "import emvb  # A comment.\n\n", 8, 8),
        ("sums.py", "Words.", "Other words.", 8, 8),
        ("sums.py", '"Sums"', '"Totals"', 8, 8),
        ("sums.py", "[1, 2]", "[5, 2, 1]", 8, 12),
        ("sums.py", "replicates=2", "replicates=3", 8, 12),
        ("sums.py", "Shift(2)", "Shift(3)", 4, 8),
        ("sums.py", "x + self.by", "x - self.by", 0, 8),
        ("sums.py", "1.0, np", "1.5, np", 0, 8),
        ("sums.py", "power=1", "power=2", 0, 8),
        ("sums.py", ".sum()", ".mean()", 0, 8),
        ("sums.py", "return float((", "return -float((", 0, 8),
        ("neighbour.py", "100", "200", 0, 8),
        ("inner.py", "1000", "2000", 0, 8),
        ("early.txt", "3", "4", 0, 8),
        ("late.txt", "5", "6", 0, 8),
    ],
)
def test_an_edit_redoes_just_the_cells_that_it_affects(folder, file, old, new, reused, cells):
    run(folder)
    edit(folder / file, old, new)
    again = run(folder)
    assert (again.reused, again.cells) == (reused, cells)
    assert len((folder / "calls.log").read_text()) == 8 + cells - reused
    pd.testing.assert_frame_equal(again.table, run(folder, "fresh").table, check_exact=True)


def test_a_file_that_python_never_opens_still_counts(folder):
    before = run(folder).table["sum"]
    pd.DataFrame({"x": [8]}).to_parquet(folder / "native.parquet")
    assert (run(folder).table["sum"] - before).to_numpy() == pytest.approx(1)


def test_another_seed_or_another_emvb_reuses_nothing(folder, monkeypatch):
    first, other = run(folder), run(folder, seed=1)
    assert other.reused == 0
    assert not set(first.table["sum"]) & set(other.table["sum"])
    assert run(folder).reused == 8
    monkeypatch.setattr(schedule, "emvb_digest", lambda: "the next release")
    assert run(folder).reused == 0


def test_a_full_run_builds_on_a_quick_one(folder):
    edit(folder / "sums.py", "replicates=2", 'replicates=3, quick={"shift": ["two"]}')
    quick = run(folder, quick=True)
    assert "quick run" in quick.page.read_text()
    full = run(folder)
    assert (quick.cells, full.reused, full.cells) == (4, 4, 12)
    assert "quick run" not in full.page.read_text()


def test_models_frames_and_fits_in_scope_are_known_again(tmp_path):
    source = """
        import emvb
        from scipy import stats

        DATA = emvb.datasets.load("faithful").assign(kind="geyser")
        MODEL = emvb.Mixture(emvb.Gaussian(), k=2, prior={"concentration": 2})
        START = emvb.fit(MODEL, DATA[["waiting"]])
        LAW, NAMES = stats.norm(3, 2), {"waiting", "eruptions", "kind"}
        experiment = emvb.Experiment("Scope")

        @experiment.cells()
        def once():
            return {"x": len(DATA) + MODEL.k + START.n + LAW.mean() + len(NAMES)}
    """
    path = tmp_path / "sums.py"
    path.write_text(textwrap.dedent(source))
    assert [run(tmp_path).reused for _ in range(2)] == [0, 1]
    for old, new in [("norm(3", "norm(4"), ('="geyser"', '="spring"'), ('": 2}', '": 3}')]:
        edit(path, old, new)
        assert run(tmp_path).reused == 0


def test_a_damaged_store_is_named(folder):
    run(folder)
    (folder / "out/.cells/sums.sqlite").write_text("not a database" * 100)
    with pytest.raises(emvb.InputError, match=r"sums\.sqlite.*delete it"):
        run(folder)
