"""Item response theory against published fits and direct integration."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logsumexp, softmax
from scipy.stats import norm

import emvb
from emvb import IRT, InputError
from emvb.kernels.softplus import BOUNDS
from emvb.numerics import numerics
from emvb.priors import Point, Role
from emvb.priors.block import read_points
from emvb.problem import Problem
from emvb.protocols import Q
from tests.oracles import jacobian

pytestmark = pytest.mark.filterwarnings("ignore::emvb.errors.EmvbWarning")

# Bock and Lieberman's (1970) LSAT section 6: the count of each pattern, from 00000 to 11111.
LSAT_COUNTS = [3, 6, 2, 11, 1, 1, 3, 4, 1, 8, 0, 16, 0, 3, 2, 15]
LSAT_COUNTS += [10, 29, 14, 81, 3, 28, 15, 80, 16, 56, 21, 173, 11, 61, 28, 298]
PATTERNS = np.array(list(np.ndindex(*[2] * 5)), dtype=float)
LSAT = PATTERNS.repeat(LSAT_COUNTS, axis=0)
GRID = np.linspace(-30, 30, 6001)
PLAIN = {"restarts": 1, "accelerate": False, "tol": 0}


def simulated(people, items, slopes=None, gaps=0.0, seed=0):
    rng = np.random.default_rng(seed)
    slopes = rng.uniform(0.7, 2, items) if slopes is None else slopes
    truth = {"discrimination": slopes, "intercepts": rng.normal(size=items)}
    answers = IRT().simulate(people, truth, seed=seed).data
    return np.where(rng.random(answers.shape) < gaps, np.nan, answers), truth


def log_joint(answers, slopes, intercepts, grid=GRID):
    """(people, nodes) ln of p(answers, ability) times the grid's step."""
    logits = intercepts + grid[:, None] * slopes
    fit = (answers == 1) @ log_expit(logits).T + (answers == 0) @ log_expit(-logits).T
    return fit + norm.logpdf(grid) + np.log(grid[1] - grid[0])


@numerics()
def at(model, answers, theta, family="exact"):
    problem = Problem.of(model, answers)
    points = read_points(problem.joint(Role.MAXIMUM).blocks, theta)
    return problem.sweep(Role.MAXIMUM).log_likelihood(points, Q(family))[0]


def test_lsat_with_two_parameters_an_item():
    fit = emvb.fit(IRT(), LSAT)
    assert fit.log_likelihood == pytest.approx(-2466.653377, abs=1e-5)
    assert fit.n_parameters == 10
    found, errors = fit.parameters, fit.standard_errors
    assert_allclose(found["discrimination"], [0.8257, 0.7227, 0.8909, 0.6884, 0.6569], atol=3e-4)
    assert_allclose(found["difficulty"], [-3.3588, -1.3701, -0.2797, -1.8664, -3.1259], atol=1e-3)
    assert_allclose(errors["discrimination"], [0.2581, 0.1867, 0.2328, 0.1851, 0.2099], rtol=2e-3)
    assert_allclose(errors["difficulty"], [0.8665, 0.3075, 0.0996, 0.4343, 0.8712], rtol=2e-3)


def test_lsat_under_both_rasch_models():
    shared = emvb.fit(IRT("shared"), PATTERNS, weights=LSAT_COUNTS)
    assert shared.log_likelihood == pytest.approx(-2466.937600, abs=1e-5)
    assert_allclose(shared.parameters["discrimination"], [0.75513], atol=1e-4)
    errors = shared.standard_errors
    assert_allclose(errors["discrimination"], [0.06943], rtol=2e-3)
    assert_allclose(errors["difficulty"], [0.3266, 0.1422, 0.0977, 0.1691, 0.2510], rtol=2e-3)
    fixed = emvb.fit(IRT("fixed"), LSAT)
    assert (fixed.log_likelihood, fixed.n_parameters) == (pytest.approx(-2473.053847, abs=1e-5), 5)


@pytest.mark.parametrize(
    ("items", "slope", "shift", "gaps"),
    [(3, 1, 0, 0), (4, 12, 0, 0.3), (300, 2, 0, 0), (40, 2, -25, 0.1)],
)
def test_the_likelihood_is_the_integral(items, slope, shift, gaps):
    answers, truth = simulated(30, items, gaps=gaps)
    answers[0], answers[1] = 1, 0
    slopes, intercepts = slope * truth["discrimination"], truth["intercepts"] + shift
    expected = logsumexp(log_joint(answers, slopes, intercepts), axis=1).sum()
    theta = {"discrimination": slopes, "intercepts": intercepts}
    assert at(IRT(), answers, theta) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("gaps", [0, 0.03, 0.6])
def test_pooling_by_total_score_keeps_the_likelihood(tmp_path, gaps):
    answers, truth = simulated(400, 16, slopes=np.full(16, 1.3), gaps=gaps)
    weights = np.random.default_rng(0).integers(3, size=400)
    frame = pd.DataFrame(answers).add_prefix("q").assign(count=weights)
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    theta = truth | {"discrimination": 1.3}
    expected = weights @ logsumexp(log_joint(answers, 1.3, truth["intercepts"]), axis=1)
    for source in (frame, emvb.scan_table(path, cells=2000)):
        fit = emvb.fit(IRT("shared"), source, weights="count", init=theta, max_iter=0)
        assert fit.log_likelihood == pytest.approx(expected, abs=1e-6)
    complete = ~np.isnan(answers).any(axis=1)
    assert len(Problem.of(IRT("shared"), answers).condensed) <= 17 + (~complete).sum()


@pytest.mark.parametrize("gaps", [0, 0.2])
@numerics()
def test_members_of_a_batch_get_the_grids_that_they_need(gaps):
    answers, _ = simulated(30, 14, gaps=gaps)
    rng, sweep = np.random.default_rng(0), Problem.of(IRT(), answers).sweep(Role.MAXIMUM)
    slopes = np.array([[0.3], [5], [1], [0.3], [1]]) * rng.uniform(0.5, 1, (5, 14))
    intercepts = rng.normal([[0], [0], [15], [0], [0]], 1, (5, 14))
    step = sweep.local({"discrimination": Point(slopes), "intercepts": Point(intercepts)})
    [local] = sweep.map(step)
    logs = np.array([log_joint(answers, *pair) for pair in zip(slopes, intercepts, strict=True)])
    means = softmax(logs, axis=2) @ GRID
    assert_allclose(local.bound, logsumexp(logs, axis=2).sum(axis=1), atol=1e-6)
    assert_allclose(local.marginals().mean[..., 0], means, atol=1e-6)
    assert_allclose(local.statistics().powers[:, 1], means.sum(axis=1), atol=1e-5)


def test_a_bank_of_items_of_which_each_person_sees_few():
    answers, truth = simulated(100, 300, gaps=0.9)
    scores = logsumexp(log_joint(answers, truth["discrimination"], truth["intercepts"]), axis=1)
    assert at(IRT(), answers, truth) == pytest.approx(scores.sum(), abs=1e-6)


def test_the_bounds_are_ordered():
    answers, truth = simulated(60, 6, gaps=0.1)
    values = [at(IRT(), answers, truth, family) for family in ("exact", *BOUNDS)]
    assert (np.diff(values) < -0.01).all()
    assert values[0] - values[1] < 0.5


@pytest.mark.parametrize("family", BOUNDS)
def test_variational_em_ends_at_the_top_of_its_bound(family):
    answers, _ = simulated(80, 4, np.full(4, 2.5), gaps=0.1)
    fit = emvb.fit(IRT("shared"), answers, f"vem:{family}")

    def loss(x):
        return -at(IRT("shared"), answers, {"discrimination": x[:1], "intercepts": x[1:]}, family)

    start = np.append(fit.parameters["discrimination"], fit.parameters["intercepts"])
    best = minimize(loss, start, tol=1e-3)
    assert fit.elbo == pytest.approx(-best.fun, abs=1e-5)
    assert fit.bias.kl > 0 > fit.bias.difference["discrimination"][0]


@pytest.mark.parametrize("method", ["em", "map", "vb", "vem", "vem:bohning"])
@pytest.mark.parametrize("kind", ["each", "shared", "fixed"])
def test_steps_climb_and_weights_are_repeats(kind, method):
    answers, truth = simulated(40, 13, gaps=0.15, seed=1)
    weights = np.random.default_rng(0).integers(0, 4, 40)
    options = {**PLAIN, "max_iter": 6, "init": {"intercepts": -truth["intercepts"]}}
    weighted = emvb.fit(IRT(kind), answers, method, weights=weights, **options)
    repeated = emvb.fit(IRT(kind), answers.repeat(weights, axis=0), method, **options)
    assert weighted.iterations == 6
    assert (np.diff(weighted.history[:, 1]) > -1e-9).all()
    assert_allclose(weighted.history, repeated.history, rtol=1e-9)


def test_the_gradient_is_that_of_the_density():
    density = Problem.of(
        IRT(prior={"discrimination_mean": 1}), simulated(50, 4, gaps=0.2)[0]
    ).density()
    u = np.random.default_rng(0).normal(size=density.size)
    assert_allclose(
        density.value_and_gradient(u[None])[1][0],
        jacobian(lambda v: density(v[None]), u, step=1e-4)[0],
        atol=1e-6,
    )


def test_the_elbo_is_its_definition_and_a_maximum():
    answers, _ = simulated(40, 3, gaps=0.1)
    fit, (nodes, weights) = (
        emvb.fit(IRT("shared"), answers, "vb"),
        np.polynomial.hermite_e.hermegauss(60),
    )
    grid, prior = np.linspace(-7, 7, 71), np.array([2.0, 3, 3, 3])

    def elbo(x):
        means, sds = x[:4], np.exp(x[4:])
        blur = np.hypot(sds[1:], sds[0] * grid[:, None])[..., None] * nodes
        logits = (means[1:] + means[0] * grid[:, None])[..., None] + blur
        right, wrong = (log_expit(sign * logits) @ weights / weights.sum() for sign in (1, -1))
        table = (
            (answers == 1) @ right.T + (answers == 0) @ wrong.T + norm.logpdf(grid) + np.log(0.2)
        )
        kl = np.log(prior / sds) + (sds**2 + means**2) / (2 * prior**2) - 0.5
        return logsumexp(table, axis=1).sum() - kl.sum()

    means, sds = (
        np.append(d["discrimination"], d["intercepts"]) for d in (fit.parameters, fit.posterior_sd)
    )
    assert elbo(x := np.append(means, np.log(sds))) == pytest.approx(fit.elbo, abs=1e-6)
    assert -minimize(lambda x: -elbo(x), x).fun == pytest.approx(fit.elbo, abs=1e-5)


def test_monte_carlo_em_reaches_the_maximum():
    fit = emvb.fit(IRT("shared"), LSAT, "mcem")
    assert (fit.status, fit.log_likelihood) == ("converged", pytest.approx(-2466.9376, abs=0.01))


def test_abilities_are_posterior_moments_and_survive_saving(tmp_path):
    answers, _ = simulated(200, 6, gaps=0.1)
    emvb.fit(IRT(), answers).save(tmp_path / "fit.nc")
    fit, new = emvb.load(tmp_path / "fit.nc"), np.vstack([answers[:4], np.full(6, np.nan)])
    logs = log_joint(new, fit.parameters["discrimination"], fit.parameters["intercepts"])
    posterior, found = np.exp(logs - logsumexp(logs, axis=1, keepdims=True)), fit.predictions(new)
    assert_allclose(found["ability"], mean := posterior @ GRID, atol=1e-7)
    assert_allclose(found["ability_sd"], np.sqrt(posterior @ GRID**2 - mean**2), atol=1e-7)
    assert_allclose(fit.score_samples(new), logsumexp(logs, axis=1), atol=1e-8)


def test_reversed_items_get_negative_slopes():
    answers, truth = simulated(1500, 8, np.array([1.5, -1.2] * 4))
    fit = emvb.fit(IRT(), answers)
    assert_allclose(fit.parameters["discrimination"], truth["discrimination"], atol=0.35)


def test_an_item_that_everyone_gets_right_is_named_and_spoils_no_other():
    frame = pd.DataFrame(LSAT, columns=list("abcde")).assign(gift=1)
    fit = emvb.fit(IRT(), frame)
    assert fit.status == "degenerate"
    assert "everyone gets item 'gift' right" in fit.notes[0]
    assert fit.log_likelihood == pytest.approx(-2466.653377, abs=1e-4)
    assert all(np.isfinite(values).all() for values in fit.parameters.values())
    with_prior = emvb.fit(IRT(), frame, "vb")
    assert with_prior.status == "converged"
    assert expit(with_prior.parameters["intercepts"][-1]) > 0.995
    assert "'gift' may be 0" in with_prior.notes[0]


def test_a_copied_item_has_no_finite_slope():
    answers, _ = simulated(300, 5)
    fit = emvb.fit(IRT(), np.column_stack([answers, answers[:, 2]]))
    assert fit.status == "degenerate"
    assert "discrimination of item 'x2' grows without limit" in fit.notes[0]


def test_a_table_on_its_side_is_pointed_out():
    with pytest.raises(InputError, match="1,000 items but only 5 people"):
        emvb.fit(IRT(), LSAT.T)
    assert "each row is a person" in " ".join(emvb.fit(IRT("fixed"), LSAT.T).notes)


def test_bad_input_is_named():
    with pytest.raises(InputError, match="row 2, column 'b' holds 2, but an answer must be 0, 1"):
        emvb.fit(IRT(), pd.DataFrame({"a": [0, 1, 1], "b": [1, 2, 0]}))
    with pytest.raises(InputError, match=r"no discrimination 'share'.*shared"):
        IRT("share")
    with pytest.raises(InputError, match="20,001 items, and the limit is 20,000"):
        emvb.fit(IRT(), np.zeros((3, 20_001)))
    assert "cannot identify" in emvb.fit(IRT(), LSAT[:, :2]).notes[0]


@pytest.mark.parametrize("method", ["em", "vb"])
def test_a_streamed_file_gives_the_same_fit(tmp_path, method):
    answers, truth = simulated(300, 14, gaps=0.05)
    (frame := pd.DataFrame(answers).add_prefix("q")).to_csv(path := tmp_path / "a.csv", index=False)
    options = {**PLAIN, "max_iter": 3, "init": truth}
    whole = emvb.fit(IRT(), frame, method, **options)
    streamed = emvb.fit(IRT(), emvb.scan_table(path, cells=500), method, **options)
    assert_allclose(streamed.history, whole.history, rtol=1e-9)
    found = whole.predictions(emvb.scan_table(path, cells=500))
    assert_allclose(found["ability"], whole.predict(frame), atol=1e-9)


def test_online_em_comes_close():
    answers, _ = simulated(3000, 14)
    online = emvb.fit(IRT(), answers, batch=300, max_iter=60)
    assert online.log_likelihood == pytest.approx(emvb.fit(IRT(), answers).log_likelihood, abs=0.5)


@pytest.mark.slow
def test_the_evidence_counts_both_signs_and_the_report_draws_the_items(tmp_path):
    answers, truth = simulated(60, 4, np.full(4, 1.5))
    model, slopes = (
        IRT("shared", fixed={"intercepts": truth["intercepts"]}),
        np.linspace(-8, 8, 161),
    )
    grid = np.linspace(-8, 8, 321)
    logs = [
        logsumexp(log_joint(answers, a, truth["intercepts"], grid), axis=1).sum() for a in slopes
    ]
    expected = logsumexp(logs + norm.logpdf(slopes, 0, 2)) + np.log(0.1)
    comparison = emvb.compare(model, answers, methods=["em", "vb", "advi"])
    assert comparison.evidence.log_evidence == pytest.approx(expected, abs=0.1)
    assert comparison.fits["vb"].elbo < comparison.fits["advi"].elbo < expected
    comparison.save_report(tmp_path / "report")
    assert "The curve of item x3" in (tmp_path / "report" / "index.html").read_text()


def test_a_test_of_two_abilities_starts_from_both():
    """The larger set of items has the first principal factor, and the steeper the best optimum."""
    rng = np.random.default_rng(0)
    abilities, slopes = rng.normal(size=(600, 2)), np.repeat([1.25, 3.0], [14, 6])
    answers = 1 * (rng.logistic(size=(600, 20)) < slopes * abilities[:, np.repeat([0, 1], [14, 6])])
    first, second = (
        emvb.fit(IRT(), answers, init={"discrimination": start, "intercepts": np.zeros(20)})
        for start in (slopes * (slopes < 2), slopes * (slopes > 2))
    )
    assert second.log_likelihood > first.log_likelihood + 5
    assert emvb.fit(IRT(), answers, restarts=1).log_likelihood < second.log_likelihood - 5
    assert emvb.fit(IRT(), answers).log_likelihood == pytest.approx(second.log_likelihood, abs=1e-4)
    assert emvb.fit(IRT(), answers[:, :14]).starts.tried == 1


def test_variational_em_says_when_only_its_bound_has_an_optimum():
    truth = {"discrimination": [1.0, 1.2, 0.8, 1.5], "intercepts": [0, 0.5, -0.5, 1]}
    answers = IRT().simulate(400, truth).data
    copied = emvb.fit(IRT(), np.column_stack([answers, answers[:, 0]]), "vem")
    assert copied.status == "converged"
    assert "grows without limit" in str(copied)
    assert "without limit" not in str(emvb.fit(IRT(), answers, "vem"))
