"""The M-step: one Newton step for each item's logistic regression on ability, then a rescaling.

The data fix the abilities' origin and unit only through their prior, so plain EM creeps along both.
Parameter expansion (Liu, Rubin and Wu, 1998) fits N(shift, stretch²) to the abilities as well, and
folds the two into the items.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.priors import Beliefs, Block, Normal, Point, Role

SLOPES, INTERCEPTS = "discrimination", "intercepts"
#: An item this steep is a step function for all purposes, so a point estimate goes no further.
STEEPEST = 20.0
#: Keeps the step finite for an item whose curve is flat wherever there are abilities.
_LEAST_INFORMATION = 1e-10


class Statistics(NamedTuple):
    """Q as a quadratic in each item's intercept c and slope a. The first five are (batch, items).

    Attributes:
        c, a: Its gradient at c = a = 0.
        cc, ca, aa: Minus its Hessian.
        powers: (batch, 3) the sums of 1, E u and E u² over people.
    """

    c: Array
    a: Array
    cc: Array
    ca: Array
    aa: Array
    powers: Array

    def moved(self, intercepts: Array, slopes: Array) -> "Statistics":
        """The same quadratic, about another origin."""
        return self._replace(
            c=self.c - self.cc * intercepts - self.ca * slopes,
            a=self.a - self.ca * intercepts - self.aa * slopes,
        )


def pooled(terms: Array, like: Array) -> Array:
    """(batch, items) added over the items that share an entry of `like`."""
    return terms if terms.shape == like.shape else terms.sum(axis=1, keepdims=True)


def update(blocks: Mapping[str, Block], statistics: Statistics, beliefs: Beliefs) -> Beliefs:
    of_c, of_a = blocks[INTERCEPTS], blocks[SLOPES]
    c, a = beliefs[INTERCEPTS].mean, beliefs[SLOPES].mean
    is_c_free, is_a_free = of_c.role is not Role.FIXED, of_a.role is not Role.FIXED
    at = statistics.moved(c, a)
    cc, aa = at.cc + _strength(of_c), pooled(at.aa, a) + _strength(of_a)

    c_slope, c_reach = at.c + of_c.prior_gradient(c), is_c_free / (cc + _LEAST_INFORMATION)
    a_step: Any = 0.0
    if is_a_free:
        slope = pooled(at.a - at.ca * c_reach * c_slope, a) + of_a.prior_gradient(a)
        wanted = a + slope / (aa - pooled(at.ca**2 * c_reach, a) + _LEAST_INFORMATION)
        # Far from the optimum, the quadratic is good for about a doubling.
        a_step = _within(wanted - a, 1 + np.abs(a))
        a_step = _within(a + a_step, STEEPEST) - a
    c_step = c_reach * (c_slope - at.ca * a_step)
    c, a = c + _within(c_step, 2 + np.abs(c)), a + a_step

    people, first, second = at.powers.T[..., None]
    doubt = 1 / aa if of_a.role is Role.POSTERIOR else 0 * aa
    if is_c_free:
        slope = first + _total(a * of_c.prior_gradient(c) + doubt * at.ca)
        shift = slope / (people + _total(a**2 * _strength(of_c) + doubt * at.cc))
        c, second = c + a * shift, second - 2 * shift * first + people * shift**2
    if is_a_free:
        slope = second - people + _total(a * of_a.prior_gradient(a))
        slope += _total((doubt > 0) - doubt * _strength(of_a))
        stretch = np.exp(slope / (second + people + 2 * _total(a**2 * _strength(of_a))))
        # A slope at its ceiling cannot stretch, and so pins the unit.
        stretch = np.where(
            np.abs(a).max(axis=1, keepdims=True) * np.maximum(stretch, 1.01) > STEEPEST, 1, stretch
        )
        a, aa = a * stretch, aa / stretch**2
    return {SLOPES: _belief(of_a, a, aa), INTERCEPTS: _belief(of_c, c, cc)}


def _strength(block: Block) -> Array:
    """The precision of each entry's prior, or 0 where the prior does not count."""
    return block.base.precision[:, 0, 0]


def _within(values: Array, limit: Array | float) -> Array:
    return np.minimum(np.maximum(values, -limit), limit)


def _total(terms: Array) -> Array:
    return terms.sum(axis=1, keepdims=True)


def _belief(block: Block, mean: Array, precision: Array) -> Normal | Point:
    return Normal(mean, precision[..., None, None]) if block.role is Role.POSTERIOR else Point(mean)
