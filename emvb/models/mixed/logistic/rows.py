"""Binomial rows: their check, their form in a shard, and a first fit that ignores the groups."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.data.design import Design, Matrices
from emvb.data.formula import Formula
from emvb.data.groups import is_nested
from emvb.errors import InputError
from emvb.kernels.softplus import softplus
from emvb.models.logit.predictor import Term
from emvb.models.mixed.base import RIVAL, numbered
from emvb.models.mixed.effects import Effects
from emvb.models.mixed.logistic.fisher_scoring import WIDEST
from emvb.models.mixed.within import Within, absorb

_MOST_STEPS = 100
#: A count may be this far from whole, as when it is a proportion times its trials.
_ROUNDING = 1e-6
#: The slopes within groups make a rival start if they add so much variance to the logits, and if
#: their χ² is so large.
_CONFLICT, _CLEAR = 2.0, 9.0


class Groups(NamedTuple):
    """One grouping, within a shard.

    Attributes:
        levels: (rows,) each row's group, numbered from 0.
        z: (rows, q).
        sizes: (groups,) the rows of each.
        copies: (groups,) the frequency of the unit that each is in.
        parents: The positions of the groupings that it is nested in.
    """

    levels: Array
    z: Array
    sizes: Array
    copies: Array
    parents: tuple[int, ...]

    def term(self, root: Array) -> Term:
        """The effects as b = L u, for a batch of roots L."""
        return Term(self.levels, len(self.sizes), self.z @ root, self.parents)


class Counts(NamedTuple):
    """A shard's rows. A row that the user repeats has its successes and trials multiplied.

    Attributes:
        constants: (rows,) ln of the binomial coefficients.
        codes: Each grouping's (rows,) codes in the whole design.
    """

    x: Array
    offset: Array
    successes: Array
    trials: Array
    constants: Array
    groups: Sequence[Groups]
    codes: Sequence[Array]

    @classmethod
    def of(cls, rows: Matrices, frequencies: Array) -> "Counts":
        y, n, repeats, groups = rows.y, rows.trials, rows.repeats, []
        every = list(map(numbered, rows.groups))
        # Of two groupings that are the same, the later is nested in the earlier.
        ranks = [(levels.max(), g) for g, levels in enumerate(every)]
        for z, levels, rank in zip(rows.z, every, ranks, strict=True):
            sizes = np.bincount(levels)
            parents = tuple(g for _, g in ranks if ranks[g] < rank and is_nested(levels, every[g]))
            groups.append(
                Groups(levels, z, sizes, np.bincount(levels, frequencies) / sizes, parents)
            )
        constants = np.zeros(len(y))
        if n.max() > 1:
            constants = repeats * (gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1))
        return cls(rows.x, rows.offset, repeats * y, repeats * n, constants, groups, rows.groups)


def check_counts(formula: Formula, data: Data) -> None:
    """Refuse successes and trials that no binomial gives. Empty cells pass."""
    outcomes = replace(formula, fixed=(), varying=(), offsets=())
    rows = Design(outcomes, data.levels, {}).matrices(data)
    y, n = rows.y, rows.trials
    bad_trials = (n < 0) | (np.abs(n - np.round(n)) > _ROUNDING)
    bad = bad_trials | (y < 0) | (y > n + _ROUNDING) | (np.abs(y - np.round(y)) > _ROUNDING)
    if not bad.any():
        return
    row = int(bad.argmax())
    if bad_trials[row]:
        problem = f"has {formula.trials} = {n[row]:.10g}, but trials must be a whole number"
    elif formula.trials is None:
        problem = (
            f"has {formula.response} = {y[row]:.10g}, but it must be 0 or 1; for counts, use the "
            "binomial family with `trials`, or cbind(successes, failures)"
        )
    else:
        problem = (
            f"has {formula.response} = {y[row]:.10g}, but successes must be a whole number from 0 "
            f"to the {n[row]:.10g} trials"
        )
    raise InputError(
        f"row {1 + (row if data.source_rows is None else data.source_rows[row])} {problem}"
    )


def plain_fit(effects: Effects, data: Data) -> Parameters:
    """Logistic regression by Newton's method, the direction of any separation, and any rival.

    Along such a direction no row fits worse, whatever the effects are, so the mixed model's
    likelihood has no maximum either. Newton's steps come to point that way, and stay long.
    """
    over_parts = effects.passes(data)
    weight, successes, trials, offsets, divided = over_parts(_totals)
    if not trials:
        raise InputError("every row has 0 trials")
    # The columns are orthonormal, so this is the nearest that they come to undoing the offsets.
    coefficients = -offsets / weight
    step, best, ridge = 0 * offsets, -np.inf, 1e-15 * trials * np.eye(len(offsets))
    for _ in range(_MOST_STEPS):
        value, slope, curvature = over_parts(partial(_expansion, coefficients + step))
        if not value >= best:
            step /= 2
            continue
        coefficients, best = coefficients + step, value
        step = np.linalg.solve(curvature + ridge, slope)
        if slope @ step < 1e-7 + 1e-13 * trials:
            break
    largest, harm = over_parts(partial(_moves, step), max)
    rate = (successes + 0.5) / (trials + 1)
    found = {
        "plain_fit": coefficients,
        "separation": step * (largest > max(0.3, 1e3 * harm)),
        "divided_groups": divided,
        "row_information": np.array([rate * (1 - rate) * trials / weight]),
    }
    if not found["separation"].any():
        within = Within.of(over_parts(partial(_working, coefficients), list)[0], trials)
        added = within.step @ within.step
        if _CONFLICT < added < WIDEST**2 and within.explained > _CLEAR:
            found[RIVAL] = np.append(coefficients + within.step, added)
    return found


def _totals(rows: Matrices) -> tuple:
    """Weighted sums and, for each grouping, the groups that have both a success and a failure."""
    w, y = rows.weights, rows.y
    divided = [
        np.count_nonzero(np.bincount(g, y) * np.bincount(g, rows.trials - y)) for g in rows.groups
    ]
    return w.sum(), w @ y, w @ rows.trials, (w * rows.offset) @ rows.x, np.array(divided, float)


def _expansion(coefficients: Array, rows: Matrices) -> tuple:
    """The log-likelihood, its gradient and minus its Hessian."""
    x, y, n = rows.x, rows.weights * rows.y, rows.weights * rows.trials
    cost, chance, spread = softplus(logits := x @ coefficients + rows.offset)
    return y @ logits - n @ cost, (y - n * chance) @ x, (x.T * (n * spread)) @ x


def _working(coefficients: Array, rows: Matrices) -> tuple:
    """A root of the weighted regression within groups that a Newton step would solve."""
    _, chance, spread = softplus(rows.x @ coefficients + rows.offset)
    information = rows.trials * spread + 1e-12
    residuals = (rows.y - rows.trials * chance) / information
    return (absorb(rows, residuals, rows.weights * information)[0],)


def _moves(step: Array, rows: Matrices) -> tuple:
    """The most that a step moves any logit, and the most that it moves one the wrong way."""
    moves = rows.x @ step * (rows.trials > 0)
    harm = np.maximum(-moves * (rows.y > 0), moves * (rows.y < rows.trials))
    return np.abs(moves).max(), harm.max()
