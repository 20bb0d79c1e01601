"""Gaussian chains: the local level, and the linear-Gaussian state-space model."""

from emvb.models.state_space.general import StateSpace
from emvb.models.state_space.level import LocalLevel

__all__ = ["LocalLevel", "StateSpace"]
