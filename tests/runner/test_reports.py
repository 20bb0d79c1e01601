"""Tables, pages and the index; what failures look like; and what is refused."""

import functools
import json
import math
import re
import threading
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import stats

import emvb
from emvb.cli import main
from emvb.runner import Estimate, average, averages, share

MANUAL = Path(__file__).parents[2] / "docs" / "experiments.md"


def run(function, out, report=None, **axes):
    experiment = emvb.Experiment("A trial", question="Why?", truth="Known.")
    experiment.cells(**axes)(function)
    if report:
        experiment.report(report)
    return emvb.run(experiment, out, workers=0)


def test_averages_have_the_standard_error_and_count_what_they_lack():
    values = np.random.default_rng(0).normal(size=30)
    found = average([*values, np.nan, None])
    assert (found.value, found.se) == pytest.approx((values.mean(), stats.sem(values)))
    assert str(found).endswith("(2 of 32 missing)")
    assert share([True] * 96).se == pytest.approx(math.sqrt(0.98 * 0.02 / 100))
    assert str(Estimate(-1234.5678, 0.031)) == "−1,234.57 ± 0.03"
    assert f"{Estimate(0.95, 0.012):.0%}" == "95% ± 1%"
    assert f"{Estimate(2.118, 0.004):.2f}" == "2.12 ± 0.01"
    assert Estimate(1.0, 0.3).exceeds()
    assert not Estimate(1.0, 0.3, count=2).exceeds()
    assert not Estimate(1.0, 0.3).differs(Estimate(0.0, 0.5))
    table = pd.DataFrame({"g": ["b", "b", "a"], "x": [1.0, 3.0, 5.0]})
    assert [(g, e.value) for g, e in averages(table, "g", "x").items()] == [("b", 2), ("a", 5)]


def test_dicts_columns_and_frames_become_tidy_rows(tmp_path):
    def shapes(form):
        if form == "columns":
            yield {"step": range(2), "y": np.array([0.5, 1.5]), "ok": np.True_}
        else:
            yield pd.DataFrame({"step": [0], "y": [-np.inf]})
            yield {"step": "last"}

    results = run(shapes, tmp_path, form=["columns", "frame"])
    saved = pd.read_parquet(tmp_path / "a-trial/results.parquet")
    assert saved["step"].tolist() == ["0", "1", "0", "last"]
    np.testing.assert_array_equal(saved["y"], [0.5, 1.5, -np.inf, np.nan])
    assert saved["form"].tolist() == ["columns"] * 2 + ["frame"] * 2
    assert results.ok


def test_paired_axes_share_a_seed_and_nothing_else_does(tmp_path):
    def draw(n, method, rng):
        return {"x": rng.random()}

    axes = {"n": np.array([10, 20]), "method": ["em", "vb"]}
    table = run(draw, tmp_path, paired="method", replicates=3, **axes).table
    assert (table.groupby(["n", "replicate"])["x"].nunique() == 1).all()
    assert table["x"].nunique() == 6


def test_a_failing_cell_is_shown_everywhere(tmp_path):
    def ratio(n, replicate):
        if replicate == 1:
            warnings.warn("careful", emvb.EmvbWarning, stacklevel=1)
        return {"x": 1 / (n + replicate), "small": n + replicate > 1}

    results = run(ratio, tmp_path, n=[0, 5], replicates=4)
    assert not results.ok
    assert results.table["failure"].notna().tolist() == [True] + [False] * 7
    assert results.table["warnings"].dropna().tolist() == ["careful"] * 2
    page = results.page.read_text()
    assert "1 of 8 cells failed" in page
    assert page.count("(1 of 4 missing)") == 2
    assert "| n = 0 | ZeroDivisionError" in page
    assert "in ratio: return" in page
    assert "1 of 8 cells failed" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "must return or yield dicts"),
        ([], "no rows"),
        ({"n": 1}, "already a column"),
        ({"x": np.eye(2)}, "numbers or text"),
        ({"x": [1], "y": [1, 2]}, "different lengths"),
    ],
)
def test_a_cell_that_returns_no_table_fails(tmp_path, returned, message):
    def odd(n):
        return returned

    assert message in run(odd, tmp_path, n=[1]).failures[0]["error"]


def test_a_report_of_ones_own_and_the_index(tmp_path):
    def square(x):
        return {"y": x * x, "text": "a|b <i> $x$"}

    def report(page, square):
        page.finding(f"The largest is {square['y'].max()}.")
        page.figure("curve", "A parabola.").plot(square["x"], square["y"])
        page.table(square[["x", "text"]])

    (tmp_path / "demo").mkdir()
    (tmp_path / "demo/index.html").write_text("")
    results = run(square, tmp_path, report, x=[1, 2, 3])
    page, index = results.page.read_text(), (tmp_path / "README.md").read_text()
    assert all(text in page for text in ("Why?", "Known.", "- The largest is 9."))
    assert r"| 1 | a\|b \<i> \$x\$ |" in page
    assert "The largest is 9." in index
    links = [(results.page.parent, page), (tmp_path, index)]
    targets = [base / name for base, text in links for name in re.findall(r"\]\((.*?)\)", text)]
    assert [path.name for path in targets] == [
        "curve.png",
        "results.parquet",
        "README.md",
        "index.html",
    ]
    assert all(path.exists() for path in targets)

    broken = run(square, tmp_path, lambda page, square: square["nothing"], x=[1, 2, 3])
    assert (broken.ok, broken.reused) == (False, 3)
    assert "KeyError: 'nothing'" in broken.page.read_text()
    assert not (tmp_path / "a-trial/curve.png").exists()


def cell(n):
    return {"x": n}


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"m": [1]}, "not its axes"),
        ({"n": []}, "at least one"),
        ({"n": [1, 1]}, "none twice"),
        ({"n": [[1, 2]]}, "give other objects names"),
        ({"n": [1], "seed": [1]}, "runner uses"),
        ({"n": [1], "replicates": 0}, "replicates"),
        ({"n": [1], "paired": "m"}, "no axis 'm'"),
        ({"n": [1], "quick": {"m": [1]}}, "no axis 'm'"),
        ({"n": range(10**12)}, "limit"),
        ({"n": {"lock": threading.Lock()}}, "cannot send"),
        ({"n": {"deep": functools.reduce(lambda a, _: [a], range(5000), [])}}, "deeply nested"),
    ],
)
def test_a_bad_grid_is_refused(tmp_path, axes, message):
    with pytest.raises(emvb.InputError, match=message):
        run(cell, tmp_path, **axes)


def test_somebody_elses_readme_is_left_alone(tmp_path):
    (tmp_path / "README.md").write_text("Mine")
    with pytest.raises(emvb.InputError, match="not emvb's to overwrite"):
        run(cell, tmp_path, n=[1])
    assert (tmp_path / "README.md").read_text() == "Mine"


def command(folder, name, text, *flags):
    (folder / name).write_text(text)
    arguments = ["run", folder / name, "--out", folder / "out", "--workers", 0, *flags]
    return CliRunner().invoke(main, list(map(str, arguments)))


GEYSER = 'folds = 0\n[models.one]\nk = 1\n[data.geyser]\ndataset = "faithful"\n'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "", "neither"),
        ("a.py", "x = 1", "must define one"),
        ("a.py", "import emvb\nexperiment = emvb.Experiment('A')", "has no cells"),
        ("a.py", "x = 1\n1 / 0", "a.py, line 2: ZeroDivisionError"),
        ("a.py", "def (", "SyntaxError"),
        ("a.toml", "= 1", "not valid"),
        ("a.toml", "", "at least one model"),
        ("a.toml", f"size = [10]\n{GEYSER}", "no option 'size'"),
        ("a.toml", f'methods = ["vv"]\n{GEYSER}', "no method 'vv'"),
        ("a.toml", f"sizes = [0.5]\n{GEYSER}", "whole number"),
        ("a.toml", f"{GEYSER}[options]\nrestarts = 0", "restarts"),
        ("a.toml", f'{GEYSER}[quick]\nmodels = ["two"]', "not among the models"),
        ("a.toml", f'{GEYSER}[data.mine]\nfile = "no.csv"', "[data.mine]"),
        ("a.toml", f"{GEYSER}[simulators.vague]\nk = 2", "[simulators.vague]"),
        ("a.toml", f"{GEYSER}[models.code]\nk = 1\nfamily = \"__import__('os')\"", "no family"),
    ],
)
def test_a_bad_file_exits_2_before_any_work(tmp_path, name, text, message):
    done = command(tmp_path, name, text)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert not (tmp_path / "out").exists()


def test_toml_fits_match_the_closed_form_and_follow_their_file(tmp_path):
    text = 'methods = ["em"]\nfolds = 0\n[models.one]\nk = 1\nweights = "w"\n'
    text += '[data.own]\nfile = "x.csv"'
    for values in ([1.0, 2.5, 4.5], [1.0, 2.5, 9.5]):
        pd.DataFrame({"x": values, "w": [1, 2, 1]}).to_csv(tmp_path / "x.csv", index=False)
        assert command(tmp_path, "own.toml", text).exit_code == 0
        row, x = (
            pd.read_parquet(tmp_path / "out/own/results.parquet").iloc[0],
            np.repeat(values, [1, 2, 1]),
        )
        assert row["log_likelihood"] == pytest.approx(stats.norm(x.mean(), x.std()).logpdf(x).sum())
    for extra, reused in [("", 1), ("\n[options]\nrestarts = 2", 0)]:
        done = command(tmp_path, "own.toml", text + extra, "--json")
        assert json.loads(done.stdout)["experiments"][0]["reused"] == reused


def test_a_size_takes_the_start_of_a_series(tmp_path):
    counts, chain = emvb.datasets.load("earthquakes")["count"], emvb.HMM(emvb.Poisson(), k=1)
    experiment = emvb.Experiment("Series").fits(
        models={"chain": chain}, data={"quakes": counts}, methods="em", sizes=[40, 500], folds=0
    )
    results = emvb.run(experiment, tmp_path, workers=0)
    assert results.table["rates[0, 0]"][0] == pytest.approx(counts[:40].mean())
    assert "cannot take 500 rows from 107" in results.failures[0]["error"]


def test_the_manuals_toml_runs(tmp_path):
    (text,) = re.findall(r"```toml\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    assert command(tmp_path, "grid.toml", text, "--quick").exit_code == 0
    table = pd.read_parquet(tmp_path / "out/grid/results.parquet")
    assert np.isfinite(table["held_out"]).all()
    assert (table["observations"] == 50).all()
    page = (tmp_path / "out/grid/README.md").read_text("utf-8")
    assert "On geyser at n = 50, two by" in page
    assert "| one | em | 2 of 2 |" in page
    # With one component, both methods' mean is that of the rows, which they must share.
    means = table[table["model"] == "one"].pivot(index=["data", "replicate"], columns="method")
    assert means["means[0, 0]", "em"].to_numpy() == pytest.approx(means["means[0, 0]", "vb"])
    assert means["means[0, 0]", "em"].nunique() == 4


def test_json_stays_clean_and_a_failure_exits_1(tmp_path):
    text = (
        "import emvb\nprint('loading')\nstudy = emvb.Experiment('A')\n"
        "@study.cells(n=[0, 1])\ndef f(n):\n    print('working')\n    return {'x': 1 / n}\n"
        "@study.report\ndef report(page):\n    print('writing')\n"
    )
    done = command(tmp_path, "a.py", text, "--json")
    (record,) = json.loads(done.stdout)["experiments"]
    assert done.exit_code == 1
    assert [failure["labels"] for failure in record["failures"]] == [{"n": 0}]


def test_only_like_scores_are_ranked(tmp_path):
    data = {"geyser": emvb.datasets.load("faithful")}

    def found(method="em", **models):
        settings = {"methods": [method], "replicates": 2, "folds": 2}
        experiment = emvb.Experiment("Like").fits(models=models, data=data, **settings)
        return emvb.run(experiment, tmp_path, workers=0).findings[0]

    line, curve = (
        emvb.Regression(f"waiting ~ eruptions{more}") for more in ("", " + I(eruptions**2)")
    )
    assert "predicts best" in found(line=line, curve=curve)
    assert "not ranked" in found(line=line, both=emvb.Mixture(emvb.Gaussian(), k=1))


def test_identical_replicates_claim_no_certainty_and_lack_nothing(tmp_path):
    walk = np.random.default_rng(0).standard_normal(60).cumsum()
    experiment = emvb.Experiment("Walk").fits(
        models={"level": emvb.LocalLevel()},
        data={"walk": walk},
        methods=["em", "vem"],
        replicates=2,
        folds=2,
    )
    results = emvb.run(experiment, tmp_path, workers=0)
    assert "every replicate alike" in results.findings[0]
    assert results.table["elbo"].isna().sum() == 2
    assert "missing" not in results.page.read_text("utf-8")
