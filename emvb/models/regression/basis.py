"""The basis functions φ, and rows reduced to all that a regression on them can know."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from emvb.arrays import Array
from emvb.data import Data
from emvb.data.design import Design
from emvb.errors import InputError
from emvb.kernels.roots import singular_axes, square_root, stacked_root

#: The weights' posterior is a dense matrix, and a step takes the cube of its size.
MOST_FUNCTIONS, MOST_KERNELS = 5_000, 3_000
#: Pieces this small stay in the cache, and reuse memory that the process already has.
_PIECE_CELLS = 2**16


class Piece(NamedTuple):
    """Some rows: φ (rows, p) less its centre, and the (rows,) response, offset and weights."""

    features: Array
    response: Array
    offset: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class Summary:
    """A few rows with the same weighted sums of products as the data's [1, φ, y − origin].

    Attributes:
        aliased: (p,) the functions to which the pseudo-inverse gives no weight.
    """

    root: Array
    n: float
    aliased: Array

    @classmethod
    def merged(cls, parts: Iterable["Summary"]) -> "Summary":
        def both(one: Summary, other: Summary) -> Summary:
            return cls(stacked_root(one.root, other.root), one.n + other.n, one.aliased)

        return reduce(both, parts)

    @property
    def ones(self) -> Array:
        return self.root[:, 0]

    @property
    def features(self) -> Array:
        return self.root[:, 1:-1]

    @cached_property
    def gram(self) -> Array:
        """(p, p) ΦᵀΦ."""
        return self.features.T @ self.features

    @cached_property
    def axes(self) -> tuple[Array, Array, Array]:
        """The singular value decomposition of `features`."""
        return singular_axes(self.features)

    @cached_property
    def _standardised_axes(self) -> tuple[Array, Array, Array]:
        lengths = np.where(self.aliased, np.inf, np.linalg.norm(self.features, axis=0))
        lengths[lengths == 0] = np.inf
        left, sizes, right = singular_axes(self.features / lengths)
        return left, sizes, right / lengths[:, None]

    def pseudo_inverse(self, cutoff: float) -> Array:
        """(p, m) without the axes along which standardised functions vary less than `cutoff`."""
        left, sizes, right = self._standardised_axes
        kept = sizes > cutoff * sizes.max(initial=0)
        return right[:, kept] / sizes[kept] @ left[:, kept].T

    def proportional(self) -> Array:
        """Which functions are multiples of another: those at equal angles to an arbitrary axis."""
        lengths = np.sqrt(np.einsum("ij,ij->j", self.features, self.features))
        cosines = np.abs(np.sin(np.arange(1, len(self.root) + 1) ** 2) @ self.features) / lengths
        order = cosines.argsort()
        ties = np.flatnonzero(np.diff(cosines[order]) < 1e-13)
        return np.union1d(order[ties], order[ties + 1]) if len(ties) else ties

    def target(self, shift: Array) -> Array:
        """(batch, m) the response, less a constant (batch,)."""
        return self.root[:, -1] - shift[:, None] * self.ones


@dataclass(frozen=True, eq=False)
class Basis:
    """With an intercept, φ and y are taken about their training means, and otherwise about 0.

    Attributes:
        centre, scale: (p,) the origin of each function, and its root mean square about that.
        origin, spread: The same for the response.
    """

    design: Design
    centre: Array
    scale: Array
    origin: float
    spread: float

    @classmethod
    def of(cls, design: Design) -> "Basis":
        skip = int(design.has_intercept)
        plain = design.centre[skip:], design.scale[skip:]
        centre, scale = design.extras.get("kernel_moments", plain)
        origin, spread = design.response_centre, design.response_scale
        if len(centre) > MOST_FUNCTIONS:
            raise InputError(f"{len(centre):,} predictors are past the limit of {MOST_FUNCTIONS:,}")
        if design.has_intercept:
            return cls(design, centre, scale, origin, spread)
        return cls(design, 0 * centre, np.hypot(centre, scale), 0, float(np.hypot(origin, spread)))

    @property
    def size(self) -> int:
        return len(self.centre)

    @cached_property
    def unit(self) -> Array:
        """(p,) the scales, with a typical one for a constant function."""
        varying = self.scale[self.scale > 0]
        return np.where(self.scale > 0, self.scale, varying.mean() if len(varying) else 1)

    @property
    def terms(self) -> tuple[str, ...]:
        """The formula's columns, other than the intercept."""
        return self.design.names[self.design.has_intercept :]

    @property
    def aliased(self) -> Array:
        """(p,) for least squares, the terms that are constant or made of earlier ones."""
        return self.design.extras.get("aliased", np.zeros(self.size)) > 0

    @property
    def sites(self) -> Array | None:
        """(p, terms) where the kernels stand, if there are any."""
        return self.design.extras.get("kernel_sites")

    @property
    def names(self) -> list[str]:
        return list(self.terms) if self.sites is None else [f"kernel {j}" for j in range(self.size)]

    def pieces(self, data: Data, most: int = _PIECE_CELLS) -> Iterator[Piece]:
        """Consecutive rows, in bounded memory and at `most` so many at a time."""
        step = min(max(_PIECE_CELLS // self.size, 4 * self.size), most)
        for start in range(0, len(data), step):
            rows = self.design.matrices(data, slice(start, start + step))
            x = rows.x[:, self.design.has_intercept :]
            if self.sites is not None:
                x = _kernels(x, self.sites, self.design.extras["kernel_widths"])
            yield Piece(x - self.centre, rows.y, rows.offset, rows.weights)

    def summarise(self, data: Data) -> Summary:
        def augmented(piece: Piece) -> Array:
            rows = np.empty((len(piece.weights), self.size + 2), order="F")
            rows[:, 0], rows[:, 1:-1] = 1, piece.features
            rows[:, -1] = piece.response - piece.offset - self.origin
            return rows if data.weights is None else rows * np.sqrt(piece.weights)[:, None]

        shape = len(data), self.size + 2
        root = square_root(lambda: map(augmented, self.pieces(data)), shape)
        return Summary(root, data.n, self.aliased)


def _kernels(x: Array, sites: Array, widths: Array) -> Array:
    """(rows, sites) exp(−½ Σ ((x − site) / width)²)."""
    from scipy.spatial.distance import cdist

    distances = cdist((x - sites[0]) / widths, (sites - sites[0]) / widths, "sqeuclidean")
    # Products of anything smaller are denormal numbers, which are slow.
    return np.exp(-np.minimum(distances, 140) / 2)


def kernel_extras(design: Design, data: Data, width: Any) -> dict[str, Array]:
    """A kernel on each distinct training point: their sites, widths, means and sds.

    The default width follows Scott's rule, times the √terms by which distances grow. With few terms
    it is narrower: weights can add narrow kernels up to a smooth signal, but not the reverse.
    """
    rows, skip = design.matrices(data), int(design.has_intercept)
    sites, which = np.unique(rows.x[:, skip:], axis=0, return_inverse=True)
    count, terms = sites.shape
    if np.size(width) not in (1, terms):
        raise InputError(f"width must be one number, or one for each of the {terms} term(s)")
    if count > MOST_KERNELS:
        raise InputError(
            f"a kernel on each of {count:,} distinct points is past the limit of {MOST_KERNELS:,}; "
            "round the predictors, or take a sample of the rows"
        )
    if width is None:
        scale = np.where(design.scale[skip:] > 0, design.scale[skip:], 1)
        width = scale * min(np.sqrt(terms), terms / 2) * data.n ** (-1 / (terms + 4))
    widths, shares = np.full(terms, width), np.bincount(which, rows.weights) / data.n
    values = _kernels(sites, sites, widths) - 1
    mean = shares @ values
    moments = np.array([1 + mean, np.sqrt(shares @ (values - mean) ** 2)])
    return {"kernel_sites": sites, "kernel_widths": widths, "kernel_moments": moments}
