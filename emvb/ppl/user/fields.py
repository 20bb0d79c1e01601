"""Mean-field E-steps, in which every latent scalar is independent under q."""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product

import numpy as np
from scipy.optimize import minimize
from scipy.special import entr, roots_hermitenorm, softmax

from emvb.arrays import Array
from emvb.inference.gaussian_q import balanced_noise
from emvb.kernels.elimination import accumulate
from emvb.ppl.user.chains import Conditionals
from emvb.ppl.user.scores import Expected, Theta
from emvb.ppl.user.structure import Structure

MEAN_FIELD, SAMPLED = "mean-field", "sampled-mean-field"

#: The most settings × elements for which expectations over labels are exact.
_MOST_LISTED = 2**22
#: Gauss-Hermite nodes along each of one, two or three colours; and otherwise the number of draws.
_ORDERS, _DRAWS = {1: 21, 2: 11, 3: 6}, 128
_SWEEPS = 100


def field_for(structure: Structure) -> "LabelField | NodeField":
    """The exact one, if a table of all the colours' states is small enough."""
    radices = structure.sites.radices
    if radices.all() and structure.widest <= math.log2(_MOST_LISTED):
        listed = LabelField(structure)
        if listed.settings * structure.apart.count <= _MOST_LISTED:
            return listed
    return NodeField(structure)


def _fresh_chances(radices: Array, memory: Array) -> Array:
    """(batch, states, sites) from a memory that may be blank, or have been extrapolated."""
    allowed = np.arange(radices.max(initial=1))[:, None] < radices
    chances = np.fmax(memory.reshape(len(memory), *allowed.shape), 1e-300) * allowed
    return chances / chances.sum(axis=1, keepdims=True)


def _drawn(chances: Array, uniforms: Array, radices: Array | int) -> Array:
    """(batch, settings, sites) the states at which uniform numbers (settings, sites) fall."""
    states = (chances.cumsum(axis=1)[:, None] < uniforms[:, None]).sum(axis=2)
    return np.minimum(states, radices - 1)


@dataclass(frozen=True, eq=False)
class LabelField:
    """Coordinate ascent on the labels, a colour at a time, with exact expectations."""

    structure: Structure
    name = MEAN_FIELD

    @cached_property
    def _sizes(self) -> list[int]:
        colours = self.structure.colours
        return self.structure.sites.radices[np.unique(colours, return_index=True)[1]].tolist()

    @property
    def settings(self) -> int:
        return math.prod(self._sizes)

    @property
    def passes(self) -> float:
        """Roughly how many evaluations of the terms one E-step is worth."""
        return 5.0 * self.settings * len(self._sizes)

    @property
    def memory(self) -> int:
        return self.structure.sites.count * max(self._sizes)

    @cached_property
    def _states(self) -> Array:
        """(settings, colours)."""
        return np.array(list(product(*map(range, self._sizes))))

    @cached_property
    def _members(self) -> Array:
        """(colours, columns) each bucket's site of each colour, or the number of sites if none."""
        structure, count = self.structure, self.structure.sites.count
        members = np.full((len(self._sizes), structure.apart.width), count)
        scopes = [*structure.scopes, np.arange(count)[:, None]]
        for scope, owners in zip(
            scopes, [*structure.apart.owners, structure.apart.of_sites], strict=True
        ):
            rows, columns = np.nonzero(scope >= 0)
            members[structure.colours[scope[rows, columns]], owners[rows]] = scope[rows, columns]
        return members

    def _factor(self, chances: Array, colour: int) -> Array:
        """(batch, settings, columns) one colour's share of the weights."""
        absent = np.full((*chances.shape[:2], 1), 1 / self._sizes[colour])
        every = np.concatenate([chances, absent], axis=2)
        return every[:, self._states[:, colour, None], self._members[colour]]

    def infer(self, theta: Theta, memory: Array) -> tuple[Array, Expected]:
        structure, colours = self.structure, range(len(self._sizes))
        z = self._states[None, :, structure.colours]
        table, run = structure.scores.table(theta, z, structure.apart)
        chances = _fresh_chances(structure.sites.radices, memory)
        factors = [self._factor(chances, colour) for colour in colours]
        bound = np.full(len(table), -np.inf)
        for _ in range(_SWEEPS):
            for colour, size in enumerate(self._sizes):
                scores = math.prod(factors[:colour] + factors[colour + 1 :], start=table)
                by_state = (self._states[:, colour] == np.arange(size)[:, None]) @ scores
                totals = np.zeros((len(table) * size, structure.sites.count + 1))
                accumulate(totals, self._members[[colour]], by_state.reshape(len(totals), -1))
                own = np.flatnonzero(structure.colours == colour)
                chances[:, :size, own] = softmax(
                    totals.reshape(len(table), size, -1)[..., own], axis=1
                )
                factors[colour] = self._factor(chances, colour)
            weights, before = reduce(np.multiply, factors), bound
            bound = (weights * table).sum(axis=(1, 2)) + entr(chances).sum(axis=(1, 2))
            if not (bound - before > 1e-9).any():
                break
        memory[:] = chances.reshape(memory.shape)
        return bound, Expected(structure.scores, structure.apart, z, weights, run)


@dataclass(frozen=True, eq=False)
class NodeField:
    """Gaussians for the continuous sites, with expectations over a fixed set of nodes.

    The nodes are a grid over the colours if those are few, and otherwise draws. Labels are always
    drawn, by fixed uniform numbers. With draws the bound is an estimate, unless it is quadratic.
    """

    structure: Structure

    @cached_property
    def _continuous(self) -> int:
        return int((self.structure.sites.radices == 0).sum())

    @property
    def _radices(self) -> Array:
        return self.structure.sites.radices[self._continuous :]

    @cached_property
    def _colour_count(self) -> int:
        return int(self.structure.colours[: self._continuous].max(initial=-1)) + 1

    @property
    def _is_grid(self) -> bool:
        return self._colour_count in _ORDERS and not len(self._radices)

    @property
    def name(self) -> str:
        is_exact = self._is_grid or (self.structure.is_gaussian and not len(self._radices))
        return MEAN_FIELD if is_exact else SAMPLED

    @property
    def settings(self) -> int:
        count = self._colour_count
        return _ORDERS[count] ** count if self._is_grid else 2 * max(_DRAWS // 2, 2 * count)

    @property
    def passes(self) -> float:
        label_colours = self.structure.colours.max() + 1 - self._colour_count
        labelled = label_colours * self._radices.max(initial=0)
        return self.settings * (45.0 * bool(self._continuous) + labelled)

    @property
    def memory(self) -> int:
        return 2 * self._continuous + len(self._radices) * int(self._radices.max(initial=1))

    @cached_property
    def _design(self) -> tuple[Array, Array, Array]:
        """Normal nodes (settings, continuous sites), uniform ones for the labels, and weights."""
        count, size, rng = self._colour_count, self.settings, np.random.default_rng(0)
        strata = np.broadcast_to(
            (np.arange(size)[:, None] + 0.5) / size, (size, len(self._radices))
        )
        if self._is_grid:
            nodes, masses = roots_hermitenorm(_ORDERS[count])
            chosen = np.array(list(product(range(len(nodes)), repeat=count)))
            normals, weights = nodes[chosen], (masses / masses.sum())[chosen].prod(axis=1)
        else:
            normals, weights = balanced_noise(size, count, rng), np.full(size, 1 / size)
        colours = self.structure.colours[: self._continuous]
        return normals[:, colours], rng.permuted(strata, axis=0), weights

    def _sites(self, gaussians: Array, chances: Array) -> Array:
        """(batch, settings, sites), from (batch, 2, sites) means and ln of standard deviations."""
        normals, uniforms, _ = self._design
        continuous = gaussians[:, :1] + np.exp(gaussians[:, 1:]) * normals
        return np.concatenate([continuous, _drawn(chances, uniforms, self._radices)], axis=2)

    def _objective(self, theta: Theta, gaussians: Array, chances: Array) -> tuple[float, Array]:
        """For one member, E ln p + Σ ln sd, and its gradient."""
        scores, buckets = self.structure.scores, self.structure.together
        normals, _, weights = self._design
        value, gradient = gaussians[1].sum(), np.zeros_like(gaussians)
        for own, run in scores.passes(theta, self._sites(gaussians[None], chances)):
            value += scores.tally(run, buckets, (1, own.stop - own.start))[0, :, 0] @ weights[own]
            slopes = scores.site_slopes(run, buckets, weights[None, own, None])[0]
            gradient += [slopes.sum(axis=0), (slopes * normals[own]).sum(axis=0)]
        gradient[1] = gradient[1] * np.exp(gaussians[1]) + 1
        return value, np.nan_to_num(gradient)

    def _fit_gaussians(self, theta: Theta, gaussians: Array, chances: Array) -> Array:
        if np.isnan(gaussians).any():
            means = self.structure.sites.initial[: self._continuous]
            gaussians = np.stack([means, np.zeros_like(means)])
            # At the optimum sd² = 1 / E curvature. That finds the scale, whatever the units.
            for _ in range(8):
                ratios = 1 - self._objective(theta, gaussians, chances)[1][1]
                gaussians[1] -= np.log(np.clip(ratios, 1e-3, 1e3)) / 2
        scale = np.stack([np.exp(gaussians[1]), np.full(self._continuous, 0.7)])

        def loss(x: Array) -> tuple[float, Array]:
            value, gradient = self._objective(theta, gaussians + scale * x.reshape(2, -1), chances)
            return -value, -(scale * gradient).ravel()

        options = {"maxiter": 300, "ftol": 1e-14, "gtol": 1e-5}
        found = minimize(
            loss, np.zeros(gaussians.size), jac=True, method="L-BFGS-B", options=options
        )
        return gaussians + scale * found.x.reshape(2, -1)

    def infer(self, theta: Theta, memory: Array) -> tuple[Array, Expected]:
        structure, count, batch = self.structure, self._continuous, len(memory)
        gaussians = memory[:, : 2 * count].reshape(batch, 2, count).copy()
        chances = _fresh_chances(self._radices, memory[:, 2 * count :])
        _, uniforms, weights = self._design
        for _ in range(3 if len(self._radices) and np.isnan(memory).any() else 1):
            for member in range(batch if count else 0):
                own = [each[[member]] for each in theta]
                gaussians[member] = self._fit_gaussians(own, gaussians[member], chances[[member]])
            z = self._sites(gaussians, chances)
            for sites, buckets in self._conditionals.classes[self._colour_count :]:
                scores = weights @ self._conditionals.scores(theta, z, sites, buckets)
                own = softmax(scores, axis=1)
                chances[:, : own.shape[1], sites - count] = own
                z[..., sites] = _drawn(own, uniforms[:, sites - count], own.shape[1])
        table, run = structure.scores.table(theta, z, structure.together)
        entropy = (gaussians[:, 1] + math.log(2 * math.pi * math.e) / 2).sum(axis=1)
        memory[:] = np.concatenate(
            [gaussians.reshape(batch, -1), chances.reshape(batch, -1)], axis=1
        )
        shares = np.broadcast_to(weights[:, None], table.shape)
        q = Expected(structure.scores, structure.together, z, shares, run)
        return table[..., 0] @ weights + entropy + entr(chances).sum(axis=(1, 2)), q

    def error(self, theta: Theta, memory: Array) -> float:
        """The standard error of one member's bound, as if its draws were independent."""
        z = self.infer(theta, memory)[1].z
        values = self.structure.scores.table(theta, z, self.structure.together)[0][0, :, 0]
        return float(values.std(ddof=1) / math.sqrt(len(values)))

    @cached_property
    def _conditionals(self) -> Conditionals:
        return Conditionals(self.structure)
