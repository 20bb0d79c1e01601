"""The M-step: Newton's method on Q, for a batch of runs, from its gradient alone.

Q's Hessian usually falls into small blocks, such as one for each component. One nudge to a
coordinate of every block at once then gives a column of each.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from emvb.arrays import Array, Rng
from emvb.ppl.user.structure import connected, places

#: (points, which run each belongs to) to values and gradients.
type Objective = Callable[[Array, Array], tuple[Array, Array]]

_NUDGE = 1e-6
#: Gains, in nats, below which a step is not worth checking, and not worth taking.
_SURE, _NEGLIGIBLE = 1e-8, 1e-14
#: The most units that a first step may go. Each full step doubles it.
_REACH = 2.0
#: A run that has not yet found a way up may try this many more, ever shorter, steps.
_RETREATS = 20


@dataclass(frozen=True, eq=False)
class Newton:
    """
    Attributes:
        units: (size,) a large change in each coordinate.
        cells: Each coordinate's block of the Hessian, and its place in that.
        ceiling: A run stays where it is once its curvature along any coordinate passes this.
    """

    units: Array
    cells: tuple[Array, Array]
    ceiling: Array | float = np.inf

    @classmethod
    def dense(cls, units: Array) -> "Newton":
        """For a Hessian that is one block."""
        return cls(units, (np.zeros(len(units), dtype=int), np.arange(len(units))))

    @classmethod
    def around(cls, objective: Objective, centre: Array, units: Array, rng: Rng) -> "Newton":
        """Find the blocks near a point. A wrong guess would only slow the steps down."""
        size = len(centre)
        points = centre + units * (
            0.1 * rng.standard_normal(size) + 0.1 * np.eye(size + 1, size, -1)
        )
        slopes = objective(points, np.zeros(size + 1, dtype=int))[1]
        changed = ~(np.abs(slopes[1:] - slopes[0]) <= 1e-11 * np.abs(slopes[0]))
        blocks = connected(size, [np.argwhere(changed)])
        return cls(units, (blocks, places(blocks)))

    def joined(self, other: "Newton") -> "Newton":
        """With blocks that hold those of both."""
        own = [
            np.unique(each.cells[0], return_index=True)[1][each.cells[0]] for each in (self, other)
        ]
        blocks = connected(len(self.units), [np.column_stack([np.arange(len(self.units)), *own])])
        return replace(self, cells=(blocks, places(blocks)))

    def curvature(self, objective: Objective, u: Array, runs: Array) -> tuple[Array, Array, Array]:
        """The value, the gradient, and minus the Hessian (runs, blocks, d, d), in `units`."""
        (blocks, own), depth = self.cells, self.cells[1].max() + 1
        moved = u + np.maximum(_NUDGE * self.units, 1e-11 * np.abs(u))
        points = np.where(own == np.arange(-1, depth)[:, None], moved[:, None], u[:, None])
        values, slopes = objective(points.reshape(-1, u.shape[1]), runs.repeat(depth + 1))
        slopes = slopes.reshape(points.shape) * self.units
        nudges, bends = (
            np.ones((len(u), blocks.max() + 1, depth)),
            np.zeros((len(u), blocks.max() + 1, depth, depth)),
        )
        nudges[:, blocks, own] = (moved - u) / self.units
        bends[:, blocks, own] = (slopes[:, :1] - slopes[:, 1:]).mT
        bends = np.nan_to_num(bends / nudges[:, :, None], posinf=0, neginf=0)
        return values[:: depth + 1], slopes[:, 0], (bends + bends.mT) / 2

    def diagonal(self, curvature: Array) -> Array:
        return curvature[:, self.cells[0], self.cells[1], self.cells[1]]

    def _directions(self, curvature: Array) -> tuple[Array, Array]:
        """Conjugate directions as columns, and the size of the curvature along each."""
        spread = np.sqrt(np.abs(np.einsum("...ii->...i", curvature)))
        scales = 1 / np.maximum(spread, 1e-7 * spread.max(axis=-1, keepdims=True) + 1e-100)
        sizes, axes = np.linalg.eigh(curvature * scales[..., None] * scales[..., None, :])
        axes = axes * scales[..., None]
        lengths = np.abs(axes).max(axis=-2)
        return axes / lengths[..., None, :], np.abs(sizes) / lengths**2

    def _step(self, slope: Array, axes: Array, sizes: Array, reach: Array) -> tuple[Array, Array]:
        """Newton's step, uphill and within reach in every direction; and its promised gain."""
        padded = np.zeros(sizes.shape)
        padded[:, *self.cells] = np.nan_to_num(slope, posinf=0, neginf=0)
        along, limit = (padded[..., None, :] @ axes)[..., 0, :], reach[:, None, None]
        moves = np.clip(along / (sizes + 1e-300), -limit, limit)
        # This leaves a probability that has all but vanished where it is, short of underflow.
        moves = np.where((along * moves > _NEGLIGIBLE) | (np.abs(moves) < 1e-3), moves, 0)
        return (axes @ moves[..., None])[:, *self.cells, 0], (along * moves).sum(axis=(1, 2)) / 2

    def climb(self, objective: Objective, start: Array, limit: int, roughly: bool = True) -> Array:
        """The maximum from each start, or the highest point after so many steps.

        If only `roughly`, the last curvature serves for as long as the gains fall fast.
        """
        u, runs = start.copy(), np.arange(len(start))
        value, slope, curvature = self.curvature(objective, u, runs)
        axes, sizes = self._directions(curvature)
        reach, promised = np.full(len(u), _REACH), np.full(len(u), np.inf)
        is_moderate = (np.abs(self.diagonal(curvature)) < self.ceiling).all(axis=1)
        is_sound = np.isfinite(value) & is_moderate
        moved, runs = np.zeros(len(u), dtype=bool), runs[is_sound]
        for turn in range(limit + _RETREATS):
            step, gain = self._step(slope[runs], axes[runs], sizes[runs], reach[runs])
            if (
                stale := moved[runs] & (gain > roughly * np.maximum(_SURE, 0.01 * promised[runs]))
            ).any():
                own = runs[stale]
                axes[own], sizes[own] = self._directions(self.curvature(objective, u[own], own)[2])
                step, gain = self._step(slope[runs], axes[runs], sizes[runs], reach[runs])
            lengths = np.abs(step).max(axis=1)
            sure = (gain < _SURE) & (lengths < 1e-3) & (reach[runs] >= _REACH)
            u[runs[sure]] += self.units * step[sure]
            going = ~sure & (gain > 1e-15 * (1 + np.abs(value[runs])))
            going &= (turn < limit) | (u[runs] == start[runs]).all(axis=1)
            if not going.any():
                break
            runs, step, lengths = runs[going], step[going], lengths[going]
            promised[runs] = gain[going]
            trials = u[runs] + self.units * step
            heights, slopes = objective(trials, runs)
            moved[runs] = rose = heights >= value[runs]
            own = runs[rose]
            u[own], value[own], slope[own] = trials[rose], heights[rose], slopes[rose] * self.units
            reach[runs] = np.where(
                rose, np.maximum(reach[runs], 2 * lengths), np.minimum(reach[runs], lengths) / 4
            )
        return u
