"""What a joint tells the search for its best optimum."""

from collections.abc import Callable
from typing import Any, ClassVar

from emvb.arrays import Array, Rng
from emvb.data import Data
from emvb.joint.blocks import Parameterised
from emvb.priors import Beliefs
from emvb.priors.block import batch_size
from emvb.protocols import Fitted, Q

SEARCH_ROWS = 10_000


class Search(Parameterised):
    #: Whether z is one label for each row, so that starts and moves can partition the rows.
    has_labels: ClassVar[bool] = False
    #: The iterations after which a run first tries the `shortcut`.
    patience: ClassVar[int] = 45
    #: From this many observations its modes are likely to be Gaussian, which the evidence uses.
    many_rows: ClassVar[int] = 2000
    #: What to try when a fit is degenerate.
    remedy: ClassVar[str] = (
        "Try a smaller k, or a method with a prior (map, vb), and look for outliers or repeats"
    )

    def check_estimable(self, data: Data) -> None:
        """Refuse training data from which these blocks cannot be learned."""

    @property
    def restarts(self) -> int:
        """How many starts race by default."""
        return 1

    @property
    def search_rows(self) -> int:
        """Starts are searched on a subsample of this many rows when the data have many more."""
        return max(SEARCH_ROWS, self.k * max(200, 20 * len(self.profile.columns)))

    @property
    def starts_at_optimum(self) -> bool:
        """Whether `start` has climbed the objective itself, so that one small gain ends the run."""
        return False

    def least_tol(self, q: Q) -> float:
        """A gain, in nats, that is not worth waiting for even if the default `tol` is smaller."""
        return 0.0

    def start(self, data: Data, count: int, rng: Rng) -> Beliefs:
        """A batch of points to start from, the most promising first."""
        raise NotImplementedError

    def rivals(self, best: Beliefs, data: Data, count: int, rng: Rng) -> Beliefs | None:
        """Points to start from that each change part of an optimum, if there are such moves."""
        return None

    def shortcut(
        self, points: Beliefs, e_step: Callable[[Beliefs], Any], most: int
    ) -> tuple[Beliefs, int]:
        """For a run that crawls: a point found by other means in at most about `most` exact
        E-steps, and how many it took. It is tried only under `accelerate`, and kept if F rises."""
        return points, 0

    def subsample(self, data: Data, rows: int, rng: Rng, favoured: Array | None = None) -> Data:
        """About `rows` rows that stand for them all, and the `favoured` ones besides."""
        return self.layout.subsample(data, rows, rng, favoured)

    def diagnose(self, beliefs: Beliefs, counts: Array) -> list[str]:
        """For each member of the batch, why it is degenerate, or an empty string."""
        return [""] * batch_size(beliefs)

    def remarks(self, fitted: Fitted, data: Data) -> list[str]:
        """Warnings about a finished fit that its status does not show."""
        return []
