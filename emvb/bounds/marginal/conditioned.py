"""A proposal for a lifted joint: θ from a few t's, and then z from a Gaussian that follows θ.

The spread of z changes with θ, so no one Gaussian fits them both. But θ alone has few coordinates,
and z is nearly Gaussian given θ.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self, runtime_checkable

import numpy as np

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.modes import variational_optimum
from emvb.bounds.marginal.proposal import Proposal
from emvb.bounds.marginal.replicates import Draws
from emvb.data import Data
from emvb.inference.density import Density
from emvb.kernels.linalg import diagonal, whiten
from emvb.methods import METHODS, family_of
from emvb.priors import Beliefs, Normal, Role
from emvb.priors.block import draw
from emvb.priors.normal import LOG_TWO_PI
from emvb.problem import Problem
from emvb.protocols import EXACT, Q

#: z follows θ for this many of the proposal's sds. Beyond them, it would be slow to find.
_REACH = 5.0
#: VB's variances are multiplied by this, since they are too small.
_WIDER = 3.0
_CELLS = 2**20


@runtime_checkable
class ProposesLatents(Protocol):
    """A lifted joint that can approximate p(z | x; θ)."""

    @property
    def latent_blocks(self) -> list[str]: ...

    def propose_latents(self, data: Data) -> Callable[[Beliefs], Normal]: ...


@dataclass(frozen=True, eq=False)
class Conditioned:
    """
    Attributes:
        outer: The proposal for the coordinates `theta`.
        given: From a batch of θ to the Gaussian for the coordinates `latent`.
        work: Roughly the nanoseconds to draw one point and find its density.
    """

    density: Density
    theta: Array
    latent: Array
    outer: Proposal
    given: Callable[[Beliefs], Normal]
    work: float

    @classmethod
    def of(cls, problem: Problem, work: float, rng: Rng) -> Self | None:
        """About VB's posterior, if the model can propose z and VB is affordable."""
        density, plain = problem.density(), problem.collapsed
        if not isinstance(joint := density.joint, ProposesLatents):
            return None
        if not plain.joint().free or (fitted := variational_optimum(problem, work, rng)) is None:
            return None
        own, index = Density(plain.sweep(Role.MODE)), np.arange(density.size)
        theta, latent = (
            np.concatenate([index[density.slots[name]] for name in names])
            for names in (own.slots, joint.latent_blocks)
        )
        u = own.locate(draw(own.blocks, fitted.beliefs, 200 + 50 * own.size, rng))
        scale = _WIDER * np.cov(u.T).reshape(1, own.size, own.size)
        outer = Proposal(np.ones(1), u.mean(axis=0)[None], scale)
        step = own.sweep.work_under(Q(family_of(METHODS["vb"], plain) or EXACT))
        cost = 6 * step + len(latent) ** 2 * (20 + len(latent) / 8)
        return cls(density, theta, latent, outer, joint.propose_latents(plain.condensed), cost)

    def refitted(self, draws: Draws, rng: Rng) -> Self:
        own = Draws(draws.coordinates[:, self.theta], draws.weights)
        return replace(self, outer=Proposal.fit(own, rng))

    def _pieces(self, count: int) -> list[slice]:
        size = 1 + _CELLS // (len(self.latent) ** 2 + 20 * len(self.density.sweep.data))
        return [slice(start, start + size) for start in range(0, count, size)]

    def _latents(self, theta: Array) -> tuple[Array, Array, Array, Array]:
        """The Gaussian's mean and precision, and that `whiten`ed."""
        centres, reach = self.outer.centres, _REACH * np.sqrt(diagonal(self.outer.scales))
        u = np.zeros((len(theta), self.density.size))
        u[:, self.theta] = theta.clip((centres - reach).min(axis=0), (centres + reach).max(axis=0))
        q = self.given(self.density.points(u))
        return q.mean, q.precision[:, 0], *whiten(q.precision[:, 0])

    def sample(self, count: int, rng: Rng) -> Array:
        u = rng.standard_normal((count, self.density.size))
        u[:, self.theta] = self.outer.sample(count, rng)
        for piece in self._pieces(count):
            mean, _, factor, _ = self._latents(u[piece, self.theta])
            u[piece, self.latent] = mean + np.vecmat(u[piece, self.latent], factor)
        return u

    def log_density(self, u: Array) -> Array:
        logs = self.outer.log_density(u[:, self.theta]) - len(self.latent) * LOG_TWO_PI / 2
        for piece in self._pieces(len(u)):
            mean, precision, _, log_det = self._latents(u[piece, self.theta])
            gaps = u[piece, self.latent] - mean
            logs[piece] += (log_det - np.vecdot(gaps, np.matvec(precision, gaps))) / 2
        return logs
