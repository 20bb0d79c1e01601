"""Each family's table of log-densities (k, rows), written with PyMC's own distributions.

None of this calls the core's kernels, so agreement between the two is a real check.
"""

from functools import singledispatch
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Apply, Op

from emvb import families
from emvb.arrays import Array
from emvb.families import Family
from emvb.ppl.priors import full_matrices, whiten

type Tensors = dict[str, Any]


@singledispatch
def table(family: Family, theta: Tensors, x: Any, seen: Array) -> Any:
    """`x` is (rows, columns), with some value of the support wherever `seen` is false."""
    each = {name: value[:, None] for name, value in theta.items()}
    return pt.where(seen, _cell(family, each, x), 0.0).sum(axis=-1)


@singledispatch
def _cell(family: Family, theta: Tensors, x: Any) -> Any:
    """(k, rows, columns) for a family with independent columns."""
    distributions = {
        families.Poisson: lambda: pm.Poisson.dist(theta["rates"]),
        families.Exponential: lambda: pm.Exponential.dist(theta["rates"]),
        families.Gamma: lambda: pm.Gamma.dist(theta["shapes"], theta["rates"]),
        families.NegativeBinomial: lambda: pm.NegativeBinomial.dist(
            n=theta["sizes"], p=theta["probabilities"]
        ),
    }
    return pm.logp(distributions[type(family)](), x)


@_cell.register
def _(family: families.Binomial, theta: Tensors, x: Any) -> Any:
    return pm.logp(pm.Binomial.dist(family.trials, theta["probabilities"]), x)


@_cell.register
def _(family: families.Categorical, theta: Tensors, x: Any) -> Any:
    columns = np.arange(len(family.profile.columns))
    return pt.log(theta["probabilities"][:, 0][:, columns, x.astype("int64")])


@_cell.register
def _(family: families.Custom, theta: Tensors, x: Any) -> Any:
    return _NumpyDensity(family)(x, *(theta[name] for name in family.parameters))


@table.register
def _(family: families.Multinomial, theta: Tensors, x: Any, seen: Array) -> Any:
    counts = x * seen
    each = pm.Multinomial.dist(counts.sum(axis=-1).astype("int64"), theta["probabilities"][:, None])
    return pm.logp(each, counts)


@table.register
def _(family: families.Product, theta: Tensors, x: Any, seen: Array) -> Any:
    total = 0.0
    for member in family.members:
        own = member.positions(family.profile.columns)
        total += table(member.family, member.own(theta), x[:, own], seen[:, own])
    return total


@table.register
def _(family: families.Gaussian, theta: Tensors, x: Any, seen: Array) -> Any:
    distances, log_dets = _geometry(family, theta, x, seen)
    return -(distances + log_dets + seen.sum(axis=1) * np.log(2 * np.pi)) / 2


@table.register
def _(family: families.LogNormal, theta: Tensors, x: Any, seen: Array) -> Any:
    gaussian = table.dispatch(families.Gaussian)(family, theta, pt.log(x), seen)
    return gaussian - (pt.log(x) * seen).sum(axis=1)


@table.register
def _(family: families.StudentT, theta: Tensors, x: Any, seen: Array) -> Any:
    (distances, log_dets), nu, p = (
        _geometry(family, theta, x, seen),
        theta["df"][:, None],
        seen.sum(1),
    )
    constant = pt.gammaln((nu + p) / 2) - pt.gammaln(nu / 2) - p / 2 * pt.log(nu * np.pi)
    return constant - log_dets / 2 - (nu + p) / 2 * pt.log1p(distances / nu)


def _geometry(family: families.Gaussian, theta: Tensors, x: Any, seen: Array) -> tuple[Any, Any]:
    """(k, rows) the squared Mahalanobis distance and ln |Σ|, over each row's observed cells."""
    layout, blocks = family.layout, theta[family.matrices]
    centred = (x - theta["means"][:, None]) * seen
    if layout.b == 1:
        variances = blocks[:, None, :, 0, 0]
        return (centred**2 / variances).sum(axis=-1), (pt.log(variances) * seen).sum(axis=-1)
    if seen.all():
        factors, log_dets = whiten(blocks[:, 0], layout.d)
        return ((centred @ factors.mT) ** 2).sum(axis=-1), log_dets[:, None]
    # Putting the identity in a missing cell's row and column leaves the others' marginal.
    patterns, index = np.unique(seen, axis=0, return_inverse=True)
    kept = patterns[:, :, None] & patterns[:, None, :]
    masked = pt.where(kept, full_matrices(blocks, layout)[:, None], np.eye(layout.d))
    factors, log_dets = whiten(masked, layout.d)
    whitened = (factors[:, index] * centred[:, :, None]).sum(axis=-1)
    return (whitened**2).sum(axis=-1), log_dets[:, index]


class _NumpyDensity(Op):
    """A custom family's log-density, differentiated numerically in its free coordinates."""

    def __init__(self, family: families.Custom) -> None:
        self.family = family

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, list(map(pt.as_tensor, inputs)), [pt.tensor(shape=(None,) * 3)])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        x, *values = inputs
        outputs[0][0] = self.family.evaluate(
            x, dict(zip(self.family.parameters, values, strict=True))
        )

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        x, *values = inputs
        gradients = [pt.zeros_like(x)]
        for i, (name, kind) in enumerate(self.family.parameters.items()):
            value = values[i]
            sizes = {
                "location": self.family.blocks[name].unit,
                "real": 1.0,
                "probability": value * (1 - value),
            }
            step = 1e-6 * sizes.get(kind, value)
            high, low = (self(x, *values[:i], value + h, *values[i + 1 :]) for h in (step, -step))
            gradients.append((cotangents[0] * (high - low)).sum(axis=1, keepdims=True) / (2 * step))
        return gradients
