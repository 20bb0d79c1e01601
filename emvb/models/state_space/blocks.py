"""The blocks of the state-space model, and priors that follow the scale of the data's changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.kernels.linalg import diagonal, outer, whiten
from emvb.models.state_space.chain import noise_of, variance_block
from emvb.priors import Block, InverseWishart, Normal
from emvb.priors.part import Setting
from emvb.priors.supports import Covariance, Real

COLUMN, COORDINATE, SQUARE = ("column",), ("coordinate",), ("coordinate", "other_coordinate")
_LIFT = 1e-5


class Semidefinite(Covariance):
    """A covariance whose estimate may well be singular. All of it then counts as on the edge."""

    def margin(self, values: Array, unit: Array) -> Array:
        least = np.linalg.eigvalsh(np.nan_to_num(values / unit))[..., :1, None]
        return np.broadcast_to(least, values.shape)

    def interior(self, values: Array, unit: Array) -> Array:
        """Slopes pass through its inverse twice, so they need it further from singular."""
        scales = np.sqrt(diagonal(values))
        flat = self.margin(values, outer(scales, scales)) < _LIFT
        return values * (1 + _LIFT * np.eye(self.b) * flat)

    def edge_coordinates(self, values: Array) -> Array:
        return np.broadcast_to(whiten(values)[1][..., None, None], values.shape)


def state_variances(k: int, fixed: Mapping[str, Any], noise: Array) -> Array:
    """(k,) the scale of a step in each coordinate: 1, unless fixed blocks give it units."""
    try:
        if "state_covariance" in fixed:
            given = np.asarray(fixed["state_covariance"], dtype=float)
            scales = np.full(k, diagonal(given) if given.ndim == 2 else given.squeeze())
        elif "loadings" in fixed:
            given = np.asarray(fixed["loadings"], dtype=float)
            given = given.reshape(-1, k) if given.size >= k else np.full((1, k), given)
            scales = 1 / (given**2 / noise[:, None]).max(axis=0)
        else:
            scales = np.ones(k)
    except (TypeError, ValueError):  # Declaring the block says what is wrong with it.
        scales = np.ones(k)
    known = np.isfinite(scales) & (scales > 0)
    return np.where(known, scales, scales[known].min() if known.any() else 1.0)


def declare(setting: Setting, k: int, leads_in: bool) -> dict[str, Block]:
    """The fields of a `System`. Where the state has no units, the prior has no preferred axes."""
    profile, noise = setting.profile, noise_of(setting.profile)
    scales, errors = np.sqrt(state_variances(k, setting.fixed, noise)), np.sqrt(noise)
    level, trend = np.maximum(profile.variance, noise), profile.extras.get("trend", 0.0)
    # In variances of a step: the square of the trend, and that of the level's distance from 0.
    climb = np.nan_to_num(np.max(trend**2 / np.maximum(2 * noise - trend**2, 1e-12 * noise)))
    distance = np.nan_to_num(np.max((level + profile.mean**2) / noise))
    centre = setting.hyperparameter("offsets_mean", profile.mean, above=-np.inf)

    def normal(
        name: str, dims: tuple[str, ...], unit: Array, spread: Any, mean: Any = 0.0
    ) -> dict[str, Block]:
        variance = setting.hyperparameter(f"{name}_variance", spread * unit**2)
        prior = Normal(np.full(unit.shape, mean), 1 / variance[..., None, None])
        support = Real(unit.shape)
        return setting.block(name, prior, support, dims, guess=mean, unit=unit, conjugate=False)

    def covariance(name: str) -> dict[str, Block]:
        freedom = setting.hyperparameter(f"{name}_degrees_of_freedom", k, above=k - 1)
        scale = setting.hyperparameter(f"{name}_scale", scales**2 / max(profile.n, 10))
        prior = InverseWishart(freedom.reshape(1, 1), np.diag(scale)[None, None])
        guess, unit = np.diag(scales**2), np.outer(scales, scales)
        support = Semidefinite.of(k)
        return setting.block(name, prior, support, SQUARE, guess=guess, unit=unit, conjugate=False)

    return (
        normal("transition", SQUARE, scales[:, None] / scales, 1.0)
        | normal("drift", COORDINATE, scales, 100 * (1 + climb))
        | covariance("state_covariance")
        | normal("loadings", COLUMN + COORDINATE, errors[:, None] / scales, 2.0)
        | normal("offsets", COLUMN, errors, 10 * level / noise, centre)
        | variance_block(setting, "observation_variances", "observation", noise, COLUMN, False)
        | normal("initial_mean", COORDINATE, scales, 10 * (1 + distance))
        | ({} if leads_in else covariance("initial_covariance"))
    )
