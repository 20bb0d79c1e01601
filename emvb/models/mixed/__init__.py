"""Mixed models: regressions whose coefficients vary from group to group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from emvb.data import Data
from emvb.data.formula import Formula, parse
from emvb.data.profile import Profile
from emvb.errors import InputError, require_count
from emvb.families import Bernoulli, Binomial, Gaussian
from emvb.families.keys import choose
from emvb.joint import Joint
from emvb.models.formulas import FormulaModel
from emvb.models.mixed.effects import Effects
from emvb.models.mixed.layout import Clusters
from emvb.models.mixed.linear.joint import LinearMixed
from emvb.models.mixed.linear.least_squares import rough_fit
from emvb.models.mixed.logistic.joint import LogisticMixed
from emvb.models.mixed.logistic.lifted import LiftedLogistic
from emvb.models.mixed.logistic.rows import check_counts, plain_fit
from emvb.priors.part import Setting

_FAMILIES = {kind.name: kind for kind in (Gaussian, Bernoulli, Binomial)}


@dataclass(frozen=True)
class Mixed(FormulaModel):
    """A linear or logistic mixed model. `em` fits it by maximum likelihood, not REML.

    Args:
        formula: In lme4's notation, such as "reaction ~ days + (days | subject)".
        family: "gaussian", "bernoulli" or "binomial", or one of those families.
        trials: For the binomial, a number or a column's name, unless the response is written as
            cbind(successes, failures) or successes / trials.
    """

    family: Any = "gaussian"
    trials: str | int | None = None

    name: ClassVar[str] = "mixed"
    full_rank: ClassVar[bool] = True

    def __post_init__(self) -> None:
        given, trials = self.family, self.trials
        if isinstance(given, Binomial) and trials is None and given.trials > 1:
            trials = given.trials
        family = choose("family for a mixed model:", getattr(given, "name", given), _FAMILIES).name
        if trials is not None and family != "binomial":
            raise InputError(f"trials belong to the binomial family, not the {family}")
        if trials is not None and not isinstance(trials, str):
            trials = require_count("trials", trials)
        object.__setattr__(self, "family", family)
        object.__setattr__(self, "trials", trials)
        super().__post_init__()
        if not self.terms().varying:
            raise InputError(
                f"the formula {self.formula!r:.200} has no random term: add one such as "
                "(1 | group), or use the regression model"
            )

    @property
    def is_binomial(self) -> bool:
        return self.family != "gaussian"

    @property
    def scaled_prior(self) -> bool:  # type: ignore[override]
        """Logits have no units, and the priors ignore the predictors'."""
        return not self.is_binomial

    @property
    def layout(self) -> Clusters:  # type: ignore[override]
        return Clusters(tuple(self.terms().groupings))

    def terms(self, columns: Sequence[str] = ()) -> Formula:
        return parse(self.formula, columns, self.is_binomial, self.trials)

    def check(self, data: Data) -> None:
        super().check(data)
        if self.is_binomial:
            check_counts(self.terms(data.columns), data)

    def condense(self, data: Data) -> Data:
        return self.layout.prepare(data)

    def profile(self, data: Data) -> Profile:
        profile = super().profile(data)
        effects = Effects.learn(self.design(profile), data)
        extras = effects.extras
        if self.is_binomial:
            extras |= plain_fit(effects, data)
        else:
            units = sum(data.map(lambda part: len(self.layout.edges(part)) - 1))
            extras |= rough_fit(effects, data) | {"size": np.array([len(data), units], dtype=float)}
        return replace(profile, extras=extras)

    def lifts(self, summable: bool) -> bool:
        return self.is_binomial and not summable

    def assemble(self, setting: Setting) -> Joint:
        effects = Effects(self.design(setting.profile))
        if not self.is_binomial:
            return LinearMixed(effects=effects).bind(setting)
        return (LiftedLogistic if setting.lifted else LogisticMixed)(effects=effects).bind(setting)
