"""A joint's blocks of θ, and their priors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from emvb.arrays import Array, Parameters, Rng
from emvb.layouts import Layout, Rows
from emvb.priors import Beliefs, Role
from emvb.priors.block import prior_beliefs, sample_blocks, total_penalty
from emvb.priors.part import Part


@dataclass(frozen=True, eq=False, kw_only=True)
class Parameterised(Part):
    """
    Attributes:
        k: The number of exchangeable components, which run along the dimension "component".
        prior: Every hyperparameter, stated or default.
    """

    k: int = 1
    prior: Parameters = field(default_factory=dict)
    layout: Layout = field(default_factory=Rows)

    @cached_property
    def free(self) -> list[str]:
        """The blocks that have anything to learn."""
        return [n for n, b in self.blocks.items() if b.role is not Role.FIXED and b.support.size]

    @cached_property
    def size(self) -> int:
        """The number of free coordinates."""
        return sum(self.blocks[name].support.size for name in self.free)

    def named(self, role: Role) -> list[str]:
        """The free blocks that have a role."""
        return [name for name in self.free if self.blocks[name].role is role]

    @property
    def has_vb(self) -> bool:
        """Whether enough of the blocks keep a posterior for the fit to be called VB."""
        return bool(self.named(Role.POSTERIOR))

    def penalty(self, beliefs: Beliefs) -> Any:
        """(batch,) what the priors take off F."""
        return total_penalty(self.blocks, beliefs)

    def prior_points(self, count: int, rng: Rng) -> Beliefs:
        """Draws of θ from its prior."""
        return sample_blocks(self.blocks, prior_beliefs(self.blocks, count), rng)

    @property
    def without_evidence(self) -> str | None:
        """Why ln p(x) is not defined, such as an improper prior; or None if it is."""
        return None

    def units(self, points: Beliefs) -> Mapping[str, Array]:
        """The size of a typical change near one point, for blocks whose `unit` depends on θ."""
        return {}
