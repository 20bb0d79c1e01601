"""Starts, from the covariance of the standardised columns.

Given the noise variances Ψ, the best loadings come from the leading eigenvectors of Ψ^−½ S Ψ^−½.
That solves PPCA outright. For factor analysis it leaves a function of Ψ alone, which Fisher scoring
climbs (Lawley and Maxwell's route) from one or several places.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.data.profile import Profile
from emvb.models.factors.expansion import HEYWOOD
from emvb.models.factors.scatter import scatter_root

#: Up to this many columns, whole eigendecompositions and Fisher informations are cheap.
_SMALL = 100
_LOW_NOISE = 0.02
#: A smaller share of the variance is lost in the rounding of S, though not in that of its root.
_RESOLVED = 1e-8
_STEPS, _COSTLY_STEPS = 40, 6


class Solutions(NamedTuple):
    """Standardised loadings (batch, d, k) and noise variances (batch, d).

    Attributes:
        misfit: (batch,) −2 ln p(x; θ) / n, up to a constant.
        values, vectors: The k leading eigenpairs of Ψ^−½ S Ψ^−½ and, if cheap, the next value.
    """

    loadings: Array
    noise: Array
    misfit: Array
    values: Array
    vectors: Array

    def take(self, members: Array) -> "Solutions":
        return Solutions(*(array[members] for array in self))


def _leading(root: Array, count: int) -> tuple[Array, Array]:
    """The largest eigenvalues of rootᵀ root for a batch, and their vectors; padded with zeros."""
    rows, d = root.shape[1:]
    gram = root @ root.mT if rows < d else root.mT @ root
    size = gram.shape[1]
    if size > max(_SMALL, 6 * count):
        from scipy.sparse.linalg import eigsh

        guess = np.random.default_rng(0).standard_normal(size)
        pairs = [eigsh(each, count, which="LA", v0=guess, tol=1e-4) for each in gram]
        values, vectors = map(np.array, zip(*pairs, strict=True))
    else:
        values, vectors = np.linalg.eigh(gram)
    values, vectors = values[:, ::-1][:, :count], vectors[..., ::-1][..., :count]
    if rows < d:
        vectors = root.mT @ vectors / np.sqrt(np.maximum(values, 1))[:, None]
    if short := count - values.shape[1]:
        return np.pad(values, [(0, 0), (0, short)]), np.pad(vectors, [(0, 0), (0, 0), (0, short)])
    return values, vectors


def _refined(root: Array, sd: Array, loadings: Array) -> tuple[Array, Array]:
    """Nearly `_leading` of root / sd, by one block Krylov step from nearby `loadings`.

    These are Ritz pairs, so the misfit that they give is the true one of their loadings.
    """
    sd, k = sd[..., None], loadings.shape[2]
    image = root.T @ (root @ (loadings / sd**2))
    basis = np.linalg.qr(np.concatenate([loadings, image], axis=2) / sd).Q
    values, axes = _leading(root @ (basis / sd), k)
    return values, basis @ axes


def _given_noise(root: Array, noise: Array, k: int, near: Solutions | None = None) -> Solutions:
    sd, (rows, d) = np.sqrt(noise), root.shape
    # Noise alone gives eigenvalues of up to about 4 d / rows, and a step leaves their share undone.
    if near is not None and d > _SMALL and 6 * k < rows and near.values.min() > 20 * d / rows:
        values, vectors = _refined(root, sd, near.loadings)
    else:
        values, vectors = _leading(root / sd[:, None], k + (d <= _SMALL))
    excess = np.maximum(values[:, :k] - 1, 0)
    vectors = vectors[..., :k] * (excess > 0)[:, None]
    misfit = (np.log(noise) + 1 / noise).sum(axis=1) + (np.log1p(excess) - excess).sum(axis=1)
    loadings = vectors * sd[..., None] * np.sqrt(excess)[:, None]
    return Solutions(loadings, noise, misfit, values, vectors)


def _principal_components(root: Array, k: int) -> Solutions:
    """The maximum of PPCA's likelihood, where S = rootᵀ root has an average variance of 1."""
    d = root.shape[1]
    values, vectors = _leading(root[None], k)
    rest = d - values[0, : d - 1].sum()
    if rest < _RESOLVED * d and k < min(root.shape):
        _, sizes, axes = np.linalg.svd(root, full_matrices=False)
        values, vectors, rest = sizes[None, :k] ** 2, axes.T[None, :, :k], np.sum(sizes[k:] ** 2)
    noise = max(rest / max(d - k, 1), 1e-28 if k < d else 1e-14)
    loadings = vectors * np.sqrt(np.maximum(values - noise, 0))[:, None]
    misfit = np.log(np.maximum(values, noise)).sum(axis=1) + (d - k) * np.log(noise)
    return Solutions(loadings, np.full((1, d), noise), misfit, values / noise, vectors)


def _scoring_step(found: Solutions, floor: float) -> tuple[Array, Array]:
    """The relative change in each noise variance, and the fall in misfit that it promises."""
    noise, vectors = found.noise, found.vectors
    slope = ((found.loadings**2).sum(axis=2) + noise - 1) / noise
    least = np.maximum(floor / noise, 0.05) - 1
    outside = np.maximum(1 - (vectors**2).sum(axis=2), 1e-12)
    step = -slope / outside**2
    if (d := noise.shape[1]) <= _SMALL:
        identity = np.eye(d)
        information = (identity - vectors @ vectors.mT) ** 2 / outside[..., None] / outside[:, None]
        # Variances that are heading for 0 go as far as they may, and the others allow for that.
        held = (step < least) & (outside < 0.05)
        system = np.where(held[..., None], identity, information + 1e-4 * identity)
        wanted = np.where(held, least * outside, -slope / outside)
        step = np.linalg.solve(system, wanted[..., None])[..., 0] / outside
    step = np.clip(step, least, 10)
    return step, -np.vecdot(slope, step) / 2


def _climb(root: Array, found: Solutions, floor: float, tolerance: float) -> Solutions:
    """Fisher scoring on each of a batch, in place. A step that fails is shortened."""
    batch, d, k = found.loadings.shape
    length = np.ones(batch)
    for _ in range(_STEPS if d <= _SMALL else _COSTLY_STEPS):
        step, promise = _scoring_step(found, floor)
        going = np.flatnonzero((np.abs(promise) > tolerance) & (length > 1e-2))
        if not len(going):
            break
        noise = found.noise * (1 + length[:, None] * step)
        trial = _given_noise(root, noise[going], k, found.take(going))
        better = trial.misfit < found.misfit[going] + 1e-14 * (d + trial.values[:, 0])
        length[going] = np.where(better, np.minimum(2 * length[going], 1), length[going] / 4)
        for array, new in zip(found, trial, strict=True):
            array[going[better]] = new[better]
    return found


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
        exact: Whether the maximum for S is the one that is sought.
    """

    root: Array
    unit: Array
    n: float
    isotropic: bool
    exact: bool
    rng: Rng

    @classmethod
    def of(
        cls, data: Data, profile: Profile, isotropic: bool, no_prior: bool, rng: Rng
    ) -> "Search":
        root = scatter_root(data, profile.mean)[:, 1:]
        squares, unit = np.einsum("ij,ij->j", root, root), units(profile, isotropic)
        root *= np.sqrt(profile.variance / unit / np.where(squares > 0, squares, 1))
        return cls(root, unit, data.n, isotropic, no_prior and not data.missing, rng)

    def _optima(self, k: int, count: int) -> Solutions:
        """Maxima of the likelihood, the best first; or, if it is not `exact`, one and some guesses.

        Those keep clear of the boundary, which EM would be slow to leave.
        """
        root, d = self.root, len(self.unit)
        if self.isotropic:
            return _principal_components(root, k)
        floor, tolerance = (HEYWOOD, 1e-3 / self.n) if self.exact else (_LOW_NOISE, 0.1 / self.n)
        noise = np.full(d, 0.5)
        if d <= _SMALL:
            # A column's variance given all the others is an upper limit on its noise.
            noise = (1 - k / (2 * d)) / np.linalg.inv(root.T @ root + 1e-3 * np.eye(d)).diagonal()
        found = _climb(
            root, _given_noise(root, np.maximum(noise, floor)[None], k), floor, tolerance
        )
        doubtful = self.exact and d <= _SMALL and _may_have_rivals(found)
        if others := max(count - 1, doubtful * min(16, 500 // d)):
            # Optima mostly differ in which columns have no noise.
            shares, chances = self.rng.uniform(0.1, 1, (others, d)), self.rng.random((others, d))
            guesses = np.where(chances < k / d, 0.05, 1) * shares * noise
            more = _given_noise(root, np.maximum(guesses, floor), k)
            more = _climb(root, more, floor, tolerance) if self.exact else more
            found = Solutions(*map(np.concatenate, zip(found, more, strict=True)))
            found = found.take(np.argsort(found.misfit, kind="stable")[:count])
        # A step here costs less than one of EM, so the last digits are found here too.
        return _climb(root, found, floor, max(1e-9 / self.n, 1e-14)) if self.exact else found

    def _restored(self, loadings: Array, noise: Array, blur: Array) -> tuple[Array, Array]:
        """EM cannot move a factor off 0, or part two equal starts, so they are blurred."""
        blur = np.where(loadings.any(axis=1, keepdims=True), blur, np.maximum(blur, 1e-6))
        loadings = loadings + blur * np.sqrt(noise[..., None]) * self.rng.normal(
            size=loadings.shape
        )
        return loadings * np.sqrt(self.unit)[:, None], noise * self.unit

    def of_full_size(self, k: int, count: int) -> tuple[Array, Array]:
        found = self._optima(k, count)
        members = np.arange(count) % len(found.misfit)
        blur = 0.3 * (np.arange(count) >= len(found.misfit))[:, None, None]
        return self._restored(found.loadings[members], found.noise[members], blur)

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
            loadings[member, :, : own.loadings.shape[2]], noise[member] = own.loadings, own.noise
        return self._restored(
            loadings, noise, 0.3 * (np.arange(count) >= len(chosen))[:, None, None]
        )
