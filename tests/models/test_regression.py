import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import logsumexp
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ARDRegression

import emvb
from emvb import Regression
from emvb.inference.density import Stencil
from emvb.inference.em import Ascent
from emvb.inference.states import States
from emvb.numerics import numerics
from emvb.priors import Role
from emvb.priors.block import read_points
from emvb.problem import Problem

pytestmark = pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")

KINDS = ["shared", "each"]
PLAIN = {"restarts": 1, "accelerate": False, "tol": 0}
FIRM = {"precision_shape": 2.0, "precision_rate": 1.5, "noise_shape": 2.0, "noise_rate": 1.0}


def simulated(n=40, p=5, seed=0, noise=1.0):
    """y = 3 + x0 + 2 x1 + noise."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1)) + 1
    y = 3 + x[:, 0] + 2 * x[:, 1] + noise * rng.normal(size=n)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def sinc(n=50, seed=0):
    x = np.linspace(-10, 10, n)
    return pd.DataFrame(
        {"x": x, "y": np.sinc(x / np.pi) + np.random.default_rng(seed).normal(0, 0.2, n)}
    )


def centred(frame):
    x = frame.drop(columns="y").to_numpy()
    return x - x.mean(axis=0), frame["y"].to_numpy()


def evidence(x, y, alpha, beta, level):
    covariance = np.eye(len(y)) / beta + x / alpha @ x.T
    return stats.multivariate_normal.logpdf(y - level, cov=covariance)


def any_parameters(kind, p=5):
    alpha = (
        {"weight_precision": 0.6}
        if kind == "shared"
        else {"weight_precisions": np.linspace(0.3, 4, p)}
    )
    return {"level": 5.5, **alpha, "noise_precision": 0.8}


def alpha_of(theta):
    return theta.get("weight_precision", theta.get("weight_precisions"))


def test_diabetes_matches_bayesian_ridge():
    fit = emvb.fit(Regression("target ~ ."), load_diabetes(as_frame=True).frame)
    theta = fit.parameters
    assert fit.log_likelihood == pytest.approx(-2405.771308, abs=1e-5)
    assert theta["noise_precision"] == pytest.approx(3.410195e-4, rel=1e-5)
    assert theta["weight_precision"] == pytest.approx(1.146229e-5, rel=1e-5)
    assert theta["intercept"] == pytest.approx(152.133484)
    np.testing.assert_allclose(theta["coefficients"][1:3], [-226.32799, 513.47304], rtol=1e-5)
    np.testing.assert_allclose(
        fit.latent_sd["coefficients"][3:5], [63.529248, 189.79003], rtol=1e-5
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "p"), [(30, 5), (8, 13), (36, 45)])
def test_the_e_step_is_gaussian_conditioning(kind, n, p):
    frame, theta = simulated(n + 3, p), any_parameters(kind, p)
    train, new = frame[:n], frame[n:]
    fit = emvb.fit(Regression("y ~ .", kind, fixed=theta), train)
    (x, y), alpha = centred(train), alpha_of(theta)
    assert fit.log_likelihood == pytest.approx(evidence(x, y, alpha, 0.8, 5.5), rel=1e-11)

    every = (frame - train.mean()).drop(columns="y").to_numpy()
    joint = np.eye(n + 3) / 0.8 + every / alpha @ every.T
    gain = np.linalg.solve(joint[:n, :n], joint[:n, n:]).T
    mean, sd = 5.5 + gain @ (y - 5.5), np.diag(joint[n:, n:] - gain @ joint[:n, n:]) ** 0.5
    table = fit.predictions(new)
    np.testing.assert_allclose([table["mean"], table["sd"]], [mean, sd])
    np.testing.assert_allclose(fit.score_samples(new), stats.norm.logpdf(new["y"], mean, sd))
    line = fit.parameters["intercept"] + new.drop(columns="y") @ fit.parameters["coefficients"]
    np.testing.assert_allclose(line, mean)


@pytest.mark.parametrize("kind", KINDS)
def test_plain_iterations_are_the_textbooks(kind):
    frame = simulated()
    (x, y), theta = centred(frame), any_parameters(kind) | {"level": frame["y"].mean()}
    fit = emvb.fit(Regression("y ~ .", kind), frame, init=theta, max_iter=5, **PLAIN)
    y, alpha, beta = y - y.mean(), alpha_of(theta), 0.8
    for _ in range(5):
        spread = np.linalg.inv(beta * x.T @ x + alpha * np.eye(5))
        mean = beta * spread @ x.T @ y
        squares = mean**2 + np.diag(spread)
        alpha = 1 / (squares if kind == "each" else squares.mean())
        beta = 40 / (np.sum((y - x @ mean) ** 2) + np.trace(x @ spread @ x.T))
    np.testing.assert_allclose(alpha_of(fit.parameters), alpha, rtol=1e-9)
    assert fit.parameters["noise_precision"] == pytest.approx(beta, rel=1e-9)


@pytest.mark.parametrize(
    ("kind", "lifted"), [("shared", False), ("each", False), ("shared", True), ("none", False)]
)
def test_the_density_and_its_gradient(kind, lifted):
    frame = simulated(12)
    problem = Problem.of(Regression("y ~ .", kind), frame)
    density = (problem.for_sampling if lifted else problem).density()
    centre = np.random.default_rng(0).normal(size=(1, density.size))
    stencil = Stencil(centre[0], density.steps(centre[0]))
    numeric = stencil.derivatives(density(stencil.u))[:, 0]
    np.testing.assert_allclose(density.value_and_gradient(centre)[1][0], numeric, 1e-5, 1e-5)
    if lifted:
        theta, (x, y) = {n: p.mean[0] for n, p in density.points(centre).items()}, centred(frame)
        w, alpha, beta = (theta[n] for n in ("coefficients", "weight_precision", "noise_precision"))
        precision = beta * x.T @ x + alpha * np.eye(5)
        mean = np.linalg.solve(precision, beta * x.T @ (y - theta["level"]))
        summed = problem.density()
        given = summed.coordinates(density.points(centre))
        conditional = stats.multivariate_normal.logpdf(w, mean, np.linalg.inv(precision))
        assert density(centre)[0] == pytest.approx(summed(given)[0] + conditional)


@pytest.mark.parametrize("kind", KINDS)
def test_the_elbo_equals_its_definition(kind):
    frame, rng, size = simulated(10, 3), np.random.default_rng(0), 40_000
    fit = emvb.fit(Regression("y ~ .", kind, prior=FIRM), frame, "vb", max_iter=2, **PLAIN)
    (x, y), (level, alpha, beta), weights = (
        centred(frame),
        fit.beliefs.values(),
        fit.latents["coefficients"],
    )
    q = [
        stats.norm(level.mean.ravel(), level.variance.ravel() ** 0.5),
        *(stats.gamma(each.shape.ravel(), scale=1 / each.rate.ravel()) for each in (alpha, beta)),
    ]
    priors = [stats.norm(y.mean(), 3 * y.std()), stats.gamma(2, scale=1 / 1.5), stats.gamma(2)]
    draws = [each.rvs((size, len(each.mean())), rng) for each in q]
    q_w = stats.multivariate_normal(weights.mean[0, 0], weights.covariance[0, 0])
    w = q_w.rvs(size, rng)
    total = stats.norm.logpdf(y, draws[0] + w @ x.T, draws[2] ** -0.5).sum(axis=1)
    total += stats.norm.logpdf(w, 0, draws[1] ** -0.5).sum(axis=1) - q_w.logpdf(w)
    for own, prior, drawn in zip(q, priors, draws, strict=True):
        total += (prior.logpdf(drawn) - own.logpdf(drawn)).sum(axis=1)
    assert total.std() / size**0.5 < 0.01
    assert fit.elbo == pytest.approx(total.mean(), abs=4 * total.std() / size**0.5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bold", [False, True])
@pytest.mark.parametrize("role", [Role.MAXIMUM, Role.MODE, Role.POSTERIOR])
def test_every_step_climbs(kind, bold, role):
    for seed, formula in enumerate(["y ~ .", "y ~ 0 + .", "y ~ ."]):
        model = Regression(formula, kind, prior=FIRM if role is Role.MODE or seed else {})
        states = States(Ascent(Problem.of(model, simulated(12, 8, seed)).sweep(role)))
        blocks, values = states.joint.blocks, []
        start = {name: v for name, v in any_parameters(kind, 8).items() if name in blocks}
        with numerics():
            state = states.start(read_points(blocks, start))
            for _ in range(12):
                value, _, state = states.step(state, bold)
                values.append(value[0])
        assert np.diff(values).min() > -1e-9


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["em", "vb"])
@pytest.mark.parametrize("fixed", [{}, {"noise_precision": 3.0}, {"level": 0.0}])
def test_bold_steps_end_where_plain_ones_would_stay(kind, method, fixed):
    model = Regression("y ~ .", kind, fixed=fixed)
    fit = emvb.fit(model, simulated(), method)
    further = emvb.fit(model, simulated(), method, init=fit, max_iter=50, **PLAIN)
    assert fit.status == "converged"
    assert further.objective.value == pytest.approx(fit.objective.value, abs=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_precision_each_does_as_well_as_scikit_learn(seed):
    frame = simulated(60, 15, seed)
    fit, (x, y) = emvb.fit(Regression("y ~ .", "each"), frame), centred(frame)
    peer, theta = ARDRegression(tol=1e-8).fit(x, y), fit.parameters
    assert fit.log_likelihood >= evidence(x, y, peer.lambda_, peer.alpha_, y.mean()) - 1e-9
    own = evidence(x, y, theta["weight_precisions"], theta["noise_precision"], y.mean())
    assert fit.log_likelihood == pytest.approx(own, rel=1e-11)
    pruned = theta["coefficients"] == 0
    assert theta["weights_in_use"] == 15 - pruned.sum() < 12
    assert (fit.information.boundary["weight_precisions"] == pruned).all()


def test_least_squares_matches_statsmodels():
    frame = simulated().assign(group=np.resize(list("abc"), 40))
    formula = "y ~ x0 * group + x1"
    fit, peer = emvb.fit(Regression(formula), frame, "least-squares"), smf.ols(formula, frame).fit()
    assert fit.log_likelihood == pytest.approx(peer.llf)
    assert fit.n_parameters == len(peer.params) + 1
    np.testing.assert_allclose(fit.predict(frame), peer.fittedvalues)
    errors = [fit.standard_errors["intercept"], *fit.standard_errors["coefficients"]]
    np.testing.assert_allclose(np.sort(errors), np.sort(peer.bse) * (33 / 40) ** 0.5, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "method"),
    [("shared", "least-squares"), *((k, m) for k in KINDS for m in ("em", "vb"))],
)
@pytest.mark.parametrize(("factor", "shift"), [(1e-6, 0), (1e4, 0), (1, 1e8)])
def test_predictions_and_pruning_ignore_units(kind, method, factor, shift):
    frame, model = simulated(), Regression("y ~ .", kind)
    if (kind, shift) == ("each", 0) or method == "least-squares":
        factor = factor ** np.linspace(-1, 1, 5)
    moved = (frame.drop(columns="y") * factor + shift).assign(y=1e3 * frame["y"])
    fit, other = emvb.fit(model, frame, method), emvb.fit(model, moved, method)
    assert other.objective.value == pytest.approx(fit.objective.value - 40 * np.log(1e3), abs=1e-5)
    assert other.parameters.get("weights_in_use") == fit.parameters.get("weights_in_use")
    table, expected = other.predictions(moved), fit.predictions(frame)
    for name in ("mean", "sd"):
        np.testing.assert_allclose(table[name], 1e3 * expected[name], rtol=1e-4)
    assert other.predictions(moved.mean().to_frame().T)["sd"][0] < table["sd"].min()


@pytest.mark.parametrize("kernel", [None, "gaussian"])
@pytest.mark.parametrize(("kind", "method"), [("shared", "em"), ("shared", "vb"), ("each", "vb")])
def test_weights_are_repeats(kernel, kind, method):
    frame, counts, model = (
        simulated(30, 2),
        np.resize([0, 1, 3], 30),
        Regression("y ~ .", kind, kernel),
    )
    if kernel:  # Repeated rows that a basis can pass through would be an exact fit.
        model = Regression("y ~ .", kind, kernel, fixed={"noise_precision": 1.0})
    weighted = emvb.fit(model, frame, method, weights=counts)
    repeated = emvb.fit(model, frame.loc[frame.index.repeat(counts)], method)
    assert weighted.objective.value == pytest.approx(repeated.objective.value, abs=1e-6)
    np.testing.assert_allclose(weighted.predict(frame), repeated.predict(frame), rtol=1e-4)


def test_a_kernel_basis_is_a_regression_on_its_columns():
    frame = sinc()
    x = frame["x"].to_numpy()
    columns = (
        pd.DataFrame(np.exp(-((x[:, None] - x) ** 2) / 4.5)).add_prefix("k").assign(y=frame["y"])
    )
    fit = emvb.fit(Regression("y ~ x", kernel="gaussian", width=1.5), frame)
    plain = emvb.fit(Regression("y ~ ."), columns)
    assert fit.log_likelihood == pytest.approx(plain.log_likelihood)
    np.testing.assert_allclose(fit.predict(frame), plain.predict(columns), atol=1e-5)


def test_three_ways_with_a_kernel_on_each_point():
    grid, errors = {"x": np.linspace(-10, 10, 201)}, {}
    noise = sinc()["y"] - np.sinc(sinc()["x"] / np.pi)
    for kind, method in [
        ("shared", "least-squares"),
        ("shared", "em"),
        ("each", "em"),
        ("each", "vb"),
    ]:
        fit = emvb.fit(Regression("y ~ x", kind, "gaussian", 1.5), sinc(), method)
        errors[kind, method] = np.mean((fit.predict(grid) - np.sinc(grid["x"] / np.pi)) ** 2)
        if kind == "each":
            assert 1 <= fit.parameters["weights_in_use"] <= 8
            assert fit.parameters["noise_variance"] == pytest.approx(noise.var(), rel=0.5)
    assert errors.pop(("shared", "least-squares")) > max(errors.values())
    assert max(errors.values()) < noise.var() / 2


def test_the_default_width_follows_a_signal_that_is_flat_in_parts():
    x = np.linspace(-10, 10, 50)
    signal = 2 * np.exp(-((x - 3) ** 2) / 2) - 1.5 * np.exp(-((x + 4) ** 2) / 2)
    data = {"x": x, "y": signal + np.random.default_rng(1).normal(0, 0.2, 50)}
    for kind in KINDS:
        for method in ("em", "vb"):
            fit = emvb.fit(Regression("y ~ x", kind, "gaussian"), data, method)
            assert fit.status == "converged"
            assert np.mean((fit.predict(data) - signal) ** 2) < 0.2**2 / 2


@pytest.mark.parametrize("seed", range(3))
def test_a_precision_for_each_wide_kernel_does_as_well_as_one_for_all(seed):
    x = np.linspace(-10, 10, 50)
    data = {"x": x, "y": np.sin(x) + np.random.default_rng(seed).normal(0, 0.2, 50)}
    shared, each = (emvb.fit(Regression("y ~ x", kind, "gaussian", 4), data) for kind in KINDS)
    assert each.log_likelihood > shared.log_likelihood


def test_vb_finds_the_few_predictors_among_more_than_there_are_rows():
    frame = simulated(50, 120, noise=0.5)
    assert emvb.fit(Regression("y ~ .", "each"), frame).status == "degenerate"
    theta = emvb.fit(Regression("y ~ .", "each"), frame, "vb").parameters
    assert theta["weights_in_use"] == 2
    np.testing.assert_allclose(theta["coefficients"], np.pad([1, 2], (0, 118)), atol=0.2)


@pytest.mark.parametrize("kind", [*KINDS, "none"])
def test_an_exact_fit_is_degenerate_without_a_prior(kind):
    frame, model = simulated(noise=0), Regression("y ~ .", kind)
    fit = emvb.fit(model, frame)
    assert fit.status == "degenerate"
    assert "fit y exactly" in fit.notes[0]
    assert emvb.fit(model, frame, "vb").status == "converged"
    faint = emvb.fit(model, simulated(noise=1e-7))
    assert faint.status == "converged"
    assert 0.5e-14 < faint.parameters["noise_variance"] < 2e-14


@pytest.mark.parametrize("kind", KINDS)
def test_a_response_that_ignores_the_predictors(kind):
    frame = simulated()
    x, y = centred(frame)
    frame["y"] = y - x @ np.linalg.lstsq(x, y)[0]
    fit = emvb.fit(Regression("y ~ .", kind), frame)
    null = stats.norm.logpdf(frame["y"], y.mean(), frame["y"].std(ddof=0)).sum()
    assert fit.status == "converged"
    assert fit.log_likelihood == pytest.approx(null)
    assert next(v for n, v in fit.information.boundary.items() if n.startswith("weight_")).all()


def test_constant_and_collinear_columns_are_named():
    frame = simulated().assign(flat=7.0, twin=lambda t: 2 * t["x0"])
    plain = emvb.fit(Regression("y ~ x0 + x1"), frame, "least-squares")
    with pytest.warns(emvb.EmvbWarning, match="no weight to 'flat', 'twin'"):
        fit = emvb.fit(Regression("y ~ x0 + x1 + flat + twin"), frame, "least-squares")
    assert fit.bic == pytest.approx(plain.bic)
    weights, errors = plain.parameters["coefficients"], fit.standard_errors["coefficients"]
    np.testing.assert_allclose(fit.parameters["coefficients"], [*weights, 0, 0])
    assert np.isnan(errors).tolist() == [True, False, True, True]
    assert errors[1] == pytest.approx(plain.standard_errors["coefficients"][1], rel=1e-5)
    for kind in KINDS:
        fit = emvb.fit(Regression("y ~ x0 + x1 + flat + twin", kind), frame)
        assert [note.split(",")[0] for note in fit.notes] == ["'flat': constant", "'x0'"]
        assert "'twin': proportional" in fit.notes[1]
        np.testing.assert_allclose(fit.predict(frame), plain.predict(frame), atol=0.3)


@pytest.mark.parametrize(("kind", "method"), [("shared", "em"), ("each", "vb"), ("none", "em")])
def test_a_streamed_file_gives_the_same_fit(kind, method, tmp_path):
    frame = simulated(600).assign(group=np.repeat(list("abc"), 200))
    frame.loc[7::50, "x2"] = np.nan
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    model = Regression("y ~ x0 + x1 + x2 + group", kind)
    whole = emvb.fit(model, path, method)
    parts = emvb.fit(model, emvb.scan_table(path, cells=500), method)
    assert parts.problem.data.glimpse is not parts.problem.data
    assert parts.objective.value == pytest.approx(whole.objective.value, rel=1e-9)
    streamed = whole.predictions(emvb.scan_table(path, cells=500))
    np.testing.assert_allclose(streamed["sd"], whole.predictions(path)["sd"], rtol=1e-9)


@pytest.mark.parametrize("method", ["least-squares", "em", "vb"])
def test_a_saved_fit_predicts_the_same(method, tmp_path):
    fit = emvb.fit(Regression("y ~ x", "each", "gaussian", 3), sinc(), method)
    fit.save(tmp_path / "fit.nc")
    new = {"x": [-11.0, 0.3], "y": [0.0, 1.0]}
    for name, values in emvb.load(tmp_path / "fit.nc").predictions(new).items():
        np.testing.assert_allclose(values, fit.predictions(new)[name])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formula": "y ~ x0 + (1 | x1)"}, "mixed model"),
        ({"formula": "y ~ 1"}, "no predictor"),
        ({"formula": "flat ~ x0"}, "flat is constant"),
        ({"precisions": "all"}, "precisions must be"),
        ({"kernel": "linear"}, "kernel must be"),
        ({"width": 1}, "width belongs"),
        ({"kernel": "gaussian", "width": -1}, "positive number"),
        ({"kernel": "gaussian", "width": [1, 2]}, "each of the 1 term"),
        ({"kernel": "gaussian"}, "past the limit"),
    ],
)
def test_refusals_name_the_cause(arguments, message):
    with pytest.raises(emvb.InputError, match=message):
        emvb.fit(Regression(**{"formula": "y ~ x0"} | arguments), simulated(4000).assign(flat=1.0))


@pytest.mark.slow
def test_the_evidence_matches_a_grid():
    frame, model = simulated(15, 3), Regression("y ~ .", prior=FIRM)
    (x, y), logs = centred(frame), np.linspace(-6, 4, 61)
    level = 9 * y.var() * np.ones((15, 15))
    terms = [
        stats.multivariate_normal.logpdf(y - y.mean(), cov=level + np.eye(15) / b + x @ x.T / a)
        + stats.gamma.logpdf([a, b], 2, scale=[1 / 1.5, 1]).sum()
        + np.log(a * b / 36)
        for a in np.exp(logs)
        for b in np.exp(logs)
    ]
    found = emvb.evidence(model, frame)
    assert found.reliable
    assert found.log_evidence == pytest.approx(
        logsumexp(terms), abs=4 * found.log_evidence_se + 1e-3
    )
    assert 0 < logsumexp(terms) - emvb.fit(model, frame, "vb").elbo < 0.5


@pytest.mark.slow
def test_mean_field_is_reported_too_narrow_for_correlated_predictors():
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([0, 0], [[1, 0.99], [0.99, 1]], 400)
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": x @ [1, 2] + rng.normal(size=400)})
    comparison = emvb.compare(Regression("y ~ a + b"), frame, methods=["em", "vb", "advi"])
    narrow, right = (comparison.fits[m].posterior_sd["coefficients"] for m in ("advi", "vb"))
    np.testing.assert_allclose(narrow / right, (1 - np.corrcoef(x.T)[0, 1] ** 2) ** 0.5, rtol=0.15)
    assert "too narrow" in str(comparison.verdict)


@pytest.mark.slow
def test_the_evidence_of_the_diabetes_data():
    model, frame = Regression("target ~ ."), load_diabetes(as_frame=True).frame
    axes = np.linspace(135, 170, 30), np.linspace(-16, -6, 40), np.linspace(-8.5, -7.5, 30)
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    cell = np.prod([axis[1] - axis[0] for axis in axes])
    expected = logsumexp(Problem.of(model, frame).density()(grid)) + np.log(cell)
    found = emvb.evidence(model, frame)
    assert found.reliable
    assert found.log_evidence == pytest.approx(expected, abs=4 * found.log_evidence_se + 1e-3)
