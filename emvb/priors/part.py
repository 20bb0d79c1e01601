"""A part of a model that owns blocks: how it declares them, and how it updates them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.data.profile import Profile
from emvb.errors import InputError
from emvb.priors.block import Beliefs, Block, Role
from emvb.priors.dirichlet import Dirichlet
from emvb.priors.supports import Simplex, Support


@dataclass(frozen=True)
class Setting:
    """Everything that a part needs to declare its blocks.

    Attributes:
        k: The number of components.
        profile: The training data's columns and scale.
        prior: The hyperparameters that the user stated.
        fixed: Values for the blocks that are not learned.
        points: The blocks that stay points, with no prior, under every method.
        role: What the method makes of the remaining, random, blocks.
        labelled: The components that are tied to known labels, and so keep their places.
        lifted: Whether latent variables are to be blocks too: see `Model.lifts`.
        prefix: What this part's names start with in the whole model.
        resolved: Filled with every hyperparameter that a part asks for, stated or default.
    """

    k: int
    profile: Profile
    prior: Mapping[str, Any]
    fixed: Mapping[str, Any]
    points: Collection[str]
    role: Role
    labelled: tuple[int, ...] = ()
    lifted: bool = False
    prefix: str = ""
    resolved: dict[str, Array] = field(default_factory=dict)

    @property
    def per_column(self) -> tuple[int, int]:
        """The shape of a block with one value for each component and column."""
        return self.k, len(self.profile.columns)

    def within(self, name: str, columns: tuple[str, ...]) -> "Setting":
        """The setting of a named sub-part that models some of the columns."""
        return replace(self, profile=self.profile.select(columns), prefix=f"{self.prefix}{name}.")

    def stated(self, key: str) -> Array | None:
        """A hyperparameter as the user gave it, for this part alone or else for all parts."""
        if self.prefix + key in self.prior:
            key = self.prefix + key
        elif key not in self.prior:
            return None
        try:
            value = np.asarray(self.prior[key], dtype=float)
        except (TypeError, ValueError):
            raise InputError(f"prior {key} must be a number or an array of numbers") from None
        if not np.isfinite(value).all():
            raise InputError(f"prior {key} must be finite")
        return value

    def hyperparameter(self, key: str, default: Any, above: float = 0.0) -> Array:
        """The stated value, broadcast to the default's shape, or else the default."""
        value, default = self.stated(key), np.asarray(default, dtype=float)
        if value is None:
            return self.record(key, default)
        if value.shape != default.shape and value.size != 1:
            wanted = f" or have shape {default.shape}" if default.size > 1 else ""
            raise InputError(f"prior {self.prefix}{key} must be one number{wanted}")
        if not (value > above).all():
            raise InputError(f"prior {self.prefix}{key} must be greater than {above:g}")
        return self.record(key, np.full(default.shape, value.item() if value.size == 1 else value))

    def record(self, key: str, value: Array) -> Array:
        self.resolved[self.prefix + key] = value
        return value

    def block(
        self,
        name: str,
        prior: Any,
        support: Support,
        dims: tuple[str, ...],
        *,
        guess: Any,
        unit: Any = 1.0,
        conjugate: bool = True,
        parent: str | None = None,
    ) -> dict[str, Block]:
        """Declare a block, with the role that the user and the method give it."""
        name_in_model, role = self.prefix + name, self.role
        if name_in_model in self.points or (role is Role.POSTERIOR and not conjugate):
            role = Role.MAXIMUM
        guess = np.full((1, *support.shape), guess, dtype=float)
        block = Block(prior, support, dims, guess, np.asarray(unit), role, parent)
        if name_in_model in self.fixed:
            value = block.read(f"fixed {name_in_model}", self.fixed[name_in_model])
            block = replace(block, guess=value, role=Role.FIXED)
        return {name: block}

    def probabilities(
        self, name: str, key: str, shape: tuple[int, ...], dims: tuple[str, ...]
    ) -> dict[str, Block]:
        """Declare probability vectors under a symmetric Dirichlet with concentration `key`."""
        prior = Dirichlet(np.full(shape, self.hyperparameter(key, 1.0)))
        return self.block(name, prior, Simplex(shape), dims, guess=1 / shape[-1])


@dataclass(frozen=True)
class Part:
    """A family or a latent structure. `bind` returns a copy that knows its blocks and columns.

    A part writes one formula for each block, `conditional`. Its mode is EM's M-step, the
    distribution itself is VB's, and its slope is the gradient that ADVI and NUTS follow.
    """

    blocks: Mapping[str, Block] = field(
        default_factory=dict, kw_only=True, repr=False, compare=False
    )
    profile: Profile = field(default=Profile.blank((), {}), kw_only=True, repr=False, compare=False)

    def bind(self, setting: Setting) -> Self:
        return replace(self, blocks=self.declare(setting), profile=setting.profile)

    def declare(self, setting: Setting) -> dict[str, Block]:
        """The blocks, in the order in which they are updated."""
        raise NotImplementedError

    def conditional(self, name: str, statistics: Any, beliefs: Beliefs) -> Any:
        """exp E[ln p(x, z, θ)] as a function of one block, the expectation over all the rest."""
        raise NotImplementedError

    def learn(self, name: str, statistics: Any, beliefs: Beliefs) -> Any:
        """The best belief about one block, with the others held."""
        block = self.blocks[name]
        if block.role is Role.FIXED:
            return beliefs[name]
        return block.learn(self.conditional(name, statistics, beliefs), beliefs[name])

    def update(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        """The M-step: each block in turn, seeing the new values of those before it."""
        beliefs = {name: beliefs[name] for name in self.blocks}
        for name in self.blocks:
            beliefs[name] = self.learn(name, statistics, beliefs)
        return beliefs

    def gradient(self, name: str, statistics: Any, points: Beliefs) -> Array:
        """The slope of Q + ln prior in one block. By Fisher's identity it is also that of F."""
        conditional = self.conditional(name, statistics, points)
        if (parent := self.blocks[name].parent) is not None:
            conditional = conditional.given(points[parent])
        return conditional.gradient(points[name].mean)

    def gradients(self, names: Iterable[str], statistics: Any, points: Beliefs) -> Parameters:
        """`gradient` in several blocks. A part whose blocks share work can do that once."""
        return {name: self.gradient(name, statistics, points) for name in names}
