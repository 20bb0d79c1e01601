"""What every pair of a model and one of emvb's own methods must do."""

import copy
import json
import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import emvb
from emvb.inference.em import Ascent
from emvb.methods import METHODS
from emvb.priors import Role
from tests import oracles
from tests.cases import EVERY, MODELS, OWN_METHODS, assert_same, some

FEW = some("gaussian-full", "gamma", "categorical", "product")


def pairs(cases=EVERY, methods=OWN_METHODS):
    every = [(c, kind, m) for c in cases for kind in MODELS for m in c.methods if m in methods]
    return pytest.mark.parametrize(("case", "kind", "method"), every, ids=str)


@cache
def fitted(case, kind, method):
    x = case.data(kind, missing=0.1)
    return emvb.fit(case.model(kind), x, method, restarts=5), x


@pairs()
def test_the_reported_figures_belong_to_the_reported_parameters(case, kind, method):
    fit, x = fitted(case, kind, method)
    theta, value = fit.parameters, fit.objective.value
    assert (fit.status, fit.missing) == ("converged", np.isnan(x).sum())
    assert_allclose(fit.counts.sum(), fit.n)
    assert_allclose(fit.history[-1, 1], value, rtol=1e-13)
    assert (fit.predict(x) == case.labelled(kind, missing=0.1)[1]).mean() > 0.8
    assert json.loads(json.dumps(fit.to_dict(), allow_nan=False))["objective"]["value"] == value
    assert f"{value:.3f}" in repr(fit)
    if method == "vb":
        assert (fit.elbo, fit.log_likelihood, fit.objective.kind) == (value, None, "lower bound")
        return
    assert_allclose(fit.log_likelihood, likelihood := case.log_likelihood(x, theta), rtol=1e-10)
    if method == "hard-em":
        z = fit.predict(x)
        counts = [np.bincount(z[~np.isnan(x).all(axis=1)])]
        counts = oracles.transition_counts(z, 2) if kind == "hmm" else counts
        latent = zip(counts, theta.values(), strict=False)
        labels = sum(n[n > 0] @ np.log(p[n > 0]) for n, p in latent)
        assert_allclose(value, labels + case.table(x, theta)[np.arange(len(x)), z].sum())
    else:
        assert_allclose(value, likelihood + (case.log_prior(theta) if method == "map" else 0))


@pairs()
@pytest.mark.parametrize("accelerate", [False, True])
def test_every_step_climbs(case, kind, method, accelerate):
    # Start from a fit to meaningless labels, which is far from any optimum.
    x, model = case.data(kind, 60, missing=0.1), case.model(kind)
    em = emvb.EM(model, x, "map")
    start = em.m_step(np.random.default_rng(0).dirichlet([1, 1], len(em.data)), case.theta(kind))
    fit = emvb.fit(model, x, method, init=start, accelerate=accelerate, tol=0, max_iter=12)
    values = fit.history[:, 1]
    assert values[-1] > values[0]
    assert np.diff(values).min() > -1e-11 * abs(values[0])


@pairs(methods=("em", "map"))
def test_a_general_optimiser_cannot_improve_the_optimum(case, kind, method):
    # The density and its gradient are checked against SciPy with the families.
    fit, _ = fitted(case, kind, method)
    density = fit.problem.density(METHODS[method].role)

    def loss(u):
        value, gradient = density.value_and_gradient(u[None], jacobian=False)
        return -value[0], -gradient[0]

    with np.errstate(all="ignore"):
        best = minimize(loss, density.coordinates(fit.beliefs)[0], jac=True, tol=1e-7)
    assert -best.fun == pytest.approx(fit.objective.value, abs=1e-6)


@pairs(methods=("vb",))
def test_no_change_to_any_factor_of_q_raises_the_elbo(case, kind, method):
    fit, _ = fitted(case, kind, method)
    ascent, rng = Ascent(fit.problem.sweep(Role.POSTERIOR)), np.random.default_rng(0)

    def nudge(array):
        noise = 1 + 1e-3 * rng.standard_normal(array.shape)
        return array * ((noise + noise.mT) / 2 if array.ndim == 5 else noise)

    for name, belief in fit.beliefs.items():
        for _ in range(3):
            assert ascent.e_step(fit.beliefs | {name: belief.map(nudge)}).value < fit.elbo + 1e-8


@pairs()
def test_weights_equal_dropping_and_repeating(case, kind, method):
    x, size = case.data(kind, 120, missing=0.05), 8 if kind == "hmm" else 1
    units = x.reshape(-1, size, x.shape[1])
    times = np.resize([0, 1, 3], len(units))
    repeated = np.repeat(units, times, axis=0)
    model = case.model(kind, prior={})
    options = {"init": case.theta(kind), "accelerate": False, "tol": 1e-9, "max_iter": 400}
    sequences = {"sequence": np.arange(len(x)) // size} if kind == "hmm" else {}
    fit = emvb.fit(model, x, method, weights=times.repeat(size), **sequences, **options)
    same = emvb.fit(model, repeated if sequences else repeated[:, 0], method, **options)
    assert (fit.n, fit.status) == (same.n, same.status)
    assert_same(fit.prior, same.prior, rtol=1e-10)
    assert_same(fit.parameters, same.parameters, rtol=1e-4, atol=1e-6)
    assert fit.objective.value == pytest.approx(same.objective.value, abs=1e-7)
    assert fit.bic == pytest.approx(same.bic, abs=1e-3)
    assert_same(fit.standard_errors or {}, same.standard_errors or {}, rtol=1e-3)


@pairs(methods=("em", "vb"))
def test_each_block_can_be_fixed(case, kind, method):
    x, truth = case.data(kind, 80), case.theta(kind)
    free = fitted(case, kind, method)[0]
    for name in list(truth) if kind == "mixture" else ["initial", "transitions"]:
        model = case.model(kind, fixed={name: truth[name]})
        if method in emvb.explain(model, x).unavailable:
            continue
        fit = emvb.fit(model, x, method, init=truth, accelerate=False, max_iter=8)
        assert_allclose(fit.parameters[name], truth[name], rtol=1e-14)
        assert fit.n_parameters == free.n_parameters - free.joint.blocks[name].support.size
        assert np.diff(fit.history[:, 1]).min() > -1e-9


@pairs(some("gaussian-full", "poisson", "product"), ("map", "vb"))
def test_when_every_block_is_a_point_the_method_is_em(case, kind, method):
    em, x = fitted(case, kind, "em")
    model = case.model(kind, points=list(em.parameters))
    fit = emvb.fit(model, x, method, restarts=5)
    assert fit.objective.value == pytest.approx(em.log_likelihood, abs=1e-6)


@pairs(FEW)
def test_known_labels_are_kept_even_against_the_standard_order(case, kind, method):
    x, z = case.labelled(kind, 60)
    labels = np.where(np.arange(60) % 2, 1 - z, -1)
    fit = emvb.fit(case.model(kind), x, method, labels=labels, restarts=5)
    assert (fit.predict(x) == 1 - z).mean() > 0.8
    assert_array_equal(fit.predict(x, labels=labels)[1::2], labels[1::2])
    if method != "vb":
        table = case.table(x, fit.parameters)
        table[np.arange(1, 60, 2), z[1::2]] = -np.inf
        assert_allclose(fit.log_likelihood, oracles.row_scores(table, fit.parameters).sum())


@pairs(FEW, ("em", "vb"))
def test_the_number_of_threads_changes_nothing(case, kind, method):
    x = np.tile(case.data(kind, 500, missing=0.05), (140, 1))
    roles = {"sequence": np.arange(len(x)) // 100} if kind == "hmm" else {}
    # A known label stops repeated rows from being tallied into one shard.
    roles["labels"] = np.where(np.arange(len(x)), -1, 0)
    one, two = (
        emvb.fit(case.model(kind), x, method, threads=t, restarts=2, max_iter=4, **roles)
        for t in (1, 2)
    )
    assert len(one.problem.sweep(METHODS[method].role).spans) > 1
    assert one.objective == two.objective
    assert_same(one.parameters, two.parameters, rtol=0, atol=0)


@pairs(methods=("em", "vb"))
def test_a_fit_survives_saving_pickling_and_copying(case, kind, method, tmp_path):
    fit, x = fitted(case, kind, method)
    fit.save(tmp_path / "fit.nc")
    family = case.family if case.name == "custom" else None
    copies = emvb.load(tmp_path / "fit.nc", family), pickle.loads(pickle.dumps(fit))
    for other in (*copies, copy.deepcopy(fit)):
        assert other.model == fit.model
        assert hash(other.model) == hash(fit.model)
        assert other.to_dict() == fit.to_dict()
        assert_array_equal(other.score_samples(x[:9]), fit.score_samples(x[:9]))


@pairs(FEW)
def test_a_previous_fit_is_a_start_for_any_method(case, kind, method):
    fit, x = fitted(case, kind, method)
    for previous in (fitted(case, kind, "map")[0], fitted(case, kind, "vb")[0], fit):
        if method != "hard-em" or previous is fit:
            again = emvb.fit(fit.model, x, method, init=previous)
            assert again.objective.value == pytest.approx(fit.objective.value, abs=1e-6)
    assert again.iterations <= 4
