"""What a fit of a joint reports and predicts."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from emvb.arrays import Array, Parameters, Rng
from emvb.data import Data
from emvb.errors import InputError
from emvb.joint.blocks import Parameterised
from emvb.priors import Beliefs, Block
from emvb.priors.block import permute, public_values
from emvb.priors.supports import Support
from emvb.protocols import Fitted


class Quantity(NamedTuple):
    """The shape and range of something that a fit reports, and names for its axes."""

    support: Support
    dims: tuple[str, ...]


class Reporting(Parameterised):
    #: Whether a loaded fit can still `derive`. If not, what it derived is saved with it.
    derives_when_loaded: ClassVar[bool] = True

    @property
    def coords(self) -> dict[str, Any]:
        """Labels along each dimension that a block or a quantity uses."""
        raise NotImplementedError

    @property
    def derived(self) -> Mapping[str, Quantity]:
        """Functions of θ to report. One named like a block is an equivalent value of that block."""
        return {}

    def derive(self, values: Parameters) -> Parameters:
        """Those functions, from the blocks' stored values, with a batch axis throughout."""
        return {}

    @property
    def kept(self) -> Mapping[str, Quantity]:
        """The latent variables whose moments a fit keeps: see `Local.latents`."""
        return {}

    @cached_property
    def quantities(self) -> Mapping[str, Block | Quantity]:
        return {**self.kept, **self.blocks, **self.derived}

    @property
    def shown(self) -> list[str]:
        """The quantities that go in tables, and by which methods are compared."""
        return list({**self.blocks, **self.derived})

    def report(self, points: Beliefs) -> Parameters:
        """The blocks and derived quantities at a batch of points, as users see them."""
        values = {name: points[name].mean for name in self.blocks}
        return public_values(self.blocks, points) | self.derive(values)

    def headlines(self, parameters: Parameters) -> list[str]:
        """Lines that sum up a fit whose table would be too long to read."""
        return []

    def reordered(self, values: Parameters, order: Array) -> Parameters:
        """Arrays shaped like `Fit.parameters`, with the components in a new order (k,)."""
        dims = {name: self.quantities[name].dims for name in values}
        return {n: permute(dims[n], value[None], order[None])[0] for n, value in values.items()}

    def predict(self, fitted: Fitted, data: Data) -> Parameters:
        """Named results (rows,) or (rows, m) for any rows. `Fit.predict` returns the first."""
        raise NotImplementedError

    def score(self, fitted: Fitted, data: Data) -> Array:
        """(rows,) each row's log predictive density; in a series, given the rows before it."""
        return fitted.average(data)

    def scoring_note(self, data: Data) -> str | None:
        """What stands in for the exact score of these rows, if anything does."""
        return None

    def adopt(self, centres: Parameters) -> Parameters:
        """A lifted joint's blocks, from the blocks and kept latents of an ordinary fit."""
        return {n: centres[n].reshape(-1, *b.support.shape) for n, b in self.blocks.items()}

    def sample(
        self, points: Beliefs, lengths: Array, rng: Rng, like: Array | None = None
    ) -> tuple[Array, Array]:
        """Latent variables and rows (rows, columns) from the first of a batch of points.

        Units have the given lengths. The rows stand in for `like`, if given, and keep whatever the
        model conditions on in it, such as predictors.
        """
        raise InputError("this model cannot simulate rows")
