import json
import re

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import emvb
from emvb.report import plots as plotting
from emvb.report.marginals import Axis, shares
from emvb.report.words import rounded

pytestmark = pytest.mark.filterwarnings("ignore::emvb.EmvbWarning", "error::RuntimeWarning")

PAIR = emvb.Mixture(emvb.Gaussian(), k=2)
RNG = np.random.default_rng(0)
GROUP = np.arange(120) // 30 % 2


def compare(model, data, methods="em,vb", **options):
    return emvb.compare(model, data, methods, folds=0, restarts=3, **options)


def drawn(found, column, method="em"):
    axis = Axis.of(found.problem, column)
    return axis, shares(found.fits[method], found.problem, axis).sum(axis=0)


def test_a_marginal_density_matches_scipy_and_the_histogram_skips_missing_cells():
    data = emvb.datasets.load("faithful").astype(float)
    data.loc[::5, "waiting"] = np.nan
    found = compare(PAIR, data, "em")
    axis, curve = drawn(found, "waiting")
    theta = found.fits["em"].parameters
    each = stats.norm(theta["means"][:, 1], np.sqrt(theta["covariances"][:, 1, 1]))
    assert curve == pytest.approx(each.pdf(axis.points[:, None]) @ theta["weights"])
    assert axis.heights @ np.diff(axis.edges) == pytest.approx(1)


def test_counts_are_drawn_by_weight():
    data = emvb.datasets.load("death_notices")
    axis, _ = drawn(compare(emvb.Mixture(emvb.Poisson(), k=2), data, weights="days"), "deaths")
    assert axis.heights == pytest.approx(data["days"] / data["days"].sum())


def test_an_hmm_weights_its_states_by_time_and_not_by_the_first_step():
    series = RNG.poisson(np.repeat([2, 30], [20, 80]))
    axis, curve = drawn(compare(emvb.HMM(emvb.Poisson(), k=2), series, "em"), "x0")
    assert curve[axis.points < 12].sum() == pytest.approx(0.2, abs=0.03)


def test_a_family_that_cannot_score_one_column_is_simulated():
    counts = RNG.multinomial(10, [0.3, 0.7], size=200)
    axis, curve = drawn(compare(emvb.Mixture(emvb.Multinomial(), k=1), counts, "em"), "x0")
    expected = stats.binom.pmf(axis.points, 10, counts[:, 0].mean() / 10)
    assert curve == pytest.approx(expected, abs=0.01)


MIXED = pd.DataFrame(
    {
        "wait": RNG.gamma(2 + 9 * GROUP),
        "size": RNG.lognormal(GROUP),
        "kind": np.array(list("abc"))[RNG.binomial(2, 0.2 + 0.6 * GROUP)],
    }
)
PRODUCT = emvb.Product({"wait": emvb.Gamma(), "size": emvb.LogNormal(), "kind": emvb.Categorical()})
WIDE = RNG.normal(size=(120, 10)) + 6 * np.outer(GROUP, np.arange(10) > 7)
WIDE[::7, 9] = np.nan
OUTLIER = np.r_[RNG.normal(size=(50, 2)), [[1e3, 1e3]]]


@pytest.mark.parametrize(
    ("model", "data", "plots"),
    [
        (emvb.Mixture(PRODUCT, k=2), MIXED, ["size against wait", "Profiles of the components"]),
        (emvb.Mixture(emvb.Gaussian("tied"), k=2), WIDE, ["x9 against x8", "Distribution of x9"]),
        (emvb.HMM(emvb.Categorical(), k=2), MIXED[["kind"]], ["The transition matrix"]),
        (emvb.KMeans(k=2), WIDE[:, 8:], ["x1 against x0, by component"]),
        (PAIR, OUTLIER, ["x1 against x0"]),
    ],
    ids=["product", "many columns", "hmm", "kmeans", "no usable fit"],
)
def test_each_kind_of_data_gets_its_plots(model, data, plots):
    labels = re.findall(r'role="img" aria-label="([^"]*)"', compare(model, data, "em").to_html())
    assert set(plots) <= set(labels)


def test_the_page_stays_small_on_large_data():
    data = RNG.normal(size=(100_000, 2)) + 8 * RNG.integers(2, size=(100_000, 1))
    assert len(compare(PAIR, data, "em").to_html()) < 500_000


def test_saving_keeps_other_files_and_neither_uses_nor_changes_matplotlib_settings(tmp_path):
    found = compare(PAIR, emvb.datasets.load("heights"), "em")
    (tmp_path / "mine.txt").write_text("kept")
    with matplotlib.rc_context({"text.usetex": True, "axes.edgecolor": "#123456"}):
        before = matplotlib.rcParams.copy()
        page = found.save_report(tmp_path)
        assert matplotlib.rcParams.copy() == before
    assert "#123456" not in page.read_text(encoding="utf-8")
    assert {path.name for path in tmp_path.iterdir()} == {"index.html", "results.json", "mine.txt"}
    assert json.loads((tmp_path / "results.json").read_text()) == found.to_dict()
    with pytest.raises(emvb.InputError, match="cannot make the folder"):
        found.save_report(tmp_path / "mine.txt")


@pytest.mark.parametrize(
    ("value", "sd", "text"),
    [(0.42281, 0.032, "0.423"), (188.0, 0.56, "188.00"), (3, 0.996, "3.0"), (-1e-4, 0.3, "0.00")],
)
def test_an_estimate_ends_at_the_second_digit_of_its_sd(value, sd, text):
    assert rounded(value, sd) == text


def test_a_parameter_without_indices_is_labelled_by_its_name_alone():
    found = emvb.compare(emvb.LocalLevel(), np.arange(40.0) % 7, "em", folds=0, evidence=False)
    with plotting.styled():
        _, axes = plotting.panel()
        plotting.intervals(axes, found, [0, 1])
    assert [label.get_text() for label in axes.get_yticklabels()] == found.estimates.names[:2]
