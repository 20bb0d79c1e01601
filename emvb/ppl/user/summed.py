"""A user's model with its latent variables summed out, as a `pm.Model` that PyMC's VI accepts."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from emvb.data import Data
from emvb.inference.sweep import Sweep
from emvb.ppl.model import build
from emvb.ppl.summed import LogJoint
from emvb.ppl.user.joint import UserJoint


class _Borrowed(Transform):
    """Another variable's transform, with that variable's limits."""

    def __init__(self, transform: Any, inputs: list[Any]) -> None:
        self.transform, self.inputs, self.name = transform, inputs, transform.name

    def forward(self, value: Any, *_: Any) -> Any:
        return self.transform.forward(value, *self.inputs)

    def backward(self, value: Any, *_: Any) -> Any:
        return self.transform.backward(value, *self.inputs)

    def log_jac_det(self, value: Any, *_: Any) -> Any:
        return self.transform.log_jac_det(value, *self.inputs)


@build.register
def _(joint: UserJoint, data: Data) -> pm.Model:
    """The parameters keep their names, dimensions and transforms; one Potential is the density."""
    source, tensors = joint.analysis.reading.source, []
    with pm.Model(coords=joint.coords) as model:
        for (name, block), centre in zip(joint.blocks.items(), joint.analysis.centre, strict=True):
            if name not in joint.free:
                tensors.append(pt.as_tensor(block.guess[0]))
                continue
            own = source.transform(name)
            tensors.append(
                pm.Flat(
                    name,
                    shape=block.support.shape,
                    dims=joint.quantities[name].dims,
                    transform=own and _Borrowed(own, source.model[name].owner.inputs),
                    initval=centre[0, 0],
                )
            )
        pm.Potential("density", LogJoint(Sweep(joint, data, 1))(*tensors)[0])
    return model
