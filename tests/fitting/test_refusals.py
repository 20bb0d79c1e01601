"""What cannot work is refused with its cause, and what is merely odd gets the right answer."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import emvb
from emvb import HMM, Gaussian, InputError, Mixture, Poisson
from tests.cases import CASES, EVERY, MODELS, OWN_METHODS, table

FAITHFUL, COUNTS = table("faithful"), table("earthquakes")["count"].to_numpy()
TWO = Mixture(Gaussian(), 2)
ALTERNATING = np.arange(len(COUNTS)) % 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "vbb"}, "did you mean 'vb'"),
        ({"method": None}, "no method"),
        ({"n_init": 3}, "no option 'n_init'"),
        ({"restarts": 0}, "restarts"),
        ({"restarts": 2.5}, "restarts"),
        ({"max_iter": -1}, "max_iter"),
        ({"tol": "small"}, "tol"),
        ({"tol": np.nan}, "tol"),
        ({"stop": "never"}, "stop"),
        ({"stop": np.arange(2)}, "stop"),
        ({"seed": -1}, "seed"),
        ({"threads": 0}, "threads"),
        ({"accelerate": "no"}, "accelerate"),
        ({"draws": 3}, "draws"),
        ({"init": "kmeans"}, "init"),
        ({"init": {"mean": 1}}, "no parameter 'mean'"),
        ({"init": {"means": [1, 2, 3]}}, r"shape \(2, 2\)"),
        ({"init": {"weights": [0.5, 0.6]}}, "sum to 1"),
        ({"init": {"covariances": [[1, 2], [2, 1]]}}, "positive definite"),
        ({"grow": True}, "grow needs vb"),
        ({"method": "vb", "trace": True}, "half steps"),
        ({"method": "advi", "trace": True}, "trace"),
        ({"weights": np.full(272, 1e-20)}, "frequencies"),
        ({"labels": np.arange(272) % 3}, "k of at least 3"),
        ({"sequence": np.arange(272) // 50}, "use an HMM"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options(options, cause):
    with pytest.raises(InputError, match=cause):
        emvb.fit(TWO, FAITHFUL, **options)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (Gaussian(), {}, "must be a model"),
        (emvb.Spec(3), {}, "must be a model"),
        (CASES["custom"].model(), {"method": "vb"}, "conjugate prior.*use advi or nuts"),
        (emvb.KMeans(2), {"method": "vb"}, "hard-em by definition"),
        (Mixture(Poisson(), 2, prior={"concentration": 0.1}), {"method": "map"}, "use vb"),
        (Mixture(Poisson(), 1, fixed={"rates": 3}), {"method": "nuts"}, "no posterior"),
        (HMM(Poisson(), 40), {"method": "advi"}, "past the limit"),
        (HMM(Poisson(), 2), {"weights": 1 + ALTERNATING}, "whole sequence"),
        (Mixture(Poisson(), 2, prior={"shapes": 1}), {}, "did you mean 'shape'"),
        (Mixture(Poisson(), 2, prior={"shape": 0}), {}, "greater than 0"),
        (Mixture(Poisson(), 2, prior={"rate": "high"}), {}, "must be a number"),
        (Mixture(Gaussian(), 2, prior={"scale": -1}), {}, "positive definite"),
        (Mixture(Gaussian(), 2, prior={"mean_precision": 1, "mean_covariance": 1}), {}, "not both"),
        (Mixture(Poisson(), 2, points=["rate"]), {}, "did you mean 'rates'"),
        (Mixture(Poisson(), 2, fixed={"rates": -1}), {}, "non-negative"),
        (Mixture(Poisson(), 2, fixed={"rates": 0}), {}, "probability 0"),
        (Mixture(Poisson(), 2, fixed={"rates": 0}), {"method": "vb"}, "probability 0"),
        (Mixture(Poisson(), 2, fixed={"rates": 0}), {"method": "advi"}, "probability 0"),
        (
            HMM(Poisson(), 2, fixed={"transitions": np.eye(2)}),
            {"labels": ALTERNATING, "max_iter": 5},
            "ity 0",
        ),
        (Mixture(emvb.Multinomial(), 2), {}, "column of counts for each"),
        (Mixture(emvb.Product({"a": Poisson()}), 2), {}, "no column 'a'"),
        (Mixture(emvb.Custom(lambda x, b: x, {"a": "real"}), 2), {}, "keyword argument 'a'"),
        (Mixture(emvb.Custom(lambda x, a: 0.0, {"a": "real"}), 2), {}, "must broadcast"),
        (Mixture(emvb.from_scipy("beta"), 2), {}, "row 1.*outside the support"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_models_that_cannot_be_fitted(model, options, cause):
    with pytest.raises(InputError, match=cause):
        emvb.fit(model, COUNTS, **options)


def test_a_previous_fit_must_suit_the_model():
    with pytest.raises(InputError, match="init has 1 component"):
        emvb.fit(TWO, FAITHFUL, init=emvb.fit(Mixture(Gaussian(), 1), FAITHFUL))
    with pytest.raises(InputError, match="another order"):
        emvb.fit(TWO, FAITHFUL.iloc[:, ::-1], init=emvb.fit(TWO, FAITHFUL))


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda em: em.e_step(3), "theta must map"),
        (lambda em: em.e_step({"weights": [0.5, 0.5]}), "lacks means"),
        (lambda em: em.m_step("q"), "numbers of shape"),
        (lambda em: em.m_step(np.ones((272, 3))), "must have shape"),
        (lambda em: em.entropy(np.ones((272, 2))), "sum to 1"),
        (lambda em: em.start(seed="a"), "seed"),
    ],
)
def test_bad_steps_by_hand(use, cause):
    with pytest.raises(InputError, match=cause):
        use(emvb.EM(TWO, FAITHFUL))


@pytest.mark.parametrize("case", EVERY, ids=str)
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (2, 1), (2, 2), (3, 4)])
def test_the_smallest_data_are_refused_flagged_or_scored_rightly(case, kind, n, k):
    x = case.data(kind, n)
    x = x if case.name in ("multinomial", "product") else x[:, :1]
    for method in case.methods:
        try:
            fit = emvb.fit(case.model(kind, k, prior={}), x, method, restarts=1, max_iter=10)
        except InputError:
            continue
        if fit.status in ("degenerate", "failed"):
            assert fit.status in fit.notes[0]
        else:
            assert fit.status in repr(fit)
            assert np.isfinite(score := fit.score(x))
            assert score == pytest.approx(fit.log_likelihood or score, abs=1e-8)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("method", OWN_METHODS)
@pytest.mark.parametrize("name", ["poisson", "negative-binomial", "bernoulli", "categorical"])
def test_counts_that_are_all_zero(kind, method, name):
    fit = emvb.fit(MODELS[kind](CASES[name].family, 1), np.zeros(50), method)
    assert fit.status == "converged"
    assert -0.03 < fit.score([0]) < 1e-12


@pytest.mark.parametrize("method", OWN_METHODS)
def test_counts_in_the_billions(method):
    x = np.random.default_rng(0).poisson([[1e9], [2e9]], (2, 50))
    fit = emvb.fit(Mixture(Poisson(), 2), x.ravel(), method)
    assert_allclose(fit.parameters["rates"].ravel(), x.mean(axis=1), rtol=1e-10)


def test_a_student_t_with_vast_freedom_is_a_gaussian():
    fit = emvb.fit(Mixture(emvb.StudentT(), 2, fixed={"df": 1e15}), FAITHFUL)
    assert fit.log_likelihood == pytest.approx(-1130.26396, abs=1e-5)


def test_em_and_vb_never_import_pymc():
    script = """
import sys, emvb
for method in ("em", "vb"):
    repr(emvb.fit(emvb.Mixture(emvb.Poisson(), 2), [1, 2, 8, 9], method))
sys.exit(bool({"pymc", "pytensor", "arviz"} & set(sys.modules)))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_interrupt_inside_a_kernel_is_still_an_interrupt(monkeypatch):
    def kernel(*_):
        raise SystemError("returned a result with an exception set") from KeyboardInterrupt()

    monkeypatch.setattr("emvb.kernels.categorical.softmax", kernel)
    with pytest.raises(KeyboardInterrupt):
        emvb.compare(emvb.Mixture(emvb.Gaussian(), 2), np.arange(20.0), "em,vb")
