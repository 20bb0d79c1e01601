"""Monte Carlo EM: the same two half steps, with draws of z in place of q(z).

Several replicates draw side by side, and θ moves to the mean of their M-steps. Their spread shows
how much of the movement is noise. By Fisher's identity, slope · step is a rise in ln p(x; θ), so
both movement and noise are measured in nats. When noise is all that is left, the draws double.
"""

from dataclasses import replace

import numpy as np

from emvb.arrays import Array, Rng
from emvb.inference.em import Ascent
from emvb.inference.loop import CONVERGED, FAILED, MAX_ITER, Stopping, outcome
from emvb.inference.optimum import Optimum, Tally
from emvb.inference.states import States
from emvb.priors import Beliefs
from emvb.priors.supports import flatten
from emvb.protocols import DRAWS, Q

REPLICATES = 4
FIRST_DRAWS = 4
#: Iterations are judged, and at the end averaged, this many at a time.
WINDOW = 10
#: θ is still climbing if a window's rise is this many times what noise would give.
_CLIMBING = 3.0
#: A slow climb is assumed to last this many more iterations.
_HORIZON = 50


def climb(ascent: Ascent, start: Beliefs, stopping: Stopping, work: float, rng: Rng) -> Optimum:
    """Iterate until noise and remaining rise are both below `tol`, or `work` nanoseconds pass."""
    states = States(replace(ascent, q=Q(DRAWS, FIRST_DRAWS)))
    joint, memory = states.joint, states.sweep.blank_memory(REPLICATES, states.ascent.q)
    theta = states.pack(start)[:, : states.size]
    draws, status, history = FIRST_DRAWS, MAX_ITER, list[tuple[int, float]]()
    window: list[tuple[Array, Array, Array]] = []
    counts = np.full((1, joint.k), np.nan)
    while len(history) < stopping.max_iter and work > 0:
        ascent = replace(ascent, q=Q(DRAWS, draws, int(rng.integers(2**62))))
        points = states.unpack(theta.repeat(REPLICATES, axis=0))
        expectation = ascent.e_step(points, memory)
        following = states.pack(ascent.m_step(expectation.statistics, points))[:, : states.size]
        if not np.isfinite([following.sum(), *expectation.value]).all():
            status = FAILED
            break
        slopes = [
            flatten(joint.gradient(name, expectation.statistics, points))
            if name in joint.free
            else np.zeros((REPLICATES, block.guess.size))
            for name, block in joint.blocks.items()
        ]
        slope = np.nan_to_num(np.concatenate(slopes, axis=1), posinf=0, neginf=0)
        window.append((slope, following - theta, following))
        theta, counts = following.mean(axis=0)[None], expectation.counts.mean(axis=0)[None]
        history.append((len(history) + 1, float(expectation.value.mean())))
        if stopping.watch:
            stopping.watch.offer(states, theta[0], np.nan, len(history))
        work -= REPLICATES * ascent.work
        if len(window) < WINDOW:
            continue
        slope, step, results = np.mean(window, axis=0)
        rise, noise, window = *_rise_and_noise(slope, step), []
        if max(_HORIZON * rise, WINDOW * noise) < stopping.tol:
            theta, status = results.mean(axis=0)[None], CONVERGED
            break
        # Fewer than a window of the doubled draws could not be judged.
        affordable = work > 2 * WINDOW * REPLICATES * ascent.work
        draws *= 2 if rise <= _CLIMBING * noise and affordable else 1
    status, reason = outcome(status, states.diagnose(theta, counts)[0])
    found = Optimum(
        beliefs=states.unpack(theta),
        start=start,
        value=history[-1][1] if history else np.nan,
        counts=counts[0],
        status=status,
        reason=reason,
        iterations=len(history),
        history=np.array(history).reshape(-1, 2),
        tally=Tally(1, 1, 0, 0, len(states.sweep.data)),
        memory=memory[:1],
        draws=REPLICATES * draws,
    )
    return found.in_order(joint)


def _rise_and_noise(slopes: Array, steps: Array) -> tuple[float, float]:
    """The mean slope · the mean step, and the part of that which the replicates' spread gives."""
    slope, step = slopes.mean(axis=0), steps.mean(axis=0)
    spread = ((slopes - slope) * (steps - step)).sum() / (REPLICATES * (REPLICATES - 1))
    return abs(float(slope @ step)), abs(float(spread))
