"""Gaussian priors whose spread is another block, which is named as the `parent`.

The parent's `conditional` has to count its child. Under VB the child's posterior is a `Normal`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import whiten
from emvb.priors.distribution import Distribution
from emvb.priors.normal import Normal


@dataclass(frozen=True, eq=False)
class _Expected(Normal):
    """exp E ln N(mean, Λ⁻¹) over the parent: E[Λ], but E ln |Λ| in the constant."""

    log_det: Array

    @cached_property
    def _whitened(self) -> tuple[Array, Array]:
        return whiten(self.precision)[0], self.log_det


@dataclass(frozen=True, eq=False)
class Child(Distribution):
    """Vectors (..., d) about `mean`, all with the spread that the parent gives."""

    mean: Array

    def flat(self) -> "Child":
        return self

    def _spread(self, parent: Any, d: int) -> tuple[Array, Array]:
        """E[Λ] as (batch, groups, b, b), and E ln |Λ| as (batch,)."""
        raise NotImplementedError

    def template(self) -> Normal:
        """The shape of VB's posterior, in which each vector has a full precision matrix."""
        return Normal(
            self.mean[None], np.zeros((1, *self.mean.shape[:-1], 1, *self.mean.shape[-1:] * 2))
        )

    def given(self, parent: Any) -> Normal:
        precision, log_det = self._spread(parent, self.mean.shape[-1])
        lead = (len(precision), *[1] * (self.mean.ndim - 1))
        mean = np.broadcast_to(self.mean, (len(precision), *self.mean.shape))
        return _Expected(
            mean, precision.reshape(*lead, *precision.shape[1:]), log_det.reshape(lead)
        )

    def map(self, function: Any) -> Any:
        """A batch comes from the parent, so there is nothing here to repeat."""
        function(self.mean)
        return self


class GivenPrecisions(Child):
    """Independent entries. The parent holds one precision, or one for each of the d."""

    def _spread(self, parent: Any, d: int) -> tuple[Array, Array]:
        means, logs = (
            np.broadcast_to(each.reshape(len(each), -1), (len(each), d))
            for each in (parent.mean, parent.mean_log)
        )
        return means[..., None, None], logs.sum(axis=1)
