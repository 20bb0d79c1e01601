"""A model and its data as a `pm.Model`, with the labels summed out."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any
from weakref import WeakSet

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Op

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.errors import InputError
from emvb.inference.density import Density
from emvb.inference.sweep import Sweep
from emvb.joint import Joint
from emvb.kernels.simd import padded
from emvb.layouts import edges_of
from emvb.models import Model, Spec
from emvb.models.hmm import Markov
from emvb.models.labels import LabelJoint
from emvb.models.mixture import Independent
from emvb.models.structure import Structure
from emvb.ppl import emissions
from emvb.ppl.priors import declare
from emvb.ppl.summed import LogJoint
from emvb.priors import IMPOSSIBLE, Point, Role
from emvb.priors.block import parents_first
from emvb.problem import Problem
from emvb.protocols import EXACT_Q, Shard, Span

_CONFIRMED_ROWS = 300
_confirmed: WeakSet[Problem] = WeakSet()


def uncompiled() -> Any:
    """A context for graphs that run so few times that compiling them would take far longer."""
    return pytensor.config.change_flags(mode="FAST_COMPILE", cxx="")


def as_written() -> Any:
    """A context for graphs that run only a few times, so that even rewriting them takes longer."""
    return pytensor.config.change_flags(mode=Mode(linker="py", optimizer=None), cxx="")


def to_pymc(model: Model | Spec, data: Any = None, **roles: Any) -> pm.Model:
    """The model as a `pm.Model`, under the same prior as every other method.

    Its variables are named like `Fit.parameters`, and the data are the variable `observed`.
    `roles` are `columns`, `weights`, `sequence` and `labels`.
    """
    problem = Problem.of(model, data, **roles).for_sampling
    if points := problem.joint().named(Role.MAXIMUM):
        raise InputError(f"PyMC has no point estimates: fix {', '.join(points)}, or make it random")
    problem.density()
    return build(problem.joint(), problem.data if problem.joint().has_labels else problem.condensed)


def _declared(joint: Joint) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name in parents_first(joint.blocks):
        block = joint.blocks[name]
        tensors[name] = declare(name, block, tensors.get(block.parent or ""))
    return tensors


@singledispatch
def build(joint: Joint, data: Data) -> pm.Model:
    """The priors as PyMC's own variables, and the likelihood from the E-step as a potential."""
    with pm.Model(coords=joint.coords) as model:
        tensors = _declared(joint)
        total = LogJoint(Sweep(joint, data, 1))(*(tensors[name] for name in joint.blocks))[0]
        pm.Potential("likelihood", total - sum(pm.logp(v, v).sum() for v in model.free_RVs))
    return model


@build.register
def _(joint: LabelJoint, data: Data) -> pm.Model:
    values = np.asarray(data.values, dtype=float)
    seen = ~np.isnan(values)
    # A missing cell holds a stand-in that is inside the support and never reaches the density.
    filled = np.where(seen, values, np.nan_to_num(np.fmax.reduce(values, axis=0), nan=1.0))
    shapes = {name: block.support.shape for name, block in joint.blocks.items()}
    cuts = np.cumsum([0, *(block.guess.size for block in joint.blocks.values())])

    def unpack(flat: Any) -> dict[str, Any]:
        ranges = zip(shapes.items(), cuts, cuts[1:], strict=False)
        return {name: flat[a:b].reshape(shape) for (name, shape), a, b in ranges}

    def log_density(x: Any, flat: Any, _: Any) -> Any:
        theta = unpack(flat.ravel())
        own = {name: theta[name] for name in joint.family.blocks}
        table = pt.broadcast_to(emissions.table(joint.family, own, x, seen), (joint.k, len(data)))
        if data.labels is not None:
            allowed = (data.labels < 0) | (data.labels == np.arange(joint.k)[:, None])
            table = pt.where(allowed, table, IMPOSSIBLE)
        return _sum_out(joint.structure, theta, table, data)

    def random(flat: Array, _: Array, rng: Rng, size: Any) -> Array:
        theta = unpack(np.ravel(flat)[: cuts[-1]])
        points = {name: Point(value[None]) for name, value in theta.items()}
        return joint.sample(points, np.diff(edges_of(data)), rng, values)[1].astype(float)

    coords = joint.coords | {"row": np.arange(len(data)), "observed_column": data.columns}
    with pm.Model(coords=coords) as model:
        tensors = _declared(joint)
        pm.CustomDist(
            "observed",
            pt.concatenate([tensors[name].ravel() for name in shapes]),
            np.zeros(len(data.columns)),
            logp=log_density,
            random=random,
            signature="(p),(d)->(d)",
            observed=filled,
            dims=("row", "observed_column"),
        )
    return model


@singledispatch
def _sum_out(structure: Structure, theta: dict[str, Any], table: Any, data: Data) -> Any:
    """(rows,) terms that add up to ln p(x | θ)."""
    raise NotImplementedError(type(structure).__name__)


@_sum_out.register
def _(structure: Independent, theta: dict[str, Any], table: Any, data: Data) -> Any:
    scores = table + pt.log(theta["weights"])[:, None]
    # Shifted by hand, since the graph is not always optimised.
    top = pytensor.gradient.disconnected_grad(scores.max(axis=0))
    return data.frequencies() * (top + pt.log(pt.exp(scores - top).sum(axis=0)))


@_sum_out.register
def _(structure: Markov, theta: dict[str, Any], table: Any, data: Data) -> Any:
    logs = (pt.log(theta[name]) for name in ("initial", "transitions"))
    # Rows of a sequence are not independent, so each is credited with an equal share.
    return pt.full((len(data),), _ForwardBackward(structure, data)(table, *logs)[0] / len(data))


class _ForwardBackward(Op):
    """ln p(x | θ) for a chain. By Fisher's identity, its gradients are the E-step's counts."""

    def __init__(self, structure: Markov, data: Data) -> None:
        span = Span(slice(0, len(data)), edges_of(data))
        self.structure, self.shard = (
            structure,
            Shard(span, None, padded(data.frequencies(), 0), None),
        )

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, list(inputs), [pt.dscalar(), *(tensor.type() for tensor in inputs)])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        scores, initial, transitions = (np.array(array[None], order="C") for array in inputs)
        potential, table = {"initial": initial, "transitions": transitions}, padded(scores)
        bound, _, _, counts = self.structure.infer(potential, table, self.shard, q=EXACT_Q)
        results = bound, table[..., : self.shard.size], counts["initial"], counts["transitions"]
        for output, result in zip(outputs, results, strict=True):
            output[0] = np.array(result[0])

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        return [cotangents[0] * counts for counts in outputs[1:]]


def flat_log_density(model: pm.Model, density: Density) -> Callable[[Array], float]:
    """The model's own log-density, as a function of the density's coordinates."""
    function = pytensor.function(model.value_vars, model.logp(), on_unused_input="ignore")
    slots = [(slot, density.blocks[name].support) for name, slot in density.slots.items()]

    def evaluate(u: Array) -> float:
        return float(function(*(u[slot].reshape(s.free_shape) for slot, s in slots if s.size)))

    return evaluate


def confirm_density(problem: Problem, u: Array) -> None:
    """Check, on the first rows, that the core's fast density is the PyMC model's at each u."""
    if problem in _confirmed:
        return
    joint, data = problem.joint(), problem.data.glimpse
    size = min(len(data), _CONFIRMED_ROWS)
    lengths = np.diff(np.unique(np.minimum(edges_of(data), size)))
    head = data.take(slice(size), None if data.lengths is None else lengths)
    density = Density(Sweep(joint, head, 1))
    with as_written():
        theirs = np.array(list(map(flat_log_density(build(joint, head), density), u)))
    ours = density(u)
    comparable = np.isfinite(ours) & np.isfinite(theirs)
    if not np.allclose(ours[comparable], theirs[comparable], rtol=1e-6, atol=1e-3):
        raise RuntimeError(f"the PyMC model's log-density is {theirs}, but emvb's is {ours}")
    _confirmed.add(problem)
