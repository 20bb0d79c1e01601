"""What users declare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from emvb.data import Data
from emvb.data.design import Design
from emvb.data.profile import Profile
from emvb.errors import InputError
from emvb.joint import Joint
from emvb.models.formulas import FormulaModel
from emvb.models.regression.basis import Basis, kernel_extras
from emvb.models.regression.direct import DirectJoint
from emvb.models.regression.marginal import MarginalJoint
from emvb.priors.part import Setting

_PRECISIONS = ("shared", "each", "none")


@dataclass(frozen=True)
class Regression(FormulaModel):
    """y = level + Σ_j w_j φ_j(x) + Gaussian noise, with w_j ~ N(0, 1 / α_j).

    Args:
        formula: Such as "y ~ x1 + x2", or "y ~ ." for all the other columns.
        precisions: Whether α is "shared" by the weights, or they have one "each", which prunes the
            needless. With "none" the weights are ordinary parameters, and `em` is least squares.
        kernel: "gaussian" replaces the formula's terms with a kernel on each training point.
        width: The kernels' standard deviation, in the terms' units: one, or one for each term.
    """

    precisions: str = "shared"
    kernel: str | None = None
    width: float | Sequence[float] | None = None

    name: ClassVar[str] = "regression"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.terms().varying:
            raise InputError("a term such as (1 | group) is a random effect: use the mixed model")
        if not isinstance(self.precisions, str) or self.precisions not in _PRECISIONS:
            raise InputError(
                f'precisions must be "shared", "each" or "none", not {self.precisions!r}'
            )
        if not isinstance(self.kernel, str | None) or self.kernel not in (None, "gaussian"):
            raise InputError(f'kernel must be "gaussian" or left out, not {self.kernel!r}')
        if self.width is not None:
            if self.kernel is None:
                raise InputError('width belongs to a kernel: add kernel = "gaussian"')
            object.__setattr__(self, "width", _widths(self.width))

    def profile(self, data: Data) -> Profile:
        profile = super().profile(data)
        design, extras = self.design(profile), {}
        if len(design.names) == design.has_intercept:
            raise InputError("the formula has no predictor to regress on")
        if design.response_scale == 0:
            raise InputError(f"the response {design.response} is constant, so there is no noise")
        if self.kernel:
            extras = kernel_extras(design, data, self.width)
        elif self.precisions == "none":
            aliased = set(Design.learn(design.formula, data, full_rank=True).aliased)
            terms = design.names[design.has_intercept :]
            extras = {"aliased": np.array([float(term in aliased) for term in terms])}
        return replace(profile, extras={**profile.extras, **extras})

    def assemble(self, setting: Setting) -> Joint:
        basis = Basis.of(self.design(setting.profile))
        kind = DirectJoint if setting.lifted or self.precisions == "none" else MarginalJoint
        return kind(basis=basis, precisions=self.precisions).bind(setting)

    def unit_columns(self, roles: Mapping[str, Any]) -> tuple[str, ...] | None:
        """Kernels need all the training points at once."""
        return None if self.kernel else super().unit_columns(roles)

    def lifts(self, summable: bool) -> bool:
        """With a precision for each, every needless weight would be a funnel."""
        return self.precisions == "shared"

    def unpenalised(self) -> Self:
        def others(names: Any) -> list[str]:
            return [name for name in names if not name.startswith(("weight_", "precision_"))]

        return replace(
            self,
            precisions="none",
            prior={name: self.prior[name] for name in others(self.prior)},
            fixed={name: self.fixed[name] for name in others(self.fixed)},
            points=others(self.points),
        )


def _widths(given: Any) -> float | tuple[float, ...]:
    try:
        widths = np.asarray(given, dtype=float)
    except (TypeError, ValueError):
        widths = np.array(np.nan)
    if widths.ndim > 1 or not widths.size or not ((widths > 0) & np.isfinite(widths)).all():
        raise InputError(f"width must be a positive number, or one for each term, not {given!r}")
    return tuple(widths.tolist()) if widths.size > 1 else widths.item()
