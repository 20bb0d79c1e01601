import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import emvb
from emvb import HMM, Categorical, Gaussian, InputError, Mixture
from tests import oracles
from tests.cases import CASES, table

FAITHFUL = table("faithful")


@pytest.fixture(scope="module", params=["em", "vb"])
def fit(request):
    return emvb.fit(Mixture(Gaussian(), 2), FAITHFUL, request.param)


def test_new_columns_are_matched_by_name_and_rows_keep_their_order(fit):
    order = np.random.default_rng(0).permutation(272)
    shuffled = FAITHFUL.iloc[order, ::-1].assign(remark="text")
    for new in (shuffled, pl.DataFrame(shuffled.to_dict("list")), FAITHFUL.to_numpy()[order]):
        for use in (fit.predict, fit.predict_proba, fit.score_samples):
            assert_allclose(use(new), use(FAITHFUL)[order], rtol=1e-13)


def test_a_score_is_the_weighted_total(fit):
    weights = np.resize([0, 1, 2.5], 272)
    assert_allclose(fit.score(FAITHFUL, weights=weights), fit.score_samples(FAITHFUL) @ weights)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda fit: fit.predict(FAITHFUL[["waiting"]]), "no column 'eruptions'"),
        (lambda fit: fit.predict(np.ones((4, 3))), "fitted to 2 columns"),
        (lambda fit: fit.predict(FAITHFUL, columns=["waiting"]), "no option 'columns'"),
        (lambda fit: fit.score_samples([[1, 1], [1, 1e200]]), "row 2, column 'waiting'"),
        (lambda fit: fit.draws(-1), "count"),
        (lambda fit: fit.sample(2.5), "n must be"),
        (lambda fit: fit.sample(3, seed="a"), "seed"),
        (lambda fit: fit.save(3), "path"),
        (lambda fit: fit.approximation, "only an ADVI fit"),
    ],
)
def test_bad_requests(fit, use, cause):
    with pytest.raises(InputError, match=cause):
        use(fit)


def test_names_reach_every_output(fit):
    summary = fit.summary()
    assert summary.loc["means[1, waiting]", "estimate"] == fit.parameters["means"][1, 1]
    spreads = fit.standard_errors or fit.posterior_sd
    assert (
        summary.loc["covariances[0, eruptions, waiting]", "sd"] == spreads["covariances"][0, 0, 1]
    )
    assert list(fit.sample(3).to_frame()) == fit.to_dict()["columns"] == list(FAITHFUL)
    assert "waiting" in fit._repr_html_()


def test_interleaved_sequences_come_back_in_the_order_given():
    case = CASES["poisson"]
    x = case.data("hmm", 120)
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "who": np.repeat(["q", "p", "r"], 40)})
    order = np.arange(120).reshape(3, 40).T.ravel()
    fit = emvb.fit(case.model("hmm"), mixed := frame.iloc[order], sequence="who")
    expected = oracles.row_scores(case.table(x, fit.parameters), fit.parameters, [40] * 3)
    assert_allclose(fit.score_samples(mixed), expected[order])
    assert_allclose(fit.log_likelihood, expected.sum())
    assert_array_equal(fit.predict(mixed), fit.predict(frame)[order])


def test_a_bayesian_hmm_forecasts_with_a_density():
    fit = emvb.fit(HMM(emvb.Poisson(), 2), CASES["poisson"].data("hmm", 40)[:, 0], "vb")
    scores = fit.score_samples(np.array([[[1], [12], [count]] for count in range(50)]))
    assert np.exp(scores[2::3]).sum() == pytest.approx(1, abs=1e-8)


@pytest.mark.parametrize("method", ["em", "vb"])
def test_text_categories_with_different_numbers_of_levels(method, tmp_path):
    x, z = CASES["categorical"].labelled(n=400)
    words = pd.DataFrame(np.array(["low", "mid", "top"])[x.astype(int)], columns=list("abcd"))
    words["b"] = np.where(x[:, 1] == 0, "no", "yes")
    family = emvb.Product({tuple("abcd"): Categorical(), "e": Gaussian()})
    words["e"] = np.random.default_rng(0).normal(4 * z)
    emvb.fit(Mixture(family, 2), words, method).save(tmp_path / "fit.nc")
    fit = emvb.load(tmp_path / "fit.nc")
    assert (fit.predict(words) == z).mean() > 0.97
    # New data that lack a level still use the training codes.
    rows = (words.a != "low").to_numpy()
    assert_allclose(fit.score_samples(words[rows]), fit.score_samples(words)[rows])
    assert (fit.sample(4000).to_frame().b == "no").mean() == pytest.approx(
        (x[:, 1] == 0).mean(), abs=0.03
    )
    with pytest.raises(InputError, match="maybe"):
        fit.predict(words.assign(b="maybe"))


def test_named_labels_keep_their_meaning_on_new_rows():
    data = FAITHFUL.assign(kind=np.where(FAITHFUL.waiting > 80, "long", None))
    data.loc[data.waiting < 50, "kind"] = "short"
    fit = emvb.fit(Mixture(Gaussian(), 2), data, labels="kind")
    assert fit.label_names == ("long", "short")
    assert fit.predict(FAITHFUL[:2]).tolist() == [0, 1]
    assert fit.predict(FAITHFUL[:2], labels=["short", "short"]).tolist() == [1, 1]


def test_an_empty_component_with_the_heaviest_tails_can_be_sampled():
    model = Mixture(Gaussian(), 6, prior={"degrees_of_freedom": 1.1})
    drawn = emvb.fit(model, FAITHFUL, "vb", restarts=3).sample(2000).data
    assert_allclose(np.median(drawn, axis=0), FAITHFUL.median(), rtol=0.05)


def test_changing_the_training_array_cannot_corrupt_the_standard_errors():
    x = FAITHFUL["waiting"].to_numpy(float, copy=True)
    fit = emvb.fit(Mixture(Gaussian(), 2), x)
    x *= 2
    with pytest.raises(InputError, match="changed since"):
        _ = fit.standard_errors


def test_a_score_uses_the_column_of_weights_where_there_is_one():
    days = table("death_notices")
    fit = emvb.fit(Mixture(emvb.Poisson(), 2), days, weights="days")
    assert fit.score(days) == pytest.approx(fit.log_likelihood)
    assert fit.score(days[["deaths"]]) == pytest.approx(fit.score_samples(days).sum())


def test_writing_into_the_draws_leaves_the_fit_alone(fit):
    before = fit.score(FAITHFUL)
    for values in fit.draws(5).values():
        values *= 2
    assert fit.score(FAITHFUL) == before
