"""How the chains' states make a row's mean, as a regression with treatment contrasts.

The mean is Bᵀ φ. Row 0 of the coefficients B is the baseline, the mean with every chain in state 0,
and each other row is what one state of one chain adds to it. So φ is a 1, and then the chains'
one-hot vectors s, each without its first entry.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emvb.arrays import Array


@dataclass(frozen=True)
class Design:
    chains: int
    k: int

    @property
    def terms(self) -> int:
        return 1 + self.chains * (self.k - 1)

    @property
    def names(self) -> tuple[str, ...]:
        states = (f"chain {m} state {j}" for m in range(self.chains) for j in range(1, self.k))
        return "baseline", *states

    @cached_property
    def features(self) -> Array:
        """(terms, M k) the matrix that takes s to φ."""
        indicators = np.kron(np.eye(self.chains), np.eye(self.k)[1:])
        return np.vstack([np.full(self.chains * self.k, 1 / self.chains), indicators])

    @cached_property
    def average(self) -> Array:
        """(terms,) the mean of φ over all the joint states."""
        return self.features.sum(axis=1) / self.k

    @cached_property
    def deviations(self) -> Array:
        """(terms, M k) the matrix that takes s to φ − `average`."""
        return self.features @ np.kron(np.eye(self.chains), np.eye(self.k) - 1 / self.k)

    @cached_property
    def contrasts(self) -> Array:
        """(terms, M k) the matrix that makes B from any contributions that add up to the mean."""
        first = np.eye(self.k)[:1]
        differences = np.kron(np.eye(self.chains), np.eye(self.k)[1:] - first)
        return np.vstack([np.tile(first, self.chains), differences])

    def means(self, probabilities: Array, coefficients: Array) -> Array:
        """(rows, d) the rows' expected means, from their states' probabilities (rows, M, k)."""
        others = probabilities[..., 1:].reshape(len(probabilities), -1)
        return coefficients[0] + others @ coefficients[1:]

    def effects(self, coefficients: Array) -> Array:
        """(..., M, k, d) what each state adds to the mean, less the average over its chain."""
        flat = self.deviations.T @ coefficients
        return flat.reshape(*flat.shape[:-2], self.chains, self.k, -1)

    def coefficients(self, offset: Array, effects: Array) -> Array:
        """B for the means offset + Σ_m effects[m, z_m]."""
        found = self.contrasts @ effects.reshape(*effects.shape[:-3], -1, effects.shape[-1])
        found[..., 0, :] += offset
        return found
