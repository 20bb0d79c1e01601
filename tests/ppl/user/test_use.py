"""Names, files, the command line, the report, and refusals."""

import json
import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from click.testing import CliRunner
from scipy import stats

import emvb
from emvb.cli import main
from emvb.errors import InputError
from emvb.ppl.user import from_file
from emvb.ppl.user.reading import quietly
from tests.ppl.user import models

SCRIPT = """
import pymc as pm
print("a script may print")
with pm.Model() as model:
    z = pm.Bernoulli("z", pm.Beta("psi", 1, 1), shape=6)
    pm.Poisson("y", z * pm.Gamma("rate", 2, 0.5), observed=[0, 0, 0, 3, 4, 5])
def make():
    return model
def held():
    import emvb
    return emvb.from_pymc(model, "z", fixed={"psi": 1e-3})
"""


@pytest.fixture(scope="module")
def effects():
    return emvb.from_pymc(*models.correlated_effects())


def test_coordinates_and_deterministics_carry_through(effects):
    fit = emvb.fit(effects)
    assert {"beta[days]", "chol_stds[1]"} <= set(fit.summary().index)
    assert fit.to_datatree()["posterior"]["beta"].dims == ("chain", "draw", "term")
    assert emvb.fit(effects, init=fit.parameters).iterations <= 2
    np.testing.assert_allclose(fit.parameters["chol_stds"], [23.781, 5.717], atol=1e-3)
    np.testing.assert_allclose(fit.parameters["b"][0], [254.22, 19.54], atol=0.01)


@pytest.mark.parametrize("method", ["em", pytest.param("advi", marks=pytest.mark.slow)])
def test_a_saved_fit_has_all_its_figures(effects, method, tmp_path):
    fit = emvb.fit(effects, method=method)
    fit.save(tmp_path / "fit.nc")
    loaded = emvb.load(tmp_path / "fit.nc")
    assert (loaded.to_dict(), repr(loaded)) == (fit.to_dict(), repr(fit))
    with pytest.raises(InputError, match="cannot predict"):
        loaded.predict(np.zeros(3))
    with pytest.raises(InputError, match="holds no code"):
        emvb.fit(loaded.model)


@pytest.mark.slow
def test_a_saved_fit_opens_without_pymc(effects, tmp_path):
    emvb.fit(effects).save(path := tmp_path / "fit.nc")
    code = "import sys, emvb; print(emvb.load(sys.argv[1])); assert 'pytensor' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, path], check=True, capture_output=True)


def test_fixed_parameters_stay_and_the_users_model_is_unchanged():
    y = models.column("faithful", 1)
    source, latent = models.indexed_mixture()
    before = set(source.named_vars)
    fit = emvb.fit(emvb.from_pymc(source, latent, fixed={"sigma": [4, 9]}))
    built_in = emvb.Mixture(emvb.Gaussian(), 2, fixed={"covariances": [[[16]], [[81]]]})
    assert fit.log_likelihood == pytest.approx(emvb.fit(built_in, y).log_likelihood)
    assert (fit.n_parameters, set(source.named_vars)) == (3, before)


def test_the_data_are_those_at_the_time_of_reading():
    source, latent = models.indexed_mixture()
    model = emvb.from_pymc(source, latent)
    pm.set_data({"values": 2 * models.column("faithful", 1)}, source)
    old, new = (emvb.fit(each).log_likelihood for each in (model, emvb.from_pymc(source, latent)))
    assert old - new == pytest.approx(272 * np.log(2))


def test_to_pymc_has_the_labels_summed_out():
    summed, y = (
        emvb.to_pymc(emvb.from_pymc(*models.marginal_mixture())),
        models.column("faithful", 1),
    )
    original = models.marginal_mixture(y)[0]
    with quietly():
        point = original.initial_point()
        ours, theirs = (each.compile_logp()(point) for each in (summed, original))
    assert ours == pytest.approx(theirs + np.log(2))


def test_a_collapse_is_not_called_converged():
    y = np.repeat([1.0, 2.0], 10)
    with pytest.warns(emvb.EmvbWarning, match="collapsed"):
        fit = emvb.fit(
            emvb.from_pymc(*models.indexed_mixture(y)), init={"mu": [1, 2], "sigma": 0.1}
        )
    assert fit.status == "degenerate"


def test_a_model_with_nothing_but_latent_variables():
    y = np.array([0.2, 1.4, -0.3])
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("z", 0.3, shape=3), 1, observed=y)
    model, each = emvb.from_pymc(model, "z"), [[0.7], [0.3]] * stats.norm.pdf(y, [[0], [1]])
    assert emvb.explain(model).posterior.tractable
    np.testing.assert_allclose(emvb.fit(model).parameters["z"], each[1] / each.sum(0))
    np.testing.assert_allclose(
        emvb.fit(model, method="mcem").parameters["z"], each[1] / each.sum(0)
    )
    for evidence in (emvb.evidence(model), emvb.compare(model).evidence):
        assert evidence.log_evidence == pytest.approx(np.log(each.sum(0)).sum())
    assert emvb.fit(model).summary().empty


def test_stated_states_truncate_a_count():
    counts = np.array([3, 5, 2, 4])
    with pm.Model() as model:
        pm.Binomial(
            "y", pm.Poisson("n", pm.HalfFlat("rate"), shape=4, initval=counts), 0.5, observed=counts
        )
    with pytest.raises(InputError, match=r"no limit .* of n.*states="):
        emvb.from_pymc(model, "n")
    fit = emvb.fit(emvb.from_pymc(model, "n", states={"n": range(40)}))
    assert fit.log_likelihood == pytest.approx(stats.poisson.logpmf(counts, 3.5).sum())
    assert not fit.notes
    with pytest.warns(emvb.EmvbWarning, match="of being 8, the last of its `states`"):
        emvb.fit(emvb.from_pymc(model, "n", states={"n": range(9)}))


def observing(mean):
    pm.Normal("y", mean, 1, observed=np.arange(5.0))


def sliced():
    cut = pm.DiscreteUniform("z", 1, 4)
    pm.Potential("early", pm.logp(pm.Normal.dist(pm.Flat("mu")), pt.arange(5.0)[:cut]))


@pytest.mark.parametrize(
    ("declare", "latent", "message"),
    [
        (lambda: observing(pm.Normal("mu")), "mue", "no such variable.*mu"),
        (lambda: observing(pm.Normal("mu")), "y", "'y' cannot be latent: it is not a free"),
        (lambda: observing(pm.Bernoulli("z", 0.5)), [], "z: it is discrete.*`latent`"),
        (
            lambda: observing(pm.Normal("mu", pm.Normal("z"))),
            "z",
            "mu depends on the latent variable z",
        ),
        (
            lambda: observing(pm.Uniform("mu", 0, pm.HalfNormal("top"))),
            [],
            "mu: its limits depend on top",
        ),
        (lambda: observing(pm.VonMises("angle")), [], "angle: circular"),
        (
            lambda: observing(pt.arange(2.0)[pm.DiscreteUniform("z", 0, 9, shape=5)]),
            "z",
            "out of bounds",
        ),
        (sliced, "z", "early: the shape of .* depends on a random variable"),
        (
            lambda: pm.Normal("y", pm.Flat("mu"), observed=[1.0], total_size=9),
            [],
            "y .* minibatches",
        ),
        (
            lambda: pm.Poisson("y", pm.HalfFlat("mu"), observed=[1, 2, -1]),
            [],
            r"y\[2\], which is -1",
        ),
        (lambda: observing(pm.Normal("mu", shape=(600, 5)).sum(0)), [], "3,000 free coordinates"),
    ],
)
def test_refusals_name_the_variable(declare, latent, message):
    with pm.Model() as model:
        declare()
    with pytest.raises(InputError, match=message):
        emvb.from_pymc(model, latent)


def test_data_are_not_taken_twice(effects):
    with pytest.raises(InputError, match="holds its own data"):
        emvb.fit(effects, np.zeros(4))
    with pytest.raises(InputError, match=r"needs a pm\.Model"):
        emvb.from_pymc(effects)


def test_the_command_line(tmp_path):
    (path := tmp_path / "model.py").write_text(SCRIPT)
    run = CliRunner().invoke(main, ["fit", "--pymc", f"{path}:make", "--latent", "z", "--json"])
    found = json.loads(run.stdout)["parameters"]
    assert found["psi"] * found["rate"] == pytest.approx(2, abs=1e-4)
    assert emvb.fit(from_file(f"{path}:held")).parameters["psi"] == 1e-3
    with pytest.raises(InputError, match="already named"):
        from_file(f"{path}:held", ["z"])
    for reference, message in [
        (f"{path}:modle", "no 'modle'.*model"),
        (str(path), "model.py:name"),
    ]:
        with pytest.raises(InputError, match=message):
            from_file(reference)
    path.write_text("1 / 0")
    run = CliRunner().invoke(main, ["explain", "--pymc", f"{path}:model"])
    assert (run.exit_code, "division by zero" in run.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "title"),
    [
        (lambda: models.zero_inflated(np.array([0, 0, 0, 1, 2, 3, 5, 0, 4])), "shared out among"),
        (models.linkage, "The posterior of z"),
        (models.eight_schools, "The posterior of theta"),
    ],
)
def test_the_report(make, title, tmp_path):
    comparison = emvb.compare(emvb.from_pymc(*make()), methods="em,advi")
    assert comparison.evidence.reliable
    assert 0 < comparison.evidence.log_evidence - comparison.fits["advi"].elbo + 0.02 < 0.5
    comparison.save_report(tmp_path)
    assert title in (tmp_path / "index.html").read_text("utf-8")


def test_a_second_change_point_may_start_from_the_first():
    y, t = np.array([1, 0, 2, 9, 7, 8, 3, 4]), np.arange(8)
    with pm.Model() as model:
        first = pm.DiscreteUniform("first", 0, 6)
        second = pm.DiscreteUniform("second", first + 1, 7)
        rates = pm.HalfFlat("rates", shape=3)
        pm.Poisson("y", rates[1 * (first <= t) + (second <= t)], observed=y)
    fit = emvb.fit(emvb.from_pymc(model, ["first", "second"]))
    a, b = np.triu_indices(8, 1)
    each = stats.poisson.pmf(y, fit.parameters["rates"][1 * (a[:, None] <= t) + (b[:, None] <= t)])
    assert fit.log_likelihood == pytest.approx(np.log(each.prod(axis=1) @ (1 / (7 * (7 - a)))))


def test_a_name_that_netcdf_cannot_hold_is_reported(tmp_path):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("draw"), 1, observed=[1.0, 2.0])
    with pytest.raises(emvb.InputError, match="`chain` or `draw`"):
        emvb.fit(emvb.from_pymc(model, latent=[])).save(tmp_path / "fit.nc")
    assert not list(tmp_path.iterdir())
