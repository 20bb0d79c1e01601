"""The factorial HMM's blocks, and their conjugate prior.

Each state of each chain contributes an independent N(mean / M, Σ / mean_precision) to a row's mean,
so no state is special, and one chain has exactly the prior of an HMM with a tied covariance. The
prior on the coefficients is what that implies.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from emvb.arrays import Array
from emvb.data import Data
from emvb.data.profile import Profile
from emvb.families import gaussian_prior
from emvb.kernels.linalg import invert, outer
from emvb.layouts import edges_of
from emvb.models.factorial.design import Design
from emvb.priors import Block, InverseWishart
from emvb.priors.matrix_normal import MatrixNormal
from emvb.priors.part import Setting
from emvb.priors.supports import Covariance, Real

#: Changes are tallied in these bins, in units of their column's standard deviation.
_BINS = np.append(0.0, np.geomspace(1e-7, 1, 351))


def with_noise(profile: Profile, data: Data) -> Profile:
    """The profile, with a rough variance for each column's noise.

    The chains may explain nearly all of a column's own variance, and a prior of that scale would
    swamp the rows. So this is read from the lower quartile of the changes between successive rows,
    where no chain is likely to have moved.
    """

    def tally(part: Data) -> Array:
        weights, counts = part.frequencies().copy(), []
        weights[edges_of(part)[:-1]] = 0.0
        for column, variance in zip(part.values.T, profile.variance, strict=True):
            changes = np.abs(np.diff(column.astype(float), prepend=np.nan)) / np.sqrt(variance)
            # Ties come from rounding, and say nothing.
            seen = changes > 0
            bins = np.searchsorted(_BINS, changes[seen]) - 1
            counts.append(np.bincount(bins, weights[seen], len(_BINS)))
        return np.array(counts)

    totals = np.sum(list(data.map(tally)), axis=0).cumsum(axis=1)
    quartile = np.append(_BINS[1:], 1.0)[(totals > totals[:, -1:] / 4).argmax(axis=1)]
    shares = np.where(totals[:, -1] > 0, (quartile / ndtri(5 / 8)) ** 2 / 2, 1.0)
    return replace(profile, extras={"noise": np.minimum(shares, 1) * profile.variance})


def declare(setting: Setting, design: Design) -> dict[str, Block]:
    """By default Σ is expected to be that noise, on the evidence of one row, and a joint state's
    mean to lie within about three of the data's standard deviations of their mean."""
    profile, (chains, k) = setting.profile, (design.chains, design.k)
    d, dims = len(profile.columns), ("hidden_chain", "state", "next_state")
    initial = setting.probabilities("initial", "concentration", (chains, k), dims[:2])
    transitions = setting.probabilities("transitions", "concentration", (chains, k, k), dims)

    variance = np.where(profile.variance == 0, 1.0, profile.variance)
    noise = profile.extras.get("noise", profile.variance)
    sd, layout = np.sqrt(variance), Covariance.of(d)
    centre = setting.hyperparameter("mean", profile.mean, above=-np.inf)
    share = np.where(profile.variance == 0, 1.0, noise / variance).min()
    strength = setting.hyperparameter("mean_precision", 0.1 * chains * share)
    freedom = setting.hyperparameter("degrees_of_freedom", d + 2, above=d - 1)
    scale = gaussian_prior.stated_matrix(
        setting, "scale", np.maximum(freedom - d - 1, 1) * np.diag(noise), layout
    )
    gram = strength * invert(design.contrasts @ design.contrasts.T)
    coefficients = setting.block(
        "coefficients",
        MatrixNormal(_baseline(design, centre), gram),
        Real((design.terms, d)),
        ("term", "column"),
        guess=_baseline(design, profile.mean),
        unit=sd,
        parent="covariance",
    )
    covariance = setting.block(
        "covariance",
        InverseWishart(np.full((1, 1), freedom), scale[None, None]),
        layout,
        ("column", "other_column"),
        guess=np.diag(variance),
        unit=outer(sd, sd),
    )
    return initial | transitions | coefficients | covariance


def _baseline(design: Design, mean: Array) -> Array:
    """The coefficients that give every joint state the same mean."""
    return np.vstack([mean, np.zeros((design.terms - 1, len(mean)))])
