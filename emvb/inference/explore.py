"""The search on rows that are at hand: race many starts, then try to improve on the winner."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.inference import moves
from emvb.inference.loop import CONVERGED, Stopping
from emvb.inference.optimum import Leader
from emvb.inference.race import AGREEMENT, race, standings
from emvb.inference.starts import Partitions, Starts

#: Past this many nanoseconds for one E-step, there are fewer starts and moves.
COSTLY = 3e6
#: The nanoseconds that any step spends in the interpreter.
_OVERHEAD = 2e5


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
    if grow and isinstance(starts, Partitions):
        first = starts.from_guesses([lambda: np.eye(starts.k, 1).repeat(len(starts.data), axis=1)])
    else:
        first = starts.fresh(restarts or max(_afford(starts, starts.states.joint.restarts), 1))
    leader = Leader.of(race(starts.states, first, stopping))

    challenge = _SPLIT_AND_MERGE if isinstance(starts, Partitions) else _OWN_MOVES
    tries, work = challenge.tries, challenge.work
    while tries and work > 0 and leader.status == CONVERGED:
        if (proposed := challenge.propose(starts, leader)) is None:
            break
        bar = leader.value + challenge.margin
        rivals, tries = race(starts.states, proposed, stopping, bar), tries - 1
        work -= rivals.iterations.sum() * (starts.states.ascent.work + _OVERHEAD)
        if standings(rivals).max() > bar:
            leader, tries = leader.beaten_by(rivals), challenge.tries
    return leader


def _afford(starts: Starts, usual: int) -> int:
    """As many of the usual number of starts or moves as the problem's cost allows."""
    return round(usual * min(max(COSTLY / starts.states.ascent.work, 0.2), 1.0))


def _has_majority(leader: Leader, least: int) -> bool:
    """Whether most of the starts, and more than `least`, ended where the leader did."""
    agreed = np.abs(leader.opening.value - leader.value) < AGREEMENT
    return not leader.moves and int(np.count_nonzero(agreed)) > max(least, len(agreed) / 2)


def _split_and_merge(starts: Partitions, leader: Leader) -> Array | None:
    if starts.k == 1:
        return None
    q = starts.states.sweep.marginals(leader.beliefs)[0] / starts.weights
    # Two distinct components on which most starts agree leave nothing for a move to find.
    if starts.k == 2 and _has_majority(leader, 5) and q.max(axis=0).mean() > 0.97:
        return None
    return starts.from_guesses(moves.propose(starts, q, _afford(starts, max(12, 3 * starts.k))))


def _own_moves(starts: Starts, leader: Leader) -> Array | None:
    if _has_majority(leader, 3):
        return None
    count = max(_afford(starts, 8), 2)
    points = starts.states.joint.rivals(leader.beliefs, starts.data, count, starts.rng)
    return None if points is None else starts.from_points(points)


_SPLIT_AND_MERGE = Challenge(_split_and_merge, AGREEMENT / 10, tries=1, work=math.inf)
_OWN_MOVES = Challenge(_own_moves, 10 * AGREEMENT, tries=2, work=5e9)
