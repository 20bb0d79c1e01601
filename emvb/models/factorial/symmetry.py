"""The M! k!^M relabellings of chains and states, which change neither prior nor likelihood."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import linear_sum_assignment

from emvb.arrays import Array
from emvb.models.factorial.design import Design
from emvb.priors import Beliefs, Block, Point, Role
from emvb.priors.matrix_normal import MatrixNormal


@dataclass(frozen=True, eq=False)
class Symmetry:
    """A relabelling is `chains` (batch, M) and `states` (batch, M, k): what goes in each place."""

    design: Design
    blocks: Mapping[str, Block]

    @cached_property
    def _allowed(self) -> tuple[bool, bool]:
        """Whether chains, and whether states, can swap places without changing a fixed block."""
        held = {n: b.guess[0] for n, b in self.blocks.items() if b.role is Role.FIXED}
        if "coefficients" in held:
            return False, False
        own, k = [held[name] for name in ("initial", "transitions") if name in held], self.design.k
        # A swap and a rotation generate every order.
        orders = np.array([1, 0, *range(2, k)]), np.roll(np.arange(k), 1)
        chains = all(np.allclose(value, value[0], 1e-12, 0) for value in own)
        states = all(
            np.allclose(value, value[:, *np.ix_(*[order] * (value.ndim - 1))], 1e-12, 0)
            for value in own
            for order in orders
        )
        return chains, states

    @property
    def log_copies(self) -> float:
        (chains, states), count = self._allowed, self.design.chains
        return chains * math.lgamma(count + 1) + states * count * math.lgamma(self.design.k + 1)

    def _effects(self, beliefs: Beliefs) -> Array:
        """(batch, M, k, d) in units of the columns' standard deviations."""
        unit = self.blocks["coefficients"].unit
        return np.nan_to_num(self.design.effects(beliefs["coefficients"].mean) / unit)

    def standard(self, beliefs: Beliefs) -> Beliefs:
        """Chains from the largest effect to the least, and their states from low to high.

        The columns count 1, 1/2, 1/3, ... times, so that tidy designs do not tie.
        """
        effects = self._effects(beliefs)
        weights = 1 / np.arange(1, effects.shape[-1] + 1)
        sizes, heights = np.square(effects).sum(axis=2) @ weights, effects @ weights
        chains = np.argsort(-sizes * self._allowed[0], kind="stable")
        states = np.argsort(heights * self._allowed[1], kind="stable")
        return self._relabel(beliefs, chains, np.take_along_axis(states, chains[..., None], 1))

    def nearest(self, beliefs: Beliefs, pivot: Beliefs) -> Beliefs:
        """The copies whose effects are closest to those of a batch of one."""
        effects, target = self._effects(beliefs), self._effects(pivot)[0]
        # (batch, place, chain, the place's state, the chain's state)
        overlaps = np.einsum("pid,bcjd->bpcij", target, effects)
        states = _best_orders(overlaps, self._allowed[1])
        matches = np.take_along_axis(overlaps, states[..., None], axis=4).sum(axis=(3, 4))
        chains = _best_orders(matches, self._allowed[0])
        states = np.take_along_axis(states, chains[..., None, None], axis=2)[:, :, 0]
        return self._relabel(beliefs, chains, states)

    def _relabel(self, beliefs: Beliefs, chains: Array, states: Array) -> Beliefs:
        design, members = self.design, np.arange(len(chains))[:, None, None]
        sources = (chains[..., None] * design.k + states).reshape(len(chains), -1)
        if (sources == np.arange(sources.shape[1])).all():
            return beliefs
        # Whole numbers, as every relabelling of treatment contrasts is.
        change = np.round(design.contrasts @ design.features.T[sources])
        old = beliefs["coefficients"]
        new: Point | MatrixNormal = Point(change @ old.mean)
        if isinstance(old, MatrixNormal):
            undo = np.round(np.linalg.inv(change))
            new = MatrixNormal(new.mean, undo.mT @ old.gram @ undo)
        starts = members, chains[..., None], states
        moves = (*(index[..., None] for index in starts), states[:, :, None])
        return beliefs | {
            "initial": beliefs["initial"].map(lambda array: array[starts]),
            "transitions": beliefs["transitions"].map(lambda array: array[moves]),
            "coefficients": new,
        }


def _best_orders(scores: Array, allowed: bool) -> Array:
    """For each square table (..., n, n), the column for each row that gives the greatest sum."""
    if not allowed:
        return np.broadcast_to(np.arange(scores.shape[-1]), scores.shape[:-1])
    orders = scores.argmax(axis=-1)
    clashes = (np.sort(orders) != np.arange(scores.shape[-1])).any(axis=-1)
    for index in zip(*np.nonzero(clashes), strict=True):
        orders[index] = linear_sum_assignment(scores[index], maximize=True)[1]
    return orders
