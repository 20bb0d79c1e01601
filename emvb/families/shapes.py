"""The M-step for a shape parameter, which is conjugate to nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.priors import Beliefs, Block, Gamma, Point, Role
from emvb.priors.part import Part, Setting
from emvb.priors.supports import Positive

_LONGEST_STEP = 2.0
_NUDGE = 1e-4


def declare_shape(
    setting: Setting,
    name: str,
    dims: tuple[str, ...],
    *,
    prior: tuple[Any, Any],
    guess: Any,
    ceiling: float,
) -> dict[str, Block]:
    """A positive block, under a gamma prior with the keys `<name>_shape` and `<name>_rate`."""
    size = setting.per_column[: len(dims)]
    shape, rate = (
        np.full(size, setting.hyperparameter(f"{name}_{key}", default))
        for key, default in zip(("shape", "rate"), prior, strict=True)
    )
    support = Positive(size, ceiling)
    return setting.block(
        name, Gamma(shape, rate), support, dims, guess=guess, unit=guess, conjugate=False
    )


def learn_shape(
    part: Part, name: str, statistics: Any, beliefs: Beliefs, partner: str | None = None
) -> Beliefs:
    """Maximise F over a shape, refitting its conjugate `partner` at every trial value.

    The two are so correlated that updating them in turn would crawl. With the partner at its best,
    the slope of F in the shape alone is the slope of the profile.
    """

    def refit(shape: Array) -> Beliefs:
        trial = beliefs | {name: Point(shape)}
        return trial | {partner: part.learn(partner, statistics, trial)} if partner else trial

    def slope(shape: Array) -> Array:
        return part.conditional(name, statistics, refit(shape)).gradient(shape)

    block, shape = part.blocks[name], beliefs[name].mean
    assert isinstance(block.support, Positive)
    if block.role is not Role.FIXED:
        shape = _descending_root(slope, shape, block.support.ceiling)
    return {key: belief for key, belief in refit(shape).items() if key in part.blocks}


def _descending_root(slope: Callable[[Array], Array], start: Array, ceiling: float) -> Array:
    """Where each entry of `slope` falls through 0, by Newton's method in logs within a bracket."""
    top = np.log(ceiling)
    x = np.minimum(np.log(start), top)
    low, high = np.full_like(x, -np.inf), np.full_like(x, np.inf)
    for _ in range(50):
        here, there = slope(np.exp(x)), slope(np.exp(x + _NUDGE))
        low, high = np.where(here > 0, x, low), np.where(here < 0, x, high)
        newton = np.where(there < here, _NUDGE * here / (here - there), np.sign(here) * np.inf)
        proposal = x + np.clip(np.nan_to_num(newton), -_LONGEST_STEP, _LONGEST_STEP)
        proposal = np.where((proposal < low) | (proposal > high), (low + high) / 2, proposal)
        x, previous = np.clip(proposal, -top, top), x
        if not (np.abs(x - previous) > 1e-7).any():
            break
    return np.where(x >= top, ceiling, np.exp(x))
