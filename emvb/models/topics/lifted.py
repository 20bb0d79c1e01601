"""Latent Dirichlet allocation for ADVI and NUTS, where documents are too long to sum z out.

The documents' proportions become a block. Given them, each word's topic is a sum of k terms.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from emvb.data import Data
from emvb.errors import InputError
from emvb.graph import Factor, Graph, Variable, each
from emvb.joint import Quantity
from emvb.kernels.simd import padded
from emvb.kernels.topics.mixing import differentiate
from emvb.models.topics.joint import TopicJoint, shared_out
from emvb.priors import Beliefs, Block, Dirichlet
from emvb.priors.part import Setting
from emvb.priors.supports import Simplex
from emvb.protocols import EXACT, EXACT_Q, Local, Q, Shard, Span


@dataclass(frozen=True, eq=False, kw_only=True)
class LiftedTopicJoint(TopicJoint):
    """Its statistics are each block's expected counts."""

    def declare(self, setting: Setting) -> dict[str, Block]:
        shape = int(setting.profile.extras["documents"]), self.k
        prior, dims = Dirichlet(np.broadcast_to(self.alpha, shape)), ("document", "component")
        own = setting.block("proportions", prior, Simplex(shape), dims, guess=1 / self.k)
        return super().declare(setting) | own

    def conditional(self, name: str, statistics: Any, beliefs: Beliefs) -> Dirichlet:
        return self.blocks[name].base.updated(statistics[name])

    @property
    def families(self) -> tuple[str, ...]:
        return (EXACT,)

    @property
    def kept(self) -> Mapping[str, Quantity]:
        return {}

    def check_estimable(self, data: Data) -> None:
        if data.weights is not None and (data.weights != 1).any():
            raise InputError(
                "these documents are so long that each needs its own proportions as coordinates, "
                "and copies cannot share them; repeat the rows in place of weights, or use vb"
            )

    def graph(self, data: Data) -> Graph:
        factor = Factor("word", {"words' topics": each(1)})
        return Graph([Variable("words' topics", 1, self.k)], [factor], len(data))

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        return len(data) * (6 + self.k / 2) + 10 * self.k * (self.documents + len(self.vocabulary))

    def spans(self, data: Data, rows: int) -> list[Span]:
        return super().spans(data, len(data))

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        topics = padded(beliefs["topics"].mean.mT, 0.0)
        shares = padded(beliefs["proportions"].mean, 0.0)

        def step(shard: Shard) -> Local:
            slopes, bags = (np.empty_like(shares), np.zeros_like(topics)), shard.encoded
            bounds = differentiate(shares, topics, bags.entries, *slopes)
            uses = (shares * slopes[0])[..., : self.k] * bags.copies[:, None]
            return Local(
                bounds @ bags.copies,
                lambda: {"topics": (topics * slopes[1]).mT[:, : self.k], "proportions": uses},
                shared_out(bounds, shard),
                counts=uses.sum(axis=1),
            )

        return step
