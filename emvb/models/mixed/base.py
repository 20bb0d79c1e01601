"""What linear and logistic mixed models share: the linear predictor and its parameters.

η = x β + Σ over groupings: z b[group] + offset,    b ~ N(0, G) for each group
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.data.columns import listing
from emvb.data.design import Matrices
from emvb.data.expressions import Name
from emvb.data.formula import REPEATS
from emvb.errors import InputError
from emvb.graph import Factor, Form, Graph, Variable, each
from emvb.joint import Joint, Quantity
from emvb.kernels.linalg import diagonal
from emvb.models.mixed.basis import EffectCovariance
from emvb.models.mixed.effects import FIXED, Effects, Varying
from emvb.models.mixed.priors import covariance_blocks, fixed_block
from emvb.priors import Beliefs, Block, Role
from emvb.priors.block import batch_size
from emvb.priors.part import Setting
from emvb.priors.supports import Positive, Real
from emvb.protocols import Fitted

#: The key in `Effects.extras` of a second start, if there is one: β, and then a total variance.
RIVAL = "rival"


class Correlation(Real):
    limits = -1.0, 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedJoint(Joint):
    """Blocks are in the stored basis of `effects`, and kept effects in the user's."""

    effects: Effects

    #: What the response's factor is, as a function of the effects.
    form: ClassVar[Form] = Form.GENERAL

    def declare_effects(
        self, setting: Setting, centre: float, spread: float, noise: float, rest: float = 0.0
    ) -> dict[str, Block]:
        """β and each G, for an η of about centre ± spread that one row measures to ± noise.

        `rest` is what the fixed effects leave of that spread, if it is known.
        """
        blocks = fixed_block(setting, self.effects, centre, spread)
        for term in self.effects.terms:
            own = replace(setting, prefix=term.prefix)
            blocks |= covariance_blocks(own, term, rest or spread, noise)
        return blocks

    def roots(self, beliefs: Beliefs) -> list[tuple[Array, Array]]:
        """For each grouping, L (batch, q, q) and c (batch,).

        E ln N(b | 0, G) = ln N(b | 0, L Lᵀ) + c, and c is 0 for a point.
        """
        found = []
        for term in self.effects.terms:
            root = np.zeros((batch_size(beliefs), term.q, term.q))
            correction = np.zeros(len(root))
            for name, part in term.sets.items():
                factor, log_det = beliefs[name].whitened
                root[:, part, part] = (beliefs[name].typical @ factor.mT)[:, 0, 0]
                if self.blocks[name].role is Role.POSTERIOR:
                    correction -= (np.log(diagonal(factor)).sum(axis=-1) + log_det / 2)[:, 0, 0]
            found.append((root, correction))
        return found

    def covariance_conditional(self, name: str, counts: Any, scatters: Any) -> Any:
        """From each grouping's number of groups, and its Σ E b bᵀ (batch, q, q)."""
        g = next(g for g, term in enumerate(self.effects.terms) if name in term.sets)
        part = self.effects.terms[g].sets[name]
        scatter = scatters[g][:, None, None, part, part]
        count = np.reshape(counts[g], (-1, 1, 1)) + np.zeros(scatter.shape[:3])
        return self.blocks[name].base.updated(count, scatter)

    @property
    def row_cost(self) -> float:
        """The operations that one row adds to a factor of the graph."""
        return 4.0 * sum(term.q for term in self.effects.terms)

    def graph(self, data: Data) -> Graph:
        design, variables, links = self.effects.design, [], {}
        for term, codes in zip(self.effects.terms, design.groups(data), strict=True):
            name, groups = f"effects of {term.grouping.name}", numbered(codes)
            variables.append(Variable(name, int(groups.max()) + 1, dimension=term.q))
            links[name] = groups[:, None] if len(self.effects.terms) > 1 else each(groups.max() + 1)
        cost = self.row_cost * len(data) / len(links[name])
        return Graph(variables, [Factor(design.response, links, self.form, cost)])

    @property
    def restarts(self) -> int:
        return 1 + (RIVAL in self.effects.extras and FIXED in self.free)

    def with_rival(self, points: Beliefs) -> Beliefs:
        """The starts, of which the second takes its slopes from within the groups: see `within`."""
        if RIVAL in self.effects.extras and batch_size(points) > 1:
            rival, terms = self.effects.extras[RIVAL], self.effects.terms
            points[FIXED].mean[1], share = rival[:-1], rival[-1] / sum(term.q for term in terms)
            for name in (name for term in terms for name in term.sets):
                points[name].mean[1] = share * np.eye(points[name].mean.shape[-1])
        return points

    def is_learned(self, term: Varying) -> bool:
        """Whether any of its variances is estimated with no prior to lean on."""
        return any(self.blocks[name].role is Role.MAXIMUM for name in term.sets)

    def check_estimable(self, data: Data) -> None:
        for term in filter(self.is_learned, self.effects.terms):
            if len(term.present) < 2:
                raise InputError(
                    f"{term.grouping.name} has only one group, which says nothing of the variance "
                    "between groups: leave its term out of the formula"
                )

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        notes = list(self._singular(fitted.centre))
        if aliased := self.effects.design.aliased:
            notes.append(
                f"left out the fixed effect(s) {listing(aliased)}: each is constant, or a "
                "combination of those before it"
            )
        return notes

    def _singular(self, points: Beliefs) -> Iterator[str]:
        for term in self.effects.terms:
            for name, part in term.sets.items():
                support, names = self.blocks[name].support, term.grouping.names[part]
                assert isinstance(support, EffectCovariance)
                has_no_prior = self.blocks[name].role is Role.MAXIMUM
                if has_no_prior and support.is_singular(points[name].mean):
                    which = "a combination of " * (len(names) > 1) + listing(names)
                    yield (
                        f"the variance of {which} between the groups of {term.grouping.name} is "
                        "estimated at 0, on the boundary; a simpler random term may fit as well"
                    )

    # What a fit reports.

    @cached_property
    def coords(self) -> dict[str, Any]:
        coords: dict[str, Any] = {"term": self.effects.design.names}
        for term in self.effects.terms:
            levels, names = term.grouping.levels, term.grouping.names
            groups = tuple(levels[code] for code in term.present)
            coords |= dict(zip(term.dims, (groups, names, names), strict=True))
            if term.pairs:
                coords[f"{term.prefix}pair"] = [f"{names[i]}, {names[j]}" for i, j in term.pairs]
            for name, part in term.sets.items():
                coords |= dict.fromkeys(self.blocks[name].dims, names[part])
        return coords

    @cached_property
    def derived(self) -> Mapping[str, Quantity]:
        derived = {}
        for term in self.effects.terms:
            derived[term.sd] = Quantity(Positive((term.q,)), term.dims[1:2])
            if pairs := term.pairs:
                dims = (f"{term.prefix}pair",)
                derived[term.correlation] = Quantity(Correlation((len(pairs),)), dims)
            if len(term.sets) > 1:
                derived[term.covariance] = Quantity(Real((term.q, term.q)), term.dims[1:])
        return derived

    def derive(self, values: Parameters) -> Parameters:
        found = {}
        for term in self.effects.terms:
            covariance = found[term.covariance] = np.zeros((len(values[FIXED]), term.q, term.q))
            for name, part in term.sets.items():
                covariance[:, part, part] = self.blocks[name].support.publish(values[name])
            sd = found[term.sd] = np.sqrt(diagonal(covariance))
            i, j = np.array(term.pairs, dtype=int).reshape(-1, 2).T
            found[term.correlation] = covariance[:, i, j] / (sd[:, i] * sd[:, j])
        return {name: found[name] for name in self.derived}

    @cached_property
    def kept(self) -> Mapping[str, Quantity]:
        return {
            term.latent: Quantity(Real((len(term.present), term.q)), term.dims[:2])
            for term in self.effects.terms
        }

    @property
    def shown(self) -> list[str]:
        """Standard deviations and correlations stand for the covariances."""
        hidden = {name for t in self.effects.terms for name in (*t.sets, t.covariance, t.latent)}
        return [name for name in super().shown if name not in hidden]

    def effect_means(self, fitted: Fitted, term: Varying) -> Array:
        """(groups, q) the training groups' effects, in the user's basis."""
        return fitted.latents[term.latent].mean[0]

    def linear_predictors(self, fitted: Fitted, data: Data) -> tuple[Array, Array]:
        """η with the effects of the groups that training saw, and with no effects."""
        rows = self.effects.design.matrices(data)
        eta = population = (
            self.effects.fixed.columns(rows.x) @ fitted.centre[FIXED].mean[0] + rows.offset
        )
        for term, z, codes in zip(self.effects.terms, rows.z, rows.groups, strict=True):
            means = np.zeros((max(codes.max(), term.present.max()) + 1, term.q))
            means[term.present] = self.effect_means(fitted, term)
            eta = eta + np.vecdot(z, means[codes])
        return eta, population

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        own, population = self.linear_predictors(fitted, data)
        return {"prediction": own, "population_prediction": population}

    def score(self, fitted: Fitted, data: Data) -> Array:
        if data.missing and not self.effects.rows(data).repeats.any():
            response = self.effects.design.response
            raise InputError(f"no row can be scored: each lacks {response!r} or a predictor")
        return super().score(fitted, data)

    def respond(self, eta: Array, rows: Matrices, points: Beliefs, rng: Rng) -> Array:
        """Draw the response given the linear predictor."""
        raise NotImplementedError

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        """Each row's z b, and the rows with new effects and responses."""
        columns, response = self.profile.columns, self.effects.design.formula.response
        if like is None or REPEATS in columns or not isinstance(response, Name):
            raise InputError(
                "a mixed model can simulate only a plain column, on unweighted rows of predictors"
            )
        rows = self.effects.rows(Data(values := np.array(like, dtype=float), columns))
        random = np.zeros(len(values))
        for (root, _), z, codes in zip(self.roots(points), rows.z, rows.groups, strict=True):
            drawn = rng.standard_normal((codes.max() + 1, z.shape[1])) @ root[0].T
            random += np.vecdot(z, drawn[codes])
        eta = rows.x @ points[FIXED].mean[0] + rows.offset + random
        values[:, columns.index(response.name)] = self.respond(eta, rows, points, rng)
        return random, values


def numbered(codes: Array) -> Array:
    """The groups that occur as 0, 1, ..., in the order of their codes."""
    codes = codes - codes.min()
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
