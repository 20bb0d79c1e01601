"""The exact E-step for independent blocks of continuous latent variables.

Newton's method finds each block's mode m and a root R of the inverse curvature there. The block's
settings are then m + R ε, for the nodes ε of a rule. If the terms are quadratic the block is
Gaussian, and d + 1 nodes with the right mean and covariance give Q exactly. Otherwise the rule is a
grid. Any discrete sites in a block are enumerated, with a mode for each combination.

Arrays are (batch, combinations, ..., blocks, d).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import helmert
from scipy.special import roots_hermitenorm

from emvb.arrays import Array, Rng
from emvb.kernels.linalg import whiten
from emvb.ppl.user.scores import Buckets, Expected, Scores, Theta
from emvb.ppl.user.structure import Structure, places
from emvb.priors import IMPOSSIBLE

#: The most numbers in one array of settings × sites, and of settings × elements.
_MOST_HELD, MOST_CELLS = 2**25, 2**28
_MOST_COMBINATIONS = 256
_ITERATIONS = 60


class Rule(NamedTuple):
    """∫ f(ε) dε ≈ Σ exp(log_weights) f(nodes), in one dimension."""

    nodes: Array
    log_weights: Array


def hermite(order: int) -> Rule:
    nodes, weights = roots_hermitenorm(order)
    return Rule(nodes, np.log(weights) + nodes**2 / 2)


def stretched(order: int, reach: float = 5.0) -> Rule:
    """The trapezoid rule in t, with ε = 2 sinh t, for long tails, kinks and second modes."""
    t, step = np.linspace(-reach, reach, order, retstep=True)
    return Rule(2 * np.sinh(t), np.log(2 * step * np.cosh(t)))


def ladder(dimension: int) -> list[Rule]:
    """Ever finer rules, the last of which only checks the others."""
    return {
        1: [hermite(15), hermite(25), hermite(51), stretched(161), stretched(641), stretched(1601)],
        2: [hermite(9), hermite(15), hermite(25), stretched(51, 3), stretched(75, 3.5)],
        3: [hermite(7), hermite(11), hermite(15), hermite(21)],
        4: [hermite(5), hermite(7), hermite(9), hermite(11)],
    }.get(dimension, [])


@dataclass(frozen=True, eq=False)
class Integration:
    """
    Attributes:
        rule: The grid along each axis, or None if the blocks are Gaussian.
    """

    structure: Structure
    rule: Rule | None = None

    @property
    def scores(self) -> Scores:
        return self.structure.scores

    @cached_property
    def buckets(self) -> Buckets:
        return self.structure.buckets(self.structure.blocks, int(self.structure.blocks.max()) + 1)

    @cached_property
    def _cells(self) -> tuple[Array, Array]:
        """Each continuous site's block, and its place in that."""
        blocks = self.structure.blocks[self.structure.sites.radices == 0]
        return blocks, places(blocks)

    @cached_property
    def dimension(self) -> int:
        return int(self._cells[1].max()) + 1

    @cached_property
    def _real(self) -> Array:
        """(blocks, d) whether a place holds a site."""
        real = np.zeros((self.buckets.count, self.dimension), dtype=bool)
        real[self._cells] = True
        return real

    @cached_property
    def _colours(self) -> tuple[Array, list[int]]:
        """Each discrete site's colour, and each colour's number of states."""
        radices, count = self.structure.sites.radices, self.structure.sites.count
        blocks, radices = self.structure.blocks[radices > 0], radices[radices > 0]
        own = places(radices * count + blocks)
        kinds, colours = np.unique(radices * count + own, return_inverse=True)
        return colours, (kinds // count).tolist()

    @cached_property
    def _combinations(self) -> tuple[Array, Array]:
        """(combinations, discrete sites) states, and (combinations, blocks) ln of each one's share.

        A block that lacks a colour sees each of its own combinations several times.
        """
        colours, sizes = self._colours
        states = np.array(list(product(*map(range, sizes))), dtype=int)
        blocks = self.structure.blocks[len(self._cells[0]) :]
        own = np.bincount(blocks, np.log(sizes)[colours] if sizes else None, self.buckets.count)
        return states[:, colours], own - math.log(len(states))

    @property
    def combinations(self) -> int:
        return math.prod(self._colours[1])

    @property
    def settings(self) -> int:
        d = self.dimension
        return self.combinations * (len(self.rule.nodes) ** d if self.rule else d + 1)

    @property
    def fits(self) -> bool:
        """Whether the arrays are small enough."""
        held = self.settings * self.dimension
        return (
            self.combinations <= _MOST_COMBINATIONS
            and max(held * self.buckets.count, self.settings * self.structure.sites.count)
            <= _MOST_HELD
            and self.settings * self.scores.elements <= MOST_CELLS
        )

    @cached_property
    def _grid(self) -> tuple[Array, Array]:
        """Nodes (nodes, d), and ln of their weights (nodes, blocks)."""
        d, real = self.dimension, self._real
        if self.rule is None:
            entropies = real.sum(axis=1) * math.log(2 * math.pi * math.e) / 2
            return helmert(d + 1).T * math.sqrt(d + 1), entropies + np.zeros((d + 1, 1))
        chosen = np.array(list(product(range(len(self.rule.nodes)), repeat=d)))
        # Along an axis that a block lacks, the weights need only add up to 1.
        idle = -math.log(len(self.rule.nodes)) * (~real).sum(axis=1)
        return self.rule.nodes[chosen], self.rule.log_weights[chosen] @ real.T + idle

    def _sites(self, centres: Array, roots: Array, nodes: Array) -> Array:
        """(batch, combinations × nodes, sites) the settings m + R ε."""
        blocks, own = self._cells
        z = centres[:, :, None, blocks, own] + nodes @ roots[:, :, blocks, own].mT
        if (states := self._combinations[0]).size:
            discrete = np.broadcast_to(states[:, None], (*z.shape[:3], states.shape[1]))
            z = np.concatenate([z, discrete], axis=3)
        return z.reshape(len(z), -1, z.shape[3])

    def _heights(self, table: Array) -> Array:
        """(batch, combinations, nodes, blocks)."""
        shape = len(table), len(self._combinations[0]), -1, self.buckets.count
        return table[..., : self.buckets.count].reshape(shape)

    def _local(self, theta: Theta, centres: Array, roots: Array) -> tuple[Array, Array, Array]:
        """Each block's log-density, slope and curvature, in the coordinates ε."""
        d, nudge = self.dimension, 1e-4 if self.rule else 1.0
        z, tables, pulls = self._sites(centres, roots, nudge * np.eye(d + 1, d, -1)), [], []
        for own, run in self.scores.passes(theta, z):
            tables.append(self.scores.tally(run, self.buckets, (len(z), own.stop - own.start)))
            pulls.append(self.scores.site_slopes(run, self.buckets, np.ones_like(tables[-1])))
        slopes = np.zeros((*centres.shape[:2], d + 1, *self._real.shape))
        slopes[..., *self._cells] = np.concatenate(pulls, axis=1).reshape(*slopes.shape[:3], -1)
        slopes = _times(np.moveaxis(slopes, 2, 3), roots)
        bends = (slopes[..., :1, :] - slopes[..., 1:, :]) / nudge
        curvature = (bends + bends.mT) / 2 + np.eye(d) * ~self._real[..., None]
        return self._heights(np.concatenate(tables, axis=1))[:, :, 0], slopes[..., 0, :], curvature

    def _modes(self, theta: Theta) -> tuple[Array, Array, Array]:
        """m, R and ln |R|, which is NaN for a block that has no mode."""
        shape, d = (len(theta[0]), len(self._combinations[0]), *self._real.shape), self.dimension
        centres, roots = np.zeros(shape), np.eye(d) + np.zeros((*shape, d))
        centres[..., *self._cells] = self.structure.sites.initial[: len(self._cells[0])]
        sizes, best, move = np.zeros(shape[:3]), np.full(shape[:3], -np.inf), np.zeros(shape)
        reach = np.full(shape[:3], 4.0 if self.rule else np.inf)
        for _ in range(_ITERATIONS if self.rule else 6):
            heights, slopes, curvature = self._local(theta, centres + move, roots)
            rose = (heights >= best - 1e-9 * (1 + np.abs(best))) | (self.rule is None)
            factors, log_dets = whiten(curvature)
            is_peaked = np.isfinite(log_dets) & rose
            # With no curvature to be seen, a wider look may find some.
            factors = np.where(is_peaked[..., None, None], factors, _blind(self.rule) * np.eye(d))
            steps = _times(slopes[..., None, :], factors.mT)[..., 0, :]
            lengths = np.sqrt((steps * steps).sum(axis=-1))
            centres, best = centres + rose[..., None] * move, np.where(rose, heights, best)
            roots = np.where(rose[..., None, None], _times(roots, factors.mT), roots)
            sizes = sizes - np.where(
                is_peaked, log_dets / 2, -rose.astype(float) * d * math.log(_blind(self.rule))
            )
            shares = np.where(is_peaked, np.minimum(1, reach / lengths), bool(self.rule) / lengths)
            steps *= shares[..., None]
            newton = _times(np.nan_to_num(steps)[..., None, :], roots.mT)[..., 0, :]
            move, reach = (
                np.where(rose[..., None], newton, move / 4),
                reach * np.where(rose, 2, 0.25),
            )
            scales = np.abs(np.log(np.einsum("...ii->...i", factors))).max(axis=-1)
            is_near = (
                (lengths < 1e-2) & (scales < 0.1) if self.rule else (lengths < 1e3) & (scales < 7)
            )
            is_done = (is_peaked & is_near) | (best < IMPOSSIBLE / 2)
            if is_done.all():
                break
        is_usable = is_done if self.rule is None else np.isfinite(sizes)
        return centres + move, roots, np.where(is_usable, sizes, np.nan)

    def infer(self, theta: Theta) -> tuple[Array, Expected]:
        """ln p(x; θ), and p(z | x; θ)."""
        (centres, roots, sizes), (nodes, log_weights) = self._modes(theta), self._grid
        z = self._sites(centres, roots, nodes)
        table, run = self.scores.table(theta, z, self.buckets)
        logs = self._heights(table)
        if self.rule is None:
            logs = logs.mean(axis=2, keepdims=True) - math.log(len(nodes))
        logs = logs + log_weights + (sizes + self._combinations[1])[:, :, None]
        logs = logs.reshape(len(z), -1, self.buckets.count)
        odds = np.exp(logs - (top := logs.max(axis=1, keepdims=True)))
        masses, weights = odds.sum(axis=1, keepdims=True), np.zeros_like(table)
        weights[..., : self.buckets.count], weights[:, 0, self.buckets.count] = odds / masses, 1.0
        bound = (top + np.log(masses)).sum(axis=(1, 2)) + table[:, 0, self.buckets.count]
        return bound, Expected(self.scores, self.buckets, z, weights, run)

    def is_quadratic(self, theta: Theta, rng: Rng) -> bool:
        """Whether each block falls by |ε|² / 2 from its mode, near it and far from it."""
        centres, roots, _ = self._modes(theta)
        nodes = (
            rng.standard_normal((7, self.dimension)) * np.array([0, 1, 1, 3, 3, 30, 30])[:, None]
        )
        heights = self._heights(
            self.scores.table(theta, self._sites(centres, roots, nodes), self.buckets)[0]
        )
        falls = nodes**2 @ self._real.T / 2
        errors = np.abs(heights[:, :, :1] - heights - falls)
        return bool(((errors < 1e-5 * (1 + falls)) | (heights[:, :, :1] < IMPOSSIBLE / 2)).all())

    def finer(self) -> list["Integration"]:
        """The same blocks under each finer rule that fits."""
        rules = ladder(self.dimension) if self.rule else []
        finer = (
            replace(self, rule=r)
            for r in rules
            if self.rule and len(r.nodes) > len(self.rule.nodes)
        )
        return [each for each in finer if each.fits]


def _blind(rule: Rule | None) -> float:
    """By how much a root grows when a block shows no peak."""
    return 1.0 if rule else 1e4


def _times(left: Array, right: Array) -> Array:
    """left @ right, which for many 1 × 1 matrices is far quicker as a product of arrays."""
    return left * right if left.shape[-1] == 1 else left @ right
