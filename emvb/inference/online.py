"""Online EM and stochastic VB: many short steps on random batches, in place of full passes.

    θ ← (1 − ρ_t) θ + ρ_t M(a batch, weighted to stand for all the rows),    ρ_t = (t + 1)^(−0.6)

Under VB, θ holds the posterior's own parameters; for Dirichlet and gamma blocks this is the natural
gradient step of Hoffman, Blei, Wang and Paisley (2013). The later half of the steps is averaged.
One full E and M step follows, which removes most of what bias and noise are left.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.inference.em import Ascent
from emvb.inference.loop import CONVERGED, MAX_ITER, Stopping
from emvb.inference.optimum import Optimum
from emvb.inference.search import climb
from emvb.inference.states import States
from emvb.inference.subsamples import standing_for
from emvb.inference.sweep import Sweep
from emvb.priors.block import off_the_edge

#: The default number of steps, and the most that the last full step may gain for each observation.
STEPS, TOL = 200, 1e-4
_FORGETTING = 0.6
#: Streamed rows are drawn for this many cells' worth of batches at a time, since that takes a pass.
_POOL_CELLS = 2**22


def fit(
    ascent: Ascent,
    first: Callable[[Ascent], Optimum],
    rows: int,
    stopping: Stopping,
    rng: Rng,
) -> Optimum:
    """`max_iter` steps on batches of about so many `rows`, from the `first` optimum of a sample."""
    whole, joint = ascent.sweep, ascent.sweep.joint
    start = first(ascent.on(next(_batches(whole, max(rows, joint.search_rows), rng))))
    steps = (States(ascent.on(batch)) for batch in _batches(whole, rows, rng))
    states = next(steps)
    opening = theta = states.start(off_the_edge(joint.blocks, start.beliefs))[:, : states.size]
    mean, history = theta.copy(), []
    for t, states in zip(range(stopping.max_iter), steps, strict=False):
        value, _, following = states.step(states.pack(states.unpack(theta)))
        # A batch that leaves a component nothing to learn from is passed over.
        if np.isfinite(following := following[:, : states.size]).all():
            theta = theta + (t + 2) ** -_FORGETTING * (following - theta)
        mean += (theta - mean) / max(t + 1 - stopping.max_iter // 2, 1)
        history.append((t + 1, value[0]))
        if stopping.watch:
            stopping.watch.offer(states, mean[0], np.nan, t + 1)

    def finished(state: Array) -> Optimum:
        return climb(ascent, states.unpack(state), Stopping(1, 0.0, accelerate=False))

    last = finished(mean)
    settled = np.ptp(last.history[:, 1]) <= stopping.tol * whole.data.n
    # Batches that say nothing of some parameter, such as a rare level's, can lead θ astray.
    if not settled and not (unmoved := finished(opening)).value <= last.value:
        last = unmoved
    return replace(
        last,
        start=start.start,
        status=CONVERGED if settled and last.status == MAX_ITER else last.status,
        iterations=len(history) + last.iterations,
        history=np.array([*history, (len(history) + 1, last.value)]),
        tally=start.tally,
    )


def _batches(sweep: Sweep, rows: int, rng: Rng) -> Iterator[Data]:
    data, pick = sweep.data, sweep.joint.subsample
    pooled = max(rows, _POOL_CELLS // len(data.columns))
    while True:
        pool = data.subsample(pick, pooled, rng) if data.streamed else data
        for _ in range(max(len(pool) // rows, 1)):
            yield standing_for(pick(pool, rows, rng) if rows < len(pool) else pool, data)
