"""Draws from the distributions of a model's parameters, with no regard to transforms."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import compile as compile_draws
from pymc.pytensorf import find_rng_nodes, replace_rng_nodes, reseed_rngs
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import ancestors

from emvb.arrays import Array, Parameters, Rng
from emvb.ppl.user.reading import Source, quietly
from emvb.ppl.user.tape.program import Shape

_TRIAL_DRAWS = 4096
#: PyTensor's settings and generators are shared by all threads.
_DRAWING = Lock()


@dataclass(frozen=True, eq=False)
class Draws:
    source: Source
    shapes: Mapping[str, Shape]

    def __call__(self, count: int, rng: Rng) -> Parameters:
        with _DRAWING, quietly():
            return dict(zip(self.shapes, self._function(count, rng), strict=True))

    @cached_property
    def trial(self) -> Parameters:
        """Enough draws to test the prior with."""
        return self(_TRIAL_DRAWS, np.random.default_rng(0))

    @cached_property
    def obstacle(self) -> str | None:
        try:
            self(1, np.random.default_rng(0))
        except NotImplementedError:
            return "PyMC cannot draw from the prior, which may then be improper or unnormalised"
        return None

    @cached_property
    def _function(self) -> Callable[[int, Rng], list[Array]]:
        """All the draws in one call if the graph allows it, and otherwise one at a time."""
        count, batched = pt.lscalar(), dict[Any, Any]()
        variables = [self.source.model[name] for name in self.shapes]
        # PyMC has many ways of saying that a distribution cannot be resized.
        with suppress(Exception):
            for variable in variables:
                if parents := {v: batched[v] for v in ancestors([variable]) if v in batched}:
                    batched[variable] = vectorize_graph(variable, parents)
                else:
                    batched[variable] = change_dist_size(variable, count, expand=True)
            together = self._seeded([count], list(batched.values()))
            shapes = [draws.shape for draws in together(7, np.random.default_rng(0))]
            if shapes == [(7, *shape) for shape in self.shapes.values()]:
                return together
        one = self._seeded([], variables)
        return lambda count, rng: list(map(np.array, zip(*map(one, [rng] * count), strict=True)))

    def _seeded(self, inputs: list[Any], outputs: list[Any]) -> Callable[..., list[Array]]:
        """A function whose last argument is a generator. The user's own are left alone."""
        frozen = {each: pt.as_tensor(value) for each, value in self.source.data.items()}
        outputs = replace_rng_nodes(clone_replace(outputs, frozen | {x: x for x in inputs}))
        function, generators = compile_draws(inputs, outputs), find_rng_nodes(outputs)

        def draw(*arguments: Any) -> list[Array]:
            reseed_rngs(generators, int(arguments[-1].integers(2**62)))
            return function(*arguments[:-1])

        return draw
