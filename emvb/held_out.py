"""Held-out log predictive density: the one yardstick that every method shares.

Each fold is fitted from nothing but its training rows: default priors are resolved on them, and no
start comes from a fit to all the data. The folds depend only on the data, the latent structure and
the seed, so the scores of different methods, families or k can be paired row by row.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from scipy.special import stdtrit

from emvb.arrays import Array
from emvb.data import Data
from emvb.errors import describe, require_count
from emvb.fitting import Options, solve
from emvb.frozen import plain
from emvb.inference.loop import MAX_ITER
from emvb.methods import METHODS
from emvb.numerics import numerics
from emvb.problem import Problem
from emvb.progress import steps
from emvb.protocols import Fold

#: Larger data are cross-validated on a subsample of this many rows.
MOST_ROWS = 50_000
MOST_FOLDS = 1000
#: A smaller difference in total is within the Monte Carlo error of a posterior predictive.
NEGLIGIBLE_NATS = 1.0
#: With enough rows any difference is significant, but a density 0.1% higher is of no use.
NEGLIGIBLE_EACH = 1e-3
#: A predictive density does not notice the last tenths of a nat in ADVI's ELBO.
_ROUGH_ADVI = 0.3
#: A predictive density averages 500 draws, so a fold has no use for a longer run of NUTS.
_SHORT_NUTS: dict[str, Any] = {"draws": 500, "chains": 2, "tune": 200}


@dataclass(frozen=True)
class Total:
    """A sum in nats over `n` observations, with a standard error from independent `batches`."""

    value: float
    se: float
    n: float
    batches: float

    @property
    def margin(self) -> float:
        """Half the width of a 95% interval."""
        return float(stdtrit(self.batches - 1, 0.975) * self.se)

    @property
    def is_clear(self) -> bool:
        """For a difference: whether it is neither noise nor negligible."""
        negligible = max(NEGLIGIBLE_NATS, NEGLIGIBLE_EACH * self.n)
        return abs(self.value) > self.margin and abs(self.value) > negligible


@dataclass(frozen=True, eq=False)
class Score:
    """One method's predictions.

    Attributes:
        densities: (rows,) each held-out row's log density; NaN if its fold could not be fitted.
        weights: (rows,) how many observations each stands for.
        sizes: (rows,) how many observations each holds, such as the words in an entry.
        batches: (rows,) codes shared by rows too close in time to be independent.
        seconds: The time spent fitting the folds.
        notes: Folds that went wrong, and observations that were given no probability.
    """

    densities: Array
    weights: Array
    sizes: Array
    batches: Array
    seconds: float
    notes: tuple[str, ...]

    @property
    def total(self) -> Total:
        """The value is NaN if a fold is lacking, and −∞ if an observation was impossible."""
        return _total(self.densities, self.weights, self.sizes, self.batches)

    @property
    def per_observation(self) -> float:
        return self.total.value / self.total.n

    @property
    def impossible(self) -> float:
        """How many observations were given probability zero."""
        return float(self.weights @ (self.sizes * np.isneginf(self.densities)))

    def minus(self, other: "Score") -> Total:
        """The paired difference, over the rows to which both gave a finite score."""
        both = np.isfinite(self.densities) & np.isfinite(other.densities)
        gains = self.densities[both] - other.densities[both]
        return _total(gains, self.weights[both], self.sizes[both], self.batches[both])

    def to_dict(self) -> dict[str, Any]:
        own = ("per_observation", "impossible", "seconds", "notes")
        total = {"total": self.total.value, "se": self.total.se}
        return plain(total | {name: getattr(self, name) for name in own})


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Each method's `scores` on `n` observations, held out as the `scheme` says in words."""

    scores: Mapping[str, Score]
    n: float
    folds: int
    scheme: str
    notes: tuple[str, ...]

    @property
    def _finite(self) -> list[str]:
        return [name for name, score in self.scores.items() if np.isfinite(score.densities).all()]

    @property
    def best(self) -> str | None:
        """The method with the highest finite total."""
        return max(self._finite, key=lambda name: self.scores[name].total.value, default=None)

    @property
    def differences(self) -> dict[str, Total]:
        """Each other finite total minus the best."""
        if (best := self.best) is None:
            return {}
        return {n: self.scores[n].minus(self.scores[best]) for n in self._finite if n != best}

    def to_dict(self) -> dict[str, Any]:
        names = ("n", "folds", "scheme", "scores", "best", "differences", "notes")
        return plain({name: getattr(self, name) for name in names})


def require_folds(folds: Any) -> int:
    """A number of folds, where 0 asks for none."""
    return 0 if folds == 0 else require_count("folds", folds, least=2, most=MOST_FOLDS)


def held_out(
    problem: Problem,
    methods: Sequence[str],
    options: Options,
    folds: int = 5,
    *,
    most_rows: int = MOST_ROWS,
    progress: bool = False,
) -> HeldOut | None:
    """Refit each method on each fold and score the rest. None if the data are too few to split."""
    layout, data, rng = problem.model.layout, problem.data, options.rng()
    if len(data) > most_rows or data.streamed:
        data = data.subsample(layout.subsample, most_rows, rng)
    # From here on, `source_rows` says where in `data` a fold's rows came from.
    splits = layout.folds(data := replace(data, source_rows=None), folds, rng)
    if not splits:
        return None

    trained = [problem.with_data(fold.train) for fold in splits]
    outcomes: dict[str, list[_Outcome]] = {method: [] for method in methods}
    jobs = list(product(methods, range(len(splits))))
    for method, index in steps(jobs, "Held-out folds", progress, lambda job: job[0]):
        outcomes[method].append(_predict(trained[index], splits[index], method, options))

    weights = np.concatenate([fold.weights[fold.weights > 0] for fold in splits])
    sizes = np.concatenate([fold.scored.sizes()[fold.weights > 0] for fold in splits])
    batches, scheme = layout.batches(data, splits), layout.scheme(len(splits))
    scores = {method: _score(own, weights, sizes, batches) for method, own in outcomes.items()}
    notes = _notes(problem, data, methods, options)
    return HeldOut(scores, float(weights @ sizes), len(splits), scheme, notes)


@dataclass(frozen=True, eq=False)
class _Outcome:
    densities: Array
    seconds: float = 0.0
    trouble: str = ""


def _predict(train: Problem, fold: Fold, method: str, options: Options) -> _Outcome:
    held = fold.weights > 0
    unscored = np.full(held.sum(), np.nan)
    try:
        fit = solve(train, method, _fold_options(options, method))
        if not fit.usable:
            return _Outcome(unscored, fit.timings.fit, f"the fit is {fit.status}")
        with numerics():
            densities = fit.predictor.score(fold.scored)[held]
    except Exception as error:  # One fold must not cost the others, or the fits already made.
        return _Outcome(unscored, trouble=f"there is no fit: {describe(error)}")
    trouble = "the fit had not converged when it was scored" if fit.status == MAX_ITER else ""
    return _Outcome(np.fmax(densities, -np.inf), fit.timings.fit, trouble)


def _fold_options(options: Options, method: str) -> Options:
    if options.init is not None:  # It may well have seen the held-out rows.
        options = replace(options, init=None, restarts=None)
    if method == "nuts" and options.draws > _SHORT_NUTS["draws"]:
        options = replace(options, **_SHORT_NUTS)
    if METHODS[method].on_pymc or method == "mcem":
        rough = max(options.tol or 0.0, _ROUGH_ADVI)
        options = replace(options, tol=rough, budget=options.budget / 8)
    return replace(options.suiting(METHODS[method]), trace=False, verify=False)


def _score(outcomes: list[_Outcome], weights: Array, sizes: Array, batches: Array) -> Score:
    troubles = Counter(outcome.trouble for outcome in outcomes if outcome.trouble)
    notes = [f"in {count} of {len(outcomes)} folds, {what}" for what, count in troubles.items()]
    densities = np.concatenate([outcome.densities for outcome in outcomes])
    score = Score(densities, weights, sizes, batches, sum(each.seconds for each in outcomes), ())
    if score.impossible:
        notes.append(f"{score.impossible:,.10g} held-out observation(s) were given probability 0")
    return replace(score, notes=tuple(notes))


def _total(values: Array, weights: Array, sizes: Array, batches: Array) -> Total:
    """By batch means. A batch's rows share a weight, which counts independent copies of it."""
    n, value = float(weights @ sizes), float(values @ weights) if len(values) else math.nan
    _, first, codes = np.unique(batches, return_index=True, return_inverse=True)
    copies = weights[first]
    count = float(copies.sum())
    if not math.isfinite(value) or count <= 1:
        return Total(value, math.nan, n, count)
    residuals = np.bincount(codes, values - sizes * value / n)
    return Total(value, math.sqrt(copies @ residuals**2 * count / (count - 1)), n, count)


def _notes(
    problem: Problem, used: Data, methods: Sequence[str], options: Options
) -> tuple[str, ...]:
    notes = []
    if len(used) < len(problem.data):
        notes.append(
            f"held-out scores use a random {len(used):,} of the {len(problem.data):,} rows; with "
            "all of them, priors would matter less"
        )
    if used.labels is not None:
        notes.append("a held-out row with a known label is scored together with that label")
    if stand_in := problem.joint().scoring_note(used):
        notes.append(stand_in)
    if options.init is not None:
        notes.append("the folds ignore `init`, which may have seen the held-out rows")
    if "nuts" in methods and (short := _fold_options(options, "nuts")).draws < options.draws:
        notes.append(f"in each fold nuts takes only {short.draws} draws, in {short.chains} chains")
    return tuple(notes)
