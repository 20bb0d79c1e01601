"""A block of parameters, and the roles that it can play in a fit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.errors import InputError
from emvb.kernels.linalg import diagonal
from emvb.priors.distribution import Point
from emvb.priors.hierarchical import Child
from emvb.priors.matrix_normal import MatrixNormal
from emvb.priors.normal import Normal, ScaledNormal
from emvb.priors.supports import Covariances, Support, flatten

#: What is known of each block, by name: a `Point` or a distribution, with a leading batch axis.
type Beliefs = dict[str, Any]

#: The dimensions that a relabelling of the components permutes.
COMPONENT_DIMS = ("component", "next_component")


class Role(Enum):
    """How a block is learned, and so what it costs in F = E_q ln p(x, z | θ) + H[q] − penalty."""

    FIXED = auto()  # given; no penalty
    MAXIMUM = auto()  # a point that ignores the prior; no penalty
    MODE = auto()  # a point; penalty −ln p(θ)
    POSTERIOR = auto()  # a distribution; penalty KL(q(θ) ‖ p(θ))

    @cached_property
    def uses_prior(self) -> bool:
        return self in (Role.MODE, Role.POSTERIOR)


@dataclass(frozen=True, eq=False)
class Block:
    """Parameters that are updated together.

    Attributes:
        prior: Its prior, with arrays of the block's full shape.
        support: Its shape and constraints.
        dims: Names for the axes of its public form.
        guess: A neutral value, or the given one if it is fixed.
        unit: The size of a typical change, which makes distances free of the data's units.
        role: How it is learned.
        parent: The block that sets this block's scale, if any.
    """

    prior: Any
    support: Support
    dims: tuple[str, ...]
    guess: Array
    unit: Array
    role: Role
    parent: str | None = None

    @cached_property
    def base(self) -> Any:
        """What the statistics update: the prior if the role uses it, and otherwise a flat one."""
        return self.prior if self.role.uses_prior else self.prior.flat()

    def posterior_template(self) -> Any:
        """A batch of one distribution, of the kind and shape that VB keeps."""
        if isinstance(self.prior, Child):
            return self.prior.template()
        return self.prior.map(lambda array: np.asarray(array)[None])

    def learn(self, conditional: Any, previous: Any) -> Any:
        """The belief that maximises F, given the block's complete conditional distribution."""
        if self.role is Role.POSTERIOR:
            return conditional
        mode = conditional.mode
        # 0/0 means that no row bears on the entry, so any value is a maximiser.
        return Point(np.where(np.isnan(mode), previous.mean, mode))

    def prior_gradient(self, value: Array) -> Array | float:
        """The prior's share of the slope of F, for blocks that are not conjugate."""
        return self.prior.gradient(value) if self.role.uses_prior else 0.0

    def penalty(self, belief: Any, beliefs: Beliefs) -> Array | float:
        """What the block takes off F, for each member of the batch."""
        if not self.role.uses_prior:
            return 0.0
        parent = beliefs.get(self.parent or "")
        prior = self.prior.given(parent)
        if self.role is Role.MODE:
            return -flatten(prior.log_density(belief.mean)).sum(axis=1)
        return flatten(belief.given(parent).kl(prior)).sum(axis=1)

    def column_variances(self, beliefs: Beliefs) -> Array:
        """The diagonal of the parent covariance's mean, shaped to broadcast against this block."""
        spread = diagonal(beliefs[self.parent or ""].mean)
        return spread.reshape(*spread.shape[:2], -1)

    def variance(self, belief: Any, beliefs: Beliefs) -> Array:
        """The marginal variance of each entry."""
        if isinstance(belief, ScaledNormal | MatrixNormal):
            variance = self.column_variances(beliefs) / belief.strength[..., None]
            return np.broadcast_to(variance, belief.mean.shape)
        return belief.variance

    def permute(self, array: Array, orders: Array) -> Array:
        return permute(self.dims, array, orders)

    def read(self, name: str, given: Any) -> Array:
        """A user's value for the block, checked, as a batch of one."""
        support = self.support
        public = _reshaped(name, given, support)[None]
        with np.errstate(all="ignore"):
            value = support.absorb(public)
            faithful = support.mixes or np.allclose(
                support.publish(value), public, rtol=2e-5, atol=0
            )
            if not (np.isfinite(public).all() and faithful and support.contains(value)):
                raise InputError(f"{name} must be {support.description}")
        return value


def permute(dims: tuple[str, ...], array: Array, orders: Array) -> Array:
    """Reorder the components of each member of a batch; `orders` is (batch, k)."""
    for axis, dim in enumerate(dims, start=1):
        if dim in COMPONENT_DIMS and array.shape[axis] > 1 and orders.shape[1] > 1:
            members = np.arange(len(array))[:, None]
            array = array.swapaxes(1, axis)[members, orders].swapaxes(1, axis).copy()
    return array


def by_component(dims: tuple[str, ...], array: Array, k: int) -> Array:
    """(batch, k, anything) the entries that belong to one component alone."""
    axes = [axis for axis, dim in enumerate(dims, start=1) if dim in COMPONENT_DIMS]
    if k == 1 or not axes or array.shape[axes[0]] != k:
        return np.empty((len(array), k, 0))
    own = array.diagonal(0, *axes) if len(axes) == 2 else np.moveaxis(array, axes[0], -1)
    return own.reshape(len(array), -1, k).mT


def _reshaped(name: str, given: Any, support: Support) -> Array:
    """`given` in the public shape. Axes of length 1 may be left out, and leading ones shared."""
    shape = support.public_shape
    try:
        array = np.asarray(given, dtype=float)
        if array.ndim == 0 and isinstance(support, Covariances):
            array = array * np.eye(support.d)
        if np.squeeze(array).shape == tuple(size for size in shape if size > 1):
            return array.reshape(shape)
        return np.array(np.broadcast_to(array, shape))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers of shape {shape}") from None


def parents_first(blocks: Mapping[str, Block]) -> list[str]:
    """The blocks' names, in an order in which they can be drawn."""
    return sorted(blocks, key=lambda name: blocks[name].parent is not None)


def sample_blocks(blocks: Mapping[str, Block], beliefs: Beliefs, rng: Rng) -> Beliefs:
    """One draw of θ for each member of a batch of beliefs."""
    draws: Beliefs = {}
    for name in parents_first(blocks):
        belief = beliefs[name].given(draws.get(blocks[name].parent or ""))
        draws[name] = Point(belief.sample(rng))
    return {name: draws[name] for name in blocks}


def take(beliefs: Beliefs, members: slice | Array) -> Beliefs:
    """Some members of a batch of beliefs."""
    return {name: belief.map(lambda array: array[members]) for name, belief in beliefs.items()}


def batch_size(beliefs: Beliefs) -> int:
    return len(next(iter(next(iter(beliefs.values())).arrays.values())))


def guesses(blocks: Mapping[str, Block], size: int = 1) -> Beliefs:
    """A batch of neutral points."""
    return {name: Point(block.guess.repeat(size, axis=0)) for name, block in blocks.items()}


def prior_beliefs(blocks: Mapping[str, Block], size: int) -> Beliefs:
    """A batch of copies of the prior, with a point for each fixed block."""
    return guesses(blocks, size) | {
        name: block.prior.map(lambda array: np.broadcast_to(array, (size, *array.shape)))
        for name, block in blocks.items()
        if block.role is not Role.FIXED
    }


def public_values(blocks: Mapping[str, Block], beliefs: Beliefs) -> Parameters:
    """Each block's mean, in the shape that users see, with the batch axis."""
    return {name: block.support.publish(beliefs[name].mean) for name, block in blocks.items()}


def read_points(
    blocks: Mapping[str, Block], given: Mapping[str, Any], ignored: Collection[str] = ()
) -> Beliefs:
    """A user's parameters as a batch of one. Blocks left out, and fixed ones, keep their guess."""
    if unknown := [name for name in given if name not in blocks and name not in ignored]:
        raise InputError(f"the model has no parameter {unknown[0]!r}; it has {', '.join(blocks)}")
    free = [name for name in given if name in blocks and blocks[name].role is not Role.FIXED]
    return guesses(blocks) | {name: Point(blocks[name].read(name, given[name])) for name in free}


def total_penalty(blocks: Mapping[str, Block], beliefs: Beliefs) -> Any:
    """What all the blocks take off F, for each member of the batch."""
    return sum(b.penalty(beliefs[n], beliefs) for n, b in blocks.items() if b.role.uses_prior)


def permuted(blocks: Mapping[str, Block], beliefs: Beliefs, orders: Array) -> Beliefs:
    """The beliefs with each member's components in a new order; `orders` is (batch, k)."""
    return {
        name: beliefs[name].map(partial(block.permute, orders=orders))
        for name, block in blocks.items()
    }


def draw(blocks: Mapping[str, Block], beliefs: Beliefs, count: int, rng: Rng) -> Beliefs:
    """Draws of θ from a batch of one belief."""
    members = np.zeros(count, dtype=int)
    # A precision broadcasts, and copies of it would each have to be factorised.
    shared = {
        n: replace(b, mean=b.mean[members]) for n, b in beliefs.items() if isinstance(b, Normal)
    }
    others = {name: belief for name, belief in beliefs.items() if name not in shared}
    return sample_blocks(blocks, take(others, members) | shared, rng)


def off_the_edge(blocks: Mapping[str, Block], beliefs: Beliefs) -> Beliefs:
    """Beliefs fit to start from on other data. EM could never move a probability off 0."""
    moved = dict(beliefs)
    for name, block in blocks.items():
        if block.role in (Role.MAXIMUM, Role.MODE):
            value = beliefs[name].mean
            stuck = block.support.margin(value, block.unit) < 1e-6
            stuck = stuck.any(axis=-1, keepdims=True) if stuck.ndim > 1 else stuck
            moved[name] = Point(value + 1e-3 * stuck * (block.guess - value))
    return moved
