from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import emvb
from emvb import held_out as module
from emvb.fitting import Options
from emvb.held_out import held_out
from emvb.problem import Problem

ONE_GAUSSIAN = emvb.Mixture(emvb.Gaussian(), k=1)


def folds_of(problem, count):
    return problem.model.layout.folds(problem.data, count, np.random.default_rng(0))


def test_scores_and_paired_errors_match_scipy_with_priors_from_training_rows():
    problem = Problem.of(ONE_GAUSSIAN, np.random.default_rng(1).gamma(2, size=40))
    point, bayes = [], []
    for fold in folds_of(problem, 4):
        train, test = fold.train.values[:, 0], fold.scored.values[:, 0]
        prior = {k: v.item() for k, v in emvb.fit(ONE_GAUSSIAN, train, "vb").prior.items()}
        assert prior["mean"] == pytest.approx(train.mean())
        strength, df = (len(train) + prior[k] for k in ("mean_precision", "degrees_of_freedom"))
        spread = (prior["scale"] + len(train) * train.var()) * (strength + 1) / (strength * df)
        point += list(stats.norm.logpdf(test, train.mean(), train.std()))
        bayes += list(stats.t.logpdf(test, df, train.mean(), np.sqrt(spread)))

    scores = held_out(problem, ["em", "vb"], Options(), 4).scores
    assert scores["em"].total.value == pytest.approx(sum(point))
    assert scores["vb"].per_observation == pytest.approx(np.mean(bayes))
    gap, paired = scores["vb"].minus(scores["em"]), stats.ttest_rel(bayes, point)
    assert gap.value / gap.se == pytest.approx(paired.statistic)
    assert gap.value + gap.margin == pytest.approx(40 * paired.confidence_interval().high)


def test_a_weight_counts_as_that_many_observations():
    model = emvb.Mixture(emvb.Poisson(), k=1)
    problem = Problem.of(model, emvb.datasets.load("death_notices"), weights="days")
    each = []
    for fold in folds_of(problem, 3):
        rate = np.average(fold.train.values[:, 0], weights=fold.train.weights)
        each += list(stats.poisson.logpmf(fold.scored.values[:, 0], rate).repeat(fold.weights))
    total = held_out(problem, ["em"], Options(), 3).scores["em"].total
    assert total.n == len(each) == 1096
    assert (total.value, total.se) == pytest.approx((sum(each), 1096 * stats.sem(each)))


def test_an_hmm_forecasts_later_blocks_from_earlier_rows():
    model = emvb.HMM(emvb.Poisson(), k=2)
    counts = emvb.datasets.load("earthquakes")["count"].to_numpy()[:100]
    expected = 0.0
    for past, end in (50, 75), (75, 100):
        theta = emvb.fit(model, counts[:past]).parameters
        belief = theta["initial"]
        for t, count in enumerate(counts[:end]):
            emitted = stats.poisson.logpmf(count, theta["rates"][:, 0])
            step = logsumexp(emitted, b=belief)
            belief = (belief * np.exp(emitted - step)) @ theta["transitions"]
            expected += step * (t >= past)
    total = held_out(Problem.of(model, counts), ["em"], Options(), 2).scores["em"].total
    assert (total.n, total.value) == pytest.approx((50, expected))


def test_errors_in_a_sequence_allow_for_serial_dependence():
    rng = np.random.default_rng(0)
    series = rng.normal(size=2000) * rng.choice([0.2, 3], size=40).repeat(50)
    problem = Problem.of(emvb.HMM(emvb.Gaussian(), k=1), series)
    score = held_out(problem, ["em"], Options(restarts=1), 2).scores["em"]
    assert score.total.se > 2 * 1000 * stats.sem(score.densities)


def test_an_impossible_observation_is_counted_and_never_wins():
    problem = Problem.of(emvb.Mixture(emvb.Poisson(), k=1), np.r_[np.zeros(29), 4])
    held = held_out(problem, ["em", "vb"], Options(), 3)
    assert held.scores["em"].total.value == -np.inf
    assert held.scores["em"].impossible == 1
    assert "probability 0" in held.scores["em"].notes[0]
    assert (held.best, held.differences) == ("vb", {})


def test_a_fold_that_cannot_be_fitted_is_stated_and_leaves_no_total():
    problem = Problem.of(ONE_GAUSSIAN, np.r_[np.zeros(11), 1.0])
    score = held_out(problem, ["em"], Options(), 3).scores["em"]
    assert np.isnan(score.densities).sum() == 4
    assert score.to_dict()["total"] is None
    assert "constant" in score.notes[0]


def test_a_start_from_all_the_data_does_not_reach_the_folds():
    model, data = emvb.Mixture(emvb.Gaussian(), k=2), emvb.datasets.load("heights")
    problem, brief = Problem.of(model, data), Options(max_iter=1)
    fresh = held_out(problem, ["em"], brief, 2)
    seeded = held_out(problem, ["em"], replace(brief, init=emvb.fit(model, data)), 2)
    assert seeded.scores["em"].total == fresh.scores["em"].total
    assert "init" in seeded.notes[0]


def test_large_data_are_subsampled_with_a_note():
    problem = Problem.of(ONE_GAUSSIAN, np.random.default_rng(0).normal(size=900))
    held = held_out(problem, ["em"], Options(), 2, most_rows=100)
    assert held.n == 100
    assert "100 of the 900 rows" in held.notes[0]


@pytest.mark.parametrize(
    ("value", "se", "batches", "clear"),
    [(5, 2, 1000, True), (5, 2, 4, False), (5, 3, 1000, False), (0.5, 0.01, 1000, False)],
)
def test_a_clear_difference_is_beyond_its_error_and_not_negligible(value, se, batches, clear):
    assert module.Total(value, se, 1000, batches).is_clear is clear


def test_a_difference_that_is_tiny_for_each_row_is_not_clear_however_significant():
    assert not module.Total(6.5, 1.0, 30_000, 30_000).is_clear
