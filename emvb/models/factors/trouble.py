"""What goes wrong with maximum likelihood in factor models, by name."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from emvb.arrays import Array
from emvb.data.columns import listing
from emvb.data.profile import Profile
from emvb.errors import InputError
from emvb.kernels.linalg import whiten

#: As shares of a column's variance: where its noise stops falling, and where the model has
#: collapsed if the other columns leave no more of it unexplained.
FLOOR, _COLLAPSED = 1e-14, 1e-12
#: A noise variance is on the boundary below this share of its column's variance given the others.
_BOUNDARY = 1e-4


def check(profile: Profile, k: int, isotropic: bool, unconstrained: bool) -> None:
    """Refuse data that leave a noise variance with nothing to measure."""
    constant = profile.variance == 0
    if constant.all() if isotropic else constant.any():
        name = profile.columns[constant.argmax()]
        raise InputError(f"column {name!r} is constant; leave it out with `columns`")
    if unconstrained and k == len(constant):
        raise InputError(
            f"k is {k}, as many as there are columns, which leaves nothing for the noise; "
            "lower k, or use vb"
        )


def _noise_shares(loadings: Array, noise: Array) -> Array:
    """(d,) the noise's share of each column's variance given all the other columns."""
    scaled = loadings / np.sqrt(noise)[:, None]
    root, _ = whiten(np.eye(scaled.shape[1]) + scaled.T @ scaled)
    return np.nan_to_num(1 - ((scaled @ root.T) ** 2).sum(axis=1), nan=1)


def _listed(names: Sequence[str], flags: Array) -> str:
    chosen = list(compress(names, flags))
    return f"column{'s' * (len(chosen) > 1)} {listing(chosen, 6)}"


def collapse(loadings: Array, noise: Array, unit: Array, names: Sequence[str]) -> str:
    """Why the implied covariance is singular, if it is. PPCA gives no `names`."""
    if not (noise < _COLLAPSED * unit).any():
        return ""
    singular = noise < _COLLAPSED * unit * _noise_shares(loadings, noise)
    if not singular.any():
        return ""
    cause = f"the rows lie in a flat of at most {loadings.shape[1]} dimension(s)"
    if names:
        cause = f"{_listed(names, singular)} can be predicted exactly from the others"
    return f"{cause}, so the noise fell to 0 and the likelihood has no maximum"


def remarks(loadings: Array, noise: Array, profile: Profile) -> Iterator[str]:
    """Warnings about a maximum of the likelihood in factor analysis."""
    d, k = loadings.shape
    if (d - k) ** 2 < d + k:
        most = int(d + 0.5 - np.sqrt(2 * d + 0.25) + 1e-9)
        yield (
            f"the model is not identified: {d} column(s) determine at most {most} factor(s), so "
            "other loadings and noise variances fit just as well"
        )
    if (noise < _BOUNDARY * profile.variance).any() and (
        edge := _noise_shares(loadings, noise) < _BOUNDARY
    ).any():
        yield (
            f"the noise variance of {_listed(profile.columns, edge)} is on the boundary at 0 (a "
            "Heywood case), which often means too many factors or too few rows"
        )


def constant_columns(profile: Profile) -> Iterator[str]:
    """Only PPCA gets as far as a fit with these."""
    if (constant := profile.variance == 0).any():
        yield f"{_listed(profile.columns, constant)}: constant, which lowers the shared noise"


def idle_factors(standardised: Array) -> Iterator[str]:
    """Loadings of less than full rank are a stationary point, but seldom a maximum."""
    if idle := np.count_nonzero(np.linalg.svdvals(np.nan_to_num(standardised)) < 1e-12):
        yield f"{idle} factor(s) add nothing, and EM cannot revive them; lower k, or change `init`"
