import json
import os
import subprocess
import sys
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import emvb
from emvb.cli import main

FAITHFUL = emvb.datasets.path("faithful")
QUAKES = emvb.datasets.path("earthquakes")
SPEC = """
k = 2
columns = ["eruptions", "waiting"]

[prior]
concentration = 1.0
mean = [3.5, 70.0]
mean_precision = 0.1
degrees_of_freedom = 4.0
scale = [[0.5, 0.0], [0.0, 100.0]]
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.toml").write_text(SPEC)


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def record(*arguments, status=0):
    """Standard output as strict JSON, which has no NaN or Infinity."""
    return json.loads(run(*arguments, "--json", status=status).stdout, parse_constant=pytest.fail)


def test_fit_gives_the_published_maximum_under_the_fixed_keys():
    fit = record("fit", FAITHFUL, "-k", 2)
    assert (fit["method"], fit["status"], fit["n"]) == ("em", "converged", 272)
    assert fit["objective"]["target"] == "ln p(x; theta)"
    assert fit["log_likelihood"] == pytest.approx(-1130.26396, abs=1e-5)
    assert np.shape(fit["standard_errors"]["covariances"]) == (2, 2, 2)
    assert fit["columns"] == ["eruptions", "waiting"]


def test_a_spec_file_and_flags_mean_the_same_and_flags_win():
    priors = [
        "mean=3.5,70",
        "mean_precision=0.1",
        "degrees_of_freedom=4",
        "scale=[[0.5,0],[0,100]]",
    ]
    flags = [word for prior in priors for word in ("--prior", prior)]
    for spec in (["--spec", "model.toml"], ["-k", 2, *flags]):
        fit = record("fit", FAITHFUL, *spec, "--method", "vb")
        assert fit["elbo"] == pytest.approx(-1161.267836, abs=1e-5)
    one = record("fit", FAITHFUL, "--spec", "model.toml", "-k", 1, "--method", "vb")
    assert one["elbo"] == pytest.approx(-1308.148343, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([QUAKES, "--model", "hmm", "--family", "poisson", "-k", 2], -341.878701),
        (
            [
                emvb.datasets.path("death_notices"),
                "--family",
                "poisson",
                "-k",
                2,
                "--weights",
                "days",
            ],
            -1989.945860,
        ),
        ([FAITHFUL, "-k", 2, "--covariance", "tied", "--columns", "waiting"], -1034.001760),
    ],
)
def test_flags_reach_the_model(arguments, expected):
    assert record("fit", *arguments)["log_likelihood"] == pytest.approx(expected, abs=1e-5)


def test_parts_fixed_blocks_and_the_bootstrap():
    parts = ["--part", "gaussian=eruptions", "--part", "poisson=waiting"]
    fit = record("fit", FAITHFUL, "-k", 2, *parts, "--fixed", "weights=0.25,0.75", "--bootstrap", 9)
    assert fit["parameters"]["weights"] == [0.25, 0.75]
    assert fit["n_parameters"] == 6
    assert fit["bootstrap"]["replicates"] == 9


def test_warnings_go_to_standard_error():
    result = run("fit", QUAKES, "-k", 2, "--family", "poisson", "--max-iter", 2, "--json")
    assert json.loads(result.stdout)["status"] == "max_iter"
    assert "max_iter" in result.stderr
    assert "'year'" in result.stderr


def test_a_degenerate_fit_is_printed_and_exits_1(tmp_path):
    pd.DataFrame({"x": [*np.linspace(0, 1, 40), 1e6]}).to_csv("outlier.csv", index=False)
    fit = record("fit", "outlier.csv", "-k", 2, status=1)
    assert fit["status"] == "degenerate"
    assert "component 1" in fit["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fit", "absent.csv", "-k", 2], "absent.csv"),
        (["fit", FAITHFUL], "-k"),
        (["fit", FAITHFUL, "-k", "two"], "whole number"),
        (["fit", FAITHFUL, "-k", 2, "--family", "gausian"], "did you mean 'gaussian'"),
        (["fit", FAITHFUL, "-k", 2, "--family", "poisson"], "row 1, column 'eruptions'"),
        (["fit", FAITHFUL, "-k", 2, "--columns", "wait"], "'waiting'"),
        (["fit", FAITHFUL, "-k", 2, "--prior", "mean"], "="),
        (["fit", FAITHFUL, "-k", 2, "--prior", "mean=__import__('os')"], "needs numbers"),
        (["fit", FAITHFUL, "-k", 2, "--out", "absent/fit.nc"], "no folder"),
        (["fit", FAITHFUL, "--spec", "model.toml", "--out", "model.toml"], "overwrite"),
        (["fit", FAITHFUL, "--spec", FAITHFUL], "TOML"),
        (["compare", FAITHFUL, "-k", 2, "--methods", "em,gibbs"], "gibbs"),
        (["compare", FAITHFUL, "-k", 2, "--out", "model.toml/report"], "is a file"),
        (["select", FAITHFUL, "-k", "1-3"], "1..6"),
        (["select", FAITHFUL, "-k", "1..1000000000"], "candidates"),
        (["select", FAITHFUL, "--pymc", "model.py:model"], "--pymc"),
        (["predict", "model.toml", FAITHFUL], "not a fit"),
    ],
)
def test_bad_input_exits_2_with_its_cause(arguments, words, tmp_path):
    result = run(*arguments, status=2)
    assert words in result.stderr
    assert not result.stdout
    assert (tmp_path / "model.toml").read_text() == SPEC


def test_an_interruption_is_not_reported_as_a_failed_fit(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(emvb, "compare", interrupt)
    assert "Interrupted" in run("compare", FAITHFUL, "-k", 2, status=130).stderr


def test_predict_matches_columns_by_name():
    run("fit", FAITHFUL, "-k", 2, "--out", "fit.nc")
    rows = emvb.datasets.load("faithful")[:9]
    rows.assign(extra="x")[["waiting", "extra", "eruptions"]].to_csv(
        "new.csv", sep=";", index=False
    )
    run("predict", "fit.nc", "new.csv", "--out", "out.csv")
    table, fit = pd.read_csv("out.csv"), emvb.load("fit.nc")
    assert table.equals(pd.read_csv(StringIO(run("predict", "fit.nc", "new.csv").stdout)))
    assert table["component"].tolist() == (rows["eruptions"] > 3).astype(int).tolist()
    assert_allclose(table[["probability_0", "probability_1"]], fit.predict_proba(rows))
    assert_allclose(table["log_density"], fit.score_samples(rows))


def test_explain_and_evidence_agree():
    spec = [QUAKES, "--family", "poisson", "-k", 2, "--prior", "shape=2", "--prior", "rate=0.1"]
    explanation, evidence = record("explain", *spec), record("evidence", *spec)
    assert explanation["latent"]["tractable"]
    assert explanation["posterior"]["route"] == evidence["method"]
    assert evidence["log_evidence"] == pytest.approx(-367.052393, abs=1e-6)
    assert (evidence["log_evidence_se"], evidence["reliable"]) == (0, True)


def test_compare_writes_the_report_that_it_prints(tmp_path):
    flags = ["--spec", "model.toml", "--methods", "em,vb", "--folds", 2, "--out", "report"]
    found = record("compare", FAITHFUL, *flags)
    assert found == json.loads((tmp_path / "report" / "results.json").read_text())
    assert list(found["fits"]) == ["em", "vb"]
    assert found["evidence"]["log_evidence"] == pytest.approx(-1160.443, abs=0.01)
    assert "The evidence and the gap" in (tmp_path / "report" / "index.html").read_text("utf-8")


def test_select_takes_ranges_and_types(tmp_path):
    flags = ["-k", "1..2", "--covariance", "full,diag", "--no-evidence", "--out", "report"]
    found = record("select", FAITHFUL, *flags)
    assert len(found["candidates"]) == 4
    assert found["best"]["bic"] == {"k": 2, "covariance": "full"}
    assert "<svg" in (tmp_path / "report" / "index.html").read_text("utf-8")


def test_select_can_leave_out_vb():
    flags = ["select", FAITHFUL, "-k", "1..2", "--no-evidence", "--folds", 0]
    assert "ELBO" in run(*flags).stdout
    assert "ELBO" not in run(*flags, "--no-elbo").stdout


def in_new_process(code, **env):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, env=os.environ | env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_imports_nothing_heavy():
    code = "import sys, emvb.cli; emvb.cli.main(['--help'], standalone_mode=False)"
    assert b"Commands" in in_new_process(f"{code}; assert 'numpy' not in sys.modules")


def test_output_survives_an_ascii_terminal():
    code = f"import emvb.cli; emvb.cli.main(['explain', {str(FAITHFUL)!r}, '-k', '2'])"
    assert b"enumeration" in in_new_process(code, PYTHONIOENCODING="ascii")
