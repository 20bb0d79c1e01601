"""Published data, fitted with every default, against optima found by other software."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import emvb
from emvb import HMM, Gaussian, Mixture, Poisson
from emvb.inference.em import Ascent
from emvb.priors import Role
from tests import oracles
from tests.cases import table


def gaussians(covariance="full", k=2):
    return Mixture(Gaussian(covariance), k)


# The table and its roles, the model, and the acceptable log-likelihoods.
OPTIMA = {
    "faithful-full": ("faithful", gaussians(), -1130.26396),
    "faithful-tied": ("faithful", gaussians("tied"), -1140.186759),
    "faithful-diag": ("faithful", gaussians("diag"), -1147.806353),
    "faithful-spherical": ("faithful", gaussians("spherical"), -1709.529282),
    "waiting-full": ("waiting", gaussians(), -1034.00175),
    "waiting-tied": ("waiting", gaussians("tied"), -1034.00176),
    "galaxies": ("galaxies", gaussians(k=3), -203.179228),
    "iris": ("iris", gaussians(k=3), -180.1854771, -179.7077085),
    "davis-full": ("davis", gaussians(), -717.2772529, -717.9524301),
    "davis-tied": ("davis", gaussians("tied"), -717.9704309),
    "galton-full": ("galton", gaussians(), -2499.14938),
    "galton-tied": ("galton", gaussians("tied"), -2499.152859),
    "deaths": ("death_notices", Mixture(Poisson(), 2), -1989.94586),
    "earthquakes-2": ("earthquakes", Mixture(Poisson(), 2), -360.3690436),
    "earthquakes-3": ("earthquakes", Mixture(Poisson(), 3), -356.8489391),
    "earthquakes-hmm-2": ("earthquakes", HMM(Poisson(), 2), -341.878701),
    "earthquakes-hmm-3": ("earthquakes", HMM(Poisson(), 3), -328.5274834),
    "airquality": ("airquality", gaussians(k=1), -2326.697383),
}
# From a numerical Hessian of the likelihood: weights but the last, means or rates, then variances.
ERRORS = {
    "waiting-full": [0.031165, 0.69968, 0.50459, 6.3095, 4.7055],
    "waiting-tied": [0.030125, 0.64609, 0.47632, 3.1802, 3.1802],
    "galaxies": [0.030857, 0.036136, 0.15969, 0.25864, 0.53218, 0.09542, 0.80296, 0.69368],
    "davis-full": [0.093606, 1.0183, 1.0949, 8.5373, 9.3727],
    "davis-tied": [0.06746, 0.96844, 1.228, 6.7053, 6.7053],
    "galton-full": [0.080037, 0.40121, 0.48736, 0.8915, 1.1024],
    "galton-tied": [0.029188, 0.1723, 0.19369, 0.43271, 0.43271],
    "deaths": [0.19468, 0.35003, 0.25048],
    "earthquakes-2": [0.10666, 0.92407, 1.8957],
    "earthquakes-3": [0.21997, 0.18686, 2.3264, 2.23, 3.2285],
    "airquality": [2.7825, 7.4284, 0.28388, 0.76271],
}
ROLES = {
    "waiting": {"columns": ["waiting"]},
    "death_notices": {"weights": "days"},
    "earthquakes": {"columns": ["count"]},
}


def solve(name, model, method="em", rows=None, **options):
    data = table("faithful" if name == "waiting" else name)[:rows]
    return emvb.fit(model, data, method, **ROLES.get(name, {}), **options)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", OPTIMA)
def test_defaults_reach_the_best_known_optimum(name, seed):
    data, model, *acceptable = OPTIMA[name]
    fit = solve(data, model, seed=seed)
    assert fit.status == "converged"
    assert np.abs(fit.log_likelihood - np.array(acceptable)).min() < 1e-3


@pytest.mark.parametrize("name", ERRORS)
def test_standard_errors(name):
    data, model, *_ = OPTIMA[name]
    # The errors listed for Davis's heights are those of the rarer, higher optimum.
    start = {"weights": [0.15, 0.85], "means": [164, 172], "covariances": [7, 83]}
    weights, *rest = solve(
        data, model, init=start if name == "davis-full" else None
    ).standard_errors.values()
    found = np.concatenate([weights[:-1], *(block.ravel() for block in rest)])
    assert_allclose(found[: len(ERRORS[name])], ERRORS[name], rtol=0.01)


def test_k_means_on_the_irises():
    fit = solve("iris", emvb.KMeans(3))
    assert fit.inertia == pytest.approx(78.85144143, abs=1e-6)
    assert fit.counts.tolist() == [50, 62, 38]


FAITHFUL = {"mean": [3.5, 70], "mean_precision": 0.1, "degrees_of_freedom": 4, "scale": [0.5, 100]}
GALAXIES = {"mean": 20, "mean_precision": 0.05, "degrees_of_freedom": 3, "scale": 6}


@pytest.mark.parametrize(
    ("name", "rows", "family", "k", "prior", "best"),
    [
        ("faithful", 12, Gaussian(), 2, FAITHFUL, -61.80341),
        ("faithful", None, Gaussian(), 1, FAITHFUL, -1308.148343),
        ("faithful", None, Gaussian(), 2, FAITHFUL, -1161.267836),
        ("faithful", None, Gaussian(), 3, FAITHFUL, -1163.007507),
        ("galaxies", None, Gaussian(), 3, GALAXIES, -227.703274),
        ("earthquakes", None, Poisson(), 2, {"shape": 2, "rate": 0.1}, -369.025908),
    ],
)
def test_vb_reaches_the_best_known_elbo(name, rows, family, k, prior, best):
    fit = solve(name, Mixture(family, k, prior=prior), "vb", rows)
    assert fit.elbo == pytest.approx(best, abs=1e-5)


def deaths(**options):
    start = {"weights": [0.3, 0.7], "rates": [1, 2.5]}
    return solve("death_notices", Mixture(Poisson(), 2), init=start, **options)


@pytest.mark.parametrize("stop", ["gain", "parameters"])
def test_the_death_notices_take_no_more_steps_than_squarem(stop):
    fit = deaths(stop=stop, tol=1e-8)
    assert fit.log_likelihood == pytest.approx(-1989.94586, abs=1e-6)
    assert fit.iterations + 1 <= 72


def test_plain_em_stops_on_the_gain_still_to_come():
    # The last gain understates what is left by a factor of 115 here.
    remaining = deaths().log_likelihood - deaths(accelerate=False, tol=1e-4).log_likelihood
    assert 0.5e-4 < remaining < 2e-4


@pytest.mark.parametrize("name", ["deaths", "waiting-full", "earthquakes-hmm-2"])
def test_the_missing_information_is_ems_rate(name):
    data, model, *_ = OPTIMA[name]
    fit = solve(data, model, tol=1e-12)
    rate = fit.information.missing_fractions[0]
    block = "rates" if "rates" in fit.parameters else "means"
    start = fit.parameters | {block: 1.003 * fit.parameters[block]}
    path = []
    for steps in (15 if rate < 0.9 else 300, 1, 1):
        start = solve(data, model, init=start, accelerate=False, tol=0, max_iter=steps).parameters
        path.append(start[block].ravel())
    before, after = np.linalg.norm(np.diff(path, axis=0), axis=1)
    assert np.log(after / before) == pytest.approx(np.log(rate), rel=0.02)


@pytest.mark.parametrize("name", ["airquality", "faithful-tied", "earthquakes-3"])
def test_the_missing_fractions_are_the_eigenvalues_of_the_em_map(name):
    fit = solve(*OPTIMA[name][:2], tol=1e-12)
    density = fit.problem.density(Role.MAXIMUM)

    def step(u):
        ascent, points = Ascent(density.sweep), density.points(u[None])
        return density.coordinates(ascent.m_step(ascent.e_step(points).statistics, points))[0]

    rates = np.linalg.eigvals(oracles.jacobian(step, density.coordinates(fit.beliefs)[0], 1e-4))
    assert_allclose(fit.information.missing_fractions, np.sort(rates.real)[::-1], atol=1e-5)
