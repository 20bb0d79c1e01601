"""The ladder, the gap and linear response, against exact sums, grids and closed forms."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, xlogy

import emvb
from emvb.bounds import relabelling
from tests import cases, oracles

PRIOR = {"concentration": 1.0, "shape": 2.0, "rate": 0.5}
COUNTS = np.array([0, 1, 1, 2, 2, 3, 4, 5, 6, 8, 9, 11])


def poisson_mixture(k=2, **options):
    return emvb.Mixture(emvb.Poisson(), k, prior=PRIOR, **options)


def assert_no_bound_exceeds(diagnosis, truth):
    bounds = [rung for rung in diagnosis.ladder if rung.kind == "lower bound"]
    assert len(bounds) >= 5
    for rung in bounds:
        assert rung.value <= truth + 4 * rung.se + 1e-8, rung


@pytest.mark.parametrize("case", cases.CONJUGATE, ids=str)
@pytest.mark.parametrize(("kind", "k"), [("mixture", 1), ("mixture", 3), ("hmm", 2)])
def test_no_lower_bound_exceeds_the_exact_evidence(case, kind, k):
    x, _ = case.labelled(kind, n=6, seed=k)
    fit = emvb.fit(case.model(kind, k), x, "vb")
    truth = emvb.evidence(case.model(kind, k), x, sensitivity=False)
    assert truth.log_evidence_se == 0
    diagnosis = emvb.diagnose(fit, evidence=truth)
    assert_no_bound_exceeds(diagnosis, truth.log_evidence)
    gap = diagnosis.gap
    for part in (gap.factorisation, gap.symmetry, gap.shape):
        assert part.value >= -4 * part.se - 1e-8
    parts = gap.factorisation.value + gap.symmetry.value + gap.shape.value
    assert parts == pytest.approx(truth.log_evidence - fit.elbo, abs=1e-9)


@pytest.mark.parametrize("method", ["advi", "fullrank-advi"])
def test_advi_loses_nothing_to_factorisation(method):
    model = poisson_mixture()
    diagnosis = emvb.diagnose(emvb.fit(model, COUNTS, method, verify=False))
    truth = oracles.log_evidence(COUNTS[:, None], 2, oracles.poisson_marginal, PRIOR)
    assert_no_bound_exceeds(diagnosis, truth)
    assert diagnosis.gap.factorisation.value == 0
    assert diagnosis.gap.total.value == pytest.approx(truth - diagnosis["ELBO"].value, abs=1e-8)


def test_the_three_terms_equal_their_definitions_on_a_grid():
    fit = emvb.fit(poisson_mixture(), COUNTS, "vb")
    weights, rates = fit.beliefs["weights"], fit.beliefs["rates"]
    w = (np.arange(60)[:, None, None] + 0.5) / 60
    a, b = np.meshgrid(*[(np.arange(120) + 0.5) / 6] * 2, indexing="ij", sparse=True)
    first, second = (
        stats.gamma(s, scale=1 / r) for s, r in zip(rates.shape.flat, rates.rate.flat, strict=True)
    )
    mix = stats.beta(*weights.concentration[0])
    q = mix.pdf(w) * first.pdf(a) * second.pdf(b) / (60 * 36)
    swapped = q[::-1].transpose(0, 2, 1)
    scores = [
        np.log(p) + stats.poisson.logpmf(COUNTS[:, None, None, None], r)
        for p, r in ((w, a), (1 - w, b))
    ]
    rows = np.logaddexp(*scores)
    joint = rows.sum(axis=0) + stats.gamma.logpdf(a, 2, scale=2) + stats.gamma.logpdf(b, 2, scale=2)
    expected_logs = (
        weights.mean_log[0] + COUNTS[:, None] * rates.mean_log.ravel() - rates.mean.ravel()
    )
    r = np.exp(expected_logs - logsumexp(expected_logs, axis=1, keepdims=True))
    kl_z = sum(np.tensordot(r[:, j], rows - scores[j], 1) for j in (0, 1)) + xlogy(r, r).sum()
    average = (q + swapped) / 2

    gap = emvb.diagnose(fit).gap
    shape = (xlogy(average, average) - average * (joint - logsumexp(joint))).sum()
    symmetry = (xlogy(q, q) - xlogy(q, average)).sum()
    for part, value in (
        (gap.factorisation, (q * kl_z).sum()),
        (gap.symmetry, symmetry),
        (gap.shape, shape),
    ):
        assert part.value == pytest.approx(value, abs=4 * part.se + 0.003)


def test_empty_components_earn_no_symmetry():
    x = np.repeat([2, 40], 4)
    model = emvb.Mixture(emvb.Poisson(), 6, prior={"concentration": 0.2, "shape": 1, "rate": 0.05})
    fit = emvb.fit(model, x, "vb")
    diagnosis = emvb.diagnose(fit)
    truth = diagnosis.evidence.log_evidence
    assert fit.active_components == 2
    assert fit.elbo + math.lgamma(7) > truth + 1
    assert_no_bound_exceeds(diagnosis, truth)
    assert not diagnosis.gap.symmetry_is_exact


@pytest.mark.parametrize("method", ["vb", "advi"])
def test_sampled_relabellings_agree_with_listed_ones(method, monkeypatch):
    fit = emvb.fit(poisson_mixture(4), np.repeat([1, 2, 9, 10, 12], 8), method, verify=False)
    listed = emvb.diagnose(fit, evidence=False).gap.symmetry
    monkeypatch.setattr(relabelling, "MOST_LISTED", 1)
    sampled = emvb.diagnose(fit, evidence=False).gap.symmetry
    assert 0.5 < listed.value < math.log(24) - 0.1
    assert sampled.value == pytest.approx(listed.value, abs=4 * math.hypot(listed.se, sampled.se))


def test_known_labels_and_fixed_blocks_remove_symmetry():
    x, labels = np.repeat([1, 20, 60], 4), np.array([0, *[-1] * 11])
    for fit, copies in [
        (emvb.fit(poisson_mixture(3), x, "vb"), 6),
        (emvb.fit(poisson_mixture(3), x, "vb", labels=labels), 2),
        (emvb.fit(poisson_mixture(3, fixed={"weights": [0.2, 0.3, 0.5]}), x, "vb"), 1),
    ]:
        assert emvb.diagnose(fit).gap.symmetry.value == pytest.approx(math.log(copies), abs=1e-3)


class GammaQ:
    def __init__(self, shape, rate):
        self.gamma = stats.gamma(shape, scale=1 / rate)

    def sample(self, count, rng):
        return {"rates": self.gamma.rvs(count, random_state=rng)}

    def log_density(self, draws):
        return self.gamma.logpdf(draws["rates"].ravel())


def test_every_rung_of_a_users_q_equals_its_integral():
    model, q = poisson_mixture(1), GammaQ(30, 6.5)
    truth = oracles.log_evidence(COUNTS[:, None], 1, oracles.poisson_marginal, PRIOR)
    grid = np.linspace(0.01, 15, 20_000)
    posterior = stats.gamma(2 + COUNTS.sum(), scale=1 / (0.5 + len(COUNTS)))
    log_q, step = q.gamma.logpdf(grid), grid[1] - grid[0]
    log_w = truth + posterior.logpdf(grid) - log_q

    def power_mean(power):
        return logsumexp(log_q + power * log_w, b=step) / power

    def tempered(beta):
        return np.average(log_w, weights=np.exp(log_q + beta * (log_w - truth)))

    betas = np.linspace(0, 1, 9) ** 2
    expected = {
        "ELBO": tempered(0),
        "Rényi": power_mean(0.5),
        "thermodynamic": np.diff(betas) @ [tempered(beta) for beta in betas[:-1]],
        "importance": truth,
        "EUBO": tempered(1),
        "CUBO": power_mean(2),
        "Cheeseman": truth,
        "BIC": stats.poisson.logpmf(COUNTS, COUNTS.mean()).sum() - math.log(len(COUNTS)) / 2,
        # Stirling's series: Laplace's method on a gamma in logs is 1 / (12 shape) short.
        "Laplace": truth - 1 / (12 * (2 + COUNTS.sum())),
    }
    found = emvb.ladder(model, COUNTS, q)
    for name, value in expected.items():
        assert found[name].value == pytest.approx(value, abs=4 * found[name].se + 1e-5), name
    assert {found[name].kind for name in ("EUBO", "CUBO")} == {"estimate"}


@pytest.mark.parametrize("index", [0.3, 0.9])
def test_pareto_k_is_the_tail_index(index):
    """For exponential p and q with rates a < b, p/q is exactly Pareto with k = 1 − a/b."""
    model = emvb.Mixture(emvb.Poisson(), 1, prior={"shape": 1, "rate": 1})
    found = emvb.ladder(model, [0, 0], GammaQ(1, 3 / (1 - index)))
    # 192 draws make the tail, so the estimate's sd is about (1 + k) / √192.
    assert found.pareto_k == pytest.approx(index, abs=2 * (1 + index) / 192**0.5)
    assert emvb.diagnose(emvb.fit(model, [0, 0], "vb")).pareto_k == -np.inf


def test_an_evidence_below_a_bound_gives_no_gap():
    fit = emvb.fit(poisson_mixture(), COUNTS, "vb")
    truth = emvb.evidence(poisson_mixture(), COUNTS)
    diagnosis = emvb.diagnose(fit, evidence=replace(truth, log_evidence=fit.elbo + 0.1))
    assert not diagnosis.evidence.reliable
    assert diagnosis.gap.total is None
    assert "gap is not known" in repr(diagnosis)


def test_point_blocks_change_the_target():
    fit = emvb.fit(poisson_mixture(points=["weights"]), COUNTS, "vb")
    diagnosis = emvb.diagnose(fit)
    assert diagnosis.target == diagnosis.evidence.target == "ln p(x; weights)"
    assert_no_bound_exceeds(diagnosis, diagnosis.evidence.log_evidence)
    with pytest.raises(emvb.InputError, match="the evidence must be"):
        emvb.diagnose(fit, evidence=emvb.evidence(poisson_mixture(), COUNTS))


def overlapping():
    model = emvb.Mixture(emvb.Gaussian(), 2)
    truth = {"weights": [0.4, 0.6], "means": [0, 3], "covariances": 1}
    return model, model.simulate(2000, truth, seed=1).data


def flat(blocks):
    return np.concatenate([values.ravel() for values in blocks.values()])


@pytest.mark.parametrize("method", ["vb", "advi"])
def test_linear_response_recovers_the_observed_information(method):
    model, x = overlapping()
    fit = emvb.fit(model, x, method, verify=False)
    errors, trust = flat(emvb.fit(model, x).standard_errors), emvb.diagnose(fit).trust
    assert (flat(fit.posterior_sd) / errors).min() < 0.7
    assert_allclose(flat(trust.linear_response), errors, rtol=0.1)
    assert not trust.trusted
    assert "use the linear-response sds" in trust.verdict


def test_linear_response_leaves_an_exact_posterior_alone():
    fit = emvb.fit(emvb.Mixture(emvb.Gaussian(), 1), emvb.datasets.load("faithful"), "vb")
    trust = emvb.diagnose(fit).trust
    assert_allclose(flat(trust.linear_response), flat(fit.posterior_sd), rtol=0.04)
    assert trust.trusted


def test_a_missed_mode_is_seen_by_the_gap():
    """Three equal clusters and two components: VB picks one of two equally good merges."""
    x = (np.array([[-10], [0], [10]]) + np.linspace(-1, 1, 10)).ravel()
    diagnosis = emvb.diagnose(emvb.fit(emvb.Mixture(emvb.Gaussian(), 2), x, "vb"))
    assert diagnosis.gap.shape.value > math.log(2) - 4 * diagnosis.gap.shape.se


@pytest.mark.slow
def test_linear_response_is_within_a_tenth_of_nuts():
    model, x = overlapping()
    fit = emvb.fit(model, x, "vb")
    trust = emvb.diagnose(fit, nuts=True).trust
    assert trust.against_nuts.ratio < 0.7
    assert_allclose(flat(trust.linear_response), flat(trust.nuts_sd), rtol=0.1)
    assert "NUTS's" in trust.verdict


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.CONJUGATE, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_no_lower_bound_exceeds_the_exact_evidence_of_random_problems(case, seed):
    rng = np.random.default_rng(seed)
    kind, k, n = rng.choice(list(cases.MODELS)), rng.integers(1, 5), rng.integers(3, 8)
    model = case.model(kind, k, prior=case.prior | {"concentration": rng.choice([0.3, 1, 4])})
    x, _ = case.labelled(kind, n=n, seed=100 + seed)
    truth = emvb.evidence(model, x, sensitivity=False)
    assert truth.log_evidence_se == 0
    for method in ("vb", rng.choice(["advi", "fullrank-advi"])):
        fit = emvb.fit(model, x, str(method), verify=False, max_iter=60)
        assert_no_bound_exceeds(emvb.diagnose(fit, evidence=truth), truth.log_evidence)


def test_a_sign_symmetry_is_counted_as_symmetry_and_not_as_a_missed_mode():
    truth = {"discrimination": [1.5], "intercepts": [-1, -0.3, 0.3, 1]}
    model = emvb.IRT("shared")
    fit = emvb.fit(model, model.simulate(500, truth).data, "fullrank-advi")
    gap = emvb.diagnose(fit).gap
    assert gap.symmetry.value == pytest.approx(np.log(2))
    assert abs(gap.shape.value) < 0.2
