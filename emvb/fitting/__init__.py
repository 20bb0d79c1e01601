"""`emvb.fit`: from a model, data and a method's name to a `Fit`."""

import warnings
from dataclasses import replace
from typing import Any

from emvb.errors import EmvbWarning, InputError
from emvb.fitting import checks, own_loop
from emvb.fitting.options import Options
from emvb.methods import choose, objection, posed
from emvb.models import Model, Spec
from emvb.numerics import numerics
from emvb.problem import Problem
from emvb.results import Fit, Timings
from emvb.timing import Stopwatch, compiling

__all__ = ["Options", "fit", "solve"]


def fit(
    model: Model | Spec,
    data: Any = None,
    method: str = "em",
    *,
    columns: Any = None,
    weights: Any = None,
    sequence: Any = None,
    labels: Any = None,
    threads: int | None = None,
    **options: Any,
) -> Fit:
    """Fit a model to data.

    Args:
        model: Such as `Mixture(Gaussian(), k=2)`, or a `Spec`.
        data: An array, a data frame, a file's path or, for an HMM, a list of sequences.
        method: "em", "map", "hard-em", "least-squares", "mcem", "vem", "vb", "advi",
            "fullrank-advi", "stock-advi" or "nuts". "vem:FAMILY" and "vb:FAMILY" choose q(z).
        columns: The observed columns; by default, all that are not identifiers.
        weights: Each row's frequency, as a column's name or an array.
        sequence: Each row's sequence, likewise.
        labels: Each row's component where it is known, likewise.
        threads: How many to use; by default, all. The result does not depend on it.
        options: `seed`, `restarts`, `max_iter`, `tol`, `stop`, `accelerate`, `init`, `trace`,
            `grow`, `budget`, `draws`, `tune`, `chains`, `batch` and `checkpoint`,
            as described in `Options`.

    Anything in the result's `notes` that needs attention is also issued as an `EmvbWarning`.
    Ctrl-C raises `Interrupted`, which holds the best state so far.
    """
    settings = Options.of(options)
    roles = {"columns": columns, "weights": weights, "sequence": sequence, "labels": labels}
    with numerics():
        problem = Problem.of(model, data, threads, stream=True, **roles)
        result = solve(problem, method, settings)
    if settings.checkpoint is not None:
        result.save(settings.checkpoint)
    for note in result.notes:
        if note != checks.missing_note(problem):
            warnings.warn(note, EmvbWarning, stacklevel=2)
    return result


def solve(problem: Problem, method: str, options: Options) -> Fit:
    """Fit a prepared problem, without warnings."""
    chosen = choose(method, problem.model)
    if reason := objection(chosen, problem):
        raise InputError(reason)
    problem = posed(chosen, problem)
    with numerics(), Stopwatch() as watch:
        checks.require_enough_rows(problem, chosen)
        if chosen.on_pymc:
            with compiling():
                from emvb.fitting import on_pymc
            result = on_pymc.run(problem, chosen, options)
        else:
            result = own_loop.run(problem, chosen, options)
        notes = (*problem.data.notes, *result.notes, *checks.notes(problem, result))
    return replace(result, notes=notes, timings=Timings(watch.running, watch.compiling))
