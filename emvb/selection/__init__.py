"""`emvb.select`: a table over k and covariance types, under every criterion."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from emvb.bounds.marginal import estimate
from emvb.errors import InputError
from emvb.families.gaussian import STRUCTURES, Gaussian
from emvb.fitting import Options, solve
from emvb.fitting.checks import missing_note
from emvb.held_out import held_out, require_folds
from emvb.methods import EVIDENCE, METHODS
from emvb.models import Model, Spec
from emvb.numerics import numerics
from emvb.priors import Role
from emvb.problem import Problem
from emvb.progress import steps
from emvb.protocols import MODE_Q
from emvb.results import Fit
from emvb.selection.result import Candidate, Selection, size_of

__all__ = ["Selection", "select"]

MOST_CANDIDATES = 400
#: Choosing k needs less precision than measuring a gap, and needs it many times over.
_EVIDENCE: dict[str, Any] = {"target_se": 0.1, "sensitivity": False}
_BUDGET = 6.0


def select(
    model: Model | Spec,
    data: Any,
    k: int | Iterable[int] = range(1, 7),
    covariance: str | Sequence[str] | None = None,
    *,
    elbo: bool = True,
    folds: int = 5,
    evidence: bool = True,
    threads: int | None = None,
    progress: bool = False,
    columns: Any = None,
    weights: Any = None,
    sequence: Any = None,
    labels: Any = None,
    **options: Any,
) -> Selection:
    """Fit the model at each k, by EM and by VB, and compare the criteria.

    Args:
        k: The numbers of components to try, in place of the model's own.
        covariance: The covariance types to try, or "all"; by default, the model's own.
        elbo: Whether to fit each candidate by VB as well.
        folds: How many parts EM holds out in turn; 0 skips held-out scoring.
        evidence: Whether to estimate ln p(x) for each candidate.

    The other arguments are those of `emvb.fit`, but `budget` is for each evidence, and is 6 s.
    """
    settings = Options.of(options, budget=_BUDGET)
    folds = require_folds(folds)
    if settings.init is not None or settings.trace:
        raise InputError("init and trace belong to a single fit, not to select")
    spec = model if isinstance(model, Spec) else Spec(model)
    models = _variants(spec.model, k, covariance)
    roles = {"columns": columns, "weights": weights, "sequence": sequence, "labels": labels}
    widest = max(models, key=size_of)
    problem = Problem.of(replace(spec, model=widest), data, threads, stream=True, **roles)
    notes = problem.data.notes
    if evidence and problem.data.streamed:
        evidence = False
        notes += ("ln p(x) is not estimated for streamed data, where BIC is as good a guide",)
    candidates = tuple(
        _assess(problem, each, settings, elbo, folds, evidence)
        for each in steps(models, "Candidates", progress, str)
    )
    if not any(each.em or each.vb for each in candidates):
        raise InputError(candidates[0].notes[0].partition(": ")[2])
    return Selection(problem, candidates, notes)


def _variants(model: Model, k: Any, covariance: Any) -> list[Model]:
    if not isinstance(model, Model):
        raise InputError(
            "the first argument must be a model, such as emvb.Mixture(emvb.Gaussian(), k=2)"
        )
    if model.only_method:
        raise InputError(
            f"{model.name} has no likelihood to compare; select a spherical Gaussian mixture"
        )
    if "k" not in model.arguments():
        raise InputError(f"the {model.name} model has no k to choose")
    families: list[dict[str, Any]] = [{}]
    if covariance is not None:
        if not isinstance(family := getattr(model, "family", None), Gaussian):
            owner = f"{family.name} family" if family else f"{model.name} model"
            raise InputError(f"the {owner} has no covariance types")
        names = covariance.split(",") if isinstance(covariance, str) else list(covariance)
        names = list(STRUCTURES) if names == ["all"] else names
        families = [{"family": replace(family, covariance=name)} for name in dict.fromkeys(names)]
    sizes = list(islice(k, MOST_CANDIDATES + 1)) if isinstance(k, Iterable) else [k]
    if not 0 < len(sizes) * len(families) <= MOST_CANDIDATES:
        raise InputError(f"select takes from 1 to {MOST_CANDIDATES} candidates")
    variants = (replace(model, **own | {"k": size}) for own in families for size in sizes)
    return list(dict.fromkeys(variants))


def _assess(
    whole: Problem, model: Model, options: Options, elbo: bool, folds: int, evidence: bool
) -> Candidate:
    notes: list[str] = []

    def attempt(method: str) -> Fit | None:
        try:
            fit = solve(whole.with_model(model), method, options.suiting(METHODS[method]))
        except InputError as error:
            notes.append(f"no {method} fit: {error}")
            return None
        notes.extend(
            f"{method}: {note}"
            for note in fit.notes
            if note not in (*whole.data.notes, missing_note(whole))
        )
        return fit

    point = "em" if whole.with_model(model).summable else "vem"
    em, vb, icl, score, truth = attempt(point), attempt("vb") if elbo else None, None, None, None
    if em and em.usable and em.problem:
        icl = _icl(em, em.problem) if em.joint.has_labels else None
        if folds and (scores := held_out(em.problem, [point], options, folds)):
            score = scores.scores[point]
            notes += (f"held-out: {note}" for note in score.notes)
    if evidence and (fit := vb or em) and fit.problem:
        same_target = vb and vb.usable and vb.objective.target == EVIDENCE
        bound = vb.elbo if vb and same_target else None
        try:
            own = {"seed": options.seed, "budget": options.budget, **_EVIDENCE}
            truth = estimate(fit.problem, lower_bound=bound, **own)
        except InputError as error:
            notes.append(str(error))
        if truth and not truth.reliable:
            notes.append(f"the evidence is not reliable: {truth.notes[0]}")
    return Candidate(model, em, vb, icl, score, truth, tuple(notes))


@numerics()
def _icl(em: Fit, problem: Problem) -> float:
    """BIC with the likeliest labels filled in, which penalises components that overlap."""
    completed = problem.sweep(Role.MAXIMUM).log_likelihood(em.beliefs, MODE_Q)[0]
    return float(em.n_parameters * math.log(em.n) - 2 * completed)
