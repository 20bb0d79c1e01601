"""What a fit holds, what can be computed from it, and how it is stored."""

from emvb.results.fit import Fit
from emvb.results.record import Objective, Timings

__all__ = ["Fit", "Objective", "Timings"]
