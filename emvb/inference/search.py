"""The way to the best optimum: from one start or many, on all the rows or on samples of them."""

from dataclasses import replace

from emvb.arrays import Rng
from emvb.inference import subsamples
from emvb.inference.em import Ascent
from emvb.inference.explore import COSTLY, explore
from emvb.inference.loop import Stopping
from emvb.inference.optimum import Leader, Optimum
from emvb.inference.race import race
from emvb.inference.starts import Starts
from emvb.inference.states import States
from emvb.inference.sweep import Streamed
from emvb.priors import Beliefs
from emvb.priors.block import off_the_edge
from emvb.protocols import EXACT, Q

#: For a search whose optimum is only the start of something else.
ROUGH = Stopping(200, 1e-2)


def climb(ascent: Ascent, beliefs: Beliefs, stopping: Stopping) -> Optimum:
    """One run from given beliefs."""
    states = States(ascent)
    return Leader.of(race(states, states.start(beliefs), stopping)).optimum()


def search(
    ascent: Ascent, stopping: Stopping, restarts: int | None, rng: Rng, *, grow: bool = False
) -> Optimum:
    """The best non-degenerate optimum from fresh starts or, if `grow`, by splitting."""
    whole, joint = States(ascent), ascent.sweep.joint
    if (restarts or joint.restarts) == 1 and not grow:
        return _from_one_start(whole, stopping, rng)
    if restarts != 1 and (guide := _cheaper(ascent)):
        found = search(guide, replace(ROUGH, watch=stopping.watch), restarts, rng)
        start = off_the_edge(joint.blocks, found.beliefs)
        return replace(climb(ascent, start, stopping), tally=found.tally)

    def best_on(states: States) -> Leader:
        return explore(Starts.of(states, rng), stopping, restarts, grow)

    if isinstance(whole.sweep, Streamed) or _has_many_rows(whole):
        return subsamples.search(whole, best_on, stopping, rng)
    return best_on(whole).optimum()


def _from_one_start(whole: States, stopping: Stopping, rng: Rng) -> Optimum:
    # A model with one optimum starts on all its rows, since a sample would gain it nothing.
    if isinstance(whole.sweep, Streamed) or (whole.joint.has_labels and _has_many_rows(whole)):
        sample = subsamples.sample(whole, whole.joint.search_rows, rng)
        start = whole.pack(whole.unpack(Starts.of(sample, rng).fresh(1)))
    else:
        start = Starts.of(whole, rng).fresh(1)
        stopping = replace(stopping, settled=whole.joint.starts_at_optimum)
    return Leader.of(race(whole, start, stopping)).optimum()


def _has_many_rows(states: States) -> bool:
    return len(states.sweep.data) > 1.5 * states.joint.search_rows


def _cheaper(ascent: Ascent) -> Ascent | None:
    """A restricted E-step to search with, if the exact one is costly and there are many optima."""
    joint = ascent.sweep.joint
    if ascent.q.family != EXACT or joint.has_labels or joint.restarts == 1:
        return None
    if ascent.work < 10 * COSTLY or not joint.restricted:
        return None
    guide = replace(ascent, q=Q(joint.restricted[0]))
    return guide if guide.work < ascent.work / 5 else None
