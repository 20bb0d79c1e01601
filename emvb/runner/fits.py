"""The usual experiment: every model, on every source of data, by every method, at every size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from os import PathLike
from typing import Any

import numpy as np

from emvb.arrays import Rng
from emvb.data import Data, read_table
from emvb.errors import InputError, require_count, require_keywords, require_named
from emvb.fitting import Options, solve
from emvb.held_out import held_out, require_folds
from emvb.layouts import Sequences, cut
from emvb.methods import choose
from emvb.models import Model, Spec
from emvb.problem import Problem
from emvb.runner.defaults import summarise_fits
from emvb.runner.experiment import Experiment
from emvb.tables import some

#: A fit with more numbers than this is too wide for a table.
_MOST_PARAMETERS = 100


@dataclass(frozen=True)
class Simulator:
    """A model and its true parameters, as a source of data."""

    model: Model
    parameters: Mapping[str, Any] | None

    def __call__(self, n: int, seed: int) -> Any:
        return self.model.simulate(n, self.parameters, seed=seed).to_frame()


def add_fits(
    experiment: Experiment,
    *,
    models: Mapping[str, Model | Spec],
    data: Mapping[str, Any],
    methods: Sequence[str] = ("em", "vb"),
    sizes: Sequence[int] | None = None,
    replicates: int = 1,
    folds: int = 5,
    options: Mapping[str, Any] | None = None,
    quick: Mapping[str, Any] | None = None,
) -> None:
    """Add a grid called `fits`. Within a replicate, models of one kind see the same rows.

    Args:
        data: By name, anything that `emvb.fit` takes, or a simulator: a function of (n, seed).
        sizes: Rows to simulate, or to subsample. By default, data are used whole.
        folds: For the held-out score; 0 for none.
        options: Those of `emvb.fit`.
        quick: Other `models` and `data` (by name), `methods`, `sizes` or `replicates`.
    """
    methods, options = _listed(methods), dict(require_named("options", options or {}))
    require_keywords(options, [field.name for field in fields(Options) if field.name != "seed"])
    Options(**options)
    folds = require_folds(folds)
    if not require_named("models", models) or not require_named("data", data):
        raise InputError("an experiment needs at least one model, and some data or a simulator")
    for name, model in models.items():
        if not isinstance(model, Model | Spec):
            raise InputError(f"models[{name!r}] must be a model or a spec, not {model!r:.60}")
        for method in methods:
            choose(method, model.model if isinstance(model, Spec) else model)
    if sizes is None and any(map(callable, data.values())):
        raise InputError("a simulator needs `sizes`")
    # Files are read now, so that a cluster need not see them.
    data = {k: read_table(v) if isinstance(v, str | PathLike) else v for k, v in data.items()}

    def fits(data: Any, model: Any, method: str, n: int | None, seed: int) -> dict[str, Any]:
        return measure(model, data, method, n, folds, options | {"seed": seed})

    experiment.cells(
        data=data,
        model=models,
        method=methods,
        n=[None] if sizes is None else [require_count("sizes", n) for n in _listed(sizes)],
        replicates=replicates,
        paired=("model", "method"),
        quick=_quick(require_named("quick", quick or {}), {"models": models, "data": data}),
    )(fits)
    experiment.summaries["fits"] = summarise_fits


def _listed(values: Any) -> list[Any]:
    return list(values) if np.iterable(values) and not isinstance(values, str) else [values]


def _quick(quick: Mapping[str, Any], named: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    axes = {"models": "model", "data": "data", "methods": "method", "sizes": "n"}
    require_keywords(quick, (*axes, "replicates"))
    for key, known in named.items():
        if unknown := [name for name in _listed(quick.get(key, [])) if name not in list(known)]:
            raise InputError(f"quick names {unknown[0]!r}, which is not among the {key}")
    return {axes.get(key, key): value for key, value in quick.items()}


def _some_rows(problem: Problem, n: int, rng: Rng) -> Data:
    """The first n rows of a series; otherwise a random n, or whole groups of about that many."""
    data, layout = problem.data, problem.model.layout
    if n > len(data):
        raise InputError(f"cannot take {n:,} rows from {len(data):,}")
    if not isinstance(layout, Sequences):
        return layout.subsample(data, n, rng)
    edges = np.unique(layout.edges(data).clip(max=n))
    return cut(data, edges[:-1], np.diff(edges))


def _predicted(problem: Problem) -> str:
    """The columns whose density a model gives: a formula's response, or else all that it reads."""
    if formula := getattr(problem.model, "formula", None):
        return formula.partition("~")[0].strip()
    return some(sorted(problem.data.columns), 20)


def measure(
    model: Any, source: Any, method: str, n: int | None, folds: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    """One row: how a fit went, its figures in nats, and its estimates."""
    settings = Options(**options)
    problem = Problem.of(model, source(n, settings.seed) if callable(source) else source, 1)
    if n is not None and not callable(source):
        problem = problem.with_data(_some_rows(problem, n, settings.rng()))
    found = solve(problem, method, settings)
    scores = held_out(problem, [method], settings, folds) if folds else None
    row = {
        "observations": found.n,
        "status": found.status,
        "converged": found.status == "converged",
        "held_out": scores.scores[method].per_observation if scores else None,
        "scored": f"{_predicted(problem)}: {scores.scheme}" if scores else None,
        "log_likelihood": found.log_likelihood if found.usable else None,
        "elbo": found.elbo if found.usable else None,
        "iterations": found.iterations,
        "seconds": found.timings.fit,
        "notes": "; ".join(found.notes) or None,
    }
    if found.usable and sum(v.size for v in found.parameters.values()) <= _MOST_PARAMETERS:
        for name, values in found.parameters.items():
            row |= {f"{name}{list(index) or ''}": v for index, v in np.ndenumerate(values)}
    return row
