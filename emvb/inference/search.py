"""The search for the best optimum: race many starts, then try to improve on the winner."""

from dataclasses import dataclass, replace

import numpy as np

from emvb.arrays import Array, Rng
from emvb.inference import moves
from emvb.inference.em import Ascent
from emvb.inference.loop import CONVERGED, DEGENERATE, FAILED, RUNNING, Runs, Stopping
from emvb.inference.starts import Starts
from emvb.inference.states import States
from emvb.inference.sweep import Sweep
from emvb.priors import Beliefs
from emvb.priors.block import permuted

DEFAULT_RESTARTS = 30
#: Runs whose F differ by less than this many nats have found the same optimum.
AGREEMENT = 0.01
#: Starts are searched on a subsample of at least this many rows when the data have twice as many.
SEARCH_ROWS = 10_000

_TRIAL_ITERATIONS = 6
_FINALISTS = 2


@dataclass(frozen=True)
class Tally:
    """How the starts fared.

    Attributes:
        tried: How many there were.
        agreed: How many reached the optimum that is reported. Starts that trail are abandoned, so
            more might have. It is 0 if only a split-and-merge move reached it.
        degenerate: How many were set aside.
        moves: How many split-and-merge moves were accepted.
        rows: How many rows the search used.
    """

    tried: int
    agreed: int
    degenerate: int
    moves: int
    rows: int


@dataclass(frozen=True, eq=False)
class Optimum:
    """The winning run, with its components in the standard order."""

    beliefs: Beliefs
    start: Beliefs
    value: float
    counts: Array
    status: str
    reason: str
    iterations: int
    history: Array
    tally: Tally


def climb(ascent: Ascent, beliefs: Beliefs, stopping: Stopping) -> Optimum:
    """One run from given beliefs. Points that the method keeps as distributions start VB's q(z)."""
    states = States(ascent)
    if not states.fits(beliefs):
        statistics = ascent.sweep.total(
            lambda shard: ascent.sweep.joint.local_step(beliefs)(shard).statistics()
        )
        beliefs = ascent.m_step(statistics, beliefs)
    runs = race(states, states.pack(beliefs), stopping)
    return _optimum(runs, _tally(runs, runs, 0))


def search(
    ascent: Ascent, stopping: Stopping, restarts: int, rng: Rng, *, grow: bool = False
) -> Optimum:
    """The best non-degenerate optimum from fresh starts or, if `grow`, by splitting."""
    sweep, whole = ascent.sweep, States(ascent)
    rows = max(SEARCH_ROWS, 5 * whole.size, 200 * sweep.joint.k)
    states = whole
    if len(sweep.data) > 2 * rows:
        sample = sweep.joint.subsample(sweep.data, rows, rng)
        states = States(replace(ascent, sweep=Sweep(sweep.joint, sample, sweep.threads)))
    starts = Starts(states, rng)
    if grow:
        single = np.eye(sweep.joint.k, 1).repeat(len(starts.data), axis=1)
        first = starts.from_guesses([lambda: single])
    else:
        first = starts.fresh(restarts)
    if states is not whole and len(first) == 1 and not grow:
        runs = race(whole, first, stopping)
        return _optimum(runs, _tally(runs, runs, 0))

    opening = race(states, first, stopping)
    best, accepted = _improve(opening, starts, stopping) if grow or restarts > 1 else (opening, 0)
    tally = _tally(opening, best, accepted)
    if states is not whole:
        best = race(whole, _finalists(best, opening), stopping)
    return _optimum(best, tally)


def race(states: States, starts: Array, stopping: Stopping, bar: float = -np.inf) -> Runs:
    """Advance the runs that could still win, and beat `bar`, until all of those have finished.

    The choice is made afresh each round, so if the leader collapses, those behind it resume.
    """
    runs = Runs(states, starts, stopping)
    if len(starts) == 1:
        runs.complete()
    while len(hopeful := _hopeful(runs, bar)):
        runs.advance(hopeful)
    return runs


def _standing(runs: Runs) -> Array:
    """F for each run that may win, and −∞ for the others."""
    return np.where((runs.status == DEGENERATE) | (runs.status == FAILED), -np.inf, runs.value)


def _hopeful(runs: Runs, bar: float) -> Array:
    """The unfinished runs on trial, near enough to the lead, or gaining fast enough to reach it."""
    standing = _standing(runs)
    order = np.argsort(-standing, kind="stable")
    ranks = np.empty(len(order))
    ranks[order] = np.cumsum(np.diff(standing[order], prepend=np.inf) < -AGREEMENT)
    # The field halves each time a run's age doubles.
    places = np.maximum(len(order) * _TRIAL_ITERATIONS / 2 / np.maximum(runs.iterations, 1), 3)
    # A run on a plateau gains slowly before it gains fast, hence the generous horizon.
    reach = standing + np.maximum(runs.iterations, 30) * runs.progress + _patience(runs)
    alive = (ranks <= places) & (reach >= max(standing.max(), bar))
    return np.flatnonzero(
        (runs.status == RUNNING) & (alive | (runs.iterations < _TRIAL_ITERATIONS))
    )


def _patience(runs: Runs) -> Array:
    """How many nats a run may trail, whatever its recent progress. It fades with age."""
    return 60 / np.maximum(runs.iterations, 1)


def _winner(runs: Runs) -> int:
    """The best sound run; failing that, the degenerate one that went least far."""
    standing = _standing(runs)
    if np.isfinite(standing.max()):
        # Among runs that tie to rounding, one that converged; and never by the last digit.
        tied = standing >= standing.max() - 1e-7 - 1e-13 * abs(standing.max())
        return int(np.argmax(tied * (1 + (runs.status == CONVERGED) + (runs.status != RUNNING))))
    return int(np.argmin(np.where(np.isfinite(runs.value), runs.value, np.inf)))


def _improve(runs: Runs, starts: Starts, stopping: Stopping) -> tuple[Runs, int]:
    """Race split-and-merge moves from the winner, for as long as one of them beats it."""
    states, accepted = runs.states, 0
    k, blocks = states.joint.k, states.joint.blocks.values()
    may_empty = any(block.role.uses_prior for block in blocks)
    while k > 1 and runs.status[best := _winner(runs)] == CONVERGED:
        if not accepted and _is_settled(runs, best):
            break
        q = states.sweep.marginals(states.unpack(runs.state[[best]]))[0] / starts.weights
        guesses = moves.propose(starts, q, max(8, k), may_empty)
        bar = runs.value[best] + AGREEMENT / 10
        rivals = race(states, starts.from_guesses(guesses), stopping, bar)
        if _standing(rivals).max() <= bar:
            break
        runs, accepted = rivals, accepted + 1
    return runs, accepted


def _is_settled(runs: Runs, best: int) -> bool:
    """Whether so many starts agree on so few components that moves are not worth their time."""
    agreed = np.abs(runs.value - runs.value[best]) < AGREEMENT
    return runs.states.joint.k == 2 and agreed.sum() > max(5, len(agreed) / 2)


def _finalists(best: Runs, opening: Runs) -> Array:
    """The winner on the subsample, and distinct optima that more rows might prefer to it."""
    winner = _winner(best)
    chosen, values = [best.state[winner]], [best.value[winner]]
    standing = _standing(opening)
    for run in np.argsort(-standing):
        distinct = np.abs(np.array(values) - standing[run]).min() > 10 * AGREEMENT
        close = standing[run] > values[0] - 10 and opening.status[run] != RUNNING
        if distinct and close and len(chosen) <= _FINALISTS:
            chosen.append(opening.state[run])
            values.append(standing[run])
    return np.array(chosen)


def _tally(opening: Runs, best: Runs, accepted: int) -> Tally:
    agreed = np.abs(_standing(opening) - best.value[_winner(best)]) < AGREEMENT
    degenerate = int((opening.status == DEGENERATE).sum())
    return Tally(len(agreed), int(agreed.sum()), degenerate, accepted, len(best.states.sweep.data))


def _optimum(runs: Runs, tally: Tally) -> Optimum:
    run, joint = _winner(runs), runs.states.joint
    beliefs, start = (
        runs.states.unpack(s[run : run + 1].copy()) for s in (runs.state, runs.starts)
    )
    order = joint.order(beliefs)
    return Optimum(
        beliefs=permuted(joint.blocks, beliefs, order),
        start=permuted(joint.blocks, start, order),
        value=float(runs.value[run]),
        counts=runs.counts[run, order[0]],
        status=runs.status[run],
        reason=runs.reasons[run],
        iterations=int(runs.iterations[run]),
        history=runs.history(run),
        tally=tally,
    )
