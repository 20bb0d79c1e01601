"""The likelihood of a factor model as a function of the noise variances Ψ alone.

Given Ψ, the best loadings come from the k leading eigenpairs of Ψ^−½ S Ψ^−½, where S = rootᵀ root
is the covariance of the standardised columns. That solves PPCA outright. For factor analysis it
leaves a function of Ψ, which Fisher scoring climbs (Lawley and Maxwell's route).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import outer

#: Up to this many columns, whole eigendecompositions and Fisher informations are cheap.
FEW_COLUMNS = 100
#: A smaller share of the variance is lost in the rounding of S, though not in that of its root.
_RESOLVED = 1e-6
_STEPS, _COSTLY_STEPS = 40, 6


class Solutions(NamedTuple):
    """A batch of noise variances (batch, d), each with its best loadings.

    Attributes:
        misfit: (batch,) −2 ln p(x; θ) / n, up to a constant.
        slope: (batch, d) that of the misfit in ln Ψ.
        values: The k leading eigenvalues and, if there are few columns, the next one.
        vectors: (batch, d, k) their vectors, or 0 for a factor that explains nothing.
    """

    noise: Array
    misfit: Array
    slope: Array
    values: Array
    vectors: Array

    def take(self, members: Array) -> "Solutions":
        return Solutions(*[array[members] for array in self])

    def best_with(self, others: "Solutions", count: int) -> "Solutions":
        """The `count` of both batches that fit best, in order."""
        both = Solutions(*map(np.concatenate, zip(self, others, strict=True)))
        return both.take(np.argsort(both.misfit, kind="stable")[:count])

    @property
    def loadings(self) -> Array:
        """(batch, d, k)."""
        excess = np.maximum(self.values[:, : self.vectors.shape[2]] - 1, 0)
        return self.vectors * np.sqrt(outer(self.noise, excess))


def _leading(root: Array, count: int) -> tuple[Array, Array]:
    """The largest eigenvalues of rootᵀ root and their vectors, padded with zeros to `count`."""
    rows, d = root.shape
    gram = root @ root.T if rows < d else root.T @ root
    if len(gram) > max(FEW_COLUMNS, 6 * count):
        from scipy.sparse.linalg import eigsh

        guess = np.random.default_rng(0).standard_normal(len(gram))
        values, vectors = eigsh(gram, count, which="LA", v0=guess, tol=1e-4)
    else:
        values, vectors = np.linalg.eigh(gram)
    values, vectors = values[::-1][:count], vectors[:, ::-1][:, :count]
    if rows < d:
        vectors = root.T @ vectors / np.sqrt(np.maximum(values, 1))
    if short := count - len(values):
        return np.pad(values, (0, short)), np.pad(vectors, [(0, 0), (0, short)])
    return values, vectors


def principal_components(root: Array, k: int) -> Solutions:
    """The maximum of PPCA's likelihood, where S has an average variance of 1."""
    d = root.shape[1]
    values, vectors = _leading(root, k)
    rest = d - values[: d - 1].sum()
    if rest < _RESOLVED * d and k < min(root.shape):
        _, sizes, axes = np.linalg.svd(root, full_matrices=False)
        values, vectors, rest = sizes[:k] ** 2, axes[:k].T, np.sum(sizes[k:] ** 2)
    noise = max(rest / max(d - k, 1), 1e-28 if k < d else 1e-14)
    misfit = np.log(np.maximum(values, noise)).sum() + (d - k) * np.log(noise)
    found = np.full(d, noise), misfit, np.zeros(d), values / noise, vectors
    return Solutions(*[array[None] for array in found])


@dataclass(frozen=True, eq=False)
class Spectrum:
    """For many columns: only the leading eigenpairs, and the diagonal of the information."""

    root: Array
    k: int

    @staticmethod
    def of(root: Array, k: int) -> "Spectrum":
        rows, d = root.shape
        if d > FEW_COLUMNS:
            return Spectrum(root, k)
        return WholeSpectrum(root if rows >= d else np.pad(root, [(0, d - rows), (0, 0)]), k)

    @cached_property
    def ceiling(self) -> Array:
        """(d,) an upper limit on each noise variance at a maximum."""
        return np.ones(self.root.shape[1])

    @property
    def guess(self) -> Array:
        """(d,) noise variances to start from."""
        return self.ceiling / 2

    def at(self, noise: Array, near: Solutions | None = None) -> Solutions:
        """The solutions at some noise variances. Those `near` to them may save work."""
        sd, (rows, d) = np.sqrt(noise), self.root.shape
        # Noise alone gives eigenvalues of up to about 4 d / rows, and refining leaves their share.
        if near is not None and 6 * self.k < rows and near.values.min() > 20 * d / rows:
            pairs = list(map(self._refined, sd, near.loadings))
        else:
            pairs = [_leading(self.root / own, self.k) for own in sd]
        values, vectors = map(np.array, zip(*pairs, strict=True))
        excess = np.maximum(values - 1, 0)
        misfit = (np.log(noise) + 1 / noise).sum(axis=1) + (np.log1p(excess) - excess).sum(axis=1)
        slope = np.matvec(vectors**2, excess) + 1 - 1 / noise
        return Solutions(noise, misfit, slope, values, vectors * (excess > 0)[:, None])

    def _refined(self, sd: Array, loadings: Array) -> tuple[Array, Array]:
        """Nearly `_leading` of root / sd, by one step of the power method from nearby loadings.

        These are Ritz pairs, so the misfit that they give is the true one of their loadings.
        """
        sd = sd[:, None]
        image = (self.root @ (loadings / sd**2)).T @ self.root
        basis = np.linalg.qr(image.T / sd).Q
        values, axes = _leading(self.root @ (basis / sd), self.k)
        return values, basis @ axes

    def _step(self, found: Solutions, outside: Array, least: Array) -> Array:
        """Fisher scoring's relative change in each noise variance.

        Args:
            outside: The share of each column's axis that lies outside the leading eigenvectors.
            least: The lowest change that is allowed.
        """
        return -found.slope / outside**2

    def climb(self, found: Solutions, floor: Array | float, tolerance: float) -> Solutions:
        """Fisher scoring on each of a batch, in place, until it promises less than `tolerance`.

        A step that fails is shortened.
        """
        d = self.root.shape[1]
        going, lengths = np.arange(len(found.noise)), np.ones(len(found.noise))
        for _ in range(_STEPS if d <= FEW_COLUMNS else _COSTLY_STEPS):
            here = found.take(going)
            least = np.maximum(floor / here.noise, 0.05) - 1
            outside = np.maximum(1 - np.vecdot(here.vectors, here.vectors), 1e-12)
            step = np.minimum(np.maximum(self._step(here, outside, least), least), 10)
            worthwhile = (np.abs(np.vecdot(here.slope, step)) > 2 * tolerance) & (lengths > 1e-2)
            if not worthwhile.all():
                going, lengths, step = going[worthwhile], lengths[worthwhile], step[worthwhile]
                if not len(going):
                    break
                here = here.take(worthwhile)
            trial = self.at(here.noise * (1 + lengths[:, None] * step), here)
            better = trial.misfit < here.misfit + 1e-14 * (d + trial.values[:, 0])
            lengths = np.where(better, np.minimum(2 * lengths, 1), lengths / 4)
            moved, trial = (going, trial) if better.all() else (going[better], trial.take(better))
            for array, new in zip(found, trial, strict=True):
                array[moved] = new
        return found


class WholeSpectrum(Spectrum):
    """For few columns: every eigenpair, and the whole information. `root` has at least d rows.

    The misfit and its slope come from the lesser eigenvalues, so they keep their digits as a noise
    variance goes to 0 and takes a leading eigenvalue to infinity.
    """

    @cached_property
    def _covariance(self) -> Array:
        return self.root.T @ self.root

    @cached_property
    def _identity(self) -> Array:
        return np.eye(self.root.shape[1])

    @cached_property
    def ceiling(self) -> Array:
        """Each column's variance given all the others."""
        return 1 / np.linalg.inv(self._covariance + 1e-3 * self._identity).diagonal()

    @property
    def guess(self) -> Array:
        return (1 - self.k / (2 * len(self.ceiling))) * self.ceiling

    def at(self, noise: Array, near: Solutions | None = None) -> Solutions:
        k, scale = self.k, noise**-0.5
        if noise.min() > _RESOLVED:
            values, vectors = np.linalg.eigh(self._covariance * outer(scale, scale))
            values, vectors = values[:, ::-1], vectors[..., ::-1]
        else:
            _, sizes, axes = np.linalg.svd(self.root * scale[:, None], full_matrices=False)
            values, vectors = sizes**2, axes.mT
        explained = np.maximum(values, 1)
        explained[:, k:] = 1
        rest = values / explained
        misfit = (np.log(noise * explained) + rest).sum(axis=1)
        slope, used = np.matvec(vectors**2, 1 - rest), values[:, None, :k] > 1
        return Solutions(noise, misfit, slope, values[:, : k + 1], vectors[..., :k] * used)

    def _step(self, found: Solutions, outside: Array, least: Array) -> Array:
        projection = self._identity - found.vectors @ found.vectors.mT
        system = projection**2 / outer(outside, outside) + 1e-4 * self._identity
        wanted = -found.slope / outside
        # Variances that are heading for 0 go as far as they may, and the others allow for that.
        if (held := (wanted < least * outside) & (outside < 0.05)).any():
            system = np.where(held[..., None], self._identity, system)
            wanted = np.where(held, least * outside, wanted)
        return np.linalg.solve(system, wanted[..., None])[..., 0] / outside
