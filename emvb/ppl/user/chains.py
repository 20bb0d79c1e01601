"""Draws of any latent variables, by Gibbs sampling for labels and Metropolis steps for the rest."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emvb.arrays import Array, Rng
from emvb.ppl.user.scores import Buckets, Expected, Theta
from emvb.ppl.user.structure import Structure

#: Each member of a batch runs this many chains side by side, which start with so many sweeps.
CHAINS, _WARM_UP = 16, 40
_ACCEPTANCE = 0.44


@dataclass(frozen=True, eq=False)
class Conditionals:
    """Sites of one colour are independent given the others, so they all move at once."""

    structure: Structure

    @cached_property
    def classes(self) -> list[tuple[Array, Buckets]]:
        """Each colour's sites, and a bucket for each of those."""
        colours, found = self.structure.colours, []
        for colour in range(colours.max(initial=-1) + 1):
            sites = np.flatnonzero(is_own := colours == colour)
            numbers = np.where(is_own, is_own.cumsum() - 1, len(sites))
            found.append((sites, self.structure.buckets(numbers, len(sites))))
        return found

    def scores(
        self, theta: Theta, z: Array, sites: Array, buckets: Buckets, values: Array | None = None
    ) -> Array:
        """(batch, values, settings, sites) the terms that touch some sites of one colour, with
        those at each of some values in turn; by default, at each of their states."""
        if values is None:
            values = np.arange(self.structure.sites.radices[sites[0]])[None, :, None, None]
        trials = z[:, None].repeat(values.shape[1], axis=1)
        trials[..., sites] = values
        table, _ = self.structure.scores.table(
            theta, trials.reshape(len(z), -1, z.shape[2]), buckets
        )
        return table[..., : len(sites)].reshape(*trials.shape[:3], -1)


@dataclass(frozen=True, eq=False)
class Chains(Conditionals):
    """A memory holds each chain's state, and ln of each site's step size."""

    @property
    def memory(self) -> int:
        return (CHAINS + 1) * self.structure.sites.count

    def sweeps(self, draws: int) -> int:
        # A Metropolis step is worth less than a draw from the conditional distribution.
        return -(-draws // CHAINS) * self._thinning

    @property
    def _thinning(self) -> int:
        return 1 if self.structure.sites.radices.all() else 3

    def passes(self, draws: int) -> float:
        """Roughly how many evaluations of the terms one E-step is worth."""
        radices = self.structure.sites.radices
        firsts = np.unique(self.structure.colours, return_index=True)[1]
        return float(self.sweeps(draws) * CHAINS * np.maximum(radices[firsts], 2).sum())

    def _sweep(self, theta: Theta, z: Array, steps: Array, pace: float, rng: Rng) -> None:
        for sites, buckets in self.classes:
            if self.structure.sites.radices[sites[0]]:
                scores = self.scores(theta, z, sites, buckets)
                z[..., sites] = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
                continue
            old = z[..., sites]
            new = old + np.exp(steps[..., sites]) * rng.standard_normal(old.shape)
            scores = self.scores(theta, z, sites, buckets, np.stack([old, new], axis=1))
            taken = scores[:, 1] - scores[:, 0] > -rng.exponential(size=old.shape)
            z[..., sites] = np.where(taken, new, old)
            steps[..., sites] += pace * (taken.mean(axis=1, keepdims=True) - _ACCEPTANCE)

    def infer(self, theta: Theta, memory: Array, draws: int, rng: Rng) -> tuple[Array, Expected]:
        """The average of ln p(x, z | θ) over at least so many draws, and the draws."""
        structure = self.structure
        state = memory.reshape(len(memory), CHAINS + 1, -1).copy()
        z, steps = state[:, :-1], state[:, -1:]
        if np.isnan(memory).any():
            z[:], steps[:] = structure.sites.random(CHAINS, rng), 0.0
            for sweep in range(_WARM_UP // (1 if self._thinning > 1 else 4)):
                self._sweep(theta, z, steps, 3.0 if sweep < _WARM_UP / 2 else 0.5, rng)
        kept = []
        for sweep in range(count := self.sweeps(draws)):
            # The steps adapt ever less as the draws grow, so that the chains become exact.
            self._sweep(theta, z, steps, 0.5 / count, rng)
            if (sweep + 1) % self._thinning == 0:
                kept.append(z.copy())
        memory[:], drawn = state.reshape(memory.shape), np.concatenate(kept, axis=1)
        table, run = structure.scores.table(theta, drawn, structure.together)
        weights = np.full(table.shape, 1 / drawn.shape[1])
        return table[..., 0].mean(axis=1), Expected(
            structure.scores, structure.together, drawn, weights, run
        )
