"""Starts for a factor model: maxima of the likelihood of the standardised columns' covariance."""

from dataclasses import dataclass

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.data.profile import Profile
from emvb.models.factors.expansion import HEYWOOD
from emvb.models.factors.scatter import scatter_root
from emvb.models.factors.spectrum import FEW_COLUMNS, Solutions, Spectrum, principal_components

#: Starts for EM to climb from keep this share of each variance as noise.
_LOW_NOISE = 0.02
#: The nats within which rival maxima are climbed, and then the best of them.
_ROUGHLY, _EXACTLY = 5e-3, 5e-10


def _may_have_rivals(found: Solutions) -> bool:
    """Better optima turn up where the weakest factor's eigenvalue is near the next, or where one
    column has most of a factor to itself."""
    weak = found.values[0, -2] < 2 * found.values[0, -1]
    return bool(weak or np.vecdot(found.vectors, found.vectors).max() > 0.7)


def units(profile: Profile, isotropic: bool) -> Array:
    """(d,) the variance that standardises each column."""
    variance = profile.variance
    return np.full(len(variance), variance.mean()) if isotropic else variance


@dataclass(frozen=True, eq=False)
class Search:
    """Its results are loadings (count, d, k) and noise variances (count, d), in the data's units.

    Attributes:
        root: S = rootᵀ root. Missing cells weaken its correlations.
        exact: Whether to find the very maximum for S, rather than rough starts for EM.
    """

    root: Array
    unit: Array
    n: float
    isotropic: bool
    exact: bool
    rng: Rng

    @classmethod
    def of(cls, data: Data, profile: Profile, isotropic: bool, exact: bool, rng: Rng) -> "Search":
        root = scatter_root(data, profile.mean)[:, 1:]
        squares, unit = np.einsum("ij,ij->j", root, root), units(profile, isotropic)
        root *= np.sqrt(profile.variance / unit / np.where(squares > 0, squares, 1))
        return cls(root, unit, data.n, isotropic, exact, rng)

    def _optima(self, k: int, count: int) -> Solutions:
        """Up to `count` starts with k factors, the best first."""
        if self.isotropic:
            return principal_components(self.root, k)
        return (self._maxima if self.exact else self._rough)(Spectrum.of(self.root, k), count)

    def _guesses(self, spectrum: Spectrum, count: int) -> Array:
        """(count, d) random noise variances. Maxima mostly differ in which columns have none."""
        d = len(self.unit)
        shares, chances = self.rng.uniform(0.1, 1, (count, d)), self.rng.random((count, d))
        return np.where(chances < spectrum.k / d, 0.05, 1) * shares * spectrum.guess

    def _rough(self, spectrum: Spectrum, count: int) -> Solutions:
        """A near maximum, and guesses. All avoid the boundary, which EM is slow to leave."""
        first = spectrum.at(np.maximum(spectrum.guess, _LOW_NOISE)[None])
        found = spectrum.climb(first, _LOW_NOISE, 0.1 / self.n)
        if count == 1:
            return found
        guesses = np.maximum(self._guesses(spectrum, count - 1), _LOW_NOISE)
        return found.best_with(spectrum.at(guesses), count)

    def _maxima(self, spectrum: Spectrum, count: int) -> Solutions:
        """Maxima of the likelihood to the last digit, since a step here costs less than EM's."""
        d, tolerance = len(self.unit), 2 * _ROUGHLY / self.n
        floor = spectrum.ceiling * HEYWOOD / 3
        # A variance this low is as good as 0 for comparing maxima, and takes fewer steps to reach.
        low = spectrum.ceiling * min(tolerance, 1e-3) if d <= FEW_COLUMNS else floor
        found = spectrum.climb(spectrum.at(spectrum.guess[None]), low, tolerance)
        doubtful = d <= FEW_COLUMNS and _may_have_rivals(found)
        if others := max(count - 1, doubtful * min(16, 500 // d)):
            rivals = spectrum.climb(spectrum.at(self._guesses(spectrum, others)), low, tolerance)
            found = found.best_with(rivals, count)
        return spectrum.climb(found, floor, max(2 * _EXACTLY / self.n, 1e-14))

    def _restored(self, loadings: Array, noise: Array, distinct: int) -> tuple[Array, Array]:
        """Starts in the data's units, of which only the first so many are `distinct`.

        EM cannot move a factor off 0, or part two equal starts, so those are blurred.
        """
        blur = 0.3 * (np.arange(len(noise)) >= distinct)[:, None, None]
        blur = np.where(loadings.any(axis=1, keepdims=True), blur, np.maximum(blur, 1e-6))
        loadings = self.rng.normal(loadings, blur * np.sqrt(noise[..., None]))
        return loadings * np.sqrt(self.unit)[:, None], noise * self.unit

    def of_full_size(self, k: int, count: int) -> tuple[Array, Array]:
        found = self._optima(k, count)
        members = np.arange(count) % len(found.misfit)
        return self._restored(found.loadings[members], found.noise[members], len(found.misfit))

    def of_several_sizes(self, k: int, count: int) -> tuple[Array, Array]:
        """VB switches factors off but never on, so it starts from k and from the best sizes.

        Those are judged by half of BIC's penalty.
        """
        d = len(self.unit)
        found: list[Solutions] = []
        criteria: list[float] = []
        # Every size up to ten, and then steps of a fifth.
        size = 1
        while size < k and (len(found) < 3 or np.argmin(criteria) > len(found) - 3):
            found.append(self._optima(size, 1))
            price = size * (d - (size - 1) / 2) * np.log(max(self.n, 3)) / 2
            criteria.append(self.n * found[-1].misfit[0] + price)
            size += max(size // 5, 1)
        ranked, found = np.argsort(criteria).tolist(), [*found, self._optima(k, 1)]
        # A lone start has a factor to spare, since it could shed one but not gain one.
        ranked = [ranked[0] + 1] if count == 1 and ranked else ranked
        ranked.insert(min(max(count - 1, 1), 3), -1)
        chosen = [found[i] for i in ranked]
        loadings, noise = np.zeros((count, d, k)), np.empty((count, d))
        for member in range(count):
            own = chosen[member % len(chosen)]
            loadings[member, :, : own.vectors.shape[2]], noise[member] = own.loadings, own.noise
        return self._restored(loadings, noise, distinct=len(chosen))
