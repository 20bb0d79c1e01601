"""p(θ) as the user wrote it: its density, its total mass, and draws from it."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import compile as compile_draws
from pymc.pytensorf import find_rng_nodes, replace_rng_nodes, reseed_rngs
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import ancestors

from emvb.arrays import Array, Rng
from emvb.errors import InputError
from emvb.ppl.user.checks import without_idle_checks
from emvb.ppl.user.coordinates import Coordinates, Function
from emvb.ppl.user.reading import Reading, quietly
from emvb.ppl.user.scores import Theta
from emvb.ppl.user.states import family_of
from emvb.ppl.user.supports import default_transform, is_ordered, links_of
from emvb.ppl.user.tape.build import op_of
from emvb.ppl.user.tape.program import Node, Program, ancestry
from emvb.ppl.user.variables import Part, Variable

_TRIAL_DRAWS = 4096
#: Draws are put in order by rejection, if at least this share of them are in order.
_LEAST_ORDERED = 1e-3
#: PyTensor's settings and generators are shared by all threads.
_DRAWING = Lock()


@dataclass(frozen=True, eq=False)
class Density:
    """A sum of prior terms. As `walls`, it is 0 wherever it is not −∞."""

    program: Program
    constant: float = 0.0
    walls: bool = False

    def _value(self, run: list[Array], count: int) -> Array:
        total = self.program.outputs(run)[0][:, 0] + np.full(count, self.constant)
        return np.where(total == -np.inf, total, 0.0) if self.walls else total

    def value(self, theta: Theta) -> Array:
        return self._value(self.program.run(*theta), len(theta[0]))

    def __call__(self, theta: Theta, runs: Array | None = None) -> tuple[Array, list[Array]]:
        run, count = self.program.run(*theta), len(theta[0])
        if self.walls or not self.program.steps:
            return self._value(run, count), [np.zeros(each.shape) for each in theta]
        return self._value(run, count), self.program.pull(
            run, [np.ones((count, 1))], range(len(theta))
        )


class _UnknownMassError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Prior:
    reading: Reading
    coordinates: Coordinates
    _densities: dict[frozenset[str], Density] = field(default_factory=dict)

    @cached_property
    def _terms(self) -> dict[str, Node]:
        own = {term.name: term.node for term in self.reading.terms if term.part is Part.PRIOR}
        rng, inputs = np.random.default_rng(0), [each.node for each in self.reading.parameters]
        nodes = without_idle_checks(
            self.reading.tape,
            list(own.values()),
            inputs,
            lambda n: self.coordinates.anywhere(n, rng),
        )
        return dict(zip(own, nodes, strict=True))

    @cached_property
    def _variables(self) -> dict[str, Variable]:
        return {v.name: v for v in self.reading.parameters if v.name in self.reading.source.values}

    @cached_property
    def _potentials(self) -> list[str]:
        """Those that are not constant, since a constant is removed by normalising."""
        return [
            n for n, term in self._terms.items() if n not in self._variables and term.value is None
        ]

    def density(self, names: Collection[str]) -> Density:
        """The prior of some parameters. That of none is only the limits that no transform sets."""
        if (key := frozenset(names)) not in self._densities:
            tape, own = self.reading.tape, [name for name in self._variables if name in key]
            constant = -sum(mass for name in own if not isinstance(mass := self._masses[name], str))
            chosen = [*(own or filter(self._is_walled, self._variables)), *self._potentials]
            totals = [tape.total(self._terms[name]) for name in chosen] or [tape.constant(0.0)]
            total = totals[0] if len(totals) == 1 else tape.point(ps.add, *totals)
            program = Program([each.node for each in self.reading.parameters], [total])
            self._densities[key] = Density(program, constant, walls=not own)
        return self._densities[key]

    def _is_walled(self, name: str) -> bool:
        has_cases = any(op_of(node) == ps.switch for node in ancestry([self._terms[name]]))
        return has_cases and self.reading.source.transform(name) is None

    def functions(self, names: Collection[str]) -> list[Function]:
        """The `density`, if there is anything to it."""
        return [density] if (density := self.density(names)).program.steps else []

    # The total mass.

    def without_evidence(self, names: Collection[str]) -> str | None:
        """Why the prior of some parameters cannot be normalised."""
        if names and self._potentials:
            return (
                f"the Potential {self._potentials[0]} is part of the prior and leaves its total "
                "mass unknown, so there is no evidence; state the prior as a distribution"
            )
        model = self.reading.source.model
        for name in names:
            parents = (each.name for each in ancestors(model[name].owner.inputs))
            if held := next((p for p in parents if p in self._variables and p not in names), None):
                return f"the prior of {name} depends on {held}, which is held; make that a constant to have the evidence"
        reasons = (self._masses[name] for name in names)
        if reason := next((each for each in reasons if isinstance(each, str)), None):
            return f"{reason}, so there is no evidence"
        return None

    @property
    def undrawable(self) -> str | None:
        return self._trial if isinstance(self._trial, str) else None

    @cached_property
    def _masses(self) -> dict[str, float | str]:
        """ln of the mass that each parameter's support holds, or why that is not known."""
        masses: dict[str, float | str] = {}
        for name in self._variables:
            try:
                masses[name] = self._log_mass(name)
            except _UnknownMassError as reason:
                masses[name] = str(reason)
        return masses

    def _log_mass(self, name: str) -> float:
        source, support = self.reading.source, self._variables[name].support
        variable, links = source.model[name], links_of(source.transform(name))
        if family_of(variable) in ("flat", "half_flat"):
            raise _UnknownMassError(f"the prior of {name} is flat and so improper")
        if [each.name for each in links] == [
            each.name for each in links_of(default_transform(variable))
        ]:
            if source.transform(name) is None or not hasattr(links[0], "args_fn"):
                return 0.0
        if isinstance(self._trial, str):
            raise _UnknownMassError(self._trial)
        assert support
        draws, ordered = self._trial[name], any(map(is_ordered, links))
        with quietly():
            inside = support.unconstrain(self._sorted(name, draws) if ordered else draws)
        if np.isnan(inside).any() or (ordered and getattr(variable.owner.op, "ndim_supp", 1)):
            raise _UnknownMassError(
                f"the transform of {name} cuts off an unknown share of its prior"
            )
        if not ordered:
            return 0.0
        if self._is_exchangeable(name):
            return -math.prod(support.shape[:-1]) * math.lgamma(support.shape[-1] + 1)
        return self._log_chance_of_order(name, draws)

    def _sorted(self, name: str, values: Array) -> Array:
        initial = self._variables[name].initial
        return np.sort(values)[
            ..., :: 1 if initial.flat[0] <= initial.ravel()[1 % initial.size] else -1
        ]

    def _is_exchangeable(self, name: str) -> bool:
        assert not isinstance(self._trial, str)
        program = Program([self._variables[n].node for n in self._trial], [self._terms[name]])
        theta = {n: draws[:8, None] for n, draws in self._trial.items()}
        before, after = (
            program(*(theta | {name: np.roll(theta[name], shift, axis=-1)}).values())[0]
            for shift in (0, 1)
        )
        return np.allclose(np.roll(before, 1, axis=-1), after, rtol=1e-10, atol=1e-10)

    def _log_chance_of_order(self, name: str, draws: Array) -> float:
        """ln P(x_1 < x_2 < ...) for independent entries: G_j(t) = ∫ G_{j−1}(s) dF_j(s) up to t."""
        model, variable = self.reading.source.model, self.reading.source.model[name]
        unknown = _UnknownMassError(
            f"{name} is ordered but its entries have different priors, which leaves a constant that "
            "is not known; give them all the same prior, and an `initval`"
        )
        if draws.ndim != 2 or set(ancestors(variable.owner.inputs)) & set(model.free_RVs):
            raise unknown
        grid = np.unique(draws)[:, None] * np.ones(draws.shape[1])
        try:
            with quietly():
                below = np.exp(
                    pm.logcdf(change_dist_size(variable, len(grid), expand=True), grid).eval()
                )
        except NotImplementedError:
            raise unknown from None
        below = np.pad(below, [(1, 1), (0, 0)], constant_values=(0, 1))
        mass = np.ones(len(below))
        for column in self._sorted(name, np.arange(draws.shape[1])):
            mass = np.append(0, np.cumsum((mass[1:] + mass[:-1]) / 2 * np.diff(below[:, column])))
        if not mass[-1] > _LEAST_ORDERED:
            raise unknown
        return math.log(mass[-1])

    # Draws.

    @cached_property
    def _trial(self) -> dict[str, Array] | str:
        """Some draws that ignore the transforms, or why there are none."""
        try:
            return self._unconstrained_draws(_TRIAL_DRAWS, np.random.default_rng(0))
        except NotImplementedError:
            return "PyMC cannot draw from the prior, which may then be improper or unnormalised"

    @cached_property
    def _drawer(self) -> Callable[[int, Rng], list[Array]]:
        source, count, batched = self.reading.source, pt.lscalar(), dict[Any, Any]()
        variables = [source.model[name] for name in self._variables]
        # PyMC has many ways of saying that a distribution cannot be resized.
        with suppress(Exception):
            for variable in variables:
                parents = {v: batched[v] for v in ancestors([variable]) if v in batched}
                batched[variable] = (
                    vectorize_graph(variable, parents)
                    if parents
                    else change_dist_size(variable, count, True)
                )
            together = _seeded([count], list(batched.values()), source.data)
            trial = zip(
                together(7, np.random.default_rng(0)), self._variables.values(), strict=True
            )
            if all(draws.shape == (7, *variable.node.shape) for draws, variable in trial):
                return together
        one = _seeded([], variables, source.data)
        return lambda count, rng: list(
            map(np.array, zip(*(one(rng) for _ in range(count)), strict=True))
        )

    def _unconstrained_draws(self, count: int, rng: Rng) -> dict[str, Array]:
        with _DRAWING, quietly():
            return dict(zip(self._variables, self._drawer(count, rng), strict=True))

    def draws(self, count: int, rng: Rng) -> dict[str, Array]:
        """Draws from the normalised prior."""
        source, found = self.reading.source, self._unconstrained_draws(count, rng)
        ordered = [n for n in found if any(map(is_ordered, links_of(source.transform(n))))]
        children = {v.name for n in found for v in ancestors(source.model[n].owner.inputs)}
        rejected = [name for name in ordered if name in children or not self._is_exchangeable(name)]
        batches, missing = [], count
        while missing > 0:
            kept = np.ones(count, dtype=bool)
            for name in rejected:
                kept &= (
                    (self._sorted(name, found[name]) == found[name]).reshape(count, -1).all(axis=1)
                )
            batches.append(
                {n: (self._sorted(n, x) if n in ordered else x)[kept] for n, x in found.items()}
            )
            if (missing := missing - kept.sum()) > 0:
                if len(batches) * _LEAST_ORDERED > 10:
                    raise InputError(f"too few draws of {rejected[0]} from its prior are in order")
                found = self._unconstrained_draws(count, rng)
        return {name: np.concatenate([each[name] for each in batches])[:count] for name in found}


def _seeded(
    inputs: list[Any], outputs: list[Any], data: Mapping[Any, Array]
) -> Callable[..., list[Array]]:
    """A function whose last argument is the generator. The user's own generators are left alone."""
    frozen = {each: pt.as_tensor(value) for each, value in data.items()}
    outputs = replace_rng_nodes(clone_replace(outputs, frozen | {each: each for each in inputs}))
    function, generators = compile_draws(inputs, outputs), find_rng_nodes(outputs)

    def draw(*arguments: Any) -> list[Array]:
        reseed_rngs(generators, int(arguments[-1].integers(2**62)))
        return function(*arguments[:-1])

    return draw
