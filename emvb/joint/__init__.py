"""`Joint`: p(x, z, θ) with its priors resolved and a role for each block. It holds no data.

This is all that inference sees of a model. A subclass declares its blocks and writes their
`conditional`s, as any `Part` does, and adds `graph`, `shard`, `local_step` and `start`.
The rest has defaults, and is listed by topic in this package's modules.
"""

from dataclasses import dataclass

from emvb.joint.reporting import Quantity, Reporting
from emvb.joint.search import Search
from emvb.joint.steps import Steps
from emvb.joint.symmetry import Symmetry

__all__ = ["Joint", "Quantity"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Joint(Steps, Search, Symmetry, Reporting):
    """What a model binds to."""
