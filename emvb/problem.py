"""A model and its training data, checked once and shared by everything that is done to them."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np

from emvb import streaming
from emvb.data import Data
from emvb.data.partitioned import Partitioned
from emvb.data.profile import Profile
from emvb.elimination import Route
from emvb.errors import InputError, require_count, require_keywords
from emvb.inference.density import Density
from emvb.inference.sweep import Sweep
from emvb.joint import Joint
from emvb.models import Model, Spec
from emvb.numerics import numerics
from emvb.priors import Role
from emvb.protocols import EXACT


@dataclass(frozen=True, eq=False)
class Problem:
    """Default priors are resolved here, on these rows alone, so every method gets the same ones.

    Attributes:
        lifted: Whether latent variables that are not summed out count among the blocks.
    """

    spec: Spec
    data: Data
    threads: int | None = None
    lifted: bool = False
    _joints: dict[Role, Joint] = field(default_factory=dict, init=False, repr=False)
    _sweeps: dict[Role, Sweep] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls,
        model: Model | Spec,
        source: Any,
        threads: int | None = None,
        *,
        stream: bool = False,
        **roles: Any,
    ) -> "Problem":
        """Read and check the data. `roles` are `columns`, `weights`, `sequence` and `labels`.

        If `stream`, a large source is left in parts, and only one is in memory at a time.
        """
        spec = model if isinstance(model, Spec) else Spec(model)
        if not isinstance(spec.model, Model):
            raise InputError(
                "the first argument must be a model, such as emvb.Mixture(emvb.Gaussian(), k=2), "
                f"not a {type(spec.model).__name__}"
            )
        require_keywords(roles, ("columns", "weights", "sequence", "labels"))
        roles = spec.roles | {key: value for key, value in roles.items() if value is not None}
        threads = None if threads is None else require_count("threads", threads, most=1024)
        with numerics():
            data: Data | None = streaming.read(spec.model, source, roles) if stream else None
            data = spec.model.read(source, **roles) if data is None else data
        named = {key: v for key, v in roles.items() if isinstance(v, str) and key != "columns"}
        return cls(Spec(spec.model, data.columns, **named), data, threads)

    @property
    def model(self) -> Model:
        return self.spec.model

    def with_model(self, model: Model) -> "Problem":
        """Another model, of a family that reads the same data."""
        model.check(self.data.glimpse)
        return replace(self, spec=replace(self.spec, model=model))

    def with_data(self, data: Data) -> "Problem":
        """Other training rows, on which default priors are resolved afresh."""
        return replace(self, data=data)

    def holding(self, values: Mapping[str, Any]) -> "Problem":
        """The same problem with more blocks fixed."""
        return self.with_model(self.model.holding(values)) if values else self

    @cached_property
    @numerics()
    def _moments(self) -> Profile:
        """As much of the profile as a fit needs if it ignores the prior."""
        profile = self.model.profile(self.data)
        for name, mean, variance in zip(
            profile.columns, profile.mean, profile.variance, strict=True
        ):
            if np.isnan(mean) and self.data.missing:
                raise InputError(f"column {name!r} has no values; leave it out with `columns`")
            if not (variance == 0 or 1e-200 < variance < 1e200):
                raise InputError(f"the spread of column {name!r} is beyond 1e±100; rescale it")
        return profile

    @cached_property
    @numerics()
    def profile(self) -> Profile:
        """All that the default priors are built from."""
        return self.model.refine(self._moments, self.data)

    @cached_property
    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for the same model and data, and almost surely for no others."""
        data, profile = self.data, self.profile
        extras = (
            None if part is None else crc32(part.tobytes()) for part in (data.lengths, data.labels)
        )
        return self.model, data.n, *profile.mean.tolist(), *profile.variance.tolist(), *extras

    @cached_property
    def labelled(self) -> tuple[int, ...]:
        """The components that some row is known to come from."""
        return self.data.labelled

    @cached_property
    def condensed(self) -> Data:
        """The data with repeated rows tallied, where that is possible and pays."""
        with numerics():
            if isinstance(self.data, Partitioned):
                return streaming.condense(self.model, self.data)
            return self.model.condense(self.data)

    @cached_property
    @numerics()
    def route(self) -> Route:
        """The exact route to p(z | x; θ)."""
        joint = self.joint(Role.MAXIMUM)
        found = joint.route(self.condensed.glimpse)
        more = math.log10(joint.beyond_glimpse(self.condensed))
        found = replace(found, log10_operations=found.log10_operations + more)
        return found if EXACT in joint.families else replace(found, open=False)

    @property
    def summable(self) -> bool:
        """Whether z can be summed out at an affordable cost."""
        return self.route.affordable

    @cached_property
    def for_sampling(self) -> "Problem":
        """The problem whose density ADVI and NUTS work on."""
        lifts = not self.lifted and self.model.lifts(self.summable)
        if not lifts:
            return self
        lifted = replace(self, lifted=True)
        vars(lifted)["collapsed"] = self
        return lifted

    @cached_property
    def collapsed(self) -> "Problem":
        """The problem with no latent variable among its blocks."""
        return replace(self, lifted=False) if self.lifted else self

    def joint(self, role: Role = Role.MODE) -> Joint:
        """The model with its priors resolved, and `role` for its random blocks."""
        if role not in self._joints:
            profile = self.profile if role.uses_prior else self._moments
            self._joints[role] = self.model.bind(profile, role, self.labelled, self.lifted)
        return self._joints[role]

    def sweep(self, role: Role) -> Sweep:
        if role not in self._sweeps:
            joint = self.joint(role)
            with numerics():
                _check_estimable(joint, self.data)
            self._sweeps[role] = Sweep.of(joint, self.condensed, self.threads)
        return self._sweeps[role]

    def density(self, role: Role = Role.MODE) -> Density:
        """The likelihood, times the prior if `role` uses it, in free coordinates."""
        if not self.summable:
            raise InputError(f"this needs ln p(x; θ), which would take {self.route.cost}")
        return Density(self.sweep(role))


def _check_estimable(joint: Joint, data: Data) -> None:
    """A sample can lack what the whole has, so its complaint stands only if every part agrees."""

    def passes(part: Data) -> bool:
        with suppress(InputError):
            joint.check_estimable(part)
            return True
        return False

    try:
        joint.check_estimable(data.glimpse)
    except InputError:
        if not data.streamed or not any(data.map(passes)):
            raise
