"""ln ∫ p(x, u) du in a few dimensions, by adaptive Gauss-Legendre cubature.

The variables are t, with u = centre + scale × sinh t, so that a few boxes cover the tails.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import softmax

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.coordinates import prior_draws, rounding_doubts
from emvb.bounds.marginal.modes import find_modes, twins
from emvb.bounds.marginal.replicates import (
    Estimate,
    Replicate,
    draws_kept,
    equally_weighted,
    resample,
)
from emvb.bounds.marginal.symmetry import every_order
from emvb.elimination import AFFORDABLE
from emvb.inference.density import Density
from emvb.problem import Problem
from emvb.tractability.routes import node_cost

_ORDER = 12
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(_ORDER)
#: Turns weighted values at the nodes into the last two Legendre coefficients.
_LAST_TERMS = np.polynomial.legendre.legvander(_NODES, _ORDER - 1)[:, -2:] * _ORDER
#: The rule is exact to twice the degree of those coefficients, so when they are this small a share
#: of the integral, the error of a smooth integrand is near its square.
_TOLERANCE = 2e-4
_BOXES_AT_ONCE = 64


@dataclass(frozen=True, eq=False)
class _Integrand:
    """A box is (2, size): its middle and its half-widths, in t."""

    density: Density
    centre: Array
    scale: Array

    def t(self, u: Array) -> Array:
        return np.arcsinh((u - self.centre) / self.scale)

    def u(self, t: Array) -> Array:
        return self.centre + self.scale * np.sinh(t)

    @property
    def grid(self) -> Array:
        return np.array(list(product(_NODES, repeat=self.density.size)))

    def log_masses(self, boxes: Array) -> Array:
        """(boxes, nodes) ln of each node's term in the sum."""
        t = boxes[:, :1] + boxes[:, 1:] * self.grid
        weights = np.prod(list(product(_WEIGHTS, repeat=self.density.size)), axis=1)
        volumes = np.log(np.cosh(t) * self.scale * boxes[:, 1:]).sum(axis=2) + np.log(weights)
        return self.density(self.u(t).reshape(-1, t.shape[2])).reshape(volumes.shape) + volumes


def quadrature(problem: Problem, name: str, rng: Rng) -> Estimate:
    """Halve the boxes with the largest errors, each along its roughest axis, until none matters."""
    density = problem.density()
    size, most = density.size, 4 * 10**AFFORDABLE / node_cost(problem)
    centres, sds = _peaks(problem, rng)
    integrand = _Integrand(density, centres.mean(axis=0), centres.std(axis=0) + 2 * sds[0])
    reach = integrand.t(np.concatenate([prior_draws(density, 4096, rng), centres]))
    low, high = np.nanmin(reach, axis=0) - 3, np.nanmax(reach, axis=0) + 3
    fresh = _resolve(np.array([[(high + low) / 2, (high - low) / 2]]), integrand, centres, sds)

    boxes, logs = np.empty((0, 2, size)), np.empty((0, _ORDER**size))
    log_masses, log_errors, spent = np.empty(0), np.empty((0, size)), 0
    while True:
        pieces = np.array_split(fresh, 1 + len(fresh) // _BOXES_AT_ONCE)
        new = np.concatenate([integrand.log_masses(piece) for piece in pieces])
        kept, added = (boxes, logs, log_masses, log_errors), (fresh, new, *_rule(new, size))
        boxes, logs, log_masses, log_errors = map(np.concatenate, zip(kept, added, strict=True))
        total, spent = np.logaddexp.reduce(log_masses), spent + new.size
        errors = np.exp(log_errors - total).sum(axis=1)
        if not errors.sum() > _TOLERANCE or spent > most:
            break
        split = errors >= max(errors.max() / 16, np.sort(errors)[-4 * _BOXES_AT_ONCE :][0])
        fresh = _halve(boxes[split], log_errors[split].argmax(axis=1))
        boxes, logs, log_masses, log_errors = (
            a[~split] for a in (boxes, logs, log_masses, log_errors)
        )

    chosen = resample(softmax(logs.ravel()), draws_kept(size, 1), rng)
    box, node = np.unravel_index(chosen.clip(max=logs.size - 1), logs.shape)
    draws = equally_weighted(integrand.u(boxes[box, 0] + boxes[box, 1] * integrand.grid[node]))
    error = 0.0 if errors.sum() <= _TOLERANCE else float(errors.sum())
    doubts = tuple(rounding_doubts(density, rng))
    return Estimate(name, float(total), error, doubts, [Replicate(0.0, 1, draws)])


def _rule(logs: Array, size: int) -> tuple[Array, Array]:
    """ln of each box's integral (boxes,), and of its roughness along each axis (boxes, size)."""
    top = np.maximum(logs.max(axis=1, keepdims=True), -1e300)
    terms = np.exp(logs - top).reshape(-1, *[_ORDER] * size)
    # Each axis is judged after the others are summed, since errors that cancel there do no harm.
    profiles = [
        np.moveaxis(terms, axis + 1, 1).reshape(len(logs), _ORDER, -1).sum(axis=2)
        for axis in range(size)
    ]
    errors = np.abs(np.stack(profiles, axis=1) @ _LAST_TERMS).sum(axis=2)
    return top[:, 0] + np.log(profiles[0].sum(axis=1)), top + np.log(errors)


def _peaks(problem: Problem, rng: Rng) -> tuple[Array, Array]:
    """The centres and standard deviations (peaks, size) of the modes under every relabelling."""
    density = problem.density()
    # With so few coordinates, more than four components can be exchangeable only if they share all.
    classes = density.joint.classes
    orders = every_order(classes) if max(map(len, classes)) <= 4 else [np.arange(density.joint.k)]
    modes = find_modes(problem, 10**AFFORDABLE, rng)
    modes += twins(density, modes[0], 10**AFFORDABLE) or []
    copies = [q.relabelled(density, order) for q in modes for order in orders]
    centres = np.array([q.mean for q in copies])
    return centres, np.linalg.norm([q.root for q in copies], axis=2)


def _resolve(boxes: Array, integrand: _Integrand, centres: Array, sds: Array) -> Array:
    """Halve boxes until none that touches a peak is so wide that its nodes could miss it."""
    low, high = integrand.t(centres - 6 * sds), integrand.t(centres + 6 * sds)
    while True:
        middles, halves = boxes[:, :1], boxes[:, 1:]
        touching = ((middles + halves > low) & (middles - halves < high)).all(axis=2, keepdims=True)
        excess = (touching * 2 * halves / np.maximum(high - low, 1e-12)).max(axis=1)
        if not (wide := excess.max(axis=1) > 1).any():
            return boxes
        boxes = np.concatenate([boxes[~wide], _halve(boxes[wide], excess[wide].argmax(axis=1))])


def _halve(boxes: Array, axes: Array) -> Array:
    shift = boxes[:, 1] / 2 * (np.arange(boxes.shape[2]) == axes[:, None])
    halves = boxes[:, 1] - shift
    return np.concatenate([np.stack([boxes[:, 0] + s, halves], axis=1) for s in (-shift, shift)])
