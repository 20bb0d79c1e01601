"""The logistic mixed model with its effects among the blocks, for ADVI, NUTS and the evidence.

The blocks are u ~ N(0, I), and b = L u is derived. Binary rows say little about any one group, so
b and its variance would form a funnel.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters
from emvb.data import Data
from emvb.graph import Factor, Graph
from emvb.joint import Quantity
from emvb.kernels.softplus import softplus
from emvb.models.logit import importance
from emvb.models.logit.predictor import Term, spread
from emvb.models.mixed.effects import FIXED, Varying
from emvb.models.mixed.logistic.joint import LogisticMixed
from emvb.models.mixed.logistic.rows import Counts
from emvb.priors import Beliefs, Block, Normal, Point
from emvb.priors.part import Setting
from emvb.priors.supports import Real
from emvb.protocols import EXACT, EXACT_Q, Fitted, Local, Q, Shard


def _standardised(term: Varying) -> str:
    return f"{term.prefix}standardised_effects"


@dataclass(frozen=True, eq=False, kw_only=True)
class LiftedLogistic(LogisticMixed):
    """Its statistics are the slopes of ln p(y | θ, u), by the names of β and of each u."""

    def declare(self, setting: Setting) -> dict[str, Block]:
        blocks = super().declare(setting)
        for term in self.effects.terms:
            shape = len(term.present), term.q
            prior = Normal(np.zeros(shape), np.ones((*shape, 1, 1)))
            blocks |= setting.block(_standardised(term), prior, Real(shape), term.dims[:2], guess=0)
        return blocks

    @property
    def families(self) -> tuple[str, ...]:
        return (EXACT,)

    def graph(self, data: Data) -> Graph:
        return Graph([], [Factor(self.effects.design.response, {}, cost=self.work(data))])

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        return len(data) * (15.0 + 2 * self.width)

    def _effects(self, points: Beliefs) -> list[Array]:
        """(batch, groups, q) each grouping's b, in the stored basis."""
        roots = zip(self.effects.terms, self.roots(points), strict=True)
        return [points[_standardised(term)].mean @ root.mT for term, (root, _) in roots]

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        roots, names = self.roots(beliefs), self.latent_blocks
        effects = [beliefs[name].mean[..., None] for name in names]

        def infer(shard: Shard) -> Local:
            rows, frequencies = shard.encoded, shard.frequencies
            parts = zip(self._numbers, rows.codes, rows.groups, roots, strict=True)
            terms = [
                Term(numbers[codes], numbers[-1] + 1, groups.z @ root)
                for numbers, codes, groups, (root, _) in parts
            ]
            logits = beliefs[FIXED].mean @ rows.x.T + rows.offset + spread(terms, effects)[..., 0]
            cost, chance, _ = softplus(logits)
            shares = rows.successes * logits - rows.trials * cost + rows.constants

            def statistics() -> dict[str, Array]:
                residuals = frequencies * (rows.successes - rows.trials * chance)
                slopes = (term.to_levels(residuals[..., None])[..., 0] for term in terms)
                return {FIXED: residuals @ rows.x, **dict(zip(names, slopes, strict=True))}

            return Local(shares @ frequencies, statistics, shares)

        return infer

    @cached_property
    def _numbers(self) -> list[Array]:
        """For each grouping, the position of each code among those of the training groups."""
        return [np.cumsum(np.bincount(term.present)) - 1 for term in self.effects.terms]

    def gradient(self, name: str, statistics: Any, points: Beliefs) -> Array:
        prior = self.blocks[name].prior_gradient(points[name].mean)
        if name in statistics:
            return statistics[name] + prior
        term = next(term for term in self.effects.terms if name in term.sets)
        own, part, factor = _standardised(term), term.sets[name], points[name].whitened[0]
        # Back through the Cholesky factor: Lᵀ ∇G L is symmetric, with half Lᵀ ∇L's lower triangle.
        product = statistics[own][..., part].mT @ points[own].mean[..., part]
        symmetric = np.where(np.tri(product.shape[1], dtype=bool), product, product.mT)
        return factor.mT @ symmetric[:, None, None] @ factor / 2 + prior

    @property
    def latent_blocks(self) -> list[str]:
        return list(map(_standardised, self.effects.terms))

    def propose_latents(self, data: Data) -> Callable[[Beliefs], Normal]:
        """A Gaussian near p(u | y; θ), for all the `latent_blocks` in one vector."""
        rows = Counts.of(self.effects.rows(data), data.frequencies())
        return lambda points: importance.dense_proposal(self._predictor(points, rows))

    def adopt(self, centres: Parameters) -> Parameters:
        own = {name: centres[name] for name in self.blocks if name in centres}
        points = {name: Point(value) for name, value in own.items()}
        for term, (root, _) in zip(self.effects.terms, self.roots(points), strict=True):
            stored = centres[term.latent] @ term.basis.inverse.T
            own[_standardised(term)] = np.linalg.solve(root, stored.mT).mT
        return own

    # What a fit reports.

    @cached_property
    def _collapsed(self) -> LogisticMixed:
        return LogisticMixed(effects=self.effects, blocks=self.blocks)

    @cached_property
    def kept(self) -> Mapping[str, Quantity]:
        return {}

    @cached_property
    def derived(self) -> Mapping[str, Quantity]:
        return {**self._collapsed.derived, **self._collapsed.kept}

    def derive(self, values: Parameters) -> Parameters:
        effects = self._effects({name: Point(value) for name, value in values.items()})
        own = {
            t.latent: b @ t.basis.matrix.T for t, b in zip(self.effects.terms, effects, strict=True)
        }
        return self._collapsed.derive(values) | own

    @property
    def shown(self) -> list[str]:
        return [name for name in super().shown if name not in self.latent_blocks]

    def effect_means(self, fitted: Fitted, term: Varying) -> Array:
        effects = self._effects(fitted.beliefs)[self.effects.terms.index(term)]
        return effects.mean(axis=0) @ term.basis.matrix.T
