"""The copies of an optimum that no permutation of axes makes, which the evidence must count.

They come from relabelling a Bernoulli variable, whose p turns to 1 − p; from components whose
parameters have separate names; and from changes of sign.
"""

from typing import TYPE_CHECKING

import numpy as np

from emvb.arrays import Rng
from emvb.data import Data
from emvb.inference.em import Ascent
from emvb.inference.loop import Runs, Stopping
from emvb.inference.race import standings
from emvb.inference.states import States
from emvb.inference.sweep import Sweep
from emvb.ppl.user import search
from emvb.priors import Beliefs
from emvb.priors.block import permuted, take

if TYPE_CHECKING:
    from emvb.ppl.user.joint import UserJoint

#: A copy that is this many nats below the best is left out.
_NEGLIGIBLE = 20.0
#: Without labels to permute, so many random starts are trusted to find up to so many copies.
_TRIES, _FINDABLE = 24, 2
_SAME = 0.03


def find(joint: "UserJoint", best: Beliefs, data: Data, rng: Rng) -> list[Beliefs] | None:
    """The other copies, or None if there may be more of them than were found."""
    analysis, coordinates, theta = joint.analysis, joint.coordinates, joint.theta(best)
    flips = search.reflections(analysis)
    hidden = analysis.labels[joint.k > 1 :]
    tries = [coordinates.of(list(map(np.multiply, theta, flip))) for flip in flips]
    tries += [search.relabellings(analysis, coordinates, labels, theta) for labels in hidden]
    if not analysis.sites.count:
        tries.append(search.starts(analysis, coordinates, _TRIES, rng))
    if len(flips) > 1:
        return None
    if not tries:
        return []

    states = States(Ascent(Sweep(joint, data, 1)))
    starts = coordinates.theta(np.concatenate([coordinates.of(theta), *tries]))
    runs = Runs(states, states.pack(joint.points(starts)), Stopping(300, 1e-5))
    runs.complete()
    ends = states.unpack(runs.state)
    ends = permuted(joint.blocks, ends, joint.order(ends))
    places, heights = states.position(states.pack(ends)), standings(runs)
    kept = [0]
    for run in np.flatnonzero(heights > runs.value[0] - _NEGLIGIBLE):
        if np.abs(places[kept] - places[run]).max(axis=1).min() > _SAME:
            kept.append(int(run))
    kinds = len(hidden) + len(flips)
    is_listed = kinds == 1 and all(labels.k <= search.LISTED for labels in hidden)
    if len(kept) > (1 if kinds else _FINDABLE) and not is_listed:
        return None
    return [take(ends, np.array([run])) for run in kept[1:]]
