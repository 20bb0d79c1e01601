"""What a researcher declares: functions, the settings to call them with, and a report."""

import inspect
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from emvb.errors import InputError, require_count, require_named

MOST_CELLS = 1_000_000
#: The columns that the runner fills in.
RESERVED = ("grid", "replicate", "seed", "failure", "warnings")
#: What a function is given if it asks, besides its axes.
OFFERED = ("seed", "rng", "replicate")

type Label = str | int | float | bool | None
#: One axis: what the table shows for each setting, and what the function is given.
type Axis = dict[Label, Any]


class Cell(NamedTuple):
    """One call of a grid's function."""

    labels: dict[str, Label]
    replicate: int
    seed: int


@dataclass(frozen=True, eq=False)
class Grid:
    """A function, to be called at every combination of its axes, `replicates` times over."""

    function: Callable[..., Any]
    name: str
    axes: dict[str, Axis]
    replicates: int
    paired: tuple[str, ...]
    quick: Mapping[str, Any]

    def __post_init__(self) -> None:
        require_count("replicates", self.replicates)
        if taken := [name for name in self.axes if name in (*RESERVED, *OFFERED)]:
            raise InputError(f"an axis cannot be called {taken[0]!r}, which the runner uses")
        for name in (*self.paired, *self.quick):
            if name not in self.axes and (name in self.paired or name != "replicates"):
                raise InputError(f"{self.name} has no axis {name!r} to pair over or cut down")
        try:
            inspect.signature(self.function).bind(**dict.fromkeys([*self.axes, *self.wanted]))
        except TypeError as error:
            raise InputError(f"the arguments of {self.name} are not its axes: {error}") from None
        count = self.replicates * math.prod(map(len, self.axes.values()))
        if count > MOST_CELLS:
            raise InputError(f"{self.name} has {count:,} cells, and the limit is {MOST_CELLS:,}")

    @property
    def wanted(self) -> tuple[str, ...]:
        return tuple(n for n in OFFERED if n in inspect.signature(self.function).parameters)

    def cut_down(self) -> "Grid":
        """The grid of a quick run, which has at most two replicates unless it says otherwise."""
        axes = dict(self.axes)
        for name in self.quick.keys() & axes.keys():
            stated = _axis(name, self.quick[name])
            axes[name] = {label: axes[name].get(label, value) for label, value in stated.items()}
        replicates = self.quick.get("replicates", min(self.replicates, 2))
        return replace(self, axes=axes, replicates=replicates)

    def cells(self, seed: int) -> list[Cell]:
        """Every cell. Its seed is a hash of its own labels, so no other cell affects it."""
        cells = []
        for combination in product(*self.axes.values()):
            labels = dict(zip(self.axes, combination, strict=True))
            own = {name: label for name, label in labels.items() if name not in self.paired}
            stem = json.dumps([seed, self.name, own], sort_keys=True)
            for replicate in range(self.replicates):
                # 32 bits, which is all that some libraries take.
                digest = blake2b(f"{stem}{replicate}".encode(), digest_size=4).digest()
                cells.append(Cell(labels, replicate, int.from_bytes(digest)))
        return cells


@dataclass(eq=False)
class Experiment:
    """A question, the cells that answer it, and how to write the answer up.

    >>> experiment = Experiment("Bias of the variance")
    >>> @experiment.cells(n=[5, 50], replicates=1000)
    ... def variance(n, rng):
    ...     return {"bias": rng.normal(size=n).var() - 1}

    Attributes:
        question, truth: What is asked, and what the answers are measured against, in Markdown.
        name: Its folder among the results; by default its file's name, or else its title.
        folder: Where its file is, if it came from one.
    """

    title: str
    question: str = ""
    truth: str = ""
    name: str = ""
    folder: Path | None = field(default=None, init=False)
    grids: list[Grid] = field(default_factory=list, init=False)
    reporter: Callable[..., None] | None = field(default=None, init=False)
    #: For some grids, what writes their part of the page if there is no `reporter`.
    summaries: dict[str, Callable[..., None]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for key in ("title", "question", "truth", "name"):
            if not isinstance(value := getattr(self, key), str):
                raise InputError(f"an experiment's {key} must be text, not {value!r:.60}")

    def cells[F: Callable[..., Any]](
        self,
        *,
        replicates: int = 1,
        paired: str | Iterable[str] = (),
        quick: Mapping[str, Any] | None = None,
        **axes: Any,
    ) -> Callable[[F], F]:
        """Have a function called at every combination of the axes.

        It takes the axes by name, and any of `seed`, `rng` and `replicate`. It returns a dict, or
        yields several; columns of equal length, as in a data frame, make several rows too.

        Args:
            axes: Each a list of numbers or names, or a dict from names to any objects.
            paired: Axes that do not enter the seed, so that their cells can draw the same data.
            quick: Other values for some axes, or for `replicates`, in a quick run.
        """

        def add(function: F) -> F:
            name = getattr(function, "__name__", "")
            if not name.isidentifier():
                raise InputError("cells need a function with a name: write it with def")
            if name in (grid.name for grid in self.grids):
                raise InputError(f"the experiment already has cells called {name}")
            settings = {key: _axis(key, values) for key, values in axes.items()}
            shared = (paired,) if isinstance(paired, str) else tuple(paired)
            smaller = require_named("quick", quick or {})
            self.grids.append(Grid(function, name, settings, replicates, shared, smaller))
            return function

        return add

    def report[F: Callable[..., None]](self, function: F) -> F:
        """Have a function write the page. It takes a `Page`, then tables by their cells' names."""
        self.reporter = function
        return function

    def fits(self, **settings: Any) -> "Experiment":
        """Add the usual grid of models, data, methods and sizes: see `fits.add_fits`."""
        from emvb.runner.fits import add_fits

        add_fits(self, **settings)
        return self


def _axis(name: str, values: Any) -> Axis:
    if isinstance(values, Mapping):
        pairs = [(_label(name, label), value) for label, value in values.items()]
    else:
        single = isinstance(values, str) or not isinstance(values, Iterable)
        listed = [values] if single else islice(values, MOST_CELLS + 1)
        pairs = [(label := _label(name, value), label) for value in listed]
    if not pairs or len(dict(pairs)) < len(pairs):
        raise InputError(f"the axis {name!r} needs at least one value, and none twice")
    return dict(pairs)


def _label(name: str, value: Any) -> Label:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | int | float | None) or value != value:
        raise InputError(
            f"the axis {name!r} holds {value!r:.60}; list numbers or text, or give other objects "
            "names, as in {'name': object}"
        )
    return value
