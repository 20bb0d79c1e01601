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
from emvb.models.topics.joint import TopicJoint, shared_out
from emvb.priors import Beliefs, Block, Dirichlet
from emvb.priors.distribution import safe_log
from emvb.priors.part import Setting
from emvb.priors.supports import Simplex
from emvb.protocols import EXACT, EXACT_Q, Local, Q, Shard, Span


@dataclass(frozen=True, eq=False, kw_only=True)
class LiftedTopicJoint(TopicJoint):
    """Its statistics are each block's expected counts. It is small, so its tables are dense."""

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
        return self.documents * len(self.vocabulary) * (15 + self.k)

    @property
    def scratch(self) -> int:
        return 2 * self.k

    def spans(self, data: Data, rows: int) -> list[Span]:
        return super().spans(data, len(data))

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        topics, proportions = beliefs["topics"].mean, beliefs["proportions"].mean

        def step(shard: Shard) -> Local:
            counts, copies = shard.encoded.dense, shard.encoded.copies
            chances = np.where(counts > 0, proportions @ topics, 1)
            bounds, ratios = (
                np.vecdot(safe_log(chances), counts),
                copies[:, None] * counts / chances,
            )
            uses = proportions * (ratios @ topics.mT)
            return Local(
                bounds @ copies,
                lambda: {"topics": topics * (proportions.mT @ ratios), "proportions": uses},
                shared_out(bounds, shard),
                counts=uses.sum(axis=1),
            )

        return step
