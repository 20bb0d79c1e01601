"""The search on large data: explore samples of the rows, then race their optima on all of them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.inference.loop import RUNNING, Stopping
from emvb.inference.optimum import Leader, Optimum
from emvb.inference.race import AGREEMENT, race, standings
from emvb.inference.states import States
from emvb.inference.sweep import Sweep
from emvb.priors import Beliefs
from emvb.priors.block import off_the_edge
from emvb.protocols import UNUSED, Shard

#: How many other optima of a sample go on with its best, and how many nats they may trail it.
_RUNNERS_UP, _TRAILING = 2, 10.0
#: How many of the worst-fitting rows are looked at for a cluster that the sample missed.
_STRANGERS = 200
#: How many times larger a second sample is, if the rows are streamed and every start collapsed.
_WIDER = 20


def sample(whole: States, rows: int, rng: Rng, favoured: Array | None = None) -> States:
    """The same map on about so many rows, and the `favoured` ones besides."""
    chosen = whole.sweep.data.subsample(whole.joint.subsample, rows, rng, favoured)
    return States(whole.ascent.on(chosen))


def search(
    whole: States, explore: Callable[[States], Leader], stopping: Stopping, rng: Rng
) -> Optimum:
    joint, data, rows = whole.joint, whole.sweep.data, whole.joint.search_rows
    leader = explore(sample(whole, rows, rng))
    if standings(leader.runs).max() == -np.inf:
        # What collapses on a sample need not do so on all the rows.
        if not data.streamed:
            return explore(whole).optimum()
        leader = explore(sample(whole, rows := _WIDER * rows, rng))

    others = []
    # A sample can miss a rare cluster, or be too small to justify a component under a prior.
    if joint.has_labels and len(strangers := _strangers(whole.sweep, leader.beliefs)):
        others.append(sample(whole, rows, rng, strangers))
    if joint.has_labels and leader.counts.min() < UNUSED:
        heavy = standing_for(data.subsample(joint.subsample, rows, rng), data)
        others.append(States(whole.ascent.on(heavy)))
    finalists = [*_with_runners_up(leader), *map(explore, others)]

    resumed = off_the_edge(joint.blocks, whole.unpack(np.array([f.theta for f in finalists])))
    final = Leader.of(race(whole, whole.pack(resumed), stopping))
    first_to_reach_it = int(np.argmax(np.abs(final.runs.value - final.value) < AGREEMENT))
    return replace(final.optimum(), tally=finalists[first_to_reach_it].tally)


def standing_for(rows: Data, data: Data) -> Data:
    """Some rows, weighted to count as much as all the data."""
    return replace(rows, weights=rows.frequencies() * data.n / rows.n)


def _with_runners_up(leader: Leader) -> list[Leader]:
    """The sample's best optimum, and others that more rows might prefer."""
    chosen, opening, standing = [leader], leader.opening, standings(leader.opening)
    for run in np.argsort(-standing):
        distinct = all(abs(each.value - standing[run]) > 10 * AGREEMENT for each in chosen)
        close = standing[run] > leader.value - _TRAILING and opening.status[run] != RUNNING
        if distinct and close and len(chosen) <= _RUNNERS_UP:
            chosen.append(Leader(opening, int(run), opening))
    return chosen


def _strangers(sweep: Sweep, beliefs: Beliefs) -> Array:
    """The worst-fitting rows, if they fit far worse than the tails of the model would explain."""
    infer = sweep.joint.local_step(beliefs)

    def worst(shard: Shard) -> tuple[Array, Array, float]:
        scores, first = infer(shard).normalisers[0, : shard.size], shard.span.rows.start
        rows = np.argpartition(scores, min(_STRANGERS, shard.size - 1))[:_STRANGERS]
        return shard.origin + first + rows, scores[rows], np.quantile(scores[:2000], 0.01)

    rows, scores, lows = zip(*sweep.map(worst), strict=True)
    score, index = np.concatenate(scores), np.concatenate(rows)
    order = np.argsort(score, kind="stable")[:_STRANGERS]
    # The worst of n Gaussian rows is about ln n below the usual low, and few are twice that.
    strange = order[score[order] < np.median(lows) - 2 * np.log(len(sweep.data))]
    return index[strange] if len(strange) >= 5 else index[:0]
