"""The copies of an optimum that no permutation of axes makes, which the evidence must count.

They come from relabelling a Bernoulli variable, whose p turns to 1 − p; from components whose
parameters have separate names; and from changes of sign.
"""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.inference.em import Ascent
from emvb.inference.loop import Runs, Stopping
from emvb.inference.race import standings
from emvb.inference.states import States
from emvb.inference.sweep import Sweep
from emvb.ppl.user import search
from emvb.ppl.user.analysis import Analysis
from emvb.ppl.user.blocks import Blocks
from emvb.ppl.user.coordinates import Coordinates
from emvb.ppl.user.integrating import Integration
from emvb.ppl.user.labels import Labels
from emvb.ppl.user.pilot import FEW
from emvb.ppl.user.scores import Theta
from emvb.ppl.user.symmetry import Symmetry, unchanged
from emvb.priors import Beliefs
from emvb.priors.block import permuted, take
from emvb.priors.supports import Real

#: A copy that is this many nats below the best is left out.
_NEGLIGIBLE = 20.0
#: Without labels to permute, so many random starts are trusted to find up to so many copies.
_TRIES, _FINDABLE = 24, 2
_SAME = 0.03
#: Relabellings are listed for up to this many components.
_LISTED = 4


def find(joint: Blocks, best: Beliefs, data: Data, rng: Rng) -> list[Beliefs] | None:
    """The other copies, or None if there may be more of them than were found."""
    analysis, coordinates, theta = joint.analysis, joint.coordinates, joint.theta(best)
    flips = _reflections(joint.symmetry)
    hidden = analysis.labels[joint.k > 1 :]
    tries = [coordinates.of(list(map(np.multiply, theta, flip))) for flip in flips]
    tries += [_relabellings(analysis, coordinates, labels, theta) for labels in hidden]
    if not (analysis.sites.count or analysis.is_lifted):
        count = _TRIES if joint.size <= FEW else _TRIES // 3
        tries.append(search.starts(analysis, coordinates, count, rng))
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
    is_listed = kinds == 1 and all(labels.k <= _LISTED for labels in hidden)
    if len(kept) > (1 if kinds else _FINDABLE) and not is_listed:
        return None
    return [take(ends, np.array([run])) for run in kept[1:]]


def _relabellings(
    analysis: Analysis, coordinates: Coordinates, labels: Labels, theta: Theta
) -> Array:
    """M-steps from the posterior at one θ, with the labels renamed in each way, or by one swap."""
    assert analysis.exact
    k, q = labels.k, analysis.exact.infer(theta)[1]
    orders = list(permutations(range(k)))[1:] if k <= _LISTED else [(1, 0, *range(2, k))]
    if isinstance(analysis.exact, Integration):
        return analysis.nearby(4 * len(orders) + 4, 1.0, np.random.default_rng(0))
    leanings = np.zeros((len(orders), analysis.sites.radices.max(), analysis.sites.count))
    leanings[:, :k, labels.own] = np.log(labels.chances(q)[0] + 1e-30)[np.array(orders)]
    return search.maximised(analysis, coordinates, leanings)


def _reflections(symmetry: Symmetry) -> list[list[Array]]:
    """Each change of sign, of a parameter or of one of its rows or columns, that leaves the
    likelihood as it is: as multipliers for θ."""
    analysis = symmetry.analysis

    def signs(shape: tuple[int, ...]) -> Iterator[Array]:
        yield -np.ones(shape)
        for axis, length in enumerate(shape):
            for index in range(length if 1 < length <= 10 else 0):
                yield np.where(np.indices(shape)[axis] == index, -1.0, 1.0)

    felt = analysis.felt
    flips = [
        [own if other is variable else np.ones(()) for other in analysis.reading.parameters]
        for variable in felt
        if isinstance(variable.support, Real) and variable.node.size
        for own in signs(variable.node.shape)
    ]
    others = [list(map(np.multiply, symmetry.generic, flip)) for flip in flips]
    return [
        flips[i] for i in np.flatnonzero(unchanged(symmetry.likelihood, symmetry.generic, others))
    ]
