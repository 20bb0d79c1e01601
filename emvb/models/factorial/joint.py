"""The factorial HMM's joint distribution: its blocks, its E-steps and its predictions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import InputError
from emvb.families import gaussian_prior
from emvb.graph import SKETCHED, Factor, Graph, Variable, each, neighbours
from emvb.joint import Joint
from emvb.kernels import chain
from emvb.kernels.factorial import approximate, gibbs
from emvb.kernels.linalg import diagonal, whiten
from emvb.models.factorial import prior, starts, steps
from emvb.models.factorial.design import Design
from emvb.models.factorial.steps import RESTRICTED, STRUCTURED
from emvb.models.factorial.symmetry import Symmetry
from emvb.priors import Beliefs, Block, Point, Role
from emvb.priors.block import batch_size, guesses, take
from emvb.priors.distribution import reveal
from emvb.priors.part import Setting
from emvb.protocols import DRAWS, EXACT, EXACT_Q, Fitted, Local, Q, Shard, Span

#: The exact E-step holds a few dozen arrays with a number for each joint state.
MOST_JOINT_STATES = 2**20
PARTICLES = 256
RESTARTS = 20

#: Noise below this share of a column's variance is lost in the rounding of the E-step.
_RESOLUTION = 1e-12
#: A state with fewer effective rows than this is remarked on.
_FEW_ROWS = 2.0
#: The nanoseconds that a pass over one chain spends in the interpreter.
_CALL = 30_000
#: Predictions average over as many draws of θ as take this many nanoseconds, within these limits.
_PREDICTION_WORK, _PREDICTION_DRAWS = 1e9, (8, 200)
#: Predictions take whole sequences, about this many rows at a time.
_SPAN = 4096


@dataclass(frozen=True, eq=False)
class FactorialJoint(Joint):
    """Its statistics are a dict of the two blocks' counts and the emission's `Sums`."""

    design: Design

    def declare(self, setting: Setting) -> dict[str, Block]:
        return prior.declare(setting, self.design)

    @cached_property
    def coords(self) -> dict[str, Any]:
        states, columns = tuple(range(self.design.k)), self.profile.columns
        # ArviZ keeps the name "chain" for its own.
        return {
            "hidden_chain": tuple(range(self.design.chains)),
            "state": states,
            "next_state": states,
            "term": self.design.names,
            "column": columns,
            "other_column": columns,
        }

    def conditional(self, name: str, statistics: Any, beliefs: Beliefs) -> Any:
        base, sums = self.blocks[name].base, statistics["sums"]
        if name == "coefficients":
            return base.updated(sums.gram, sums.origin, sums.cross)
        if name != "covariance":
            return base.updated(statistics[name])
        block, coefficients = self.blocks["coefficients"], beliefs["coefficients"]
        count, scatter = sums.count, sums.scatter_about(coefficients.mean)
        if block.role.uses_prior:
            # The prior on B involves Σ, and acts as one more row for each term. Under VB those
            # rows' count cancels against the entropy of q(B | Σ).
            gap = coefficients.mean - block.prior.mean
            scatter = scatter + gap.mT @ block.prior.gram @ gap
            count = count + self.design.terms * isinstance(coefficients, Point)
        return base.updated(count[:, None, None], (scatter + scatter.mT)[:, None, None] / 2)

    # The E-step.

    @property
    def families(self) -> tuple[str, ...]:
        listed = self.design.k**self.design.chains <= MOST_JOINT_STATES
        return (*[EXACT] * listed, *RESTRICTED, DRAWS)

    def graph(self, data: Data) -> Graph:
        rows, chains = min(len(data), SKETCHED), self.design.chains
        factors = [
            # The rows' scores are sums of tables, one pass over the joint states whatever d is.
            Factor("emission", {"labels": each(rows, chains)}, cost=2),
            Factor("transitions", {"labels": neighbours(rows * chains, chains)}, cost=0),
        ]
        return Graph([Variable("labels", rows * chains, self.design.k)], factors, len(data) / rows)

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        chains, k, d = self.design.chains, self.design.k, len(data.columns)
        shared = (len(data) + 20) * (100 + (d + chains * k) * (8 + d / 4))
        if q.family == EXACT:
            return shared + self.route(data).operations
        sweep = chains * (_CALL + k * len(data) * (30 + chains * k / 4))
        if q.family != DRAWS:
            # Over a whole run, fresh starts of q double the cost.
            return shared + 2 * sweep * approximate.WARM_SWEEPS
        together = gibbs.count_groups(chains, k) == 1
        return shared + 1.5 * sweep * (min(q.draws, 4) if together else q.draws)

    @property
    def scratch(self) -> int:
        size = self.design.chains * self.design.k + len(self.profile.columns)
        # With many columns, nearly every row can have a pattern of missing cells to itself.
        return size * (size if (self.profile.seen < 1).sum() > 6 else 2)

    def shard(self, data: Data, span: Span) -> Shard:
        return steps.shard(self.design, data, span)

    def memory(self, shard: Shard, q: Q) -> int:
        return steps.memory(self.design, shard, q)

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        return lambda shard: steps.Step(self.design, beliefs, shard).infer(q)

    # The search.

    def check_estimable(self, data: Data) -> None:
        block = self.blocks["covariance"]
        if block.role is Role.FIXED:
            return
        if not (block.role.uses_prior and np.isfinite(whiten(block.prior.scale)[1]).all()):
            for column in np.array(data.columns)[self.profile.variance <= 0]:
                raise InputError(f"column {str(column)!r} is constant; leave it out with `columns`")
        if block.role.uses_prior:
            return
        fewest = len(data.columns) + self.design.terms * ("coefficients" in self.free)
        if len(data) < fewest:
            raise InputError(
                f"{len(data)} row(s) can be fitted with no noise at all, so the likelihood has no "
                f"maximum; give at least {fewest}, take fewer chains, or use a prior (vb, map)"
            )
        mean, sd = self.profile.mean[:, None], np.sqrt(self.profile.variance)[:, None]
        gaussian_prior.refuse_dependent_columns(data, lambda cells: (cells - mean) / sd)

    @property
    def restarts(self) -> int:
        return RESTARTS if "coefficients" in self.free else 1

    def _guesser(self, data: Data, rng: Rng) -> starts.Guesser:
        some = self.subsample(data, starts.ROWS, rng) if len(data) > 1.5 * starts.ROWS else data
        return starts.Guesser(self.design, self.profile, some, rng)

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        if "coefficients" not in self.free:
            return guesses(self.blocks, count)
        return self._guesser(data, rng).fresh(count)

    def rivals(self, best: Beliefs, data: Data, count: int, rng: Rng) -> Beliefs | None:
        if "coefficients" not in self.free or self.design.chains == 1:
            return None
        guesser = self._guesser(data, rng)
        points = self.canonical({name: Point(belief.typical) for name, belief in best.items()})
        marginals = self.marginals(points, guesser.data).transpose(1, 2, 0)
        found = starts.Chains(marginals, points["transitions"].mean[0])
        return guesser.revised(found, count, self.blocks["coefficients"].role.uses_prior)

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        if self.blocks["covariance"].role is not Role.MAXIMUM:
            return [""] * batch_size(beliefs)
        conditional = diagonal(beliefs["covariance"].whitened[0])[:, 0, 0] ** -2.0
        lost = ~(conditional > _RESOLUTION * self.profile.variance)
        finding = "the chains explain column {!r} with no noise left, so the covariance is singular"
        return [
            finding.format(self.profile.columns[own.argmax()]) * bool(own.any()) for own in lost
        ]

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        rows = np.tensordot(data.frequencies(), self.marginals(fitted.centre, data), 1)
        few = [
            f"state {j} of chain {m} explains only {rows[m, j]:.2g} row(s)"
            for m, j in np.argwhere(rows < _FEW_ROWS)
        ]
        others = f", and {len(few) - 1} more state(s) have under {_FEW_ROWS:g}" * (len(few) > 1)
        return [
            f"{one}{others}; look for outliers, or take fewer chains or states" for one in few[:1]
        ]

    @cached_property
    def _symmetry(self) -> Symmetry:
        return Symmetry(self.design, self.blocks)

    def canonical(self, beliefs: Beliefs) -> Beliefs:
        return self._symmetry.standard(beliefs)

    def nearest(self, beliefs: Beliefs, pivot: Beliefs) -> Beliefs:
        return self._symmetry.nearest(beliefs, pivot)

    @property
    def log_copies(self) -> float:
        return self._symmetry.log_copies

    # Predictions.

    def _is_summable(self, data: Data) -> bool:
        return EXACT in self.families and self.route(data).affordable

    def _steps(self, point: Beliefs, data: Data) -> Iterator[steps.Step]:
        for span in self.spans(rows := data.unweighted(), _SPAN):
            yield steps.Step(self.design, point, self.shard(rows, span))

    def marginals(self, point: Beliefs, data: Data) -> Array:
        """(rows, M, k) each state's probability: exact if affordable, and otherwise structured."""
        q = EXACT_Q if self._is_summable(data) else Q(STRUCTURED)
        found = np.concatenate([step.marginals(q) for step in self._steps(point, data)], axis=1)
        return found.T.reshape(len(data), self.design.chains, -1)

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        cold = approximate.COLD_WORK * self.work(data, Q(STRUCTURED))
        draws = _draws(fitted, self.work(data) if self._is_summable(data) else cold)
        chances = np.zeros((len(data), self.design.chains, self.design.k))
        means = np.zeros((len(data), len(data.columns)))
        for point in draws:
            chances += (own := self.marginals(point, data))
            means += self.design.means(own, point["coefficients"].mean[0])
        return {
            "state": chances.argmax(axis=2),
            "probability": chances / len(draws),
            "mean": means / len(draws),
            "log_density": self.score(fitted, data),
        }

    def score(self, fitted: Fitted, data: Data) -> Array:
        if self._is_summable(data):
            return fitted.average(data)
        draws = _draws(fitted, 20.0 * len(data) * PARTICLES * self.design.chains * self.design.k)
        scores = [
            np.concatenate([step.forecast(PARTICLES, seed) for step in self._steps(point, data)])
            for seed, point in enumerate(draws)
        ]
        return reveal(np.logaddexp.reduce(scores, axis=0) - np.log(len(draws)))

    def scoring_note(self, data: Data) -> str | None:
        if self._is_summable(data):
            return None
        return (
            f"the exact filter is out of reach, so scores come from a particle filter with "
            f"{PARTICLES} particles, which errs low, and state probabilities from the structured q"
        )

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        """The states (rows, M) and the rows."""
        values, edges = {n: point.mean[0] for n, point in points.items()}, np.cumsum([0, *lengths])
        cumulative = (values[name].cumsum(axis=-1) for name in ("initial", "transitions"))
        chains = zip(*cumulative, strict=True)
        states = np.column_stack([chain.walk(*own, edges, rng.random(edges[-1])) for own in chains])
        means = self.design.means(np.eye(self.design.k)[states], values["coefficients"])
        root = np.linalg.cholesky(values["covariance"][0, 0])
        return states, means + rng.standard_normal(means.shape) @ root.T


def _draws(fitted: Fitted, work: float) -> list[Beliefs]:
    """Values of θ to average over, each a batch of one, if each takes `work` nanoseconds."""
    count = int(np.clip(_PREDICTION_WORK / work, *_PREDICTION_DRAWS))
    draws = fitted.draws(count, np.random.default_rng(0))
    return [take(draws, slice(i, i + 1)) for i in range(batch_size(draws))]
