"""Latent Dirichlet allocation, against closed forms, quadrature, scikit-learn and simulations."""

import json
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaln, logsumexp, roots_jacobi
from sklearn.decomposition import LatentDirichletAllocation

import emvb
from emvb.cli import main
from emvb.errors import EmvbWarning, InputError
from emvb.priors import Role
from emvb.problem import Problem

PLAIN = {"restarts": 1, "accelerate": False, "tol": 0}
TOPICS = np.array([[0.5, 0.3, 0.1, 0.05, 0.05], [0.05, 0.05, 0.2, 0.3, 0.4]])
WORDS = ["<b>ant</b>", "$bee$", "cow", "doe", "elk"]
cut_short = pytest.mark.filterwarnings("ignore:stopped at max_iter")


def corpus(topics, documents, length, alpha=0.5, seed=0):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.full(len(topics), alpha), documents)
    return rng.multinomial(rng.poisson(length, documents), shares @ topics)


def sparse_topics(k, words, seed=0):
    return np.random.default_rng(seed).dirichlet(np.full(words, 0.1), k)


def by_quadrature(counts, topics, alpha=0.5):
    """Each document's ln p(words) and the first proportion's two moments. Exact for two topics."""
    nodes, weights = roots_jacobi(80, alpha - 1, alpha - 1)
    share = (1 + nodes) / 2
    logs = counts @ np.log(np.column_stack([share, 1 - share]) @ topics).T
    logs += np.log(weights / weights.sum())
    total = logsumexp(logs, axis=1)
    posterior = np.exp(logs - total[:, None])
    return total, posterior @ share, posterior @ share**2


TINY = corpus(TOPICS, 60, 12)


def test_em_maximises_the_exact_likelihood():
    fit = emvb.fit(emvb.LDA(2), TINY)
    topics = fit.parameters["topics"]
    likelihoods, mean, square = by_quadrature(TINY, topics)
    assert (fit.status, fit.n) == ("converged", TINY.sum())
    assert_allclose(fit.log_likelihood, likelihoods.sum(), rtol=1e-11)
    assert_allclose(fit.parameters["proportions"][:, 0], mean, atol=1e-10)
    assert_allclose(fit.latent_sd["proportions"][:, 0], np.sqrt(square - mean**2), atol=1e-9)
    assert_allclose(fit.predict(TINY)[:, 0], mean, atol=1e-10)
    for other in np.random.default_rng(0).dirichlet(np.ones(5), (20, 2)):
        assert by_quadrature(TINY, 0.99 * topics + 0.01 * other)[0].sum() < fit.log_likelihood


def test_approximate_e_steps_stand_below_the_exact_one():
    em, vem, mcem = (emvb.fit(emvb.LDA(2), TINY, method) for method in ("em", "vem", "mcem"))
    assert vem.elbo < vem.log_likelihood < em.log_likelihood
    assert_allclose(vem.log_likelihood, by_quadrature(TINY, vem.parameters["topics"])[0].sum())
    assert 0 <= em.log_likelihood - mcem.log_likelihood < 0.05
    assert emvb.fit(emvb.LDA(2), TINY, "vb").elbo < emvb.fit(emvb.LDA(2), TINY, "vb:exact").elbo


def test_one_topic_by_vb_gives_the_closed_form_evidence():
    fit = emvb.fit(emvb.LDA(1, prior={"topic_concentration": 0.3}), TINY, "vb")
    said = TINY.sum(axis=0)
    evidence = (gammaln(0.3 + said) - gammaln(0.3)).sum() + gammaln(1.5) - gammaln(1.5 + said.sum())
    assert_allclose(fit.elbo, evidence, rtol=1e-12)


def test_the_elbo_is_scikit_learns():
    counts = sparse.csr_array(corpus(sparse_topics(3, 30), 50, 40))
    fit = emvb.fit(
        emvb.LDA(3, prior={"concentration": 1, "topic_concentration": 0.2}), counts, "vb"
    )
    settings = {"doc_topic_prior": 1, "topic_word_prior": 0.2, "mean_change_tol": 1e-8}
    peer = LatentDirichletAllocation(3, max_iter=1, max_doc_update_iter=5000, **settings).fit(
        counts
    )
    peer.components_ = fit.beliefs["topics"].concentration[0]
    peer.exp_dirichlet_component_ = np.exp(fit.beliefs["topics"].mean_log[0])
    assert_allclose(fit.elbo, peer.score(counts), atol=1e-4)
    assert_allclose(fit.parameters["proportions"], peer.transform(counts), atol=1e-4)


@cut_short
@pytest.mark.parametrize("method", ["em", "vem", "vb"])
@pytest.mark.parametrize("alpha", [0.01, 2.0])
def test_plain_iterations_never_fall(method, alpha):
    start = {"topics": np.random.default_rng(1).dirichlet(np.ones(20), 3)}
    model = emvb.LDA(3, prior={"concentration": alpha, "topic_concentration": 0.01})
    counts = corpus(sparse_topics(3, 20), 40, 15)
    fit = emvb.fit(model, counts, method, init=start, max_iter=30, **PLAIN)
    assert fit.iterations == 30
    assert np.diff(fit.history[:, 1]).min() > -1e-9


@pytest.mark.parametrize(("method", "seed"), [("vb", 0), ("vb", 1), ("vem", 2)])
def test_defaults_recover_simulated_topics(method, seed):
    truth = sparse_topics(8, 300, seed)
    fit = emvb.fit(emvb.LDA(8), corpus(truth, 400, 80, 0.15, seed), method, seed=seed)
    distances = np.abs(truth[:, None] - fit.parameters["topics"]).sum(axis=2) / 2
    assert fit.status == "converged"
    assert distances[linear_sum_assignment(distances)].max() < 0.12


def test_seeds_and_methods_agree_on_the_order():
    fits = [emvb.fit(emvb.LDA(2), TINY, m, seed=s) for m in ("em", "vem", "vb") for s in (1, 2)]
    assert all(fit.parameters["topics"][0, 0] > 0.4 for fit in fits)


@pytest.mark.parametrize("method", ["em", "vb"])
def test_weights_are_repeats_of_documents(method):
    weights = np.resize([0, 1, 3], len(TINY))
    weighted = emvb.fit(emvb.LDA(2), sparse.csr_array(TINY), method, weights=weights)
    repeated = emvb.fit(emvb.LDA(2), TINY.repeat(weights, axis=0), method)
    assert weighted.n == repeated.n
    assert_allclose(weighted.objective.value, repeated.objective.value, atol=1e-6)
    assert_allclose(weighted.parameters["topics"], repeated.parameters["topics"], atol=1e-4)


@pytest.mark.parametrize("method", ["em", "vem", "mcem"])
def test_empty_documents_and_unused_words_change_nothing(method):
    padded = np.pad(TINY, ((1, 2), (1, 0)))
    fit, plain = (emvb.fit(emvb.LDA(2), counts, method) for counts in (padded, TINY))
    assert_allclose(
        fit.log_likelihood, plain.log_likelihood, atol=0.05 if method == "mcem" else 1e-3
    )
    assert_array_equal(fit.parameters["topics"][:, 0], 0)
    assert_allclose(fit.parameters["proportions"][[0, -1]], 0.5)
    assert_allclose(fit.predict(padded)[[0, -1]], 0.5)
    assert_array_equal(fit.score_samples(padded)[[0, -1]], 0)


def test_words_unseen_in_training_are_left_out_with_a_warning():
    fit = emvb.fit(emvb.LDA(2), pd.DataFrame(TINY, columns=WORDS).assign(fox=0), "vem")
    with pytest.warns(EmvbWarning, match="left out 3 of 6 words.*'fox', 'gnu'"):
        score = fit.score([["cow", "gnu", "elk", "fox", "fox", "elk"]])
    assert score == fit.score([["elk", "elk", "cow"]])
    assert_allclose(fit.predict([[]]), 0.5)
    with pytest.raises(InputError, match="no training document used any"):
        fit.predict([["gnu"]])


def test_scores_per_word_do_not_depend_on_the_number_of_documents():
    truth = sparse_topics(4, 40) * 0.9 + 0.1 / 40
    fit = emvb.fit(emvb.LDA(4), corpus(truth, 300, 60, 0.25), "vb")
    held = corpus(truth, 500, 60, 0.25, seed=1)
    each, whole = fit.score_samples(held), fit.score(held) / held.sum()
    assert_allclose(fit.score_samples(held[7:12]), each[7:12], rtol=1e-12)
    error = (each / held.sum(axis=1)).std() / np.sqrt(5)
    assert abs(fit.score(held[:5]) / held[:5].sum() - whole) < 3 * error


def test_completion_scores_a_word_from_other_words_only():
    """With the true topics it lies between knowing no proportions and knowing them exactly."""
    rng = np.random.default_rng(0)
    shares = rng.dirichlet([0.5, 0.5], 3000)
    counts = rng.multinomial(8, shares @ TOPICS)
    fit = emvb.fit(emvb.LDA(2, fixed={"topics": TOPICS}), counts)
    first = rng.binomial(counts, 0.5)
    mean = by_quadrature(first, TOPICS)[1]
    expected = 2 * ((counts - first) * np.log(np.column_stack([mean, 1 - mean]) @ TOPICS)).sum()
    per_word = np.array([(counts * np.log(TOPICS.mean(axis=0))).sum(), fit.score(counts), expected])
    blind, ours, expected = per_word / counts.sum()
    assert blind + 0.03 < ours < (counts * np.log(shares @ TOPICS)).sum() / counts.sum() - 0.03
    assert_allclose(ours, expected, atol=0.02)


def test_em_is_refused_on_long_documents():
    counts = corpus(sparse_topics(10, 50), 20, 200)
    assert emvb.explain(emvb.LDA(2), counts).latent.tractable
    assert not emvb.explain(emvb.LDA(10), counts).latent.tractable
    with pytest.raises(InputError, match=r"10\^\d+ operations.*vem, mcem, vb"):
        emvb.fit(emvb.LDA(10), counts)


@cut_short
def test_a_large_vocabulary_fits_and_a_larger_model_is_refused():
    rng = np.random.default_rng(0)
    places = rng.integers(200, size=8000), rng.integers(100_000, size=8000)
    counts = sparse.coo_array((np.ones(8000), places), shape=(200, 100_000))
    fit = emvb.fit(emvb.LDA(2), counts, "vb", max_iter=2, restarts=1)
    assert np.isfinite([fit.elbo, fit.score(counts)]).all()
    with pytest.raises(InputError, match="100,000 words pass the limit"):
        emvb.fit(emvb.LDA(500), counts, "vb")


def test_the_lifted_density_is_scipys_and_has_its_slope():
    counts = corpus(sparse_topics(6, 8), 4, 400)
    problem = Problem.of(emvb.LDA(6), counts).for_sampling
    joint, sweep = problem.joint(), problem.sweep(Role.MODE)
    points = joint.prior_points(1, np.random.default_rng(0))
    topics, shares = points["topics"].mean[0], points["proportions"].mean[0]
    prior = sum(stats.dirichlet.logpdf(row, np.ones(8)) for row in topics)
    prior += sum(stats.dirichlet.logpdf(row, np.full(6, 1 / 6)) for row in shares)
    value = sweep.log_likelihood(points) - joint.penalty(points)
    assert_allclose(value, (counts * np.log(shares @ topics)).sum() + prior)
    density = problem.density()
    u = density.coordinates(points)
    step = 1e-6 * np.random.default_rng(1).standard_normal(u.shape)
    values, slopes = density.value_and_gradient(np.concatenate([u, u + step, u - step]))
    assert_allclose(values[1] - values[2], 2 * slopes[0] @ step[0], rtol=1e-5)


def test_simulated_documents_have_the_models_moments():
    drawn = emvb.LDA(2).simulate([20] * 2000, {"topics": TOPICS})
    words = drawn.data[:, 0].astype(int)
    assert_allclose(
        np.bincount(words[drawn.labels == 1]) / drawn.labels.sum(), TOPICS[1], atol=0.01
    )
    assert_allclose(drawn.labels.reshape(-1, 20).sum(axis=1).var(), 52.5, rtol=0.06)
    fit = emvb.fit(emvb.LDA(2), drawn.data, sequence=drawn.sequence)
    assert_allclose(fit.parameters["topics"], TOPICS, atol=0.015)
    assert fit.sample([3, 4]).data.shape == (7, 2)


@pytest.fixture(params=["wide", "long"])
def written(request, tmp_path):
    """A CSV file of `TINY`, and the roles with which to read it."""
    frame, roles = pd.DataFrame(TINY, columns=WORDS).assign(doc=range(len(TINY))), {}
    if request.param == "long":
        frame = frame.melt("doc", var_name="word", value_name="n").sort_values("doc")
        roles = {"sequence": "doc", "weights": "n"}
    frame.to_csv(tmp_path / "words.csv", index=False)
    return tmp_path / "words.csv", roles


def test_the_command_line_fits_saves_and_predicts(written, tmp_path):
    (path, roles), saved = written, str(tmp_path / "fit.nc")
    flags = [part for key, value in roles.items() for part in (f"--{key}", value)]
    command = ["fit", str(path), "--model", "lda", "-k", "2", "--json", "--out", saved, *flags]
    record, fit = json.loads(CliRunner().invoke(main, command).stdout), emvb.fit(emvb.LDA(2), TINY)
    assert_allclose(record["log_likelihood"], fit.log_likelihood, atol=1e-6)
    table = pd.read_csv(StringIO(CliRunner().invoke(main, ["predict", saved, str(path)]).stdout))
    assert_array_equal(table["words"], TINY.sum(axis=1))
    assert_allclose(table["proportion_0"], fit.predict(TINY)[:, 0], atol=1e-4)


@cut_short
@pytest.mark.filterwarnings("ignore:left out column")
@pytest.mark.parametrize("method", ["em", "vb:exact"])
def test_streamed_fits_equal_those_in_memory(written, method):
    path, roles = written
    options = {"init": {"topics": TOPICS}, "max_iter": 5, **PLAIN, **roles}
    sources = path, emvb.scan_table(path, cells=100)
    whole, streamed = (emvb.fit(emvb.LDA(2), source, method, **options) for source in sources)
    assert_allclose(streamed.objective.value, whole.objective.value, rtol=1e-9)
    for name, value in whole.parameters.items():
        assert_allclose(streamed.parameters[name], value, rtol=1e-9)
    in_parts = whole.predictions(sources[1])
    for name, value in whole.predictions(path).items():
        assert_allclose(in_parts[name], value, rtol=1e-9)


@pytest.mark.filterwarnings("ignore:left out column")
def test_streamed_mean_field_reaches_the_same_optimum(written):
    """Its iterates differ, since a stream keeps no q(z) from one pass to the next."""
    (path, roles), model = written, emvb.LDA(2, prior={"concentration": 1})
    sources = path, emvb.scan_table(path, cells=300)
    whole, streamed = (emvb.fit(model, each, "vb", restarts=1, **roles) for each in sources)
    assert_allclose(streamed.elbo, whole.elbo, rtol=1e-8)


@cut_short
def test_stochastic_vb_comes_near_the_full_optimum():
    counts = corpus(sparse_topics(4, 60), 600, 50, 0.25)
    full, online = (emvb.fit(emvb.LDA(4), counts, "vb", batch=rows) for rows in (None, 1500))
    assert abs(full.elbo - online.elbo) < 2e-3 * counts.sum()


def test_the_report_shows_words_as_text(tmp_path):
    frame = pd.DataFrame(TINY, columns=WORDS)
    comparison = emvb.compare(emvb.LDA(2), frame, ["em", "vem", "vb"], folds=2, evidence=False)
    page = comparison.save_report(tmp_path).read_text()
    assert comparison.held_out.n == TINY.sum()
    assert "likeliest words" in page
    assert "&lt;b&gt;ant" in page
    assert "<b>ant" not in page


@pytest.mark.slow
def test_the_evidence_counts_relabellings():
    counts = corpus(np.array([[0.85, 0.15], [0.2, 0.8]]), 25, 12)
    pairs = (np.indices((60, 60)).reshape(2, -1).T + 0.5) / 60
    likelihoods = [by_quadrature(counts, np.c_[p, 1 - p])[0].sum() for p in pairs]
    found = emvb.evidence(emvb.LDA(2), counts)
    assert_allclose(found.log_evidence, logsumexp(likelihoods) - 2 * np.log(60), atol=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::emvb.errors.EmvbWarning")
def test_advi_on_long_documents_takes_the_proportions_as_coordinates():
    counts = corpus(np.eye(4, 8) * 0.8 + 0.025, 8, 2000)
    model = emvb.LDA(4, prior={"concentration": 1})
    advi, vb = emvb.fit(model, counts, "advi", budget=3), emvb.fit(model, counts, "vb")
    assert advi.lifted
    fitted = advi.parameters["proportions"] @ advi.parameters["topics"]
    assert_allclose(fitted, vb.parameters["proportions"] @ vb.parameters["topics"], atol=0.01)
    assert_allclose(advi.score(counts[:3]), vb.score(counts[:3]), rtol=5e-3)


def test_a_fit_of_a_long_table_predicts_a_wide_one():
    rng, words = np.random.default_rng(0), np.array(list("abcdefgh"))
    long = pd.DataFrame({"doc": np.arange(30).repeat(20), "word": rng.choice(words, 600)})
    fit = emvb.fit(emvb.LDA(2), long, "vb", sequence="doc", columns=["word"])
    wide = pd.crosstab(long["doc"], long["word"])
    for table in (wide, wide.reset_index()):
        assert_allclose(fit.predict(table), fit.predict(long))
