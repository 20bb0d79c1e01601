"""The methods' estimates side by side, with matched components and 95% intervals."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import expit, logit, ndtri

from emvb.arrays import Array, Parameters
from emvb.errors import EmvbWarning, InputError
from emvb.inference.loop import CONVERGED, FAILED
from emvb.inference.relabel import Matcher
from emvb.inference.sweep import Sweep
from emvb.numerics import numerics
from emvb.priors import Moments
from emvb.priors.block import batch_size, permuted
from emvb.priors.supports import Covariances, Support
from emvb.problem import Problem
from emvb.report import Column, Estimates
from emvb.resampling import bootstrap
from emvb.results import Fit
from emvb.results.display import Entry, Place, entries, is_learned, places

_TAILS = np.array([0.025, 0.975])
#: Quantiles come from 4,000 draws, or fewer if those would hold this many numbers.
_DRAWN_NUMBERS = 20_000_000


@numerics()
def side_by_side(problem: Problem, fits: Mapping[str, Fit], replicates: int = 0) -> Estimates:
    """EM also gets a bootstrap of so many replicates."""
    joint = problem.joint()
    shown = {name: fit for name, fit in fits.items() if fit.status != FAILED}
    usable = [name for name, fit in shown.items() if fit.usable]
    reference = "em" if "em" in usable else next(iter(usable), None)
    every = places(joint, shown[reference].parameters if reference else None)
    free = [place for place in every if is_learned(joint, place)]
    if reference and joint.log_copies and not joint.redundant:
        pivot = shown[reference].predictor.centre
        shown = {n: replace(f, beliefs=f.joint.nearest(f.beliefs, pivot)) for n, f in shown.items()}
    orders = _orders(problem, shown, reference)
    columns = {
        name: _column(_reordered(fit, orders[name]), free, replicates * (name == "em"))
        for name, fit in shown.items()
    }
    # Only these two measure uncertainty without assuming a form for the posterior.
    trusted = (name for name in ("nuts", "em") if name in shown and fits[name].status == CONVERGED)
    yardstick = next((name for name in trusted if (columns[name].sd > 0).any()), None)
    return Estimates([place.name for place in free], columns, orders, reference, yardstick)


def _orders(problem: Problem, fits: Mapping[str, Fit], reference: str | None) -> dict[str, Array]:
    """Each fit is sorted by its first column's means, which may tie. Claims on rows do not."""
    if reference is None or problem.joint().k == 1:
        return dict.fromkeys(fits, np.arange(problem.joint().k))
    joint = problem.joint()
    matcher = Matcher(
        Sweep(joint, problem.condensed, problem.threads), fits[reference].predictor.centre
    )
    orders = {name: matcher.orders(fit.predictor.centre)[0] for name, fit in fits.items()}
    return orders | {reference: np.arange(joint.k)}


def _reordered(fit: Fit, order: Array) -> Fit:
    if (order == np.arange(len(order))).all():
        return fit
    orders = np.tile(order, (batch_size(fit.beliefs), 1))
    latents = {name: _reordered_moments(fit, name, order) for name in fit.latents}
    return replace(fit, beliefs=permuted(fit.joint.blocks, fit.beliefs, orders), latents=latents)


def _reordered_moments(fit: Fit, name: str, order: Array) -> Moments:
    own = fit.latents[name]
    if fit.joint.kept[name].dims[-1] != "component":
        return own
    if own.mean.shape[-1] == 1:  # Only each entry's variance is kept.
        return own.map(lambda a: a.reshape(len(a), -1, len(order))[..., order].reshape(a.shape))
    return Moments(own.mean[..., order], own.covariance[..., order[:, None], order])


def _column(fit: Fit, free: list[Place], replicates: int) -> Column:
    def gather(blocks: Parameters | None, shape: tuple[int, ...] = ()) -> Array:
        values = blocks or {}
        absent = np.full(shape, np.nan)
        found = [values[p.block][p.position] if p.block in values else absent for p in free]
        return np.array(found).reshape(len(free), *shape).T

    by_name = {entry.name: entry for entry in entries(fit, free)}
    own = [by_name.get(p.name, Entry(p.name, np.nan, np.nan, "not in this fit")) for p in free]
    value, sd = np.array([(entry.estimate, entry.sd) for entry in own]).reshape(-1, 2).T
    known, sd = fit.quick_information, np.where(np.isfinite(sd), sd, np.nan)
    ends = gather(_quantiles(fit) if fit.posterior_sd and free else None, (2,))
    for index, place in enumerate(free):
        if own[index].note:
            ends[:, index] = np.nan
        elif np.isnan(ends[0, index]):
            support = fit.joint.quantities[place.block].support
            ends[:, index] = _wald(value[index], sd[index], support, place.position)
    missing = gather(known.missing_by_parameter if known else None)
    resampled = gather(_bootstrap_errors(fit, replicates) if replicates and fit.usable else None)
    return Column(value, sd, ends[0], ends[1], missing, resampled, [entry.note for entry in own])


def _bootstrap_errors(fit: Fit, replicates: int) -> Parameters | None:
    """None where the data cannot be renewed, or so many replicates fail that the rest mislead."""
    try:
        with warnings.catch_warnings(action="ignore", category=EmvbWarning):
            found = bootstrap(fit, replicates, seed=fit.seed)
    except InputError:
        return None
    return found.standard_errors if found.failures <= replicates / 20 else None


def _quantiles(fit: Fit) -> Parameters:
    """Each block with a last axis for the two ends."""
    size = sum(value.size for value in fit.parameters.values())
    draws = fit.draws(int(np.clip(_DRAWN_NUMBERS // size, 100, 4000)))
    return {name: np.moveaxis(np.quantile(d, _TAILS, axis=0), 0, -1) for name, d in draws.items()}


def _wald(value: float, se: float, support: Support, position: tuple[int, ...]) -> Array:
    """By the delta method, on a scale where the parameter has no bounds."""
    reach, (low, high) = ndtri(_TAILS) * se, support.limits
    if isinstance(support, Covariances) and position[-1] == position[-2]:
        low = 0.0
    if np.isfinite(high - low):
        share, step = (value - low) / (high - low), reach / (high - low)
        return low + (high - low) * expit(logit(share) + step / (share * (1 - share)))
    if np.isfinite(low):
        return low + (value - low) * np.exp(reach / (value - low))
    return value + reach
