"""Any joint's density, with z summed out, as a PyTensor Op, whose gradient is its exact E-step."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op

from emvb.arrays import Array
from emvb.inference.em import Ascent
from emvb.inference.sweep import Sweep
from emvb.numerics import numerics
from emvb.priors import Point


class LogJoint(Op):
    """ln p(x, θ) from the blocks in order."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep

    def make_node(self, *blocks: Any) -> Apply:
        inputs = [pt.as_tensor(block).astype("float64") for block in blocks]
        return Apply(self, inputs, [pt.dscalar(), *(tensor.type() for tensor in inputs)])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        joint = self.sweep.joint
        values = dict(zip(joint.blocks, inputs, strict=True))
        points = {name: Point(np.array(value)[None]) for name, value in values.items()}
        with numerics():
            total, _, statistics = Ascent(self.sweep).e_step(points)
            slopes = [
                joint.gradient(name, statistics, points)[0] if name in joint.free else 0 * value
                for name, value in values.items()
            ]
        for output, result in zip(outputs, [total[0], *slopes], strict=True):
            output[0] = np.array(result, dtype=float)

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        return [cotangents[0] * slope for slope in outputs[1:]]
