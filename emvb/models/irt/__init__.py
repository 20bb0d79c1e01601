"""Item response theory: logit P(right) = intercept + discrimination × ability."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from emvb.data import Data
from emvb.data.columns import automatic_name, suggestion
from emvb.data.profile import Profile
from emvb.errors import InputError
from emvb.models.base import Model
from emvb.models.irt.items import INTERCEPTS, SLOPES
from emvb.models.irt.joint import IRTJoint
from emvb.models.irt.start import principal_factors
from emvb.models.irt.totals import pooled_by_total
from emvb.priors.part import Setting

_KINDS = ("each", "shared", "fixed")
#: The grid of abilities gets finer with the items, and each of them has a value at every node.
MOST_ITEMS = 20_000


@dataclass(frozen=True)
class IRT(Model):
    """Each row is a person and each column an item, with 1 for right, 0 for wrong, or nothing.

    Abilities are N(0, 1).

    Args:
        discrimination: "each" gives every item its own, "shared" is the Rasch model with one
            estimated slope, and "fixed" is the Rasch model with slope 1.

    The other arguments are those of `Model`.
    """

    discrimination: str = "each"

    name: ClassVar[str] = "irt"
    scaled_prior: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.discrimination, str) or self.discrimination not in _KINDS:
            hint = suggestion(str(self.discrimination), _KINDS)
            raise InputError(f"there is no discrimination {self.discrimination!r}{hint}")

    def check(self, data: Data) -> None:
        if (items := len(data.columns)) > MOST_ITEMS:
            raise InputError(
                f"the data have {items:,} items, and the limit is {MOST_ITEMS:,}; each row must be "
                "a person, and each column an item"
            )
        super().check(data)
        for rows, cells, _ in data.chunks():
            if (bad := (cells != 0) & (cells != 1) & ~np.isnan(cells)).any():
                row, column = np.argwhere(bad.T)[0]
                raise data.cell_error(rows.start + row, column, "an answer must be 0, 1 or empty")

    def condense(self, data: Data) -> Data:
        is_rasch = self.discrimination != "each"
        return pooled_by_total(data) if is_rasch else self.layout.condense(data)

    def profile(self, data: Data) -> Profile:
        profile = super().profile(data)
        if self.discrimination == "fixed":
            return profile
        count = 2 if self.discrimination == "each" else 1
        factors = principal_factors(data.glimpse, profile.mean, count)
        return replace(profile, extras={"factors": factors})

    def held(self, profile: Profile) -> Mapping[str, Any]:
        return {SLOPES: 1.0, **self.fixed} if self.discrimination == "fixed" else self.fixed

    def assemble(self, setting: Setting) -> IRTJoint:
        return IRTJoint(is_shared=self.discrimination != "each").bind(setting)

    def blank_columns(self, stated: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        keys = (INTERCEPTS, SLOPES, "intercept_mean", "intercept_sd")
        if not (items := max(np.size(stated.get(key, ())) for key in keys)):
            raise InputError(f"give `{INTERCEPTS}`, one for each item, to say how many there are")
        return {automatic_name(j): () for j in range(items)}
