"""A user's PyMC model as the shared spec.

`reading` puts PyMC's log-density on a `tape`; `structure` finds the factor graph in it; `routing`
picks the E-step that the graph allows; and `joint` hands that, with `newton`'s M-step, to the loop.
"""

from emvb.ppl.user import summed  # noqa: F401 - it registers the joint with `to_pymc`
from emvb.ppl.user.model import from_file, from_pymc

__all__ = ["from_file", "from_pymc"]
