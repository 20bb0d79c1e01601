"""Gaussian approximations to and from PyMC's own objects."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pymc as pm

from emvb.arrays import Array, Rng
from emvb.inference.gaussian_q import GaussianQ
from emvb.ppl.model import build, uncompiled
from emvb.problem import Problem


def to_approximation(problem: Problem, q: GaussianQ, full_rank: bool) -> Any:
    """q as a `pm.MeanField` or `pm.FullRank`, which store each scale through a softplus."""
    scales = q.root.diagonal()
    rho = scales + np.log(-np.expm1(-scales))
    with build(problem.joint(), problem.condensed), uncompiled():
        approximation = pm.FullRank() if full_rank else pm.MeanField()
    stored = approximation.groups[0].shared_params
    stored["mu"].set_value(q.mean)
    if full_rank:
        stored["L_tril"].set_value((np.tril(q.root, -1) + np.diag(rho))[np.tril_indices(len(rho))])
    else:
        stored["rho"].set_value(rho)
    return approximation


@contextmanager
def _quiet() -> Iterator[None]:
    """pm.fit logs its last loss, whether or not it shows progress."""
    logger = logging.getLogger("pymc.variational.inference")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def stock_fit(problem: Problem, steps: int, rng: Rng) -> tuple[GaussianQ, Array]:
    """`pm.fit` with every default, and its history of one-draw ELBO estimates."""
    with build(problem.joint(), problem.condensed), _quiet():
        approximation = pm.fit(steps, random_seed=int(rng.integers(2**31)), progressbar=False)
    stored = {name: v.get_value() for name, v in approximation.groups[0].shared_params.items()}
    history = np.column_stack([np.arange(steps), -approximation.hist])
    return GaussianQ(stored["mu"], np.diag(np.logaddexp(0, stored["rho"]))), history
