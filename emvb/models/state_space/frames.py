"""Changes of the state's coordinates, x = L x' + s, which leave the likelihood as it was.

They are why only some functions of θ are identified. They are also EM's slow directions: where the
rows pin the states down, an M-step cannot move the frame in which it was handed them.
"""

from collections.abc import Collection

import numpy as np

from emvb.arrays import Array
from emvb.kernels.kalman import System


def reframe(system: System, axes: Array, inverse: Array, shift: Array | None = None) -> System:
    """The system for x', given L, L⁻¹ and s."""
    shift = np.zeros_like(system.drift) if shift is None else shift
    return System(
        initial_mean=np.matvec(inverse, system.initial_mean - shift),
        initial_covariance=inverse @ system.initial_covariance @ inverse.mT,
        transition=inverse @ system.transition @ axes,
        drift=np.matvec(inverse, system.drift + np.matvec(system.transition, shift) - shift),
        state_covariance=inverse @ system.state_covariance @ inverse.mT,
        loadings=system.loadings @ axes,
        offsets=system.offsets + np.matvec(system.loadings, shift),
        observation_variances=system.observation_variances,
    )


def preserves(system: System, held: Collection[str], axes: Array) -> bool:
    """Whether a change of axes leaves the held blocks as they are."""
    moved = reframe(system, axes[None], np.linalg.inv(axes)[None])
    pairs = ((getattr(system, name), getattr(moved, name)) for name in held)
    return all(np.abs(new - old).max() <= 1e-12 * np.abs(old).max() for old, new in pairs)


def count_symmetries(system: System, held: Collection[str]) -> int:
    """The dimension of the changes that leave the held blocks of one system as they are."""
    k, step = system.drift.shape[1], 1e-20j
    # A complex step gives the exact derivative along each entry of (L, s).
    moves = step * np.eye(k * (k + 1)).reshape(-1, k + 1, k)
    moved = reframe(system, np.eye(k) + moves[:, :k], np.eye(k) - moves[:, :k], moves[:, k])
    slopes = [getattr(moved, name).imag for name in held if name != "observation_variances"]
    table = np.concatenate([slope.reshape(len(moves), -1) for slope in slopes], axis=1)
    sizes = np.abs(table).max(axis=0)
    return len(moves) - int(np.linalg.matrix_rank(table / np.where(sizes > 0, sizes, 1), rtol=1e-9))


def responses(system: System, noise: Array, least: int = 1) -> Array:
    """(batch, d × lags, k) how a shock to each coordinate moves the columns, in units of `noise`.

    There are at `least` so many lags, and enough for a generic system to show every coordinate.
    """
    _, d, k = system.loadings.shape
    lags = [system.loadings / np.sqrt(noise)[:, None]]
    while len(lags) < max(k / d, least):
        lags.append(lags[-1] @ system.transition)
    return np.concatenate(lags, axis=1)


def principal_axes(seen: Array) -> Array:
    """The rotations that make the `responses` orthogonal, the largest first."""
    gram = seen.mT @ seen
    return np.linalg.eigh(np.where(np.isfinite(gram), gram, 0))[1][..., ::-1]


def signs(scores: Array, groups: Array) -> Array:
    """The signs that make the sum of `scores` (batch, k) positive in each of (·, k) groups."""
    return 1 - 2.0 * ((scores @ groups.T < 0) @ groups)
