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

type Sampler = Callable[[Rng], list[Array]]

_BATCH, _TRIAL_DRAWS = 512, 4096
#: PyTensor's settings and generators are shared by all threads.
_DRAWING = Lock()


@dataclass(frozen=True, eq=False)
class Draws:
    source: Source
    shapes: Mapping[str, Shape]

    def __call__(self, count: int, rng: Rng) -> Parameters:
        with _DRAWING, quietly():
            size, function = self._function
            batches = [function(rng) for _ in range(-(-count // size))]
        draws = (np.concatenate(own)[:count] for own in zip(*batches, strict=True))
        return dict(zip(self.shapes, draws, strict=True))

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
    def _function(self) -> tuple[int, Sampler]:
        """How many draws one call gives, which is 1 if the graph cannot be given a batch axis."""
        variables, batched = [self.source.model[name] for name in self.shapes], dict[Any, Any]()
        # PyMC has many ways of saying that a distribution cannot be resized.
        with suppress(Exception):
            for variable in variables:
                if parents := {v: batched[v] for v in ancestors([variable]) if v in batched}:
                    batched[variable] = vectorize_graph(variable, parents)
                else:
                    batched[variable] = change_dist_size(variable, _BATCH, expand=True)
            together = self._seeded(list(batched.values()))
            shapes = [draws.shape for draws in together(np.random.default_rng(0))]
            if shapes == [(_BATCH, *shape) for shape in self.shapes.values()]:
                return _BATCH, together
        return 1, self._seeded([variable[None] for variable in variables])

    def _seeded(self, outputs: list[Any]) -> Sampler:
        """A function with generators of its own, so that the user's are left alone."""
        frozen = {each: pt.as_tensor(value) for each, value in self.source.data.items()}
        outputs = replace_rng_nodes(clone_replace(outputs, frozen))
        function, generators = compile_draws([], outputs), find_rng_nodes(outputs)

        def draw(rng: Rng) -> list[Array]:
            reseed_rngs(generators, int(rng.integers(2**62)))
            return function()

        return draw
