"""Many small maximisations at once, from function values alone.

The objective maps points (size, *cells) to values (*cells), and no cell depends on another.
Coordinates are free of units, with 1 a large step.
"""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from emvb.arrays import Array

type Objective = Callable[[Array], Array]

_SLOPE_STEP = 1e-5
# Curvature is measured over a wide step, which smooths a kink such as the Laplace density's.
_CURVATURE_STEP = 2e-2
_NEGLIGIBLE = 1e-11


def _axes(x: Array) -> Array:
    """The unit vectors, each shaped to broadcast against x."""
    return np.eye(len(x)).reshape(len(x), len(x), *[1] * (x.ndim - 1))


def differentiate(objective: Objective, x: Array) -> Array:
    """The gradient, by central differences."""
    steps = _SLOPE_STEP * _axes(x)
    return np.stack([objective(x + h) - objective(x - h) for h in steps]) / (2 * _SLOPE_STEP)


def _curvature(objective: Objective, x: Array, value: Array) -> Array:
    """(*cells, size, size) minus the Hessian."""

    def fall(direction: Array) -> Array:
        h = _CURVATURE_STEP * direction
        return (2 * value - objective(x + h) - objective(x - h)) / _CURVATURE_STEP**2

    axes, result = _axes(x), np.empty((*value.shape, len(x), len(x)))
    for i, axis in enumerate(axes):
        result[..., i, i] = fall(axis)
    for i, j in combinations(range(len(x)), 2):
        mixed = (fall(axes[i] + axes[j]) - result[..., i, i] - result[..., j, j]) / 2
        result[..., i, j] = result[..., j, i] = mixed
    return np.nan_to_num(result, posinf=0, neginf=0)


def climb_cells(objective: Objective, shape: tuple[int, ...]) -> Array:
    """Newton's method from the origin, taking only steps that raise the objective."""
    x = np.zeros(shape)
    value = objective(x)
    for _ in range(25):
        slope, curvature = (
            np.nan_to_num(differentiate(objective, x)),
            _curvature(objective, x, value),
        )
        sizes, vectors = np.linalg.eigh(curvature)
        along = np.einsum("i...,...ij->...j", slope, vectors) / (np.abs(sizes) + 1e-12)
        newton = np.einsum("...ij,...j->i...", vectors, along)
        before, promised = value, (newton * slope).sum(axis=0) / 2
        x, value = _backtrack(objective, x, value, newton, slope)
        if (value - before < promised / 10 - _NEGLIGIBLE).any():
            # A kink in one coordinate can block the joint step, so let each move alone.
            alone = slope / (np.abs(np.einsum("...ii->i...", curvature)) + 1e-12)
            for axis in _axes(x):
                x, value = _backtrack(objective, x, value, axis * alone, slope)
        # The loop of EM will come back, so the last digits can wait.
        if not (value - before > 1e-2).any():
            break
    return x


def _backtrack(
    objective: Objective, x: Array, value: Array, step: Array, slope: Array
) -> tuple[Array, Array]:
    """In each cell, the first of step, step/4, ... that raises the objective, if any does."""
    step = step / np.maximum(np.abs(step).max(axis=0), 1)
    for _ in range(10):
        pending = (step * slope).sum(axis=0) > _NEGLIGIBLE
        if not pending.any():
            break
        trial = objective(x + step)
        better = pending & (trial > value)
        x, value = np.where(better, x + step, x), np.where(better, trial, value)
        step = np.where(better, 0, step / 4)
    return x, value
