"""p(θ) as the user wrote it: its density, its total mass, and draws from it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.traversal import ancestors

from emvb.arrays import Array, Rng
from emvb.errors import InputError
from emvb.ppl.user.checks import without_idle_checks
from emvb.ppl.user.coordinates import Coordinates, Function
from emvb.ppl.user.drawing import Draws
from emvb.ppl.user.reading import Reading, quietly
from emvb.ppl.user.scores import Theta
from emvb.ppl.user.states import family_of
from emvb.ppl.user.supports import default_transform, is_ordered, links_of
from emvb.ppl.user.tape.build import op_of
from emvb.ppl.user.tape.program import Node, Program, ancestry
from emvb.ppl.user.variables import Part, Variable

#: Draws are put in order by rejection, if at least this share of them are in order.
_LEAST_ORDERED = 1e-3
_IMPROPER = ("flat", "half_flat")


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

    def unknown_mass(self, names: Collection[str]) -> str | None:
        """Why the prior of some parameters cannot be normalised."""
        if names and self._potentials:
            name = self._potentials[0]
            return f"the Potential {name} is part of the prior and leaves its total mass unknown"
        for name in names:
            if family_of(self.reading.source.model[name]) in _IMPROPER:
                return f"the prior of {name} is flat and so improper"
            if held := sorted(self._parents(name) - set(names)):
                return f"the prior of {name} depends on {held[0]}, which is held, not a constant"
        return next((mass for name in names if isinstance(mass := self._masses[name], str)), None)

    def _parents(self, name: str) -> set[str]:
        above = ancestors(self.reading.source.model[name].owner.inputs)
        return {each.name for each in above} & set(self._variables)

    def _is_ordered(self, name: str) -> bool:
        return any(map(is_ordered, links_of(self.reading.source.transform(name))))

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
        names = [
            [each.name for each in own] for own in (links, links_of(default_transform(variable)))
        ]
        # An interval may have other limits than the distribution's own.
        if names[0] == names[1] and "interval" not in names[0]:
            return 0.0
        if self.draws.obstacle:
            raise _UnknownMassError(self.draws.obstacle)
        assert support
        draws, ordered = self.draws.trial[name], self._is_ordered(name)
        with quietly():
            inside = support.unconstrain(self._sorted(name, draws) if ordered else draws)
        is_scalar = getattr(variable.owner.op, "ndim_supp", None) == 0
        if np.isnan(inside).any() or (ordered and not is_scalar):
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
        program = Program([self._variables[n].node for n in self.draws.trial], [self._terms[name]])
        theta = {n: draws[:8, None] for n, draws in self.draws.trial.items()}
        before, after = (
            program(*(theta | {name: np.roll(theta[name], shift, axis=-1)}).values())[0]
            for shift in (0, 1)
        )
        return np.allclose(np.roll(before, 1, axis=-1), after, rtol=1e-10, atol=1e-10)

    def _log_chance_of_order(self, name: str, draws: Array) -> float:
        """ln P(x_1 < x_2 < ...) for independent entries: G_j(t) = ∫ G_{j−1}(s) dF_j(s) up to t."""
        variable = self.reading.source.model[name]
        unknown = _UnknownMassError(
            f"{name} is ordered but its entries have different priors, with an unknown constant"
        )
        if draws.ndim != 2 or self._parents(name):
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
    def draws(self) -> Draws:
        return Draws(self.reading.source, {n: v.node.shape for n, v in self._variables.items()})

    def sample(self, count: int, rng: Rng) -> dict[str, Array]:
        """Draws from the normalised prior. They are sorted if that is right, or else rejected."""
        ordered = list(filter(self._is_ordered, self._variables))
        parents = {parent for name in self._variables for parent in self._parents(name)}
        rejected = [name for name in ordered if name in parents or not self._is_exchangeable(name)]
        batches, missing = list[dict[str, Array]](), count
        while missing > 0:
            if len(batches) * _LEAST_ORDERED > 10:
                raise InputError(f"too few draws of {rejected[0]} from its prior are in order")
            found = self.draws(count, rng)
            arranged = found | {name: self._sorted(name, found[name]) for name in ordered}
            kept = np.ones(count, dtype=bool)
            for name in rejected:
                kept &= (arranged[name] == found[name]).reshape(count, -1).all(axis=1)
            batches.append({name: values[kept] for name, values in arranged.items()})
            missing -= int(kept.sum())
        return {n: np.concatenate([each[n] for each in batches])[:count] for n in self._variables}
