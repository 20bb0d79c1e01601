"""A first θ on the data's scale, and the size of a large change in each coordinate.

The user's initial values and priors may be in any units, so both come from the likelihood.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from emvb.arrays import Array, Rng
from emvb.ppl.user import routing
from emvb.ppl.user.coordinates import Coordinates, Function
from emvb.ppl.user.integrating import Integration
from emvb.ppl.user.newton import Newton, Objective
from emvb.ppl.user.routing import Exact
from emvb.ppl.user.scores import Expected, Theta
from emvb.ppl.user.structure import Structure
from emvb.priors import IMPOSSIBLE

#: How strongly a start's logarithms are held near their earlier values.
ANCHOR = 0.05
#: Up to this many coordinates, Newton's method is also applied to ln p(x; θ) itself.
FEW = 40
#: For a start, that is done only if one Hessian takes fewer nanoseconds than this.
_QUICK = 1e8
_LEAPS = np.array([0, -9, -6, -3, 3, 6, 9, 12, 15.0])


@dataclass(frozen=True, eq=False)
class Pilot:
    """
    Attributes:
        centre: (size,) the coordinates of the first θ.
        information: (size,) the curvature of Q there, for each observation, in `newton.units`.
    """

    centre: Array
    information: Array
    newton: Newton

    @property
    def dense(self) -> Newton:
        """For functions whose Hessian has no blocks."""
        return Newton.dense(self.newton.units)


def vague(structure: Structure, exact: Exact | None, theta: Theta, rng: Rng) -> Expected | None:
    """A q(z) to start from, or None if the data are impossible at this θ."""
    if exact is None:
        z = structure.sites.random(4, rng)
        table = structure.scores.table(theta, z, structure.apart)[0]
        possible = table > IMPOSSIBLE / 2
        weights = possible / np.maximum(possible.sum(axis=1, keepdims=True), 1)
        is_sound = possible[..., : structure.apart.of_sites[0]].any()
        return Expected(structure.scores, structure.apart, z, weights) if is_sound else None
    bound, q = exact.infer(theta)
    if not bound[0] > IMPOSSIBLE / 2:
        return None
    if isinstance(exact, Integration):
        return q
    return exact.assume(theta, np.zeros((1, exact.radices.max(initial=1), len(exact.radices))))


def fly(
    structure: Structure,
    exact: Exact | None,
    coordinates: Coordinates,
    walls: list[Function],
    initial: Theta,
    count: float,
) -> Pilot | None:
    """Maximise Q for a vague q(z), given `count` observations. None if the data are impossible."""
    rng, origin = np.random.default_rng(0), coordinates.of(initial)
    units, straight, run = np.ones(origin.shape[1]), coordinates.straight, np.zeros(1, dtype=int)
    # The first is nudged too, since initial values are often a saddle.
    for spread in (0.02, 0, *np.geomspace(0.3, 30, 40)):
        u = origin + spread * rng.standard_normal(origin.shape)
        is_open = all(np.isfinite(wall(coordinates.theta(u), run)[0]) for wall in walls)
        if is_open and (q := vague(structure, exact, coordinates.theta(u), rng)):
            break
    else:
        return None
    if not len(units):
        return Pilot(u[0], units, Newton.dense(units))

    def measured(newton: Newton, objective: Objective) -> tuple[Newton, Array]:
        information = np.abs(newton.diagonal(newton.curvature(objective, u, run)[2])[0]) / count
        ratios = np.where(straight & (information > 1e-200), information**-0.5, 1.0)
        return replace(newton, units=newton.units * ratios), information * ratios**2

    for _ in range(2):
        objective = coordinates.objective(q, *walls)
        newton = measured(Newton.around(objective, u[0], units, rng), objective)[0]
        u = newton.climb(coordinates.anchored(objective, origin, ANCHOR if exact else 1.0), u, 100)
        units = measured(newton, objective)[0].units
        if isinstance(exact, Integration):
            q = exact.infer(coordinates.theta(u))[1]
    pilot = Pilot(u[0], units, replace(newton, units=units))
    is_quick = exact and len(units) * routing.work(exact, coordinates.theta(u)) < _QUICK
    if isinstance(exact, Integration) and len(units) <= FEW and is_quick:
        likelihood = coordinates.objective(partial(routing.likelihood, exact), *walls)
        u = _off_plateaus(
            exact, coordinates, pilot.dense.climb(coordinates.anchored(likelihood, u, 1.0), u, 20)
        )
        u = pilot.dense.climb(coordinates.anchored(likelihood, u, 1.0), u, 20)
        objective = coordinates.objective(exact.infer(coordinates.theta(u))[1], *walls)
    newton, information = measured(pilot.newton, objective)
    return Pilot(u[0], information, newton)


def _off_plateaus(exact: Exact, coordinates: Coordinates, u: Array) -> Array:
    """A variance that is far too small has no slope to follow, so try each at other sizes."""
    for index in np.flatnonzero(~coordinates.straight):
        trials = u + _LEAPS[:, None] * (np.arange(u.shape[1]) == index)
        heights = np.nan_to_num(
            routing.log_likelihood(exact, coordinates.theta(trials)), nan=-np.inf
        )
        # Going down to the edge is left to the fit, which may have a prior.
        u = trials[[np.argmax(heights - 0.01 * (_LEAPS != 0) - 2 * (_LEAPS < 0))]]
    return u
