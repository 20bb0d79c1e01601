"""Draws from p(u | y) by Metropolis within Gibbs, for Monte Carlo EM.

Given the other terms, a term's levels are independent, so they all move at once. The chains live in
coordinates ε, where u = m + C ε has the best Gaussian q's mean and conditional covariances. There
one proposal suits every level, and chains that are kept between E-steps follow θ at no cost.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array, Rng
from emvb.kernels.linalg import outer, whiten
from emvb.kernels.softplus import gaussian, softplus
from emvb.models.logit import variational
from emvb.models.logit.predictor import Inferred, Predictor, System, Term, spread
from emvb.priors import Moments
from emvb.priors.normal import LOG_TWO_PI

#: So many chains are kept between E-steps. On small data they are copied, up to `_CELLS` logits.
CHAINS, _CELLS = 4, 2**14
_WARM_UP = 10


class _Frame(NamedTuple):
    """One term's m (batch, count, d, 1) and C, and its loadings on ε."""

    mean: Array
    root: Array
    term: Term

    @classmethod
    def of(cls, term: Term, q: Moments, precisions: Array) -> "_Frame":
        root = whiten(np.eye(term.d) + term.gram(precisions))[0].mT
        return cls(q.mean[..., None], root, term._replace(loadings=term.to_rows(root)))

    def effects(self, position: Array) -> Array:
        return self.mean + self.root @ position

    def slope(self, position: Array, residuals: Array) -> Array:
        """∇ ln p(y, u) in ε."""
        return self.term.to_levels(residuals) - self.root.mT @ self.effects(position)


def memory_size(counts: Sequence[int], structure: variational.Structure) -> int:
    """How many numbers are kept: q, and the chains."""
    effects = sum(count * d for count, (d, _) in zip(counts, structure, strict=True))
    return variational.memory_size(counts, structure) + effects * CHAINS


def sample(predictor: Predictor, draws: int, rng: Rng, memory: Array) -> Inferred:
    """Averages over about `draws` draws. The bound is that of ln p(y, u), with no entropy."""
    ends = np.cumsum([term.count * term.d * CHAINS for term in predictor.terms])
    q, kept = (
        variational.maximise(gaussian, predictor, memory[:, : -ends[-1]]),
        memory[:, -ends[-1] :],
    )
    frames = [
        _Frame.of(*pair, q.precisions) for pair in zip(predictor.terms, q.moments, strict=True)
    ]
    copies = max(min(draws // (4 * CHAINS), _CELLS // (CHAINS * predictor.offsets.size)), 1)
    warm_up = _WARM_UP if np.isnan(kept).any() else 1
    stored = np.where(np.isnan(kept), rng.standard_normal(kept.shape), kept)
    positions = [
        np.tile(own.reshape(*frame.mean.shape[:3], CHAINS), copies)
        for frame, own in zip(frames, np.split(stored, ends[:-1], axis=1), strict=True)
    ]
    effects = list(map(_Frame.effects, frames, positions))
    rows = _rows(predictor, predictor.offsets[..., None] + spread(predictor.terms, effects))

    sweeps, sums = -(-draws // (CHAINS * copies)), [np.zeros(())] * (1 + 3 * len(frames))
    for sweep in range(-warm_up, sweeps):
        for t, frame in enumerate(frames):
            positions[t], rows = _move(predictor, frame, positions[t], rows, rng)
        if sweep >= 0:
            sums = list(map(np.add, sums, _tally(frames, positions, rows)))
    kept[:] = np.hstack([own[..., :CHAINS].reshape(len(own), -1) for own in positions])
    return _estimates(predictor, q, frames, [each / (sweeps * CHAINS * copies) for each in sums])


def _rows(predictor: Predictor, logits: Array) -> Array:
    """(3, batch, rows, chains): the logits, the log-likelihoods, and their slopes."""
    y, n, (cost, chance, _) = (
        predictor.successes[:, None],
        predictor.trials[:, None],
        softplus(logits),
    )
    return np.stack([logits, y * logits - n * cost, y - n * chance])


def _move(
    predictor: Predictor, frame: _Frame, position: Array, rows: Array, rng: Rng
) -> tuple[Array, Array]:
    """A Langevin proposal that would be an exact draw if `stride` were 1 and ε were Gaussian."""
    term, stride = frame.term, rng.uniform(0.2, 1, position.shape[-1])
    noise, variance = rng.standard_normal(position.shape), stride * (2 - stride)
    step = stride * frame.slope(position, rows[2]) + np.sqrt(variance) * noise
    proposal, moved = position + step, _rows(predictor, rows[0] + term.to_rows(step))
    back = step + stride * frame.slope(proposal, moved[2])
    costs = frame.effects(proposal) ** 2 - frame.effects(position) ** 2 + back**2 / variance
    counting = term._replace(loadings=np.ones_like(term.loadings[..., :1]))
    odds = counting.to_levels(moved[1] - rows[1])[:, :, 0] - (costs - noise**2).sum(axis=2) / 2
    taken = odds > -rng.standard_exponential(odds.shape)
    rows = np.where(taken.take(term.levels, axis=1), moved, rows)
    return np.where(taken[:, :, None], proposal, position), rows


def _tally(frames: list[_Frame], positions: list[Array], rows: Array) -> list[Array]:
    """Sums over chains: of the rows, and for each term of ε, its slope s, and (ε + s) εᵀ."""
    ones = np.ones((rows.shape[-1], 1))
    sums = [rows[1:] @ ones]
    for frame, position in zip(frames, positions, strict=True):
        slope = frame.slope(position, rows[2])
        sums += [position @ ones, slope @ ones, (position + slope) @ position.mT]
    return sums


def _estimates(
    predictor: Predictor, q: Inferred, frames: list[_Frame], averages: list[Array]
) -> Inferred:
    """Control variates: E s = 0 and E s εᵀ = −I, and with them a Gaussian would leave no noise."""
    (by_row, residuals), firsts, slopes, seconds = averages[0], *(averages[i::3] for i in (1, 2, 3))
    # The precision of ε, in the linear model that fits locally.
    terms, priors = [frame.term for frame in frames], [f.root.mT @ f.root for f in frames]
    shifts = System(terms, q.curvatures, priors).solve(slopes)
    residuals = residuals[..., 0] - q.curvatures * spread(terms, shifts)[..., 0]
    moments, by_level = [], []
    for frame, first, shift, second in zip(frames, firsts, shifts, seconds, strict=True):
        centre, d = (first + shift)[..., 0], frame.term.d
        covariance = np.eye(d) + (second + second.mT) / 2 - outer(centre, centre)
        own = Moments(frame.effects(first + shift)[..., 0], frame.root @ covariance @ frame.root.mT)
        moments.append(own)
        by_level.append(-(own.mean**2 + own.variance + LOG_TWO_PI).sum(axis=-1) / 2)
    return q._replace(
        by_row=by_row[..., 0], by_level=by_level, moments=moments, residuals=residuals
    )
