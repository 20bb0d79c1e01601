"""Where fits start, and where they go from an optimum to look for a better one.

A guess keeps some chains (none, at first) and renews the others in one of two ways. Fitting one
ordinary HMM at a time to what the rest leave finds chains that show in directions of their own.
Random effects let EM itself part those that do not. Neither depends on the data's units.
"""

from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.data.profile import Profile
from emvb.kernels import chain
from emvb.kernels.linalg import whiten
from emvb.kernels.simd import padded
from emvb.layouts import edges_of
from emvb.models.factorial.design import Design
from emvb.priors import Beliefs, Point

#: Guesses are made from about this many rows.
ROWS = 2000
#: So many HMMs take a few iterations each, and the best of them some more.
_CANDIDATES, _TRIAL, _FINISH = 8, 4, 8


class _Style(NamedTuple):
    """A kind of random guess: the shares of the variance that go to the new chains' effects and to
    the noise, and the chance that a chain stays where it is, rather than drawing a state anew."""

    effects: float
    noise: float
    stickiness: float


#: Sticky guesses never find chains that alternate, and timid ones seldom find rare states.
_STYLES = _Style(0.5, 0.5, 0.9), _Style(2, 0.15, 0), _Style(2, 0.15, 0.9), _Style(0.5, 0.5, 0)
#: Past this many chains, bold guesses lock them into poor places, so only timid ones are made.
_MANY_CHAINS, _TIMID_STYLES = 10, (_STYLES[0], _STYLES[0], _STYLES[-1])


class Chains(NamedTuple):
    """Some chains' marginals (chains, k, rows) and transitions (chains, k, k)."""

    marginals: Array
    transitions: Array


class _Guess(NamedTuple):
    """θ for whitened rows."""

    coefficients: Array
    covariance: Array
    transitions: Array


@dataclass(eq=False)
class Guesser:
    """Works on the rows as `x` (d, rows): with no gaps, whitened, and padded to whole lanes."""

    design: Design
    profile: Profile
    data: Data
    rng: Rng

    def __post_init__(self) -> None:
        mean, variance = self.profile.mean, self.profile.variance
        self._styles = cycle(_TIMID_STYLES if self.design.chains > _MANY_CHAINS else _STYLES)
        frequencies = self.data.frequencies()
        sd = np.sqrt(np.where(variance > 0, variance, 1.0))[:, None]
        self.weights, self.edges = padded(frequencies / frequencies.max(), 0.0), edges_of(self.data)
        x = padded(_filled((self.data.cells() - mean[:, None]) / sd))
        root = np.linalg.cholesky(self._covariance(x))
        self.x, self.root = np.linalg.solve(root, x), sd * root

    def fresh(self, count: int) -> Beliefs:
        k = self.design.k
        none = Chains(np.empty((0, k, len(self.weights))), np.empty((0, k, k)))
        # Fitting to residuals costs far more than a random guess, and its results vary less.
        guesses = (self._at_random if i % 4 else self._by_residuals for i in range(count))
        return self._points([guess(none) for guess in guesses])

    def revised(self, found: Chains, count: int, may_idle: bool) -> Beliefs:
        """Guesses that each renew two or three of the chains that were found.

        Under a prior a chain may cost more than it explains, so one guess then idles the last.
        """
        marginals, chains = padded(found.marginals), self.design.chains
        guesses = [self._idle(Chains(marginals[:-1], found.transitions[:-1]))] if may_idle else []
        for index in range(count - len(guesses)):
            kept = self.rng.permutation(chains)[min(2 + index // 2 % 2, chains - 1) :]
            renew = self._at_random if index % 2 else self._by_residuals
            guesses.append(renew(Chains(marginals[kept], found.transitions[kept])))
        return self._points(guesses)

    def _idle(self, kept: Chains) -> _Guess:
        (coefficients, residuals), k = self._regress(kept.marginals), self.design.k
        coefficients = np.vstack([coefficients, np.zeros((k - 1, len(self.x)))])
        transitions = np.array([*kept.transitions, np.eye(k)[np.zeros(k, dtype=int)]])
        return _Guess(coefficients, self._covariance(residuals), transitions)

    def _points(self, guesses: list[_Guess]) -> Beliefs:
        coefficients, covariance, transitions = map(np.array, zip(*guesses, strict=True))
        coefficients = coefficients @ self.root.T
        coefficients[:, 0] += self.profile.mean
        # EM could never move a probability off 0.
        transitions = 0.99 * transitions + 0.01 / self.design.k
        return {
            "initial": Point(transitions.mean(axis=2)),
            "transitions": Point(transitions),
            "coefficients": Point(coefficients),
            "covariance": Point((self.root @ covariance @ self.root.T)[:, None, None]),
        }

    def _covariance(self, x: Array) -> Array:
        return x * self.weights @ x.T / self.weights.sum() + 1e-9 * np.eye(len(x))

    def _regress(self, marginals: Array) -> tuple[Array, Array]:
        """The coefficients of the rows on some chains' marginals, and the residuals."""
        features = np.vstack([np.ones(len(self.weights)), *marginals[:, 1:]])
        weighted = features * self.weights
        gram = weighted @ features.T + 1e-6 * np.eye(len(features))
        coefficients = np.linalg.solve(gram, weighted @ self.x.T)
        return coefficients, self.x - coefficients.T @ features

    def _at_random(self, kept: Chains) -> _Guess:
        coefficients, residuals = self._regress(kept.marginals)
        style, covariance = next(self._styles), self._covariance(residuals)
        new = Design(self.design.chains - len(kept.marginals), self.design.k)
        effects = self.rng.standard_normal((new.chains, new.k, len(self.x)))
        effects -= effects.mean(axis=1, keepdims=True)
        root = np.linalg.cholesky(style.effects / new.chains * covariance)
        added = new.coefficients(coefficients[0], effects @ root.T)
        transitions = style.stickiness * np.eye(new.k) + (1 - style.stickiness) / new.k
        return _Guess(
            np.vstack([added[:1], coefficients[1:], added[1:]]),
            style.noise * covariance,
            np.array([*kept.transitions, *[transitions] * new.chains]),
        )

    def _by_residuals(self, kept: Chains) -> _Guess:
        coefficients, residuals = self._regress(kept.marginals)
        while len(kept.marginals) < self.design.chains:
            kept = Chains(*map(np.concatenate, zip(kept, self._one_chain(residuals), strict=True)))
            coefficients, residuals = self._regress(kept.marginals)
        return _Guess(coefficients, self._covariance(residuals), kept.transitions)

    def _one_chain(self, residuals: Array) -> Chains:
        """The best of several HMMs with a tied covariance, by EM side by side."""
        x, mass = whiten(self._covariance(residuals))[0] @ residuals, self.weights.sum()
        table = self._first_labels(x) * self.weights
        pairs = table[..., :-1] @ table[..., 1:].mT
        for step in range(1, _TRIAL + _FINISH + 1):
            counts = table.sum(axis=2, keepdims=True) + 0.01
            means = table @ x.T / counts
            factor, log_det = whiten(
                (1 + 1e-6) * np.eye(len(x)) - means.mT @ (counts * means) / mass
            )
            transitions = (pairs + 0.1) / (pairs + 0.1).sum(axis=2, keepdims=True)
            means = means @ factor.mT
            table = means @ factor @ x - np.square(means).sum(axis=2, keepdims=True) / 2
            terms, pairs = chain.smooth(table, np.log(transitions), self.edges, self.weights)
            if step == _TRIAL:
                # The table left out what is the same for every state, whose mean is known.
                rest = log_det + np.square(factor).sum(axis=(1, 2))
                best = [np.argmax(np.fmax(terms @ self.weights / mass - rest / 2, -np.inf))]
                table, pairs = table[best], pairs[best]
        return Chains(table / np.maximum(self.weights, 1e-300), transitions)

    def _first_labels(self, x: Array) -> Array:
        """(candidates, k, rows) which of k centres each row is nearest.

        The centres are rows, or steps along a large jump, which is often one chain's effect, or
        steps along the direction that changes most slowly.
        """
        k, steps = self.design.k, np.linspace(-1, 1, self.design.k)[:, None]
        centres = x.T[self._pick(self.weights, _CANDIDATES * k)].reshape(_CANDIDATES, k, -1)
        pairs = x + np.roll(x, 1, axis=1)
        jumps = np.roll(pairs, -2, axis=1) - pairs
        sizes = np.linalg.norm(jumps, axis=0) + 1e-300
        chosen = self._pick(sizes**6 * self.weights, _CANDIDATES // 2)
        centres[::2] = (jumps[:, chosen] / sizes[chosen]).T[:, None] * steps + centres[::2] / 10
        lagged = x[:, 1:] * self.weights[1:] @ x[:, :-1].T
        centres[1] = np.linalg.eigh(np.nan_to_num(lagged + lagged.T))[1][:, -1] * steps
        nearest = (centres @ x - np.square(centres).sum(axis=2, keepdims=True) / 2).argmax(axis=1)
        return nearest[:, None] == np.arange(k)[:, None]

    def _pick(self, chances: Array, count: int) -> Array:
        totals = np.cumsum(np.nan_to_num(chances))
        return np.searchsorted(totals, self.rng.random(count) * totals[-1])


def _filled(x: Array) -> Array:
    """Each missing cell as the last one seen in its column, or else as 0."""
    last = np.maximum.accumulate(np.where(np.isnan(x), 0, np.arange(x.shape[1])), axis=1)
    return np.nan_to_num(np.take_along_axis(x, last, axis=1))
