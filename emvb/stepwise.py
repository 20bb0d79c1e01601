"""EM by hand: each step, and each term of ln p(x; θ) = F(q, θ) + KL(q ‖ p(z | x; θ))."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import entr, xlogy

from emvb.arrays import Array, Parameters
from emvb.errors import InputError, require_named, require_seed
from emvb.inference.em import Ascent
from emvb.inference.starts import Starts
from emvb.inference.states import States
from emvb.inference.sweep import Sweep
from emvb.kernels.simd import padded
from emvb.methods import choose
from emvb.models import Model, Spec
from emvb.numerics import numerics
from emvb.priors import Beliefs, Role
from emvb.priors.block import guesses, public_values, read_points
from emvb.priors.distribution import reveal
from emvb.problem import Problem
from emvb.protocols import EXACT, MODE, Q, Shard

#: With no previous θ, an M-step that only climbs is repeated until it settles, at most this often.
_MOST_SWEEPS = 500


@dataclass(frozen=True, eq=False)
class ChainPosterior:
    """A q(z) for an HMM that is not the product of its marginals (rows, k).

    `counts` holds the expected first states and transitions, which is all that Q needs of the rest.
    """

    marginals: Array
    counts: Parameters
    entropy: float

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.marginals, dtype=dtype, copy=copy)


@dataclass(frozen=True)
class HalfStep:
    """The terms at (q, θ) just after an E-step or an M-step. F = Q + H, and ln p = F + KL."""

    iteration: int
    step: str
    log_likelihood: float
    F: float
    Q: float
    H: float
    KL: float


type Assignment = Array | ChainPosterior
type Theta = Mapping[str, Any]


class EM:
    """A model and its data, to be stepped through.

    θ is a dict shaped like `Fit.parameters`. A q is any (rows, k) array whose rows sum to 1, read
    as independent labels, or what `e_step` returned. `method` is "em", "map" or "hard-em".

    >>> em = EM(model, data)
    >>> theta = em.start()
    >>> q = em.e_step(theta)
    >>> theta = em.m_step(q)
    """

    def __init__(
        self, model: Model | Spec | Problem, data: Any = None, method: str = "em", **roles: Any
    ) -> None:
        problem = model if isinstance(model, Problem) else Problem.of(model, data, **roles)
        chosen = choose(method, problem.model)
        if not problem.joint(Role.MAXIMUM).has_labels:
            raise InputError("half steps are for models with a label for each row")
        if chosen.is_bayesian or chosen.q not in (EXACT, MODE):
            raise InputError(f"half steps are for em, map and hard-em, not {method}")
        self.data, self._sequential = problem.data, problem.model.sequential
        self._joint: Any = problem.joint(chosen.role)
        self._q = Q(chosen.q)
        with numerics():
            self._joint.check_estimable(self.data)
        self._sweep = Sweep(self._joint, self.data, problem.threads)
        self._every_row = Sweep(self._joint, self.data.unweighted(), problem.threads)

    @numerics()
    def start(self, seed: int | None = 0) -> Parameters:
        """A θ from a k-means++ partition of the rows."""
        states, rng = States(Ascent(self._sweep)), np.random.default_rng(require_seed(seed))
        return self._public(states.unpack(Starts.of(states, rng).fresh(1)))

    @numerics()
    def e_step(self, theta: Theta) -> Assignment:
        """q(z) = p(z | x; θ); under hard-em, a point mass on its mode."""
        beliefs = self._points(theta)
        marginals = self._every_row.marginals(beliefs, self._q)[0].T
        if not self._sequential or self._q.family == MODE:
            return marginals
        counts, _ = Ascent(self._sweep).e_step(beliefs).statistics
        # H = ln p(x) − E ln p(x, z), because ln q(z) = ln p(x, z) − ln p(x) for this q.
        expected, _ = self._expect(ChainPosterior(marginals, counts, np.nan), beliefs)
        return ChainPosterior(marginals, counts, self.log_likelihood(theta) - expected)

    @numerics()
    def m_step(self, q: Assignment, theta: Theta | None = None) -> Parameters:
        """The θ that maximises F(q, θ), plus ln p(θ) under map.

        Give the previous θ for the textbook iteration where it matters: with missing cells or a
        Student-t, whose own latent variables it sets, and where the M-step only climbs.
        """
        beliefs = guesses(self._joint.blocks) if theta is None else self._points(theta)
        before = np.inf
        for _ in range(1 if theta is not None else _MOST_SWEEPS):
            value, statistics = self._expect(q, beliefs)
            if math.isclose(value, before, rel_tol=1e-13) or math.isnan(value):
                break
            beliefs, before = self._joint.update(statistics, beliefs), value
        return self._public(beliefs)

    @numerics()
    def log_likelihood(self, theta: Theta) -> float:
        """ln p(x; θ)."""
        return float(self._sweep.log_likelihood(self._points(theta))[0])

    @numerics()
    def expected_log_joint(self, q: Assignment, theta: Theta) -> float:
        """E_q ln p(x, z; θ)."""
        return self._expect(q, self._points(theta))[0]

    def Q(self, theta: Theta, theta_old: Theta) -> float:
        """E ln p(x, z; θ) under the q of an E-step at θ_old."""
        return self.expected_log_joint(self.e_step(theta_old), theta)

    def entropy(self, q: Assignment) -> float:
        """H[q] = −E_q ln q(z)."""
        if isinstance(q, ChainPosterior):
            return q.entropy
        return float(entr(self._marginals(q)).sum(axis=0) @ self.data.frequencies())

    def F(self, q: Assignment, theta: Theta) -> float:
        """The lower bound E_q ln p(x, z; θ) + H[q]."""
        return self.expected_log_joint(q, theta) + self.entropy(q)

    @numerics()
    def kl(self, q: Assignment, theta: Theta) -> float:
        """KL(q ‖ p(z | x; θ)) = −H[q] − E_q ln p(z | x; θ)."""
        if not self._sequential:
            posterior = self._every_row.marginals(self._points(theta))[0]
            cross = xlogy(self._marginals(q), posterior).sum(axis=0) @ self.data.frequencies()
            if np.isfinite(cross):
                return -self.entropy(q) - float(cross)
        # Paths are too many to list, and a posterior below e⁻⁵⁰⁰ is stored as 0.
        return self.log_likelihood(theta) - self.F(q, theta)

    def half_steps(self, theta: Theta, iteration: int = 1) -> tuple[list[HalfStep], Parameters]:
        """One iteration: the terms after its E-step and after its M-step, and the new θ."""
        q = self.e_step(theta)
        new, entropy, steps = self.m_step(q, theta), self.entropy(q), []
        for step, at in (("E", theta), ("M", new)):
            expected = self.expected_log_joint(q, at)
            terms = self.log_likelihood(at), expected + entropy, expected, entropy, self.kl(q, at)
            steps.append(HalfStep(iteration, step, *terms))
        return steps, new

    def _points(self, theta: Theta) -> Beliefs:
        require_named("theta", theta)
        if lacking := [name for name in self._joint.free if name not in theta]:
            raise InputError(f"theta lacks {', '.join(lacking)}")
        return read_points(self._joint.blocks, theta)

    def _public(self, beliefs: Beliefs) -> Parameters:
        return {name: v[0] for name, v in public_values(self._joint.blocks, beliefs).items()}

    def _marginals(self, q: Assignment) -> Array:
        """(k, rows), checked."""
        shape = len(self.data), self._joint.k
        try:
            marginals = np.asarray(q, dtype=float)
        except (TypeError, ValueError):
            raise InputError(f"q must be numbers of shape {shape}") from None
        if marginals.shape != shape:
            raise InputError(f"q must have shape {shape}, not {marginals.shape}")
        if not ((marginals >= 0).all() and np.allclose(marginals.sum(axis=1), 1, atol=1e-8)):
            raise InputError("each row of q must be non-negative and sum to 1")
        return marginals.T

    def _expect(self, q: Assignment, beliefs: Beliefs) -> tuple[float, Any]:
        """E_q ln p(x, z; θ), and q's statistics."""
        marginals = self._marginals(q)[None]

        def assume(shard: Shard) -> tuple[Array, Any]:
            return self._joint.assume(beliefs, shard, padded(marginals[..., shard.span.rows]))

        emissions, (counts, sums) = self._sweep.total(assume)
        counts = q.counts if isinstance(q, ChainPosterior) else counts
        latent = self._joint.structure.expected_log_prior(counts, beliefs)
        return float(reveal(emissions + latent)[0]), (counts, sums)
