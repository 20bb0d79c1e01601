"""The search on rows that are at hand: race many starts, then try to improve on the winner."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.inference import moves
from emvb.inference.loop import CONVERGED, Runs, Stopping
from emvb.inference.optimum import Leader
from emvb.inference.race import AGREEMENT, race, run_off, standings, trial
from emvb.inference.starts import Partitions, Starts

#: Past this many nanoseconds for one E-step, there are fewer starts and moves.
COSTLY = 3e6
#: Under this many, more starts cost next to nothing, and so few rows leave many optima.
_TINY = 2e4
#: The nanoseconds that any step spends in the interpreter.
_OVERHEAD = 2e5
#: The first so many partitions end the search, if enough of them find the same clear-cut clusters.
_HEAT, _QUORUM = 10, 3


class Challenge(NamedTuple):
    """A way to improve on an optimum.

    Attributes:
        propose: Makes states to start from, or None if none are worth a race.
        margin: By how many nats one of them must win.
        tries: How many races in a row may be lost.
        work: The most nanoseconds for all the races.
    """

    propose: Callable[[Any, Leader], Array | None]
    margin: float
    tries: int
    work: float


def explore(starts: Starts, stopping: Stopping, restarts: int | None, grow: bool) -> Leader:
    """The best run from fresh starts or, if `grow`, from one that has a single component."""
    count = restarts or max(_afford(starts, starts.states.joint.restarts), 1)
    if not isinstance(starts, Partitions):
        opening = race(starts.states, starts.fresh(count), stopping)
        return _improve(Leader.of(opening), starts, _OWN_MOVES)
    if grow:
        whole = starts.from_guesses([lambda: np.eye(starts.k, 1).repeat(len(starts.data), axis=1)])
        return _improve(Leader.of(race(starts.states, whole, stopping)), starts, _SPLIT_AND_MERGE)

    heat = restarts or min(count, _HEAT)
    if not restarts and starts.k > 2 and starts.states.ascent.work < _TINY:
        count *= 2
    leader = Leader.of(runs := trial(Runs(starts.states, starts.fresh(heat), stopping)))
    if leader.supporters >= _QUORUM and _is_beyond_doubt(starts, leader):
        runs.complete(np.arange(heat) == leader.run)
        if leader.status == CONVERGED:
            return leader
    if count > heat:
        runs.admit(starts.fresh(count - heat))
    return _improve(Leader.of(run_off(runs)), starts, _SPLIT_AND_MERGE)


def _improve(leader: Leader, starts: Starts, challenge: Challenge) -> Leader:
    """Race moves away from the leader, for as long as they beat it."""
    tries, work = challenge.tries, challenge.work
    while tries and work > 0 and leader.status == CONVERGED:
        if (proposed := challenge.propose(starts, leader)) is None:
            break
        bar = leader.value + challenge.margin
        rivals, tries = race(starts.states, proposed, leader.runs.stopping, bar), tries - 1
        work -= rivals.iterations.sum() * (starts.states.ascent.work + _OVERHEAD)
        if standings(rivals).max() > bar:
            leader, tries = leader.beaten_by(rivals), challenge.tries
    return leader


def _afford(starts: Starts, usual: int) -> int:
    """As many of the usual number of starts or moves as the problem's cost allows."""
    return round(usual * min(max(COSTLY / starts.states.ascent.work, 0.2), 1.0))


def _has_majority(leader: Leader) -> bool:
    return not leader.moves and leader.supporters > max(_QUORUM, len(leader.opening.value) / 2)


def _is_beyond_doubt(starts: Partitions, leader: Leader) -> bool:
    """The labels of k-means are never unsure, so there it takes a majority of the starts."""
    if starts.joint.is_k_means:
        return _has_majority(leader)
    return moves.is_clear_cut(starts, leader.labels)


def _split_and_merge(starts: Partitions, leader: Leader) -> Array | None:
    if starts.k == 1 or _is_beyond_doubt(starts, leader):
        return None
    count = _afford(starts, max(12, 3 * starts.k))
    return starts.from_guesses(moves.propose(starts, leader.labels, count))


def _own_moves(starts: Starts, leader: Leader) -> Array | None:
    if _has_majority(leader):
        return None
    count = max(_afford(starts, 8), 2)
    points = starts.states.joint.rivals(leader.beliefs, starts.data, count, starts.rng)
    return None if points is None else starts.from_points(points)


_SPLIT_AND_MERGE = Challenge(_split_and_merge, AGREEMENT / 10, tries=1, work=math.inf)
_OWN_MOVES = Challenge(_own_moves, 10 * AGREEMENT, tries=2, work=5e9)
