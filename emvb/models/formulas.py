"""What the models that take a formula share: how they read data, and what they keep of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from emvb.data import Data, variables
from emvb.data.design import Design
from emvb.data.formula import Formula, parse
from emvb.data.profile import Profile
from emvb.errors import InputError
from emvb.models.base import Model


@dataclass(frozen=True)
class FormulaModel(Model):
    """A model of one response given predictors. Its `Data` hold the formula's raw variables.

    Args:
        formula: In lme4's notation, such as "reaction ~ days + (days | subject)".
    """

    formula: str

    #: Whether a column that is a combination of earlier ones is dropped from the design.
    full_rank: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.terms()

    @property
    def is_binomial(self) -> bool:
        """Whether the response counts successes."""
        return False

    def terms(self, columns: Sequence[str] = ()) -> Formula:
        """The parsed formula, with "." standing for those of `columns` that have no other use."""
        return parse(self.formula, columns)

    def read(self, source: Any, columns: Sequence[str] | None = None, **roles: Any) -> Data:
        """The complete rows. `columns` says only what "." stands for."""
        weights = self._weights(**roles)
        data = variables.read_training(source, self.terms, weights, self.is_binomial, columns)
        if data.n < 1 - 1e-6:
            raise InputError(f"weights are frequencies, but these add up to only {data.n:.3g}")
        self.check(data)
        return data

    def read_new(self, source: Any, profile: Profile, **roles: Any) -> Data:
        formula, weights = self.terms(profile.columns), self._weights(**roles)
        return variables.read_new(source, formula, profile.columns, profile.levels, weights)

    def unit_columns(self, roles: Mapping[str, Any]) -> tuple[str, ...] | None:
        """Rows, or the groups of a lone grouping.

        Learned transforms, combined groups, and numbers that are labels too need the whole table.
        """
        formula = self.terms()
        factors = formula.as_labels.difference(formula.groups)
        may_be_both = formula.as_labels & formula.as_numbers or (formula.has_dot and factors)
        if formula.learned or may_be_both or len(formula.groups) > 1:
            return None
        return formula.groups

    def read_part(self, source: Any, profile: Profile, **roles: Any) -> Data:
        formula, weights = self.terms(profile.columns), self._weights(**roles)
        return variables.read_part(source, formula, profile.columns, profile.levels, weights)

    def _weights(self, weights: Any = None, **others: Any) -> Any:
        for role, given in others.items():
            if given is not None:
                raise InputError(f"the formula gives each column its role: leave out `{role}`")
        return weights

    def profile(self, data: Data) -> Profile:
        design = Design.learn(self.terms(data.columns), data, self.full_rank)
        return replace(super().profile(data), extras=design.extras)

    def design(self, profile: Profile) -> Design:
        """The design of the training data that a profile describes."""
        return Design(self.terms(profile.columns), profile.levels, profile.extras)
