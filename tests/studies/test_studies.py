"""Each study runs, and finds what theory or a published figure says that it must."""

import math

import numpy as np
import pytest

from emvb.runner import Page, average


def rewritten(results, **changed):
    """The findings that the study would report from other numbers."""
    page = Page()
    results.experiment.reporter(page, **(results.tables | changed))
    return " ".join(page.findings)


def test_anatomy(study):
    results = study("anatomy")
    touching, staircase, steps, limit = results.tables.values()
    ends = touching.query("t == 1")
    halves = staircase.query("step == 'M'").head(3)
    assert halves["F"].to_numpy() == pytest.approx(ends["F"], abs=1e-8)
    assert (halves["F"] + halves["KL"]).to_numpy() == pytest.approx(
        ends["log_likelihood"], abs=1e-8
    )
    for _, line in touching.set_index("t").groupby("iteration"):
        assert line["F"][0] == pytest.approx(line["log_likelihood"][0], abs=1e-9)
        assert (line["F"].drop(0) < line["log_likelihood"].drop(0)).all()
        assert line["F"].idxmax() == 1
    assert steps[["largest KL after E", "largest fall of F"]].max(axis=None) < 1e-8
    assert limit["distance"].iloc[0] > 1 > 1e-6 > limit["distance"].iloc[-1]
    assert "F touches" in results.findings[0]
    assert "F misses" in rewritten(results, touching=touching.assign(F=touching["F"] - 0.1))
    tilted = touching.assign(F=touching["F"] - 5 * touching["t"].abs())
    assert "misses the top" in rewritten(results, touching=tilted)


def test_missing_information(study):
    results = study("missing_information")
    rows = results.tables["identities"]
    linkage = rows.query("case == 'linkage' and copies == 1")
    # The rate is that of Dempster, Laird and Rubin (1977); the others come from quadrature.
    assert linkage[["R", "rate"]].to_numpy() == pytest.approx(0.132779, abs=1e-5)
    assert linkage["variance ratio"].mean() == pytest.approx(0.8642, abs=0.03)
    assert linkage["gap"].mean() == pytest.approx(9.674242 - 9.602692, abs=0.015)
    large = rows.query("copies == 100")
    assert large["variance ratio"].to_numpy() == pytest.approx(1 - large["R"], rel=0.06)
    assert large["gap"].to_numpy() == pytest.approx(large["predicted gap"], abs=0.03)
    top = large.query("direction == 0")
    assert top["rate"].to_numpy() == pytest.approx(top["R"], abs=1e-4)
    assert "all three identities hold" in results.findings[0]
    assert "not every identity" in rewritten(results, identities=rows.assign(gap=rows["gap"] + 0.2))


def test_when_em_suffices(study):
    rows = study("when_em_suffices").tables["losses"]
    # Any efficient method loses p / 2n nats a row, so 2n times the loss is about χ² on p.
    large = rows.query("n == 2000 and d == 3")
    scaled = (2 * large["rows a parameter"] * large["loss"]).groupby(large["method"]).mean()
    assert scaled.to_numpy() == pytest.approx([1] * 4, abs=0.7)
    small = rows.query("n == 20").groupby("method")["loss"].mean()
    assert small["em"] > small["map"] > small["vb"] > 0


@pytest.mark.slow
def test_pruning(study):
    results = study("pruning")
    ways, concentrations, spike, _ = results.tables.values()
    # In the plane, a Gaussian's height is inversely proportional to its variance.
    assert np.diff(spike["log_likelihood"]) == pytest.approx(math.log(1e10))
    means = ways.groupby("way")[["components", "loss"]].mean()
    assert means["components"][["VB", "point weights", "splitting"]].between(5, 5.5).all()
    assert means["components"]["EM"] == 20
    assert means["loss"]["EM"] > 2 * means["loss"]["VB"]
    kept = concentrations.groupby("concentration")["components"].mean()
    assert kept[0.001] <= kept[1] < kept[100] == 20


@pytest.mark.slow
def test_choosing_k(study):
    results = study("choosing_k")
    real = results.tables["real"].set_index("k")
    # From a long run of an independent collapsed particle filter, and from 400 starts of VB.
    for k, evidence, elbo in [(3, -225.585, -227.7033), (4, -223.923, -229.8984)]:
        assert abs(real["evidence"][k] - evidence) < 4 * real["se"][k] + 0.01
        assert real["ELBO"][k] == pytest.approx(elbo, abs=1e-3)
    rows = results.table
    parts = rows[["factorisation", "symmetry", "shape"]].sum(axis=1)
    assert parts.to_numpy() == pytest.approx(rows["evidence"] - rows["ELBO"], abs=1e-6)
    assert "galaxies, the evidence chooses k = 4" in results.findings[2]
    assert "ELBO 3" in results.findings[2]
    unknown = results.tables["real"].assign(factorisation=np.nan, symmetry=np.nan, shape=np.nan)
    assert "largest part is not known" in rewritten(results, real=unknown)


@pytest.mark.slow
def test_interval_coverage(study):
    results = study("interval_coverage")
    widths = results.table.groupby(["separation", "method"])["width / EM's"].mean()
    # With certain labels every method has the complete-data posterior.
    assert widths[6].to_numpy() == pytest.approx(1, abs=0.15)
    assert widths[3][["vb", "advi"]].max() < 0.7
    assert widths[3][["linear response", "fullrank-advi"]].to_numpy() == pytest.approx(1, abs=0.1)
    assert average(results.table.query("separation == 6")["coverage"]).value > 0.85


@pytest.mark.slow
def test_ladder(study):
    results = study("ladder")
    rows = results.table
    lower = rows[["ELBO", "with symmetry", "Rényi", "thermodynamic", "importance-weighted"]]
    assert lower.min(axis=None) > -0.1
    assert (lower["importance-weighted"] < lower["with symmetry"]).all()
    faithful = rows[rows["case"].str.startswith("Old")].groupby("method")
    gaps = faithful["ELBO"].mean()
    assert math.log(2) < gaps["fullrank-advi"] < gaps["advi"] < 1.2 < 50 < gaps["stock-advi"]
    alarms = faithful["any of the three"].mean()
    assert (alarms["stock-advi"], alarms["fullrank-advi"]) == (1, 0)


@pytest.mark.slow
def test_regression(study):
    results = study("regression")
    rows = results.tables["errors"]
    # Least squares is a projection: each part of the noise is either fitted or left over.
    plain = rows.query("way == 'least squares'")[["error", "noise variance"]].mean()
    assert plain.sum() == pytest.approx(0.04, abs=0.005)
    assert plain["error"] > 2 * plain["noise variance"]
    means = rows.groupby(["signal", "way"])[["error", "kernels in use", "noise variance"]].mean()
    sparse, shared = (
        means.loc["flat in parts", w] for w in ("VB, one a weight", "EM, one precision")
    )
    assert sparse["error"] < shared["error"] < 0.02
    assert sparse["kernels in use"] < 6
    assert sparse["noise variance"] == pytest.approx(0.04, abs=0.008)
    assert "flat in parts, sparse VB beats" in results.findings[0]


@pytest.mark.slow
def test_tightest_bound(study):
    results = study("tightest_bound")
    chains, logistic = results.tables.values()
    gaps = chains.pivot(index="seed", columns="family", values="gap")
    assert (gaps > 0).all(axis=None)
    assert (gaps.idxmax(axis=1) == "over both").all()
    # Turner and Sahani's point: the loosest bound of all can have the least bias.
    noise = chains.query("learned == 'noise variance' and persistence == 0.9")
    assert noise.groupby("family")["bias"].mean().abs().idxmin() == "over both"
    order = ["Gaussian q", "Jaakkola–Jordan", "Böhning"]
    wide = logistic.pivot(index="seed", columns="family", values=["gap", "bias"])
    assert (np.diff(wide["gap"][order], prepend=0) > 0).all()
    assert (np.diff(wide["bias"][order].mean(), prepend=0) < 0).all()
