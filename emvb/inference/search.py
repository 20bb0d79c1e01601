"""The search for the best optimum: race many starts, then try to improve on the winner."""

from dataclasses import dataclass, replace

import numpy as np

from emvb.arrays import Array, Rng
from emvb.inference import moves
from emvb.inference.em import Ascent
from emvb.inference.loop import CONVERGED, DEGENERATE, RUNNING, Runs, Stopping
from emvb.inference.race import AGREEMENT, race, standings, winner
from emvb.inference.starts import Partitions, Starts
from emvb.inference.states import States
from emvb.inference.sweep import Sweep
from emvb.joint import Joint
from emvb.priors import Beliefs
from emvb.priors.block import off_the_edge, permuted
from emvb.protocols import EXACT, UNUSED, Q, Shard

_FINALISTS = 2
_STRANGERS = 200
_WIDER = 20
#: The nanoseconds for a model's own moves, and those that any step takes.
_MOVING, _CALL = 5e9, 2e5
#: Past this many nanoseconds for one E-step, there are fewer starts and moves.
_COSTLY = 3e6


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
        collapse: What was wrong with the first that was set aside.
    """

    tried: int
    agreed: int
    degenerate: int
    moves: int
    rows: int
    collapse: str = ""


@dataclass(frozen=True, eq=False)
class Optimum:
    """The winning run, with its components in the standard order.

    Attributes:
        memory: What its last local step left, unless the order had to change.
        draws: For Monte Carlo EM, the draws in its last E-step.
    """

    beliefs: Beliefs
    start: Beliefs
    value: float
    counts: Array
    status: str
    reason: str
    iterations: int
    history: Array
    tally: Tally
    memory: Array | None = None
    draws: int = 0


def climb(ascent: Ascent, beliefs: Beliefs, stopping: Stopping) -> Optimum:
    """One run from given beliefs."""
    states = States(ascent)
    runs = race(states, states.start(beliefs), stopping)
    return _optimum(runs, _tally(runs, runs, 0))


def search(
    ascent: Ascent, stopping: Stopping, restarts: int | None, rng: Rng, *, grow: bool = False
) -> Optimum:
    """The best non-degenerate optimum from fresh starts or, if `grow`, by splitting."""
    if restarts != 1 and (guide := _cheaper(ascent)):
        found = search(guide, Stopping(200, 1e-2, watch=stopping.watch), restarts, rng)
        start = off_the_edge(ascent.sweep.joint.blocks, found.beliefs)
        return replace(climb(ascent, start, stopping), tally=found.tally)
    whole, joint, data = States(ascent), ascent.sweep.joint, ascent.sweep.data
    rows = joint.search_rows

    def sampled(favoured: Array | None = None, inflated: bool = False) -> States:
        sample = data.subsample(joint.subsample, rows, rng, favoured)
        if inflated:
            sample = replace(sample, weights=sample.frequencies() * data.n / sample.n)
        return States(replace(ascent, sweep=Sweep(joint, sample, ascent.sweep.threads)))

    def on_all_rows(states: Array) -> Array:
        return whole.pack(whole.unpack(states))

    alone = (restarts or joint.restarts) == 1
    # A model with one optimum starts on all its rows, since a sample would gain it nothing.
    is_large = len(data) > 1.5 * rows and (joint.has_labels or not alone)
    is_large |= data.glimpse is not data and not joint.pools_rows
    starts = Starts.of(sampled() if is_large else whole, rng)
    if alone and not grow:
        first = starts.fresh(1)
        stopping = replace(stopping, settled=joint.starts_at_optimum and not is_large)
        runs = race(whole, on_all_rows(first) if is_large else first, stopping)
        return _optimum(runs, _tally(runs, runs, 0))

    opening, best, accepted = _explore(starts, stopping, restarts, grow)
    if starts.states is not whole and standings(best).max() == -np.inf:
        # What collapses on a sample need not do so on all the rows.
        rows *= _WIDER
        starts = Starts.of(whole if data.glimpse is data else sampled(), rng)
        opening, best, accepted = _explore(starts, stopping, restarts, grow)
    if starts.states is whole:
        return _optimum(best, _tally(opening, best, accepted))

    finalists = [
        (runs.state[run], _tally(opening, runs, n, run))
        for runs, run, n in _finalists(best, opening, accepted)
    ]
    others = []
    # A sample can miss a rare cluster, or be too small to justify a component under a prior.
    if joint.has_labels and len(strangers := _strangers(whole, on_all_rows(finalists[0][0][None]))):
        others.append(sampled(strangers))
    if joint.has_labels and best.counts[winner(best)].min() < UNUSED:
        others.append(sampled(inflated=True))
    for states in others:
        opening, best, accepted = _explore(Starts.of(states, rng), stopping, restarts, grow)
        finalists.append((best.state[winner(best)], _tally(opening, best, accepted)))
    states_found, tallies = zip(*finalists, strict=True)
    resumed = off_the_edge(
        joint.blocks, whole.unpack(np.array([s[: whole.size] for s in states_found]))
    )
    final = race(whole, whole.pack(resumed), stopping)
    level = np.abs(final.value - final.value[winner(final)]) < AGREEMENT
    return _optimum(final, tallies[int(np.argmax(level))])


def _cheaper(ascent: Ascent) -> Ascent | None:
    """A restricted E-step to search with, if the exact one is costly and there are many optima."""
    joint = ascent.sweep.joint
    if ascent.q.family != EXACT or joint.has_labels or joint.restarts == 1:
        return None
    if ascent.work < 10 * _COSTLY or not joint.restricted:
        return None
    guide = replace(ascent, q=Q(joint.restricted[0]))
    return guide if guide.work < ascent.work / 5 else None


def _effort(states: States) -> float:
    """The share of the usual number of starts and moves that the problem's cost allows."""
    return min(max(_COSTLY / states.ascent.work, 0.2), 1.0)


def _explore(
    starts: Starts, stopping: Stopping, restarts: int | None, grow: bool
) -> tuple[Runs, Runs, int]:
    """The race of the starts, the race that holds the final winner, and the moves between them."""
    k = starts.k
    if grow and isinstance(starts, Partitions):
        first = starts.from_guesses([lambda: np.eye(k, 1).repeat(len(starts.data), axis=1)])
    else:
        usual = round(starts.states.joint.restarts * _effort(starts.states))
        first = starts.fresh(restarts or max(usual, 1))
    opening = race(starts.states, first, stopping)
    if not isinstance(starts, Partitions):
        return opening, *_challenge(opening, starts, stopping)
    return opening, *_improve(opening, starts, stopping)


def _strangers(states: States, state: Array) -> Array:
    """The worst-fitting rows, if they fit far worse than the tails of the model would explain."""
    infer = states.joint.local_step(states.unpack(state))

    def worst(shard: Shard) -> tuple[Array, Array, float]:
        scores = infer(shard).normalisers[0, : shard.size]
        rows = np.argpartition(scores, min(_STRANGERS, shard.size - 1))[:_STRANGERS]
        return (
            rows + shard.origin + shard.span.rows.start,
            scores[rows],
            np.quantile(scores[:2000], 0.01),
        )

    rows, scores, lows = zip(*states.sweep.map(worst), strict=True)
    score, index = np.concatenate(scores), np.concatenate(rows)
    order = np.argsort(score, kind="stable")[:_STRANGERS]
    # The worst of n Gaussian rows is about ln n below the usual low, and few are twice that.
    strange = order[score[order] < np.median(lows) - 2 * np.log(len(states.sweep.data))]
    return index[strange] if len(strange) >= 5 else index[:0]


def _improve(runs: Runs, starts: Partitions, stopping: Stopping) -> tuple[Runs, int]:
    """Race split-and-merge moves from the winner, for as long as one of them beats it."""
    states, accepted = runs.states, 0
    k, blocks = states.joint.k, states.joint.blocks.values()
    may_empty = any(block.role.uses_prior for block in blocks)
    while k > 1 and runs.status[best := winner(runs)] == CONVERGED:
        q = states.sweep.marginals(states.unpack(runs.state[[best]]))[0] / starts.weights
        if not accepted and _is_settled(runs, best, q):
            break
        guesses = moves.propose(starts, q, round(max(12, 3 * k) * _effort(states)), may_empty)
        bar = runs.value[best] + AGREEMENT / 10
        rivals = race(states, starts.from_guesses(guesses), stopping, bar)
        if standings(rivals).max() <= bar:
            break
        runs, accepted = rivals, accepted + 1
    return runs, accepted


def _challenge(runs: Runs, starts: Starts, stopping: Stopping) -> tuple[Runs, int]:
    """Race the model's own moves from the winner, until two rounds in a row fail to beat it."""
    states, accepted, failures = runs.states, 0, 0
    count, work = max(round(8 * _effort(states)), 2), _MOVING
    while failures < 2 and work > 0 and runs.status[best := winner(runs)] == CONVERGED:
        agreed = np.abs(runs.value - runs.value[best]) < AGREEMENT
        if not accepted and agreed.sum() > max(3, len(agreed) / 2):
            break
        leader = states.unpack(runs.state[[best]])
        if (points := states.joint.rivals(leader, starts.data, count, starts.rng)) is None:
            break
        bar = runs.value[best] + 10 * AGREEMENT
        rivals, failures = race(states, starts.from_points(points), stopping, bar), failures + 1
        work -= rivals.iterations.sum() * (states.ascent.work + _CALL)
        if standings(rivals).max() > bar:
            runs, accepted, failures = rivals, accepted + 1, 0
    return runs, accepted


def _is_settled(runs: Runs, best: int, q: Array) -> bool:
    """Whether most starts agree on two distinct components, so that moves are a waste of time."""
    agreed = np.abs(runs.value - runs.value[best]) < AGREEMENT
    distinct = q.max(axis=0).mean() > 0.97
    return bool(len(q) == 2 and distinct and agreed.sum() > max(5, len(agreed) / 2))


def _finalists(best: Runs, opening: Runs, accepted: int) -> list[tuple[Runs, int, int]]:
    """(race, run, moves) for the sample's winner, and for optima that more rows might prefer."""
    chosen, standing = [(best, winner(best), accepted)], standings(opening)
    for run in np.argsort(-standing):
        values = np.array([runs.value[each] for runs, each, _ in chosen])
        distinct = np.abs(values - standing[run]).min() > 10 * AGREEMENT
        close = standing[run] > values[0] - 10 and opening.status[run] != RUNNING
        if distinct and close and len(chosen) <= _FINALISTS:
            chosen.append((opening, int(run), 0))
    return chosen


def _tally(opening: Runs, best: Runs, accepted: int, run: int | None = None) -> Tally:
    """How the `opening` starts fared against a run of `best`, by default its winner."""
    value = best.value[winner(best) if run is None else run]
    agreed = np.abs(standings(opening) - value) < AGREEMENT
    reasons, rows = opening.reasons[opening.status == DEGENERATE], len(best.states.sweep.data)
    return Tally(len(agreed), int(agreed.sum()), len(reasons), accepted, rows, *reasons[:1])


def _optimum(runs: Runs, tally: Tally) -> Optimum:
    run, states = winner(runs), runs.states
    beliefs, start = (states.unpack(s[run : run + 1].copy()) for s in (runs.state, runs.starts))
    found = Optimum(
        beliefs=beliefs,
        start=start,
        value=float(runs.value[run]),
        counts=runs.counts[run],
        status=runs.status[run],
        reason=runs.reasons[run],
        iterations=int(runs.iterations[run]),
        history=runs.history(run),
        tally=tally,
        memory=runs.following[run : run + 1, states.size :].copy(),
    )
    return in_order(states.joint, found)


def in_order(joint: Joint, found: Optimum) -> Optimum:
    """The standard one of an optimum's symmetric copies."""
    standard = joint.canonical(found.beliefs)
    order = joint.order(standard)
    if standard is found.beliefs and (order == np.arange(joint.k)).all():
        return found
    return replace(
        found,
        beliefs=permuted(joint.blocks, standard, order),
        start=permuted(joint.blocks, found.start, order),
        counts=found.counts[order[0]] if joint.k > 1 else found.counts,
        memory=None,
    )
