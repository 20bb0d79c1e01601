"""Iterates and bounds against scikit-learn and hmmlearn, from the same start."""

import numpy as np
import pytest
from hmmlearn import hmm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import gammaln, multigammaln
from sklearn import cluster, mixture

import emvb
from tests.cases import CASES, COVARIANCES, assert_same, table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def textbook(model, x, init, steps, method="em"):
    options = {"restarts": 1, "accelerate": False, "tol": 0, "max_iter": steps}
    return emvb.fit(model, x, method, init=init, **options)


@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize("steps", [1, 2, 15])
def test_em_gives_scikit_learns_iterates(covariance, steps):
    x, eye = table("iris").to_numpy(), np.eye(4)
    start = {"weights": [0.2, 0.3, 0.5], "means": x[[0, 60, 120]], "covariances": 1.0}
    fit = textbook(emvb.Mixture(emvb.Gaussian(covariance), 3), x, start, steps)
    precisions, expand = {
        "full": (np.array([eye] * 3), lambda c: c),
        "tied": (eye, lambda c: [c] * 3),
        "diag": (np.ones((3, 4)), lambda c: c[:, None] * eye),
        "spherical": (np.ones(3), lambda c: c[:, None, None] * eye),
    }[covariance]
    given = {"weights_init": start["weights"], "means_init": start["means"], "tol": 0}
    peer = mixture.GaussianMixture(
        3,
        covariance_type=covariance,
        reg_covar=0,
        max_iter=steps,
        precisions_init=precisions,
        **given,
    ).fit(x)
    expected = dict(
        zip(start, (peer.weights_, peer.means_, expand(peer.covariances_)), strict=True)
    )
    assert fit.iterations == steps
    assert_same(fit.parameters, expected, rtol=1e-9, atol=1e-12)
    assert_allclose([fit.bic, fit.aic], [peer.bic(x), peer.aic(x)], rtol=1e-11)


@pytest.mark.parametrize("steps", [1, 2, 6])
def test_k_means_gives_lloyds_iterates(steps):
    x = np.random.default_rng(0).normal(size=(300, 3))
    fit = textbook(emvb.KMeans(4), x, {"means": x[:4]}, steps)
    peer = cluster.KMeans(4, init=x[:4], n_init=1, max_iter=steps, tol=0, algorithm="lloyd").fit(x)
    order = peer.cluster_centers_[:, 0].argsort()
    assert_allclose(fit.parameters["means"], peer.cluster_centers_[order], atol=1e-12)
    assert_allclose(fit.inertia, peer.inertia_, rtol=1e-12)
    assert_array_equal(order[fit.predict(x)], peer.labels_)
    assert_array_equal(fit.predict_proba(x)[:, order.argsort()], np.eye(4)[peer.labels_])


@pytest.mark.parametrize("name", ["gaussian-full", "poisson"])
@pytest.mark.parametrize("steps", [1, 8])
def test_em_gives_hmmlearns_iterates(name, steps):
    case, lengths = CASES[name], [1, 59, 90]
    x, theta = case.data("hmm"), case.theta("hmm")
    fit = textbook(case.model("hmm"), sequences := np.split(x, [1, 60]), theta, steps)
    options = {"n_iter": steps, "tol": -np.inf, "init_params": ""}
    names = {"initial": "startprob_", "transitions": "transmat_"}
    if name == "poisson":
        peer, x = hmm.PoissonHMM(2, **options), x.astype(int)
        names["rates"] = "lambdas_"
    else:
        peer = hmm.GaussianHMM(2, "full", covars_prior=0, covars_weight=0, **options)
        names |= {"means": "means_", "covariances": "covars_"}
    for ours, theirs in names.items():
        setattr(peer, theirs, theta[ours])
    peer.fit(x, lengths)
    assert_same(fit.parameters, {n: getattr(peer, a) for n, a in names.items()}, rtol=1e-9)
    assert_allclose(fit.log_likelihood, peer.score(x, lengths), rtol=1e-12)
    assert_allclose(fit.predict_proba(sequences), peer.predict_proba(x, lengths), atol=1e-10)
    assert_array_equal(fit.predict(sequences), peer.predict(x, lengths))


def test_vb_reaches_scikit_learns_bound_with_its_constants_restored():
    x, (k, d), (alpha, kappa, nu) = table("faithful").to_numpy(), (2, 2), (1.5, 0.1, 4.5)
    prior = {"mean": [3.5, 70], "mean_precision": kappa, "degrees_of_freedom": nu}
    prior |= {"scale": (scale := np.diag([0.5, 100])), "concentration": alpha}
    fit = emvb.fit(emvb.Mixture(emvb.Gaussian(), k, prior=prior), x, "vb", tol=1e-12)
    peer = mixture.BayesianGaussianMixture(
        n_components=k,
        weight_concentration_prior_type="dirichlet_distribution",
        weight_concentration_prior=alpha,
        mean_prior=prior["mean"],
        mean_precision_prior=kappa,
        degrees_of_freedom_prior=nu,
        covariance_prior=scale,
        reg_covar=0,
        tol=1e-12,
        random_state=0,
    ).fit(x)
    wishart = nu / 2 * np.linalg.slogdet(scale / 2)[1] - multigammaln(nu / 2, d)
    constants = k * (wishart + d / 2 * np.log(kappa) + d * (d - 1) / 4 * np.log(np.pi))
    constants += gammaln(k * alpha) - k * gammaln(alpha) - x.size / 2 * np.log(2 * np.pi)
    assert fit.elbo == pytest.approx(peer.lower_bound_ + constants, abs=1e-8)

    order = peer.means_[:, 0].argsort()
    posteriors = [
        stats.invwishart(freedom, freedom * matrix)
        for freedom, matrix in zip(
            peer.degrees_of_freedom_[order], peer.covariances_[order], strict=True
        )
    ]
    weights, covariances = (
        stats.dirichlet(peer.weight_concentration_[order]),
        [p.mean() for p in posteriors],
    )
    means = {"weights": weights.mean(), "means": peer.means_[order], "covariances": covariances}
    variances = {
        "weights": weights.var(),
        "means": np.diagonal(covariances, 0, 1, 2) / peer.mean_precision_[order, None],
        "covariances": [posterior.var() for posterior in posteriors],
    }
    assert_same(fit.parameters, means, rtol=1e-6)
    assert_same({name: sd**2 for name, sd in fit.posterior_sd.items()}, variances, rtol=1e-6)
