"""Kinds of data on which other EM and VB tools have gone wrong."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import emvb
from emvb import HMM, EmvbWarning, Gaussian, InputError, Mixture
from tests import oracles
from tests.cases import CASES, COVARIANCES, EVERY, MODELS, OWN_METHODS, assert_same, some, table

every_kind = pytest.mark.parametrize("kind", MODELS)
every_method = pytest.mark.parametrize("method", OWN_METHODS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def agreement(labels, truth):
    return max((labels == truth).mean(), (labels != truth).mean())


def test_the_vb_predictive_of_twenty_points_is_a_mixture_of_student_ts(rng):
    x = rng.normal(np.repeat([-3, 3], 10), 0.5)
    fit, grid = emvb.fit(Mixture(Gaussian(), 2), x, "vb"), np.linspace(-30, 30, 61)
    means, spreads = fit.beliefs["means"], fit.beliefs["covariances"]
    freedom = spreads.degrees_of_freedom.ravel()
    scales = np.sqrt(spreads.scale.ravel() / freedom * (1 + 1 / means.strength[0]))
    density = stats.t.pdf(grid[:, None], freedom, means.mean.ravel(), scales)
    assert_allclose(fit.score_samples(grid), np.log(density @ fit.parameters["weights"]))


@every_kind
@every_method
def test_empty_cells_and_an_empty_row_are_integrated_out(kind, method):
    case = CASES["gaussian-full"]
    x, z = case.labelled(kind, 50, missing=0.1)
    x[7] = np.nan
    fit = emvb.fit(case.model(kind, prior={}), x, method)
    assert (fit.status, fit.missing) == ("converged", np.isnan(x).sum())
    assert f"{fit.missing} missing cell(s) were integrated out" in fit.notes
    assert (fit.predict(x) == z).mean() > 0.85
    assert fit.score_samples(x)[7] == pytest.approx(0, abs=1e-12)
    if kind == "mixture":
        assert_allclose(fit.predict_proba(x)[7], fit.parameters["weights"])


@every_kind
@every_method
@pytest.mark.parametrize("covariance", COVARIANCES[:3])
def test_a_split_is_found_beside_a_loud_column_of_noise(kind, method, covariance, rng):
    z = rng.integers(2, size=200)
    x = np.c_[rng.normal(0, 1000, 200), rng.normal(8 * z)]
    assert agreement(emvb.fit(MODELS[kind](Gaussian(covariance), 2), x, method).predict(x), z) == 1


LOCATION_SCALE = [c for c in EVERY if c.name.startswith(("gaussian", "student", "custom"))]
SCALE_ONLY = some("gamma", "exponential", "log-normal")


@every_kind
@pytest.mark.parametrize(
    ("case", "method"), [(c, m) for c in LOCATION_SCALE + SCALE_ONLY for m in c.methods], ids=str
)
def test_units_and_origins_change_nothing(case, kind, method):
    x = (case.data(kind, 80, missing=0.05) + 1e-3 + 1e8) - 1e8
    x = np.abs(x) if case in SCALE_ONLY else x

    def solve(x):
        fit = emvb.fit(case.model(kind, prior={}), x, method, restarts=3, max_iter=100)
        assert fit.status in ("converged", "max_iter")
        return fit.elbo or fit.log_likelihood, fit.predict_proba(x)

    value, claims = solve(x)
    scales = [[1e-6] * 2, [1e6] * 2] if "spherical" in case.name else [[1e-6, 1e6]]
    changes = [(scale, 0) for scale in scales] + [([1, 1], 1e8)] * (case in LOCATION_SCALE)
    for scale, shift in changes:
        moved, moved_claims = solve(x * scale + shift)
        assert moved + (~np.isnan(x) * np.log(scale)).sum() == pytest.approx(value, abs=2e-3)
        assert_allclose(moved_claims, claims, atol=2e-3)


@every_kind
@every_method
@pytest.mark.parametrize("layout", ["float32", "int16", "fortran", "strided", "read-only", "list"])
def test_the_form_of_an_array_changes_nothing(kind, method, layout):
    x = CASES["gaussian-full"].data(kind, 64) + 1e4
    x = x.round() if layout == "int16" else x.astype("float32").astype(float)
    given = {
        "fortran": np.asfortranarray,
        "strided": lambda x: x.repeat(2, axis=1)[:, ::2],
        "read-only": lambda x: np.broadcast_to(np.asfortranarray(x), x.shape),
        "list": np.ndarray.tolist,
    }.get(layout, lambda x: x.astype(layout))(x.copy())
    fit, same = (emvb.fit(MODELS[kind](Gaussian(), 2), v, method, restarts=2) for v in (given, x))
    assert_same(fit.parameters, same.parameters, rtol=1e-12)
    assert_array_equal(fit.predict(given), same.predict(x))
    assert_array_equal(given, x)


@every_kind
@pytest.mark.parametrize("name", ["gaussian-full", "student-full", "log-normal", "gamma", "custom"])
@pytest.mark.parametrize("method", ["em", "map", "advi"])
def test_a_constant_column_is_named(kind, name, method):
    with pytest.raises(InputError, match="'flat' is constant"):
        emvb.fit(MODELS[kind](CASES[name].family, 2), table("faithful").assign(flat=0.1), method)


@every_kind
@pytest.mark.parametrize("family", [Gaussian(), Gaussian("tied"), emvb.StudentT()], ids=str)
def test_proportional_columns_are_named(kind, family):
    data = table("faithful").assign(seconds=lambda frame: 60 * frame.waiting)
    with pytest.raises(InputError, match="'waiting', 'seconds' are proportional"):
        emvb.fit(MODELS[kind](family, 2), data)


@every_kind
@pytest.mark.parametrize("method", ["em", "hard-em"])
@pytest.mark.parametrize("extra", [[5.0] * 40, [1000.0]], ids=["duplicates", "outlier"])
@pytest.mark.parametrize("name", ["gaussian-full", "student-full", "log-normal", "gamma", "custom"])
def test_a_collapse_is_never_called_converged(name, extra, method, kind, rng):
    x = np.r_[rng.normal(10, 1, 60), extra]
    fit = emvb.fit(MODELS[kind](CASES[name].family, 2), x, method, restarts=3, max_iter=100)
    if fit.status == "degenerate":
        assert "component" in fit.notes[0]
    else:
        assert fit.status != "failed"
        assert fit.score_samples(x).max() < 3


def test_collapsed_starts_are_set_aside(rng):
    x = np.r_[rng.normal(np.repeat([0, 6], 40)), 14, 14]
    fit = emvb.fit(Mixture(Gaussian(), 3), x)
    assert (fit.status, fit.starts.degenerate > 0) == ("converged", True)
    assert fit.parameters["covariances"].min() > 1e-3


def test_a_tight_cluster_of_many_rows_is_not_degenerate(rng):
    fit = emvb.fit(Mixture(Gaussian(), 2), rng.normal(*np.repeat([[0, 5], [1, 1e-5]], 100, axis=1)))
    assert fit.status == "converged"
    assert_allclose(fit.parameters["covariances"].ravel() ** 0.5, [1, 1e-5], rtol=0.15)


@pytest.mark.parametrize("family", [Gaussian(), emvb.Poisson(), emvb.Categorical()], ids=str)
def test_more_components_than_distinct_rows(family):
    x = [1, 2, 9] * 10
    with pytest.raises(InputError, match="only 3 distinct"):
        emvb.fit(Mixture(family, 4), x)
    assert emvb.fit(Mixture(family, 4), x, "vb").elbo < 0


@pytest.mark.parametrize("seed", range(3))
def test_a_flat_stretch_is_not_mistaken_for_the_optimum(seed):
    x = np.random.default_rng(seed).normal(np.repeat([0, 2], [1500, 500]))
    truth = {"weights": [0.75, 0.25], "means": [0, 2], "covariances": 1}
    best = emvb.fit(Mixture(Gaussian(), 2), x, init=truth, tol=0, max_iter=300)
    assert emvb.fit(Mixture(Gaussian(), 2), x).log_likelihood > best.log_likelihood - 1e-4


@every_kind
@every_method
def test_on_noise_every_output_comes_from_the_winning_run(kind, method, rng):
    x, model = rng.normal(size=(120, 2)), MODELS[kind](Gaussian(), 5)
    fit = emvb.fit(model, x, method, restarts=10)
    again = emvb.fit(model, x, method, init=fit, max_iter=0)
    assert fit.starts.tried == 10
    assert_allclose([again.objective.value, fit.history[-1, 1]], fit.objective.value, rtol=1e-11)
    assert_allclose(again.counts, fit.counts, atol=1e-8)
    if method != "vb":
        assert_allclose(
            fit.log_likelihood, CASES["gaussian-full"].log_likelihood(x, fit.parameters)
        )


@every_kind
@pytest.mark.parametrize("method", [*OWN_METHODS, "advi"])
def test_running_out_of_iterations_is_reported(kind, method):
    model = MODELS[kind](emvb.StudentT(), 2)
    with pytest.warns(EmvbWarning, match="max_iter"):
        fit = emvb.fit(model, table("heights"), method, max_iter=2, restarts=3, verify=False)
    assert fit.status == "max_iter"
    assert fit.iterations == 2 or method == "advi"


@every_method
def test_a_state_seen_only_in_the_last_row(method, rng):
    x = np.r_[rng.normal(size=99), 1000]
    fit = emvb.fit(HMM(Gaussian(), 2), x, method)
    assert_allclose(fit.parameters["transitions"].sum(axis=1), 1)
    assert np.isfinite(fit.score(x))
    assert (fit.predict(x) == np.arange(100) // 99).all()
    assert any("component 1" in note for note in fit.notes)


@pytest.mark.parametrize("method", OWN_METHODS[:3])
def test_log_likelihoods_add_over_sequences_with_gaps(method):
    case = CASES["gaussian-full"]
    x = case.data("hmm", 308, missing=0.1)
    x[20:30] = np.nan
    fit = emvb.fit(case.model("hmm"), sequences := np.split(x, [1, 8]), method)
    assert_allclose(fit.log_likelihood, sum(map(fit.score, sequences)))
    assert_allclose(fit.log_likelihood, case.log_likelihood(x, fit.parameters, [1, 7, 300]))


@every_method
def test_a_cyclic_chain(method, rng):
    z, cycle = np.arange(150) % 3, np.roll(np.eye(3), 1, axis=1)
    x = rng.normal(4 * z)
    learned, held = (
        emvb.fit(HMM(Gaussian(), 3, fixed=f), x, method) for f in ({}, {"transitions": cycle})
    )
    assert_allclose(learned.parameters["transitions"], cycle, atol=0.04 if method == "vb" else 1e-6)
    assert learned.status == held.status == "converged"
    assert len(set((held.predict(x) - z) % 3)) == 1
    assert held.objective.value > learned.objective.value - 2.2


def test_a_million_steps_neither_underflow_nor_store_every_pair_of_states(rng):
    k, x = 8, rng.poisson(5, 10**6)
    theta = {
        "initial": np.full(k, 1 / k),
        "transitions": np.full((k, k), 1 / k),
        "rates": np.r_[1:9],
    }
    tracemalloc.start()
    fit = emvb.fit(HMM(emvb.Poisson(), k), x, init=theta, max_iter=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    by_value = np.log(stats.poisson.pmf(np.c_[: x.max() + 1], theta["rates"]).mean(axis=1))
    assert_allclose(fit.log_likelihood, by_value[x].sum(), rtol=1e-11)
    assert peak < 8 * len(x) * k * k / 2


@pytest.mark.parametrize("method", ["em", "map", "vb"])
def test_regimes_that_differ_only_in_a_tiny_spread(method, rng):
    sd = np.tile(np.repeat([0.001, 0.003], 100), 5)
    fit = emvb.fit(HMM(Gaussian(), 2), rng.normal(0, sd), method)
    assert_allclose(np.sort(fit.parameters["covariances"].ravel()) ** 0.5, sd[99:101], rtol=0.1)


@every_kind
@pytest.mark.parametrize("case", some("gaussian-full", "poisson", "categorical"), ids=str)
def test_components_come_in_one_order(case, kind):
    x, z = case.labelled(kind)
    for seed, method in enumerate([*OWN_METHODS, "advi"]):
        fit = emvb.fit(case.model(kind), x, method, seed=seed, restarts=4, verify=False, draws=200)
        assert (fit.predict(x) == z).mean() > 0.8


@pytest.mark.parametrize("family", [emvb.Bernoulli(), emvb.Categorical()], ids=str)
@pytest.mark.parametrize("method", ["em", "map", "vb"])
def test_too_many_latent_classes_are_called_unidentified(family, method):
    with pytest.warns(EmvbWarning) as caught:
        emvb.fit(Mixture(family, 6), CASES["bernoulli"].data()[:, :3], method)
    text = " ".join(str(warning.message) for warning in caught)
    assert "not identified" in text
    assert "duplicates" in text


@every_kind
@pytest.mark.parametrize(
    ("name", "value", "support"),
    [
        ("gamma", 0, "greater than 0"),
        ("log-normal", -1, "greater than 0"),
        ("exponential", -1, "from 0 up"),
        ("poisson", 2.5, "whole numbers"),
        ("poisson", -1, "whole numbers"),
        ("poisson", 1e15, "whole numbers"),
        ("negative-binomial", 0.5, "whole numbers"),
        ("multinomial", -1, "whole numbers"),
        ("multinomial", np.nan, "wholly missing"),
        ("bernoulli", 2, "0 and 1"),
        ("binomial", 9, "which is 8"),
        ("product", 0.5, "whole numbers"),
        ("gaussian-full", np.inf, "finite"),
    ],
)
def test_a_value_outside_the_support_is_located(kind, name, value, support):
    x = CASES[name].data(kind, 40)
    fit = emvb.fit(CASES[name].model(kind), x, "map", restarts=1)
    x[4, 1] = value
    for use in (lambda x: emvb.fit(fit.model, x), fit.predict):
        with pytest.raises(InputError, match=f"row 5, column 'x1'.*{support}"):
            use(x)


@every_kind
def test_one_long_row_is_not_taken_for_data(kind, rng):
    with pytest.raises(InputError, match="1 × 55"):
        emvb.fit(MODELS[kind](Gaussian(), 2), rng.normal(size=(1, 55)))


def test_a_transition_at_zero_is_flagged_and_the_rest_have_errors():
    fit = emvb.fit(HMM(emvb.Poisson(), 3), table("earthquakes")["count"])
    errors, flags = fit.standard_errors, fit.information.boundary
    assert np.argwhere(flags["transitions"]).tolist() == [[2, 0]]
    assert_array_equal(np.isnan(errors["transitions"]), flags["transitions"])
    assert "boundary" in repr(fit)

    counts, free = table("earthquakes")[["count"]].to_numpy(), fit.parameters["transitions"]

    def likelihood(v):
        rows = [[1 - v[3] - v[4], *v[3:5]], [v[5], 1 - v[5] - v[6], v[6]], [0, v[7], 1 - v[7]]]
        theta = {"initial": np.eye(3)[0], "transitions": np.array(rows)}
        return oracles.row_scores(stats.poisson.logpmf(counts, v[:3]), theta).sum()

    cells = [0, 0, 1, 1, 2], [1, 2, 0, 2, 1]
    at = np.r_[fit.parameters["rates"].ravel(), free[cells]]
    hessian = oracles.jacobian(lambda v: oracles.jacobian(likelihood, v, 1e-4), at, 1e-4)
    found = np.r_[errors["rates"].ravel(), errors["transitions"][cells]]
    assert_allclose(found, np.diag(np.linalg.inv(-hessian)) ** 0.5, rtol=0.005)


def test_a_rate_at_zero_is_flagged(rng):
    x = np.r_[np.zeros(50), rng.poisson(12, 50)]
    errors = emvb.fit(Mixture(emvb.Poisson(), 2), x).standard_errors
    assert_allclose(errors["rates"].ravel(), [np.nan, (x[50:].mean() / 50) ** 0.5], rtol=1e-3)
    assert_allclose(errors["weights"], 0.05, rtol=1e-3)


@every_kind
def test_covariances_are_learned_about_means_that_are_held_elsewhere(kind):
    x, means = table("faithful").to_numpy(), np.array([[6.0, 100], [0, 40]])
    model = MODELS[kind](Gaussian(), 2, fixed={"means": means})
    fit = emvb.fit(model, x, tol=1e-12)
    q, gaps = fit.predict_proba(x), x[:, None] - means
    scatter = np.einsum("tj,tja,tjb->jab", q / q.sum(axis=0), gaps, gaps)
    assert_array_equal(fit.parameters["means"], means)
    assert_allclose(fit.parameters["covariances"], scatter, rtol=1e-5)
    assert np.diff(fit.history[:, 1]).min() > -1e-9
    free = 6 + (3 if kind == "hmm" else 1)
    assert_allclose(fit.bic, free * np.log(272) - 2 * fit.log_likelihood)


@every_kind
@pytest.mark.parametrize("name", ["id", "Unnamed: 0"])
def test_an_index_column_is_left_out_aloud(kind, name):
    data = pd.concat([pd.Series(range(1, 273), name=name), table("faithful")], axis=1)
    with pytest.warns(EmvbWarning, match=r"identifier|index"):
        fit = emvb.fit(MODELS[kind](Gaussian(), 2), data)
    assert "columns: eruptions, waiting" in repr(fit)
