"""All that is worked out once about a model: its structure, its route and its first θ."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from emvb.arrays import Array
from emvb.elimination import Route
from emvb.errors import InputError
from emvb.models.described import NOTHING
from emvb.ppl.user import checks, pilot, routing
from emvb.ppl.user.additive import with_labels
from emvb.ppl.user.chains import Chains
from emvb.ppl.user.coordinates import Coordinates
from emvb.ppl.user.fields import LabelField, NodeField, field_for
from emvb.ppl.user.integrating import Integration
from emvb.ppl.user.labels import Labels
from emvb.ppl.user.latents import Summaries
from emvb.ppl.user.newton import Newton
from emvb.ppl.user.observations import observations
from emvb.ppl.user.pilot import Pilot
from emvb.ppl.user.prior import Prior
from emvb.ppl.user.reading import Reading
from emvb.ppl.user.routing import Exact
from emvb.ppl.user.scores import Theta
from emvb.ppl.user.structure import Structure
from emvb.ppl.user.summing import Summation
from emvb.ppl.user.tape.program import Node, Program, ancestry
from emvb.ppl.user.variables import Part, Sites, Variable
from emvb.priors.supports import Real, Simplex

#: The most free coordinates of θ, and the most colours for which an approximate E-step is offered.
MOST_COORDINATES, _MOST_COLOURS = 2000, 2000
#: A run has collapsed if Q is this much more sharply curved than at the start.
COLLAPSED = 1e12


@dataclass(frozen=True, eq=False)
class Analysis:
    """
    Attributes:
        exact: The exact E-step, if `route` is affordable.
        count: The number of observations.
        is_lifted: Whether θ includes variables that the user named latent.
    """

    reading: Reading
    coordinates: Coordinates
    prior: Prior
    structure: Structure
    route: Route
    exact: Exact | None
    pilot: Pilot
    count: float
    is_lifted: bool

    @classmethod
    def of(cls, reading: Reading, plain: "Analysis | None" = None) -> "Analysis":
        """`plain` is that of the same model with more latent variables, if it has been made."""
        reading, rng = _with_parameters(reading), np.random.default_rng(0)
        coordinates = Coordinates([each.support for each in reading.parameters if each.support])
        if (size := len(coordinates.straight)) > MOST_COORDINATES:
            raise InputError(
                f"θ has {size:,} free coordinates, past the limit of {MOST_COORDINATES:,}; name "
                "the variables that have a value for each row or group in `latent`"
            )
        initial = [each.initial[None, None] for each in reading.parameters]
        nearby = coordinates.theta(coordinates.of(initial) + 0.3 * rng.standard_normal(size))
        sites = Sites(reading.latents)
        if not plain:
            points = [(nearby, sites.random(1, rng)), (initial, sites.initial[None, None])]
            checks.confirm_density(reading, points)
            reading = reading if reading.latents else _with_components(reading)
        (structure, whole), prior = _structure(reading, coordinates), Prior(reading, coordinates)
        route, exact = routing.propose(structure)
        if exact and not checks.is_confirmed(structure, whole, nearby, rng):
            route, exact = routing.closed(route, "a numerical test did not confirm that"), None
        if isinstance(exact, Summation):
            exact = _specialised(exact, coordinates)
        if exact and not (route := routing.costed(route, exact, nearby)).affordable:
            exact = None
        count = observations(reading).n
        if plain:
            first: Pilot | None = plain._extended(reading, coordinates)
        else:
            first = pilot.fly(structure, exact, coordinates, prior.functions(()), initial, count)
        if first is None:
            raise checks.impossible_data(reading, initial, rng)
        found = cls(reading, coordinates, prior, structure, route, exact, first, count, bool(plain))
        if isinstance(exact, Integration):
            return found._with_tested_integration()
        # Without continuous latent variables, nothing but a collapse makes Q so sharp.
        ceiling = (
            COLLAPSED * count * np.maximum(first.information, 1) if sites.radices.all() else np.inf
        )
        return replace(found, pilot=replace(first, newton=replace(first.newton, ceiling=ceiling)))

    def _extended(self, reading: Reading, coordinates: Coordinates) -> Pilot:
        """This first θ, with initial values for the parameters that another reading adds."""
        centre = coordinates.of([each.initial[None, None] for each in reading.parameters])[0]
        slots = dict(zip((v.name for v in reading.parameters), coordinates.slots, strict=True))
        # Latent variables that all start equal would draw their spread to 0.
        centre += 0.3 * np.random.default_rng(0).standard_normal(len(centre))
        units = np.ones(len(centre))
        for variable, own in zip(self.reading.parameters, self.coordinates.slots, strict=True):
            if variable.name in slots:
                centre[slots[variable.name]] = self.pilot.centre[own]
                units[slots[variable.name]] = self.pilot.newton.units[own]
        return Pilot(centre, np.ones(len(centre)), Newton.dense(units))

    def _with_tested_integration(self) -> "Analysis":
        """Where the data put θ, and with its variances larger, which is harder to integrate."""
        assert isinstance(self.exact, Integration)
        centre, exact = self.pilot.centre, self.exact
        theta = self.coordinates.theta(
            np.stack([centre, centre + 0.5 * ~self.coordinates.straight])
        )
        if exact.rule is None:
            if exact.is_quadratic(theta, np.random.default_rng(0)):
                return self
            obstacle = "a numerical test did not confirm that they have a proper Gaussian density"
        elif accurate := routing.accurate(exact, theta):
            route = routing.costed(self.route, accurate, self.centre)
            nodes = f"{exact.buckets.count:,} × {accurate.settings:,} nodes"
            return replace(
                self,
                route=replace(route, formula=nodes),
                exact=accurate if route.affordable else None,
            )
        else:
            obstacle = "no grid was confirmed by a finer one"
        return replace(self, route=routing.closed(self.route, obstacle), exact=None)

    @property
    def sites(self) -> Sites:
        return self.structure.sites

    @cached_property
    def centre(self) -> list[Array]:
        return self.coordinates.theta(self.pilot.centre[None])

    def nearby(self, count: int, spread: float, rng: np.random.Generator) -> Array:
        """(count, size) coordinates that differ from the first θ by about what one row can tell."""
        scales = self.pilot.newton.units / np.sqrt(np.maximum(self.pilot.information, 1))
        return self.pilot.centre + spread * scales * rng.standard_normal((count, len(scales)))

    @cached_property
    def one_pass(self) -> float:
        return routing.one_pass(self.structure, self.centre)

    @cached_property
    def is_colourable(self) -> bool:
        """Whether the approximate E-steps, which take a colour at a time, are in reach."""
        return bool(self.sites.count) and self.structure.widest <= _MOST_COLOURS

    @cached_property
    def field(self) -> LabelField | NodeField:
        return field_for(self.structure)

    @cached_property
    def chains(self) -> Chains:
        return Chains(self.structure)

    @cached_property
    def summaries(self) -> Summaries:
        return Summaries(self.sites)

    @cached_property
    def derive(self) -> Program:
        return Program(self.structure.parameters, list(self.reading.derived.values()))

    @cached_property
    def felt(self) -> list[Variable]:
        """The parameters on which the likelihood depends."""
        used = set(ancestry(self.structure.scores.terms))
        return [each for each in self.reading.parameters if each.node in used]

    @cached_property
    def newton(self) -> Newton:
        """For Q together with the prior, which may link parameters that Q does not."""
        newton, rng = self.pilot.newton, np.random.default_rng(0)
        priors = self.prior.functions([each.name for each in self.reading.parameters])
        if not priors:
            return newton
        return newton.joined(
            Newton.around(self.coordinates.objective(*priors), self.pilot.centre, newton.units, rng)
        )

    @cached_property
    def labels(self) -> list[Labels]:
        return Labels.among(self.sites, self.reading.terms)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What the reading decided, and whether Potentials leave p(z | θ) unnormalised."""
        reading, notes = self.reading, list(self.reading.notes)
        terms = [term for term in reading.terms if term.part is Part.LATENT]
        names = [
            t.name for t in terms if t.name in (p.name for p in reading.source.model.potentials)
        ]
        if names and reading.source.model.observed_RVs:
            structure = Structure.of(reading.tape, self.structure.parameters, self.sites, terms)
            summed = Summation.of(structure) if isinstance(self.exact, Summation) else None
            mass = summed.infer(self.centre)[0][0] if summed else np.nan
            if not abs(mass) < 1e-6:
                total = (
                    f"a total of e^{mass:.6g} at the start"
                    if summed
                    else "a total that may not be 1"
                )
                notes.append(
                    f"the Potential {names[0]} gives the latent variables' distribution {total}; "
                    "every figure is for the density as it is written"
                )
        return tuple(notes)

    def is_possible(self, theta: Theta) -> Array:
        """For each point, whether it is within any walls and gives the data a chance."""
        heights = self.prior.density(()).value(theta)
        return (heights + (routing.log_likelihood(self.exact, theta) if self.exact else 0)) > -1e50


def _with_components(reading: Reading) -> Reading:
    """With labels for any mixtures that were summed out."""
    terms, labels = with_labels(reading.tape, reading.terms)
    labels = [
        replace(v, dims=reading.source.dims(v.name.rpartition("_component")[0], v.node.ndim))
        for v in sorted(labels, key=lambda v: len(v.states))
    ]
    return replace(reading, terms=terms, latents=labels)


def _with_parameters(reading: Reading) -> Reading:
    """With something to stand for θ, if every variable is latent."""
    if reading.parameters:
        return reading
    node = Node((1,), "f")
    return replace(
        reading,
        parameters=[Variable(NOTHING, ("no dimension",), node, node, np.ones(1), Simplex((1,)))],
    )


def _structure(reading: Reading, coordinates: Coordinates) -> tuple[Structure, list[Node]]:
    """The structure of all but the prior, and the terms that it was made from."""
    rng, terms = np.random.default_rng(0), [t for t in reading.terms if t.part is not Part.PRIOR]
    continuous = [each for each in reading.latents if not each.states]
    parameters, whole = [each.node for each in reading.parameters], [term.node for term in terms]

    def probe(count: int) -> list[Array]:
        # A transformed variable's coordinates are free, but too large a sum would not round to 0.
        own = []
        for each in continuous:
            digits = 12 if each.value is each.node else 1
            own += Coordinates([Real(each.node.shape)]).anywhere(count, rng, digits)
        return coordinates.anywhere(count, rng) + own

    inputs = parameters + [each.node for each in continuous]
    nodes = checks.without_idle_checks(reading.tape, whole, inputs, probe)
    terms = [replace(term, node=node) for term, node in zip(terms, nodes, strict=True)]
    return Structure.of(reading.tape, parameters, Sites(reading.latents), terms), whole


def _specialised(exact: Summation, coordinates: Coordinates) -> Summation:
    if not (scores := (exact := exact.specialised()).scores).built_in:
        return exact
    probe = partial(coordinates.anywhere, rng=np.random.default_rng(0))
    terms = checks.without_idle_checks(exact.structure.tape, scores.terms, scores.parameters, probe)
    return replace(exact, scores=replace(scores, terms=terms))
