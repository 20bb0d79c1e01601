"""The blocks of a linear predictor. Default priors ignore the predictors' units and origins."""

import numpy as np

from emvb.arrays import Array
from emvb.errors import InputError
from emvb.models.mixed.basis import Coefficients, EffectCovariance
from emvb.models.mixed.effects import FIXED, Effects, Varying
from emvb.priors import Block, InverseWishart, Normal
from emvb.priors.part import Setting
from emvb.priors.supports import Covariance


def fixed_block(
    setting: Setting, effects: Effects, centre: float, spread: float
) -> dict[str, Block]:
    """β. By default, Zellner's prior: each orthonormal column moves η by about `predictor_sd`."""
    basis, p = effects.fixed, len(effects.design.names)
    # The nearest that the columns come to a constant, which is all the way with an intercept.
    level = (effects.design.centre - basis.origin) @ basis.turn
    shortfall = 1 - level @ level
    spread = float(np.hypot(spread, centre * np.sqrt(shortfall if shortfall > 1e-9 else 0)))
    mean = centre * level
    if setting.stated("fixed_mean") is None:
        setting.record("fixed_mean", np.where(np.abs(level) > 1e-9, mean, 0) @ basis.matrix.T)
    else:
        mean = basis.inverse @ setting.hyperparameter("fixed_mean", np.zeros(p), above=-np.inf)
    if setting.stated("fixed_sd") is None:
        precision = np.eye(p) / setting.hyperparameter("predictor_sd", 2.5 * spread) ** 2
    else:
        root = basis.matrix / setting.hyperparameter("fixed_sd", np.ones(p))[:, None]
        precision = root.T @ root
    prior, support = Normal(mean, precision[None]), Coefficients((p,), basis)
    return setting.block(FIXED, prior, support, ("term",), guess=centre * level, unit=spread)


def covariance_blocks(
    setting: Setting, term: Varying, spread: float, noise: float
) -> dict[str, Block]:
    """G, for each set of correlated effects.

    The default is Kass and Natarajan's (2006): as few degrees of freedom as there are effects, at
    the scale of the sampling error in one group, so that it swamps no variance that can be seen.
    """
    n, largest = setting.profile.n, max(term.grouping.blocks)
    resolution = noise**2 * len(term.present) / n
    freedom = setting.hyperparameter("degrees_of_freedom", largest, above=largest - 1)
    stated = _stated_scale(setting, term.q)
    blocks = {}
    for (name, part), basis in zip(term.sets.items(), term.bases, strict=True):
        b = part.stop - part.start
        support = EffectCovariance((1, 1, b, b), 1, b, basis, resolution)
        if stated is None:
            sd = setting.hyperparameter("effect_sd", np.sqrt(resolution))
            scale = freedom * sd**2 * np.eye(b)[None, None]
        else:
            scale = support.absorb(stated[None, part, part])[0]
        dims = tuple(dim + name.removeprefix(term.covariance) for dim in term.dims[1:])
        prior, own = InverseWishart(np.full((1, 1), freedom), scale), name.removeprefix(term.prefix)
        guess = spread**2 / (2 * term.q) * np.eye(b)
        blocks[name] = setting.block(own, prior, support, dims, guess=guess, unit=spread**2)[own]
    return blocks


def _stated_scale(setting: Setting, q: int) -> Array | None:
    if (scale := setting.stated("scale")) is None:
        return None
    scale = np.eye(q) * scale if scale.shape in ((), (q,)) else scale
    if scale.shape != (q, q) or not Covariance.of(q).contains(scale):
        raise InputError(
            f"prior {setting.prefix}scale must be a positive number, {q} of them, or a symmetric, "
            f"positive definite {q} × {q} matrix"
        )
    return setting.record("scale", scale)
