"""The blocks of a location-scale family, their priors, and the data that cannot support them."""

from collections.abc import Callable

import numpy as np

from emvb.arrays import Array
from emvb.data import Data
from emvb.data.profile import Profile
from emvb.errors import InputError
from emvb.families.base import PER_COLUMN
from emvb.kernels.linalg import invert, outer, whiten
from emvb.priors import Block, InverseWishart, Normal, ScaledNormal
from emvb.priors.part import Setting
from emvb.priors.supports import Covariances, Real


def declare(setting: Setting, matrices: str, layout: Covariances) -> dict[str, Block]:
    """The means, and the block of covariance matrices called `matrices`.

    By default a component is expected to have 1/k of the data's volume (as in
    Fraley and Raftery, 2007), on the evidence of b rows, and to lie within about three of the
    data's standard deviations of their mean. A vaguer prior would cost each component so much that
    distinct clusters would merge. All of this gives way to `Profile.tightness`.
    """
    profile, (k, d) = setting.profile, setting.per_column
    spread, share = _project(np.diag(profile.variance), layout), k ** (-2 / d)
    sd, tightness = np.sqrt(np.diag(spread)), profile.tightness(k, share)
    own = np.sqrt(share * tightness * profile.variance)
    expected = _project(_shape(profile, tightness) * outer(own, own), layout)

    centre = np.full((k, d), setting.hyperparameter("mean", profile.mean, above=-np.inf))
    on_means: Normal | ScaledNormal
    if setting.stated("mean_covariance") is None:
        strength = setting.hyperparameter("mean_precision", 0.1 * share * tightness.min())
        on_means = ScaledNormal(centre, np.full(k, strength))
    elif setting.stated("mean_precision") is None:
        unshared = Covariances((k, d // layout.b, layout.b, layout.b), k, d)
        covariance = stated_matrix(setting, "mean_covariance", spread, unshared)
        on_means = Normal(centre, invert(_blocks(covariance, unshared)))
    else:
        raise InputError(
            "state either prior mean_precision (the conjugate prior) or mean_covariance "
            "(means independent of covariances), not both"
        )

    # The prior's mean is scale / (ν − b − 1). Stated alone, the scale is that mean.
    b = layout.b
    rows = b if setting.stated("scale") is None else 1
    freedom = setting.hyperparameter("degrees_of_freedom", b + 1 + rows, above=b - 1)
    scale = _blocks(
        stated_matrix(setting, "scale", np.maximum(freedom - b - 1, 1) * expected, layout), layout
    )
    on_matrices = InverseWishart(np.full(layout.shape[:2], freedom), scale)
    return setting.block(
        "means", on_means, Real((k, d)), PER_COLUMN, guess=profile.mean, unit=sd, parent=matrices
    ) | setting.block(
        matrices,
        on_matrices,
        layout,
        (*PER_COLUMN, "other_column"),
        guess=_blocks(spread, layout),
        unit=_blocks(outer(sd, sd), layout),
    )


def _shape(profile: Profile, tightness: Array) -> Array:
    """The data's covariance in units of a component's expected sds, with no direction above 1.

    Where the data are thin, every component is. Where they are long, that may be the distance
    between components.
    """
    if profile.correlation is None:
        return np.eye(len(tightness))
    sizes, axes = np.linalg.eigh(profile.correlation / np.sqrt(outer(tightness, tightness)))
    shape = axes * np.clip(sizes, 1e-12, 1) @ axes.T
    return (shape + shape.T) / 2


def _blocks(matrix: Array, layout: Covariances) -> Array:
    """One d × d matrix as every block of the layout."""
    return np.full(layout.shape, matrix[layout.cells][: layout.shape[1]])


def _project(matrix: Array, layout: Covariances) -> Array:
    """The nearest d × d matrix of the layout's structure: its diagonal, or that diagonal's mean."""
    if layout.b == layout.d:
        return matrix
    blocks = matrix[layout.cells]
    projected = np.zeros_like(matrix)
    projected[layout.cells] = blocks.mean(axis=0) if layout.shape[1] == 1 else blocks
    return projected


def stated_matrix(setting: Setting, key: str, default: Array, layout: Covariances) -> Array:
    """A hyperparameter stated as a d × d matrix, its diagonal, or one number for all of that."""
    stated, d = setting.stated(key), layout.d
    if stated is None:
        return setting.record(key, default)
    if stated.shape in ((), (1,), (d,)):
        stated = np.eye(d) * stated
    valid = stated.shape == (d, d) and np.allclose(stated, stated.T, rtol=1e-9, atol=0)
    if not (valid and np.isfinite(whiten(stated)[1])):
        raise InputError(
            f"prior {setting.prefix}{key} must be a symmetric positive definite {d} × {d} matrix, "
            "its diagonal, or one positive number"
        )
    return setting.record(key, _project(stated, layout))


def refuse_dependent_columns(data: Data, standardise: Callable[[Array], Array]) -> None:
    """Name columns that are linear in one another, under which the likelihood has no maximum."""
    d = len(data.columns)
    if len(data) <= d:
        raise InputError(
            f"the data have shape {len(data)} × {d}, but a full covariance needs more rows than "
            "columns; use covariance 'diag' or a method with a prior, such as 'vb'"
        )
    # Full rank on a sample settles it. Only a suspect sample costs a pass over all the rows.
    sample = data.cells(slice(None, None, max(1, len(data) // (500 + 10 * d))))
    for pieces in ([sample], (cells for _, cells, _ in data.chunks())):
        complete, sums, gram = 0, np.zeros(d), np.zeros((d, d))
        for cells in pieces:
            points = standardise(cells[:, ~np.isnan(cells).any(axis=0)] if data.missing else cells)
            complete, sums = complete + points.shape[1], sums + points.sum(axis=1)
            gram += points @ points.T
        if complete <= d + 1 and data.missing:
            return
        values, vectors = np.linalg.eigh(gram - outer(sums, sums) / complete)
        if values[0] > 1e-13 * values[-1]:
            return
    involved = [
        repr(name) for name, v in zip(data.columns, vectors[:, 0], strict=True) if v**2 > 1e-8
    ]
    raise InputError(
        f"columns {', '.join(involved)} are proportional or linearly dependent, so their "
        "covariance is singular; leave one out with `columns`"
    )
