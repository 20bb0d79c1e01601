import copy
import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import emvb
from emvb import HMM, Gaussian, InputError, Mixture, Poisson, Spec
from emvb.frozen import plain
from tests import oracles
from tests.cases import CASES, EVERY, MODELS, assert_same, table

TOML = """
model = "mixture"
family = "gaussian"
k = 2
columns = ["eruptions", "waiting"]

[prior]
concentration = 1.0
mean = [3.5, 70.0]
mean_precision = 0.1
degrees_of_freedom = 4.0
scale = [[0.5, 0.0], [0.0, 100.0]]
"""
PARTS = """
k = 2
weights = "w"
[[parts]]
columns = "a"
family = "binomial"
trials = 4
[[parts]]
columns = ["b", "c"]
covariance = "diag"
"""


def from_text(text, folder):
    (folder / "model.toml").write_text(text)
    return Spec.from_toml(folder / "model.toml")


def test_a_toml_file_gives_the_stated_prior(tmp_path):
    fit = emvb.fit(from_text(TOML, tmp_path), table("faithful").assign(other=1), "vb")
    assert fit.elbo == pytest.approx(-1161.267836, abs=1e-5)
    assert fit.to_dict()["prior"]["scale"] == [[0.5, 0], [0, 100]]


def test_a_toml_file_can_describe_a_product(tmp_path):
    family = emvb.Product({"a": emvb.Binomial(4), ("b", "c"): Gaussian("diag")})
    assert from_text(PARTS, tmp_path) == Spec(Mixture(family, 2), weights="w")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("k = ", "not valid"),
        ("model = 'hmm'", "how many components"),
        ("k = 2.5", "whole number"),
        ("k = 2\nfamily = 'gausian'", "did you mean 'gaussian'"),
        ("k = 2\nfamily = 'poisson'\ncovariance = 'full'", "means nothing for the poisson"),
        ("k = 2\nmodel = 'kmeans'\nfamily = 'poisson'", "means nothing for the kmeans"),
        ("k = 2\ncovariance = 'round'", "must be one of"),
        ("k = 2\ncolumns = 3", "must name columns"),
        ("k = 2\nprior = 3", "must map"),
        ("k = 2\npoints = 3", "names of blocks"),
        ("k = 2\npoints = [3]", "names of blocks"),
        ("k = 2\nfixed.means = [[1, 2], [3]]", "different lengths"),
        ("k = 2\nfamily = 'product'", "parts"),
        ("k = 2\nfamily = 'scipy:describe'", "not a univariate"),
        ("k = 2\nfamily = 'scipy:t'\nconstants.df = 'few'", "must be numbers"),
        ("k = 2\nfamily = 'scipy:binom'", "n=10"),
    ],
)
def test_bad_spec_files(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        from_text(text, tmp_path)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Mixture(Gaussian, 2), "family must be"),
        (lambda: Mixture(Gaussian(), 0), "k must be"),
        (lambda: Mixture(Gaussian(), True), "k must be"),
        (lambda: Mixture(Gaussian(), 2, prior={3: 1}), "must map"),
        (lambda: emvb.Bernoulli(2), "one trial"),
        (lambda: emvb.Product({"a": Poisson(), ("a", "b"): Gaussian()}), "more than one part"),
        (lambda: emvb.Product({"a": Poisson()}, names=3), "own name"),
        (lambda: emvb.Custom(3, {"a": "real"}), "functions"),
        (lambda: emvb.Custom(np.add, ["a"]), "must map"),
        (lambda: emvb.Custom(np.add, {"weights": "real"}), "belongs to the model"),
        (lambda: emvb.from_scipy(stats.norm(0, 1)), "unfrozen"),
        (lambda: Spec.from_toml(3), "path"),
        (lambda: Mixture(Gaussian(), 2).simulate(5), "state the prior's mean"),
        (lambda: CASES["custom"].model(prior={}).simulate(5), "state the prior's loc"),
        (lambda: CASES["poisson"].model().simulate([[1, 2], [3]]), "n must be"),
        (lambda: CASES["poisson"].model().simulate(5, seed=-1), "seed"),
        (lambda: CASES["poisson"].model().simulate(5, [1, 2]), "must map"),
        (lambda: CASES["poisson"].model().simulate(5, {"rates": 1e30}), "too large"),
    ],
)
def test_bad_models_and_simulations(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


@pytest.mark.parametrize("case", EVERY, ids=str)
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_is_an_immutable_value(case, kind):
    model = case.model(kind, fixed=(fixed := case.theta(kind)))
    keys = plain(model.options)
    rebuilt = Spec.from_keys(keys, case.family if case.name == "custom" else None).model
    assert {model} == {rebuilt, copy.deepcopy(model), pickle.loads(pickle.dumps(model))}
    fixed.clear()
    assert plain(model.options) == keys
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.k = 3


def test_a_simulated_chain_follows_its_start_and_transitions():
    case, theta = CASES["poisson"], CASES["poisson"].theta("hmm")
    drawn = case.model("hmm").simulate([5] * 4000, theta)
    firsts, moves = oracles.transition_counts(drawn.labels, 2, [5] * 4000)
    assert_allclose(firsts / 4000, theta["initial"], atol=0.025)
    assert_allclose(moves / moves.sum(axis=1, keepdims=True), theta["transitions"], atol=0.015)
    assert_array_equal(case.model("hmm").simulate([5] * 4000, theta).data, drawn.data)


@pytest.mark.parametrize(
    ("name", "block", "prior"),
    [
        ("poisson", "rates", stats.gamma(1.7, scale=1 / 0.3)),
        ("custom", "scale", stats.lognorm(1.5, scale=np.exp(-0.2))),
        ("gaussian-diag", "covariances", stats.invgamma(2.3, scale=0.75)),
        ("gaussian-full", "means", stats.t(3.6, 0.5, (1.5 / 0.2 / 3.6) ** 0.5)),
    ],
)
def test_simulation_draws_what_is_not_given_from_the_prior(name, block, prior):
    values = CASES[name].model(k=1000).simulate(1).parameters[block]
    assert stats.kstest(values.reshape(1000, -1)[:, 0], prior.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    "case", [CASES["gaussian-full"], CASES["gamma"], CASES["product"]], ids=str
)
def test_every_method_gets_one_default_prior_and_stating_it_changes_nothing(case):
    fits = [emvb.fit(case.model(prior={}), x := case.data(), m, restarts=2) for m in case.methods]
    for fit in fits[:-1]:
        assert_same(fit.prior, fits[-1].prior, rtol=0, atol=0)
    stated = emvb.fit(case.model(prior=fits[-1].prior), x, "vb", restarts=2)
    assert stated.elbo == pytest.approx(fits[-1].elbo, abs=1e-9)


@pytest.mark.parametrize(
    ("own", "name"), [(Gaussian(), "norm"), (emvb.Gamma(), "gamma"), (Poisson(), "poisson")]
)
def test_generalised_em_reaches_the_built_in_familys_optimum(own, name):
    x = table("earthquakes")["count"]
    built_in, general = (emvb.fit(HMM(f, 2), x, restarts=5) for f in (own, emvb.from_scipy(name)))
    assert general.log_likelihood == pytest.approx(built_in.log_likelihood, abs=1e-5)


def test_k_means_honours_a_fixed_block():
    fit = emvb.fit(emvb.KMeans(2, fixed={"weights": [0.1, 0.9]}), table("faithful"))
    assert fit.parameters["weights"].tolist() == [0.1, 0.9]
