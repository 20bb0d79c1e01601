"""The PyMC model's density against the core's and SciPy's. Here k equals d, and ν is fractional."""

from contextlib import nullcontext

import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose

import emvb
from emvb.ppl.model import as_written, flat_log_density, uncompiled
from emvb.priors.block import public_values, read_points
from emvb.problem import Problem
from tests.cases import CASES, EVERY, some, table


def check_density(case, kind, missing, lengths=None, **settings):
    x, model = case.data(kind, 30, missing), case.model(kind, **settings)
    source = x if lengths is None else np.split(x, np.cumsum(lengths)[:-1])
    problem = Problem.of(model, source)
    density, theirs = problem.density(), emvb.to_pymc(model, source)
    centre = density.coordinates(read_points(density.blocks, case.theta(kind)))
    u = centre + np.random.default_rng(0).normal(0, 0.3, (3, density.size))
    values = public_values(density.blocks, points := density.points(u))
    thetas = [{name: value[i] for name, value in values.items()} for i in range(3)]
    prior = problem.joint().prior
    scipys = [case.log_likelihood(x, t, lengths) + case.log_prior(t, prior) for t in thetas]
    found = list(map(flat_log_density(theirs, density), u))
    assert_allclose(found, density(u), rtol=1e-9)
    assert_allclose(found, scipys + density.log_jacobian(points)[0], rtol=1e-9)
    assert set(values) <= set(theirs.named_vars_to_dims)


@pytest.mark.parametrize("case", EVERY, ids=str)
def test_every_familys_density_with_missing_cells(case):
    with as_written():
        check_density(case, "mixture", 0.2)


@pytest.mark.parametrize("case", some("gaussian-full", "poisson"), ids=str)
def test_an_hmms_density_over_several_sequences(case):
    with as_written():
        check_density(case, "hmm", 0, [1, 9, 20])


def test_the_density_under_independent_priors():
    with as_written():
        check_density(CASES["gaussian-tied"], "mixture", 0, prior={"mean_covariance": [4, 9]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "missing"),
    [
        ("gaussian-full", "mixture", 0),
        ("product", "hmm", 0.2),
        ("student-spherical", "mixture", 0.2),
    ],
)
def test_the_density_in_the_default_compiled_mode(name, kind, missing):
    check_density(CASES[name], kind, missing)


@pytest.mark.parametrize(
    ("name", "kind", "mode"),
    [
        ("poisson", "hmm", uncompiled),
        ("custom", "mixture", uncompiled),
        pytest.param("gaussian-full", "mixture", nullcontext, marks=pytest.mark.slow),
    ],
)
def test_the_gradient_with_weights_known_labels_and_a_fixed_block(name, kind, mode):
    case, first = CASES[name], "initial" if kind == "hmm" else "weights"
    x, z = case.labelled(kind, 30, missing=0.1)
    roles = {"weights": np.repeat([0, 1, 2.5], 10), "labels": np.where(np.arange(30) % 4, -1, z)}
    roles |= {"sequence": np.arange(30) // 10} if kind == "hmm" else {}
    model = case.model(kind, fixed={first: [0.3, 0.7]})
    density = Problem.of(model, x, **roles).density()
    u = density.coordinates(read_points(density.blocks, case.theta(kind)))
    with mode(), emvb.to_pymc(model, x, **roles) as theirs:
        function = pytensor.function(theirs.value_vars, [theirs.logp(), theirs.dlogp()])
    shapes = {name: block.support.free_shape for name, block in density.blocks.items()}
    found = function(*(u[0, slot].reshape(shapes[name]) for name, slot in density.slots.items()))
    for value, (expected,) in zip(found, density.value_and_gradient(u), strict=True):
        assert_allclose(value, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("name", "kind"), [("gaussian-full", "mixture"), ("poisson", "hmm")])
def test_prior_predictive_rows_follow_their_own_draw_of_theta(name, kind):
    case = CASES[name]
    with uncompiled(), emvb.to_pymc(case.model(kind), case.data(kind, 40)):
        tree = pm.sample_prior_predictive(20, random_seed=0)
    rows = tree["prior_predictive"]["observed"].values[0]
    thetas = [{key: tree["prior"][key].values[0, i] for key in case.theta(kind)} for i in range(20)]
    scores = np.array([[case.log_likelihood(x, theta) for theta in thetas] for x in rows[:6]])
    assert rows.shape == (20, 40, 2)
    assert (scores.diagonal() > scores.max(axis=1) - 3).all()


@pytest.mark.parametrize("method", ["advi", "fullrank-advi"])
def test_pymcs_approximation_is_the_same_q_and_predicts_the_data(method):
    x = table("faithful").to_numpy()
    fit = emvb.fit(emvb.Mixture(emvb.Gaussian(), 2), x, method, verify=False)
    approximation = fit.approximation
    with uncompiled(), approximation.model:
        assert_allclose(approximation.mean.eval(), fit.q.mean)
        assert_allclose(approximation.cov.eval(), fit.q.root @ fit.q.root.T, atol=1e-12)
        tree = approximation.sample(100, random_seed=0)
        rows = pm.sample_posterior_predictive(tree, random_seed=0, progressbar=False)
    for name, mean in fit.parameters.items():
        gaps = tree["posterior"][name].values[0].mean(axis=0) - mean
        assert (abs(gaps) < 0.45 * fit.posterior_sd[name]).all()
    rows = rows["posterior_predictive"]["observed"].values.reshape(-1, 2)
    assert_allclose(
        [rows.mean(axis=0), rows.std(axis=0)], [x.mean(axis=0), x.std(axis=0)], rtol=0.03
    )


def test_point_blocks_are_refused():
    with pytest.raises(emvb.InputError, match="fix weights"):
        emvb.to_pymc(CASES["poisson"].model(points=["weights"]), [1, 2, 3])
