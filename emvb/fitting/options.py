"""The options of `emvb.fit`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from emvb.arrays import Rng
from emvb.errors import InputError, require_count, require_keywords, require_path
from emvb.inference.loop import Stopping
from emvb.methods import Method
from emvb.priors import Role
from emvb.protocols import DRAWS
from emvb.results import Fit

if TYPE_CHECKING:
    from emvb.inference.gaussian_q import Effort

DEFAULT_MAX_ITER = 10_000


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords that every way of fitting takes.

    Attributes:
        seed: Fixes every random choice. None draws a fresh one.
        restarts: How many starts race. By default up to 60, as suits the model, or just
            `init` if that is given. With more than one, split-and-merge moves follow.
        max_iter: The most E and M steps in one run, or gradients in ADVI; 10,000 by default.
        tol: When to stop; 0 never stops early. By default 1e-8, rising with n to 1e-4 at a million.
        stop: What `tol` bounds: the projected remaining "gain" in nats, or a step in "parameters".
        accelerate: Whether to extrapolate. Every step that is kept still climbs.
        init: A previous fit, or a dict shaped like `Fit.parameters`.
        trace: Whether to record ln p, F, Q, H and KL after each half step.
        grow: Whether to start from one component and split for as long as the ELBO rises.
        budget: The most seconds of one core for ADVI or mcem, as estimated from sizes, unless
            `max_iter` is given. ADVI takes `tol` as the gain from new draws, never below 0.02.
        draws: How many draws ADVI keeps, or NUTS takes in all its chains together.
        tune, chains: NUTS's warm-up steps for each chain, and its number of chains.
        verify: Whether ADVI and NUTS first confirm their density against the PyMC model's.
        batch: The rows in each step of online EM or stochastic VB, in place of full passes.
            `max_iter` is then 200, and `tol` is 1e-4 nats for each observation.
        checkpoint: A file in which the best state is saved every ten seconds, and at the end.
    """

    seed: int | None = 0
    restarts: int | None = None
    max_iter: int | None = None
    tol: float | None = None
    stop: str = "gain"
    accelerate: bool = True
    init: Fit | Mapping[str, Any] | None = None
    trace: bool = False
    grow: bool = False
    budget: float = 40.0
    draws: int = 4000
    tune: int = 500
    chains: int = 4
    verify: bool = True
    batch: int | None = None
    checkpoint: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        seed = np.random.SeedSequence().generate_state(1)[0] if self.seed is None else self.seed
        object.__setattr__(self, "seed", require_count("seed", seed, least=0))
        if self.restarts is not None:
            require_count("restarts", self.restarts, most=10_000)
        if self.batch is not None:
            require_count("batch", self.batch, least=10)
        if self.checkpoint is not None:
            require_path(self.checkpoint)
        require_count("chains", self.chains, most=64)
        require_count("draws", self.draws, least=4 * self.chains, most=1_000_000)
        require_count("tune", self.tune, least=0)
        for name in ("accelerate", "trace", "grow", "verify"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise InputError(f"{name} must be True or False, not {value!r}")
        if not isinstance(self.stop, str):
            raise InputError(f"stop must be the name of a rule, not {self.stop!r}")
        if not isinstance(self.init, Fit | Mapping | None):
            raise InputError("init must be a previous fit, or a dict shaped like fit.parameters")
        if self.grow and self.init is not None:
            raise InputError("grow starts from one component, so it cannot take `init`")
        if not isinstance(self.budget, Real) or not 0 < self.budget < np.inf:
            raise InputError(f"budget must be a positive number of seconds, not {self.budget!r}")
        self.stopping(1)

    @classmethod
    def of(cls, given: Mapping[str, Any], **defaults: Any) -> "Options":
        """From a caller's keywords, with a clear error for one that is not an option."""
        require_keywords(given, [field.name for field in fields(cls)])
        return cls(**{**defaults, **given})

    def suiting(self, method: Method) -> "Options":
        """These options without those that the method would refuse, for runs of several methods."""
        trace = self.trace and not (method.is_bayesian or method.approximates_e_step)
        grow = self.grow and method.role is Role.POSTERIOR
        batch = None if method.on_pymc or method.q == DRAWS else self.batch
        return replace(self, trace=trace, grow=grow, batch=batch, checkpoint=None)

    def advi_effort(self) -> "Effort":
        from emvb.inference.gaussian_q import Effort

        gradients = None if self.max_iter is None else max(self.max_iter, 1)
        return Effort(max(self.tol or 0.0, 0.02), 1e9 * self.budget, gradients)

    def rng(self) -> Rng:
        return np.random.default_rng(self.seed)

    def stopping(self, n: float) -> Stopping:
        max_iter = DEFAULT_MAX_ITER if self.max_iter is None else self.max_iter
        tol = min(max(1e-8, 1e-10 * n), 1e-4) if self.tol is None else self.tol
        return Stopping(max_iter, tol, self.stop, self.accelerate)
