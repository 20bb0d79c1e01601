"""`emvb.compare`: one model and one data set under several methods."""

import warnings
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from emvb.comparison import plan
from emvb.comparison.estimates import side_by_side
from emvb.comparison.result import Comparison
from emvb.comparison.staircase import staircase
from emvb.comparison.truth import Truth, biases, measure_all
from emvb.errors import EmvbWarning, describe, require_keywords
from emvb.fitting import Options, solve
from emvb.fitting.checks import missing_note
from emvb.held_out import HeldOut, held_out, require_folds
from emvb.methods import METHODS
from emvb.models import Model, Spec
from emvb.problem import Problem
from emvb.progress import steps
from emvb.report.words import grouped, listed
from emvb.results import Fit
from emvb.results.display import all_notes
from emvb.tractability import explain_problem

__all__ = ["Comparison", "compare"]


def compare(
    model: Model | Spec,
    data: Any = None,
    methods: str | Sequence[str] | None = None,
    *,
    folds: int = 5,
    evidence: bool = True,
    seed: int | None = 0,
    threads: int | None = None,
    progress: bool = False,
    columns: Any = None,
    weights: Any = None,
    sequence: Any = None,
    labels: Any = None,
    **options: Any,
) -> Comparison:
    """Fit a model by several methods under one prior, and say how they differ.

    Args:
        methods: Names, as a list or separated by commas. By default em, vb, advi and
            fullrank-advi and, in a model without labels, its approximate E-steps; less any that
            does not suit the model or would take longer than `budget`.
        folds: How many parts are held out in turn; 0 skips held-out scoring.
        evidence: Whether to estimate ln p(x), and measure each variational fit against it.
        progress: Whether to show progress bars on standard error.
        options: As for `emvb.fit`, like the other arguments. They apply to every method.
            `budget` is 15 seconds by default, and also serves the evidence.

    A method that raises is reported as failed, with an `EmvbWarning`, and the rest go on. If all
    of them raise, so does `compare`.
    """
    require_keywords(options, ["methods", *(field.name for field in fields(Options))])
    options.setdefault("budget", plan.BUDGET)
    settings = Options(seed=seed, **options)
    folds = require_folds(folds)
    roles = {"columns": columns, "weights": weights, "sequence": sequence, "labels": labels}
    problem = plan.affordable(Problem.of(model, data, threads, stream=True, **roles), settings)
    explanation = explain_problem(problem)
    fits, errors, left_out = _fit_all(problem, methods, settings, progress)
    scores, unscored = _score_all(problem, fits, settings, folds, progress)
    truth = measure_all(problem, fits, settings, progress) if evidence else Truth(None, {}, [])

    notes = _merged_notes(fits)
    for note in (*notes, *(f"{name} failed: {error}" for name, error in errors.items())):
        if note != missing_note(problem):
            warnings.warn(note, EmvbWarning, stacklevel=2)
    return Comparison(
        problem=problem,
        fits=fits,
        errors=errors,
        left_out=left_out,
        explain=explanation,
        estimates=side_by_side(problem, fits, plan.bootstrap_replicates(fits.get("em"))),
        held_out=scores,
        staircase=staircase(problem, settings.rng()),
        seed=settings.seed,
        evidence=truth.evidence,
        diagnoses=truth.diagnoses,
        biases=biases(problem, fits),
        notes=(*notes, *unscored, *truth.notes),
    )


def _fit_all(
    problem: Problem, methods: str | Sequence[str] | None, options: Options, progress: bool
) -> tuple[dict[str, Fit], dict[str, str], dict[str, str]]:
    """The fits, the message of each method that raised, and why any default was left out."""
    chosen, left_out = plan.choose_methods(problem, methods, options.budget)
    fits, errors = dict[str, Fit](), dict[str, Exception]()
    for name in steps(chosen, "Fitting", progress, str):
        if methods is None and (reason := plan.pointless(name, fits, options)):
            left_out[name] = reason
            continue
        try:
            fits[name] = solve(problem, name, options.suiting(METHODS[name]))
        except Exception as error:  # Whatever stops one method must not lose the others.
            errors[name] = error
    if not fits:
        # The first is usually EM's, whose advice to try a prior has then already been taken.
        raise errors[chosen[-1]]
    return fits, {name: describe(error) for name, error in errors.items()}, left_out


def _score_all(
    problem: Problem, fits: dict[str, Fit], options: Options, folds: int, progress: bool
) -> tuple[HeldOut | None, list[str]]:
    """Held-out scores, and why any method has none."""
    if not folds:
        return None, []
    if not problem.model.layout.splits:
        return None, ["the data are part of the model, so none can be held out"]
    spent = [name for name, fit in fits.items() if plan.ran_out(fit, options)]
    methods = [name for name, fit in fits.items() if fit.usable and name not in spent]
    scored, rows, reasons = plan.choose_held_out(problem, methods, folds, options.budget)
    reasons |= dict.fromkeys(spent, "the folds would run out of budget too")
    notes = [f"there is no held-out score for {names}: {why}" for names, why in grouped(reasons)]
    if not scored:
        return None, notes
    scores = held_out(problem, scored, options, folds, most_rows=rows, progress=progress)
    return scores, notes if scores else [*notes, "there are too few rows to hold any out"]


def _merged_notes(fits: dict[str, Fit]) -> list[str]:
    """Each note once, under the names of the methods that made it unless it is about the data."""
    makers: dict[str, list[str]] = {}
    for name, fit in fits.items():
        for note in all_notes(fit):
            makers.setdefault(note, []).append(name)
    return [
        note if len(names) == len(fits) else f"{listed(names)}: {note}"
        for note, names in makers.items()
    ]
