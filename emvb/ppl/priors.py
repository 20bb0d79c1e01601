"""Each block's prior as a PyMC random variable, under the transform that its support uses."""

from functools import singledispatch
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import CholeskyCovTransform

from emvb import priors
from emvb.arrays import Array, Rng
from emvb.kernels.linalg import invert
from emvb.priors import Block, Role
from emvb.priors.relevance import Relevance
from emvb.priors.supports import Covariance, Covariances, Positive, UnitInterval


def declare(name: str, block: Block, parent: Any) -> Any:
    """The block as a tensor in its stored shape. The model shows it in its public shape."""
    support = block.support
    if block.role is Role.FIXED or not support.size:
        return pt.as_tensor(block.guess[0])
    if support.mixes:
        variable = _variable(block.prior, f"{name}_standardised", block, parent)
        pm.Deterministic(name, support.publish(variable[None])[0], dims=block.dims)
        return variable
    variable = _variable(block.prior, name, block, parent)
    if isinstance(support, Covariance):
        pm.Deterministic(name, variable[0, 0], dims=block.dims)
    elif isinstance(support, Covariances):
        pm.Deterministic(name, full_matrices(variable, support), dims=block.dims)
    return variable


def full_matrices(blocks: Any, layout: Covariances) -> Any:
    """(k, d, d) from the distinct diagonal blocks."""
    shape = layout.public_shape
    if layout.b == layout.d:
        return pt.broadcast_to(blocks[:, 0], shape)
    return pt.broadcast_to(blocks[:, :, 0, :] * np.eye(layout.d), shape)


def whiten(matrices: Any, size: int) -> tuple[Any, Any]:
    """W with A⁻¹ = Wᵀ W, and ln |A|, for each matrix A."""
    if size == 1:
        return matrices**-0.5, pt.log(matrices[..., 0, 0])
    root = pt.linalg.cholesky(matrices)
    log_det = 2 * pt.log(pt.diagonal(root, axis1=-2, axis2=-1)).sum(axis=-1)
    return pt.linalg.solve_triangular(root, np.eye(size), lower=True, b_ndim=2), log_det


@singledispatch
def _variable(prior: Any, name: str, block: Block, parent: Any) -> Any:
    raise NotImplementedError(type(prior).__name__)


@_variable.register
def _(prior: priors.Dirichlet, name: str, block: Block, parent: Any) -> Any:
    return pm.Dirichlet(name, prior.concentration, dims=block.dims)


@_variable.register
def _(prior: priors.Beta, name: str, block: Block, parent: Any) -> Any:
    return pm.Beta(name, *np.moveaxis(prior.concentration, -1, 0), dims=block.dims)


@_variable.register
def _(prior: priors.Gamma, name: str, block: Block, parent: Any) -> Any:
    return pm.Gamma(name, prior.shape, prior.rate, dims=block.dims)


@_variable.register
def _(prior: priors.InverseGamma, name: str, block: Block, parent: Any) -> Any:
    return pm.InverseGamma(name, prior.shape, prior.scale, dims=block.dims)


@_variable.register
def _(prior: priors.GivenPrecisions, name: str, block: Block, parent: Any) -> Any:
    return pm.Normal(name, prior.mean, parent.ravel() ** -0.5, dims=block.dims)


@_variable.register
def _(prior: priors.WarpedNormal, name: str, block: Block, parent: Any) -> Any:
    kinds = {Positive: pm.LogNormal, UnitInterval: pm.LogitNormal}
    return kinds.get(type(prior.support), pm.Normal)(name, prior.centre, prior.sd, dims=block.dims)


@_variable.register
def _(prior: priors.ScaledNormal, name: str, block: Block, parent: Any) -> Any:
    return _normal(name, block, prior.mean, parent / prior.strength[:, None, None, None])


@_variable.register
def _(prior: priors.Normal, name: str, block: Block, parent: Any) -> Any:
    if not block.support.public_shape:  # One number, stored as a vector of one.
        return pm.Normal(name, prior.mean.item(), prior.precision.item() ** -0.5)[None]
    return _normal(name, block, prior.mean, pt.as_tensor(invert(prior.precision)))


@_variable.register
def _(prior: Relevance, name: str, block: Block, parent: Any) -> Any:
    """Each column is a multivariate Student-t. PyMC's would put the columns in rows."""
    d = len(prior.mean)
    at_zero = prior.log_density(prior.mean[None]).sum()

    def log_density(value: Any, _: Any) -> Any:
        spreads = (value**2 / prior.unit).sum(axis=-2) / (2 * prior.rate)
        return at_zero - ((prior.shape + d / 2) * pt.log1p(spreads)).sum(axis=-1)

    def random(_: Array, rng: Rng, size: Any) -> Array:
        lead = () if size is None else tuple(size)
        return prior.map(lambda array: np.broadcast_to(array, (*lead, *array.shape))).sample(rng)

    return pm.CustomDist(
        name,
        prior.mean,
        logp=log_density,
        random=random,
        support_point=lambda *_: pt.as_tensor(block.guess[0]),
        signature="(d,k)->(d,k)",
        dims=block.dims,
    )


@_variable.register
def _(prior: priors.MatrixNormal, name: str, block: Block, parent: Any) -> Any:
    rows, columns = np.linalg.cholesky(invert(prior.gram)), pt.linalg.cholesky(parent[0, 0])
    return pm.MatrixNormal(name, prior.mean, rowchol=rows, colchol=columns, dims=block.dims)


def _normal(name: str, block: Block, mean: Array, blocks: Any) -> Any:
    # Always by covariance: a batched `tau=` gives a wrong density when k equals d.
    if blocks.type.shape[-1] == 1:
        return pm.Normal(name, mean, pt.sqrt(blocks[..., 0, 0]), dims=block.dims)
    return pm.MvNormal(name, mean, chol=pt.linalg.cholesky(blocks[..., 0, :, :]), dims=block.dims)


@_variable.register
def _(prior: priors.InverseWishart, name: str, block: Block, parent: Any) -> Any:
    """PyMC has no inverse Wishart, and its Wishart rounds the degrees of freedom down."""
    b = prior.scale.shape[-1]

    def log_density(value: Any, nu: Any, scale: Any) -> Any:
        (factor, log_det), (_, log_det_scale) = whiten(value, b), whiten(scale, b)
        trace = (factor @ scale * factor).sum(axis=(-2, -1))
        gammas = sum(pt.gammaln((nu - i) / 2) for i in range(b))
        multigamma = gammas + b * (b - 1) / 4 * np.log(np.pi)
        twice = nu * (log_det_scale - b * np.log(2)) - (nu + b + 1) * log_det - trace
        return twice / 2 - multigamma

    def random(nu: Array, scale: Array, rng: Rng, size: Any) -> Array:
        shape = prior.degrees_of_freedom.shape if size is None else tuple(size)
        return priors.InverseWishart(np.full(shape, nu), np.full((*shape, b, b), scale)).sample(rng)

    variable = pm.CustomDist(
        f"{name}_blocks",
        prior.degrees_of_freedom,
        prior.scale,
        logp=log_density,
        random=random,
        support_point=lambda rv, size, nu, scale: scale / nu[..., None, None],
        signature="(),(b,b)->(b,b)",
        default_transform=CholeskyCovTransform(b),
    )
    return pt.specify_shape(variable, prior.scale.shape)
