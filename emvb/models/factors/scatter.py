"""Many rows reduced to a few with the same mean and scatter."""

from collections.abc import Iterator

import numpy as np

from emvb.arrays import Array
from emvb.data import Data
from emvb.data.observed import CHUNK_CELLS
from emvb.kernels.roots import square_root


def scatter_root(data: Data, origin: Array) -> Array:
    """A root of the weighted sums of products of [1, x − origin], where a missing cell is 0."""

    def augmented() -> Iterator[Array]:
        step = max(CHUNK_CELLS // len(origin), 1024)
        for start in range(0, len(data), step):
            cells = data.values[own := slice(start, start + step)]
            rows = np.empty((len(cells), len(origin) + 1))
            rows[:, 0] = 1
            np.subtract(cells, origin, out=rows[:, 1:])
            rows = np.nan_to_num(rows, copy=False) if data.missing else rows
            yield rows if data.weights is None else rows * np.sqrt(data.weights[own, None])

    return square_root(augmented, (len(data), len(origin) + 1))


def stand_ins(data: Data) -> tuple[Array, Array]:
    """At most d + 1 rows and their equal weights, with the total, mean and scatter of the data."""
    origin = data.values[0].astype(float)
    root = scatter_root(data, origin)
    # A reflection spreads the first column, which carries the weights, evenly over the rows.
    even = np.sqrt(data.n / len(root))
    target = -np.copysign(even, root[:, 0].sum())
    normal = root[:, 0] - target
    rows = root[:, 1:] - np.outer(normal, normal @ root[:, 1:] * (2 / (normal @ normal)))
    return origin + rows / target, np.full(len(root), even**2)
