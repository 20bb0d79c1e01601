"""What a saved fit keeps of a user's PyMC model: names, shapes and labels, but no code."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.data.profile import Profile
from emvb.errors import InputError
from emvb.joint import Joint, Quantity
from emvb.layouts import Layout
from emvb.models.base import Model
from emvb.priors import Beliefs, Block
from emvb.priors.part import Setting
from emvb.priors.supports import Real
from emvb.protocols import Fold, Span

#: The block that stands for θ in a model all of whose variables are latent. It has no freedom.
NOTHING = "no parameters"


class Entry(NamedTuple):
    """Something that a fit reports, and its number of free coordinates."""

    shape: Sequence[int]
    dims: Sequence[str]
    size: int = 0

    @property
    def quantity(self) -> Quantity:
        return Quantity(_Stored(tuple(self.shape), self.size), tuple(self.dims))


class Description(NamedTuple):
    """The parameters, the functions of them, the latent variables, and each dimension's labels.

    A dimension that has no labels is given by its length.
    """

    blocks: Mapping[str, Entry]
    derived: Mapping[str, Entry]
    kept: Mapping[str, Entry]
    coords: Mapping[str, Sequence[Any] | int]

    def encode(self) -> Array:
        return np.frombuffer(json.dumps(self).encode(), dtype=np.uint8)

    @classmethod
    def decode(cls, encoded: Array) -> "Description":
        *groups, coords = json.loads(encoded.tobytes())
        blocks, derived, kept = ({n: Entry(*own) for n, own in each.items()} for each in groups)
        return cls(blocks, derived, kept, coords)


@dataclass(frozen=True)
class _Stored(Real):
    """Values whose constraints are no longer known, except for the freedom that they leave."""

    freedom: int

    @property
    def size(self) -> int:
        return self.freedom


def _refuse(action: str) -> NoReturn:
    raise InputError(f"the data are part of the PyMC model, so emvb cannot {action}")


@dataclass(frozen=True)
class Whole(Layout):
    """Data that are one unit."""

    unit: ClassVar[str] = "model"
    splits: ClassVar[bool] = False

    def edges(self, data: Data) -> Array:
        return np.array([0, len(data)])

    def prepare(self, data: Data) -> Data:
        return data

    def spans(self, data: Data, rows: int) -> list[Span]:
        return [Span(slice(0, len(data)))]

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array | None = None) -> Data:
        _refuse("sample their rows")

    def folds(self, data: Data, count: int, rng: Rng) -> list[Fold]:
        _refuse("hold any out")


@dataclass(frozen=True, eq=False, kw_only=True)
class DescribedJoint(Joint):
    """Enough of a joint to show a fit."""

    description: Description

    derives_when_loaded: ClassVar[bool] = False

    def declare(self, setting: Setting) -> dict[str, Block]:
        blocks: dict[str, Block] = {}
        for name, entry in self.description.blocks.items():
            blocks |= setting.block(name, None, *entry.quantity, guess=0.0, conjugate=False)
        return blocks

    @cached_property
    def coords(self) -> dict[str, Any]:
        given = self.description.coords.items()
        return {dim: range(own) if isinstance(own, int) else tuple(own) for dim, own in given}

    @cached_property
    def derived(self) -> Mapping[str, Quantity]:
        return {name: entry.quantity for name, entry in self.description.derived.items()}

    @cached_property
    def kept(self) -> Mapping[str, Quantity]:
        return {name: entry.quantity for name, entry in self.description.kept.items()}

    @cached_property
    def quantities(self) -> Mapping[str, Block | Quantity]:
        """Under the user's names for the dimensions, where the blocks have emvb's."""
        own = {
            name: Quantity(self.blocks[name].support, tuple(entry.dims))
            for name, entry in self.description.blocks.items()
        }
        return {**self.kept, **own, **self.derived}

    @property
    def shown(self) -> list[str]:
        return [n for n in super().shown if n != NOTHING]

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        _refuse("simulate others; give `fit.to_datatree()` to pm.sample_posterior_predictive")


@dataclass(frozen=True)
class Described(Model):
    """A user's PyMC model, as a saved fit knows it. `emvb.from_pymc` makes one that can be fitted.

    Args:
        latent: The names of the latent variables.
    """

    latent: Sequence[str] = ()

    name: ClassVar[str] = "pymc"
    layout: ClassVar[Layout] = Whole()
    scaled_prior: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "latent", tuple(self.latent))

    def __str__(self) -> str:
        return f"PyMC model ({f'latent: {abridged(self.latent)}' if self.latent else 'no latents'})"

    def read(self, source: Any, columns: Sequence[str] | None = None, **roles: Any) -> Data:
        raise InputError(
            "a spec or a saved fit holds no code, so it cannot stand for a PyMC model; use "
            "emvb.from_pymc(model, latent=[...]), or --pymc model.py:name"
        )

    def read_new(self, source: Any, profile: Profile, **roles: Any) -> Data:
        _refuse("predict or score other rows; the latent variables are in `fit.parameters`")

    def assemble(self, setting: Setting) -> Joint:
        description = Description.decode(setting.profile.extras[description_key(setting.lifted)])
        return DescribedJoint(description=description).bind(setting)


def description_key(lifted: bool) -> str:
    """Where a profile's `extras` hold the description."""
    return "lifted description" if lifted else "description"


def abridged(names: Sequence[str]) -> str:
    """Names in a phrase, which for a long run of them gives only the ends."""
    return " and ".join(names) if len(names) <= 3 else f"{names[0]}, ..., {names[-1]}"
