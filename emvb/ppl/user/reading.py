"""From a `pm.Model` to variables and terms on a tape. What is not supported is refused by name."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.initial_point import make_initial_point_fn
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from emvb.arrays import Array
from emvb.errors import InputError
from emvb.ppl.model import uncompiled
from emvb.ppl.user import states as domains
from emvb.ppl.user.supports import Transformation, default_transform
from emvb.ppl.user.tape.build import Tape
from emvb.ppl.user.tape.lowering import Lowering
from emvb.ppl.user.tape.program import Node, ancestry
from emvb.ppl.user.variables import Part, Term, Variable

#: A `pm.Deterministic` of θ is reported if it has no more entries than this.
MOST_DERIVED = 400
#: How PyMC ends the name of the variable that it makes of missing cells.
MISSING = "_unobserved"


@dataclass(frozen=True, eq=False)
class Source:
    """PyMC's own graphs for a model's log-density, in terms of untransformed values.

    Attributes:
        values: Each free variable's symbolic value, by name.
        densities: The log-density of each variable and Potential, by name.
        initial: A value for each free variable.
        data: What each `pm.Data` held when the model was read.
    """

    model: pm.Model
    values: Mapping[str, Any]
    densities: Mapping[str, Any]
    initial: Mapping[str, Array]
    data: Mapping[Any, Array]

    @classmethod
    def of(cls, model: pm.Model) -> "Source":
        for variable in model.basic_RVs:
            if not isinstance(variable, TensorVariable):
                raise InputError(f"{variable.name} is from pymc.dims, which is not supported")
            if isinstance(variable.owner.op, MinibatchRandomVariable):
                raise InputError(
                    f"{variable.name} has a `total_size`; minibatches are not supported"
                )
        values = {each.name: each.type(name=each.name) for each in model.free_RVs}
        data = {
            each: each.get_value() for each in model.data_vars if isinstance(each, SharedVariable)
        }
        source = cls(model, values, {}, _initial(model), data)
        try:
            with quietly():
                densities = transformed_conditional_logp(
                    model.basic_RVs, rvs_to_values=source.given, rvs_to_transforms={}
                )
        except (NotImplementedError, RuntimeError, ValueError) as error:
            raise InputError(f"PyMC cannot derive the model's log-density: {error}") from error
        densities += source.valued(model.potentials)
        names = [each.name for each in model.basic_RVs + model.potentials]
        return replace(source, densities=dict(zip(names, densities, strict=True)))._without_holes()

    def _without_holes(self) -> "Source":
        """PyMC makes a variable of missing cells. If nothing depends on it, it integrates to 1."""
        values, densities = dict(self.values), dict(self.densities)
        for name in (name for name in self.values if name.endswith(MISSING)):
            if values[name] not in ancestors([g for n, g in densities.items() if n != name]):
                del values[name], densities[name]
        return replace(self, values=values, densities=densities)

    @property
    def given(self) -> dict[Any, Any]:
        return {
            v: self.values.get(v.name, self.model.rvs_to_values[v]) for v in self.model.basic_RVs
        }

    def valued(self, graphs: Sequence[Any]) -> list[Any]:
        """Graphs with values in place of the random variables."""
        return replace_rvs_by_values(graphs, rvs_to_values=self.given) if graphs else []

    def transform(self, name: str) -> Any:
        variable = self.model[name]
        return self.model.rvs_to_transforms[variable] or default_transform(variable)

    def dims(self, name: str, rank: int) -> tuple[str, ...]:
        """The user's names, with ArviZ's for any axis that has none."""
        own = [*(self.model.named_vars_to_dims.get(name) or ()), *[None] * rank][:rank]
        return tuple(
            dim if dim and dim not in own[:axis] else f"{name}_dim_{axis}"
            for axis, dim in enumerate(own)
        )


@contextmanager
def quietly() -> Iterator[None]:
    """For PyMC's own evaluations, which are uncompiled and may stray outside a support."""
    with uncompiled(), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def about(name: str) -> Iterator[None]:
    """Say which variable a refusal is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot use {name}: {error}") from error


def _initial(model: pm.Model) -> dict[str, Array]:
    with quietly():
        try:
            point = make_initial_point_fn(model=model, return_transformed=False)(0)
        except (NotImplementedError, ValueError, IndexError):
            shapes = model.eval_rv_shapes()
            point = {each.name: np.zeros(shapes[each.name], each.dtype) for each in model.free_RVs}
    return {each.name: np.asarray(point[each.name]) for each in model.free_RVs}


@dataclass(frozen=True, eq=False)
class Reading:
    """A model on a tape.

    Attributes:
        terms: One for each variable and Potential, and any that changes of variables add.
        derived: The Deterministics that depend on θ alone.
        notes: What was decided on the user's behalf.
    """

    source: Source
    tape: Tape
    parameters: list[Variable]
    latents: list[Variable]
    terms: list[Term]
    derived: dict[str, Node]
    notes: tuple[str, ...]


def read(
    source: Source, latent: Sequence[str], states: Mapping[str, Any], potentials: Mapping[str, str]
) -> Reading:
    """The free variables that are not `latent` are θ."""
    model, tape = source.model, Tape()
    lowering, known = Lowering(tape), {v: tape.constant(x) for v, x in source.data.items()}
    variables, terms = {}, []
    for name, value in source.values.items():
        with about(name):
            variables[name], jacobian = _variable(source, tape, name, name in latent)
        known[value] = variables[name].value
        terms += [Term(f"the transform of {name}", jacobian, Part.LATENT)] if jacobian else []

    def lower(graphs: Sequence[Any]) -> list[Node]:
        return lowering.graph(graphs, known)

    densities = {}
    for name, graph in source.densities.items():
        with about(name):
            densities[name] = tape.cast(lower([graph])[0], "f")
    in_range = list(dict.fromkeys(lowering.in_range))
    discrete = [model[name] for name in latent if not variables[name].support]
    wanted = {rv: domains.limiting(rv) for rv in discrete if rv.name not in states}
    limits = iter(lower(source.valued([each for own in wanted.values() for each in own])))
    for rv in discrete:
        own, given = variables[rv.name], [next(limits) for _ in wanted.get(rv, ())]
        listed = {each.node: each.states for each in variables.values()}
        if rv.name in states:
            found = domains.stated(rv.name, states[rv.name])
        elif own.value is not own.node:
            found = tuple(range(own.value.shape[-1]))
        elif not (found := domains.declared(rv, given, listed)):
            others = {each.node: each.initial for each in variables.values() if each is not own}
            found = domains.probed(rv.name, own.node, densities[rv.name], in_range, others)
        variables[rv.name] = replace(own, states=found)

    latents = [variables[name] for name in latent]
    hidden = {each.node: each.name for each in latents}
    parts, notes = _parts(source, densities, hidden, potentials)
    for name, node in densities.items():
        is_observed = model[name] in model.observed_RVs
        observed = lower([source.given[model[name]]])[0].array if is_observed else None
        terms.append(Term(name, node, parts[name], observed))
    terms += [
        Term("an index", tape.check(tape.constant(0.0, c.ndim), c), Part.LATENT) for c in in_range
    ]

    derived = {}
    for each, graph in zip(model.deterministics, source.valued(model.deterministics), strict=True):
        try:
            node = lower([graph])[0]
        except InputError:  # It plays no part in the density, or that would have been refused.
            continue
        if node.size <= MOST_DERIVED and node.value is None and not _depends(node, hidden):
            derived[each.name] = node
    parameters = [each for name, each in variables.items() if name not in latent]
    latents.sort(key=lambda each: len(each.states))
    return Reading(source, tape, parameters, latents, terms, derived, notes)


def _depends(node: Node, hidden: Mapping[Node, str]) -> str | None:
    """The name of a latent variable that a node depends on."""
    return next((hidden[each] for each in ancestry([node]) if each in hidden), None)


def _variable(
    source: Source, tape: Tape, name: str, is_latent: bool
) -> tuple[Variable, Node | None]:
    """A free variable; and for a latent one with a transform, ln of that's Jacobian."""
    rv, initial = source.model[name], source.initial[name]
    dims = source.dims(name, initial.ndim)
    if initial.dtype.kind != "f":
        if not is_latent:
            raise InputError("it is discrete, so it cannot be a parameter; name it in `latent`")
        if domains.family_of(rv) == "multinomial" and (initial.sum(axis=-1) == 1).all():
            label, columns = Node(initial.shape[:-1], "i"), np.arange(initial.shape[-1])
            both = tape.pad(label, initial.ndim, label.ndim), tape.constant(columns, initial.ndim)
            one_hot = tape.cast(tape.point(ps.eq, *both, kind="b"), "i")
            return Variable(name, dims, label, one_hot, initial.argmax(axis=-1)), None
        node = Node(initial.shape, "i")
        return Variable(name, dims, node, node, initial.astype(int)), None

    transformation = Transformation(rv, source.transform(name))
    support = transformation.support(initial.shape)
    free = np.nan_to_num(support.unconstrain(initial[None].astype(float)), posinf=0, neginf=0)
    if not is_latent or transformation.transform is None:
        node = Node(initial.shape, "f")
        return Variable(name, dims, node, node, support.constrain(free)[0], support), None
    value, jacobian = transformation.backward(tape, node := Node(support.free_shape, "f"))
    return Variable(name, dims, node, value, free.reshape(node.shape), support), jacobian


def _parts(
    source: Source,
    densities: Mapping[str, Node],
    hidden: Mapping[Node, str],
    stated: Mapping[str, str],
) -> tuple[dict[str, Part], tuple[str, ...]]:
    """Where each term belongs, and a note on each Potential that had to be judged."""
    model, notes = source.model, []
    parts = {each.name: Part.DATA for each in model.observed_RVs}
    parts |= {n: Part.LATENT if n in hidden.values() else Part.PRIOR for n in source.values}
    for name in (each.name for each in model.potentials):
        has_data = name not in stated and _has_data(source, name)
        is_data = has_data or stated.get(name) == "likelihood"
        is_latent = name not in stated and _depends(densities[name], hidden)
        parts[name] = Part.DATA if is_data else Part.LATENT if is_latent else Part.PRIOR
    judged = [each.name for each in model.potentials if each.name not in stated]
    # A model with nothing but priors would have no likelihood to maximise.
    if set(parts.values()) == {Part.PRIOR} and len(judged) == 1:
        parts[judged[0]] = Part.DATA
    for name in judged:
        if densities[name].value is not None:
            # A constant beside a latent variable's Potential is there to normalise that.
            parts[name] = parts[name] if Part.LATENT not in map(parts.get, judged) else Part.LATENT
        is_doubtful = parts[name] is Part.PRIOR or (parts[name] is Part.DATA and model.observed_RVs)
        if is_doubtful and densities[name].value is None and not _depends(densities[name], hidden):
            role, other = ("prior", "likelihood")[:: 1 if parts[name] is Part.PRIOR else -1]
            notes.append(
                f"the Potential {name} is taken as part of the {role}; confirm that, or change it, "
                f"with potentials={{{name!r}: {role!r}}} or {other!r}"
            )
    for name, part in parts.items():
        if part is Part.PRIOR and (parent := _depends(densities[name], hidden)):
            remedy = "name it in `latent` too" if name in source.values else "it cannot be prior"
            raise InputError(f"{name} depends on the latent variable {parent}, so {remedy}")
    return parts, tuple(notes)


def _has_data(source: Source, name: str) -> bool:
    """Whether a Potential uses `pm.Data`, an observed variable, or an array too long to be a
    prior's settings, which is one with more entries than any free variable in it."""
    model, free = source.model, source.model.free_RVs
    leaves = list(ancestors([model[name]], blockers=model.basic_RVs))
    if any(v in model.observed_RVs or v in model.data_vars for v in leaves):
        return True
    longest = max((source.initial[v.name].size for v in leaves if v in free), default=1)
    arrays = (
        v.data if isinstance(v, Constant) else v.get_value()
        for v in leaves
        if isinstance(v, Constant | SharedVariable) and isinstance(v, TensorVariable)
    )
    return any(array.ndim and len(array) > max(longest, 4) for array in arrays)
