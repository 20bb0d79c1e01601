"""p(answers, abilities, items) for item response theory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit, logit

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.data.columns import listing
from emvb.errors import InputError
from emvb.graph import SKETCHED, Factor, Graph, Variable, each
from emvb.joint import Joint, Quantity
from emvb.kernels.simd import padded
from emvb.kernels.softplus import BOUNDS
from emvb.models.irt import items
from emvb.models.irt.abilities import Answers, by_bound, on_grid
from emvb.models.irt.items import INTERCEPTS, SLOPES, STEEPEST, Statistics
from emvb.models.irt.start import has_rival, rough_slopes
from emvb.models.logit.variational import memory_size
from emvb.priors import Beliefs, Block, Normal, Point, Role
from emvb.priors.part import Setting
from emvb.priors.supports import Real
from emvb.protocols import DRAWS, EXACT, EXACT_Q, Fitted, Local, Q, Shard, Span

#: The default priors' sds, in logits.
_SLOPE_SD, _INTERCEPT_SD = 2.0, 3.0
#: An item that everyone gets right starts with this logit, which leaves no likelihood to gain.
_CERTAIN = 30.0
_FLAT = 0.05
_USUAL_NODES = 64
_RIVAL_STARTS = 8
_PREDICTIVE_DRAWS = 100
#: With so many items for each person, the table has probably been given on its side.
_SIDEWAYS = 10
#: Among so many items, fewer people than this always leave some that ability seems to decide.
_FEWEST_PEOPLE = 20


@dataclass(frozen=True, eq=False)
class IRTJoint(Joint):
    """Its statistics are `items.Statistics`, and `Local.marginals` computes the abilities."""

    is_shared: bool

    overshoots: ClassVar[bool] = True
    remedy: ClassVar[str] = "Leave the item out, or use a method with a prior (map, vb, nuts)"

    def declare(self, setting: Setting) -> dict[str, Block]:
        def block(name: str, key: str, size: int, sd: float, guess: float) -> dict[str, Block]:
            mean = setting.hyperparameter(f"{key}_mean", np.zeros(size), above=-np.inf)
            sds = setting.hyperparameter(f"{key}_sd", np.full(size, sd))
            dims = ("test" if name == SLOPES and self.is_shared else "item",)
            prior = Normal(mean, sds[:, None, None] ** -2)
            return setting.block(name, prior, Real((size,)), dims, guess=guess)

        count = len(setting.profile.columns)
        slopes = block(SLOPES, "discrimination", 1 if self.is_shared else count, _SLOPE_SD, 1.0)
        return slopes | block(INTERCEPTS, "intercept", count, _INTERCEPT_SD, 0.0)

    @property
    def coords(self) -> dict[str, Any]:
        return {"item": self.profile.columns} | ({"test": ("all",)} if self.is_shared else {})

    @property
    def derived(self) -> Mapping[str, Quantity]:
        return {"difficulty": Quantity(self.blocks[INTERCEPTS].support, ("item",))}

    def derive(self, values: Parameters) -> Parameters:
        return {"difficulty": -values[INTERCEPTS] / values[SLOPES]}

    # The E-step.

    @property
    def families(self) -> tuple[str, ...]:
        # An uncertain slope times a Gaussian ability is not Gaussian, and the grid needs no bound.
        return (EXACT,) if self.has_vb else (EXACT, *BOUNDS, DRAWS)

    def graph(self, data: Data) -> Graph:
        people = min(len(data), SKETCHED)
        answers = Factor("answers", {"abilities": each(people)}, cost=10 + self.width / 2)
        return Graph([Variable("abilities", people)], [answers], len(data) / people)

    def work(self, data: Data, q: Q = EXACT_Q) -> float:
        if q.family in BOUNDS:
            return 300.0 * len(data) * self.width
        nodes = 30 + 8 * math.sqrt(self.width)
        node = 3 + (self.width / 10 if data.missing else 0) + (15 if q.draws else 0)
        return len(data) * (nodes * node + self.width) + 10 * nodes * self.width

    @property
    def scratch(self) -> int:
        return max(_USUAL_NODES, 2 * self.width)

    def shard(self, data: Data, span: Span) -> Shard:
        answers = Answers.of(padded(data.cells(span.rows)))
        return Shard(span, answers, padded(data.frequencies(span.rows), 0))

    def memory(self, shard: Shard, q: Q) -> int:
        return memory_size([len(shard.frequencies)], ((1, ()),)) if q.family in BOUNDS else 0

    def local_step(self, beliefs: Beliefs, q: Q = EXACT_Q) -> Callable[[Shard], Local]:
        def step(shard: Shard) -> Local:
            if q.family in BOUNDS:
                return by_bound(BOUNDS[q.family], beliefs, shard)
            return on_grid(beliefs, shard, q.draws, q.rng(shard) if q.family == DRAWS else None)

        return step

    # The M-step.

    def update(self, statistics: Any, beliefs: Beliefs) -> Beliefs:
        return items.update(self.blocks, Statistics(*statistics), beliefs)

    def gradient(self, name: str, statistics: Any, points: Beliefs) -> Array:
        at = Statistics(*statistics).moved(points[INTERCEPTS].mean, points[SLOPES].mean)
        value = points[name].mean
        slope = at.c if name == INTERCEPTS else items.pooled(at.a, value)
        return slope + self.blocks[name].prior_gradient(value)

    @property
    def restarts(self) -> int:
        return _RIVAL_STARTS if SLOPES in self.free and has_rival(self._factors) else 1

    @property
    def _factors(self) -> Array:
        return self.profile.extras["factors"]

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        """Slopes from the answers' principal factors, and intercepts to match each mean."""
        shares, of_a, of_c = self.profile.mean, self.blocks[SLOPES], self.blocks[INTERCEPTS]
        slopes = of_a.guess.repeat(count, axis=0)
        if of_a.role is not Role.FIXED:
            each = rough_slopes(self._factors, shares, count)
            slopes[:] = np.abs(each).mean(axis=1, keepdims=True) if self.is_shared else each
            slopes[1:] += rng.normal(0, 0.3, slopes[1:].shape)
        least = expit(-_CERTAIN) if of_c.role is Role.MAXIMUM else 0.5 / (self.profile.n + 1)
        intercepts = logit(np.clip(shares, least, 1 - least)) * np.sqrt(1 + 0.35 * slopes**2)
        if of_c.role is Role.FIXED:
            intercepts[:] = of_c.guess
        return {SLOPES: Point(slopes), INTERCEPTS: Point(intercepts)}

    def _sideways(self) -> list[str]:
        if self.width <= _SIDEWAYS * self.profile.n:
            return []
        return [
            f"there are {self.width:,} items but only {self.profile.n:,.0f} people: check that "
            "each row is a person, and each column an item"
        ]

    def check_estimable(self, data: Data) -> None:
        has_own_slopes = not self.is_shared and self.blocks[SLOPES].role is Role.MAXIMUM
        if has_own_slopes and self.profile.n < _FEWEST_PEOPLE and (doubt := self._sideways()):
            raise InputError(f"{doubt[0]}. If so, use a method with a prior (map, vb, nuts)")

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        names, constant = self.profile.columns, np.flatnonzero(self.profile.variance == 0)
        if len(constant) and self.blocks[INTERCEPTS].role is Role.MAXIMUM:
            how = "right" if self.profile.mean[constant[0]] else "wrong"
            others = f" (and {len(constant) - 1} more never vary)" * (len(constant) > 1)
            reason = f"everyone gets item {names[constant[0]]!r} {how}{others}"
            return [f"{reason}, so its intercept has no finite estimate"] * len(counts)
        if self.blocks[SLOPES].role is not Role.MAXIMUM:
            return [""] * len(counts)

        def reason_for(slopes: Array) -> str:
            if not (steep := np.abs(slopes) > 0.75 * STEEPEST).any():
                return ""
            which = "the items" if self.is_shared else f"item {names[steep.argmax()]!r}"
            return f"the discrimination of {which} grows without limit: ability decides the answer"

        return list(map(reason_for, beliefs[SLOPES].mean))

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        return self._sideways() + self._unidentified(fitted)

    def _unidentified(self, fitted: Fitted) -> list[str]:
        if self.width < 3 and self.size >= 2**self.width:
            return [
                f"{self.width} item(s) cannot identify {self.size} parameters; with so few, use "
                "discrimination 'fixed'"
            ]
        if SLOPES not in self.free:
            return []
        slopes = fitted.draws(400, np.random.default_rng(0))[SLOPES].mean
        is_unsure = np.abs(slopes.mean(axis=0)) < np.maximum(3 * slopes.std(axis=0), _FLAT)
        if not is_unsure.any():
            return []
        names = list(compress(self.profile.columns, is_unsure))
        which = "the items" if self.is_shared else listing(names)
        return [
            f"the discrimination of {which} may be 0, and difficulty divides by it, so its "
            "estimate is unstable; compare the intercepts instead"
        ]

    # Reversing the scale of ability changes the sign of every slope, and nothing else.

    @property
    def log_copies(self) -> float:
        block = self.blocks[SLOPES]
        is_pinned = block.role is Role.FIXED or (block.role.uses_prior and block.prior.mean.any())
        return 0.0 if is_pinned else math.log(2)

    def canonical(self, beliefs: Beliefs) -> Beliefs:
        return self._reversed(beliefs, beliefs[SLOPES].mean.sum(axis=1) < 0)

    def nearest(self, beliefs: Beliefs, pivot: Beliefs) -> Beliefs:
        return self._reversed(beliefs, beliefs[SLOPES].mean @ pivot[SLOPES].mean[0] < 0)

    def _reversed(self, beliefs: Beliefs, members: Array) -> Beliefs:
        if not (self.log_copies and members.any()):
            return beliefs
        slopes = beliefs[SLOPES]
        mean = np.where(members[:, None], -slopes.mean, slopes.mean)
        return beliefs | {SLOPES: replace(slopes, mean=mean)}

    def mirrors(self, best: Beliefs, data: Data, rng: Rng) -> list[Beliefs] | None:
        """A prior that favours one sign still leaves the other a mode."""
        if self.log_copies or SLOPES not in self.free:
            return []
        return [best | {SLOPES: Point(-best[SLOPES].mean)}]

    # Uses of a fit.

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        draws = fitted.draws(_PREDICTIVE_DRAWS, np.random.default_rng(0))
        parts = [local.marginals().pooled() for _, local in fitted.infer(data, draws)]
        return {
            "ability": np.concatenate([part.mean.ravel() for part in parts]),
            "ability_sd": np.sqrt(np.concatenate([part.variance.ravel() for part in parts])),
        }

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        abilities = rng.standard_normal(int(lengths.sum()))
        chances = expit(points[INTERCEPTS].mean[0] + abilities[:, None] * points[SLOPES].mean[0])
        answers = (rng.random(chances.shape) < chances).astype(float)
        return abilities, answers if like is None else answers + 0 * like
