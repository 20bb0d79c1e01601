"""Beliefs as rows of one array, so that the loop can add, select and compare whole runs."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from emvb.arrays import Array
from emvb.inference.em import Ascent
from emvb.priors import Beliefs, Block, Point, Role
from emvb.priors.block import batch_size
from emvb.priors.supports import Real, flatten

_APPROACH = 0.99


class States:
    """The EM map on arrays with a row for each run: `size` numbers for θ, and then its memory."""

    def __init__(self, ascent: Ascent) -> None:
        self.ascent, self.sweep, self.joint = ascent, ascent.sweep, ascent.sweep.joint
        self._slots: dict[str, tuple[type, list[tuple[slice, tuple[int, ...]]]]] = {}
        end = 0
        for name, block in self.joint.blocks.items():
            is_posterior = block.role is Role.POSTERIOR
            template = block.posterior_template() if is_posterior else Point(block.guess)
            slots = []
            for array in template.arrays.values():
                slots.append((slice(end, end := end + math.prod(array.shape)), array.shape[1:]))
            self._slots[name] = type(template), slots
        self.size = end
        self._has_posteriors = any(kind is not Point for kind, _ in self._slots.values())
        self.position_size = sum(block.guess.size for block in self.joint.blocks.values())

    def fits(self, beliefs: Beliefs) -> bool:
        """Whether each belief is of the kind and shape that its block calls for."""
        return all(
            type(beliefs.get(name)) is kind
            and [a.shape[1:] for a in beliefs[name].arrays.values()] == [s for _, s in slots]
            for name, (kind, slots) in self._slots.items()
        )

    def pack(self, beliefs: Beliefs, memory: Array | None = None) -> Array:
        arrays = [array for name in self._slots for array in beliefs[name].arrays.values()]
        if memory is None:
            memory = self.sweep.blank_memory(len(arrays[0]), self.ascent.q)
        return np.concatenate([*(a.reshape(len(memory), -1) for a in arrays), memory], axis=1)

    def start(self, beliefs: Beliefs) -> Array:
        """States from any beliefs. Points that the method keeps as distributions start q(z)."""
        if self.fits(beliefs):
            return self.pack(beliefs)
        memory = self.sweep.blank_memory(batch_size(beliefs), self.ascent.q)
        infer = self.sweep.local(beliefs, self.ascent.q, memory)
        statistics = self.sweep.total(lambda shard: infer(shard).statistics())
        return self.pack(self.ascent.m_step(statistics, beliefs), memory)

    def unpack(self, states: Array) -> Beliefs:
        return {
            name: kind(*[states[:, slot].reshape(-1, *shape) for slot, shape in slots])
            for name, (kind, slots) in self._slots.items()
        }

    def step(self, states: Array, bold: bool = False) -> tuple[Array, ...]:
        """F at each state, its components' effective rows, and the state that follows it."""
        m_step = self.joint.leap if bold else self.ascent.m_step

        def one(piece: Array) -> tuple[Array, ...]:
            beliefs, memory = self.unpack(piece), piece[:, self.size :].copy()
            expectation = self.ascent.e_step(beliefs, memory)
            following = m_step(expectation.statistics, beliefs)
            return expectation.value, expectation.counts, self.pack(following, memory)

        return self.sweep.in_pieces(one, states)

    def position(self, states: Array) -> Array:
        """The states as points in a space where distance is free of the data's units."""
        if not self._has_posteriors:
            return states[:, : self.size] / self._units
        beliefs = self.unpack(states)
        return np.concatenate([flatten(b.typical) for b in beliefs.values()], axis=1) / self._units

    def change(self, old: Array, new: Array) -> Array:
        """The largest relative change in θ. Only a location counts as changing little near 0."""
        here, there = self.position(old), self.position(new)
        scale = np.abs(here) + self._by_entry(lambda block: isinstance(block.support, Real))
        return np.where(here == there, 0, np.abs(there - here) / scale).max(axis=1, initial=0)

    @cached_property
    def _units(self) -> Array:
        return self._by_entry(lambda block: block.unit)

    def _by_entry(self, value: Callable[[Block], Any]) -> Array:
        blocks = self.joint.blocks.values()
        return np.concatenate([np.full(b.guess.shape, value(b), float).ravel() for b in blocks])

    def short_of_edges(self, jump: Array, origin: Array) -> Array:
        """The jump, with no point covering more than `_APPROACH` of its way to the edge."""
        jump = jump.copy()
        for name, (kind, slots) in self._slots.items():
            if kind is Point:
                (slot, shape), support = slots[0], self.joint.blocks[name].support
                far, near = (x[:, slot].reshape(len(x), *shape) for x in (jump, origin))
                jump[:, slot] = support.short_of_edge(far, near, _APPROACH).reshape(len(jump), -1)
        return jump

    def diagnose(self, states: Array, counts: Array) -> list[str]:
        return self.joint.diagnose(self.unpack(states), counts)
