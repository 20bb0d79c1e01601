"""Distributions that stand in for a posterior within one chamber."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, softmax

from emvb.arrays import Array, Rng
from emvb.bounds.marginal.replicates import Draws, effective_share, resample
from emvb.bounds.posteriors import Conjugate
from emvb.inference.density import Density
from emvb.kernels.linalg import diagonal, whiten
from emvb.priors import Beliefs
from emvb.priors.block import draw

_MOST_PARTS = 8
_ITERATIONS = 10


@dataclass(frozen=True, eq=False)
class Proposal:
    """A mixture of multivariate t: weights (parts,), centres (parts, size) and scale matrices."""

    weights: Array
    centres: Array
    scales: Array

    @classmethod
    def fit(cls, draws: Draws, rng: Rng) -> "Proposal":
        """A few rounds of EM, with as many parts as the draws can support."""
        u, weights = draws
        size, count = u.shape[1], effective_share(weights) * len(u)
        parts = int(np.clip(count / (size * (size + 20) / 2), 1, _MOST_PARTS))
        variances = weights @ (u - weights @ u) ** 2 + 1e-300
        scales = np.tile(np.diag(variances), (parts, 1, 1))
        proposal = cls(np.full(parts, 1 / parts), u[resample(weights, parts, rng)], scales)
        for _ in range(_ITERATIONS if parts > 1 else 1):
            claims = softmax(proposal._log_parts(u), axis=0) * weights + 1e-300
            masses = claims.sum(axis=1)
            centres = claims @ u / masses[:, None]
            gaps = u - centres[:, None]
            scatters = (gaps.mT * claims[:, None]) @ gaps
            # A few imagined draws of the typical spread keep a small part from collapsing.
            imagined = (2 + size / 4) / count
            typical = np.diag(diagonal(scatters).sum(axis=0) + 1e-12 * variances)
            scales = (scatters + imagined * typical) / (masses + imagined)[:, None, None]
            proposal = cls(masses, centres, scales)
        return proposal

    @property
    def _freedom(self) -> float:
        """Tails heavier than any posterior's, at about the same small cost in every dimension."""
        return 4.0 + 2 * self.centres.shape[1]

    @property
    def work(self) -> float:
        """Roughly the nanoseconds to draw one point and find its density."""
        parts, size = self.centres.shape
        return parts * (40 + 4 * size + size**2 / 4) + 20 * size

    def _log_parts(self, u: Array) -> Array:
        (factors, log_dets), nu, size = whiten(self.scales), self._freedom, u.shape[1]
        whitened = (
            (u - centre) @ factor.T for centre, factor in zip(self.centres, factors, strict=True)
        )
        distances = np.array([np.einsum("ij,ij->i", each, each) for each in whitened])
        constant = gammaln((nu + size) / 2) - gammaln(nu / 2) - size / 2 * np.log(nu * np.pi)
        heights = np.log(self.weights) + constant - log_dets / 2
        return heights[:, None] - (nu + size) / 2 * np.log1p(distances / nu)

    def log_density(self, u: Array) -> Array:
        return np.logaddexp.reduce(self._log_parts(u), axis=0)

    def sample(self, count: int, rng: Rng) -> Array:
        u = rng.standard_normal((count, self.centres.shape[1]))
        u *= np.sqrt(self._freedom / rng.chisquare(self._freedom, (count, 1)))
        parts = rng.choice(len(self.weights), count, p=self.weights)
        for part, root in enumerate(np.linalg.cholesky(self.scales)):
            u[parts == part] = self.centres[part] + u[parts == part] @ root.T
        return u


@dataclass(frozen=True, eq=False)
class Variational:
    """VB's q(θ). It is too narrow unless the labels are all but certain, and then it is exact."""

    density: Density
    beliefs: Beliefs

    @property
    def work(self) -> float:
        return 2000 + 200 * self.density.size

    def log_density(self, u: Array) -> Array:
        points = self.density.points(u)
        own = Conjugate(self.density, self.beliefs).log_density(points)
        return own + self.density.log_jacobian(points)[0]

    def sample(self, count: int, rng: Rng) -> Array:
        return self.density.locate(draw(self.density.blocks, self.beliefs, count, rng))
