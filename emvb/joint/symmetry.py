"""The changes of θ that leave both the prior and the likelihood as they are."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.joint.blocks import Parameterised
from emvb.priors import Beliefs, Role
from emvb.priors.block import batch_size


class Symmetry(Parameterised):
    @cached_property
    def classes(self) -> list[Array]:
        """Sets of components that can swap labels."""
        return self.swappable(())

    def swappable(self, pinned: Sequence[int]) -> list[Array]:
        """The classes of components that neither a fixed block nor being `pinned` tells apart."""
        fixed = [block for block in self.blocks.values() if block.role is Role.FIXED]

        def alike(i: int, j: int) -> bool:
            order = np.arange(self.k)
            order[[i, j]] = j, i
            same = (np.array_equal(b.permute(b.guess, order[None]), b.guess) for b in fixed)
            return i not in pinned and j not in pinned and all(same)

        classes: list[list[int]] = []
        for j in range(self.k):
            if (own := next((c for c in classes if alike(c[0], j)), None)) is None:
                classes.append([j])
            else:
                own.append(j)
        return [np.array(members) for members in classes]

    def order(self, beliefs: Beliefs) -> Array:
        """(batch, k) the components in their standard order."""
        return np.tile(np.arange(self.k), (batch_size(beliefs), 1))

    def canonical(self, beliefs: Beliefs) -> Beliefs:
        """The standard one of the copies that any other symmetry makes, such as changes of sign."""
        return beliefs

    def nearest(self, beliefs: Beliefs, pivot: Beliefs) -> Beliefs:
        """The copy that is nearest to a batch of one. Unlike a rule, this cuts through no mode."""
        return self.canonical(beliefs)

    def mirrors(self, best: Beliefs, data: Data, rng: Rng) -> list[Beliefs] | None:
        """Copies of an optimum by a symmetry that is not declared; None if there are too many."""
        return []

    @property
    def log_copies(self) -> float:
        """ln of the number of those copies, not counting any continuous symmetry."""
        return 0.0

    @property
    def redundant(self) -> int:
        """The directions, such as rotations, along which the likelihood is flat by construction."""
        return 0
